"""Explicit quadratic features and the polynomial kernel give one model, at different costs."""

import time

import numpy as np

import kernax


def quadratic_features(X):
    """Their inner products are (1 + ⟨x, z⟩)²."""
    extended = np.column_stack([np.ones(len(X)), X])
    i, j = np.triu_indices(extended.shape[1])
    return extended[:, i] * extended[:, j] * np.where(i == j, 1, np.sqrt(2))


def timed(model, transform):
    for _ in range(2):  # the first time compiles
        start = time.perf_counter()
        scores = model.fit(transform(X), y).decision_function(transform(X))
    return scores, time.perf_counter() - start


X = np.random.default_rng(0).normal(size=(800, 120)) / 10
y = X[:, 0] * X[:, 1] > 0
explicit, explicit_seconds = timed(kernax.SVC(kernel="linear", tol=1e-6), quadratic_features)
implicit, implicit_seconds = timed(
    kernax.SVC(kernel="poly", degree=2, gamma=1, coef0=1, tol=1e-6), np.asarray
)
print(f"{quadratic_features(X[:1]).size} explicit features: {explicit_seconds:.3f} s")
print(f"{X.shape[1]} features and a kernel: {implicit_seconds:.3f} s")
print(f"The largest difference in decision values is {np.abs(explicit - implicit).max():.0e}")
