"""Tuning by gradient descent on a validation loss."""

import functools
import itertools
import warnings
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import jax
import numpy as np
import optax
from sklearn.base import BaseEstimator, MetaEstimatorMixin, clone, is_classifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.pipeline import Pipeline
from sklearn.utils import Tags, _safe_indexing, check_array, get_tags, indexable
from sklearn.utils._param_validation import HasMethods, StrOptions
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import _check_sample_weight, check_is_fitted

from kernax._arrays import on_host
from kernax._hardware import choose_hardware, using
from kernax.estimators.batch import Batch
from kernax.estimators.kernel_ridge import KernelRidge
from kernax.estimators.protocol import COUNT
from kernax.estimators.svc import SVC
from kernax.estimators.targets import encode_labels, read_labels, read_values
from kernax.matrices.memory import budget_in_bytes, require_memory
from kernax.matrices.sparse import dense
from kernax.solvers.driver import Progress, Status
from kernax.tuning.settings import Point, Space
from kernax.tuning.splits import make_splits, set_judge_aside
from kernax.tuning.validation import Fold, LeaveOneOut, PairwiseFold

# Up to here one factorisation costs less than a fit and a gradient on each of five folds.
LEAVE_ONE_OUT_ROWS = 2000
# Adam moves each logarithm by up to about this much in a step, while γ is shared and then for each feature.
SHARED_RATE, FEATURE_RATE = 0.5, 0.3
# A feature's log γ is expected to lie about this far from the shared one.
PRIOR_SPREAD = 1.5


def _delegated(name: str) -> Any:
    def method(self: "GradientSearchCV", *arguments: Any, **options: Any) -> Any:
        check_is_fitted(self)
        return getattr(self.best_estimator_, name)(*arguments, **options)

    method.__name__, method.__doc__ = name, f"`best_estimator_.{name}`."
    return available_if(lambda search: getattr(search.estimator, name))(method)


