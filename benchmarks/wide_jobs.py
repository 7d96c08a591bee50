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
from sklearn.linear_model import LogisticRegression, SGDClassifier, SGDRegressor
from sklearn.metrics.pairwise import laplacian_kernel, rbf_kernel
from sklearn.pipeline import make_pipeline

from benchmarks.peers import SVMS

warnings.simplefilter("ignore", FutureWarning)
ALL, MODEST, D = (200, 5000, 50000), (200, 5000), 20


class Job(NamedTuple):
    prepare: Callable
    sizes: tuple[int, ...] = ALL
    peers: tuple[str, ...] = SVMS
    baseline: str = ""
    """What stands in for a peer, where no library does this job."""
    peers_task: tuple | None = None
    """Jobs with the same one share a timing of the peers."""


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


def sparse_data(size, n_classes=2):
    """Like text: 60 words in a row, drawn from 50,000 by Zipf's law."""
    random = np.random.default_rng(7)
    words = (random.zipf(1.2, (size + 2000, 60)) % 50000).astype(np.int32)
    X = sparse.csr_matrix((np.full(words.size, 0.1), words.ravel(), 60 * np.arange(len(words) + 1)))
    X.sum_duplicates()
    signal = X @ random.normal(size=X.shape[1])
    y = np.digitize(signal, np.quantile(signal, np.arange(1, n_classes) / n_classes))
    return X[:size], y[:size], X[size:], y[size:]


def wide_sparse(library, size, folder):
    (X, y, *test), model = sparse_data(size), build(library, "SVC", gamma=0.5)
    return lambda: model.fit(X, y), lambda model: model.score(*test)


def on_centres(loss, peer, n_classes=2):
    """Stochastic steps on 1,000 centres, beside the linear model `peer(size)` on Nyström's features."""

    def prepare(library, size, folder):
        X, y, *test = data(size, n_classes)
        count = min(size, 1000)
        model = make_pipeline(Nystroem(gamma=1 / D, n_components=count, random_state=0), peer(size))
        if library == "kernax":
            kind = "KernelClassifier" if n_classes else "KernelRegressor"
            model = build(library, kind, loss=loss, gamma=1 / D, n_centers=count, random_state=0)
        return lambda: model.fit(X, y), lambda model: model.score(*test)

    return Job(prepare, peers=("sklearn",))


def by_steps(kind, loss, **options):
    return lambda size: kind(loss, alpha=1 / size, random_state=0, **options)


def by_lbfgs(size):
    return LogisticRegression(max_iter=1000)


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
    return run(sys.executable, "-c", f"from {'kernax' if library == 'kernax' else 'sklearn.svm'} import SVC")


def like_svm(kind, n_classes=2, is_same_model=False, sizes=ALL, **options):
    """`kind` beside the peers' default SVM, which is only a yardstick unless it is the same model."""
    peer = "SVC" if n_classes else "SVR"
    baseline = "" if is_same_model else f"RBF {peer}"
    return Job(fitting(peer, n_classes, ours=(kind, options)), sizes, SVMS, baseline, (peer, n_classes))


classifier = functools.partial(like_svm, "KernelClassifier", random_state=0)
regressor = functools.partial(like_svm, "KernelRegressor", 0, random_state=0)
JOBS = {
    "svc": like_svm("SVC", is_same_model=True),
    "svc-weights": Job(fitting("SVC", weighted=True, gamma=1 / D)),
    "svc-probability": Job(fitting("SVC", 3, probability=True)),
    "svc-100-classes": Job(fitting("SVC", 100), (5000, 50000)),
    "svc-linear": Job(fitting("SVC", kernel="linear")),
    "svc-poly": Job(fitting("SVC", kernel="poly")),
    "svc-sigmoid": Job(fitting("SVC", kernel="sigmoid", gamma=0.01)),
    "svc-laplacian": Job(other_kernel("laplacian", laplacian_kernel), MODEST, ("sklearn",)),
    "svc-precomputed": Job(other_kernel("precomputed", rbf_kernel), MODEST, ("sklearn",)),
    **{
        f"svc-{name}": like_svm("SVC", kernel=name) for name in ("matern", "exponential", "bspline", "cosine")
    },
    "svc-sparse": Job(wide_sparse),
    "nu-svc": Job(fitting("NuSVC", nu=0.3)),
    "svr": like_svm("SVR", 0, is_same_model=True),
    "nu-svr": Job(fitting("NuSVR", 0)),
    "one-class": Job(fitting("OneClassSVM", nu=0.1), peers=("sklearn",)),
    "ridge": Job(fitting("KernelRidge", 0, kernel="rbf"), MODEST, ("sklearn",)),
    "ridge-1000-targets": Job(fitting("KernelRidge", 0, 1000, kernel="rbf"), MODEST, ("sklearn",)),
    "hinge": classifier(is_same_model=True),
    "hinge-10-classes": classifier(10),
    **{loss: classifier(loss=loss) for loss in ("squared_hinge", "huberized_hinge", "logistic")},
    "epsilon_insensitive": regressor(is_same_model=True),
    **{loss: regressor(loss=loss) for loss in ("absolute", "huber", "quantile", "squared")},
    "sgd-hinge-all-rows": classifier(is_same_model=True, sizes=MODEST, n_centers="all"),
    "sgd-hinge": on_centres("hinge", by_steps(SGDClassifier, "hinge")),
    "sgd-epsilon_insensitive": on_centres(
        "epsilon_insensitive", by_steps(SGDRegressor, "epsilon_insensitive"), 0
    ),
    "sgd-huber": on_centres("huber", by_steps(SGDRegressor, "huber", epsilon=1.0), 0),
    "sgd-logistic": on_centres("logistic", by_lbfgs),
    "sgd-softmax": on_centres("logistic", by_lbfgs, 10),
    "fit": Job(core(with_gradient=False)),
    "gradient": Job(core(with_gradient=True), baseline="one fit of SVC"),
    "predict-1": Job(predicting(1), MODEST),
    "predict-1000000": Job(predicting(10**6), MODEST),
    "grid-search": Job(searching(is_grid=True)),
    "cross-val-score": Job(searching(is_grid=False)),
    "save-load": Job(saving, MODEST, ("sklearn",), "pickle"),
    "read": Job(reading, ALL, ("sklearn",), "load_svmlight_file"),
    "command": Job(command_line, ALL, ("sklearn",), "svm-train"),
    "import": Job(importing, (200,), ("sklearn",), "sklearn.svm"),
}
