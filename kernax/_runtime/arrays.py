"""Array plumbing that serves concrete and traced data alike.

Concrete data is shaped with NumPy, because every eager JAX operation compiles for each new shape.
"""

import functools
import math
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import multihost_utils

type Array = Any
"""A NumPy or JAX array, or a number."""
type Rows = Any
"""An array, or a pytree of arrays, with one data point for each entry of the leading axis."""

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)


def namespace(*trees: Any) -> ModuleType:
    """The array library to shape `trees` with."""
    kinds = frozenset(map(type, jax.tree.leaves(trees)))
    return jnp if _has_tracer(kinds) else np


@functools.cache
def _has_tracer(kinds: frozenset[type]) -> bool:
    return any(issubclass(kind, jax.core.Tracer) for kind in kinds)


def is_resident(array: Array) -> bool:
    """Whether NumPy would have to fetch this array from an accelerator, or from several devices."""
    if type(array) is np.ndarray or not isinstance(array, jax.Array) or isinstance(array, jax.core.Tracer):
        return False
    devices = array.devices()
    return len(devices) > 1 or next(iter(devices)).platform != "cpu"


def device_namespace(*trees: Any) -> ModuleType:
    """Like `namespace`, for rows: they are too large to fetch, so they are worked on where they are."""
    return jnp if any(map(is_resident, jax.tree.leaves(trees))) else namespace(*trees)


def on_host(tree: Any) -> Any:
    """Turn every array that is not traced into a NumPy array."""

    def fetch(leaf: Array) -> Array:
        if is_resident(leaf) and not leaf.is_fully_addressable:
            leaf = multihost_utils.process_allgather(leaf, tiled=True)
        if type(leaf) in (int, float, np.ndarray) or isinstance(leaf, jax.core.Tracer):
            return leaf
        # Unlike NumPy's conversion, this wait notices Ctrl-C.
        return np.asarray(leaf.block_until_ready() if isinstance(leaf, jax.Array) else leaf)

    return jax.tree.map(fetch, tree)


def as_jax(array: Array) -> jax.Array:
    """Unlike `jnp.asarray` it compiles nothing, and unlike `device_put` it leaves a sharded array alone."""
    return array if isinstance(array, jax.Array) else jax.device_put(array)


def widest_float() -> np.dtype:
    """float64 where JAX allows it at present, otherwise float32."""
    return np.dtype(jax.dtypes.canonicalize_dtype(np.float64))


def is_float(array: Array) -> bool:
    return isinstance(array, float) or jnp.issubdtype(getattr(array, "dtype", int), jnp.floating)


def cast(tree: Any, dtype: np.dtype) -> Any:
    """Give real numbers and arrays of them one dtype. Integer arrays may be indices, so they stay."""

    def convert(leaf: Array) -> Array:
        return namespace(leaf).asarray(leaf, dtype) if type(leaf) is int or is_float(leaf) else leaf

    return jax.tree.map(convert, tree)


def count_rows(rows: Rows) -> int:
    return jax.tree.leaves(rows)[0].shape[0]


def take(rows: Rows, index: Array) -> Rows:
    return jax.tree.map(
        lambda leaf: device_namespace(leaf, index).take(leaf, index, axis=0, mode="clip"), rows
    )


def at(array: Array, index: Array) -> Array:
    """`array[index]` for an inner loop, without the arithmetic for negative indices."""
    return lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)


def put(array: Array, index: Array, value: Array) -> Array:
    """The counterpart of `at`: a copy of `array` with one entry or row replaced."""
    return lax.dynamic_update_index_in_dim(
        array, value.astype(array.dtype), index, 0, allow_negative_indices=False
    )


def bucket(size: int, at_least: int = 72) -> int:
    """The buffer length for `size` rows, so that nearby sizes share one compiled program.

    Lengths are 9·2ᵏ, which keeps their boundaries away from the round sizes that people choose.
    Past 4,608, where padding costs more than compiling, the halfway points are used too.
    """
    length = at_least
    while length < size:
        length *= 2
    return length * 3 // 4 if length > 4608 and length * 3 // 4 >= size else length


def pad(array: Array, length: int) -> Array:
    """Extend the leading axis to `length` with zeros."""
    if device_namespace(array) is np:  # `np.pad` takes ten times as long on a small array
        return np.concatenate([array, np.zeros((length - len(array), *array.shape[1:]), array.dtype)])
    return jnp.pad(array, [(0, length - len(array))] + [(0, 0)] * (array.ndim - 1))


def tile_length(length: int, at_most: int) -> int:
    """The longest tile that divides a buffer evenly."""
    return next(length // n for n in range(-(-length // max(at_most, 1)), length + 1) if length % n == 0)


def fixed_noise(*shape: int) -> np.ndarray:
    """Standard normal constants. Rows are shuffled before a solver sees them, so it needs no key."""
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def shuffle_runs(n_rows: int, seed: int) -> np.ndarray:
    """An order that mixes the rows well enough for a batch, yet reads a file in runs."""
    random, length = np.random.default_rng(seed), 16
    starts = length * random.permutation(-(-n_rows // length))
    order = (starts[:, None] + np.arange(length)).ravel()
    order = order[order < n_rows]
    for window in chunks(n_rows, 1, 2**16):
        random.shuffle(order[window])
    return order


def ranks_within(groups: np.ndarray) -> np.ndarray:
    """For each entry, how many before it are in the same group."""
    order = np.argsort(groups, kind="stable")
    ranks = np.empty(len(groups), int)
    ranks[order] = np.arange(len(groups)) - np.searchsorted(groups[order], groups[order])
    return ranks


def aligned_zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Zeros that JAX's CPU backend adopts without a copy. Pages never written take no memory."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size].view(dtype).reshape(shape)


def chunks(n_rows: int, row_length: int, entries: int = 2**17) -> list[slice]:
    """Runs of rows for NumPy to work on in turn; by default, short enough to stay in the cache."""
    step = max(1, entries // max(row_length, 1))
    return [slice(start, min(start + step, n_rows)) for start in range(0, n_rows, step)]


def ratio(numerator: Array, denominator: Array) -> Array:
    """The quotient, or 0 where there is none."""
    quotient = numerator / denominator
    return jnp.where(jnp.isfinite(quotient), quotient, 0)
