"""The immutable dataclass that kernels, losses, matrices and models are built on."""

import dataclasses
from typing import Any, Self, dataclass_transform

import jax


def static(**options: Any) -> Any:
    """Declare a field that is part of the program, not an array: changing it compiles anew."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
class PyTree:
    """Subclasses are frozen dataclasses whose fields JAX can trace, map over and differentiate."""

    def __init_subclass__(cls) -> None:
        fields = dataclasses.fields(dataclasses.dataclass(frozen=True, eq=False)(cls))  # type: ignore[arg-type]
        fixed = [field.name for field in fields if field.metadata.get("static")]
        traced = [field.name for field in fields if field.name not in fixed]

        def flatten(tree: Any) -> tuple[list, tuple]:
            children = [(jax.tree_util.GetAttrKey(name), getattr(tree, name)) for name in traced]
            return children, tuple(getattr(tree, name) for name in fixed)

        def unflatten(constants: tuple, children: Any) -> Any:
            tree = object.__new__(cls)
            vars(tree).update(zip(fixed + traced, (*constants, *children), strict=True))
            return tree

        # Not `register_dataclass`: its structures compare equal across classes with the same fields,
        # so `jit` can reuse one kernel's program for another.
        jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)

    def replace(self, **changes: Any) -> Self:
        """Return a copy with some fields changed."""
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]
