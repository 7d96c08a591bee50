"""Features of zeros let nearby widths share programs, and must change no value."""

import numpy as np
import pytest

import kernax
from kernax import kernels
from kernax.matrices.padding import UNAFFECTED, padded_width, widen, widen_kernel

X = np.random.default_rng(0).random((6, 3)).astype(np.float32)
GAMMA = [0.3, 0.5, 0.9]
COMBINED = [
    kernels.RBF(GAMMA) + kernels.Cosine(),
    kernels.RBF() * kernels.Chi2(GAMMA),
    2 * kernels.RBF(GAMMA),
]
SINGLE = UNAFFECTED - {kernels.Cosine, *map(type, COMBINED)}


@pytest.mark.slow
@pytest.mark.parametrize(
    "kernel", [*COMBINED, *(kind(GAMMA) for kind in sorted(SINGLE, key=str))], ids=lambda k: type(k).__name__
)
def test_padding_changes_no_value(kernel):
    wide = widen(X, 4)
    assert np.allclose(widen_kernel(kernel, 4)(wide, wide), kernel(X, X), atol=1e-5)


def test_a_subclass_sees_the_features_as_they_are():
    class PerFeature(kernels.RBF):
        def __call__(self, X, Z):
            return super().__call__(X, Z) / X.shape[1]

    assert np.allclose(np.diag(kernax.gram(2 * PerFeature(), X)), 2 / 3)


def test_long_fits_get_little_padding():
    for n_features in range(1, 3000):
        width = padded_width(kernels.RBF(), np.empty((0, n_features)), n_rows=10000)
        assert n_features <= width <= 1.032 * n_features + 3


def test_nearby_numbers_of_features_share_programs(compilations):
    for n_features in 3, 2, 7, 16:
        rows = np.random.default_rng(0).normal(size=(120, n_features))
        assert kernax.SVC().fit(rows, rows[:, 0] > 0).score(rows, rows[:, 0] > 0) > 0.9
        if n_features == 3:
            compilations.clear()
    assert not compilations
