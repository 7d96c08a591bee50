"""The immutable dataclass that kernels, losses, matrices and models are built on."""

import dataclasses
from typing import Any, Self, dataclass_transform

import jax


def static(**options: Any) -> Any:
    """Declare a field that is part of the program, not an array: changing it compiles anew."""
    return dataclasses.field(metadata={"static": True}, **options)


def mixed() -> Any:
    """Declare a field for any pytree. Its functions, text and flags are static, and the rest traced."""
    return dataclasses.field(metadata={"mixed": True})


def _partition(tree: Any) -> tuple[list, tuple]:
    leaves, structure = jax.tree.flatten(tree)
    fixed = {i: leaf for i, leaf in enumerate(leaves) if callable(leaf) or isinstance(leaf, str | bool)}
    return [leaf for i, leaf in enumerate(leaves) if i not in fixed], (structure, tuple(fixed.items()))


def _combine(traced: list, rest: tuple) -> Any:
    (structure, fixed), leaves = rest, list(traced)
    for place, leaf in fixed:
        leaves.insert(place, leaf)
    return structure.unflatten(leaves)


@dataclass_transform(frozen_default=True, field_specifiers=(static, mixed))
class PyTree:
    """Subclasses are frozen dataclasses whose fields JAX can trace, map over and differentiate."""

    def __init_subclass__(cls) -> None:
        fields = dataclasses.fields(dataclasses.dataclass(frozen=True, eq=False)(cls))  # type: ignore[arg-type]
        fixed = [field.name for field in fields if field.metadata.get("static")]
        traced = [field.name for field in fields if field.name not in fixed]
        partitioned = [field.name for field in fields if field.metadata.get("mixed")]

        def flatten(tree: Any) -> tuple[list, tuple]:
            values = {name: getattr(tree, name) for name in traced}
            constants = [getattr(tree, name) for name in fixed]
            for name in partitioned:
                values[name], rest = _partition(values[name])
                constants.append(rest)
            return [(jax.tree_util.GetAttrKey(name), values[name]) for name in traced], tuple(constants)

        def unflatten(constants: tuple, children: Any) -> Any:
            tree = object.__new__(cls)
            vars(tree).update(zip(fixed + traced, (*constants[: len(fixed)], *children), strict=True))
            for name, rest in zip(partitioned, constants[len(fixed) :], strict=True):
                vars(tree)[name] = _combine(vars(tree)[name], rest)
            return tree

        # Not `register_dataclass`: its structures compare equal across classes with the same fields,
        # so `jit` can reuse one kernel's program for another.
        jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)

    def replace(self, **changes: Any) -> Self:
        """Return a copy with some fields changed."""
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]
