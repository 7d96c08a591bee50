"""A piecewise-quadratic loss, minimised through its dual with one problem for each target."""

from typing import NamedTuple

import numpy as np

from kernax._runtime.arrays import Array, bucket, cast, namespace, on_host, pad
from kernax._runtime.compiling import compiled
from kernax.losses import PiecewiseQuadratic, Quantile
from kernax.solvers.driver import Settings, Solution, repeat
from kernax.solvers.dual import formulations
from kernax.solvers.dual.batch import Outcome
from kernax.solvers.dual.solver import DualSolver
from kernax.solvers.spread import median_deviation

MAX_TIGHTENINGS = 8
# LIBSVM's gap is usually over this many times the relative duality gap.
ROUGH_TIGHTNESS = 25


class InseparableError(ValueError):
    def __init__(self) -> None:
        super().__init__(
            "C=inf asks for a hard margin, but the classes cannot be separated with this kernel. "
            "Use a finite C, or a narrower kernel (a larger gamma)."
        )


class _Attempt(NamedTuple):
    solution: Solution
    tightness: Array
    """For each target, the share of the tolerance that its violations are held to."""
    n_attempts: Array
    can_improve: Array


def solve_dual(
    solver: DualSolver,
    loss: PiecewiseQuadratic,
    y: Array,
    weights: Array,
    C: Array,
    settings: Settings,
    guess: Array | None,
    is_rough: bool,
) -> Solution:
    """The gap is the larger of LIBSVM's, in units of y's spread, and the relative duality gap.

    At large C the first can be small while the second is not, so the first is tightened until both are.
    If the fit `is_rough`, the first counts for far less.
    """
    source, fit_intercept, tol, progress = (
        solver.source,
        settings.fit_intercept,
        settings.tol,
        settings.progress,
    )
    xp, (n_rows, n_targets) = namespace(y, weights, C, loss), y.shape
    unit = xp.ones_like(y[0]) if loss.needs_signs else median_deviation(y, weights)
    rows, length = np.arange(n_rows, dtype=np.int32), bucket(n_rows)
    first_tightness = ROUGH_TIGHTNESS if is_rough else 1

    def attempt(last: _Attempt) -> _Attempt:
        problems = []
        for target, (guess, share) in enumerate(
            zip(last.solution.coef.T, unit * last.tightness, strict=True)
        ):
            own = _for_target(loss, target)
            problem = formulations.for_loss(own, rows, y[:, target], weights, C, tol * share, fit_intercept)
            if not fit_intercept:
                guess = namespace(guess).append(guess, -guess.sum())
            problems.append(problem.starting_near(guess))
        outcomes = solver.solve(problems)
        xp = namespace(outcomes)
        outcome = Outcome(*(xp.stack(fields, axis=-1) for fields in zip(*outcomes, strict=True)))
        if solver.settings.hard_margin and outcome.is_inseparable.any():
            raise InseparableError
        coef, intercept = outcome.coef[:n_rows], fit_intercept * outcome.multipliers[0]
        padded = (pad(part, length) for part in (y, weights[:, None], coef, outcome.residual[:n_rows]))
        objective, duality_gap = on_host(_objectives(loss, C, intercept, *padded))
        violation = outcome.worst_gap / unit
        if progress.must_stop:  # without all the residuals there is no objective
            duality_gap = np.where(np.isnan(duality_gap), violation, duality_gap)
        gap = xp.maximum(violation / first_tightness, duality_gap).max()
        n_iter = last.solution.n_iter + outcome.n_iter.max()
        solution = Solution(coef, intercept, objective.sum(), gap, n_iter, gap <= tol, np.False_, coef)
        tightness = xp.where(
            duality_gap > tol,
            last.tightness * xp.maximum(tol / 2 / xp.maximum(duality_gap, tol), 0.01),
            last.tightness,
        )
        return _Attempt(solution, tightness, last.n_attempts + 1, xp.all(violation <= tol * last.tightness))

    def is_done(last: _Attempt) -> Array:
        return last.solution.converged | ~last.can_improve | (last.n_attempts >= MAX_TIGHTENINGS)

    guess = xp.zeros_like(y) if guess is None else guess
    start = cast(Solution(guess, 0 * y[0], np.inf, np.inf, np.int32(0), np.False_, np.False_, guess), y.dtype)
    first = _Attempt(start, xp.full(n_targets, first_tightness, y.dtype), np.int32(0), np.True_)
    return repeat(
        attempt, first, is_done, progress, (source.kernel, source.rows, source.index, loss, weights, C)
    ).solution


def _for_target(loss: PiecewiseQuadratic, target: int) -> PiecewiseQuadratic:
    return Quantile(loss.quantile[target]) if isinstance(loss, Quantile) and np.ndim(loss.quantile) else loss


@compiled()
def _objectives(
    loss: PiecewiseQuadratic,
    C: Array,
    intercept: Array,
    y: Array,
    weights: Array,
    coef: Array,
    residual: Array,
) -> tuple[Array, Array]:
    """Each target's objective and relative duality gap. An infinite C makes the loss a constraint."""
    xp, form, cost = namespace(y), loss.dual_form(y), C * weights
    shrinkage = xp.where(cost > 0, form.ridge * coef / cost, 0)
    values = y - residual - shrinkage
    penalty = xp.sum(coef * values, axis=0) / 2
    objective = penalty + xp.sum(
        xp.where(xp.isfinite(cost), cost, 0) * loss.value(y, values + intercept), axis=0
    )
    bound = xp.sum(coef * (y - intercept - shrinkage / 2) - form.epsilon * xp.abs(coef), axis=0) - penalty
    return objective, xp.where(coef.any(axis=0) & xp.isfinite(C), 1 - bound / objective, 0)
