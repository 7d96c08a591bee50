"""One library on one GPU job. It prints its measurements as JSON."""

import functools
import importlib
import json
import sys
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from sklearn.datasets import make_friedman1
from sklearn.preprocessing import scale

from benchmarks.cases import CASES
from benchmarks.contender import best_of_three, rbf_product, seconds
from benchmarks.data import load


class Job(NamedTuple):
    run: Callable
    target: float
    """Seconds, warm, on one H100."""
    libraries: tuple[str, ...] = ("fused", "xla")
    data: str | None = None


def timed(action):
    cold = seconds(action)
    return {"cold": cold, "warm": best_of_three(action)}


def rates(library, shrink, folder):
    import jax
    import jax.numpy as jnp

    side = 8192 // min(shrink, 32)
    square = jax.random.normal(jax.random.key(0), (side, side), jnp.bfloat16)
    line = jax.random.normal(jax.random.key(1), (8 * side,))
    multiply, exponentials = jax.jit(lambda A: A @ A), jax.jit(lambda x: jnp.exp(x[:, None] * x).sum(1))
    return {
        "device": jax.devices()[0].device_kind,
        "bfloat16": 2 * side**3 / timed(lambda: multiply(square).block_until_ready())["warm"],
        "exp": len(line) ** 2 / timed(lambda: exponentials(line).block_until_ready())["warm"],
    }


def product_with(library, X, gamma):
    """A function that multiplies X's RBF matrix by its first column, with X already on the device."""
    if library in ("fused", "xla"):
        import jax

        import kernax

        X = jax.device_put(X)
        return lambda: np.asarray(kernax.matvec(kernax.kernels.RBF(gamma), X, X, X[:, 0]))
    import torch

    X = torch.as_tensor(X, device="cuda" if torch.cuda.is_available() else "cpu")
    v, norms = X[:, :1].contiguous(), (X**2).sum(1)
    if library == "keops":
        from pykeops.torch import LazyTensor

        matrix = (-gamma * ((LazyTensor(X[:, None]) - LazyTensor(X[None])) ** 2).sum(-1)).exp()
        return lambda: (matrix @ v).cpu().numpy()[:, 0]

    def strip(rows, own):
        return torch.addmm(norms, rows, X.T, alpha=-2).add_(own[:, None]).mul_(-gamma).exp_() @ v

    return lambda: torch.cat(list(map(strip, X.split(1024), norms.split(1024)))).cpu().numpy()[:, 0]


def matvec(n, d, library, shrink, folder):
    X = np.random.default_rng(0).standard_normal((n // shrink, d), np.float32)
    multiply, exact = product_with(library, X, 1 / d), rbf_product(X[:50], X, X[:, 0], 1 / d)
    result = timed(multiply)
    error = np.linalg.norm(multiply()[:50] - exact) / np.linalg.norm(exact)
    rate = len(X) ** 2 / result["warm"]
    note = f"{rate:.2g} entries/s, {2 * d * rate / 1e12:.3g} TFLOP/s, error {error:.1e}"
    return result | {"entries": len(X) ** 2, "features": d, "note": note}


def fitted(model, X, y, X_test, y_test):
    X = X.astype(np.float32)
    result = timed(lambda: model.fit(X, y))
    if hasattr(model, "support_"):  # the final check alone takes this many entries
        entries = len(X) * len(model.support_)
    else:
        entries = len(X) * len(model.dual_coef_) * model.n_iter_
    note = f"score {model.score(X_test.astype(np.float32), y_test):.4f}"
    note += "" if getattr(model, "converged_", True) else ", **not converged**"
    return result | {"entries": entries, "features": X.shape[1], "note": note}


def on_case(case, library, shrink, folder):
    X, y, X_test, y_test = load(case, folder)
    parameters = {k: v // shrink if k == "n_centers" else v for k, v in case.parameters.items()}
    model = getattr(importlib.import_module("cuml.svm" if library == "cuml" else "kernax"), case.estimator)
    return fitted(model(**parameters), X[::shrink], y[::shrink], X_test, y_test)


def friedman(n, d, is_binary=False):
    X, y = make_friedman1(n + 10000, d, noise=1, random_state=0)
    X, y = scale(X, copy=False), y > np.median(y) if is_binary else scale(y)
    return X[:n], y[:n], X[n:], y[n:]


def exact_ridge(library, shrink, folder):
    from kernax import KernelRidge

    return fitted(KernelRidge(1.0, kernel="rbf", gamma=0.1, tol=1e-3), *friedman(10**6 // shrink, 10))


def on_many_centres(is_hinge, library, shrink, folder):
    """The note gives the objective's excess over that of a run ten times as long."""
    import kernax

    kind = (
        kernax.KernelClassifier
        if is_hinge
        else functools.partial(kernax.KernelRegressor, "squared", solver="exact")
    )
    model = kind(gamma=1 / 28, n_centers=50000 // shrink, random_state=0)
    parts = friedman(10**7 // shrink, 28, is_hinge)
    result, objective = fitted(model, *parts), model.objective_
    with warnings.catch_warnings(action="ignore"):
        model.set_params(tol=1e-12, max_iter=10 * model.n_iter_, max_time=10 * result["warm"]).fit(
            parts[0].astype(np.float32), parts[1]
        )
    return result | {"note": f"{result['note']}, objective {objective / model.objective_ - 1:+.2%}"}


COVTYPE = CASES["sgd-covtype"]
EXACT_COVTYPE = COVTYPE._replace(estimator="SVC", parameters={"C": 10, "gamma": 0.25})
WIDE_COVTYPE = COVTYPE._replace(parameters=COVTYPE.parameters | {"n_centers": 16384})
PRODUCTS, SVMS = ("fused", "xla", "torch", "keops"), ("fused", "xla", "cuml")
JOBS = {
    "matvec-8": Job(functools.partial(matvec, 10**6, 8), 1.0, PRODUCTS),
    "matvec-32": Job(functools.partial(matvec, 10**6, 32), 1.0, PRODUCTS),
    "matvec-784": Job(functools.partial(matvec, 10**5, 784), 0.26, PRODUCTS),
    "svc-mnist": Job(functools.partial(on_case, CASES["mnist"]), 1.0, SVMS, "mnist"),
    "sgd-covtype": Job(functools.partial(on_case, WIDE_COVTYPE), 3.0, data="covtype"),
    "svc-covtype": Job(functools.partial(on_case, EXACT_COVTYPE), 20.0, SVMS, "covtype"),
    "ridge-1m": Job(exact_ridge, 60.0),
    "sgd-10m": Job(functools.partial(on_many_centres, True), 30.0),
    "falkon-10m": Job(functools.partial(on_many_centres, False), 30.0),
}

if __name__ == "__main__":
    name, library, shrink, folder = sys.argv[1:]
    print(json.dumps((rates if name == "rates" else JOBS[name].run)(library, int(shrink), folder)))
