import signal
import threading
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from problems import regression
from sklearn import kernel_ridge
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import Ridge
from sklearn.metrics.pairwise import rbf_kernel

from kernax import KernelRegressor, KernelRidge, KernelRidgeCV


def direct(X, y, X_new, alpha, gamma, weights, fit_intercept):
    """Predictions from the bordered system [[K + alpha/w, 1], [1ᵀ, 0]]."""
    ones = np.full((len(X), 1), float(fit_intercept))
    system = np.block([[rbf_kernel(X, gamma=gamma) + np.diag(alpha / weights), ones], [ones.T, 1 - ones[:1]]])
    solution = np.linalg.solve(system, np.append(y, 0))
    return rbf_kernel(X_new, X, gamma=gamma) @ solution[:-1] + solution[-1]


@given(
    st.integers(75, 140),
    st.sampled_from(["linear", "rbf", "poly", "laplacian", "sigmoid", "cosine", "chi2", "additive_chi2"]),
    st.floats(1e-3, 10),
)
def test_matches_scikit_learn(n, kernel, alpha):
    X, y = regression(n, seed=n)
    X, weights = abs(X), np.random.default_rng(n).uniform(0.1, 3, n)
    ours, theirs = (
        kind(alpha, kernel=kernel, gamma=0.3).fit(X, y, weights)
        for kind in (KernelRidge, kernel_ridge.KernelRidge)
    )
    assert_allclose(ours.dual_coef_, theirs.dual_coef_, rtol=1e-5, atol=1e-6)
    assert_allclose(ours.predict(X + 0.1), theirs.predict(X + 0.1), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("n", "alpha", "budget", "fit_intercept"),
    [(130, 0.1, None, True), (3000, 0.1, None, True), (3000, 1e-3, None, False), (2400, 1e-4, "30MB", True)],
)
def test_matches_a_direct_solve_stored_or_not(n, alpha, budget, fit_intercept):
    X, y = regression(n)
    y, weights = y + 100 * fit_intercept, np.random.default_rng(0).uniform(0.5, 2, n)
    model = KernelRidge(alpha, kernel="rbf", gamma=0.3, fit_intercept=fit_intercept, memory_budget=budget)
    expected = direct(X, y, X[:300] * 0.9, alpha, 0.3, weights, fit_intercept)
    assert_allclose(model.fit(X, y, weights).predict(X[:300] * 0.9), expected, atol=1e-3 * y.std())


def test_many_targets_are_solved_directly_in_tiles():
    X, _ = regression(2400)
    Y, weights = np.sin(X @ np.random.default_rng(0).normal(size=(3, 60))), 1.0 + np.arange(2400) % 2
    model = KernelRidge(0.01, kernel="rbf", gamma=0.3, fit_intercept=True).fit(X, Y, weights)
    assert model.n_iter_ == 1
    assert_allclose(
        model.predict(X[:50])[:, 7], direct(X, Y[:, 7], X[:50], 0.01, 0.3, weights, True), atol=1e-3
    )


@pytest.mark.slow
@pytest.mark.parametrize("n", [130, 3000])
def test_each_target_has_its_own_alpha(n):
    X, y = regression(n)
    Y, alphas = np.column_stack([y, 1e6 * X[:, 1], 0 * y]), [0.01, 30, 1]
    predictions = KernelRidge(alphas, kernel="rbf", gamma=0.3).fit(X, Y).predict(X[:50])
    for column, alpha, predicted in zip(Y.T, alphas, predictions.T, strict=True):
        assert_allclose(
            predicted, direct(X, column, X[:50], alpha, 0.3, np.ones(n), False), atol=1e-3 * column.std()
        )


@pytest.mark.parametrize("alpha", [0, 2.0, [0.1, 50]])
@pytest.mark.parametrize("fit_intercept", [False, True])
def test_linear_kernel_is_ridge_regression(alpha, fit_intercept):
    X, y = regression(500)
    X, Y = X * [1, 1e3, 0.1] + 5, np.column_stack([y, y**2])
    model = KernelRidge(alpha, fit_intercept=fit_intercept).fit(X, Y)
    expected = Ridge(alpha, fit_intercept=fit_intercept, solver="svd").fit(X, Y).predict(X)
    assert_allclose(model.predict(X), expected, atol=1e-8)
    assert_allclose(X @ (X.T @ model.dual_coef_) + model.intercept_, expected, atol=1e-3)


