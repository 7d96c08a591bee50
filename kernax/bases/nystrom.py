"""Nyström's features W·k(Z, x), whose inner products are K_xz·K_zz⁻¹·K_zx."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from kernax._runtime.arrays import Array, on_host
from kernax._runtime.compiling import compiled
from kernax.linalg.cholesky import jittered_inverse_cholesky
from kernax.linalg.factor import Arrowhead
from kernax.matrices.matrix import KernelMatrix
from kernax.matrices.products import product
from kernax.matrices.source import Source


class Whitening(NamedTuple):
    whitener: Arrowhead
    """W, such that WᵀW inverts K_zz + diag(jitter)."""
    jitter: Array


@compiled("dtype", "definite", "block")
def whiten_centers(matrix: KernelMatrix, dtype: jnp.dtype, definite: bool, block: int | None) -> Whitening:
    """It works in `dtype`. Unless K_zz is known to be `definite`, W keeps to its positive part.

    With a `block` length, W is approximate: the later blocks of centres are taken to be independent
    given the first. Then it takes time and memory in proportion to the number of centres.
    """
    between, columns = matrix.between_columns().astype(dtype), matrix.columns

    def whiten(places: Array) -> tuple[Array, Array]:
        is_real = columns.mask[places]
        own = jnp.where(is_real[:, None] & is_real, between.block(*[columns.index[places]] * 2), 0)
        # Enough for the factorisation, and to keep W from magnifying the rounding of later blocks.
        relative = max(
            2 * (2 * block if block else len(own)) * jnp.finfo(dtype).eps, 20 * jnp.finfo(matrix.dtype).eps
        )
        if definite:
            jitter = jnp.where(jnp.diag(own) > 0, relative * jnp.diag(own), 1)
            whitener, jitter = jittered_inverse_cholesky(own, jitter, is_real.sum())
            whitener *= is_real
        else:
            values, vectors = jnp.linalg.eigh(own)
            jitter = jnp.zeros_like(values)
            # The weakest directions of an indefinite matrix can have huge features on other rows.
            floor = jnp.maximum(relative * jnp.abs(own).max(), -1e-6 * values[0])
            whitener = jnp.where(values > floor, values**-0.5, 0)[:, None] * vectors.T
        return whitener.astype(matrix.dtype), jitter[:, None]

    shared = jnp.arange(block or len(columns.index))
    corner, jitter = whiten(shared)
    if not block:
        return Whitening(Arrowhead(corner), jitter)

    def whiten_block(start: Array) -> tuple[Array, ...]:
        return tuple(part[block:] for part in whiten(jnp.concatenate([shared, start + shared])))

    block_rows, jitters = lax.map(whiten_block, jnp.arange(block, len(columns.index), block))
    return Whitening(Arrowhead(corner, block_rows), jnp.vstack([jitter, jitters.reshape(-1, 1)]))


def nystrom_features(source: Source, centers: Array) -> tuple[Array, Array]:
    """The features of every row in use, held whole, and W."""
    matrix = source.matrix(source.widest_dtype, centers)
    whitener = on_host(whiten_centers(matrix, matrix.dtype, is_definite(source), None).whitener.corner)
    return on_host(product(matrix, whitener.T))[: source.size], whitener[:, : len(centers)]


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
