"""Streamed steps on a fitted model, for as long as its centres and its preconditioner last."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
import optax

from kernax._runtime.arrays import FLOAT64, bucket, cast, chunks, count_rows, on_host, pad
from kernax.bases.basis import Basis, Centers, Features
from kernax.bases.nystrom import is_definite
from kernax.estimators.sample import Sample
from kernax.kernels import Kernel
from kernax.losses import Loss
from kernax.matrices.predictor import Expansion
from kernax.matrices.source import Source
from kernax.matrices.sparse import dense
from kernax.solvers.driver import Solution
from kernax.solvers.sgd.chunks import Chunk
from kernax.solvers.sgd.stream import Learner, Learning
from kernax.training.basis import arrange_centers

# To a model with almost no loss, every mistake would be news. So it is taken to have at least this
# share of an outlier's loss on each row, which is about 1% of what a constant model has.
LEAST_LOSS = 1e-3


class Stepper(NamedTuple):
    """Its batches hold targets in place of class numbers, and costs in place of weights."""

    kernel: Kernel
    centers: np.ndarray | None
    """In the learner's order. A linear model has none."""
    origin: np.ndarray | None
    learner: Learner
    learning: Learning
    totals: tuple[Any, ...] = (1.0, 1.0, 1.0)
    """The cost, the leverage and each problem's objective, over the rows seen before it started."""

    @classmethod
    def start(
        cls,
        model: Expansion,
        intercept: np.ndarray,
        is_linear: bool,
        loss: Loss,
        sample: Sample,
        length: int,
        n_rows: int,
        fit_intercept: bool,
        optimizer: optax.GradientTransformation | None,
    ) -> "Stepper":
        """The sample stands for all the `n_rows` seen so far. A buffer of one `length` saves compiling."""
        coef, centers = model.coef, dense(model.centers)
        source = Source(model.kernel, sample.X, np.arange(len(sample.y)), model.budget, given_centers=centers)
        total_cost = sample.weights.sum()
        if is_linear:
            shift = fit_intercept * np.average(sample.X, axis=0, weights=sample.weights)
            source = dataclasses.replace(source, shift=shift)
            basis: Basis = Features.of(source.matrix(FLOAT64))
            chunk = Chunk.of(source, sample.y, sample.weights, basis.matrix, length)
            weights = centers.T @ coef
            ordered, guess = None, Solution.guess(weights, intercept + shift @ weights, None)
        else:
            order, block = arrange_centers(source, np.arange(len(coef)))
            chunk = Chunk.of(source, sample.y, sample.weights, source.matrix(FLOAT64, order), length)
            basis = Centers.of(chunk.matrix, FLOAT64, is_definite(source), block)
            ordered, guess = centers[order], Solution.guess(coef[order], intercept, None)
        # The sample was drawn by importance already, so its rows are now equally worth keeping.
        odds = pad(np.ones(len(sample.y)), len(chunk.y))
        learner, learning = Learner.start(
            basis, cast(on_host(loss), FLOAT64), chunk, odds, total_cost, fit_intercept, optimizer, guess
        )
        stepper = cls(
            model.kernel, ordered, source.origin, learner, learning._replace(n_seen=np.float64(n_rows))
        )
        _, leverages, losses = stepper._survey(sample, length)
        penalty, outlying_loss = on_host((learner.describe(learning.average)[1], learner.outlying_loss))
        objective = penalty + losses.sum(0) + LEAST_LOSS * total_cost * outlying_loss
        # A direction that no row has taken yet counts for one.
        return stepper._replace(totals=(total_cost, leverages.sum() + 1, objective))

    def _chunk(self, batch: Sample, length: int) -> Chunk:
        source = Source(self.kernel, batch.X, np.arange(len(batch.y)), 0, shift=self.origin)
        return Chunk.of(source, batch.y, batch.weights, self.learner.basis.matrix, length)

    def _survey(self, batch: Sample, length: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        size = len(batch.y)
        parts = [
            on_host(self.learner.survey(self.learning.average, self._chunk(batch.select(run), length)))
            for run in chunks(size, 1, length)
        ]
        losses, leverages = (np.concatenate(part)[:size] for part in zip(*parts, strict=True))
        cap = batch.weights[:, None] * on_host(self.learner.outlying_loss)
        return batch.weights, np.nan_to_num(leverages, nan=1), np.fmin(losses, cap)

    def news(self, batch: Sample) -> np.ndarray:
        """Each row's cost, leverage and loss, as shares of the `totals`."""
        length = min(bucket(len(batch.y)), count_rows(self.learner.basis.matrix.X))
        cost, leverages, losses = map(np.divide, self._survey(batch, length), self.totals)
        return np.column_stack([cost, leverages, losses.mean(1)])

    def learn(self, batch: Sample, total_cost: float, n_rows: int) -> "Stepper":
        last, shrinking = self.learning, np.zeros(len(self.learner.level))
        learning, _ = self.learner.learn(
            last,
            self._chunk(batch, bucket(len(batch.y))),
            last.average,
            total_cost,
            total_cost / n_rows,
            shrinking,
        )
        return self._replace(learning=learning)

    def model(self) -> tuple[np.ndarray, np.ndarray]:
        """The coefficients of the centres or of the features, and the intercept."""
        average = self.learning.average
        coef, intercept = on_host((self.learner.describe(average)[0], average.intercept))
        if self.centers is None:
            return coef, intercept - self.origin @ coef
        return coef[: len(self.centers)], intercept
