"""Newton's method for smooth losses, with each step solved by conjugate gradients.

At the optimum a = cost·pull(f). With the loss's Hessian written SSᵀ and r = cost·pull − a, the step is
r − S·x, where (I + SᵀKS)·x = SᵀK·r. The intercept takes a proximal step, which adds a constant to K.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from kernax._runtime.arrays import Array, on_host, pad, ratio
from kernax._runtime.compiling import compiled, is_traced
from kernax._runtime.progress import Status
from kernax._runtime.pytree import PyTree
from kernax.kernels import Linear
from kernax.linalg.cg import ConjugateGradients
from kernax.linalg.curvature import HessianRoot
from kernax.linalg.factor import Inverse, apply, apply_transpose, shifted_inverse
from kernax.linalg.low_rank import pivoted_cholesky
from kernax.losses import Loss
from kernax.matrices.matrix import KernelMatrix, rounding
from kernax.matrices.products import symmetric_product
from kernax.solvers.driver import Settings, Solution, repeat, run_inner

MAX_STEPS = 200
# From this many rows, the first steps are worth taking on the preconditioner's low-rank kernel, to this gap.
MANY_ROWS, ROUGH_TOL = 9216, 0.03


class System(PyTree):
    matrix: Any
    """A `KernelMatrix`. It is left out of a program's results, which would copy it."""
    root: HessianRoot
    constant: Array

    def __call__(self, x: Array) -> Array:
        return self.root.system(self.matrix, x, self.constant)


class LowRankInverse(PyTree):
    """The inverse of `System` with factorᵀ·factor for its matrix, by Woodbury's formula."""

    factor: Any
    """Like `System`'s matrix, it is left out of a program's results."""
    lengths: Array
    """What to multiply its rows by."""
    root: HessianRoot
    inner: Inverse

    def __call__(self, x: Array) -> Array:
        moments = self.lengths * apply(self.factor, self.root(x))
        solved = self.lengths * self.inner(moments.reshape(-1, 1)).reshape(moments.shape)
        return x - self.root.transposed(apply_transpose(self.factor, solved))


class Iterate(NamedTuple):
    coef: Array
    values: Array
    """K·coef."""
    intercept: Array
    objective: Array
    gap: Array
    gain: Array
    """What the last step took off the objective, or 0 if there is no more to gain."""
    n_iter: Array


class SmoothRisk(PyTree):
    matrix: KernelMatrix
    loss: Loss
    y: Array
    cost: Array
    fit_intercept: Array

    def objective(self, coef: Array, values: Array, intercept: Array) -> Array:
        return jnp.sum(coef * values) / 2 + jnp.sum(
            self.cost * self.loss.per_problem(self.y, values + intercept)
        )


def solve_newton(
    matrix: KernelMatrix,
    loss: Loss,
    y: Array,
    cost: Array,
    rank: int,
    settings: Settings,
    init: Solution | None,
) -> Solution:
    """Stop when the duality gap is below tol² of the objective, which puts f within about tol."""
    length, tol, max_iter = matrix.height, settings.tol, settings.max_iter or MAX_STEPS
    problem = SmoothRisk(
        matrix, loss, pad(y, length), pad(cost, length)[:, None], np.array(settings.fit_intercept, y.dtype)
    )
    factor = _factor(matrix, problem.cost, rank)
    coef, intercept = (
        (0 * y, 0 * y[0]) if init is None else (init.coef, settings.fit_intercept * init.intercept)
    )
    coef = pad(coef, length)
    if init is None and len(y) > MANY_ROWS and not is_traced(problem) and type(matrix) is KernelMatrix:
        rough = problem.replace(matrix=_low_rank(matrix, factor))
        quiet = settings._replace(tol=ROUGH_TOL, max_iter=MAX_STEPS)
        coef, _, intercept, *_ = _minimize(rough, factor, coef, intercept, quiet)
    end = _minimize(problem, factor, coef, intercept, settings)
    is_stuck = ~(end.gap <= tol) & (end.n_iter < max_iter)
    return Solution(
        end.coef[: len(y)], end.intercept, end.objective, end.gap, end.n_iter, end.gap <= tol, is_stuck
    )


def _minimize(
    problem: SmoothRisk, factor: Array, coef: Array, intercept: Array, settings: Settings
) -> Iterate:
    matrix, max_iter, unknown = problem.matrix, settings.max_iter or MAX_STEPS, np.array(np.inf, coef.dtype)

    def advance(iterate: Iterate) -> Iterate:
        iterate, shortfall, rhs, solver = _linearize(problem, factor, iterate, settings.tol)
        if is_traced(iterate) or on_host(iterate.gain) > 0:
            solver = solver.replace(
                system=solver.system.replace(matrix=matrix),
                preconditioner=solver.preconditioner.replace(factor=factor),
            )
            x = run_inner(solver, solver.start(on_host(rhs)), settings.progress).solution
            iterate = _line_search(problem, iterate, shortfall, solver.system, x)
        else:
            iterate = iterate._replace(n_iter=np.int32(on_host(iterate.n_iter) + 1))
        iterate = on_host(iterate)
        if not is_traced(iterate):
            settings.progress.report(Status(iterate.gap, iterate.n_iter, False))
        return iterate

    def is_done(iterate: Iterate) -> Array:
        return (iterate.n_iter >= max_iter) | ~(iterate.gain > 0)

    values = on_host(symmetric_product(matrix, coef)) if is_traced(problem, coef) or coef.any() else coef
    start = Iterate(coef, values, intercept, unknown, unknown, unknown, np.int32(0))
    return repeat(advance, start, is_done, settings.progress, problem)


