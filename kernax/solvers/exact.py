"""The exact model on all rows, by the method that suits the loss."""

from typing import NamedTuple

import numpy as np

from kernax._runtime.arrays import Array, bucket, cast, namespace, on_host, pad
from kernax._runtime.compiling import compiled
from kernax.losses import JointLoss, Loss, MulticlassHinge, PiecewiseQuadratic, Softmax, Squared
from kernax.matrices.cache import is_costly
from kernax.matrices.matrix import KernelMatrix
from kernax.matrices.source import Source
from kernax.matrices.stored import store
from kernax.solvers.driver import Settings, Solution, in_rising_precision, repeat
from kernax.solvers.dual import formulations
from kernax.solvers.dual.batch import Outcome
from kernax.solvers.dual.solver import DualSolver, Options
from kernax.solvers.joint_hinge import solve_joint_hinge
from kernax.solvers.newton import solve_newton
from kernax.solvers.ridge import solve_ridge
from kernax.solvers.spread import median_deviation

DEFAULT_TOL = 1e-3
MAX_TIGHTENINGS = 8


class InseparableError(ValueError):
    def __init__(self) -> None:
        super().__init__(
            "C=inf asks for a hard margin, but the classes cannot be separated with this kernel. "
            "Use a finite C, or a narrower kernel (a larger gamma)."
        )


def to_alpha(C: Array) -> Array:
    """The ridge penalty that makes the squared loss's problem."""
    return 1 / namespace(C).reshape(C, 1)


def solve_exact(
    source: Source, loss: Loss, y: Array, weights: Array, C: Array, settings: Settings, init: Solution | None
) -> Solution:
    """Minimise ½‖f‖² + C Σ_i weights_i·loss(y_i, f(x_i)). `init.coef` is a guess at the dual."""
    if type(loss) is Squared:
        return solve_ridge(source, y, weights, to_alpha(C), settings, init and init.coef)
    settings = settings._replace(tol=settings.tol or DEFAULT_TOL)
    if isinstance(loss, PiecewiseQuadratic):
        return _solve_dual(source, loss, y, weights, C, settings, init)
    if isinstance(loss, JointLoss) and not isinstance(loss, MulticlassHinge | Softmax):
        raise ValueError(f"There is no exact solver for {type(loss).__name__}. Use solver='sgd'.")
    is_hinge, is_hard = isinstance(loss, MulticlassHinge), not source.is_traced and np.isinf(C)
    if is_hard and not is_hinge:
        raise ValueError(f"With C=inf, {type(loss).__name__} has no minimum to find. Use a finite C.")
    cost = namespace(weights, C).where(weights > 0, C, 0) * weights

    def attempt(matrix: KernelMatrix, start: Solution | None) -> Solution:
        # Newton's method reads every entry dozens of times, and the hinge only its support vectors'.
        if not source.is_traced and (is_costly(matrix) or not is_hinge):
            matrix = store(matrix, source.budget // 2)
        if is_hinge:
            return solve_joint_hinge(matrix, y, cost, settings, start)
        return solve_newton(matrix, loss, y, cost, settings, start)

    # A trace has only one precision, and a tight tolerance would overstate its typical rounding.
    matrices = source.matrices(DEFAULT_TOL if source.is_traced else settings.tol)
    solution = in_rising_precision(matrices, attempt, init, settings.progress)
    if is_hard and np.isinf(solution.gap):
        raise InseparableError
    return solution


class _Attempt(NamedTuple):
    solution: Solution
    tightness: Array
    """For each target, the share of the tolerance that its violations are held to."""
    n_attempts: Array
    can_improve: Array


def _solve_dual(
    source: Source,
    loss: PiecewiseQuadratic,
    y: Array,
    weights: Array,
    C: Array,
    settings: Settings,
    init: Solution | None,
) -> Solution:
    """The gap is the larger of LIBSVM's, in units of y's spread, and the relative duality gap.

    At large C the first can be small while the second is not, so the first is tightened until both are.
    """
    fit_intercept, tol, max_iter, progress = settings
    xp, (n_rows, n_targets) = namespace(y, weights, C, loss), y.shape
    is_hard = not source.is_traced and bool(np.isinf(C))
    solver = DualSolver(source, tol, Options(progress, max_iter, hard_margin=is_hard))
    unit = 1 + 0 * y[0] if loss.needs_signs else median_deviation(y, weights)
    rows, length = np.arange(n_rows, dtype=np.int32), bucket(n_rows)

    def attempt(last: _Attempt) -> _Attempt:
        problems = []
        for column, guess, share in zip(y.T, last.solution.coef.T, unit * last.tightness, strict=True):
            problem = formulations.for_loss(loss, rows, column, weights, C, tol * share, fit_intercept)
            if not fit_intercept:
                guess = namespace(guess).append(guess, -guess.sum())
            problems.append(problem.starting_near(guess))
        outcomes = solver.solve(problems)
        xp = namespace(outcomes)
        outcome = Outcome(*(xp.stack(fields, axis=-1) for fields in zip(*outcomes, strict=True)))
        if is_hard and outcome.is_inseparable.any():
            raise InseparableError
        coef, intercept = outcome.coef[:n_rows], fit_intercept * outcome.multipliers[0]
        padded = (pad(part, length) for part in (y, weights[:, None], coef, outcome.residual[:n_rows]))
        objective, duality_gap = on_host(_objectives(loss, C, intercept, *padded))
        violation = outcome.worst_gap / unit
        gap, n_iter = xp.maximum(violation, duality_gap).max(), last.solution.n_iter + outcome.n_iter.max()
        solution = Solution(coef, intercept, objective.sum(), gap, n_iter, gap <= tol, np.False_, coef)
        tightness = xp.where(
            duality_gap > tol,
            last.tightness * xp.maximum(tol / 2 / xp.maximum(duality_gap, tol), 0.01),
            last.tightness,
        )
        return _Attempt(solution, tightness, last.n_attempts + 1, xp.all(violation <= tol * last.tightness))

    def is_done(last: _Attempt) -> Array:
        return last.solution.converged | ~last.can_improve | (last.n_attempts >= MAX_TIGHTENINGS)

    guess = 0 * y if init is None else init.coef
    start = cast(Solution(guess, 0 * y[0], np.inf, np.inf, np.int32(0), np.False_, np.False_, guess), y.dtype)
    first = _Attempt(start, xp.ones(n_targets, y.dtype), np.int32(0), np.True_)
    return repeat(
        attempt, first, is_done, progress, (source.kernel, source.rows, source.index, loss, weights, C)
    ).solution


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
