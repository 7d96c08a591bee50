import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from problems import LOSSES, classification, features, minimum, objective, regression
from scipy.spatial.distance import cdist

import kernax
from kernax.kernels import RBF, Kernel, Linear
from kernax.losses import Hinge, Huber, Softmax, Squared

X, y = classification()


def hinge_objective(model, C, gamma=0.4):
    return objective(LOSSES["hinge"], model.centers, model.coef, model.intercept, X, y, C, gamma)


@pytest.mark.slow
def test_direct_jitted_and_mapped_steps_all_reach_the_optimum():

    def fit(C, gamma, key):
        return kernax.fit(RBF(gamma), Hinge(), X, y, C=C, key=key, n_centers="all", solver="sgd")

    Cs, gammas, keys = jnp.array([0.5, 20.0]), jnp.array([0.4, 1.0]), jax.random.split(jax.random.key(0))
    mapped = jax.jit(jax.vmap(fit))(Cs, gammas, keys)
    for i, (C, gamma) in enumerate(zip(Cs.tolist(), gammas.tolist(), strict=True)):
        best = minimum(LOSSES["hinge"], features(X, X, gamma), y, C)
        for model in fit(C, gamma, keys[i]), jax.tree.map(lambda leaf, i=i: leaf[i], mapped):
            assert model.converged and model.coef.dtype == model(X).dtype == np.float32
            assert_allclose([model.objective, hinge_objective(model, C, gamma)], best, rtol=0.01)


@pytest.mark.slow
def test_constants_under_jit_and_given_centres():
    centers = np.random.default_rng(1).normal(size=(20, 3))
    model = jax.jit(lambda: kernax.fit(RBF(0.4), Hinge(), X, y, centers=centers))()
    assert_allclose(model.centers, centers, rtol=1e-6)
    assert_allclose(
        hinge_objective(model, 1), minimum(LOSSES["hinge"], features(X, centers, 0.4), y, 1), rtol=0.01
    )


@pytest.mark.slow
def test_float32_trace_does_not_claim_what_rounding_forbids():
    X, y = regression()
    assert not jax.jit(lambda X: kernax.fit(RBF(0.01), Huber(), X, y, C=1e8, solver="sgd", max_iter=60))(
        X
    ).converged


def test_rows_of_weight_zero_are_absent():
    weights = np.arange(len(y)) % 3 > 0
    masked = kernax.fit(RBF(0.4), Hinge(), X, np.where(weights, y, -y), sample_weight=weights)
    assert not masked.coef[~weights].any()
    assert_allclose(
        masked.objective, kernax.fit(RBF(0.4), Hinge(), X[weights], y[weights]).objective, rtol=0.01
    )


@pytest.mark.slow
def test_class_numbers_and_the_linear_kernel():
    X, labels = classification(n_classes=3)
    model = kernax.fit(Linear(), Softmax(), X, labels)
    assert model.converged and model.centers.shape == (3, 3)
    scores = np.asarray(model(X))
    loss = np.log(np.exp(scores).sum(1)) - scores[np.arange(len(X)), labels]
    assert_allclose(model.objective, (model.centers**2).sum() / 2 + loss.sum(), rtol=1e-4)


@pytest.mark.slow
def test_a_fit_out_of_time_resumes_from_its_checkpoint(tmp_path):
    def fit(**options):
        return kernax.fit(RBF(0.4), Hinge(), X, y, C=20.0, n_centers="all", solver="sgd", **options)

    hurried = fit(max_time=1e-9, checkpoint=tmp_path)
    assert not hurried.converged and any(tmp_path.iterdir())
    assert_allclose(fit(checkpoint=tmp_path).coef, fit().coef, rtol=1e-6)
    with pytest.raises(ValueError, match="max_time and checkpoint need Python"):
        jax.jit(lambda: fit(max_time=1.0))()


def test_pytree_rows_and_warm_start():
    class OnFirst(Kernel):
        def __call__(self, X, Z):
            return RBF(0.4)(X[0], Z[0])

    rows = (X, np.arange(len(X)))
    model = kernax.fit(OnFirst(), Hinge(), rows, y, C=30.0)
    assert_allclose(model.objective, kernax.fit(RBF(0.4), Hinge(), X, y, C=30.0).objective, rtol=0.01)
    assert kernax.fit(OnFirst(), Hinge(), rows, y, C=30.0, init=model).n_iter < model.n_iter / 2


