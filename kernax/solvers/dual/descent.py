"""Accelerated proximal gradient steps (Beck and Teboulle, 2009), which move a whole working set at once.

An SMO step is a chain of tiny operations, and on a GPU each is a launch. A step here is fewer launches, and
does the work of about ten of SMO's. It works in the block's dtype, on changes in units of the starting gap.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kernax._runtime.arrays import Array, ratio
from kernax.matrices.lanes import select
from kernax.solvers.dual.problem import Extremes, Variables, of_group

STEPS_BETWEEN_CHECKS = 16
# A step is tried a little longer than the last, and taken again shorter if the curvature proves too great.
FIRST_CURVATURE, EASING, MARGIN = 8.0, 0.9, 1.5
# Each step tries all these changes to a multiplier at once. They lie closer as the multiplier settles.
_SIZES = 2.0 ** np.linspace(-22, 10, 128)
SHIFTS = np.concatenate([-_SIZES[::-1], _SIZES])


class _Point(NamedTuple):
    change: Array
    residual: Array


class _State(NamedTuple):
    point: _Point
    ahead: _Point
    """Where momentum carries `point`."""
    curvature: Array
    """In units of each variable's own."""
    run: Array
    """The steps since momentum last pointed uphill."""
    multipliers: Array


class _Problem(NamedTuple):
    block: Array
    ridge: Array
    metric: Array
    lowest: Array
    highest: Array
    kink: Array
    """The change that takes a variable to zero, where its slope jumps by 2ε."""
    epsilon: Array
    group: Array
    members: Array
    """groups × variables."""

    def times(self, change: Array) -> Array:
        return jnp.sum(self.block * change, axis=1) + self.ridge * change

    def gap(self, point: _Point) -> Array:
        change, residual = point
        rise = jnp.where(change >= self.kink, -self.epsilon, self.epsilon)
        fall = jnp.where(change > self.kink, -self.epsilon, self.epsilon)
        gains = jnp.where(change < self.highest, residual + rise, -jnp.inf)
        losses = jnp.where(change > self.lowest, residual + fall, jnp.inf)
        return Extremes.of(gains, losses, self.group, len(self.members)).gap

    def project(self, state: _State) -> tuple[Array, Array]:
        """The proximal step from `state.ahead` that keeps each group's sum, and the multipliers for it."""
        (change, residual), length = state.ahead, 1 / (state.curvature * self.metric)

        def moved(multiplier: Array) -> Array:
            below, above = (change + length * (residual - multiplier + s * self.epsilon) for s in (-1, 1))
            return jnp.clip(jnp.clip(self.kink, below, above), self.lowest, self.highest)

        # A group's sum falls as its multiplier rises. A blend of the two steps around zero is feasible.
        tried = state.multipliers[:, None] + SHIFTS.astype(change.dtype)
        sums = jnp.sum(jnp.where(self.members[:, None], moved(tried[:, :, None]), 0), axis=2)
        first = jnp.clip(jnp.sum(sums > 0, axis=1, keepdims=True), 1, len(SHIFTS) - 1) - 1
        (low, high), (excess, deficit) = (
            jnp.take_along_axis(table, first + np.arange(2), axis=1, mode="clip").T for table in (tried, sums)
        )
        share = jnp.clip(ratio(deficit, deficit - excess), 0, 1)
        over, under = (moved(of_group(end, self.group)) for end in (low, high))
        return under + of_group(share, self.group) * (over - under), high + share * (low - high)

    def step(self, state: _State) -> _State:
        change, multipliers = self.project(state)
        move = change - state.ahead.change
        effect = self.times(move)
        point = _Point(change, state.ahead.residual - effect)
        curvature = ratio(jnp.sum(move * effect), jnp.sum(move * self.metric * move))
        is_uphill = jnp.sum(move * self.metric * (change - state.point.change)) < 0
        run = jnp.where(is_uphill, 0, state.run + 1)
        ahead = jax.tree.map(lambda new, old: new + run / (run + 3) * (new - old), point, state.point)
        taken = _State(point, ahead, jnp.maximum(EASING * state.curvature, curvature), run, multipliers)
        refused = state._replace(curvature=MARGIN * curvature)
        return select(curvature <= state.curvature, taken, refused)


