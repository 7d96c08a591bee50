"""Rows on their way into a kernel: selected, centred, cast and padded in one pass."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kernax._runtime.arrays import (
    Array,
    Rows,
    aligned_zeros,
    cast,
    chunks,
    device_namespace,
    is_float,
    is_resident,
    namespace,
    on_host,
    pad,
    take,
)
from kernax._runtime.compiling import compiled
from kernax._runtime.hardware import Hardware
from kernax.kernels import Kernel
from kernax.matrices.matrix import KernelMatrix
from kernax.matrices.padding import widen, widen_kernel
from kernax.matrices.sharded import ShardedMatrix, round_robin_order


def typical_row(rows: Array) -> Array:
    """The median of a few rows: close enough to the middle, and outliers do not move it."""
    xp, sample = namespace(rows), on_host(rows[:: -(-len(rows) // 32)])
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


def to_buffer(
    rows: Rows,
    index: Array,
    origin: Array | None,
    dtype: np.dtype,
    length: int,
    width: int | None = None,
    is_sharded: bool = False,
) -> Rows:
    """`rows[index] − origin`, subtracted before the cast to `dtype`, in a device array of `length` rows.

    A `width` pads the features too. With several devices each has a copy, unless the rows are sharded out.
    """
    hardware = Hardware.current()
    sharding = hardware.sharding(is_sharded) if len(hardware.devices) > 1 else None
    if is_sharded:
        index = take(index, round_robin_order(length, len(hardware.devices)))
        length = len(index)

    def convert(leaf: Array) -> Array:
        target = dtype if is_float(leaf) or origin is not None else leaf.dtype
        if device_namespace(leaf, index, origin) is jnp:
            return _select(leaf, index, origin, target, length, width, sharding)
        buffer = aligned_zeros((length, width) if width else (length, *leaf.shape[1:]), target)
        features = buffer[:, : leaf.shape[1]] if width else buffer
        for chunk in chunks(len(index), math.prod(leaf.shape[1:])):
            features[chunk] = _shifted(leaf, index[chunk], origin)
        # A compiled program takes in a single row sooner than `device_put` does.
        return buffer if length == 1 and sharding is None else jax.device_put(buffer, sharding)

    return jax.tree.map(convert, rows)


def _shifted(leaf: Array, index: Array, origin: Array | None) -> Array:
    return take(leaf, index) if origin is None else take(leaf, index) - origin


@compiled("dtype", "length", "width", "sharding")
def _select(
    leaf: Array, index: Array, origin: Array, dtype: np.dtype, length: int, width: int | None, sharding: Any
) -> Array:
    buffer = pad(widen(_shifted(leaf, index, origin).astype(dtype), width), length)
    return buffer if sharding is None else jax.lax.with_sharding_constraint(buffer, sharding)


def build_matrix(
    kernel: Kernel,
    X: Rows,
    index: Array,
    Z: Rows | None,
    n_columns: int,
    origin: Array | None,
    dtype: np.dtype,
    length: int,
    width: int | None = None,
) -> KernelMatrix:
    """`X[index]`, in a buffer of `length` rows, against the buffer Z or, without one, against itself.

    The features are padded to `width`, or else to match Z's.
    """
    if isinstance(Z, jax.Array | np.ndarray) and Z.ndim == 2 and Z.shape[1] > X.shape[1]:
        width = Z.shape[1]
    hardware = Hardware.current()
    n_devices = len(hardware.devices)
    is_sharded = 1 < n_devices <= length
    buffer = to_buffer(X, index, origin, dtype, length, width, is_sharded)
    if Z is None:
        Z = to_buffer(X, index, origin, dtype, length, width) if is_sharded else buffer
    parts = (cast(widen_kernel(kernel, width), dtype), buffer, Z, len(index), n_columns, dtype)
    return ShardedMatrix(*parts, length=length) if is_sharded else KernelMatrix(*parts)


def movable(rows: Rows, hardware: Hardware) -> Rows:
    """Rows that are on accelerators move straight to `hardware`, and all others to the host."""

    def place(leaf: Array) -> Array:
        if not is_resident(leaf):
            return on_host(leaf)
        if leaf.devices() == set(hardware.devices) and len(hardware.devices) == 1:
            return leaf
        # The caller's mesh may have explicit axes, which would become part of every type.
        return jax.device_put(leaf, hardware.sharding(len(leaf) % len(hardware.devices) == 0))

    return jax.tree.map(place, rows)
