"""The outer loop. Each round is twice as long as the last, and has a preconditioner of its own.

The first treats all rows alike. Later ones stiffen only the rows near a bend of the loss, which at
large C are few, and that cuts the number of epochs several-fold.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from kernax._runtime.arrays import Array, on_host, pad, ratio, tile_length
from kernax._runtime.compiling import compiled
from kernax._runtime.progress import Status
from kernax._runtime.sizes import CPU
from kernax.bases.basis import Basis
from kernax.losses.base import JointLoss, Loss, Tangent
from kernax.solvers.driver import Settings, Solution, Transformation, repeat, run
from kernax.solvers.sgd.certificate import Answer, Function, Memory, Risk, measure_risk
from kernax.solvers.sgd.optimizer import Optimizer
from kernax.solvers.sgd.steps import Round, SGDState

MAX_EPOCHS = 1024
# Most fits at moderate C end within this, and so pay for only one preconditioner.
FIRST_ROUND = 8
# The share of a Newton step that a batch takes. From 0.1 to 0.5 the epochs differ little.
PRIMAL_STEP = 0.2
# Rows far from any bend keep this share of the top stiffness, in case they come back.
LEAST_STIFFNESS = 0.03
# A buffer is at least half full, so an epoch has at least half this many batches.
MIN_BATCHES = 36


class Search(NamedTuple):
    state: SGDState
    radius: Array
    """For each problem, how far the scores are expected to move in a round."""
    dual_sizes: Array
    """Each row's cost times its pull, at the start."""
    last_gap: Array
    """At the start of the last round."""
    caution: Array
    """What the steps are divided by, for the rounds that have gained nothing."""


def solve_sgd(
    basis: Basis,
    loss: Loss,
    y: Array,
    cost: Array,
    settings: Settings,
    init: Solution | None,
) -> Solution:
    """The solution, with its coefficients padded."""
    length = basis.matrix.height
    tol, max_epochs, optimizer = settings.tol, settings.max_iter or MAX_EPOCHS, settings.optimizer
    start = None
    if init is not None:
        dual = pad(0 * y if init.dual is None else init.dual, length)
        start = (Function(pad(init.coef, basis.size), init.intercept), dual)
    fit_intercept = np.array(settings.fit_intercept, y.dtype)
    risk, search = _start(basis, loss, pad(y, length), pad(cost, length)[:, None], fit_intercept, start)
    # A program returns copies of what passes through it, so the large parts are put back out here.
    risk = risk.replace(basis=basis)

    def run_round(search: Search) -> Search:
        solver, search = _next_round(risk, search, init is not None, tol, max_epochs, optimizer)
        jax.block_until_ready(solver)  # or building it would be timed as a step
        state = run(solver.replace(risk=risk), search.state, settings.progress)
        return search._replace(state=state._replace(optimizer_state=None))

    state = repeat(run_round, search, lambda search: search.state.is_finished, settings.progress).state
    if settings.progress.must_stop and not state.is_finished:
        state = state._replace(best=_best_so_far(risk, state))
    solution = on_host(_finish(risk, state, tol, max_epochs))
    return solution._replace(dual=solution.dual[: len(y)])


