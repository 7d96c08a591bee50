"""Smooth losses on held-out rows, and their gradients with respect to the hyperparameters."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from sklearn.base import clone, is_classifier

from kernax._runtime.arrays import Array, bucket, on_host, pad
from kernax._runtime.compiling import compiled
from kernax._runtime.machine import budget_in_bytes, require_memory
from kernax.estimators.pairs import sign_for
from kernax.estimators.sample import Sample
from kernax.estimators.svc import SVC
from kernax.fitting import fit
from kernax.kernels import Kernel
from kernax.losses import EpsilonInsensitive, JointLoss, Loss, Squared
from kernax.matrices.buffers import find_origin
from kernax.model import Model
from kernax.tuning.scores import Predicted, score_with
from kernax.tuning.settings import Point, Space

# A step of the descent looks at this many pairs of classes.
PAIRS_PER_STEP = 8
# The Gram matrix, its inverse and their gradients take about this many arrays of that size.
LEAVE_ONE_OUT_COPIES = 8
# The log-odds are taken to be a score times something in this range. Any sharper, and few rows would count.
SHARPNESS = np.geomspace(0.05, 8.0, 100)


@compiled()
def row_losses(loss: Loss, y: Array, scores: Array, weights: Array) -> Array:
    """Squared error or a robust loss for values, and for classes the log loss at the best sharpness."""
    scores, y = scores.reshape(len(y), -1), y.reshape(len(y), -1)
    if not (loss.needs_signs or isinstance(loss, JointLoss)):
        measure = Squared() if isinstance(loss, EpsilonInsensitive) else loss
        return weights * measure.per_problem(y, scores).sum(1)
    if y.shape[1] == 1:
        scores, y = jnp.hstack([0 * scores, scores]), jnp.hstack([-y, y])
    # The scores' scale changes with C and must not count, so it is fitted anew each time.
    scores /= jnp.clip(2 * jnp.sqrt(jnp.average(scores.var(1), weights=weights) + 1e-24), max=1)

    def at_sharpness(log: Array) -> Array:
        return -weights * jnp.sum(jax.nn.log_softmax(jnp.exp(log) * scores) * (y > 0), axis=1)

    grid = jnp.log(SHARPNESS).astype(scores.dtype)
    return at_sharpness(
        grid[jnp.argmin(lax.stop_gradient(lax.map(lambda log: at_sharpness(log).sum(), grid)))]
    )


class Fold:
    """One split. Its gradients come from `kernax.fit`, and everything else from the estimator itself."""

    def __init__(self, space: Space, train: Sample, held_out: Sample) -> None:
        self.space, self.train, self.held_out = space, train, held_out
        self._last: dict[Any, Model] = {}

    def _estimator(self, point: Point) -> Any:
        unweighted = {"class_weight": None} if is_classifier(self.space.estimator) else {}
        settings = self.space.parameters(point, is_tidy=False) | unweighted | self.space.quiet
        return clone(self.space.estimator).set_params(**settings)

    def fitted(self, point: Point) -> Any:
        return self._estimator(point).fit(*self.train)

    def score(
        self, point: Point, scoring: Any, weights: np.ndarray | None, classes: np.ndarray | None
    ) -> float:
        """A scorer sees the user's own labels, and may ask for probabilities."""
        train, held_out = (
            rows if classes is None else rows._replace(y=classes[rows.y])
            for rows in (self.train, self.held_out)
        )
        estimator = self._estimator(point)
        if scoring is not None and isinstance(estimator, SVC):
            estimator.set_params(probability=self.space.estimator.probability)
        return score_with(scoring, estimator.fit(*train), held_out.X, held_out.y, weights)

    def losses(self, point: Point) -> np.ndarray:
        """Each held-out row's loss, times its weight."""
        estimator, (X, y, weights) = self.fitted(point), self.held_out
        scores = getattr(estimator, "decision_function", estimator.predict)(X)
        if scores.ndim == 2 and is_classifier(estimator):  # a class may be missing from the training rows
            every = np.full((len(y), self.space.n_classes), scores.min())
            every[:, estimator.classes_] = scores
            scores = every
        return self._measure(self.space.targets(y), scores, weights)

    def _measure(self, y: Array, scores: Array, weights: Array) -> np.ndarray:
        padded = (pad(part, bucket(len(y))) for part in (y, scores, weights))
        return np.asarray(row_losses(self.space.loss, *padded))[: len(y)]

    def gradient(self, point: Point) -> tuple[float, Point]:
        """The held-out rows' total loss, and its gradient."""
        parts = (rows._replace(y=self.space.targets(rows.y)) for rows in (self.train, self.held_out))
        return self._gradient(point, None, *parts)

    def _gradient(self, point: Point, name: Any, train: Sample, held_out: Sample) -> tuple[float, Point]:
        """Each fit starts from the last of the same `name`."""

        def total(point: Point) -> tuple[Array, Model]:
            (kernel, loss, C), (X, y, weights) = self.space.at(point), train
            model = fit(
                kernel,
                loss,
                X,
                y,
                C=C,
                sample_weight=weights,
                init=self._last.get(name),
                **self.space.options,
            )
            return row_losses(self.space.loss, held_out.y, model(held_out.X), held_out.weights).sum(), model

        value, pull_back, model = jax.vjp(total, point, has_aux=True)
        try:
            (gradient,) = pull_back(np.ones((), value.dtype))
        except FloatingPointError:  # this trial has no gradient, but the next split's may
            gradient = jax.tree.map(np.zeros_like, point)
        self._last[name] = model.replace(centers=train.X[:, :0]) if name else model
        return float(value), on_host(gradient)


