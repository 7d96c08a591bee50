"""From a task with its centres settled to coefficients: the choice of solver, basis and precision."""

import dataclasses

import numpy as np
import optax

from kernax._runtime.arrays import Array, bucket, namespace, on_host, take
from kernax._runtime.hardware import Hardware
from kernax._runtime.machine import require_memory
from kernax.bases.basis import Basis
from kernax.bases.nystrom import is_definite, nystrom_features
from kernax.kernels import Linear
from kernax.losses import Logistic, MulticlassHinge, PiecewiseQuadratic, Softmax, Squared
from kernax.matrices.source import Source
from kernax.solvers import exact, hessian, ridge
from kernax.solvers.driver import Settings, Solution
from kernax.solvers.linear_ridge import Features, solve_linear_ridge
from kernax.solvers.sgd import rounds
from kernax.training.basis import on_basis
from kernax.training.centers import preconditioner_bytes
from kernax.training.streaming import solve_in_chunks
from kernax.training.task import Task

# Fits up to C = 100 have ended within this. One that is still going is handed to the exact solver.
EPOCHS_BEFORE_FINISH = 256
# A gradient depends on just which rows lie on a kink, which steps leave unsettled. So a differentiated
# fit is exact up to the first number of rows, and up to the second it goes on to this tolerance.
DIFFERENTIATED_ROWS, POLISHED_ROWS, POLISHED_TOL = 32768, 4096, 1e-6


def has_exact_solver(task: Task, settings: Settings) -> bool:
    """Whether the exact solver may stand in for stochastic steps."""
    return (
        not task.is_streamed
        and settings.max_iter is None
        and isinstance(task.loss, PiecewiseQuadratic | MulticlassHinge | Logistic | Softmax)
        and _feature_bytes(task) <= task.source.budget
        and is_definite(task.source)
    )


def solve(
    task: Task,
    solver: str,
    settings: Settings,
    optimizer: optax.GradientTransformation | None = None,
    init: Solution | None = None,
) -> Solution:
    """The solution, with one row of coefficients for each centre or, if `task.is_linear`, each feature."""
    task, origin = centred(task, settings.fit_intercept)
    if origin is None:
        return _solve(task, solver, settings, optimizer, init)
    init = init and init._replace(intercept=init.intercept + origin @ init.coef)
    solution = _solve(task, solver, settings, optimizer, init)
    return solution._replace(intercept=solution.intercept - origin @ solution.coef)


def centred(task: Task, fit_intercept: bool) -> tuple[Task, Array | None]:
    """A linear model's intercept can absorb any shift, and centred features are far better conditioned."""
    if not task.is_linear:
        return task, None
    origin = fit_intercept * task.source.middle
    return task._replace(source=dataclasses.replace(task.source, shift=origin)), origin


