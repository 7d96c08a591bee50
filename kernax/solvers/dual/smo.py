"""Sequential minimal optimisation with second-order selection (Fan, Chen and Lin, 2005).

A step is a few passes over a short vector, so its cost is all in how XLA compiles the loop.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from kernax._runtime.arrays import Array, at, put
from kernax._runtime.hardware import Hardware
from kernax.fused.launch import WARPGROUP
from kernax.solvers.dual.problem import Extremes, Variables, by_group, of_group

STEPS_BETWEEN_CHECKS = 32


def lane_argmax(scores: Array, n_lanes: int) -> Array:
    """For each lane l, the position p ≡ l (mod n_lanes) of its largest score, to about four digits."""
    depth = len(scores) // n_lanes
    return _unpack(
        _pack(scores, jnp.arange(len(scores)) // n_lanes, depth).reshape(depth, -1).max(0), depth
    ) * n_lanes + jnp.arange(n_lanes, dtype=jnp.int32)


def argmax(scores: Array, vectors: Any = None) -> Array:
    """The position of the largest score, to about four digits, in a fifth of `jnp.argmax`'s time."""
    vectors = vectors or InMemory
    packed = _pack(scores, vectors.positions(len(scores)), len(scores))
    return _unpack(vectors.largest(packed), len(scores))


