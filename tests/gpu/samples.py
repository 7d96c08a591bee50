"""Kernels and working sets that between them take every route through the fused kernels."""

import jax
import numpy as np

from kernax import kernels
from kernax.solvers.dual.problem import Variables

KERNELS = {
    "rbf": lambda d: kernels.RBF(1 / d),
    "per-feature": lambda d: kernels.RBF(np.linspace(0, 2 / d, d)),
    "exponential": lambda d: kernels.Exponential(d**-0.5),
    "matern": lambda d: kernels.Matern(d**-0.5, nu=2.5),
    "powered": lambda d: kernels.Mahalanobis(power=1.3).inner.replace(gamma=d**-0.5),
    "sum": lambda d: (
        kernels.Sigmoid(1 / d, coef0=0.0)
        + 2 * kernels.Polynomial(1 / d, degree=1) * kernels.Cosine()
        + kernels.Polynomial(0.1 / d, degree=2.5)
    ),
}
# A kernel, its features and its vectors: each tiling, then exact differences, then groups of vectors.
PRODUCTS = [
    ("rbf", 8, 1),
    ("rbf", 32, 1),
    ("rbf", 32, 2),
    ("per-feature", 54, 1),
    ("rbf", 128, 1),
    ("sum", 20, 1),
    ("exponential", 3, 1),
    ("powered", 24, 1),
    ("matern", 5, 13),
]


def kernel_of(name, n_features):
    return jax.tree.map(np.float32, KERNELS[name](n_features))


def working_set(form, length, dtype, seed=0, C=3.0):
    """The block, variables, start and residual of a small SVM, and its number of groups."""
    random = np.random.default_rng(seed)
    X = random.standard_normal((length, 3))
    block = np.exp(-((X[:, None] - X) ** 2).sum(2) / 3).astype(dtype)
    y = np.sin(2 * X[:, 0]) + X[:, 2] / 2 + 0.2 * random.standard_normal(length)
    signs, zeros, rows = np.sign(y), np.zeros(length), np.arange(length, dtype=np.int32)
    svc = Variables(rows, signs, np.minimum(C * signs, 0), np.maximum(C * signs, 0), zeros, zeros, 0 * rows)
    variables = {
        "svc": svc,
        "nu": svc._replace(y=zeros, group=(signs > 0).astype(np.int32)),
        "svr": svc._replace(y=y, lower=zeros - C, upper=zeros + C, epsilon=zeros + 0.1),
        "squared": svc._replace(
            lower=np.where(signs < 0, -np.inf, 0), upper=np.where(signs > 0, np.inf, 0), ridge=zeros + 1 / C
        ),
    }[form]
    start = 0.3 * C * signs if form == "nu" else zeros
    return (block, variables, start, variables.y - block @ start), 1 + (form == "nu")
