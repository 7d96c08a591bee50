"""Estimators that minimise ½‖f‖² + C Σ_i w_i·loss(y_i, f(x_i)), for any loss and any number of rows."""

from numbers import Integral, Real
from typing import Any, ClassVar

import numpy as np
import optax
from sklearn.utils import check_random_state
from sklearn.utils._param_validation import HasMethods, Interval, StrOptions
from sklearn.utils.validation import check_is_fitted

from kernax import losses
from kernax._arrays import Array, cast, on_host
from kernax.estimators.base import POSITIVE, KernelEstimator
from kernax.estimators.repeats import Distinct
from kernax.kernels import Linear
from kernax.matrices.source import FLOAT64
from kernax.solve import Task, count_centers, solve
from kernax.solvers.driver import Progress, Settings, Solution

COUNT = Interval(Integral, 1, None, closed="left")


class RiskMinimizer(KernelEstimator):
    """What `KernelClassifier` and `KernelRegressor` share: everything but the meaning of y."""

    _parameter_constraints: ClassVar[dict[str, list]] = {
        **KernelEstimator._parameter_constraints,
        "C": [Interval(Real, 0, None, closed="right")],
        "solver": [StrOptions({"sgd", "exact"})],
        "n_centers": [StrOptions({"auto", "all"}), COUNT],
        "fit_intercept": ["boolean"],
        "tol": [POSITIVE, None],
        "max_iter": [COUNT, None],
        "optimizer": [HasMethods(["init", "update"]), None],
        "warm_start": ["boolean"],
        "random_state": ["random_state"],
    }
    C: float
    solver: str
    n_centers: int | str
    fit_intercept: bool
    tol: float | None
    max_iter: int | None
    optimizer: optax.GradientTransformation | None
    warm_start: bool
    random_state: Any

    def _minimize(
        self,
        loss: losses.Loss,
        X: Any,
        y: np.ndarray,
        sample_weight: np.ndarray,
        class_factors: Array,
        scale: Array,
        progress: Progress,
    ) -> None:
        """Fit y as it stands. `scale` is its spread, or the margin."""
        loss.validate()
        if not (self.warm_start and hasattr(self, "_seed")):
            self._seed = int(check_random_state(self.random_state).randint(2**31))
        source, distinct = self._prepare(X, y, sample_weight, class_factors, self._seed)
        count = count_centers(self.n_centers, source.size, self.solver, type(self.kernel_) is Linear)
        chosen = None if count is None else distinct.index[:count]
        targets = y.reshape(len(y), -1)[distinct.index]
        task = Task(source, cast(on_host(loss), FLOAT64), targets, distinct.weights, float(self.C), chosen)
        index = np.flatnonzero(distinct.group >= 0) if chosen is None else chosen
        settings = Settings(self.fit_intercept, self.tol, self.max_iter, progress)
        solution = solve(task, self.solver, settings, self.optimizer, self._previous(task, distinct, index))
        self._report(solution)

        if task.is_linear:
            self._keep_weight_vectors(source, solution.coef)
            self._center_index = index[:0]
        else:
            coef = distinct.spread(solution.coef)[index] if chosen is None else solution.coef
            self._keep_expansion(source, X, index, coef, scale)
        self.centers_ = self._expansion.centers
        self.dual_coef_ = self._expansion.coef.reshape(-1, *y.shape[1:])
        self.intercept_ = solution.intercept
        self._dual: Any = distinct.spread(solution.dual) if self.warm_start else None
        self.objective_, self.n_iter_ = float(solution.objective), int(solution.n_iter)

    def _previous(self, task: Task, distinct: Distinct, index: np.ndarray) -> Solution | None:
        """The last fit as a starting point, if that is asked for and it has this fit's shape."""
        if not (self.warm_start and hasattr(self, "intercept_") and len(self.intercept_) == task.y.shape[1]):
            return None
        centers, coef = self._expansion.centers, self._expansion.coef
        has_rows = self._dual is not None and len(self._dual) == len(distinct.group)
        dual = distinct.gather(np.arange(len(self._dual)), self._dual) if has_rows else None
        if task.is_linear:
            fits = not len(self._center_index) and centers.shape[1] == self.n_features_in_
            return Solution.guess(centers.T @ coef, self.intercept_, dual) if fits else None
        if not np.array_equal(index, self._center_index):
            return None
        return Solution.guess(
            distinct.gather(index, coef) if task.centers is None else coef, self.intercept_, dual
        )

    def _scores(self, X: Any) -> np.ndarray:
        return self._evaluate(
            X, lambda sums: (sums[:, 0] + self.intercept_).reshape(-1, *self.dual_coef_.shape[1:])
        )

    @property
    def coef_(self) -> np.ndarray:
        """With the linear kernel, the weight of each feature: one row for each problem."""
        check_is_fitted(self)
        if type(self.kernel_) is not Linear:
            raise AttributeError("coef_ is only available when using a linear kernel")
        return (self.centers_.T @ self._expansion.coef).T
