"""The scale of the targets, against which errors are measured. Neither an offset nor outliers inflate it."""

import numpy as np

from kernax._runtime.arrays import Array, namespace, take

# Solvers see the rows shuffled, and the median of this many is close enough to that of all.
SAMPLE_ROWS = 256
# On ordinary targets the standard deviation is well within this many median deviations.
HEAVY_TAIL = 8


def masked_median(values: Array, counts: Array) -> Array:
    """Each column's median among the entries that count, or infinity if none does."""
    xp = namespace(values, counts)
    ordered = xp.sort(xp.where(counts, values, xp.inf), axis=0)
    middle = xp.broadcast_to(counts, values.shape).sum(0, keepdims=True) // 2
    return xp.take_along_axis(ordered, middle, axis=0)[0]


def median_deviation(y: Array, weights: Array) -> Array:
    """Each column's median deviation among the rows that deviate. For a constant it is the column's size."""
    xp, has_weight = namespace(y, weights), weights[:, None] > 0
    middle = masked_median(y, has_weight)
    deviations = xp.abs(y - middle)
    spread = masked_median(deviations, has_weight & (deviations > 1e-12 * xp.abs(middle)))
    return xp.where(xp.isfinite(spread), spread, 1 + xp.abs(middle))


def robust_spread(y: Array, weights: Array) -> Array:
    """Each column's standard deviation, or less where a few outliers account for it."""
    xp, share = namespace(y, weights), weights / weights.sum()
    sample = xp.argsort(weights == 0, stable=True)[:SAMPLE_ROWS]
    deviation = xp.sqrt(share @ (y - share @ y) ** 2)
    return xp.minimum(deviation, HEAVY_TAIL * median_deviation(*take((y, weights), sample)))


def varying_share(y: Array, weights: Array, fit_intercept: bool) -> Array:
    """For each column, the spread over the root mean square that a least-squares fit has to explain.

    A residual that is small beside y's mean or its outliers can still swamp the rest, so a relative
    tolerance is multiplied by this. On centred targets without outliers it is 1.
    """
    xp, share = namespace(y, weights), weights / weights.sum()
    mean, spread = share @ y, robust_spread(y, weights)
    size = xp.sqrt(share @ (y - fit_intercept * mean) ** 2)
    # Below this, the default tolerance would ask for digits that the dtype does not have.
    least = 1e5 * float(np.finfo(y.dtype).eps) ** 0.75
    is_constant = spread <= 1e-12 * xp.abs(mean)
    return xp.where(is_constant, 1, xp.maximum(spread / xp.where(is_constant, 1, size), least))
