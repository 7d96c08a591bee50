"""Pictures of kernel machines. Each function draws on `ax`, or on a new figure, and returns the Axes.

They need matplotlib.
"""

import contextlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.pipeline import Pipeline

from kernax._runtime.checks import muted
from kernax.kernels import Mahalanobis
from kernax.losses import Absolute, EpsilonInsensitive, Huber, Loss, Squared
from kernax.matrices.sparse import dense

if TYPE_CHECKING:
    from matplotlib.axes import Axes

RESOLUTION = 300
# Beyond this many features, only the most relevant get a bar.
MOST_BARS = 30


def decision_regions(model: Any, X: Any, y: Any = None, ax: "Axes | None" = None) -> "Axes":
    """A fitted classifier's or one-class SVM's regions over two features.

    Support vectors are ringed if X is the training set. With two classes, dashes mark the margins.
    """
    ax, points = _axes(ax), _features(X, 2, "decision_regions")
    reach = 0.1 * np.where(np.ptp(points, axis=0) > 0, np.ptp(points, axis=0), 1)
    grid = np.meshgrid(*np.linspace(points.min(0) - reach, points.max(0) + reach, RESOLUTION).T)
    rows = _like(X, np.column_stack([axis.ravel() for axis in grid]))
    classes = getattr(model, "classes_", np.array([-1, 1]))
    regions = np.searchsorted(classes, model.predict(rows)).reshape(grid[0].shape)
    labels = model.predict(X) if y is None else np.asarray(y)
    for number, label in enumerate(classes):
        ax.contourf(*grid, regions == number, levels=[0.5, 1.5], colors=f"C{number}", alpha=0.15)
        ax.scatter(
            points[labels == label, 0],
            points[labels == label, 1],
            s=14,
            color=f"C{number}",
            marker="os^vD"[number % 5],
            label=_text(label),
        )
    if len(classes) == 2:
        levels = [-1, 0, 1] if hasattr(model, "classes_") else [0]
        scores = model.decision_function(rows).reshape(grid[0].shape)
        styles = ["--" if level else "-" for level in levels]
        ax.contour(*grid, scores, levels=levels, colors="black", linewidths=0.8, linestyles=styles)
    _ring_support(model, points, ax)
    ax.set(**dict(zip(("xlabel", "ylabel"), map(_text, getattr(X, "columns", ())), strict=False)))
    ax.legend(fontsize="small")
    return ax


def regression_fit(model: Any, X: Any, y: Any, ax: "Axes | None" = None) -> "Axes":
    """A fitted regressor over one feature, with its ε-tube and support vectors if it has them."""
    ax, points, last = _axes(ax), _features(X, 1, "regression_fit"), _last_step(model)
    grid = np.linspace(points.min(), points.max(), RESOLUTION)
    curve = model.predict(_like(X, grid[:, None])).ravel()
    ax.scatter(points, y, s=10, color="grey")
    (line,) = ax.plot(grid, curve, label="fit")
    if epsilon := getattr(getattr(last, "loss_", last), "epsilon", 0):
        ax.fill_between(
            grid,
            curve - epsilon,
            curve + epsilon,
            color=line.get_color(),
            alpha=0.2,
            label=f"ε = {epsilon:.3g}",
        )
    _ring_support(model, np.column_stack([points, y]), ax)
    ax.legend(fontsize="small")
    return ax


def loss_functions(
    losses: Sequence[Loss] | Mapping[str, Loss] | None = None, ax: "Axes | None" = None
) -> "Axes":
    """Losses against the residual y − f or, if they are for classes, against the margin y·f."""
    losses = [Squared(), Absolute(), EpsilonInsensitive(0.5), Huber()] if losses is None else losses
    named = (
        losses if isinstance(losses, Mapping) else {repr(loss).removesuffix("()"): loss for loss in losses}
    )
    kinds = {loss.needs_signs for loss in named.values()}
    if len(kinds) != 1:
        raise ValueError("Give losses for classification or losses for regression, since their axes differ.")
    ax, grid, is_margin = _axes(ax), np.linspace(-2.5, 2.5, RESOLUTION + 1), kinds.pop()
    for name, loss in named.items():
        ax.plot(
            grid,
            loss.value(np.ones_like(grid), grid) if is_margin else loss.value(grid, 0 * grid),
            label=_text(name),
        )
    ax.set(xlabel="margin y·f" if is_margin else "residual y − f", ylabel="loss")
    ax.legend(fontsize="small")
    return ax


