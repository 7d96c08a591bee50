"""The devices of a fit, how much memory it may use, and what that memory has been promised to."""

import contextlib
import functools
import mmap
import os
import re
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from kernax._runtime.hardware import Hardware

MEGABYTE = 2**20
LARGE_FILE = 64 * MEGABYTE
_UNITS = {"kb": 2**10, "mb": 2**20, "gb": 2**30, "tb": 2**40}
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class Machine(NamedTuple):
    hardware: Hardware
    budget: int
    reserved: tuple[tuple[str, int], ...] = ()
    """Each use of the budget, with its bytes."""

    @property
    def free(self) -> int:
        return self.budget - sum(size for _, size in self.reserved)

    def reserve(self, use: str, size: float, job: str, remedy: str) -> Self:
        """Promise memory that the `job` cannot do without."""
        require_memory(self.budget - self.free + size, self.budget, job, remedy)
        return self.set_aside(use, size)

    def set_aside(self, use: str, size: float) -> Self:
        """Promise as much of `size` as is left."""
        size = int(min(size, self.free))
        return self._replace(reserved=(*self.reserved, (use, size))) if size else self


def budget_in_bytes(budget: float | str | None) -> int:
    """Read a budget given in megabytes or as text such as "2GB". None is half of what there is."""
    if budget is None:
        return _device_memory() // 2
    if not isinstance(budget, str) and 0 < budget < float("inf"):
        return int(budget * MEGABYTE)
    if parts := re.fullmatch(r"(\d+\.?\d*) ?([kmgt]b)", str(budget).lower()):
        return int(float(parts[1]) * _UNITS[parts[2]])
    raise ValueError(f"memory_budget must be a number of megabytes or text such as '2GB', but is {budget!r}.")


def _device_memory() -> int:
    """All of it, in use or not. The budget shapes a fit, so it must be the same when the fit resumes."""
    statistics = Hardware.current().local.devices[0].memory_stats() or {}
    return statistics.get("bytes_limit") or _host_memory()


@functools.cache
def _host_memory() -> int:
    if not hasattr(os, "sysconf"):
        return 8 * _UNITS["gb"]  # Windows does not say; this suits a small laptop
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # not in a container, or no limit is set
            limits.append(int(Path(path).read_text()))
    return min(limits)


def is_large_file(X: object) -> bool:
    """Whether X is a view of a memory-mapped file, and too large to be copied without a thought."""
    base = X
    while isinstance(base, np.ndarray):
        base = base.base
    return isinstance(X, np.ndarray) and isinstance(base, mmap.mmap) and X.nbytes > LARGE_FILE


def require_memory(needed: float, budget: int, job: str, remedy: str) -> None:
    """Refuse a job that cannot fit, before it starts."""
    if needed > budget:
        megabytes = int(needed / MEGABYTE) + 1
        raise MemoryError(
            f"{job} needs {megabytes:,} MB, but the memory budget is {budget / MEGABYTE:,.0f} MB. "
            f"Set memory_budget={megabytes} or more, or {remedy}."
        )
