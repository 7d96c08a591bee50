"""Each check finds the fault that it looks for."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cards import build, trace_for
from dry_run import posing_as
from faults import faults_of
from jax import lax
from samples import kernel_of

from kernax.fused.matvec import fused_matvec
from kernax.fused.tiling import Tiling

VECTOR = jax.ShapeDtypeStruct((1152,), np.float32)


def faults_in(function, card, *arguments, budget=2**30, pool=2**30):
    traced = trace_for(card, function, *arguments)
    return faults_of(traced, build(card, traced), budget, pool)


def test_excess_memory_is_found(card):
    def through_a_square(x):
        return lax.optimization_barrier(x[:, None] * x).sum(0)

    temporaries, total = faults_in(through_a_square, card, VECTOR, budget=2**20, pool=2**22)
    assert "over the budget" in temporaries and "over the card's" in total


def test_loose_product_is_found(card):
    def products(x):
        return lax.fori_loop(0, 3, lambda _, y: y * (x @ y), jnp.dot(x, x, precision="highest") * x)

    (fault,) = faults_in(products, card, VECTOR)
    assert "no stated precision" in fault


def halve(x):
    return x / (2 + x.max())


@pytest.mark.parametrize(
    ("loop", "n_faults"),
    [
        (lambda x: lax.while_loop(lambda x: x[0] > 1, halve, x), 1),
        (lambda x: lax.fori_loop(0, 99, lambda _, x: lax.cond(x[0] > 1, halve, jnp.cumsum, x), x), 1),
        (
            lambda x: lax.while_loop(
                lambda x: x[0] > 1, lambda x: lax.fori_loop(0, 99, lambda _, x: halve(x), x), x
            ),
            0,
        ),
    ],
    ids=["each-step", "branch", "bursts"],
)
def test_idle_wait_is_found(loop, n_faults, card):
    assert [fault.split(":")[0] for fault in faults_in(loop, card, VECTOR)] == [
        "waits for the host"
    ] * n_faults


def test_race_is_found(plain, monkeypatch):
    """Without its fence, the fused product may refill a stage that it is still reading."""
    monkeypatch.setattr("kernax.fused.strips.plgpu.commit_smem", lambda: None)
    monkeypatch.setattr("kernax.fused.matvec.PROGRAMS", 1)
    X = np.ones((320, 1), np.float32)
    product = functools.partial(fused_matvec, plain._replace(is_fused=True), kernel_of("rbf", 1))
    with pytest.raises(Exception, match="RACE DETECTED"):
        jax.jit(product)(X[:1], X, X, np.int32([1, 320])).block_until_ready()


def test_spill_is_found(card):
    X = jax.ShapeDtypeStruct((1024, 4), np.float32)
    product = functools.partial(fused_matvec, card.hardware(is_fused=True), tiling=Tiling(2, 128, 2))
    with posing_as(card, is_fused=True):
        (fault,) = faults_in(product, card, kernel_of("exponential", 4), X, X, X, np.int32([0, 0]))
    assert "spills" in fault
