import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from problems import LOSSES

from kernax import losses
from kernax.losses.base import Tangent

BUILT_IN = {
    "hinge": losses.Hinge(),
    "squared_hinge": losses.SquaredHinge(),
    "huberized_hinge": losses.HuberizedHinge(),
    "logistic": losses.Logistic(),
    "epsilon_insensitive": losses.EpsilonInsensitive(0.1),
    "absolute": losses.Absolute(),
    "huber": losses.Huber(0.3),
    "quantile": losses.Quantile(0.8),
    "squared": losses.Squared(),
}
move = jax.jit(lambda loss, *arguments: loss.move_tangent(*arguments))


@pytest.mark.parametrize("name", BUILT_IN)
def test_value_and_dual_form_match_the_definition(name, float64):
    loss, f = BUILT_IN[name], np.linspace(-3, 3, 60)
    y = np.resize([1.0, -1.0], 60)
    assert_allclose(loss.value(y, f), LOSSES[name](y, f), atol=1e-12)
    if isinstance(loss, losses.PiecewiseQuadratic):
        lower, upper, epsilon, ridge = loss.dual_form(y)
        p = np.clip(np.linspace(-10, 10, 4001)[:, None], lower, upper)
        assert_allclose(
            np.max(p * (y - f) - epsilon * abs(p) - ridge * p**2 / 2, 0), LOSSES[name](y, f), atol=1e-4
        )


@pytest.mark.parametrize("loss", [*BUILT_IN.values(), losses.Softmax(), losses.MulticlassHinge()], ids=repr)
@given(seed=st.integers(0, 99), step=st.floats(0.01, 100))
def test_tangents_lie_under_the_loss_and_come_to_touch_it(loss, seed, step):
    rng = np.random.default_rng(seed)
    y = np.eye(3)[rng.integers(3, size=30)]
    y = y if isinstance(loss, losses.JointLoss) else 2 * y - 1
    with jax.enable_x64(True):
        tangent = Tangent(0 * y, loss.pool(0 * y))
        for f, elsewhere in rng.normal(size=(3, 2, 30, 3)) * 2:
            tangent = move(loss, y, f, tangent, step)
            assert np.all(
                tangent.offset - loss.pool(tangent.pull * elsewhere) <= loss.per_problem(y, elsewhere) + 1e-9
            )
        tangent = move(loss, y, f, tangent, 1e6)
        assert_allclose(tangent.offset - loss.pool(tangent.pull * f), loss.per_problem(y, f), atol=0.02)
