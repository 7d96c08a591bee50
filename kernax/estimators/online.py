"""Learning from one batch after another, in any order.

A weighted sample stands for all the rows seen so far. Each batch takes one pass of streamed steps,
mixed with as many rows from the sample, so that a sorted stream does not wipe out what came before.
The rows since the last review are news. Once their cost, their leverage or their loss matches that of
all the earlier rows, the model is reviewed: γ, the centres and the fit are made afresh from the sample.
"""

import copy
from typing import Any, NamedTuple, Self

import numpy as np
from sklearn.base import is_classifier
from sklearn.exceptions import ConvergenceWarning

from kernax._runtime.arrays import FLOAT64, Array, bucket, cast, chunks, on_host
from kernax._runtime.checks import muted
from kernax._runtime.compiling import compiled
from kernax._runtime.hardware import Hardware
from kernax._runtime.machine import budget_in_bytes, require_memory
from kernax._runtime.progress import Progress
from kernax.estimators.base import select_rows
from kernax.estimators.risk import RiskMinimizer
from kernax.estimators.sample import Sample
from kernax.estimators.stepper import Stepper
from kernax.kernels import Linear
from kernax.losses import Loss
from kernax.matrices.sparse import dense
from kernax.solvers.sgd.sampling import priority_sample, shares
from kernax.training.plan import BasisKind
from kernax.training.result import Expansion
from kernax.training.streaming import rows_that_fit
from kernax.training.task import Options

# A stream cannot be held out from and read again, so "auto" means this many centres.
AUTO_CENTERS = 2048
# However long its rows, the sample has this many for each centre.
SAMPLE_PER_CENTER = 4
# A review's fit need only be good enough for the steps to go on from.
REVIEW_EPOCHS = 64
# One row of the sample in this many judges between the old model and the new.
HELD_OUT_EVERY = 8


class Stream(NamedTuple):
    """What `partial_fit` keeps between calls. The first three fields are saved with the model."""

    sample: Sample
    n_rows: int
    n_fitted: int = 0
    """The rows at the last review. It is 0 after a `fit` that kept no rows, which no review may forget."""
    stepper: Stepper | None = None
    news: Array = 0.0
    """The sum of `Stepper.news` since the last review."""

    @property
    def is_whole(self) -> bool:
        """Whether the sample still holds every row."""
        return len(self.sample.y) >= self.n_rows and self.n_fitted > 0

    @property
    def random(self) -> np.random.Generator:
        return np.random.default_rng(self.n_rows)


