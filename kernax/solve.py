"""From a task with its centres settled to coefficients: the choice of solver, basis and precision."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np
import optax

from kernax._arrays import Array, bucket, namespace, on_host, take
from kernax._hardware import Hardware
from kernax.centers import block_length, order_in_blocks, preconditioner_bytes
from kernax.kernels import Linear
from kernax.losses import Logistic, MulticlassHinge, PiecewiseQuadratic, Softmax, Squared
from kernax.matrices.matrix import KernelMatrix
from kernax.matrices.memory import is_large_file, require_memory
from kernax.matrices.source import BYTES_PER_ROW, Source
from kernax.matrices.stored import store
from kernax.solvers import exact, hessian
from kernax.solvers.bases import AllRows, Basis, Centers, Features
from kernax.solvers.driver import Settings, Solution, in_rising_precision
from kernax.solvers.linear_ridge import solve_linear_ridge
from kernax.solvers.nystrom import is_definite, nystrom_features
from kernax.solvers.sgd import rounds
from kernax.solvers.sgd.stream import Chunk, Learner, solve_streamed
from kernax.task import Task

# Fits up to C = 100 have ended within this. One that is still going is handed to the exact solver.
EPOCHS_BEFORE_FINISH = 256
# Beyond this many targets, steps that remember nothing are also the quicker way.
MOST_REMEMBERED = 2**23
# A streamed chunk's rows and targets together have at most this many numbers.
CHUNK_ENTRIES = 2**22


def should_stream(X: object, y_shape: tuple[int, int], budget: int) -> bool:
    """Whether the stochastic solver should take the rows a chunk at a time."""
    size, n_targets = getattr(X, "nbytes", 0), y_shape[0] * y_shape[1]
    if y_shape[0] <= 4608:
        return False
    is_wide = n_targets > MOST_REMEMBERED and not Hardware.current().is_gpu
    return is_large_file(X) or is_wide or size + BYTES_PER_ROW * n_targets > budget


def has_exact_finish(task: Task, settings: Settings) -> bool:
    """Whether the exact solver may take over from stochastic steps."""
    return (
        not (task.source.is_traced or task.is_streamed)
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
        return _stream(task, settings, optimizer, init)
    task = task._replace(y=namespace(task.y).asarray(task.y))
    if solver == "exact" or (namespace(task.C) is np and np.isinf(task.C)):
        return _solve_exactly(task, settings, init)
    can_finish = has_exact_finish(task, settings)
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
    """The exact solvers measure gaps differently, so they keep their own tolerance unless it is looser."""
    tol = settings.tol if settings.tol and settings.tol < exact.DEFAULT_TOL else None
    return _solve_exactly(task._replace(y=np.asarray(task.y)), settings._replace(tol=tol), init)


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
        solution, dual = solve_linear_ridge(linear, task.y, task.weights, exact.to_alpha(task.C), settings)
        coef = solution.coef
    else:
        solution = exact.solve_exact(linear, task.loss, task.y, task.weights, task.C, settings, guess)
        coef, dual = on_host(features.T @ solution.coef), solution.coef
    return solution._replace(coef=coef if whitener is None else whitener.T @ coef, dual=dual)


def _stream(
    task: Task, settings: Settings, optimizer: optax.GradientTransformation | None, init: Solution | None
) -> Solution:
    source = task.source
    row_length = task.y.shape[1] + math.prod(getattr(source.rows, "shape", ())[1:])
    affordable = min(CHUNK_ENTRIES // row_length, source.budget // (32 * row_length + BYTES_PER_ROW))
    most = max(bucket(affordable) // 2, 2304)
    parts = np.linspace(0, source.size, -(-source.size // most) + 1).astype(int)
    # The first chunk also serves as the preconditioner's sample.
    first = task._replace(source=source.select(np.arange(parts[1])))

    def learn(basis: Basis, start: Solution | None) -> Solution:
        def load(number: int) -> Chunk:
            rows = slice(*parts[number : number + 2])
            own = dataclasses.replace(source, index=source.index[rows], shift=first.source.origin)
            return Chunk.of(
                own, task.y[rows], task.C * task.weights[rows], basis.matrix, bucket(parts[1] + 1)
            )

        total_cost = task.C * task.weights.sum()
        begun = Learner.start(basis, task.loss, load(0), total_cost, settings.fit_intercept, optimizer, start)
        return solve_streamed(*begun, load, len(parts) - 1, source.size, settings)

    return on_basis(first, settings.tol or rounds.DEFAULT_TOL, settings, learn, init)


def arrange_centers(source: Source, centers: Array) -> tuple[np.ndarray, int | None]:
    """The order in which a solver should take the centres, and the length of its blocks if it has any."""
    block = block_length(len(centers), source.budget) if is_definite(source) else None
    job = f"Preconditioning {len(centers):,} centres"
    require_memory(
        preconditioner_bytes(len(centers), block), source.budget, job, "use fewer centres (n_centers)"
    )
    return order_in_blocks(source, centers, block) if block else np.arange(len(centers)), block


def on_basis(
    task: Task,
    tol: float,
    settings: Settings,
    attempt: Callable[[Basis, Solution | None], Solution],
    init: Solution | None = None,
) -> Solution:
    """Call `attempt(basis, start)` in rising precision, until rounding is not the obstacle."""
    source, centers, definite = task.source, task.centers, is_definite(task.source)
    if not definite and centers is None:
        centers = source.index  # the positive part of the matrix can only be had through centres
    n_coef = source.rows.shape[1] if task.is_linear else source.size if centers is None else len(centers)
    order, block = np.arange(n_coef), None
    if centers is not None:
        order, block = arrange_centers(source, centers)
        centers = take(centers, order)

    def basis_on(matrix: KernelMatrix) -> Basis:
        if task.is_linear:
            return Features.of(matrix)
        if centers is not None:
            return Centers.of(matrix, source.widest_dtype, definite, block)
        length = bucket(source.size)
        rank = min(length // 2, max(length // 4, 576), 2304, max(source.budget // (32 * 72 * length), 1) * 72)
        return AllRows(matrix if source.is_traced else store(matrix, source.budget // 2), rank)

    def attempt_on(matrix: KernelMatrix, start: Solution | None) -> Solution:
        solution = attempt(basis_on(matrix), start)
        return solution._replace(coef=solution.coef[:n_coef])

    # The linear kernel's cost is in reading X, and unscaled features need the digits.
    matrices = [source.matrix(source.widest_dtype)] if task.is_linear else source.matrices(tol, centers)
    start = init and init._replace(coef=take(init.coef, order))
    solution = in_rising_precision(matrices, attempt_on, start, settings.progress)
    return solution._replace(coef=take(solution.coef, np.argsort(order)))
