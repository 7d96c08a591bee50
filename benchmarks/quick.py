"""One pass over each solver, cold and warm, on synthetic data. It needs no peers and no files.

A job's yardstick is its warm time in products: the time of one `kernax.matvec` of its rows against its
centres. That carries between machines far better than seconds do, so a job that takes over twice its usual
number is marked as slow.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

import kernax
from benchmarks.contender import best_of_three, seconds
from benchmarks.race import print_row
from benchmarks.wide_jobs import D, data, sparse_data
from kernax import SVC, SVR, KernelClassifier, KernelRegressor, KernelRidge, NuSVC

SLOW = 2


class Job(NamedTuple):
    fit: Callable
    """From X and y to a fitted estimator."""
    n_rows: int
    n_classes: int
    """0 for regression."""
    usual_products: float | None = None
    """None where a product says nothing of the work."""
    load: Callable = data


def long_rows(size, n_classes):
    X, y, X_test, y_test = data(size, n_classes)
    mixing = np.random.default_rng(0).standard_normal((D, 768), np.float32)
    return np.tanh(X @ mixing / 4), y, np.tanh(X_test @ mixing / 4), y_test


def in_batches(X, y):
    model = KernelClassifier(n_centers=1024, random_state=0)
    for rows in np.array_split(np.arange(len(y)), 20):
        model.partial_fit(X[rows], y[rows], classes=[0, 1])
    return model


def after_a_gradient_step(X, y):
    def error(gamma):
        model = kernax.fit(kernax.kernels.RBF(gamma), kernax.losses.EpsilonInsensitive(), X[1000:], y[1000:])
        return ((model(X[:1000]) - y[:1000]) ** 2).mean()

    return SVR(gamma=float(np.exp(-np.sign(jax.grad(error)(1 / D)) / 2) / D)).fit(X, y)


def by_steps(n_centers):
    return KernelClassifier(n_centers=n_centers, random_state=0).fit


JOBS = {
    "svc-200": Job(SVC().fit, 200, 2),
    "svc-4500": Job(SVC().fit, 4500, 2),
    "svc": Job(SVC(C=10).fit, 50000, 2, 12),
    "svc-10-classes": Job(SVC(C=10).fit, 20000, 10, 8),
    "svc-long-rows": Job(SVC(C=10).fit, 15000, 2, 4, long_rows),
    "svc-sparse": Job(SVC(gamma=0.5).fit, 10000, 2, None, sparse_data),
    "nu-svc": Job(NuSVC(nu=0.3).fit, 30000, 2, 5),
    "svr-4500": Job(SVR().fit, 4500, 0),
    "svr": Job(SVR().fit, 20000, 0, 10),
    "ridge-direct": Job(KernelRidge(0.1, kernel="rbf").fit, 2000, 0),
    "ridge-4500": Job(KernelRidge(0.1, kernel="rbf").fit, 4500, 0),
    "ridge-cg": Job(KernelRidge(0.1, kernel="rbf").fit, 15000, 0, 18),
    "ridge-centres": Job(KernelRidge(kernel="rbf", n_centers=2048, random_state=0).fit, 50000, 0, 85),
    "ridge-linear": Job(KernelRidge().fit, 200000, 0),
    "sgd-2048": Job(by_steps(2048), 100000, 2, 48),
    "sgd-8192": Job(by_steps(8192), 30000, 2, 194),
    "sgd-huber": Job(KernelRegressor("huber", n_centers=1024, random_state=0).fit, 100000, 0, 14),
    "partial-fit": Job(in_batches, 50000, 2, 228),
    "logistic": Job(KernelClassifier("logistic", solver="exact").fit, 9000, 2, 17),
    "joint-hinge": Job(KernelClassifier(solver="exact").fit, 9000, 10, 27),
    "gradient": Job(after_a_gradient_step, 9000, 0, 40),
}


def measure(name, is_cold_only):
    """This process's first fit and prediction, and then the same warm."""
    job, models = JOBS[name], []
    X, y, X_test, y_test = job.load(job.n_rows, job.n_classes)

    def fit_and_predict():
        models.append(job.fit(X, y))
        models[-1].predict(X_test)

    found = {"cold": seconds(fit_and_predict)}
    if is_cold_only:
        return found
    warm = (best_of_three if found["cold"] < 2 else seconds)(fit_and_predict)
    found |= {"warm": warm, "score": models[-1].score(X_test, y_test)}
    if job.usual_products:
        centers = X[: len(getattr(models[-1], "support_", models[-1].dual_coef_))]

        def multiply():
            kernax.matvec(kernax.kernels.RBF(1 / X.shape[1]), X, centers, centers[:, 0]).block_until_ready()

        multiply()
        found["products"] = found["warm"] / best_of_three(multiply)
    return found


def in_new_process(name, store, *flags):
    command = [sys.executable, "-m", "benchmarks.quick", "--measure", name, *flags]
    process = subprocess.run(
        command, env=os.environ | {"KERNAX_CACHE": store}, stdout=subprocess.PIPE, check=True
    )
    return json.loads(process.stdout)


def report(name):
    job = JOBS[name]
    with tempfile.TemporaryDirectory() as store:
        empty = in_new_process(name, store, "--cold-only")["cold"]
        n_programs = sum(path.is_file() for path in Path(store).rglob("*"))
        later = in_new_process(name, store)
    products = ""
    if job.usual_products:
        verdict = ", **slow**" if later["products"] > SLOW * job.usual_products else ""
        products = f"{later['products']:.0f} ({job.usual_products}){verdict}"
    times = (f"{time:.3g}" for time in (later["warm"], later["cold"], empty))
    print_row(name, f"{job.n_rows:,}", *times, n_programs, products, f"{later['score']:.4f}")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quick", description=__doc__)
    parser.add_argument("names", nargs="*", choices=JOBS, help="by default, all")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    parser.add_argument("--cold-only", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        print(json.dumps(measure(arguments.measure, arguments.cold_only), default=float))
        return
    print("| Job | Rows | Warm (s) | Cold (s) | Empty store (s) | Programs | Products (usual) | Score |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    for name in arguments.names or JOBS:
        report(name)


if __name__ == "__main__":
    main()
