"""Steps on the hyperparameters, and the test of whether a richer kernel was worth them."""

from collections.abc import Sequence

import jax
import numpy as np
import optax

from kernax._runtime.arrays import on_host
from kernax._runtime.progress import Progress, Status
from kernax.estimators.sample import Sample
from kernax.tuning.metric import MetricLearner
from kernax.tuning.settings import Point, Space
from kernax.tuning.validation import Fold

# A feature's log γ is expected to lie about this far from the shared one.
PRIOR_SPREAD = 1.5
# Steps on a metric are far cheaper than the others, so this many count as one.
METRIC_STEPS = 7


def descend(
    space: Space,
    folds: Sequence[Fold],
    point: Point,
    n_steps: int,
    rate: float,
    per_feature: bool,
    progress: Progress,
    history: list,
) -> Point:
    # Gradients shrink quickly near the optimum, so Adam's memory of their size is kept short.
    optimizer = optax.adam(optax.linear_schedule(rate, rate / 5, max(n_steps, 1)), b1=0.6, b2=0.9)
    state, update = optimizer.init(point), jax.jit(optimizer.update)
    n_rows = sum(np.count_nonzero(fold.held_out.weights) for fold in folds)
    progress.begin_stage(
        "tuning a gamma for each feature" if per_feature else "tuning the shared settings", None
    )
    for step in range(n_steps):
        if progress.must_stop:
            break
        number = len(history) % len(folds)
        value, gradient = folds[number].gradient(point)
        loss, stage = value / folds[number].held_out.weights.sum(), "per feature" if per_feature else "shared"
        history.append({"stage": stage, "split": number, "loss": loss, "params": space.parameters(point)})
        progress.display.note(f"held-out loss {loss:.4g}")
        progress.report(Status(np.inf, step + 1, False), (step + 1) / n_steps)
        # The loss's logarithm has no units, and weighs against the prior as a likelihood does.
        gradient = jax.tree.map(
            lambda leaf, value=value: np.nan_to_num(leaf / (value or 1), posinf=0, neginf=0), gradient
        )
        gradient["offsets"] = {
            name: per_feature * (slope + 2 * point["offsets"][name] / (PRIOR_SPREAD**2 * n_rows))
            for name, slope in gradient["offsets"].items()
        }
        change, state = update(gradient, state)
        moved = space.bounded(jax.tree.map(np.add, point, on_host(change)), loss)
        point = space.valid_part(moved, point, folds[number].train.X[:2])
    progress.end_stage()
    return point


def learn_metric(
    space: Space, folds: Sequence[Fold], n_steps: int, progress: Progress, history: list
) -> tuple[Space, Point]:
    def as_columns(rows: Sample) -> Sample:
        y = np.eye(space.n_classes)[rows.y] if space.n_classes else rows.y.reshape(len(rows.y), -1)
        return rows._replace(y=y)

    def found() -> tuple[Space, Point]:
        return space.from_ridge(learner.kernel, learner.alpha, learner.error)

    def record() -> None:
        parameters = Space.parameters(*found())
        history.append({"stage": "metric", "split": None, "loss": learner.error / 2, "params": parameters})
        progress.display.note(f"held-out loss {learner.error / 2:.4g}")

    splits = [(as_columns(fold.train), as_columns(fold.held_out)) for fold in folds]
    learner = MetricLearner(splits, bool(space.n_classes), space.seed)
    progress.begin_stage("learning the metric", None)
    learner.run(METRIC_STEPS * n_steps, progress, record)
    progress.end_stage()
    return found()


def averaged(point: Point) -> Point:
    """With each γ for each feature replaced by their mean."""
    means = {name: np.log(np.exp(offsets).mean()) + 0 * offsets for name, offsets in point["offsets"].items()}
    return point | {"offsets": means}


def is_clear_gain(losses: np.ndarray, rivals_losses: np.ndarray) -> bool:
    """Whether these rows' losses are lower by a standard error."""
    gains = rivals_losses - losses
    return bool(gains.sum() > gains.std() * len(gains) ** 0.5)
