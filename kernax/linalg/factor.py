"""The dense factors that preconditioners are made of."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular

from kernax._runtime.arrays import Array
from kernax.linalg.cholesky import Cholesky


def apply(A: Array, V: Array) -> Array:
    """A @ V, computed in the dtype of the large A and returned in V's."""
    return (A @ V.astype(A.dtype)).astype(V.dtype)


def apply_transpose(A: Array, V: Array) -> Array:
    """`apply` for Aᵀ, in the form that XLA computes without transposing A."""
    return (V.mT.astype(A.dtype) @ A).mT.astype(V.dtype)


class Arrowhead(NamedTuple):
    """A lower-triangular matrix whose later blocks of rows meet only the first columns and their own."""

    corner: Array
    block_rows: Array | None = None
    """blocks × rows × (the corner's columns and then the block's own)."""

    @property
    def size(self) -> int:
        return len(self.corner) + (0 if self.block_rows is None else self.block_rows[..., 0].size)

    def __call__(self, V: Array) -> Array:
        if self.block_rows is None:
            return apply(self.corner, V)
        shared, own = jnp.split(V, [len(self.corner)])
        own = own.reshape(*self.block_rows.shape[:2], -1)
        inputs = jnp.concatenate([jnp.broadcast_to(shared, (len(own), *shared.shape)), own], axis=1)
        return jnp.vstack(
            [apply(self.corner, shared), apply(self.block_rows, inputs).reshape(-1, V.shape[1])]
        )

    def transposed(self, V: Array) -> Array:
        if self.block_rows is None:
            return apply_transpose(self.corner, V)
        shared, own = jnp.split(V, [len(self.corner)])
        # Fused with what follows, XLA would compute this product five times more slowly.
        spread = lax.optimization_barrier(
            apply_transpose(self.block_rows, own.reshape(*self.block_rows.shape[:2], -1))
        )
        through, rest = jnp.split(spread, [len(shared)], axis=1)
        return jnp.vstack([apply_transpose(self.corner, shared) + through.sum(0), rest.reshape(own.shape)])

    def solve_transposed(self, V: Array) -> Array:
        """The reverse of `transposed`, for a matrix with block_rows. Rows of zeros are padding."""
        assert self.block_rows is not None

        def solve(block: tuple[Array, Array]) -> Array:
            lower = block[0].astype(V.dtype)
            return solve_triangular(lower + jnp.diag(jnp.diag(lower) == 0), block[1], trans="T", lower=True)

        shared, own = jnp.split(V, [len(self.corner)])
        rest = lax.map(
            solve, (self.block_rows[..., len(shared) :], own.reshape(*self.block_rows.shape[:2], -1))
        )
        through = self.transposed(jnp.vstack([0 * shared, rest.reshape(own.shape)]))[: len(shared)]
        return jnp.vstack([solve((self.corner, shared - through)), rest.reshape(own.shape)])


class PseudoInverse(NamedTuple):
    """The symmetric matrix basisᵀ·diag(gains)·basis. Each right-hand side may have its own gains."""

    basis: Array
    gains: Array

    @classmethod
    def of(cls, A: Array, shifts: Array) -> "PseudoInverse":
        values, vectors = jnp.linalg.eigh(A)
        shifted = values[:, None] + shifts
        is_signal = jnp.abs(shifted) > math.sqrt(len(A)) * jnp.finfo(A.dtype).eps * jnp.abs(values).max()
        return cls(vectors.T, jnp.where(is_signal, 1 / shifted, 0))

    def __call__(self, V: Array) -> Array:
        return apply_transpose(self.basis, self.gains * apply(self.basis, V))


type Inverse = Cholesky | PseudoInverse


def shifted_inverse(A: Array, shifts: Array, spectral: bool) -> Inverse:
    """(A + shift·I)⁻¹ for each shift.

    Cholesky's method serves one shift of a positive definite matrix. The `spectral` form is some ten
    times slower, but serves many shifts of any symmetric matrix, singular or not.
    """
    if spectral:
        return PseudoInverse.of(A, shifts)
    return Cholesky.of(A + jnp.max(shifts) * jnp.eye(len(A), dtype=A.dtype))
