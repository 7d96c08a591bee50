"""Ridge with the linear kernel and fewer features than rows, solved in feature space."""

import jax.numpy as jnp
import numpy as np

from kernax._arrays import Array, count_rows, on_host, pad
from kernax._compile import compiled, is_traced
from kernax.matrices.source import Source
from kernax.solvers.cg import ratio
from kernax.solvers.driver import Settings, Solution
from kernax.solvers.factor import shifted_inverse
from kernax.solvers.ridge import DEFAULT_TOL, RidgeSystem


def solve_linear_ridge(
    source: Source, y: Array, weights: Array, alpha: Array, settings: Settings
) -> tuple[Solution, Array]:
    """The solution with one coefficient for each feature, and the same model's dual coefficients."""
    system = RidgeSystem.of(source.matrix(source.widest_dtype), weights, alpha, settings.fit_intercept)
    padded, tol = pad(y, count_rows(system.matrix.X)), settings.tol or DEFAULT_TOL
    spectral = len(alpha) > 1 or not (is_traced(alpha) or np.all(alpha > 0))
    solution, dual_coef = on_host(_solve(system, padded, tol, spectral))
    if not (is_traced(solution) or solution.converged):
        solution, dual_coef = on_host(_solve(system, padded, tol, True))
    return solution, dual_coef[: len(y)]


@compiled("spectral")
def _solve(system: RidgeSystem, y: Array, tol: Array, spectral: bool) -> tuple[Solution, Array]:
    X, alpha = system.matrix.fetch(system.matrix.rows.index).astype(y.dtype), system.alpha
    design, target = system.project(system.scale * X), system.project(system.scale * y)
    inverse, moments = shifted_inverse(design.T @ design, alpha, spectral), design.T @ target
    coef = inverse(moments)
    # The normal equations square the condition number, and one correction wins that back.
    coef += inverse(design.T @ (target - design @ coef) - alpha * coef)
    misfit = target - design @ coef
    residual = jnp.linalg.norm(design.T @ misfit - alpha * coef, axis=0)
    gap = jnp.where(jnp.isfinite(residual), ratio(residual, jnp.linalg.norm(moments, axis=0)), jnp.inf).max()
    share = ratio(system.constant * system.scale, jnp.sum(system.constant * system.scale))
    intercept = jnp.sum(share * y, 0) - jnp.sum(share * X, 0) @ coef
    objective = jnp.sum(coef**2) / 2 + ratio(jnp.sum(misfit**2, 0), 2 * alpha).sum()
    dual_coef = system.scale * jnp.where(alpha > 0, ratio(misfit, alpha), design @ inverse(coef))
    return Solution(coef, intercept, objective, gap, 1, gap <= tol, False), dual_coef
