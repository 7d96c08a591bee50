"""From a training set to coefficients: the choice of solver, basis and precision."""

import dataclasses
from typing import NamedTuple

import numpy as np
import optax

from kernax._arrays import Array, bucket, namespace, take
from kernax.kernels import Linear
from kernax.losses import Logistic, Loss, MulticlassHinge, PiecewiseQuadratic, Softmax, Squared
from kernax.matrices.buffers import typical_row
from kernax.matrices.matrix import KernelMatrix
from kernax.matrices.memory import require_memory
from kernax.matrices.source import Source, first_precise_enough
from kernax.matrices.stored import store
from kernax.solvers import exact
from kernax.solvers.driver import Settings, Solution
from kernax.solvers.linear_ridge import solve_linear_ridge
from kernax.solvers.nystrom import is_definite, nystrom_features
from kernax.solvers.sgd import rounds
from kernax.solvers.sgd.bases import AllRows, Basis, Centers, Features

# Fits up to C = 100 have needed under half of this. One that is still going is handed to the exact solver.
EPOCHS_BEFORE_FINISH = 256
AUTO_CENTERS = 4096
# The preconditioner of a linear model is a square matrix with this many rows at most.
MAX_FEATURES = 4096


class Task(NamedTuple):
    """Minimise ½‖f‖² + C Σ_i weights_i·loss(y_i, f(x_i)) for each column of y."""

    source: Source
    loss: Loss
    y: Array
    weights: Array
    C: Array
    centers: Array | None = None
    """Positions in `source.rows`. None stands for every row in use."""

    @property
    def is_linear(self) -> bool:
        """Whether the solution has one coefficient for each feature, not for each centre."""
        source = self.source
        is_plain = type(source.kernel) is Linear and self.centers is None
        return is_plain and source.rows.shape[1] <= min(source.size, MAX_FEATURES)


def count_centers(n_centers: int | str, n_rows: int, solver: str, is_linear_kernel: bool) -> int | None:
    """The number of centres to draw from the rows, or None for all of them."""
    if n_centers == "auto":
        n_centers = "all" if solver == "exact" or is_linear_kernel else AUTO_CENTERS
    if n_centers == "all":
        return None
    if isinstance(n_centers, bool) or not isinstance(n_centers, int | np.integer) or n_centers < 1:
        raise ValueError(f"n_centers must be 'auto', 'all' or a whole number above 0, but is {n_centers!r}.")
    return int(n_centers) if n_centers < n_rows else None


def solve(
    task: Task,
    solver: str,
    settings: Settings,
    optimizer: optax.GradientTransformation | None = None,
    init: Solution | None = None,
) -> Solution:
    """The solution, with one row of coefficients for each centre or, if `task.is_linear`, each feature."""
    if not task.is_linear:
        return _solve(task, solver, settings, optimizer, init)
    # An intercept can absorb any shift, and centred features are far better conditioned.
    origin = settings.fit_intercept * typical_row(task.source.rows)
    task = task._replace(source=dataclasses.replace(task.source, shift=origin))
    init = init and init._replace(intercept=init.intercept + origin @ init.coef)
    solution = _solve(task, solver, settings, optimizer, init)
    return solution._replace(intercept=solution.intercept - origin @ solution.coef)