def _solve(
    task: Task,
    solver: str,
    settings: Settings,
    optimizer: optax.GradientTransformation | None,
    init: Solution | None,
) -> Solution:
    if task.is_streamed:
        return solve_in_chunks(task, settings, optimizer, init)
    task = task._replace(y=namespace(task.y).asarray(task.y))
    if solver == "exact" or (namespace(task.C) is np and np.isinf(task.C)):
        return _solve_exactly(task, settings, init)
    wants_optimum = task.is_differentiated and task.source.size <= DIFFERENTIATED_ROWS
    if wants_optimum and not optimizer and has_exact_solver(task, settings):
        return finish_exactly(task, settings, init)
    can_finish = not task.source.is_traced and has_exact_solver(task, settings)
    # An epoch costs more with each column, and on all rows the exact solver soon catches up.
    epochs = EPOCHS_BEFORE_FINISH
    if task.centers is None and not task.is_linear:
        epochs = max(epochs // task.y.shape[1] ** 2, 16)
    stochastic = settings._replace(max_iter=epochs) if can_finish else settings

    def descend(basis: Basis, start: Solution | None) -> Solution:
        return rounds.solve_sgd(basis, task.loss, task.y, task.C * task.weights, stochastic, optimizer, start)

    solution = on_basis(task, settings.tol or rounds.DEFAULT_TOL, settings, descend, init)
    if (
        not can_finish
        or solution.converged
        or settings.progress.is_late
        or not np.isfinite(solution.objective)
    ):
        return solution
    finished = finish_exactly(task, settings, solution)
    is_better = finished.converged or finished.objective < solution.objective
    return finished._replace(n_iter=solution.n_iter) if is_better else solution


def finish_exactly(task: Task, settings: Settings, init: Solution | None) -> Solution:
    """Each exact solver measures its gap in its own way, so `tol` can only tighten its default."""
    tol = settings.tol if settings.tol and settings.tol < _exact_tol(task) else None
    return _solve_exactly(
        task._replace(y=namespace(task.y).asarray(task.y)), settings._replace(tol=tol), init
    )


def _exact_tol(task: Task) -> float:
    if type(task.loss) is not Squared:
        return exact.DEFAULT_TOL
    return ridge.DEFAULT_TOL if task.centers is None else hessian.DEFAULT_TOL


def _feature_bytes(task: Task) -> int:
    """The memory that the exact solver needs for Nyström's features and their copies."""
    if task.centers is None or type(task.loss) is Squared:
        return 0
    return 32 * bucket(task.source.size) * len(task.centers) + preconditioner_bytes(len(task.centers), None)


def ridge_on_centers(task: Task, settings: Settings) -> Solution:
    """`task.C` may have an entry for each target."""
    # No penalty is a very small one, which picks the least-squares fit of least norm.
    cost = namespace(task.C).minimum(task.C, 1e14 / task.weights.sum()) * task.weights[:, None]
    # Least squares uses the weakest directions, which float32 often loses. Only a GPU gains enough to try.
    return on_basis(
        task,
        1e-2 * Hardware.current().is_gpu,
        settings,
        lambda basis, _: hessian.solve_basis_ridge(basis, task.y, cost, settings),
    )


def _solve_exactly(task: Task, settings: Settings, init: Solution | None) -> Solution:
    tol = settings.tol or _exact_tol(task)
    has_kinks = isinstance(task.loss, PiecewiseQuadratic | MulticlassHinge) and type(task.loss) is not Squared
    is_small = task.source.size <= POLISHED_ROWS
    if task.is_differentiated and has_kinks and is_small and POLISHED_TOL < tol <= exact.DEFAULT_TOL:
        solution = _by_exact_method(task, settings._replace(tol=POLISHED_TOL), init)
        return solution._replace(converged=solution.gap <= tol, exact_solver=True)
    return _by_exact_method(task, settings, init)._replace(exact_solver=True)


def _by_exact_method(task: Task, settings: Settings, init: Solution | None) -> Solution:
    source, whitener = task.source, None
    guess = None if init is None or init.dual is None else init._replace(coef=init.dual)
    if task.centers is None and not task.is_linear:
        solution = exact.solve_exact(source, task.loss, task.y, task.weights, task.C, settings, guess)
        return solution._replace(dual=solution.coef)
    if task.centers is None:
        features = take(source.rows, source.index) - source.shift
    elif type(task.loss) is Squared:
        return ridge_on_centers(task, settings)
    else:
        job = f"The exact solver on {source.size:,} rows and {len(task.centers):,} centres"
        require_memory(_feature_bytes(task), source.budget, job, "use solver='sgd' or n_centers='all'")
        features, whitener = nystrom_features(source, task.centers)
    linear = Source(Linear(), features, np.arange(source.size), source.budget, is_traced=source.is_traced)
    if type(task.loss) is Squared:
        solution, dual = solve_linear_ridge(
            Features(linear, None), task.y, task.weights, exact.to_alpha(task.C), settings
        )
        coef = solution.coef
    else:
        solution = exact.solve_exact(linear, task.loss, task.y, task.weights, task.C, settings, guess)
        coef, dual = on_host(features.T @ solution.coef), solution.coef
    return solution._replace(coef=coef if whitener is None else whitener.T @ coef, dual=dual)
