"""From pairwise decision values to class probabilities."""

import numpy as np
from scipy import sparse
from scipy.optimize import minimize
from scipy.special import expit

from kernax._runtime.arrays import Array
from kernax.training.repeats import row_hashes

N_FOLDS = 5
# This many distinct rows show how often values recur.
SAMPLE_ROWS = 256


def count_observations(weights: np.ndarray, group: np.ndarray) -> np.ndarray:
    """How often each distinct row was seen, from the weights and groups of the caller's rows.

    Whole-number weights are counts. Others say how much rows matter, and their scale means nothing.
    """
    kept = group >= 0
    are_counts = not np.any(weights[kept] % 1)
    return np.bincount(group[kept], weights[kept] if are_counts else None)


def repeats_are_copies(sample: Array, n_distinct: int) -> bool:
    """Whether the rows vary too much to recur by chance, so that repeats come from weighting or resampling.

    New rows will then be unlike any in training, and so a row must be held out with all its copies.
    """
    n_rows = sample.shape[0]
    # A few rows may be all the points there are, and a point with two labels has been met twice.
    if n_rows <= SAMPLE_ROWS // 4 or len(np.unique(row_hashes(sample))) < 0.95 * n_rows:
        return False
    entries = sparse.coo_array(sample)
    values, counts = np.unique(entries.col + 1j * entries.data, return_counts=True)
    columns = np.unique(values.real, return_inverse=True)[1]
    n_zeros = n_rows - np.bincount(columns, counts)
    chances_to_agree = (np.bincount(columns, counts**2) + n_zeros**2) / n_rows**2
    # The birthday problem: this many pairs of rows would agree in every feature, if those were independent.
    expected_matches = n_distinct**2 / 2 * np.prod(chances_to_agree)
    return expected_matches < 0.01


def stratified_folds(
    classes: np.ndarray, n_folds: int, random: np.random.RandomState | np.random.Generator
) -> np.ndarray:
    """Each row's fold. Every class is shared out evenly, however small."""
    return np.argsort(np.lexsort((random.random(len(classes)), classes))) % n_folds


def deal_folds(observations: np.ndarray, classes: np.ndarray, seed: int) -> np.ndarray:
    """For each fold, the share of each row's observations that it holds out."""
    shares = np.eye(N_FOLDS)[stratified_folds(classes, N_FOLDS, np.random.RandomState(seed))]
    # Dealing repeats in turn would give every fold the same labels on a point, and hide any overfitting.
    if (is_repeated := observations > 1).any():
        counts = np.minimum(observations[is_repeated], 2**53).astype(np.int64)
        dealt = np.random.default_rng(seed).multinomial(counts, np.full(N_FOLDS, 1 / N_FOLDS))
        shares[is_repeated] = dealt / counts[:, None]
    return shares.T


def fit_sigmoid(
    values: np.ndarray, signs: np.ndarray, weights: np.ndarray, n_positive: float, n_negative: float
) -> tuple[float, float]:
    """Platt's A and B, for which P(sign = +1) = 1 / (1 + exp(A·value + B)), from so many observations."""
    # Targets short of 0 and 1 keep the slope finite when the classes are separated.
    targets = np.where(signs > 0, (n_positive + 1) / (n_positive + 2), 1 / (n_negative + 2))
    share = weights / weights.sum()
    middle = share @ values
    scale = np.sqrt(share @ (values - middle) ** 2) or 1.0
    design = np.column_stack([(values - middle) / scale, np.ones_like(values)])

    def cross_entropy(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        z = design @ parameters
        return share @ (np.logaddexp(0, -z) + targets * z), share * (targets - expit(-z)) @ design

    start = [0, np.log((n_negative + 1) / (n_positive + 1))]
    # Where held-out values tell nothing, chance can slope them backwards, which would reverse the model.
    bounds = [(None, 0), (None, None)]
    slope, offset = minimize(cross_entropy, start, jac=True, method="L-BFGS-B", bounds=bounds, tol=1e-10).x
    return slope / scale, offset - middle * slope / scale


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
