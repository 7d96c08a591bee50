"""A loop over short vectors as one GPU kernel. Under `vmap`, each problem gets a multiprocessor."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from kernax._runtime.arrays import Array
from kernax._runtime.hardware import Hardware
from kernax.fused.launch import launch


def _layout(length: int) -> Any:
    return plgpu.Layout.WG_STRIDED((length,), vec_size=1)


class InRegisters:
    """Entries of vectors that are spread over many threads, and so can only be reached through masks."""

    @staticmethod
    def whole(constant: Any) -> Array:
        return plgpu.load(constant, layout=_layout(constant.shape[0]), optimized=False)

    @staticmethod
    def positions(length: int) -> Array:
        return plgpu.broadcasted_iota(jnp.int32, (length,), 0, layout=_layout(length))

    @classmethod
    def at(cls, array: Any, index: Array) -> Array:
        if not isinstance(array, jax.Array) or isinstance(array, jax.Ref):
            return array[index] if len(array.shape) == 1 else cls.whole(array.at[index])
        return jnp.sum(jnp.where(cls.positions(len(array)) == index, array, jnp.zeros((), array.dtype)))

    @classmethod
    def put(cls, array: Array, index: Array, value: Array) -> Array:
        return jnp.where(cls.positions(len(array)) == index, value.astype(array.dtype), array)

    @staticmethod
    def largest(values: Array) -> Array:
        return values.max()


def as_one_kernel(loop: Callable[..., Any], hardware: Hardware, constants: Any, start: Any) -> Any:
    """`loop(InRegisters, constants, start)`, which returns something like `start`.

    The arrays in `constants` stay in memory, to be read with `at` or `whole`. Every length must be a
    multiple of `WARPGROUP`.
    """
    inputs, structure = jax.tree.flatten(jax.tree.map(jnp.atleast_1d, (constants, start)))

    def read(reference: Any, like: Array) -> Any:
        return reference if like.ndim else reference[0]

    def body(*references: Any) -> None:
        given = jax.tree.unflatten(structure, references[: len(inputs)])
        fixed, state = jax.tree.map(read, given, (constants, start))
        state = jax.tree.map(lambda leaf: InRegisters.whole(leaf) if leaf.shape else leaf, state)
        for result, value in zip(references[len(inputs) :], loop(InRegisters, fixed, state), strict=True):
            result[... if value.ndim else 0] = value

    types = [jax.ShapeDtypeStruct(leaf.shape or (1,), leaf.dtype) for leaf in start]
    end = launch(body, hardware, out_type=types, kernel_name="fused_loop")(*inputs)
    return start._make(leaf.reshape(like.shape) for leaf, like in zip(end, start, strict=True))
