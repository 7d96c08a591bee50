"""Kernels that come as a precomputed matrix, or as a plain Python function."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse

from kernax._runtime.arrays import bucket, chunks, fixed_noise
from kernax.estimators._sklearn import num_samples, safe_indexing
from kernax.kernels import Kernel
from kernax.matrices.host import HostKernel
from kernax.matrices.source import Source, TableSource
from kernax.training.repeats import Distinct, merge_repeats

type BlockFunction = Callable[[Any, Any], np.ndarray]


def checked_block(function: Callable[[Any, Any], Any], X: Any, Z: Any) -> np.ndarray:
    block = function(X, Z)
    block = np.asarray(block.toarray() if sparse.issparse(block) else block, np.float64)
    if block.shape != (expected := (num_samples(X), num_samples(Z))):
        raise ValueError(f"The kernel function returned shape {block.shape}, but these rows need {expected}.")
    if not np.isfinite(block).all():
        raise ValueError("The kernel function returned NaN or infinity. Check it for overflow and for 0/0.")
    return block


def table_source(
    table: np.ndarray, y: np.ndarray, weights: np.ndarray, seed: int, budget: int
) -> tuple[Source, Distinct]:
    distinct = merge_repeats(_check_symmetric(table), y, weights, seed)
    return TableSource(Kernel(), table, distinct.index, budget), distinct


def function_source(
    function: BlockFunction, X: Any, y: np.ndarray, weights: np.ndarray, seed: int, budget: int
) -> tuple[Source, Distinct]:
    """The whole matrix at once if three copies of it fit, and otherwise each block as it is needed."""
    if 3 * 8 * bucket(len(y)) ** 2 <= budget:
        return table_source(function(X, X), y, weights, seed, budget)

    def block(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        return function(safe_indexing(X, rows), safe_indexing(X, columns))

    positions = np.arange(len(y), dtype=np.int32)
    _check_symmetric(block(positions[:100], positions[:100]))
    distinct = merge_repeats(positions[:, None], y, weights, seed)
    return Source(HostKernel.of(block), positions, distinct.index, budget, keep_alive=block), distinct


def _check_symmetric(table: np.ndarray) -> np.ndarray:
    if table.shape[0] != table.shape[1]:
        raise ValueError(
            f"A precomputed kernel must be a square matrix, but X has shape {table.shape}. "
            "Pass the kernel of the training rows against themselves."
        )
    allowed = 1e-4 * np.abs(table[: 2**20 // len(table) + 1]).max()
    # Two products read the table far sooner than a comparison with its transpose does.
    signs = np.sign(fixed_noise(len(table))).astype(table.dtype)
    if np.abs(table @ signs - signs @ table).max() <= allowed:
        return table
    for rows in chunks(len(table), 1, 64):
        differences = np.abs(table[rows, : rows.stop] - table[: rows.stop, rows].T)
        if differences.max() > allowed:
            i, j = np.add(np.unravel_index(differences.argmax(), differences.shape), (rows.start, 0))
            raise ValueError(
                f"The kernel matrix is not symmetric: K[{i}, {j}] is {table[i, j]:.6g} but K[{j}, {i}] is "
                f"{table[j, i]:.6g}. Pass the training rows against themselves, or (K + K.T) / 2."
            )
    return table
