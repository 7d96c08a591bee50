"""The five support vector machines against LIBSVM, through scikit-learn."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from problems import classification, regression, scores, slow
from scipy import sparse
from sklearn import config_context, kernel_ridge, svm
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics.pairwise import additive_chi2_kernel, rbf_kernel

import kernax
from kernax.matrices.cache import PageCache
from kernax.solvers.dual import solver

NAMES = ["SVC", "NuSVC", "SVR", "NuSVR", "OneClassSVM"]


def data_for(name, n, seed=0, n_classes=2, d=3):
    return classification(n, d, seed, n_classes) if name.endswith("C") else regression(n, d, seed)


def both(name, X, y, sample_weight=None, **parameters):
    return [getattr(library, name)(**parameters).fit(X, y, sample_weight) for library in (kernax, svm)]


@pytest.mark.parametrize("name", ["SVC", *slow(NAMES[1:])])
@given(st.integers(0, 999), st.sampled_from(["rbf", "poly", "linear"]), st.floats(0.05, 30), st.booleans())
def test_random_problems_have_libsvms_answer(name, seed, kernel, C, is_weighted):
    X, y = data_for(name, 75 + seed % 60, seed)
    weights = np.random.default_rng(seed).uniform(0.5, 2, len(y)) if is_weighted else None
    settings = {"C": C, "nu": 0.85, "kernel": kernel, "gamma": 0.3, "coef0": 1, "tol": 1e-6}
    settings = {key: value for key, value in settings.items() if key in getattr(svm, name)().get_params()}
    if name == "NuSVR":
        weights = None  # scikit-learn does not scale this form's ν by C and the weights together
    ours, theirs = both(name, X + 1, y, weights, **settings)
    assert_allclose(scores(ours, X), scores(theirs, X), atol=5e-3 * max(1, np.abs(scores(theirs, X)).max()))


@pytest.mark.parametrize("name", ["SVC", *slow(NAMES[1:])])
def test_problems_of_many_working_sets(name):
    X, y = data_for(name, 2500)
    ours, theirs = both(name, X, y, gamma=1)
    assert ours.converged_ and ours.gap_ <= 1e-3
    assert_allclose(scores(ours, X), scores(theirs, X), atol=0.01)
    assert_allclose(ours.n_support_, theirs.n_support_, rtol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"cache_size": 24}, {"shrinking": False}], ids=str)
def test_optimality_conditions_hold_with_any_cache(settings, monkeypatch):
    runs, run = [], solver.run
    monkeypatch.setattr(solver, "run", lambda *arguments: runs.append(run(*arguments)) or runs[-1])
    X, y = classification(4000, n_classes=3)
    X = X @ np.random.default_rng(0).normal(size=(3, 400)) / 20
    model = kernax.SVC(gamma=2, decision_function_shape="ovo", **settings).fit(X, y)
    cache = runs[-1].cache
    if "cache_size" in settings:  # the ring is too small for the matrix, so it must have been overwritten
        assert isinstance(cache, PageCache) and cache.n_written > len(cache.pages)
    coef, K = np.zeros((2, len(y))), rbf_kernel(X, gamma=2)
    coef[:, model.support_] = model.dual_coef_
    for pair, (first, second) in enumerate([(0, 1), (0, 2), (1, 2)]):
        signs = 1.0 * (y == first) - (y == second)
        a = np.where(y == first, coef[second - 1], coef[first]) * abs(signs)
        margins = signs * (K @ a + model.intercept_[pair])
        assert abs(a.sum()) < 1e-9 and np.all((signs * a >= 0) & (signs * a <= 1))
        assert margins[(signs != 0) & (abs(a) < 1)].min() > 1 - 1.2e-3 and margins[a != 0].max() < 1 + 1.2e-3


@pytest.mark.slow
def test_one_problem_on_long_rows_matches_libsvm():
    X, y = classification(3000)
    X = X @ np.random.default_rng(0).normal(size=(3, 400)) / 20
    ours, theirs = both("SVC", X, y, gamma=2)
    assert_allclose(scores(ours, X[:500]), scores(theirs, X[:500]), atol=0.01)


@pytest.mark.slow
def test_float64_takes_over_where_float32_is_too_coarse():
    X, y = classification(2000)
    ours, theirs = both("SVC", X, y, C=1e5, gamma=1e-3)
    a = ours.dual_coef_[0]
    margins = y * (rbf_kernel(X, ours.support_vectors_, gamma=1e-3) @ a + ours.intercept_)
    assert_allclose(margins[ours.support_[abs(a) < 1e5]], 1, atol=1e-3)
    assert_allclose(ours.decision_function(X), y * margins, atol=1e-4)
    assert_allclose(ours.score(X, y), theirs.score(X, y), atol=0.01)


@pytest.mark.parametrize("name", ["SVC", *slow(["NuSVC"])])
@pytest.mark.parametrize("n_classes", [2, 5])
def test_attributes_have_scikit_learns_layout_and_signs(name, n_classes):
    X, y = classification(130, n_classes=n_classes)
    labels = np.array(["e", "d", "c", "b", "a"])[y]
    ours, theirs = both(
        name, X, labels, gamma=2, tol=1e-7, class_weight={"a": 1.5} if name == "SVC" else None
    )
    for attribute in (
        "classes_",
        "support_",
        "n_support_",
        "support_vectors_",
        "class_weight_",
        "shape_fit_",
    ):
        assert_array_equal(getattr(ours, attribute), getattr(theirs, attribute))
    for attribute in ("dual_coef_", "intercept_"):
        assert_allclose(getattr(ours, attribute), getattr(theirs, attribute), atol=1e-3)
    for shape, break_ties in ("ovo", False), ("ovr", False), ("ovr", True):
        for model in ours, theirs:
            model.set_params(decision_function_shape=shape, break_ties=break_ties)
        assert_allclose(ours.decision_function(X * 1.3), theirs.decision_function(X * 1.3), atol=1e-3)
        assert_array_equal(ours.predict(X * 1.3), theirs.predict(X * 1.3))


def test_linear_weights_survive_a_distant_origin():
    X, y = classification(130, n_classes=3)
    expected = svm.SVC(kernel="linear", tol=1e-6).fit(X, y)
    model = kernax.SVC(kernel="linear", tol=1e-6).fit(X + 1e6, y)
    assert_allclose(model.coef_, expected.coef_, atol=1e-3)
    assert_allclose(model.decision_function(X + 1e6), expected.decision_function(X), atol=1e-3)


def test_repeated_rows_share_their_coefficient_within_bounds():
    X, y = classification(60)
    X, y = np.tile(X, (3, 1)), np.concatenate([y, y, -y[:1], y[1:]])
    ours, theirs = both("SVC", X, y, tol=1e-6)
    assert_allclose(ours.decision_function(X), theirs.decision_function(X), atol=1e-4)
    assert abs(ours.dual_coef_).max() <= 1 + 1e-12 and len(ours.support_) <= len(theirs.support_)
    rebuilt = rbf_kernel(X, X[ours.support_], gamma=ours.kernel_.gamma) @ ours.dual_coef_[0] + ours.intercept_
    assert_allclose(rebuilt, ours.decision_function(X), atol=1e-9)


def test_rows_and_classes_of_weight_zero_are_absent():
    X, y = classification(130, n_classes=4)
    kept = (y != 1) & (np.arange(130) % 4 > 0)
    weighted, trimmed = kernax.SVC().fit(X, y, sample_weight=kept), kernax.SVC().fit(X[kept], y[kept])
    assert_array_equal(weighted.classes_, [0, 2, 3])
    assert_array_equal(weighted.support_, np.flatnonzero(kept)[trimmed.support_])


@pytest.mark.parametrize("n", [100, *slow([2000])])
def test_hard_margin_separates_or_says_that_it_cannot(n):
    X, noisy = classification(n)
    y = np.sign(X[:, 0])
    X[:, 0] += y / 10
    assert_allclose(np.min(y * kernax.SVC(C=np.inf).fit(X, y).decision_function(X)), 1, atol=1e-3)
    with pytest.raises(ValueError, match="cannot be separated"):
        kernax.SVC(C=np.inf, kernel="linear").fit(X, noisy)


@pytest.mark.parametrize("name", NAMES)
def test_warm_start_takes_fewer_steps_to_the_same_model(name):
    X, y = data_for(name, 130, n_classes=3)
    changed = {"nu": 0.52} if "nu" in getattr(svm, name)().get_params() else {"C": 0.95}
    warm = getattr(kernax, name)(warm_start=True, tol=1e-5).fit(X, y)
    first = np.sum(warm.n_iter_)
    assert np.sum(warm.fit(X, y).n_iter_) < first / 3
    cold = getattr(kernax, name)(tol=1e-5, **changed).fit(X, y)
    assert_allclose(scores(warm.set_params(**changed).fit(X, y), X), scores(cold, X), atol=1e-3)


@pytest.mark.slow
def test_wide_sparse_rows_match_libsvm():
    rng = np.random.default_rng(0)
    y = rng.integers(3, size=1300)
    columns = (rng.zipf(1.3, size=(1300, 20)) * 3 + y[:, None] * (rng.random((1300, 20)) < 0.2)) % 50_000
    X = sparse.csr_array(
        (rng.random(26000), columns.ravel().astype(np.int32), np.arange(0, 26001, 20, dtype=np.int32))
    )
    X.sum_duplicates()
    ours, theirs = both("SVC", X, y, gamma=0.1, decision_function_shape="ovo")
    assert sparse.issparse(ours.support_vectors_) and sparse.issparse(ours.dual_coef_)
    assert_allclose(ours.decision_function(X[:200] * 0.9), theirs.decision_function(X[:200] * 0.9), atol=5e-3)


@pytest.mark.parametrize("name", ["SVC", *slow(NAMES[1:])])
def test_a_kernel_with_a_zero_diagonal(name):
    X, y = data_for(name, 100)
    K = additive_chi2_kernel(np.exp(X))
    ours, theirs = both(name, K, y, kernel="precomputed", tol=1e-5)
    assert_allclose(scores(ours, K), scores(theirs, K), atol=2e-3)


@pytest.mark.parametrize(("n_rare", "advice"), [(12, "0.2"), (40, "0.666"), (1, "0.0166")])
@pytest.mark.filterwarnings("ignore:NuSVC found no margin")
def test_the_largest_nu_that_is_advised_is_accepted(n_rare, advice):
    X, y = classification()[0], np.arange(120) < n_rare
    with pytest.raises(ValueError, match=f"Use nu <= {advice},"):
        kernax.NuSVC(nu=0.9).fit(X, y)
    assert len(kernax.NuSVC(nu=float(advice)).fit(X, y).support_) >= 120 * float(advice)


@pytest.mark.parametrize("name", [*NAMES, "KernelRidge"])
def test_scikit_learns_default_parameters_mean_the_same(name):
    X, y = data_for(name, 120)
    theirs = getattr(svm, name, kernel_ridge.KernelRidge)().fit(X, y)
    ours = getattr(kernax, name)(**theirs.get_params()).fit(X, y)
    assert_allclose(scores(ours, X), scores(theirs, X), atol=0.01)
    assert not hasattr(ours, "predict_proba")


@pytest.mark.parametrize("interface", ["spmatrix", "sparray"])
def test_sparse_attributes_are_of_scikit_learns_class(interface, tmp_path):
    X, y = classification()
    with config_context(sparse_interface=interface):
        ours, theirs = both("SVC", sparse.coo_matrix(X), y, kernel="linear")
        kernax.save(ours, tmp_path / "model")
        for attribute in "support_vectors_", "dual_coef_", "coef_":
            for model in ours, kernax.load(tmp_path / "model"):
                assert type(getattr(model, attribute)) is type(getattr(theirs, attribute))


@pytest.mark.parametrize("kind", ["coo_matrix", "coo_array", "dia_matrix", "bsr_array", "dok_matrix"])
@pytest.mark.filterwarnings("ignore::scipy.sparse.SparseEfficiencyWarning")
def test_a_kernel_function_takes_any_sparse_format(kind):
    X, y = classification()
    rows = getattr(sparse, kind)(X)
    model = kernax.SVC(kernel=lambda A, B: A * B.T if kind.endswith("matrix") else A @ B.T).fit(rows, y)
    assert_allclose(scores(model, rows), scores(svm.SVC(kernel="linear").fit(X, y), X), atol=0.01)


def test_limits_are_reported():
    X, y = classification()
    with pytest.warns(ConvergenceWarning, match="^max_iter=5 stopped SVC"):
        model = kernax.SVC(max_iter=5).fit(X, y)
    assert model.fit_status_ == 1 and model.n_iter_ == [5] and model.gap_ > 1e-3
    with pytest.raises(MemoryError, match="KernelClassifier"):
        kernax.SVC().fit(np.arange(15000.0)[:, None], np.arange(15000) // 3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [{}, {"kernel": rbf_kernel, "memory_budget": 3}], ids=["named", "on-demand"]
)
def test_many_pairs_solved_side_by_side(settings):
    X, y = classification(400, n_classes=9)
    model = kernax.SVC(gamma="auto", decision_function_shape="ovo", tol=1e-5, **settings).fit(X, y)
    expected = svm.SVC(gamma="auto", decision_function_shape="ovo", tol=1e-5).fit(X, y)
    assert_allclose(model.decision_function(X), expected.decision_function(X), atol=1e-3)
