"""`partial_fit` in any order of rows, and fits that read their rows a chunk at a time."""

import pickle
from pathlib import Path

import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from problems import LOSSES, classification, features, minimum, objective, regression
from sklearn.base import clone, is_classifier
from sklearn.datasets import make_blobs
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import Ridge, SGDClassifier, SGDRegressor

import kernax
from kernax import KernelClassifier, KernelRegressor, losses
from kernax._runtime.arrays import FLOAT64
from kernax.bases.basis import Features
from kernax.estimators import online
from kernax.kernels import Linear
from kernax.matrices.source import Source
from kernax.solvers.sgd.chunks import Chunk
from kernax.solvers.sgd.sampling import priority_sample
from kernax.solvers.sgd.stream import Learner

N_TEST = 1000


def feed(model, X, y, batch=250):
    options = {"classes": np.unique(y)} if is_classifier(model) else {}
    for start in range(0, len(y), batch):
        model.partial_fit(X[start : start + batch], y[start : start + batch], **options)
    return model


def linear(n, d=4):
    random = np.random.default_rng(0)
    X = random.normal(size=(n, d))
    return X, X @ np.linspace(1, 2, d) + 0.1 * random.normal(size=n)


def blobs(n):
    X, y = make_blobs(n, n_features=4, centers=3, cluster_std=1.5, random_state=1)
    return (X - X.mean(0)) / X.std(0), y


def rare_columns(n, d=100):
    """Standardised one-hot columns, most of which have only a few rows."""
    random, odds = np.random.default_rng(0), np.arange(1, d + 1) ** -2.0
    X = np.eye(d)[random.choice(d, n, p=odds / odds.sum())]
    X = (X - X.mean(0)) / np.maximum(X.std(0), 1e-9)
    return X, X @ random.normal(size=d) / 10 + 0.1 * random.normal(size=n)


@pytest.fixture
def small_sample(monkeypatch, resize):
    """So that a short stream outgrows the sample, as a long one does."""
    resize(sample_rows=1152)
    monkeypatch.setattr(online, "AUTO_CENTERS", 64)


ORDERS = {
    "by y": lambda X, y: np.argsort(y, kind="stable"),
    "by a feature": lambda X, y: np.argsort(X[:, 0]),
    "by size": lambda X, y: np.argsort(np.abs(X).sum(1)),
}


@pytest.mark.slow
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("C", [1.0, 1e4])
def test_a_sorted_stream_gives_the_linear_model_of_all_its_rows(order, C, small_sample):
    X, y = linear(6000)
    rows = ORDERS[order](X, y)
    model = feed(KernelRegressor(kernel="linear", C=C, random_state=0), X[rows], y[rows])
    assert_allclose(model.coef_[0], Ridge().fit(X, y).coef_, atol=0.05)
    assert model.solver_ == "sgd" and not model.converged_
    assert len(model._stream.sample.y) < 3 * 1152


@pytest.mark.parametrize("unit", [1, 1000])
def test_a_column_may_first_vary_late(unit, small_sample):
    X, y = linear(6000)
    X[:, 3], y = unit * (np.arange(6000) >= 5000), y - 2 * X[:, 3] + (np.arange(6000) >= 5000)
    model = feed(KernelRegressor(kernel="linear", random_state=0), X, y)
    assert model.score(X, y) > 0.99 * Ridge().fit(X, y).score(X, y)
    assert_allclose(model.coef_[0, 3] * unit, 1, atol=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("order", ORDERS)
def test_centres_and_gamma_follow_a_sorted_stream(order, small_sample):
    X, y = blobs(6000 + N_TEST)
    rows = N_TEST + ORDERS[order](X[N_TEST:], y[N_TEST:])
    model, rival = (
        feed(each, X[rows], y[rows])
        for each in (KernelClassifier(random_state=0), SGDClassifier(random_state=0))
    )
    assert model.score(X[:N_TEST], y[:N_TEST]) >= max(rival.score(X[:N_TEST], y[:N_TEST]) - 0.005, 0.97)
    assert 0.5 < model.kernel_.gamma * 4 * X.var() < 2.5


@pytest.mark.slow
def test_rare_columns_stay_in_the_sample(small_sample):
    X, y = rare_columns(10000)
    model = feed(KernelRegressor("squared", kernel="linear", C=1e4, random_state=0), X, y)
    assert model.score(X, y) > Ridge().fit(X, y).score(X, y) - 0.02


@pytest.mark.slow
def test_a_stream_of_single_rows_keeps_up(small_sample):
    X, y = linear(400)
    rows = np.argsort(y)
    model, rival = (
        feed(each, X[rows], y[rows], batch=1)
        for each in (KernelRegressor(kernel="linear", random_state=0), SGDRegressor(random_state=0))
    )
    assert model.score(X, y) > max(rival.score(X, y), 0.99)


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["hinge", "logistic"])
def test_a_classifier_starts_from_a_single_row(loss):
    X, y = classification(60)
    assert feed(KernelClassifier(loss, n_centers=50, gamma=0.5), X, y, batch=1).score(X, y) > 0.75


