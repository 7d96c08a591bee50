"""Error bars, several quantiles or labels, and models that leave kernax."""

import pickle
import subprocess
import sys

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from problems import classification, features, regression, scores
from scipy import sparse
from sklearn import svm
from sklearn.base import clone
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process import kernels as processes
from sklearn.multiclass import OneVsRestClassifier

import kernax
from kernax import KernelClassifier, KernelRegressor, KernelRidge, KernelRidgeCV

NEW = 1.5 * regression(30, seed=1)[0]


def gaussian_process_std(kernel, X, y, alpha, weights=1.0, constant=0.0):
    """A large `constant` in the kernel stands for an intercept."""
    process = GaussianProcessRegressor(
        kernel + constant if constant else kernel, alpha=alpha / weights, optimizer=None
    )
    process.fit(X, y)
    return np.sqrt(y @ process.alpha_ / len(y) * (process.predict(NEW, return_std=True)[1] ** 2 + alpha))


@pytest.mark.parametrize(
    ("n_rows", "settings"),
    [
        (120, {}),
        (120, {"fit_intercept": True}),
        (120, {"fit_intercept": True, "kernel": "linear"}),
        pytest.param(2500, {"fit_intercept": True}, marks=pytest.mark.slow),
        pytest.param(2500, {"memory_budget": 40}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_standard_deviations_are_a_gaussian_processs(n_rows, settings):
    (X, y), weights = regression(n_rows), 1.0 + np.arange(n_rows) % 3
    model = KernelRidge(0.1, **{"kernel": "rbf", "gamma": 0.5} | settings).fit(X, y, weights)
    kernel = processes.DotProduct(1e-9) if "kernel" in settings else processes.RBF(1.0)
    predictions, std = model.predict(NEW, return_std=True)
    assert_array_equal(predictions, model.predict(NEW))
    assert_allclose(
        std, gaussian_process_std(kernel, X, y, 0.1, weights, 1e6 * model.fit_intercept), rtol=2e-3
    )


def test_standard_deviations_on_centres_survive_saving(tmp_path):
    X, y = regression(300)
    model = KernelRidge(0.1, kernel="rbf", gamma=0.5, n_centers=40, tol=1e-8, random_state=0).fit(X, y)
    own, new = (features(rows, model.X_fit_, 0.5) for rows in (X, NEW))
    system = own @ own.T + 0.1 * np.eye(len(X))
    variances = 1.1 - np.sum(new @ own.T * np.linalg.solve(system, own @ new.T).T, axis=1)
    expected = np.sqrt(variances * (y @ np.linalg.solve(system, y)) / len(y))
    kernax.save(model, tmp_path / "model.npz")
    for copy in model, kernax.load(tmp_path / "model.npz"), pickle.loads(pickle.dumps(model)):
        assert_allclose(copy.predict(NEW, return_std=True)[1], expected, rtol=1e-4)


@pytest.mark.parametrize("kernel", ["rbf", "linear"])
def test_ridge_cv_has_error_bars_and_left_out_residuals_for_each_target(kernel):
    X, y = regression(30)
    y, weights = np.column_stack([y, np.random.default_rng(1).normal(size=30)]), np.arange(30.0) % 4
    model = KernelRidgeCV(kernel=kernel, fit_intercept=True).fit(X, y, weights)
    ridge = KernelRidge(model.alpha_, kernel=kernel, fit_intercept=True)
    for row in 0, 1, 2:
        without = clone(ridge).fit(X, y, weights * (np.arange(30) != row))
        assert_allclose(model.loo_residuals_[row], y[row] - without.predict(X)[row], rtol=1e-5)
    second = ridge.set_params(alpha=model.alpha_[1]).fit(X, y[:, 1], weights)
    assert_allclose(model.predict(NEW, True)[1][:, 1], second.predict(NEW, True)[1], rtol=1e-5)


def test_error_bars_that_cannot_be_had_are_refused():
    X, y = regression()
    with pytest.raises(ValueError, match="needs k"):
        KernelRidge(kernel="precomputed").fit(X @ X.T, y).predict(X @ X.T, return_std=True)
    with pytest.raises(ValueError, match="positive definite"):
        KernelRidge(kernel="sigmoid").fit(X, y).predict(X, return_std=True)


@pytest.mark.parametrize(
    "settings", [{}, pytest.param({"solver": "sgd", "tol": 1e-4}, marks=pytest.mark.slow)]
)
def test_several_quantiles_are_the_single_ones_in_order(settings, tmp_path):
    (X, y), quantiles = regression(), [0.55, 0.45, 0.9]
    model = KernelRegressor("quantile", quantile=quantiles, C=10, **settings).fit(X, y)
    single = np.column_stack(
        [KernelRegressor("quantile", quantile=q, C=10).fit(X, y).predict(NEW) for q in quantiles]
    )
    assert np.any(single[:, 1] > single[:, 0])
    assert_allclose(model.predict(NEW), np.sort(single)[:, [1, 0, 2]], atol=0.03)
    kernax.save(model, tmp_path / "model.npz")
    assert_allclose(jax.jit(kernax.load(tmp_path / "model.npz").model_)(NEW), model.predict(NEW), atol=1e-4)
    assert 0.5 < model.score(X, y) < 1
    with pytest.raises(ValueError, match="need one target"):
        model.fit(X, np.column_stack([y, y]))


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_several_labels_are_each_against_the_rest(container, tmp_path):
    X, y = regression()
    labels = np.column_stack([y > 0, X[:, 1] > 1]).astype(np.int8)
    kernax.save(KernelClassifier().fit(X, container(labels)), tmp_path / "model.npz")
    model, expected = kernax.load(tmp_path / "model.npz"), OneVsRestClassifier(svm.SVC()).fit(X, labels)
    assert_allclose(model.decision_function(NEW), expected.decision_function(NEW), atol=5e-3)
    assert_array_equal(model.predict(NEW), expected.predict(NEW))
    with pytest.raises(ValueError, match="only 0 and 1, but contains 2"):
        model.fit(X, 2 * labels)


@pytest.mark.parametrize("loss", ["hinge", "logistic"])
def test_a_label_that_no_row_has_is_never_predicted(loss):
    X, y = regression()
    assert not KernelClassifier(loss).fit(X, np.column_stack([y > 0, 0 * y])).predict(NEW)[:, 1].any()


SERVER = """
import sys, jax, numpy as np
for path in sys.argv[1:]:
    model = jax.export.deserialize(bytearray(open(path, "rb").read()))
    rows, expected = np.load(path + ".npz").values()
    for count in 1, 100:
        np.testing.assert_allclose(model.call(rows[:count]), expected[:count], atol=1e-3)
assert "kernax" not in sys.modules
"""


def test_an_exported_model_runs_without_kernax(tmp_path):
    rows, shape = regression(100, seed=1)[0].astype(np.float32), jax.export.symbolic_shape("batch, 3")
    estimators = [
        kernax.SVC(decision_function_shape="ovo").fit(*classification(n_classes=3)),
        KernelRidge(1e-6, kernel="mahalanobis").fit(*regression()),
    ]
    paths = [tmp_path / str(number) for number in range(len(estimators))]
    for estimator, path in zip(estimators, paths, strict=True):
        exported = jax.export.export(jax.jit(estimator.model_))(jax.ShapeDtypeStruct(shape, np.float32))
        path.write_bytes(exported.serialize())
        np.savez(path, rows, scores(estimator, rows))
    subprocess.run([sys.executable, "-c", SERVER, *paths], check=True)
