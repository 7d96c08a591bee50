"""Passes over streamed rows, until the objective is within `tol` of a lower bound.

The first epoch takes long steps, and finds the rows that the preconditioner's sample has missed. Each
later round has a sample that holds those rows. Its epochs keep one step length each, so that their
gradients add up to little, and their tangents make a good bound.
"""

import dataclasses
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, Self

import jax
import numpy as np

from kernax._runtime.arrays import Array, on_host, pad
from kernax._runtime.progress import Progress, Status, work_clock
from kernax.bases.basis import Basis
from kernax.losses.base import Loss, Tangent
from kernax.solvers.driver import Settings, Solution, drive
from kernax.solvers.sgd.certificate import Function
from kernax.solvers.sgd.chunks import Reader, StreamedRows
from kernax.solvers.sgd.lower_bound import Balancing, Plane, bound_from, tightened
from kernax.solvers.sgd.rounds import FIRST_ROUND
from kernax.solvers.sgd.sampling import priority_sample, shares
from kernax.solvers.sgd.steps import blend
from kernax.solvers.sgd.stream import Learner, Learning

MAX_EPOCHS = 256
# The steps' noise may use up this share of `tol`.
NOISE_SHARE = 0.5
# While the average still gains, it may be this many times the last epoch's gain.
GAIN_MULTIPLE = 3
# In the mean of the planes, a round's epoch t has a weight of about t².
FORGETTING = 3
TINY = np.finfo(float).tiny


class _Sums(NamedTuple):
    """What an epoch adds up: the frozen function's losses, those with outliers cut off, and the tangents."""

    losses: Array
    usual_losses: Array
    plane: Plane


class _Best(NamedTuple):
    function: Function
    objective: Array
    size: Array
    """The objective with outliers' losses cut off, against which the gap is measured."""
    imprecision: Array


class _State(NamedTuple):
    learning: Learning
    rate: Array
    frozen: Function
    """The average at the start of this epoch, whose losses the epoch adds up."""
    sums: _Sums
    importance: np.ndarray
    """Each row's leverage and, below that, its cost times its pull."""
    plane: Plane
    """The mean of the planes of this round's epochs."""
    tangents: Tangent
    """The sample's part of that."""
    last_objective: Array
    """That of the function frozen before."""
    best: _Best
    lower: Array
    next_tightening: Array
    n_chunks: Array
    is_finished: Array
    status: Status
    """Counts epochs, and is done at the end of each round."""


