"""One library on one case, in a process of its own. It prints its measurements as JSON."""

import importlib
import json
import re
import resource
import signal
import sys
import time
from pathlib import Path

import numpy as np
from scipy import sparse
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import SGDClassifier
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.pipeline import make_pipeline

from benchmarks.cases import CASES
from benchmarks.data import load


def build(library, case, n_rows):
    parameters = case.parameters
    if library == "kernax":
        return getattr(importlib.import_module("kernax"), case.estimator)(**parameters)
    if case.estimator == "KernelClassifier":
        return make_pipeline(
            Nystroem(gamma=parameters["gamma"], n_components=parameters["n_centers"], random_state=0),
            SGDClassifier(alpha=1 / (parameters["C"] * n_rows), random_state=0),
        )
    if case.estimator == "KernelRidge":
        return importlib.import_module("sklearn.kernel_ridge").KernelRidge(**parameters)
    return getattr(importlib.import_module(f"{library}.svm"), case.estimator)(cache_size=4096, **parameters)


def seconds(action):
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def best_of_three(action):
    """Fewer than three once they have taken five seconds."""
    times = [seconds(action)]
    while len(times) < 3 and sum(times) < 5:
        times.append(seconds(action))
    return min(times)


def peak_megabytes():
    if sys.platform == "linux":  # there, getrusage would include the peak of the parent process
        return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def rbf_product(X, Z, coef, gamma):
    """In float64, and without kernax, so that every library is judged by the same ruler."""
    X, Z = X.astype(float), Z.astype(float)
    return np.concatenate([rbf_kernel(X[i : i + 1000], Z, gamma) @ coef for i in range(0, X.shape[0], 1000)])


def accuracy(case, model, X, y, X_test, y_test):
    found, gamma = {"test_score": model.score(X_test, y_test)}, case.parameters["gamma"]
    if case.estimator == "KernelRidge":
        return found | {"predictions": model.predict(X_test).tolist()}
    if case.estimator == "KernelClassifier":
        if hasattr(model, "centers_"):
            scores = rbf_product(X, model.centers_, model.dual_coef_, gamma) + model.intercept_
            norm = model.dual_coef_ @ rbf_product(model.centers_, model.centers_, model.dual_coef_, gamma)
        else:
            scores = np.concatenate([model.decision_function(part) for part in np.array_split(X, 20)])
            norm = np.sum(model[-1].coef_.astype(float) ** 2)
        hinge = np.maximum(1 - (2 * y - 1) * scores, 0).sum()
        return found | {"objective": float(norm / 2 + case.parameters["C"] * hinge)}
    coef = sparse.csr_array(model.dual_coef_).toarray().astype(float)
    if len(coef) == 1:
        a, rows = coef[0], X[model.support_]
        linear = y[model.support_] @ a - model.epsilon * abs(a).sum() if case.is_regression else abs(a).sum()
        found["dual_objective"] = linear - a @ rbf_product(rows, rows, a, gamma) / 2
    return found | {"n_support": len(model.support_)}


def measure(name, library, dtype, limit, folder, is_cold_only, changes):
    case = CASES[name]._replace(**changes)
    X, y, X_test, y_test = load(case, folder)
    inputs, test_inputs = X.astype(dtype, copy=False), X_test.astype(dtype, copy=False)
    model = build(library, case, len(y))
    signal.setitimer(signal.ITIMER_REAL, limit)  # its default action ends the process
    cold = seconds(lambda: model.fit(inputs, y))
    signal.setitimer(signal.ITIMER_REAL, 0)
    if is_cold_only:
        return {"cold": cold, "test_score": model.score(test_inputs, y_test)}
    megabytes = peak_megabytes()
    # A peer compiles nothing, so a long first fit is as good as a warm one.
    warm = best_of_three(lambda: model.fit(inputs, y)) if library == "kernax" or cold < 10 else cold
    model.predict(test_inputs)
    predict = best_of_three(lambda: model.predict(test_inputs))
    timings = {"cold": cold, "warm": warm, "predict": predict, "megabytes": megabytes}
    return (
        timings
        | {"converged": getattr(model, "converged_", None)}
        | accuracy(case, model, X, y, test_inputs, y_test)
    )


if __name__ == "__main__":
    print(json.dumps(measure(*json.loads(sys.argv[1])), default=float))
