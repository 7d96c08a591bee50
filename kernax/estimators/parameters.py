"""Stating an estimator's parameter once, with its type, its default and the values that it allows."""

import dataclasses
from numbers import Integral, Real
from typing import Any, dataclass_transform

from kernax._runtime.pytree import PyTree
from kernax.estimators._sklearn import Interval

REAL: Any = Interval(Real, None, None, closed="neither")
POSITIVE: Any = Interval(Real, 0, None, closed="neither")
NON_NEGATIVE: Any = Interval(Real, 0, None, closed="left")
COST: Any = Interval(Real, 0, None, closed="right")
FRACTION: Any = Interval(Real, 0, 1, closed="right")
COUNT: Any = Interval(Integral, 1, None, closed="left")


def parameter(*allowed: Any, default: Any, kw_only: bool = True) -> Any:
    """`allowed` is in scikit-learn's notation. It adds to what a base class allows under the same name."""
    return dataclasses.field(default=default, kw_only=kw_only, metadata={"allowed": allowed})


@dataclass_transform(kw_only_default=True, eq_default=False, field_specifiers=(parameter,))
def with_parameters[Estimator](cls: type[Estimator]) -> type[Estimator]:
    """Give a class the constructor and the constraints that its own and its bases' parameters describe."""
    estimator: Any = dataclasses.dataclass(cls, eq=False, repr=False)
    allowed: dict[str, list] = {}
    for base in reversed(estimator.__mro__):
        for field in dataclasses.fields(base) if dataclasses.is_dataclass(base) else ():
            known = allowed.setdefault(field.name, [])
            known += [value for value in field.metadata["allowed"] if not any(value is old for old in known)]
    estimator._parameter_constraints = allowed
    return estimator


def nested_parameters(name: str, value: Any) -> dict[str, Any]:
    """The fields of a kernel or a loss, and theirs in turn, by names such as `kernel__gamma`."""
    found: dict[str, Any] = {}
    for field in dataclasses.fields(value) if isinstance(value, PyTree) else ():  # type: ignore[arg-type]
        path, part = f"{name}__{field.name}", getattr(value, field.name)
        found |= {path: part} | nested_parameters(path, part)
    return found


def with_nested(name: str, owner: Any, path: str, value: Any) -> Any:
    """A copy of the parameter `name`, whose present value is `owner`, with the field at `path` changed."""
    if f"{name}__{path}" not in (known := nested_parameters(name, owner)):
        choices = f"Choose among {list(known)}" if known else f"Set {name} to an object that has this field"
        raise ValueError(f"Invalid parameter '{name}__{path}' for {name}={owner!r}. {choices}.")
    field, _, rest = path.partition("__")
    return owner.replace(**{field: with_nested(field, getattr(owner, field), rest, value) if rest else value})
