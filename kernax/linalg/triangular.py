"""Products that skip the half of a matrix which is zero, or which mirrors the other half.

They are loops, since XLA would hold a copy of every slice at once.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import lax

from kernax._runtime.arrays import Array, at
from kernax._runtime.hardware import Hardware


def _in_strips(A: Array) -> Array:
    count = max(len(A) // Hardware.current().sizes.shortest_strip, 1)
    return A.reshape(math.gcd(len(A), 2 ** int(math.log2(count))), -1, A.shape[1])


def lower_times(lower: Array, B: Array) -> Array:
    """`lower @ B` for a lower-triangular matrix."""
    strips = _in_strips(B)
    count, side, _ = strips.shape
    if count == 1:
        return lower @ B

    def strip_of_product(i: Array) -> Array:
        def add_tile(j: Array, total: Array) -> Array:
            return total + lax.dynamic_slice(lower, (i * side, j * side), (side, side)) @ at(strips, j)

        return lax.fori_loop(0, i + 1, add_tile, jnp.zeros_like(strips[0]))

    return lax.map(strip_of_product, jnp.arange(count)).reshape(B.shape)


def times_own_transpose(A: Array) -> Array:
    """`A @ A.T`."""
    strips = _in_strips(A)
    count, side, _ = strips.shape
    if count == 1:
        return A @ A.T
    rows, columns = np.tril_indices(count)
    tiles = lax.map(lambda place: at(strips, place[0]) @ at(strips, place[1]).T, (rows, columns))
    whole = jnp.zeros((count, count, side, side), A.dtype).at[columns, rows].set(tiles.mT)
    return whole.at[rows, columns].set(tiles).swapaxes(1, 2).reshape(len(A), len(A))