class InMemory:
    """How plain XLA reaches the entries of vectors. `InRegisters` is the same for a GPU kernel."""

    at, put, whole = staticmethod(at), staticmethod(put), staticmethod(jnp.asarray)

    @staticmethod
    def positions(length: int) -> Array:
        return jnp.arange(length, dtype=jnp.int32)

    @staticmethod
    def largest(values: Array) -> Array:
        if Hardware.current().is_gpu:
            return values.max()
        # On a CPU, XLA vectorises an elementwise maximum but not a long reduction.
        parts = jnp.split(values, len(values) // math.gcd(len(values), 32))
        return lax.optimization_barrier(functools.reduce(jnp.maximum, parts)).max()


def _pack(scores: Array, positions: Array, count: int) -> Array:
    """Integers that sort as the scores do, with the positions in their lowest bits."""
    bits = lax.bitcast_convert_type(scores.astype(jnp.float32), jnp.int32)
    ordered = bits ^ ((bits >> 31) & 0x7FFFFFFF)
    return ordered & -(1 << count.bit_length()) | positions.astype(jnp.int32)


def _unpack(packed: Array, count: int) -> Array:
    return packed & ((1 << count.bit_length()) - 1)


class _Iterate(NamedTuple):
    coef: Array
    residual: Array
    rise: Array
    fall: Array
    n_moves: Array


class _Change(NamedTuple):
    """A variable's new value."""

    position: Array
    value: Array
    size: Array
    """How far it moved, in units of the residuals."""


class _Constants(NamedTuple):
    block: Array
    variables: Variables
    curvature: Array
    largest_curvature: Array
    unit: Array
    """Of the residuals. Selection compares in float32, so they are kept near 1."""
    target: Array
    max_steps: Array


def smo(
    block: Array,
    variables: Variables,
    coef: Array,
    residual: Array,
    target: Array,
    max_steps: Array,
    n_groups: int,
    is_fused: bool = False,
) -> tuple[Array, Array]:
    """Move weight between pairs until the gap is below `target`. Returns `coef` and the number of moves.

    `block` is the variables' own kernel matrix, and its dtype is that of the long vectors.
    """
    dtype, rise, fall = block.dtype, variables.rise(coef), variables.fall(coef)
    extremes = Extremes.of(residual + rise, residual + fall, variables.group, n_groups)
    unit = jnp.where(extremes.gap > 0, extremes.gap, 1)
    vectors = (residual - of_group(extremes.middle, variables.group), rise, fall)
    start = _Iterate._make([coef, *((vector / unit).astype(dtype) for vector in vectors), jnp.int32(0)])
    curvature = (jnp.diag(block) + variables.ridge).astype(dtype)
    # The diagonal alone would not show the size of a negated distance, where it is zero.
    largest = jnp.maximum(jnp.abs(curvature).max(), jnp.abs(block[:4]).max() + jnp.finfo(dtype).tiny ** 0.5)
    n_steps = jnp.where(extremes.gap > target, max_steps, 0).astype(jnp.int32)
    constants = _Constants(block, variables, curvature, largest, unit, target, n_steps)
    end = (
        _iterate_fused(n_groups, constants, start)
        if is_fused
        else _iterate(n_groups, InMemory, constants, start)
    )
    return end.coef[: len(coef)], end.n_moves


def _iterate_fused(n_groups: int, constants: _Constants, start: _Iterate) -> _Iterate:
    """Padding gives every thread as many variables, and can neither rise nor fall."""
    from kernax.fused.loop import as_one_kernel  # Pallas takes half a second to import

    extra = -len(start.coef) % WARPGROUP
    rise, fall = (
        jnp.pad(vector, (0, extra), constant_values=sign * jnp.inf)
        for vector, sign in [(start.rise, -1), (start.fall, 1)]
    )
    constants, start = jax.tree.map(
        lambda leaf: jnp.pad(leaf, (0, extra)) if leaf.ndim else leaf, (constants, start)
    )
    loop = functools.partial(_iterate, n_groups)
    return as_one_kernel(loop, Hardware.current(), constants, start._replace(rise=rise, fall=fall))


def _iterate(n_groups: int, vectors: Any, constants: _Constants, start: _Iterate) -> _Iterate:
    # Changes are recorded at the start of the next step, or XLA would copy each vector to change it.
    def step(carry: tuple[Array, _Iterate, list[_Change]], _: None) -> tuple[tuple, None]:
        turn, state = carry[0], _record(vectors, constants, *carry[1:])
        return (turn + 1, *_step(n_groups, vectors, constants, turn, state)), None

    def burst(carry: tuple[Array, _Iterate, Array]) -> tuple[Array, _Iterate, Array]:
        turn, before, _ = carry
        idle = _Change(jnp.int32(0), vectors.at(before.coef, 0), jnp.zeros((), before.residual.dtype))
        # A loop of fixed length does not make a GPU wait for the host.
        (turn, state, changes), _ = lax.scan(step, (turn, before, [idle, idle]), length=STEPS_BETWEEN_CHECKS)
        state, group = _record(vectors, constants, state, changes), vectors.whole(constants.variables.group)
        gains, losses = state.residual + state.rise, state.residual + state.fall
        pairs = by_group(gains, losses, group, n_groups, vectors.largest)
        gap = functools.reduce(jnp.maximum, [gain - loss for gain, loss in pairs])
        is_short = gap * constants.unit > constants.target
        # This keeps the largest scores near zero, where `argmax` has digits to spare.
        shifts = [jnp.where(jnp.abs(gain) < jnp.inf, gain, 0) for gain, _ in pairs]
        state = state._replace(residual=state.residual - of_group(shifts, group))
        return turn, state, is_short & (turn < constants.max_steps) & (state.n_moves > before.n_moves)

    return lax.while_loop(lambda carry: carry[2], burst, (jnp.int32(0), start, constants.max_steps > 0))[1]


def _step(
    n_groups: int, vectors: Any, constants: _Constants, turn: Array, state: _Iterate
) -> tuple[_Iterate, list[_Change]]:
    """Raise the variable i that gains most, and lower the j that makes the best partner for it."""
    block, variables, curvature, largest, unit, _, max_steps = constants
    coef, residual, rise, fall, n_moves = state
    at = vectors.at
    # Flat or concave directions are given this curvature, so that the step runs to a bound.
    least = 4 * jnp.finfo(block.dtype).eps * largest

    def in_turn(values: Array, otherwise: float) -> Array:
        if n_groups == 1:
            return values
        return jnp.where(vectors.whole(variables.group) == turn % n_groups, values, otherwise)

    i = argmax(in_turn(residual + rise, -jnp.inf), vectors)
    row_i, gain = at(block, i), at(residual, i) + at(rise, i)
    violations = in_turn(_at_least(gain - residual - fall, 0), 0)
    bends = _at_least(at(curvature, i) + vectors.whole(curvature) - 2 * row_i, least)
    j = argmax(violations**2 * largest / bends, vectors)

    # At the optimum j can be i, and in this order the violation is then never above zero.
    violation = gain - (at(residual, j) + at(fall, j))
    bend = jnp.maximum(at(curvature, i) + at(curvature, j) - 2 * at(row_i, j), least)
    first, second = (jax.tree.map(functools.partial(at, index=k), variables) for k in (i, j))
    old_i, old_j = at(coef, i), at(coef, j)
    # With ε > 0 the slope jumps at zero, so a step stops there.
    ceiling = jnp.where((old_i < 0) & (first.epsilon > 0), jnp.minimum(first.upper, 0), first.upper)
    floor = jnp.where((old_j > 0) & (second.epsilon > 0), jnp.maximum(second.lower, 0), second.lower)
    amount = jnp.minimum(unit * violation / bend, jnp.minimum(ceiling - old_i, old_j - floor))
    is_pair = (first.group == turn % n_groups) & (second.group == first.group) if n_groups > 1 else True
    amount = jnp.where((amount > 0) & is_pair & (turn < max_steps), amount, 0)
    new_i = jnp.where(amount >= ceiling - old_i, ceiling, old_i + amount)
    new_j = jnp.where(amount >= old_j - floor, floor, old_j - amount)

    moved = (amount / unit).astype(block.dtype)
    state = state._replace(residual=residual - moved * (row_i - at(block, j)), n_moves=n_moves + (amount > 0))
    return state, [_Change(i, new_i, moved), _Change(j, new_j, -moved)]


def _record(vectors: Any, constants: _Constants, state: _Iterate, changes: list[_Change]) -> _Iterate:
    """Bring the changed variables' own entries up to date."""
    at, put, unit = vectors.at, vectors.put, constants.unit
    coef, residual, rise, fall, n_moves = state
    for k, value, size in changes:
        variable = jax.tree.map(functools.partial(at, index=k), constants.variables)
        coef = put(coef, k, value)
        residual = put(residual, k, at(residual, k) - size * variable.ridge)
        rise, fall = put(rise, k, variable.rise(value) / unit), put(fall, k, variable.fall(value) / unit)
    return _Iterate(coef, residual, rise, fall, n_moves)


def _at_least(values: Array, least: Array) -> Array:
    """`jnp.maximum` without its care for NaN, which takes five instructions in place of one."""
    return jnp.where(values > least, values, least)
