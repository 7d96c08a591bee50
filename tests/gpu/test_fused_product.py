"""The fused product: on the GPU if there is one, and otherwise in the interpreter."""

import functools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from samples import PRODUCTS, kernel_of
from scipy.spatial.distance import cdist

import kernax
from kernax._runtime.hardware import HOPPER, using
from kernax.fused import matvec
from kernax.fused.launch import is_interpreted
from kernax.fused.matvec import fused_matvec
from kernax.kernels import RBF


def exact_block(name, X, Z):
    """In NumPy's float64, from each kernel's definition."""
    X, Z, d = X.astype(float), Z.astype(float), X.shape[1]
    r, inner = cdist(X, Z) / d**0.5, X @ Z.T / d
    if name == "sum":
        return np.tanh(inner) + 2 * (inner + 1) * (1 - cdist(X, Z, "cosine")) + (0.1 * inner + 1) ** 2.5
    return {
        "rbf": np.exp(-(r**2)),
        "per-feature": np.exp(-cdist(X, Z, "sqeuclidean", w=np.linspace(0, 2 / d, d))),
        "exponential": np.exp(-r),
        "powered": np.exp(-(r**1.3)),
        "matern": (1 + 5**0.5 * r + 5 * r**2 / 3) * np.exp(-(5**0.5) * r),
    }[name]


def operands(n_rows, n_columns, n_features, n_vectors):
    random = np.random.default_rng(n_features)
    X, Z, V = (
        random.standard_normal(shape, np.float32)
        for shape in [(n_rows, n_features), (n_columns, n_features), (n_columns, n_vectors)]
    )
    Z[:20] = X[:20]
    return X, Z, V


def assert_close(found, block, V, tolerance=2e-6):
    assert np.linalg.norm(found - block @ V) <= tolerance * np.linalg.norm(block @ V)


@pytest.fixture
def no_trials_yet():
    matvec._is_sound.cache_clear()
    yield
    matvec._is_sound.cache_clear()


@pytest.mark.parametrize(("name", "n_features", "n_vectors"), PRODUCTS)
def test_is_as_accurate_as_float32(name, n_features, n_vectors, fused):
    shape = (40, 140) if is_interpreted(fused) else (3000, 20000)
    X, Z, V = operands(*shape, n_features, n_vectors)
    found = jax.jit(functools.partial(fused_matvec, fused))(
        kernel_of(name, n_features), X, Z, V, np.int32(shape)
    )
    assert_close(found, exact_block(name, X, Z), V)


@pytest.mark.parametrize("route", ["own", "mma"])
def test_each_lane_works_to_its_own_sizes(route, fused, float64):
    """Several bands and segments, and more tiles in a segment than the pipeline has stages."""
    if route == "mma" and fused.capability == HOPPER:  # Hopper can also multiply as Blackwell does
        fused = fused._replace(capability=(12, 0))
    X, Z, V = operands(150, 600, 12, 1)
    sizes = np.int32([[150, 600], [30, 70]])
    vectors = np.stack([V * (np.arange(len(V)) < size)[:, None] for size in sizes[:, 1]]).astype(float)
    lanes = jax.vmap(functools.partial(fused_matvec, fused, kernel_of("rbf", 12), X, Z))
    found, block = jax.jit(lanes)(vectors, sizes), exact_block("rbf", X, Z)
    assert found.dtype == np.float64
    assert_close(found[0], block, vectors[0])
    assert_close(found[1, :30], block[:30], vectors[1])
    assert not found[1, 128:].any()


def test_long_sums_keep_their_digits(fused, float64, monkeypatch):
    """In plain float32, each tile after the first would be lost."""
    monkeypatch.setattr(matvec, "PROGRAMS", 1)
    X, V = np.zeros((640, 1), np.float32), np.where(np.arange(640) < 64, 1, 2.0**-26)[:, None]
    found = jax.jit(functools.partial(fused_matvec, fused, kernel_of("rbf", 1)))(
        X[:1], X, V, np.int32([1, 640])
    )
    assert_allclose(found, V.sum(), rtol=1e-12)


def test_matvec_takes_it_and_has_a_gradient(fused, no_trials_yet):
    X, Z, V = operands(30, 60, 3, 1)
    squares = cdist(X, Z, "sqeuclidean")
    with using(fused):
        total = jax.jit(jax.value_and_grad(lambda gamma: kernax.matvec(RBF(gamma), X, Z, V).sum())).trace(0.3)
        assert "fused_product" in str(total.jaxpr)
        found = total.lower().compile()(0.3)
    expected = [np.sum(factor * np.exp(-0.3 * squares) @ V) for factor in (1, -squares)]
    assert_allclose(found, expected, rtol=1e-4)


def refuse(*_):
    raise RuntimeError("out of shared memory")


def as_tf32(_, kernel, X, Z, V, sizes):
    return kernel(jax.lax.reduce_precision(X, 8, 10), Z) @ V


@pytest.mark.parametrize(
    ("stand_in", "message"), [(refuse, "fails.*shared memory"), (as_tf32, "wrong result")]
)
def test_gives_way_to_plain_xla(stand_in, message, fused, no_trials_yet, monkeypatch):
    monkeypatch.setattr(matvec, "fused_matvec", stand_in)
    jax.clear_caches()  # or an earlier trace would answer
    X, Z, V = operands(30, 60, 3, 1)
    with using(fused), pytest.warns(RuntimeWarning, match=f"fused product.*{message}.*plain XLA runs"):
        found = jax.jit(lambda V: kernax.matvec(RBF(1 / 3), X, Z, V))(V)
    assert_close(found, exact_block("rbf", X, Z), V)
