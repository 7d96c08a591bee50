"""Kernel ridge regression."""

import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import numpy as np
from sklearn.base import MultiOutputMixin, RegressorMixin
from sklearn.metrics import pairwise_kernels

from kernax._runtime.arrays import is_resident, on_host
from kernax._runtime.checks import require_non_negative
from kernax._runtime.hardware import using
from kernax._runtime.machine import budget_in_bytes
from kernax.estimators._sklearn import StrOptions, num_samples
from kernax.estimators.base import PREDICTION_ERROR, KernelEstimator, Stoppable, select_rows
from kernax.estimators.endings import check_ending
from kernax.estimators.frames import as_attribute
from kernax.estimators.functions import checked_block
from kernax.estimators.parameters import COUNT, NON_NEGATIVE, POSITIVE, parameter, with_parameters
from kernax.estimators.posterior import Evidence, OnFeatures, OnRows
from kernax.estimators.targets import read_values
from kernax.losses import Squared
from kernax.training.choose import are_too_many
from kernax.training.plan import BasisKind
from kernax.training.result import Expansion, Fit
from kernax.training.run import train
from kernax.training.task import Options, Task

# A model on centres keeps this many rows for its standard deviations, which with more rows are mostly noise.
EVIDENCE_PER_CENTER, LEAST_EVIDENCE = 8, 18432
# Long rows are kept to this many numbers, unless the centres need more.
EVIDENCE_ENTRIES = 2**20


