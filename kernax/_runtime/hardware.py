"""Where the work runs: the choice of devices, and what that choice means for the programs."""

import contextlib
import contextvars
import os
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from kernax._runtime.arrays import FLOAT64, Array, is_resident, widest_float
from kernax._runtime.sizes import CPU, GPU, Sizes

type DeviceChoice = Any
"""None, a name such as "gpu", "gpu:1" or "gpu:0,1", a `jax.Device`, or a `jax.sharding.Mesh`."""

ROWS = "rows"
# Compute capabilities. Mosaic GPU serves Ampere and later cards.
AMPERE, HOPPER = (8, 0), (9, 0)
# With shorter rows, writing a block of inner products takes longer than computing it.
TENSOR_CORE_FEATURES = 128


class Hardware(NamedTuple):
    """The devices in use. It is part of every compiled program's key."""

    devices: tuple[Any, ...]
    is_gpu: bool
    """Whether to favour few, large operations, and to keep loops from waiting for the host."""
    is_fused: bool
    """Whether to use the Pallas kernels. Off a GPU they are interpreted, which is of use only to tests."""
    capability: tuple[int, int] = (0, 0)
    """An NVIDIA card's compute capability, which decides the instructions that it may be given."""

    @classmethod
    def of(cls, choice: DeviceChoice) -> "Hardware":
        devices = _find(choice)
        capability = _capability(devices[0])
        is_fused = capability >= AMPERE and os.environ.get("KERNAX_FUSED") == "1"
        return cls(devices, devices[0].platform != "cpu", is_fused, capability)

    @classmethod
    def current(cls) -> "Hardware":
        return _in_use.get() or cls.of(None)

    @property
    def sizes(self) -> Sizes:
        return GPU if self.is_gpu else CPU

    @property
    def name(self) -> str:
        return f"{self.devices[0].platform}:{','.join(str(device.id) for device in self.devices)}"

    @property
    def local(self) -> "Hardware":
        """Only the first of the devices that belong to this process."""
        own = [device for device in self.devices if device.process_index == jax.process_index()]
        return self._replace(devices=(own[0],))

    @property
    def mesh(self) -> Mesh:
        return Mesh(np.array(self.devices), (ROWS,))

    def sharding(self, by_rows: bool) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec(ROWS) if by_rows else PartitionSpec())

    def precision_for(self, X: Array, Z: Array) -> lax.Precision | lax.DotAlgorithmPreset:
        """The quickest way to the inner products of these rows that keeps all their digits.

        Six bfloat16 products on tensor cores do the work of one in float32. They are the quicker on
        data-centre cards (A100, H100, B200), and the slower on the others.
        """
        has_fast_cores = self.capability in (AMPERE, HOPPER) or self.capability[0] == 10
        is_long = X.dtype == Z.dtype == np.float32 and X.shape[-1] >= TENSOR_CORE_FEATURES
        is_block = min(len(X), len(Z)) >= 64
        if has_fast_cores and is_long and is_block:
            return lax.DotAlgorithmPreset.BF16_BF16_F32_X6
        return lax.Precision.HIGHEST


_in_use: contextvars.ContextVar[Hardware | None] = contextvars.ContextVar("hardware", default=None)


def choose_hardware(choice: DeviceChoice, data: Any = None) -> Hardware:
    """The hardware asked for, or else where `data` already is, or else the one in use."""
    if choice is not None:
        return Hardware.of(choice)
    in_use = Hardware.current()
    for leaf in jax.tree.leaves(data):
        if is_resident(leaf):
            is_named = isinstance(leaf.sharding, NamedSharding)
            home = Hardware.of(leaf.sharding.mesh if is_named else next(iter(leaf.devices())))
            return in_use if home.devices == in_use.devices else home
    return in_use


@contextlib.contextmanager
def using(hardware: Hardware) -> Iterator[None]:
    token = _in_use.set(hardware)
    try:
        with jax.default_device(hardware.local.devices[0]):
            yield
    finally:
        _in_use.reset(token)


def for_thread[**Arguments, Result](function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`function` with this thread's hardware and its use of float64, neither of which a new one inherits."""
    hardware, allows_float64 = Hardware.current(), widest_float() == FLOAT64

    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with jax.enable_x64(allows_float64), using(hardware):
            return function(*args, **kwargs)

    return call


def _capability(device: Any) -> tuple[int, int]:
    # AMD's cards have a name here, such as "gfx942", and CPUs have nothing.
    parts = re.fullmatch(r"(\d+)\.(\d+)", getattr(device, "compute_capability", ""))
    return (int(parts[1]), int(parts[2])) if parts else (0, 0)


def _find(choice: DeviceChoice) -> tuple[Any, ...]:
    choice = jax.default_device.value if choice is None else choice
    if choice is None:
        return (jax.local_devices()[0],)
    if isinstance(choice, jax.Device):
        return (choice,)
    if isinstance(choice, Mesh):
        return tuple(choice.devices.flat)
    if not (isinstance(choice, str) and (parts := re.fullmatch(r"([a-z]+)(?::(\d+(?:,\d+)*))?", choice))):
        raise ValueError(
            f"device must be a name such as 'cpu' or 'gpu:1', a jax.Device or a Mesh, but is {choice!r}."
        )
    try:
        if not parts[2]:
            return (jax.local_devices(backend=parts[1])[0],)
        by_number = {device.id: device for device in jax.devices(parts[1])}
        return tuple(by_number[int(number)] for number in parts[2].split(","))
    except (RuntimeError, KeyError):
        found = ", ".join(f"{device.platform}:{device.id}" for device in jax.devices())
        raise ValueError(
            f"There is no device {choice!r} here: JAX found {found}. "
            "Leave device unset or, for a GPU, install JAX with CUDA support."
        ) from None
