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
    """Three of the four products of float16 halves give float32's accuracy (Ootomo and Yokota, 2022).

    Laid side by side, they are one matrix product. Tensor cores round towards zero, so the largest is last.
    """
    (x_high, x_low, x_unit), (z_high, z_low, z_unit) = _halves(X), _halves(Z)
    left, right = jnp.hstack([x_low, x_high, x_high]), jnp.hstack([z_high, z_low, z_high])
    return jnp.matmul(left, right.T, preferred_element_type=jnp.float32) * x_unit * z_unit.T


# A tangent may lie anywhere in float32's range, and scaling it by its own size would not be linear.
_on_tensor_cores.defjvps(lambda dX, _, X, Z: _plain(dX, Z), lambda dZ, _, X, Z: _plain(X, dZ))


def _halves(rows: Array) -> tuple[Array, Array, Array]:
    """Two float16 matrices, and a power of two for each row, such that rows = (high + low) × unit."""
    _, exponent = jnp.frexp(jnp.abs(rows).max(1, keepdims=True))
    unit = jnp.ldexp(jnp.float32(1), jnp.maximum(exponent - TOP_EXPONENT, jnp.finfo(jnp.float32).minexp))
    scaled = rows / unit
    # Not a cast and back, which XLA would be free to drop.
    high = lax.reduce_precision(scaled, exponent_bits=5, mantissa_bits=10)
    return high.astype(jnp.float16), (scaled - high).astype(jnp.float16), unit
