"""The jobs of the wide sweep. Each prepares an action to time, and a judge of that action's result."""

import functools
import importlib
import pickle
import subprocess
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import sparse
from sklearn import datasets, kernel_ridge, model_selection
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import LogisticRegression
from sklearn.metrics.pairwise import laplacian_kernel, rbf_kernel
from sklearn.pipeline import make_pipeline

warnings.simplefilter("ignore", FutureWarning)
ALL, MODEST, SVMS, D = (200, 5000, 50000), (200, 5000), ("sklearnex", "sklearn"), 20


class Job(NamedTuple):
    prepare: Callable
    sizes: tuple[int, ...] = ALL
    peers: tuple[str, ...] = SVMS
    baseline: str = ""
    """What stands in for a peer, where no library does this job."""


def data(size, n_classes=2, n_targets=1):
    """Training and test rows. No classes means regression."""
    if n_classes:
        X, y = datasets.make_classification(
            size + 2000, D, n_informative=12, n_classes=n_classes, class_sep=1.3, random_state=7
        )
    else:
        random = np.random.default_rng(7)
        X = random.normal(size=(size + 2000, D))
        y = np.tanh(X[:, :6] @ random.normal(size=(6, 8)) / 2) @ random.normal(size=(8, n_targets))
        y = np.squeeze(y / y.std(0) + 0.2 * random.normal(size=y.shape))
    X = (X / X.std(0)).astype(np.float32)
    return X[:size], y[:size], X[size:], y[size:]


def build(library, name, **options):
    if library == "kernax":
        return getattr(importlib.import_module("kernax"), name)(**options)
    if name == "KernelRidge":
        return kernel_ridge.KernelRidge(**options)
    return getattr(importlib.import_module(f"{library}.svm"), name)(cache_size=2000, **options)


def fitting(name, n_classes=2, n_targets=1, weighted=False, ours=None, **options):
    """`ours` is kernax's class and further options, where they are not the peer's."""

    def prepare(library, size, folder):
        X, y, *test = data(size, n_classes, n_targets)
        kind, extra = ours if ours and library == "kernax" else (name, {})
        model = build(library, kind, **options, **extra)
        weights = 1.0 + np.arange(size) % 3 if weighted else None
        if name == "OneClassSVM":
            return lambda: model.fit(X), lambda model: np.mean(model.predict(test[0]) < 0)
        X = X.astype(float) if name == "KernelRidge" else X
        return lambda: model.fit(X, y, sample_weight=weights), lambda model: model.score(*test)

    return prepare


def other_kernel(name, function):
    """The peer is given the matrix, and its time includes making that."""

    def prepare(library, size, folder):
        X, y, X_test, y_test = data(size)
        if library == "kernax" and name != "precomputed":
            return lambda: build(library, "SVC", kernel=name, gamma=1 / D).fit(X, y), lambda m: m.score(
                X_test, y_test
            )
        model = build(library, "SVC", kernel="precomputed")
        return lambda: model.fit(function(X), y), lambda model: model.score(function(X_test, X), y_test)

    return prepare


def wide_sparse(library, size, folder):
    random = np.random.default_rng(7)
    words = (random.zipf(1.2, (size + 2000, 60)) % 50000).astype(np.int32)
    X = sparse.csr_matrix((np.full(words.size, 0.1), words.ravel(), 60 * np.arange(len(words) + 1)))
    X.sum_duplicates()
    signal = X @ random.normal(size=X.shape[1])
    y, model = signal > np.median(signal), build(library, "SVC", gamma=0.5)
    return lambda: model.fit(X[:size], y[:size]), lambda model: model.score(X[size:], y[size:])


def logistic(n_classes):
    def prepare(library, size, folder):
        X, y, *test = data(size, n_classes)
        count = min(size, 1000)
        model = make_pipeline(
            Nystroem(gamma=1 / D, n_components=count, random_state=0), LogisticRegression(max_iter=1000)
        )
        if library == "kernax":
            model = build(
                library, "KernelClassifier", loss="logistic", gamma=1 / D, n_centers=count, random_state=0
            )
        return lambda: model.fit(X, y), lambda model: model.score(*test)

    return prepare


def core(with_gradient):
    def prepare(library, size, folder):
        if library != "kernax":
            return fitting("SVC", gamma=1 / D)(library, size, folder)
        import jax

        import kernax

        X, y, X_test, y_test = data(size)

        def fit(gamma):
            return kernax.fit(kernax.kernels.RBF(gamma), kernax.losses.Hinge(), X, 2 * y - 1, solver="exact")

        if with_gradient:
            return lambda: float(jax.grad(lambda gamma: fit(gamma)(X_test[:200]).var())(1 / D)), None
        return lambda: fit(1 / D), lambda model: np.mean((model(X_test) > 0) == y_test)

    return prepare


def predicting(n_rows):
    def prepare(library, size, folder):
        X, y, *_ = data(size, n_classes=0)
        model, rows = build(library, "SVR", epsilon=0).fit(X, y), np.resize(X, (n_rows, D))
        return lambda: model.predict(rows), np.mean

    return prepare


