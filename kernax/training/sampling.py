"""Drawing rows for centres and for holding out, so that no class is missed."""

import numpy as np

from kernax._runtime.arrays import Array, namespace, ranks_within
from kernax.training.task import Task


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
    is_short = np.bincount(classes[order[:count]], minlength=len(sizes)) < 2 * fewest
    rare = np.flatnonzero(is_short[classes[order]])
    own = classes[order[rare]]
    is_drawn = np.zeros(len(order), bool)
    is_drawn[rare[ranks_within(own) < fewest[own]][:count]] = True
    is_drawn[np.flatnonzero(~is_drawn[: 2 * count])[: count - is_drawn.sum()]] = True
    return order[is_drawn]


def hold_out(task: Task) -> np.ndarray:
    """The last tenth of the rows, and a few of each class, but never more than half of a class."""
    count = min(task.source.size // 10, task.source.machine.hardware.sizes.most_held_out)
    rows, classes = draw_fairly(task, count, np.arange(task.source.size)[::-1]), task.classes
    if classes is None:
        return rows
    return rows[ranks_within(classes[rows]) < np.bincount(classes)[classes[rows]] // 2]
