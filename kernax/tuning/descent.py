"""Steps on the hyperparameters, and the test of whether a γ for each feature was worth them."""

from collections.abc import Sequence

import jax
import numpy as np
import optax

from kernax._runtime.arrays import on_host
from kernax._runtime.progress import Progress, Status
from kernax.tuning.settings import Point, Space
from kernax.tuning.validation import Fold

# A feature's log γ is expected to lie about this far from the shared one.
PRIOR_SPREAD = 1.5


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
    progress.begin_stage("tuning a gamma for each feature" if per_feature else "tuning one gamma", None)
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
        point = space.bounded(jax.tree.map(np.add, point, on_host(change)), loss)
    progress.end_stage()
    return point


def is_better(judge: Fold, point: Point, shared: Point) -> bool:
    """`point` has had longer to tune C too, so it must also beat itself with its γ averaged."""
    means = {name: np.log(np.exp(offsets).mean()) + 0 * offsets for name, offsets in point["offsets"].items()}
    own = judge.losses(point)
    gains = (judge.losses(rival) - own for rival in (shared, point | {"offsets": means}))
    return all(gain.sum() > gain.std() * len(gain) ** 0.5 for gain in gains)
