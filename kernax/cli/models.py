"""From options and files to estimators, and back."""

import os
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.base import is_classifier

import kernax
from kernax._runtime.checks import warn
from kernax._runtime.machine import budget_in_bytes, require_memory
from kernax.io.data import Data
from kernax.io.libsvm_model import TYPES, libsvm_objection, read_libsvm_model, write_libsvm_model

KERNEL_NAMES = ("linear", "poly", "rbf", "sigmoid", "precomputed")
# As in svm-train, these are passed over by a model that has no use for them.
LIBSVM_OPTIONS = ("degree", "coef0", "C", "nu", "epsilon", "cache_size", "tol", "shrinking")
OWN_OPTIONS = (
    "loss",
    "alpha",
    "solver",
    "n_centers",
    "max_centers",
    "multi_class",
    "delta",
    "quantile",
    "max_iter",
    "max_time",
    "checkpoint",
    "memory_budget",
    "device",
)


def build_estimator(options: Namespace, data: Data) -> Any:
    is_regression = options.type in (3, 4)
    if options.alpha is not None:
        estimator = kernax.KernelRidge()
    elif options.loss or options.solver or options.n_centers or options.max_centers:
        if options.type not in (None, 0, 3):
            raise ValueError(
                f"-s {options.type} has the exact solver only. Leave out --loss, --solver and --centers."
            )
        has_classes = options.loss in kernax.KernelClassifier._LOSSES if options.loss else not is_regression
        estimator = kernax.KernelClassifier() if has_classes else kernax.KernelRegressor()
    else:
        estimator = list(TYPES.values())[options.type or 0]()
    own = estimator.get_params()
    given = {name: value for name, value in vars(options).items() if value is not None}
    for name in OWN_OPTIONS:
        if name in given and name not in own:
            flag = name.replace("n_centers", "centers").replace("_", "-")
            raise ValueError(
                f"--{flag} does not apply to {type(estimator).__name__}. See kernax train --help."
            )
    chosen = {name: given[name] for name in LIBSVM_OPTIONS + OWN_OPTIONS if name in given} | {
        "kernel": options.kernel or KERNEL_NAMES[options.kernel_number],
        "gamma": options.gamma or 1 / data.by_index.indices.max(initial=1),
        "shrinking": options.shrinking != 0,
        "probability": bool(options.probability),
        "random_state": options.seed,
        "verbose": False if options.quiet else None,
    }
    if is_classifier(estimator):
        if len(fractions := data.y[(data.y % 1 > 0) | (np.abs(data.y) >= 2**31)]):
            raise ValueError(
                f"{options.data} has the label {fractions[0]:g}, but classes are whole numbers. "
                "For regression, use -s 3."
            )
        for label in sorted(dict(options.weights).keys() - set(data.y)):
            warn(f"the class {label:g} given to -w is not in {options.data}")
        if options.type != 1:
            chosen["class_weight"] = {
                label: weight for label, weight in options.weights if label in data.y
            } or None
    if options.probability and not (type(estimator) in TYPES.values() or options.loss == "logistic"):
        raise ValueError("-b 1 needs an SVM, or --loss logistic.")
    return estimator.set_params(**{name: value for name, value in chosen.items() if name in own})


def training_rows(estimator: Any, data: Data, path: str) -> tuple[Any, np.ndarray]:
    """X, and the index in the file of each of its columns."""
    if estimator.kernel != "precomputed":
        return data.columns(), data.own_indices
    serials = data.columns(np.zeros(1, int)).toarray()[:, 0]
    if len(
        wrong := np.flatnonzero(
            (serials < 1) | (serials % 1 > 0) | (serials > data.by_index.indices.max(initial=0))
        )
    ):
        raise ValueError(
            f"{path}, row {wrong[0] + 1}: a precomputed row needs 0:N, where N is its own column's index."
        )
    return kernel_values(data, serials.astype(int)), serials.astype(int)


def kernel_values(data: Data, indices: np.ndarray) -> np.ndarray:
    job = "This precomputed kernel"
    require_memory(8 * len(data.y) * len(indices), budget_in_bytes(None), job, "use fewer rows")
    return data.columns(indices).toarray()


def require_writable(path: str, *inputs: str) -> None:
    """Find out before the work, not after it."""
    if os.path.isdir(path) or not Path(path).resolve().parent.is_dir():
        raise ValueError(f"Cannot write {path}: it is a folder, or its folder does not exist.")
    if any(os.path.isfile(path) and os.path.samefile(path, other) for other in inputs):
        raise ValueError(f"{path} is also an input, and would be overwritten. Choose another name.")


def write_model(estimator: Any, path: str, file_format: str | None) -> None:
    objection = libsvm_objection(estimator)
    if objection and file_format == "libsvm":
        warn(f"{objection}, so {path} is in kernax's format")
    (kernax.save if objection or file_format == "kernax" else write_libsvm_model)(estimator, path)


def read_model(path: str) -> Any:
    with open(path, "rb") as file:
        model = kernax.load(path) if file.read(2) == b"PK" else read_libsvm_model(path)
    model = getattr(model, "best_estimator_", model)
    if not hasattr(model, "predict"):
        raise ValueError(
            f"{path} holds a {type(model).__name__}, not an estimator. Open it with kernax.load."
        )
    return model
