"""The dual problem and its optimality conditions."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from kernax._runtime.arrays import Array, namespace


class Variables(NamedTuple):
    """One entry for each variable. Padding has no room to move."""

    row: Array
    """Its row of the kernel matrix, or −1 for a row of zeros."""
    y: Array
    lower: Array
    upper: Array
    ridge: Array = 0.0
    epsilon: Array = 0.0
    group: Array = 0

    def rise(self, coef: Array) -> Array:
        """What to add to a residual to get the gain from raising the variable; −∞ if it cannot rise."""
        return jnp.where(coef < self.upper, jnp.where(coef >= 0, -self.epsilon, self.epsilon), -jnp.inf)

    def fall(self, coef: Array) -> Array:
        """What to add to a residual to get the loss from lowering the variable; +∞ if it cannot fall."""
        return jnp.where(coef > self.lower, jnp.where(coef > 0, -self.epsilon, self.epsilon), jnp.inf)

    def is_free(self, coef: Array) -> Array:
        return self.rise(coef) == self.fall(coef)


class Problem(NamedTuple):
    """A field of `variables` may be one number for all. The groups keep the sums that `start` has."""

    variables: Variables
    start: Array
    tol: Array
    n_groups: int = 1
    has_slack: bool = False
    """Whether some variable has a row of zeros."""

    def part(self, run: slice | np.ndarray) -> "Problem":
        """The problem on some of the variables alone."""
        fields = (field[run] if isinstance(field, np.ndarray) else field for field in self.variables)
        return self._replace(variables=Variables(*fields), start=self.start[run])

    def starting_at(self, coef: Array) -> "Problem":
        """This problem from an earlier answer to it, unless that overflowed."""
        return self._replace(start=coef) if np.isfinite(coef).all() else self

    def starting_near(self, guess: Array) -> "Problem":
        """This problem from any guess, clipped and then moved towards `start` until the sums agree."""
        xp = namespace(self, guess)
        change = (
            xp.clip(xp.where(xp.isfinite(guess), guess, 0), self.variables.lower, self.variables.upper)
            - self.start
        )
        for group in range(self.n_groups):
            is_member = xp.asarray(self.variables.group) == group
            up, down = (xp.sum(xp.maximum(sign * change, 0) * is_member) for sign in (1, -1))
            own = xp.where(change > 0, up, down)
            change = xp.where(is_member, change * (xp.minimum(up, down) / xp.where(own > 0, own, 1)), change)
        return self._replace(start=xp.clip(self.start + change, self.variables.lower, self.variables.upper))


class Extremes(NamedTuple):
    """For each group, the most that a rise gains and the least that a fall loses."""

    gain: Array
    loss: Array

    @classmethod
    def of(cls, gains: Array, losses: Array, group: Array, n_groups: int) -> "Extremes":
        return cls(*map(jnp.stack, zip(*by_group(gains, losses, group, n_groups), strict=True)))

    @property
    def gap(self) -> Array:
        """LIBSVM's stopping measure: the best first-order gain of moving weight within a group."""
        return jnp.maximum(jnp.max(self.gain - self.loss), 0)

    @property
    def middle(self) -> Array:
        """For each group, an estimate of its multiplier, which is the model's intercept."""
        has_gain, has_loss = jnp.isfinite(self.gain), jnp.isfinite(self.loss)
        total = jnp.where(has_gain, self.gain, 0) + jnp.where(has_loss, self.loss, 0)
        return jnp.where(has_gain & has_loss, total / 2, total)


def has_no_margin(squared_norm: Array, linear_term: Array, magnitude: Array) -> Array:
    """Whether aᵀKa and yᵀa prove a hard margin thinner than 1e-5 of a row's norm, which counts as none."""
    return squared_norm / linear_term**2 < 1e-10 * magnitude


def by_group(
    gains: Array, losses: Array, group: Array, n_groups: int, largest: Callable[[Array], Array] = jnp.max
) -> list[tuple[Array, Array]]:
    """Each group's largest gain and least loss."""
    if n_groups == 1:
        return [(largest(gains), -largest(-losses))]
    members = [group == number for number in range(n_groups)]
    return [
        (largest(jnp.where(m, gains, -jnp.inf)), -largest(jnp.where(m, -losses, -jnp.inf))) for m in members
    ]


def of_group(values: Array, group: Array) -> Array:
    """Each variable's entry of `values`, which has one for each of one or two groups."""
    return values[0] if len(values) == 1 else jnp.where(group == 0, values[0], values[1])


def multipliers(variables: Variables, coef: Array, residual: Array, n_groups: int) -> Array:
    """As in LIBSVM: the mean over each group's free variables, or else the middle of the allowed range."""
    # A variable that only rounding keeps off its bound would pin the multiplier to one end of that range.
    slack = 256 * jnp.finfo(coef.dtype).eps * jnp.abs(coef).max() * (coef.dtype == jnp.float64)
    for bound in variables.lower, variables.upper, 0:
        coef = jnp.where(jnp.abs(coef - bound) <= slack, bound, coef)
    gains, losses = residual + variables.rise(coef), residual + variables.fall(coef)
    free = variables.is_free(coef) & (variables.group == jnp.arange(n_groups)[:, None])
    mean = jnp.sum(jnp.where(free, gains, 0), axis=1) / jnp.maximum(free.sum(1), 1)
    return jnp.where(free.any(1), mean, Extremes.of(gains, losses, variables.group, n_groups).middle)
