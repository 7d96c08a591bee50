"""Reading y."""

from typing import Any, NamedTuple

import numpy as np
from sklearn.utils import check_array, column_or_1d
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets

from kernax.losses import Quantile
from kernax.matrices.sparse import dense


class Labels(NamedTuple):
    classes: np.ndarray
    """The sorted labels that have weight."""
    codes: np.ndarray
    """Each row's place in `classes`. It means nothing on rows of weight zero."""
    class_weight: np.ndarray
    factors: np.ndarray
    """Each row's class weight."""


def _require(y: Any) -> Any:
    if y is None:
        raise ValueError("This estimator requires y to be passed, but the target y is None.")
    return y


def read_values(y: Any) -> np.ndarray:
    """Regression targets, in one column or several."""
    return check_array(_require(y), ensure_2d=False, dtype=np.float64, input_name="y")


def quantiles_of(loss: Any) -> np.ndarray | None:
    """The quantiles, if the loss has a list of them."""
    return np.asarray(loss.quantile) if isinstance(loss, Quantile) and np.ndim(loss.quantile) else None


def for_each_quantile(loss: Any, y: np.ndarray) -> np.ndarray:
    if (quantiles := quantiles_of(loss)) is None:
        return y
    if y.size != len(y) or quantiles.ndim != 1 or not len(quantiles):
        raise ValueError(
            f"Several quantiles need one target and a flat list, but y has shape {y.shape} and quantile is "
            f"{quantiles.tolist()}. Fit each target on its own."
        )
    return np.repeat(y.reshape(-1, 1), len(quantiles), axis=1)


def read_label_matrix(y: Any) -> np.ndarray | None:
    """y as a dense matrix of 0 and 1 if it has several columns, and otherwise None."""
    shape = y.shape if hasattr(y, "shape") else np.asarray(y).shape
    if len(shape) != 2 or shape[1] < 2:
        return None
    y = dense(check_array(y, accept_sparse="csr", dtype=None, input_name="y"))
    if not (is_binary := np.isin(y, (0, 1))).all():
        raise ValueError(
            f"A y with several columns must hold only 0 and 1, but contains {y[~is_binary].tolist()[0]!r}. "
            "Use MultiLabelBinarizer, or MultiOutputClassifier for several sets of classes."
        )
    return y


def read_labels(y: Any) -> np.ndarray:
    # scikit-learn's checks would take a tenth of a small fit's time, and find nothing in a few whole numbers.
    if type(y) is np.ndarray and y.ndim == 1 and y.dtype.kind in "biuf":
        labels = np.unique(y)
        if 2 * len(labels) < len(y) and np.all((np.abs(labels * 1.0) < 2**31) & (np.floor(labels) == labels)):
            return y
    y = column_or_1d(check_array(_require(y), ensure_2d=False, dtype=None, input_name="y"), warn=True)
    check_classification_targets(y)
    return y


def encode_labels(y: np.ndarray, sample_weight: np.ndarray, class_weight: Any) -> Labels:
    """Number the classes and apply their weights. A class with no weight is as good as absent."""
    classes, codes = np.unique(y, return_inverse=True)
    has_weight = np.bincount(codes, sample_weight) > 0
    factors = np.ones(len(classes))
    if class_weight == "balanced":
        kept = sample_weight > 0
        factors[has_weight] = compute_class_weight(
            "balanced", classes=classes[has_weight], y=y[kept], sample_weight=sample_weight[kept]
        )
    elif class_weight is not None:
        factors = compute_class_weight(class_weight, classes=classes, y=y)
    if not np.all(np.isfinite(factors) & (factors >= 0)):
        raise ValueError(f"class_weight must be finite and at least 0, but is {class_weight!r}.")
    has_weight &= factors > 0
    if has_weight.sum() < 2:
        raise ValueError(
            f"A classifier needs two classes or more, but only {has_weight.sum()} class has any weight: "
            f"{classes[has_weight].tolist()}. Check y, sample_weight and class_weight."
        )
    renumbered = np.maximum(np.cumsum(has_weight) - 1, 0)[codes]
    return Labels(classes[has_weight], renumbered, factors[has_weight], factors[codes])


def spread(y: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The weighted standard deviation of each column."""
    return np.average((y - np.average(y, axis=0, weights=weights)) ** 2, axis=0, weights=weights) ** 0.5
