"""Ridge with the linear kernel, solved in feature space, where columns may be in any units."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.linalg import qr

from kernax._runtime.arrays import Array, count_rows, namespace, on_host, pad, ratio
from kernax._runtime.compiling import compiled, is_traced
from kernax._runtime.interruptible import interruptible
from kernax.kernels import Linear
from kernax.linalg.cholesky import inverse_cholesky
from kernax.linalg.factor import PseudoInverse
from kernax.matrices.source import Source
from kernax.solvers.driver import Settings, Solution
from kernax.solvers.ridge import DEFAULT_TOL, RidgeSystem

# The normal equations are trusted while rounding changes their weakest direction by less than this share.
ALLOWED_ROUNDING = 1e-4
# Squares of columns this far apart cannot be added up in a kernel matrix without losing the smaller's digits.
MIXED_UNITS = 1e3
# The solve holds about this many arrays of features × features.
COPIES = 4


class Features(NamedTuple):
    """Rows with the same inner products as a source's, and no more columns than there are rows."""

    source: Source
    rotation: np.ndarray | None
    """Takes weights on these columns to weights on the caller's. It is None if they are the same."""


def ridge_features(source: Source) -> Features | None:
    """The features to solve ridge on, or None where the kernel matrix is the better way."""
    if type(source.kernel) is not Linear:
        return None
    n_features = source.rows.shape[1]
    if COPIES * 8 * min(n_features, source.size) * n_features > source.budget:
        return None
    if n_features < source.size:
        return Features(source, None)
    rows = on_host(source.rows)
    highest, lowest = rows.max(0), rows.min(0)
    sizes, ranges = np.maximum(highest, -lowest), np.sort((highest - lowest)[highest > lowest])
    # Only as many features as there are rows need to survive in the kernel matrix.
    if not len(ranges) or sizes.max() <= MIXED_UNITS * ranges[-source.size :][0]:
        return None
    # With pivoting, and the largest features first, Householder's method is accurate in every feature.
    order = np.argsort(-sizes)
    columns = rows[source.index].T[order].astype(float)
    rotation, upper, pivots = interruptible(lambda: qr(columns, mode="economic", pivoting=True))
    reduced = Source(Linear(), upper.T[np.argsort(pivots)], np.arange(source.size), source.budget)
    return Features(reduced, rotation[np.argsort(order)])


def solve_linear_ridge(
    features: Features, y: Array, weights: Array, alpha: Array, settings: Settings
) -> tuple[Solution, Array]:
    """The solution with one coefficient for each feature, and the same model's dual coefficients."""
    source, rotation = features
    system = RidgeSystem.of(source.matrix(source.widest_dtype), weights, alpha, settings.fit_intercept)
    padded, tol = pad(y, count_rows(system.matrix.X)), settings.tol or DEFAULT_TOL
    # A trace cannot try one method and then the other, so it takes the sure one.
    for is_orthogonal in [True] if source.is_traced else [False, True]:
        solution, dual_coef = on_host(jax.block_until_ready(_solve(system, padded, tol, is_orthogonal)))
        if is_traced(solution) or solution.converged:
            break
    coef = solution.coef if rotation is None else rotation @ solution.coef
    return solution._replace(coef=coef), dual_coef[: len(y)]


def whiten_design(design: Array, sizes: Array) -> tuple[Array, Array]:
    """Weight vectors as columns, at right angles, whose fitted values are orthonormal; and their lengths².

    Directions that only rounding keeps from zero get a vector of zeros. That is judged with each column
    divided by its size before centring, so that a large column does not drown the others.
    """
    xp, (n_rows, n_features), eps = namespace(design), design.shape, float(np.finfo(design.dtype).eps)
    sizes, noise = xp.where(sizes > 0, sizes, 1), 4 * eps * (n_rows + n_features) ** 0.5
    _, values, right = xp.linalg.svd(pad(xp.linalg.qr(design / sizes, mode="r"), n_features))
    is_signal = values > noise
    vectors = right.T * is_signal / xp.maximum(values, noise) / sizes[:, None]
    # Of all the weights with the same fitted values, the penalty prefers the shortest in the caller's units.
    null = xp.where(~is_signal & (xp.abs(right.T) > noise), right.T, 0) / sizes[:, None]
    return _at_right_angles(vectors - null @ (xp.linalg.pinv(null, rtol=eps**0.5) @ vectors))


