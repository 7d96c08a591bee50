import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from problems import (
    CLASSIFICATION_LOSSES,
    LOSS_PARAMETERS,
    LOSSES,
    classification,
    features,
    minimum,
    objective,
    regression,
    slow,
)
from sklearn import svm
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.metrics.pairwise import rbf_kernel, sigmoid_kernel

from kernax import KernelClassifier, KernelRegressor, losses

GAMMA = 0.4


def estimator_and_data(loss, n=120, **parameters):
    parameters = {"gamma": GAMMA, "random_state": 0, "solver": "sgd"} | parameters
    if loss in CLASSIFICATION_LOSSES:
        return KernelClassifier(loss, **parameters), *classification(n)
    return KernelRegressor(loss, **LOSS_PARAMETERS, **parameters), *regression(n)


def true_objective(model, loss, X, y, weights=1.0):
    return objective(loss, model.centers_, model.dual_coef_, model.intercept_, X, y, model.C, GAMMA, weights)


def assert_certified(model, reached, best):
    """Steps alone found the model. It reports its own objective, and is as near the optimum as it claims."""
    assert model.solver_ == "sgd" and model.converged_
    assert_allclose(model.objective_, reached, rtol=3e-4)  # float32 kernel values, times C up to 100
    assert reached <= best * (1 + model.gap_ + 1e-5) <= best * 1.0101


MAIN_LOSSES = ["hinge", "epsilon_insensitive", "huber"]


@pytest.mark.parametrize("loss", [*MAIN_LOSSES, *slow(loss for loss in LOSSES if loss not in MAIN_LOSSES)])
def test_every_loss_reaches_its_optimum(loss):
    model, X, y = estimator_and_data(loss, C=10)
    weights = np.random.default_rng(0).uniform(0.1, 2, len(y))
    model.fit(X, y, sample_weight=weights)
    best = minimum(LOSSES[loss], features(X, X, GAMMA), y, 10, weights)
    assert_certified(model, true_objective(model, LOSSES[loss], X, y, weights), best)


@pytest.mark.slow
@pytest.mark.parametrize("C", [0.01, 1, 100])
@pytest.mark.parametrize(("loss", "libsvm"), [("hinge", svm.SVC), ("epsilon_insensitive", svm.SVR)])
def test_float32_sized_problems_reach_libsvms_optimum(loss, libsvm, C):
    model, X, y = estimator_and_data(loss, n=1500, C=C)
    exact = libsvm(C=C, gamma=GAMMA).fit(X, y)
    best = objective(
        LOSSES[loss], exact.support_vectors_, exact.dual_coef_[0], exact.intercept_, X, y, C, GAMMA
    )
    assert_certified(model.fit(X, y), true_objective(model, LOSSES[loss], X, y), best)


@pytest.mark.parametrize(("fit_intercept", "C"), [(True, 1), (False, 1), (True, 1000)])
def test_centres_reach_the_optimum_of_their_span(fit_intercept, C):
    model, X, y = estimator_and_data("hinge", n=2000, n_centers=40, fit_intercept=fit_intercept, C=C)
    model.fit(X, y)
    assert model.centers_.shape == (40, 3) and (fit_intercept or model.intercept_ == 0)
    best = minimum(LOSSES["hinge"], features(X, model.centers_, GAMMA), y, C, fit_intercept=fit_intercept)
    assert_certified(model, true_objective(model, LOSSES["hinge"], X, y), best)


@pytest.mark.parametrize("scale", [1e-4, 1e4])
def test_units_of_y_do_not_matter(scale):
    X, y = regression()
    for plain, scaled, power in [
        ({"C": 5, "epsilon": 0.1}, {"C": 5 * scale, "epsilon": 0.1 * scale}, 2),
        ({"loss": "huber", "delta": 0.3}, {"loss": "huber", "delta": 0.3 * scale}, 2),
    ]:
        expected = KernelRegressor(n_centers="all", **plain).fit(X, y).objective_ * scale**power
        model = KernelRegressor(n_centers="all", **scaled).fit(X, (y + 1000) * scale)
        assert model.solver_ == "sgd"
        assert_allclose(model.objective_, expected, rtol=0.01)


@pytest.mark.parametrize(
    ("options", "solver"),
    [
        ({}, "exact"),
        ({"n_centers": "all"}, "sgd"),
        ({"solver": "sgd"}, "sgd"),
        ({"max_iter": 50}, "exact"),
        ({"n_centers": 40}, "sgd"),
    ],
    ids=str,
)
def test_few_rows_go_to_the_exact_solver_unless_steps_are_asked_for(options, solver):
    X, y = classification()
    model = KernelClassifier(gamma=GAMMA, warm_start=True, **options).fit(X, y)
    assert model.solver_ == solver and model.dual_coef_.all() == (solver == "sgd")
    assert model.fit(X, y).solver_ == solver


