"""Seeded data, and answers worked out without kernax."""

import numpy as np
import pytest
from scipy.optimize import minimize
from sklearn.metrics.pairwise import rbf_kernel


def regression(n=120, d=3, seed=0, noise=0.2):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, d))
    return X, np.sin(2 * X[:, 0]) + X[:, -1] / 2 + noise * rng.normal(size=n)


def classification(n=120, d=3, seed=0, n_classes=2):
    """Classes that overlap. Two of them are labelled ±1."""
    X, score = regression(n, d, seed, noise=0.3)
    labels = np.digitize(score, np.quantile(score, np.linspace(0, 1, n_classes + 1)[1:-1]))
    return X, 2 * labels - 1 if n_classes == 2 else labels


# Each loss, written from its definition.
LOSSES = {
    "hinge": lambda y, f: np.maximum(0, 1 - y * f),
    "squared_hinge": lambda y, f: np.maximum(0, 1 - y * f) ** 2,
    "huberized_hinge": lambda y, f: np.select([y * f > 1, y * f > 0], [0, (1 - y * f) ** 2 / 2], 0.5 - y * f),
    "logistic": lambda y, f: np.logaddexp(0, -y * f),
    "epsilon_insensitive": lambda y, f: np.maximum(0, abs(y - f) - 0.1),
    "absolute": lambda y, f: abs(y - f),
    "huber": lambda y, f: np.where(abs(y - f) < 0.3, (y - f) ** 2 / 2, 0.3 * (abs(y - f) - 0.15)),
    "quantile": lambda y, f: np.where(y > f, 0.8 * (y - f), 0.2 * (f - y)),
    "squared": lambda y, f: (y - f) ** 2 / 2,
}
CLASSIFICATION_LOSSES = list(LOSSES)[:4]
REGRESSION_LOSSES = list(LOSSES)[4:]
LOSS_PARAMETERS = {"epsilon": 0.1, "delta": 0.3, "quantile": 0.8}


def objective(loss, centers, coef, intercept, X, y, C, gamma, weights=1.0):
    """½‖f‖² + C Σ w·loss for an RBF model, in float64."""
    centers, coef = np.asarray(centers, float), np.asarray(coef, float)
    f = rbf_kernel(X, centers, gamma=gamma) @ coef + np.asarray(intercept, float)
    return np.sum(coef * (rbf_kernel(centers, gamma=gamma) @ coef)) / 2 + C * np.sum(weights * loss(y, f))


def features(X, centers, gamma):
    """Rows whose inner products are the RBF kernel, projected on the centres' span."""
    values, vectors = np.linalg.eigh(rbf_kernel(centers, gamma=gamma))
    kept = values > 1e-11
    return rbf_kernel(X, centers, gamma=gamma) @ (vectors[:, kept] / np.sqrt(values[kept]))


def minimum(loss, design, y, C, weights=1.0, fit_intercept=True):
    """The least ½‖w‖² + C Σ weights·loss(y, design·w + b), by BFGS on ever less blurred losses."""
    design = np.column_stack([design, np.full(len(design), float(fit_intercept))])
    penalised = np.arange(design.shape[1]) < design.shape[1] - 1

    def blurred(w, width):
        f = design @ w
        nodes = np.linspace(-width, width, 9)
        values = np.array([loss(y, f + node) for node in nodes])
        slope = (values[-1] - values[0]) / (2 * width)
        value = w**2 @ penalised / 2 + C * np.sum(weights * np.trapezoid(values, nodes, axis=0)) / (2 * width)
        return value, w * penalised + C * design.T @ (weights * slope)

    w = np.zeros(design.shape[1])
    for width in (0.3, 0.03, 3e-3, 3e-4):
        w = minimize(blurred, w, args=(width,), jac=True, method="BFGS").x
    return w**2 @ penalised / 2 + C * np.sum(weights * loss(y, design @ w))


def scores(model, X):
    """A classifier's decision values, or a regressor's predictions."""
    return getattr(model, "decision_function", model.predict)(X)


def slow(values):
    """Values of a parameter that only the slow suite tries, since each compiles programs of its own."""
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]
