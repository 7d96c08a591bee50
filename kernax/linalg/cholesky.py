"""Cholesky's factorisation in square tiles.

Tiles skip the padding and the upper half, put the work on XLA's fast products, and keep large matrices
from LAPACK, which has crashed on them. A GPU has its own library for this, and takes one tile.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular

from kernax._runtime.arrays import Array, at, pad, put
from kernax._runtime.hardware import Hardware

# Each failed factorisation multiplies the jitter by this, and the last attempt has 1e10 times the first's.
JITTER_GROWTH, MAX_ATTEMPTS = 10, 11


def small_inverse_cholesky(A: Array) -> Array:
    """L⁻¹ where A = LLᵀ, or NaN if A is not positive definite."""
    return _invert_lower(lax.linalg.cholesky(A, symmetrize_input=False))


def _invert_lower(lower: Array) -> Array:
    return solve_triangular(lower, jnp.eye(len(lower), dtype=lower.dtype), lower=True)


def _side(length: int) -> int:
    sizes = Hardware.current().sizes
    if sizes.cholesky_tiles is None:
        return length
    small, large = sizes.cholesky_tiles
    n_rows = -(-length // (small if length <= sizes.direct_rows else large))
    return length if n_rows == 1 else -(-length // (16 * n_rows)) * 16


def _place(i: Array, j: Array) -> Array:
    return i * (i + 1) // 2 + j


def _on_diagonal(remainder: Array, _: Array) -> tuple[Array, Array]:
    corner = lax.linalg.cholesky(remainder, symmetrize_input=False)
    return _invert_lower(corner), corner


def _below_diagonal(remainder: Array, corner: Array) -> tuple[Array, Array]:
    # A product with the corner's inverse would round so badly as to make later remainders indefinite.
    return solve_triangular(corner, remainder.T, lower=True).T, corner


class Cholesky(NamedTuple):
    """A = LLᵀ, with NaN if A is not positive definite. Calling it solves A·x = V."""

    tiles: Array
    """L's tiles on and below the diagonal, row by row. Those on it are held as their inverses."""
    n_in_use: Array
    """The rows of tiles that are not all padding."""

    @classmethod
    def of(cls, A: Array, size: Array | None = None) -> "Cholesky":
        """The rows and columns past `size` are padding, and count as the identity's."""
        padded = jnp.pad(A, (0, -len(A) % _side(len(A))))

        def block(rows: Array, columns: Array) -> Array:
            return lax.dynamic_slice(padded, (rows[0], columns[0]), (len(rows), len(columns)))

        return cls.from_blocks(block, len(A), size)

    @classmethod
    def from_blocks(
        cls, block: Callable[[Array, Array], Array], length: int, size: Array | None = None
    ) -> "Cholesky":
        """Like `of`, for a matrix that `block` gives on runs of rows and columns."""
        size, side = length if size is None else size, _side(length)
        n_rows = -(-length // side)

        def given(i: Array, j: Array) -> Array:
            rows, columns = (number * side + jnp.arange(side) for number in (i, j))
            values = block(jnp.minimum(rows, length - 1), jnp.minimum(columns, length - 1))
            return jnp.where((rows < size)[:, None] & (columns < size), values, rows[:, None] == columns)

        if n_rows == 1:
            return cls(small_inverse_cholesky(given(0, 0))[None], 1)

        def remainder(i: Array, j: Array, tiles: Array) -> Array:
            return lax.fori_loop(
                0, j, lambda k, S: S - at(tiles, _place(i, k)) @ at(tiles, _place(j, k)).T, given(i, j)
            )

        def add_column(j: Array, tiles: Array) -> Array:
            def add_tile(i: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
                tiles, corner = carry
                tile, corner = lax.cond(i == j, _on_diagonal, _below_diagonal, remainder(i, j, tiles), corner)
                return put(tiles, _place(i, j), tile), corner

            return lax.fori_loop(j, n_in_use, add_tile, (tiles, jnp.zeros_like(tiles[0])))[0]

        n_in_use = (size + side - 1) // side
        empty = jnp.zeros((_place(n_rows, 0), side, side), given(0, 0).dtype)
        return cls(lax.fori_loop(0, n_in_use, add_column, empty), n_in_use)

    def whiten(self, V: Array) -> Array:
        """L⁻¹·V, in runs of rows as long as a tile."""
        side = self.tiles.shape[1]
        parts = pad(V.astype(self.tiles.dtype), -(-len(V) // side) * side).reshape(-1, side, V.shape[1])
        if len(self.tiles) == 1:
            return (self.tiles[0] @ parts[0])[None]

        def forward(i: Array, parts: Array) -> Array:
            rest = lax.fori_loop(0, i, lambda j, S: S - self.tile(i, j) @ at(parts, j), at(parts, i))
            return put(parts, i, self.tile(i, i) @ rest)

        return lax.fori_loop(0, self.n_in_use, forward, parts)

    def __call__(self, V: Array) -> Array:
        # The way back works on Vᵀ, which spares XLA from transposing each tile.
        halfway = self.whiten(V).mT
        if len(self.tiles) == 1:
            return (halfway[0] @ self.tiles[0]).T.astype(V.dtype)

        def backward(turn: Array, parts: Array) -> Array:
            i = self.n_in_use - 1 - turn
            rest = lax.fori_loop(
                i + 1, self.n_in_use, lambda j, S: S - at(parts, j) @ self.tile(j, i), at(parts, i)
            )
            return put(parts, i, rest @ self.tile(i, i))

        solved = lax.fori_loop(0, self.n_in_use, backward, halfway).mT
        return solved.reshape(-1, V.shape[1])[: len(V)].astype(V.dtype)

    def tile(self, i: Array, j: Array) -> Array:
        return at(self.tiles, _place(i, j))


def jittered_inverse_cholesky(A: Array, jitter: Array, size: Array | None = None) -> tuple[Array, Array]:
    """`inverse_cholesky` of A + diag(jitter), and that jitter, raised until it outweighs A's rounding."""

    def attempt(last: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        count, _, failed = last
        raised = jnp.where(count > 0, JITTER_GROWTH * failed, failed)
        return count + 1, inverse_cholesky(A + jnp.diag(raised), size), raised

    def has_failed(last: tuple[Array, Array, Array]) -> Array:
        return (last[0] < MAX_ATTEMPTS) & ~jnp.isfinite(jnp.diag(last[1])).all()

    return lax.while_loop(has_failed, attempt, (0, jnp.full_like(A, jnp.nan), jitter.astype(A.dtype)))[1:]


def inverse_cholesky(A: Array, size: Array | None = None) -> Array:
    """L⁻¹ as one array, for the L of `Cholesky.of`."""
    factor = Cholesky.of(A, size)
    if len(factor.tiles) == 1:
        return factor.tiles[0]
    side = factor.tiles.shape[1]

    def add_row(i: Array, inverse: Array) -> Array:
        corner = factor.tile(i, i)

        def add_tile(j: Array, inverse: Array) -> Array:
            def subtract(k: Array, S: Array) -> Array:
                return S - factor.tile(i, k) @ lax.dynamic_slice(inverse, (k * side, j * side), (side, side))

            total = lax.fori_loop(j, i, subtract, jnp.zeros_like(corner))
            return lax.dynamic_update_slice(inverse, corner @ total, (i * side, j * side))

        return lax.dynamic_update_slice(lax.fori_loop(0, i, add_tile, inverse), corner, (i * side, i * side))

    identity = jnp.eye(-(-len(A) // side) * side, dtype=A.dtype)
    return lax.fori_loop(0, factor.n_in_use, add_row, identity)[: len(A), : len(A)]
