"""Kernel ridge regression."""

from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import MultiOutputMixin, RegressorMixin
from sklearn.metrics import pairwise_kernels
from sklearn.utils._param_validation import Interval

from kernax._checks import require_non_negative
from kernax._hardware import DeviceChoice
from kernax.estimators.base import NON_NEGATIVE, POSITIVE, KernelEstimator
from kernax.estimators.targets import read_values, spread
from kernax.kernels import Linear
from kernax.solvers.driver import Settings
from kernax.solvers.linear_ridge import solve_linear_ridge
from kernax.solvers.ridge import DEFAULT_TOL, solve_ridge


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
        tol: The relative residual at which to stop.
        max_iter: A limit on iterations.
        memory_budget: Megabytes, or text such as "2GB". The default is half of the device's memory.
        device: "cpu", "gpu", "gpu:1", a `jax.Device`, or a `Mesh` to share the rows among several.
        verbose: Whether to show progress. By default, long fits do in a terminal or notebook.

    Attributes:
        X_fit_: The training rows.
        dual_coef_: Their coefficients, with a column for each target if y is 2-D.
        intercept_: The constant.
        converged_, gap_, n_iter_: How the fit ended. The gap is the relative residual.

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
        "tol": [POSITIVE],
        "max_iter": [Interval(Integral, 1, None, closed="left"), None],
    }
    alpha: Any
    kernel_params: dict | None
    fit_intercept: bool
    tol: float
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
        tol: float = DEFAULT_TOL,
        max_iter: int | None = None,
        memory_budget: float | str | None = None,
        verbose: bool | None = None,
        device: DeviceChoice = None,
    ) -> None:
        self._store_parameters(locals())

    def _call_kernel(self, X: Any, Z: Any) -> np.ndarray:
        return pairwise_kernels(X, None if Z is X else Z, metric=self.kernel, **(self.kernel_params or {}))

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit one or several targets."""
        with self._fitting(X) as progress:
            X, y = self._read(X, reset=True), read_values(y)
            source, distinct = self._prepare(X, y, self._read_weights(sample_weight, X, y))
            targets = y.reshape(len(y), -1)[distinct.index]
            problem = (source, targets, distinct.weights, self._read_alpha(targets.shape[1]))
            settings = Settings(self.fit_intercept, self.tol, self.max_iter, progress)
            if type(source.kernel) is Linear and X.shape[1] < source.size:
                solution, dual_coef = solve_linear_ridge(*problem, settings)
                self._keep_weight_vectors(source, solution.coef)
            else:
                solution = solve_ridge(*problem, settings)
                dual_coef = solution.coef
                self._keep_expansion(source, X, distinct.index, dual_coef, spread(targets, distinct.weights))
            self._report(solution)
            self.X_fit_ = X
            self.dual_coef_ = distinct.spread(dual_coef).reshape(y.shape)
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