def test_stopping_early_is_reported():
    model, X, y = estimator_and_data("hinge", C=1000, max_iter=3)
    with pytest.warns(ConvergenceWarning, match="^max_iter=3 stopped .* after 3 iterations"):
        model.fit(X, y)
    assert not model.converged_
    assert_allclose(model.objective_, true_objective(model, LOSSES["hinge"], X, y))


@pytest.mark.slow
def test_joint_hinge_matches_liblinear():
    X, y = classification(n_classes=4)
    model = KernelClassifier(gamma=GAMMA, C=3, fit_intercept=False, solver="sgd").fit(X, y)
    design = features(X, X, GAMMA)
    w = svm.LinearSVC(C=3, multi_class="crammer_singer", fit_intercept=False, tol=1e-6).fit(design, y).coef_

    def hinge(y, f):
        return np.max(f + (np.arange(4) != y[:, None]), axis=1) - f[np.arange(len(y)), y]

    assert_certified(
        model, true_objective(model, hinge, X, y), (w**2).sum() / 2 + 3 * hinge(y, design @ w.T).sum()
    )


@pytest.mark.slow
@pytest.mark.parametrize("n_classes", [2, 4])
def test_probabilities_match_logistic_regression(n_classes):
    X, y = classification(n_classes=n_classes)
    model = KernelClassifier("logistic", gamma=GAMMA, C=3, tol=1e-6, solver="sgd").fit(X, y)
    design = features(X, X, GAMMA)
    expected = LogisticRegression(alpha=1 / 3, tol=1e-8).fit(design, y).predict_proba(design)
    assert_allclose(model.predict_proba(X), expected, atol=2e-3)
    assert not hasattr(KernelClassifier("hinge"), "predict_proba")


@pytest.mark.slow
def test_columns_are_separate_problems():
    X, y = classification(n_classes=4)
    together = KernelClassifier(multi_class="ovr", gamma=GAMMA, solver="sgd").fit(X, y)
    apart = sum(KernelClassifier(gamma=GAMMA).fit(X, y == label).objective_ for label in range(4))
    assert_allclose(together.objective_, apart, rtol=0.01)

    X, y = regression()
    Y = np.column_stack([y, 30 * X[:, 1] ** 2, 0 * y + 7])
    model = KernelRegressor(gamma=GAMMA, solver="sgd").fit(X, Y)
    for column, coef, intercept in zip(Y.T, model.dual_coef_.T, model.intercept_, strict=True):
        reached = objective(LOSSES["epsilon_insensitive"], X, coef, intercept, X, column, 1, GAMMA)
        assert_allclose(reached, KernelRegressor(gamma=GAMMA).fit(X, column).objective_, rtol=0.01)
    assert_allclose(model.predict(X)[:, 2], 7)


@pytest.mark.slow
def test_linear_kernel_trains_the_weights_on_unscaled_data():
    X, y = classification(300)
    stretch = np.array([1, 100, 0.1])
    model = KernelClassifier(kernel="linear").fit(X * stretch + 1e6, y)
    scores = (X * stretch + 1e6) @ model.coef_[0] + model.intercept_
    assert_allclose(model.decision_function(X * stretch + 1e6), scores, atol=1e-6)
    reached = (model.coef_**2).sum() / 2 + LOSSES["hinge"](y, scores).sum()
    assert_certified(model, reached, minimum(LOSSES["hinge"], X * stretch, y, 1))
    assert not hasattr(KernelClassifier().fit(X, y), "coef_")


@pytest.mark.slow
def test_user_loss_needs_only_a_value():
    class Kinked(losses.Loss):
        def value(self, y, f):
            return jnp.maximum(jnp.abs(y - f), 3 * (y - f) - 1)

    def kinked(y, f):
        return np.maximum(abs(y - f), 3 * (y - f) - 1)

    X, y = regression()
    model = KernelRegressor(Kinked(), gamma=GAMMA).fit(X, y)
    assert_certified(model, true_objective(model, kinked, X, y), minimum(kinked, features(X, X, GAMMA), y, 1))


