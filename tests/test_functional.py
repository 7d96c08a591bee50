import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from problems import LOSSES, classification, features, minimum, objective, regression

import kernax
from kernax.kernels import RBF, Kernel, Linear
from kernax.losses import Hinge, Huber, Softmax

X, y = classification()


def hinge_objective(model, C, gamma=0.4):
    return objective(LOSSES["hinge"], model.centers, model.coef, model.intercept, X, y, C, gamma)


def test_direct_jitted_and_mapped_fits_all_reach_the_optimum():
    def fit(C, gamma, key):
        return kernax.fit(RBF(gamma), Hinge(), X, y, C=C, key=key, n_centers="all")

    Cs, gammas, keys = jnp.array([0.5, 20.0]), jnp.array([0.4, 1.0]), jax.random.split(jax.random.key(0))
    mapped = jax.jit(jax.vmap(fit))(Cs, gammas, keys)
    for i, (C, gamma) in enumerate(zip(Cs.tolist(), gammas.tolist(), strict=True)):
        best = minimum(LOSSES["hinge"], features(X, X, gamma), y, C)
        for model in fit(C, gamma, keys[i]), jax.tree.map(lambda leaf, i=i: leaf[i], mapped):
            assert model.converged and model.coef.dtype == model(X).dtype == np.float32
            assert_allclose([model.objective, hinge_objective(model, C, gamma)], best, rtol=0.01)


def test_constants_under_jit_and_given_centres():
    centers = np.random.default_rng(1).normal(size=(20, 3))
    model = jax.jit(lambda: kernax.fit(RBF(0.4), Hinge(), X, y, centers=centers))()
    assert_allclose(model.centers, centers, rtol=1e-6)
    assert_allclose(
        hinge_objective(model, 1), minimum(LOSSES["hinge"], features(X, centers, 0.4), y, 1), rtol=0.01
    )


def test_float32_trace_does_not_claim_what_rounding_forbids():
    X, y = regression()
    assert not jax.jit(lambda X: kernax.fit(RBF(0.01), Huber(), X, y, C=1e8, max_iter=60))(X).converged


def test_rows_of_weight_zero_are_absent():
    weights = np.arange(len(y)) % 3 > 0
    masked = kernax.fit(RBF(0.4), Hinge(), X, np.where(weights, y, -y), sample_weight=weights)
    assert not masked.coef[~weights].any()
    assert_allclose(
        masked.objective, kernax.fit(RBF(0.4), Hinge(), X[weights], y[weights]).objective, rtol=0.01
    )


def test_class_numbers_and_the_linear_kernel():
    X, labels = classification(n_classes=3)
    model = kernax.fit(Linear(), Softmax(), X, labels)
    assert model.converged and model.centers.shape == (3, 3)
    scores = np.asarray(model(X))
    loss = np.log(np.exp(scores).sum(1)) - scores[np.arange(len(X)), labels]
    assert_allclose(model.objective, (model.centers**2).sum() / 2 + loss.sum(), rtol=1e-4)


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
