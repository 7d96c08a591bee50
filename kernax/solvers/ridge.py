"""Kernel ridge: (K + alpha/w)·a + b = y, with Σa = 0 if there is an intercept b.

With S = diag(√w) and a = S·x this is (SKS + alpha)·x = S·y, which is symmetric and allows zero
weights. The intercept is removed by projecting out the direction √w.
"""

import enum

import jax
import jax.numpy as jnp
import numpy as np

from kernax._runtime.arrays import Array, namespace, on_host, pad, ratio
from kernax._runtime.compiling import compiled, is_traced
from kernax._runtime.pytree import PyTree
from kernax.linalg.cg import ConjugateGradients
from kernax.linalg.cholesky import Cholesky
from kernax.linalg.factor import Inverse, PseudoInverse, apply, apply_transpose, shifted_inverse
from kernax.linalg.low_rank import pivoted_cholesky
from kernax.matrices.matrix import KernelMatrix, rounding
from kernax.matrices.products import symmetric_product
from kernax.matrices.source import Source
from kernax.solvers.driver import Settings, Solution, run
from kernax.solvers.spread import varying_share

MAX_ITER = 2000
MAX_REFINEMENTS = 6


class Factorization(enum.Enum):
    """What preconditions the iteration. The last two solve the system in one step."""

    LOW_RANK = enum.auto()
    CHOLESKY = enum.auto()
    SPECTRAL = enum.auto()


class RidgeSystem(PyTree):
    """x ↦ P·SKS·P·x + alpha·x, where P projects out `constant`."""

    matrix: KernelMatrix
    scale: Array
    alpha: Array
    constant: Array
    """√w as a unit vector, or zeros without an intercept."""

    @classmethod
    def of(cls, matrix: KernelMatrix, weights: Array, alpha: Array, fit_intercept: bool) -> "RidgeSystem":
        xp = namespace(weights)
        scale = pad(xp.sqrt(weights), matrix.height)[:, None]
        return cls(matrix, scale, alpha, scale * fit_intercept / xp.sqrt(xp.maximum(weights.sum(), 1e-30)))

    def project(self, V: Array) -> Array:
        return V - self.constant.astype(V.dtype) * (self.constant * V).sum(0).astype(V.dtype)

    def __call__(self, x: Array) -> Array:
        return (
            self.project(self.scale * self.matrix.symmetric_product(self.scale * self.project(x)))
            + self.alpha * x
        )


class Woodbury(PyTree):
    """(FᵀF + shift)⁻¹ for a wide F, from `inner` = (FFᵀ + shift)⁻¹."""

    factor: Array
    inner: Inverse
    shift: Array

    def __call__(self, V: Array) -> Array:
        return (V - apply_transpose(self.factor, self.inner(apply(self.factor, V)))) / self.shift


@compiled("method", "rank", "many_alphas")
def precondition(
    system: RidgeSystem, method: Factorization, rank: int, many_alphas: bool
) -> Inverse | Woodbury:
    matrix = system.matrix
    if method is not Factorization.LOW_RANK:
        return _invert_whole(system, method)
    factor = pivoted_cholesky(matrix, system.scale[:, 0], rank, system.alpha.min() / 2).factor
    factor -= (factor @ system.constant.astype(factor.dtype)) * system.constant.T.astype(factor.dtype)
    inner = (factor @ factor.T).astype(system.scale.dtype)
    # Woodbury's formula cancels down to the shift, which must therefore stay above rounding.
    shift = jnp.maximum(system.alpha, 4 * jnp.finfo(factor.dtype).eps * jnp.diag(inner).max())
    shift = jnp.where(shift > 0, shift, 1)
    return Woodbury(factor, shifted_inverse(inner, shift, many_alphas), shift)


def _invert_whole(system: RidgeSystem, method: Factorization) -> Inverse:
    matrix, index = system.matrix, system.matrix.rows.index
    scale, constant = system.scale[:, 0], system.constant[:, 0]
    # Projecting changes SKS by rank two. Any value along the projected-out direction will do, but not zero.
    image = scale * matrix.product(system.scale * system.constant)[:, 0]
    change = image - (constant @ image + jnp.abs(scale**2 * matrix.diagonal(index)).max()) / 2 * constant

    def block(rows: Array, columns: Array) -> Array:
        values = scale[rows, None] * matrix.block(index[rows], index[columns]) * scale[columns]
        return values - constant[rows, None] * change[columns] - change[rows, None] * constant[columns]

    if method is Factorization.SPECTRAL:
        return PseudoInverse.of(block(*[jnp.arange(len(index))] * 2), system.alpha)
    return Cholesky.from_blocks(
        lambda rows, columns: block(rows, columns) + system.alpha * (rows[:, None] == columns),
        len(index),
        matrix.n_rows,
    )


