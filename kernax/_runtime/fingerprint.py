"""A digest of a fit's data and settings, which is the same in every process."""

import contextlib
import functools
import hashlib
import re
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import jax
import numpy as np
from scipy import sparse

from kernax import __version__
from kernax._runtime.arrays import Array, chunks, on_host

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


def fingerprint(*values: Any) -> str:
    """Two closures can share a name, so functions and classes count by their code and by what it reads."""
    digest = hashlib.sha256(__version__.encode())
    for piece in _pieces(values, ()):
        digest.update(piece)
    return digest.hexdigest()


def _pieces(value: Any, ancestors: tuple[int, ...]) -> Iterator[bytes]:
    if id(value) in ancestors:  # such as a function that calls itself
        yield b"again"
    elif isinstance(value, np.ndarray | jax.Array):
        yield from _entries(value)
    elif (parts := _parts(value)) is None:
        yield f"{_ADDRESS.sub('', repr(value))},".encode()
    else:
        yield b"("
        for part in parts:
            yield from _pieces(part, (*ancestors, id(value)))
        yield b")"


def _entries(array: Array) -> Iterator[bytes]:
    if isinstance(array, jax.Array) and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    yield f"{array.shape}{array.dtype}".encode()
    array = array if array.ndim else np.atleast_1d(array)
    for rows in chunks(len(array), array[:1].size, 2**22):
        part = on_host(array[rows])
        # The bytes of an array of objects or strings are addresses.
        yield from _pieces(part.tolist(), ()) if part.dtype.hasobject else [part.tobytes()]


def _parts(value: Any) -> list | None:
    """What `value` is made of, or None if its `repr` says it all."""
    match value:
        case None | int() | float() | str() | np.generic():
            return None
        case list() | tuple():
            return list(value)
        case dict():
            return sorted(value.items(), key=lambda item: repr(item[0]))
        case set() | frozenset():
            return sorted(map(repr, value))
        case ModuleType():
            return [value.__name__]
        case CodeType():
            return [value.co_code, value.co_consts, value.co_names]
        case FunctionType():
            return _function_parts(value)
        case MethodType():
            return [value.__func__, value.__self__]
        case functools.partial():
            return [value.func, value.args, value.keywords]
        case property():
            return [value.fget]
        case type():
            return [value.__qualname__, *(_members(kind) for kind in value.__mro__ if _is_users(kind))]
    return _object_parts(value)


def _object_parts(value: Any) -> list | None:
    if sparse.issparse(value):
        csr = value.tocsr()
        return [csr.shape, csr.data, csr.indices, csr.indptr]
    if hasattr(value, "to_numpy"):
        return [list(getattr(value, "columns", ())), value.to_numpy()]
    if hasattr(value, "__wrapped__"):  # as by jax.jit
        return [value.__wrapped__]
    structure: Any
    children, structure = jax.tree.flatten(value, is_leaf=lambda node: node is not value)
    if kind_and_constants := structure.node_data():
        return [*kind_and_constants, *children]
    if _is_users(type(value)) or isinstance(value, SimpleNamespace):
        return [type(value), value.__getstate__()]
    return None


def _function_parts(function: FunctionType) -> list:
    closure = []
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # the variable has not been assigned
            closure.append(cell.cell_contents)
    parts = [function.__qualname__, closure, function.__defaults__, function.__kwdefaults__]
    if not _is_users(function):
        return parts
    names, namespace = set(_names(function.__code__)), function.__globals__
    read = {name: namespace[name] for name in names & namespace.keys()}
    modules = [item for item in read.values() if isinstance(item, ModuleType) and _is_users(item)]
    for module in modules:  # as in `settings.gamma`
        read |= {f"{module.__name__}.{name}": vars(module)[name] for name in names & vars(module).keys()}
    return [*parts, function.__code__, read]


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _members(kind: type) -> dict[str, Any]:
    return {name: item for name, item in vars(kind).items() if name == "__call__" or name[:2] != "__"}


def _is_users(item: Any) -> bool:
    """Whether this function, class or module is from code that may be edited between two runs."""
    name = item.__name__ if isinstance(item, ModuleType) else item.__module__ or ""
    package, file = name.partition(".")[0], getattr(sys.modules.get(name), "__file__", None) or ""
    return not (package == "kernax" or package in sys.stdlib_module_names or "-packages" in file)
