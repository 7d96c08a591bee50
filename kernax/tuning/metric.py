"""Learning a Mahalanobis kernel from small batches, whatever the number of rows.

Each step fits ridge to a batch of a split's training rows, and differentiates its error on a batch of the
held-out ones. Classes are fitted as one-hot targets and judged by the cross-entropy of a softmax, since
squared errors would mostly measure the rows that are already classed rightly.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.scipy.linalg import cho_solve

from kernax._runtime.arrays import Array, bucket, on_host
from kernax._runtime.compiling import compiled
from kernax._runtime.progress import Progress, Status
from kernax.estimators.sample import Sample
from kernax.kernels import Mahalanobis, Warp
from kernax.kernels.euclidean import EuclideanKernel

BATCH_ROWS = 864
RATE = 0.06
# Wider rows get a metric of this rank.
MOST_RANK = 128
N_KNOTS = 13
# float32 cannot factor a batch's matrix with a smaller ridge.
LEAST_ALPHA = 3e-5
# How far each kind of parameter is expected to lie from its start. It matters only on few rows.
PRIOR_SPREADS = {"scales": 1.5, "mixing": 0.7, "blends": 1.0, "slopes": 0.7}
STEPS_PER_REPORT = 10

type Parameters = dict[str, Array]


class Frame(NamedTuple):
    """What the parameters are measured against, so that the features' units do not matter."""

    origin: Array
    axes: Array
    """features × rank: the identity, or the principal components of wide rows."""
    knots: Array
    log_widths: Array
    log_masses: Array
    """Between each two knots, the distance in spreads and the share of the rows."""

    @classmethod
    def of(cls, X: np.ndarray) -> "Frame":
        origin = np.median(X, axis=0).astype(float)
        X = X - origin
        spreads = np.where(X.std(0) > 0, X.std(0), np.inf)
        axes = np.eye(X.shape[1])
        if X.shape[1] > MOST_RANK:  # scaling rare features up would make them the leading components
            spreads = np.maximum(spreads, np.sqrt(X.var(0).mean()))
            axes = np.linalg.svd((X - X.mean(0))[:2048] / spreads, full_matrices=False)[2][:MOST_RANK].T
        knots, ranks = np.stack([_knots(column) for column in X.T], axis=1)
        widths, masses = np.diff(knots) / spreads[:, None], np.diff(ranks) * 12**0.5
        logarithms = (np.log(np.where(widths > 0, part, 1)) for part in (widths, masses))
        return cls(origin, axes, knots, *logarithms)

    def start(self) -> Parameters:
        n_features = len(self.origin)
        shapes = {"scales": n_features, "mixing": self.axes.shape, "blends": n_features}
        shapes |= {"slopes": self.log_widths.shape}
        numbers = {"scale": -np.log(2 * n_features) / 2, "power": 0.7, "alpha": -3.0, "blend": 0.3}
        return {name: np.zeros(shape, np.float32) for name, shape in shapes.items()} | {
            name: np.float32(value) for name, value in numbers.items()
        }

    def kernel(self, p: Parameters) -> Mahalanobis:
        """For rows less `origin`."""
        mixed = self.axes + p["mixing"] / 2 * min(4 / self.axes.shape[1] ** 0.5, 1)
        metric, power = jnp.exp(p["scale"] + p["scales"])[:, None] * mixed, 2 * jax.nn.sigmoid(p["power"])
        # A blend of 0 keeps a feature as it is, and one of 1 replaces it by its rank.
        blend = (p["blend"] + p["blends"] / 2)[:, None]
        rises = jnp.exp((1 - blend) * self.log_widths + blend * self.log_masses + p["slopes"] / 2)
        values = jnp.cumsum(jnp.pad(rises * (jnp.diff(self.knots) > 0), ((0, 0), (1, 0))), axis=1)
        return Mahalanobis(metric, power, Warp(self.knots, values))


def _knots(column: np.ndarray) -> np.ndarray:
    """Knots, and the share of rows below each. They lie closer in the tails, and ties take few of them."""
    values, counts = np.unique(column, return_counts=True)
    levels, reach = (1 - np.cos(np.linspace(0, np.pi, N_KNOTS))) / 2, np.cumsum(counts**0.5)
    places = np.searchsorted(reach, levels * reach[-1]).clip(max=len(values) - 1)
    return np.stack([values, (np.cumsum(counts) - counts / 2) / len(column)])[:, places]


def _alpha(parameters: Parameters) -> Array:
    return LEAST_ALPHA + jnp.exp(parameters["alpha"])


