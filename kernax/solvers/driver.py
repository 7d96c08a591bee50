"""The loops that run every solver: from Python where they can, and inside XLA when traced."""

import functools
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol

import numpy as np
from jax import lax

from kernax._runtime.arrays import Array, on_host
from kernax._runtime.compiling import compiled, is_traced
from kernax._runtime.hardware import for_thread
from kernax._runtime.progress import Progress, Status, agreed, work_clock

# Python gets control back this often, to show progress and to notice Ctrl-C.
SECONDS_PER_CALL = 0.3

type Transformation = Any
"""An `optax.GradientTransformation`. Naming it here would make every fit import Optax."""


class Settings(NamedTuple):
    """What every solver takes besides its problem."""

    fit_intercept: bool
    tol: float
    max_iter: int | None
    """None leaves the solver's own limit, which only ends hopeless fits."""
    progress: Progress
    optimizer: Transformation | None = None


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

    @classmethod
    def guess(cls, coef: Array, intercept: Array, dual: Array | None) -> "Solution":
        """A starting point, about which nothing is known."""
        return cls(coef, intercept, np.inf, np.inf, 0, False, False, dual)

    def with_origin_at(self, point: Array) -> "Solution":
        """The same linear model, for rows from which `point` has been subtracted."""
        return self._replace(intercept=self.intercept + point @ self.coef)


class State(Protocol):
    @property
    def status(self) -> Status: ...


class Solver[AnyState: State](Protocol):
    """A pytree that holds a problem."""

    def step(self, state: AnyState) -> AnyState: ...


type Report = Callable[[Any, Status], None]
"""Tells a fit's `Progress` of a state, whose status is on the host."""


def run[AnyState: State](
    solver: Solver[AnyState],
    state: AnyState,
    progress: Progress,
    first_steps: int = 1,
    report: Report | None = None,
    prepare: Callable[[AnyState], AnyState] = lambda state: state,
) -> AnyState:
    """Step until `state.status.done`. The result does not depend on where Python interrupts.

    At each interruption, `prepare` may change the state's shape.
    """
    if is_traced(solver, state):
        return _advance(solver, state, np.iinfo(np.int32).max)
    return drive(
        lambda state, count: _advance(solver, prepare(state), count), state, progress, first_steps, report
    )


def run_inner[AnyState: State](solver: Solver[AnyState], state: AnyState, progress: Progress) -> AnyState:
    """`run` for one step of an outer method, whose gap is not the fit's."""
    return run(solver, state, progress, report=lambda *_: progress.report(None))


def drive[AnyState: State](
    advance: Callable[[AnyState, int], AnyState],
    state: AnyState,
    progress: Progress,
    n_steps: int = 1,
    report: Report | None = None,
) -> AnyState:
    """Call `advance(state, n_steps)` until the state is done or the fit must stop."""
    checkpoint = progress.checkpoint if progress.may_begin() else None
    state = checkpoint.resume(state) if checkpoint else state
    status = on_host(state.status)
    while not (status.done or progress.must_stop):
        called = work_clock()
        state = advance(state, n_steps)
        status = on_host(state.status)
        (seconds,) = agreed(max(work_clock() - called, 1e-6))
        progress.seconds_stepping += seconds
        if not status.done:
            progress.may_begin(seconds / n_steps)
        n_steps = max(int(min(n_steps * SECONDS_PER_CALL / seconds, 16 * n_steps, 2**30)), 1)
        if checkpoint:
            checkpoint.offer(state, is_needed=status.done or progress.must_stop)
        if report:
            report(state, status)
        else:
            progress.report(status)
    return state


@compiled(donate=("state",))
def _advance[AnyState: State](solver: Solver[AnyState], state: AnyState, n_steps: Array) -> AnyState:
    def go_on(carry: tuple[Array, AnyState]) -> Array:
        return (carry[0] < n_steps) & ~carry[1].status.done

    return lax.while_loop(go_on, lambda carry: (carry[0] + 1, solver.step(carry[1])), (0, state))[1]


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
    seconds = None
    while not until(carry) and (seconds is None or progress.may_begin(seconds)):
        carry, seconds = _with_overhead(functools.partial(advance, carry), progress)
    return carry


def in_rising_precision[Result](
    matrices: Iterable[Any],
    attempt: Callable[[Any, Result | None], Result],
    hit_rounding: Callable[[Result], Array],
    progress: Progress,
) -> Result:
    """Call `attempt(matrix, last result)` on each matrix in turn, until rounding is not the obstacle."""
    result: Any = None
    for matrix in matrices:
        result, seconds = _with_overhead(functools.partial(attempt, matrix, result), progress)
        # float64 takes about twice as long.
        if is_traced(result) or not np.any(hit_rounding(result)) or not progress.may_begin(2 * seconds):
            break
    return result


def _with_overhead[Result](work: Callable[[], Result], progress: Progress) -> tuple[Result, float]:
    """The result, and the seconds of the work that could not have been cut short."""
    before = work_clock() - progress.seconds_stepping
    result = work()
    return result, work_clock() - progress.seconds_stepping - before


def in_parallel(jobs: Sequence[Callable[[], Any]], progress: Progress) -> list[Any]:
    """Call each job in a thread of its own. If one fails or the user interrupts, the others stop too."""
    if len(jobs) == 1:
        return [jobs[0]()]
    with ThreadPoolExecutor(len(jobs)) as pool:
        try:
            return [future.result() for future in [pool.submit(for_thread(job)) for job in jobs]]
        except BaseException:
            progress.is_cancelled = True
            raise
