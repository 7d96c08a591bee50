"""Checks that the arrays of a loaded model belong together.

Indexing on a device never fails, so a model with too few centres would otherwise predict without complaint.
"""

from typing import Any

import numpy as np
from scipy import sparse

from kernax._runtime.arrays import count_rows
from kernax.estimators._sklearn import num_samples
from kernax.estimators.pairs import PairwiseClassifier
from kernax.model import Model


def check_model(loaded: Any) -> Any:
    """Return `loaded`, or raise a ValueError that names two sizes which should be equal."""
    # A batch of models, as from `vmap`, has more axes in front.
    if isinstance(loaded, Model) and np.ndim(loaded.objective) == 0:
        _agree(
            centers=loaded.centers.shape[0]
            if sparse.issparse(loaded.centers)
            else count_rows(loaded.centers),
            coefficients=len(loaded.coef),
        )
        if loaded.class_sizes is not None:
            _agree(centers=len(loaded.coef), centers_in_groups=sum(loaded.class_sizes))
        elif np.ndim(loaded.intercept):
            _agree(columns=loaded.columns.shape[1], intercepts=np.size(loaded.intercept))
    return loaded


def check_expansion(estimator: Any, centers: Any, coef: np.ndarray, group_sizes: np.ndarray) -> None:
    n_centers = num_samples(centers)
    _agree(centers=n_centers, coefficients=len(coef))
    _agree(centers=n_centers, centers_in_groups=group_sizes.sum())
    if estimator._has_feature_rows:
        _agree(features=estimator.n_features_in_, features_in_centers=centers.shape[1])
    n_scores = len(group_sizes) * coef.shape[1]
    if isinstance(estimator, PairwiseClassifier):
        n_classes = len(estimator.classes_)
        _agree(pairs_of_classes=n_classes * (n_classes - 1) // 2, intercepts=len(estimator.intercept_))
        n_scores //= 2 if len(group_sizes) > 1 else 1  # each pair adds up two of the sums
    _agree(scores=n_scores, intercepts=np.size(estimator.intercept_))


def _agree(**counts: int) -> None:
    if len(set(counts.values())) > 1:
        described = (f"{count} {name.replace('_', ' ')}" for name, count in counts.items())
        raise ValueError(f"it has {' but '.join(described)}")
