"""Tuning by gradient descent on a validation loss."""

import dataclasses
import functools
import itertools
from typing import Any, ClassVar, Self

import numpy as np
from sklearn import model_selection
from sklearn.base import BaseEstimator, MetaEstimatorMixin, clone, is_classifier
from sklearn.callback import CallbackSupportMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags, check_random_state, get_tags, indexable
from sklearn.utils.metadata_routing import UNUSED, MetadataRouter, MethodMapping, process_routing
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from kernax._runtime.checks import muted
from kernax._runtime.hardware import choose_hardware, using
from kernax._runtime.progress import Progress
from kernax.estimators._sklearn import HasMethods, StrOptions
from kernax.estimators.callbacks import calling_back
from kernax.estimators.frames import in_feature_order
from kernax.estimators.kernel_ridge import KernelRidge
from kernax.estimators.parameters import COUNT, parameter, with_parameters
from kernax.estimators.sample import Sample
from kernax.estimators.svc import SVC
from kernax.estimators.targets import read_labels, read_values
from kernax.tuning import descent
from kernax.tuning.rows import SearchRows, is_routing, last_step
from kernax.tuning.settings import Point, Space
from kernax.tuning.splits import Split, make_splits, set_judge_aside
from kernax.tuning.validation import Fold, LeaveOneOut, PairwiseFold

# Adam moves each logarithm by up to about this much in a step, while γ is shared and then for each feature.
SHARED_RATE, FEATURE_RATE = 0.5, 0.3


def _delegated(name: str) -> Any:
    def method(self: "GradientSearchCV", *arguments: Any, **options: Any) -> Any:
        check_is_fitted(self)
        return getattr(self.best_estimator_, name)(*arguments, **options)

    method.__name__, method.__doc__ = name, f"`best_estimator_.{name}`."
    return available_if(lambda search: getattr(search.estimator, name))(method)


