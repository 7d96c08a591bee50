import dataclasses
import gc
import os
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import settings

from kernax._runtime import hardware

# Most of the suite's time is compilation, so its processes share their programs.
PROGRAMS = Path(__file__).parent.parent / ".pytest_cache"
os.environ["KERNAX_CACHE"] = str(PROGRAMS)
CACHE = {
    "jax_compilation_cache_dir": str(PROGRAMS / "jax"),
    "jax_persistent_cache_min_compile_time_secs": 0.05,
}
for name, value in CACHE.items():
    jax.config.update(name, value)
    os.environ[name.upper()] = str(value)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=12, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def repeatable():
    """An estimator with no `random_state` draws from NumPy's global generator."""
    np.random.seed(0)


@pytest.fixture
def float64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def compilations():
    """A list that gains an entry whenever JAX compiles a program."""
    seen = []

    def listen(event, duration, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            seen.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture(autouse=True)
def room_for_programs(compilations):
    """Each compiled program maps dozens of regions, and Linux ends a process that has 65,530."""
    yield
    regions = Path("/proc/self/maps")
    if compilations and regions.exists() and regions.read_bytes().count(b"\n") > 40000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture
def resize(monkeypatch):
    """Change entries of the table of sizes, so that a small problem takes a large one's path."""

    def change(**sizes):
        monkeypatch.setattr(hardware, "CPU", dataclasses.replace(hardware.CPU, **sizes))

    return change
