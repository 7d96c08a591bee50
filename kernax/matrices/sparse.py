"""Sparse rows. Common features go through dense products, and the long tail through SciPy's."""

import functools
import math
from typing import Any, NamedTuple, TypeGuard

import jax.numpy as jnp
import numpy as np
from scipy import sparse

from kernax._runtime.arrays import Array, bucket, chunks, take
from kernax._runtime.checks import require
from kernax._runtime.machine import require_memory
from kernax.kernels import Kernel
from kernax.kernels.featurewise import DistanceSum
from kernax.matrices.host import BlockFunction, HostKernel

# A dense multiply-add is some 1,500 times faster than SciPy's, so a feature is cheaper dense once
# the square of its density passes 1/1500.
DENSE_ABOVE = 0.025
NARROW = 512
# The common features are padded to a multiple of this, so that similar data compiles nothing.
COMMON_STEP = 128
# A fit holds about this many copies of dense rows, and this many more of the rows in a tile.
COPIES, TILE_COPIES, TILE_ROWS = 4, 6, 1152


class SplitRows(NamedTuple):
    common: Array
    norm: Array
    """For `SplitKernel`, the whole row's squared length. For `SplitDistance`, Σ|x| over the rare features."""
    position: Array


class SplitKernel(Kernel):
    """`kernel` on `SplitRows`. `rare` gives the inner products over the features that they leave out."""

    kernel: Kernel
    rare: HostKernel

    def __call__(self, X: SplitRows, Z: SplitRows) -> Array:
        inner = X.common @ Z.common.T + self.rare(X.position, Z.position)
        return self.kernel.from_products(inner, X.norm[:, None], Z.norm)

    def diagonal(self, X: SplitRows) -> Array:
        return self.kernel.from_products(X.norm, X.norm, X.norm)

    @property
    def positive_definite(self) -> bool | None:
        return self.kernel.positive_definite


class SplitDistance(SplitKernel):
    """The same for a sum over features. `rare` gives what it saves to have a rare feature in both rows."""

    kernel: DistanceSum

    def __call__(self, X: SplitRows, Z: SplitRows) -> Array:
        over_rare = jnp.maximum(X.norm[:, None] + Z.norm - self.rare(X.position, Z.position), 0)
        return self.kernel.from_distance(self.kernel.distance(X.common, Z.common) + over_rare)

    def diagonal(self, X: SplitRows) -> Array:
        return self.kernel.from_distance(jnp.zeros_like(X.norm))


def canonical(X: Array) -> sparse.csr_array:
    """X with sorted indices, no repeated ones and no stored zeros. The caller's arrays are not touched."""
    X = sparse.csr_array(X, dtype=np.float64)
    if not (X.has_canonical_format and X.data.all()):
        X = X.copy()
        X.sum_duplicates()
        X.eliminate_zeros()
    return X


def dense(X: Array) -> np.ndarray:
    return X.toarray() if sparse.issparse(X) else X


def _is_distance_sum(kernel: Kernel) -> TypeGuard[DistanceSum]:
    return type(kernel).__call__ is DistanceSum.__call__  # a subclass may compute something else


def is_wide(kernel: Kernel, X: sparse.csr_array, budget: int) -> bool:
    """Whether X should stay sparse. If it must become dense for this kernel, check that it can."""
    length = bucket(X.shape[0])
    dense_bytes = 8 * X.shape[1] * (COPIES * length + TILE_COPIES * min(length, TILE_ROWS))
    if kernel.has_product_form or _is_distance_sum(kernel):
        is_mostly_zero = X.shape[1] > NARROW and X.nnz < DENSE_ABOVE * X.shape[0] * X.shape[1]
        return is_mostly_zero or (dense_bytes > budget and X.shape[1] > COMMON_STEP)
    job = f"{type(kernel).__name__} reads features one by one, so making this sparse X dense"
    remedy = "use a Laplacian or χ² kernel, or one of inner products or distances with one gamma"
    require_memory(dense_bytes, budget, job, remedy)
    return False


