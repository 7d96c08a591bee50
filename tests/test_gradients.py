"""Gradients through `fit`, against central differences of float64 refits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from problems import classification, regression
from sklearn import kernel_ridge, svm
from sklearn.metrics.pairwise import rbf_kernel

import kernax
from kernax import losses
from kernax._runtime.hardware import Hardware
from kernax.kernels import RBF, AdditiveChi2, Linear, Sigmoid

LOSSES = {
    "hinge": lambda _: losses.Hinge(),
    "squared_hinge": lambda _: losses.SquaredHinge(),
    "huberized_hinge": lambda _: losses.HuberizedHinge(),
    "logistic": lambda _: losses.Logistic(),
    "joint_hinge": lambda _: losses.MulticlassHinge(),
    "softmax": lambda _: losses.Softmax(),
    "epsilon_insensitive": losses.EpsilonInsensitive,
    "absolute": lambda _: losses.Absolute(),
    "huber": losses.Huber,
    "quantile": losses.Quantile,
    "squared": lambda _: losses.Squared(),
}
RANDOM = np.random.default_rng(5)
X_NEW, CENTERS = RANDOM.normal(size=(20, 3)), RANDOM.normal(size=(12, 3))


def point_for(name, n=60):
    """Every kind of argument, and the labels if there are any."""
    loss = LOSSES[name](0.2)
    n_classes = 3 if isinstance(loss, losses.JointLoss) else 2 * loss.needs_signs
    X, y = classification(n, n_classes=n_classes) if n_classes else regression(n)
    weights = np.random.default_rng(1).uniform(0.5, 1.5, n)
    point = {
        "gamma": np.array([0.5, 0.2, 0.3]),
        "C": 3.0,
        "shape": 0.2,
        "weights": weights,
        "X": X,
        "new": X_NEW,
    }
    return (point, y) if n_classes else (point | {"y": y}, None)


def summary(values):
    return jnp.sum(jnp.sin(values * (1 + jnp.arange(values.size).reshape(values.shape) % 3) / 3))


def outcome(name, labels, kernel=RBF, **options):
    def function(p):
        model = kernax.fit(
            kernel(p["gamma"]),
            LOSSES[name](p["shape"]),
            p["X"],
            p.get("y", labels),
            C=p["C"],
            sample_weight=p["weights"],
            centers=p.get("centers"),
            **{"solver": "exact", "tol": 1e-10} | options,
        )
        return summary(model(p["new"])) + model.objective / 50

    return function


def assert_matches_differences(gradient, function, point, step=1e-5, share=0):
    """Along a random direction in each kind of argument. It may be off by a `share` of its length."""
    for name, value in point.items():
        direction = np.random.default_rng(2).normal(size=np.shape(value))
        ahead, behind = (function(point | {name: value + sign * step * direction}) for sign in (1, -1))
        slope = np.sum(gradient[name] * direction)
        atol = 1e-5 + share * np.linalg.norm(gradient[name])
        assert_allclose(slope, (ahead - behind) / (2 * step), rtol=1e-3, atol=atol, err_msg=name)


@pytest.mark.parametrize("name", LOSSES)
def test_every_loss_and_argument(name, float64):
    point, labels = point_for(name)
    function = outcome(name, labels)
    assert_matches_differences(jax.grad(function)(point), function, point)


@pytest.mark.parametrize("name", ["hinge", "epsilon_insensitive", "squared"])
def test_against_scikit_learns_refits(name, float64):
    point, labels = point_for(name)
    point["gamma"] *= 4  # LIBSVM keeps its kernel in float32, which a wide one would magnify

    def theirs(p):
        X, new = (p[key] * np.sqrt(p["gamma"]) for key in ("X", "new"))
        shared = {"kernel": "precomputed", "C": p["C"], "tol": 1e-10}
        model = {
            "hinge": svm.SVC(**shared),
            "epsilon_insensitive": svm.SVR(epsilon=p["shape"], **shared),
            "squared": kernel_ridge.KernelRidge(1 / p["C"], kernel="precomputed"),
        }[name].fit(rbf_kernel(X, gamma=1), p.get("y", labels), sample_weight=p["weights"])
        return summary(getattr(model, "decision_function", model.predict)(rbf_kernel(new, X, gamma=1)))

    def ours(p):
        options = {"solver": "exact", "tol": 1e-10, "fit_intercept": name != "squared"}
        loss, y = LOSSES[name](p["shape"]), p.get("y", labels)
        model = kernax.fit(RBF(p["gamma"]), loss, p["X"], y, C=p["C"], sample_weight=p["weights"], **options)
        return summary(model(p["new"]))

    assert_matches_differences(jax.grad(ours)(point), theirs, point, step=3e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["hinge", "softmax", "huber", "squared"])
def test_centres(name, float64):
    point, labels = point_for(name)
    point, function = point | {"centers": CENTERS}, outcome(name, labels)
    assert_matches_differences(jax.grad(function)(point), function, point)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("epsilon_insensitive", {"n_centers": 12}),
        ("hinge", {"fit_intercept": False}),
        ("hinge", {"kernel": lambda _: Linear()}),
        ("squared", {"kernel": lambda _: Linear()}),
        ("squared", {"kernel": Sigmoid}),
        ("huber", {"kernel": lambda gamma: gamma[0] * RBF(gamma[1]).on([0, 1]) + gamma[2] * Linear()}),
    ],
)
def test_other_models(name, options, float64):
    point, labels = point_for(name)
    function = outcome(name, labels, **options)
    assert_matches_differences(jax.grad(function)(point), function, point)


@pytest.mark.slow
def test_a_kernel_with_a_zero_diagonal(float64):
    point, labels = point_for("hinge")
    point |= {name: np.exp(point[name]) for name in ("X", "new")}
    function = outcome("hinge", labels, AdditiveChi2)
    assert_matches_differences(jax.grad(function)(point), function, point)


@pytest.mark.slow
def test_several_targets(float64):
    point, _ = point_for("epsilon_insensitive")
    point["y"] = np.column_stack([point["y"], point["X"][:, 1] ** 2])
    function = outcome("epsilon_insensitive", None)
    assert_matches_differences(jax.grad(function)(point), function, point)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "is_traced"), [("squared", False), ("epsilon_insensitive", False), ("huber", True)]
)
def test_float32_at_a_realistic_size(name, is_traced):
    point, _ = point_for(name, n=2600)
    point |= {"shape": 0.2 if name != "huber" else 1.0, "C": 1.0}
    derive = jax.grad(outcome(name, None, tol=1e-4))
    gradient = (jax.jit(derive) if is_traced else derive)(point)
    with jax.enable_x64(True):
        expected = jax.grad(outcome(name, None, tol=1e-7))(point)
    for key in "gamma", "C", "X":
        assert np.linalg.norm(gradient[key] - expected[key]) < 0.02 * np.linalg.norm(expected[key]), key


@pytest.mark.slow
def test_jit_and_vmap_over_settings_and_folds(float64):
    X, y = classification(60)
    folds = np.arange(60) % 3 == np.arange(3)[:, None]

    def held_out_loss(logs, is_held_out):
        gamma, C = jnp.exp(logs)
        model = kernax.fit(
            RBF(gamma), losses.Hinge(), X, y, C=C, sample_weight=1.0 - is_held_out, solver="exact", tol=1e-8
        )
        return jnp.sum(is_held_out * jax.nn.softplus(-y * model(X)))

    logs = np.log([[0.3, 1.0], [0.5, 10.0], [1.0, 3.0]])
    mapped = jax.jit(jax.vmap(jax.grad(held_out_loss)))(logs, folds)
    assert_allclose(mapped, list(map(jax.grad(held_out_loss), logs, folds)), rtol=1e-5)


class Pinball(losses.Loss):
    quantile: float

    def value(self, y, f):
        return jnp.maximum(self.quantile * (y - f), (self.quantile - 1) * (y - f))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "n_centers", "loss"),
    [("hinge", "all", None), ("huber", 30, None), ("joint_hinge", 30, None), ("quantile", 30, Pinball)],
)
def test_stochastic_fits_point_the_same_way(name, n_centers, loss):
    point, labels = point_for(name, n=1000)
    X, y = point["X"], point.get("y", labels)
    new_X, new_y = regression(500, seed=1) if labels is None else classification(500, 3, 1, len(set(labels)))
    new_y = np.eye(3)[new_y] if name == "joint_hinge" else new_y

    def held_out_loss(logs, loss, solver):
        options = {"solver": solver, "n_centers": n_centers}
        model = kernax.fit(RBF(jnp.exp(logs[:3])), loss(0.3), X, y, C=jnp.exp(logs[3]), **options)
        return LOSSES[name](0.3).value(new_y, model(new_X)).mean()

    logs = np.log([0.1, 0.3, 0.3, 0.1])
    rough = jax.grad(held_out_loss)(logs, loss or LOSSES[name], "sgd")
    exact = jax.grad(held_out_loss)(logs, LOSSES[name], "exact")
    lengths = np.linalg.norm([rough, exact], axis=1)
    assert rough @ exact > 0.95 * lengths.prod() and 0.5 < lengths[0] / lengths[1] < 2


DEFAULT_FITS = [
    ("epsilon_insensitive", {}),
    pytest.param("joint_hinge", {}, marks=pytest.mark.slow),
    pytest.param("quantile", {"kernel": lambda _: Linear()}, marks=pytest.mark.slow),
]


@pytest.mark.parametrize(("name", "options"), DEFAULT_FITS)
def test_default_fits_have_the_true_gradient_with_and_without_jit(name, options):
    point, labels = point_for(name)
    point["C"] = 30.0
    derive = jax.grad(outcome(name, labels, solver="auto", tol=None, **options))
    for gradient in derive(point), jax.jit(derive)(point):
        with jax.enable_x64(True):
            gradient = jax.tree.map(np.asarray, gradient)
            assert_matches_differences(gradient, outcome(name, labels, **options), point, share=0.01)


def test_a_gradient_that_cannot_be_solved_for_is_refused():
    X, y = regression(60)
    with pytest.raises(FloatingPointError, match="no gradient"):
        jax.grad(lambda C: jnp.inf * kernax.fit(RBF(0.3), losses.Squared(), X, y, C=C).coef[0])(3.0)


@pytest.mark.parametrize("options", [{"kernel": lambda _: Linear()}, {"n_centers": 12}])
@pytest.mark.parametrize("name", ["hinge", "squared"])
def test_every_traced_product_states_its_precision_on_a_gpu(name, options, monkeypatch):
    """Left unstated, it is TF32's ten bits. Nothing is compiled here."""
    monkeypatch.setattr(Hardware, "current", classmethod(lambda cls: cls.of(None)._replace(is_gpu=True)))
    point, labels = point_for(name)
    text = jax.jit(jax.grad(outcome(name, labels, **options))).lower(point).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert products and all("HIGHEST" in line for line in products)


