"""Dividing rows into groups of neighbours."""

import math

import jax
import numpy as np

from kernax._runtime.arrays import Rows, chunks, on_host, take
from kernax.kernels import Kernel
from kernax.kernels.base import EmbeddingKernel
from kernax.matrices.buffers import typical_row


def as_points(kernel: Kernel, rows: Rows, index: np.ndarray) -> np.ndarray:
    """`rows[index]` as float32 vectors, whose distances follow the kernel's metric if it has one."""
    if isinstance(kernel, EmbeddingKernel):
        parts = [on_host(kernel.embed(take(rows, index[chunk]))) for chunk in chunks(len(index), 1, 2**15)]
        embedded = jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)
        return as_points(kernel.inner, embedded, np.arange(len(index)))
    leaf, scale = jax.tree.leaves(rows)[0], np.sqrt(getattr(kernel, "metric", 1.0))
    points = np.empty((len(index), math.prod(leaf.shape[1:])), np.float32)
    origin = typical_row(take(leaf, index[:32])).ravel()
    for chunk in chunks(len(index), len(origin), 2**20):
        points[chunk] = (on_host(take(leaf, index[chunk])).reshape(-1, len(origin)) - origin) * scale
    return points


def halve(points: np.ndarray, members: np.ndarray, block: int) -> list[np.ndarray]:
    """Cut across the direction of greatest spread, again and again, at whole numbers of blocks."""
    if len(members) <= block:
        return [members]
    centred = points[members]
    centred -= centred.mean(0)
    # Directions count, not lengths, so that a few distant points do not choose the cut.
    centred /= np.sqrt(np.vecdot(centred, centred))[:, None] + np.finfo(np.float32).tiny
    along = centred @ centred[0]
    for _ in range(8):
        along = centred @ (along @ centred) / len(members)
        along /= np.abs(along).max() or 1
    ranked, cut = members[np.argsort(along, kind="stable")], -(-len(members) // block) // 2 * block
    return halve(points, ranked[:cut], block) + halve(points, ranked[cut:], block)
