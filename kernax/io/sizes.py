"""Checks that the arrays of a loaded model belong together.

Indexing on a device never fails, so a model with too few centres would otherwise predict without complaint.
"""

from typing import Any

import numpy as np
from sklearn.utils.validation import _num_samples

from kernax._runtime.arrays import count_rows
from kernax.estimators.base import KernelEstimator
from kernax.estimators.pairs import PairwiseClassifier
from kernax.model import Model


def check_sizes(loaded: Any) -> Any:
    """Return `loaded`, or raise a ValueError that names two sizes which should be equal."""
    if isinstance(loaded, KernelEstimator) and hasattr(loaded, "kernel_"):
        # A search also holds the estimator that it was given, which is not fitted.
        _check_estimator(loaded)
    # A batch of models, as from `vmap`, has more axes in front.
    elif isinstance(loaded, Model) and np.ndim(loaded.objective) == 0:
        _agree(centers=count_rows(loaded.centers), coefficients=len(loaded.coef))
        _agree(
            columns=np.size(loaded.coef, axis=-1) if np.ndim(loaded.coef) > 1 else 1,
            intercepts=np.size(loaded.intercept),
        )
    return loaded


def _check_estimator(estimator: Any) -> None:
    expansion = estimator._expansion
    n_centers = len(estimator._center_index) if estimator._is_precomputed else _num_samples(expansion.centers)
    _agree(centers=n_centers, coefficients=len(expansion.coef))
    _agree(centers=n_centers, centers_in_groups=expansion.group_sizes.sum())
    if estimator._has_feature_rows:
        _agree(features=estimator.n_features_in_, features_in_centers=expansion.centers.shape[1])
    n_scores = len(expansion.group_sizes) * expansion.coef.shape[1]
    if isinstance(estimator, PairwiseClassifier):
        n_classes = len(estimator.classes_)
        _agree(pairs_of_classes=n_classes * (n_classes - 1) // 2, intercepts=len(estimator.intercept_))
        n_scores //= 2 if len(expansion.group_sizes) > 1 else 1  # each pair adds up two of the sums
    _agree(scores=n_scores, intercepts=np.size(estimator.intercept_))


def _agree(**counts: int) -> None:
    if len(set(counts.values())) > 1:
        described = (f"{count} {name.replace('_', ' ')}" for name, count in counts.items())
        raise ValueError(f"it has {' but '.join(described)}")
