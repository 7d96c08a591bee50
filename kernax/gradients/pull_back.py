"""The loss's response at the optimum, and the sum whose derivatives are the gradients."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from kernax._runtime.arrays import (
    FLOAT64,
    Array,
    Rows,
    count_rows,
    is_float,
    namespace,
    on_host,
    pad,
    ratio,
    take,
)
from kernax._runtime.compiling import compiled
from kernax.bases.basis import Features
from kernax.gradients.routes import AdjointProblem, Adjoints, Cotangent, solve_adjoints
from kernax.kernels import Kernel
from kernax.linalg.curvature import HessianRoot
from kernax.losses import JointLoss, Loss, Squared
from kernax.matrices.matrix import KernelMatrix, Selection
from kernax.training.plan import BasisKind
from kernax.training.result import Fit

# Stochastic steps leave rows near a kink, not on it, so kinks are rounded over this share of a residual.
SMOOTHING = 0.15
# A hard margin is a soft one with this C.
LARGEST_C = 1e18


class Gradients(NamedTuple):
    """`rows` are in the task's order. They and `centers` are None unless they were asked for."""

    kernel: Kernel
    loss: Loss
    rows: Rows
    centers: Rows
    y: Array
    weights: Array
    C: Array


class _Optimum(NamedTuple):
    """Everything here is padded like the matrix."""

    loss: Loss
    y: Array
    weights: Array
    C: Array
    scores: Array
    pull: Array
    width: Array


def pull_back(fit: Fit, cotangent: Cotangent, dtype: np.dtype, wants_rows: bool) -> Gradients:
    """The gradients of ⟨cotangent, solution⟩, accurate to suit `dtype`. A trace gets NaN for an error."""
    task, plan, solution = fit.task.with_dense_targets(), fit.plan, fit.solution
    is_linear, fit_intercept = plan.basis == BasisKind.FEATURES, task.options.fit_intercept
    if is_linear:
        task = task._replace(source=task.source.centred(fit_intercept))
        origin = task.source.shift
        solution = solution.with_origin_at(origin)
        cotangent = cotangent._replace(coef=cotangent.coef - origin[:, None] * cotangent.intercept)
    source, is_fine = task.source, dtype == FLOAT64
    precise = source.matrix(source.widest_dtype, task.centers)
    # Only the linear solve magnifies rounding, so the sums around it can be as coarse as predictions are.
    is_coarse = not (is_fine or source.is_traced or is_linear)
    quick = precise.astype(source.dtype_for(solution.coef, 1e-3 * np.std(task.y))) if is_coarse else precise
    quick = Features.of(quick).matrix if is_linear else quick
    length, coef = quick.height, pad(solution.coef, count_rows(quick.Z))
    data = (
        pad(task.y, length),
        pad(task.weights, length)[:, None],
        namespace(task.C).minimum(task.C, LARGEST_C),
    )
    dual = None if solution.dual is None else pad(solution.dual, length)
    optimum, root, nearest_rows = on_host(
        _linearize(quick, task.loss, *data, coef, solution.intercept, dual, plan.is_exact)
    )

    tol = 1e-8 if is_fine else 1e-4
    cotangent = cotangent._replace(intercept=fit_intercept * cotangent.intercept)
    # With no free row, the intercept lies midway between the two rows nearest to being free.
    nearest_adjoint = nearest_rows * cotangent.intercept
    cotangent = cotangent._replace(intercept=cotangent.intercept - nearest_adjoint.sum(0))
    found = solve_adjoints(AdjointProblem(task, precise, quick, root, cotangent, nearest_adjoint, tol), plan)
    if not (source.is_traced or found.converged):
        raise FloatingPointError(
            "The linear system behind this gradient is singular or overflowed, so there is no gradient. "
            "Check model.converged, scale X and y, lower C, or use a positive definite kernel."
        )
    if found.coef is not None:
        found = found._replace(coef=pad(found.coef, len(coef)))
    kernel, rows, centers, (loss, y, weights, C) = on_host(
        _differentiate(quick, optimum, coef, found, cotangent.objective, is_linear, wants_rows)
    )
    rows = jax.tree.map(lambda leaf: leaf[: source.size], rows)
    centers = None if task.centers is None else take(centers, np.arange(len(task.centers)))
    kernel = source.kernel if is_linear else kernel
    return Gradients(kernel, loss, rows, centers, y[: source.size], weights[: source.size, 0], C)


@compiled("is_exact")
def _linearize(
    matrix: KernelMatrix,
    loss: Loss,
    y: Array,
    weights: Array,
    C: Array,
    coef: Array,
    intercept: Array,
    dual: Array,
    is_exact: bool,
) -> tuple[_Optimum, HessianRoot, Array]:
    y, in_use = y[matrix.rows.index], Selection.where(coef.any(1), len(coef))
    scores = matrix.product(coef[in_use.index], columns=in_use) + intercept
    scores = jnp.where(matrix.rows.mask[:, None], scores, y)
    return linearize_at(loss, y, weights, C, scores, dual, matrix.magnitude(matrix.rows.index), is_exact)


