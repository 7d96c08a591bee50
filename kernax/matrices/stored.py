"""Kernel matrices held in memory: the user's precomputed ones, and those worth keeping."""

from collections.abc import Iterator
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from kernax._runtime.arrays import Array, aligned_zeros, take, tile_length
from kernax._runtime.compiling import compiled
from kernax.kernels import Kernel
from kernax.matrices.matrix import KernelMatrix, Selection, split, walk


class Lookup(Kernel):
    """A kernel whose rows are positions in a symmetric table."""

    table: Array

    def __call__(self, X: Array, Z: Array) -> Array:
        return self.table.at[X[:, None], Z].get(mode="promise_in_bounds")


class Columns(Kernel):
    """A kernel whose values are X's own entries. Z holds the positions of the columns."""

    def __call__(self, X: Array, Z: Array) -> Array:
        return X[:, Z]

    def diagonal(self, X: Array) -> Array:
        return jnp.sum(X**2, axis=1)


class StoredMatrix(KernelMatrix):
    """A symmetric matrix whose entries are read from `kernel.table`, which is padded with zeros."""

    kernel: Lookup

    is_stored: ClassVar[bool] = True

    @classmethod
    def of(cls, table: Array, size: int, entry_error: float) -> "StoredMatrix":
        positions = jax.device_put(np.arange(len(table), dtype=np.int32))
        kernel = Lookup(jax.device_put(table))
        return cls(kernel, positions, positions, size, size, table.dtype, entry_error)

    def strip(self, rows: Array) -> Array:
        return take(self.kernel.table, rows)

    def product(self, V: Array, rows: Selection | None = None, columns: Selection | None = None) -> Array:
        table = self.kernel.table
        if not (rows or columns):
            return (table @ V.astype(self.dtype)).astype(V.dtype)
        rows, columns = rows or self.rows, columns or self.columns
        # By symmetry a column is a row, which is read five times faster than scattered entries.
        if 5 * len(rows.index) < len(table):
            return super().product(V, rows, columns)

        def add_tile(total: Array, tile: tuple[Array, Array]) -> Array:
            return total + tile[1].T @ self.strip(tile[0])

        weights = jnp.where(columns.mask[:, None], V, 0).astype(self.dtype)
        tiles = split((columns.index, weights), tile_length(len(V), _strip_height(self)))
        sums, _ = walk(add_tile, jnp.zeros((V.shape[1], len(table)), V.dtype), tiles, columns.size)
        return take(sums.T, rows.index)


def _strip_height(matrix: KernelMatrix) -> int:
    """How many whole rows to take at once."""
    return matrix.tile_bytes // (matrix.height * matrix.dtype.itemsize) if matrix.hardware.is_gpu else 36


def stored_bytes(matrix: KernelMatrix) -> int:
    return matrix.height**2 * matrix.dtype.itemsize


def store(matrix: KernelMatrix, budget: int) -> KernelMatrix:
    """The symmetric `matrix` with each entry computed once and kept, if that fits in `budget` bytes."""
    if matrix.is_stored or len(matrix.hardware.devices) > 1 or stored_bytes(matrix) > budget:
        return matrix
    if matrix.hardware.is_gpu:
        stored = StoredMatrix.of(_table_on_device(matrix), int(matrix.n_rows), matrix.entry_error)
        return stored.replace(tile_bytes=matrix.tile_bytes)
    # NumPy's allocator asks for huge pages, so it fills a large table five times faster than XLA.
    table = aligned_zeros((matrix.height,) * 2, matrix.dtype)
    size = int(matrix.n_rows)
    for top, left, tiles in _lower_tiles(matrix, tile_length(len(table), 1152)):
        for (row, column), tile in zip([(top, left), (left, top)], tiles, strict=True):
            values = np.asarray(tile)[: size - row, : size - column]
            table[row : row + values.shape[0], column : column + values.shape[1]] = values
    return StoredMatrix.of(table, size, matrix.entry_error)


@compiled()
def _table_on_device(matrix: KernelMatrix) -> Array:
    rows = matrix.rows

    def strip(tile: tuple[Array, Array]) -> Array:
        return jnp.where(tile[1][:, None] & rows.mask, matrix.strip(tile[0]), 0)

    tiles = split((rows.index, rows.mask), tile_length(len(rows.index), _strip_height(matrix)))
    return jax.lax.map(strip, tiles).reshape(len(rows.index), -1)


def _lower_tiles(matrix: KernelMatrix, side: int) -> Iterator[tuple[int, int, tuple[Array, Array]]]:
    """The tiles on and below the diagonal. Each is started before the previous one is handed over."""
    pending = None
    for top in range(0, int(matrix.n_rows), side):
        for left in range(0, top + 1, side):
            started = (top, left, _tile_and_mirror(matrix, top, left, side))
            if pending:
                yield pending
            pending = started
    if pending:
        yield pending


@compiled("side")
def _tile_and_mirror(matrix: KernelMatrix, top: int, left: int, side: int) -> tuple[Array, Array]:
    rows, columns = (jnp.minimum(start + jnp.arange(side), matrix.n_rows - 1) for start in (top, left))
    tile = matrix.block(rows, columns)
    return tile, tile.T
