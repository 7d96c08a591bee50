"""Choosing centres, and arranging them in blocks."""

import jax
import numpy as np

from kernax._runtime.arrays import Array, namespace, on_host, take
from kernax._runtime.hardware import Hardware
from kernax.matrices.source import Source, center_length
from kernax.training.task import Task


def block_length(n_centers: int, budget: int) -> int | None:
    """The length of the preconditioners' blocks, or None where whole matrices are cheap enough."""
    is_gpu = Hardware.current().is_gpu
    if n_centers <= 2048 or (n_centers <= (8192 if is_gpu else 4096) and 60 * n_centers**2 <= budget):
        return None
    if not is_gpu:
        return 1024
    # Longer blocks precondition better, so a GPU takes the longest that leave room for the rest of the fit.
    lengths = (4096, 2048, 1024) if n_centers > 8192 else (1024,)
    return next((block for block in lengths if preconditioner_bytes(n_centers, block) <= 0.75 * budget), 512)


def preconditioner_bytes(n_centers: int, block: int | None) -> int:
    return 60 * n_centers**2 if block is None else 400 * block**2 + 48 * block * center_length(n_centers)


def draw_fairly(task: Task, count: int, order: Array | None = None) -> Array:
    """The first `count` rows with weight, in `order`, except that every class gets a few of them.

    The rows are shuffled already, so without an `order` this is a uniform sample.
    """
    xp, classes = namespace(task.weights, task.source.index), task.classes
    if xp is not np:
        return xp.argsort(task.weights == 0, stable=True)[:count]
    order = np.flatnonzero(task.weights) if order is None else order[task.weights[order] > 0]
    if classes is None:
        return order[:count]
    sizes = np.bincount(classes[order])
    fewest = np.minimum(sizes, max(count // (8 * int(np.count_nonzero(sizes))), 1))
    is_drawn = np.zeros(len(order), bool)
    is_short = np.bincount(classes[order[:count]], minlength=len(sizes)) < 2 * fewest
    rare = np.flatnonzero(is_short[classes[order]])
    rare = rare[np.argsort(classes[order[rare]], kind="stable")]
    own = classes[order[rare]]
    is_drawn[np.sort(rare[np.arange(len(rare)) - np.searchsorted(own, own) < fewest[own]])[:count]] = True
    is_drawn[np.flatnonzero(~is_drawn[: 2 * count])[: count - is_drawn.sum()]] = True
    return order[is_drawn]


def order_in_blocks(source: Source, centers: Array, block: int) -> Array:
    """An order with the first block spread over all the centres, and each later block close together."""
    rows = source.rows if source.given_centers is None else source.given_centers
    if source.is_traced:
        return np.arange(len(centers))
    points = on_host(take(jax.tree.leaves(rows)[0], centers)).reshape(len(centers), -1)
    metric = getattr(source.kernel, "metric", 1.0)
    points = ((points - points.mean(0)) * np.sqrt(metric)).astype(np.float32)
    shuffled = np.random.default_rng(0).permutation(len(centers))
    return np.concatenate([shuffled[:block], *_halve(points, shuffled[block:], block)])


def _halve(points: np.ndarray, members: np.ndarray, block: int) -> list[np.ndarray]:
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
    return _halve(points, ranked[:cut], block) + _halve(points, ranked[cut:], block)
