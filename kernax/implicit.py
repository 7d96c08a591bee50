"""Gradients through a fit, from the conditions that hold at its optimum, whichever solver found it.

There, the model is f = Σ_i cost_i·pull_i·k(x_i, ·), projected on the centres, and the pulls cancel if it
has an intercept. Each loss says how its pulls respond to a small change (`Loss.linearize`). One linear
solve then turns the gradient with respect to the model into two weights for each row: `push`, on the
row's score, and `lean`, on its pull. What remains is to differentiate a sum with those weights.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from kernax._arrays import Array, Rows, count_rows, is_float, namespace, on_host, pad, take
from kernax._compile import compiled
from kernax.kernels import Kernel, Linear
from kernax.losses import JointLoss, Loss, Squared
from kernax.matrices.matrix import KernelMatrix, Selection
from kernax.matrices.products import product
from kernax.matrices.source import FLOAT64, Source
from kernax.solve import arrange_centers, centred
from kernax.solvers.adjoint import Adjoint, solve_adjoint
from kernax.solvers.bases import Centers, Features
from kernax.solvers.cg import ratio
from kernax.solvers.driver import Progress, Settings, Solution
from kernax.solvers.hessian import Hessian
from kernax.solvers.newton import Root
from kernax.solvers.nystrom import is_definite, nystrom_features
from kernax.solvers.ridge import DIRECT_ROWS, solve_ridge
from kernax.task import Task

# Stochastic steps leave rows near a kink, not on it, so kinks are rounded over this share of a typical residual.
SMOOTHING = 0.15
# A hard margin is a soft one with this C.
LARGEST_C = 1e18


class Cotangent(NamedTuple):
    coef: Array
    intercept: Array
    objective: Array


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


class _Weights(NamedTuple):
    push: Array
    lean: Array
    coef: Array
    """The response of the centres' coefficients. It is None if they are the rows' own."""
    converged: Array


def pull_back(
    task: Task,
    solution: Solution,
    cotangent: Cotangent,
    is_exact: bool,
    fit_intercept: bool,
    dtype: np.dtype,
    wants_rows: bool,
) -> Gradients:
    """The gradients of ⟨cotangent, solution⟩, accurate to suit `dtype`. They are NaN if a solve fails."""
    task, origin = centred(task._replace(y=namespace(task.y).asarray(task.y)), fit_intercept)
    if origin is not None:
        solution = solution._replace(intercept=solution.intercept + origin @ solution.coef)
        cotangent = cotangent._replace(coef=cotangent.coef - origin[:, None] * cotangent.intercept)
    source, is_fine = task.source, dtype == FLOAT64
    precise = source.matrix(source.widest_dtype, task.centers)
    # Only the linear solve magnifies rounding, so the sums around it can be as coarse as predictions are.
    is_coarse = not (is_fine or source.is_traced or task.is_linear)
    quick = precise.astype(source.dtype_for(solution.coef, 1e-3 * task.y.std())) if is_coarse else precise
    quick = Features.of(quick).matrix if task.is_linear else quick
    length, coef = count_rows(quick.X), pad(solution.coef, count_rows(quick.Z))
    data = (
        pad(task.y, length),
        pad(task.weights, length)[:, None],
        namespace(task.C).minimum(task.C, LARGEST_C),
    )
    dual = None if solution.dual is None else pad(solution.dual, length)
    optimum, root, lone_rows = on_host(
        _linearize(quick, task.loss, *data, coef, solution.intercept, dual, is_exact)
    )

    tol = 1e-8 if is_fine else 1e-4
    cotangent = cotangent._replace(intercept=fit_intercept * cotangent.intercept)
    # With no free row, the intercept lies midway between the two rows nearest to being free.
    lone_push = lone_rows * cotangent.intercept
    cotangent = cotangent._replace(intercept=cotangent.intercept - lone_push.sum(0))
    if task.centers is None and not task.is_linear:
        found = _on_rows(task, source, precise, quick, root, cotangent, lone_push, fit_intercept, tol)
    elif is_exact and type(task.loss) is not Squared:
        found = _on_features(task, root, cotangent, lone_push, fit_intercept, tol)
    else:
        found = _on_basis(task, quick, root, cotangent, fit_intercept, tol)
    if found.coef is not None:
        found = found._replace(coef=pad(found.coef, len(coef)))
    kernel, rows, centers, (loss, y, weights, C) = on_host(
        _differentiate(quick, optimum, coef, found, cotangent.objective, task.is_linear, wants_rows)
    )
    rows = jax.tree.map(lambda leaf: leaf[: source.size], rows)
    if task.centers is None:
        centers = None
    else:
        centers = jax.tree.map(lambda leaf: leaf[: len(task.centers)], centers)
    kernel = source.kernel if task.is_linear else kernel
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
) -> tuple[_Optimum, Root, Array]:
    y, cost, in_use = y[matrix.rows.index], C * weights, Selection.where(coef.any(1), len(coef))
    scores = matrix.product(coef[in_use.index], columns=in_use) + intercept
    scores = jnp.where(matrix.rows.mask[:, None], scores, y)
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
    size = jnp.abs(matrix.diagonal(matrix.rows.index[:72])).mean() if is_exact else 0
    stiffest = 1 / (jnp.maximum(100 * jnp.finfo(y.dtype).eps, 1e-11) * size)
    stiffness = jnp.where(cost > 0, jnp.minimum(cost * jnp.maximum(response.curvature, 0), stiffest), 0)
    lone_rows = jnp.zeros_like(y)
    if not isinstance(loss, JointLoss):
        slack = jnp.where(cost > 0, response.aim - scores, jnp.nan)
        for side in slack >= 0, slack < 0:
            nearest = jnp.argmin(jnp.where(side, jnp.abs(slack), jnp.inf), axis=0)
            lone_rows += side & (jnp.arange(len(y))[:, None] == nearest)
        lone_rows = ratio(lone_rows, lone_rows.sum(0)) * ~stiffness.any(0)
    if width is not None:
        stiffness, lone_rows = stiffness + lone_rows * cost * width[1] / width[0], 0 * lone_rows
    root = Root(jnp.sqrt(stiffness), response.v)
    root = jax.tree.map(lambda leaf: leaf[:, :1], root) if type(loss) is Squared else root
    return _Optimum(loss, y, weights, C, scores, pull, width), root, lone_rows


def _on_rows(
    task: Task,
    source: Source,
    precise: KernelMatrix,
    quick: KernelMatrix,
    root: Root,
    cotangent: Cotangent,
    lone_push: Array,
    fit_intercept: bool,
    tol: float,
) -> _Weights:
    coef_bar = pad(cotangent.coef, len(root.scale))
    is_ridge = (
        not source.is_traced and root.scale.shape[1] == 1 and np.count_nonzero(root.scale) > DIRECT_ROWS
    )
    if is_ridge and root.scale.max() ** 2 < 1e6:
        push, shift, converged = _as_ridge(
            source, quick, root.scale**2, coef_bar, cotangent.intercept, fit_intercept, tol
        )
    else:
        is_joint = isinstance(task.loss, JointLoss)
        push, shift, converged = solve_adjoint(
            precise, root, coef_bar, cotangent.intercept, fit_intercept, is_joint, tol, source.budget
        )
    push = push + lone_push
    return _Weights(
        push,
        on_host(_lean(precise if not is_ridge else quick, root, coef_bar - shift, push)),
        None,
        converged,
    )


@compiled()
def _lean(matrix: KernelMatrix, root: Root, target: Array, push: Array) -> Array:
    pushed = Selection.where(push.any(1), len(push))
    lean = target - matrix.product(push[pushed.index], columns=pushed)
    # On a stiff row that is a small difference of large numbers, and is known without subtracting.
    return jnp.where((root.scale > 0) & (root.v == 0), ratio(push, root.scale**2), lean)


def _as_ridge(
    source: Source,
    matrix: KernelMatrix,
    stiffness: Array,
    coef_bar: Array,
    intercept_bar: Array,
    fit_intercept: bool,
    tol: float,
) -> Adjoint:
    """With many rows of moderate stiffness, the system is that of kernel ridge, whose solver is quicker."""
    free, push = np.flatnonzero(stiffness), stiffness / stiffness.sum() * intercept_bar
    targets = (coef_bar - on_host(product(matrix, push)) - intercept_bar / stiffness.sum())[free]
    # It takes too few iterations to repay storing the matrix.
    source = dataclasses.replace(source, budget=min(source.budget, max(4 * len(free) ** 2, 2**28)))
    settings, stiffest = Settings(fit_intercept, max(tol, 1e-7), None, Progress(False)), stiffness.max()
    found = solve_ridge(
        source.select(free), targets, stiffness[free, 0] / stiffest, np.array([1 / stiffest]), settings
    )
    push[free] += found.coef
    return Adjoint(push, found.intercept, found.converged)


def _on_features(
    task: Task, root: Root, cotangent: Cotangent, lone_push: Array, fit_intercept: bool, tol: float
) -> _Weights:
    """As in the exact solver, a model on centres is one on all rows, with their features for a kernel."""
    source, xp = task.source, namespace(cotangent, root)
    if task.is_linear:
        features = on_host(take(source.rows, source.index)) - source.shift
        whitener = xp.eye(features.shape[1], dtype=features.dtype)
    else:
        features, whitener = nystrom_features(source, task.centers)
    linear = Source(Linear(), features, np.arange(source.size), source.budget, is_traced=source.is_traced)
    matrix, weights_bar = linear.matrix(source.widest_dtype), whitener @ cotangent.coef
    found = _on_rows(
        task,
        linear,
        matrix,
        matrix,
        root,
        cotangent._replace(coef=features @ weights_bar),
        lone_push,
        fit_intercept,
        tol,
    )
    return found._replace(coef=whitener.T @ (weights_bar - features.T @ found.push[: source.size]))


def _on_basis(
    task: Task, quick: KernelMatrix, root: Root, cotangent: Cotangent, fit_intercept: bool, tol: float
) -> _Weights:
    source, order = task.source, np.arange(len(cotangent.coef))
    if task.is_linear:
        basis: Any = Features(quick)
    else:
        order, block = arrange_centers(source, task.centers)
        basis = Centers.of(
            source.matrix(quick.dtype, take(task.centers, order)),
            source.widest_dtype,
            is_definite(source),
            block,
        )
    hessian = Hessian.of(basis, root, fit_intercept)
    rhs = _encode(hessian, pad(take(cotangent.coef, order), basis.size), cotangent.intercept)
    tol = max(tol, 1e-3 if quick.dtype != FLOAT64 else 1e-7)
    state = hessian.solve(rhs, tol, 1000, Progress(False), isinstance(task.loss, JointLoss))
    push, lean, coef = on_host(_decode(hessian, state.solution))
    return _Weights(push, lean, take(coef, np.argsort(order)), on_host(state.status.gap) <= 10 * tol)


@compiled()
def _encode(hessian: Hessian, coef_bar: Array, intercept_bar: Array) -> Array:
    return hessian.preconditioner.encode(hessian.basis.project(coef_bar), intercept_bar)


@compiled()
def _decode(hessian: Hessian, x: Array) -> tuple[Array, Array, Array]:
    weights, shift = hessian.preconditioner.decode(x)
    coef = hessian.basis.coefficients(weights)
    lean = hessian.basis.matrix.product(coef) + shift
    return hessian.root(hessian.root.transposed(lean)), lean, coef


@compiled("is_linear", "wants_rows")
def _differentiate(
    matrix: KernelMatrix,
    optimum: _Optimum,
    coef: Array,
    found: _Weights,
    objective_bar: Array,
    is_linear: bool,
    wants_rows: bool,
) -> tuple:
    is_real = matrix.rows.mask[:, None]
    push, lean, force = is_real * found.push, is_real * found.lean, optimum.C * optimum.weights * optimum.pull

    def through_loss(loss: Loss, y: Array, weights: Array, C: Array) -> Array:
        response = loss.linearize(y, optimum.scores, optimum.pull, optimum.width)
        held = jnp.sum(lean * response.pull, 1, keepdims=True) + objective_bar * response.value.sum(
            1, keepdims=True
        )
        return jnp.sum(C * weights * held) + jnp.sum(push * response.aim)

    def through_kernel(kernel: Kernel, X: Rows, Z: Rows) -> Array:
        own = matrix.replace(kernel=kernel, X=X, Z=X if found.coef is None else Z)
        on_scores = -push - objective_bar * force
        if found.coef is None:
            return _pairing(own, on_scores + objective_bar * coef / 2, coef)
        total = _pairing(own, jnp.hstack([on_scores, force]), jnp.hstack([coef, found.coef]))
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
