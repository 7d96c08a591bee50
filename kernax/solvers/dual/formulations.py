"""Each kind of support vector machine as a `Problem`. `rows` are positions in the kernel matrix."""

import numpy as np

from kernax._runtime.arrays import Array, namespace
from kernax.losses import PiecewiseQuadratic
from kernax.solvers.dual.problem import Problem, Variables


def for_loss(
    loss: PiecewiseQuadratic,
    rows: Array,
    y: Array,
    weights: Array,
    C: Array,
    tol: Array,
    fit_intercept: bool = True,
) -> Problem:
    """½‖f‖² + C Σ_i weights_i·loss(y_i, f(x_i)). Rows of weight zero get a residual but no coefficient."""
    xp, form = namespace(loss, y, weights, C), loss.dual_form(y)
    has_weight = weights > 0
    cost = C * xp.where(has_weight, weights, 1)
    # C and a bound may each be infinite, and zero must win over both.
    lower, upper = (
        xp.where(has_weight & (bound != 0), cost, 0) * xp.where(has_weight, bound, 0) for bound in form[:2]
    )
    variables = Variables(rows, y, lower, upper, form.ridge / cost, form.epsilon + 0 * y)
    if not fit_intercept:
        # One more variable, unbounded and with no kernel, takes up the sum and so lifts the constraint.
        slack = Variables(-1, 0.0, -np.inf, np.inf)
        fields = zip(variables[:-1], slack, strict=False)
        variables = Variables(*(xp.append(field, np.array(extra, field.dtype)) for field, extra in fields))
    return Problem(variables, xp.zeros(len(variables.y), y.dtype), tol, has_slack=not fit_intercept)


def _fill(capacity: np.ndarray, total: float) -> np.ndarray:
    """`total`, poured into the first variables up to their capacity."""
    return np.clip(total - (np.cumsum(capacity) - capacity), 0, capacity)


def one_class(rows: np.ndarray, weights: np.ndarray, nu: float, tol: float) -> Problem:
    """The smallest ‖f‖ with 0 ≤ a ≤ weights and Σa = ν Σ weights (Schölkopf et al., 2001)."""
    # Decision values are as small as Σa, so where that is below 1 the tolerance follows it.
    start = weights if nu == 1 else _fill(weights, nu * weights.sum())
    return Problem(Variables(rows, 0.0, 0.0, weights), start, tol * min(nu * weights.sum(), 1))


def _two_sided(
    rows: np.ndarray, y: Array, signs: np.ndarray, capacity: np.ndarray, total: float, tol: float
) -> Problem:
    """Positive variables that add up to `total`, and negative ones that add up to −`total`."""
    upper, lower = capacity * (signs > 0), capacity * (signs < 0)
    variables = Variables(rows, y, -lower, upper, group=(signs < 0).astype(np.int32))
    return Problem(variables, _fill(upper, total) - _fill(lower, total), tol, n_groups=2)


def largest_nu(signs: np.ndarray, weights: np.ndarray) -> float:
    return 2 * min(weights @ (signs > 0), weights @ (signs < 0)) / (weights.sum() or 1)


def nu_classification(
    rows: np.ndarray, signs: np.ndarray, weights: np.ndarray, nu: float, tol: float
) -> Problem:
    """ν-SVC (Schölkopf et al., 2000). Its multipliers are b − margin and b + margin."""
    return _two_sided(rows, 0.0, signs, weights, min(nu, largest_nu(signs, weights)) * weights.sum() / 2, tol)


def nu_regression(rows: np.ndarray, y: np.ndarray, cost: np.ndarray, nu: float, tol: float) -> Problem:
    """ν-SVR, with a variable for each row on each side of the tube. Its multipliers are b + ε and b − ε."""
    # The signs alternate, since long sums of one sign would lose float32's digits.
    signs, total = np.tile([1, -1], len(rows)), nu * cost.sum() / 2
    return _two_sided(np.repeat(rows, 2), np.repeat(y, 2), signs, np.repeat(cost, 2), total, tol)