class GradientSearchCV(MetaEstimatorMixin, BaseEstimator):
    """Tune C or alpha, ε, γ and the weights of a kernel sum, with no grid and no step size to choose.

    Each step fits one split and differentiates a smooth loss on its held-out rows. One γ is tuned
    first, and then one for each feature.

    Args:
        estimator: An `SVC`, `SVR`, `KernelRidge`, `KernelClassifier` or `KernelRegressor`, alone or at
            the end of a `Pipeline`.
        cv: A number of folds, a scikit-learn splitter, or a list of splits. The default is five shuffled
            folds that keep any `groups` whole, or leave-one-out for ridge on up to 2,000 rows.
        per_feature: Whether each feature gets its own γ. With "auto" it does only if that beats one γ,
            by a standard error, on a split that took no part in the tuning.
        max_iter: The number of steps. If the γ for each feature is turned down, a quarter as many follow.
        verbose: Whether to show progress. By default, long searches do in a terminal or notebook.
        random_state: Seeds the default folds.

    Attributes:
        best_estimator_: The estimator with the best parameters, refitted on all the rows.
        best_params_: Those parameters.
        best_score_: Their mean `score` over the splits. As with any search, it is a little optimistic.
        history_: For each step, a dict of its "stage", "split", mean held-out "loss" and "params".

    >>> from kernax import KernelRidge
    >>> X = np.random.default_rng(0).normal(size=(200, 2))
    >>> search = GradientSearchCV(KernelRidge(kernel="rbf")).fit(X, np.sin(3 * X[:, 0]))
    >>> useful, useless = search.best_params_["gamma"]
    >>> bool(useful > 10 * useless), round(search.best_score_, 1)
    (True, 1.0)
    """

    _parameter_constraints: ClassVar[dict[str, list]] = {
        "estimator": [HasMethods(["fit"])],
        "cv": ["cv_object"],
        "per_feature": [StrOptions({"auto"}), "boolean"],
        "max_iter": [COUNT],
        "verbose": ["verbose", None],
        "random_state": ["random_state"],
    }

    def __init__(
        self,
        estimator: Any,
        *,
        cv: Any = None,
        per_feature: bool | str = "auto",
        max_iter: int = 32,
        verbose: bool | None = None,
        random_state: Any = 0,
    ) -> None:
        self.estimator = estimator
        self.cv = cv
        self.per_feature = per_feature
        self.max_iter = max_iter
        self.verbose = verbose
        self.random_state = random_state

    def __sklearn_tags__(self) -> Tags:
        return get_tags(self.estimator)

    predict, decision_function, score = map(_delegated, ["predict", "decision_function", "score"])
    predict_proba, predict_log_proba = map(_delegated, ["predict_proba", "predict_log_proba"])

    @property
    def classes_(self) -> np.ndarray:
        return self.best_estimator_.classes_

    @property
    def n_features_in_(self) -> int:
        return self.best_estimator_.n_features_in_

    @property
    def feature_names_in_(self) -> np.ndarray:
        return self.best_estimator_.feature_names_in_

    def fit(self, X: Any, y: Any, groups: Any = None, sample_weight: Any = None) -> Self:
        """Search, then refit. `sample_weight` weights the fits, the held-out losses and the scores."""
        self._validate_params()
        last, prefix = self.estimator, ""
        if isinstance(last, Pipeline):
            last, prefix = last.steps[-1][1], f"{last.steps[-1][0]}__"
        Space.check(last)
        X, y, groups = indexable(X, read_labels(y) if is_classifier(last) else read_values(y), groups)
        weights = _check_sample_weight(sample_weight, y, dtype=np.float64, ensure_non_negative=True)
        history: list[dict[str, Any]] = []
        with (
            warnings.catch_warnings(),
            Progress(self.verbose) as progress,
            using(choose_hardware(last.device)),
        ):
            warnings.simplefilter("ignore", ConvergenceWarning)  # a poor trial is just a poor trial
            space, point, self.best_score_ = self._search(last, X, y, groups, weights, progress, history)
        self.history_ = history
        self.best_params_ = {prefix + name: value for name, value in space.parameters(point).items()}
        weighting = {} if sample_weight is None else {f"{prefix}sample_weight": weights}
        self.best_estimator_ = clone(self.estimator).set_params(**self.best_params_).fit(X, y, **weighting)
        return self

    def _search(
        self,
        last: Any,
        X: Any,
        y: np.ndarray,
        groups: Any,
        weights: np.ndarray,
        progress: Progress,
        history: list,
    ) -> tuple[Space, Point, float]:
        targets, weighted = y, weights
        if is_classifier(last):
            _, targets, _, factors = encode_labels(y, weights, last.class_weight)
            weighted = weights * factors

        fitted_steps: dict[bytes, tuple[Pipeline, Any]] = {}

        def transformed(train: np.ndarray, *others: np.ndarray) -> tuple[list[Batch], Any]:
            """A pipeline's earlier steps see only the training rows, and are fitted once on each set."""
            parts, names = [_safe_indexing(X, index) for index in (train, *others)], None
            if isinstance(self.estimator, Pipeline) and len(self.estimator) > 1:
                if train.tobytes() not in fitted_steps:
                    steps = clone(self.estimator[:-1])
                    fitted_steps[train.tobytes()] = steps, steps.fit_transform(parts[0], y[train])
                steps, first = fitted_steps[train.tobytes()]
                parts = [first, *map(steps.transform, parts[1:])]
                is_named = all(hasattr(step, "get_feature_names_out") for step in steps.named_steps.values())
                names = list(steps.get_feature_names_out()) if is_named else None
            arrays = [_as_dense(part, budget_in_bytes(last.memory_budget)) for part in parts]
            rows = [
                Batch(array, targets[index], weighted[index])
                for array, index in zip(arrays, (train, *others), strict=True)
            ]
            return rows, (arrays[0].shape[1], names)

        everything = np.arange(len(y))
        (whole,), features = transformed(everything)
        space = Space.of(last, *whole)
        is_plain_ridge = (
            type(self.estimator) is KernelRidge and last.n_centers == "all" and last.centers is None
        )
        if is_plain_ridge and self.cv is None and groups is None and len(y) <= LEAVE_ONE_OUT_ROWS:
            splits = [(everything, np.random.default_rng(0).permutation(len(y)))]

            def fold_for(train: np.ndarray, held_out: np.ndarray) -> Fold:
                return LeaveOneOut(space, whole.select(train), np.searchsorted(train, held_out))
        else:
            splits = make_splits(self.cv, X, y, groups, weights, is_classifier(last), self.random_state)
            # A γ belongs to a feature only if the pipeline gives every split the same ones.
            if any(transformed(train)[1] != features for train, _ in splits):
                space = space._replace(n_features=1)

            def fold_for(train: np.ndarray, held_out: np.ndarray) -> Fold:
                kind = PairwiseFold if isinstance(last, SVC) and space.n_classes > 2 else Fold
                return kind(space, *transformed(train, held_out)[0])

        has_stages = self.per_feature and space.start()["offsets"]
        tuning, judge = (
            set_judge_aside(splits) if has_stages and self.per_feature == "auto" else (splits, None)
        )
        folds = list(itertools.starmap(fold_for, tuning))
        start = min(
            space.candidates(), key=lambda point: np.nan_to_num(folds[0].losses(point).sum(), nan=np.inf)
        )
        descend = functools.partial(_descend, space, progress=progress, history=history)
        n_shared = self.max_iter // 4 if has_stages else self.max_iter
        shared = point = descend(folds, start, n_shared, SHARED_RATE, per_feature=False)
        if has_stages:
            point = descend(folds, point, self.max_iter - n_shared, FEATURE_RATE, per_feature=True)
        if judge and not _is_better(fold_for(*judge), point, shared):
            point = descend(folds, shared, n_shared, SHARED_RATE / 2, per_feature=False)
        folds = list(itertools.starmap(fold_for, splits))
        # With an indefinite kernel the held-out loss has poles, so a descent can end worse than it began.
        finalists = [point] if space.kernel.positive_definite else [point, start]
        scores = [
            np.mean([fold.score(own, weights[rows]) for fold, (_, rows) in zip(folds, splits, strict=True)])
            for own in finalists
        ]
        return space, finalists[np.argmax(scores)], float(max(scores))


def _as_dense(X: Any, budget: int) -> np.ndarray:
    X = check_array(X, accept_sparse=True, dtype=[np.float64, np.float32], input_name="X")
    job = "Gradients need dense rows, and making these dense"
    require_memory(8 * X.shape[0] * X.shape[1], budget, job, "reduce the features first, or use GridSearchCV")
    return dense(X)


def _descend(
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
    for _ in range(n_steps):
        number = len(history) % len(folds)
        value, gradient = folds[number].gradient(point)
        loss, stage = value / folds[number].held_out.weights.sum(), "per feature" if per_feature else "shared"
        history.append({"stage": stage, "split": number, "loss": loss, "params": space.parameters(point)})
        progress.report(Status(loss, len(history), False), "loss")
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
    return point


def _is_better(judge: Fold, point: Point, shared: Point) -> bool:
    """`point` has had longer to tune C too, so it must also beat itself with its γ averaged."""
    means = {name: np.log(np.exp(offsets).mean()) + 0 * offsets for name, offsets in point["offsets"].items()}
    own = judge.losses(point)
    gains = (judge.losses(rival) - own for rival in (shared, point | {"offsets": means}))
    return all(gain.sum() > gain.std() * len(gain) ** 0.5 for gain in gains)
