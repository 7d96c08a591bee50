"""How functions are compiled."""

import functools
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp

from kernax._runtime.arrays import namespace
from kernax._runtime.hardware import Hardware
from kernax._runtime.programs import ArrayType, Call, program_for


def full_precision() -> AbstractContextManager:
    """Products inside keep all of float32's digits. A GPU's default of TF32 would ruin distances.

    A CPU always keeps them, and asking it to makes a product with one column several times slower.
    """
    return jax.default_matmul_precision("highest" if Hardware.current().is_gpu else None)


def compiled[Function: Callable[..., Any]](
    *static_names: str, donate: tuple[str, ...] = ()
) -> Callable[[Function], Function]:
    """`jax.jit`, with every product at full precision, and with its programs kept on disk."""

    def decorate(function: Function) -> Any:
        @functools.wraps(function)
        def precise(*args: Any, **kwargs: Any) -> Any:
            with full_precision():
                return function(*args, **kwargs)

        jitted = jax.jit(precise, static_argnames=static_names, donate_argnames=donate)
        names = list(inspect.signature(function).parameters)

        @functools.wraps(function)
        def run(*args: Any, **kwargs: Any) -> Any:
            arguments = dict(zip(names, args, strict=False), **kwargs)
            statics = tuple((name, arguments.pop(name)) for name in static_names if name in arguments)
            leaves, structure = jax.tree.flatten(arguments)
            hardware = Hardware.current()
            if jax.config.jax_disable_jit or is_traced(leaves) or not _is_on_one_device(leaves, hardware):
                return jitted(*args, **kwargs)
            types = tuple(map(ArrayType.of, leaves))
            call = Call(precise, statics, structure, types, donate, hardware, jax.config.jax_enable_x64)
            program = program_for(call)
            return program.structure.unflatten(program.executable(*leaves))

        vars(run).update(lower=jitted.lower, eval_shape=jitted.eval_shape)
        return run

    return decorate


def _is_on_one_device(leaves: list[Any], hardware: Hardware) -> bool:
    shardings = {leaf.sharding for leaf in leaves if isinstance(leaf, jax.Array)}
    return len(hardware.devices) == 1 and all(own.device_set == {*hardware.devices} for own in shardings)


def is_traced(*trees: Any) -> bool:
    """Whether the values are out of Python's reach. Under `jit`, even work on constants is."""
    return namespace(trees, jax.lax.stop_gradient(False)) is jnp
