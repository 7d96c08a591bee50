"""The linear solve, by the method that suits each way of holding a model."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from kernax._runtime.arrays import FLOAT64, Array, on_host, pad, ratio, take
from kernax._runtime.compiling import compiled
from kernax._runtime.progress import Progress
from kernax.bases.nystrom import as_features
from kernax.gradients.adjoint import Adjoint, solve_adjoint
from kernax.linalg.curvature import HessianRoot
from kernax.losses import JointLoss, Squared
from kernax.matrices.matrix import KernelMatrix, Selection
from kernax.matrices.products import product
from kernax.solvers.hessian import Hessian
from kernax.training.basis import arrange, basis_on
from kernax.training.choose import plan_exactly
from kernax.training.plan import BasisKind, Plan
from kernax.training.run import solve
from kernax.training.task import Options, Task


class Cotangent(NamedTuple):
    coef: Array
    intercept: Array
    objective: Array


class Adjoints(NamedTuple):
    """How the result responds to each row's score and to its pull."""

    score_adjoint: Array
    pull_adjoint: Array
    coef: Array
    """The response of the centres' coefficients. It is None if they are the rows' own."""
    converged: Array


class AdjointProblem(NamedTuple):
    task: Task
    precise: KernelMatrix
    quick: KernelMatrix
    """The task's matrix in two precisions."""
    root: HessianRoot
    cotangent: Cotangent
    nearest_adjoint: Array
    """A part of the scores' adjoint that is known already."""
    tol: float


def solve_adjoints(problem: AdjointProblem, plan: Plan) -> Adjoints:
    """Work in the basis in which the plan found the solution."""
    if plan.basis == BasisKind.ROWS:
        return _on_rows(problem)
    if plan.is_exact and not problem.task.is_least_squares:
        return _on_features(problem)
    return _on_basis(problem, plan)


def _on_rows(problem: AdjointProblem) -> Adjoints:
    task, matrix, _, root, cotangent, nearest_adjoint, tol = problem
    source, coef_bar = task.source, pad(cotangent.coef, len(root.scale))
    has_one_root = not source.is_traced and root.scale.shape[1] == 1
    has_many_free = has_one_root and np.count_nonzero(root.scale) > matrix.hardware.sizes.direct_rows
    if has_many_free and root.scale.max() ** 2 < 1e6:
        matrix, (adjoint, shift, converged) = problem.quick, _as_ridge(problem, coef_bar)
    else:
        adjoint, shift, converged = solve_adjoint(
            matrix,
            root,
            coef_bar,
            cotangent.intercept,
            fit_intercept=task.options.fit_intercept,
            is_joint=isinstance(task.loss, JointLoss),
            tol=tol,
            budget=source.budget,
        )
    adjoint = adjoint + nearest_adjoint
    return Adjoints(adjoint, on_host(_pull_adjoint(matrix, root, coef_bar - shift, adjoint)), None, converged)


@compiled()
def _pull_adjoint(matrix: KernelMatrix, root: HessianRoot, target: Array, score_adjoint: Array) -> Array:
    nonzero = Selection.where(score_adjoint.any(1), len(score_adjoint))
    pull_adjoint = target - matrix.product(score_adjoint[nonzero.index], columns=nonzero)
    # On a stiff row that is a small difference of large numbers, and is known without subtracting.
    return jnp.where((root.scale > 0) & (root.v == 0), ratio(score_adjoint, root.scale**2), pull_adjoint)


def _as_ridge(problem: AdjointProblem, coef_bar: Array) -> Adjoint:
    """With many rows of moderate stiffness, the system is that of kernel ridge, whose solver is quicker."""
    task, stiffness = problem.task, problem.root.scale**2
    share = problem.cotangent.intercept / stiffness.sum()
    free, adjoint = np.flatnonzero(stiffness), stiffness * share
    ridge = task._replace(
        source=task.source.select(free),
        loss=Squared(),
        y=(coef_bar - on_host(product(problem.quick, adjoint)) - share)[free],
        weights=stiffness[free, 0] / stiffness.max(),
        C=stiffness.max(),
        # It takes too few iterations to repay storing the matrix.
        options=Options(fit_intercept=task.options.fit_intercept, tol=max(problem.tol, 1e-7), cache_bytes=0),
        centers=None,
        is_streamed=False,
        is_differentiated=True,
    )
    plan = plan_exactly(ridge, BasisKind.ROWS, len(free), "all rows", "a gradient needs it")
    found = solve(ridge, plan, None, Progress(False)).solution
    adjoint[free] += found.coef
    return Adjoint(adjoint, found.intercept, found.converged)


def _on_features(problem: AdjointProblem) -> Adjoints:
    """As in the exact solver, a model on centres is one on all rows, with their features for a kernel."""
    task, cotangent = problem.task, problem.cotangent
    linear, whitener = as_features(task.source, task.centers)
    matrix, weights_bar = linear.matrix(task.source.widest_dtype), whitener @ cotangent.coef
    cotangent = cotangent._replace(coef=linear.rows @ weights_bar)
    found = _on_rows(
        problem._replace(task=task._replace(source=linear), precise=matrix, quick=matrix, cotangent=cotangent)
    )
    return found._replace(
        coef=whitener.T @ (weights_bar - linear.rows.T @ found.score_adjoint[: linear.size])
    )


def _on_basis(problem: AdjointProblem, plan: Plan) -> Adjoints:
    task, cotangent, dtype = problem.task, problem.cotangent, problem.quick.dtype
    centers, order = arrange(task, plan)
    matrix = problem.precise if centers is None else task.source.matrix(dtype, centers)
    basis = basis_on(matrix, task.source, plan.basis, plan.block)
    hessian = Hessian.of(basis, problem.root, task.options.fit_intercept)
    rhs = _encode(hessian, pad(take(cotangent.coef, order), basis.size), cotangent.intercept)
    tol = max(problem.tol, 1e-3 if dtype != FLOAT64 else 1e-7)
    state = hessian.solve(rhs, tol, 1000, Progress(False), isinstance(task.loss, JointLoss))
    score_adjoint, pull_adjoint, coef = on_host(_decode(hessian, state.solution))
    converged = on_host(state.status.gap) <= 10 * tol
    return Adjoints(score_adjoint, pull_adjoint, take(coef, np.argsort(order)), converged)


@compiled()
def _encode(hessian: Hessian, coef_bar: Array, intercept_bar: Array) -> Array:
    return hessian.preconditioner.encode(hessian.basis.project(coef_bar), intercept_bar)


@compiled()
def _decode(hessian: Hessian, x: Array) -> tuple[Array, Array, Array]:
    weights, shift = hessian.preconditioner.decode(x)
    coef = hessian.basis.coefficients(weights)
    pull_adjoint = hessian.basis.matrix.product(coef) + shift
    return hessian.root(hessian.root.transposed(pull_adjoint)), pull_adjoint, coef
