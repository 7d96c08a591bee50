"""Rows on their way into a kernel: selected, centred, cast and padded in one pass."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from kernax._arrays import Array, Rows, aligned_zeros, chunks, is_float, namespace, pad, take
from kernax.kernels import Kernel


def typical_row(rows: Array) -> Array:
    """The median of a few rows: close enough to the middle, and outliers do not move it."""
    xp, sample = namespace(rows), rows[:: -(-len(rows) // 32)]
    median = xp.sort(sample, axis=0)[len(sample) // 2]
    return median.astype(np.float64) if xp is np else jax.lax.stop_gradient(median * 1.0)


def find_origin(kernel: Kernel, rows: Rows) -> Array | None:
    """A point amid the rows, in the features that the kernel lets us shift.

    Distances come from inner products, which cancel badly far from the origin.
    """
    if getattr(rows, "ndim", None) != 2 or not len(rows):
        return None
    invariant = kernel.shift_invariant(rows.shape[1])
    return invariant * typical_row(rows) if invariant.any() else None


def to_buffer(rows: Rows, index: Array, origin: Array | None, dtype: np.dtype, length: int) -> Rows:
    """`rows[index] − origin`, subtracted before the cast to `dtype`, in a device array of `length` rows."""

    def convert(leaf: Array) -> Array:
        def shifted(positions: Array) -> Array:
            return take(leaf, positions) if origin is None else take(leaf, positions) - origin

        target = dtype if is_float(leaf) or origin is not None else leaf.dtype
        if namespace(leaf, index, origin) is jnp:
            return pad(shifted(index).astype(target), length)
        buffer = aligned_zeros((length, *leaf.shape[1:]), target)
        for chunk in chunks(len(index), math.prod(leaf.shape[1:])):
            buffer[chunk] = shifted(index[chunk])
        return jax.device_put(buffer)

    return jax.tree.map(convert, rows)
