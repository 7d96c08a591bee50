"""Compiling for an NVIDIA card on a machine that has none."""

import functools
import os
import re
import shlex
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import jax
import nvidia
from jax.experimental import topologies

from kernax._runtime.hardware import Hardware

# Mosaic GPU takes the first ptxas on the PATH.
TOOLS = Path(nvidia.__path__[0], "cu13", "bin")
os.environ["PATH"] = f"{TOOLS}{os.pathsep}{os.environ['PATH']}"


class Card(NamedTuple):
    name: str
    capability: tuple[int, int]
    multiprocessors: int
    threads_each: int
    shared_kilobytes: int
    bytes_per_second: float
    l2_megabytes: int
    gigabytes: int

    @property
    def pool(self):
        """The bytes that JAX takes by default."""
        return int(0.75 * self.gigabytes * 2**30)

    def hardware(self, is_fused):
        """What kernax would see of this card, except that arrays stay on the CPU."""
        return Hardware.of("cpu")._replace(is_gpu=True, is_fused=is_fused, capability=self.capability)


CARDS = {
    "h100": Card("NVIDIA H100 80GB HBM3", (9, 0), 132, 2048, 228, 3.35e12, 50, 79),
    "rtx4090": Card("NVIDIA GeForce RTX 4090", (8, 9), 128, 1536, 100, 1.01e12, 72, 24),
    "t4": Card("Tesla T4", (7, 5), 40, 1024, 64, 3.2e11, 4, 15),
    "a100": Card("NVIDIA A100-SXM4-80GB", (8, 0), 108, 2048, 164, 2.04e12, 40, 79),
    "b200": Card("NVIDIA B200", (10, 0), 148, 2048, 228, 7.67e12, 126, 178),
    "rtx5090": Card("NVIDIA GeForce RTX 5090", (12, 0), 170, 1536, 100, 1.79e12, 96, 32),
}


@functools.cache
def device_for(card):
    major, minor = card.capability
    extension = "feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""
    description = f"""
        platform_name: "CUDA"
        device_description_str: "{card.name}"
        gpu_device_info {{
            cuda_compute_capability {{ major: {major} minor: {minor} {extension} }}
            core_count: {card.multiprocessors}
            threads_per_core_limit: {card.threads_each}
            shared_memory_per_core: {card.shared_kilobytes * 2**10}
            shared_memory_per_block_optin: {min(card.shared_kilobytes, 227) // 2 * 2**11}
            memory_bandwidth: {int(card.bytes_per_second)}
            l2_cache_size: {card.l2_megabytes * 2**20}
            device_memory_size: {card.gigabytes * 2**30}
            threads_per_warp: 32 threads_per_block_limit: 1024 fpus_per_core: 128 clock_rate_ghz: 1.8
            shared_memory_per_block: 49152 registers_per_core_limit: 65536 registers_per_block_limit: 65536
            block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
            driver_version: "13.0.0" runtime_version: "13.0.0"
        }}"""
    topology = topologies.get_topology_desc(platform="cuda", target_config=description, topology="1x1x1")
    return topology.devices[0]


def trace_for(card, function, *arguments, donated=()):
    """`arguments` may be arrays or only their types."""
    sharding = jax.sharding.make_single_device_sharding(device_for(card))

    def placed(leaf):
        own = leaf if hasattr(leaf, "weak_type") else jax.typeof(leaf)
        return jax.ShapeDtypeStruct(own.shape, own.dtype, sharding=sharding, weak_type=own.weak_type)

    with jax.default_device(device_for(card)):  # Mosaic GPU takes its instruction set from here
        return jax.jit(function, donate_argnums=donated).trace(*jax.tree.map(placed, arguments))


class Built(NamedTuple):
    hlo: str
    """After XLA's optimisations."""
    memory: object
    spills: list[int]
    """The bytes of registers that each fused kernel spills."""


def build(card, traced):
    with tempfile.TemporaryDirectory() as folder, jax.default_device(device_for(card)):
        os.environ["MOSAIC_GPU_DUMP_TO"] = folder
        program = traced.lower().compile(QUICK | {"xla_gpu_cuda_data_dir": _hurried_toolkit().name})
        spills = [_spilled_bytes(path) for path in Path(folder).glob("*.ptx")]
    return Built(program.as_text(), program.memory_analysis(), spills)


QUICK = {
    # XLA's own machine code is not looked at, so it need not be good.
    "xla_backend_optimization_level": 0,
    "xla_gpu_disable_gpuasm_optimizations": True,
    "xla_gpu_autotune_level": 0,
    # A card may choose cuBLAS for any product, which then needs its operands in memory. Without a card,
    # the search among Triton's kernels takes minutes.
    "xla_gpu_enable_triton_gemm": False,
}


@functools.cache
def _hurried_toolkit():
    """A toolkit that stops at PTX, since assembling XLA's own kernels would take half of all the time.

    The memory plan and the loops are settled by then, and `_spilled_bytes` assembles the fused kernels.
    """
    folder = tempfile.TemporaryDirectory()
    Path(folder.name, "nvvm").symlink_to(TOOLS.parent / "nvvm")
    ptxas = Path(folder.name, "bin", "ptxas")
    ptxas.parent.mkdir()
    real = shlex.quote(str(TOOLS / "ptxas"))
    ptxas.write_text(f'#!/bin/sh\nif [ "$2" = -o ]; then echo none > "$3"; else exec {real} "$@"; fi\n')
    ptxas.chmod(0o700)
    return folder


def _spilled_bytes(path):
    target = re.search(r"\.target (\w+)", path.read_text())[1]
    command = [TOOLS / "ptxas", "--verbose", "-arch", target, path, "-o", path.with_suffix(".cubin")]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return max(map(int, re.findall(r"(\d+) bytes spill stores", report)))
