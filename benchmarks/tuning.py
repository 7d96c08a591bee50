"""Gradients and tuning, beside grid search and himalaya."""

import functools
import json
import subprocess
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from sklearn import svm
from sklearn.model_selection import GridSearchCV

import kernax
from benchmarks import peers
from benchmarks.cases import Case
from benchmarks.contender import best_of_three, seconds
from benchmarks.data import is_available, load
from benchmarks.race import print_row
from kernax import losses
from kernax._runtime import programs

SETS = dict.fromkeys(["pol", "elevators", "california", "kin40k", "protein"], "SVR") | dict.fromkeys(
    ["magic", "ijcnn1", "letter"], "SVC"
)
# The grids take over 20 minutes and do not depend on kernax, so their results are kept here.
GRIDS = Path(__file__).parent / "data" / "grids.json"


def error(model, kind, X, y):
    return float(
        np.mean(model.predict(X) != y) if kind == "SVC" else np.mean((model.predict(X) - y) ** 2) ** 0.5
    )


def search(folder):
    """Test error and time of `GradientSearchCV`, against a grid of 24 points on 3 folds."""
    print("\n| Data | Grid (s) | Its error | kernax (s) | Its error | Time ratio | Error lower by | γ |")
    print("|---|--:|--:|--:|--:|--:|--:|---|")
    grids, rows = json.loads(GRIDS.read_text()) if GRIDS.exists() else {}, []
    for name, kind in SETS.items():
        if not is_available(name, folder):
            continue
        X, y, *test = load(Case(name, kind, {}, rows=10000), folder)
        if name not in grids:
            points = {"C": [0.1, 1, 10, 100], "gamma": np.array([0.03, 0.1, 0.3, 1, 3, 10]) / X.shape[1]}
            start = time.process_time()
            grid = GridSearchCV(getattr(svm, kind)(cache_size=1000), points, cv=3).fit(X, y)
            grids[name] = time.process_time() - start, error(grid, kind, *test)
            GRIDS.parent.mkdir(exist_ok=True)
            GRIDS.write_text(json.dumps(grids))
        start = time.perf_counter()
        model = kernax.GradientSearchCV(getattr(kernax, kind)()).fit(X, y)
        (theirs, their_error) = grids[name]
        ours = time.perf_counter() - start
        our_error = error(model, kind, *test)
        rows.append((theirs, ours, 1 - our_error / their_error))
        gamma = "per feature" if np.ndim(model.best_params_["gamma"]) else "shared"
        print_row(
            name,
            f"{theirs:.0f}",
            f"{their_error:.4f}",
            f"{ours:.1f}",
            f"{our_error:.4f}",
            f"{theirs / ours:.1f}×",
            f"{rows[-1][2]:.0%}",
            gamma,
        )
    if rows:
        theirs, ours, gain = np.sum(rows, axis=0)
        print_row(
            "all",
            f"{theirs:.0f}",
            "",
            f"{ours:.0f}",
            "",
            f"{theirs / ours:.1f}×",
            f"{gain / len(rows):.0%}",
            "",
        )


def learned(folder):
    """A learned metric beside xRFM and CatBoost, all with their defaults."""
    print("\n| Data | Error | xRFM's | CatBoost's | Time (s) | Compiling (s) | xRFM (s) | CatBoost (s) |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    ratios = []
    for name, kind in SETS.items():
        if not is_available(name, folder):
            continue
        X, y, *test = load(Case(name, kind, {}, rows=10000), folder)
        model, compiling = (
            kernax.GradientSearchCV(getattr(kernax, kind)(kernel="mahalanobis")),
            programs.seconds_spent,
        )
        elapsed = seconds(functools.partial(model.fit, X, y))
        compiling, ours = programs.seconds_spent - compiling, error(model, kind, *test)
        command = [peers.python(), "-m", "benchmarks.table_peers", name, kind, folder or ""]
        times, errors = json.loads(subprocess.check_output(command).splitlines()[-1])
        ratios.append(ours / np.array(errors))
        print_row(
            name,
            *(f"{e:.4f}" for e in (ours, *errors)),
            *(f"{t:.0f}" for t in (elapsed - compiling, compiling, *times)),
        )
    if ratios:
        below = 1 - np.exp(np.mean(np.log(ratios), axis=0))
        print(f"\nGeometric mean: {below[0]:.0%} below xRFM's and {below[1]:.0%} below CatBoost's.")


def gradient(folder):
    """What a gradient adds to a fit and its loss on 3,000 held-out rows."""
    print(
        "\n| Data | Loss | Hyperparameters | Fit (s) | With gradient (s) | Ratio |\n|---|---|--:|--:|--:|--:|"
    )
    jobs = [
        ("magic", losses.Hinge(), 1),
        ("a9a", losses.Hinge(), 1),
        ("a9a", losses.Hinge(), 100),
        ("california", losses.EpsilonInsensitive(), 1),
        ("kin40k", losses.EpsilonInsensitive(), 1),
        ("california", losses.Squared(), 1),
        ("california", losses.Huber(), 1),
    ]
    for name, loss, count in jobs:
        if not is_available(name, folder):
            continue
        X, y, X_test, y_test = load(
            Case(
                name, "SVC" if loss.needs_signs else "SVR", {}, "none" if name == "a9a" else "standard", 15000
            ),
            folder,
        )
        X, X_test = (part[:, :100].toarray() if name == "a9a" else part for part in (X, X_test[:3000]))
        y, y_test = (
            np.where(part > 0, 1.0, -1.0) if loss.needs_signs else part for part in (y, y_test[:3000])
        )

        def fit(gamma, loss=loss, X=X, y=y):
            return kernax.fit(kernax.kernels.RBF(gamma), loss, X, y, C=10.0, solver="exact")

        derive = jax.value_and_grad(
            lambda gamma, X=X_test, y=y_test, fit=fit: jnp.mean((fit(gamma)(X) - y) ** 2)
        )
        gamma = np.full((count,) * (count > 1), 1 / X.shape[1], np.float32)
        assert np.isfinite(derive(gamma)[1]).all()
        alone, both = (
            best_of_three(lambda f=f, gamma=gamma: jax.block_until_ready(f(gamma))) for f in (fit, derive)
        )
        print_row(name, type(loss).__name__, count, f"{alone:.2f}", f"{both:.2f}", f"{both / alone:.1f}×")


def ridge_cv(folder):
    (ours, our_alphas), (theirs, their_alphas) = (
        json.loads(subprocess.check_output([python, "-m", "benchmarks.many_targets", library]))
        for python, library in [(sys.executable, "kernax"), (peers.python(), "himalaya")]
    )
    agreement = np.isclose(our_alphas, their_alphas, rtol=1e-3).mean()
    print(f"\nKernelRidgeCV: {ours:.1f} s, cold")
    print(f"himalaya: {theirs:.1f} s, with the same alpha for {agreement:.2%} of targets")


PROBES = {"search": search, "learned": learned, "gradient": gradient, "ridge-cv": ridge_cv}
