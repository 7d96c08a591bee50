"""Every choice about a fit: its centres, method, tolerance, precision and use of memory.

Nothing here compiles or fits, except that a kernel which does not say whether it is positive definite is
tried on a few rows.
"""

import dataclasses
import math
from typing import Any

import numpy as np

from kernax._runtime.arrays import FLOAT32, FLOAT64, Array, bucket
from kernax._runtime.hardware import Hardware
from kernax._runtime.machine import Machine, is_large_file
from kernax.bases.blocks import block_length, preconditioner_bytes, reserve_preconditioner
from kernax.kernels import Linear, Mahalanobis
from kernax.kernels.base import StationaryKernel
from kernax.losses import JointLoss, Logistic, MulticlassHinge, PiecewiseQuadratic, Softmax
from kernax.matrices.source import BYTES_PER_ROW
from kernax.solvers.linear_ridge import needs_features
from kernax.training.memory import plan_memory
from kernax.training.plan import BasisKind, Method, Plan, Storage
from kernax.training.result import starting_point
from kernax.training.task import Options, Task

# Each method measures its gap in its own way, which docs/maths.md lists.
STEPS_TOL, EXACT_TOL, RIDGE_TOL = 1e-2, 1e-3, 1e-5
# A gradient depends on just which rows lie on a kink, and this settles that.
POLISHED_TOL = 1e-6
# Ridge corrects its answer in float64, so its matrix may be this coarse.
RIDGE_ROUNDING = 1e-2


def should_stream(X: object, y_shape: tuple[int, ...], C: Array, options: Options, budget: int) -> bool:
    """Whether steps take the rows in chunks. It comes before the task, as it decides how X is read."""
    if options.solver == "exact" or np.isinf(C):
        return False
    return are_too_many(X, y_shape, 0 if isinstance(options.n_centers, str) else options.n_centers, budget)


def are_too_many(X: object, y_shape: tuple[int, ...], n_centers: int, budget: int) -> bool:
    """Whether the rows are better not held at once, beside a preconditioner for any centres."""
    sizes, n_targets = Hardware.current().sizes, math.prod(y_shape)
    if y_shape[0] <= sizes.least_streamed_rows:
        return False
    needed = getattr(X, "nbytes", 0) + BYTES_PER_ROW * n_targets
    if n_centers < y_shape[0]:
        needed += preconditioner_bytes(n_centers, block_length(n_centers, budget))
    return is_large_file(X) or n_targets > sizes.most_remembered or needed > budget


def choose_plan(task: Task) -> Plan:
    """Settle the centres, or else plan to grow them."""
    options, n_rows, sizes = task.options, task.source.size, Hardware.current().sizes
    most = min(options.max_centers or n_rows, n_rows)
    if task.problem_sizes is not None:
        return plan_exactly(task, BasisKind.ROWS, n_rows, "all rows", "it gives LIBSVM's answer")
    if task.centers is not None:
        return plan_on(task, len(task.centers), "centers")
    if not isinstance(options.n_centers, str):
        return plan_on(task, options.n_centers, "n_centers")
    if options.n_centers == "all" or _has_feature_weights(task):
        return plan_on(task, n_rows, "all rows")
    if options.solver == "exact" or task.is_constrained or most < n_rows <= sizes.few_rows:
        return plan_on(task, most, "max_centers")

    is_linear = type(task.source.kernel) is Linear
    if may_use_all_rows(task):
        if n_rows <= max(sizes.few_rows, sizes.exact_rows / exact_effort(task)):
            return plan_on_all_rows(task, f"{n_rows:,} rows are few enough for all to be centres")
        if is_linear:
            return plan_on_all_rows(task, "with so many features, a few centres would miss most of them")
        if starting_point(task, BasisKind.ROWS) is not None:
            return plan_on_all_rows(task, "the warm start has every row as a centre")
    if task.source.is_traced:  # a compiled program cannot grow
        return plan_on(task, most if is_linear else min(most, sizes.few_rows), "max_centers")
    first = plan_on(task, min(sizes.first_centers, most_centers(task)[0]), "held-out loss")
    reason = f"using all {n_rows:,} rows as centres may take far longer than the best model needs"
    return dataclasses.replace(first, grows=True, reason=reason)


