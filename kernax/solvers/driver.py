"""The one loop that runs every solver: from Python where it can, and inside XLA when traced."""

import functools
import sys
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol, Self

import jax
import numpy as np
from jax import lax
from jax.experimental import multihost_utils
from tqdm.auto import tqdm

from kernax._runtime.arrays import Array, on_host, widest_float
from kernax._runtime.checkpoint import Checkpoint
from kernax._runtime.compiling import compiled, is_traced
from kernax._runtime.hardware import Hardware, using

# Python gets control back this often, to show progress and to notice Ctrl-C.
SECONDS_PER_CALL = 0.3
SECONDS_BEFORE_PROGRESS = 2.0


class Status(NamedTuple):
    """Where a solver stands."""

    gap: Array
    """The distance from optimality, in the solver's own measure."""
    n_iter: Array
    done: Array

    @classmethod
    def initial(cls, dtype: np.dtype) -> "Status":
        return cls(np.array(np.inf, dtype), np.int32(0), np.False_)


class Solution(NamedTuple):
    """Coefficients and intercepts, with one column for each target, and how far they can be trusted."""

    coef: Array
    intercept: Array
    objective: Array
    gap: Array
    n_iter: Array
    converged: Array
    hit_rounding: Array
    """Whether a more precise matrix would have got further."""
    dual: Array = None
    """Each row's cost times its pull. With every row a centre, `coef` tends to this."""
    exact_solver: bool | None = None
    """True if an exact solver found it."""

    @classmethod
    def guess(cls, coef: Array, intercept: Array, dual: Array | None) -> "Solution":
        """A starting point, about which nothing is known."""
        return cls(coef, intercept, np.inf, np.inf, 0, False, False, dual)


class State(Protocol):
    @property
    def status(self) -> Status: ...


class Solver[AnyState: State](Protocol):
    """A pytree that holds a problem.

    If its state cannot be left as it is when time runs out, `hurried()` gives the solver that winds it up.
    """

    def step(self, state: AnyState) -> AnyState: ...


class Progress:
    """Watches over one fit: its progress bar, its time limit and its checkpoint.

    `verbose` of None shows the bar on long fits, in a terminal or notebook.
    """

    def __init__(
        self, verbose: bool | None, max_time: float | None = None, checkpoint: Checkpoint | None = None
    ) -> None:
        self._verbose, self.checkpoint = verbose, checkpoint
        self._bar: Any = None
        self._counts: dict[int, int] = {}
        self._lock = threading.Lock()
        self.is_cancelled = self.is_late = False
        self._show_at = time.perf_counter() + _seconds_before_showing(verbose)
        self.deadline = time.perf_counter() + (max_time or np.inf)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def agree_on_time(self, seconds: float) -> float:
        """Update `is_late`. Every process must take the same steps, so all go by the first one's clock."""
        clock = np.array([seconds, time.perf_counter() > self.deadline], np.float32)
        if len({device.process_index for device in Hardware.current().devices}) > 1:
            clock = multihost_utils.broadcast_one_to_all(clock)
        self.is_late = bool(clock[1])
        return float(clock[0])

    def report(self, status: Status, measure: str = "gap") -> None:
        if self.is_cancelled:
            raise CancelledError
        if time.perf_counter() < self._show_at:
            return
        with self._lock:
            if self._bar is None:
                self._bar = tqdm(desc="kernax", leave=bool(self._verbose))
            self._counts[threading.get_ident()] = int(status.n_iter)
            self._bar.set_postfix({measure: f"{status.gap:.3g}"}, refresh=False)
            self._bar.update(sum(self._counts.values()) - self._bar.n)


def _seconds_before_showing(verbose: bool | None) -> float:
    # A windowed program has no stderr, and a logger that stands in for it may have only `write`.
    if sys.stderr is None or getattr(sys.stderr, "closed", False):
        return np.inf
    if verbose is not None:
        return 0 if verbose else np.inf
    is_terminal = hasattr(sys.stderr, "isatty") and sys.stderr.isatty()
    return SECONDS_BEFORE_PROGRESS if is_terminal or "ipykernel" in sys.modules else np.inf


