"""The minibatch step, and what happens at the end of an epoch."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kernax._runtime.arrays import Array, fixed_noise, ratio
from kernax._runtime.progress import Status
from kernax._runtime.pytree import PyTree, static
from kernax.bases.preconditioners import Preconditioner
from kernax.losses.base import Tangent
from kernax.matrices.lanes import select
from kernax.matrices.matrix import Selection
from kernax.solvers.sgd.certificate import Answer, Candidate, Function, Memory, Risk
from kernax.solvers.sgd.optimizer import Optimizer

# The averages forget the poor early iterates: step t has a weight of about t⁴ (Shamir and Zhang, 2013).
FORGETTING = 5
# XLA copies the state at the branch that ends a step, so a step is many batches.
BATCHES_PER_STEP = 64
# A step ends after about this many kernel values, to give Python its turn.
ENTRIES_PER_STEP = 2**29


class SGDState(NamedTuple):
    current: Function
    average: Function
    memory: Memory
    candidate: Candidate
    best: Answer
    scores: Array
    """The candidate's scores at the end of the last spell."""
    drift: Array
    """How far they had moved during that spell."""
    overlap: Array
    optimizer_state: Any
    age: Array
    """The epochs that the averages cover."""
    turn: Array
    """The batches done in this epoch."""
    is_finished: Array
    status: Status
    """Counts epochs, and is done at the end of each spell."""


class Spell(NamedTuple):
    """A few epochs over one set of rows."""

    active: Selection
    last_epoch: Array
    boost: Array
    """What the primal steps are multiplied by, as the rows that are set aside no longer resist them."""
    damping: Array
    """What both kinds of step are divided by."""


def blend(old: Any, new: Any, share: Array) -> Any:
    return jax.tree.map(lambda a, b: a + share * (b - a), old, new)


