"""Checkpoints, centres and γ are matched by what they are, or refused."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from problems import regression
from sklearn.base import clone
from sklearn.metrics.pairwise import rbf_kernel

import kernax
from kernax._runtime.fingerprint import fingerprint
from kernax.kernels import ConditionalExpectation, Kernel
from kernax.losses import Loss


def own_kernel(scale):
    class Own(Kernel):
        def __call__(self, X, Z):
            return scale * X @ Z.T

    return Own()


def own_loss(power):
    class Own(Loss):
        def value(self, y, f):
            return jnp.abs(y - f) ** power

    return Own()


def defined(source):
    namespace = {"__name__": "script"}
    exec(source, namespace)
    return namespace["f"]


MAKERS = {
    "a kernel class": own_kernel,
    "a loss class": own_loss,
    "a closure in a kernel": lambda value: ConditionalExpectation(lambda X: -value * X**2, np.ones(3)),
    "a partial": lambda value: functools.partial(rbf_kernel, gamma=value),
    "a jitted closure": lambda value: jax.jit(lambda x: value * x),
    "a global": lambda value: defined(f"width = {value}\ndef f(x): return width * x"),
    "edited code": lambda value: defined(f"def f(x): return {value} * x + f(x - 1)"),
    "a schedule": lambda value: optax.adam(optax.linear_schedule(1.0, 0.1, value)),
    "the middle of a long array": lambda value: np.insert(np.zeros(4000), 2000, value),
    "long strings": lambda value: np.array([f"{value:>40}"], np.dtypes.StringDType()),
    "column names": lambda value: pd.DataFrame({str(value): [1.0]}),
    "a key": jax.random.key,
    "a generator": lambda value: np.random.RandomState(value).get_state(),
}


@pytest.mark.parametrize("name", MAKERS)
def test_a_fingerprint_follows_state_and_not_addresses(name):
    first, again, other = map(MAKERS[name], (2, 2, 3))
    assert fingerprint(first) == fingerprint(again) != fingerprint(other)


@pytest.mark.slow
def test_a_fingerprint_is_the_same_in_another_process():
    script = "from test_identity import *; print(fingerprint([make(2) for make in MAKERS.values()]))"
    outputs = {
        subprocess.check_output(
            [sys.executable, "-c", script],
            cwd=Path(__file__).parent,
            env=os.environ | {"PYTHONHASHSEED": seed},
        )
        for seed in "12"
    }
    assert len(outputs) == 1


def test_a_checkpoint_knows_a_kernel_function_by_its_values(tmp_path):
    (X, y), state = regression(), {"gamma": 5.0, "calls": 0}

    def kernel(A, B):
        state["calls"] += 1
        return rbf_kernel(A, B, gamma=state["gamma"])

    model = kernax.SVR(kernel=kernel, checkpoint=tmp_path)
    assert_array_equal(clone(model).fit(X, y).predict(X), model.fit(X, y).predict(X))
    state["gamma"] = 0.1
    with pytest.raises(ValueError, match="other settings"):
        model.fit(X, y)


@pytest.mark.parametrize("size", [0, 100, -1])
def test_a_damaged_checkpoint_names_a_remedy_that_works(size, tmp_path):
    X, y = regression()
    model = kernax.SVR(checkpoint=tmp_path)
    expected, path = model.fit(X, y).predict(X), tmp_path / "run-00001.npz"
    path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(ValueError, match=r"run-00001\.npz is cut short or damaged.*Delete it"):
        model.fit(X, y)
    path.unlink()
    assert_array_equal(model.fit(X, y).predict(X), expected)


@pytest.mark.parametrize(
    "build",
    [
        lambda **named: kernax.KernelRidge(kernel="rbf", **named),
        pytest.param(lambda **named: kernax.KernelRegressor(random_state=0, **named), marks=pytest.mark.slow),
        pytest.param(
            lambda **named: kernax.GradientSearchCV(kernax.KernelRidge(kernel="rbf", **named), max_iter=2),
            marks=pytest.mark.slow,
        ),
    ],
)
def test_centres_and_gamma_are_matched_by_feature_name(build, tmp_path):
    X, y = regression()
    X = pd.DataFrame(X + np.array([0, 10, 20]), columns=list("abc"))
    expected = build(centers=X[:20].to_numpy(), gamma=np.array([1, 0.01, 0.1])).fit(X, y).predict(X)
    model = build(centers=X[:20][list("cab")], gamma=pd.Series({"b": 0.01, "c": 0.1, "a": 1}))
    assert_allclose(model.fit(X, y).predict(X), expected, atol=1e-6)
    kernax.save(model, tmp_path / "model")
    assert_allclose(kernax.load(tmp_path / "model").fit(X, y).predict(X), expected, atol=1e-6)
    with pytest.raises(ValueError, match="centers lacks X's feature 'c'"):
        build(centers=X[:20].rename(columns={"c": "z"})).fit(X, y)