def _solve(
    task: Task,
    solver: str,
    settings: Settings,
    optimizer: optax.GradientTransformation | None,
    init: Solution | None,
) -> Solution:
    source = task.source
    if solver == "exact" or (namespace(task.C) is np and np.isinf(task.C)):
        return _solve_exactly(task, settings, init)
    definite = is_definite(source)
    can_finish = (
        definite
        and not source.is_traced
        and settings.max_iter is None
        and isinstance(task.loss, PiecewiseQuadratic | MulticlassHinge | Logistic | Softmax)
        and _feature_bytes(task) <= source.budget
    )
    # An epoch costs more with each column, and on all rows the exact solver soon catches up.
    epochs = EPOCHS_BEFORE_FINISH
    if task.centers is None and not task.is_linear:
        epochs = max(epochs // task.y.shape[1] ** 2, 16)
    stochastic = settings._replace(max_iter=epochs) if can_finish else settings
    solution = _descend(task, definite, stochastic, optimizer, init)
    if not can_finish or solution.converged or not np.isfinite(solution.objective):
        return solution
    # The exact solvers measure their gaps differently, so they keep their own tolerance unless it is looser.
    tol = settings.tol if settings.tol and settings.tol < exact.DEFAULT_TOL else None
    finished = _solve_exactly(task, settings._replace(tol=tol), solution)
    is_better = finished.converged or finished.objective < solution.objective
    return finished._replace(n_iter=solution.n_iter) if is_better else solution


def _feature_bytes(task: Task) -> int:
    """The memory that the exact solver needs for Nyström's features and their copies."""
    return 0 if task.centers is None else 32 * bucket(task.source.size) * len(task.centers)


def _solve_exactly(task: Task, settings: Settings, init: Solution | None) -> Solution:
    source, whitener = task.source, None
    guess = None if init is None or init.dual is None else init._replace(coef=init.dual)
    if task.centers is None and not task.is_linear:
        solution = exact.solve_exact(source, task.loss, task.y, task.weights, task.C, settings, guess)
        return solution._replace(dual=solution.coef)
    if task.centers is None:
        features = take(source.rows, source.index) - source.shift
    else:
        job = f"The exact solver on {source.size:,} rows and {len(task.centers):,} centres"
        require_memory(_feature_bytes(task), source.budget, job, "use solver='sgd' or n_centers='all'")
        features, whitener = nystrom_features(source, task.centers)
    linear = Source(Linear(), features, np.arange(source.size), source.budget, is_traced=source.is_traced)
    if type(task.loss) is Squared:
        solution, dual = solve_linear_ridge(linear, task.y, task.weights, exact.to_alpha(task.C), settings)
        coef = solution.coef
    else:
        solution = exact.solve_exact(linear, task.loss, task.y, task.weights, task.C, settings, guess)
        coef, dual = features.T @ solution.coef, solution.coef
    return solution._replace(coef=coef if whitener is None else whitener.T @ coef, dual=dual)


def _descend(
    task: Task,
    definite: bool,
    settings: Settings,
    optimizer: optax.GradientTransformation | None,
    init: Solution | None,
) -> Solution:
    source, centers = task.source, task.centers
    if not definite and centers is None:
        centers = source.index  # the positive part of the matrix can only be had through centres
    n_coef = source.rows.shape[1] if task.is_linear else source.size if centers is None else len(centers)
    if centers is not None:
        remedy = "use fewer centres (n_centers)"
        require_memory(60 * n_coef**2, source.budget, f"Preconditioning {n_coef:,} centres", remedy)

    def basis_on(matrix: KernelMatrix) -> Basis:
        if task.is_linear:
            return Features(matrix)
        if centers is not None:
            return Centers.of(matrix, task.y.dtype, definite)
        length = bucket(source.size)
        rank = min(length // 2, 2304, max(source.budget // (32 * 72 * length), 1) * 72)
        return AllRows(matrix if source.is_traced else store(matrix, source.budget // 2), rank)

    def attempt(matrix: KernelMatrix, previous: Solution | None) -> Solution:
        start = previous if previous is not None and np.isfinite(previous.objective) else init
        solution = rounds.solve_sgd(
            basis_on(matrix), task.loss, task.y, task.C * task.weights, settings, optimizer, start
        )
        return solution._replace(coef=solution.coef[:n_coef])

    # The linear kernel's cost is in reading X, and unscaled features need the digits.
    matrices = (
        iter([source.matrix(source.widest_dtype)])
        if task.is_linear
        else source.matrices(settings.tol or rounds.DEFAULT_TOL, centers)
    )
    return first_precise_enough(matrices, attempt)
