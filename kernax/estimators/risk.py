"""Estimators that minimise ½‖f‖² + C Σ_i w_i·loss(y_i, f(x_i)), for any loss and any number of rows."""

import functools
from collections.abc import Callable
from numbers import Real
from typing import Any, ClassVar

import numpy as np
import optax
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils._param_validation import HasMethods, Interval, StrOptions
from sklearn.utils.validation import check_is_fitted

from kernax import losses
from kernax._runtime.arrays import FLOAT64, Array, cast, on_host
from kernax._runtime.checks import warn
from kernax._runtime.machine import budget_in_bytes
from kernax.estimators.base import KernelEstimator
from kernax.estimators.frames import as_attribute
from kernax.estimators.protocol import COUNT, POSITIVE
from kernax.estimators.repeats import Distinct
from kernax.kernels import Linear
from kernax.solvers.driver import Progress, Settings, Solution
from kernax.training.growth import train
from kernax.training.streaming import should_stream
from kernax.training.task import ClassColumns, Task


class RiskMinimizer(KernelEstimator):
    """What `KernelClassifier` and `KernelRegressor` share: everything but the meaning of y."""

    _parameter_constraints: ClassVar[dict[str, list]] = {
        **KernelEstimator._parameter_constraints,
        "C": [Interval(Real, 0, None, closed="right")],
        "solver": [StrOptions({"sgd", "exact"})],
        "n_centers": [StrOptions({"auto", "all"}), COUNT],
        "max_centers": [COUNT, None],
        "centers": ["array-like", "sparse matrix", None],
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
    max_centers: int | None
    centers: Any
    fit_intercept: bool
    tol: float | None
    max_iter: int | None
    optimizer: optax.GradientTransformation | None
    warm_start: bool

    def _minimize(
        self,
        loss: losses.Loss,
        X: Any,
        y: Any,
        sample_weight: np.ndarray,
        class_factors: Array,
        scale: Array,
        progress: Progress,
        must_stream: bool = False,
    ) -> np.ndarray:
        """Fit y as it stands, and return the rows that are centres. `scale` is y's spread or the margin."""
        loss.validate()
        if not (self.warm_start and hasattr(self, "_seed")):
            self._seed = self._draw_seed(progress)
        is_coded = isinstance(y, ClassColumns)
        columns = y if is_coded else y.reshape(len(y), -1)
        centers = self._centers_to_use(X)
        is_streamed = self.solver == "sgd" and np.inf > self.C and self._has_feature_rows
        is_streamed = is_streamed and (
            must_stream or should_stream(X, columns.shape, budget_in_bytes(self.memory_budget))
        )
        source, distinct = self._prepare(
            X, y.codes if is_coded else y, sample_weight, class_factors, self._seed, centers, is_streamed
        )
        positions = None if centers is None else np.arange(centers.shape[0])
        task = Task(
            source,
            cast(on_host(loss), FLOAT64),
            columns[distinct.index],
            distinct.weights,
            float(self.C),
            positions,
            is_streamed,
        )
        settings = Settings(self.fit_intercept, self.tol, self.max_iter, progress)
        start = functools.partial(self._previous, distinct)
        task, solution, self.centers_limit_ = train(
            task, self.solver, settings, self.optimizer, self.n_centers, self.max_centers, start
        )
        self._report(source, solution)
        if self.centers_limit_ == "memory_budget":
            warn(
                f"The model was still improving at {len(solution.coef):,} centres, which is all that the "
                "memory budget allows. Raise memory_budget, or set max_centers to accept this.",
                ConvergenceWarning,
            )

        if task.is_linear:
            self._keep_weight_vectors(solution.coef, source.budget)
            self._center_index = np.zeros(0, int)
        elif task.centers is None:
            index = np.flatnonzero(distinct.group >= 0)
            self._keep_expansion(source, X, index, distinct.spread(solution.coef)[index], scale)
        else:
            self._keep_expansion(
                source, X if centers is None else centers, task.centers, solution.coef, scale
            )
        self._publish(solution.intercept, y.shape[1:])
        self._dual: Any = (
            distinct.spread(solution.dual) if self.warm_start and solution.dual is not None else None
        )
        self._weight_seen, self._n_rows_seen = float(distinct.weights.sum()), source.size
        self._stream: Any = None
        self.solver_ = "exact" if solution.exact_solver else "sgd"
        self.objective_, self.n_iter_ = float(solution.objective), int(solution.n_iter)
        return self._center_index if centers is None else np.zeros(0, int)

    def _publish(self, intercept: np.ndarray, target_shape: tuple[int, ...]) -> None:
        self.centers_ = as_attribute(self._expansion.centers)
        self.dual_coef_ = self._expansion.coef.reshape(-1, *target_shape)
        self.intercept_ = intercept

    def _centers_to_use(self, X: Any) -> Any:
        """`centers`, except that a warm start keeps the centres that it grew."""
        is_grown = getattr(self, "centers_limit_", None) not in (None, "all rows", "n_centers")
        may_keep = self.warm_start and self.centers is None and self.n_centers == "auto"
        if is_grown and may_keep and self._has_feature_rows and self.centers_.shape[1] == X.shape[1]:
            return self._expansion.centers
        return self._read_centers(self.centers, X)

    def _previous(self, distinct: Distinct, task: Task) -> Solution | None:
        """The last fit as a starting point, if that is asked for and it has this fit's shape."""
        if not (self.warm_start and hasattr(self, "intercept_") and len(self.intercept_) == task.y.shape[1]):
            return None
        centers, coef = self._expansion.centers, self._expansion.coef
        has_rows = self._dual is not None and len(self._dual) == len(distinct.group)
        dual = distinct.gather(np.arange(len(self._dual)), self._dual) if has_rows else None
        if task.is_linear:
            fits = not len(self._center_index) and centers.shape[1] == self.n_features_in_
            return Solution.guess(centers.T @ coef, self.intercept_, dual) if fits else None
        if task.centers is not None and task.source.given_centers is not None:
            return Solution.guess(coef, self.intercept_, dual) if len(task.centers) == len(coef) else None
        index = np.flatnonzero(distinct.group >= 0) if task.centers is None else task.centers
        if not np.array_equal(index, self._center_index):
            return None
        return Solution.guess(
            distinct.gather(index, coef) if task.centers is None else coef, self.intercept_, dual
        )

    def _scores(self, X: Any, finish: Callable[[np.ndarray], np.ndarray] = np.asarray) -> np.ndarray:
        return self._evaluate(
            X, lambda sums: finish((sums[:, 0] + self.intercept_).reshape(-1, *self.dual_coef_.shape[1:]))
        )

    @property
    def coef_(self) -> np.ndarray:
        """With the linear kernel, the weight of each feature: one row for each problem."""
        check_is_fitted(self)
        if type(self.kernel_) is not Linear:
            raise AttributeError("coef_ is only available when using a linear kernel")
        return (self.centers_.T @ self._expansion.coef).T
