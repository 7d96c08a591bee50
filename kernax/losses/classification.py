"""Losses of the margin t = y·f for labels ±1, and joint losses for many classes."""

from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from kernax._runtime.arrays import Array, namespace
from kernax.losses.base import (
    DualForm,
    JointLoss,
    Linearization,
    Loss,
    PiecewiseQuadratic,
    Smoothing,
    Tangent,
)


class _MarginLoss(Loss):
    needs_signs: ClassVar[bool] = True


def _towards_label(y: Array, limit: float, ridge: float = 0.0) -> DualForm:
    """The dual form in which 0 ≤ y·p ≤ limit."""
    where = namespace(y).where
    return DualForm(where(y > 0, 0.0, -limit), where(y > 0, limit, 0.0), ridge=ridge)


class Hinge(_MarginLoss, PiecewiseQuadratic):
    """max(0, 1 − t), the loss of the support vector machine."""

    def value(self, y: Array, f: Array) -> Array:
        return jnp.maximum(1 - y * f, 0)

    def dual_form(self, y: Array) -> DualForm:
        return _towards_label(y, 1.0)


class SquaredHinge(_MarginLoss, PiecewiseQuadratic):
    """max(0, 1 − t)²."""

    def value(self, y: Array, f: Array) -> Array:
        return jnp.maximum(1 - y * f, 0) ** 2

    def dual_form(self, y: Array) -> DualForm:
        return _towards_label(y, np.inf, ridge=0.5)


class HuberizedHinge(_MarginLoss, PiecewiseQuadratic):
    """0 above t = 1, ½(1 − t)² from 0 to 1, and ½ − t below 0."""

    def value(self, y: Array, f: Array) -> Array:
        return jnp.where(y * f < 0, 0.5 - y * f, jnp.maximum(1 - y * f, 0) ** 2 / 2)

    def dual_form(self, y: Array) -> DualForm:
        return _towards_label(y, 1.0, ridge=1.0)


class Logistic(_MarginLoss):
    """log(1 + exp(−t))."""

    def value(self, y: Array, f: Array) -> Array:
        return jax.nn.softplus(-y * f)


class Softmax(JointLoss):
    """log Σ_c exp(f_c) − f_y, the logistic loss for many classes."""

    def value(self, y: Array, f: Array) -> Array:
        return jax.nn.logsumexp(f, axis=-1) - jnp.sum(y * f, axis=-1)

    def curvature(self, y: Array, f: Array) -> tuple[Array, Array]:
        probabilities = jax.nn.softmax(f)
        return probabilities, jnp.sqrt(probabilities)


class MulticlassHinge(JointLoss):
    """max(0, 1 + max_{c≠y} f_c − f_y), after Crammer and Singer (2001)."""

    can_start_anywhere: ClassVar[bool] = True

    def value(self, y: Array, f: Array) -> Array:
        return jnp.max(f + 1 - y, axis=-1) - jnp.sum(y * f, axis=-1)

    def move_tangent(self, y: Array, f: Array, old: Tangent, step: Array) -> Tangent:
        # The loss is the maximum of ⟨q, f + 1 − y⟩ − f_y over distributions q, and the pull is y − q.
        pull = y - _project_on_simplex(y - old.pull + step * (f + 1 - y))
        return Tangent(pull, self.pool(y * pull))

    def linearize(self, y: Array, f: Array, pull: Array, smoothing: Smoothing) -> Linearization:
        step = jnp.inf if smoothing is None else smoothing[1] / smoothing[0]
        near = (
            pull
            if smoothing is None
            else self.move_tangent(*jax.lax.stop_gradient((y, f)), Tangent(pull, pull), step).pull
        )
        # The classes that share a row's maximum stay level with each other.
        is_tied = near < y * (1 - 1e-6)
        is_tied &= self.pool(is_tied) > 1
        v = is_tied / jnp.sqrt(jnp.maximum(self.pool(is_tied), 1).astype(f.dtype))
        return Linearization(pull, y, self.pool(pull * (y - f)), jnp.where(is_tied, step, 0), v)


def _project_on_simplex(points: Array) -> Array:
    """The nearest distribution to each row, by Michelot's method: XLA's sort is slow on short rows."""

    def threshold_over(kept: Array) -> Array:
        return (jnp.sum(points * kept, -1, keepdims=True) - 1) / jnp.sum(kept, -1, keepdims=True)

    def tighten(thresholds: tuple[Array, Array]) -> tuple[Array, Array]:
        return thresholds[1], jnp.maximum(thresholds[1], threshold_over(points > thresholds[1]))

    points -= points.max(-1, keepdims=True)
    start = jnp.full_like(points[..., :1], -1)
    _, threshold = jax.lax.while_loop(lambda pair: jnp.any(pair[1] > pair[0]), tighten, (start - 1, start))
    return jnp.maximum(points - threshold, 0)