def _at_right_angles(vectors: Array) -> tuple[Array, Array]:
    _, lengths, rotation = namespace(vectors).linalg.svd(vectors)
    return vectors @ rotation.T, lengths**2


def _design_of(system: RidgeSystem) -> tuple[Array, Array, Array]:
    """The weighted and centred rows, their mean, and each column's norm before centring."""
    X = system.matrix.fetch(system.matrix.rows.index).astype(system.scale.dtype)
    mean = jnp.sum(_shares(system) * X, 0)
    return system.scale * (X - mean), mean, jnp.linalg.norm(system.scale * X, axis=0)


def _shares(system: RidgeSystem) -> Array:
    """Each row's share of the weight, or zeros without an intercept."""
    return ratio(system.constant * system.scale, jnp.sum(system.constant * system.scale))


def _invert_normal_equations(design: Array, sizes: Array, alpha: Array) -> tuple[PseudoInverse, Array]:
    """(designᵀ·design + alpha)⁻¹, and whether squaring the condition number has left enough digits."""
    eps = jnp.finfo(design.dtype).eps
    gram = design.T @ design + alpha.min() * jnp.eye(len(sizes), dtype=design.dtype)
    vectors = inverse_cholesky(gram).T
    inflation = jnp.sum(vectors**2, axis=1) * (jnp.diag(gram) + eps * sizes**2)
    is_sound = jnp.all(eps * inflation < ALLOWED_ROUNDING)
    lengths = jnp.zeros_like(sizes)
    if len(alpha) > 1:
        vectors, lengths = _at_right_angles(jnp.where(is_sound, vectors, 0))
    return PseudoInverse(vectors.T, 1 / (1 + (alpha - alpha.min()) * lengths[:, None])), is_sound


@compiled("is_orthogonal")
def _solve(system: RidgeSystem, y: Array, tol: Array, is_orthogonal: bool) -> tuple[Solution, Array]:
    (design, mean, sizes), alpha = _design_of(system), system.alpha
    offset = jnp.sum(_shares(system) * y, 0)
    target = system.scale * (y - offset)
    if is_orthogonal:
        vectors, lengths = whiten_design(design, sizes)
        inverse, is_sound = PseudoInverse(vectors.T, 1 / (1 + alpha * lengths[:, None])), True
    else:
        inverse, is_sound = _invert_normal_equations(design, sizes, alpha)
    coef = inverse(design.T @ target)
    # Products with the design round more than its factors do, and one correction wins that back.
    coef += inverse(design.T @ (target - design @ coef) - alpha * coef)
    misfit = target - design @ coef
    # This is how far the next correction would move the fitted values, whatever the columns' units.
    remainder = jnp.sum(inverse.gains * (inverse.basis @ (design.T @ misfit - alpha * coef)) ** 2, axis=0)
    gaps = ratio(jnp.sqrt(remainder), jnp.linalg.norm(target, axis=0))
    gap = jnp.where(is_sound & jnp.isfinite(remainder), gaps, jnp.inf).max()
    objective = jnp.sum(coef**2) / 2 + ratio(jnp.sum(misfit**2, 0), 2 * alpha).sum()
    dual_coef = system.scale * jnp.where(alpha > 0, ratio(misfit, alpha), design @ inverse(coef))
    return Solution(coef, offset - mean @ coef, objective, gap, 1, gap <= tol, False), dual_coef
