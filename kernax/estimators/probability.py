"""From pairwise decision values to class probabilities."""

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit


def fit_sigmoid(values: np.ndarray, signs: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    """Platt's A and B, for which P(sign = +1) = 1 / (1 + exp(A·value + B))."""
    n_positive, n_negative = weights @ (signs > 0), weights @ (signs < 0)
    # Targets short of 0 and 1 keep the slope finite when the classes are separated.
    targets = np.where(signs > 0, (n_positive + 1) / (n_positive + 2), 1 / (n_negative + 2))
    share = weights / weights.sum()
    scale = np.sqrt(share @ values**2) or 1.0
    design = np.column_stack([values / scale, np.ones_like(values)])

    def cross_entropy(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        z = design @ parameters
        return share @ (np.logaddexp(0, -z) + targets * z), share * (targets - expit(-z)) @ design

    start = [0, np.log((n_negative + 1) / (n_positive + 1))]
    slope, offset = minimize(cross_entropy, start, jac=True, method="L-BFGS-B", tol=1e-10).x
    return slope / scale, offset


def couple(first_wins: np.ndarray, n_classes: int) -> np.ndarray:
    """Class probabilities that best agree with those of the pairs (Wu, Lin and Weng, 2004, method 2)."""
    first, second = np.triu_indices(n_classes, 1)
    wins = np.zeros((len(first_wins), n_classes, n_classes))
    wins[:, first, second] = np.clip(first_wins, 1e-7, 1 - 1e-7)
    wins[:, second, first] = 1 - wins[:, first, second]
    # Minimise Σ (wins_ji·p_i − wins_ij·p_j)² with Σp = 1. Adding 11ᵀ leaves that minimiser in place.
    system = 1 - wins * wins.swapaxes(1, 2)
    system[:, range(n_classes), range(n_classes)] += np.sum(wins**2, axis=1)
    unnormalized = np.maximum(np.linalg.solve(system, np.ones(n_classes)), np.finfo(float).tiny)
    return unnormalized / unnormalized.sum(axis=1, keepdims=True)