class OnlineRiskMinimizer(RiskMinimizer):
    loss_: Loss
    n_features_in_: int
    _stream: Stream | None

    def _targets(self, y: np.ndarray) -> Any:
        """What the loss takes for the y of a batch."""
        return y

    def _start_stream(self, X: Any, rows: np.ndarray, y: np.ndarray, weights: np.ndarray) -> None:
        """After `fit`, the `rows` that became centres are a sample that costs little to keep.

        A linear model holds no rows. The mean of each class stands in, so that none is forgotten.
        """
        if len(rows) and self._has_feature_rows:
            n_rows = max(self._n_rows_seen, len(rows))  # the fit counted repeated rows once
            self._stream = Stream(Sample(self.model_.centers, y[rows], weights[rows]), n_rows, n_rows)
        elif self.plan_.basis == BasisKind.FEATURES and is_classifier(self):
            step = max(X.shape[0] * X.shape[1] // Hardware.current().sizes.chunk_entries, 1)
            some = np.flatnonzero(weights)[::step]
            rows, classes = dense(select_rows(X, some)), np.unique(y[some])
            means = [rows[y[some] == own].mean(0, dtype=float) for own in classes]
            sample = Sample(np.array(means), classes, np.bincount(y, weights)[classes])
            self._stream = Stream(sample, self._n_rows_seen)

    def _learn(self, X: Any, y: np.ndarray, weights: np.ndarray, progress: Progress) -> None:
        if not self._has_feature_rows or np.isinf(self.C):
            raise ValueError("partial_fit needs a finite C, and a named kernel or a Kernel object. Use fit.")
        target_shape = self._targets(y[:1]).shape[1:]
        if hasattr(self, "dual_coef_") and target_shape != self.dual_coef_.shape[1:]:
            raise ValueError(
                f"y has shape {y.shape}, but this model's targets have shape {self.dual_coef_.shape[1:]}."
            )
        budget, row_length = budget_in_bytes(self.memory_budget), X.shape[1] + int(np.prod(target_shape))
        sizes = Hardware.current().sizes
        job = "partial_fit reads dense rows, and keeping some of these"
        require_memory(32 * self._most_centers * X.shape[1], budget, job, "use fit")
        capacity = max(
            min(sizes.sample_rows, sizes.chunk_entries // row_length), SAMPLE_PER_CENTER * self._most_centers
        )
        capacity = max(min(capacity, rows_that_fit(row_length, budget // 2)), self._most_centers)
        order = np.random.default_rng(0).permutation(np.flatnonzero(weights))
        for run in chunks(len(order), 1, capacity):
            rows = order[run]
            self._learn_run(Sample(dense(select_rows(X, rows)), y[rows], weights[rows]), capacity, progress)

    @property
    def _most_centers(self) -> int:
        is_counted = self.centers is None and not isinstance(self.n_centers, str)
        return int(self.n_centers) if is_counted else min(self.max_centers or AUTO_CENTERS, AUTO_CENTERS)

    @property
    def _has_feature_weights(self) -> bool:
        is_linear = self.kernel == "linear" or type(self.kernel) is Linear
        return (
            is_linear
            and self.centers is None
            and self.n_features_in_ <= Hardware.current().sizes.most_features
        )

    def _has_every_row_as_center(self, n_rows: int) -> bool:
        return n_rows <= self._most_centers and self.centers is None and not self._has_feature_weights

    def _learn_run(self, batch: Sample, capacity: int, progress: Progress) -> None:
        if not hasattr(self, "dual_coef_"):
            self._weight_seen, self._n_rows_seen = batch.weights.sum(), len(batch.y)
            self._adopt(self._refitted(batch, progress), Stream(batch, len(batch.y)))
            return
        before = self._stream or Stream(batch.select(slice(0)), self._n_rows_seen)
        before = before._replace(sample=before.sample._replace(X=dense(before.sample.X)))
        is_early = before.is_whole and self._has_every_row_as_center(before.n_fitted + 1)
        if not (is_early or before.stepper):
            before = self._with_stepper(
                before, before.sample if before.n_fitted else before.sample.joined(batch), capacity
            )
        stream = before._replace(sample=before.sample.joined(batch), n_rows=before.n_rows + len(batch.y))
        self._weight_seen, self._n_rows_seen = self._weight_seen + batch.weights.sum(), stream.n_rows
        # Only a fit to every row has a measure of how far it is from the optimum.
        self._stream, self.gap_, self.converged_ = stream, np.inf, False
        if before.stepper is None:
            if self._is_outdated(stream):
                self._adopt(self._refitted(stream.sample, progress), stream)
            return

        news = before.stepper.news(self._priced(batch))
        stream = stream._replace(news=stream.news + news.sum(0))
        if stream.news.max() >= 1 or stream.n_rows >= 2 * stream.n_fitted > 0:
            self._review(stream, batch, capacity, progress)
            return
        if len(stream.sample.y) > capacity:
            chances = np.minimum(capacity * news.mean(1), 1)
            admitted = batch._replace(weights=batch.weights / chances)
            admitted = admitted.select(stream.random.random(len(chances)) < chances)
            stream = stream._replace(sample=before.sample.joined(admitted))
        self._take_steps(stream, batch)

    def _is_outdated(self, stream: Stream) -> bool:
        """While every row is a centre, a fit after each small batch would take time as the rows squared."""
        if stream.n_rows >= min(1.1 * stream.n_fitted, self._most_centers):
            return True
        waiting = stream.sample.select(slice(stream.n_fitted - stream.n_rows, None))
        return stream.n_rows >= 1.01 * stream.n_fitted and self._total_loss(waiting) > self.objective_

    def _review(self, stream: Stream, batch: Sample, capacity: int, progress: Progress) -> None:
        if len(stream.sample.y) > capacity:
            assert stream.stepper is not None
            news = stream.stepper.news(self._priced(stream.sample))
            kept, stands_for = priority_sample(shares(*news.T), capacity, stream.random)
            sample = stream.sample.select(kept)
            stream = stream._replace(sample=sample._replace(weights=sample.weights * stands_for))
        if not stream.is_whole:
            reviewed = stream._replace(n_fitted=stream.n_fitted and stream.n_rows)
            self._take_steps(self._with_stepper(reviewed, stream.sample, capacity), batch)
        if stream.is_whole or self._is_beaten(stream, progress):
            model = self._refitted(stream.sample, progress)
            if not progress.must_stop:  # a fit that was cut short may be worse than the model so far
                self._adopt(model, stream)

    def _is_beaten(self, stream: Stream, progress: Progress) -> bool:
        """The steps have seen more rows than the sample holds, so a new fit must prove itself."""
        sample, stepper = stream.sample, self._stream and self._stream.stepper
        # After `fit`, the sample at first lacks most of what the model has learnt from.
        if not (stepper and stream.n_fitted and 2 * sample.weights.sum() >= self._weight_seen):
            return False
        # A row that no other resembles stands only for itself, so both models are judged on it as seen.
        is_unique = stepper.is_unique(self._priced(self._scaled(sample)))
        is_held_out = ~is_unique & (np.arange(len(sample.y)) % HELD_OUT_EVERY == HELD_OUT_EVERY - 1)
        if not is_held_out.any():
            return False
        judged = sample._replace(weights=sample.weights * np.where(is_held_out, HELD_OUT_EVERY, 1))
        judged = judged.select(is_held_out | is_unique)
        return self._refitted(sample.select(~is_held_out), progress)._total_loss(judged) < self._total_loss(
            judged
        )

    def _refitted(self, sample: Sample, progress: Progress) -> Self:
        """A copy that is fitted to the sample, as if that were all the rows seen."""
        is_exact = self._has_every_row_as_center(len(sample.y))
        n_centers = max(self._most_centers, len(getattr(self, "_center_index", ())))
        model = copy.copy(self).set_params(
            solver="exact" if is_exact else "sgd",
            n_centers="all" if self._has_feature_weights else n_centers,
            max_centers=None,
            warm_start=False,
            tol=None,
            max_iter=None if is_exact else REVIEW_EPOCHS,
        )
        targets, weights = self._targets(sample.y), self._scaled(sample).weights
        # Streamed steps are the dearer, but learn a rare feature's weight in far fewer epochs.
        # The rows so far may lack a class, and then there is no optimum to converge to.
        with muted(ConvergenceWarning):
            model._minimize(
                self.loss_, sample.X, targets, weights, progress, must_stream=self._has_feature_weights
            )
        return model

    def _adopt(self, model: Self, stream: Stream) -> None:
        own = {*self.get_params(deep=False), "_weight_seen", "_n_rows_seen"}
        self.__dict__.update({name: value for name, value in vars(model).items() if name not in own})
        self._stream = Stream(stream.sample, stream.n_rows, stream.n_rows)
        if not self._stream.is_whole:
            self.objective_, self.gap_, self.converged_ = np.nan, np.inf, False

    def _scaled(self, sample: Sample) -> Sample:
        """The sample with the weight of all the rows seen."""
        return sample._replace(weights=sample.weights * (self._weight_seen / sample.weights.sum()))

    def _priced(self, batch: Sample) -> Sample:
        targets = np.asarray(self._targets(batch.y)).reshape(len(batch.y), -1)
        return Sample(batch.X, targets, self.C * batch.weights)

    def _total_loss(self, batch: Sample) -> float:
        X, y, cost = self._priced(batch).padded(bucket(len(batch.y)))
        scores = (
            self.model_.kernel_sums(X, budget_in_bytes(self.memory_budget)).reshape(len(X), -1)
            + self.intercept_
        )
        return float(_weighted_loss(cast(on_host(self.loss_), FLOAT64), y, scores, cost))

    def _with_stepper(self, stream: Stream, sample: Sample, capacity: int) -> Stream:
        """The stream with a stepper that starts from the present model."""
        stepper = Stepper.start(
            self.model_,
            self.loss_,
            self._priced(self._scaled(sample)),
            Options(fit_intercept=self.fit_intercept, optimizer=self.optimizer),
            is_linear=not len(self._center_index),
            length=bucket(max(capacity, len(sample.y))),
            n_rows=stream.n_rows,
            budget=budget_in_bytes(self.memory_budget),
        )
        return stream._replace(stepper=stepper, news=0.0)

    def _take_steps(self, stream: Stream, batch: Sample) -> None:
        assert stream.stepper is not None
        random, sample, size = stream.random, stream.sample, len(batch.y)
        replayed = sample.select(random.choice(len(sample.y), size, p=shares(sample.weights)))
        replayed = replayed._replace(weights=np.full(size, self._weight_seen / stream.n_rows))
        mixture = self._priced(batch.joined(replayed).select(random.permutation(2 * size)))
        stepper = stream.stepper.learn(mixture, self.C * self._weight_seen, stream.n_rows)
        coef, intercept = stepper.model()
        if not (np.isfinite(coef).all() and np.isfinite(intercept).all()):
            raise ValueError(
                "Kernel values or the loss overflowed on this batch. Scale X and y as in earlier ones."
            )
        centers = stepper.centers
        if centers is None:
            coef, _, centers = Expansion.of_weights(coef)
        self.centers_, self.dual_coef_, self.intercept_ = (
            centers,
            coef.reshape(-1, *self._score_shape),
            intercept,
        )
        self.solver_, self.objective_ = "sgd", np.nan
        self._stream, self._dual = stream._replace(stepper=stepper), None
        self._set_model(centers, coef)

    def __getstate__(self) -> dict[str, Any]:
        """The stepper belongs to a device, and is rebuilt from the model on the next batch."""
        state = super().__getstate__()
        if stream := state.get("_stream"):
            state["_stream"] = stream._replace(stepper=None)
        return state


@compiled()
def _weighted_loss(loss: Loss, y: Array, scores: Array, cost: Array) -> Array:
    return cost @ loss.per_problem(y, scores).sum(1)
