"""Regression with any loss."""

from numbers import Real
from os import PathLike
from typing import Any, ClassVar, Self

import numpy as np
import optax
from sklearn.base import MultiOutputMixin, RegressorMixin
from sklearn.utils._param_validation import Interval, StrOptions

from kernax import losses
from kernax._runtime.hardware import DeviceChoice
from kernax.estimators.online import OnlineRiskMinimizer
from kernax.estimators.protocol import NON_NEGATIVE, POSITIVE
from kernax.estimators.risk import RiskMinimizer
from kernax.estimators.targets import read_values
from kernax.solvers.spread import robust_spread


class KernelRegressor(MultiOutputMixin, RegressorMixin, OnlineRiskMinimizer):
    """A kernel regressor for any loss, any number of rows, and one or several targets.

    Args:
        loss: "epsilon_insensitive", "absolute", "huber", "quantile", "squared", or a `kernax.losses.Loss`.
        epsilon: For "epsilon_insensitive", the residual that costs nothing.
        delta: For "huber", the residual at which the loss turns from quadratic to linear.
        quantile: For "quantile", the share of targets that should lie below the prediction.

    The other parameters, and the attributes, are those of `KernelClassifier`.

    >>> X = np.linspace(0, 3, 30)[:, None]
    >>> KernelRegressor("huber", C=100).fit(X, np.sin(X[:, 0])).predict([[1.57]]).round(1)
    array([1.])
    """

    _parameter_constraints: ClassVar[dict[str, list]] = {
        **RiskMinimizer._parameter_constraints,
        "loss": [
            StrOptions({"epsilon_insensitive", "absolute", "huber", "quantile", "squared"}),
            losses.Loss,
        ],
        "epsilon": [NON_NEGATIVE],
        "delta": [POSITIVE],
        "quantile": [Interval(Real, 0, 1, closed="neither")],
    }
    loss: str | losses.Loss
    epsilon: float
    delta: float
    quantile: float

    def __init__(
        self,
        loss: str | losses.Loss = "epsilon_insensitive",
        *,
        kernel: Any = "rbf",
        gamma: Any = "scale",
        C: float = 1.0,
        epsilon: float = 0.1,
        delta: float = 1.0,
        quantile: float = 0.5,
        degree: float = 3,
        coef0: float = 0.0,
        solver: str = "sgd",
        n_centers: int | str = "auto",
        max_centers: int | None = None,
        centers: Any = None,
        fit_intercept: bool = True,
        tol: float | None = None,
        max_iter: int | None = None,
        optimizer: optax.GradientTransformation | None = None,
        warm_start: bool = False,
        memory_budget: float | str | None = None,
        verbose: bool | None = None,
        random_state: Any = None,
        device: DeviceChoice = None,
        max_time: float | None = None,
        checkpoint: str | PathLike | None = None,
    ) -> None:
        self._store_parameters(locals())

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit one or several targets."""
        with self._fitting(X, y, sample_weight) as progress:
            X, y = self._read(X, reset=True), read_values(y)
            weights = self._read_weights(sample_weight, X, y)
            self.loss_ = self._choose_loss()
            scale = robust_spread(y.reshape(len(y), -1), weights)
            rows = self._minimize(self.loss_, X, y, weights, 1.0, scale, progress)
            self._start_stream(rows, y, weights)
        return self

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Learn from one more batch of rows."""
        with self._fitting(X, resumable=False) as progress:
            X, y = self._read(X, reset=not hasattr(self, "dual_coef_")), read_values(y)
            self.loss_ = self._choose_loss()
            self._learn(X, y, self._read_weights(sample_weight, X, y), progress)
        return self

    def _choose_loss(self, n_classes: int = 0) -> losses.Loss:
        named = {
            "epsilon_insensitive": losses.EpsilonInsensitive(float(self.epsilon)),
            "absolute": losses.Absolute(),
            "huber": losses.Huber(float(self.delta)),
            "quantile": losses.Quantile(float(self.quantile)),
            "squared": losses.Squared(),
        }
        loss = named[self.loss] if isinstance(self.loss, str) else self.loss
        if loss.needs_signs or isinstance(loss, losses.JointLoss):
            raise ValueError(f"{loss} is a loss for classification. Use it with KernelClassifier.")
        return loss

    def predict(self, X: Any) -> np.ndarray:
        """Predictions, shaped like the y that was fitted."""
        return self._scores(X)
