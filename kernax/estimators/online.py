"""Learning from one batch after another.

The first rows become the centres, so until there are enough of them they are kept and fitted exactly.
From then on each batch takes one pass of streamed steps, on the objective of all the rows seen so far.
"""

import copy
import dataclasses
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from kernax._arrays import bucket, cast, chunks, on_host
from kernax.estimators.base import select_rows
from kernax.estimators.batch import Batch
from kernax.estimators.risk import RiskMinimizer
from kernax.estimators.targets import spread
from kernax.losses import Loss
from kernax.matrices.expansion import Expansion
from kernax.matrices.matrix import KernelMatrix
from kernax.matrices.memory import budget_in_bytes, require_memory
from kernax.matrices.source import FLOAT64, Source
from kernax.matrices.sparse import dense
from kernax.solvers.bases import Basis, Centers, Features
from kernax.solvers.driver import Progress, Solution
from kernax.solvers.nystrom import is_definite
from kernax.solvers.sgd.stream import Chunk, Learner, Learning
from kernax.training.basis import arrange_centers
from kernax.training.task import ClassColumns

# A stream cannot be held out from and read again, so "auto" means this many centres.
AUTO_CENTERS = 2048
# The preconditioner is rebuilt each time the rows seen have grown this many times over.
REBUILD_AFTER = 4


class Stream(NamedTuple):
    """What `partial_fit` keeps between calls."""

    sample: Batch
    """The first rows, and later a mixture of early and recent ones."""
    n_rows: int
    n_fitted: int = 0
    learner: Learner | None = None
    learning: Learning | None = None
    centers: Any = None
    origin: Any = None