def plan_on(task: Task, n_centers: int, limit: str) -> Plan:
    """Choose the method for this many centres. `limit` is what decided their number."""
    options, source, sizes = task.options, task.source, Hardware.current().sizes
    if task.centers is not None or n_centers < source.size:
        basis, size = BasisKind.CENTERS, int(n_centers)
    elif _has_feature_weights(task):
        basis, size, limit = BasisKind.FEATURES, source.rows.shape[1], "all rows"
    else:
        basis, size, limit = BasisKind.ROWS, source.size, "all rows"

    if options.solver == "exact":
        return plan_exactly(task, basis, size, limit, "an exact solution was asked for")
    if task.is_constrained:
        if options.solver == "sgd":
            raise ValueError("C=inf needs the exact solver, but solver is 'sgd'. Use 'auto', or a finite C.")
        return plan_exactly(task, basis, size, limit, "only an exact solver can meet a hard constraint")
    may_be_exact = _may_be_exact(task, size if basis == BasisKind.CENTERS else 0)
    if (
        task.is_differentiated
        and may_be_exact
        and not options.optimizer
        and source.size <= sizes.differentiated_rows
    ):
        return plan_exactly(task, basis, size, limit, "a gradient needs the optimum itself")

    plan = _steps_plan(task, basis, size, limit)
    # An epoch costs more with each column, and on all rows the exact solver soon catches up.
    epochs = sizes.epochs_before_exact
    epochs = max(epochs // task.y.shape[1] ** 2, 16) if basis == BasisKind.ROWS else epochs
    if not may_be_exact or source.is_traced or (options.max_iter or np.inf) <= epochs:
        return plan
    rest = task._replace(options=options._replace(max_iter=options.max_iter and options.max_iter - epochs))
    fallback = plan_exactly(
        rest, basis, size, limit, f"stochastic steps had not converged after {epochs} epochs"
    )
    return dataclasses.replace(plan, max_iter=epochs, fallback=fallback)


def plan_on_all_rows(task: Task, reason: str) -> Plan:
    """By the exact solver, if that may be used."""
    if exact_effort(task) < np.inf:
        return plan_exactly(task, BasisKind.ROWS, task.source.size, "all rows", reason)
    return dataclasses.replace(plan_on(task, task.source.size, "all rows"), reason=reason)


def plan_after_steps(task: Task, reason: str) -> Plan:
    """All the rows, in place of a model that has been growing. SMO keeps to the tolerance of its steps."""
    plan = plan_on_all_rows(task, reason)
    if plan.method != Method.SMO or task.is_differentiated:
        return plan
    tol = min(task.options.tol or STEPS_TOL, STEPS_TOL)
    return dataclasses.replace(plan, tol=tol, aim=tol, is_rough=True)


def plan_cross_validation(task: Task) -> Plan:
    """Ridge with every penalty in `task.C`, from one decomposition for each fold."""
    source = task.source
    # The matrix, its eigenvectors, LAPACK's workspace and a fold's blocks make about seven copies.
    job, remedy = f"Cross-validating ridge on {source.size:,} rows", "use GradientSearchCV(KernelRidge())"
    machine = source.machine.reserve("decomposition", 7 * FLOAT64.itemsize * source.size**2, job, remedy)
    plan = plan_exactly(task, BasisKind.ROWS, source.size, "all rows", "one decomposition serves every alpha")
    if plan.basis == BasisKind.FEATURES:
        return dataclasses.replace(plan, memory=machine.reserved)
    direct: dict[str, Any] = {
        "allowed_rounding": 0,
        "max_iter": None,
        "fallback": None,
        "storage": Storage.STORED,
    }
    return dataclasses.replace(plan, method=Method.EIGENVALUES, memory=machine.reserved, **direct)


def may_use_all_rows(task: Task) -> bool:
    return not task.is_streamed and (task.options.max_centers or np.inf) >= task.source.size


def exact_effort(task: Task) -> float:
    """What a support vector costs the exact solver, against one in the dual of a single target."""
    if task.options.optimizer or not _may_be_exact(task, 0):
        return np.inf
    if task.is_least_squares or isinstance(task.loss, MulticlassHinge):  # the columns share kernel values
        return 1
    # More columns slow the steps down too, and more so if each is a problem of its own.
    return task.y.shape[1] ** (0.5 if isinstance(task.loss, JointLoss) else 0.25)


def most_centers(task: Task) -> tuple[int, str]:
    """The largest size that a model may grow to, and what sets it."""
    source = task.source
    room = (source.machine if task.is_streamed else source.reserve(source.machine, FLOAT32)).free
    most = min(task.options.max_centers or source.size, source.size)
    limit = "max_centers" if most < source.size else "all rows"
    while most > 64 and preconditioner_bytes(most, block_length(most, room, source.is_definite)) > room:
        most, limit = 2 ** math.ceil(math.log2(most) - 1), "memory_budget"
    return most, limit


def _has_feature_weights(task: Task) -> bool:
    if type(task.source.kernel) is not Linear:
        return False
    n_features = task.source.rows.shape[1]
    return n_features <= Hardware.current().sizes.most_features and (
        task.is_streamed or n_features <= task.source.size
    )


def _may_be_exact(task: Task, n_centers: int) -> bool:
    """Whether "auto" may use the exact solver in place of steps."""
    if task.options.solver != "auto" or task.is_streamed:
        return False
    if not isinstance(task.loss, PiecewiseQuadratic | MulticlassHinge | Logistic | Softmax):
        return False
    room = task.source.reserve(task.source.machine, FLOAT64 if n_centers else FLOAT32).free
    return _feature_bytes(task, n_centers) <= room and task.source.is_definite


def _feature_bytes(task: Task, n_centers: int) -> int:
    """What the exact solver needs for Nyström's features and their copies."""
    if task.is_least_squares:
        return 0
    return 32 * bucket(task.source.size) * n_centers + preconditioner_bytes(n_centers, None)


def _steps_plan(task: Task, basis: BasisKind, size: int, limit: str) -> Plan:
    options, source = task.options, task.source
    is_streamed = task.is_streamed and basis != BasisKind.ROWS
    if is_streamed:
        reason = "the rows are read a chunk at a time"
    elif options.solver == "sgd":
        reason = "stochastic steps were asked for"
    else:
        reason = f"each pass over the rows costs only {size:,} {basis}' worth of work for a row"
    tol = options.tol or STEPS_TOL
    plan = Plan(
        method=Method.STREAMED_STEPS if is_streamed else Method.STEPS,
        reason=reason,
        basis=basis,
        size=size,
        centers_limit=limit,
        tol=tol,
        aim=tol,
        max_iter=options.max_iter,
        # The linear kernel's cost is in reading X, and unscaled features need the digits.
        allowed_rounding=tol if basis != BasisKind.FEATURES and _may_round(task) else 0,
        budget=source.budget,
    )
    machine = source.machine if is_streamed else _with_rows(task, plan)
    # The positive part of an indefinite matrix can only be had by taking its rows as centres.
    if basis == BasisKind.CENTERS or not source.is_definite:
        machine, block = reserve_preconditioner(machine, size, source.is_definite)
        return dataclasses.replace(plan, block=block, memory=machine.reserved)
    return plan_memory(task, plan, machine)


def plan_exactly(task: Task, basis: BasisKind, size: int, limit: str, reason: str) -> Plan:
    """Choose among the exact methods, by the loss."""
    options, source, loss = task.options, task.source, task.loss
    is_ridge = task.is_least_squares and task.problem_sizes is None
    default = RIDGE_TOL if is_ridge and basis != BasisKind.CENTERS else EXACT_TOL
    # A tolerance meant for steps would be a loose one here, so with "auto" it can only tighten.
    is_asked_for = options.solver == "exact" or task.is_constrained
    tol = (options.tol or default) if is_asked_for else min(options.tol or default, default)
    plan = Plan(Method.SMO, reason, basis, size, limit, tol, tol, options.max_iter, 0, source.budget)
    if is_ridge:
        return _ridge_plan(task, plan)

    method = _method_for(task)
    has_kinks = isinstance(loss, PiecewiseQuadratic | MulticlassHinge)
    is_small = source.size <= Hardware.current().sizes.polished_rows
    aim = (
        POLISHED_TOL
        if task.is_differentiated and has_kinks and is_small and POLISHED_TOL < tol <= default
        else tol
    )
    # SMO checks its answer afresh and a trace has one precision, so neither needs a matrix as fine as `aim`.
    rounding = max(aim, default) if method == Method.SMO or source.is_traced else aim
    # With "auto" the limit counts epochs, and these methods' iterations each touch a row or two.
    rows_in_iteration = source.size if has_kinks and options.solver == "auto" else 1
    plan = dataclasses.replace(
        plan,
        method=method,
        aim=aim,
        max_iter=options.max_iter and options.max_iter * rows_in_iteration,
        allowed_rounding=rounding if _may_round(task) else 0,
        has_cells=method == Method.SMO and basis == BasisKind.ROWS and _has_neighbourhoods(task),
    )
    machine = _with_rows(task, plan)
    if basis == BasisKind.CENTERS:
        job = f"The exact solver on {source.size:,} rows and {size:,} centres"
        machine = machine.reserve(
            "features", _feature_bytes(task, size), job, "use solver='sgd' or n_centers='all'"
        )
    return plan_memory(task, plan, machine)


def _has_neighbourhoods(task: Task) -> bool:
    """Cells must be cheap to cut and sure to be solved, and their steps would not count towards a limit."""
    source, sizes = task.source, Hardware.current().sizes
    longest = source.size if task.problem_sizes is None else int(task.problem_sizes.max())
    return (
        isinstance(source.kernel, StationaryKernel | Mahalanobis)
        and longest > sizes.undivided_rows
        and source.row_length < sizes.long_row
        and not (source.is_traced or task.is_constrained or task.options.max_iter)
    )


def _method_for(task: Task) -> Method:
    loss = task.loss
    if isinstance(loss, PiecewiseQuadratic):
        return Method.SMO
    if isinstance(loss, MulticlassHinge):
        return Method.JOINT_HINGE
    if isinstance(loss, JointLoss) and not isinstance(loss, Softmax):
        raise ValueError(f"There is no exact solver for {type(loss).__name__}. Use solver='sgd'.")
    if task.is_constrained:
        raise ValueError(f"With C=inf, {type(loss).__name__} has no minimum to find. Use a finite C.")
    return Method.NEWTON


def _ridge_plan(task: Task, plan: Plan) -> Plan:
    """The quickest way to solve the linear system, with the surer ones as its fallbacks."""
    source, sizes, n_rows = task.source, Hardware.current().sizes, task.source.size
    if plan.basis == BasisKind.CENTERS:
        rounding = RIDGE_ROUNDING if sizes.tries_float32_least_squares and _may_round(task) else 0
        plan = dataclasses.replace(plan, method=Method.CG, allowed_rounding=rounding)
        machine = source.machine if task.is_streamed else _with_rows(task, plan)
        machine, block = reserve_preconditioner(machine, plan.size, source.is_definite)
        if task.is_streamed:
            plan = dataclasses.replace(plan, reason="the rows are read a chunk at a time")
        return dataclasses.replace(plan, block=block, memory=machine.reserved)

    # A gradient is taken through the features only if there are few of them.
    is_free = type(source.kernel) is Linear and not (source.is_traced or task.is_differentiated)
    if needs_features(source) if is_free else plan.basis == BasisKind.FEATURES:
        plan = dataclasses.replace(plan, method=Method.LEAST_SQUARES, basis=BasisKind.FEATURES)
        return dataclasses.replace(plan, size=source.rows.shape[1], memory=_with_rows(task, plan).reserved)

    plan = dataclasses.replace(plan, basis=BasisKind.ROWS, size=n_rows)
    direct = _direct_ridge_plan(task, plan)
    # A factorisation costs rows / 3 multiply-adds for each entry, and an iteration one for each target.
    break_even = n_rows // (3 * (sizes.entry_cost + task.y.shape[1]))
    if direct and (n_rows <= sizes.direct_rows or (break_even <= 10 and not source.is_traced)):
        return direct
    plan = dataclasses.replace(
        plan, method=Method.CG, allowed_rounding=RIDGE_ROUNDING if _may_round(task) else 0
    )
    if direct and not source.is_traced and (plan.max_iter or np.inf) > 2 * break_even:
        fallback = dataclasses.replace(direct, reason="conjugate gradients had not converged")
        plan = dataclasses.replace(plan, max_iter=2 * break_even, fallback=fallback)
    return plan_memory(task, plan, _with_rows(task, plan))


def _direct_ridge_plan(task: Task, plan: Plan) -> Plan | None:
    """A factorisation of the whole matrix, if there is memory for the five or so copies that it makes."""
    source, size = task.source, 5 * FLOAT64.itemsize * bucket(task.source.size) ** 2
    machine = source.reserve(source.machine, FLOAT32)
    if size > machine.free:
        return None
    plan = dataclasses.replace(plan, memory=machine.set_aside("factorisation", size).reserved)
    spectral = dataclasses.replace(plan, method=Method.EIGENVALUES, max_iter=1)
    if np.size(task.C) > 1:  # one decomposition serves every penalty
        return spectral
    has_fallback = source.size <= Hardware.current().sizes.spectral_rows and not source.is_traced
    fallback = (
        dataclasses.replace(spectral, reason="the system is singular or indefinite") if has_fallback else None
    )
    return dataclasses.replace(
        plan, method=Method.CHOLESKY, max_iter=min(plan.max_iter or 10, 10), fallback=fallback
    )


def _may_round(task: Task) -> bool:
    return task.source.may_use_float32 or task.source.is_traced


def _with_rows(task: Task, plan: Plan) -> Machine:
    return task.source.reserve(task.source.machine, FLOAT32 if plan.allowed_rounding else FLOAT64)
