"""What a loss is, and how solvers get lower bounds on it."""

from collections.abc import Callable
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from kernax._runtime.arrays import Array
from kernax._runtime.pytree import PyTree


class Tangent(NamedTuple):
    """A line f ↦ offset − pull·f that lies under a loss. At the optimum, a row's coefficient is C·pull."""

    pull: Array
    offset: Array


class Linearization(NamedTuple):
    """How a loss's pull responds near an optimum: it is `pull` + Hessian·(`aim` − f), to first order.

    `pull`, `aim` and `value` are to be differentiated with respect to y and the loss's parameters.
    """

    pull: Array
    aim: Array
    value: Array
    curvature: Array
    """With `v`, as from `Loss.curvature`. It is infinite on a kink."""
    v: Array


type Smoothing = tuple[Array, Array] | None
"""The range of f over which to round a kink, and the size of a typical pull."""


def bisect(is_below: Callable[[Array], Array], low: Array, high: Array, halvings: int) -> Array:
    """The point between `low` and `high` where `is_below` turns false, entry by entry."""

    def halve(_: int, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (bracket[0] + bracket[1]) / 2
        below = is_below(middle)
        return jnp.where(below, middle, bracket[0]), jnp.where(below, bracket[1], middle)

    return sum(lax.fori_loop(0, halvings, halve, (low, high))) / 2


class Loss(PyTree):
    """A loss that is convex in f and never negative. Subclass it and write `value`.

    >>> class LogCosh(Loss):
    ...     def value(self, y, f):
    ...         return jnp.logaddexp(y - f, f - y) - jnp.log(2)
    >>> print(LogCosh().pull(jnp.ones(1), jnp.zeros(1)).round(2))
    [0.76]
    """

    needs_signs: ClassVar[bool] = False
    """Whether y must be −1 or +1."""
    can_start_anywhere: ClassVar[bool] = True
    """Whether `move_tangent` gives a true tangent even if the old one is not."""

    def value(self, y: Array, f: Array) -> Array:
        """The loss, entry by entry."""
        raise NotImplementedError(f"{type(self).__name__} must define value(self, y, f).")

    def validate(self) -> None:
        """Raise a ValueError if the hyperparameters are invalid."""

    def pull(self, y: Array, f: Array) -> Array:
        """The negative of a subgradient in f."""
        return -jax.grad(lambda f: self.value(y, f).sum())(f)

    def curvature(self, y: Array, f: Array) -> tuple[Array, Array]:
        """d and v such that each row's Hessian in f is √d·(I − vvᵀ)·√d, where v is zero or a unit vector."""
        return -jax.grad(lambda f: self.pull(y, f).sum())(f), jnp.zeros_like(f)

    def linearize(self, y: Array, f: Array, pull: Array, smoothing: Smoothing) -> Linearization:
        """The response at an optimum with these scores and pulls, which are constants."""
        value, aim = self.per_problem(y, f), jnp.zeros_like(f)
        if smoothing is None or isinstance(self, JointLoss):
            return Linearization(self.pull(y, f), aim, value, *self.curvature(y, f))
        # The loss may have kinks that autodiff cannot see, so it is averaged over a range of f.
        below, above, width = f - smoothing[0], f + smoothing[0], 2 * smoothing[0]
        curvature = (self.pull(y, below) - self.pull(y, above)) / width
        return Linearization(
            (self.value(y, below) - self.value(y, above)) / width, aim, value, curvature, aim
        )

    def pool(self, values: Array) -> Array:
        """Add up the columns that belong to one problem. By default each is a problem of its own."""
        return values

    def per_problem(self, y: Array, f: Array) -> Array:
        """The loss as a rows × problems array."""
        return self.value(y, f).reshape(len(f), -1)

    def move_tangent(self, y: Array, f: Array, old: Tangent, step: Array) -> Tangent:
        """The tangent at f of the loss smoothed around `old`: a proximal step on the pull.

        A long step gives the plain subgradient, and a short one stays near the old tangent.
        """
        change = self.pull(y, f) - old.pull
        change *= self._share(y, f, old.pull, change, step, jnp.finfo(f.dtype).nmant)
        touch, pull = f + change / step, old.pull + change
        return Tangent(pull, self.value(y, touch) + pull * touch)

    def _share(self, y: Array, f: Array, pull: Array, change: Array, step: Array, halvings: int) -> Array:
        """The share t of `change` at which the new pull is the loss's own at f + t·change/step."""

        def is_short(share: Array) -> Array:
            moved = share * change
            return self.pool(change * (self.pull(y, f + moved / step) - pull - moved)) > 0

        zero = jnp.zeros_like(self.pool(change))
        return bisect(is_short, zero, zero + 1, halvings)


class JointLoss(Loss):
    """A loss on all of a row's class scores at once: `value` maps one-hot y and f to one number a row."""

    can_start_anywhere: ClassVar[bool] = False

    def pool(self, values: Array) -> Array:
        return values.sum(-1, keepdims=True)

    def curvature(self, y: Array, f: Array) -> tuple[Array, Array]:
        raise NotImplementedError(
            f"To differentiate a fit with {type(self).__name__}, define its curvature as Softmax does."
        )

    def move_tangent(self, y: Array, f: Array, old: Tangent, step: Array) -> Tangent:
        # Any blend of two tangents lies under the loss, so a rough share will do.
        pull = self.pull(y, f)
        share = self._share(y, f, old.pull, pull - old.pull, step, halvings=10)
        offset = self.per_problem(y, f) + self.pool(pull * f)
        return Tangent(old.pull + share * (pull - old.pull), old.offset + share * (offset - old.offset))


class DualForm(NamedTuple):
    """The loss as the maximum of `p·(y − f) − epsilon·|p| − ½ ridge·p²` over lower ≤ p ≤ upper."""

    lower: Array
    upper: Array
    epsilon: Array = 0.0
    ridge: Array = 0.0


class PiecewiseQuadratic(Loss):
    """A loss with a `dual_form`, which gives it closed-form steps and the exact dual solver."""

    def dual_form(self, y: Array) -> DualForm:
        """Use only operators here: y is a NumPy array unless it is being traced."""
        raise NotImplementedError(f"{type(self).__name__} must define dual_form(self, y).")

    def move_tangent(self, y: Array, f: Array, old: Tangent, step: Array) -> Tangent:
        lower, upper, epsilon, ridge = self.dual_form(y)
        free = old.pull + step * (y - f)
        shrunk = jnp.sign(free) * jnp.maximum(jnp.abs(free) - step * epsilon, 0)
        pull = jnp.clip(shrunk / (1 + step * ridge), lower, upper)
        return Tangent(pull, pull * y - epsilon * jnp.abs(pull) - ridge * pull**2 / 2)

    def linearize(self, y: Array, f: Array, pull: Array, smoothing: Smoothing) -> Linearization:
        lower, upper, epsilon, ridge = self.dual_form(y)
        compliance = ridge if smoothing is None else jnp.maximum(ridge, smoothing[0] / smoothing[1])
        near = (
            pull if smoothing is None else self.move_tangent(y, f, Tangent(pull, pull), 1 / compliance).pull
        )
        # A pull has been through a product with its row's cost and back, so it may miss its bound slightly.
        is_high = near >= upper * (1 - 1e-6 * jnp.sign(upper))
        is_low = near <= lower * (1 + 1e-6 * jnp.sign(lower))
        is_free = ~(is_high | is_low) & ((near != 0) | (epsilon == 0))
        bound = jnp.where(is_high, upper, jnp.where(is_low, lower, 0))
        held = pull + (bound - lax.stop_gradient(bound))
        aim = y - epsilon * lax.stop_gradient(jnp.sign(jnp.where(near == 0, y - f, near)))
        value = held * (aim - f - ridge * held / 2)
        curvature = jnp.where(is_free, jnp.reciprocal(lax.stop_gradient(compliance * 1.0)), 0)
        return Linearization(held, aim - ridge * pull, value, curvature, jnp.zeros_like(f))
