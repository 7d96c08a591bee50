"""Each check finds the fault that it looks for."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cards import build, trace_for
from dry_run import posing_as
from faults import idle_waits, loose_products
from jax import lax
from samples import kernel_of

from kernax.fused.matvec import fused_matvec
from kernax.fused.tiling import Tiling

VECTOR = jax.ShapeDtypeStruct((1152,), np.float32)


def test_loose_product_is_found():
    def products(x):
        return lax.fori_loop(0, 3, lambda _, y: y * (x @ y), jnp.dot(x, x, precision="highest") * x)

    assert len(loose_products(jax.make_jaxpr(products)(VECTOR))) == 1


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
    assert len(idle_waits(build(card, trace_for(card, loop, VECTOR)).hlo)) == n_faults


def test_spill_is_found(card):
    X = jax.ShapeDtypeStruct((1024, 4), np.float32)
    product = functools.partial(fused_matvec, card.hardware(is_fused=True), tiling=Tiling(2, 128, 2))
    with posing_as(card, is_fused=True):
        traced = trace_for(card, product, kernel_of("exponential", 4), X, X, X, np.int32([0, 0]))
        assert build(card, traced).spills[0] > 0
