"""The work that the GPU benchmark times, for one library at a time."""

import functools
import importlib
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from sklearn.datasets import make_friedman1
from sklearn.preprocessing import scale

from benchmarks.cases import CASES
from benchmarks.contender import best_of_three, rbf_product, seconds
from benchmarks.data import is_available, load


class Setting(NamedTuple):
    library: str
    """A peer's name, or "fused" or "xla" for kernax."""
    folder: str
    is_rehearsal: bool

    @property
    def is_ours(self):
        return self.library in ("fused", "xla")

    def size(self, real, rehearsed):
        return rehearsed if self.is_rehearsal else real

    def hardware(self):
        from kernax._runtime.hardware import AMPERE, HOPPER, Hardware

        if self.is_rehearsal:
            return Hardware.of("cpu")._replace(
                is_gpu=True, is_fused=self.library == "fused", capability=HOPPER
            )
        card = Hardware.of("gpu")
        if self.library == "fused" and card.capability < AMPERE:
            raise RuntimeError(f"The fused kernels do not serve a {card.devices[0].device_kind}.")
        return card._replace(is_fused=self.library == "fused")


class Work(NamedTuple):
    prepare: Callable
    """From a `Setting` to the action to time, and to a function that then describes its result."""
    target: float
    """Seconds, warm, on one H100."""


def measure(name, setting, report):
    """Reports the cold time before it starts on the warm one, which there may be no time for."""
    if not setting.is_ours:
        return _measure(WORK[name], setting, report)
    from kernax._runtime.hardware import using

    hardware = setting.hardware()
    if setting.is_rehearsal and not name.startswith("matvec"):  # a whole fit is too slow to interpret
        hardware = hardware._replace(is_fused=False)
    with using(hardware), warnings.catch_warnings():
        warnings.filterwarnings("error", "The fused")  # or plain XLA would be timed under its name
        return _measure(WORK[name], setting, report)


def _measure(work, setting, report):
    action, describe = work.prepare(setting)
    report({"cold": seconds(action)})
    timing = {"warm": (seconds if setting.is_rehearsal else best_of_three)(action), "target": work.target}
    for description in describe(timing["warm"]):
        report(timing | description)


def rates(setting, report):
    import jax
    import jax.numpy as jnp

    device, side = setting.hardware().devices[0], setting.size(8192, 64)
    square = jnp.asarray(np.random.default_rng(0).standard_normal((side, side), np.float32), jnp.bfloat16)
    line = jnp.linspace(-1, 1, 8 * side)
    multiply, exponentials = jax.jit(lambda A: A @ A), jax.jit(lambda x: jnp.exp(x[:, None] * x).sum(1))
    found = {
        "bfloat16": 2 * side**3 / best_of_three(lambda: multiply(square).block_until_ready()),
        "exp": len(line) ** 2 / best_of_three(lambda: exponentials(line).block_until_ready()),
    }
    speeds = f"{found['bfloat16'] / 1e12:.3g} TFLOP/s in bfloat16, {found['exp']:.2g} exp/s"
    report({"rates": found, "note": f"{device.device_kind}, JAX {jax.__version__}: {speeds}"})


def product_with(setting, X, Z, gamma):
    """A function that multiplies the RBF matrix by Z's first column, with the rows already on the device."""
    if setting.is_ours:
        import jax

        import kernax

        X, Z, v = jax.device_put((X, Z, Z[:, 0]))
        return lambda: np.asarray(kernax.matvec(kernax.kernels.RBF(gamma), X, Z, v))
    import torch

    X, Z = (torch.as_tensor(rows, device=setting.size("cuda", "cpu")) for rows in (X, Z))
    v, norms = Z[:, :1].contiguous(), (Z**2).sum(1)
    if setting.library == "keops":
        from pykeops.torch import LazyTensor

        matrix = (-gamma * ((LazyTensor(X[:, None]) - LazyTensor(Z[None])) ** 2).sum(-1)).exp()
        return lambda: (matrix @ v).cpu().numpy()[:, 0]

    def strip(rows):
        return torch.addmm(norms, rows, Z.T, alpha=-2).add_((rows**2).sum(1)[:, None]).mul_(-gamma).exp_() @ v

    return lambda: torch.cat([strip(rows) for rows in X.split(1024)]).cpu().numpy()[:, 0]


