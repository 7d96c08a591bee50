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

from kernax import KernelRidge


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


@pytest.mark.parametrize(("n_features", "gamma"), [(1, 0.1), (2, 0.1), (1, 300.0)])
def test_crowded_centres_give_the_model_of_all_rows(n_features, gamma):
    random = np.random.default_rng(0)
    X = random.uniform(0, 12, (1100, n_features))
    y = np.sin(X[:, 0]) + 0.1 * random.normal(size=1100)
    model = KernelRidge(0.1, kernel="rbf", gamma=gamma, centers=X).fit(X, y)
    assert_allclose(model.predict(X[:99]), direct(X, y, X[:99], 0.1, gamma, np.ones(1100), False), atol=3e-3)
