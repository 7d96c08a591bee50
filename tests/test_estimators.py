"""What every estimator owes its users, whichever solver is behind it."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from problems import classification, regression, scores, slow
from scipy import sparse
from sklearn.base import clone, is_classifier
from sklearn.metrics.pairwise import chi2_kernel, laplacian_kernel, rbf_kernel
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from kernax import (
    SVC,
    SVR,
    KernelClassifier,
    KernelRegressor,
    KernelRidge,
    KernelRidgeCV,
    NuSVC,
    NuSVR,
    OneClassSVM,
    kernels,
)
from kernax.kernels import featurewise

ESTIMATORS = [
    KernelClassifier(random_state=0),
    *slow([KernelRegressor(n_centers="all", random_state=0)]),
    KernelRidge(kernel="rbf", gamma="scale"),
    SVC(),
    SVR(),
]


@pytest.fixture(params=ESTIMATORS, ids=lambda estimator: type(estimator).__name__)
def case(request):
    estimator = clone(request.param)
    return estimator, *(classification() if is_classifier(estimator) else regression())


def known_failures(estimator):
    reason = "class weights in a ratio of 1e7 leave no feasible nu"
    return {"check_class_weight_classifiers": reason} if isinstance(estimator, NuSVC) else {}


def checks_of(*estimators):
    return parametrize_with_checks(list(estimators), expected_failed_checks=known_failures)


@checks_of(KernelRidge(), SVC())
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.slow
@checks_of(
    KernelClassifier(),
    KernelRegressor(n_centers="all"),
    KernelRidgeCV(),
    NuSVC(nu=0.3),
    SVR(),
    NuSVR(),
    OneClassSVM(),
)
@pytest.mark.filterwarnings("ignore:NuSVC found no margin")
def test_scikit_learns_checks_on_the_other_estimators(estimator, check):
    check(estimator)


def test_pipeline_in_a_grid_search(case):
    estimator, X, y = case
    pipeline = make_pipeline(StandardScaler(), estimator)
    candidates = [kernels.RBF(300.0), kernels.RBF(0.5)]
    search = GridSearchCV(pipeline, {f"{pipeline.steps[1][0]}__kernel": candidates}, cv=3).fit(X * 1000, y)
    assert search.best_index_ == 1 and search.best_score_ > 0.5


def test_new_settings_and_nearby_sizes_compile_nothing(case, compilations):
    estimator, X, y = case
    estimator.fit(X, y).predict(X)
    compilations.clear()
    strength = next(name for name in ("C", "alpha", "nu") if name in estimator.get_params())
    estimator.set_params(gamma=1, **{strength: 0.3}).fit(X[:105], y[:105]).predict(X[:105])
    assert compilations == []


def test_precomputed_and_callable_kernels_match_the_named_one(case):
    estimator, X, y = case
    estimator.set_params(gamma=0.5, tol=1e-5)
    expected = scores(estimator.fit(X, y), X + 0.1)
    estimator.set_params(kernel="precomputed").fit(rbf_kernel(X, gamma=0.5), y)
    assert_allclose(scores(estimator, rbf_kernel(X + 0.1, X, gamma=0.5)), expected, atol=0.01)
    if not isinstance(estimator, KernelRidge):
        for budget in None, 0.4:  # the second is too small to hold the matrix
            estimator.set_params(kernel=lambda A, B: rbf_kernel(A, B, gamma=0.5), memory_budget=budget)
            assert_allclose(scores(estimator.fit(X, y), X + 0.1), expected, atol=0.01)


@pytest.mark.parametrize("n_features", [*slow([40]), 1_400_000])
def test_sparse_matches_dense_without_becoming_dense(case, n_features):
    estimator, _, y = case
    rng = np.random.default_rng(0)
    dense = rng.normal(size=(len(y), 40)) * (rng.random((len(y), 40)) < 0.6 ** np.linspace(0, 9, 40))
    dense[:, 0] += y
    # Every value is stored as two halves, out of order, under 64-bit indices.
    columns = np.tile(rng.choice(n_features, 40, replace=False), 2 * len(y))
    starts = np.arange(len(y) + 1, dtype=np.int64) * 80
    messy = sparse.csr_array((np.hstack([dense, dense]).ravel() / 2, columns, starts), (len(y), n_features))
    estimator.set_params(gamma=0.1, tol=1e-5, memory_budget="100MB")
    expected = scores(estimator.fit(dense, y), dense * 0.9)
    assert_allclose(scores(estimator.fit(messy, y), messy * 0.9), expected, atol=0.01)
    assert np.array_equal(messy.indices, columns)


@pytest.mark.parametrize(
    ("kernel", "oracle"), [("laplacian", laplacian_kernel), ("chi2", chi2_kernel)], ids=["laplacian", "chi2"]
)
def test_sums_over_features_keep_wide_rows_sparse(kernel, oracle):
    rng = np.random.default_rng(0)
    dense = rng.normal(size=(140, 200)) * (rng.random((140, 200)) < np.geomspace(0.9, 0.005, 200))
    dense, gamma, y = abs(dense) if kernel == "chi2" else dense, rng.uniform(0, 0.1, 200), dense[:, 0]
    entries = sparse.coo_array(dense)
    wide = sparse.csr_array((entries.data, (entries.row, 5000 * entries.col)), (140, 1_000_000))
    model = KernelRidge(kernel=kernel, gamma=np.repeat(gamma, 5000), memory_budget=100).fit(
        wide[:100], y[:100]
    )
    K = oracle(dense * gamma, dense[:100] * gamma, gamma=1)
    assert_allclose(model.predict(wide), K @ np.linalg.solve(K[:100] + np.eye(100), y[:100]), atol=1e-5)
    with pytest.raises(MemoryError, match="making this sparse X dense needs"):
        model.set_params(kernel="bspline", memory_budget=2000).fit(wide, y)


def test_rows_wider_than_one_panel():
    X = np.random.default_rng(0).normal(size=(5, 2 * featurewise.PANEL + 7))
    assert_allclose(kernels.Laplacian(1e-4)(X, X[:3]), laplacian_kernel(X, X[:3], gamma=1e-4), rtol=1e-4)


@pytest.mark.parametrize(
    "kernel", ["rbf", "poly", "exponential", "laplacian", *slow(["matern", "bspline", "chi2"])]
)
def test_gamma_scale_ignores_units(kernel):
    X, y = regression()
    model = KernelRidge(kernel=kernel, gamma="scale")
    assert_allclose(model.fit(abs(X) * 1e3, y).predict(abs(X) * 1e3), model.fit(abs(X), y).predict(abs(X)))


def test_gamma_scale_is_scikit_learns_and_one_on_constant_data():
    X, y = regression()
    X *= X > 0
    model = KernelRidge(kernel="rbf", gamma="scale")
    for rows in X, sparse.csr_array(X):
        assert_allclose(model.fit(rows, y).kernel_.gamma, 1 / (3 * X.var()))
    assert model.fit(np.full_like(X, 0.1), y).kernel_.gamma == 1


def test_float32_predictions_hold_for_any_batch_and_far_rows():
    X, y = regression(1500)
    X[:3] += [3000, 0, 0]
    model = KernelRidge(kernel="rbf", gamma=1e-3).fit(X, y)
    expected = rbf_kernel(X, gamma=1e-3) @ model.dual_coef_
    assert_allclose(model.predict(X), expected, atol=1e-4)
    assert_allclose(model.predict(X[:1]), expected[:1], atol=1e-9)
    assert model.predict([[1e30, 1e30, 0]]) == 0


def test_pickle_holds_no_device_arrays(case):
    estimator, X, y = case
    expected = scores(estimator.fit(X, y), X)
    saved = pickle.dumps(estimator)
    assert b"jax" not in saved
    assert np.array_equal(scores(pickle.loads(saved), X), expected)


@pytest.mark.parametrize(
    ("parameters", "spoil", "message"),
    [
        ({}, lambda X, y: (X, y[:-1]), "120 rows but y has 119"),
        ({"kernel": "poly", "degree": 400, "gamma": 100}, lambda X, y: (X, y), "overflow"),
        ({"kernel": "gaussian"}, lambda X, y: (X, y), "'kernel' parameter"),
        ({"gamma": [1, 2]}, lambda X, y: (X, y), "X has 3 features"),
    ],
)
def test_bad_input_is_named_and_the_last_model_survives(case, parameters, spoil, message):
    estimator, X, y = case
    expected, settings = scores(estimator.fit(X, y), X), estimator.get_params()
    with pytest.raises(ValueError, match=message):
        estimator.set_params(**parameters).fit(*spoil(X, y))
    assert np.array_equal(scores(estimator.set_params(**settings), X), expected)


def test_too_many_centres_are_refused_with_the_size():
    with pytest.raises(MemoryError, match=r"needs [\d,]+ MB.*n_centers"):
        KernelClassifier(n_centers=1000, memory_budget=10).fit(*classification(1100))
