"""The outer loops. Each round has a preconditioner of its own, and each of its spells a set of rows.

The first round treats all rows alike. Later ones stiffen only the rows near a bend of the loss, which at
large C are few, and that cuts the number of epochs several-fold.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from kernax._runtime.arrays import Array, namespace, on_host, pad, ratio, tile_length
from kernax._runtime.compiling import compiled, is_traced
from kernax._runtime.progress import Progress, Status
from kernax._runtime.sizes import CPU
from kernax.bases.basis import Basis
from kernax.losses.base import Loss, Tangent
from kernax.matrices.matrix import Selection
from kernax.solvers.driver import Settings, Solution, Transformation, repeat, run
from kernax.solvers.sgd.certificate import Answer, Function, Memory, Risk, measure_risk
from kernax.solvers.sgd.optimizer import Optimizer
from kernax.solvers.sgd.shrinking import check, choose_active, is_unsettled, secant_curvature, typical_drift
from kernax.solvers.sgd.steps import Round, SGDState, Spell

MAX_EPOCHS = 1024
# Most fits at moderate C end within this, and so pay for only one preconditioner.
FIRST_ROUND = 8
# While the gap is within `NEARLY` times `tol`, a new preconditioner any wider than `CHEAP_WIDTH` would cost
# more than the epochs that are left. The round then goes on, for up to `EXTENSION` times its length.
NEARLY, CHEAP_WIDTH, EXTENSION = 8, 512, 3
# It takes this many epochs to see how far the scores move.
FIRST_SPELL = 3
# Where the penalty is all the curvature there is, an epoch's steps add up to this many of Newton's,
NEWTON_STEPS = 4
# but one batch takes at most this share of one.
LONGEST_STEP = 0.2
# Rows far from any bend keep this share of the top stiffness, in case they come back.
LEAST_STIFFNESS = 0.03
# A buffer is at least half full, so an epoch has at least half this many batches.
MIN_BATCHES = 36


class Search(NamedTuple):
    state: SGDState
    active: Selection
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
        search = _run_spells(solver.replace(risk=risk), search, settings.progress)
        return search._replace(state=search.state._replace(optimizer_state=None))

    state = repeat(run_round, search, lambda search: search.state.is_finished, settings.progress).state
    if settings.progress.must_stop and not state.is_finished:
        state = state._replace(best=_best_so_far(risk, state))
    solution = on_host(_finish(risk, state, tol, max_epochs))
    return solution._replace(dual=solution.dual[: len(y)])


def _run_spells(solver: Round, search: Search, progress: Progress) -> Search:
    first = on_host(search.state.status.n_iter)
    last = first + namespace(first).maximum(first, FIRST_ROUND)
    extension = EXTENSION if solver.risk.basis.factor_width > CHEAP_WIDTH else 1

    def run_spell(search: Search) -> Search:
        own = solver.replace(spell=_next_spell(solver, search))
        state = run(own, search.state._replace(status=search.state.status._replace(done=np.False_)), progress)
        if is_traced(state):
            state = jax.lax.cond(own.has_every_row, lambda _, state: state, check, own, state)
        elif not (progress.must_stop or on_host(own.spell.active.size) == own.risk.basis.matrix.n_rows):
            state = check(own, state)
        return search._replace(state=state, active=choose_active(solver.risk, state, search.radius))

    def is_over(search: Search) -> Array:
        is_finished, (gap, epoch, _) = on_host((search.state.is_finished, search.state.status))
        is_nearly_done = (gap <= NEARLY * on_host(solver.tol)) & (epoch < extension * last)
        return is_finished | ((epoch >= last) & ~is_nearly_done)

    return repeat(run_spell, search, is_over, progress)


def batch_length(basis: Basis) -> int:
    """Short batches need fewer epochs, but spend their time on the preconditioner."""
    length, hardware = basis.matrix.height, basis.matrix.hardware
    longest = max(
        hardware.sizes.batch_rows * len(hardware.devices), 9 * basis.size // 32, 9 * basis.factor_width // 8
    )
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
        age=jnp.int32(0),
        turn=jnp.int32(0),
        is_finished=jnp.bool_(False),
        status=Status.initial(y.dtype),
    )
    every = Selection.where(basis.matrix.rows.mask, len(y))
    search = Search(state, every, risk.typical_residual, dual_sizes, unknown.max(), jnp.ones((), y.dtype))
    return risk.replace(basis=None), search


@compiled("optimizer")
def _next_round(
    risk: Risk,
    search: Search,
    is_warm: Array,
    tol: Array,
    max_epochs: Array,
    optimizer: Transformation | None,
) -> tuple[Round, Search]:
    state, length = search.state, batch_length(risk.basis)
    step = jnp.minimum(NEWTON_STEPS * length / search.active.size.astype(risk.y.dtype), LONGEST_STEP)
    shape, level, radius = _curvatures(risk, search)
    shared_level = jnp.exp(jnp.mean(jnp.log(level)))
    stiffness = step * shared_level * shape * risk.cost[:, 0]
    preconditioner = risk.basis.precondition(stiffness, risk.fit_intercept)
    unit = preconditioner.unit(
        risk.typical_residual * risk.typical_pull * risk.cost.sum(), risk.typical_pull * risk.cost.max()
    )
    solver = Round(
        risk=risk,
        optimizer=Optimizer(preconditioner, unit, optimizer),
        stiffness=stiffness,
        dual_step=shape[:, None] * level,
        primal_step=step * shared_level / level,
        is_warm=is_warm,
        tol=tol,
        max_epochs=max_epochs,
        spell=None,
        batch_length=length,
    )
    # Steps that are too long go round in circles, and a whole round leaves the gap as it was.
    gap = state.best.gap.max()
    caution = jnp.where(gap > 0.9 * search.last_gap, jnp.minimum(1.5 * search.caution, 4), search.caution)
    state = state._replace(
        optimizer_state=solver.optimizer.start(state.current),
        age=jnp.minimum(state.age, 1),  # so the averages start afresh
    )
    return solver.replace(risk=None), search._replace(
        state=state, radius=radius, last_gap=gap, caution=caution
    )


@compiled()
def _next_spell(solver: Round, search: Search) -> Spell:
    active, epoch = search.active, search.state.status.n_iter
    is_active = active.marks(len(solver.stiffness))
    in_play = jnp.sum(solver.stiffness * is_active)
    boost = jnp.clip(ratio(solver.stiffness.sum(), in_play), 1, jnp.maximum(1 / solver.primal_step.max(), 1))
    spell = Spell(active, epoch + jnp.maximum(epoch // 2, FIRST_SPELL), boost, None)
    # The theory allows an overshoot of 1, and 2 is nearly always safe. Rows at a bound take no part in it.
    moving = jnp.mean(is_unsettled(solver.risk, search.state), where=is_active, dtype=boost.dtype)
    overshoot = solver.replace(spell=spell).overshoot() * jnp.maximum(moving, 1 / 2)
    return spell._replace(damping=search.caution * jnp.maximum(overshoot / 2, 1) ** 0.5)


def _curvatures(risk: Risk, search: Search) -> tuple[Array, Array, Array]:
    """The loss's curvature over the distance that the scores may still move, and that distance.

    All problems share one preconditioner, so the curvature is a shape over rows times a level for each.
    """
    loss, state, is_first = risk.loss, search.state, search.state.status.n_iter == 0
    drift = typical_drift(risk, state, search.radius)
    radius = jnp.clip(jnp.where(drift > 0, 3 * drift, jnp.inf), search.radius / 8, search.radius * 4)
    radius = jnp.clip(radius, 1e-6 * risk.typical_residual, 30 * risk.typical_residual)
    radius = jnp.where(is_first, risk.typical_residual / 3, radius)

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