def solve_ridge(
    source: Source,
    matrix: KernelMatrix,
    y: Array,
    weights: Array,
    alpha: Array,
    method: Factorization,
    rank: int,
    settings: Settings,
    init: Array | None,
) -> Solution:
    """Fit each column of y to a residual of `tol` times its spread. `alpha` has one entry, or one each."""
    system = RidgeSystem.of(matrix, weights, alpha, settings.fit_intercept)
    preconditioner = precondition(system, method, rank, len(alpha) > 1)
    jax.block_until_ready(preconditioner)  # unlike fetching a result, this wait notices Ctrl-C
    start = pad(0 * y if init is None else init, matrix.height)
    share = varying_share(y, weights, settings.fit_intercept)
    solution = _refine(source, system, preconditioner, pad(y, matrix.height), start, share, settings)
    # A pseudo-inverse gives the least-squares fit, which is the answer even if it leaves a residual.
    if method is Factorization.SPECTRAL and not is_traced(solution) and solution.n_iter:
        solution = solution._replace(converged=np.isfinite(solution.gap))
    return solution._replace(coef=solution.coef[: len(y)])


def _refine(
    source: Source,
    system: RidgeSystem,
    preconditioner: Inverse | Woodbury,
    y: Array,
    coef: Array,
    share: Array,
    settings: Settings,
) -> Solution:
    """Iterate on the fast matrix, then correct against a fresh residual from the most precise one."""
    xp, fast = namespace(y, coef, system), system.matrix
    tol, max_iter, progress = settings.tol, settings.max_iter or MAX_ITER, settings.progress
    precise = fast if fast.dtype == source.widest_dtype else source.matrix(source.widest_dtype)
    reference = share * xp.linalg.norm(system.project(system.scale * y), axis=0)
    fitted = on_host(symmetric_product(precise, coef)) if source.is_traced or coef.any() else 0 * y
    residual, *_, gap = on_host(_assess(system, y, coef, fitted, reference))
    n_iter = 0
    for turn in range(MAX_REFINEMENTS):
        # float32 cannot take a residual down by much more than this in one go.
        aim = tol / 2 if precise is fast else max(0.8 * tol, 2e-4 * gap)
        if isinstance(preconditioner, Cholesky) and not (turn or source.is_traced):
            x, n_steps = on_host(_apply(preconditioner, residual)), 1
        else:
            # With fixed types, every turn runs the same program.
            limits = np.asarray(aim, y.dtype), np.int32(max_iter - n_iter)
            solver = ConjugateGradients(system, preconditioner, reference, *limits)
            x, *_, (_, n_steps, _) = on_host(run(solver, solver.start(residual), progress))
        change = system.scale * system.project(x)
        coef, n_iter, last_gap = coef + change, n_iter + n_steps, gap if turn else np.inf
        noise = rounding(fast.entry_error, change) * xp.linalg.norm(system.scale)
        if precise is not fast and np.all(noise < tol * reference):
            fitted = fitted + on_host(symmetric_product(fast, change))
        else:
            fitted = on_host(symmetric_product(precise, coef))
        residual, intercept, objective, gap = on_host(_assess(system, y, coef, fitted, reference))
        if (
            source.is_traced
            or progress.must_stop
            or gap <= tol
            or n_iter >= max_iter
            or not gap < last_gap / 2
        ):
            break
    return Solution(
        coef,
        intercept,
        objective,
        gap,
        n_iter,
        gap <= tol,
        ~(gap <= tol) & (n_iter < (settings.max_iter or np.inf)),
    )


@compiled()
def _apply(inverse: Inverse, V: Array) -> Array:
    return inverse(V)


@compiled()
def _assess(system: RidgeSystem, y: Array, coef: Array, fitted: Array, reference: Array) -> tuple[Array, ...]:
    """The residual, the intercept, the objective and the worst relative residual."""
    misfit = system.scale * (y - fitted)
    intercept = ratio(jnp.sum(system.constant * misfit, 0), jnp.sum(system.constant * system.scale))
    misfit = system.project(misfit)
    residual = misfit - system.alpha * ratio(coef, system.scale)
    objective = jnp.sum(coef * fitted) / 2 + ratio(jnp.sum(misfit**2, 0), 2 * system.alpha).sum()
    gaps = jnp.linalg.norm(residual, axis=0) / jnp.where(reference > 0, reference, 1)
    return residual, intercept, objective, gaps.max()