def descend(
    block: Array,
    variables: Variables,
    coef: Array,
    residual: Array,
    target: Array,
    max_steps: Array,
    n_groups: int,
) -> tuple[Array, Array, Array]:
    """Step until the gap is below `target`. Returns `coef`, its residual and the number of steps.

    If the steps did not lead to a better feasible point, the start comes back with no steps counted.
    """
    dtype, group = block.dtype, variables.group
    extremes = Extremes.of(residual + variables.rise(coef), residual + variables.fall(coef), group, n_groups)
    unit, centred = jnp.where(extremes.gap > 0, extremes.gap, 1), residual - of_group(extremes.middle, group)
    vectors = (centred, variables.lower - coef, variables.upper - coef, -coef, variables.epsilon)
    first, *limits = ((vector / unit).astype(dtype) for vector in vectors)
    ridge = variables.ridge.astype(dtype)
    # The diagonal is zero for a negated distance, and for a slack variable.
    least = 1e-3 * jnp.abs(block[:4]).mean() + jnp.finfo(dtype).tiny ** 0.5
    metric = jnp.maximum(jnp.abs(jnp.diag(block) + ridge), least)
    problem = _Problem._make([block, ridge, metric, *limits, group, group == jnp.arange(n_groups)[:, None]])
    # Past this, rounding leads the steps. The caller can go further from a fresh residual.
    aim = jnp.maximum(target / unit, 1000 * jnp.finfo(dtype).eps)

    def is_short(carry: tuple[Array, _State]) -> Array:
        return (carry[0] + STEPS_BETWEEN_CHECKS <= max_steps) & (problem.gap(carry[1].point) > aim)

    def burst(carry: tuple[Array, _State]) -> tuple[Array, _State]:
        # A loop of fixed length does not make a GPU wait for the host.
        state = lax.fori_loop(0, STEPS_BETWEEN_CHECKS, lambda _, state: problem.step(state), carry[1])
        return carry[0] + STEPS_BETWEEN_CHECKS, state

    point = _Point(jnp.zeros_like(first), first)
    start = _State(
        point, point, jnp.array(FIRST_CURVATURE, dtype), jnp.zeros((), dtype), jnp.zeros(n_groups, dtype)
    )
    n_steps, end = lax.while_loop(is_short, burst, (jnp.int32(0), start))

    new, is_feasible = _settle(variables, problem.members, coef, unit * end.point.change, dtype)
    effect = problem.times((new - coef).astype(dtype))
    gain = jnp.sum((new - coef) * (centred - effect / 2) - variables.epsilon * (jnp.abs(new) - jnp.abs(coef)))
    is_better = is_feasible & (gain > 0)
    return (
        jnp.where(is_better, new, coef),
        jnp.where(is_better, residual - effect, residual),
        is_better * n_steps,
    )


def _settle(
    variables: Variables, members: Array, coef: Array, change: Array, dtype: np.dtype
) -> tuple[Array, Array]:
    """`coef + change` with its bounds and sums rid of `dtype`'s rounding, and whether that succeeded."""
    eps = jnp.finfo(coef.dtype).eps

    def snapped(values: Array, slack: Array) -> Array:
        for bound in 0, variables.lower, variables.upper:
            values = jnp.where(jnp.abs(values - bound) <= slack, bound, values)
        return jnp.where(change == 0, coef, jnp.clip(values, variables.lower, variables.upper))

    def excess(values: Array) -> Array:
        return jnp.sum(members * (values - coef), axis=1)

    new = snapped(coef + change, 2 * jnp.finfo(dtype).eps * jnp.abs(change))
    # The variables that moved and are still free take up the excess, each as far as it has room.
    room = jnp.stack([variables.upper - new, new - variables.lower, jnp.abs(new), jnp.abs(change)]).min(0)
    shares = ratio(excess(new), jnp.sum(members * room, axis=1))
    new = snapped(new - room * of_group(shares, variables.group), 16 * eps * jnp.abs(change).max())
    allowed = 4 * eps * jnp.sum((change != 0) * (jnp.abs(coef) + jnp.abs(new)))
    return new, jnp.all(jnp.abs(excess(new)) <= allowed)
