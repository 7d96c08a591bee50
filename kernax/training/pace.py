"""How long a plan will take on this machine, so that a fit with a time limit begins only what it can end."""

import dataclasses
import time
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import numpy as np

from kernax._runtime.arrays import FLOAT64, Array, count_rows
from kernax._runtime.compiling import compiled
from kernax._runtime.progress import agreed
from kernax.matrices.products import product
from kernax.training.choose import plan_on
from kernax.training.plan import BasisKind, Method, Plan
from kernax.training.task import Task

# A fit is worth beginning if there is time for its preconditioner and this many passes over the rows.
LEAST_PASSES = 5
# Besides forming it, a pass spends about this many multiply-adds on an entry, and four more for each column.
WORK_PER_ENTRY = 60
# Whitening w centres and building their preconditioner take about this many times w³ multiply-adds.
WORK_PER_FACTOR = 11
# A plan with fewer entries than this, or that is expected to take less than this long, is never cut.
FEW_ENTRIES, FEW_SECONDS = 2**24, 1.0
FEWEST_CENTERS = 256


class Pace(NamedTuple):
    """The seconds that each kind of work takes."""

    entry: float
    multiply_add: float
    is_float64: bool = False
    """Whether those were timed in float64, which takes about twice as long as float32."""
    compiling: float = 0.0
    """For the programs of a new number of centres."""

    @classmethod
    def measure(cls, task: Task, plan: Plan) -> Self:
        source = task.source
        if (plan.method, plan.basis) == (Method.SMO, BasisKind.ROWS) or plan.basis == BasisKind.FEATURES:
            return cls(0, 0)  # these can stop at any moment
        if source.size * plan.size < FEW_ENTRIES and not plan.grows:
            return cls(0, 0)
        sizes = source.machine.hardware.sizes
        sample = dataclasses.replace(
            source.select(np.arange(min(source.size, sizes.sweep_rows))), given_centers=None
        )
        side = min(sample.size, sizes.whole_centers // 4)
        matrix = next(sample.matrices(plan.allowed_rounding, sample.index[:side]))
        vector, square = (
            np.ones((count_rows(matrix.Z), 1)),
            jax.device_put(np.ones((side, side), matrix.dtype)),
        )
        entry = _seconds(lambda: product(matrix, vector)) / (sample.size * side)
        entry, multiply_add = agreed(entry, _seconds(lambda: _multiply(square)) / side**3)
        return cls(entry, multiply_add, matrix.dtype == FLOAT64)

    def seconds(self, task: Task, plan: Plan) -> float:
        """The least time in which the plan gives a useful model."""
        n_rows, size = task.source.size, plan.size
        if plan.method == Method.SMO and plan.basis != BasisKind.CENTERS:
            return 0
        if plan.basis != BasisKind.CENTERS:
            is_direct = plan.method in (Method.CHOLESKY, Method.EIGENVALUES)
            set_up = n_rows**3 / 2 if is_direct else 2 * n_rows * plan.rank**2
        elif plan.is_exact and plan.method != Method.CG:  # the features, in float64
            set_up = 4 * n_rows * size**2
        elif plan.block:
            set_up = WORK_PER_FACTOR * (2 * plan.block) ** 3 * (size / plan.block - 1)
        else:
            set_up = WORK_PER_FACTOR * size**3
        set_up *= self.multiply_add * self._slowdown(plan)
        return self.compiling + set_up + LEAST_PASSES * self._pass(task, plan)

    def wind_up(self, task: Task, plan: Plan) -> float:
        """The time that a stopped solver takes to assess its answer."""
        if plan.method in (Method.SMO, Method.STREAMED_STEPS):  # these look at only some of the rows
            return 0
        return self._pass(task, plan) * (2 if plan.is_exact else 0.5)

    def _pass(self, task: Task, plan: Plan) -> float:
        each_entry = self.entry + (WORK_PER_ENTRY + 4 * task.y.shape[1]) * self.multiply_add
        return task.source.size * plan.size * each_entry * self._slowdown(plan)

    def _slowdown(self, plan: Plan) -> int:
        return 1 if plan.allowed_rounding or self.is_float64 else 2


UNTIMED = Pace(0, 0)


def cut_to_time(task: Task, plan: Plan, pace: Pace, seconds: float) -> tuple[Task, Plan]:
    """The task and plan or, if those could not get under way in time, ones with fewer centres."""
    seconds = max(seconds, FEW_SECONDS)
    if pace.seconds(task, plan) <= seconds or plan.size <= FEWEST_CENTERS or task.is_constrained:
        return task, plan
    reason = f"max_time is too short for {plan.title}"
    solver = "exact" if task.is_least_squares and plan.is_exact else "sgd"
    task = task._replace(options=task.options._replace(solver=solver, tol=None, max_iter=None))
    count = 2 ** (min(plan.size, task.source.size // 2).bit_length() - 1)
    while True:
        fewer = task if task.centers is None else task._replace(centers=_evenly(task.centers, count))
        try:
            cut = plan_on(fewer, count, "max_time")
            if pace.seconds(fewer, cut) <= seconds or count <= FEWEST_CENTERS:
                return fewer, dataclasses.replace(cut, reason=reason)
        except MemoryError:
            if count <= FEWEST_CENTERS:
                raise
        count //= 2


def _evenly(centers: np.ndarray, count: int) -> np.ndarray:
    return centers[np.linspace(0, len(centers) - 1, count).astype(int)]


def _seconds(work: Callable[[], Array]) -> float:
    """The best of three, the first of which compiles."""
    times = []
    for _ in range(3):
        began = time.perf_counter()
        jax.block_until_ready(work())
        times.append(time.perf_counter() - began)
    return min(times)


@compiled()
def _multiply(square: Array) -> Array:
    return square @ square