def searching(is_grid):
    def prepare(library, size, folder):
        (X, y, *_), model = data(size), build(library, "SVC")
        if is_grid:
            search = model_selection.GridSearchCV(model, {"C": [1, 10], "gamma": [0.02, 0.1]}, cv=3)
            return lambda: search.fit(X, y).best_score_, float
        return lambda: model_selection.cross_val_score(model, X, y), np.mean

    return prepare


def saving(library, size, folder):
    model, path = build(library, "SVC").fit(*data(size)[:2]), Path(folder, "model")
    if library == "kernax":
        kernax = importlib.import_module("kernax")
        return lambda: (kernax.save(model, path), kernax.load(path)), None
    return lambda: (path.write_bytes(pickle.dumps(model)), pickle.loads(path.read_bytes())), None


def data_file(size, folder):
    datasets.dump_svmlight_file(*data(size)[:2], path := f"{folder}/data", zero_based=False)
    return path


def reading(library, size, folder):
    read = (
        importlib.import_module("kernax.io").read_data if library == "kernax" else datasets.load_svmlight_file
    )
    return functools.partial(read, data_file(size, folder)), None


def run(*command):
    return lambda: subprocess.run(command, check=True), None


def command_line(library, size, folder):
    program = (
        [sys.executable, "-m", "kernax", "train"] if library == "kernax" else ["timeout", "60", "svm-train"]
    )
    return run(*program, "-q", data_file(size, folder), f"{folder}/model")


def importing(library, size, folder):
    return run(
        sys.executable, "-c", "from kernax import SVC" if library == "kernax" else "import jax, sklearn.svm"
    )


def any_loss(loss, solver, is_regression):
    """No peer has these models, so they stand beside the SVM."""
    kind, peer = ("KernelRegressor", "SVR") if is_regression else ("KernelClassifier", "SVC")
    prepare = fitting(
        peer, 0 if is_regression else 2, ours=(kind, {"loss": loss, "solver": solver, "random_state": 0})
    )
    is_svm = loss in ("hinge", "epsilon_insensitive")
    return Job(
        prepare,
        ALL if is_svm and solver == "sgd" else MODEST,
        baseline="" if is_svm else f"the peers' {peer}",
    )


OTHER_LOSSES = {
    "squared_hinge": False,
    "huberized_hinge": False,
    "logistic": False,
    "absolute": True,
    "huber": True,
    "quantile": True,
    "squared": True,
}
JOBS = {
    "svc": Job(fitting("SVC")),
    "svc-weights": Job(fitting("SVC", weighted=True, gamma=1 / D)),
    "svc-probability": Job(fitting("SVC", 3, probability=True), MODEST),
    "svc-100-classes": Job(fitting("SVC", 100), (5000, 50000)),
    "svc-linear": Job(fitting("SVC", kernel="linear"), MODEST),
    "svc-poly": Job(fitting("SVC", kernel="poly")),
    "svc-sigmoid": Job(fitting("SVC", kernel="sigmoid", gamma=0.01), MODEST),
    "svc-laplacian": Job(other_kernel("laplacian", laplacian_kernel), MODEST, ("sklearn",)),
    "svc-precomputed": Job(other_kernel("precomputed", rbf_kernel), MODEST, ("sklearn",)),
    **{
        f"svc-{name}": Job(fitting("SVC", ours=("SVC", {"kernel": name})), MODEST, baseline="the peers' RBF")
        for name in ("matern", "exponential", "bspline", "cosine")
    },
    "svc-sparse": Job(wide_sparse, MODEST),
    "nu-svc": Job(fitting("NuSVC", nu=0.3)),
    "svr": Job(fitting("SVR", 0)),
    "nu-svr": Job(fitting("NuSVR", 0), MODEST),
    "one-class": Job(fitting("OneClassSVM", nu=0.1), peers=("sklearn",)),
    "ridge": Job(fitting("KernelRidge", 0, kernel="rbf"), MODEST, ("sklearn",)),
    "ridge-1000-targets": Job(fitting("KernelRidge", 0, 1000, kernel="rbf"), MODEST, ("sklearn",)),
    "hinge": any_loss("hinge", "sgd", False),
    "hinge-10-classes": Job(
        fitting("SVC", 10, ours=("KernelClassifier", {"random_state": 0})), MODEST, baseline="the peers' SVC"
    ),
    "epsilon-insensitive": any_loss("epsilon_insensitive", "sgd", True),
    **{loss: any_loss(loss, "sgd", is_regression) for loss, is_regression in OTHER_LOSSES.items()},
    "logistic-exact": any_loss("logistic", "exact", False),
    "logistic-centres": Job(logistic(2), peers=("sklearn",)),
    "softmax-centres": Job(logistic(10), peers=("sklearn",)),
    "fit": Job(core(with_gradient=False)),
    "gradient": Job(core(with_gradient=True), baseline="one fit of the peers' SVC"),
    "predict-1": Job(predicting(1), MODEST),
    "predict-1000000": Job(predicting(10**6), MODEST),
    "grid-search": Job(searching(is_grid=True), MODEST),
    "cross-val-score": Job(searching(is_grid=False), MODEST),
    "save-load": Job(saving, MODEST, ("sklearn",), "pickle"),
    "read": Job(reading, ALL, ("sklearn",), "load_svmlight_file"),
    "command": Job(command_line, ALL, ("sklearn",), "svm-train"),
    "import": Job(importing, (200,), ("sklearn",), "jax and sklearn.svm"),
}
