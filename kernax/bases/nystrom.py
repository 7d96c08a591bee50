"""Nyström's features W·k(Z, x), whose inner products are K_xz·K_zz⁻¹·K_zx."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from kernax._runtime.arrays import Array, on_host, take
from kernax._runtime.compiling import compiled
from kernax.kernels import Linear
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


def as_features(source: Source, centers: Array | None) -> tuple[Source, Array]:
    """The rows' features, held whole, and the matrix whose transpose maps their weights to coefficients.

    With `centers` they are Nyström's. Without, the kernel is linear and they are X's own.
    """
    if centers is None:
        features = on_host(take(source.rows, source.index)) - source.shift
        whitener = np.eye(features.shape[1], dtype=features.dtype)
    else:
        matrix = source.matrix(source.widest_dtype, centers)
        whitener = on_host(whiten_centers(matrix, matrix.dtype, source.is_definite, None).whitener.corner)
        features, whitener = on_host(product(matrix, whitener.T))[: source.size], whitener[:, : len(centers)]
    return Source(
        Linear(), features, np.arange(source.size), source.budget, is_traced=source.is_traced
    ), whitener
