"""`model_`, and estimators that are made from a model."""

import pickle

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from problems import classification, regression, scores
from scipy import sparse
from sklearn import svm
from sklearn.base import clone, is_classifier

import kernax


@pytest.mark.parametrize(
    "estimator",
    [
        kernax.SVC(decision_function_shape="ovo"),
        kernax.SVR(kernel="linear"),
        kernax.KernelRidge(kernel="rbf"),
        kernax.SVR(kernel="precomputed"),
    ],
    ids=repr,
)
def test_a_model_gives_its_estimators_values_directly_and_under_jit(estimator):
    X, y = classification(n_classes=3) if is_classifier(estimator) else regression()
    X = X @ X.T if estimator.kernel == "precomputed" else X
    estimator = clone(estimator).fit(X, y)
    expected, model = scores(estimator, X), pickle.loads(pickle.dumps(estimator.model_))
    assert_array_equal(model(X), expected)
    assert_allclose(jax.jit(lambda X: model(X))(X), expected, atol=1e-5)


def test_a_model_from_fit_takes_sparse_rows():
    X, y = regression()
    model = kernax.fit(kernax.kernels.RBF(0.5), kernax.losses.Squared(), X, y)
    assert_array_equal(model(sparse.csr_array(X)), model(X))


def test_libsvms_arrays_make_an_estimator():
    X, y = classification(n_classes=3)
    theirs = svm.SVC(gamma=0.5).fit(X, y)
    parts = (kernax.kernels.RBF(0.5), theirs.support_vectors_, theirs.dual_coef_.T, theirs.intercept_)
    ours = kernax.SVC.from_model(kernax.Model(*parts, class_sizes=tuple(theirs.n_support_)), theirs.classes_)
    assert_allclose(ours.decision_function(X), theirs.decision_function(X), atol=1e-9)
    assert np.array_equal(ours.n_support_, theirs.n_support_)
