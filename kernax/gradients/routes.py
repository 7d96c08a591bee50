"""The linear solve, by the method that suits each way of holding a model."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from kernax._runtime.arrays import FLOAT64, Array, namespace, on_host, pad, ratio, take
from kernax._runtime.compiling import compiled
from kernax.bases.basis import Centers, Features
from kernax.bases.nystrom import is_definite, nystrom_features
from kernax.gradients.adjoint import Adjoint, solve_adjoint
from kernax.kernels import Linear
from kernax.losses import JointLoss, Squared
from kernax.matrices.matrix import KernelMatrix, Selection
from kernax.matrices.products import product
from kernax.matrices.source import Source
from kernax.solvers.driver import Progress, Settings
from kernax.solvers.hessian import Hessian
from kernax.solvers.newton import HessianRoot
from kernax.solvers.ridge import DIRECT_ROWS, solve_ridge
from kernax.training.basis import arrange_centers
from kernax.training.task import Task


class Cotangent(NamedTuple):
    coef: Array
    intercept: Array
    objective: Array


class Weights(NamedTuple):
    score_adjoint: Array
    pull_adjoint: Array
    coef: Array
    """The response of the centres' coefficients. It is None if they are the rows' own."""
    converged: Array


def find_weights(
    task: Task,
    precise: KernelMatrix,
    quick: KernelMatrix,
    root: HessianRoot,
    cotangent: Cotangent,
    nearest_adjoint: Array,
    is_exact: bool,
    fit_intercept: bool,
    tol: float,
) -> Weights:
    """`precise` and `quick` are the task's matrix in two precisions, and `nearest_adjoint` is added to `score_adjoint`."""
    if task.centers is None and not task.is_linear:
        return _on_rows(
            task, task.source, precise, quick, root, cotangent, nearest_adjoint, fit_intercept, tol
        )
    if is_exact and type(task.loss) is not Squared:
        return _on_features(task, root, cotangent, nearest_adjoint, fit_intercept, tol)
    return _on_basis(task, quick, root, cotangent, fit_intercept, tol)


def _on_rows(
    task: Task,
    source: Source,
    precise: KernelMatrix,
    quick: KernelMatrix,
    root: HessianRoot,
    cotangent: Cotangent,
    nearest_adjoint: Array,
    fit_intercept: bool,
    tol: float,
) -> Weights:
    coef_bar = pad(cotangent.coef, len(root.scale))
    is_ridge = (
        not source.is_traced and root.scale.shape[1] == 1 and np.count_nonzero(root.scale) > DIRECT_ROWS
    )
    if is_ridge and root.scale.max() ** 2 < 1e6:
        score_adjoint, shift, converged = _as_ridge(
            source, quick, root.scale**2, coef_bar, cotangent.intercept, fit_intercept, tol
        )
    else:
        is_joint = isinstance(task.loss, JointLoss)
        score_adjoint, shift, converged = solve_adjoint(
            precise, root, coef_bar, cotangent.intercept, fit_intercept, is_joint, tol, source.budget
        )
    score_adjoint = score_adjoint + nearest_adjoint
    return Weights(
        score_adjoint,
        on_host(_pull_adjoint(precise if not is_ridge else quick, root, coef_bar - shift, score_adjoint)),
        None,
        converged,
    )


@compiled()
def _pull_adjoint(matrix: KernelMatrix, root: HessianRoot, target: Array, score_adjoint: Array) -> Array:
    nonzero = Selection.where(score_adjoint.any(1), len(score_adjoint))
    pull_adjoint = target - matrix.product(score_adjoint[nonzero.index], columns=nonzero)
    # On a stiff row that is a small difference of large numbers, and is known without subtracting.
    return jnp.where((root.scale > 0) & (root.v == 0), ratio(score_adjoint, root.scale**2), pull_adjoint)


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
    free, score_adjoint = np.flatnonzero(stiffness), stiffness / stiffness.sum() * intercept_bar
    targets = (coef_bar - on_host(product(matrix, score_adjoint)) - intercept_bar / stiffness.sum())[free]
    # It takes too few iterations to repay storing the matrix.
    source = dataclasses.replace(source, budget=min(source.budget, max(4 * len(free) ** 2, 2**28)))
    settings, stiffest = Settings(fit_intercept, max(tol, 1e-7), None, Progress(False)), stiffness.max()
    found = solve_ridge(
        source.select(free), targets, stiffness[free, 0] / stiffest, np.array([1 / stiffest]), settings
    )
    score_adjoint[free] += found.coef
    return Adjoint(score_adjoint, found.intercept, found.converged)


def _on_features(
    task: Task,
    root: HessianRoot,
    cotangent: Cotangent,
    nearest_adjoint: Array,
    fit_intercept: bool,
    tol: float,
) -> Weights:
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
        nearest_adjoint,
        fit_intercept,
        tol,
    )
    return found._replace(coef=whitener.T @ (weights_bar - features.T @ found.score_adjoint[: source.size]))


def _on_basis(
    task: Task, quick: KernelMatrix, root: HessianRoot, cotangent: Cotangent, fit_intercept: bool, tol: float
) -> Weights:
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
    score_adjoint, pull_adjoint, coef = on_host(_decode(hessian, state.solution))
    return Weights(
        score_adjoint, pull_adjoint, take(coef, np.argsort(order)), on_host(state.status.gap) <= 10 * tol
    )


@compiled()
def _encode(hessian: Hessian, coef_bar: Array, intercept_bar: Array) -> Array:
    return hessian.preconditioner.encode(hessian.basis.project(coef_bar), intercept_bar)


@compiled()
def _decode(hessian: Hessian, x: Array) -> tuple[Array, Array, Array]:
    weights, shift = hessian.preconditioner.decode(x)
    coef = hessian.basis.coefficients(weights)
    pull_adjoint = hessian.basis.matrix.product(coef) + shift
    return hessian.root(hessian.root.transposed(pull_adjoint)), pull_adjoint, coef
