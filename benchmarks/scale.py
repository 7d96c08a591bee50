"""Many centres, default settings on large data, and rows streamed from a file."""

import functools
import re
import tempfile
import threading
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
from sklearn.datasets import make_friedman1
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline

import kernax
from benchmarks.after_fit import warm
from benchmarks.cases import CASES, Case
from benchmarks.contender import best_of_three, seconds
from benchmarks.data import is_available, load
from benchmarks.race import print_row
from benchmarks.wide_jobs import data


def fit_alone(model, read, *arguments):
    """The model, its cold time, its process's peak of memory that no file backs, and its test error."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_fit, model, read, *arguments).result()


def _fit(model, read, *arguments):
    (X, y, X_test, y_test), sizes, is_over = read(*arguments), [], threading.Event()

    def watch():
        while not is_over.wait(0.05):
            sizes.append(
                int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]) // 1024
            )

    threading.Thread(target=watch, daemon=True).start()
    elapsed = seconds(lambda: model.fit(X, y))
    is_over.set()
    predictions = model.predict(X_test)
    error = (
        np.mean(predictions != y_test)
        if hasattr(model, "classes_")
        else np.mean((predictions - y_test) ** 2) ** 0.5
    )
    return model, elapsed, max(sizes), error


STEPPED = {
    "covtype": (kernax.KernelClassifier, CASES["sgd-covtype"]),
    "flights": (kernax.KernelRegressor, Case("flights", "SVR", {"C": 1, "gamma": 1 / 11})),
    "synthetic": (kernax.KernelClassifier, Case("", "SVC", {"C": 1, "gamma": 1 / 20})),
}


def centres(folder, names=tuple(STEPPED), counts=(2048, 4096, 8192, 16384, 32768)):
    """Stochastic steps, set-up included and compiling left out, in products of the rows and the centres."""
    print("\n| Data | Centres | Fit (s) | Products | Epochs | Gap | Score |\n|---|--:|--:|--:|--:|--:|--:|")
    for name in names:
        kind, case = STEPPED[name]
        if case.data and not is_available(case.data, folder):
            continue
        X, y, *test = load(case, folder) if case.data else data(200_000)
        some = X[:55000].astype(np.float32)
        multiply = functools.partial(
            kernax.matvec, kernax.kernels.RBF(0.1), some, some[:4608], some[:4608, 0]
        )
        entry = best_of_three(lambda multiply=multiply: multiply().block_until_ready()) / (len(some) * 4608)
        for count in counts:
            settings = case.parameters | {"solver": "sgd", "n_centers": count, "random_state": 0}
            model, elapsed = warm(functools.partial(kind(**settings).fit, X, y))
            products, score = elapsed / (entry * len(X) * count), model.score(*test)
            print_row(
                name,
                count,
                f"{elapsed:.1f}",
                f"{products:.0f}",
                model.n_iter_,
                f"{model.gap_:.4f}",
                f"{score:.4f}",
            )


def defaults(folder):
    """`n_centers="auto"` beside the exact SVM."""
    print("\n| Data | Model | Fit (s) | Centres | Decided by | Test error |\n|---|---|--:|--:|---|--:|")
    flights = Case("flights", "SVR", {"C": 1, "gamma": 1 / 11})
    for case in CASES["kin40k"], CASES["protein"], flights, CASES["sgd-covtype"]:
        if not is_available(case.data, folder):
            continue
        kinds = (
            (kernax.KernelRegressor, kernax.SVR)
            if case.is_regression
            else (kernax.KernelClassifier, kernax.SVC)
        )
        shared = {name: case.parameters[name] for name in ("C", "gamma")}
        for model in [kind(**shared) for kind in kinds[: 1 if case is flights else 2]]:
            model.set_params(**{"random_state": 0} if hasattr(model, "n_centers") else {})
            model, elapsed, _, error = fit_alone(model, load, case, folder)
            count, limit = np.count_nonzero(model.dual_coef_), getattr(model, "centers_limit_", "")
            print_row(case.data, type(model).__name__, f"{elapsed:.0f}", count, limit, f"{error:.4f}")


def time_limits(folder):
    """How closely `max_time` holds on 300,000 rows, in a new process."""
    if not is_available("covtype", folder):
        return
    two_classes = CASES["sgd-covtype"]._replace(rows=300_000)
    shared = {"gamma": 0.25, "random_state": 0}
    jobs = [
        (kernax.KernelClassifier(C=10, **shared), two_classes, (10, 42, 120)),
        (kernax.KernelClassifier(C=10, n_centers=16384, **shared), two_classes, (20,)),
        (kernax.SVC(C=10, **shared), two_classes, (10,)),
        (kernax.SVC(C=10, **shared), two_classes._replace(positive=None), (20,)),
        (kernax.KernelRidge(kernel="rbf", **shared), two_classes._replace(estimator="KernelRidge"), (20,)),
    ]
    print("\n| Model | Limit (s) | Fit (s) | Ended with | Test error |\n|---|--:|--:|---|--:|")
    for model, case, limits in jobs:
        for limit in limits:
            fitted, elapsed, _, error = fit_alone(model.set_params(max_time=limit), load, case, folder)
            print_row(type(model).__name__, limit, f"{elapsed:.1f}", fitted.plan_.title, f"{error:.4f}")


def _from_file(path, n_rows):
    X, y = np.load(f"{path}/X.npy", mmap_mode="r"), np.load(f"{path}/y.npy")
    return X[:n_rows], y[:n_rows], X[-20000:], y[-20000:]


def memmap(folder):
    print("\n| Rows | Fit (s) | Epochs | Peak (MB) | Test error |\n|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as path:
        X, y = make_friedman1(10_020_000, 28, noise=1, random_state=0)
        np.save(f"{path}/X.npy", (X.astype(np.float32) - 0.5) * 12**0.5)
        np.save(f"{path}/y.npy", y > np.median(y))
        del X
        for n_rows in 10**6, 10**7:
            model = kernax.KernelClassifier(gamma=1 / 28, n_centers=1024, random_state=0)
            model, elapsed, megabytes, error = fit_alone(model, _from_file, path, n_rows)
            print_row(n_rows, f"{elapsed:.1f}", model.n_iter_, megabytes, f"{error:.4f}")


def _in_float32(case, folder):
    return [part.astype(np.float32) for part in load(case, folder)]


def falkon(folder):
    if not is_available("flights", folder):
        return
    print("\n| Ridge on flights, 4,096 centres | Fit (s) | Peak (MB) | Test RMSE |\n|---|--:|--:|--:|")
    models = {
        "kernax": kernax.KernelRidge(
            kernel="rbf", gamma=1 / 11, n_centers=4096, fit_intercept=True, random_state=0
        ),
        "Nystroem + Ridge, float32": make_pipeline(
            Nystroem(gamma=1 / 11, n_components=4096, random_state=0), Ridge(copy_X=False)
        ),
    }
    for name, model in models.items():
        _, elapsed, megabytes, error = fit_alone(model, _in_float32, Case("flights", "SVR", {}), folder)
        print_row(name, f"{elapsed:.1f}", megabytes, f"{error:.4f}")


PROBES = {
    "centres": centres,
    "defaults": defaults,
    "memmap": memmap,
    "falkon": falkon,
    "time-limits": time_limits,
}
