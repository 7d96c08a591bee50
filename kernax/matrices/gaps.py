"""Bringing far-flung rows nearer without changing the kernel matrix.

Rounding grows with a row's squared norm, so one rare category, once standardised, can rule out float32 for
all the rows. But where a feature has a gap that the kernel cannot reach across, any such gap would do.
"""

import numpy as np

from kernax.kernels import RBF, Exponential, Kernel, Matern
from kernax.kernels.euclidean import DistanceKernel

# The distance, in its own metric, at which each kernel has fallen below 1e-15. A subclass may reach farther.
REACH = {RBF: 6, Exponential: 35, Matern: 42}


def with_gaps_closed(kernel: Kernel, rows: np.ndarray, index: np.ndarray) -> np.ndarray | None:
    """`rows[index]` with no gap wider than the kernel's reach, or None if they have none."""
    if not (isinstance(kernel, DistanceKernel) and type(kernel) in REACH):
        return None
    with np.errstate(divide="ignore"):
        reaches = np.broadcast_to(REACH[type(kernel)] / np.sqrt(kernel.metric), rows.shape[1])
    closed = None
    for feature in np.flatnonzero(rows.max(0) > rows.min(0) + reaches):
        column = rows[index, feature].astype(np.float64)
        values = np.sort(column)
        ends = np.flatnonzero(np.diff(values) > reaches[feature])
        if not len(ends):
            continue
        # Each run of values is measured from its own first, so that no digits are lost.
        firsts, lasts = values[np.append(0, ends + 1)], values[np.append(ends, -1)]
        lengths = lasts - firsts + reaches[feature]
        runs = np.searchsorted(lasts, column)
        closed = rows[index].astype(np.float64, copy=False) if closed is None else closed
        closed[:, feature] = column - firsts[runs] + (np.cumsum(lengths) - lengths)[runs]
    return closed
