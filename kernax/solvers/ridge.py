"""Kernel ridge: (K + alpha/w)·a + b = y, with Σa = 0 if there is an intercept b.

With S = diag(√w) and a = S·x this is (SKS + alpha)·x = S·y, which is symmetric and allows zero
weights. The intercept is removed by projecting out the direction √w.
"""

import enum
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from kernax._runtime.arrays import Array, bucket, count_rows, namespace, on_host, pad, ratio
from kernax._runtime.compiling import compiled, is_traced
from kernax._runtime.pytree import PyTree
from kernax.linalg.cg import ConjugateGradients
from kernax.linalg.cholesky import Cholesky
from kernax.linalg.factor import Inverse, PseudoInverse, apply, apply_transpose, shifted_inverse
from kernax.linalg.low_rank import pivoted_cholesky
from kernax.matrices.matrix import KernelMatrix, rounding
from kernax.matrices.products import product
from kernax.matrices.source import Source
from kernax.matrices.stored import store, stored_bytes
from kernax.solvers.driver import Progress, Settings, Solution, run
from kernax.solvers.spread import varying_share

# Up to here, factoring the whole matrix is as quick as iterating.
DIRECT_ROWS = 2304
# A factorisation holds about this many matrices at once.
DIRECT_COPIES = 5
# LAPACK's eigendecomposition takes minutes beyond this.
SPECTRAL_ROWS = 9216
# This keeps predictions within about 3e-4 of y's spread from those of a direct solve.
DEFAULT_TOL = 1e-5
MAX_ITER = 2000
MAX_REFINEMENTS = 6


class Method(enum.Enum):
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
        scale = pad(xp.sqrt(weights), count_rows(matrix.X))[:, None]
        return cls(matrix, scale, alpha, scale * fit_intercept / xp.sqrt(xp.maximum(weights.sum(), 1e-30)))

    def project(self, V: Array) -> Array:
        return V - self.constant.astype(V.dtype) * (self.constant * V).sum(0).astype(V.dtype)

    def __call__(self, x: Array) -> Array:
        return self.project(self.scale * self.matrix.product(self.scale * self.project(x))) + self.alpha * x


class Woodbury(PyTree):
    """(FᵀF + shift)⁻¹ for a wide F, from `inner` = (FFᵀ + shift)⁻¹."""

    factor: Array
    inner: Inverse
    shift: Array

    def __call__(self, V: Array) -> Array:
        return (V - apply_transpose(self.factor, self.inner(apply(self.factor, V)))) / self.shift


@compiled("method", "rank", "many_alphas")
def precondition(system: RidgeSystem, method: Method, rank: int, many_alphas: bool) -> Inverse | Woodbury:
    matrix = system.matrix
    if method is not Method.LOW_RANK:
        return _invert_whole(system, method)
    factor = pivoted_cholesky(matrix, system.scale[:, 0], rank, system.alpha.min() / 2).factor
    factor -= (factor @ system.constant.astype(factor.dtype)) * system.constant.T.astype(factor.dtype)
    inner = (factor @ factor.T).astype(system.scale.dtype)
    # Woodbury's formula cancels down to the shift, which must therefore stay above rounding.
    shift = jnp.maximum(system.alpha, 4 * jnp.finfo(factor.dtype).eps * jnp.diag(inner).max())
    shift = jnp.where(shift > 0, shift, 1)
    return Woodbury(factor, shifted_inverse(inner, shift, many_alphas), shift)


def _invert_whole(system: RidgeSystem, method: Method) -> Inverse:
    matrix, index = system.matrix, system.matrix.rows.index
    scale, constant = system.scale[:, 0], system.constant[:, 0]
    # Projecting changes SKS by rank two. Any value along the projected-out direction will do, but not zero.
    image = scale * matrix.product(system.scale * system.constant)[:, 0]
    change = image - (constant @ image + jnp.abs(scale**2 * matrix.diagonal(index)).max()) / 2 * constant

    def block(rows: Array, columns: Array) -> Array:
        values = scale[rows, None] * matrix.block(index[rows], index[columns]) * scale[columns]
        return values - constant[rows, None] * change[columns] - change[rows, None] * constant[columns]

    if method is Method.SPECTRAL:
        return PseudoInverse.of(block(*[jnp.arange(len(index))] * 2), system.alpha)
    return Cholesky.from_blocks(
        lambda rows, columns: block(rows, columns) + system.alpha * (rows[:, None] == columns),
        len(index),
        matrix.n_rows,
    )