@dataclasses.dataclass
class _Round:
    """The solver for as long as one sample lasts."""

    learner: Learner
    rows: StreamedRows
    positions: np.ndarray
    odds: np.ndarray
    """The sample's rows, and how a preconditioner should draw from them."""
    epochs: range
    tol: float
    max_epochs: int
    read: Reader
    progress: Progress

    def _share(self, epoch: int) -> float:
        return min(FORGETTING / (epoch - self.epochs.start + 2), 1.0)

    def advance(self, state: _State, _: int) -> _State:
        count, epoch, total_cost = (
            int(state.n_chunks),
            int(state.status.n_iter),
            float(self.learner.total_cost),
        )
        chunk, start, stop = self.read(count)
        mean_cost = total_cost / len(self.rows.weights)
        learning, (survey, tangents, total) = on_host(
            self.learner.learn(state.learning, chunk, state.frozen, total_cost, mean_cost, state.rate)
        )
        cost = on_host(chunk.cost)
        usual = np.minimum(survey.losses, cost * on_host(self.learner.outlying_loss))
        sums = _Sums(survey.losses.sum(0), usual.sum(0), Plane((cost * tangents.offset).sum(0), total))
        dual_sizes = cost[:, 0] * np.abs(tangents.pull).sum(1)
        state.importance[:, start:stop] = np.stack([survey.leverages, dual_sizes])[:, : stop - start]
        own = slice(*np.searchsorted(self.positions, [start, stop]))
        for kept, new in zip(state.tangents, tangents, strict=True):
            kept[own] = blend(kept[own], new[self.positions[own] - start], self._share(epoch))
        state = state._replace(
            learning=learning, sums=jax.tree.map(np.add, state.sums, sums), n_chunks=np.int64(count + 1)
        )
        return state if (count + 1) % self.rows.n_chunks else self._end_epoch(state)

    def _end_epoch(self, state: _State) -> _State:
        epoch, sums = int(state.status.n_iter), state.sums
        _, penalty, imprecision = on_host(self.learner.describe(state.frozen))
        latest = _Best(state.frozen, penalty + sums.losses, penalty + sums.usual_losses, imprecision)
        state = state._replace(best=_better(latest, state.best))
        if epoch > 0:
            state = self._raise_bound(
                state._replace(plane=blend(state.plane, sums.plane, self._share(epoch)))
            )
            state = state._replace(rate=self._next_rate(state, latest))
        else:
            state = state._replace(rate=self._second_rate(state.learning))
        gaps = _gaps(state)
        is_broken = not np.isfinite(state.best.objective).all()
        is_finished = (
            np.all(gaps <= self.tol) or self.is_coarse(state) or is_broken or epoch + 1 >= self.max_epochs
        )
        return state._replace(
            frozen=state.learning.average,
            last_objective=latest.objective,
            sums=jax.tree.map(np.zeros_like, sums),
            status=Status(gaps.max(), np.int32(epoch + 1), np.bool_(is_finished or epoch == self.epochs[-1])),
            is_finished=np.bool_(is_finished),
        )

    def _raise_bound(self, state: _State) -> _State:
        best, epoch = state.best, state.status.n_iter
        bound = on_host(bound_from(self.learner, state.plane, best.function))
        lower = np.fmax(state.lower, bound.lower)
        wanted = best.objective + best.imprecision - best.size * self.tol / (1 + self.tol)
        if np.any(lower < wanted) and epoch >= state.next_tightening:
            sample, curvature = self.rows.sample(self.positions, 1.0), 2 * state.learning.moments.curvature
            balancing = Balancing(
                self.learner, state.plane, sample, jax.device_put(state.tangents), curvature
            )
            found = tightened(balancing, self.odds, best.function, wanted, self.progress)
            # A failed attempt costs a few epochs, so they grow rarer.
            lower, state = np.fmax(lower, found), state._replace(next_tightening=epoch + 1 + epoch // 4)
        return state._replace(lower=lower)

    def _second_rate(self, first: Learning) -> Array:
        """Constant steps raise the objective by about a quarter of their rate times their noise."""
        allowed = NOISE_SHARE * self.tol * float(self.learner.total_cost) * first.moments.loss
        return np.clip(4 * allowed / np.maximum(first.moments.noise, 1e-100), first.rate / 16, first.rate)

    def _next_rate(self, state: _State, latest: _Best) -> Array:
        """Steps may stray from the average by as much as it has lately gained, or as `tol` allows."""
        slack = latest.objective - on_host(bound_from(self.learner, state.sums.plane, state.frozen).model)
        gain = state.last_objective - latest.objective if state.status.n_iter > 1 else 0
        allowed = np.maximum(NOISE_SHARE * self.tol * state.best.size, GAIN_MULTIPLE * gain)
        return state.learning.rate * np.clip(allowed / np.maximum(slack, allowed / 4 + TINY), 1 / 4, 4) ** 0.5

    def next_round(self, state: _State) -> tuple[Self, _State]:
        """A sample of the rows that matter now, and a preconditioner that stiffens those near a bend."""
        rows, epoch = self.rows, int(state.status.n_iter)
        importance = shares(rows.weights.astype(np.float32), *state.importance)
        positions, stands_for = priority_sample(importance, rows.sample_size, np.random.default_rng(epoch))
        sample = rows.sample(positions, stands_for)
        odds = pad(importance[positions] * stands_for, len(sample.y)).astype(float)
        curvatures = on_host(self.learner.curvatures(state.learning, sample))
        learning = state.learning._replace(current=state.learning.average)
        learner, learning = self.learner.preconditioned(
            learning, sample, on_host(sample.cost)[:, 0] * curvatures, odds * np.maximum(curvatures, 1)
        )
        epochs = range(epoch, max(2 * epoch, FIRST_ROUND))
        solver = dataclasses.replace(self, learner=learner, positions=positions, odds=odds, epochs=epochs)
        return solver, state._replace(
            learning=on_host(learning), status=state.status._replace(done=np.False_)
        )

    def is_coarse(self, state: _State) -> bool:
        """Whether rounding takes up more of `tol` than the steps' noise leaves."""
        is_coarse = state.best.imprecision > (1 - NOISE_SHARE) * self.tol * state.best.size
        return bool(np.any(is_coarse & (_gaps(state) > self.tol)))

    def assess(self, function: Function, n_chunks: int) -> _Best:
        """The function's objective, which is an estimate unless it is taken from all the chunks."""
        _, penalty, imprecision = on_host(self.learner.describe(function))
        losses = sum(
            on_host(self.learner.survey(function, self.rows.chunk(number)).losses).sum(0)
            for number in range(n_chunks)
        )
        losses *= self.rows.weights.sum() / self.rows.weights[: self.rows.edges[n_chunks]].sum()
        return _Best(function, penalty + losses, penalty + losses, imprecision)


def _better(new: _Best, old: _Best) -> _Best:
    return jax.tree.map(lambda *pair: np.where(new.objective < old.objective, *pair), new, old)


def _gaps(state: _State) -> np.ndarray:
    _, objective, size, imprecision = state.best
    gap = np.maximum(objective + imprecision - state.lower, 0)
    relative = np.divide(gap, size - gap, out=np.full_like(gap, np.inf), where=gap < size)
    return np.where(objective == 0, 0, relative)


def _first_state(learning: Learning, n_rows: int, sample_length: int) -> _State:
    start, zeros = learning.average, np.zeros_like(learning.rate)
    plane = Plane(zeros, jax.tree.map(np.zeros_like, start))
    return _State(
        learning=learning,
        rate=zeros,
        frozen=start,
        sums=_Sums(zeros, zeros, plane),
        importance=np.zeros((2, n_rows), np.float32),
        plane=plane,
        tangents=Tangent(*(np.zeros((sample_length, len(like))) for like in (start.intercept, zeros))),
        last_objective=zeros,
        best=_Best(start, zeros + np.inf, zeros, zeros),
        lower=zeros,
        next_tightening=np.int32(0),
        n_chunks=np.int64(0),
        is_finished=np.False_,
        status=Status.initial(zeros.dtype),
    )


def solve_streamed(
    basis: Basis,
    loss: Loss,
    rows: StreamedRows,
    settings: Settings,
    init: Solution | None,
) -> Solution:
    """The function of least objective among the averages, with its coefficients padded."""
    tol, max_epochs, progress = settings.tol, settings.max_iter or MAX_EPOCHS, settings.progress
    positions = np.arange(rows.sample_size)
    sample, total_cost = rows.sample(positions, 1.0), float(rows.C * rows.weights.sum())
    odds = on_host(sample.cost)[:, 0]
    began = work_clock()
    learner, learning = jax.block_until_ready(
        Learner.start(basis, loss, sample, odds, total_cost, settings.fit_intercept, settings.optimizer, init)
    )
    seconds_to_precondition = work_clock() - began
    state = _first_state(on_host(learning), len(rows.weights), len(odds))
    with ThreadPoolExecutor(1) as thread:
        solver = _Round(
            learner, rows, positions, odds, range(1), tol, max_epochs, Reader(rows, thread), progress
        )
        state = drive(solver.advance, state, progress)
        while not state.is_finished and progress.may_begin(seconds_to_precondition):
            solver, state = solver.next_round(state)
            state = drive(solver.advance, state, progress)

    best, (gap, n_iter, _), is_coarse = state.best, state.status, solver.is_coarse(state)
    if not gap <= tol:  # the average is an epoch newer, and out of time one chunk must judge it
        n_chunks = 1 if progress.must_stop else rows.n_chunks
        best = solver.assess(best.function, n_chunks) if progress.must_stop else best
        best = _better(solver.assess(state.learning.average, n_chunks), best)
    coef = on_host(solver.learner.describe(best.function)[0])
    return Solution(coef, best.function.intercept, best.objective.sum(), gap, n_iter, gap <= tol, is_coarse)
