"""xRFM and CatBoost on 10,000 rows of one set. It prints their times and test errors as JSON."""

import json
import sys

import catboost
import numpy as np
from xrfm import xRFM

from benchmarks.cases import Case
from benchmarks.contender import seconds
from benchmarks.data import load


def measure(name, kind, folder):
    X, y, X_test, y_test = load(Case(name, kind, {}, rows=10000), folder or None)
    has_classes = kind == "SVC"
    X, X_test, y = (
        X.astype(np.float32),
        X_test.astype(np.float32),
        y.astype(int if has_classes else np.float32),
    )
    trees = catboost.CatBoostClassifier if has_classes else catboost.CatBoostRegressor
    models = xRFM(verbose=False), trees(verbose=False, allow_writing_files=False)
    # xRFM chooses among its iterations on rows that it is given for that.
    times = (
        seconds(lambda: models[0].fit(X[:8000], y[:8000], X[8000:], y[8000:])),
        seconds(lambda: models[1].fit(X, y)),
    )
    misses = [np.ravel(model.predict(X_test)) - y_test for model in models]
    return times, [float(np.mean(miss != 0) if has_classes else np.mean(miss**2) ** 0.5) for miss in misses]


if __name__ == "__main__":
    print(json.dumps(measure(*sys.argv[1:])))
