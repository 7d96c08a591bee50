"""Stochastic steps that remember nothing about a row, and so can take the rows a chunk at a time.

Each row's pull is implicit: it allows for how far the row's own step will move it, which keeps rare
rows from overshooting. Steps shrink as 1/√t, and the answer is their average. There is no lower bound
to stop by, so the gap is an estimate, from how much the objective fell since half as many epochs.
"""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from kernax._arrays import Array, on_host, pad, tile_length
from kernax._compile import compiled
from kernax._hardware import Hardware, using
from kernax._pytree import PyTree, static
from kernax.losses.base import Loss, Tangent
from kernax.matrices.buffers import build_matrix
from kernax.matrices.matrix import KernelMatrix, rounding
from kernax.matrices.source import Source
from kernax.solvers.bases import Basis
from kernax.solvers.cg import ratio
from kernax.solvers.driver import Settings, Solution, Status, drive
from kernax.solvers.preconditioners import Preconditioner
from kernax.solvers.sgd.certificate import Function, measure_risk
from kernax.solvers.sgd.rounds import DEFAULT_TOL, PLAIN_STEPS
from kernax.solvers.sgd.steps import FORGETTING, blend

MAX_EPOCHS = 256
BATCH = 2304
# The share of a Newton step that a full batch takes at first.
FIRST_STEP = 2.0
# Steps start to shrink after this many full batches.
PATIENCE = 5
# The loss's curvature falls as rows stop pulling, and steps can lengthen until it is this share of the first.
LEAST_LEVEL = 1 / 16


class Chunk(NamedTuple):
    """Some rows against the centres. `y` and `cost` are padded, and padding has no cost."""

    matrix: KernelMatrix
    y: Array
    cost: Array

    @classmethod
    def of(cls, source: Source, y: Array, cost: Array, like: KernelMatrix, length: int) -> "Chunk":
        """The source's rows in a buffer of `length`, against the centres of `like`."""
        matrix = build_matrix(
            like.kernel, source.rows, source.index, like.Z, like.n_columns, source.origin, like.dtype, length
        )
        y = np.asarray(y).reshape(source.size, -1).take(np.arange(length), 0, mode="clip")
        return cls(matrix, *jax.device_put((y, pad(cost, length)[:, None])))


class Learning(NamedTuple):
    current: Function
    average: Function
    n_seen: Array
    """The rows learnt from so far, repeats included."""
    moments: Array
    """Running means of the loss, of the pull's size, and of whether a row pulls."""
    overlap: Array
    optimizer_state: Any


