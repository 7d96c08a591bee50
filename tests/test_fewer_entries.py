"""The ways in which a fit forms fewer kernel entries, or cheaper ones, against plain NumPy and LIBSVM."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from problems import LOSSES, classification, features, minimum, objective
from scipy.special import expit
from sklearn import svm
from sklearn.metrics.pairwise import polynomial_kernel, rbf_kernel

import kernax
from kernax._runtime.arrays import FLOAT32, FLOAT64
from kernax.kernels import RBF, Polynomial
from kernax.matrices import cache
from kernax.matrices.matrix import Selection
from kernax.matrices.mostly_zero import MostlyZeroMatrix, skipping_zeros
from kernax.matrices.products import symmetric_product
from kernax.matrices.source import Source
from kernax.solvers import newton
from kernax.solvers.sgd import rounds


def mostly_zero(n_rows):
    """Three full columns, and rare ones of which a row has from none to dozens."""
    random = np.random.default_rng(0)
    X = 1.0 * (random.random((n_rows, 200)) < 0.3 * random.random((n_rows, 1)) ** 6)
    X[:, :3] = random.normal(size=(n_rows, 3))
    return X


def matrix_of(kernel, X, dtype):
    return Source.of(kernel, X, np.arange(len(X)), 2**30).matrix(dtype)


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("is_shifted", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_skipping_zeros_changes_no_value(is_shifted):
    X, random = mostly_zero(5000), np.random.default_rng(1)
    X = (X - X.mean(0)) / X.std(0) if is_shifted else X
    kernel, oracle = (RBF(0.01), rbf_kernel) if is_shifted else (Polynomial(0.01), polynomial_kernel)
    matrix = skipping_zeros(matrix_of(kernel, X, FLOAT64))
    assert isinstance(matrix, MostlyZeroMatrix)
    rows, columns = jax.device_put(random.integers(len(X), size=(2, 2304), dtype=np.int32))
    K, V = oracle(X[rows], X[columns], gamma=0.01), random.normal(size=(2304, 2))

    @jax.jit
    def both(matrix):
        return matrix.block(rows, columns[:32]), matrix.product(
            V, Selection(rows, 2000), Selection(columns, 2100)
        )

    block, product = both(matrix)
    assert_allclose(block, K[:, :32], atol=1e-12)
    assert_allclose(product[:2000], K[:2000, :2100] @ V[:2100], atol=1e-10)


@pytest.mark.usefixtures("float64")
def test_full_rows_are_left_as_they_are():
    matrix = matrix_of(RBF(0.01), np.random.default_rng(0).normal(size=(5000, 100)), FLOAT32)
    assert skipping_zeros(matrix) is matrix


@pytest.mark.slow
def test_an_svm_on_mostly_zero_rows_has_libsvms_answer():
    X = mostly_zero(5000)
    y = X[:, :40].sum(1) + np.random.default_rng(1).normal(size=len(X)) > 2
    ours, theirs = (library.SVC(gamma=0.05).fit(X, y) for library in (kernax, svm))
    assert_allclose(ours.decision_function(X), theirs.decision_function(X), atol=0.01)


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("n_columns", [1, 3])
def test_mirrored_tiles_give_the_whole_product(n_columns, resize):
    resize(tile_rows=72, tile_columns=24)
    X, V = classification(450)[0], np.random.default_rng(0).normal(size=(576, n_columns))
    found = symmetric_product(matrix_of(RBF(0.5), X, FLOAT64), V)
    assert_allclose(found[:450], rbf_kernel(X, gamma=0.5) @ V[:450], atol=1e-12)


@pytest.mark.slow
def test_a_full_cache_grows_and_keeps_its_pages(monkeypatch):
    factors, repeated = [], cache.PageCache._repeated
    monkeypatch.setattr(cache.PageCache, "_repeated", lambda own, k: factors.append(k) or repeated(own, k))
    X, _ = classification(9000)
    X, y = X @ np.random.default_rng(0).normal(size=(3, 400)) / 20, np.arange(len(X)) % 2 * 2 - 1
    model = kernax.SVC(gamma=2).fit(X, y)
    coef = np.zeros(len(y))
    coef[model.support_] = model.dual_coef_[0]
    margins = y * (rbf_kernel(X, gamma=2) @ coef + model.intercept_)
    assert factors and margins[abs(coef) < 1].min() > 1 - 2e-3 and margins[coef != 0].max() < 1 + 2e-3


def test_newtons_start_on_a_low_rank_kernel_leads_to_the_optimum(monkeypatch):
    monkeypatch.setattr(newton, "MANY_ROWS", 0)
    X, y = classification(120)
    model = kernax.KernelClassifier("logistic", gamma=2, C=10, solver="exact", tol=1e-6).fit(X, y)
    values = rbf_kernel(X, gamma=2) @ model.dual_coef_ + model.intercept_
    assert_allclose(model.dual_coef_, 10 * y * expit(-y * values), atol=1e-3)


def test_steps_set_settled_rows_aside_and_still_reach_the_optimum(monkeypatch):
    sizes, next_spell = [], rounds._next_spell

    def watched(solver, search):
        sizes.append(int(search.active.size))
        return next_spell(solver, search)

    monkeypatch.setattr(rounds, "_next_spell", watched)
    X, y = classification(2000)
    model = kernax.KernelClassifier(gamma=0.4, n_centers=40, solver="sgd", tol=1e-3, random_state=0).fit(X, y)
    reached = objective(LOSSES["hinge"], model.centers_, model.dual_coef_, model.intercept_, X, y, 1, 0.4)
    assert sizes[0] == len(X) and sizes[-1] < len(X) / 2
    assert reached <= 1.001 * minimum(LOSSES["hinge"], features(X, model.centers_, 0.4), y, 1)
