"""Containers other than arrays: tables with named columns, and SciPy's two kinds of sparse matrix."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse
from sklearn import get_config


@dataclasses.dataclass(frozen=True, eq=False)
class Labelled:
    """What a model file keeps of a DataFrame or Series: its values, and the names along their last axis."""

    labels: list[str]
    values: np.ndarray

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.values, dtype, copy=copy)


def feature_labels(value: Any) -> list[str] | None:
    """The names of a table's columns or of a Series' entries, if they are text as scikit-learn asks."""
    if isinstance(value, Labelled):
        return value.labels
    if not hasattr(value, "to_numpy"):
        return None
    labels = list(value.columns if hasattr(value, "columns") else getattr(value, "index", ()))
    return labels if labels and all(isinstance(label, str) for label in labels) else None


def in_feature_order(name: str, value: Any, features: Sequence[str] | None) -> Any:
    """A DataFrame's columns, or a Series' entries, in the order of X's named `features`.

    Where either side has no names, only positions can match, and `value` is left as it is.
    """
    labels = feature_labels(value)
    if features is None or labels is None:
        return value
    places = {label: place for place, label in enumerate(labels)}
    if missing := [feature for feature in features if feature not in places]:
        raise ValueError(f"{name} lacks X's feature {missing[0]!r}. Give it the same feature names as X.")
    if len(labels) != len(features):
        raise ValueError(f"{name} has {len(labels)} features, but X has {len(features)}.")
    return np.asarray(value)[..., [places[feature] for feature in features]]


def as_attribute(X: Any) -> Any:
    """A sparse X in the class that scikit-learn's `sparse_interface` names. The two read `*` differently."""
    if not sparse.issparse(X):
        return X
    return sparse.csr_array(X) if get_config()["sparse_interface"] == "sparray" else sparse.csr_matrix(X)