@pytest.mark.parametrize("alpha", [0, 1e-10])
def test_repeated_rows_without_a_penalty_give_least_squares(alpha):
    X, y = regression(40)
    model = KernelRidge(alpha, kernel="rbf", gamma=1).fit(np.vstack([X, X]), np.append(y, y + 1))
    assert_allclose(model.predict(X), y + 0.5, atol=1e-3)


def test_function_of_two_rows_gets_its_parameters():
    X, y = regression(30)
    settings = {
        "kernel": lambda x, z, width: np.exp(-abs(x - z).sum() / width),
        "kernel_params": {"width": 2},
    }
    expected = kernel_ridge.KernelRidge(**settings).fit(X, y).predict(X + 1)
    assert_allclose(KernelRidge(**settings).fit(X, y).predict(X + 1), expected)


def test_smooth_target_converges_on_the_float32_matrix():
    X, _ = regression(5000)
    y = rbf_kernel(X, X[:50], gamma=0.1).sum(1)
    model = KernelRidge(0.03, kernel="rbf", gamma=0.1, fit_intercept=True, max_iter=30).fit(X, y)
    assert model.converged_ and model.score(X, y) > 0.9999


def test_stopping_early_is_reported():
    X, y = regression(3000)
    with pytest.warns(ConvergenceWarning):
        assert not KernelRidge(1e-3, kernel="rbf", gamma=30, max_iter=2).fit(X, y).converged_


@pytest.mark.slow
@pytest.mark.parametrize(("n_features", "gamma"), [(1, 0.1), (2, 0.1), (1, 300.0)])
def test_crowded_centres_give_the_model_of_all_rows(n_features, gamma):
    random = np.random.default_rng(0)
    X = random.uniform(0, 12, (1100, n_features))
    y = np.sin(X[:, 0]) + 0.1 * random.normal(size=1100)
    model = KernelRidge(0.1, kernel="rbf", gamma=gamma, centers=X).fit(X, y)
    assert_allclose(model.predict(X[:99]), direct(X, y, X[:99], 0.1, gamma, np.ones(1100), False), atol=3e-3)


@pytest.mark.parametrize("trouble", ["offset", "outlier"])
def test_iteration_is_accurate_to_the_targets_spread(trouble):
    X, y = regression(3000)
    X[0] = 50
    targets = y + 1e5 if trouble == "offset" else np.append(1e7, y[1:])
    model = KernelRidge(0.1, kernel="rbf", gamma=0.3, memory_budget="200MB").fit(X, targets)
    expected = direct(X, targets, X[1:300], 0.1, 0.3, np.ones(3000), False)
    assert model.n_iter_ > 1
    assert_allclose(model.predict(X[1:300]), expected, atol=3e-3 * y.std())


@pytest.mark.slow
def test_offset_targets_on_centres():
    X, y = regression(3000)
    model = KernelRidge(0.1, kernel="rbf", gamma=0.3, n_centers=60, random_state=0).fit(X, y + 1e5)
    across = rbf_kernel(X, model.X_fit_, gamma=0.3)
    coef = np.linalg.solve(
        across.T @ across + 0.1 * rbf_kernel(model.X_fit_, gamma=0.3), across.T @ (y + 1e5)
    )
    assert np.std(model.predict(X) - across @ coef) < 3e-3 * y.std()


def test_a_tighter_tolerance_is_never_looser():
    X, y = regression(3000)
    model = KernelRegressor("squared", C=10, gamma=0.3, random_state=0)
    gaps = [model.set_params(tol=tol).fit(X, y).gap_ for tol in (1e-2, 9e-4, 1e-4, 1e-7)]
    assert gaps == sorted(gaps, reverse=True) and gaps[0] <= 1e-5 and gaps[-1] <= 1e-7


