"""A block of inner products with all of its digits, on tensor cores where that is quicker."""

import jax
import jax.numpy as jnp
from jax import lax

from kernax._runtime.arrays import Array
from kernax._runtime.hardware import Hardware

# A row is scaled until its largest entry is just under 2 to this power, near the top of float16's range.
TOP_EXPONENT = 15


def inner_products(X: Array, Z: Array) -> Array:
    return _on_tensor_cores(X, Z) if Hardware.current().suits_tensor_cores(X, Z) else _plain(X, Z)


def _plain(X: Array, Z: Array) -> Array:
    return jnp.matmul(X, Z.T, precision=lax.Precision.HIGHEST)


@jax.custom_jvp
def _on_tensor_cores(X: Array, Z: Array) -> Array:
    (left, x_unit), (right, z_unit) = float16_factors(X, Z)
    return jnp.matmul(left, right.T, preferred_element_type=jnp.float32) * x_unit[:, None] * z_unit


# A tangent may lie anywhere in float32's range, and scaling it by its own size would not be linear.
_on_tensor_cores.defjvps(lambda dX, _, X, Z: _plain(dX, Z), lambda dZ, _, X, Z: _plain(X, dZ))


def float16_factors(X: Array, Z: Array) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    """For X and for Z, float16 rows three times as long, and each row's unit.

    Their inner products, times both units, are those of X and Z. A float32 is the sum of two float16 halves,
    and three of the four products of halves give its accuracy (Ootomo and Yokota, 2022). Tensor cores round
    towards zero, so the largest product comes last.
    """
    (x_high, x_low, x_unit), (z_high, z_low, z_unit) = _halves(X), _halves(Z)
    return (jnp.hstack([x_low, x_high, x_high]), x_unit), (jnp.hstack([z_high, z_low, z_high]), z_unit)


def _halves(rows: Array) -> tuple[Array, Array, Array]:
    """Two float16 matrices, and a power of two for each row, such that rows = (high + low) × unit."""
    _, exponent = jnp.frexp(jnp.abs(rows).max(1))
    unit = jnp.ldexp(jnp.float32(1), jnp.maximum(exponent - TOP_EXPONENT, jnp.finfo(jnp.float32).minexp))
    scaled = rows / unit[:, None]
    # Not a cast and back, which XLA would be free to drop.
    high = lax.reduce_precision(scaled, exponent_bits=5, mantissa_bits=10)
    return high.astype(jnp.float16), (scaled - high).astype(jnp.float16), unit