def split_features(
    kernel: Kernel, X: sparse.csr_array, budget: int
) -> tuple[SplitKernel, SplitRows, BlockFunction]:
    """A kernel and rows that stand for `kernel` on X, and the function to keep alive while they do."""
    kernel.validate(X)
    values = X.data
    if _is_distance_sum(kernel):
        values = values * np.broadcast_to(kernel.gamma, X.shape[1])[X.indices]
    _, features, counts = np.unique(X.indices, return_inverse=True, return_counts=True)
    X = sparse.csr_array((values, features, X.indptr), (X.shape[0], max(len(counts), 1)))
    n_common = min(np.sum(counts > DENSE_ABOVE * X.shape[0]), budget // (64 * bucket(X.shape[0])))
    by_count = np.argsort(-counts, kind="stable")
    rare = X[:, by_count[n_common:]]

    # The same runs come up again and again, and cutting one out costs as much as a small product.
    @functools.lru_cache(maxsize=min(budget // (128 * X.shape[1]), 256))
    def cut(positions: bytes, is_transposed: bool) -> sparse.csr_array:
        rows = rare[np.frombuffer(positions, np.int32)]
        return rows.T.tocsr() if is_transposed else rows

    def over_rare(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        left, right = cut(rows.tobytes(), False), cut(columns.tobytes(), True)
        return _savings(kernel, left, right) if _is_distance_sum(kernel) else (left @ right).toarray()

    common, positions = X[:, by_count[:n_common]], np.arange(X.shape[0], dtype=np.int32)
    common.resize(X.shape[0], (n_common // COMMON_STEP + 1) * COMMON_STEP)
    host = HostKernel.of(over_rare)
    if _is_distance_sum(kernel):
        rows = SplitRows(common.toarray(), abs(rare).sum(axis=1), positions)
        return SplitDistance(kernel.replace(gamma=1.0), host), rows, over_rare
    return (
        SplitKernel(kernel, host),
        SplitRows(common.toarray(), X.power(2).sum(axis=1), positions),
        over_rare,
    )


def _savings(kernel: DistanceSum, left: sparse.csr_array, right: sparse.csr_array) -> np.ndarray:
    """Like `left @ right`, with |x| + |z| − d(x, z) in place of each product."""
    entries, block = left.tocoo(), np.zeros(left.shape[0] * right.shape[1])
    for run in chunks(entries.nnz, np.diff(right.indptr).max(initial=1), 2**20):
        partners = right[entries.col[run]].tocoo()
        x, z = entries.data[run][partners.row], partners.data
        places = entries.row[run][partners.row].astype(np.int64) * right.shape[1] + partners.col
        np.add.at(block, places, abs(x) + abs(z) - kernel.term(x, z))
    return block.reshape(left.shape[0], -1)


def unsparse(
    kernel: Kernel, tables: list[Any], budget: int, is_traced: bool
) -> tuple[Kernel, list[Any], Any]:
    """A kernel and rows with the values of `kernel` on `tables`, and what must stay alive while they do.

    A trace may run long after this call, so there the rows are always made dense.
    """
    if not (isinstance(kernel, Kernel) and any(map(sparse.issparse, tables))):
        return kernel, tables, None
    given = [table for table in tables if table is not None]
    if len({np.shape(table)[1:] for table in given}) > 1:
        raise ValueError(
            f"The rows must all have as many features, but have shapes {list(map(np.shape, given))}."
        )
    if is_traced:
        size = sum(8 * COPIES * math.prod(np.shape(table)) for table in given)
        require_memory(
            size, budget, "Making sparse rows dense under a JAX transformation", "reduce the features"
        )
        return kernel, list(map(dense, tables)), None
    stacked = sparse.vstack(list(map(canonical, given)), format="csr")
    require("X", stacked.data, np.isfinite, "finite numbers (drop or impute missing values)")
    if not is_wide(kernel, stacked, budget):
        return kernel, list(map(dense, tables)), None
    split_kernel, rows, function = split_features(kernel, stacked, budget)
    parts = iter(np.split(np.arange(stacked.shape[0]), np.cumsum([np.shape(table)[0] for table in given])))
    return split_kernel, [None if table is None else take(rows, next(parts)) for table in tables], function