@compiled()
def _low_rank(matrix: KernelMatrix, factor: Array) -> KernelMatrix:
    features = factor[:-1].T
    return matrix.replace(kernel=Linear(), X=features, Z=features)


@compiled("rank")
def _factor(matrix: KernelMatrix, cost: Array, rank: int) -> Array:
    """The last row is for the intercept."""
    scale = jnp.sqrt(cost[:, 0]).astype(matrix.dtype)
    factor = ratio(pivoted_cholesky(matrix, scale, rank, negligible=1.0).factor, scale)
    return jnp.vstack([factor, jnp.ones_like(scale)])


def _invert(factor: Array, root: HessianRoot, constant: Array) -> LowRankInverse:
    scale, v = (part.astype(factor.dtype) for part in (root.scale, root.v))
    n_columns = v.shape[1]
    separate = jax.lax.map(lambda column: (factor * column**2) @ factor.T, scale.T)
    # Rounding must not make the difference of the two parts indefinite.
    separate *= 1 + 8 * jnp.finfo(factor.dtype).eps * jnp.eye(len(factor), dtype=factor.dtype)
    inner = jnp.einsum("cab,cd->acbd", separate, jnp.eye(n_columns)).reshape(len(factor) * n_columns, -1)
    if n_columns > 1:
        coupled = (factor[:, None] * (scale * v).T).reshape(-1, len(v))
        inner -= coupled @ coupled.T
    lengths = jnp.ones((len(factor), 1), constant.dtype).at[-1].set(jnp.sqrt(constant))
    each = jnp.repeat(lengths, n_columns)
    inverse = shifted_inverse(each[:, None] * inner * each, 1.0, spectral=False)
    return LowRankInverse(None, lengths, root, inverse)


@compiled()
def _linearize(
    problem: SmoothRisk, factor: Array, iterate: Iterate, tol: Array
) -> tuple[Iterate, Array, Array, ConjugateGradients]:
    matrix, loss, cost, coef = problem.matrix, problem.loss, problem.cost, iterate.coef
    values = iterate.values * matrix.rows.mask[:, None]
    scores, objective = values + iterate.intercept, problem.objective(coef, values, iterate.intercept)
    dual_coef, (curvature, v) = cost * loss.pull(problem.y, scores), loss.curvature(problem.y, scores)
    root, shortfall = HessianRoot(jnp.sqrt(cost * jnp.maximum(curvature, 0)), v), dual_coef - coef
    image = matrix.symmetric_product(shortfall)
    curvatures, diagonal = root.scale**2 * (1 - v**2), jnp.abs(matrix.diagonal(matrix.rows.index))
    stiffness, trace = curvatures.sum(0), diagonal @ curvatures
    # The kernel's terms can make up for a change of intercept, which leaves it at least this curvature.
    intercept_excess = ratio(dual_coef.sum(0) ** 2 * (1 + trace), stiffness).sum()
    excess = jnp.abs(jnp.sum(shortfall * image)) + problem.fit_intercept * intercept_excess
    gap = jnp.sqrt(jnp.where(excess == 0, 0, excess / 2 / objective))
    # Rounding in the scores adds this much to the gap, and no step can remove it.
    magnified = stiffness + diagonal @ root.scale**4
    noise = jnp.sqrt(ratio(rounding(matrix.entry_error, coef) ** 2 @ magnified, 2 * objective))

    constant = problem.fit_intercept * ratio(1e3 + trace.mean(), stiffness.mean())
    # A residual ρ costs the step at most ½‖ρ‖² of its gain. All columns form one system.
    reference = jnp.sqrt(jnp.minimum(jnp.minimum(objective, excess), iterate.gain))
    # But it leaves ρᵀSᵀKSρ in the next gap, so a stiffer problem needs a closer solve.
    closeness = 0.1 / jnp.sqrt(100 + trace.sum())
    is_over = gap <= jnp.maximum(tol, noise)
    limit = jnp.where(is_over, 1, 1000)
    system, inverse = System(None, root, constant), _invert(factor, root, constant)
    solver = ConjugateGradients(system, inverse, reference, closeness, limit, is_joint=True)
    rhs = root.transposed(image + constant * dual_coef.sum(0))
    iterate = iterate._replace(
        objective=objective, gap=jnp.maximum(gap, noise), gain=jnp.where(is_over, 0, iterate.gain)
    )
    return iterate, shortfall, rhs, solver


@compiled()
def _line_search(
    problem: SmoothRisk, iterate: Iterate, shortfall: Array, system: System, x: Array
) -> Iterate:
    change = shortfall - system.root(x)
    moves = (
        change,
        problem.matrix.symmetric_product(change),
        system.constant * (iterate.coef + change).sum(0),
    )

    def at_length(length: Array) -> tuple[Array, ...]:
        starts = (iterate.coef, iterate.values, iterate.intercept)
        return tuple(start + length * move for start, move in zip(starts, moves, strict=True))

    lengths = jnp.append(0.5 ** jnp.arange(16, dtype=x.dtype), 0)
    objectives = jnp.nan_to_num(
        jax.lax.map(lambda length: problem.objective(*at_length(length)), lengths), nan=jnp.inf
    )
    # Near the optimum the gain is lost in rounding, and the full step is the one to trust.
    noise = 16 * jnp.finfo(x.dtype).eps * iterate.objective
    best = jnp.where(iterate.gain == 0, -1, jnp.argmax(objectives <= objectives.min() + noise))
    coef, values, intercept = at_length(lengths[best])
    gain = jnp.where(lengths[best] > 0, jnp.maximum(iterate.objective - objectives[best], noise), 0)
    return Iterate(coef, values, intercept, objectives[best], iterate.gap, gain, iterate.n_iter + 1)
