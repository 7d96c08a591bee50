"""Arranging many centres in blocks of neighbours, so that no matrix is centres × centres."""

import numpy as np

from kernax._runtime.arrays import Array
from kernax._runtime.hardware import Hardware
from kernax._runtime.machine import Machine
from kernax.matrices.neighbours import as_points, halve
from kernax.matrices.source import Source


def block_length(n_centers: int, room: int, is_definite: bool = True) -> int | None:
    """The length of the preconditioners' blocks, or None for whole matrices."""
    sizes = Hardware.current().sizes
    is_whole = n_centers <= sizes.whole_centers and preconditioner_bytes(n_centers, None) <= room
    if is_whole or n_centers <= sizes.few_centers or not is_definite:
        return None
    # Longer blocks precondition better, so this is the longest that leaves room for the rest of the fit.
    lengths = sizes.block_lengths(n_centers)
    return next(
        (block for block in lengths if preconditioner_bytes(n_centers, block) <= 0.75 * room), lengths[-1]
    )


def preconditioner_bytes(n_centers: int, block: int | None) -> int:
    """Two factors and the float64 copies made while building them, or the same for each block."""
    if block is None:
        return 60 * n_centers**2
    return 400 * block**2 + 48 * block * Hardware.current().sizes.center_length(n_centers)


def reserve_preconditioner(machine: Machine, n_centers: int, is_definite: bool) -> tuple[Machine, int | None]:
    """The machine with the memory promised, and the length of the blocks."""
    block = block_length(n_centers, machine.free, is_definite)
    job, remedy = f"Preconditioning {n_centers:,} centres", "use fewer centres (n_centers)"
    return machine.reserve("preconditioner", preconditioner_bytes(n_centers, block), job, remedy), block


def order_in_blocks(source: Source, centers: Array, block: int | None) -> Array:
    """An order with the first block spread over all the centres, and each later block close together."""
    rows = source.rows if source.given_centers is None else source.given_centers
    if source.is_traced or block is None:
        return np.arange(len(centers))
    points = as_points(source.kernel, rows, centers)
    shuffled = np.random.default_rng(0).permutation(len(centers))
    return np.concatenate([shuffled[:block], *halve(points, shuffled[block:], block)])
