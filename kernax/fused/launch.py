"""Everything that names Pallas' Triton backend, which JAX 0.12 no longer has."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax

from kernax._hardware import Hardware


def launch(body: Callable[..., None], hardware: Hardware, n_warps: int, **layout: Any) -> Callable[..., Any]:
    """`pallas_call` for a GPU, or interpreted on any other hardware."""
    from jax.experimental import pallas

    if hardware.devices[0].platform == "cpu":
        return pallas.pallas_call(body, interpret=True, **layout)
    from jax.experimental.pallas import triton

    options = triton.CompilerParams(num_warps=n_warps, num_stages=3)
    return pallas.pallas_call(body, compiler_params=options, **layout)


def can_compile(function: Callable[..., Any], hardware: Hardware, *arguments: Any) -> bool:
    """Whether `function(hardware, *arguments)` compiles for this card. If not, the caller uses plain XLA."""
    leaves, structure = jax.tree.flatten(arguments)
    shapes = tuple(jax.ShapeDtypeStruct(jax.typeof(x).shape, jax.typeof(x).dtype) for x in leaves)
    return _compiles(function, hardware, structure, shapes)


@functools.cache
def _compiles(function: Callable[..., Any], hardware: Hardware, structure: Any, shapes: tuple) -> bool:
    try:
        jax.jit(functools.partial(function, hardware)).lower(*structure.unflatten(shapes)).compile()
    except Exception as error:  # JAX, Triton and the driver each fail in ways of their own
        warnings.warn(
            f"A fused kernel does not compile for {hardware.name} with JAX {jax.__version__}, "
            f"so plain XLA runs in its place. The cause: {str(error)[:300]}",
            RuntimeWarning,
            stacklevel=1,
        )
        return False
    return True