@pytest.mark.slow
@pytest.mark.parametrize("n_centers", ["all", 40])
def test_another_optimiser_is_used_and_converges(n_centers):
    model, X, y = estimator_and_data("hinge", n_centers=n_centers)
    plain = model.fit(X, y).objective_
    adam = model.set_params(optimizer=optax.adam(0.02)).fit(X, y).objective_
    assert adam != plain
    assert_allclose(adam, plain, rtol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(
    "parameters", [{"n_centers": "all"}, {"n_centers": 40}, {"kernel": "linear"}], ids=str
)
def test_an_optimiser_sees_the_real_parameters(parameters):
    """With gradients ignored, weight decay must shrink the whole function by one factor."""
    model, X, y = estimator_and_data("squared", warm_start=True, **parameters)
    start = model.fit(X, y + 2).predict(X)
    decay = optax.chain(optax.set_to_zero(), optax.add_decayed_weights(-0.01))
    with pytest.warns(ConvergenceWarning):
        model.set_params(optimizer=decay, max_iter=3).fit(X, y / 1000)
    factors = model.predict(X) / start
    assert model.solver_ == "sgd" and 0.2 < factors.mean() < 0.95
    assert_allclose(factors, factors.mean(), rtol=1e-4)


@pytest.mark.slow
def test_indefinite_kernel_keeps_to_its_positive_part():
    X, y = classification()
    K = sigmoid_kernel(X, gamma=1, coef0=-1)
    values, vectors = np.linalg.eigh(K)
    best = minimum(LOSSES["hinge"], vectors[:, values > 0] * np.sqrt(values[values > 0]), y, 1)
    named = KernelClassifier(kernel="sigmoid", gamma=1, coef0=-1).fit(X, y)
    precomputed = KernelClassifier(kernel="precomputed").fit(K, y)
    assert named.solver_ == precomputed.solver_ == "sgd"
    assert_allclose([named.objective_, precomputed.objective_], best, rtol=0.01)


def test_class_weights_are_sample_weights():
    model, X, y = estimator_and_data("hinge")
    by_class = clone(model).set_params(class_weight={1: 5}).fit(X, y)
    by_row = model.fit(X, y, sample_weight=np.where(y == 1, 5, 1))
    assert by_class.solver_ == by_row.solver_ == "sgd"
    assert_allclose(by_class.dual_coef_, by_row.dual_coef_)


@pytest.mark.slow
@pytest.mark.parametrize("parameters", [{}, {"n_centers": 40}, {"kernel": "linear"}], ids=str)
def test_warm_start_saves_epochs(parameters):
    model, X, y = estimator_and_data("hinge", C=30, warm_start=True, **parameters)
    cold, first = model.fit(X, y).n_iter_, model.objective_
    assert model.fit(X, y).n_iter_ < cold
    assert_allclose(model.objective_, first, rtol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "C", "gamma"), [(78, 46, 0.34), (150, 50, 1.2), (165, 2, 1.1)])
def test_crowded_centres_converge_cold_and_warm(seed, C, gamma):
    """On a plane, K_zz is singular to rounding: float32 must give way, and float64 must be accepted."""
    X, y = regression(5000, seed=seed, noise=0.05)
    X[:, 1] = 0
    model = KernelRegressor("huber", C=C, gamma=gamma, n_centers=128, random_state=seed, warm_start=True)
    best = clone(model).set_params(solver="exact", C=2 * C).fit(X, y).objective_
    assert model.set_params(solver="sgd", max_iter=100).fit(X, y).converged_
    assert model.set_params(C=2 * C).fit(X, y).converged_
    assert_allclose(model.objective_, best, rtol=0.01)


def test_points_that_recur_with_other_targets_do_not_fill_a_batch():
    X, y = regression()
    X = np.sign(X)
    model = KernelRegressor(gamma=GAMMA, C=30, solver="sgd", random_state=0).fit(X, y)
    loss = LOSSES["epsilon_insensitive"]
    assert_certified(model, true_objective(model, loss, X, y), minimum(loss, features(X, X, GAMMA), y, 30))


def test_seed_decides_the_model():
    model, X, y = estimator_and_data("hinge", n_centers=40)
    first = model.fit(X, y).decision_function(X)
    assert np.array_equal(model.fit(X, y).decision_function(X), first)
    assert_allclose(model.fit(X[::-1], y[::-1]).decision_function(X), first, atol=1e-8)
    assert not np.allclose(model.set_params(random_state=1).fit(X, y).decision_function(X), first)
    expected = rbf_kernel(X, model.centers_, gamma=GAMMA) @ model.dual_coef_ + model.intercept_
    assert_allclose(model.decision_function(X), expected, atol=1e-8)