@with_parameters
class RidgeEstimator(MultiOutputMixin, RegressorMixin, KernelEstimator):
    """What `KernelRidge` and `KernelRidgeCV` share."""

    kernel: Any = parameter(default="linear")
    gamma: Any = parameter(None, default=None)
    degree: float = parameter(NON_NEGATIVE, default=3)
    coef0: float = parameter(default=1)
    kernel_params: dict | None = parameter(dict, None, default=None)
    fit_intercept: bool = parameter("boolean", default=False)

    @property
    def _block_function(self) -> Callable[[Any, Any], np.ndarray]:
        """As in scikit-learn's KernelRidge, a plain callable takes two single rows."""
        return functools.partial(
            checked_block, functools.partial(_of_pairs, self.kernel, self.kernel_params or {})
        )

    def _keep(self, fit: Fit, X: Any) -> None:
        task, plan, solution, _ = fit
        self.plan_, self.converged_ = plan, bool(solution.converged)
        self.gap_, self.n_iter_ = float(solution.gap), int(solution.n_iter)
        has_centers = plan.basis == BasisKind.CENTERS
        dual_coef = solution.coef if has_centers else task.order.spread(solution.dual)
        self.dual_coef_ = dual_coef.reshape(-1, *task.score_shape)
        self.intercept_ = solution.intercept.reshape(task.score_shape)[()]
        # Predictions need each repeated row only once.
        is_on_rows = plan.basis == BasisKind.ROWS
        expansion = Expansion(solution.coef, task.order.index, None) if is_on_rows else fit.expansion()
        self._keep_expansion(expansion, task.pool, task.source, PREDICTION_ERROR * task.score_scale)
        centers = np.empty((0, 0)) if self._is_precomputed else self.model_.centers
        self.X_fit_ = as_attribute(centers if has_centers else task.pool)
        self._keep_evidence(fit, X)

    def _keep_evidence(self, fit: Fit, X: Any) -> None:
        """What standard deviations need. Their factors are made only when they are first asked for."""
        task, plan, solution, _ = fit
        order, y, n_rows = task.order, np.asarray(task.y), len(task.order.kept)
        least = min(LEAST_EVIDENCE, EVIDENCE_ENTRIES // task.source.row_length)
        some = slice(max(EVIDENCE_PER_CENTER * plan.size, least) if plan.basis == BasisKind.CENTERS else None)
        weights = order.weights[some] * (order.weights.sum() / order.weights[some].sum())
        if solution.dual is None:  # only the total is known, which the targets share by their variances
            moments = 2 * solution.objective * y.var(0) / (y.var(0).sum() or 1)
        else:
            moments = np.vecdot(y - self.fit_intercept * y.mean(0), solution.dual, axis=0)
        self.amplitude_ = (np.maximum(moments, 0) / n_rows).reshape(task.score_shape)[()]
        self._penalties = np.broadcast_to(1 / task.C, y.shape[1]).copy()
        self.__dict__.pop("_posteriors", None)
        self._evidence: Any = None
        if plan.basis == BasisKind.FEATURES:
            self._evidence = (self.X_fit_, order.spread(order.weights[:, None])[:, 0])
        elif self._has_feature_rows:
            is_whole = plan.basis == BasisKind.ROWS
            self._evidence = (self.model_.centers if is_whole else select_rows(X, order.index[some]), weights)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_posteriors"}

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """Predictions, shaped like the y that was fitted.

        With `return_std`, also the Gaussian process's standard deviation of a new observation at each row.
        """
        predictions = self._evaluate(X)
        if not return_std:
            return predictions
        if getattr(self, "_evidence", None) is None:
            raise ValueError(
                "return_std needs k(x, x) and the rows' weights, which a precomputed kernel, a function "
                "and a model from kernax 0.1 all lack. Fit with a kernel's name or a Kernel object."
            )
        if self.kernel_.positive_definite is False:
            raise ValueError(f"return_std needs a positive definite kernel, but {self.kernel_!r} is not one.")
        with using(self._predicting_hardware(X)), jax.enable_x64(True):
            X = self._read(X, reset=False)
            X, variances = (
                on_host(X) if is_resident(X) else X,
                np.empty((len(predictions), len(self._penalties))),
            )
            for alpha in np.unique(self._penalties):
                variances[:, self._penalties == alpha] = (
                    np.maximum(self._posterior(alpha)(X), 0)[:, None] + alpha
                )
        return predictions, np.sqrt(variances * self.amplitude_).reshape(predictions.shape)

    def _posterior(self, alpha: float) -> Callable[[Any], np.ndarray]:
        """The last one is kept, since its factor takes longer than the fit did."""
        if alpha not in getattr(self, "_posteriors", {}):
            rest = (Evidence(*self._evidence), alpha, self.fit_intercept, budget_in_bytes(self.memory_budget))
            centers = self.model_.centers if self.plan_.basis == BasisKind.CENTERS else None
            is_whole = self.plan_.basis == BasisKind.ROWS
            self._posteriors: dict[float, Callable[[Any], np.ndarray]] = {
                alpha: OnRows(self.kernel_, *rest) if is_whole else OnFeatures(self.kernel_, centers, *rest)
            }
        return self._posteriors[alpha]


def _of_pairs(function: Callable[..., float], parameters: dict, X: Any, Z: Any) -> np.ndarray:
    return pairwise_kernels(X, None if Z is X else Z, metric=function, **parameters)


@with_parameters
class KernelRidge(Stoppable, RidgeEstimator):
    """Minimise Σ_i w_i (y_i − f(x_i))² + alpha·‖f‖², by preconditioned conjugate gradients.

    It has scikit-learn's parameters, defaults and answers, and never needs the Gram matrix whole.

    Args:
        alpha: The penalty: one number, or one for each target.
        kernel: A name, a `kernax.kernels.Kernel`, "precomputed", or a function of two single rows.
        gamma: A number, one for each feature, or "scale". None is 1 / n_features.
        degree: For "poly" and "bspline".
        coef0: For "poly" and "sigmoid".
        kernel_params: Keyword arguments for a kernel function.
        fit_intercept: Whether to fit a constant, which is not penalised.
        n_centers: How many rows serve as centres. Fewer than "all" gives Nyström's model.
        centers: Rows to use as the centres instead.
        random_state: Seeds the choice of centres.
        tol: The residual at which to stop, relative to y's spread: by default 1e-5, or 1e-3 with centres.
        max_iter: A limit on iterations.
        memory_budget: Megabytes, or text such as "2GB". The default is half of the device's memory.
        device: "cpu", "gpu", "gpu:1", a `jax.Device`, or a `Mesh` to share the rows among several.
        max_time: Seconds after which to keep the best model so far.
        checkpoint: A folder from which the same fit can go on, if this one is killed.
        verbose: Whether to show progress. By default, long fits do in a terminal or notebook.

    Attributes:
        X_fit_: The training rows, or the centres.
        dual_coef_: Their coefficients, with a column for each target if y is 2-D.
        intercept_: The constant.
        amplitude_: The most likely multiple of the kernel, if y is taken to come from a Gaussian process.
        model_, plan_: The predictions as a `Model`, and how it was fitted.
        converged_, gap_, n_iter_: How the fit ended. The gap is that residual.

    >>> X = np.linspace(0, 3, 30)[:, None]
    >>> KernelRidge(alpha=1e-3, kernel="rbf").fit(X, np.sin(X[:, 0])).predict([[1.57]]).round(2)
    array([1.])
    """

    alpha: Any = parameter(NON_NEGATIVE, "array-like", default=1, kw_only=False)
    n_centers: Any = parameter(StrOptions({"all"}), COUNT, default="all")
    centers: Any = parameter("array-like", "sparse matrix", None, default=None)
    tol: float | None = parameter(POSITIVE, None, default=None)
    max_iter: int | None = parameter(COUNT, None, default=None)
    random_state: Any = parameter("random_state", default=None)

    def fit(self, X: Any, y: Any, sample_weight: Any = None, **params: Any) -> Self:
        """Fit one or several targets. With metadata routing, `params` go to the callbacks."""
        with self._fitting(X, y, sample_weight, params) as progress:
            X, y = self._read(X, reset=True), read_values(y)
            centers, weights = self._read_centers(self.centers, X), self._read_weights(sample_weight, X, y)
            seed = 0 if self.n_centers == "all" else self._draw_seed(progress)
            is_streamed = self._should_stream(X, y, weights, centers)
            source, distinct = self._prepare(
                X, y, weights, seed=seed, centers=centers, is_streamed=is_streamed
            )
            alpha = self._read_alpha(y.size // len(y))
            C = np.divide(1, alpha, out=np.full_like(alpha, np.inf), where=alpha > 1e-300)
            options = Options("exact", self.n_centers, None, self.fit_intercept, self.tol, self.max_iter)
            task = Task.of(source, distinct, Squared(), y, C, options, X if centers is None else centers)
            fit = train(task._replace(is_streamed=is_streamed), progress)
            check_ending(self, fit, progress.stopped_by)
            self._keep(fit, X)
        return self

    def _should_stream(self, X: Any, y: np.ndarray, weights: np.ndarray, centers: Any) -> bool:
        count = self.n_centers if centers is None else num_samples(centers)
        if not self._has_feature_rows or count == "all" or count >= np.count_nonzero(weights):
            return False
        return are_too_many(X, y.shape, count, budget_in_bytes(self.memory_budget))

    def _read_alpha(self, n_targets: int) -> np.ndarray:
        """One number if the targets share it, otherwise one for each."""
        alpha = np.atleast_1d(np.asarray(self.alpha, np.float64))
        require_non_negative("alpha", alpha)
        if alpha.shape not in ((1,), (n_targets,)):
            raise ValueError(
                f"alpha has shape {alpha.shape}, but y has {n_targets} target(s). Give one, or one each."
            )
        return alpha[:1] if np.all(alpha == alpha[0]) else alpha
