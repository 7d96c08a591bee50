"""Scoring a search's finalists, and reporting them as scikit-learn's searches do."""

from typing import Any

import numpy as np
from scipy.stats import rankdata
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.metrics import get_scorer


class Predicted(RegressorMixin, BaseEstimator):
    """Lets a scorer judge predictions that are already made."""

    def __init__(self, predictions: np.ndarray) -> None:
        self.predictions = predictions

    def predict(self, X: Any) -> np.ndarray:
        return self.predictions


def score_with(scoring: Any, estimator: Any, X: Any, y: Any, weights: Any) -> float:
    """Not every scorer takes weights, so they are passed only if there are any."""
    extra = {} if weights is None else {"sample_weight": weights}
    return float(
        estimator.score(X, y, **extra) if scoring is None else get_scorer(scoring)(estimator, X, y, **extra)
    )


def tabulate(parameters: list[dict[str, Any]], scores: np.ndarray) -> dict[str, Any]:
    """`cv_results_`, from a finalists × splits array."""
    means = scores.mean(1)
    if np.isnan(means).all():
        raise ValueError("Every score is NaN on some split. Check that each split has what scoring needs.")
    table: dict[str, Any] = {f"param_{name}": [own[name] for own in parameters] for name in parameters[0]}
    table["params"] = parameters
    table |= {f"split{number}_test_score": column for number, column in enumerate(scores.T)}
    ranks = rankdata(-np.nan_to_num(means, nan=-np.inf), method="min").astype(np.int32)
    return table | {"mean_test_score": means, "std_test_score": scores.std(1), "rank_test_score": ranks}
