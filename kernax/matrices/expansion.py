"""Prediction: a fixed sum of kernel functions, evaluated on any number of rows in bounded memory."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax
from scipy import sparse

from kernax._arrays import Array, Rows, bucket, cast, chunks, pad
from kernax._compile import compiled
from kernax.kernels import Kernel, Linear
from kernax.matrices.buffers import find_origin, to_buffer
from kernax.matrices.matrix import KernelMatrix, Selection
from kernax.matrices.source import FLOAT64
from kernax.matrices.sparse import canonical, is_wide, split_features

# Rounding in float32 grows with the squared distance from the origin, so rows this many times
# farther out than the median centre are evaluated in float64.
FAR = 256
MAX_CHUNK_ROWS = 36864


class Expansion:
    """x ↦ Σ_j coef[j]·k(centers[j], x), as one sum over each consecutive group of centres."""

    def __init__(
        self,
        kernel: Kernel,
        centers: Rows,
        coef: np.ndarray,
        dtype: np.dtype,
        budget: int,
        group_sizes: np.ndarray | None = None,
    ) -> None:
        self.kernel, self.centers, self.coef, self.dtype, self.budget = kernel, centers, coef, dtype, budget
        self.group_sizes = np.array([len(coef)] if group_sizes is None else group_sizes)
        self._ready: dict[Any, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_ready": {}}  # device arrays are not saved, so a model loads anywhere

    def __call__(self, X: Array, n_rows: int) -> np.ndarray:
        """A rows × groups × columns array."""
        result = np.zeros((n_rows, len(self.group_sizes), self.coef.shape[1]))
        if not len(self.coef):
            return result
        if type(self.kernel) is Linear:
            return (X @ self.weight_vectors.reshape(X.shape[1], -1)).reshape(result.shape)
        is_split = sparse.issparse(self.centers) and is_wide(self.kernel, self.centers, self.budget)
        row_bytes = 8 * (result[0].size + (2048 if is_split else X.shape[1]))
        with jax.enable_x64(True):
            for chunk in chunks(n_rows, 1, min(MAX_CHUNK_ROWS, self.budget // (8 * row_bytes))):
                result[chunk] = self._on_sparse(X[chunk]) if is_split else self._on_dense(_dense(X[chunk]))
        return result

    def from_block(self, block: np.ndarray) -> np.ndarray:
        """The same, from kernel values between some rows and the centres."""
        return np.stack([block[:, group] @ self.coef[group] for group in self.groups], axis=1)

    @property
    def weight_vectors(self) -> np.ndarray:
        """For the linear kernel, the features × groups × columns array that X is multiplied by."""
        return self._once(
            "weights", lambda: np.stack([self.centers[g].T @ self.coef[g] for g in self.groups], axis=1)
        )

    @property
    def groups(self) -> list[slice]:
        ends = np.cumsum(self.group_sizes)
        return [slice(end - size, end) for end, size in zip(ends, self.group_sizes, strict=True)]

    def _once(self, name: Any, make: Callable[[], Any]) -> Any:
        if name not in self._ready:
            self._ready[name] = make()
        return self._ready[name]

    def _on_dense(self, X: np.ndarray) -> np.ndarray:
        centers = self._once("centers", lambda: _dense(self.centers))
        origin = self._once("origin", lambda: find_origin(self.kernel, centers))

        def evaluate(index: np.ndarray, dtype: np.dtype) -> tuple[Array, Array, Array]:
            Z = self._once(dtype, lambda: _buffer(centers, np.arange(len(centers)), origin, dtype, 1152))
            rows = _buffer(X, index, origin, dtype)
            return (
                self._sums(
                    self._once(("kernel", dtype), lambda: cast(self.kernel, dtype)),
                    rows,
                    Z,
                    len(index),
                    dtype,
                ),
                rows,
                Z,
            )

        values, rows, Z = evaluate(np.arange(len(X)), self.dtype)
        if self.dtype != FLOAT64:
            limit = self._once("limit", lambda: FAR * np.median(_squared_norms(Z, len(centers))))
            is_near = (_squared_norms(rows, len(X)) <= limit) & np.isfinite(values).all(axis=(1, 2))
            if not is_near.all():
                values[~is_near] = evaluate(np.flatnonzero(~is_near), FLOAT64)[0]
        return values

    def _on_sparse(self, X: Array) -> np.ndarray:
        n_centers = len(self.coef)
        stacked = sparse.vstack([self.centers, canonical(X)], format="csr")
        kernel, rows, _keep_alive = split_features(self.kernel, stacked, self.budget)
        Z, X = (
            _buffer(rows, part, None, self.dtype)
            for part in np.split(np.arange(stacked.shape[0]), [n_centers])
        )
        return self._sums(cast(kernel, self.dtype), X, Z, stacked.shape[0] - n_centers, self.dtype)

    def _sums(self, kernel: Kernel, X: Rows, Z: Rows, n_rows: int, dtype: np.dtype) -> np.ndarray:
        def lay_out() -> tuple[Selection, Array]:
            length, groups = bucket(self.group_sizes.max(), at_least=144), self.groups
            index = np.stack([pad(np.arange(g.start, g.stop, dtype=np.int32), length) for g in groups])
            coef = np.stack([pad(self.coef[g], length) for g in groups])
            return jax.device_put((Selection(index, self.group_sizes), coef))

        matrix = KernelMatrix(kernel, X, Z, n_rows, len(self.coef), dtype)
        return (
            np.asarray(_group_products(matrix, *self._once("layout", lay_out)))[:, :n_rows]
            .swapaxes(0, 1)
            .copy()
        )


def _dense(X: Array) -> np.ndarray:
    return X.toarray() if sparse.issparse(X) else X


def _buffer(rows: Rows, index: np.ndarray, origin: Array | None, dtype: np.dtype, at_least: int = 9) -> Rows:
    return to_buffer(rows, index, origin, dtype, bucket(len(index), at_least))


def _squared_norms(buffer: Array, size: int) -> np.ndarray:
    rows = np.asarray(buffer)[:size]
    return np.einsum("ij,ij->i", rows, rows)


@compiled()
def _group_products(matrix: KernelMatrix, groups: Selection, coef: Array) -> Array:
    return lax.map(lambda group: matrix.product(group[1], matrix.rows, group[0]), (groups, coef))
