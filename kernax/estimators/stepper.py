"""Streamed steps on a fitted model, for as long as its centres and its preconditioner last."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from kernax._runtime.arrays import FLOAT64, bucket, cast, chunks, on_host, pad
from kernax.bases.blocks import order_in_blocks, reserve_preconditioner
from kernax.estimators.sample import Sample
from kernax.kernels import Kernel
from kernax.losses import Loss
from kernax.matrices.source import Source
from kernax.matrices.sparse import dense
from kernax.model import Model
from kernax.solvers.driver import Solution
from kernax.solvers.sgd.chunks import Chunk
from kernax.solvers.sgd.stream import Learner, Learning
from kernax.training.basis import basis_on
from kernax.training.plan import BasisKind
from kernax.training.task import Options

# To a model with almost no loss, every mistake would be news. So it is taken to have at least this
# share of an outlier's loss on each row, which is about 1% of what a constant model has.
LEAST_LOSS = 1e-3
# A row that alone decides a direction has a leverage of 1, which is estimated to within about 40%.
UNIQUE_LEVERAGE = 0.4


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
        model: Model,
        loss: Loss,
        sample: Sample,
        options: Options,
        *,
        is_linear: bool,
        length: int,
        n_rows: int,
        budget: int,
    ) -> "Stepper":
        """The sample stands for all the `n_rows` seen so far. A buffer of one `length` saves compiling."""
        coef, centers, intercept = model.columns, dense(model.centers), np.reshape(model.intercept, -1)
        source = Source(model.kernel, sample.X, np.arange(len(sample.y)), budget, given_centers=centers)
        total_cost = sample.weights.sum()
        if is_linear:
            # A sample favours rare rows, so only its weighted mean is near the stream's middle.
            shift = options.fit_intercept * np.average(sample.X, axis=0, weights=sample.weights)
            source = dataclasses.replace(source, shift=shift)
            basis = basis_on(source.matrix(FLOAT64), source, BasisKind.FEATURES, None)
            chunk = Chunk.of(source, sample.y, sample.weights, basis.matrix, length)
            ordered, guess = None, Solution.guess(centers.T @ coef, intercept, None).with_origin_at(shift)
        else:
            _, block = reserve_preconditioner(source.machine, len(coef), source.is_definite)
            order = order_in_blocks(source, np.arange(len(coef)), block)
            chunk = Chunk.of(source, sample.y, sample.weights, source.matrix(FLOAT64, order), length)
            basis = basis_on(chunk.matrix, source, BasisKind.CENTERS, block)
            ordered, guess = centers[order], Solution.guess(coef[order], intercept, None)
        # The sample was drawn by importance already, so its rows are now equally worth keeping.
        odds = pad(np.ones(len(sample.y)), len(chunk.y))
        learner, learning = Learner.start(
            basis,
            cast(on_host(loss), FLOAT64),
            chunk,
            odds,
            total_cost,
            options.fit_intercept,
            options.optimizer,
            guess,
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
        # No fit removes an outlier's loss, but one can remove that of a row unlike all the others.
        cap = np.where((leverages > UNIQUE_LEVERAGE)[:, None] & np.isfinite(losses), np.inf, cap)
        return batch.weights, np.nan_to_num(leverages, nan=1), np.fmin(losses, cap)

    def _length_for(self, batch: Sample) -> int:
        return min(bucket(len(batch.y)), self.learner.basis.matrix.height)

    def is_unique(self, batch: Sample) -> np.ndarray:
        return self._survey(batch, self._length_for(batch))[1] > UNIQUE_LEVERAGE

    def news(self, batch: Sample) -> np.ndarray:
        """Each row's cost, leverage and loss, as shares of the `totals`."""
        cost, leverages, losses = map(np.divide, self._survey(batch, self._length_for(batch)), self.totals)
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