def convergence(estimator: Any, X: Any, y: Any = None, ax: "Axes | None" = None) -> "Axes":
    """The gap against the number of iterations, from copies of `estimator` that are stopped ever later."""
    ax, model, limit, points = _axes(ax), clone(estimator), 1, []
    last = _last_step(model)
    if getattr(last, "random_state", 0) is None:
        last.set_params(random_state=0)
    while True:
        with muted(ConvergenceWarning):
            last.set_params(max_iter=limit)
            fitted = _last_step(clone(model).fit(X, y))
        points.append((np.max(fitted.n_iter_), fitted.gap_))
        if fitted.converged_ or points[-1][0] < limit:
            break
        limit += -(-limit // 2)
    ax.loglog(*np.transpose(points), marker=".", label=type(last).__name__)
    ax.set(xlabel="iterations", ylabel="gap")
    ax.legend(fontsize="small")
    return ax


def tuning_history(search: Any, ax: "Axes | None" = None) -> "Axes":
    """A fitted `GradientSearchCV`'s held-out loss at each step, evened out for how hard each split is."""
    ax, losses = _axes(ax), _evened_losses(search.history_)
    stages = np.array([step["stage"] for step in search.history_])
    for stage in dict.fromkeys(stages):
        label = stage if stage == "metric" else f"γ {stage}"
        ax.plot(
            np.arange(1, len(losses) + 1), np.where(stages == stage, losses, np.nan), marker=".", label=label
        )
    ax.set(xlabel="step", ylabel="held-out loss")
    ax.legend(fontsize="small")
    return ax


def _evened_losses(history: list[dict[str, Any]]) -> np.ndarray:
    """The steps take the splits in turn. Each split gets the factor that makes the whole curve smoothest."""
    logs = np.log(np.maximum([step["loss"] for step in history], np.finfo(float).tiny))
    splits = np.array([-1 if step["split"] is None else step["split"] for step in history])
    members = 1.0 * (splits[:, None] == np.unique(splits[splits >= 0]))
    # The early steps gain the most, so they say the least about the splits.
    trust = np.arange(1, len(logs)) * (splits[1:] >= 0) * (splits[:-1] >= 0) * np.isfinite(np.diff(logs))
    offsets = np.linalg.lstsq(
        trust[:, None] * np.diff(members, axis=0), trust * np.nan_to_num(np.diff(logs))
    )[0]
    return np.exp(logs - members @ offsets)


def feature_relevance(model: Any, names: Sequence[str] | None = None, ax: "Axes | None" = None) -> "Axes":
    """How much each feature counts in a fitted model or search: its γ, or its weight in a metric.

    Unless a search has learned a metric, the bars compare only if the features were standardised.
    """
    last = _last_step(model)
    weights, title = _feature_weights(last.kernel_)
    ax, order = _axes(ax), np.argsort(-weights, kind="stable")[:MOST_BARS][::-1]
    labels = list(_feature_names(model) if names is None else names)
    ax.barh(np.arange(len(order)), weights[order], tick_label=[_text(labels[number]) for number in order])
    ax.set(xlabel=title)
    return ax


def _feature_weights(kernel: Any) -> tuple[np.ndarray, str]:
    if isinstance(kernel, Mahalanobis) and np.ndim(kernel.metric):
        lengths = np.linalg.norm(np.reshape(kernel.metric, (len(kernel.metric), -1)), axis=1)
        return lengths * (
            1 if kernel.warp is None else np.std(kernel.warp.values, axis=1)
        ), "weight in the metric"
    if np.ndim(getattr(kernel, "gamma", 0)):
        return np.asarray(kernel.gamma), "γ"
    raise ValueError(
        f"feature_relevance needs a gamma for each feature or a metric, but {kernel!r} has none of its own. "
        "Fit a GradientSearchCV with per_feature=True."
    )


def _feature_names(model: Any) -> Sequence[str]:
    model, last = getattr(model, "best_estimator_", model), _last_step(model)
    if hasattr(last, "feature_names_in_"):
        return last.feature_names_in_
    if isinstance(model, Pipeline) and len(model) > 1:
        with contextlib.suppress(AttributeError):  # not every step can name its features
            return model[:-1].get_feature_names_out()
    return [f"x{number}" for number in range(last.n_features_in_)]


def _axes(ax: "Axes | None") -> "Axes":
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.subplots(layout="constrained")[1]


def _features(X: Any, count: int, caller: str) -> np.ndarray:
    points = np.asarray(dense(X), float)
    if points.shape[1:] != (count,):
        raise ValueError(
            f"{caller} draws {count} feature(s), but X has shape {points.shape}. Fit a model on that many."
        )
    return points


def _like(X: Any, rows: np.ndarray) -> Any:
    return type(X)(dict(zip(X.columns, rows.T, strict=True))) if hasattr(X, "columns") else rows


def _text(label: Any) -> str:
    """matplotlib reads $…$ as a formula, and leaves a label that starts with _ out of the legend."""
    text = str(label).replace("$", r"\$")
    return f" {text}" if text.startswith("_") else text


def _last_step(model: Any) -> Any:
    model = getattr(model, "best_estimator_", model)
    return model[-1] if isinstance(model, Pipeline) else model


def _ring_support(model: Any, points: np.ndarray, ax: "Axes") -> None:
    last = _last_step(model)
    if getattr(last, "shape_fit_", (0,))[0] == len(points):
        ringed, label = points[last.support_].T, f"{len(last.support_)} support vectors"
        ax.scatter(
            ringed[0], ringed[1], s=55, facecolors="none", edgecolors="black", linewidths=0.6, label=label
        )
