"""Dense factorisations for preconditioners."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular

from kernax._arrays import Array
from kernax._hardware import Hardware

TILE = 288


def small_inverse_cholesky(A: Array) -> Array:
    """L⁻¹ where A = LLᵀ, or NaN if A is not positive definite."""
    lower = lax.linalg.cholesky(A, symmetrize_input=False)
    return solve_triangular(lower, jnp.eye(len(A), dtype=A.dtype), lower=True)


def inverse_cholesky(A: Array, size: Array | None = None) -> Array:
    """`small_inverse_cholesky` for a matrix of any size, whose rows past `size` are diagonal padding.

    Working in tiles skips the padding, puts the work on XLA's fast products, and keeps large
    matrices from LAPACK, which has crashed on them. A GPU has its own library for this.
    """
    length = len(A)
    if length <= TILE or Hardware.current().is_gpu:
        return small_inverse_cholesky(A)
    n_tiles = -(-length // TILE)
    side = -(-length // (16 * n_tiles)) * 16
    padded = jnp.eye(n_tiles * side, dtype=A.dtype).at[:length, :length].set(A)

    def tile(matrix: Array, i: Array, j: Array) -> Array:
        return lax.dynamic_slice(matrix, (i * side, j * side), (side, side))

    def put(matrix: Array, i: Array, j: Array, values: Array) -> Array:
        return lax.dynamic_update_slice(matrix, values, (i * side, j * side))

    def add_row(i: Array, factors: tuple[Array, Array]) -> tuple[Array, Array]:
        lower, inverse = factors

        def remainder(lower: Array, j: Array) -> Array:
            return lax.fori_loop(
                0, j, lambda k, S: S - tile(lower, i, k) @ tile(lower, j, k).T, tile(lower, i, j)
            )

        lower = lax.fori_loop(0, i, lambda j, L: put(L, i, j, remainder(L, j) @ tile(inverse, j, j).T), lower)
        corner = small_inverse_cholesky(remainder(lower, i))

        def invert(j: Array, inverse: Array) -> Array:
            total = lax.fori_loop(j, i, lambda k, S: S - tile(lower, i, k) @ tile(inverse, k, j), 0 * corner)
            return put(inverse, i, j, corner @ total)

        return lower, put(lax.fori_loop(0, i, invert, inverse), i, i, corner)

    rows_in_use = n_tiles if size is None else (size + side - 1) // side
    start = (padded, jnp.diag(jnp.diag(padded) ** -0.5))
    return lax.fori_loop(0, rows_in_use, add_row, start)[1][:length, :length]


def apply(A: Array, V: Array) -> Array:
    """A @ V, computed in the dtype of the large A and returned in V's."""
    return (A @ V.astype(A.dtype)).astype(V.dtype)


def apply_transpose(A: Array, V: Array) -> Array:
    """`apply` for Aᵀ, in the form that XLA computes without transposing A."""
    return (V.mT.astype(A.dtype) @ A).mT.astype(V.dtype)


class Arrow(NamedTuple):
    """A lower-triangular matrix whose later blocks of rows meet only the first columns and their own."""

    corner: Array
    arms: Array | None = None
    """blocks × rows × (the corner's columns and then the block's own)."""

    @property
    def size(self) -> int:
        return len(self.corner) + (0 if self.arms is None else self.arms[..., 0].size)

    def __call__(self, V: Array) -> Array:
        if self.arms is None:
            return apply(self.corner, V)
        shared, own = jnp.split(V, [len(self.corner)])
        own = own.reshape(*self.arms.shape[:2], -1)
        inputs = jnp.concatenate([jnp.broadcast_to(shared, (len(own), *shared.shape)), own], axis=1)
        return jnp.vstack([apply(self.corner, shared), apply(self.arms, inputs).reshape(-1, V.shape[1])])

    def transposed(self, V: Array) -> Array:
        if self.arms is None:
            return apply_transpose(self.corner, V)
        shared, own = jnp.split(V, [len(self.corner)])
        # Fused with what follows, XLA would compute this product five times more slowly.
        spread = lax.optimization_barrier(apply_transpose(self.arms, own.reshape(*self.arms.shape[:2], -1)))
        through, rest = jnp.split(spread, [len(shared)], axis=1)
        return jnp.vstack([apply_transpose(self.corner, shared) + through.sum(0), rest.reshape(own.shape)])

    def solve_transposed(self, V: Array) -> Array:
        """The reverse of `transposed`, for a matrix with arms. Rows of zeros are padding."""
        assert self.arms is not None

        def solve(block: tuple[Array, Array]) -> Array:
            lower = block[0].astype(V.dtype)
            return solve_triangular(lower + jnp.diag(jnp.diag(lower) == 0), block[1], trans="T", lower=True)

        shared, own = jnp.split(V, [len(self.corner)])
        rest = lax.map(solve, (self.arms[..., len(shared) :], own.reshape(*self.arms.shape[:2], -1)))
        through = self.transposed(jnp.vstack([0 * shared, rest.reshape(own.shape)]))[: len(shared)]
        return jnp.vstack([solve((self.corner, shared - through)), rest.reshape(own.shape)])


class Inverse(NamedTuple):
    """The symmetric matrix basisᵀ·diag(gains)·basis. Each right-hand side may have its own gains."""

    basis: Array
    gains: Array

    def __call__(self, V: Array) -> Array:
        return apply_transpose(self.basis, self.gains * apply(self.basis, V))


def shifted_inverse(A: Array, shifts: Array, spectral: bool, size: Array | None = None) -> Inverse:
    """(A + shift·I)⁻¹ for each shift.

    Cholesky's method serves one shift of a positive definite matrix. The `spectral` form is some ten
    times slower, but serves many shifts of any symmetric matrix, as a pseudo-inverse where singular.
    """
    if not spectral:
        in_use = jnp.arange(len(A)) < (len(A) if size is None else size)
        return Inverse(inverse_cholesky(A + jnp.diag(jnp.where(in_use, shifts.max(), 1)), size), 1.0)
    values, vectors = jnp.linalg.eigh(A)
    shifted = values[:, None] + shifts
    is_signal = jnp.abs(shifted) > math.sqrt(len(A)) * jnp.finfo(A.dtype).eps * jnp.abs(values).max()
    return Inverse(vectors.T, jnp.where(is_signal, 1 / shifted, 0))
