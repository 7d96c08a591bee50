"""Stochastic steps that remember nothing about a row, and so can take the rows a chunk at a time.

Each row's pull is implicit: it allows for how far the row's own step will move it. No step is longer
than Polyak's, which would take the batch's linearised objective to zero. That objective is convex and
never negative, so the squared distance to the optimum can grow by at most twice the step times the
optimum's own objective, however poor the preconditioner (Asi and Duchi, 2019). The answer is the
average of the steps.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kernax._runtime.arrays import Array, on_host, pad, ratio, tile_length
from kernax._runtime.compiling import compiled
from kernax._runtime.pytree import PyTree
from kernax.bases.basis import Basis
from kernax.bases.preconditioners import Preconditioner
from kernax.losses.base import Loss, Tangent
from kernax.matrices.matrix import rounding
from kernax.solvers.driver import Solution, Transformation
from kernax.solvers.sgd.certificate import Function, measure_risk
from kernax.solvers.sgd.chunks import Chunk
from kernax.solvers.sgd.optimizer import Optimizer
from kernax.solvers.sgd.rounds import LEAST_STIFFNESS
from kernax.solvers.sgd.shrinking import secant_curvature
from kernax.solvers.sgd.steps import FORGETTING, blend

BATCH = 2304
# The share of a Newton step that a full batch takes at first.
FIRST_STEP = 2.0
# Steps start to shrink after this many full batches.
PATIENCE = 5
# The loss's curvature falls as rows stop pulling, and steps can lengthen until it is this share of the first.
LEAST_LEVEL = 1 / 16


class Survey(NamedTuple):
    """What each of a chunk's rows means to a function. Both parts include the row's cost."""

    losses: Array
    leverages: Array
    """At most 1, which marks a row that nothing in the preconditioner's sample resembles."""


class Pass(NamedTuple):
    """What learning from a chunk leaves, besides the steps."""

    survey: Survey
    tangents: Tangent
    total: Function
    """Σ_i cost_i·pull_i·(k(x_i, ·) + 1), for those tangents."""


class Moments(NamedTuple):
    """Running means for each problem."""

    loss: Array
    pull: Array
    share_pulling: Array
    noise: Array
    """A batch's squared gradient, as the preconditioner measures it, times its rows."""

    @property
    def curvature(self) -> Array:
        """The loss's, over the distance from a typical score to its target."""
        return ratio(self.pull**2, self.loss * self.share_pulling)


class Learning(NamedTuple):
    current: Function
    average: Function
    n_seen: Array
    """The rows learnt from so far, repeats included."""
    moments: Moments
    rate: Array
    """For each problem, the last batch's step over its number of rows."""
    overlap: Array
    optimizer_state: Any


