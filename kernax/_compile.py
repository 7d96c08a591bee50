"""How programs are compiled."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax

from kernax._hardware import Hardware


def full_precision() -> AbstractContextManager:
    """Products inside keep all of float32's digits. A GPU's default of TF32 would ruin distances.

    A CPU always keeps them, and asking it to makes a product with one column several times slower.
    """
    return jax.default_matmul_precision("highest" if Hardware.current().is_gpu else None)


def compiled[Function: Callable[..., Any]](
    *static_names: str, donate: tuple[str, ...] = ()
) -> Callable[[Function], Function]:
    """`jax.jit`, with every product at full precision."""

    def decorate(function: Function) -> Any:
        @functools.wraps(function)
        def precise(*args: Any, **kwargs: Any) -> Any:
            with full_precision():
                return function(*args, **kwargs)

        return jax.jit(precise, static_argnames=static_names, donate_argnames=donate)

    return decorate


def is_traced(*trees: Any) -> bool:
    """Whether the values are out of Python's reach. Under `jit`, even work on constants is."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((trees, _unchanged(False))))


_unchanged = jax.jit(lambda value: value)
