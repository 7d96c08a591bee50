"""scikit-learn's callbacks. A fit's subtasks are its stages, and theirs are the runs of iterations."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

from sklearn import get_config
from sklearn.utils.metadata_routing import process_routing

from kernax.estimators._sklearn import callback_management_context, raise_for_params
from kernax.training.result import Fit


class Callbacks:
    """A `Listener` that passes each event on."""

    def __init__(self, estimator: Any, X: Any, y: Any, metadata: dict[str, Any], has_models: bool) -> None:
        """`has_models` says whether a stage's result is a model of this estimator."""
        self.has_models = has_models
        self.estimator, self.X, self.y, self.metadata = estimator, X, y, metadata
        self.root = self.begin(estimator._init_callback_context(max_subtasks=None))
        self.stage: Any = None

    def begin(self, context: Any) -> Any:
        metadata = self.metadata["on_fit_task_begin"]
        return context.call_on_fit_task_begin(estimator=self.estimator, X=self.X, y=self.y, metadata=metadata)

    def end(self, context: Any, attributes: Any = None) -> bool:
        """`attributes` make a copy of the estimator ready to predict."""
        return context.call_on_fit_task_end(
            estimator=self.estimator,
            X=self.X,
            y=self.y,
            metadata=self.metadata["on_fit_task_end"],
            reconstruction_attributes=attributes,
        )

    def on_stage_begin(self, name: str) -> None:
        self.stage = self.begin(self.root.subcontext(name, max_subtasks=None))

    def on_iterations(self) -> bool:
        return self.end(self.begin((self.stage or self.root).subcontext("iterations")))

    def on_stage_end(self, result: Fit | None) -> bool:
        def attributes() -> dict[str, Any]:
            snapshot = copy.copy(self.estimator)
            snapshot._keep(result)
            return vars(snapshot)

        stage, self.stage = self.stage, None
        return self.end(stage, attributes if result and self.has_models else None)


@contextlib.contextmanager
def calling_back(
    estimator: Any, method: str, X: Any, y: Any, sample_weight: Any, params: dict[str, Any]
) -> Iterator[Callbacks | None]:
    """The listener for one call of `method`, or None if the estimator has no callbacks."""
    raise_for_params(params, estimator, method)
    if not (params or hasattr(estimator, "_skl_callbacks")):
        yield None
        return
    if get_config()["enable_metadata_routing"]:
        weights = {} if sample_weight is None else {"sample_weight": sample_weight}
        metadata = process_routing(estimator, method, **weights, **params)["callback"]
    else:
        metadata = estimator._get_manual_callback_params(sample_weight)
    with callback_management_context(estimator):
        callbacks = Callbacks(estimator, X, y, metadata, has_models=method == "fit")
        yield callbacks
        callbacks.end(callbacks.root, attributes={})
