"""Both fused kernels compile to a card's machine code, and spill no registers."""

import functools

import jax
import numpy as np
import pytest
from cards import build, trace_for
from dry_run import posing_as
from samples import PRODUCTS, kernel_of, working_set

from kernax._runtime.sizes import GPU
from kernax.fused.matvec import MOST_FEATURES, fused_matvec
from kernax.fused.tiling import BROADEST
from kernax.solvers.dual.smo import smo


@pytest.fixture(autouse=True)
def on_the_card(card, float64):
    with posing_as(card, is_fused=True):
        yield


@pytest.mark.parametrize(
    ("name", "n_features", "n_vectors"), [*PRODUCTS[:-1], ("matern", MOST_FEATURES, BROADEST)]
)
def test_product(name, n_features, n_vectors, card):
    X, V = (
        jax.ShapeDtypeStruct((10**6, n_features), np.float32),
        jax.ShapeDtypeStruct((10**6, n_vectors), float),
    )
    product = functools.partial(fused_matvec, card.hardware(is_fused=True))
    traced = trace_for(card, product, kernel_of(name, n_features), X, X, V, np.int32([0, 0]))
    assert build(card, traced).spills == [0]


@pytest.mark.parametrize(("form", "dtype"), [("svc", np.float32), ("nu", np.float64)])
def test_smo(form, dtype, card):
    problem, n_groups = working_set(form, GPU.working_set, dtype)
    loop = functools.partial(smo, n_groups=n_groups, is_fused=True)
    assert build(card, trace_for(card, loop, *problem, np.float64(0), np.int32(0))).spills == [0]
