"""The matrices and the basis that a plan calls for."""

from collections.abc import Iterator

import numpy as np

from kernax._runtime.arrays import Array, take
from kernax.bases.basis import AllRows, Basis, Centers, Features
from kernax.bases.blocks import order_in_blocks
from kernax.matrices.matrix import KernelMatrix
from kernax.matrices.mostly_zero import skipping_zeros
from kernax.matrices.source import Source
from kernax.matrices.stored import store
from kernax.training.plan import BasisKind, Plan, Storage
from kernax.training.task import Task


def matrices_for(source: Source, plan: Plan, centers: Array | None = None) -> Iterator[KernelMatrix]:
    """The kernel matrix in each precision that the plan allows, cheapest first, and stored if it says so."""
    for matrix in source.matrices(plan.allowed_rounding, centers):
        if plan.is_exact and centers is None and not source.is_traced:
            matrix = skipping_zeros(matrix)
        yield store(matrix, plan.room) if plan.storage == Storage.STORED and centers is None else matrix


def arrange(task: Task, plan: Plan) -> tuple[Array | None, np.ndarray]:
    """The centres in the order that the solver needs, if it has any, and that order of the coefficients."""
    source, centers = task.source, task.centers
    if plan.basis == BasisKind.ROWS and not source.is_definite:
        centers = source.index
    if centers is None:
        return None, np.arange(plan.size)
    order = order_in_blocks(source, centers, plan.block)
    return take(centers, order), order


def basis_on(
    matrix: KernelMatrix, source: Source, kind: BasisKind, block: int | None, rank: int = 0
) -> Basis:
    if kind == BasisKind.FEATURES:
        return Features.of(matrix)
    if kind == BasisKind.ROWS and source.is_definite:
        return AllRows(matrix, rank)
    return Centers.of(matrix, source.widest_dtype, source.is_definite, block)
