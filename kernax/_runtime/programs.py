"""One call's executable: from this process's memory, from the store, or else from the compiler."""

import contextlib
import functools
import hashlib
import io
import pickle
import re
import secrets
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import serialize_executable

from kernax._runtime import signature, store
from kernax._runtime.hardware import Hardware

# A loaded program holds several megabytes and up to a hundred of Linux's 65,530 memory maps.
MOST_LOADED = 256

seconds_spent = 0.0
"""On finding and compiling programs, in this process."""


class ArrayType(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    weak_type: bool

    @classmethod
    def of(cls, leaf: Any) -> "ArrayType":
        if type(leaf) is np.ndarray:  # `jax.typeof` is slow on these, and a call has dozens
            return cls(leaf.shape, jax.dtypes.canonicalize_dtype(leaf.dtype), False)
        own = jax.typeof(leaf)
        return cls(own.shape, own.dtype, own.weak_type)


class Call(NamedTuple):
    """A call without its arrays' values. Equal calls run the same program."""

    function: Callable[..., Any]
    statics: tuple[tuple[str, Any], ...]
    structure: Any
    """Of the other arguments, by name."""
    types: tuple[ArrayType, ...]
    """Of their leaves."""
    donated: tuple[str, ...]
    hardware: Hardware
    allows_float64: bool

    @property
    def device(self) -> jax.Device:
        return self.hardware.devices[0]


class Program(NamedTuple):
    """`executable` maps the arguments' leaves to those of a result with this `structure`."""

    executable: Any
    structure: Any


class _Slot:
    """Threads that need one program at the same time wait for the first of them to make it."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.program: Program | None = None


@functools.lru_cache(maxsize=MOST_LOADED)
def _slot_for(call: Call) -> _Slot:
    return _Slot()


def program_for(call: Call) -> Program:
    global seconds_spent
    slot = _slot_for(call)
    with slot.lock:
        if slot.program is None:
            began = time.perf_counter()
            slot.program = _find(call)
            seconds_spent += time.perf_counter() - began
    return slot.program


def _find(call: Call) -> Program:
    try:
        arguments = signature.describe((call.statics, call.structure, call.hardware))
    except signature.ForeignCodeError:
        return _find_by_content(call)
    # kernax's own code is known by name, which saves tracing it too.
    key = _key(call, call.function.__module__, call.function.__qualname__, arguments)
    if program := _load(key, call):
        return program
    _, lowered, structure = _trace(call)
    return _compile(key, lowered, structure)


def _find_by_content(call: Call) -> Program:
    """A user's kernel, loss or optimiser is known only by the operations and arrays that it traces to."""
    jaxpr, lowered, structure = _trace(call)
    try:
        key = _key(call, lowered.as_text(), signature.constants_digest(jaxpr))
    except signature.ForeignCodeError:
        return Program(lowered.compile(), structure)
    return (_load(key, call) or _compile(key, lowered, None))._replace(structure=structure)


def _key(call: Call, *description: Any) -> str:
    text = repr((signature.surroundings(call.device), call.device.id, call.types, description))
    return hashlib.sha256(text.encode()).hexdigest()


def _trace(call: Call) -> tuple[Any, jax.stages.Lowered, Any]:
    """The jaxpr, its lowering, and the structure of the result."""
    structures = []

    def on_leaves(*leaves: Any) -> list[Any]:
        result = call.function(**call.structure.unflatten(leaves), **dict(call.statics))
        results, structure = jax.tree.flatten(result)
        structures.append(structure)
        return results

    on_leaves.__name__ = call.function.__name__
    places = call.structure.unflatten(range(len(call.types)))
    donated = jax.tree.leaves([places[name] for name in call.donated])
    shapes = [jax.ShapeDtypeStruct(own.shape, own.dtype, weak_type=own.weak_type) for own in call.types]
    with jax.default_device(call.device):
        traced = jax.jit(on_leaves, donate_argnums=donated).trace(*shapes)
        return traced.jaxpr, traced.lower(), structures[0]


def _compile(key: str, lowered: jax.stages.Lowered, structure: Any) -> Program:
    # JAX cannot serialise a program that calls back to Python.
    if store.folder() is None or re.search(r"custom_call @\w*callback", lowered.as_text()):
        return Program(lowered.compile(), structure)
    # If the user has turned JAX's own cache on, it must not answer: what it returns serialises without
    # its machine code. Disabling a pass that does not exist changes nothing but that cache's key.
    options: Any = {"xla_disable_hlo_passes": secrets.token_hex()}
    program = Program(lowered.compile(options if jax.config.jax_compilation_cache_dir else None), structure)
    # If kernax was changed under this process, the key may not be that of the code which ran.
    if signature.source_digest() == signature.SOURCE_AT_IMPORT:
        _save(key, program)
    return program


class _Pickler(pickle.Pickler):
    """A result's structure may name the device, which is the reader's to supply."""

    def persistent_id(self, value: Any) -> str | None:
        return "device" if isinstance(value, jax.Device) else None


class _Unpickler(pickle.Unpickler):
    def __init__(self, content: bytes, device: jax.Device) -> None:
        super().__init__(io.BytesIO(content))
        self.device = device

    def persistent_load(self, _: str) -> jax.Device:
        return self.device


def _save(key: str, program: Program) -> None:
    content = io.BytesIO()
    # Not every back end can serialise every program, and each fails in its own way.
    with contextlib.suppress(Exception):
        _Pickler(content).dump((serialize_executable.serialize(program.executable), program.structure))
        store.write(key, content.getvalue())


def _load(key: str, call: Call) -> Program | None:
    if content := store.read(key):
        with contextlib.suppress(Exception):
            serialized, structure = _Unpickler(content, call.device).load()
            place = {"backend": call.device.client, "execution_devices": [call.device]}
            return Program(serialize_executable.deserialize_and_load(*serialized, **place), structure)
    return None
