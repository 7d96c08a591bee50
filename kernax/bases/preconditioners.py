"""Inverse Hessians of ½‖f‖² + ½ Σ_i stiffness_i·f(x_i)², in f's weights and its intercept together."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular

from kernax._runtime.arrays import Array, fixed_noise, ratio
from kernax._runtime.pytree import PyTree
from kernax.linalg.cholesky import jittered_inverse_cholesky
from kernax.linalg.factor import Arrowhead, apply, apply_transpose
from kernax.linalg.low_rank import pivoted_cholesky
from kernax.linalg.triangular import times_own_transpose
from kernax.matrices.matrix import KernelMatrix

# Enough random projections to estimate a row's leverage to within about 40%.
N_PROBES = 13


class Preconditioner(PyTree):
    root: Arrowhead
    """R such that RᵀR is the inverse Hessian, on the intercept and then the features."""
    mean: Array
    """The weights of the rows' mean feature vector."""
    probes: Array
    """Coefficients whose values on a row give its `leverage`."""

    def leverage(self, rows: Array, probed: Array) -> Array:
        """φᵀH⁻¹φ for each row's features φ: how far a unit push on the row moves its own value."""
        raise NotImplementedError

    def encode(self, gradient: Array, intercept_gradient: Array) -> Array:
        """The gradient in well-scaled coordinates, for the optimiser."""
        raise NotImplementedError

    def decode(self, update: Array) -> tuple[Array, Array]:
        """The change in weights and intercept. After `encode`, this completes H⁻¹."""
        raise NotImplementedError

    def coordinates(self, weights: Array, intercept: Array) -> Array:
        """The reverse of `decode`: a function as the optimiser's parameters."""
        raise NotImplementedError

    def unit(self, objective: Array, dual_size: Array) -> Array:
        """The size of a typical encoded coordinate, given the objective and a row's typical dual_size."""
        raise NotImplementedError


class Sampled(Preconditioner):
    """For explicit features: the Hessian of a sample of the rows, as in Falkon."""

    probe_intercepts: Array

    @classmethod
    def of(cls, root: Arrowhead, mean: Array, coefficients_of: Callable[[Array], Array]) -> "Sampled":
        probes = root.transposed(fixed_noise(root.size, N_PROBES).astype(mean.dtype) / N_PROBES**0.5)
        return cls(root, mean, coefficients_of(probes[1:]), probes[0])

    def leverage(self, rows: Array, probed: Array) -> Array:
        return jnp.sum((probed + self.probe_intercepts) ** 2, axis=1)

    def encode(self, gradient: Array, intercept_gradient: Array) -> Array:
        return self.root(jnp.vstack([intercept_gradient, gradient]))

    def decode(self, update: Array) -> tuple[Array, Array]:
        change = self.root.transposed(update)
        return change[1:], change[0]

    def coordinates(self, weights: Array, intercept: Array) -> Array:
        stacked, (corner, block_rows) = jnp.vstack([intercept, weights]), self.root
        if block_rows is not None:
            return self.root.solve_transposed(stacked)
        # Without an intercept, the first row is zero.
        lower = corner.astype(stacked.dtype) + jnp.diag(jnp.diag(corner) == 0)
        return solve_triangular(lower, stacked, trans="T", lower=True)

    def unit(self, objective: Array, dual_size: Array) -> Array:
        return jnp.sqrt(objective / self.root.size)


class Spectral(Preconditioner):
    """For one coefficient a row: a low-rank Hessian flattens the top of the spectrum, as in EigenPro."""

    factor: Array
    """Approximate features × rows, multiplied by `scale`."""
    scale: Array
    """The square root of the stiffness."""
    leverages: Array

    @classmethod
    def build(cls, matrix: KernelMatrix, stiffness: Array, fit_intercept: Array, rank: int) -> "Spectral":
        scale = jnp.sqrt(stiffness)
        # The penalty's own curvature is 1, so directions well below that need no help.
        factor, remainder = pivoted_cholesky(matrix, scale, rank, negligible=0.2)
        root, _ = Moments.of(ratio(factor, scale.astype(factor.dtype)), stiffness).inverse_root(fit_intercept)
        in_span = jnp.sum((root[:, 1:] @ factor + root[:, :1] * scale.astype(root.dtype)) ** 2, axis=0)
        mean = stiffness[:, None] / stiffness.sum()
        return cls(
            Arrowhead(root), mean, mean[:, :0], factor, scale[:, None], ratio(in_span + remainder, stiffness)
        )

    def leverage(self, rows: Array, probed: Array) -> Array:
        return self.leverages[rows]

    def encode(self, gradient: Array, intercept_gradient: Array) -> Array:
        # With an intercept the weights sum to zero, so its gradient is the sum of theirs.
        return gradient

    def decode(self, update: Array) -> tuple[Array, Array]:
        in_span = jnp.vstack([update.sum(0), apply(self.factor, ratio(update, self.scale))])
        change = self.root.transposed(self.root(in_span))
        absorbed = self.scale * (apply_transpose(self.factor, change[1:]) + self.scale * change[0])
        return update - absorbed, change[0]

    def coordinates(self, weights: Array, intercept: Array) -> Array:
        values = apply_transpose(self.factor, apply(self.factor, ratio(weights, self.scale)))
        return weights + self.scale * (values + self.scale * intercept)

    def unit(self, objective: Array, dual_size: Array) -> Array:
        return dual_size


class Moments(NamedTuple):
    """Sums over rows, weighted by stiffness, of 1, of the features, and of their outer products."""

    total: Array
    first: Array
    second: Array

    @classmethod
    def of(cls, features: Array, stiffness: Array) -> "Moments":
        """For a features × rows array."""
        scale = jnp.sqrt(stiffness).astype(features.dtype)
        scaled = features * scale
        return cls(stiffness.sum(), scaled @ scale, times_own_transpose(scaled))

    def inverse_root(self, fit_intercept: Array) -> tuple[Array, Array]:
        """The root of the inverse Hessian, and the rows' mean."""
        edge, corner, dtype = fit_intercept * self.first, fit_intercept * self.total, self.second.dtype
        hessian = jnp.block([[corner, edge], [edge[:, None], self.second]]).astype(self.total.dtype)
        penalty = jnp.ones(len(hessian), hessian.dtype).at[0].set(1 - fit_intercept)
        rounding = 8 * jnp.finfo(dtype).eps * jnp.diag(hessian)
        root, _ = jittered_inverse_cholesky(hessian + jnp.diag(penalty), rounding)
        return root.at[0].multiply(fit_intercept).astype(dtype), ratio(self.first[:, None], self.total)


def importance_sample(stiffness: Array, size: int, odds: Array | None = None) -> tuple[Array, Array]:
    """Up to `size` rows drawn by `odds`, or else by stiffness, and the stiffness that each stands for."""
    size, odds = min(size, len(stiffness)), stiffness if odds is None else odds
    chance = jnp.zeros_like(stiffness)
    for _ in range(3):  # rows that are certain to be drawn leave their excess to the others
        is_certain = chance >= 1
        rate = ratio(size - is_certain.sum(), jnp.sum(odds * ~is_certain))
        chance = jnp.where(is_certain, 1, jnp.minimum(rate * odds, 1))
    # The rows are shuffled, so evenly spaced marks make a random sample.
    cumulative, marks = jnp.cumsum(chance), jnp.arange(size, dtype=chance.dtype) + 0.5
    sample = jnp.searchsorted(cumulative, jnp.minimum(marks, cumulative[-1]))
    return sample, jnp.where(marks < cumulative[-1], ratio(stiffness, chance)[sample], 0)
