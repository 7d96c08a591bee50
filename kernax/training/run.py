"""Running a plan. Every solver is called from here."""

import functools
from collections.abc import Callable, Iterable

import numpy as np

from kernax._runtime.arrays import Array, namespace, on_host, take
from kernax._runtime.progress import Progress
from kernax.bases.nystrom import as_features
from kernax.losses import PiecewiseQuadratic
from kernax.matrices.matrix import KernelMatrix
from kernax.solvers.basis_ridge import solve_basis_ridge
from kernax.solvers.driver import Settings, Solution, in_rising_precision
from kernax.solvers.dual.risk import InseparableError, solve_dual
from kernax.solvers.dual.solver import DualSettings, DualSolver
from kernax.solvers.joint_hinge import solve_joint_hinge
from kernax.solvers.linear_ridge import solve_linear_ridge
from kernax.solvers.newton import solve_newton
from kernax.solvers.ridge import Factorization, solve_ridge
from kernax.solvers.sgd.epochs import solve_streamed
from kernax.solvers.sgd.rounds import solve_sgd
from kernax.training.basis import arrange, basis_on, matrices_for
from kernax.training.choose import choose_plan
from kernax.training.growth import grow
from kernax.training.pace import UNTIMED, Pace, cut_to_time
from kernax.training.plan import BasisKind, Method, Plan, Storage
from kernax.training.result import Fit, starting_point
from kernax.training.sampling import draw_fairly
from kernax.training.streaming import Chunking
from kernax.training.task import Task

FACTORIZATIONS = {
    Method.CG: Factorization.LOW_RANK,
    Method.CHOLESKY: Factorization.CHOLESKY,
    Method.EIGENVALUES: Factorization.SPECTRAL,
}


def train(task: Task, progress: Progress) -> Fit:
    """Choose a plan, and run it."""
    plan = choose_plan(task)
    pace = Pace.measure(task, plan) if progress.is_timed else UNTIMED
    task, plan = cut_to_time(task, plan, pace, progress.seconds_left())
    progress.display.announce(plan)
    if plan.grows:
        fit = grow(task, plan, progress, pace, functools.partial(solve, progress=progress, pace=pace))
    else:
        if plan.basis == BasisKind.CENTERS and task.centers is None:
            task = task._replace(centers=take(task.source.index, draw_fairly(task, plan.size)))
        fit = solve(task, plan, _warm_start(task, plan), progress, pace)
    if fit.plan.centers_limit == "max_time":  # it may have converged, but not to the model that was wanted
        return fit._replace(solution=fit.solution._replace(converged=np.False_))
    return fit


def solve(task: Task, plan: Plan, start: Solution | None, progress: Progress, pace: Pace = UNTIMED) -> Fit:
    """Run a plan whose centres are settled and, if it does not converge, its fallback."""
    progress.begin_stage(plan.title, plan.aim, pace.wind_up(task, plan))
    solution = _run(task, plan, start, progress)
    if plan.aim != plan.tol:
        solution = solution._replace(converged=solution.gap <= plan.tol)
    fit = Fit(task, plan, solution)
    progress.end_stage(fit)

    if plan.fallback is None or solution.converged or not (plan.is_exact or np.isfinite(solution.objective)):
        return fit
    if not progress.may_begin(pace.seconds(task, plan.fallback)):
        return fit
    # Steps have found a fair start, whereas an exact method that has failed may have found anything.
    second = solve(task, plan.fallback, start if plan.is_exact else solution, progress, pace)
    if plan.is_exact:
        return second if second.solution.converged or not second.solution.gap >= solution.gap else fit
    is_better = second.solution.converged or second.solution.objective < solution.objective
    return second._replace(solution=second.solution._replace(n_iter=solution.n_iter)) if is_better else fit


def begin_dual(task: Task, progress: Progress) -> tuple[Plan, DualSolver]:
    """For an SVM, which states its own dual problems. The caller ends the stage."""
    plan = choose_plan(task)
    progress.display.announce(plan)
    progress.begin_stage(plan.title, plan.aim)
    return plan, _dual_solver(task, plan, progress)


def _dual_solver(task: Task, plan: Plan, progress: Progress) -> DualSolver:
    # A cache would be part of the solver's state, and is far too large to save.
    room = plan.room if plan.storage == Storage.CACHED and not progress.checkpoint else 0
    settings = DualSettings(
        progress, plan.max_iter, room, task.options.shrinking, task.is_constrained, plan.uses_cells(progress)
    )
    return DualSolver(task.source, matrices_for(task.source, plan), settings)


def _warm_start(task: Task, plan: Plan) -> Solution | None:
    start, wanted = starting_point(task, plan.basis), task.warm_start
    if start is None and wanted and wanted.is_required and plan.centers_limit != "max_time":
        coef = wanted.model.coef
        raise ValueError(
            f"init has {len(coef)} centres and {coef.size // len(coef)} target(s), "
            f"but this fit has {plan.size} and {task.y.shape[1]}."
        )
    return start


