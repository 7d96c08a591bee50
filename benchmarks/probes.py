"""Measurements that have no peer to race."""

import functools
import itertools

import jax
import numpy as np
from sklearn import svm

import kernax
from benchmarks.cases import CASES, Case
from benchmarks.contender import best_of_three, rbf_product, seconds
from benchmarks.data import is_available, load
from benchmarks.race import print_row

SMALL_SIZES = (200, 500, 1000, 2000)


def matvec(folder):
    """The RBF product against the machine's own rate for float32 matrix products."""
    rng = np.random.default_rng(0)
    square, multiply = jax.device_put(rng.standard_normal((4096, 4096), np.float32)), jax.jit(lambda A: A @ A)
    peak = 2 * 4096**3 / best_of_three(lambda: multiply(square).block_until_ready())
    print(f"\nfloat32 matrix product: {peak / 1e9:.0f} GFLOP/s\n")
    print("| Rows | Features | Entries/s | Share of that rate |\n|--:|--:|--:|--:|")
    for n, d in (50000, 8), (50000, 54), (20000, 784):
        X, kernel = rng.standard_normal((n, d), np.float32), kernax.kernels.RBF(1 / d)
        rate = n**2 / best_of_three(
            lambda X=X, kernel=kernel: kernax.matvec(kernel, X, X, X[:, 0]).block_until_ready()
        )
        print(f"| {n} | {d} | {rate:.2e} | {2 * d * rate / peak:.0%} |", flush=True)


def small(folder):
    """Warm fits of a few rows beside scikit-learn's, in milliseconds. They take turns, to share any noise."""
    print("\n| Data |", " | ".join(f"{size:,} rows" for size in SMALL_SIZES), "|\n|---|--:|--:|--:|--:|")
    for name in "magic", "california", "pendigits", "letter":
        if not is_available(name, folder):
            continue
        cells = []
        for size in SMALL_SIZES:
            case = CASES[name]._replace(rows=size)
            X, y, _, _ = load(case, folder)
            models = [getattr(library, case.estimator)(**case.parameters) for library in (kernax, svm)]
            times = [[seconds(functools.partial(model.fit, X, y)) for model in models] for _ in range(20)]
            cells.append("{:.1f} against {:.1f}".format(*1000 * np.min(times, axis=0)))
        print_row(name, *cells)


def objective(loss, centers, coef, intercept, X, y, C, gamma):
    with jax.enable_x64(True):
        risk = float(loss.value(y, rbf_product(X, centers, coef, gamma) + intercept).sum())
    return coef @ rbf_product(centers, centers, coef, gamma) / 2 + C * risk


def optimality(folder):
    """How far stochastic steps alone end from the optimum, with every row a centre."""
    print("\n| Data | Rows | Loss | Fits | Converged | Worst excess | Most epochs | Slowest fit (s) |")
    print("|---|--:|---|--:|--:|--:|--:|--:|")
    regressions = itertools.product(
        [("california", 2000), ("kin40k", 4000)], ["epsilon_insensitive", "huber"]
    )
    for (data, rows), loss in [(("magic", 3000), "hinge"), *regressions]:
        if not is_available(data, folder):
            continue
        X, y, _, _ = load(Case(data, "SVC" if loss == "hinge" else "SVR", {}, rows=rows), folder)
        y, gamma, records = 2 * y - 1 if loss == "hinge" else y, 1 / X.shape[1], []
        for C in (0.01, 0.1, 1, 10, 100):
            best = _optimum(loss, X, y, C, gamma)
            for unit in [1] if loss == "hinge" else [1, 1e-4, 1e4]:
                shared = {
                    "C": C * unit if loss == "epsilon_insensitive" else C,
                    "solver": "sgd",
                    "random_state": 0,
                }
                model = (
                    kernax.KernelClassifier(**shared)
                    if loss == "hinge"
                    else kernax.KernelRegressor(loss, epsilon=0.1 * unit, delta=unit, **shared)
                )
                time = seconds(
                    lambda model=model, X=X, y=y * unit, gamma=gamma: model.set_params(gamma=gamma).fit(X, y)
                )
                reached = objective(
                    model.loss_,
                    model.centers_,
                    model.dual_coef_,
                    model.intercept_,
                    X,
                    y * unit,
                    model.C,
                    gamma,
                )
                records.append((model.converged_, reached / unit**2 / best - 1, model.n_iter_, time))
        converged, excess, epochs, times = zip(*records, strict=True)
        worst, slowest = f"{max(excess):.2%}", f"{max(times):.2f}"
        print_row(data, rows, loss, len(records), sum(converged), worst, max(epochs), slowest)


def _optimum(loss, X, y, C, gamma):
    if loss == "huber":  # LIBSVM has no such model
        return kernax.KernelRegressor(loss, C=C, gamma=gamma, solver="exact", tol=1e-6).fit(X, y).objective_
    is_hinge = loss == "hinge"
    model = (svm.SVC if is_hinge else svm.SVR)(C=C, gamma=gamma).fit(X, y)
    measure = kernax.losses.Hinge() if is_hinge else kernax.losses.EpsilonInsensitive(0.1)
    return objective(measure, model.support_vectors_, model.dual_coef_[0], model.intercept_, X, y, C, gamma)


PROBES = {"matvec": matvec, "small": small, "optimality": optimality}
