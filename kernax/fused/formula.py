"""A kernel's own formula, restated in the operations that Mosaic GPU has."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Literal

from kernax._runtime.arrays import Array

# A card's quick versions of these lose digits. Those of exp and sqrt do not.
COARSE_WHEN_QUICK = {"tanh", "log", "log2", "sin", "cos", "pow"}


def _integer_power(x: Array, y: int) -> Array:
    if y < 0:
        return 1 / _integer_power(x, -y)
    return jnp.ones_like(x) if y == 0 else x if y == 1 else x**y


RESTATED: dict[str, Callable[..., Array]] = {
    "pow": lambda x, y: jnp.exp(y * jnp.log(x)),
    "integer_pow": _integer_power,
    "stop_gradient": lambda x: x,
}


def restated(formula: Callable[..., Array], *arguments: Any) -> Array:
    """`formula(*arguments)`."""
    return _evaluate(jax.make_jaxpr(formula)(*arguments), *jax.tree.leaves(arguments))[0]


def operations_in(formula: Callable[..., Array], *arguments: Any) -> list[str]:
    return list(_operations(jax.make_jaxpr(formula)(*arguments)))


def _callee(equation: Any) -> Any:
    is_call = equation.primitive.name in ("jit", "custom_jvp_call", "custom_vjp_call")
    return equation.params.get("jaxpr", equation.params.get("call_jaxpr")) if is_call else None


def _operations(program: Any) -> Iterator[str]:
    for equation in program.eqns:
        callee = _callee(equation)
        yield from [equation.primitive.name] if callee is None else _operations(callee)


def _evaluate(program: Any, *inputs: Array) -> list[Array]:
    jaxpr = program.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*program.consts, *inputs], strict=True))

    def read(variables: list) -> list[Array]:
        return [variable.val if isinstance(variable, Literal) else values[variable] for variable in variables]

    for equation in jaxpr.eqns:
        primitive, operands = equation.primitive, read(equation.invars)
        if (callee := _callee(equation)) is not None:
            results = _evaluate(callee, *operands)
        else:
            result = RESTATED.get(primitive.name, primitive.bind)(*operands, **equation.params)
            results = result if primitive.multiple_results else [result]
        values.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)
