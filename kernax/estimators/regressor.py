"""Regression with any loss."""

from numbers import Real
from typing import Any, Self

import numpy as np
from sklearn.base import MultiOutputMixin, RegressorMixin
from sklearn.metrics import d2_pinball_score

from kernax import losses
from kernax.estimators._sklearn import Interval, StrOptions
from kernax.estimators.online import OnlineRiskMinimizer
from kernax.estimators.parameters import NON_NEGATIVE, POSITIVE, parameter, with_parameters
from kernax.estimators.targets import for_each_quantile, quantiles_of, read_values


@with_parameters
class KernelRegressor(MultiOutputMixin, RegressorMixin, OnlineRiskMinimizer):
    """A kernel regressor for any loss, any number of rows, and one or several targets.

    Args:
        loss: "epsilon_insensitive", "absolute", "huber", "quantile", "squared", or a `kernax.losses.Loss`.
        epsilon: For "epsilon_insensitive", the residual that costs nothing.
        delta: For "huber", the residual at which the loss turns from quadratic to linear.
        quantile: For "quantile", the share of targets that should lie below the prediction. Given
            a list, the predictions have a column for each, and the columns never cross.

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
    quantile: Any = parameter(Interval(Real, 0, 1, closed="neither"), "array-like", default=0.5)

    def fit(self, X: Any, y: Any, sample_weight: Any = None, **params: Any) -> Self:
        """Fit one or several targets. With metadata routing, `params` go to the callbacks."""
        with self._fitting(X, y, sample_weight, params) as progress:
            X, y = self._read(X, reset=True), read_values(y)
            weights = self._read_weights(sample_weight, X, y)
            self.loss_ = self._choose_loss()
            rows = self._minimize(self.loss_, X, self._targets(y), weights, progress)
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
            "quantile": losses.Quantile(
                np.array(self.quantile, float) if np.ndim(self.quantile) else float(self.quantile)
            ),
            "squared": losses.Squared(),
        }
        loss = named[self.loss] if isinstance(self.loss, str) else self.loss
        if loss.needs_signs or isinstance(loss, losses.JointLoss):
            raise ValueError(f"{loss} is a loss for classification. Use it with KernelClassifier.")
        return loss

    def _targets(self, y: np.ndarray) -> np.ndarray:
        return for_each_quantile(self.loss_, y)

    @property
    def _ranks(self) -> tuple[int, ...] | None:
        """Sorting crossed quantiles brings them nearer the true ones (Chernozhukov et al., 2010)."""
        quantiles = quantiles_of(self.loss_)
        return None if quantiles is None else tuple(np.argsort(np.argsort(quantiles)).tolist())

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R² or, for several quantiles, the mean share of a constant's pinball loss that they remove."""
        if (quantiles := quantiles_of(getattr(self, "loss_", None))) is None:
            return super().score(X, y, sample_weight)
        pairs = zip(quantiles, self.predict(X).T, strict=True)
        return float(
            np.mean([d2_pinball_score(y, own, sample_weight=sample_weight, alpha=q) for q, own in pairs])
        )

    def predict(self, X: Any) -> np.ndarray:
        """Predictions, shaped like the y that was fitted, or with a column for each quantile."""
        return self._evaluate(X)