def test_new_settings_and_nearby_sizes_compile_nothing(compilations):
    for n, C, gamma in (120, 1.0, 0.4), (111, 3, 1):
        compilations.clear()
        kernax.fit(RBF(gamma), Hinge(), X[:n], y[:n], C=C, key=jax.random.key(n))(X[:n])
    assert compilations == []


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y": (y + 1) / 2}, r"-1 or \+1 .* contains 0"),
        ({"y": y[:5]}, "X's 120 rows"),
        ({"C": -1.0}, "C must be greater than 0"),
        ({"C": np.ones(2)}, "vmap"),
        ({"sample_weight": 0 * y}, "sum of sample_weight"),
        ({"sample_weight": np.nan * y}, "sample_weight must be finite"),
        ({"solver": "smo"}, "'sgd' or 'exact'"),
        ({"n_centers": 0}, "n_centers must be"),
        ({"loss": Huber(-1.0)}, "delta"),
        (
            {"X": pd.DataFrame(X), "centers": pd.DataFrame(X)[[2, 1, 0]]},
            r"centers has the columns \[2, 1, 0\]",
        ),
        ({"memory_budget": "lots"}, "'2GB'"),
    ],
)
def test_bad_input_is_named(changes, message):
    with pytest.raises(ValueError, match=message):
        kernax.fit(**{"kernel": RBF(), "loss": Hinge(), "X": X, "y": y} | changes)


def test_core_leaves_scikit_learn_devices_and_config_alone():
    script = """
import sys, jax, kernax, jax._src.xla_bridge as bridge
kernax.fit, kernax.gram, kernax.kernels, kernax.losses
assert "sklearn" not in sys.modules
[getattr(kernax, name) for name in kernax.__all__]
assert not bridge.backends_are_initialized() and not jax.config.jax_enable_x64
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def least_squares(X, y, C, kernel):
    """The float64 model of the squared loss with an intercept, as coefficients and that intercept."""
    ones = np.ones((len(X), 1))
    system = np.block([[kernel(X, X) + np.eye(len(X)) / C, ones], [ones.T, 0 * ones[:1]]])
    *coef, intercept = np.linalg.solve(system, np.append(y, 0))
    return np.array(coef), intercept


def gaussian(gamma):
    return lambda X, Z: np.exp(-gamma * cdist(X, Z, "sqeuclidean"))


@pytest.mark.parametrize(
    ("kernel", "formula", "C", "x_offset", "y_offset"),
    [
        (RBF(0.02), gaussian(0.02), 1e7, 0, 0),
        (2 * RBF(0.02), lambda X, Z: 2 * gaussian(0.02)(X, Z), 1e7, 0, 0),
        (RBF(0.4), gaussian(0.4), 1.0, 0, 1e8),
        (Linear(), lambda X, Z: X @ Z.T, 1.0, 1e7, 0),
    ],
)
def test_a_model_that_float32_cannot_hold_stays_in_float64(kernel, formula, C, x_offset, y_offset):
    X, y = regression()
    coef, intercept = least_squares(X, y, C, formula)
    model = kernax.fit(kernel, Squared(), X + x_offset, y + y_offset, C=C, solver="exact")
    assert model.converged
    assert_allclose(model(0.9 * X + x_offset) - y_offset, formula(0.9 * X, X) @ coef + intercept, atol=1e-4)


def test_a_float64_model_keeps_its_digits_under_transformations():
    X, y = regression()
    model, new = kernax.fit(RBF(0.02), Squared(), X, y, C=1e7), 0.9 * X[:9]
    coef, intercept = least_squares(X, y, 1e7, gaussian(0.02))
    terms = gaussian(0.02)(new, X) * coef
    one_row = jax.jit(lambda x: model(x[None])[0])
    assert_allclose(jax.vmap(one_row)(new), terms.sum(1) + intercept, atol=1e-4)
    assert_allclose(jax.jit(lambda: model(new))(), terms.sum(1) + intercept, atol=1e-4)
    slopes = 0.04 * (terms @ X - terms.sum(1)[:, None] * new)
    assert_allclose(jax.vmap(jax.grad(one_row))(new), slopes, atol=1e-4)
    offsets = new[0] - X
    bends = 0.04**2 * (offsets.T * terms[0]) @ offsets - 0.04 * terms[0].sum() * np.eye(3)
    assert_allclose(jax.hessian(one_row)(new[0]), bends, atol=1e-4)


def test_a_differentiated_model_that_float32_ruins_is_not_converged():
    def total(C):
        model = kernax.fit(RBF(0.02), Squared(), *regression(), C=C)
        return model.objective, model.converged

    assert [bool(jax.grad(total, has_aux=True)(C)[1]) for C in (1.0, 1e7)] == [True, False]
