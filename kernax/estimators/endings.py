"""How a fit ended. A broken model is an error, and an unfinished one a warning that names its cause first."""

from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from kernax._runtime.checks import warn
from kernax.training.plan import BasisKind
from kernax.training.result import Fit

# A fit that fails to converge on kernel values above this has lost every digit to rounding.
LARGEST_ENTRY = 1e18
SCALE = "Scale the features (for example with StandardScaler)"


def check_ending(estimator: Any, fit: Fit, stopped_by: str | None, objection: str | None = None) -> None:
    """`objection` is any other reason not to trust the model."""
    solution = fit.solution
    was_cut = bool(stopped_by) or fit.plan.centers_limit == "max_time"
    # An SVM has no objective to show, and an exact solver that is stopped does not know its own.
    measure = 0 if was_cut else solution.gap if solution.objective is None else solution.objective
    if not all(np.isfinite(part).all() for part in (solution.coef, solution.intercept, measure)):
        raise ValueError(
            "The dual coefficients or intercepts are not finite: kernel values or the loss overflowed, "
            "or an indefinite kernel left no minimum. Scale X and y (for example with StandardScaler), "
            "or lower C, gamma or degree."
        )
    is_sound = np.all(solution.converged) and not objection
    if not (is_sound or was_cut) and (largest := fit.task.source.largest_entry()) > LARGEST_ENTRY:
        raise ValueError(
            f"Kernel values reach {largest:.1g}, so sums of them overflow the digits of float64. "
            "Scale X (for example with StandardScaler), or lower gamma or degree."
        )
    if stopped_by == "callback":
        return
    if not np.all(solution.converged):
        warn(_cause(estimator, fit, stopped_by), ConvergenceWarning)
    elif objection:
        warn(objection, ConvergenceWarning)
    if fit.plan.centers_limit == "memory_budget":
        warn(
            f"The model was still improving at {fit.plan.size:,} centres, which is all that the "
            "memory budget allows. Raise memory_budget, or set max_centers to accept this.",
            ConvergenceWarning,
        )


def _cause(estimator: Any, fit: Fit, stopped_by: str | None) -> str:
    name, plan, solution = type(estimator).__name__, fit.plan, fit.solution
    n_iter, gap = np.max(solution.n_iter), np.max(solution.gap)
    standing = (
        f"with a gap of {gap:.2g} against a goal of {plan.tol:g}" if gap < np.inf else "before it had a gap"
    )
    standing = f"after {n_iter:,} iterations, {standing}"
    if plan.centers_limit == "max_time" and plan.basis == BasisKind.CENTERS:
        return (
            f"max_time={estimator.max_time:g} left {name} time for only {plan.size:,} centres, "
            f"where it ended {standing}. Raise max_time, or set n_centers to accept fewer."
        )
    if stopped_by or plan.centers_limit == "max_time":
        return f"max_time={estimator.max_time:g} stopped {name} {standing}. Raise max_time or tol."
    limit = fit.task.options.max_iter
    if limit is not None and limit <= (plan.max_iter or 0) <= n_iter:
        return f"max_iter={estimator.max_iter} stopped {name} {standing}. Raise max_iter or tol."
    if np.any(solution.hit_rounding):
        return f"Rounding stopped {name} {standing}. {SCALE}, regularise more, or raise tol."
    remedy = f"{SCALE}, regularise more, or raise max_iter or tol."
    return f"{name} converged too slowly, and stopped {standing}. {remedy}"