class OnlineRiskMinimizer(RiskMinimizer):
    loss_: Loss
    _stream: Stream | None

    def _learn(
        self, X: Any, y: np.ndarray, to_targets: Callable, weights: np.ndarray, progress: Progress
    ) -> None:
        if not self._has_feature_rows or np.isinf(self.C):
            raise ValueError("partial_fit needs a finite C, and a named kernel or a Kernel object. Use fit.")
        if hasattr(self, "dual_coef_") and to_targets(y).shape[1:] != self.dual_coef_.shape[1:]:
            raise ValueError(
                f"y has shape {y.shape}, but this model's targets have shape {self.dual_coef_.shape[1:]}."
            )
        budget = budget_in_bytes(self.memory_budget)
        job = "partial_fit reads dense rows, and keeping some of these"
        require_memory(32 * self._first_rows * X.shape[1], budget, job, "use fit")
        order = np.random.default_rng(0).permutation(np.flatnonzero(weights))
        for run in chunks(len(order), X.shape[1] + np.prod(to_targets(y[:1]).shape), 2**22):
            rows = order[run]
            self._learn_run(
                Batch(dense(select_rows(X, rows)), y[rows], weights[rows]), to_targets, budget, progress
            )

    @property
    def _first_rows(self) -> int:
        is_counted = self.centers is None and not isinstance(self.n_centers, str)
        return int(self.n_centers) if is_counted else min(self.max_centers or AUTO_CENTERS, AUTO_CENTERS)

    def _learn_run(self, batch: Batch, to_targets: Callable, budget: int, progress: Progress) -> None:
        stream, is_fitted = getattr(self, "_stream", None), hasattr(self, "dual_coef_")
        if not is_fitted or (stream and stream.n_fitted > 0 and stream.n_rows < self._first_rows):
            room = max(self._first_rows - (stream.n_rows if stream else 0), 0)
            first, batch = batch.select(slice(room)), batch.select(slice(room, None))
            kept = stream.sample.joined(first) if stream else first
            stream = Stream(kept, len(kept.y), stream.n_fitted if stream else 0)
            # A fit after every small batch would take time as the square of the rows.
            if stream.n_rows >= min(1.1 * stream.n_fitted, self._first_rows):
                self._fit_first_rows(kept, to_targets, progress)
                stream = stream._replace(n_fitted=stream.n_rows)
            self._stream = stream
        if len(batch.y):
            stream = stream or Stream(batch.select(slice(0)), self._n_rows_seen)
            self._take_steps(stream, batch, to_targets, budget)

    def _fit_first_rows(self, rows: Batch, to_targets: Callable, progress: Progress) -> None:
        helper = copy.copy(self).set_params(
            solver="exact", n_centers="all", max_centers=None, warm_start=False, tol=None, max_iter=None
        )
        targets = to_targets(rows.y)
        scale = (
            1.0
            if isinstance(targets, ClassColumns) or self.loss_.needs_signs
            else spread(targets, rows.weights)
        )
        # The first rows may lack a class, and then there is no optimum to converge to.
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            helper._minimize(self.loss_, rows.X, targets, rows.weights, 1.0, scale, progress)
        self.__dict__.update(
            {name: value for name, value in vars(helper).items() if name not in self.get_params(deep=False)}
        )

    def _chunk(self, rows: Batch, to_targets: Callable, like: KernelMatrix, origin: Any) -> Chunk:
        source = Source(self.kernel_, rows.X, np.arange(len(rows.y)), 0, shift=origin)
        return Chunk.of(source, to_targets(rows.y), self.C * rows.weights, like, bucket(source.size))

    def _rebuilt(
        self, stream: Stream, batch: Batch, to_targets: Callable, total_cost: float, budget: int
    ) -> Stream:
        """The stream with a learner that starts from the present model."""
        sample = batch.select(slice(self._first_rows)).joined(stream.sample.select(slice(self._first_rows)))
        coef, centers = self._expansion.coef, dense(self.centers_)
        source = Source(self.kernel_, sample.X, np.arange(len(sample.y)), budget, given_centers=centers)
        if len(self._center_index):
            order, block = arrange_centers(source, np.arange(len(coef)))
            basis: Basis = Centers.of(source.matrix(FLOAT64, order), FLOAT64, is_definite(source), block)
            centers, guess = centers[order], Solution.guess(coef[order], self.intercept_, None)
        else:
            shift = self.fit_intercept * sample.X.mean(0)
            source = dataclasses.replace(source, shift=shift)
            basis = Features.of(source.matrix(FLOAT64))
            guess = Solution.guess(centers.T @ coef, self.intercept_ + shift @ centers.T @ coef, None)
        loss = cast(on_host(self.loss_), FLOAT64)
        chunk = self._chunk(sample, to_targets, basis.matrix, source.origin)
        learner, learning = Learner.start(
            basis, loss, chunk, total_cost, self.fit_intercept, self.optimizer, guess
        )
        learning = learning._replace(n_seen=np.float64(stream.n_rows))
        return Stream(sample, stream.n_rows, stream.n_fitted, learner, learning, centers, source.origin)

    def _take_steps(self, stream: Stream, batch: Batch, to_targets: Callable, budget: int) -> None:
        n_rows, weight = stream.n_rows + len(batch.y), self._weight_seen + batch.weights.sum()
        total_cost, is_linear = self.C * weight, not len(self._center_index)
        if stream.learner is None or total_cost > REBUILD_AFTER * stream.learner.total_cost:
            stream = self._rebuilt(stream, batch, to_targets, total_cost, budget)
        assert stream.learner is not None and stream.learning is not None
        learner, last = stream.learner, stream.learning
        chunk = self._chunk(batch, to_targets, learner.basis.matrix, stream.origin)
        learning, _ = learner.learn(last, chunk, total_cost, total_cost / n_rows, last.average)
        coef, intercept = on_host((learner.describe(learning.average)[0], learning.average.intercept))
        if not (np.isfinite(coef).all() and np.isfinite(intercept).all()):
            raise ValueError(
                "Kernel values or the loss overflowed on this batch. Scale X and y as in earlier ones."
            )
        if is_linear:
            self._keep_weight_vectors(coef, budget)
            intercept = intercept - stream.origin @ coef
        else:
            self._expansion = Expansion(
                self.kernel_, stream.centers, coef[: len(stream.centers)], FLOAT64, budget
            )
        self._publish(intercept, self.dual_coef_.shape[1:])
        self._stream = stream._replace(n_rows=n_rows, learning=learning)
        self._weight_seen, self._n_rows_seen, self.solver_ = weight, n_rows, "sgd"
        # One pass over a stream has no measure of how far it is from the optimum.
        self.objective_, self.gap_, self.converged_, self._dual = np.nan, np.inf, False, None

    def __getstate__(self) -> dict[str, Any]:
        """The learner belongs to a device, and is rebuilt from the model on the next batch."""
        state = super().__getstate__()
        if stream := state.get("_stream"):
            state["_stream"] = stream._replace(learner=None, learning=None)
        return state
