"""Tuning by gradient descent on a validation loss."""

import dataclasses
from typing import Any, ClassVar, Self

import numpy as np
from sklearn import model_selection
from sklearn.base import BaseEstimator, MetaEstimatorMixin, clone, is_classifier
from sklearn.callback import CallbackSupportMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import get_scorer_names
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
from kernax.estimators.targets import read_labels, read_values
from kernax.tuning.rows import SearchRows, is_routing, last_step
from kernax.tuning.scores import score_with, tabulate
from kernax.tuning.settings import Space
from kernax.tuning.splits import Split, make_splits
from kernax.tuning.stages import MOST_ROWS, Stages, neighbours


def _delegated(name: str) -> Any:
    def method(self: "GradientSearchCV", *arguments: Any, **options: Any) -> Any:
        check_is_fitted(self)
        return getattr(self.best_estimator_, name)(*arguments, **options)

    method.__name__, method.__doc__ = name, f"`best_estimator_.{name}`."
    return available_if(lambda search: getattr(search.estimator, name))(method)


@with_parameters
class GradientSearchCV(CallbackSupportMixin, MetaEstimatorMixin, BaseEstimator):
    """Tune C or alpha, ε and the numbers in the kernel, with no grid and no step size to choose.

    Each step fits one split and differentiates a smooth loss on its held-out rows. One γ is tuned
    first, and then one for each feature. With kernel="mahalanobis", a whole metric is learned instead.

    Args:
        estimator: An `SVC`, `SVR`, `KernelRidge`, `KernelClassifier` or `KernelRegressor`, alone or at
            the end of a `Pipeline`.
        scoring: A scorer or its name. It picks the winner among the tuned settings and those with a smaller
            and a larger C. The default is the estimator's own `score`.
        cv: A number of folds, a scikit-learn splitter, or a list of splits. The default is five folds as
            `GridSearchCV` makes them, without shuffling, except that any `groups` are kept whole.
        per_feature: Whether each feature gets its own γ, or a metric is learned. With "auto" that stands
            only if it beats one γ, by a standard error, on a split that took no part in the tuning.
        max_iter: The number of steps. If the γ for each feature is turned down, a quarter as many follow.
        verbose: Whether to show progress. By default, long searches do in a terminal or notebook.
        random_state: Seeds the trials' choices of centres and of pairs of classes.

    Attributes:
        best_estimator_: The estimator with the best parameters, refitted on all the rows.
        best_params_: Those parameters.
        best_score_: Their mean score over the splits, each cut down to 9,216 rows a side.
        cv_results_, best_index_: The finalists' parameters and scores, laid out as `GridSearchCV`'s are.
        history_: For each step, a dict of its "stage", "split", mean held-out "loss" and "params".

    >>> from kernax import KernelRidge
    >>> X = np.random.default_rng(0).normal(size=(200, 2))
    >>> search = GradientSearchCV(KernelRidge(kernel="rbf")).fit(X, np.sin(3 * X[:, 0]))
    >>> useful, useless = search.best_params_["gamma"]
    >>> bool(useful > 10 * useless), round(search.best_score_, 1)
    (True, 1.0)
    """

    estimator: Any = parameter(HasMethods(["fit"]), default=dataclasses.MISSING, kw_only=False)
    scoring: Any = parameter(StrOptions(set(get_scorer_names())), callable, None, default=None)
    cv: Any = parameter("cv_object", default=None)
    per_feature: bool | str = parameter(StrOptions({"auto"}), "boolean", default="auto")
    max_iter: int = parameter(COUNT, default=32)
    verbose: bool | None = parameter("verbose", None, default=None)
    random_state: Any = parameter("random_state", default=0)

    __metadata_request__fit: ClassVar[dict] = {"groups": True, "sample_weight": UNUSED}
    __metadata_request__score: ClassVar[dict] = {"sample_weight": UNUSED}

    def __sklearn_tags__(self) -> Tags:
        return get_tags(self.estimator)

    predict, decision_function = map(_delegated, ["predict", "decision_function"])
    predict_proba, predict_log_proba = map(_delegated, ["predict_proba", "predict_log_proba"])

    def score(self, X: Any, y: Any, sample_weight: Any = None, **metadata: Any) -> float:
        """`best_estimator_`'s score by `scoring`, or else by its own `score`."""
        check_is_fitted(self)
        if self.scoring is None and metadata:
            return self.best_estimator_.score(X, y, sample_weight=sample_weight, **metadata)
        return score_with(self.scoring, self.best_estimator_, X, y, sample_weight)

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
            # A poor trial is just a poor trial.
            with (
                muted(ConvergenceWarning),
                Progress(self.verbose, listener=callbacks) as progress,
                using(choose_hardware(last.device)),
            ):
                self._search(rows, groups, progress)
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

    def _space(self, rows: SearchRows, splits: list[Split]) -> tuple[Space, bool | str]:
        """The space, and `per_feature` as far as the pipeline allows it."""
        last, names, every = clone(rows.last), rows.column_names(), np.arange(len(rows.y))
        for name in last.get_params().keys() & {"centers", "gamma"}:  # the trials see plain arrays
            last.set_params(**{name: in_feature_order(name, getattr(last, name), names)})
        seed = check_random_state(self.random_state).randint(2**31)
        space = Space.of(last, *rows.batches(every)[0], seed=seed)
        features = rows.features(every)
        of_splits = [rows.features(rows.capped(split, MOST_ROWS)[0]) for split in splits]
        if features.names is not None and rows.has_earlier_steps:
            is_subset = all(set(own.names or ()) <= set(features.names) for own in of_splits)
            if is_subset or self.per_feature is True:
                rows.common_features = features.names
                return space, self.per_feature
        if all(own == features for own in of_splits):
            return space, self.per_feature
        if self.per_feature is True:
            raise ValueError(
                "per_feature=True must match features across splits, but the pipeline gives them different "
                "numbers of features with no names. Give each step a get_feature_names_out, or use 'auto'."
            )
        return space._replace(n_features=1), False

    def _search(self, rows: SearchRows, groups: Any, progress: Progress) -> None:
        splits = self._splits(rows, groups)
        stages = Stages(rows, splits, self._has_closed_form(), progress)
        space, finalists = stages.tune(*self._space(rows, splits), self.max_iter)
        if self.scoring is not None:  # its best C may not be that of the smooth loss
            finalists += neighbours(space, finalists[0])
        prefix = last_step(self.estimator)[1]
        parameters = [
            {prefix + name: value for name, value in space.parameters(point).items()} for point in finalists
        ]
        self.cv_results_ = tabulate(parameters, stages.score(space, finalists, self.scoring))
        self.best_index_ = int(np.argmin(self.cv_results_["rank_test_score"]))
        self.best_score_ = float(self.cv_results_["mean_test_score"][self.best_index_])
        self.best_params_, self.history_, self.n_splits_ = (
            parameters[self.best_index_],
            stages.history,
            len(splits),
        )
