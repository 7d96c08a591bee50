"""Kernel ridge as a Gaussian process: the variance that is left in f(x), for a kernel of amplitude 1."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from scipy.linalg import cholesky, solve_triangular

from kernax._runtime.arrays import FLOAT32, FLOAT64, Array, bucket, cast, chunks, on_host, pad, take
from kernax._runtime.checks import warn
from kernax._runtime.compiling import compiled
from kernax._runtime.machine import require_memory
from kernax._runtime.progress import Progress
from kernax.kernels import Kernel
from kernax.linalg.cholesky import Cholesky
from kernax.losses import Squared
from kernax.matrices.matrix import KernelMatrix
from kernax.matrices.products import gram
from kernax.matrices.source import Source
from kernax.matrices.sparse import dense, unsparse
from kernax.training.repeats import Shuffled
from kernax.training.run import train
from kernax.training.task import Options, Task

# float32 serves while the noise variance is at least this many times an entry's rounding error.
LEAST_NOISE = 2000
# A solve by conjugate gradients holds about this many arrays of rows × new rows.
COPIES = 24
CHUNK_ROWS = 1152


class Evidence(NamedTuple):
    """The rows that the model has seen, or a sample that stands for them."""

    rows: Any
    weights: np.ndarray


class OnRows:
    """It factors the matrix if that fits in the budget, and otherwise solves for each run of new rows."""

    def __init__(
        self, kernel: Kernel, evidence: Evidence, alpha: float, fit_intercept: bool, budget: int
    ) -> None:
        self.kernel, self.evidence, self.fit_intercept, self.budget = kernel, evidence, fit_intercept, budget
        self.source = Source.of(kernel, evidence.rows, np.arange(len(evidence.weights)), budget)
        self.alpha = max(alpha, 1e-12 * self.source.largest_entry() * evidence.weights.max())
        self._most = max(min(CHUNK_ROWS - 1, budget // (8 * COPIES * bucket(self.source.size))), 1)
        self.factor: Cholesky | None = None
        noise, (_, error, _) = self.alpha / evidence.weights, self.source.float32_errors
        dtypes: list[np.dtype] = [FLOAT32, FLOAT64] if noise.min() >= LEAST_NOISE * error else [FLOAT64]
        for dtype in dtypes:
            if dtype.itemsize * bucket(len(noise)) ** 2 > budget:
                break
            matrix = self.source.matrix(dtype)
            factor, is_sound = _factor(matrix, pad(noise.astype(dtype), matrix.height))
            if is_sound:
                self.factor = factor
                break

    def __call__(self, X: Any) -> np.ndarray:
        return np.concatenate([self._variances(X[chunk]) for chunk in chunks(X.shape[0], 1, self._most)])

    def _variances(self, X: Any) -> np.ndarray:
        kernel, (rows, new), _keep_alive = unsparse(self.kernel, [self.evidence.rows, X], self.budget, False)
        count, dtype = X.shape[0], FLOAT64 if self.factor is None else self.factor.tiles.dtype
        new = cast(take(new, np.arange(min(bucket(count + 1, at_least=9), self._most + 1))), FLOAT64)
        # The last column, of ones, is for the intercept.
        columns = np.array(gram(kernel, rows, new), dtype)
        columns[:, -1] = 1
        if self.factor is None:
            solved = self._solve(columns)
            explained, with_ones = np.vecdot(columns, solved, axis=0), solved.sum(0)
        else:
            explained, with_ones = on_host(_forms(self.factor, pad(columns, bucket(len(columns)))))
        unknown_mean = self.fit_intercept * (1 - with_ones) ** 2 / with_ones[-1]
        return (_prior(kernel, new) - explained + unknown_mean)[:count]

    def _solve(self, columns: np.ndarray) -> np.ndarray:
        order, options = (
            Shuffled(self.source.index, self.evidence.weights),
            Options(fit_intercept=False, tol=1e-6),
        )
        task = Task.of(self.source, order, Squared(), columns, 1 / self.alpha, options)
        solution = train(task, Progress(False)).solution
        if not solution.converged:
            warn(f"The standard deviations are rough: alpha={self.alpha:g} is too small to solve for them.")
        return solution.dual


class OnFeatures:
    """The features are X's or, with `centers`, Nyström's. What those miss of k(x, x) is added."""

    def __init__(
        self, kernel: Kernel, centers: Any, evidence: Evidence, alpha: float, fit_intercept: bool, budget: int
    ) -> None:
        self.kernel, self.centers = kernel, centers
        width = evidence.rows.shape[1] if centers is None else centers.shape[0]
        require_memory(40 * width**2, budget, f"The variance of {width:,} weights", "use fewer centres")
        if centers is not None:
            own = np.asarray(gram(kernel, centers.astype(FLOAT64)))
            self.lower = cholesky(own + np.diag(4e-16 * width * np.diag(own) + 1e-300), lower=True)
        rows, weights = evidence
        runs = chunks(len(weights), 1, CHUNK_ROWS)
        self.mean, second = np.zeros(width), np.zeros((width, width))
        if fit_intercept:
            self.mean = sum(weights[run] @ self._features(rows[run]) for run in runs) / weights.sum()
        for run in runs:
            scaled = np.sqrt(weights[run, None]) * (self._features(rows[run]) - self.mean)
            second += scaled.T @ scaled
        self.root = cholesky(second + np.diag(alpha + 1e-13 * np.diag(second) + 1e-300), lower=True)
        self.alpha, self.of_mean = alpha, fit_intercept / weights.sum()

    def _features(self, X: Any) -> np.ndarray:
        if self.centers is None:
            return dense(X).astype(FLOAT64)
        return solve_triangular(self.lower, gram(self.kernel, self.centers, X.astype(FLOAT64)), lower=True).T

    def __call__(self, X: Any) -> np.ndarray:
        return np.concatenate([self._variances(X[chunk]) for chunk in chunks(X.shape[0], 1, CHUNK_ROWS)])

    def _variances(self, X: Any) -> np.ndarray:
        features = self._features(X)
        spread = np.sum(solve_triangular(self.root, (features - self.mean).T, lower=True) ** 2, axis=0)
        missed = 0 if self.centers is None else _prior(self.kernel, dense(X)) - np.vecdot(features, features)
        return self.alpha * (spread + self.of_mean) + missed


def _prior(kernel: Kernel, rows: Any) -> np.ndarray:
    return np.asarray(_diagonal(*cast((kernel, rows), FLOAT64)))


@compiled()
def _diagonal(kernel: Kernel, rows: Any) -> Array:
    return kernel.diagonal(rows)


@compiled()
def _factor(matrix: KernelMatrix, noise: Array) -> tuple[Cholesky, Array]:
    def block(rows: Array, columns: Array) -> Array:
        own = matrix.block(matrix.rows.index[rows], matrix.rows.index[columns])
        return own + jnp.where(rows[:, None] == columns, noise[columns], 0)

    factor = Cholesky.from_blocks(block, matrix.height, matrix.n_rows)
    return factor, jnp.isfinite(factor.tile(factor.n_in_use - 1, factor.n_in_use - 1)).all()


@compiled()
def _forms(factor: Cholesky, columns: Array) -> tuple[Array, Array]:
    """kᵀA⁻¹k for each column k, and its product with the last column."""
    whitened = factor.whiten(columns).astype(FLOAT64)
    return jnp.sum(whitened**2, axis=(0, 1)), jnp.sum(whitened * whitened[..., -1:], axis=(0, 1))
