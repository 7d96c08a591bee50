"""Seeded random probabilities, streams and gradients, judged by scikit-learn and by dense solves.

Like `test_random_problems.py`, it takes its number of problems from KERNAX_PROBLEMS.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from random_problems import LAYOUTS, gram, lay_out, seeds
from scipy.special import expit
from sklearn import svm
from sklearn.linear_model import SGDClassifier, SGDRegressor
from sklearn.metrics import log_loss

import kernax
from kernax import losses
from kernax.kernels import RBF


@pytest.mark.filterwarnings("ignore:The `probability` parameter:FutureWarning")
@pytest.mark.parametrize("seed", seeds(0.12))
def test_probabilities(seed):
    random = np.random.default_rng([seed, 2])
    n, d, n_classes = random.integers(80, 140), random.choice([1, 2, 3]), 2 + (seed % 5 == 4)
    truth, X = lay_out(random.normal(size=(n + 280, d)), LAYOUTS[(seed + 1) % 6], random)
    signal = np.sin(2 * truth[:, 0]) + truth[:, -1] / 2 + random.uniform(0.05, 1) * random.normal(size=len(X))
    y = np.argsort(np.argsort(signal)) * n_classes // len(X)
    weight = random.choice([1, 1 / n, 12.5])
    options = {"C": 10 ** random.uniform(-0.5, 1.5) / weight, "gamma": 10 ** random.uniform(-0.5, 0.5) / d}

    def loss_on_new_rows(library, X, folds):
        model = library.SVC(probability=True, random_state=folds, **options).fit(
            X[:n], y[:n], np.full(n, weight)
        )
        return log_loss(y[n:], model.predict_proba(X[n:]))

    # On so few rows the choice of folds matters, and LIBSVM needs them centred.
    theirs = max(loss_on_new_rows(svm, X - X[0], folds) for folds in range(3))
    assert loss_on_new_rows(kernax, X, seed) < 1.1 * theirs + 0.05


STREAMS = [
    ("hinge", "linear"),
    ("squared", "rbf"),
    ("logistic", "rbf"),
    ("squared", "linear"),
    ("hinge", "rbf"),
    ("epsilon_insensitive", "linear"),
]
PEERS = {
    "hinge": "hinge",
    "logistic": "log_loss",
    "squared": "squared_error",
    "epsilon_insensitive": "epsilon_insensitive",
}


@pytest.mark.slow
@pytest.mark.parametrize("seed", sorted(seeds(0.06), key=lambda seed: seed % 6))
def test_streams(seed):
    random, (loss, kernel) = np.random.default_rng([seed, 3]), STREAMS[seed % 6]
    n, d, has_classes = 1120, random.choice([1, 2, 3]), loss in ("hinge", "logistic")
    layout = random.choice(LAYOUTS if d > 1 else ["continuous", "discrete", "offset"])
    truth, X = lay_out(random.normal(size=(n + 280, d)), layout, random)
    signal = truth @ random.uniform(0.5, 1, d)
    signal += random.uniform(0.1, 0.5) * signal.std() * random.normal(size=len(X))
    y = signal > np.median(signal) if has_classes else signal
    keys = {"by target": y[:n], "by a feature": X[:n, -1], "shuffled": np.arange(n)}
    order = np.argsort(keys[list(keys)[seed // 6 % 3]], kind="stable")

    C = 10 ** random.uniform(-1, 3)
    ours = (kernax.KernelClassifier if has_classes else kernax.KernelRegressor)(
        loss, kernel=kernel, gamma=0.3 / d, C=C, n_centers=64, random_state=0
    )
    theirs = (SGDClassifier if has_classes else SGDRegressor)(PEERS[loss], alpha=1 / (C * n), random_state=0)
    classes = {"classes": [False, True]} if has_classes else {}
    centred = X - X.mean(0) * (layout == "offset")  # or scikit-learn's steps would overflow
    for rows in np.split(order, 8):
        ours.partial_fit(X[rows], y[rows], **classes)
        theirs.partial_fit(centred[rows], y[rows], **classes)
    assert ours.solver_ == "sgd"
    constant = 0.5 if has_classes else 0
    assert ours.score(X[n:], y[n:]) > max(theirs.score(centred[n:], y[n:]), constant) - 0.1


def newton(K, y, C, derivatives):
    """The coefficients and intercept at which a + C·loss′ = 0 and Σa = 0."""
    a, b, n = np.zeros(len(y)), 0.0, len(y)
    for _ in range(50):
        slope, curvature = derivatives(y, K @ a + b)
        jacobian = np.block(
            [[np.eye(n) + C * curvature[:, None] * K, C * curvature[:, None]], [np.ones(n), 0]]
        )
        step = np.linalg.solve(jacobian, np.append(a + C * slope, a.sum()))
        a, b = a - step[:-1], b - step[-1]
        if np.abs(step).max() < 1e-9:
            return a, b
    raise AssertionError("the oracle did not converge")


def by_libsvm(K, y, C):
    model, a = svm.SVC(kernel="precomputed", C=C, tol=1e-9).fit(K, y), np.zeros(len(y))
    a[model.support_] = model.dual_coef_[0]
    return a, model.intercept_[0]


ORACLES = {
    "Squared": functools.partial(newton, derivatives=lambda y, f: (f - y, np.ones_like(f))),
    "Logistic": functools.partial(
        newton, derivatives=lambda y, f: (-y * expit(-y * f), expit(f) * expit(-f))
    ),
    "Hinge": by_libsvm,
}
N_TRAIN = 70


def held_out_error(logs, loss, X, y):
    model = kernax.fit(RBF(jnp.exp(logs[0])), loss, X[:N_TRAIN], y[:N_TRAIN], C=jnp.exp(logs[1]))
    return jnp.mean((model(X[N_TRAIN:]) - y[N_TRAIN:]) ** 2)


GRADIENTS = {"eager": jax.grad(held_out_error), "jit": jax.jit(jax.grad(held_out_error))}


@pytest.mark.slow
@pytest.mark.parametrize("seed", sorted(seeds(0.06), key=lambda seed: seed % 3))
@pytest.mark.parametrize("mode", ["eager", "jit"])
def test_gradients_of_a_default_fit(mode, seed):
    random, name = np.random.default_rng([seed, 4]), list(ORACLES)[seed % 3]
    truth, X = lay_out(random.normal(size=(2 * N_TRAIN, 2)), LAYOUTS[(seed + seed // 6) % 6], random)
    X = (X * [1, random.random() < 0.7]).astype(np.float32)  # with one feature, the program is the same
    signal = np.sin(2 * truth[:, 0]) + truth[:, -1] / 2 + random.uniform(0.2, 1) * random.normal(size=len(X))
    y = (signal if name == "Squared" else np.where(signal > np.median(signal), 1, -1)).astype(np.float32)
    logs = random.uniform([-2, -1], [1, 3]).astype(np.float32)

    def by_oracle(logs):
        K = gram("rbf", np.exp(logs[0]), X, X[:N_TRAIN])
        a, b = ORACLES[name](K[:N_TRAIN], y[:N_TRAIN].astype(float), np.exp(logs[1]))
        return np.mean((K[N_TRAIN:] @ a + b - y[N_TRAIN:]) ** 2)

    # The hinge's solution has kinks, and beside one the slope of either side is right.
    error, step = by_oracle(logs.astype(float)), 1e-3 if name == "Hinge" else 1e-4
    slopes = np.array(
        [[(by_oracle(logs + h * axis) - error) / h for axis in np.eye(2)] for h in (-step, step)]
    )
    found = np.asarray(GRADIENTS[mode](logs, getattr(losses, name)(), X, y))
    allowed = (
        0.05 * np.linalg.norm(slopes.mean(0)) + np.linalg.norm(np.ptp(slopes, axis=0)) + 1e-3 * (error + 1e-3)
    )
    assert np.linalg.norm(found - slopes.mean(0)) < allowed
