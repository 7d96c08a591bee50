"""The programs of large fits, predictions and gradients, compiled for a card and read for faults."""

import warnings

import jax
import numpy as np
import pytest
from cards import build, trace_for
from dry_run import posing_as, programs_of
from faults import faults_of, loose_products

import kernax
from kernax import KernelClassifier, KernelRegressor, KernelRidge, kernels, losses
from kernax._runtime.hardware import AMPERE, HOPPER
from kernax._runtime.machine import budget_in_bytes

MNIST, COVTYPE = (60000, 784, 10), (464809, 54, 2)
CG, ROUND, LANES = "_advance(ConjugateGradients)", "_advance(Round)", "_advance(SideBySide)"
PREDICTION = "_group_products(KernelMatrix)"
# An estimator; its rows, features and classes; and programs that it must be seen to reach.
FITS = {
    "svc-mnist": (kernax.SVC(), MNIST, [LANES, PREDICTION]),
    "svc-stored": (
        kernax.SVC(memory_budget="9GB"),
        (20000, 784, 10),
        [LANES, "_table_on_device(KernelMatrix)"],
    ),
    "svc-covtype": (kernax.SVC(memory_budget=500), COVTYPE, ["_advance(Batch)", PREDICTION]),
    "ridge-cg": (KernelRidge(kernel="rbf"), (10**6, 10, 0), [CG, PREDICTION]),
    "ridge-cholesky": (KernelRidge(kernel="rbf"), (2304, 10, 0), ["_apply(Cholesky)"]),
    "ridge-linear": (KernelRidge(), (10**5, 54, 0), ["_solve(RidgeSystem)"]),
    # This budget is an 8 GB card's.
    "ridge-centres": (
        KernelRegressor("squared", solver="exact", n_centers=100000, memory_budget="3GB"),
        (10**6, 28, 0),
        [CG],
    ),
    "sgd": (KernelClassifier(solver="sgd", n_centers=16384), COVTYPE, [ROUND, PREDICTION]),
    "sgd-streamed": (
        KernelClassifier(solver="sgd", n_centers=1024, memory_budget=200),
        COVTYPE,
        ["learn(Learner)"],
    ),
    "newton": (KernelClassifier("logistic", solver="exact", n_centers="all"), (100000, 54, 2), [CG]),
    "joint-hinge": (
        KernelClassifier(multi_class="joint", solver="exact", n_centers="all"),
        (20000, 16, 26),
        ["_advance(JointHinge)"],
    ),
}


def check_fit(model, shape, expected, card, is_fused):
    """The text of all the programs, once each has been found sound."""
    (n_rows, n_features, n_classes), random = shape, np.random.default_rng(0)
    X = random.random((n_rows, n_features), np.float32)
    y = np.arange(n_rows) % n_classes if n_classes else random.random(n_rows)
    texts = []
    with posing_as(card, is_fused), warnings.catch_warnings(action="ignore"):
        programs = programs_of(lambda: model.fit(X, y).predict(X), card)
        assert {program.name for program in programs} >= set(expected)
        for name, traced, allows_float64 in programs:
            with jax.enable_x64(allows_float64):
                texts.append(assert_sound(name, traced, card, budget_in_bytes(model.memory_budget)).hlo)
    return "".join(texts)


def assert_sound(name, traced, card, budget):
    built = build(card, traced)
    assert faults_of(traced, built, budget, card.pool) == [], name
    return built


@pytest.mark.parametrize("name", FITS)
def test_fit_and_prediction(name, card):
    assert "mosaic_gpu" not in check_fit(*FITS[name], card, is_fused=False)


def test_fused_class_pairs(card):
    is_fused = card.capability >= AMPERE
    text = check_fit(kernax.NuSVC(nu=0.1), (50000, 32, 10), [LANES, PREDICTION], card, is_fused)
    assert ("fused_product" in text) == ("fused_loop" in text) == is_fused


def test_fused_stochastic_steps(card):
    is_fused = card.capability >= AMPERE
    text = check_fit(KernelClassifier(solver="sgd", n_centers=2048), COVTYPE, [ROUND], card, is_fused)
    assert ("fused_product" in text) == is_fused


def test_interior_point_method(card, float64):
    """The joint hinge turns to it only after more moves than a dry run makes, but a trace holds it."""

    def coefficients(X, y):
        return kernax.fit(kernels.RBF(0.1), losses.MulticlassHinge(), X, y, solver="exact").coef

    X, y = (jax.ShapeDtypeStruct((20000, width), float) for width in (16, 26))
    with posing_as(card, is_fused=False):
        built = assert_sound("interior", trace_for(card, coefficients, X, y), card, budget_in_bytes(None))
    assert "potrf" in built.hlo


@pytest.mark.parametrize(
    "options", [{"solver": "exact"}, {"solver": "sgd", "n_centers": 2048}], ids=["exact", "sgd"]
)
def test_gradient(options, card):
    def held_out_loss(gamma, X, y):
        model = kernax.fit(kernels.RBF(gamma), losses.Hinge(), X, y, **options)
        return (model(X) * y).sum()

    X, y = (jax.ShapeDtypeStruct(shape, np.float32) for shape in [(100000, 54), (100000,)])
    with posing_as(card, is_fused=False):
        traced = trace_for(card, jax.grad(held_out_loss, (0, 1)), 0.1, X, y)
        assert_sound("gradient", traced, card, budget_in_bytes(None))


@pytest.mark.parametrize(
    ("kernel", "loss", "options"),
    [
        (kernels.Linear(), losses.Hinge(), {"solver": "exact"}),
        (kernels.Linear(), losses.Squared(), {"solver": "exact"}),
        (kernels.Linear(), losses.Huber(), {}),
        (kernels.RBF(0.1), losses.Hinge(), {"solver": "exact", "n_centers": 64}),
        (kernels.RBF(0.1), losses.Squared(), {"solver": "exact", "n_centers": 64}),
        (kernels.Polynomial(0.1), losses.Squared(), {"solver": "exact"}),
        (kernels.Cosine(), losses.Logistic(), {"solver": "exact"}),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else type(value).__name__,
)
def test_other_traced_fits_state_their_precision(kernel, loss, options, card):
    def total(X, y):
        return kernax.fit(kernel, loss, X, y, **options)(X).sum() + kernel(X, X).sum()

    with posing_as(card, is_fused=False):
        jaxpr = jax.make_jaxpr(jax.grad(total))(np.ones((300, 20), np.float32), np.ones(300))
    assert loose_products(jaxpr) == []


def test_long_rows_use_tensor_cores_where_those_are_quicker(card):
    X = jax.ShapeDtypeStruct((10**5, 784), np.float32)
    with posing_as(card, is_fused=False):
        traced = trace_for(card, lambda X: kernax.matvec(kernels.RBF(0.1), X, X, X[:, 0]), X)
        built = assert_sound("product", traced, card, budget_in_bytes(None))
    assert ("bf16" in built.hlo.lower()) == (card.capability in (AMPERE, HOPPER, (10, 0)))
