"""Estimators that minimise ½‖f‖² + C Σ_i w_i·loss(y_i, f(x_i)), for any loss and any number of rows."""

from typing import Any

import numpy as np

from kernax import losses
from kernax._runtime.arrays import Array
from kernax._runtime.machine import budget_in_bytes
from kernax._runtime.progress import Progress
from kernax.estimators._sklearn import HasMethods, StrOptions
from kernax.estimators.base import PREDICTION_ERROR, KernelEstimator, Stoppable
from kernax.estimators.endings import check_ending
from kernax.estimators.frames import as_attribute
from kernax.estimators.parameters import COST, COUNT, NON_NEGATIVE, POSITIVE, parameter, with_parameters
from kernax.solvers.driver import Transformation
from kernax.training.choose import should_stream
from kernax.training.result import Fit
from kernax.training.run import train
from kernax.training.task import SOLVERS, ClassColumns, Options, Task, WarmStart


@with_parameters
class RiskMinimizer(Stoppable, KernelEstimator):
    """What `KernelClassifier` and `KernelRegressor` share: everything but the meaning of y."""

    C: float = parameter(COST, default=1.0)
    degree: float = parameter(NON_NEGATIVE, default=3)
    solver: str = parameter(StrOptions(set(SOLVERS)), default="auto")
    n_centers: int | str = parameter(StrOptions({"auto", "all"}), COUNT, default="auto")
    max_centers: int | None = parameter(COUNT, None, default=None)
    centers: Any = parameter("array-like", "sparse matrix", None, default=None)
    fit_intercept: bool = parameter("boolean", default=True)
    tol: float | None = parameter(POSITIVE, None, default=None)
    max_iter: int | None = parameter(COUNT, None, default=None)
    optimizer: Transformation | None = parameter(HasMethods(["init", "update"]), None, default=None)
    warm_start: bool = parameter("boolean", default=False)
    random_state: Any = parameter("random_state", default=None)

    def _minimize(
        self,
        loss: losses.Loss,
        X: Any,
        y: Any,
        sample_weight: np.ndarray,
        progress: Progress,
        *,
        class_factors: Array = 1.0,
        must_stream: bool = False,
    ) -> np.ndarray:
        """Fit y as it stands, and return the rows that are centres."""
        loss.validate()
        if not (self.warm_start and hasattr(self, "_seed")):
            self._seed = self._draw_seed(progress)
        options = Options(
            self.solver,
            self.n_centers,
            self.max_centers,
            self.fit_intercept,
            self.tol,
            self.max_iter,
            self.optimizer,
        )
        centers, budget = self._centers_to_use(X), budget_in_bytes(self.memory_budget)
        is_streamed = must_stream or (
            self._has_feature_rows and should_stream(X, y.shape, self.C, options, budget)
        )
        source, distinct = self._prepare(
            X,
            y.codes if isinstance(y, ClassColumns) else y,
            sample_weight,
            class_factors=class_factors,
            seed=self._seed,
            centers=centers,
            is_streamed=is_streamed,
        )
        task = Task.of(
            source, distinct, loss, y, float(self.C), options, pool=X if centers is None else centers
        )
        has_start = self.warm_start and hasattr(self, "model_")
        start = WarmStart(self.model_, self._center_index, self._dual) if has_start else None
        fit = train(task._replace(is_streamed=is_streamed, warm_start=start), progress)
        check_ending(self, fit, progress.stopped_by)
        self._keep(fit)
        return self._center_index if centers is None else np.zeros(0, int)

    def _keep(self, fit: Fit) -> None:
        task, solution, expansion = fit.task, fit.solution, fit.expansion()
        self.plan_, self.solver_ = fit.plan, "exact" if fit.plan.is_exact else "sgd"
        self.centers_limit_, self.held_out_losses_ = fit.plan.centers_limit, dict(fit.held_out_losses)
        self.converged_, self.gap_ = bool(solution.converged), float(solution.gap)
        self.objective_, self.n_iter_ = float(solution.objective), int(solution.n_iter)
        self.dual_coef_, self.intercept_ = expansion.coef.reshape(-1, *task.score_shape), solution.intercept
        self._keep_expansion(expansion, task.pool, task.source, PREDICTION_ERROR * task.score_scale)
        self.centers_ = np.empty((0, 0)) if self._is_precomputed else as_attribute(self.model_.centers)
        has_dual = self.warm_start and solution.dual is not None
        self._dual: Any = task.order.spread(solution.dual) if has_dual else None
        self._weight_seen, self._n_rows_seen = float(task.order.weights.sum()), task.source.size
        self._stream: Any = None

    def _centers_to_use(self, X: Any) -> Any:
        """`centers`, except that a warm start keeps the centres that it grew."""
        may_keep = self.warm_start and self.centers is None and self.n_centers == "auto"
        is_grown = getattr(self, "centers_limit_", None) not in (None, "all rows", "n_centers")
        is_grown = is_grown and self._has_feature_rows and self.centers_.shape[0] < X.shape[0]
        if may_keep and is_grown and self.centers_.shape[1] == X.shape[1]:
            return self.model_.centers
        return self._read_centers(self.centers, X)

    @property
    def coef_(self) -> np.ndarray:
        """With the linear kernel, the weight of each feature: one row for each problem."""
        return self._linear_coef()