@pytest.mark.slow
@pytest.mark.parametrize("C", [1.0, 1e4])
def test_one_pass_in_random_order_comes_close_to_ridge_on_its_centres(C, small_sample):
    X, y = regression(6000 + N_TEST)
    model = feed(KernelRegressor("squared", C=C, random_state=0), X[N_TEST:], y[N_TEST:])
    design = features(X, model.centers_, model.kernel_.gamma)
    best = Ridge(1 / C).fit(design[N_TEST:], y[N_TEST:]).score(design[:N_TEST], y[:N_TEST])
    assert model.score(X[:N_TEST], y[:N_TEST]) > best - 0.02


@pytest.mark.parametrize("copy", ["pickle", "file"])
def test_a_stream_goes_on_after_saving(copy, small_sample, tmp_path):
    X, y = linear(6000)
    rows = np.argsort(y)
    model = feed(KernelRegressor(kernel="linear", random_state=0), X[rows[:3000]], y[rows[:3000]])
    kernax.save(model, tmp_path / "model")
    loaded = pickle.loads(pickle.dumps(model)) if copy == "pickle" else kernax.load(tmp_path / "model")
    assert_allclose(loaded.predict(X), model.predict(X))
    assert_allclose(feed(loaded, X[rows[3000:]], y[rows[3000:]]).coef_[0], Ridge().fit(X, y).coef_, atol=0.05)