def _run(task: Task, plan: Plan, start: Solution | None, progress: Progress) -> Solution:
    options = task.options
    settings = Settings(options.fit_intercept, plan.aim, plan.max_iter, progress, options.optimizer)
    if plan.method != Method.STREAMED_STEPS:
        task = task.with_dense_targets()
    if plan.method == Method.LEAST_SQUARES:
        return solve_linear_ridge(task.source, task.y, task.weights, _alpha(task), settings)
    run = (
        _in_basis
        if not plan.is_exact or (plan.method, plan.basis) == (Method.CG, BasisKind.CENTERS)
        else _exactly
    )
    if plan.basis != BasisKind.FEATURES:
        return run(task, plan, start, settings)
    source = task.source.centred(options.fit_intercept)
    solution = run(task._replace(source=source), plan, start and start.with_origin_at(source.shift), settings)
    return solution.with_origin_at(-source.shift)


def _in_basis(task: Task, plan: Plan, start: Solution | None, settings: Settings) -> Solution:
    """The methods that work on a function's weights: stochastic steps, and ridge on centres."""
    is_streamed = plan.method == Method.STREAMED_STEPS or (task.is_streamed and plan.is_exact)
    chunking = Chunking.of(task, plan) if is_streamed else None
    source = chunking.sample if chunking else task.source
    centers, order = arrange(task, plan)

    def attempt(matrix: KernelMatrix, start: Solution | None) -> Solution:
        basis = basis_on(matrix, source, plan.basis, plan.block, plan.rank)
        if plan.is_exact:
            # No penalty is a very small one, which picks the least-squares fit of least norm.
            C = namespace(task.C, task.weights).minimum(task.C, 1e14 / task.weights.sum())
            rows = chunking.against(basis.matrix)._replace(C=1.0) if chunking else None
            solution = solve_basis_ridge(basis, task.y, task.weights, C, settings, rows)
        elif chunking:
            solution = solve_streamed(basis, task.loss, chunking.against(basis.matrix), settings, start)
        else:
            solution = solve_sgd(basis, task.loss, task.y, task.C * task.weights, settings, start)
        return solution._replace(coef=solution.coef[: plan.size])

    start = start and start._replace(coef=take(start.coef, order))
    solution = _escalate(matrices_for(source, plan, centers), attempt, start, settings)
    return solution._replace(coef=take(solution.coef, np.argsort(order)))


def _exactly(task: Task, plan: Plan, start: Solution | None, settings: Settings) -> Solution:
    """A model on centres or features is one on all rows, with the rows' features for a linear kernel."""
    guess = None if start is None or start.dual is None else start._replace(coef=start.dual)
    if plan.basis == BasisKind.ROWS:
        solution = _on_rows(task, plan, guess, settings)
        return solution._replace(dual=solution.coef)
    linear, whitener = as_features(task.source, task.centers)
    solution = _on_rows(task._replace(source=linear), plan, guess, settings)
    return solution._replace(coef=whitener.T @ on_host(linear.rows.T @ solution.coef), dual=solution.coef)


def _on_rows(task: Task, plan: Plan, guess: Solution | None, settings: Settings) -> Solution:
    source, loss, y, weights = task.source, task.loss, task.y, task.weights
    if plan.method == Method.SMO:
        assert isinstance(loss, PiecewiseQuadratic)
        solver = _dual_solver(task, plan, settings.progress)
        return solve_dual(solver, loss, y, weights, task.C, settings, guess and guess.coef, plan.is_rough)

    def attempt(matrix: KernelMatrix, start: Solution | None) -> Solution:
        if plan.method in FACTORIZATIONS:
            method, first = FACTORIZATIONS[plan.method], guess and guess.coef
            solution = solve_ridge(
                source, matrix, y, weights, _alpha(task), method, plan.rank, settings, first
            )
            # A factorisation is a surer way on than float64 is.
            return solution._replace(hit_rounding=solution.hit_rounding & (plan.fallback is None))
        cost = namespace(weights, task.C).where(weights > 0, task.C, 0) * weights
        if plan.method == Method.JOINT_HINGE:
            return solve_joint_hinge(matrix, y, cost, settings, start)
        return solve_newton(matrix, loss, y, cost, plan.rank, settings, start)

    solution = _escalate(matrices_for(source, plan), attempt, guess, settings)
    if (
        task.is_constrained
        and plan.method == Method.JOINT_HINGE
        and namespace(solution) is np
        and np.isinf(solution.gap)
    ):
        raise InseparableError
    return solution


def _escalate(
    matrices: Iterable[KernelMatrix],
    attempt: Callable[[KernelMatrix, Solution | None], Solution],
    start: Solution | None,
    settings: Settings,
) -> Solution:
    """Each precision goes on from the answer in the last, unless that overflowed."""

    def go_on(matrix: KernelMatrix, last: Solution | None) -> Solution:
        return attempt(matrix, last if last and np.isfinite(last.objective) else start)

    return in_rising_precision(matrices, go_on, lambda solution: solution.hit_rounding, settings.progress)


def _alpha(task: Task) -> Array:
    """Ridge's penalty: one entry, or one for each target."""
    return 1 / namespace(task.C).reshape(task.C, -1)
