"""How a plan spends the memory that its rows leave: on a low-rank preconditioner, then on kernel values."""

import dataclasses

import numpy as np

from kernax._runtime.arrays import FLOAT32, FLOAT64, bucket
from kernax._runtime.machine import MEGABYTE, Machine
from kernax.kernels import Linear
from kernax.matrices.host import HostKernel
from kernax.matrices.source import TableSource
from kernax.solvers.dual.solver import MANY_PROBLEMS
from kernax.training.plan import BasisKind, Method, Plan, Storage
from kernax.training.task import Task

# Tiles, blocks of working sets, and what the allocator holds back from them.
CPU_WORKING_BYTES = 128 * MEGABYTE


def plan_memory(task: Task, plan: Plan, machine: Machine) -> Plan:
    """The plan with its rank, its storage and its account of the budget."""
    source, length = task.source, bucket(task.source.size)
    itemsize = (FLOAT32 if plan.allowed_rounding else FLOAT64).itemsize
    # Building the factor takes about four copies of it, in float64 for any method that may go on to that.
    bytes_per_rank = 4 * length * (itemsize if plan.method == Method.CG else FLOAT64.itemsize)
    plan = dataclasses.replace(plan, rank=_rank(task, plan, machine.free // bytes_per_rank))
    machine = machine.set_aside("preconditioner", plan.rank * bytes_per_rank)
    # The rows are copied as they are gathered, and again, in float64, into the model.
    machine = machine.set_aside("model", source.size * source.row_length * (itemsize + FLOAT64.itemsize))
    # A GPU's tiles grow with the budget, and a CPU's are sized for its cache.
    working = machine.budget // 2 if machine.hardware.is_gpu else min(machine.budget // 4, CPU_WORKING_BYTES)
    machine = machine.set_aside("working space", working)

    room, matrix_bytes = int(min(machine.free, task.options.cache_bytes)), itemsize * length**2
    storage = _storage(task, plan, machine, fits=matrix_bytes <= room)
    if storage != Storage.RECOMPUTED and not isinstance(source, TableSource):
        machine = machine.set_aside("kernel values up to", min(room, matrix_bytes))
    return dataclasses.replace(plan, storage=storage, room=room, memory=machine.reserved)


def _rank(task: Task, plan: Plan, affordable: int) -> int:
    sizes, length = task.source.machine.hardware.sizes, bucket(task.source.size)
    if plan.method == Method.NEWTON:  # its columns share one system
        wanted, step = sizes.least_rank // task.y.shape[1], 4
    elif plan.basis == BasisKind.ROWS and plan.method in (Method.CG, Method.STEPS):
        # Steps make many more passes than conjugate gradients do, and so repay a higher rank.
        share = 16 if plan.method == Method.CG else 4
        wanted, step = min(max(length // share, sizes.least_rank), sizes.most_rank), 36
    else:
        return 0
    return max(min(wanted, length // 2, affordable) // step, 1) * step


def _storage(task: Task, plan: Plan, machine: Machine, fits: bool) -> Storage:
    source, sizes = task.source, machine.hardware.sizes
    if isinstance(source, TableSource):
        return Storage.STORED
    if source.is_traced or len(machine.hardware.devices) > 1:
        return Storage.RECOMPUTED
    stored_if_it_fits = Storage.STORED if fits else Storage.RECOMPUTED
    if plan.rank:  # these methods read every entry dozens of times
        return stored_if_it_fits
    is_on_host = source.kernel.contains(HostKernel)
    is_long = source.row_length >= sizes.costly_features and type(source.kernel) is not Linear
    if plan.basis != BasisKind.ROWS or not (is_on_host or is_long):
        return Storage.RECOMPUTED
    if plan.method != Method.SMO or not sizes.page_rows:
        return stored_if_it_fits

    lengths = np.full(task.y.shape[1], source.size) if task.problem_sizes is None else task.problem_sizes
    is_small = lengths.max() <= sizes.small_problem
    # Small class pairs use every entry between them, and each within a class many times over.
    is_shared = is_small and len(lengths) > MANY_PROBLEMS
    avoids_python = is_on_host and (len(lengths) > 1 or bucket(source.size) <= sizes.most_stored_rows)
    if fits and (is_shared or avoids_python):
        return Storage.STORED
    return Storage.RECOMPUTED if is_small else Storage.CACHED
