"""Forward and second derivatives through `fit`, against gradients and their differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from problems import regression
from test_gradients import CENTERS, outcome, point_for

import kernax
from kernax.kernels import RBF, Linear

pytestmark = pytest.mark.filterwarnings("error")


def along_a_direction(point):
    return jax.tree.map(lambda value: np.random.default_rng(2).normal(size=np.shape(value)) / 10, point)


def assert_agrees_with_gradients(function, point):
    direction, gradient = along_a_direction(point), jax.grad(function)
    slope = sum(np.vdot(own, direction[name]) for name, own in gradient(point).items())
    assert_allclose(jax.jvp(function, [point], [direction])[1], slope, rtol=1e-5)
    above, below = (
        gradient(jax.tree.map(lambda x, d, h=h: x + h * d, point, direction)) for h in (1e-4, -1e-4)
    )
    for name, found in jax.jvp(gradient, [point], [direction])[1].items():
        expected = (above[name] - below[name]) / 2e-4
        assert_allclose(found, expected, atol=1e-3 * np.abs(expected).max() + 1e-7, err_msg=name)


@pytest.mark.slow
@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("name", ["hinge", "huber", "epsilon_insensitive", "softmax", "joint_hinge"])
def test_every_kind_of_loss(name):
    point, labels = point_for(name)
    assert_agrees_with_gradients(outcome(name, labels), point)


@pytest.mark.slow
@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("options", [{"kernel": lambda _: Linear()}, {"fit_intercept": False}, {}])
def test_features_centres_and_no_intercept(options):
    point, _ = point_for("squared")
    assert_agrees_with_gradients(
        outcome("squared", None, **options), point | ({} if options else {"centers": CENTERS})
    )


@pytest.mark.parametrize(
    "twice",
    [
        jax.hessian,
        pytest.param(lambda function: jax.grad(jax.grad(function)), marks=pytest.mark.slow),
        pytest.param(lambda function: jax.jacfwd(jax.jacfwd(function)), marks=pytest.mark.slow),
        pytest.param(lambda function: jax.jit(jax.hessian(function)), marks=pytest.mark.slow),
        pytest.param(lambda function: jax.grad(jax.jit(jax.grad(function))), marks=pytest.mark.slow),
    ],
)
def test_each_way_to_a_second_derivative_in_float32(twice):
    X, y = regression(60)

    def by_formula(gamma):
        K = jnp.exp(-gamma * jnp.sum((X[:, None] - X) ** 2, axis=2))
        return jnp.sum(jnp.linalg.solve(K + jnp.eye(60) / 3, y) ** 2)

    def by_fit(gamma):
        return jnp.sum(
            kernax.fit(RBF(gamma), kernax.losses.Squared(), X, y, C=3.0, fit_intercept=False).coef ** 2
        )

    assert_allclose(twice(by_fit)(0.5), jax.hessian(by_formula)(0.5), rtol=1e-3)


def test_too_many_rows_for_a_jacobian_are_refused():
    X, y = regression(1000)
    with pytest.raises(MemoryError, match=r"use jax\.grad"):
        jax.jacfwd(
            lambda C: kernax.fit(RBF(), kernax.losses.Squared(), X, y, C=C, memory_budget=55).objective
        )(1.0)
