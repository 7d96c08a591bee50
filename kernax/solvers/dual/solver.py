"""The way in: from a list of problems to batches, in the precision that they need."""

import functools
import math
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from kernax._runtime.arrays import Array, bucket, namespace, on_host, pad, take
from kernax.matrices.cache import NoCache, prepare_for_reuse
from kernax.matrices.host import HostKernel
from kernax.matrices.matrix import KernelMatrix
from kernax.matrices.source import BYTES_PER_ROW, Source
from kernax.solvers.driver import Progress, in_parallel, run
from kernax.solvers.dual.batch import SETS_PER_STEP, Batch, Outcome, SideBySide
from kernax.solvers.dual.decomposition import SHRINK_MARGIN, Decomposition
from kernax.solvers.dual.problem import Problem, Variables
from kernax.solvers.dual.working_set import GPU_SET_SIZE

# A problem up to this long is a single working set.
WHOLE = 1728
# Half this needs more passes over the rows, and twice this has a block too big for the cache.
SET_SIZE = 1152
# Twice the multiprocessors of an H100.
GPU_LANES = 264
# Problems up to this long spend much of their time in SMO, which uses one core, so they run side by side.
SHARED_CORES = 18432
# Fewer variables than this are solved in the time that it takes to start a thread.
VARIABLES_PER_THREAD = 1728
# Most small problems end within this many steps, and so in one call.
FIRST_STEPS = 4
# The limit on SMO's steps, which only ends hopeless fits. A small problem counts as 1,000 rows more.
STEPS_PER_ROW = 20_000


class Options(NamedTuple):
    progress: Progress
    max_iter: int | None = None
    """For each problem."""
    cache_bytes: float = np.inf
    shrinking: bool = True
    hard_margin: bool = False


