"""A loop over short vectors as one GPU kernel. Under `vmap`, each problem gets a multiprocessor."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from kernax._arrays import Array
from kernax._hardware import Hardware
from kernax.fused.launch import launch


class InRegisters:
    """Entries of vectors that are spread over many threads, and so can only be reached through masks."""

    @staticmethod
    def whole(constant: Any) -> Array:
        return constant[...]

    @staticmethod
    def at(array: Any, index: Array) -> Array:
        if not isinstance(array, jax.Array) or isinstance(array, jax.Ref):
            return array[index]
        return jnp.sum(jnp.where(jnp.arange(len(array), dtype=jnp.int32) == index, array, 0))

    @staticmethod
    def put(array: Array, index: Array, value: Array) -> Array:
        return jnp.where(jnp.arange(len(array), dtype=jnp.int32) == index, value.astype(array.dtype), array)

    @staticmethod
    def largest(values: Array) -> Array:
        return values.max()


def as_one_kernel(loop: Callable[..., Any], hardware: Hardware, constants: Any, start: Any) -> Any:
    """`loop(InRegisters, constants, start)`, which returns something like `start`.

    The arrays in `constants` stay in memory, to be read with `at` or `whole`. Every length must be a
    power of two.
    """

    def read(reference: Any, like: Array) -> Any:
        return reference if like.ndim else reference[0].astype(like.dtype)

    def body(constant_references: Any, start_references: Any, results: Any) -> None:
        state = jax.tree.map(lambda leaf: leaf[...], jax.tree.map(read, start_references, start))
        end = loop(InRegisters, jax.tree.map(read, constant_references, constants), state)
        for result, value in zip(jax.tree.leaves(results), jax.tree.leaves(end), strict=True):
            result[... if value.ndim else 0] = value

    inputs = jax.tree.map(jnp.atleast_1d, (constants, start))
    shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), inputs[1])
    (end,) = launch(body, hardware, n_warps=8, out_shape=(shapes,))(*inputs)
    return jax.tree.map(lambda leaf, like: leaf.reshape(like.shape), end, start)
