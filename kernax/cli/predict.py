"""`kernax predict`."""

from argparse import Namespace
from typing import Any

import jax
import numpy as np
from scipy import sparse
from sklearn.base import is_regressor

from kernax._runtime.files import replacing
from kernax._runtime.hardware import Hardware
from kernax.cli.models import kernel_values, read_model, require_writable
from kernax.io.data import Data, read_data
from kernax.kernels import Linear


def run(options: Namespace) -> None:
    model, data = read_model(options.model), read_data(options.data)
    require_writable(options.output, options.data, options.model)
    X, notes = _rows_for(model, data), []
    model.set_params(device=options.device and Hardware.of(options.device).name)
    if options.probability and not any(
        hasattr(model, name) for name in ("predict_proba", "noise_scale_", "density_marks_")
    ):
        raise ValueError(f"{options.model} has no probabilities. Train it with -b 1.")
    if options.probability and not is_regressor(model):
        header, predictions, probabilities = _with_probabilities(model, X)
        rows = zip(predictions.tolist(), probabilities.tolist(), strict=True)
        table = [header, *([label, *(f"{p:g}" for p in row)] for label, row in rows)]
    else:
        predictions = model.predict(X)
        table = predictions.reshape(len(predictions), -1).tolist()
    with replacing(options.output, "w", encoding="utf-8", newline="\n") as file:
        file.writelines(
            " ".join(f"{cell:.17g}" if isinstance(cell, int | float) else cell for cell in row) + "\n"
            for row in table
        )

    if options.probability and is_regressor(model):
        notes += [
            "Prob. model for test data: target value = predicted value + z,",
            f"z: Laplace distribution e^(-|z|/sigma)/(2sigma),sigma={model.noise_scale_:g}",
        ]
    if not is_regressor(model):
        right = np.sum(predictions == data.y)
        notes.append(f"Accuracy = {100 * right / len(data.y):g}% ({right}/{len(data.y)}) (classification)")
    elif predictions.size == len(data.y):
        notes += [f"{score} (regression)" for score in regression_scores(data.y, predictions.ravel())]
    if not options.quiet:
        print("\n".join(notes))


def regression_scores(y: np.ndarray, predictions: np.ndarray) -> list[str]:
    correlation = np.corrcoef(y, predictions)[0, 1] if np.ptp(y) and np.ptp(predictions) else np.nan
    return [
        f"Mean squared error = {np.mean((y - predictions) ** 2):g}",
        f"Squared correlation coefficient = {correlation**2:g}",
    ]


def _with_probabilities(model: Any, X: Any) -> tuple[list, np.ndarray, np.ndarray]:
    """The output file's first line, the predictions, and their probabilities."""
    if hasattr(model, "density_marks_"):
        tenths = np.searchsorted(model.density_marks_, model.decision_function(X), "right")
        inside = np.clip(tenths / 10, 0.001, 0.999)
        return ["label", "normal", "outlier"], model.predict(X), np.column_stack([inside, 1 - inside])
    order = getattr(model, "label_order_", slice(None))
    labels, probabilities = model.classes_[order], model.predict_proba(X)[:, order]
    return ["labels", *labels.tolist()], labels[probabilities.argmax(1)], probabilities


def _rows_for(model: Any, data: Data) -> Any:
    """X in the model's columns. A feature that it has never seen is one that was zero in all its centres."""
    indices = getattr(model, "feature_indices_", np.arange(1, model.n_features_in_ + 1))
    vars(model).pop("feature_names_in_", None)
    if model.kernel == "precomputed":
        if (needed := indices[model.model_.centers].max(initial=0)) > data.by_index.indices.max(initial=0):
            raise ValueError(
                f"The model needs kernel values up to index {needed}, which the test file does not reach."
            )
        return kernel_values(data, indices)
    unseen = np.setdiff1d(data.by_index.indices, indices)
    if not len(unseen) or type(model.kernel_) is Linear:
        return data.columns(indices)
    model.n_features_in_ = len(indices) + len(unseen)
    centers = sparse.csr_array(model.model_.centers, copy=True)
    centers.resize(centers.shape[0], model.n_features_in_)
    # With a γ for each feature, one that was never seen gets none.
    model.kernel_ = jax.tree.map(
        lambda leaf: np.pad(leaf, (0, len(unseen))) if np.shape(leaf) == indices.shape else leaf,
        model.kernel_,
    )
    model.model_ = model.model_.replace(kernel=model.kernel_, centers=centers)
    return data.columns(np.concatenate([indices, unseen]))
