"""Nyström's features W·k(Z, x), whose inner products are K_xz·K_zz⁻¹·K_zx."""

import jax.numpy as jnp
import numpy as np

from kernax._arrays import Array, on_host
from kernax._compile import compiled
from kernax.matrices.matrix import KernelMatrix
from kernax.matrices.products import product
from kernax.matrices.source import Source
from kernax.solvers.factor import inverse_cholesky


@compiled("dtype", "definite")
def whiten_centers(matrix: KernelMatrix, dtype: jnp.dtype, definite: bool) -> tuple[Array, Array]:
    """W such that WᵀW inverts K_zz + diag(jitter), and that jitter as a column. It works in `dtype`.

    Unless K_zz is known to be `definite`, W keeps to its positive part.
    """
    columns = matrix.columns
    own = matrix.between_columns().astype(dtype).strip(columns.index)
    own = jnp.where(columns.mask[:, None] & columns.mask, own, 0)
    # Enough for the factorisation, and to keep W from magnifying the rounding of later blocks.
    relative = max(2 * len(own) * jnp.finfo(dtype).eps, 20 * jnp.finfo(matrix.dtype).eps)
    if definite:
        jitter = jnp.where(jnp.diag(own) > 0, relative * jnp.diag(own), 1)
        whitener = inverse_cholesky(own + jnp.diag(jitter), columns.size) * columns.mask
    else:
        values, vectors = jnp.linalg.eigh(own)
        jitter = jnp.zeros_like(values)
        # The weakest directions of an indefinite matrix can have huge features on other rows.
        floor = jnp.maximum(relative * jnp.abs(own).max(), -1e-6 * values[0])
        whitener = jnp.where(values > floor, values**-0.5, 0)[:, None] * vectors.T
    return whitener.astype(matrix.dtype), jitter[:, None]


def nystrom_features(source: Source, centers: Array) -> tuple[Array, Array]:
    """The features of every row in use, held whole, and W."""
    matrix = source.matrix(source.widest_dtype, centers)
    whitener, _ = whiten_centers(matrix, matrix.dtype, is_definite(source))
    return on_host(product(matrix, on_host(whitener).T))[: source.size], on_host(whitener)


def is_definite(source: Source) -> bool:
    """Whether the matrix is positive semi-definite: by its formula, or else by trying some rows.

    Traced rows cannot be tried, so there a kernel is trusted unless it says otherwise.
    """
    if source.kernel.positive_definite is not None or source.is_traced:
        return source.kernel.positive_definite is not False
    sample = source.select(np.arange(min(source.size, 1152)))
    return bool(_has_cholesky_factor(sample.matrix(source.widest_dtype)))


@compiled()
def _has_cholesky_factor(matrix: KernelMatrix) -> Array:
    rows = matrix.rows
    own = jnp.where(rows.mask[:, None] & rows.mask, matrix.strip(rows.index), 0)
    # A precomputed matrix may carry the rounding of float32.
    slack = jnp.maximum(1e-5 * jnp.abs(own).max(), jnp.finfo(own.dtype).tiny ** 0.5)
    return jnp.isfinite(jnp.linalg.cholesky(own + slack * jnp.eye(len(own)))).all()
