"""Regression with any loss."""

from numbers import Real
from typing import Any, Self

import numpy as np
from sklearn.base import MultiOutputMixin, RegressorMixin

from kernax import losses
from kernax.estimators._sklearn import Interval, StrOptions
from kernax.estimators.online import OnlineRiskMinimizer
from kernax.estimators.parameters import NON_NEGATIVE, POSITIVE, parameter, with_parameters
from kernax.estimators.targets import read_values


@with_parameters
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

    loss: str | losses.Loss = parameter(
        StrOptions({"epsilon_insensitive", "absolute", "huber", "quantile", "squared"}),
        losses.Loss,
        default="epsilon_insensitive",
        kw_only=False,
    )
    epsilon: float = parameter(NON_NEGATIVE, default=0.1)
    delta: float = parameter(POSITIVE, default=1.0)
    quantile: float = parameter(Interval(Real, 0, 1, closed="neither"), default=0.5)

    def fit(self, X: Any, y: Any, sample_weight: Any = None, **params: Any) -> Self:
        """Fit one or several targets. With metadata routing, `params` go to the callbacks."""
        with self._fitting(X, y, sample_weight, params) as progress:
            X, y = self._read(X, reset=True), read_values(y)
            weights = self._read_weights(sample_weight, X, y)
            self.loss_ = self._choose_loss()
            rows = self._minimize(self.loss_, X, y, weights, progress)
            self._start_stream(X, rows, y, weights)
        return self

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None, **params: Any) -> Self:
        """Learn from one more batch of rows."""
        with self._fitting(X, y, sample_weight, params, "partial_fit") as progress:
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
        return self._evaluate(X)