@with_parameters
class GradientSearchCV(CallbackSupportMixin, MetaEstimatorMixin, BaseEstimator):
    """Tune C or alpha, ε, γ and the weights of a kernel sum, with no grid and no step size to choose.

    Each step fits one split and differentiates a smooth loss on its held-out rows. One γ is tuned
    first, and then one for each feature.

    Args:
        estimator: An `SVC`, `SVR`, `KernelRidge`, `KernelClassifier` or `KernelRegressor`, alone or at
            the end of a `Pipeline`.
        cv: A number of folds, a scikit-learn splitter, or a list of splits. The default is five folds as
            `GridSearchCV` makes them, without shuffling, except that any `groups` are kept whole.
        per_feature: Whether each feature gets its own γ. With "auto" it does only if that beats one γ,
            by a standard error, on a split that took no part in the tuning.
        max_iter: The number of steps. If the γ for each feature is turned down, a quarter as many follow.
        verbose: Whether to show progress. By default, long searches do in a terminal or notebook.
        random_state: Seeds the trials' choices of centres and of pairs of classes.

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

    estimator: Any = parameter(HasMethods(["fit"]), default=dataclasses.MISSING, kw_only=False)
    cv: Any = parameter("cv_object", default=None)
    per_feature: bool | str = parameter(StrOptions({"auto"}), "boolean", default="auto")
    max_iter: int = parameter(COUNT, default=32)
    verbose: bool | None = parameter("verbose", None, default=None)
    random_state: Any = parameter("random_state", default=0)

    __metadata_request__fit: ClassVar[dict] = {"groups": True, "sample_weight": UNUSED}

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

    def get_metadata_routing(self) -> MetadataRouter:
        """The search takes `groups` for its splits, and passes on whatever the estimator asks for."""
        mapping = MethodMapping().add(caller="fit", callee="fit").add(caller="score", callee="score")
        router = super().get_metadata_routing()
        return router.add(estimator=self.estimator, method_mapping=mapping)

    def fit(self, X: Any, y: Any, groups: Any = None, sample_weight: Any = None, **metadata: Any) -> Self:
        """Search, then refit. `sample_weight` weights the fits, the held-out losses and the scores.

        Other keywords go to the estimator's `fit`, as they do in `GridSearchCV`.
        """
        self._validate_params()
        last, prefix = last_step(self.estimator)
        Space.check(last)
        X, y, groups = indexable(X, read_labels(y) if is_classifier(last) else read_values(y), groups)
        if sample_weight is not None:
            metadata["sample_weight" if is_routing() else f"{prefix}sample_weight"] = sample_weight
        for_callbacks = metadata if is_routing() else {}
        if is_routing():
            metadata = process_routing(self, "fit", **metadata)["estimator"]["fit"]
        rows = SearchRows(self.estimator, X, y, metadata)
        with calling_back(self, "fit", X, y, None, for_callbacks) as callbacks:
            history: list[dict[str, Any]] = []
            # A poor trial is just a poor trial.
            with (
                muted(ConvergenceWarning),
                Progress(self.verbose, listener=callbacks) as progress,
                using(choose_hardware(last.device)),
            ):
                space, point, self.best_score_ = self._search(rows, groups, progress, history)
            self.history_ = history
            self.best_params_ = {prefix + name: value for name, value in space.parameters(point).items()}
            self.best_estimator_ = clone(self.estimator).set_params(**self.best_params_).fit(X, y, **metadata)
        return self

    def _has_closed_form(self) -> bool:
        """Whether one factorisation can stand for a fit without each row in turn."""
        ridge = self.estimator
        is_plain = type(ridge) is KernelRidge and ridge.n_centers == "all" and ridge.centers is None
        return is_plain and type(self.cv) is model_selection.LeaveOneOut

    def _splits(self, rows: SearchRows, groups: Any) -> list[Split]:
        if self._has_closed_form():
            return [(np.arange(len(rows.y)), np.random.default_rng(0).permutation(len(rows.y)))]
        splits = make_splits(self.cv, rows.X, rows.y, groups, rows.weights, is_classifier(rows.last))
        if usable := [
            split for split in splits if rows.can_train_on(split[0]) and rows.costs[split[1]].any()
        ]:
            return usable
        raise ValueError(
            "No split of cv has two classes among its training rows, though y has. "
            "Use stratified folds, or gather more rows of the rare classes."
        )

    def _space(self, rows: SearchRows, whole: Sample, splits: list[Split]) -> Space:
        last, names = clone(rows.last), rows.column_names()
        for name in last.get_params().keys() & {"centers", "gamma"}:  # the trials see plain arrays
            last.set_params(**{name: in_feature_order(name, getattr(last, name), names)})
        space = Space.of(last, *whole, seed=check_random_state(self.random_state).randint(2**31))
        # A γ belongs to a feature only if the pipeline gives every split the same ones.
        features = rows.features(np.arange(len(rows.y)))
        if any(rows.features(train) != features for train, _ in splits):
            return space._replace(n_features=1)
        return space

    def _search(
        self, rows: SearchRows, groups: Any, progress: Progress, history: list
    ) -> tuple[Space, Point, float]:
        (whole,) = rows.batches(np.arange(len(rows.y)))
        splits = self._splits(rows, groups)
        space = self._space(rows, whole, splits)

        def fold_for(train: np.ndarray, held_out: np.ndarray) -> Fold:
            if self._has_closed_form():
                return LeaveOneOut(space, whole.select(train), np.searchsorted(train, held_out))
            kind = PairwiseFold if isinstance(rows.last, SVC) and space.n_classes > 2 else Fold
            return kind(space, *rows.batches(train, held_out))

        has_stages = self.per_feature and space.start()["offsets"]
        tuning, judge = (
            set_judge_aside(splits, rows.can_train_on)
            if has_stages and self.per_feature == "auto"
            else (splits, None)
        )
        folds = list(itertools.starmap(fold_for, tuning))
        start = min(
            space.candidates(), key=lambda point: np.nan_to_num(folds[0].losses(point).sum(), nan=np.inf)
        )
        descend = functools.partial(descent.descend, space, progress=progress, history=history)
        n_shared = self.max_iter // 4 if has_stages else self.max_iter
        shared = point = descend(folds, start, n_shared, SHARED_RATE, per_feature=False)
        if has_stages:
            point = descend(folds, point, self.max_iter - n_shared, FEATURE_RATE, per_feature=True)
        if judge and not descent.is_better(fold_for(*judge), point, shared):
            point = descend(folds, shared, n_shared, SHARED_RATE / 2, per_feature=False)
        folds = list(itertools.starmap(fold_for, splits))
        # With an indefinite kernel the held-out loss has poles, so a descent can end worse than it began.
        finalists = [point] if space.kernel.positive_definite else [point, start]
        scores = [
            np.mean(
                [fold.score(own, rows.weights[held]) for fold, (_, held) in zip(folds, splits, strict=True)]
            )
            for own in finalists
        ]
        return space, finalists[np.argmax(scores)], float(max(scores))
