"""Many problems on one kernel matrix, solved in one compiled program with one cache."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kernax._runtime.arrays import Array, namespace, take
from kernax._runtime.compiling import compiled
from kernax._runtime.progress import Status
from kernax._runtime.pytree import PyTree
from kernax.matrices.lanes import select
from kernax.matrices.matrix import Selection
from kernax.solvers.dual.decomposition import Decomposition, DualState
from kernax.solvers.dual.problem import Extremes, multipliers

SETS_PER_STEP = 16
# A problem that is cut short gets its intercept from this many variables.
WIND_UP_VARIABLES = 1152


class Outcome(NamedTuple):
    coef: Array
    residual: Array
    """y − K·coef − ridge·coef, computed afresh. If the solver was stopped, most of it may be NaN."""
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
        return int(np.clip(stack.matrix.hardware.sizes.work_per_step / work, 2, SETS_PER_STEP))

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

    @compiled()
    def wound_up(self, outcome: Outcome, n_done: Array) -> Outcome:
        """The outcome of a batch that was stopped. A full check could take longer than the fit was given."""

        def finish(number: Array, own: Outcome) -> Outcome:
            own = own._replace(gap=jnp.where((number > n_done) | (own.n_iter == 0), jnp.inf, own.gap))
            return _spot_check(self.problem(number), own)

        def visit(pair: tuple[Array, Outcome]) -> Outcome:
            return lax.cond(pair[0] < n_done, lambda _, own: own, finish, *pair)

        return lax.map(visit, (jnp.arange(len(outcome.coef)), outcome))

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


def _spot_check(problem: Decomposition, outcome: Outcome) -> Outcome:
    """Fresh residuals on the first variables and on some free ones, and NaN on the others."""
    variables, coef, length = problem.variables, outcome.coef, len(outcome.coef)
    positions, is_free = jnp.arange(length), variables.is_free(coef)
    n_free = jnp.where(problem.size > WIND_UP_VARIABLES, WIND_UP_VARIABLES // 2, 0)
    is_wanted = (positions < WIND_UP_VARIABLES - n_free) | (is_free & (jnp.cumsum(is_free) <= n_free))
    sample = Selection.where(is_wanted & (positions < problem.size), min(length, WIND_UP_VARIABLES))
    own, own_coef = take((variables, coef), sample.index)
    in_use = Selection.where((coef != 0) & (variables.row >= 0), length)
    rows, columns = (
        Selection(jnp.maximum(variables.row[part.index], 0), part.size) for part in (sample, in_use)
    )
    values = problem.matrix.product(coef[in_use.index, None], rows, columns)[:, 0]
    residual = own.y - values * (own.row >= 0) - own.ridge * own_coef
    own = own._replace(
        lower=jnp.where(sample.mask, own.lower, own_coef), upper=jnp.where(sample.mask, own.upper, own_coef)
    )
    gains, losses = residual + own.rise(own_coef), residual + own.fall(own_coef)
    gap = Extremes.of(gains, losses, own.group, problem.n_groups).gap
    return outcome._replace(
        residual=jnp.full_like(coef, jnp.nan).at[jnp.where(sample.mask, sample.index, length)].set(residual),
        multipliers=multipliers(own, own_coef, residual, problem.n_groups),
        gap=jnp.where(sample.size == problem.size, gap, jnp.maximum(gap, outcome.gap)),
        noise=problem.noise(coef),
    )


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