def rational_ridge(X, y, X_new, alpha, fit_intercept):
    """Predictions from the normal equations in exact arithmetic. An alpha of 0 is taken as a limit."""
    X, y, X_new = (np.vectorize(Fraction, otypes=[object])(part) for part in (X, y, X_new))
    origin, offset = (X.mean(0), y.mean()) if fit_intercept else (0, 0)
    X, n_features = X - origin, X.shape[1]
    table = np.column_stack([X.T @ X + np.eye(n_features, dtype=int) * Fraction(alpha or 1e-40), X.T @ y])
    for i in range(n_features):
        pivot = table[i] / table[i, i]
        table = table - np.outer(table[:, i], pivot)
        table[i] = pivot
    return ((X_new - origin) @ table[:, -1] + offset).astype(float)


def mixed_units(name, n):
    """Three columns that y depends on, beside others that make trouble."""
    random = np.random.default_rng(0)
    small, large = random.normal(size=(n, 3)), random.uniform(size=(n, 1))
    one_hot = np.eye(3)[np.arange(n) % 3]
    others = {
        "large twice": np.hstack([1e8 * large, 1e8 * large, 1e-6 * random.normal(size=(n, 1))]),
        "nanoseconds": np.hstack([1.7e18 + 1e16 * large, 0.1 + 0 * large, 1e9 + large**2]),
        "dependent": np.hstack([1e15 * large, one_hot[:, :1], 64 * one_hot[:, :1]]),
        "wide": np.hstack([1e9 * large, 0.1 * random.normal(size=(n, 16))]),
    }[name]
    return np.hstack([small, others]), small @ [1, 2, 3] + 0.1 * random.normal(size=n)


@pytest.mark.parametrize("fit_intercept", [False, True])
@pytest.mark.parametrize("name", ["large twice", "nanoseconds", "dependent", "wide"])
def test_linear_ridge_keeps_columns_in_any_units(name, fit_intercept):
    X, y = mixed_units(name, 20 if name == "wide" else 60)
    X, y, X_new = X[5:], y[5:], X[:5]
    expected = {alpha: rational_ridge(X, y, X_new, alpha, fit_intercept) for alpha in (0, 30)}
    for alpha, wanted in expected.items():
        model = KernelRidge(alpha, fit_intercept=fit_intercept).fit(X, y)
        assert_allclose(model.predict(X_new), wanted, atol=1e-4)
    both = KernelRidge(list(expected), fit_intercept=fit_intercept).fit(X, np.column_stack([y, y]))
    assert_allclose(both.predict(X_new).T, list(expected.values()), atol=1e-4)


@pytest.mark.parametrize("n_folds", [None, 3])
@pytest.mark.parametrize("name", ["large twice", "dependent"])
def test_linear_cross_validation_keeps_columns_in_any_units(name, n_folds):
    (X, y), alphas, rows = mixed_units(name, 12), [0.01, 5.0], np.arange(12)
    splits = [(np.delete(rows, part), part) for part in np.split(rows, n_folds or 12)]
    model = KernelRidgeCV(alphas, fit_intercept=True, cv=splits if n_folds else None).fit(X, y)
    errors = [
        np.mean([(rational_ridge(X[a], y[a], X[b], alpha, True) - y[b]) ** 2 for a, b in splits])
        for alpha in alphas
    ]
    assert_allclose(model.cv_errors_, errors, rtol=2e-3)
    assert_allclose(model.predict(X), rational_ridge(X, y, X, float(model.alpha_), True), atol=1e-4)


def test_ctrl_c_does_not_wait_for_the_eigendecomposition(monkeypatch):
    is_released, main = threading.Event(), threading.main_thread()

    def slow_eigh(_):
        assert threading.current_thread() is not main  # there, LAPACK would hold up the signal
        signal.pthread_kill(main.ident, signal.SIGINT)
        is_released.wait(60)

    monkeypatch.setattr(np.linalg, "eigh", slow_eigh)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            KernelRidgeCV(kernel="rbf").fit(*regression())
    finally:
        signal.signal(signal.SIGINT, previous)
        is_released.set()
