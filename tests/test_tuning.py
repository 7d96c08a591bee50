"""Tuning by gradient, and ridge with an alpha for each target."""

import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from problems import classification, regression, slow
from sklearn import config_context
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning, UnsetMetadataPassedError
from sklearn.metrics.pairwise import pairwise_kernels
from sklearn.model_selection import (
    GroupKFold,
    KFold,
    LeaveOneOut,
    PredefinedSplit,
    cross_val_score,
    cross_validate,
)
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from kernax import (
    SVC,
    SVR,
    GradientSearchCV,
    KernelClassifier,
    KernelRegressor,
    KernelRidge,
    KernelRidgeCV,
    NuSVC,
)
from kernax.kernels import RBF, Linear
from kernax.tuning import validation


@pytest.mark.slow
@pytest.mark.parametrize(
    ("estimator", "n_classes"),
    [
        pytest.param(SVC(), 2, marks=pytest.mark.slow),
        pytest.param(SVC(), 5, marks=pytest.mark.slow),
        pytest.param(SVR(), 0, marks=pytest.mark.slow),
        (KernelRidge(kernel="rbf", fit_intercept=True), 0),
        pytest.param(KernelClassifier("logistic", random_state=0), 3, marks=pytest.mark.slow),
        pytest.param(KernelRegressor("huber", n_centers=40, random_state=0), 0, marks=pytest.mark.slow),
    ],
    ids=repr,
)
def test_search_finds_the_features_that_matter(estimator, n_classes):
    X, y = classification(1350, 8, n_classes=n_classes) if n_classes else regression(1350, 8)
    pipeline = make_pipeline(StandardScaler(), estimator) if n_classes == 2 else estimator
    X = X * 100 if n_classes == 2 else X
    search = GradientSearchCV(pipeline, max_iter=24).fit(X[:350], y[:350])
    (gamma,) = (value for name, value in search.best_params_.items() if name.endswith("gamma"))
    assert gamma[0] > 5 * np.median(gamma) and len(search.history_) == 24
    assert (
        search.score(X[350:], y[350:]) > clone(pipeline).fit(X[:350], y[:350]).score(X[350:], y[350:]) + 0.03
    )


@pytest.mark.slow
def test_units_of_y_and_the_weights_of_a_sum():
    X, y = regression(200)
    search = GradientSearchCV(
        SVR(kernel=0.1 * RBF().on(0) + 0.1 * RBF().on(1) + 0.1 * Linear().on(2)),
        cv=KFold(5, shuffle=True, random_state=0),
        max_iter=20,
    )
    kernel = search.fit(X, 1e4 * y).best_params_["kernel"]
    assert search.best_score_ > 0.9 and kernel.first.first.scale > 3 * kernel.first.second.scale * min(
        kernel.first.second.kernel.kernel.gamma, 1
    )


@pytest.mark.slow
def test_many_features_of_equal_use_keep_one_gamma():
    X = np.random.default_rng(0).normal(size=(250, 57))
    y = X.sum(1) + 4 * np.random.default_rng(1).normal(size=250)
    assert np.ndim(GradientSearchCV(KernelRidge(kernel="rbf")).fit(X, y).best_params_["gamma"]) == 0


@pytest.mark.slow
@pytest.mark.parametrize("kernel", ["rbf", "sigmoid"])
def test_leave_one_out_is_that_of_refits(kernel):
    X, y = regression(40)
    weights = 1.0 + np.arange(40) % 3
    search = GradientSearchCV(
        KernelRidge(kernel=kernel, fit_intercept=True), cv=LeaveOneOut(), max_iter=4
    ).fit(X, y, sample_weight=weights)
    refits = [
        clone(search.best_estimator_).fit(X[rest], y[rest], weights[rest]).predict(X[one])[0]
        for rest, one in LeaveOneOut().split(X)
    ]
    spread = np.average((y - np.average(y, weights=weights)) ** 2, weights=weights)
    assert_allclose(
        search.best_score_, 1 - np.average((y - refits) ** 2, weights=weights) / spread, rtol=1e-6
    )


@pytest.mark.slow
def test_an_indefinite_kernel_ends_no_worse_than_it_began():
    random = np.random.default_rng(8)  # on these rows, the descent ends 0.06 lower
    X = random.normal(size=(300, 4))
    y = np.sin(X[:, 0]) + random.normal(size=300) / 10
    search = GradientSearchCV(KernelRidge(kernel="sigmoid"), cv=KFold(3), per_feature=False).fit(X, y)
    start = KernelRidge(kernel="sigmoid", **search.history_[0]["params"])
    assert search.best_score_ >= cross_val_score(start, X, y, cv=KFold(3)).mean() - 1e-3


@pytest.mark.parametrize("cv", [None, 3, GroupKFold(2), *slow([PredefinedSplit(np.repeat([-1, -1, 0], 40))])])
@pytest.mark.filterwarnings("ignore:The groups parameter is ignored")
def test_groups_never_straddle_a_split(cv, monkeypatch):
    X, y = regression(30)
    X, y, groups = (np.repeat(part, 4, axis=0) for part in (X, y, np.arange(30)))
    made, build = [], validation.Fold.__init__
    monkeypatch.setattr(
        validation.Fold, "__init__", lambda fold, *parts: made.append(parts) or build(fold, *parts)
    )
    search = GradientSearchCV(KernelRidge(kernel="rbf"), cv=cv, max_iter=4).fit(X, y, groups=groups)
    assert made and not any(np.isin(held_out.y, train.y).any() for _, train, held_out in made)
    if isinstance(cv, GroupKFold):
        assert_allclose(
            search.best_score_, cross_val_score(search.best_estimator_, X, y, groups=groups, cv=cv).mean()
        )