def batch_length(basis: Basis) -> int:
    """Short batches need fewer epochs, until they are far shorter than the list of weights."""
    length, hardware = basis.matrix.height, basis.matrix.hardware
    longest = max(hardware.sizes.batch_rows * len(hardware.devices), 9 * basis.size // 32)
    # With a weight for each row, that would be most of the rows.
    return tile_length(
        length, min(length // MIN_BATCHES, CPU.batch_rows if basis.norm_needs_values else longest)
    )


@compiled()
def _start(
    basis: Basis, loss: Loss, y: Array, cost: Array, fit_intercept: Array, init: tuple[Function, Array] | None
) -> tuple[Risk, Search]:
    risk, constant, dual_sizes = measure_risk(basis, loss, y, cost, fit_intercept)
    y, pull = risk.y, risk.typical_pull
    nothing = Function(jnp.zeros((basis.size, y.shape[1]), y.dtype), jnp.zeros_like(constant))
    empty = Memory(Tangent(jnp.zeros_like(y), jnp.zeros_like(dual_sizes)), nothing)
    function, memory = nothing._replace(intercept=constant), empty
    if init is not None:
        (coef, intercept), dual = init
        function = Function(basis.weights(coef, cost, fit_intercept), fit_intercept * intercept)
        if loss.can_start_anywhere:
            memory = Memory(empty.tangents._replace(pull=ratio(dual, cost)), nothing)
    unknown = jnp.full_like(pull, jnp.inf)
    state = SGDState(
        current=function,
        average=function,
        memory=memory,
        candidate=risk.freeze(function, empty, 0.0),
        best=Answer(function, unknown, unknown, jnp.zeros_like(unknown)),
        scores=jnp.zeros_like(y),
        drift=jnp.zeros_like(y),
        overlap=basis.overlap(function.weights),
        optimizer_state=None,
        n_steps=jnp.int32(0),
        is_finished=jnp.bool_(False),
        status=Status.initial(y.dtype),
    )
    return risk.replace(basis=None), Search(
        state, risk.typical_residual, dual_sizes, unknown.max(), jnp.ones((), y.dtype)
    )


@compiled("optimizer")
def _next_round(
    risk: Risk,
    search: Search,
    is_warm: Array,
    tol: Array,
    max_epochs: Array,
    optimizer: Transformation | None,
) -> tuple[Round, Search]:
    state, epoch = search.state, search.state.status.n_iter
    shape, level, radius = _curvatures(risk, search)
    shared_level = jnp.exp(jnp.mean(jnp.log(level)))
    stiffness = PRIMAL_STEP * shared_level * shape * risk.cost[:, 0]
    preconditioner = risk.basis.precondition(stiffness, risk.fit_intercept)
    unit = preconditioner.unit(
        risk.typical_residual * risk.typical_pull * risk.cost.sum(), risk.typical_pull * risk.cost.max()
    )
    solver = Round(
        risk=risk,
        optimizer=Optimizer(preconditioner, unit, optimizer),
        stiffness=stiffness,
        dual_step=shape[:, None] * level,
        primal_step=PRIMAL_STEP * shared_level / level,
        is_warm=is_warm,
        last_epoch=jnp.maximum(2 * epoch, FIRST_ROUND),
        tol=tol,
        max_epochs=max_epochs,
        batch_length=batch_length(risk.basis),
    )
    # The theory allows an overshoot of 1. Rows at a bound do not move, so 2 is nearly always safe.
    # Where it is not, the steps go round in circles, and a whole round leaves the gap as it was.
    gap = state.best.gap.max()
    caution = jnp.where(gap > 0.9 * search.last_gap, jnp.minimum(1.5 * search.caution, 4), search.caution)
    damping = caution * jnp.maximum(solver.overshoot() / 2, 1) ** 0.5
    state = state._replace(
        optimizer_state=solver.optimizer.start(state.current),
        n_steps=jnp.minimum(state.n_steps, solver.n_batches),  # so the averages start afresh
        status=state.status._replace(done=jnp.bool_(False)),
    )
    primal_step, dual_step = jnp.minimum(solver.primal_step / damping, 1), solver.dual_step / damping
    solver = solver.replace(risk=None, primal_step=primal_step, dual_step=dual_step)
    return solver, search._replace(state=state, radius=radius, last_gap=gap, caution=caution)


def secant_curvature(loss: Loss, y: Array, scores: Array, radius: Array) -> Array:
    """For each row and problem, how much the pull changes within `radius` of the scores, over `radius`."""
    along = y if isinstance(loss, JointLoss) else 1
    below, above = (loss.pull(y, scores + sign * radius * along) for sign in (-1, 1))
    return loss.pool(jnp.abs(below - above) * along) / radius


def _curvatures(risk: Risk, search: Search) -> tuple[Array, Array, Array]:
    """The loss's curvature over the distance that the scores may still move, and that distance.

    All problems share one preconditioner, so the curvature is a shape over rows times a level for each.
    """
    loss, state, is_first = risk.loss, search.state, search.state.status.n_iter == 0
    along = risk.y if isinstance(loss, JointLoss) else 1

    weight = risk.cost * secant_curvature(loss, risk.y, state.scores, search.radius)
    drift = jnp.sqrt(ratio(jnp.sum(weight * loss.pool(state.drift**2 * along), 0), weight.sum(0)))
    radius = jnp.clip(jnp.where(drift > 0, 3 * drift, jnp.inf), search.radius / 8, search.radius * 4)
    radius = jnp.clip(radius, 1e-6 * risk.typical_residual, 30 * risk.typical_residual)
    radius = jnp.where(is_first, risk.typical_residual / 3.5, radius)

    curvatures = secant_curvature(loss, risk.y, state.scores, radius) * (risk.cost > 0)
    curvatures = jnp.where(is_first, risk.typical_pull / radius, curvatures)
    level = jnp.where(curvatures.max(0) > 0, curvatures.max(0), risk.typical_pull / radius)
    # A row whose cost is far above any dual coefficient so far would be far too stiff at its full cost.
    dual_sizes = jnp.where(
        is_first, search.dual_sizes, risk.cost * loss.pool(jnp.abs(state.memory.tangents.pull))
    )
    largest_dual = 3 * ratio(jnp.sum(dual_sizes**2, 0), dual_sizes.sum(0))
    in_use = jnp.where(largest_dual > 0, jnp.minimum(largest_dual / (risk.cost * level * radius), 1), 1)
    return jnp.max(jnp.maximum(curvatures / level, LEAST_STIFFNESS) * in_use, axis=1), level, radius


@compiled()
def _best_so_far(risk: Risk, state: SGDState) -> Answer:
    """The last assessed answer is over an epoch old, so the present average is assessed too."""
    candidate = risk.freeze(state.average, state.memory, 0.0)
    values = risk.basis.matrix.product(candidate.coefficients) * risk.basis.matrix.rows.mask[:, None]
    answer, _ = risk.assess(candidate._replace(values=values), state.memory, 0.0)
    answer = answer._replace(gap=state.best.gap)  # a lower objective is no farther from the optimum
    return jax.tree.map(
        functools.partial(jnp.where, answer.objective < state.best.objective), answer, state.best
    )


@compiled()
def _finish(risk: Risk, state: SGDState, tol: Array, max_epochs: Array) -> Solution:
    (weights, intercept), objective, gaps, _ = state.best
    gap, n_iter = gaps.max(), state.status.n_iter
    hit_rounding = (gap > tol) & (n_iter < max_epochs)
    coef, dual = risk.basis.coefficients(weights), risk.cost * state.candidate.memory.tangents.pull
    return Solution(coef, intercept, objective.sum(), gap, n_iter, gap <= tol, hit_rounding, dual)
