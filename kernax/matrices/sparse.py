"""Sparse rows. Common features go through dense products, and the long tail through SciPy's."""

import functools
from typing import NamedTuple

import numpy as np
from scipy import sparse

from kernax._arrays import Array
from kernax.kernels import Kernel
from kernax.matrices.host import BlockFunction, HostKernel
from kernax.matrices.memory import require_memory

# A dense multiply-add is some 1,500 times faster than SciPy's, so a feature is cheaper dense once
# the square of its density passes 1/1500.
DENSE_ABOVE = 0.025
NARROW = 512


class SplitRows(NamedTuple):
    common: Array
    squared_norm: Array
    position: Array


class SplitKernel(Kernel):
    """`kernel` on `SplitRows`. `rare` gives the inner products over the features that they leave out."""

    kernel: Kernel
    rare: HostKernel

    def __call__(self, X: SplitRows, Z: SplitRows) -> Array:
        inner = X.common @ Z.common.T + self.rare(X.position, Z.position)
        return self.kernel.from_products(inner, X.squared_norm[:, None], Z.squared_norm)

    def diagonal(self, X: SplitRows) -> Array:
        return self.kernel.from_products(X.squared_norm, X.squared_norm, X.squared_norm)

    @property
    def positive_definite(self) -> bool | None:
        return self.kernel.positive_definite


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


def is_wide(kernel: Kernel, X: sparse.csr_array, budget: int) -> bool:
    """Whether X should stay sparse. If it must become dense for this kernel, check that it can."""
    dense_bytes = 8 * X.shape[0] * X.shape[1]
    if kernel.has_product_form:
        is_mostly_zero = X.shape[1] > NARROW and X.nnz < DENSE_ABOVE * X.shape[0] * X.shape[1]
        return is_mostly_zero or dense_bytes > budget / 4
    job = f"{type(kernel).__name__} reads features one by one, so making this sparse X dense"
    require_memory(dense_bytes, budget, job, "use a kernel of inner products or distances with one gamma")
    return False


def split_features(
    kernel: Kernel, X: sparse.csr_array, budget: int
) -> tuple[SplitKernel, SplitRows, BlockFunction]:
    """A kernel and rows that stand for `kernel` on X, and the function to keep alive while they do."""
    _, features, counts = np.unique(X.indices, return_inverse=True, return_counts=True)
    X = sparse.csr_array((X.data, features, X.indptr), (X.shape[0], max(len(counts), 1)))
    n_common = min(np.sum(counts > DENSE_ABOVE * X.shape[0]), budget // (64 * X.shape[0]))
    by_count = np.argsort(-counts, kind="stable")
    rare = X[:, by_count[n_common:]]

    # The same runs come up again and again, and cutting one out costs as much as a small product.
    @functools.lru_cache(maxsize=min(budget // (128 * X.shape[1]), 256))
    def cut(positions: bytes, is_transposed: bool) -> sparse.csr_array:
        rows = rare[np.frombuffer(positions, np.int32)]
        return rows.T.tocsr() if is_transposed else rows

    def rare_products(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        return (cut(rows.tobytes(), False) @ cut(columns.tobytes(), True)).toarray()

    common = X[:, by_count[:n_common]]
    common.resize(X.shape[0], (n_common // 128 + 1) * 128)  # so that similar data compiles nothing
    rows = SplitRows(common.toarray(), X.power(2).sum(axis=1), np.arange(X.shape[0], dtype=np.int32))
    return SplitKernel(kernel, HostKernel.of(rare_products)), rows, rare_products