@pytest.mark.parametrize("estimator", [KernelRidge(kernel="rbf"), SVC()], ids=repr)
def test_default_folds_are_grid_searchs_so_a_series_does_not_leak(estimator):
    time = np.linspace(0, 3, 120)[:, None] * np.ones(3)
    walk = np.cumsum(np.random.default_rng(0).normal(size=120))
    y = walk > np.median(walk) if isinstance(estimator, SVC) else walk
    search = GradientSearchCV(estimator, max_iter=4, per_feature=False).fit(time, y)
    assert_allclose(search.best_score_, cross_val_score(search.best_estimator_, time, y).mean(), atol=0.02)


@pytest.mark.filterwarnings("ignore:The least populated class")
def test_folds_that_lack_a_class_are_passed_over():
    X, y = classification()[0], np.arange(120) >= 119
    assert GradientSearchCV(SVC(), max_iter=4).fit(X, y).best_score_ > 0.9
    with pytest.raises(ValueError, match="No split of cv has two classes"):
        GradientSearchCV(SVC(), cv=PredefinedSplit(y - 1)).fit(X, y)


def test_weights_reach_the_steps_that_ask_for_them():
    (X, y), weights = regression(), 10.0 ** (np.arange(120) % 3)

    def search(scaler, ridge):
        return GradientSearchCV(make_pipeline(scaler, ridge), max_iter=2, per_feature=False)

    plain = search(StandardScaler(), KernelRidge(kernel="rbf"))
    only_last = clone(plain).fit(X, y, sample_weight=weights)
    both = clone(plain).fit(X, y, kernelridge__sample_weight=weights, standardscaler__sample_weight=weights)
    assert only_last.best_score_ != both.best_score_
    with config_context(enable_metadata_routing=True):
        with pytest.raises(UnsetMetadataPassedError):
            plain.fit(X, y, sample_weight=weights)
        ridge = KernelRidge(kernel="rbf").set_fit_request(sample_weight="w")
        for request, expected in (False, only_last), ("w", both):
            routed = search(StandardScaler().set_fit_request(sample_weight=request), ridge)
            assert routed.fit(X, y, w=weights).best_score_ == expected.best_score_
            assert_array_equal(routed.predict(X), expected.predict(X))
        metadata = {"w": weights, "groups": np.arange(120) // 4}
        nested = cross_validate(routed, X, y, cv=GroupKFold(5), params=metadata, error_score="raise")
        assert nested["test_score"].mean() > 0.5


def test_a_search_mutes_its_own_warnings_only(monkeypatch):
    inside, finished, search = threading.Event(), threading.Event(), GradientSearchCV._search

    def waiting(*arguments):
        inside.set()
        finished.wait(60)
        return search(*arguments)

    monkeypatch.setattr(GradientSearchCV, "_search", waiting)
    with warnings.catch_warnings(record=True, action="always") as caught, ThreadPoolExecutor(1) as pool:
        job = pool.submit(GradientSearchCV(KernelRidge(kernel="rbf"), max_iter=1).fit, *regression())
        inside.wait(60)
        SVR(max_iter=1).fit(*regression())
        finished.set()
        job.result()
    assert [(warning.category, warning.filename) for warning in caught] == [(ConvergenceWarning, __file__)]


def test_what_cannot_be_tuned_is_named():
    with pytest.raises(TypeError, match="was given NuSVC"):
        GradientSearchCV(NuSVC()).fit(*classification())
    with pytest.raises(ValueError, match="has no gradient"):
        GradientSearchCV(SVC(kernel="precomputed")).fit(*classification())


@pytest.mark.parametrize("kernel", ["rbf", "sigmoid"])
@pytest.mark.parametrize(
    ("cv", "fit_intercept"),
    [(None, False), (None, True), (3, False), (KFold(4, shuffle=True, random_state=0), True)],
)
def test_ridge_cv_chooses_as_refits_do(cv, fit_intercept, kernel):
    X, y = regression(50)
    y = y[:, None] + np.random.default_rng(1).normal(size=(50, 4)) * [0, 0.3, 1, 30] + 5 * fit_intercept
    alphas, weights = np.logspace(-3, 3, 7), 1.0 + np.arange(50) % 3
    K = pairwise_kernels(X, metric=kernel, gamma=0.3)

    def predictions(alpha, train, rows):
        system = np.pad(
            K[np.ix_(train, train)] + np.diag(alpha / weights[train]), (0, 1), constant_values=fit_intercept
        )
        system[-1, -1] = not fit_intercept
        solved = np.linalg.solve(system, np.pad(y[train], ((0, 1), (0, 0))))
        return K[np.ix_(rows, train)] @ solved[:-1] + solved[-1]

    splits = list((LeaveOneOut() if cv is None else KFold(cv) if cv == 3 else cv).split(X))
    errors = [
        np.average(
            [
                np.average((predictions(alpha, *split) - y[split[1]]) ** 2, 0, weights[split[1]])
                for split in splits
            ],
            0,
            weights if cv is None else None,
        )
        for alpha in alphas
    ]
    model = KernelRidgeCV(alphas, kernel=kernel, gamma=0.3, cv=cv, fit_intercept=fit_intercept).fit(
        X, y, weights
    )
    assert_allclose(model.cv_errors_, errors, rtol=1e-3)
    assert_array_equal(model.alpha_, alphas[np.argmin(errors, 0)])
    everything = np.arange(50)
    expected = [
        predictions(alpha, everything, everything)[:, target] for target, alpha in enumerate(model.alpha_)
    ]
    assert_allclose(model.predict(X).T, expected, atol=1e-6)
    assert len(set(model.alpha_)) > 1
