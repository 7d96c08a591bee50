"""The rows that a search's last step sees, once any earlier steps of a pipeline have transformed them."""

from typing import Any, NamedTuple

import numpy as np
from sklearn import get_config
from sklearn.base import clone, is_classifier
from sklearn.pipeline import Pipeline
from sklearn.utils import check_array
from sklearn.utils.metadata_routing import process_routing

from kernax._runtime.machine import budget_in_bytes, require_memory
from kernax.estimators._sklearn import check_method_params, check_sample_weight, safe_indexing
from kernax.estimators.frames import feature_labels
from kernax.estimators.sample import Sample
from kernax.estimators.targets import encode_labels
from kernax.matrices.sparse import dense
from kernax.tuning.splits import Split, at_most


class Features(NamedTuple):
    width: int
    names: list[str] | None


def last_step(estimator: Any) -> tuple[Any, str]:
    """The estimator at the end of a pipeline, and the prefix of its parameters."""
    if not isinstance(estimator, Pipeline):
        return estimator, ""
    name, last = estimator.steps[-1]
    return last, f"{name}__"


def is_routing() -> bool:
    return get_config()["enable_metadata_routing"]


class SearchRows:
    """`metadata` is what `estimator.fit` takes besides X and y."""

    def __init__(self, estimator: Any, X: Any, y: np.ndarray, metadata: dict[str, Any]) -> None:
        self.X, self.y, (self.last, prefix) = X, y, last_step(estimator)
        self._steps = estimator[:-1] if prefix and len(estimator) > 1 else None
        self.has_earlier_steps = self._steps is not None
        self._fitted: dict[bytes, tuple[Pipeline, Any]] = {}
        if prefix and is_routing():
            weights = process_routing(estimator, "fit", **metadata)[prefix[:-2]]["fit"].get("sample_weight")
            asked = (
                self._steps.get_metadata_routing().consumes("fit_transform", metadata) if self._steps else ()
            )
            self._metadata = {name: metadata[name] for name in asked}
        else:
            self._metadata = dict(metadata)
            weights = self._metadata.pop(f"{prefix}sample_weight", None)
        self.weights = check_sample_weight(weights, y, dtype=np.float64, ensure_non_negative=True)
        self.targets, self.costs, self.classes = y, self.weights, None
        self.common_features: list[str] | None = None
        """If set, every split is given these features, by name."""
        if is_classifier(self.last):
            self.classes, self.targets, _, factors = encode_labels(y, self.weights, self.last.class_weight)
            self.costs = self.weights * factors

    def batches(self, train: np.ndarray, *others: np.ndarray) -> list[Sample]:
        """The rows at each of these positions. The earlier steps learn only from those in `train`."""
        parts = [safe_indexing(self.X, index) for index in (train, *others)]
        if self._steps is not None:
            steps, first = self._fit_steps(train)
            parts = [first, *map(steps.transform, parts[1:])]
        return [
            Sample(self._aligned(self._as_dense(part), train), self.targets[index], self.costs[index])
            for part, index in zip(parts, (train, *others), strict=True)
        ]

    def _aligned(self, X: np.ndarray, train: np.ndarray) -> np.ndarray:
        """A feature that this split lacks, such as a rare category's, is a column of zeros."""
        if self.common_features is None:
            return X
        places = {name: place for place, name in enumerate(self.features(train).names or ())}
        return np.pad(X, ((0, 0), (0, 1)))[:, [places.get(name, -1) for name in self.common_features]]

    def capped(self, split: Split, count: int) -> Split:
        classes = None if self.classes is None else self.targets
        return at_most(count, split[0], self.costs, classes), at_most(count, split[1], self.costs, classes)

    def features(self, train: np.ndarray) -> Features:
        """What the last step is given, when the earlier ones are fitted on these rows."""
        steps, rows = (None, self.X) if self._steps is None else self._fit_steps(train)
        names = feature_labels(rows)
        if steps and all(hasattr(step, "get_feature_names_out") for step in steps.named_steps.values()):
            names = list(steps.get_feature_names_out())
        return Features(np.shape(rows)[1], names)

    def column_names(self) -> list[str] | None:
        """The names that the last step will see in the refit."""
        rows = self.X if self._steps is None else self._fit_steps(np.arange(len(self.y)))[1]
        return feature_labels(rows)

    def can_train_on(self, train: np.ndarray) -> bool:
        kept = train[self.costs[train] > 0]
        return len(np.unique(self.targets[kept])) > 1 if is_classifier(self.last) else len(kept) > 0

    def _fit_steps(self, train: np.ndarray) -> tuple[Pipeline, Any]:
        if train.tobytes() not in self._fitted:
            steps, metadata = clone(self._steps), check_method_params(self.X, self._metadata, train)
            transformed = steps.fit_transform(safe_indexing(self.X, train), self.y[train], **metadata)
            self._fitted[train.tobytes()] = steps, transformed
        return self._fitted[train.tobytes()]

    def _as_dense(self, X: Any) -> np.ndarray:
        X = check_array(X, accept_sparse=True, dtype=[np.float64, np.float32], input_name="X")
        job, remedy = (
            "Gradients need dense rows, and making these dense",
            "reduce the features first, or use GridSearchCV",
        )
        require_memory(8 * X.shape[0] * X.shape[1], budget_in_bytes(self.last.memory_budget), job, remedy)
        return dense(X)