class DualSolver:
    """Solves lists of problems on one source. Its matrix and cache last from one list to the next."""

    def __init__(self, source: Source, tol: float, options: Options) -> None:
        self.source, self.options = source, options
        self._matrices = source.matrices(max(tol, 1e-3))
        self._matrix: KernelMatrix = next(self._matrices)
        self._cache: Any = None

    def solve(self, problems: Sequence[Problem], steps_per_row: int = STEPS_PER_ROW) -> list[Outcome]:
        """Each problem's outcome, going on in float64 with those for which float32 is too coarse."""
        outcomes = self._solve_all(problems, steps_per_row)
        if self.source.is_traced:
            return outcomes
        coarse = [i for i, (p, o) in enumerate(zip(problems, outcomes, strict=True)) if _is_coarse(p, o)]
        if coarse and not self.options.progress.is_late and (finer := next(self._matrices, None)):
            self._matrix, self._cache = finer, None
            again = [problems[i].starting_at(outcomes[i].coef) for i in coarse]
            for i, outcome in zip(coarse, self._solve_all(again, steps_per_row), strict=True):
                outcomes[i] = outcome._replace(n_iter=outcome.n_iter + outcomes[i].n_iter)
        return outcomes

    def _solve_all(self, problems: Sequence[Problem], steps_per_row: int) -> list[Outcome]:
        sizes = np.array([len(problem.start) for problem in problems])
        if self._cache is None:
            # A cache would be part of the state, and is far too large to save.
            may_cache = not (self.source.is_traced or self.options.progress.checkpoint)
            # The rows are copied as they are gathered, and again, in float64, into the model.
            copies = 3 * sum(leaf.nbytes for leaf in jax.tree.leaves(self._matrix.X)) if may_cache else 0
            room = may_cache * min(self.options.cache_bytes, max(self.source.budget / 2 - copies, 0))
            self._matrix, self._cache = prepare_for_reuse(self._matrix, room, sizes)
        # Each length compiles a program, so only far smaller problems get one of their own.
        levels = (np.log(sizes.max() / np.maximum(sizes, min(int(sizes.max()), 288))) / np.log(4)).astype(int)
        outcomes: dict[int, Outcome] = {}
        for level in np.unique(levels):
            members = np.flatnonzero(levels == level).tolist()
            found = self._solve_alike([problems[i] for i in members], steps_per_row)
            outcomes |= zip(members, found, strict=True)
        return [outcomes[i] for i in range(len(problems))]

    def _solve_alike(self, problems: Sequence[Problem], steps_per_row: int) -> list[Outcome]:
        sizes, options = [len(problem.start) for problem in problems], self.options
        length, count = bucket(max(sizes)), len(problems)
        if count > 10 and max(sizes) <= WHOLE:  # many problems repay a closer fit
            step = 288 if max(sizes) > 288 else 96 if count < 300 else 32
            length = -(-max(sizes) // step) * step
        variables, start = _stack(problems, length)
        dtype, xp = start.dtype, namespace([problem.tol for problem in problems])
        max_iter = steps_per_row * (1000 + max(sizes)) if options.max_iter is None else options.max_iter
        whole, set_size = (GPU_SET_SIZE, GPU_SET_SIZE) if self._matrix.hardware.is_gpu else (WHOLE, SET_SIZE)
        n_lanes = self._count_lanes(count, length)
        stack = Decomposition(
            matrix=self._matrix.within(self.source.budget // n_lanes),
            variables=variables,
            size=np.array(sizes, np.int32),
            tol=xp.array([problem.tol for problem in problems], dtype),
            max_iter=np.int32(min(max_iter, 2e9)),
            shrink_margin=SHRINK_MARGIN if options.shrinking else 1e30,
            # Polishing a few tiny problems is free, and makes them independent of the order of their rows.
            aim=1e-6 if length <= 144 and count <= 10 else 0.9,
            n_groups=problems[0].n_groups,
            set_size=length if length <= whole else set_size,
            hard_margin=options.hard_margin,
            has_slack=problems[0].has_slack,
        )
        lanes = self._run([_lane(stack, start, lane, n_lanes) for lane in range(n_lanes)])
        rows = [list(zip(*lane, strict=True)) for lane in lanes]
        outcomes = []
        for number, size in enumerate(sizes):
            coef, residual, *rest = rows[number % n_lanes][number // n_lanes]
            outcomes.append(Outcome(coef[:size], residual[:size], *rest))
        return outcomes

    def _count_lanes(self, count: int, length: int) -> int:
        """How many problems to work on at once."""
        hardware = self._matrix.hardware
        if self.source.is_traced or len(hardware.devices) > 1:
            return 1
        if hardware.is_gpu:  # a lane holds a few copies of its block, its vectors and its own rows
            block_bytes = min(length, GPU_SET_SIZE) ** 2 * self._matrix.dtype.itemsize
            lane_bytes = 4 * block_bytes + length * (2 * BYTES_PER_ROW + 16 * self._matrix.row_length)
            most = max(min(GPU_LANES, self.source.budget // 3 // lane_bytes), 1)
            return math.ceil(count / math.ceil(count / most))  # the fewest that need no more turns
        if self.options.progress.checkpoint:  # it counts on the runs coming in order
            return 1
        # Neither a cache nor a Python function is safe to share among threads.
        is_shareable = isinstance(self._cache, NoCache) and not self._matrix.kernel.contains(HostKernel)
        if length > SHARED_CORES or not is_shareable:
            return 1
        return max(min(os.cpu_count() or 1, count, count * length // VARIABLES_PER_THREAD), 1)

    def _run(self, lanes: list[tuple[Batch, Array]]) -> list[Outcome]:
        progress, is_gpu = self.options.progress, self._matrix.hardware.is_gpu
        if is_gpu and len(lanes) > 1:
            firsts = [batch.start(start, self._cache) for batch, start in lanes]
            together = on_host(
                run(*SideBySide.start([batch for batch, _ in lanes], firsts), progress).lanes.outcome
            )
            return [Outcome._make(fields) for fields in zip(*together, strict=True)]

        def run_lane(batch: Batch, start: Array) -> Outcome:
            first_steps = FIRST_STEPS if batch.sets_per_step == SETS_PER_STEP else 1
            first_steps *= max(1152 // start.shape[1], 1)  # a step is one problem, however short
            state = run(batch, batch.start(start, self._cache), progress, first_steps)
            self._cache = state.cache
            return on_host(state.outcome)

        return in_parallel([functools.partial(run_lane, *lane) for lane in lanes], progress)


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
