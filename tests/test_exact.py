"""`solver="exact"` for every loss."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from problems import LOSSES, classification, features, minimum, objective, regression
from scipy.special import expit, softmax
from sklearn import svm
from sklearn.linear_model import LogisticRegression
from sklearn.metrics.pairwise import rbf_kernel
from test_sgd import GAMMA, estimator_and_data, true_objective

import kernax
from kernax import KernelClassifier, KernelRegressor, kernels, losses


def assert_optimal(model, loss, X, y, best, weights=1.0):
    assert model.converged_ and model.gap_ <= 1e-3
    assert_allclose(model.objective_, true_objective(model, loss, X, y, weights), rtol=1e-4)
    assert_allclose(model.objective_, best, rtol=1.1e-3)


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("loss", LOSSES)
def test_every_loss_reaches_its_optimum(loss, fit_intercept):
    model, X, y = estimator_and_data(loss, C=10, solver="exact", fit_intercept=fit_intercept)
    weights = np.random.default_rng(0).uniform(0.1, 2, len(y))
    best = minimum(LOSSES[loss], features(X, X, GAMMA), y, 10, weights, fit_intercept)
    assert_optimal(model.fit(X, y, weights), LOSSES[loss], X, y, best, weights)


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["huber", "squared_hinge"])
def test_many_working_sets_without_an_intercept(loss):
    model, X, y = estimator_and_data(loss, n=2000, solver="exact", fit_intercept=False)
    f = rbf_kernel(X, gamma=GAMMA) @ model.fit(X, y).dual_coef_
    slope = (LOSSES[loss](y, f + 1e-6) - LOSSES[loss](y, f - 1e-6)) / 2e-6
    assert_allclose(model.dual_coef_, -slope, atol=3e-3)


@pytest.mark.parametrize("loss", ["hinge", "logistic", "squared"])
def test_centres(loss):
    model, X, y = estimator_and_data(loss, solver="exact", n_centers=20)
    assert_optimal(
        model.fit(X, y), LOSSES[loss], X, y, minimum(LOSSES[loss], features(X, model.centers_, GAMMA), y, 1)
    )


@pytest.mark.slow
def test_targets_in_any_units_are_one_batch():
    X, y = regression()
    Y = np.column_stack([y, 1e-6 * y + 5, 1e6 * X[:, 1]])
    model = KernelRegressor("absolute", solver="exact", gamma=GAMMA).fit(X, Y)
    for column, predicted in zip(Y.T, model.predict(X).T, strict=True):
        unit = column.std()
        expected = unit * svm.SVR(C=1 / unit, epsilon=0, gamma=GAMMA, tol=1e-5).fit(
            X, (column - column[0]) / unit
        ).predict(X)
        if unit > 1e-3:
            assert_allclose(predicted, expected + column[0], atol=0.01 * unit)
        assert np.abs(predicted - column).mean() <= np.abs(expected + column[0] - column).mean() + 0.01 * unit


@pytest.mark.slow
@pytest.mark.parametrize(("n", "C"), [(120, 1e-3), (120, 10), (700, 1)])
def test_joint_hinge(n, C):
    X, y = classification(n, n_classes=4)

    def hinge(y, f):
        return np.max(f + (np.arange(4) != y[:, None]), axis=1) - f[np.arange(len(y)), y]

    design = features(X, X, GAMMA)
    w = svm.LinearSVC(C=C, multi_class="crammer_singer", fit_intercept=False, tol=1e-4).fit(design, y).coef_
    model = KernelClassifier(solver="exact", gamma=GAMMA, C=C, fit_intercept=False).fit(X, y)
    assert_optimal(model, hinge, X, y, (w**2).sum() / 2 + C * hinge(y, design @ w.T).sum())
    # liblinear penalises its intercept, so with one the reference is the dual's own bound.
    X, y = X[(y > 0) | (X[:, 1] > 0)], y[(y > 0) | (X[:, 1] > 0)]
    assert_closes_duality_gap(model.set_params(fit_intercept=True).fit(X, y), X, y)


def assert_closes_duality_gap(model, X, y):
    """The joint hinge's coefficients are feasible for its dual, whose value is then a lower bound."""
    C, coef, labels = model.C, model.dual_coef_, np.eye(len(model.classes_))[y]
    values = rbf_kernel(X, gamma=model.gamma) @ coef
    assert np.all(coef <= C * labels) and np.abs(coef.sum(1)).max() < 1e-9 * C
    assert not model.fit_intercept or np.abs(coef.sum(0)).max() < 0.01 * C
    penalty, scores = np.sum(coef * values) / 2, values + model.intercept_
    primal = penalty + C * np.sum(np.max(scores + 1 - labels, axis=1) - np.sum(labels * scores, axis=1))
    assert model.converged_ and np.sum(coef * (labels - model.intercept_)) - penalty > (1 - 1.1e-3) * primal


