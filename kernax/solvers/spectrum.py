"""Kernel ridge for many alphas at once, from one eigendecomposition."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kernax._runtime.arrays import Array, chunks, on_host, pad
from kernax._runtime.compiling import compiled
from kernax._runtime.interruptible import interruptible
from kernax.solvers.linear_ridge import whiten_design

# The choice among alphas needs few digits, so its products are in float32 where that is this accurate.
ALLOWED_ERROR = 1e-3


class Spectrum:
    """The ridge system for every alpha: its dual coefficients are basis·diag(1/(values + alpha))·basisᵀ·y.

    `table` is the kernel matrix of all the rows, and the system is that of those in `train`.
    """

    values: np.ndarray
    noise: float
    """Values below this are rounding."""

    def __init__(
        self, table: np.ndarray, train: np.ndarray, weights: np.ndarray, fit_intercept: bool
    ) -> None:
        if not np.isfinite(table).all():
            raise ValueError("Kernel values overflowed. Scale X (for example with StandardScaler).")
        self.table, self.train, self.all_weights = table, train, weights
        self.weights = weights[train]
        self.share, scale = fit_intercept * self.weights / self.weights.sum(), np.sqrt(self.weights)[:, None]
        self.basis = scale * interruptible(lambda: self._decompose(scale))
        self.basis -= self.share[:, None] * self.basis.sum(0)

    def _decompose(self, scale: np.ndarray) -> np.ndarray:
        """Set the eigenvalues of the centred and weighted matrix, and return its eigenvectors."""
        K = self.table[np.ix_(self.train, self.train)]
        self.means = K @ self.share
        K -= self.means
        K -= (self.means - self.share @ self.means)[:, None]
        K *= scale
        K *= scale.T
        self.values, vectors = np.linalg.eigh(K)
        self.noise = 1e-14 * np.abs(self.values).max()
        return vectors

    def _across(self, held_out: np.ndarray) -> np.ndarray:
        """The centred kernel values of other rows, times the basis."""
        return (self.table[np.ix_(held_out, self.train)] - self.means) @ self.basis

    def gains(self, alphas: np.ndarray) -> np.ndarray:
        """Directions that rounding has swamped are left out, as in a pseudo-inverse."""
        shifted = self.values[:, None] + alphas
        return np.divide(1, shifted, where=np.abs(shifted) > self.noise, out=0 * shifted)

    def solve(self, y: np.ndarray, index: np.ndarray, alphas: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The coefficients and intercepts for `y[index]`, with an alpha for each column."""
        coef, offsets = np.empty((len(index), y.shape[1])), np.empty(y.shape[1])
        for alpha in np.unique(alphas):
            columns, scaled = np.flatnonzero(alphas == alpha), self.basis * self.gains(alpha[None]).T
            own = y.take(columns, axis=1)[index]
            offsets[columns] = self.share @ own
            factors = [scaled, self.basis.T, own - offsets[columns]]
            coef[:, columns] = interruptible(functools.partial(np.linalg.multi_dot, factors))
        return coef, offsets - self.means @ coef

    def left_out_errors(self, y: np.ndarray, index: np.ndarray, alphas: np.ndarray) -> np.ndarray:
        return self._errors(
            self.basis, self.gains(alphas), self._scales(alphas), y, index, None, self.weights
        )

    def left_out_residuals(self, dual_coef: np.ndarray, alphas: np.ndarray) -> np.ndarray:
        """With an alpha for each column."""
        distinct, places = np.unique(alphas, return_inverse=True)
        return dual_coef * self._scales(distinct)[:, places]

    def _scales(self, alphas: np.ndarray) -> np.ndarray:
        """What turns a row's dual coefficient into its residual when it is left out."""
        diagonals = self.basis**2 @ self.gains(
            alphas
        )  # of the inverse, so negative for some indefinite kernels
        return np.divide(1, diagonals, where=diagonals != 0, out=0 * diagonals)

    def fold_errors(
        self, y: np.ndarray, index: np.ndarray, train: np.ndarray, held_out: np.ndarray, alphas: np.ndarray
    ) -> np.ndarray:
        """The errors on the rows `held_out` of a fit to the rows `train`."""
        fold = type(self)(self.table, train, self.all_weights, self.share.any())
        left = interruptible(lambda: fold._across(held_out))
        gains, scales = fold.gains(alphas), np.ones((1, len(alphas)))
        return fold._errors(left, gains, scales, y, index[train], index[held_out], self.all_weights[held_out])

    def _errors(
        self,
        left: np.ndarray,
        gains: np.ndarray,
        scales: np.ndarray,
        y: np.ndarray,
        train: np.ndarray,
        held_out: np.ndarray | None,
        weights: np.ndarray,
    ) -> np.ndarray:
        """For each alpha and target, the mean square of y[held_out] − scales·(left·gains·basisᵀ·y[train])."""
        magnification = max(
            np.linalg.norm(left * gain * scale[:, None], axis=1).max()
            for gain, scale in zip(gains.T, scales.T, strict=True)
        )
        dtype = np.float32 if 1e-6 * magnification < ALLOWED_ERROR else np.float64
        fixed = [
            jnp.asarray(part, dtype)
            for part in (left, gains.T, scales.T, self.basis.T.copy(), weights / weights.sum())
        ]
        found, width = [], min(y.shape[1], 2048)
        for columns in chunks(y.shape[1], 1, width):
            known = y[train, columns]
            offset = self.share @ known
            # Each target is brought to unit size, so that float32 has the range for it.
            unit = np.maximum(np.abs(known - offset).max(0), np.finfo(float).tiny ** 0.25)
            wanted = np.zeros((1, len(unit))) if held_out is None else y[held_out, columns] - offset
            parts = (pad((part / unit).astype(dtype).T, width).T for part in (known - offset, wanted))
            errors = jax.block_until_ready(_squared_errors(*fixed, *parts))  # this wait notices Ctrl-C
            found.append(on_host(errors)[:, : len(unit)] * unit**2)
        return np.hstack(found)


class LinearSpectrum(Spectrum):
    """The same with features for its `table`. Forming their kernel matrix would lose the small ones.

    It serves to choose alphas. Dual coefficients cannot hold such a model, so `solve` does not apply.
    """

    noise = 0.0

    def _decompose(self, scale: np.ndarray) -> np.ndarray:
        X = self.table[self.train]
        self.means = self.share @ X
        design = scale * (X - self.means)
        weight_vectors, lengths = whiten_design(design, np.linalg.norm(scale * X, axis=0))
        fitted = design @ weight_vectors
        is_signal = np.linalg.norm(fitted, axis=0) > 0.5
        vectors, upper = np.linalg.qr(fitted[:, is_signal], mode="complete")
        # A length is known only to within rounding of the longest. No penalty bears on one so short.
        values = 1 / np.maximum(lengths[is_signal], 1e-32 * lengths.max())
        self.values = pad(values, len(X))
        self.loadings = weight_vectors[:, is_signal] * values * np.sign(np.diag(upper))
        return vectors

    def _across(self, held_out: np.ndarray) -> np.ndarray:
        return pad(((self.table[held_out] - self.means) @ self.loadings).T, len(self.values)).T


@compiled()
def _squared_errors(
    left: Array, gains: Array, scales: Array, right: Array, share: Array, known: Array, wanted: Array
) -> Array:
    moments = right @ known
    return lax.map(
        lambda own: share @ (wanted - (own[1][:, None] * left * own[0]) @ moments) ** 2, (gains, scales)
    )
