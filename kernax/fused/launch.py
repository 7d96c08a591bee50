"""Launching a Mosaic GPU kernel, and deciding whether to trust it."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from kernax._runtime.arrays import widest_float
from kernax._runtime.checks import warn
from kernax._runtime.compiling import full_precision
from kernax._runtime.hardware import Hardware, using

# The threads that run one program of a kernel.
WARPGROUP = 128


def is_interpreted(hardware: Hardware) -> bool:
    return hardware.devices[0].platform == "cpu"


def launch(
    body: Callable[..., None], hardware: Hardware, approx_math: bool = False, **layout: Any
) -> Callable[..., Any]:
    """`body` as a kernel for a GPU, or interpreted with race detection on a CPU."""
    from jax.experimental.pallas import mosaic_gpu as plgpu

    interpret = plgpu.InterpretGPUParams(detect_races=True) if is_interpreted(hardware) else None
    options = plgpu.CompilerParams(approx_math=approx_math)
    return plgpu.kernel(body, compiler_params=options, interpret=interpret, **layout)


def passes_trial(
    name: str,
    hardware: Hardware,
    fused: Callable[..., Any],
    plain: Callable[..., Any],
    arguments: tuple,
    agree: Callable[[Any, Any], bool],
) -> bool:
    """Whether `fused` compiles for this card, and its result there agrees with that of `plain`."""
    allows_float64 = widest_float() == np.float64

    def evaluate(function: Callable[..., Any]) -> Any:
        with using(hardware), jax.enable_x64(allows_float64), full_precision():
            return jax.device_get(jax.jit(function)(*arguments))

    def run(function: Callable[..., Any]) -> Any:
        with ThreadPoolExecutor(1) as pool:  # the caller is being traced, and a new thread is not
            return pool.submit(evaluate, function).result()

    try:
        found = run(fused)
    except Exception as error:  # Pallas, Mosaic and the driver each fail in ways of their own
        fault = f"fails ({type(error).__name__}: {str(error)[:300]})"
    else:
        if agree(found, run(plain)):
            return True
        fault = "gives a wrong result"
    card = hardware.devices[0].device_kind
    warn(
        f"The fused {name} {fault} on {card} with JAX {jax.__version__}, so plain XLA runs in its place. "
        "Unset KERNAX_FUSED to leave the fused kernels out.",
        RuntimeWarning,
    )
    return False