def matvec(n_rows, n_features, setting):
    """`n_rows` rows against a million."""
    Z = np.random.default_rng(0).standard_normal((setting.size(10**6, 100), n_features), np.float32)
    X = Z[:n_rows]
    multiply = product_with(setting, X, Z, 1 / n_features)

    def describe(warm):
        exact, entries = rbf_product(X[:20], Z, Z[:, 0], 1 / n_features), len(X) * len(Z)
        error = np.linalg.norm(multiply()[:20] - exact) / np.linalg.norm(exact)
        note = f"{entries / warm:.2g} entries/s, error {error:.1e}"
        yield {"entries": entries, "features": n_features, "note": note}

    return multiply, describe


def fitting(model, X, y, X_test, y_test, note=""):
    X = X.astype(np.float32)

    def describe(_):
        if hasattr(model, "support_"):  # the final check alone takes this many entries
            entries = len(X) * len(model.support_)
        else:
            entries = len(X) * len(model.dual_coef_) * int(np.max(model.n_iter_))
        score = f"score {model.score(X_test.astype(np.float32), y_test):.4f}"
        warning = "" if getattr(model, "converged_", True) else ", **not converged**"
        yield {"entries": entries, "features": X.shape[1], "note": score + warning + note}

    return lambda: model.fit(X, y), describe


def friedman(n_rows, n_features, n_classes=0):
    X, y = make_friedman1(n_rows + min(n_rows, 10000), n_features, noise=1, random_state=0)
    X = scale(X, copy=False)
    y = np.argsort(np.argsort(y)) * n_classes // len(y) if n_classes else scale(y)
    return X[:n_rows], y[:n_rows], X[n_rows:], y[n_rows:]


def on_case(case, shape, setting):
    """Without the case's data, made-up rows of its `shape` at least exercise the same programs."""
    parameters = {k: setting.size(v, 64) if k == "n_centers" else v for k, v in case.parameters.items()}
    model = getattr(importlib.import_module("kernax" if setting.is_ours else "cuml.svm"), case.estimator)
    if not is_available(case.data, setting.folder):
        parts = friedman(*setting.size(shape, (250, 10, shape[2])))
        return fitting(model(**parameters), *parts, note=f", **made-up rows: no {case.data}.npz**")
    return fitting(model(**parameters), *load(case._replace(rows=setting.size(None, 250)), setting.folder))


def exact_ridge(setting):
    from kernax import KernelRidge

    return fitting(
        KernelRidge(1.0, kernel="rbf", gamma=0.1, tol=1e-3), *friedman(setting.size(10**6, 250), 10)
    )


def on_many_centres(is_hinge, setting):
    """A second result gives the objective's excess over that of a run ten times as long."""
    from kernax import KernelClassifier, KernelRegressor

    kind = KernelClassifier if is_hinge else functools.partial(KernelRegressor, "squared", solver="exact")
    model = kind(gamma=1 / 28, n_centers=setting.size(50000, 64), random_state=0)
    fit, describe_fit = fitting(model, *friedman(*setting.size((10**7, 28), (250, 10)), 2 * is_hinge))

    def describe(warm):
        yield from describe_fit(warm)
        objective = model.objective_
        model.set_params(tol=1e-12, max_iter=10 * model.n_iter_, max_time=10 * warm)
        with warnings.catch_warnings(action="ignore"):
            fit()
        yield {"note": f"objective {objective / model.objective_ - 1:+.2%}"}

    return fit, describe


COVTYPE, COVTYPE_SHAPE = CASES["sgd-covtype"], (464809, 54, 2)
EXACT_COVTYPE = COVTYPE._replace(estimator="SVC", parameters={"C": 10, "gamma": 0.25})
WIDE_COVTYPE = COVTYPE._replace(parameters=COVTYPE.parameters | {"n_centers": 16384})
WORK = {
    "matvec-8": Work(functools.partial(matvec, 10**6, 8), 0.5),
    "matvec-32": Work(functools.partial(matvec, 10**6, 32), 1.0),
    # A tenth of the rows shows the same rate, and leaves time for other jobs.
    "matvec-784": Work(functools.partial(matvec, 10**5, 784), 2.5),
    "svc-mnist": Work(functools.partial(on_case, CASES["mnist"], (60000, 784, 10)), 1.0),
    "sgd-covtype": Work(functools.partial(on_case, WIDE_COVTYPE, COVTYPE_SHAPE), 3.0),
    "svc-covtype": Work(functools.partial(on_case, EXACT_COVTYPE, COVTYPE_SHAPE), 20.0),
    "ridge-1m": Work(exact_ridge, 60.0),
    "sgd-10m": Work(functools.partial(on_many_centres, True), 30.0),
    "falkon-10m": Work(functools.partial(on_many_centres, False), 30.0),
}
