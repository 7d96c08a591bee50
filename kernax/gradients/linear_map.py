"""A linear map with one function for itself and another for its transpose.

`custom_vjp` rules forward mode out, and `linear_call` traces both functions. Here each runs only if it is
needed, and on concrete values unless there is a `jit`.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from kernax._runtime.arrays import FLOAT64, Array, as_jax, cast, is_float, on_host
from kernax._runtime.compiling import is_traced

type Map = Callable[[list[Array], list[Array]], list[Array]]
"""A function of some constants, and of the arrays in which it is linear."""

_primitive = Primitive("linear_map")
_primitive.multiple_results = True


def linear_map(
    forward: Map, transposed: Map, constants: list[Array], inputs: list[Array], like: list[Array]
) -> list[Array]:
    """`forward(constants, inputs)`, whose results have the types of `like`. JAX must be able to derive it."""
    types = tuple(jax.typeof(array).update(weak_type=False) for array in like)
    return _primitive.bind(
        *constants, *inputs, maps=(forward, transposed), n_constants=len(constants), types=types
    )


def with_derivatives_of(smooth: Map, quick: Map) -> Map:
    """`quick`, which JAX cannot differentiate, with the derivatives of `smooth`, which has its values."""
    function = jax.custom_jvp(quick)

    @function.defjvp
    def derive(primals: tuple, tangents: tuple) -> tuple[list[Array], list[Array]]:
        structure: Any = jax.tree.structure(primals)
        operands = jax.tree.leaves(primals)
        places = [place for place, operand in enumerate(operands) if is_float(operand)]

        def near(operands: list[Array]) -> tuple[Callable[[list[Array]], list[Array]], list[Array]]:
            def of_floats(floats: list[Array]) -> list[Array]:
                changed = dict(enumerate(operands)) | dict(zip(places, floats, strict=True))
                return smooth(*structure.unflatten(changed.values()))

            return of_floats, [jnp.asarray(operands[place]) for place in places]

        def forward(operands: list[Array], changes: list[Array]) -> list[Array]:
            of_floats, floats = near(operands)
            return jax.jvp(of_floats, [floats], [changes])[1]

        def transposed(operands: list[Array], bars: list[Array]) -> list[Array]:
            return jax.vjp(*near(operands))[1](bars)[0]

        results, changes = function(*primals), jax.tree.leaves(tangents)
        return results, linear_map(
            forward, transposed, operands, [changes[place] for place in places], results
        )

    return function


def _apply(*operands: Array, maps: tuple[Map, Map], n_constants: int, types: tuple) -> list[Array]:
    results = maps[0](list(operands[:n_constants]), list(operands[n_constants:]))
    return [result.astype(own.dtype) for result, own in zip(results, types, strict=True)]


@_primitive.def_impl
def _apply_precisely(*operands: Array, **options: Any) -> list[Array]:
    if is_traced(operands):
        return _apply(*operands, **options)
    with jax.enable_x64(True):
        wide = [cast(on_host(array), FLOAT64) if is_float(array) else array for array in operands]
        return list(map(as_jax, _apply(*wide, **options)))


def _transpose(
    cotangents: list, *operands: Any, maps: tuple[Map, Map], n_constants: int, types: tuple
) -> list:
    found = maps[1](list(operands[:n_constants]), list(map(ad.instantiate_zeros, cotangents)))
    pairs = zip(operands[n_constants:], found, strict=True)
    return [None] * n_constants + [own if ad.is_undefined_primal(given) else None for given, own in pairs]


def _derive(primals: tuple, tangents: tuple, **options: Any) -> tuple:
    tangents = tuple(map(ad.instantiate_zeros, tangents))
    return jax.jvp(lambda *operands: _apply(*operands, **options), tuple(primals), tangents)


def _batch(operands: tuple, axes: tuple, maps: tuple[Map, Map], n_constants: int, types: tuple) -> tuple:
    size = next(array.shape[axis] for array, axis in zip(operands, axes, strict=True) if axis is not None)
    inputs = [
        jnp.broadcast_to(array, (size, *jnp.shape(array))) if axis is None else jnp.moveaxis(array, axis, 0)
        for array, axis in zip(operands[n_constants:], axes[n_constants:], strict=True)
    ]
    results = _primitive.bind(
        *operands[:n_constants],
        *inputs,
        maps=tuple(jax.vmap(own, (list(axes[:n_constants]), 0)) for own in maps),
        n_constants=n_constants,
        types=tuple(jax.core.ShapedArray((size, *own.shape), own.dtype) for own in types),
    )
    return results, [0] * len(results)


_primitive.def_abstract_eval(lambda *_, types, **__: types)
mlir.register_lowering(_primitive, mlir.lower_fun(_apply))
ad.primitive_transposes[_primitive] = _transpose
ad.primitive_jvps[_primitive] = _derive
batching.primitive_batchers[_primitive] = _batch