class Round(PyTree):
    """The solver for as long as one preconditioner lasts."""

    risk: Risk
    optimizer: Optimizer
    stiffness: Array
    """The curvature that the preconditioner assumes for each row, cost included."""
    dual_step: Array
    """For each row and problem, how far a unit of residual moves the pull."""
    primal_step: Array
    """For each problem, the share of a Newton step that a batch takes."""
    is_warm: Array
    """A warm start holds still for the first epoch, while the pulls it was given are added up."""
    tol: Array
    max_epochs: Array
    spell: Any
    """A `Spell`, once there is one."""
    batch_length: int = static()

    @property
    def preconditioner(self) -> Preconditioner:
        return self.optimizer.preconditioner

    @property
    def n_batches(self) -> Array:
        return -(-self.spell.active.size // self.batch_length)

    @property
    def has_every_row(self) -> Array:
        return self.spell.active.size == self.risk.basis.matrix.n_rows

    def step(self, state: SGDState) -> SGDState:
        most = len(self.risk.y) // self.batch_length
        noise = jnp.asarray(fixed_noise(61, most))[state.status.n_iter % 61]
        order = jnp.argsort(jnp.where(jnp.arange(most) < self.n_batches, noise, jnp.inf))
        first, basis = state.turn, self.risk.basis
        count = min(
            BATCHES_PER_STEP, 1 << (ENTRIES_PER_STEP // (self.batch_length * basis.size)).bit_length()
        )
        last = jnp.minimum(first + count, self.n_batches)
        is_due = first % (2 * BATCHES_PER_STEP) == 0
        overlap = lax.cond(
            is_due, basis.follow_overlap, lambda last, _: last, state.overlap, state.current.weights
        )
        state = state._replace(overlap=overlap)
        state = lax.fori_loop(first, last, lambda turn, state: self._learn_from(state, order[turn]), state)
        return lax.cond(state.turn == self.n_batches, self._end_epoch, lambda state: state, state)

    def _batch(self, number: Array) -> tuple[Array, Array]:
        """One of the equal runs of active rows: as positions, with padding out of range, and as real rows."""
        active, offsets = self.spell.active, jnp.arange(self.batch_length, dtype=jnp.int32)
        size, n_longer = jnp.divmod(active.size, self.n_batches)
        start, size = number * size + jnp.minimum(number, n_longer), size + (number < n_longer)
        rows = active.index[start + jnp.minimum(offsets, size - 1)]
        return jnp.where(offsets < size, rows, len(self.risk.y)), rows

    def _step_shares(self, rows: Array, probed: Array) -> Array:
        """Rows that the others do not pin down would overshoot, so they take shorter dual steps."""
        leverage = self.spell.boost * self.stiffness[rows] * self.preconditioner.leverage(rows, probed)
        return 1 / (1 + (self.n_batches - 1) * leverage[:, None])

    def _learn_from(self, state: SGDState, number: Array) -> SGDState:
        risk, basis, candidate = self.risk, self.risk.basis, state.candidate
        positions, rows = self._batch(number)
        columns = [
            basis.coefficients(state.current.weights),
            candidate.coefficients,
            self.preconditioner.probes,
        ]
        is_first = state.status.n_iter == 0

        def respond(
            products: Array, own: tuple[Array, Array, Tangent]
        ) -> tuple[Array, tuple[Tangent, Array]]:
            rows, is_real, old = own
            values, frozen, probed = jnp.split(products, np.cumsum([c.shape[1] for c in columns[:2]]), axis=1)
            dual_step = self.dual_step[rows] * self._step_shares(rows, probed) / self.spell.damping
            new = risk.loss.move_tangent(risk.y[rows], values + state.current.intercept, old, dual_step)
            return risk.cost[rows] * is_real[:, None] * (new.pull - ~is_first * old.pull), (new, frozen)

        own = (rows, positions == rows, Tangent(*(part[rows] for part in state.memory.tangents)))
        weights, amounts, (new, candidate_values) = basis.round_trip(rows, jnp.hstack(columns), respond, own)
        change = Function(weights, amounts.sum(0))
        memory = Memory(
            jax.tree.map(lambda whole, batch: whole.at[positions].set(batch), state.memory.tangents, new),
            jax.tree.map(jnp.add, state.memory.total, change),
        )

        # As in SAGA, the batch's change stands in for the change that every batch has yet to make.
        expected = jax.tree.map(lambda total, batch: total + self.n_batches * batch, memory.total, change)
        gradient = self.preconditioner.encode(
            state.current.weights + state.overlap - expected.weights, -expected.intercept
        )
        length = jnp.minimum(self.primal_step * self.spell.boost / self.spell.damping, 1)
        gradient *= length * ~(is_first & self.is_warm)
        n_steps = (state.age * self.n_batches + state.turn).astype(risk.y.dtype)
        current, optimizer_state = self.optimizer.step(state.current, gradient, state.optimizer_state)
        return state._replace(
            current=current,
            average=blend(state.average, current, FORGETTING / (n_steps + FORGETTING)),
            memory=memory,
            candidate=candidate._replace(values=candidate.values.at[positions].set(candidate_values)),
            optimizer_state=optimizer_state,
            turn=state.turn + 1,
        )

    def _end_epoch(self, state: SGDState) -> SGDState:
        risk, candidate, mean = self.risk, state.candidate, self.preconditioner.mean
        share = jnp.minimum((FORGETTING + 1) / (state.age + 1).astype(risk.y.dtype), 1)
        memory = blend(candidate.memory, state.memory, share)
        # The rows that are set aside are taken to be where they were, which makes the gap an estimate.
        is_aside = risk.basis.matrix.rows.mask & ~self.spell.active.marks(len(risk.y))
        last_known = is_aside[:, None] * (state.scores - candidate.function.intercept)
        candidate = candidate._replace(values=candidate.values.at[:, : risk.y.shape[1]].add(last_known))
        answer, scores = risk.assess(candidate, memory, mean)

        epoch = state.status.n_iter + 1
        state = state._replace(
            candidate=risk.freeze(state.average, memory, mean),
            age=state.age + 1,
            turn=jnp.zeros_like(state.turn),
            status=state.status._replace(n_iter=epoch),
        )
        recorded = self.record(state, answer)
        done = recorded.is_finished | (epoch >= self.spell.last_epoch)
        is_waypoint = self.has_every_row & (done | (epoch <= 2))
        best, gap, is_finished = select(
            self.has_every_row,
            (recorded.best, recorded.status.gap, recorded.is_finished),
            (state.best, state.status.gap, state.is_finished),
        )
        return state._replace(
            best=best,
            scores=jnp.where(is_waypoint, scores, state.scores),
            drift=jnp.where(is_waypoint, scores - state.scores, state.drift),
            is_finished=is_finished,
            status=Status(gap, epoch, done),
        )

    def record(self, state: SGDState, answer: Answer) -> SGDState:
        """Keep the better answer for each problem, and decide whether to go on."""
        # Objectives only decide between answers that both lack a bound.
        is_lower = jnp.isinf(state.best.gap) & (answer.objective <= state.best.objective)
        best = select((answer.gap < state.best.gap) | is_lower, answer, state.best)
        is_stuck = jnp.any((best.gap > self.tol) & (best.rounding > 1 / 2))
        has_failed = is_stuck | ~jnp.all(answer.objective >= 0) | jnp.isinf(answer.objective).any()
        gap = best.gap.max()
        is_finished = (gap <= self.tol) | (state.status.n_iter >= self.max_epochs) | has_failed
        return state._replace(best=best, is_finished=is_finished, status=state.status._replace(gap=gap))

    def overshoot(self) -> Array:
        """By how much the preconditioner, being approximate, understates one batch's curvature."""
        basis, preconditioner, (positions, rows) = self.risk.basis, self.preconditioner, self._batch(0)
        zero = jnp.zeros((), self.risk.y.dtype)
        own = (rows, positions == rows, fixed_noise(len(rows), 1))

        def power_step(turn: Array, carry: tuple[Function, Array]) -> tuple[Function, Array]:
            def respond(products: Array, own: tuple[Array, Array, Array]) -> tuple[Array, Array]:
                rows, is_real, noise = own
                stiffness = self.n_batches * self.spell.boost * (self.stiffness[rows] * is_real)[:, None]
                root = jnp.sqrt(stiffness * self._step_shares(rows, products[:, 1:]))
                vector = jnp.where(turn == 0, noise, root * (products[:, :1] + carry[0].intercept))
                return root * vector, vector

            columns = jnp.hstack([basis.coefficients(carry[0].weights), preconditioner.probes])
            weights, amounts, vector = basis.round_trip(rows, columns, respond, own)
            size = jnp.linalg.norm(vector)
            return Function(
                *preconditioner.decode(ratio(preconditioner.encode(weights, amounts.sum(0)), size))
            ), size

        return lax.fori_loop(
            0, 8, power_step, (Function(jnp.zeros((basis.size, 1), zero.dtype), zero[None]), zero)
        )[1]
