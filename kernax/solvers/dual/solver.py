"""The way in: from a list of problems to batches, in the precision that they need."""

import functools
import itertools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from kernax._runtime.arrays import Array, bucket, namespace, on_host, pad, take
from kernax._runtime.progress import Progress, Status
from kernax._runtime.sizes import CPU
from kernax.matrices.cache import NoCache, empty_cache
from kernax.matrices.host import HostKernel
from kernax.matrices.matrix import KernelMatrix
from kernax.matrices.source import BYTES_PER_ROW, Source
from kernax.solvers.driver import in_parallel, in_rising_precision, run
from kernax.solvers.dual.batch import Batch, BatchState, Outcome, SideBySide
from kernax.solvers.dual.cells import started_from_cells
from kernax.solvers.dual.decomposition import SHRINK_MARGIN, Decomposition
from kernax.solvers.dual.problem import Problem, Variables

FIRST_STEPS = 4
MANY_PROBLEMS = 10
# The limit on SMO's steps, which only ends hopeless fits. A small problem counts as 1,000 rows more.
STEPS_PER_ROW = 20_000


class DualSettings(NamedTuple):
    progress: Progress
    max_iter: int | None
    """For each problem."""
    cache_bytes: int
    shrinking: bool
    hard_margin: bool
    starts_from_cells: bool


