"""Numerical tests of Mercer's condition: that every Gram matrix is positive semi-definite."""

from typing import NamedTuple

import jax
import numpy as np

from kernax._runtime.arrays import Rows, cast, count_rows, take
from kernax.kernels import Kernel
from kernax.matrices.products import check_rows, gram

MAX_ROWS = 2000
MAX_DIRECTIONS = 8
GRID_POINTS = 2048


class MercerReport(NamedTuple):
    """True in an `if` when no test found a violation, which is evidence but not proof."""

    is_mercer: bool
    asymmetry: float
    """The largest |k(x, z) − k(z, x)|, over the largest entry."""
    min_eigenvalue: float
    """The Gram matrix's smallest eigenvalue, over the largest in size."""
    min_spectrum: float | None
    """The Fourier transform's smallest value, over the largest. None unless k is shift-invariant."""

    def __bool__(self) -> bool:
        return self.is_mercer


def check_mercer(kernel: Kernel, X: Rows, tol: float = 1e-6) -> MercerReport:
    """Look for evidence, in float64, that `kernel` is not positive semi-definite.

    The first test takes the eigenvalues of the Gram matrix on up to 2,000 rows of X. If shifting
    those rows changes nothing, the second applies Bochner's theorem: along any line, the kernel's
    Fourier transform must not be negative. That finds violations which these rows happen to miss.

    >>> from kernax.kernels import RBF, Sigmoid
    >>> X = np.random.default_rng(0).normal(size=(50, 3))
    >>> bool(check_mercer(RBF(), X)), bool(check_mercer(Sigmoid(), X))
    (True, False)
    """
    X = check_rows(kernel, "X", X)
    X = take(X, np.linspace(0, count_rows(X) - 1, min(count_rows(X), MAX_ROWS)).astype(int))
    with jax.enable_x64(True):
        kernel, X = cast((kernel, X), np.dtype(np.float64))
        K = np.asarray(gram(kernel, X))
        if not np.isfinite(K).all():
            raise ValueError("The kernel gave NaN or infinity on X. Check it for overflow and for 0/0.")
        min_spectrum = _min_spectrum(kernel, X) if _is_shift_invariant(kernel, X, K) else None
    asymmetry = float(np.abs(K - K.T).max() / (np.abs(K).max() or 1))
    min_eigenvalue = _relative_minimum(np.linalg.eigvalsh((K + K.T) / 2))
    is_mercer = max(asymmetry, -min_eigenvalue, -(min_spectrum or 0)) <= tol
    return MercerReport(is_mercer, asymmetry, min_eigenvalue, min_spectrum)


def _relative_minimum(values: np.ndarray) -> float:
    return float(values.min() / (np.abs(values).max() or 1))


def _is_shift_invariant(kernel: Kernel, X: Rows, K: np.ndarray) -> bool:
    if getattr(X, "ndim", None) != 2:
        return False
    return np.allclose(gram(kernel, X + (1 + X.std(0)) * np.e), K, rtol=0, atol=1e-6 * np.abs(K).max())


def _min_spectrum(kernel: Kernel, X: np.ndarray) -> float:
    """The least Fourier coefficient along some axes and random lines, at scales around X's own."""
    n_features = X.shape[1]
    random = np.random.default_rng(0).normal(size=(MAX_DIRECTIONS, n_features)) / np.sqrt(n_features)
    directions = np.vstack([np.eye(min(n_features, MAX_DIRECTIONS), n_features), random])
    steps = np.arange(GRID_POINTS)
    least = np.inf
    for direction in directions * np.where(X.std(0) > 0, X.std(0), 1):
        for spacing in (1e-3, 1e-2, 1e-1, 1):
            line = steps[:, None] * spacing * direction
            # Fejér's window is itself positive definite, so cutting the line off adds no false alarm.
            windowed = np.asarray(gram(kernel, line, line[:1]))[:, 0] * (1 - steps / GRID_POINTS)
            least = min(least, _relative_minimum(np.fft.hfft(windowed, 2 * GRID_POINTS)))
    return least
