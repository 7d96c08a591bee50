"""Dividing rows into groups of neighbours."""

import jax
import numpy as np

from kernax._runtime.arrays import Rows, on_host
from kernax.kernels import Kernel


def as_points(kernel: Kernel, rows: Rows) -> np.ndarray:
    """The rows as centred vectors, whose distances follow the kernel's metric if it has one."""
    points = on_host(jax.tree.leaves(rows)[0])
    points = points.reshape(len(points), -1)
    return ((points - points.mean(0)) * np.sqrt(getattr(kernel, "metric", 1.0))).astype(np.float32)


def halve(points: np.ndarray, members: np.ndarray, block: int) -> list[np.ndarray]:
    """Cut across the direction of greatest spread, again and again, at whole numbers of blocks."""
    if len(members) <= block:
        return [members]
    centred = points[members] - points[members].mean(0)
    # Directions count, not lengths, so that a few distant points do not choose the cut.
    centred /= np.linalg.norm(centred, axis=1, keepdims=True) + np.finfo(np.float32).tiny
    along = centred @ centred[0]
    for _ in range(8):
        along = centred @ (along @ centred) / len(members)
        along /= np.abs(along).max() or 1
    ranked, cut = members[np.argsort(along, kind="stable")], -(-len(members) // block) // 2 * block
    return halve(points, ranked[:cut], block) + halve(points, ranked[cut:], block)
