"""The basis in which a task's function is held."""

from collections.abc import Callable

import numpy as np

from kernax._runtime.arrays import Array, bucket, take
from kernax._runtime.machine import require_memory
from kernax.bases.basis import AllRows, Basis, Centers, Features
from kernax.bases.nystrom import is_definite
from kernax.matrices.matrix import KernelMatrix
from kernax.matrices.source import Source
from kernax.matrices.stored import store
from kernax.solvers.driver import Settings, Solution, in_rising_precision
from kernax.training.centers import block_length, order_in_blocks, preconditioner_bytes
from kernax.training.task import Task


def arrange_centers(source: Source, centers: Array) -> tuple[np.ndarray, int | None]:
    """The order in which a solver should take the centres, and the length of its blocks if it has any."""
    block = block_length(len(centers), source.budget) if is_definite(source) else None
    job = f"Preconditioning {len(centers):,} centres"
    require_memory(
        preconditioner_bytes(len(centers), block), source.budget, job, "use fewer centres (n_centers)"
    )
    return order_in_blocks(source, centers, block) if block else np.arange(len(centers)), block


def on_basis(
    task: Task,
    tol: float,
    settings: Settings,
    attempt: Callable[[Basis, Solution | None], Solution],
    init: Solution | None = None,
) -> Solution:
    """Call `attempt(basis, start)` in rising precision, until rounding is not the obstacle."""
    source, centers, definite = task.source, task.centers, is_definite(task.source)
    if not definite and centers is None:
        centers = source.index  # the positive part of the matrix can only be had through centres
    n_coef = source.rows.shape[1] if task.is_linear else source.size if centers is None else len(centers)
    order, block = np.arange(n_coef), None
    if centers is not None:
        order, block = arrange_centers(source, centers)
        centers = take(centers, order)

    def basis_on(matrix: KernelMatrix) -> Basis:
        if task.is_linear:
            return Features.of(matrix)
        if centers is not None:
            return Centers.of(matrix, source.widest_dtype, definite, block)
        length = bucket(source.size)
        rank = min(length // 2, max(length // 4, 576), 2304, max(source.budget // (32 * 72 * length), 1) * 72)
        return AllRows(matrix if source.is_traced else store(matrix, source.budget // 2), rank)

    def attempt_on(matrix: KernelMatrix, start: Solution | None) -> Solution:
        solution = attempt(basis_on(matrix), start)
        return solution._replace(coef=solution.coef[:n_coef])

    # The linear kernel's cost is in reading X, and unscaled features need the digits.
    matrices = [source.matrix(source.widest_dtype)] if task.is_linear else source.matrices(tol, centers)
    start = init and init._replace(coef=take(init.coef, order))
    solution = in_rising_precision(matrices, attempt_on, start, settings.progress)
    return solution._replace(coef=take(solution.coef, np.argsort(order)))
