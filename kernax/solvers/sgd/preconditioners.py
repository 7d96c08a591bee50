"""Inverse Hessians of ½‖f‖² + ½ Σ_i stiffness_i·f(x_i)², in f's weights and its intercept together."""

from collections.abc import Callable

import jax.numpy as jnp

from kernax._arrays import Array, fixed_noise
from kernax._pytree import PyTree
from kernax.matrices.matrix import KernelMatrix
from kernax.solvers.cg import ratio
from kernax.solvers.factor import apply, apply_transpose, inverse_cholesky
from kernax.solvers.low_rank import pivoted_cholesky

# Enough random projections to estimate a row's leverage to within about 40%.
N_PROBES = 13


class Preconditioner(PyTree):
    root: Array
    """R such that RᵀR is the inverse Hessian, on the features and then the intercept."""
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

    def unit(self, objective: Array, force: Array) -> Array:
        """The size of a typical encoded coordinate, given the objective and a row's typical force."""
        raise NotImplementedError


class Sampled(Preconditioner):
    """For explicit features: the Hessian of a sample of the rows, as in Falkon."""

    probe_intercepts: Array

    @classmethod
    def build(
        cls,
        features_of: Callable[[Array], Array],
        coefficients_of: Callable[[Array], Array],
        stiffness: Array,
        fit_intercept: Array,
        sample_size: int,
        n_centers: int = 0,
    ) -> "Sampled":
        sample, stands_for = _importance_sample(stiffness, min(sample_size, len(stiffness)))
        if n_centers:
            # A sample misses some centres' neighbourhoods altogether. The centres, which are the first
            # rows unless the user chose them, fill those in. At full weight they would stiffen too much.
            sample = jnp.concatenate([sample, jnp.arange(n_centers)])
            stands_for = jnp.concatenate(
                [stands_for, stiffness[:n_centers] * jnp.sum(stiffness > 0) / n_centers / 5]
            )
        features = features_of(sample)
        root = _inverse_root(
            features * jnp.sqrt(stands_for).astype(features.dtype), stands_for, fit_intercept
        )
        noise = fixed_noise(len(root), N_PROBES).astype(stiffness.dtype) / N_PROBES**0.5
        mean = apply(features, stands_for[:, None] / stands_for.sum())
        probes = apply_transpose(root, noise)
        return cls(root, mean, coefficients_of(probes[:-1]), probes[-1])

    def leverage(self, rows: Array, probed: Array) -> Array:
        return jnp.sum((probed + self.probe_intercepts) ** 2, axis=1)

    def encode(self, gradient: Array, intercept_gradient: Array) -> Array:
        return apply(self.root, jnp.vstack([gradient, intercept_gradient]))

    def decode(self, update: Array) -> tuple[Array, Array]:
        change = apply_transpose(self.root, update)
        return change[:-1], change[-1]

    def unit(self, objective: Array, force: Array) -> Array:
        return jnp.sqrt(objective / len(self.root))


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
        root = _inverse_root(factor, stiffness, fit_intercept)
        in_span = jnp.sum((root[:, :-1] @ factor + root[:, -1:] * scale.astype(root.dtype)) ** 2, axis=0)
        mean = stiffness[:, None] / stiffness.sum()
        return cls(root, mean, mean[:, :0], factor, scale[:, None], ratio(in_span + remainder, stiffness))

    def leverage(self, rows: Array, probed: Array) -> Array:
        return self.leverages[rows]

    def encode(self, gradient: Array, intercept_gradient: Array) -> Array:
        # With an intercept the weights sum to zero, so its gradient is the sum of theirs.
        return gradient

    def decode(self, update: Array) -> tuple[Array, Array]:
        in_span = jnp.vstack([apply(self.factor, ratio(update, self.scale)), update.sum(0)])
        change = apply_transpose(self.root, apply(self.root, in_span))
        absorbed = self.scale * (apply_transpose(self.factor, change[:-1]) + self.scale * change[-1])
        return update - absorbed, change[-1]

    def unit(self, objective: Array, force: Array) -> Array:
        return force


def _inverse_root(scaled_features: Array, stiffness: Array, fit_intercept: Array) -> Array:
    """`scaled_features` is features × rows, already multiplied by the square root of `stiffness`."""
    constant = (fit_intercept * jnp.sqrt(stiffness)).astype(scaled_features.dtype)
    mixed = scaled_features @ constant
    hessian = jnp.block([[scaled_features @ scaled_features.T, mixed[:, None]], [mixed, constant @ constant]])
    hessian = hessian.astype(stiffness.dtype)
    penalty = jnp.ones(len(hessian), hessian.dtype).at[-1].set(1 - fit_intercept)
    rounding = 8 * jnp.finfo(scaled_features.dtype).eps * jnp.diag(hessian)
    root = inverse_cholesky(hessian + jnp.diag(penalty + rounding))
    return root.at[-1].multiply(fit_intercept).astype(scaled_features.dtype)


def _importance_sample(stiffness: Array, size: int) -> tuple[Array, Array]:
    """Rows drawn in proportion to stiffness, and the stiffness that each stands for."""
    chance = jnp.zeros_like(stiffness)
    for _ in range(3):  # rows that are certain to be drawn leave their excess to the others
        is_certain = chance >= 1
        rate = ratio(size - is_certain.sum(), jnp.sum(stiffness * ~is_certain))
        chance = jnp.where(is_certain, 1, jnp.minimum(rate * stiffness, 1))
    # The rows are shuffled, so evenly spaced marks make a random sample.
    reach, marks = jnp.cumsum(chance), jnp.arange(size, dtype=chance.dtype) + 0.5
    sample = jnp.searchsorted(reach, jnp.minimum(marks, reach[-1]))
    return sample, jnp.where(marks < reach[-1], ratio(stiffness, chance)[sample], 0)
