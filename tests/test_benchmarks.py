"""The benchmark's bookkeeping. Nothing here is timed."""

import numpy as np
from problems import classification

from benchmarks import data
from benchmarks.cases import CASES
from benchmarks.race import judge


def test_openml_rows_are_split_scaled_and_numbered(monkeypatch):
    X, y = classification(19020)
    order = np.argsort(y)
    monkeypatch.setattr(data, "fetch_openml", lambda **_: (X[order] + 5, np.where(y[order] > 0, "g", "h")))
    X, y, X_test, y_test = data.load(CASES["magic"], None)
    assert (len(X), len(X_test)) == (15216, 3804) and set(y) == set(y_test) == {0, 1}
    assert np.allclose(X.mean(0), 0)


def test_each_kind_of_inaccuracy_is_caught():
    reference = {"test_score": 0.9, "n_support": 1000, "dual_objective": 100.0}
    assert judge(reference, reference, False)[0]
    for change in {"test_score": 0.898}, {"n_support": 1020}, {"dual_objective": 99.99}:
        assert not judge(reference | change, reference, False)[0]
    assert judge(reference | {"n_support": 1020}, reference, True)[0]