def test_no_free_support_vectors(float64):
    point, labels = point_for("hinge")
    point = {"gamma": point["gamma"], "C": 0.01, "X": point["X"]}

    def function(p):
        return outcome("hinge", labels)(p | {"shape": 0, "weights": None, "new": X_NEW})

    assert np.allclose(
        np.abs(kernax.fit(RBF(0.3), losses.Hinge(), point["X"], labels, C=0.01, solver="exact").coef), 0.01
    )
    assert_matches_differences(jax.grad(function)(point), function, point)


@pytest.mark.slow
def test_repeated_support_vectors_share_a_gradient(float64):
    point, labels = point_for("hinge")
    twice = point | {"X": np.tile(point["X"], (2, 1)), "weights": np.tile(point["weights"], 2) / 2}
    once = jax.grad(outcome("hinge", labels))(point)
    repeated = jax.grad(outcome("hinge", np.tile(labels, 2)))(twice)
    assert_allclose(repeated["gamma"], once["gamma"], rtol=1e-4)
    assert_allclose(repeated["C"], once["C"], rtol=1e-4)
    assert_allclose(repeated["X"].reshape(2, 60, 3).sum(0), once["X"], atol=1e-4)


@pytest.mark.slow
def test_hard_margin_and_rows_of_weight_zero(float64):
    point, labels = point_for("hinge")
    point |= {"weights": point["weights"] * (np.arange(60) > 4), "gamma": np.ones(3)}
    function = outcome("hinge", labels)
    gradient, nudged = jax.grad(function)(point), point["weights"] + 1e-6 * (np.arange(60) <= 4)
    assert_allclose(
        gradient["weights"][:5].sum(),
        (function(point | {"weights": nudged}) - function(point)) / 1e-6,
        rtol=1e-3,
    )

    def hard(p):
        return function(point | {"C": np.inf} | p)

    assert_matches_differences(jax.grad(hard)({"gamma": np.ones(3)}), hard, {"gamma": np.ones(3)})


@pytest.mark.slow
def test_gradient_holds_no_square_matrix():
    def objective(gamma, X, y):
        return kernax.fit(RBF(gamma), losses.Hinge(), X, y, solver="exact")(X).sum()

    n = 100_000
    shapes = [jax.ShapeDtypeStruct(shape, np.float32) for shape in [(), (n, 3), (n,)]]
    assert (
        jax.jit(jax.grad(objective)).lower(*shapes).compile().memory_analysis().temp_size_in_bytes < n**2 / 25
    )
