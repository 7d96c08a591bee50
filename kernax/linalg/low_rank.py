"""Randomly pivoted Cholesky (Chen, Epperly, Tropp and Webber, 2022), a block of pivots at a time."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from kernax._runtime.arrays import Array, tile_length
from kernax.linalg.cholesky import small_inverse_cholesky
from kernax.matrices.matrix import KernelMatrix


class LowRank(NamedTuple):
    factor: Array
    """rank × rows. The matrix exceeds factorᵀ·factor by a positive semi-definite remainder."""
    remainder: Array
    """That remainder's diagonal."""


def pivoted_cholesky(matrix: KernelMatrix, scale: Array, rank: int, negligible: Array) -> LowRank:
    """Approximate diag(scale)·K·diag(scale), stopping once new directions are `negligible` in size."""
    index = matrix.rows.index
    width = tile_length(rank, min(288, max(rank // 4, 1)))
    scale = scale.astype(matrix.dtype)
    diagonal = scale**2 * matrix.diagonal(index)
    # Rounding must not make a block of nearly dependent pivots indefinite.
    jitter = width * jnp.finfo(matrix.dtype).eps * diagonal + 30 * scale**2 * matrix.entry_error
    jitter = jnp.where(diagonal > 0, jitter, 1).astype(matrix.dtype)
    gumbel = np.random.default_rng(0).gumbel(size=len(index)).astype(np.float32)

    def add_block(carry: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        count, blocks, remainder, _ = carry
        odds = jnp.log(remainder).astype(np.float32) + jnp.roll(gumbel, 7919 * count)
        # XLA's GPU compiler never finishes `top_k` on a million entries.
        is_gpu = matrix.hardware.is_gpu
        pivots = jnp.argsort(odds, descending=True)[:width] if is_gpu else lax.top_k(odds, width)[1]
        rows = scale[pivots, None] * matrix.strip(index[pivots]) * scale
        rows = lax.fori_loop(0, count, lambda b, rows: rows - blocks[b][:, pivots].T @ blocks[b], rows)
        whitener = small_inverse_cholesky(rows[:, pivots] + jnp.diag(jitter[pivots]))
        block = jnp.where(jnp.isfinite(whitener).all(), whitener, 0) @ rows
        captured = jnp.sum(block**2, axis=0)
        return (
            count + 1,
            blocks.at[count].set(block),
            jnp.maximum(remainder - captured, 0),
            captured.sum() / width,
        )

    def is_worthwhile(carry: tuple[Array, Array, Array, Array]) -> Array:
        return (carry[0] < rank // width) & (jnp.minimum(carry[3], carry[2].sum()) > negligible)

    empty = jnp.zeros((rank // width, width, len(index)), matrix.dtype)
    start = (0, empty, jnp.maximum(diagonal, 0), jnp.array(jnp.inf, matrix.dtype))
    _, blocks, remainder, _ = lax.while_loop(is_worthwhile, add_block, start)
    return LowRank(blocks.reshape(rank, -1), remainder)
