"""From a training set to coefficients: the choice of solver, basis and precision."""

import dataclasses
from typing import NamedTuple

import numpy as np
import optax

from kernax._arrays import Array, bucket
from kernax.kernels import Linear
from kernax.losses import Loss
from kernax.matrices.buffers import typical_row
from kernax.matrices.matrix import KernelMatrix
from kernax.matrices.memory import require_memory
from kernax.matrices.source import Source, first_precise_enough
from kernax.matrices.stored import store
from kernax.solvers.driver import Settings, Solution
from kernax.solvers.nystrom import is_definite
from kernax.solvers.sgd import rounds
from kernax.solvers.sgd.bases import AllRows, Basis, Centers, Features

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
    if task.is_linear:
        return _solve_linear(task, solver, settings, optimizer, init)
    return _descend(task, settings, optimizer, init)


def _solve_linear(
    task: Task,
    solver: str,
    settings: Settings,
    optimizer: optax.GradientTransformation | None,
    init: Solution | None,
) -> Solution:
    # An intercept can absorb any shift, and centred features are far better conditioned.
    origin = settings.fit_intercept * typical_row(task.source.rows)
    task = task._replace(source=dataclasses.replace(task.source, shift=origin))
    if init is not None:
        init = init._replace(intercept=init.intercept + origin @ init.coef)
    solution = _descend(task, settings, optimizer, init)
    return solution._replace(intercept=solution.intercept - origin @ solution.coef)


def _descend(
    task: Task, settings: Settings, optimizer: optax.GradientTransformation | None, init: Solution | None
) -> Solution:
    source, centers = task.source, task.centers
    definite = is_definite(source)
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
