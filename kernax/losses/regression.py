"""Losses of the residual r = y − f."""

import jax.numpy as jnp
import numpy as np

from kernax._runtime.arrays import Array
from kernax._runtime.checks import require, require_non_negative
from kernax.losses.base import DualForm, PiecewiseQuadratic


class Squared(PiecewiseQuadratic):
    """½r². With C = 1/alpha, this is kernel ridge."""

    def value(self, y: Array, f: Array) -> Array:
        return (y - f) ** 2 / 2

    def dual_form(self, y: Array) -> DualForm:
        return DualForm(-np.inf, np.inf, ridge=1.0)


class Absolute(PiecewiseQuadratic):
    """`|r|`, which estimates the median."""

    def value(self, y: Array, f: Array) -> Array:
        return jnp.abs(y - f)

    def dual_form(self, y: Array) -> DualForm:
        return DualForm(-1.0, 1.0)


class EpsilonInsensitive(PiecewiseQuadratic):
    """`max(0, |r| − ε)`, the loss of support vector regression."""

    epsilon: Array = 0.1

    def value(self, y: Array, f: Array) -> Array:
        return jnp.maximum(jnp.abs(y - f) - self.epsilon, 0)

    def dual_form(self, y: Array) -> DualForm:
        return DualForm(-1.0, 1.0, epsilon=self.epsilon)

    def validate(self) -> None:
        require_non_negative("epsilon", self.epsilon)


class Huber(PiecewiseQuadratic):
    """½r² where `|r| ≤ δ`, and `δ(|r| − δ/2)` beyond."""

    delta: Array = 1.0

    def value(self, y: Array, f: Array) -> Array:
        size = jnp.abs(y - f)
        return jnp.where(size <= self.delta, size**2 / 2, self.delta * (size - self.delta / 2))

    def dual_form(self, y: Array) -> DualForm:
        return DualForm(-self.delta, self.delta, ridge=1.0)

    def validate(self) -> None:
        require(
            "delta", self.delta, lambda delta: (delta > 0) & (delta < np.inf), "finite and greater than 0"
        )


class Quantile(PiecewiseQuadratic):
    """max(τr, (τ − 1)r), which estimates the τ-quantile. There may be a τ for each column of y."""

    quantile: Array = 0.5

    def __post_init__(self) -> None:
        if isinstance(self.quantile, list | tuple):
            object.__setattr__(self, "quantile", np.array(self.quantile, float))

    def value(self, y: Array, f: Array) -> Array:
        return jnp.maximum(self.quantile * (y - f), (self.quantile - 1) * (y - f))

    def dual_form(self, y: Array) -> DualForm:
        return DualForm(self.quantile - 1, self.quantile)

    def validate(self) -> None:
        require("quantile", self.quantile, lambda tau: (tau > 0) & (tau < 1), "strictly between 0 and 1")
