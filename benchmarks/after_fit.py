"""Error bars and several labels."""

import numpy as np
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from sklearn.multiclass import OneVsRestClassifier

import kernax
from benchmarks.cases import Case
from benchmarks.data import is_available, load
from benchmarks.race import print_row
from benchmarks.wide_jobs import data
from kernax._runtime.progress import work_clock


def warm(action):
    """The result, and the seconds that were not spent on compiling."""
    began = work_clock()
    return action(), work_clock() - began


def error_bars(folder):
    print("\n| Data | kernax (s) | scikit-learn (s) | Largest difference | Covered, RBF | Mahalanobis |")
    print("|---|--:|--:|--:|--:|--:|")
    for name in "kin40k", "california":
        if is_available(name, folder):
            print_row(name, *_error_bars(*load(Case(name, "SVR", {}, rows=10000), folder)))


def _error_bars(X, y, X_test, y_test):
    ridge, new = kernax.KernelRidge(0.05, kernel="rbf", gamma=0.125), X_test[:2000]
    (_, ours), our_time = warm(lambda: ridge.fit(X, y).predict(new, return_std=True))
    process = GaussianProcessRegressor(kernels.RBF(2.0), alpha=0.05, optimizer=None)
    (_, spread), their_time = warm(lambda: process.fit(X, y).predict(new, return_std=True))
    theirs = np.sqrt(y @ process.alpha_ / len(y) * (spread**2 + 0.05))
    covered = [f"{_coverage(kernel, X, y, X_test, y_test):.1%}" for kernel in ("rbf", "mahalanobis")]
    return f"{our_time:.1f}", f"{their_time:.1f}", f"{np.abs(ours / theirs - 1).max():.0e}", *covered


def _coverage(kernel, X, y, X_test, y_test):
    """The share of test rows in the nominal 90% interval, after tuning."""
    tuned = kernax.GradientSearchCV(kernax.KernelRidge(kernel=kernel)).fit(X, y)
    mean, std = tuned.predict(X_test, return_std=True)
    return np.mean(np.abs(y_test - mean) < 1.645 * std)


def labels(folder):
    X, y, X_test, y_test = data(20000, 0, 20)
    print("\n| 20 labels on 20,000 rows | Fit (s) | Labels right |\n|---|--:|--:|")
    for model in kernax.KernelClassifier(random_state=0), OneVsRestClassifier(kernax.SVC()):
        _, elapsed = warm(lambda model=model: model.fit(X, y > 0.5))
        print_row(
            type(model).__name__, f"{elapsed:.1f}", f"{np.mean(model.predict(X_test) == (y_test > 0.5)):.4f}"
        )


PROBES = {"error-bars": error_bars, "labels": labels}
