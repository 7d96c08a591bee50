"""One small fit for each solver, down the GPU's code paths. On a real GPU, each is repeated fused."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from problems import classification, regression
from sklearn import kernel_ridge, linear_model, svm
from sklearn.kernel_approximation import Nystroem
from sklearn.pipeline import make_pipeline

import kernax
from kernax._runtime.hardware import Hardware, using

# These are too slow to interpret.
WAYS = ["plain", "fused"] if Hardware.of(None).is_gpu else ["plain"]


@pytest.fixture(params=WAYS, autouse=True)
def gpu_path(request):
    with using(request.getfixturevalue(request.param)):
        yield


def test_svm_on_class_pairs_side_by_side_from_a_stored_matrix():
    X, y = classification(1900, n_classes=3)
    X = np.pad(X, ((0, 0), (0, 400)))  # long enough for the entries to be kept
    ours, theirs = (
        library.SVC(gamma=0.3, decision_function_shape="ovo").fit(X, y) for library in (kernax, svm)
    )
    assert_allclose(ours.decision_function(X[:200]), theirs.decision_function(X[:200]), atol=0.01)


def test_nu_svm():
    X, y = regression(700)
    ours, theirs = (library.NuSVR(tol=1e-4).fit(X, y) for library in (kernax, svm))
    assert_allclose(ours.predict(X), theirs.predict(X), atol=0.003)


@pytest.mark.parametrize(("n_rows", "budget"), [(200, None), (2400, 40)], ids=["cholesky", "cg"])
def test_ridge(n_rows, budget):
    X, y = regression(n_rows)
    ours = kernax.KernelRidge(kernel="rbf", gamma=0.1, memory_budget=budget).fit(X, y)
    theirs = kernel_ridge.KernelRidge(kernel="rbf", gamma=0.1).fit(X, y)
    assert_allclose(ours.predict(X[:200]), theirs.predict(X[:200]), atol=1e-3)


@pytest.mark.parametrize(("solver", "tol", "tolerance"), [("sgd", None, 0.05), ("exact", 1e-5, 1e-3)])
def test_on_centres(solver, tol, tolerance):
    X, y = regression(1300)
    X, centers = X.astype(np.float32), X[:30].astype(np.float32)
    kernel, loss = kernax.kernels.RBF(0.3), kernax.losses.Squared()
    model = kernax.fit(kernel, loss, X, y, centers=centers, solver=solver, tol=tol)
    features = Nystroem(gamma=0.3, n_components=30).fit(centers.astype(float))
    theirs = linear_model.Ridge().fit(features.transform(X), y)
    assert_allclose(model(X[:200]), theirs.predict(features.transform(X[:200])), atol=tolerance)


def test_newton():
    X, y = classification(100)
    ours = kernax.KernelClassifier("logistic", gamma=0.3, n_centers="all", solver="exact").fit(X, y)
    theirs = make_pipeline(Nystroem(gamma=0.3, n_components=100), linear_model.LogisticRegression(tol=1e-8))
    assert_allclose(ours.decision_function(X), theirs.fit(X, y).decision_function(X), atol=0.01)


def test_joint_hinge():
    X, y = classification(90, n_classes=3)
    ours = kernax.KernelClassifier(multi_class="joint", kernel="linear", solver="exact", fit_intercept=False)
    theirs = svm.LinearSVC(multi_class="crammer_singer", fit_intercept=False, tol=1e-8, max_iter=10**5)
    assert_allclose(ours.fit(X, y).decision_function(X), theirs.fit(X, y).decision_function(X), atol=0.02)


def test_gradient():
    X, y = regression(60)

    def total(gamma):
        kernel, loss = kernax.kernels.RBF(gamma), kernax.losses.Squared()
        return kernax.fit(kernel, loss, X, y, solver="exact", fit_intercept=False)(X + 0.1).sum()

    up, down = (
        kernel_ridge.KernelRidge(kernel="rbf", gamma=g).fit(X, y).predict(X + 0.1) for g in (0.301, 0.299)
    )
    assert_allclose(jax.jit(jax.grad(total))(0.3), (up - down).sum() / 0.002, rtol=0.01)
