"""Products that skip the zeros in dense rows, so that they cost what their other entries do.

Rows are centred on a median, so one-hot and other rare features are mostly zero even once standardised.
The common features go through a matrix product, and each rare entry adds one row of Zᵀ to that.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kernax._runtime.arrays import Array, aligned_zeros, chunks, take, tile_length
from kernax.kernels import Linear
from kernax.matrices.matrix import KernelMatrix, Selection, split, times, walk

# A pass over a tile adds this many of each row's rare entries.
GROUP = 8
# Fewer rows would not repay the setting up. Whether more would is judged on a sample.
FEWEST_ROWS, SAMPLE_ROWS = 4608, 512
# In multiply-adds of a matrix product: a rare entry, and a tile's extra trips through memory.
ENTRY_COST, TILE_COST = 3, 30
# The sides of a tile, and the strips that a block's rows are sorted into.
HEIGHT, WIDTH, N_STRIPS = 1152, 288, 4


class Compressed(NamedTuple):
    """Rows without the zeros of their rare features."""

    common: Array
    norms: Array
    n_groups: Array
    features: Array
    values: Array
    """These two are groups × rows × `GROUP`."""


class MostlyZeroMatrix(KernelMatrix):
    """A tile makes as many passes as its fullest row needs, so it is given rows that need alike."""

    compressed: Any = None
    common_features: Array = None
    by_fullness: Array = None

    def _transposed(self, columns: Array) -> tuple[Array, Array, Array]:
        Z = take(self.Z, columns)
        return Z.T, Z.T[self.common_features], jnp.sum(Z * Z, axis=1)

    def _tile(self, rows: Array, columns: tuple[Array, Array, Array]) -> Array:
        (common, norms, n_groups), (every, own_common, own_norms) = take(self.compressed[:3], rows), columns

        def add_group(group: Array, inner: Array) -> Array:
            features, values = (table[group, rows].T for table in self.compressed[3:])
            lines = (every.at[own].get(mode="promise_in_bounds") for own in features)
            return inner + sum(own[:, None] * line for own, line in zip(values, lines, strict=True))

        inner = lax.fori_loop(0, n_groups.max(), add_group, common @ own_common)
        return self.kernel.from_products(inner, norms[:, None], own_norms)

    def block(self, rows: Array, columns: Array) -> Array:
        if len(rows) < max(len(columns), HEIGHT // 2) or len(rows) % N_STRIPS:
            return super().block(rows, columns)
        order, transposed = jnp.argsort(self.compressed.n_groups[rows]), self._transposed(columns)
        strips = lax.map(lambda own: self._tile(own, transposed), rows[order].reshape(N_STRIPS, -1))
        places = jnp.zeros_like(order).at[order].set(jnp.arange(len(order), dtype=order.dtype))
        return take(strips.reshape(len(rows), -1), places)

    def _tiled_product(self, V: Array, rows: Selection, columns: Selection, divisor: int = 1) -> Array:
        wanted = Selection.where(rows.marks(self.height)[self.by_fullness], self.height)
        wanted = wanted._replace(index=self.by_fullness[wanted.index])
        height, width = tile_length(self.height, HEIGHT), tile_length(len(V), WIDTH)
        index, weights = split((columns.index, V.astype(self.dtype)), width)
        column_tiles = (weights, jax.vmap(self._transposed)(index))
        zeros = jnp.zeros((height, V.shape[1]), V.dtype)

        def strip(_: Array, own: Array) -> Array:
            def add_tile(total: Array, tile: tuple[Array, Any]) -> Array:
                return total + times(self._tile(own, tile[1]), tile[0])

            return walk(add_tile, zeros, column_tiles, columns.size)[0]

        strips = walk(strip, zeros, split(wanted.index, height), wanted.size, keep=True)[1]
        return take(wanted.scatter(strips.reshape(self.height, -1)), rows.index)


def skipping_zeros(matrix: KernelMatrix) -> KernelMatrix:
    """`matrix`, made quicker if its rows allow. It then has no derivatives."""
    kernel, X = matrix.kernel, matrix.X
    is_plain = type(matrix) is KernelMatrix and getattr(X, "ndim", 0) == 2 and not matrix.hardware.is_gpu
    if not (is_plain and kernel.has_product_form and type(kernel) is not Linear):
        return matrix
    if matrix.n_rows < FEWEST_ROWS or X.shape[1] < 2 * TILE_COST:
        return matrix
    X = np.asarray(X)
    is_present = X[: matrix.n_rows : matrix.n_rows // SAMPLE_ROWS] != 0
    densities = is_present.mean(0)
    n_common = (np.sum(densities * ENTRY_COST > 1) // 16 + 1) * 16
    common, rare = np.split(np.argsort(-densities, kind="stable").astype(np.int32), [n_common])
    n_groups = np.ceil(is_present[:, rare].sum(1) / GROUP).mean()
    if n_common + ENTRY_COST * GROUP * n_groups + TILE_COST > X.shape[1]:
        return matrix
    compressed = _compress(X, matrix.n_rows, np.sort(common))
    by_fullness = np.argsort(compressed.n_groups, kind="stable").astype(np.int32)
    plain = [getattr(matrix, field.name) for field in dataclasses.fields(matrix)]
    return MostlyZeroMatrix(*plain, *jax.device_put((compressed, np.sort(common), by_fullness)))


def _compress(X: np.ndarray, n_rows: int, common_features: np.ndarray) -> Compressed:
    length, n_features = X.shape
    is_rare = ~np.isin(np.arange(n_features), common_features)
    common, norms, places = (
        aligned_zeros((length, len(common_features)), X.dtype),
        np.zeros(length, X.dtype),
        [],
    )
    for chunk in chunks(n_rows, n_features):
        X[chunk].take(common_features, axis=1, out=common[chunk], mode="wrap")
        norms[chunk] = np.vecdot(X[chunk], X[chunk])
        places.append(chunk.start * n_features + np.flatnonzero((X[chunk] != 0) & is_rare))
    rows, features = np.divmod(np.concatenate(places), n_features)
    counts = np.bincount(rows, minlength=length)
    groups, slots = np.divmod(np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows], GROUP)
    # There is room for any row, so that the shape is fixed. Pages that are never written take no memory.
    shape = (-(-n_features // GROUP), length, GROUP)
    positions, values = aligned_zeros(shape, np.dtype(np.int32)), aligned_zeros(shape, X.dtype)
    positions[groups, rows, slots], values[groups, rows, slots] = features, X[rows, features]
    return Compressed(common, norms, (-(-counts // GROUP)).astype(np.int32), positions, values)
