"""Prediction: a fixed sum of kernel functions, evaluated on any number of rows in bounded memory."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from scipy import sparse

from kernax._runtime.arrays import FLOAT64, Array, Rows, bucket, cast, chunks, device_namespace, pad
from kernax._runtime.compiling import compiled
from kernax._runtime.hardware import Hardware
from kernax._runtime.sizes import CPU
from kernax.kernels import Kernel, Linear
from kernax.matrices.buffers import build_matrix, find_origin, to_buffer
from kernax.matrices.matrix import KernelMatrix, Selection
from kernax.matrices.mostly_zero import skipping_zeros
from kernax.matrices.padding import padded_width
from kernax.matrices.sparse import canonical, dense, is_wide, split_features

# Rounding in float32 grows with the squared distance from the origin, so rows this many times
# farther out than the median centre are evaluated in float64.
FAR = 256
# Finding the zeros in a row takes about as long as its entries against this many centres do.
FEWEST_CENTERS = 576


def group_slices(sizes: Sequence[int]) -> list[slice]:
    return list(itertools.starmap(slice, itertools.pairwise(itertools.accumulate(sizes, initial=0))))


class Predictor:
    """x ↦ Σ_j coef[j]·k(centers[j], x), as one sum over each consecutive group of centres."""

    def __init__(
        self, kernel: Kernel, centers: Rows, coef: np.ndarray, group_sizes: Sequence[int] | None
    ) -> None:
        self.kernel, self.centers, self.coef = kernel, centers, coef.astype(FLOAT64, copy=False)
        self.groups = group_slices(group_sizes or [len(coef)])
        self._ready: dict[Any, Any] = {}

    def __call__(self, X: Array, dtype: np.dtype, budget: int) -> np.ndarray:
        """A rows × groups × columns array."""
        result = np.zeros((X.shape[0], len(self.groups), self.coef.shape[1]))
        if not len(self.coef):
            return result
        if type(self.kernel) is Linear:
            with jax.enable_x64(True):
                return np.asarray(X @ self.weight_vectors.reshape(X.shape[1], -1)).reshape(result.shape)
        is_split = sparse.issparse(self.centers) and is_wide(self.kernel, self.centers, budget)
        row_bytes = 8 * (result[0].size + (2048 if is_split else X.shape[1]))
        # A chunk is copied and padded on its way in, and shares the budget with the model.
        most = min(Hardware.current().sizes.prediction_rows, budget // (16 * row_bytes))
        with jax.enable_x64(True):
            for chunk in chunks(len(result), 1, most):
                if is_split:
                    result[chunk] = self._on_sparse(X[chunk], dtype, budget)
                else:
                    result[chunk] = self._on_dense(dense(X[chunk]), dtype, budget)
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

    def _once(self, name: Any, make: Callable[[], Any]) -> Any:
        if name not in self._ready:
            self._ready[name] = make()
        return self._ready[name]

    def _on_dense(self, X: Array, dtype: np.dtype, budget: int) -> np.ndarray:
        centers = self._once("centers", lambda: dense(self.centers))
        origin = self._once("origin", lambda: find_origin(self.kernel, centers))

        def matrix_on(index: np.ndarray, dtype: np.dtype) -> KernelMatrix:
            def prepare() -> tuple[Kernel, Array]:
                length = bucket(len(centers), at_least=1152)
                width = padded_width(self.kernel, centers, len(centers))
                Z = to_buffer(centers, np.arange(len(centers)), origin, dtype, length, width)
                return cast(self.kernel, dtype), Z

            kernel, Z = self._once((dtype, Hardware.current()), prepare)
            return build_matrix(kernel, X, index, Z, len(centers), origin, dtype, _length_for(index)).within(
                budget
            )

        matrix = matrix_on(np.arange(len(X)), dtype)
        values = self._sums(skipping_zeros(matrix) if len(centers) >= FEWEST_CENTERS else matrix)
        if dtype != FLOAT64:
            limit = self._once("limit", lambda: FAR * np.median(_squared_norms(matrix.Z, len(centers))))
            is_near = (_squared_norms(matrix.X, len(X)) <= limit) & np.isfinite(values).all(axis=(1, 2))
            if not is_near.all():
                values[~is_near] = self._sums(matrix_on(np.flatnonzero(~is_near), FLOAT64))
        return values

    def _on_sparse(self, X: Array, dtype: np.dtype, budget: int) -> np.ndarray:
        n_centers = len(self.coef)
        stacked = sparse.vstack([self.centers, canonical(X)], format="csr")
        kernel, rows, _keep_alive = split_features(self.kernel, stacked, budget)
        centers, index = np.split(np.arange(stacked.shape[0]), [n_centers])
        Z = to_buffer(rows, centers, None, dtype, bucket(n_centers, at_least=9))
        return self._sums(
            build_matrix(kernel, rows, index, Z, n_centers, None, dtype, _length_for(index)).within(budget)
        )

    def _sums(self, matrix: KernelMatrix) -> np.ndarray:
        if matrix.n_rows == 1:
            return self.from_block(np.asarray(_as_column(matrix)).T)
        is_long = matrix.n_rows > CPU.prediction_rows // 2

        def lay_out() -> tuple[Selection, Array]:
            members = [g.start + np.flatnonzero(self.coef[g].any(1)) for g in self.groups]
            sizes = np.array(list(map(len, members)))
            # Many rows repay a closer fit to a small model.
            length = bucket(int(sizes.max()), at_least=144)
            length = (int(sizes.max()) // 32 + 1) * 32 if is_long and length <= 288 else length
            index = np.stack([pad(own.astype(np.int32), length) for own in members])
            return jax.device_put((Selection(index, sizes), self.coef[index]))

        sums = _group_products(matrix, *self._once((matrix.hardware, is_long), lay_out))
        return np.asarray(sums)[:, : matrix.n_rows].swapaxes(0, 1).copy()


def _length_for(index: np.ndarray) -> int:
    return 1 if len(index) == 1 else bucket(len(index), at_least=9)


def _squared_norms(buffer: Array, size: int) -> np.ndarray:
    xp = device_namespace(buffer)
    return np.asarray(xp.einsum("ij,ij->i", *[xp.asarray(buffer)] * 2))[:size]


@compiled()
def _as_column(matrix: KernelMatrix) -> Array:
    """A single row's kernel values. XLA forms a column in a third of the time that a row takes."""
    return matrix.kernel(matrix.Z, matrix.X)


@compiled()
def _group_products(matrix: KernelMatrix, groups: Selection, coef: Array) -> Array:
    return lax.map(lambda group: matrix.product(group[1], columns=group[0]), (groups, coef))