class Learner(PyTree):
    basis: Any
    """A `Basis`. It is left out of a program's results, which would copy it."""
    loss: Loss
    optimizer: Optimizer
    fit_intercept: Array
    level: Array
    """The loss's curvature, as the preconditioner assumes it."""
    total_cost: Array
    """That of all the rows, as the preconditioner assumes it."""
    outlying_loss: Array
    typical_residual: Array

    @classmethod
    def start(
        cls,
        basis: Basis,
        loss: Loss,
        sample: Chunk,
        odds: Array,
        total_cost: float,
        fit_intercept: bool,
        optimizer: Transformation | None,
        init: Solution | None,
    ) -> tuple["Learner", Learning]:
        """The sample stands for all the rows, and the preconditioner draws from it by `odds`."""
        guess = init and Function(pad(init.coef, basis.size), init.intercept)
        basis, intercept = basis.replace(matrix=sample.matrix), np.array(fit_intercept, sample.y.dtype)
        learner, state = _start(basis, loss, sample, total_cost, intercept, optimizer, guess)
        return learner.replace(basis=basis).preconditioned(state, sample, on_host(sample.cost)[:, 0], odds)

    def preconditioned(
        self, state: Learning, sample: Chunk, shape: np.ndarray, odds: np.ndarray
    ) -> tuple["Learner", Learning]:
        """With a new preconditioner, whose curvature is spread over the sample's rows as `shape` is."""
        stiffness = on_host(self.level)[0] * float(self.total_cost) * shape / shape.sum()
        preconditioner = precondition(
            self.basis.replace(matrix=sample.matrix), stiffness, self.fit_intercept, odds
        )
        optimizer = self.optimizer.replace(preconditioner=preconditioner)
        state = state._replace(optimizer_state=optimizer.start(state.current))
        return self.replace(optimizer=optimizer), state

    @property
    def preconditioner(self) -> Preconditioner:
        return self.optimizer.preconditioner

    def _survey(self, rows: Array, y: Array, cost: Array, scores: Array, probed: Array) -> Survey:
        leverages = self.level[0] * cost[:, 0] * self.preconditioner.leverage(rows, probed)
        return Survey(cost * self.loss.per_problem(y, scores), jnp.minimum(leverages, 1))

    @compiled()
    def survey(self, function: Function, chunk: Chunk) -> Survey:
        columns = jnp.hstack([self.basis.coefficients(function.weights), self.preconditioner.probes])
        values, probed = jnp.split(chunk.matrix.product(columns), [chunk.y.shape[1]], axis=1)
        return self._survey(chunk.matrix.rows.index, chunk.y, chunk.cost, values + function.intercept, probed)

    @compiled()
    def curvatures(self, state: Learning, chunk: Chunk) -> Array:
        """How much each row's loss curvatures near the average's scores, with the problems counted alike."""
        coef, moments = self.basis.coefficients(state.average.weights), state.moments
        scores = chunk.matrix.product(coef) + state.average.intercept
        curvatures = secant_curvature(self.loss, chunk.y, scores, ratio(moments.loss, moments.pull))
        curvatures = ratio(curvatures, jnp.sum(chunk.cost * curvatures, axis=0) / chunk.cost.sum())
        return jnp.mean(curvatures, axis=1) + LEAST_STIFFNESS

    @compiled()
    def learn(
        self,
        state: Learning,
        chunk: Chunk,
        frozen: Function,
        total_cost: Array,
        mean_cost: Array,
        rate: Array,
    ) -> tuple[Learning, Pass]:
        """One pass over the chunk, which also surveys it for the `frozen` function.

        A problem whose `rate` is zero takes steps that shrink as 1/√t.
        """
        basis, loss, preconditioner = self.basis.replace(matrix=chunk.matrix), self.loss, self.preconditioner
        n_rows, n_columns = chunk.matrix.n_rows, chunk.y.shape[1]
        # A batch with fewer rows than there are weights is noisy, and earns only part of a step.
        full = max(min(BATCH, 4 * basis.size), basis.size, 288)
        length = tile_length(len(chunk.y), full * len(chunk.matrix.hardware.devices))
        fixed = jnp.hstack([basis.coefficients(frozen.weights), preconditioner.probes])
        overlap = basis.follow_overlap(state.overlap, state.current.weights)

        def learn_from(number: Array, carry: tuple[Learning, Pass]) -> tuple[Learning, Pass]:
            state, so_far = carry
            current, rows = state.current, number * length + jnp.arange(length, dtype=jnp.int32)
            size = jnp.minimum(n_rows - number * length, length).astype(chunk.y.dtype)
            shrinking = self._shrinking_step(state, size, full, total_cost)
            # Where the penalty is all the curvature there is, a longer step than Newton's would overshoot.
            step = jnp.minimum(jnp.where(rate > 0, rate * size, shrinking), 1)
            stands_for = total_cost / (mean_cost * size)

            def respond(products: Array, own: tuple[Array, Array, Array]) -> tuple[Array, tuple]:
                rows, y, cost = own
                values, old_values, probed = jnp.split(products, [n_columns, 2 * n_columns], axis=1)
                scores = values + current.intercept
                compliance = step * stands_for * cost * preconditioner.leverage(rows, probed)[:, None]
                losses = loss.per_problem(y, scores)
                flat = Tangent(jnp.zeros_like(y), jnp.zeros_like(losses))
                tangent = loss.move_tangent(y, scores, flat, 1 / jnp.maximum(compliance, 1e-12))
                sizes = loss.pool(jnp.abs(tangent.pull))
                linearised = tangent.offset - loss.pool(tangent.pull * scores)
                notes = jnp.stack([linearised, jnp.minimum(losses, self.outlying_loss), sizes, sizes > 0], 1)
                survey = self._survey(rows, y, cost, old_values + frozen.intercept, probed)
                return cost * tangent.pull, (cost[:, None] * notes, (survey, tangent))

            columns = jnp.hstack([basis.coefficients(current.weights), fixed])
            own = (jnp.minimum(rows, n_rows - 1), chunk.y[rows], chunk.cost[rows])
            weights, amounts, (notes, per_row) = basis.round_trip(own[0], columns, respond, own)
            total, sums = Function(weights, amounts.sum(0)), notes.sum(0)
            gradient = preconditioner.encode(
                current.weights + overlap - stands_for * total.weights, -stands_for * total.intercept
            )
            slope = loss.pool(jnp.sum(gradient**2, axis=0))
            penalty = loss.pool(jnp.sum(current.weights * (current.weights + overlap), axis=0)) / 2
            polyak = ratio(jnp.maximum(penalty + stands_for * sums[0], 0), slope)
            current, optimizer_state = self.optimizer.step(
                current, jnp.minimum(step, polyak) * gradient, state.optimizer_state
            )

            share = FORGETTING * size / (state.n_seen + FORGETTING * size)
            means = sums / (mean_cost * size)
            seen = Moments(means[1], means[2], means[3], noise=slope * size)
            state = Learning(
                current=current,
                average=blend(state.average, current, share),
                n_seen=state.n_seen + size,
                moments=blend(state.moments, seen, jnp.minimum(share, 0.2)),
                rate=step / size,
                overlap=overlap,
                optimizer_state=optimizer_state,
            )
            survey, tangents = jax.tree.map(
                lambda whole, batch: lax.dynamic_update_slice_in_dim(whole, batch, rows[0], 0),
                (so_far.survey, so_far.tangents),
                per_row,
            )
            return state, Pass(survey, tangents, jax.tree.map(jnp.add, so_far.total, total))

        zeros = jnp.zeros((len(chunk.y), len(self.level)), chunk.y.dtype)
        nothing = Pass(
            Survey(zeros, zeros[:, 0]),
            Tangent(jnp.zeros_like(chunk.y), zeros),
            jax.tree.map(jnp.zeros_like, frozen),
        )
        return lax.fori_loop(0, -(-n_rows // length), learn_from, (state, nothing))

    def _shrinking_step(self, state: Learning, size: Array, full: int, total_cost: Array) -> Array:
        newton_share = (
            FIRST_STEP * jnp.minimum(size / full, 1) / jnp.sqrt(1 + state.n_seen / (PATIENCE * full))
        )
        n_columns = len(state.current.intercept)
        # A joint loss spreads its curvature over the classes, far from evenly: this suits 3 to 1,000 of them.
        sharing = 1 if len(self.level) == n_columns else 4 * n_columns**0.3
        return newton_share * sharing * self.level * self.total_cost / (state.moments.curvature * total_cost)

    @compiled()
    def describe(self, function: Function) -> tuple[Array, Array, Array]:
        """The function's coefficients, and for each problem its penalty and what rounding adds to that."""
        basis, weights = self.basis, function.weights
        coef, jitter_penalty = basis.coefficients(weights), basis.avoidable_jitter_penalty(weights)
        penalty, _ = basis.penalty(weights)
        noise = self.total_cost * self.level / LEAST_LEVEL * rounding(basis.matrix.entry_error, coef) ** 2 / 2
        return coef, self.loss.pool(penalty), self.loss.pool(jitter_penalty + noise)


@compiled()
def precondition(basis: Basis, stiffness: Array, fit_intercept: Array, odds: Array) -> Preconditioner:
    """A program of its own, because it is the slowest to compile and has several callers."""
    return basis.precondition(stiffness, fit_intercept, odds)


@compiled("choice")
def _start(
    basis: Basis,
    loss: Loss,
    sample: Chunk,
    total_cost: Array,
    fit_intercept: Array,
    choice: Transformation | None,
    init: Function | None,
) -> tuple[Learner, Learning]:
    _, y, cost = sample
    risk, constant, _ = measure_risk(basis, loss, y, cost, fit_intercept)
    pull, residual = risk.typical_pull, risk.typical_residual
    # The columns share a preconditioner, and those with a stiffer loss take shorter steps.
    level = jnp.full_like(pull, LEAST_LEVEL * jnp.min(pull / residual) * len(pull) / y.shape[1])
    optimizer = Optimizer(None, jnp.sqrt(residual * pull * total_cost / (basis.size + 1)), choice)
    function = Function(jnp.zeros((basis.size, y.shape[1]), y.dtype), constant)
    if init is not None:
        function = Function(basis.weights(init.weights, cost, fit_intercept), fit_intercept * init.intercept)
    learner = Learner(None, loss, optimizer, fit_intercept, level, total_cost, risk.outlying_loss, residual)
    return learner, Learning(
        current=function,
        average=function,
        n_seen=jnp.zeros((), y.dtype),
        moments=Moments(pull * residual, pull, jnp.ones_like(pull), jnp.zeros_like(pull)),
        rate=jnp.zeros_like(pull),
        overlap=basis.overlap(function.weights),
        optimizer_state=None,
    )
