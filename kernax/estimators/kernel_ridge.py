"""Kernel ridge regression."""

from os import PathLike
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import MultiOutputMixin, RegressorMixin
from sklearn.metrics import pairwise_kernels
from sklearn.utils._param_validation import StrOptions

from kernax._runtime.checks import require_non_negative
from kernax._runtime.hardware import DeviceChoice
from kernax.estimators.base import KernelEstimator
from kernax.estimators.frames import as_attribute
from kernax.estimators.protocol import COUNT, NON_NEGATIVE, POSITIVE
from kernax.estimators.targets import read_values
from kernax.losses import Squared
from kernax.solvers.driver import Settings
from kernax.solvers.linear_ridge import ridge_features, solve_linear_ridge
from kernax.solvers.ridge import solve_ridge
from kernax.solvers.spread import robust_spread
from kernax.training.solve import ridge_on_centers
from kernax.training.task import Task


class KernelRidge(MultiOutputMixin, RegressorMixin, KernelEstimator):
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
        converged_, gap_, n_iter_: How the fit ended. The gap is that residual.

    >>> X = np.linspace(0, 3, 30)[:, None]
    >>> KernelRidge(alpha=1e-3, kernel="rbf").fit(X, np.sin(X[:, 0])).predict([[1.57]]).round(2)
    array([1.])
    """

    _parameter_constraints: ClassVar[dict[str, list]] = {
        **KernelEstimator._parameter_constraints,
        "gamma": [*KernelEstimator._parameter_constraints["gamma"], None],
        "alpha": [NON_NEGATIVE, "array-like"],
        "kernel_params": [dict, None],
        "fit_intercept": ["boolean"],
        "n_centers": [StrOptions({"all"}), COUNT],
        "centers": ["array-like", "sparse matrix", None],
        "random_state": ["random_state"],
        "tol": [POSITIVE, None],
        "max_iter": [COUNT, None],
    }
    alpha: Any
    kernel_params: dict | None
    fit_intercept: bool
    n_centers: Any
    centers: Any
    tol: float | None
    max_iter: int | None

    def __init__(
        self,
        alpha: Any = 1,
        *,
        kernel: Any = "linear",
        gamma: Any = None,
        degree: float = 3,
        coef0: float = 1,
        kernel_params: dict | None = None,
        fit_intercept: bool = False,
        n_centers: Any = "all",
        centers: Any = None,
        tol: float | None = None,
        max_iter: int | None = None,
        memory_budget: float | str | None = None,
        verbose: bool | None = None,
        random_state: Any = None,
        device: DeviceChoice = None,
        max_time: float | None = None,
        checkpoint: str | PathLike | None = None,
    ) -> None:
        self._store_parameters(locals())

    def _call_kernel(self, X: Any, Z: Any) -> np.ndarray:
        return pairwise_kernels(X, None if Z is X else Z, metric=self.kernel, **(self.kernel_params or {}))

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit one or several targets."""
        with self._fitting(X, y, sample_weight) as progress:
            X, y = self._read(X, reset=True), read_values(y)
            centers = self._read_centers(self.centers, X)
            seed = 0 if self.n_centers == "all" else self._draw_seed(progress)
            source, distinct = self._prepare(
                X, y, self._read_weights(sample_weight, X, y), 1.0, seed, centers
            )
            targets = y.reshape(len(y), -1)[distinct.index]
            alpha, scale = self._read_alpha(targets.shape[1]), robust_spread(targets, distinct.weights)
            settings = Settings(self.fit_intercept, self.tol, self.max_iter, progress)
            problem = (targets, distinct.weights, alpha, settings)
            if centers is not None or (self.n_centers != "all" and self.n_centers < source.size):
                index = distinct.index[: self.n_centers] if centers is None else np.arange(centers.shape[0])
                solution = ridge_on_centers(
                    Task(source, Squared(), targets, distinct.weights, 1 / np.maximum(alpha, 1e-300), index),
                    settings,
                )
                self._keep_expansion(source, X if centers is None else centers, index, solution.coef, scale)
                rows, dual_coef = self._expansion.centers, solution.coef
            elif features := ridge_features(source):
                solution, dual_coef = solve_linear_ridge(features, *problem)
                self._keep_weight_vectors(solution.coef, source.budget)
                rows, dual_coef = X, distinct.spread(dual_coef)
            else:
                solution = solve_ridge(source, *problem)
                self._keep_expansion(source, X, distinct.index, solution.coef, scale)
                rows, dual_coef = X, distinct.spread(solution.coef)
            self._report(source, solution)
            self.X_fit_ = as_attribute(rows)
            self.dual_coef_ = dual_coef.reshape(-1, *y.shape[1:])
            self.intercept_ = solution.intercept.reshape(y.shape[1:])[()]
            self.n_iter_ = int(solution.n_iter)
        return self

    def _read_alpha(self, n_targets: int) -> np.ndarray:
        """One number if the targets share it, otherwise one for each."""
        alpha = np.atleast_1d(np.asarray(self.alpha, np.float64))
        require_non_negative("alpha", alpha)
        if alpha.shape not in ((1,), (n_targets,)):
            raise ValueError(
                f"alpha has shape {alpha.shape}, but y has {n_targets} target(s). Give one, or one each."
            )
        return alpha[:1] if np.all(alpha == alpha[0]) else alpha

    def predict(self, X: Any) -> np.ndarray:
        """Predictions, shaped like the y that was fitted."""
        return self._evaluate(X, lambda sums: sums.reshape(-1, *self.dual_coef_.shape[1:]) + self.intercept_)
