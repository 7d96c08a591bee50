"""Kernels by scikit-learn's names and parameters."""

import dataclasses
from typing import Any

import numpy as np
from scipy import sparse

from kernax import kernels
from kernax._runtime.arrays import Array, chunks, device_namespace, is_resident

KERNELS: dict[str, type[kernels.Kernel]] = {
    "linear": kernels.Linear,
    "poly": kernels.Polynomial,
    "polynomial": kernels.Polynomial,
    "rbf": kernels.RBF,
    "exponential": kernels.Exponential,
    "laplacian": kernels.Laplacian,
    "mahalanobis": kernels.Mahalanobis,
    "matern": kernels.Matern,
    "bspline": kernels.BSpline,
    "sigmoid": kernels.Sigmoid,
    "cosine": kernels.Cosine,
    "chi2": kernels.Chi2,
    "additive_chi2": kernels.AdditiveChi2,
}


def named_kernel(
    name: str, gamma: Any, degree: float, coef0: float, X: Array, weights: np.ndarray
) -> kernels.Kernel:
    """The kernel `name`, with those of the parameters that it has."""
    fields = {field.name for field in dataclasses.fields(KERNELS[name])}
    values: dict[str, Any] = {"degree": degree, "coef0": float(coef0)}
    if "gamma" in fields and name != "additive_chi2":
        values["gamma"] = _resolve_gamma(name, gamma, X, weights)
    if "metric" in fields:
        values["metric"] = _resolve_gamma(name, gamma, X, weights)
    return KERNELS[name](**{field: value for field, value in values.items() if field in fields})


def _resolve_gamma(name: str, gamma: Any, X: Array, weights: np.ndarray) -> Array:
    n_features = X.shape[1]
    if gamma is None and name == "chi2":
        return 1.0
    if not (gamma is None or isinstance(gamma, str)):
        return np.asarray(gamma, float) if np.ndim(gamma) else float(gamma)
    if gamma != "scale":
        return 1 / n_features
    variance = _variance(X, weights)
    if not np.isfinite(variance):
        raise ValueError(f"X reaches {abs(X).max():.3g}, so its variance overflows. Scale X first.")
    if variance == 0:
        return 1.0
    # γ takes the inverse units of what it multiplies, so that rescaling X changes nothing.
    if name in ("exponential", "mahalanobis", "matern", "bspline"):
        return 1 / np.sqrt(n_features * variance)
    return 1 / (n_features * (np.sqrt(variance) if name in ("laplacian", "chi2") else variance))


def _variance(X: Array, weights: np.ndarray) -> float:
    """Of all X's entries together, with rows counted by weight. It is exactly 0 if they are equal."""
    share = weights / weights.sum() / X.shape[1]
    if sparse.issparse(X) and X.nnz < X.shape[0] * X.shape[1]:
        mean, counts = share @ X.sum(axis=1), np.diff(X.indptr)
        return np.repeat(share, counts) @ (X.data - mean) ** 2 + share @ (X.shape[1] - counts) * mean**2
    X = X.toarray() if sparse.issparse(X) else X
    anchor, moments = np.float64(X[np.argmax(weights), 0]), np.zeros(2)
    for chunk in chunks(len(X), X.shape[1], 2**26 if is_resident(X) else 2**17):
        offsets = X[chunk].astype(np.float64) - anchor
        sums = offsets.sum(axis=1), device_namespace(X).einsum("ij,ij->i", offsets, offsets)
        moments += np.array(sums) @ share[chunk]
    return max(moments[1] - moments[0] ** 2, 0.0)