@pytest.mark.slow
@pytest.mark.parametrize(("C", "gamma", "fit_intercept"), [(1e6, 0.02, True), (1e8, 1e-3, False)])
def test_joint_hinge_with_a_wide_kernel_at_large_C(C, gamma, fit_intercept):
    X, y = classification(n_classes=4)
    assert_closes_duality_gap(KernelClassifier(gamma=gamma, C=C, fit_intercept=fit_intercept).fit(X, y), X, y)


@pytest.mark.parametrize(("n_classes", "C"), [(2, 1e4), (4, 1e-3), (4, 100)])
def test_newton_matches_logistic_regression(n_classes, C):
    X, y = classification(n_classes=n_classes)
    model = KernelClassifier("logistic", solver="exact", gamma=GAMMA, C=C).fit(X, y)
    design = features(X, X, GAMMA)
    expected = (
        LogisticRegression(alpha=1 / C, solver="newton-cholesky", tol=1e-10)
        .fit(design, y)
        .predict_proba(design)
    )
    assert_allclose(model.predict_proba(X), expected, atol=2e-3)
    assert model.n_iter_ < 30


@pytest.mark.slow
@pytest.mark.parametrize("C", [1, pytest.param(1e5, marks=pytest.mark.slow)])
@pytest.mark.parametrize("n_classes", [2, 3])
def test_newton_at_a_float32_size_meets_its_conditions(n_classes, C):
    X, y = classification(1500, n_classes=n_classes)
    model = KernelClassifier("logistic", gamma=GAMMA, C=C).fit(X, y)
    K, coef = rbf_kernel(X, gamma=GAMMA), model.dual_coef_.reshape(1500, -1)
    scores = K @ coef + model.intercept_
    chances = expit(scores) if n_classes == 2 else softmax(scores, axis=1)
    shortfall = C * ((y[:, None] == model.classes_[-coef.shape[1] :]) - chances) - coef
    assert model.converged_ and np.sum(shortfall * (K @ shortfall)) / 2 < 2e-6 * model.objective_


@pytest.mark.slow
@pytest.mark.parametrize(("C", "gamma"), [(1, GAMMA), pytest.param(300, 0.2, marks=pytest.mark.slow)])
def test_joint_hinge_at_a_float32_size_closes_its_duality_gap(C, gamma):
    X, y = classification(1200, n_classes=3)
    assert_closes_duality_gap(KernelClassifier(gamma=gamma, C=C, fit_intercept=False).fit(X, y), X, y)


@pytest.mark.slow
def test_stochastic_steps_are_finished_exactly_at_large_C():
    X, y = classification(300)
    for C in 1e6, np.inf:
        model = KernelClassifier(gamma=2, C=C, n_centers="all").fit(X, y)
        a, centers = (lambda m: (m.dual_coef_[0], m.support_vectors_))(
            svm.SVC(gamma=2, C=1e6, tol=1e-8).fit(X, y)
        )
        assert abs(a).max() < 1e6  # so the margin is hard, and the objective is the penalty alone
        assert_allclose(model.objective_, objective(LOSSES["hinge"], centers, a, 0, X, y, 0, 2), rtol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "n"),
    [(losses.Hinge(), 120), (losses.Hinge(), 2000), (losses.Logistic(), 120), (losses.Squared(), 120)],
)
def test_traced_fits_match_direct_ones(loss, n):
    X, y = classification(n)

    def fit(C):
        return kernax.fit(kernels.RBF(GAMMA), loss, X, y, C=C, solver="exact")

    mapped = jax.jit(jax.vmap(fit))(np.array([0.3, 3.0]))
    assert mapped.converged.all()
    assert_allclose(mapped.objective, [fit(0.3).objective, fit(3.0).objective], rtol=1e-3)


def test_float32_trace_does_not_claim_what_rounding_forbids():
    X, y = classification()
    fit = jax.jit(lambda X: kernax.fit(kernels.RBF(1e-3), losses.Hinge(), X, y, C=1e5, solver="exact"))
    assert not fit(X).converged


@pytest.mark.slow
@pytest.mark.parametrize("solver", ["sgd", "exact"])
@pytest.mark.parametrize("loss", ["huber", "absolute"])
def test_gross_outliers_do_not_loosen_the_fit(loss, solver):
    model, X, y = estimator_and_data(loss, n=200, solver=solver, n_centers="all")
    # Past a robust loss's bend, it makes no difference how far off a target is.
    near, far = (model.fit(X, np.append([size] * 5, y[5:])).predict(X) for size in (10, 1e9))
    assert np.abs(near - far).mean() < 0.03


@pytest.mark.parametrize("C", [1e3, 1e5])
def test_the_intercept_settles_under_weak_regularisation(C):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(600, 3))
    y = np.sum(X**2, axis=1) + rng.normal(size=600) > 3
    model = KernelClassifier(loss="logistic", C=C, gamma=0.3, solver="exact").fit(X, y)
    reference = LogisticRegression(alpha=1 / C, solver="newton-cholesky", tol=1e-12).fit(
        features(X, X, 0.3), y
    )
    assert model.converged_ and model.n_iter_ < 40
    assert_allclose(model.intercept_, reference.intercept_, rtol=0.01)
