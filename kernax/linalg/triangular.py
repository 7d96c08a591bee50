"""Products that skip the half of a matrix which is zero, or which mirrors the other half."""

import itertools

import jax.numpy as jnp
import numpy as np

from kernax._runtime.arrays import Array
from kernax._runtime.hardware import Hardware

# These skip 7/8 of what can be skipped, and each is one more product to compile.
MOST_STRIPS = 8


def _strips(length: int) -> list[slice]:
    count = np.clip(length // Hardware.current().sizes.shortest_strip, 1, MOST_STRIPS)
    return list(itertools.starmap(slice, itertools.pairwise(length * np.arange(count + 1) // count)))


def lower_times(lower: Array, B: Array) -> Array:
    """`lower @ B` for a lower-triangular matrix."""
    return jnp.vstack([lower[strip, : strip.stop] @ B[: strip.stop] for strip in _strips(len(lower))])


def times_own_transpose(A: Array) -> Array:
    """`A @ A.T`."""
    strips = [
        jnp.pad(A[strip] @ A[: strip.stop].T, ((0, 0), (0, len(A) - strip.stop))) for strip in _strips(len(A))
    ]
    lower = jnp.vstack(strips)
    return lower if len(strips) == 1 else jnp.where(jnp.tri(len(A), dtype=bool), lower, lower.T)
