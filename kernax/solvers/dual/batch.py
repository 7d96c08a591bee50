"""Many problems on one kernel matrix, solved in one compiled program with one cache."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kernax._arrays import Array, bucket, namespace, on_host, pad
from kernax._pytree import PyTree
from kernax.matrices.cache import prepare_for_reuse
from kernax.matrices.matrix import KernelMatrix
from kernax.matrices.source import Source
from kernax.solvers.driver import Progress, Status, run
from kernax.solvers.dual.decomposition import SHRINK_MARGIN, Decomposition, DualState
from kernax.solvers.dual.problem import Problem, Variables, multipliers

SETS_PER_STEP = 16
# A problem up to this long is a single working set.
WHOLE = 1728
# Half this needs more passes over the rows, and twice this has a block too big for the cache.
SET_SIZE = 1152


class Options(NamedTuple):
    progress: Progress
    max_iter: int | None = None
    """For each problem. The default only ends hopeless fits, and grows with the problem."""
    cache_bytes: float = np.inf
    shrinking: bool = True
    hard_margin: bool = False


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

    def problem(self, number: Array) -> Decomposition:
        stack = self.problems
        variables, size, tol = jax.tree.map(
            lambda rows: rows[number], (stack.variables, stack.size, stack.tol)
        )
        return stack.replace(variables=variables, size=size, tol=tol)

    def step(self, state: BatchState) -> BatchState:
        problem = self.problem(state.current)
        fresh = problem.start(state.outcome.coef[state.current])
        inner = jax.tree.map(lambda new, old: jnp.where(state.is_new, new, old), fresh, state.inner)
        _, inner, cache = lax.while_loop(
            lambda carry: (carry[0] < SETS_PER_STEP) & ~carry[1].status.done,
            lambda carry: (carry[0] + 1, *problem.step(carry[1], carry[2])),
            (0, inner, state.cache),
        )
        point, (gap, n_iter, done) = inner.point, inner.status
        intercepts = multipliers(problem.variables, *point, problem.n_groups)
        result = Outcome(
            *point, intercepts, gap, problem.noise(point.coef), n_iter, problem.is_inseparable(point)
        )
        outcome = jax.tree.map(lambda whole, row: whole.at[state.current].set(row), state.outcome, result)
        current = state.current + done
        status = Status(gap, outcome.n_iter.sum(dtype=gap.dtype), current == self.n_problems)
        return BatchState(current, done, inner, cache, outcome, status)


class DualSolver:
    """Solves lists of problems on one source. Its matrix and cache last from one list to the next."""

    def __init__(self, source: Source, tol: float, options: Options) -> None:
        self.source, self.options = source, options
        self._matrices = source.matrices(max(tol, 1e-3))
        self._matrix: KernelMatrix = next(self._matrices)
        self._cache: Any = None

    def solve(self, problems: Sequence[Problem]) -> list[Outcome]:
        """Each problem's outcome, going on in float64 with those for which float32 is too coarse."""
        outcomes = self._solve_all(problems)
        if self.source.is_traced:
            return outcomes
        coarse = [i for i, (p, o) in enumerate(zip(problems, outcomes, strict=True)) if _is_coarse(p, o)]
        if coarse and (finer := next(self._matrices, None)):
            self._matrix, self._cache = finer, None
            again = [problems[i].starting_at(outcomes[i].coef) for i in coarse]
            for i, outcome in zip(coarse, self._solve_all(again), strict=True):
                outcomes[i] = outcome._replace(n_iter=outcome.n_iter + outcomes[i].n_iter)
        return outcomes

    def _solve_all(self, problems: Sequence[Problem]) -> list[Outcome]:
        sizes = np.array([len(problem.start) for problem in problems])
        if self._cache is None:
            room = min(self.options.cache_bytes, self.source.budget / 2)
            self._matrix, self._cache = prepare_for_reuse(
                self._matrix, 0 if self.source.is_traced else room, sizes
            )
        # Each length compiles a program, so only far smaller problems get one of their own.
        levels = (np.log(sizes.max() / np.maximum(sizes, min(sizes.max(), 288))) / np.log(4)).astype(int)
        outcomes: dict[int, Outcome] = {}
        for level in np.unique(levels):
            members = np.flatnonzero(levels == level)
            outcomes |= zip(members, self._solve_alike([problems[i] for i in members]), strict=True)
        return [outcomes[i] for i in range(len(problems))]

    def _solve_alike(self, problems: Sequence[Problem]) -> list[Outcome]:
        sizes, options, n_groups = (
            [len(problem.start) for problem in problems],
            self.options,
            problems[0].n_groups,
        )
        length, count = bucket(max(sizes)), len(problems)
        if count > 10 and max(sizes) <= WHOLE:  # many problems repay a closer fit
            step = 288 if max(sizes) > 288 else 96
            length = -(-max(sizes) // step) * step
        variables, start = _stack([(problem.variables, problem.start) for problem in problems], length)
        dtype, xp = start.dtype, namespace([problem.tol for problem in problems])
        stack = Decomposition(
            matrix=self._matrix,
            variables=variables,
            size=np.array(sizes, np.int32),
            tol=xp.array([problem.tol for problem in problems], dtype),
            max_iter=np.int32(
                min(20_000 * (1000 + max(sizes)) if options.max_iter is None else options.max_iter, 2e9)
            ),
            shrink_margin=SHRINK_MARGIN if options.shrinking else 1e30,
            # Polishing a few tiny problems is free, and makes them independent of the order of their rows.
            aim=1e-6 if length <= 144 and count <= 10 else 0.9,
            n_groups=n_groups,
            set_size=length if length <= WHOLE else SET_SIZE,
            hard_margin=options.hard_margin,
            has_slack=problems[0].has_slack,
        )
        batch = Batch(stack, count)
        inner = jax.tree.map(
            lambda leaf: np.zeros(leaf.shape, leaf.dtype), _first_state.eval_shape(batch, start)
        )
        numbers, counts = np.zeros(count, dtype), np.zeros(count, np.int32)
        outcome = Outcome(
            start, 0 * start, np.zeros((count, n_groups), dtype), numbers, numbers, counts, counts > 0
        )
        status = Status(numbers[0], numbers[0], np.False_)
        state = BatchState(np.int32(0), np.True_, inner, self._cache, outcome, status)
        state = run(batch, state, options.progress, first_steps=4, lean=self._matrix.dtype == np.float32)
        self._cache, outcome = state.cache, on_host(state.outcome)
        rows = (Outcome(*fields) for fields in zip(*outcome, strict=True))
        return [
            row._replace(coef=row.coef[:size], residual=row.residual[:size])
            for row, size in zip(rows, sizes, strict=True)
        ]


def _is_coarse(problem: Problem, outcome: Outcome) -> bool:
    return not outcome.noise <= problem.tol or outcome.is_inseparable or not np.isfinite(outcome.gap)


def _stack(trees: Sequence[tuple[Variables, Array]], length: int) -> tuple[Variables, Array]:
    """Pad every field with zeros, which leaves a variable no room to move."""
    xp, sizes = namespace(trees), [len(start) for _, start in trees]

    def stack(*fields: Array) -> Array:
        dtype = np.int32 if jnp.issubdtype(jnp.result_type(fields[0]), jnp.integer) else trees[0][1].dtype
        if xp is jnp:
            return jnp.stack(
                [pad(jnp.full(size, field, dtype), length) for size, field in zip(sizes, fields, strict=True)]
            )
        table = np.zeros((len(fields), length), dtype)
        for row, size, field in zip(table, sizes, fields, strict=True):
            row[:size] = field
        return table

    return jax.tree.map(stack, *trees)


@jax.jit
def _first_state(batch: Batch, start: Array) -> DualState:
    return batch.problem(0).start(start[0])