class DualSolver:
    """Solves lists of problems on one source. Its matrix and cache last from one list to the next."""

    def __init__(self, source: Source, matrices: Iterator[KernelMatrix], settings: DualSettings) -> None:
        self.source, self.settings = source, settings
        self._matrix, self._finer_matrices = next(matrices), matrices
        self._cache: Any = None

    def solve(self, problems: Sequence[Problem], steps_per_row: int = STEPS_PER_ROW) -> list[Outcome]:
        """Each problem's outcome, going on in float64 with those for which float32 is too coarse."""
        longest = max(len(problem.start) for problem in problems)
        max_iter = self.settings.max_iter
        max_iter = steps_per_row * (1000 + longest) if max_iter is None else max_iter

        if self.settings.starts_from_cells:
            solve = functools.partial(self._solve_all, max_iter=max_iter)
            problems = [started_from_cells(problem, self.source, solve) for problem in problems]

        def find_coarse(outcomes: list[Outcome]) -> list[bool]:
            return list(map(_is_coarse, problems, outcomes))

        def attempt(matrix: KernelMatrix, last: list[Outcome] | None) -> list[Outcome]:
            if last is None:
                return self._solve_in_turns(problems, max_iter)
            self._matrix, self._cache = matrix, None
            return go_on(problems, last, find_coarse(last), lambda some: self._solve_all(some, max_iter))

        matrices = itertools.chain([self._matrix], self._finer_matrices)
        return in_rising_precision(matrices, attempt, find_coarse, self.settings.progress)

    def _solve_in_turns(self, problems: Sequence[Problem], max_iter: int) -> list[Outcome]:
        """Against a deadline, large problems take ever longer turns, so that none is left untouched."""
        progress, sizes = self.settings.progress, self._matrix.hardware.sizes
        n_large = sum(len(problem.start) > sizes.whole_problem for problem in problems)
        turn = min(sizes.working_set // 4, max_iter) if progress.is_timed and n_large > 1 else max_iter
        outcomes, n_taken = self._solve_all(problems, turn), turn
        while n_taken < max_iter and not progress.must_stop:
            if not any(o.n_iter >= turn and o.gap > p.tol for p, o in zip(problems, outcomes, strict=True)):
                break
            turn = min(4 * turn, max_iter - n_taken)
            # Those that are done go along too, since another number of problems would compile afresh.
            everyone, solve = [True] * len(problems), functools.partial(self._solve_all, max_iter=turn)
            outcomes, n_taken = go_on(problems, outcomes, everyone, solve), n_taken + turn
        return outcomes

    def _solve_all(self, problems: Sequence[Problem], max_iter: int) -> list[Outcome]:
        if self._cache is None:
            room = 0 if self._matrix.is_stored else self.settings.cache_bytes
            self._cache = empty_cache(self._matrix, room, len(problems)) if room else NoCache()
        # Each length compiles a program, so only problems a quarter as long get one of their own.
        sizes = np.array([len(problem.start) for problem in problems])
        levels = np.log2(sizes.max() / np.maximum(sizes, min(int(sizes.max()), 288))) // 2
        outcomes: dict[int, Outcome] = {}
        for level in np.unique(levels):
            members = np.flatnonzero(levels == level).tolist()
            outcomes |= zip(members, self._solve_alike([problems[i] for i in members], max_iter), strict=True)
        return [outcomes[i] for i in range(len(problems))]

    def _solve_alike(self, problems: Sequence[Problem], max_iter: int) -> list[Outcome]:
        lengths, sizes = [len(problem.start) for problem in problems], self._matrix.hardware.sizes
        length = _padded_length(max(lengths), len(problems))
        variables, start = _stack(problems, length)
        n_lanes = self._count_lanes(len(problems), length)
        tols = [problem.tol for problem in problems]
        stack = Decomposition(
            matrix=self._matrix.within(self.source.budget // n_lanes),
            variables=variables,
            size=np.array(lengths, np.int32),
            tol=namespace(tols).array(tols, start.dtype),
            max_iter=np.int32(min(max_iter, 2e9)),
            shrink_margin=SHRINK_MARGIN if self.settings.shrinking else 1e30,
            # Polishing a few tiny problems is free, and makes them independent of the order of their rows.
            aim=1e-6 if length <= 144 and len(problems) <= MANY_PROBLEMS else 0.9,
            n_groups=problems[0].n_groups,
            set_size=length if length <= sizes.whole_problem else sizes.working_set,
            hard_margin=self.settings.hard_margin,
            has_slack=problems[0].has_slack,
        )
        lanes = self._run([_lane(stack, start, lane, n_lanes) for lane in range(n_lanes)])
        rows = [list(zip(*lane, strict=True)) for lane in lanes]
        outcomes = []
        for number, size in enumerate(lengths):
            coef, residual, *rest = rows[number % n_lanes][number // n_lanes]
            outcomes.append(Outcome(coef[:size], residual[:size], *rest))
        return outcomes

    def _count_lanes(self, count: int, length: int) -> int:
        """How many problems to work on at once."""
        matrix, sizes = self._matrix, self._matrix.hardware.sizes
        if self.source.is_traced or len(matrix.hardware.devices) > 1:
            return 1
        if sizes.lanes:  # a lane holds a few copies of its block, its vectors and its own rows
            block_bytes = min(length, sizes.working_set) ** 2 * matrix.dtype.itemsize
            lane_bytes = 4 * block_bytes + length * (2 * BYTES_PER_ROW + 16 * matrix.row_length)
            most = max(min(sizes.lanes, self.source.budget // 3 // lane_bytes), 1)
            return math.ceil(count / math.ceil(count / most))  # the fewest that need no more turns
        if self.settings.progress.checkpoint:  # it counts on the runs coming in order
            return 1
        # Neither a cache nor a Python function is safe to share among threads.
        is_shareable = isinstance(self._cache, NoCache) and not matrix.kernel.contains(HostKernel)
        if length > sizes.shared_cores_rows or not is_shareable:
            return 1
        return max(min(os.cpu_count() or 1, count, count * length // sizes.variables_per_thread), 1)

    def _run(self, lanes: list[tuple[Batch, Array]]) -> list[Outcome]:
        progress, batches = self.settings.progress, [batch for batch, _ in lanes]
        if self._matrix.hardware.sizes.lanes and len(lanes) > 1:
            firsts = [batch.start(start, self._cache) for batch, start in lanes]
            end = on_host(run(*SideBySide.start(batches, firsts), progress).lanes)
            return [self._outcome(batch, take(end, lane)) for lane, batch in enumerate(batches)]

        def make_room(state: BatchState) -> BatchState:
            return state._replace(cache=state.cache.grown(self.settings.cache_bytes))

        def run_lane(batch: Batch, start: Array) -> Outcome:
            def report(state: BatchState, status: Status) -> None:
                share_done = int(state.current) / batch.n_problems
                progress.report(status, share_done if batch.n_problems > MANY_PROBLEMS else None)

            # Most small problems end in one call. A step is one problem, however short.
            set_size, length = batch.problems.matrix.hardware.sizes.working_set, start.shape[1]
            first_steps = FIRST_STEPS * max(set_size // length, 1) if length <= 16 * set_size else 1
            first_steps = first_steps if isinstance(self._cache, NoCache) else 1  # it may have to grow
            state = run(batch, batch.start(start, self._cache), progress, first_steps, report, make_room)
            self._cache = state.cache
            return self._outcome(batch, state)

        return in_parallel([functools.partial(run_lane, *lane) for lane in lanes], progress)

    def _outcome(self, batch: Batch, state: BatchState) -> Outcome:
        is_cut_short = self.settings.progress.must_stop and not state.status.done
        return on_host(batch.wound_up(state.outcome, state.current) if is_cut_short else state.outcome)


def go_on(
    problems: Sequence[Problem],
    outcomes: Sequence[Outcome],
    is_chosen: Sequence[bool],
    solve: Callable[[list[Problem]], list[Outcome]],
) -> list[Outcome]:
    """The outcomes after solving the chosen problems again, each from where it ended."""
    outcomes, chosen = list(outcomes), np.flatnonzero(is_chosen).tolist()
    again = solve([problems[i].starting_at(outcomes[i].coef) for i in chosen])
    for i, outcome in zip(chosen, again, strict=True):
        outcomes[i] = outcome._replace(n_iter=outcome.n_iter + outcomes[i].n_iter)
    return outcomes


def _padded_length(longest: int, count: int) -> int:
    """Many short problems repay a program that fits them more closely than the usual buffer."""
    if count <= MANY_PROBLEMS or longest > CPU.whole_problem:
        return bucket(longest)
    step = 288 if longest > 576 else 32
    return -(-longest // step) * step


def _lane(stack: Decomposition, start: Array, lane: int, n_lanes: int) -> tuple[Batch, Array]:
    """Every `n_lanes`-th problem. Lanes are padded to one length, so that they share a program."""
    members = np.arange(lane, len(start), n_lanes)
    padded = np.resize(members, -(-len(start) // n_lanes))
    variables, size, tol, start = take((stack.variables, stack.size, stack.tol, start), padded)
    return Batch(stack.replace(variables=variables, size=size, tol=tol), len(members)), start


def _is_coarse(problem: Problem, outcome: Outcome) -> bool:
    return not outcome.noise <= problem.tol or outcome.is_inseparable or not math.isfinite(outcome.gap)


def _stack(problems: Sequence[Problem], length: int) -> tuple[Variables, Array]:
    """The variables and starts, each padded with zeros, which leave a variable no room to move."""
    sizes, starts = [len(problem.start) for problem in problems], [problem.start for problem in problems]
    is_real = np.arange(length) < np.array(sizes)[:, None]

    def stack(fields: Sequence[Array]) -> Array:
        xp = namespace(fields)
        dtype = np.int32 if jnp.issubdtype(jnp.result_type(fields[0]), jnp.integer) else starts[0].dtype
        if xp is jnp:
            return jnp.stack(
                [pad(jnp.full(size, field, dtype), length) for size, field in zip(sizes, fields, strict=True)]
            )
        table = np.zeros(is_real.shape, dtype)
        table[is_real] = np.concatenate(fields) if np.ndim(fields[0]) else np.repeat(fields, sizes)
        return table

    fields = zip(*(problem.variables for problem in problems), strict=True)
    return Variables._make(map(stack, fields)), stack(starts)
