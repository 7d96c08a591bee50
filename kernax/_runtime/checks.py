"""Warnings, and checks on hyperparameters and data. A traced value cannot be inspected, so it passes."""

import contextlib
import os
import reprlib
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import jax
import numpy as np

from kernax._runtime.arrays import Array, Rows, chunks, device_namespace, is_resident, on_host

# A transformed function is called from JAX's frames, which are no more the user's than kernax's are.
_LIBRARY_FOLDERS = tuple(os.path.dirname(file) + os.sep for file in (os.path.dirname(__file__), jax.__file__))
_MUTED: ContextVar[tuple[type[Warning], ...]] = ContextVar("muted", default=())


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Issue a warning that names the line from which kernax was called."""
    if not issubclass(category, _MUTED.get()):
        warnings.warn(message, category, skip_file_prefixes=_LIBRARY_FOLDERS)


@contextlib.contextmanager
def muted(category: type[Warning]) -> Iterator[None]:
    """Drop kernax's own warnings of one category, in this thread only.

    `warnings.catch_warnings` changes the whole process, and overlapping threads can leave it changed.
    """
    token = _MUTED.set((*_MUTED.get(), category))
    try:
        yield
    finally:
        _MUTED.reset(token)


def require(name: str, value: Array, holds: Callable[[np.ndarray], Array], requirement: str) -> None:
    """Raise a ValueError that shows the first entry of `value` for which `holds` is false."""
    if isinstance(value, jax.core.Tracer):
        return
    if is_resident(value) and holds(value).all():
        return
    values = np.asarray(on_host(value) if is_resident(value) else value)
    if values.dtype.kind not in "biufV":  # V is bfloat16
        raise ValueError(f"{name} must be {requirement}, but is {reprlib.repr(value)}.")
    wrong = ~np.asarray(holds(values))
    if wrong.any():
        verb = "contains" if values.ndim else "is"
        raise ValueError(f"{name} must be {requirement}, but {verb} {values[wrong][0]}.")


def require_non_negative(name: str, value: Array) -> None:
    require(name, value, lambda v: (v >= 0) & (v < np.inf), "finite and at least 0")


def require_positive(name: str, value: Array) -> None:
    require(name, value, lambda v: v > 0, "greater than 0")


def require_rows(name: str, rows: Rows) -> None:
    """Rows must be finite, and agree on how many of them there are."""
    leaves: list[Any] = jax.tree.leaves(rows)
    if not leaves or any(np.ndim(leaf) == 0 for leaf in leaves):
        raise ValueError(f"{name} must be an array, or a pytree of arrays, with one row for each point.")
    if len({len(leaf) for leaf in leaves}) > 1:
        raise ValueError(f"The arrays in {name} differ in length: {[len(leaf) for leaf in leaves]}.")
    if not len(leaves[0]):
        raise ValueError(f"{name} has no rows.")
    for leaf in leaves:
        is_whole = device_namespace(leaf) is not np
        for run in [slice(None)] if is_whole else chunks(len(leaf), leaf[0].size, 2**22):
            part = leaf if is_whole else leaf[run]
            require(
                name, part, device_namespace(part).isfinite, "finite numbers (drop or impute missing values)"
            )