class PairwiseFold(Fold):
    """One against one. A gradient looks at a few pairs of classes, drawn by how much they are confused."""

    def __init__(self, space: Space, train: Sample, held_out: Sample) -> None:
        super().__init__(space, train, held_out)
        self._pairs = list(itertools.combinations(np.unique(train.y[train.weights > 0]), 2))
        self._random = np.random.default_rng([space.seed, len(train.y)])
        self._lengths = [bucket(int(np.sort(np.bincount(rows.y))[-2:].sum())) for rows in (train, held_out)]

    def losses(self, point: Point) -> np.ndarray:
        estimator: SVC = self.fitted(point).set_params(decision_function_shape="ovo")
        (X, y, weights), total = self.held_out, np.zeros(len(self.held_out.y))
        for pair, scores in zip(
            self._pairs, estimator.decision_function(X).reshape(len(y), -1).T, strict=True
        ):
            if len(rows := np.flatnonzero(np.isin(y, pair) & (weights > 0))):
                signs = np.where(
                    y[rows] == (pair[1] if sign_for(len(estimator.classes_)) < 0 else pair[0]), 1.0, -1.0
                )
                total[rows] += (found := self._measure(signs, scores[rows], weights[rows]))
                self.space.confusion[pair] = found.sum()
        return total

    def gradient(self, point: Point) -> tuple[float, Point]:
        pairs = [pair for pair in self._pairs if self.held_out.weights[np.isin(self.held_out.y, pair)].any()]
        if not pairs:  # the held-out rows are all of classes that training lacks
            return 0.0, jax.tree.map(np.zeros_like, point)
        sizes = np.array([self.space.confusion.get(pair, 1.0) for pair in pairs])
        sizes += sizes.mean() / 10 + 1e-12
        chances = (
            np.minimum(PAIRS_PER_STEP * sizes / sizes.sum(), 1)
            if len(pairs) > PAIRS_PER_STEP
            else 1 + 0 * sizes
        )
        marks = np.arange(self._random.random(), chances.sum())
        results = []
        for number in np.searchsorted(np.cumsum(chances), marks):
            pair = pairs[number]
            chosen = (rows.select(np.isin(rows.y, pair)) for rows in (self.train, self.held_out))
            signed = (rows._replace(y=np.where(rows.y == pair[1], 1.0, -1.0)) for rows in chosen)
            result = self._gradient(point, pair, *map(Sample.padded, signed, self._lengths))
            self.space.confusion[pair] = (self.space.confusion.get(pair, result[0]) + result[0]) / 2
            results.append(jax.tree.map(lambda leaf, chance=chances[number]: leaf / chance, result))
        return jax.tree.map(lambda *leaves: sum(leaves), *results)


class LeaveOneOut(Fold):
    """Ridge, with each held-out row left out of `train` in turn, in closed form."""

    def __init__(self, space: Space, rows: Sample, held_out: np.ndarray) -> None:
        origin = find_origin(space.kernel, rows.X)
        super().__init__(
            space, rows._replace(X=rows.X if origin is None else rows.X - origin), rows.select(held_out)
        )
        self._index = held_out
        job = f"Leaving out each of {len(rows.y):,} rows"
        budget = budget_in_bytes(space.estimator.memory_budget)
        require_memory(8 * LEAVE_ONE_OUT_COPIES * len(rows.y) ** 2, budget, job, "use a few folds")

    def _residuals(self, point: Point) -> Array:
        kernel, _, C = self.space.at(point)
        return _left_out_residuals(kernel, C, *self.train, self.space.options["fit_intercept"])[self._index]

    def _losses(self, point: Point) -> Array:
        return self.held_out.weights * jnp.sum(self._residuals(point) ** 2, axis=1) / 2

    def score(
        self, point: Point, scoring: Any, weights: np.ndarray | None, classes: np.ndarray | None
    ) -> float:
        X, y, _ = self.held_out
        with jax.enable_x64(True):
            predictions = y - np.reshape(self._residuals(point), y.shape)
        return score_with(scoring, Predicted(predictions), X, y, weights)

    def losses(self, point: Point) -> np.ndarray:
        with jax.enable_x64(True):
            return np.asarray(self._losses(point))

    def gradient(self, point: Point) -> tuple[float, Point]:
        with jax.enable_x64(True):
            value, gradient = jax.value_and_grad(lambda point: self._losses(point).sum())(point)
            return float(value), on_host(gradient)


@compiled()
def _left_out_residuals(
    kernel: Kernel, C: Array, X: Array, y: Array, weights: Array, fit_intercept: Array
) -> Array:
    system, y = kernel(X, X) + jnp.diag(1 / (C * jnp.maximum(weights, 1e-30))), y.reshape(len(y), -1)
    inverse = jnp.linalg.inv(system)  # Cholesky's method would fail on an indefinite kernel
    sums = inverse.sum(1, keepdims=True)
    share = fit_intercept * sums / sums.sum()
    return (inverse @ y - share * (sums.T @ y)) / (jnp.diag(inverse)[:, None] - share * sums)