def low_rank_size(matrix: KernelMatrix, budget: int) -> int:
    """Building the factor costs rows × rank², and this rank makes that a few dozen products' worth."""
    length = count_rows(matrix.X)
    affordable = budget // (4 * length * matrix.dtype.itemsize)
    return max(min(max(length // 16, 576), 2304, affordable, length // 2) // 36, 1) * 36


def solve_ridge(
    source: Source,
    y: Array,
    weights: Array,
    alpha: Array,
    settings: Settings,
    init: Array | None = None,
) -> Solution:
    """Fit each column of y to a residual of `tol` times its spread. `alpha` has one entry, or one each."""
    fit_intercept, tol, max_iter, progress = settings
    best, tol = None, tol or DEFAULT_TOL
    share = varying_share(y, weights, fit_intercept)
    for matrix, method, limit in _attempts(source, y.shape[1], len(alpha) > 1):
        system = RidgeSystem.of(matrix, weights, alpha, fit_intercept)
        free = source.budget - (stored_bytes(matrix) if matrix.is_stored else 0)
        preconditioner = precondition(system, method, low_rank_size(matrix, free), len(alpha) > 1)
        jax.block_until_ready(preconditioner)  # unlike fetching a result, this wait notices Ctrl-C
        start = pad(0 * y if init is None else init, len(system.scale))
        limit = min(limit, max_iter or limit)
        padded = pad(y, len(start))
        solution = _refine(source, system, preconditioner, padded, start, share, tol, limit, progress)
        if is_traced(solution):
            return solution._replace(coef=solution.coef[: len(y)])
        # A pseudo-inverse gives the least-squares fit, which is the answer even if it leaves a residual.
        if method is Method.SPECTRAL and solution.n_iter:
            solution = solution._replace(converged=np.isfinite(solution.gap))
        if best is None or solution.converged or not solution.gap >= best.gap:
            best = solution
        if best.converged or solution.n_iter == max_iter or progress.is_late:
            break
    assert best is not None
    return best._replace(coef=best.coef[: len(y)])


def _attempts(
    source: Source, n_targets: int, many_alphas: bool
) -> Iterator[tuple[KernelMatrix, Method, int]]:
    """Ways to solve the system, each with its iteration limit, from the quickest to the surest."""
    n, traced = source.size, source.is_traced
    can_factor = DIRECT_COPIES * 8 * bucket(n) ** 2 <= source.budget
    # An iteration costs about 60 + targets multiply-adds an entry, and a factorisation n / 3.
    break_even = n // (3 * (30 + n_targets))
    if not can_factor or (n > DIRECT_ROWS and (break_even > 10 or traced)):
        limit = 2 * break_even if can_factor and not traced else MAX_ITER
        for matrix in source.matrices(tol=0.01):
            yield matrix if traced else store(matrix, int(0.6 * source.budget)), Method.LOW_RANK, limit
            if can_factor:
                break
    if can_factor:
        matrix = source.matrix(source.widest_dtype)
        if not many_alphas:
            yield matrix, Method.CHOLESKY, 10
        if many_alphas or n <= SPECTRAL_ROWS:
            yield matrix, Method.SPECTRAL, 1


def _refine(
    source: Source,
    system: RidgeSystem,
    preconditioner: Inverse | Woodbury,
    y: Array,
    coef: Array,
    share: Array,
    tol: float,
    max_iter: int,
    progress: Progress,
) -> Solution:
    """Iterate on the fast matrix, then correct against a fresh residual from the most precise one."""
    xp, fast = namespace(y, coef, system), system.matrix
    precise = fast if fast.dtype == source.widest_dtype else source.matrix(source.widest_dtype)
    reference = share * xp.linalg.norm(system.project(system.scale * y), axis=0)
    fitted = on_host(product(precise, coef)) if source.is_traced or coef.any() else 0 * y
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
            fitted = fitted + on_host(product(fast, change))
        else:
            fitted = on_host(product(precise, coef))
        residual, intercept, objective, gap = on_host(_assess(system, y, coef, fitted, reference))
        if source.is_traced or progress.is_late or gap <= tol or n_iter >= max_iter or not gap < last_gap / 2:
            break
    return Solution(coef, intercept, objective, gap, n_iter, gap <= tol, False)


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