def test_a_stream_that_the_first_release_saved_goes_on(small_sample):
    """The file holds the first 500 of these rows, in batches of 250, with `max_centers=64`."""
    X, y = linear(6000)
    model = kernax.load(Path(__file__).parent / "saved" / "mid-stream.npz")
    assert_allclose(feed(model, X[500:], y[500:]).coef_[0], Ridge().fit(X, y).coef_, atol=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("kernel", ["rbf", "linear"])
def test_one_class_after_fit_does_not_wipe_out_the_others(kernel, small_sample):
    X, y = blobs(6000)
    model = KernelClassifier(kernel=kernel, random_state=0).fit(X[:50], y[:50])
    before = model.score(X, y)
    for rows in np.array_split(np.flatnonzero(y == 0), 8):
        model.partial_fit(X[rows], y[rows])
    assert model.score(X, y) > before - 0.1


def test_partial_fit_goes_on_from_fit_and_checks_its_labels():
    X, y = classification(2000)
    model = KernelClassifier().fit(X[:100], y[:100])
    assert model.score(X, y) < model.partial_fit(X[100:120], y[100:120]).score(X, y) + 0.01
    assert len(model.centers_) == 120 and model.converged_
    assert not model.partial_fit(X[120:121], y[120:121]).converged_
    with pytest.raises(ValueError, match="label 7"):
        model.partial_fit(X[:1], [7])
    with pytest.raises(ValueError, match="classes must be passed"):
        KernelClassifier().partial_fit(X, y)


def test_steps_cannot_diverge_under_a_useless_preconditioner(float64):
    """The preconditioner sees no third column, along which the true curvature is 1e12 times the penalty's."""
    X, y = linear(1152)
    cost, blind = np.full(1152, 1e4), X * [1, 1, 0, 1]

    def source(X):
        return Source(Linear(), X, np.arange(1152), 2**30, shift=np.zeros(4))

    basis = Features.of(source(blind).matrix(FLOAT64))
    sample, chunk = (
        Chunk.of(source(own), y, cost, basis.matrix, 1152) for own in (blind, X * [1, 1, 300, 1])
    )
    learner, state = Learner.start(basis, losses.Squared(), sample, cost, cost.sum(), True, None, None)
    best = Ridge(1e-4).fit(X * [1, 1, 300, 1], y)

    def distance(function):
        weights, intercept = function.weights - best.coef_[:, None], function.intercept - best.intercept_
        return np.linalg.norm(learner.preconditioner.coordinates(weights, intercept))

    first = distance(state.current)
    for _ in range(50):
        state, _ = learner.learn(state, chunk, state.average, cost.sum(), 1e4, np.zeros(1))
        assert distance(state.current) < 1.01 * first


def test_a_priority_sample_keeps_totals_and_important_rows():
    random, importance = np.random.default_rng(0), np.r_[np.full(5, 1e3), np.ones(995)]
    samples = [priority_sample(importance, 100, random) for _ in range(400)]
    assert all(len(drawn) == 100 and set(drawn) >= set(range(5)) for drawn, _ in samples)
    assert_allclose(np.mean([drawn @ stands_for for drawn, stands_for in samples]), 999 * 500, rtol=0.02)


def streamed(kind, loss, X, **parameters):
    """A budget too small for the rows' state makes a fit take them in chunks."""
    centers = None if "kernel" in parameters else X[:40]
    return kind(loss, gamma=0.4, centers=centers, memory_budget=1, random_state=0, **parameters)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "C"),
    [
        ("hinge", 0.01),
        ("hinge", 1.0),
        ("hinge", 100.0),
        pytest.param("logistic", 100.0, marks=pytest.mark.slow),
        pytest.param("squared", 1e4, marks=pytest.mark.slow),
    ],
)
def test_a_streamed_fit_is_as_near_the_optimum_as_it_claims(loss, C):
    X, y = (regression if loss == "squared" else classification)(6000)
    model = streamed(KernelRegressor if loss == "squared" else KernelClassifier, loss, X, C=C).fit(X, y)
    reached = objective(LOSSES[loss], model.centers_, model.dual_coef_, model.intercept_, X, y, C, 0.4)
    assert model.solver_ == "sgd" and model.converged_ and model.n_iter_ < 40
    assert_allclose(model.objective_, reached, rtol=1e-3)
    assert reached <= minimum(LOSSES[loss], features(X, X[:40], 0.4), y, C) * (1 + model.gap_)


@pytest.mark.slow
def test_slow_progress_is_not_taken_for_convergence():
    """Separable classes at large C gain little in each epoch, long before they are near the optimum."""
    X, _ = classification(6000)
    y = np.where(X[:, 0] > X[:, 1], 1, -1)
    model = streamed(KernelClassifier, "hinge", X, C=1000.0, max_iter=30)
    with pytest.warns(ConvergenceWarning):
        model.fit(X, y)
    assert model.objective_ <= minimum(LOSSES["hinge"], features(X, X[:40], 0.4), y, 1000) * (1 + model.gap_)


@pytest.mark.slow
def test_a_streamed_fit_converges_on_rare_columns():
    X, y = rare_columns(30000)
    model = KernelRegressor("squared", kernel="linear", memory_budget=8, max_iter=60, random_state=0)
    ridge = Ridge().fit(X, y)
    best = (ridge.coef_ @ ridge.coef_ + np.sum((ridge.predict(X) - y) ** 2)) / 2
    assert model.fit(X, y).converged_ and model.solver_ == "sgd"
    assert best <= model.objective_ <= best * (1 + model.gap_)


@pytest.mark.slow
def test_weight_decay_reaches_streamed_steps():
    X, y = linear(6000)
    model = streamed(KernelRegressor, "squared", X, kernel="linear", max_iter=2, tol=1e-9)
    with pytest.warns(ConvergenceWarning):
        plain, decayed = (
            clone(model).set_params(optimizer=optax.adamw(0.05, weight_decay=decay)).fit(X, y).coef_
            for decay in (0.0, 2.0)
        )
    assert np.linalg.norm(decayed) < 0.9 * np.linalg.norm(plain)