def run[AnyState: State](
    solver: Solver[AnyState], state: AnyState, progress: Progress, first_steps: int = 1
) -> AnyState:
    """Step until `state.status.done`. The result does not depend on where Python interrupts."""
    if is_traced(solver, state):
        return _advance(solver, state, np.iinfo(np.int32).max)
    state = drive(functools.partial(_advance, solver), state, progress, first_steps)
    while progress.is_late and hasattr(solver, "hurried") and not state.status.done:
        state = _advance(solver.hurried(), state, first_steps)
    return state


def drive[AnyState: State](
    advance: Callable[[AnyState, int], AnyState], state: AnyState, progress: Progress, n_steps: int = 1
) -> AnyState:
    """Call `advance(state, n_steps)` until the state is done or the time is up."""
    checkpoint = None if progress.is_late else progress.checkpoint
    state = checkpoint.resume(state) if checkpoint else state
    status = on_host(state.status)
    while not (status.done or progress.is_late):
        called = time.perf_counter()
        state = advance(state, n_steps)
        status = on_host(state.status)
        seconds = progress.agree_on_time(time.perf_counter() - called)
        n_steps = max(int(min(n_steps * SECONDS_PER_CALL / seconds, 16 * n_steps, 2**30)), 1)
        if checkpoint:
            checkpoint.offer(state, is_needed=status.done or progress.is_late)
        progress.report(status)
    return state


@compiled(donate=("state",))
def _advance[AnyState: State](solver: Solver[AnyState], state: AnyState, n_steps: Array) -> AnyState:
    def go_on(carry: tuple[Array, AnyState]) -> Array:
        return (carry[0] < n_steps) & ~carry[1].status.done

    return lax.while_loop(go_on, lambda carry: (carry[0] + 1, solver.step(carry[1])), (0, state))[1]


def in_parallel(jobs: Sequence[Callable[[], Any]], progress: Progress) -> list[Any]:
    """Call each job in a thread of its own. If one fails or the user interrupts, the others stop too."""
    if len(jobs) == 1:
        return [jobs[0]()]
    allows_float64, hardware = widest_float() == np.float64, Hardware.current()

    def call(job: Callable[[], Any]) -> Any:
        with jax.enable_x64(allows_float64), using(hardware):  # threads inherit neither
            return job()

    with ThreadPoolExecutor(len(jobs)) as pool:
        try:
            return list(pool.map(call, jobs))
        except BaseException:
            progress.is_cancelled = True
            raise


def in_rising_precision(
    matrices: Iterable[Any],
    attempt: Callable[[Any, Solution | None], Solution],
    start: Solution | None,
    progress: Progress,
) -> Solution:
    """Call `attempt(matrix, start)` on each, from the last answer, until rounding is not the obstacle."""
    for matrix in matrices:
        solution = attempt(matrix, start)
        if is_traced(solution) or progress.is_late or not np.any(solution.hit_rounding):
            break
        start = solution if np.isfinite(solution.objective) else start
    return solution


def repeat(
    advance: Callable[[Any], Any],
    carry: Any,
    until: Callable[[Any], Array],
    progress: Progress,
    inputs: Any = None,
) -> Any:
    """The loop around `run`, for solvers that rebuild their problem between rounds.

    `inputs` is whatever else `advance` reads that may be traced.
    """
    if is_traced(carry, inputs):
        return lax.while_loop(lambda carry: ~until(carry), advance, carry)
    while not until(carry):
        carry = advance(carry)
        if progress.is_late:
            break
    return carry


class Settings(NamedTuple):
    """What every solver takes besides its problem. None leaves the choice to the solver."""

    fit_intercept: bool
    tol: Any
    max_iter: int | None
    progress: Progress
