"""What makes a large exact fit quicker: cells of neighbours, closed gaps, and the tolerance of steps."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from problems import LOSSES, classification, objective, regression, slow
from scipy.spatial.distance import cdist
from sklearn import svm

import kernax
from kernax._runtime.arrays import FLOAT32
from kernax.kernels import RBF, Exponential, Matern
from kernax.matrices.gaps import with_gaps_closed
from kernax.matrices.source import Source
from kernax.solvers.dual import cells


@pytest.fixture
def cut(monkeypatch, resize):
    """The lengths of the problems that are cut into cells. Those of 3,000 rows are cut twice over."""
    lengths, halve = [], cells.halve
    resize(undivided_rows=300, longest_cell=300)
    monkeypatch.setattr(
        cells, "halve", lambda points, *rest: lengths.append(len(points)) or halve(points, *rest)
    )
    return lengths


@pytest.mark.parametrize("n_classes", [2, *slow([3, 0])])
def test_cells_lead_to_libsvms_answer(n_classes, cut):
    name = "SVC" if n_classes else "SVR"
    X, y = classification(3000, n_classes=n_classes) if n_classes else regression(3000)
    weights = 1 + np.arange(3000) % 3
    options = {"C": 3, "gamma": 0.3, "tol": 1e-4} | ({"decision_function_shape": "ovo"} if n_classes else {})
    ours, theirs = (getattr(library, name)(**options).fit(X, y, weights) for library in (kernax, svm))
    assert max(cut) >= 1999 and ours.converged_
    method = "decision_function" if n_classes else "predict"
    assert_allclose(getattr(ours, method)(X), getattr(theirs, method)(X), atol=5e-3)


@pytest.mark.slow
def test_cells_serve_a_model_with_no_intercept(cut, resize):
    X, y = regression(3000)
    model = kernax.KernelRegressor(fit_intercept=False, solver="exact", tol=1e-5)
    divided = model.fit(X, y + 2).predict(X)
    assert cut == [3000] + [375] * 8
    resize(undivided_rows=3000)
    assert_allclose(divided, model.fit(X, y + 2).predict(X), atol=1e-3)


@pytest.mark.slow
def test_a_warm_start_or_a_limit_rules_cells_out(cut):
    X, y = classification(3000)
    model = kernax.SVC(warm_start=True, max_time=1000).fit(X, y)
    model.set_params(max_time=None, C=1.1).fit(X, y)
    kernax.SVC(max_iter=10**6).fit(X, y)
    assert cut == []


@pytest.mark.slow
@pytest.mark.parametrize("C", [1.0, 300.0])
def test_a_grown_model_on_all_rows_is_within_its_gap_of_the_optimum(C, resize):
    resize(first_centers=16, exact_rows=0, few_rows=0, support_per_center=1000)
    resize(undivided_rows=1000, longest_cell=1000)
    X, y = classification(3000)
    model = kernax.KernelClassifier(C=C, gamma=2.0, random_state=0).fit(X, y)
    best = svm.SVC(C=C, gamma=2.0, tol=1e-5).fit(X, y)
    found, least = (
        objective(LOSSES["hinge"], centers, np.ravel(own.dual_coef_), own.intercept_, X, y, C, 2.0)
        for own, centers in [(model, model.centers_), (best, best.support_vectors_)]
    )
    assert model.plan_.is_rough and model.converged_
    assert 1 - least / found <= model.gap_ <= 0.01


def with_rare_categories(n_rows, seed):
    random = np.random.default_rng(seed)
    X = np.column_stack([random.normal(size=(n_rows, 2)), np.zeros((n_rows, 3))])
    X[:, 2:] = random.choice([0, 700, 701, -3e4], (n_rows, 3), p=[0.97, 0.01, 0.01, 0.01])
    return X


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("kernel", "profile"),
    [
        (RBF, lambda r: np.exp(-(r**2))),
        (Exponential, lambda r: np.exp(-r)),
        (Matern, lambda r: (1 + 3**0.5 * r) * np.exp(-(3**0.5) * r)),
    ],
)
def test_closing_gaps_leaves_the_matrix_as_it_was(kernel, profile, seed):
    X, scales = with_rare_categories(400, seed), np.array([1, 2, 0.5, 0, 0.2])
    index, before = np.random.default_rng(seed).permutation(400)[:300], X.copy()
    closed = with_gaps_closed(kernel(scales**2 if kernel is RBF else scales), X, index)
    assert np.abs(closed * scales).max() < 100 and np.array_equal(X, before)
    found, expected = (profile(cdist(rows * scales, rows * scales)) for rows in (closed, X[index]))
    assert_allclose(found, expected, rtol=0, atol=1e-12)


def test_rare_categories_do_not_rule_out_float32(float64):
    X = with_rare_categories(3000, 0)
    source = Source.of(RBF(0.5), X, np.arange(3000), 2**30)
    assert source.float32_errors.worst > 0.1
    assert next(source.matrices(1e-3)).dtype == FLOAT32
    y = X[:, 0] * X[:, 1] + (X[:, 2] == 701) > 0
    ours, theirs = (library.SVC(gamma=0.5).fit(X, y).decision_function(X) for library in (kernax, svm))
    assert_allclose(ours, theirs, atol=5e-3)
