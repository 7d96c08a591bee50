"""Many problems on one kernel matrix, solved in one compiled program with one cache."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from kernax._runtime.arrays import Array, namespace
from kernax._runtime.pytree import PyTree
from kernax.matrices.lanes import select
from kernax.solvers.driver import Status
from kernax.solvers.dual.decomposition import Decomposition, DualState
from kernax.solvers.dual.problem import multipliers

SETS_PER_STEP = 16
# A step has fewer sets if they could take over this many multiply-adds, about a second on two cores.
WORK_PER_STEP = 2e11


class Outcome(NamedTuple):
    coef: Array
    residual: Array
    """y − K·coef − ridge·coef, computed afresh."""
    multipliers: Array
    """One for each group."""
    gap: Array
    noise: Array
    """The gap that rounding alone can cause."""
    n_iter: Array
    is_inseparable: Array

    @property
    def worst_gap(self) -> Array:
        return namespace(self).maximum(self.gap, self.noise)


class BatchState(NamedTuple):
    current: Array
    is_new: Array
    inner: DualState
    cache: Any
    outcome: Outcome
    """One row for each problem. Until a problem's turn, `coef` holds its start."""
    status: Status


class Batch(PyTree):
    """`problems` has a leading axis on its variables, size and tol. They take their turns in order."""

    problems: Decomposition
    n_problems: Array

    @property
    def sets_per_step(self) -> int:
        stack = self.problems
        # The kernel's formula costs about as much as 50 features.
        work = stack.variables.y.shape[-1] * stack.set_size * (stack.matrix.row_length + 50)
        return (
            SETS_PER_STEP
            if stack.matrix.hardware.is_gpu
            else int(np.clip(WORK_PER_STEP / work, 2, SETS_PER_STEP))
        )

    def problem(self, number: Array) -> Decomposition:
        stack = self.problems
        variables, size, tol = jax.tree.map(
            lambda rows: rows[number], (stack.variables, stack.size, stack.tol)
        )
        return stack.replace(variables=variables, size=size, tol=tol)

    def start(self, coef: Array, cache: Any) -> BatchState:
        # The first step replaces this with the first problem's own start.
        inner = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), self.problem(0).start(coef[0]))
        numbers, counts = np.zeros(len(coef), coef.dtype), np.zeros(len(coef), np.int32)
        intercepts = np.zeros((len(coef), self.problems.n_groups), coef.dtype)
        outcome = Outcome(coef, 0 * coef, intercepts, numbers, numbers, counts, counts > 0)
        return BatchState(
            np.int32(0), np.True_, inner, cache, outcome, Status(numbers[0], numbers[0], np.False_)
        )

    def hurried(self) -> "Batch":
        """Each problem still gets its check, which gives it an intercept and a gap."""
        return self.replace(problems=self.problems.replace(max_iter=np.int32(0)))

    def step(self, state: BatchState) -> BatchState:
        problem = self.problem(state.current)
        fresh = problem.start(state.outcome.coef[state.current])
        inner = select(state.is_new, fresh, state.inner)
        _, inner, cache = lax.while_loop(
            lambda carry: (carry[0] < self.sets_per_step) & ~carry[1].status.done,
            lambda carry: (carry[0] + 1, *problem.step(carry[1], carry[2])),
            (0, inner, state.cache),
        )
        (coef, residual), (gap, n_iter, done) = inner.point, inner.status
        intercepts = multipliers(problem.variables, coef, residual, problem.n_groups)
        result = Outcome(
            coef, residual, intercepts, gap, problem.noise(coef), n_iter, problem.is_inseparable(inner.point)
        )
        outcome = jax.tree.map(lambda whole, row: whole.at[state.current].set(row), state.outcome, result)
        current = state.current + done
        status = Status(gap, outcome.n_iter.sum(dtype=gap.dtype), current == self.n_problems)
        return BatchState(current, done, inner, cache, outcome, status)


class LanesState(NamedTuple):
    lanes: BatchState
    status: Status


class SideBySide(PyTree):
    """Several batches in step with each other, which is how small problems fill a GPU."""

    shared: Batch
    own: Any
    """The variables, sizes, tolerances and number of problems, with a leading axis over the lanes."""

    @classmethod
    def start(cls, batches: Sequence[Batch], states: Sequence[BatchState]) -> tuple["SideBySide", LanesState]:
        owns = [(b.problems.variables, b.problems.size, b.problems.tol, b.n_problems) for b in batches]
        own, lanes = (
            jax.tree.map(lambda *parts: namespace(parts).stack(parts), *trees) for trees in (owns, states)
        )
        return cls(batches[0], own), LanesState(lanes, states[0].status)

    def hurried(self) -> "SideBySide":
        return self.replace(shared=self.shared.hurried())

    def step(self, state: LanesState) -> LanesState:
        def advance(own: Any, lane: BatchState) -> BatchState:
            variables, size, tol, n_problems = own
            # A lane that is done goes through the motions, with no steps to take.
            max_iter = self.shared.problems.max_iter * ~lane.status.done
            problems = self.shared.problems.replace(
                variables=variables, size=size, tol=tol, max_iter=max_iter
            )
            return select(lane.status.done, lane, Batch(problems, n_problems).step(lane))

        lanes = jax.vmap(advance)(self.own, state.lanes)
        return LanesState(
            lanes, Status(lanes.status.gap.max(), lanes.status.n_iter.sum(), lanes.status.done.all())
        )