def _predictions(kernel: Mahalanobis, alpha: Array, train: Sample, held_out: Sample) -> Array:
    rows, centers = kernel.embed_pair(jnp.vstack([train.X, held_out.X]), train.X)
    # Inner products are a little coarser than differences, and far quicker to differentiate.
    own, across = jnp.split(EuclideanKernel.__call__(kernel.inner, rows, centers), [len(centers)])  # type: ignore[arg-type]
    scale, mean = jnp.sqrt(train.weights)[:, None], jnp.average(train.y, 0, train.weights)
    system = scale * own * scale.T + alpha * jnp.eye(len(own), dtype=own.dtype)
    factor = lax.linalg.cholesky(lax.stop_gradient(system), symmetrize_input=False)
    solved = lax.custom_linear_solve(
        lambda x: system @ x,
        scale * (train.y - mean),
        lambda _, b: cho_solve((factor, True), b),
        symmetric=True,
    )
    return mean + across @ (scale * solved)


def _optimizer(rate: Array) -> Any:
    return optax.adam(rate, b2=0.99)


@compiled()
def _step(
    frame: Frame,
    parameters: Parameters,
    state: Any,
    batches: tuple[Sample, ...],
    rate: Array,
    n_rows: Array,
) -> tuple[Parameters, Any, Array]:
    def objective(own: Parameters) -> tuple[Array, Array]:
        (_, y, weights), predictions = batches[1], _predictions(frame.kernel(own), _alpha(own), *batches)
        loss = error = jnp.average(jnp.sum((y - predictions) ** 2, axis=1), weights=weights)
        if "sharpness" in own:
            entropies = optax.softmax_cross_entropy(jnp.exp(own["sharpness"]) * predictions, y > 0)
            loss = jnp.average(entropies, weights=weights) + 1 / n_rows  # separable classes would reach 0
        # The loss's logarithm has no units, and weighs against the prior as a likelihood does.
        prior = sum(jnp.sum((own[name] / spread) ** 2) for name, spread in PRIOR_SPREADS.items())
        return jnp.log(loss) + prior / n_rows, error

    gradient, error = jax.grad(objective, has_aux=True)(parameters)
    gradient = jax.tree.map(lambda leaf: jnp.nan_to_num(leaf, posinf=0, neginf=0), gradient)
    # A factorisation fails only for want of a larger ridge.
    gradient["alpha"] = jnp.where(jnp.isfinite(error), gradient["alpha"], -1)
    change, state = _optimizer(rate).update(gradient, state)
    return optax.apply_updates(parameters, change), state, error


class MetricLearner:
    """`splits` hold training and held-out rows, with a column in y for each target or class."""

    def __init__(self, splits: Sequence[tuple[Sample, Sample]], has_classes: bool, seed: int) -> None:
        self.splits, self.random = splits, np.random.default_rng(seed)
        first = splits[0][0]
        self.frame = Frame.of(first.X[first.weights > 0])
        self.y_origin = 0 if has_classes else first.y.mean(0)
        self.y_unit = np.mean(first.y.var(0)) ** 0.5 or 1
        self.mean_weight = np.mean(first.weights, where=first.weights > 0)
        self.n_rows = sum(np.count_nonzero(held_out.weights) for _, held_out in splits)
        self.lengths = [
            min(bucket(max(len(rows.y) for rows in side)), BATCH_ROWS) for side in zip(*splits, strict=True)
        ]
        self.parameters = self.frame.start() | ({"sharpness": np.float32(0.3)} if has_classes else {})
        self.error = self.y_unit**2
        """The mean squared error of the last few steps."""

    def _batch(self, rows: Sample, length: int) -> Sample:
        index = self.random.permutation(np.flatnonzero(rows.weights))[:length]
        X, y, weights = rows.select(index).padded(length)
        parts = (X - self.frame.origin, (y - self.y_origin) / self.y_unit, weights / self.mean_weight)
        return Sample(*(part.astype(np.float32) for part in parts))

    def run(self, n_steps: int, progress: Progress, record: Callable[[], None]) -> None:
        """`record` is called after each few steps."""
        frame = jax.device_put(jax.tree.map(np.float32, self.frame))
        state, errors = _optimizer(RATE).init(self.parameters), []
        for step in range(n_steps):
            if progress.must_stop:
                break
            batches = tuple(map(self._batch, self.splits[step % len(self.splits)], self.lengths))
            rate = np.float32(RATE * (1 + np.cos(np.pi * step / n_steps)) / 2)
            self.parameters, state, error = _step(
                frame, self.parameters, state, batches, rate, np.float32(self.n_rows)
            )
            errors.append(error)
            if len(errors) == STEPS_PER_REPORT or step + 1 == n_steps:
                self.error = float(np.mean(np.nan_to_num(on_host(errors), nan=1)) * self.y_unit**2)
                record()
                progress.report(Status(np.inf, step + 1, False), (step + 1) / n_steps)
                errors = []

    @property
    def alpha(self) -> float:
        return float(_alpha(self.parameters) * self.mean_weight)

    @property
    def kernel(self) -> Mahalanobis:
        kernel = jax.tree.map(lambda leaf: np.asarray(leaf, float), self.frame.kernel(self.parameters))
        warp = kernel.warp.replace(knots=self.frame.knots + self.frame.origin[:, None])
        return kernel.replace(power=float(kernel.power), warp=warp)
