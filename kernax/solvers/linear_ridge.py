"""Ridge with the linear kernel, solved in feature space, where columns may be in any units."""

import jax.numpy as jnp
import numpy as np
from scipy.linalg import qr

from kernax._runtime.arrays import Array, namespace, on_host, pad, ratio
from kernax._runtime.compiling import compiled, is_traced
from kernax._runtime.interruptible import interruptible
from kernax.kernels import Linear
from kernax.linalg.cholesky import inverse_cholesky
from kernax.linalg.factor import PseudoInverse
from kernax.matrices.source import Source
from kernax.solvers.driver import Settings, Solution
from kernax.solvers.ridge import RidgeSystem

# The normal equations are trusted while rounding changes their weakest direction by less than this share.
ALLOWED_ROUNDING = 1e-4
# Squares of columns this far apart cannot be added up in a kernel matrix without losing the smaller's digits.
MIXED_UNITS = 1e3
# The solve holds about this many arrays of features × features.
COPIES = 4


def needs_features(source: Source) -> bool:
    """Whether ridge on these rows is better solved for their features than from their kernel matrix."""
    n_features = source.rows.shape[1]
    if COPIES * 8 * min(n_features, source.size) * n_features > source.budget:
        return False
    if n_features < source.size:
        return True
    rows = on_host(source.rows)
    highest, lowest = rows.max(0), rows.min(0)
    ranges = np.sort((highest - lowest)[highest > lowest])
    # Only as many features as there are rows need to survive in the kernel matrix.
    return len(ranges) > 0 and np.maximum(highest, -lowest).max() > MIXED_UNITS * ranges[-source.size :][0]


def narrowed(source: Source) -> tuple[Source, np.ndarray | None]:
    """Rows with the same inner products and no more columns than rows, and the map back for weights."""
    if source.rows.shape[1] <= source.size:
        return source, None
    # With pivoting, and the largest features first, Householder's method is accurate in every feature.
    rows = on_host(source.rows)
    order = np.argsort(-np.abs(rows).max(0))
    columns = rows[source.index].T[order].astype(float)
    rotation, upper, pivots = interruptible(lambda: qr(columns, mode="economic", pivoting=True))
    reduced = Source(Linear(), upper.T[np.argsort(pivots)], np.arange(source.size), source.budget)
    return reduced, rotation[np.argsort(order)]


def solve_linear_ridge(
    source: Source, y: Array, weights: Array, alpha: Array, settings: Settings
) -> Solution:
    """The solution with one coefficient for each feature."""
    source, rotation = narrowed(source)
    system = RidgeSystem.of(source.matrix(source.widest_dtype), weights, alpha, settings.fit_intercept)
    padded = pad(y, system.matrix.height)
    # A trace cannot try one method and then the other, so it takes the sure one.
    for is_orthogonal in [True] if source.is_traced else [False, True]:
        solution = on_host(_solve(system, padded, settings.tol, is_orthogonal))
        if is_traced(solution) or solution.converged:
            break
    coef = solution.coef if rotation is None else rotation @ solution.coef
    return solution._replace(coef=coef, dual=solution.dual[: len(y)])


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
def _solve(system: RidgeSystem, y: Array, tol: Array, is_orthogonal: bool) -> Solution:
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
    return Solution(coef, offset - mean @ coef, objective, gap, 1, gap <= tol, False, dual_coef)
