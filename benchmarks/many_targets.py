"""One library choosing among 20 alphas for 20,000 targets. It prints its time and its choices as JSON."""

import importlib
import json
import sys

import numpy as np

from benchmarks.contender import seconds


def measure(library):
    random = np.random.default_rng(0)
    X = random.standard_normal((4000, 200), np.float32)
    y = X @ (random.standard_normal((200, 20000)) * np.geomspace(0.003, 1, 20000)).astype(np.float32)
    y += random.standard_normal(y.shape, np.float32)
    options = {"alphas": np.logspace(-3, 3, 20), "kernel": "rbf", "cv": 5}
    if library == "kernax":
        model = importlib.import_module("kernax").KernelRidgeCV(gamma=1 / 200, **options)
        return seconds(lambda: model.fit(X, y)), model.alpha_.tolist()
    model = importlib.import_module("himalaya.kernel_ridge").KernelRidgeCV(
        kernel_params={"gamma": 1 / 200},
        solver_params={"n_targets_batch": 5000, "n_alphas_batch": 5},
        **options,
    )
    return seconds(lambda: model.fit(X, y)), model.best_alphas_.tolist()


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1])))
