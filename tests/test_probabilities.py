"""Platt's probabilities, against the truth that made the data and against LIBSVM's."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from problems import classification
from sklearn import svm
from sklearn.metrics import log_loss

import kernax
from kernax.estimators.probability import couple, fit_sigmoid

pytestmark = pytest.mark.filterwarnings("ignore:The `probability` parameter:FutureWarning")


def probabilities(name, X, y, new, weights=None, library=kernax, **parameters):
    model = getattr(library, name)(probability=True, random_state=0, **parameters)
    return model.fit(X, y, weights).predict_proba(new)


def cells(points, chances, n, seed):
    """Rows drawn from a few points, each with its own chances of the classes."""
    random = np.random.default_rng(seed)
    drawn = random.integers(len(points), size=n)
    return points[drawn], random.multinomial(1, chances[drawn]).argmax(1)


def two_classes(chances):
    return np.column_stack([1 - chances, chances])


BITS = np.unpackbits(np.arange(8, dtype=np.uint8)[:, None], axis=1)[:, 5:] * 1.0
DISCRETE = {
    "two points": (BITS[:2], np.eye(2)),
    "one bit matters": (BITS, two_classes(0.15 + 0.7 * BITS[:, 0])),
    "parity": (BITS, two_classes(BITS.sum(1) % 2)),
    "three classes": (BITS, 0.05 + 0.85 * np.eye(3)[np.arange(8) % 3]),
    "many categories": (np.eye(70), two_classes(np.arange(70) % 2)),
    "many categories of no use": (np.eye(70), two_classes(np.full(70, 0.5))),
}


@pytest.mark.parametrize(
    ("name", "n_classes"), [("SVC", 2), ("SVC", 4), pytest.param("NuSVC", 3, marks=pytest.mark.slow)]
)
def test_continuous_rows_are_calibrated_as_well_as_libsvms(name, n_classes):
    X, y = classification(700, n_classes=n_classes)
    ours, theirs = (probabilities(name, X[:280], y[:280], X[280:], library=own) for own in (kernax, svm))
    assert_allclose(ours.sum(axis=1), 1)
    assert np.abs(ours - theirs).mean() < 0.03
    assert log_loss(y[280:], ours) < 1.05 * log_loss(y[280:], theirs)


@pytest.mark.parametrize("kind", DISCRETE)
def test_discrete_rows_are_calibrated_as_well_as_libsvms(kind):
    (X, y), (new, truth) = cells(*DISCRETE[kind], 280, seed=0), cells(*DISCRETE[kind], 560, seed=1)
    ours, theirs = (log_loss(truth, probabilities("SVC", X, y, new, library=own)) for own in (kernax, svm))
    assert ours < theirs + 0.03


@pytest.mark.parametrize("is_discrete", [True, False])
def test_whole_number_weights_are_repeats_and_other_scales_do_not_matter(is_discrete):
    X, y = cells(*DISCRETE["one bit matters"], 120, seed=0) if is_discrete else classification()
    counts = 1 + np.arange(120) % 3
    repeated = probabilities("SVC", np.repeat(X, counts, axis=0), np.repeat(y, counts), X)
    assert_allclose(probabilities("SVC", X, y, X, counts), repeated, atol=1e-6)
    assert_allclose(
        probabilities("SVC", X, y, X, np.full(120, 1 / 120), C=120), probabilities("SVC", X, y, X), atol=0.01
    )


def test_weighted_measurements_are_not_scored_on_their_own_copies():
    X, y = classification(560, d=12)
    weighted = probabilities("SVC", X[:140], y[:140], X[140:], np.full(140, 50))
    assert_allclose(weighted, probabilities("SVC", X[:140], y[:140], X[140:], C=50), atol=0.01)


def test_probabilities_never_oppose_the_decision_values():
    X = classification()[0]
    for seed in range(8):
        noise = np.random.default_rng(seed).integers(2, size=120)
        assert kernax.SVC(probability=True, random_state=seed).fit(X, noise).probA_ <= 0
    assert_allclose(probabilities("SVC", BITS[:2], [0, 1], BITS[:2])[:, 1], [1 / 3, 2 / 3], atol=1e-3)


def test_sigmoid_and_coupling_recover_the_truth():
    rng = np.random.default_rng(0)
    values = rng.normal(size=20000) * 50
    signs = np.where(rng.random(20000) < 1 / (1 + np.exp(-0.04 * values + 0.5)), 1, -1)
    assert_allclose(fit_sigmoid(values, signs, np.ones(20000), 10000, 10000), [-0.04, 0.5], rtol=0.1)
    truth, (first, second) = rng.dirichlet(np.ones(5), size=9), np.triu_indices(5, 1)
    assert_allclose(couple(truth[:, first] / (truth[:, first] + truth[:, second]), 5), truth, atol=1e-9)
