"""What decides a compiled program, as text that means the same in every process."""

__lazy_modules__ = ["jax.extend.core"]

import enum
import functools
import hashlib
import importlib.metadata
import inspect
import os
import platform
import sys
from pathlib import Path
from typing import Any

import jax
import jaxlib
import numpy as np
from jax.extend.core import subjaxprs

PACKAGE = Path(__file__).parent.parent
# Their code is pinned down by `surroundings`, so one of their classes is known by its name.
KNOWN_PACKAGES = ("builtins", "jax", "kernax", "optax")
PLAIN_TYPES = (type(None), bool, int, float, str)


class ForeignCodeError(Exception):
    """The value holds code that is not kernax's, which may have changed under the same name."""


def describe(value: Any) -> str:
    """A pytree's structure or a static value, in full."""
    if isinstance(value, enum.Enum):
        return f"{describe(type(value))}.{value.name}"
    if type(value) in PLAIN_TYPES or isinstance(value, np.generic | np.dtype):
        return repr(value)
    if isinstance(value, type) and _is_known(value):
        return f"{value.__module__}.{value.__qualname__}"
    if isinstance(value, tuple | list):
        return f"{describe(type(value))}({','.join(map(describe, value))})"
    if isinstance(value, jax.tree_util.PyTreeDef):
        return describe((value.node_data(), value.children()))
    if isinstance(value, jax.Device):
        return f"{value.platform}:{value.id}"
    raise ForeignCodeError(value)


def _is_known(kind: type) -> bool:
    """Whether the class is from a known package, and nobody else's code has been patched into it."""
    modules = [kind.__module__]
    if kind.__module__.startswith("kernax."):
        methods = (getattr(kind, name) for name in dir(kind) if name == "__call__" or name[0] != "_")
        functions = (getattr(method, "fget", method) for method in methods)
        modules += [own.__globals__["__name__"] for own in functions if inspect.isfunction(own)]
    return all(module.partition(".")[0] in KNOWN_PACKAGES for module in modules)


def constants_digest(jaxpr: Any) -> str:
    """A digest of the arrays that a trace captured. The large ones are not in its lowered text."""
    digest = hashlib.sha256()
    for constant in jaxpr.consts:
        try:
            digest.update(np.asarray(constant).tobytes())
        except TypeError:  # a random key, or a mutable reference
            raise ForeignCodeError(constant) from None
    for inner in subjaxprs(jaxpr):
        digest.update(constants_digest(inner).encode())
    return digest.hexdigest()


def source_digest() -> str:
    """A digest of kernax's own code. The version alone would miss a change to a checkout."""
    digest = hashlib.sha256()
    for path in sorted(PACKAGE.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


SOURCE_AT_IMPORT = source_digest()


def surroundings(device: jax.Device) -> str:
    """Everything outside a call that can change its program."""
    libraries = (sys.version, jax.__version__, jaxlib.__version__, np.__version__, _optax_version())
    compiler = (os.environ.get("XLA_FLAGS"), sorted(jax.config.values.items()))
    machine = (_processor(), os.cpu_count(), device.device_kind, device.client.platform_version)
    return repr((SOURCE_AT_IMPORT, libraries, compiler, machine))


@functools.cache
def _optax_version() -> str:
    """Without importing it, which most fits need not do."""
    return importlib.metadata.version("optax")


@functools.cache
def _processor() -> str:
    """The model and its instruction sets. Where the system does not list them, the machine's name."""
    if sys.platform != "linux":
        return repr(platform.uname())
    first_core = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    wanted = ("vendor_id", "cpu family", "model", "flags", "CPU", "Features", "isa", "cpu\t")
    return repr([platform.machine(), *(line for line in first_core.splitlines() if line.startswith(wanted))])