class Learner(PyTree):
    basis: Any
    """A `Basis`. It is left out of a program's results, which would copy it."""
    loss: Loss
    preconditioner: Preconditioner
    level: Array
    """The loss's curvature, as the preconditioner assumes it."""
    total_cost: Array
    """That of all the rows, as the preconditioner assumes it."""
    outlying_loss: Array
    unit: Array
    optimizer: optax.GradientTransformation = static()

    @classmethod
    def start(
        cls,
        basis: Basis,
        loss: Loss,
        sample: Chunk,
        total_cost: float,
        fit_intercept: bool,
        optimizer: optax.GradientTransformation | None,
        init: Solution | None,
    ) -> tuple["Learner", Learning]:
        guess = init and Function(pad(init.coef, basis.size), init.intercept)
        basis, intercept = basis.replace(matrix=sample.matrix), np.array(fit_intercept, sample.y.dtype)
        learner, state = _start(
            basis, loss, sample.y, sample.cost, total_cost, intercept, optimizer or PLAIN_STEPS, guess
        )
        return learner.replace(basis=basis), state

    @compiled()
    def learn(
        self, state: Learning, chunk: Chunk, total_cost: Array, mean_cost: Array, frozen: Function
    ) -> tuple[Learning, Array]:
        """One pass over the chunk. It also adds up the chunk's losses under the `frozen` function."""
        basis, loss, preconditioner = self.basis.replace(matrix=chunk.matrix), self.loss, self.preconditioner
        n_rows, n_columns = chunk.matrix.n_rows, chunk.y.shape[1]
        # A batch with fewer rows than there are weights is noisy, and earns only part of a step.
        full = max(min(BATCH, 4 * basis.size), basis.size, 288)
        length = tile_length(len(chunk.y), full * len(chunk.matrix.hardware.devices))
        fixed = jnp.hstack([basis.coefficients(frozen.weights), preconditioner.probes])
        overlap = basis.follow_overlap(state.overlap, state.current.weights)
        # A joint loss spreads its curvature over the classes, far from evenly: this suits 3 to 1,000 of them.
        sharing = 1 if len(self.level) == n_columns else 4 * n_columns**0.3

        def learn_from(number: Array, carry: tuple[Learning, Array]) -> tuple[Learning, Array]:
            state, frozen_losses = carry
            rows = number * length + jnp.arange(length, dtype=jnp.int32)
            size = jnp.minimum(n_rows - number * length, length).astype(chunk.y.dtype)
            mean_loss, mean_pull, pulling = state.moments
            level = ratio(mean_pull**2, mean_loss * pulling) * total_cost / self.total_cost
            step = FIRST_STEP * jnp.minimum(size / full, 1) / jnp.sqrt(1 + state.n_seen / (PATIENCE * full))
            # Where the penalty is all the curvature there is, a longer step than Newton's would overshoot.
            step = jnp.minimum(step * self.level * sharing / level, 1)
            stands_for = total_cost / (mean_cost * size)

            def respond(products: Array, own: tuple[Array, Array, Array]) -> tuple[Array, Array]:
                rows, y, cost = own
                values, old_values, probed = jnp.split(products, [n_columns, 2 * n_columns], axis=1)
                scores = values + state.current.intercept
                give = step * stands_for * cost * preconditioner.leverage(rows, probed)[:, None]
                losses = loss.per_problem(y, scores)
                pull = loss.move_tangent(
                    y, scores, Tangent(0 * y, 0 * losses), 1 / jnp.maximum(give, 1e-12)
                ).pull
                sizes = loss.pool(jnp.abs(pull))
                notes = [jnp.minimum(losses, self.outlying_loss), sizes, sizes > 0]
                return cost * pull, cost[:, None] * jnp.stack(
                    [*notes, loss.per_problem(y, old_values + frozen.intercept)], 1
                )

            columns = jnp.hstack([basis.coefficients(state.current.weights), fixed])
            own = (jnp.minimum(rows, n_rows - 1), chunk.y[rows], chunk.cost[rows])
            weights, amounts, notes = basis.round_trip(own[0], columns, respond, own)
            gradient = preconditioner.encode(
                state.current.weights + overlap - stands_for * weights, -stands_for * amounts.sum(0)
            )
            update, optimizer_state = self.optimizer.update(
                step * gradient / self.unit, state.optimizer_state, 0 * gradient
            )
            current = jax.tree.map(
                jnp.add, state.current, Function(*preconditioner.decode(self.unit * update))
            )
            n_seen, sums = state.n_seen + size, notes.sum(0)
            share = FORGETTING * size / (state.n_seen + FORGETTING * size)
            moments = blend(state.moments, sums[:3] / (mean_cost * size), jnp.minimum(share, 0.2))
            return Learning(
                current, blend(state.average, current, share), n_seen, moments, overlap, optimizer_state
            ), frozen_losses + sums[3]

        return lax.fori_loop(0, -(-n_rows // length), learn_from, (state, jnp.zeros_like(self.level)))

    @compiled()
    def describe(self, function: Function) -> tuple[Array, Array, Array]:
        """The function's coefficients, and for each problem its penalty and what rounding adds to that."""
        basis, weights = self.basis, function.weights
        coef, blur = basis.coefficients(weights), basis.avoidable_blur(weights)
        penalty, _ = basis.penalty(weights)
        noise = self.total_cost * self.level / LEAST_LEVEL * rounding(basis.matrix.entry_error, coef) ** 2 / 2
        return coef, self.loss.pool(penalty), self.loss.pool(blur + noise)


@compiled("optimizer")
def _start(
    basis: Basis,
    loss: Loss,
    y: Array,
    cost: Array,
    total_cost: Array,
    fit_intercept: Array,
    optimizer: optax.GradientTransformation,
    init: Function | None,
) -> tuple[Learner, Learning]:
    risk, constant, _ = measure_risk(basis, loss, y, cost, fit_intercept)
    pull, residual = risk.typical_pull, risk.typical_residual
    # The columns share a preconditioner, and those with a stiffer loss take shorter steps.
    level = jnp.full_like(pull, LEAST_LEVEL * jnp.min(pull / residual) * len(pull) / y.shape[1])
    preconditioner = basis.precondition(level[0] * total_cost * cost[:, 0] / cost.sum(), fit_intercept)
    function = Function(jnp.zeros((basis.size, y.shape[1]), y.dtype), constant)
    if init is not None:
        function = Function(basis.weights(init.weights, cost, fit_intercept), fit_intercept * init.intercept)
    unit = preconditioner.unit(residual * pull * total_cost, pull)
    learner = Learner(None, loss, preconditioner, level, total_cost, risk.outlying_loss, unit, optimizer)
    moments = jnp.stack([pull * residual, pull, jnp.ones_like(pull)])
    optimizer_state = optimizer.init(preconditioner.encode(*function))
    return learner, Learning(
        function, function, jnp.zeros((), y.dtype), moments, basis.overlap(function.weights), optimizer_state
    )


class _Epochs(NamedTuple):
    learning: Learning
    frozen: Function
    """The average at the start of this epoch, whose losses the epoch adds up."""
    losses: Array
    n_chunks: Array
    objectives: Array
    """Those of the frozen functions so far."""
    best: Function
    status: Status


def solve_streamed(
    learner: Learner,
    learning: Learning,
    load: Callable[[int], Chunk],
    n_chunks: int,
    n_rows: int,
    settings: Settings,
) -> Solution:
    """Pass over the chunks again and again, reading each while the one before is being learnt from."""
    tol = settings.tol or DEFAULT_TOL
    max_epochs = settings.max_iter or MAX_EPOCHS
    total_cost = float(learner.total_cost)
    hardware = Hardware.current()
    coming: dict[int, Future[Chunk]] = {}

    def read(count: int) -> Chunk:
        epoch, turn = divmod(count, n_chunks)
        with jax.enable_x64(True), using(hardware):  # threads inherit neither
            return load(int(np.random.default_rng(epoch).permutation(n_chunks)[turn]))

    def advance(state: _Epochs, _: int) -> _Epochs:
        count = int(state.n_chunks)
        chunk = coming.pop(count).result() if count in coming else read(count)
        coming[count + 1] = reader.submit(read, count + 1)
        learning, losses = on_host(
            learner.learn(state.learning, chunk, total_cost, total_cost / n_rows, state.frozen)
        )
        state = state._replace(learning=learning, losses=state.losses + losses, n_chunks=np.int64(count + 1))
        return state if (count + 1) % n_chunks else end_epoch(state)

    def end_epoch(state: _Epochs) -> _Epochs:
        epoch, objectives = int(state.status.n_iter), state.objectives.copy()
        objectives[epoch] = state.losses + on_host(learner.describe(state.frozen)[1])
        lowest = np.minimum.accumulate(objectives[: epoch + 1])
        best = jax.tree.map(
            lambda *pair: np.where(objectives[epoch] <= lowest[-1], *pair), state.frozen, state.best
        )
        # The first steps can leave a warm start worse off, so it is no yardstick.
        fall = np.abs(objectives[max(epoch // 2, 1)] - objectives[epoch]) if epoch > 1 else np.inf
        # An excess that shrinks as 1/√t is 2.4 times its fall since t/2.
        gap = np.max(3 * fall / np.maximum(lowest[-1], np.finfo(float).tiny))
        status = Status(gap, np.int32(epoch + 1), ~(gap > tol) | (epoch + 1 >= max_epochs))
        return state._replace(
            frozen=state.learning.average,
            losses=0 * state.losses,
            objectives=objectives,
            best=best,
            status=status,
        )

    learning = on_host(learning)
    zeros, start = np.zeros(len(learner.level)), learning.average
    state = _Epochs(
        learning,
        start,
        zeros,
        np.int64(0),
        np.full((max_epochs, len(zeros)), np.inf),
        start,
        Status.initial(zeros.dtype),
    )
    with ThreadPoolExecutor(1) as reader:
        state = drive(advance, state, settings.progress)
    gap, n_iter, _ = state.status
    function, objective = state.best, state.objectives.min(0)
    if not gap <= tol:  # the average is still improving, and is at least an epoch newer
        function, sample = state.learning.average, read(0)
        _, losses = on_host(learner.learn(state.learning, sample, total_cost, total_cost / n_rows, function))
        objective = losses * total_cost / on_host(sample.cost).sum() + on_host(learner.describe(function)[1])
    coef, _, imprecision = on_host(learner.describe(function))
    is_coarse = np.any(imprecision > tol * objective)
    return Solution(
        coef, function.intercept, objective.sum(), gap, n_iter, gap <= tol and not is_coarse, is_coarse
    )