def linearize_at(
    loss: Loss,
    y: Array,
    weights: Array,
    C: Array,
    scores: Array,
    dual: Array,
    magnitude: Array,
    is_exact: bool,
) -> tuple[_Optimum, HessianRoot, Array]:
    """The optimum, the loss's Hessian there and, where no row is free, the rows that set the intercept."""
    cost = C * weights
    pull = (
        loss.pull(y, scores) if dual is None else jnp.where(cost > 0, ratio(dual, cost), loss.pull(y, scores))
    )
    sizes = loss.pool(jnp.abs(pull))
    typical_pull = ratio(jnp.sum(cost * sizes**2, 0), jnp.sum(cost * sizes, 0))
    typical_residual = ratio(jnp.sum(cost * loss.per_problem(y, scores), 0), jnp.sum(cost * sizes, 0))
    # With no loss left to measure, the scores' own spread sets the scale.
    typical_residual = jnp.maximum(typical_residual, 1e-2 * jnp.std(scores, where=cost > 0) + 1e-12)
    width = None if is_exact else (SMOOTHING * typical_residual, jnp.where(typical_pull > 0, typical_pull, 1))
    response = loss.linearize(y, scores, pull, width)

    # A kink is taken to be this stiff, which also shares a gradient evenly between repeated rows.
    size = magnitude if is_exact else 0
    n_kinks = jnp.sum(jnp.isinf(response.curvature) & (cost > 0), axis=0).max()
    rounding = jnp.clip(n_kinks**0.5, 4, 100).astype(y.dtype) * jnp.finfo(y.dtype).eps
    stiffest = 1 / (jnp.maximum(rounding, 1e-11) * size)
    stiffness = jnp.where(cost > 0, jnp.minimum(cost * jnp.maximum(response.curvature, 0), stiffest), 0)
    nearest_rows = jnp.zeros_like(y)
    if not isinstance(loss, JointLoss):
        slack = jnp.where(cost > 0, response.aim - scores, jnp.nan)
        for side in slack >= 0, slack < 0:
            nearest = jnp.argmin(jnp.where(side, jnp.abs(slack), jnp.inf), axis=0)
            nearest_rows += side & (jnp.arange(len(y))[:, None] == nearest)
        nearest_rows = ratio(nearest_rows, nearest_rows.sum(0)) * ~stiffness.any(0)
    if width is not None:
        stiffness, nearest_rows = stiffness + nearest_rows * cost * width[1] / width[0], 0 * nearest_rows
    root = HessianRoot(jnp.sqrt(stiffness), response.v)
    root = jax.tree.map(lambda leaf: leaf[:, :1], root) if type(loss) is Squared else root
    return _Optimum(loss, y, weights, C, scores, pull, width), root, nearest_rows


@compiled("is_linear", "wants_rows")
def _differentiate(
    matrix: KernelMatrix,
    optimum: _Optimum,
    coef: Array,
    found: Adjoints,
    objective_bar: Array,
    is_linear: bool,
    wants_rows: bool,
) -> tuple:
    is_real = matrix.rows.mask[:, None]
    score_adjoint, pull_adjoint, dual_coef = (
        is_real * found.score_adjoint,
        is_real * found.pull_adjoint,
        optimum.C * optimum.weights * optimum.pull,
    )

    def through_loss(loss: Loss, y: Array, weights: Array, C: Array) -> Array:
        response = loss.linearize(y, optimum.scores, optimum.pull, optimum.width)
        held = jnp.sum(pull_adjoint * response.pull, 1, keepdims=True) + objective_bar * response.value.sum(
            1, keepdims=True
        )
        return jnp.sum(C * weights * held) + jnp.sum(score_adjoint * response.aim)

    def through_kernel(kernel: Kernel, X: Rows, Z: Rows) -> Array:
        own = matrix.replace(kernel=kernel, X=X, Z=X if found.coef is None else Z)
        on_scores = -score_adjoint - objective_bar * dual_coef
        if found.coef is None:
            return _pairing(own, on_scores + objective_bar * coef / 2, coef)
        total = _pairing(own, jnp.hstack([on_scores, dual_coef]), jnp.hstack([coef, found.coef]))
        return (
            total
            if is_linear
            else total + _pairing(own.between_columns(), coef, objective_bar * coef / 2 - found.coef)
        )

    derive = functools.partial(jax.grad, allow_int=True)
    kernel, rows, centers = derive(through_kernel, (0, 1, 2))(matrix.kernel, matrix.X, matrix.Z)
    rest = derive(through_loss, (0, 1, 2, 3))(optimum.loss, optimum.y, optimum.weights, optimum.C)
    return jax.tree.map(
        lambda leaf: jnp.where(found.converged, leaf, jnp.nan) if is_float(leaf) else jnp.zeros(leaf.shape),
        (kernel, *((rows, centers) if wants_rows else (None, None)), rest),
    )


def _pairing(matrix: KernelMatrix, left: Array, right: Array) -> Array:
    """The trace of leftᵀ·K·right, over only the rows of each that are not zero."""
    rows, columns = (Selection.where(side.any(1), len(side)) for side in (left, right))
    values = matrix.product(right[columns.index], rows, columns)
    return jnp.sum(jnp.where(rows.mask[:, None], left[rows.index] * values, 0))
