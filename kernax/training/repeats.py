"""Merging repeated rows into weights, in a shuffled order that depends on the rows' values alone.

This is why whole-number weights equal repeats, why row order does not matter, and why a sparse
matrix gives the model of its dense twin. Repeats would also make the problem degenerate.
"""

import dataclasses

import jax.numpy as jnp
import numpy as np
from scipy import sparse

from kernax._runtime.arrays import Array, chunks, is_resident, namespace, ranks_within, shuffle_runs, take


@dataclasses.dataclass(frozen=True)
class Shuffled:
    """All the caller's rows, in the order in which a solver sees them. The order may be traced."""

    index: Array
    weights: Array

    @property
    def n_rows(self) -> int:
        return len(self.index)

    @property
    def kept(self) -> np.ndarray:
        return np.arange(len(self.index))

    def spread(self, values: Array) -> Array:
        """Back in the caller's order."""
        return take(values, namespace(self.index).argsort(self.index))

    def gather(self, rows: np.ndarray, coef: Array) -> Array:
        """The reverse of `spread`."""
        return take(coef, self.index)


@dataclasses.dataclass(frozen=True)
class Distinct:
    """The same for rows of positive weight, with each group of repeats as one."""

    index: np.ndarray
    """The caller's row that stands for each distinct one."""
    weights: np.ndarray
    """Their total weights."""
    group: np.ndarray
    """For each of the caller's rows, its place in `index`, or −1 if its weight is zero."""
    share: np.ndarray
    """For each of the caller's rows, its share of its group's weight."""

    @property
    def n_rows(self) -> int:
        return len(self.group)

    @property
    def kept(self) -> np.ndarray:
        """The caller's rows that have weight."""
        return np.flatnonzero(self.group >= 0)

    def spread(self, coef: np.ndarray) -> np.ndarray:
        """Coefficients on the distinct rows, shared out among the caller's rows by weight."""
        return coef[self.group] * self.share[:, None]

    def fill(self, coef: np.ndarray, bound: Array) -> np.ndarray:
        """Like `spread`, but filling each row to `bound` times its weight in turn, as LIBSVM tends to."""
        filled = self.spread(coef)
        repeated = np.flatnonzero((self.share > 0) & (self.share < 1))
        repeated = repeated[np.argsort(self.group[repeated], kind="stable")]
        group, share = self.group[repeated], self.share[repeated, None]
        before = np.cumsum(share, axis=0) - share
        before -= before[np.searchsorted(group, group)]
        used = np.maximum(np.abs(coef) / (bound * self.weights[:, None]), 1e-300)[group]
        # A sliver left by rounding is dropped, or it would make one more support vector.
        portions = np.clip(used - before, 0, share) * (used > before * (1 + 1e-9))
        filled[repeated] = coef[group] * portions / used
        return filled

    def reordered(self, order: np.ndarray) -> "Distinct":
        places = np.append(np.argsort(order), -1)
        return Distinct(self.index[order], self.weights[order], places[self.group], self.share)

    def gather(self, rows: np.ndarray, coef: np.ndarray) -> np.ndarray:
        """The reverse of `spread`, for coefficients on some of the caller's rows."""
        totals = np.zeros((len(self.index) + 1, coef.shape[1]))
        np.add.at(totals, self.group[rows], coef)
        return totals[:-1]


def merge_repeats(X: Array, y: np.ndarray, weights: np.ndarray, seed: int) -> Distinct:
    """Group the rows of positive weight that agree in X and in the 2-D y."""
    keys, kept = point_keys(X, seed), np.flatnonzero(weights > 0)
    order = kept[np.argsort(keys[kept], kind="stable")]
    is_first = np.append(True, keys[order[1:]] != keys[order[:-1]])
    has_shared_points = not is_first.all()
    if has_shared_points:
        order = order[np.lexsort((row_hashes(y)[order], np.cumsum(is_first)))]
    suspects = np.flatnonzero(~is_first)
    for chunk in chunks(len(suspects), 1, 4096):  # equal hashes do not prove equal rows
        these, before = order[suspects[chunk]], order[suspects[chunk] - 1]
        differs_in_x = (X[these] != X[before]).sum(axis=1) > 0
        is_first[suspects[chunk]] = differs_in_x | (y[these] != y[before]).any(axis=1)
    group = np.full(len(weights), -1)
    group[order] = np.cumsum(is_first) - 1
    totals = np.add.reduceat(weights[order], np.flatnonzero(is_first))
    distinct = Distinct(order[is_first], totals, group, weights / totals[group])
    if not has_shared_points:
        return distinct
    # One point with several targets is now a run of rows. Runs would fill minibatches, so they are scattered.
    keys = keys[distinct.index]
    return distinct.reordered(
        np.argsort(keys + _scramble(ranks_within(keys).astype(np.uint64)), kind="stable")
    )


def point_keys(X: Array, seed: int = 0) -> np.ndarray:
    """A random number for each row, which is the same for equal rows."""
    return _scramble(row_hashes(X) + np.uint64(seed)) << np.uint64(12)


def keep_repeats(weights: np.ndarray, seed: int) -> Distinct:
    """The rows of positive weight as they are, for data too large to compare or to read out of order."""
    order = shuffle_runs(len(weights), seed)
    order = order if weights.all() else order[weights[order] > 0]
    group = np.full(len(weights), -1, np.min_scalar_type(-len(weights)))
    group[order] = np.arange(len(order), dtype=group.dtype)
    return Distinct(
        order, weights[order], group, np.broadcast_to(1.0, len(weights)) if weights.all() else weights > 0
    )


def row_hashes(X: Array) -> np.ndarray:
    """Σ_j bits(x_j)·key_j modulo 2⁶⁴, to which zeros add nothing."""

    def bits(values: Array) -> Array:
        words: Array
        if is_resident(values):
            words = jnp.where(values == 0, 0, values.astype(np.float64).view(np.uint64))
        else:
            words = np.add(values, 0.0, dtype=np.float64).view(np.uint64)  # adding 0 turns −0 into 0
        return words ^ (words >> np.uint64(31))

    def keys(columns: np.ndarray) -> np.ndarray:
        return _scramble(columns.astype(np.uint64) + np.uint64(1)) | np.uint64(1)

    if sparse.issparse(X):
        running = np.append(np.uint64(0), np.cumsum(bits(X.data) * keys(X.indices)))
        return np.diff(running[X.indptr])
    column_keys = keys(np.arange(X.shape[1]))
    if is_resident(X):
        return np.concatenate(
            [(bits(X[chunk]) * column_keys).sum(1) for chunk in chunks(len(X), X.shape[1], 2**26)]
        )
    return np.concatenate([bits(X[chunk]) @ column_keys for chunk in chunks(len(X), X.shape[1], 2**15)])


def _scramble(words: np.ndarray) -> np.ndarray:
    """SplitMix64's mixing function (Steele, Lea and Flood, 2014)."""
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        words = (words ^ (words >> np.uint64(shift))) * np.uint64(multiplier)
    return words
