"""How programs are compiled. All that leans on the behaviour of particular XLA versions is here."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from kernax._hardware import Hardware

Function = TypeVar("Function", bound=Callable[..., Any])

# With these, JAX 0.10 compiles for the CPU in half the time. Its exp is then several times slower, except
# in float32 where it is fused with a large product.
_LEAN = {"xla_cpu_use_fusion_emitters": False, "xla_cpu_prefer_vector_width": 512}


def compiled(
    *static_names: str, donate: tuple[str, ...] = (), lean: bool = False
) -> Callable[[Function], Function]:
    """`jax.jit`, with every product at full precision: a GPU's default of TF32 ruins distances.

    A `lean` program compiles sooner, but suits only float32 kernels and cannot be called under a trace.
    """

    def decorate(function: Function) -> Any:
        @functools.wraps(function)
        def precise(*args: Any, **kwargs: Any) -> Any:
            with jax.default_matmul_precision("highest"):
                return function(*args, **kwargs)

        options = _LEAN if lean and jax.__version_info__ < (0, 11) else None
        return jax.jit(
            precise, static_argnames=static_names, donate_argnames=donate, compiler_options=options
        )

    return decorate


def is_traced(*trees: Any) -> bool:
    """Whether the values are out of Python's reach. Under `jit`, even work on constants is."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((trees, _unchanged(False))))


_unchanged = jax.jit(lambda value: value)


def as_one_function(loop: Callable[..., Any], *arguments: Any) -> Any:
    """`loop(*arguments)`, compiled to one native function and not to a sequence of dispatched operations.

    A loop over short vectors then runs five times faster. From JAX 0.12, XLA does this unasked.
    `loop` must take every array that it uses as an argument.
    """
    if Hardware.current().is_gpu or jax.__version_info__ >= (0, 12):
        return loop(*arguments)
    from jax.experimental.scheduling_groups import xla_metadata_call

    # XLA aborts if it finds an argument of such a call unused, so an entry of each is returned too.
    @xla_metadata_call(xla_cpu_small_call="true", inlineable="false")
    def call(arguments: Any) -> Any:
        return loop(*arguments), [leaf[(0,) * leaf.ndim] + 1 for leaf in jax.tree.leaves(arguments)]

    # A batched loop would need scatters, which such a call cannot hold.
    @jax.custom_batching.sequential_vmap
    def unbatched(arguments: Any) -> Any:
        return lax.optimization_barrier(call(lax.optimization_barrier(arguments)))[0]

    return unbatched(jax.tree.map(jnp.asarray, arguments))
