"""Kernel ridge for many alphas at once, from one eigendecomposition."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from scipy.linalg import eigh

from kernax._arrays import Array, chunks, on_host, pad
from kernax._compile import compiled

# The choice among alphas needs few digits, so its products are in float32 where that is this accurate.
ALLOWED_ERROR = 1e-3


class Spectrum:
    """The ridge system for every alpha: its dual coefficients are basis·diag(1/(values + alpha))·basisᵀ·y."""

    def __init__(self, K: np.ndarray, weights: np.ndarray, fit_intercept: bool) -> None:
        self.weights, self.share = weights, fit_intercept * weights / weights.sum()
        self.means, scale = K @ self.share, np.sqrt(weights)[:, None]
        centred = K - self.means - (self.means - self.share @ self.means)[:, None]
        if not np.isfinite(centred).all():
            raise ValueError("Kernel values overflowed. Scale X (for example with StandardScaler).")
        self.values, vectors = eigh(
            scale * centred * scale.T, driver="evd", overwrite_a=True, check_finite=False
        )
        self.basis = scale * vectors
        self.basis -= self.share[:, None] * self.basis.sum(0)

    def gains(self, alphas: np.ndarray) -> np.ndarray:
        """Directions that rounding has swamped are left out, as in a pseudo-inverse."""
        shifted = self.values[:, None] + alphas
        return np.divide(
            1, shifted, where=np.abs(shifted) > 1e-14 * np.abs(self.values).max(), out=0 * shifted
        )

    def solve(self, y: np.ndarray, index: np.ndarray, alphas: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The coefficients and intercepts for `y[index]`, with an alpha for each column."""
        coef, offsets = np.empty((len(index), y.shape[1])), np.empty(y.shape[1])
        for alpha in np.unique(alphas):
            columns, scaled = np.flatnonzero(alphas == alpha), self.basis * self.gains(alpha[None]).T
            own = y.take(columns, axis=1)[index]
            offsets[columns] = self.share @ own
            coef[:, columns] = np.linalg.multi_dot([scaled, self.basis.T, own - offsets[columns]])
        return coef, offsets - self.means @ coef

    def left_out_errors(self, y: np.ndarray, index: np.ndarray, alphas: np.ndarray) -> np.ndarray:
        gains = self.gains(alphas)
        diagonals = self.basis**2 @ gains  # of the inverse, so negative for some indefinite kernels
        scales = np.divide(1, diagonals, where=diagonals != 0, out=0 * diagonals)
        return self.errors(self.basis, gains, scales, y, index, None, self.weights)

    def errors(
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
            found.append(on_host(_squared_errors(*fixed, *parts))[:, : len(unit)] * unit**2)
        return np.hstack(found)


def fold_errors(
    K: np.ndarray,
    whole: Spectrum,
    y: np.ndarray,
    index: np.ndarray,
    train: np.ndarray,
    held_out: np.ndarray,
    alphas: np.ndarray,
) -> np.ndarray:
    fold = Spectrum(K[np.ix_(train, train)], whole.weights[train], whole.share.any())
    left, scales = (K[np.ix_(held_out, train)] - fold.means) @ fold.basis, np.ones((1, len(alphas)))
    return fold.errors(
        left, fold.gains(alphas), scales, y, index[train], index[held_out], whole.weights[held_out]
    )


@compiled()
def _squared_errors(
    left: Array, gains: Array, scales: Array, right: Array, share: Array, known: Array, wanted: Array
) -> Array:
    moments = right @ known
    return lax.map(
        lambda own: share @ (wanted - (own[1][:, None] * left * own[0]) @ moments) ** 2, (gains, scales)
    )
