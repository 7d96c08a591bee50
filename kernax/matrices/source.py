"""A training set's kernel matrix before its precision is chosen. Every kind of input enters here."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from kernax._runtime.arrays import (
    FLOAT32,
    FLOAT64,
    Array,
    Rows,
    aligned_zeros,
    bucket,
    cast,
    chunks,
    count_rows,
    device_namespace,
    is_float,
    namespace,
    on_host,
    pad,
    take,
    widest_float,
)
from kernax._runtime.compiling import compiled
from kernax._runtime.hardware import Hardware
from kernax._runtime.machine import Machine
from kernax.kernels import Kernel
from kernax.matrices.buffers import build_matrix, find_origin, to_buffer, typical_row
from kernax.matrices.gaps import with_gaps_closed
from kernax.matrices.matrix import KernelMatrix, rounding
from kernax.matrices.padding import padded_width, widen_kernel
from kernax.matrices.sparse import canonical, dense, is_wide, split_features
from kernax.matrices.stored import StoredMatrix

PROBE_ROWS = 144
# About the least that a solver keeps for a row, with its copies and padding.
BYTES_PER_ROW = 240


class EntryErrors(NamedTuple):
    typical: Array
    worst: Array
    largest_entry: Array


NOT_WORTH_TRYING = EntryErrors(np.inf, np.inf, 0.0)


@dataclasses.dataclass(frozen=True)
class Source:
    """`kernel` on `rows[index]`. Solvers number the rows by their place in `index`."""

    kernel: Kernel
    rows: Rows
    index: Array
    budget: int
    keep_alive: Any = None
    is_traced: bool = False
    """Whether any part of the fit is traced, which rules out decisions on the host."""
    shift: Array = None
    """A point to subtract from the rows, in place of the one that the kernel allows."""
    given_centers: Rows | None = None
    """What the positions of centres refer to, if not to `rows`."""
    may_pad: bool = False
    """Whether the matrices may have more features than `rows`."""

    @classmethod
    def of(cls, kernel: Kernel, X: Rows, index: Array, budget: int, centers: Rows | None = None) -> "Source":
        """The source for dense, pytree or canonical sparse rows."""
        if not sparse.issparse(X):
            return cls(kernel, X, index, budget, given_centers=dense(centers), may_pad=True)
        if not is_wide(kernel, X, budget):
            return cls(kernel, X.toarray(), index, budget, given_centers=dense(centers), may_pad=True)
        stacked = X if centers is None else sparse.vstack([X, canonical(centers)], format="csr")
        split_kernel, rows, function = split_features(kernel, stacked, budget)
        given = None if centers is None else take(rows, np.arange(X.shape[0], stacked.shape[0]))
        return cls(split_kernel, rows, index, budget, function, given_centers=given)

    @property
    def size(self) -> int:
        return len(self.index)

    @property
    def widest_dtype(self) -> np.dtype:
        """A trace follows the dtype of its input. Otherwise, precision is ours to choose."""
        return float_dtype(self.kernel, self.rows) if self.is_traced else widest_float()

    @functools.cached_property
    def origin(self) -> Array | None:
        return find_origin(self.kernel, self._some_rows) if self.shift is None else self.shift

    @property
    def width(self) -> int | None:
        return padded_width(self.kernel, self.rows, self.size) if self.may_pad else None

    @property
    def row_length(self) -> int:
        """The numbers in a row."""
        return sum(math.prod(leaf.shape[1:]) for leaf in jax.tree.leaves(self.rows))

    @property
    def may_use_float32(self) -> bool:
        return self.size > Hardware.current().sizes.float64_rows

    @property
    def _some_rows(self) -> Rows:
        """Chosen through `index`, so that the caller's order of rows does not change the rounding."""
        return take(self.rows, self.index[:: -(-self.size // 32)])

    @functools.cached_property
    def is_definite(self) -> bool:
        """Whether the matrix is positive semi-definite: by its formula, or else by trying some rows.

        Traced rows cannot be tried, so there a kernel is trusted unless it says otherwise.
        """
        if self.kernel.positive_definite is not None or self.is_traced:
            return self.kernel.positive_definite is not False
        sample = self.select(np.arange(min(self.size, 8 * PROBE_ROWS)))
        return bool(_has_cholesky_factor(sample.matrix(self.widest_dtype)))

    def centred(self, fit_intercept: bool = True) -> Self:
        """For the linear kernel, whose intercept can absorb a shift. Centred rows are better conditioned."""
        return dataclasses.replace(self, shift=fit_intercept * typical_row(self._some_rows))

    def select(self, positions: Array) -> Self:
        return dataclasses.replace(self, index=take(self.index, positions))

    def reserve(self, machine: Machine, dtype: np.dtype) -> Machine:
        """Promise the memory for a matrix's copy of the rows, and for what a solver keeps about each."""
        size = self.size * (self.row_length * dtype.itemsize + BYTES_PER_ROW) // len(machine.hardware.devices)
        remedy = "use KernelClassifier or KernelRegressor, which can take the rows a chunk at a time"
        return machine.reserve("rows", size, f"Working on {self.size:,} rows at once", remedy)

    @property
    def machine(self) -> Machine:
        return Machine(Hardware.current(), self.budget)

    def matrix(self, dtype: np.dtype, centers: Array | None = None) -> KernelMatrix:
        """The rows in use against themselves, or against `rows[centers]`."""
        self.reserve(self.machine, dtype)
        origin, n_columns = self.origin, self.size if centers is None else len(centers)
        pool = self.rows if self.given_centers is None else self.given_centers
        Z, width = None, self.width
        if centers is not None:
            Z = to_buffer(
                pool, centers, origin, dtype, Hardware.current().sizes.center_length(n_columns), width
            )
        return build_matrix(
            self.kernel, self.rows, self.index, Z, n_columns, origin, dtype, bucket(self.size), width
        ).within(self.budget)

    def matrices(self, tol: float, centers: Array | None = None) -> Iterator[KernelMatrix]:
        """The matrix in each precision worth trying, cheapest first, with its rounding error.

        A few far-flung rows can have errors well above the typical one, but not much above `tol`.
        """
        if self.is_traced:
            typical, worst, largest_entry = self._entry_errors(self.widest_dtype)
            error = jnp.where(worst <= 2 * tol * largest_entry, typical, worst)
            yield self.matrix(self.widest_dtype, centers).replace(entry_error=error)
            return
        if tol:
            yield from self._in_float32(tol, centers, may_move_rows=centers is None)
        yield self.matrix(FLOAT64, centers)

    def _in_float32(self, tol: float, centers: Array | None, may_move_rows: bool) -> list[KernelMatrix]:
        """The float32 matrix, if it is accurate enough as the rows are or with their gaps closed."""
        typical, worst, largest_entry = self.float32_errors
        if worst <= 2 * tol * largest_entry:
            return [self.matrix(FLOAT32, centers).replace(entry_error=typical)]
        if not (may_move_rows and self.may_use_float32 and isinstance(self.rows, np.ndarray)):
            return []
        if (rows := with_gaps_closed(self.kernel, self.rows, self.index)) is None:
            return []
        closer = dataclasses.replace(self, rows=rows, index=np.arange(self.size), shift=None)
        return closer._in_float32(tol, None, may_move_rows=False)

    @functools.cached_property
    def float32_errors(self) -> EntryErrors:
        if not self.may_use_float32:
            return NOT_WORTH_TRYING
        errors = EntryErrors(*map(float, self._entry_errors(FLOAT32)))
        return errors if np.isfinite(errors).all() else NOT_WORTH_TRYING

    def dtype_for(self, coef: np.ndarray, allowed_error: Array) -> np.dtype:
        """The cheapest precision in which each column of `coef` can be evaluated."""
        typical, worst, largest_entry = self.float32_errors
        if not worst <= 0.02 * largest_entry:
            return FLOAT64
        # Where signs come in runs, each tile's sum is large, and so is its rounding.
        starts = np.arange(0, len(coef), Hardware.current().sizes.tile_columns)
        tile_sums = np.add.reduceat(coef, starts) if len(coef) else coef
        error = np.maximum(rounding(typical, coef), rounding(typical, tile_sums))
        return FLOAT32 if np.all(error <= allowed_error) else FLOAT64

    def largest_entry(self) -> float:
        """Among some of the rows."""
        return float(self._entry_errors(FLOAT64).largest_entry)

    def _entry_errors(self, dtype: np.dtype) -> EntryErrors:
        """Measure rounding on evenly spread rows, and on those farthest from the origin."""
        origin = self.origin
        first = jax.tree.leaves(self.rows)[0]
        xp = device_namespace(first, self.index)
        # A chunk of a large file should not cost a pass over all of it.
        is_few = 4 * self.size < len(first)
        flat = take(first, self.index) if is_few else first
        flat = flat.reshape(len(flat), -1)
        distances = xp.einsum("ij,ij->i", flat, flat)
        if origin is not None:
            distances = distances - 2 * xp.einsum("ij,j->i", flat, origin)
        xp, n_far = namespace(first, self.index), min(PROBE_ROWS // 2, self.size)
        distances = on_host(distances) if is_few else take(on_host(distances), self.index)
        farthest = xp.argpartition(distances, self.size - n_far)[-n_far:]
        spread = np.linspace(0, self.size - 1, PROBE_ROWS // 2).round().astype(int)
        probe = take(self.index, xp.concatenate([spread, xp.resize(farthest, len(spread))]))
        rows = to_buffer(self.rows, probe, origin, widest_float(), PROBE_ROWS, self.width)
        kernel = cast(widen_kernel(self.kernel, self.width), widest_float())
        return _measure_rounding(kernel, rows, self.size, dtype)


@dataclasses.dataclass(frozen=True)
class TableSource(Source):
    """A source whose `rows` are the matrix itself."""

    def reserve(self, machine: Machine, dtype: np.dtype) -> Machine:
        job = f"A copy of the precomputed matrix of {self.size:,} rows"
        size = bucket(self.size) * self.size * dtype.itemsize
        return machine.reserve("kernel matrix", size, job, "pass the kernel itself")

    def matrix(self, dtype: np.dtype, centers: Array | None = None) -> KernelMatrix:
        self.reserve(self.machine, dtype)
        length = bucket(self.size)
        table = aligned_zeros((length, length), dtype)
        for chunk in chunks(self.size, self.size):
            table[chunk, : self.size] = self.rows[self.index[chunk]].take(self.index, axis=1)
        matrix = StoredMatrix.of(table, self.size, 0.0).within(self.budget)
        if centers is None:
            return matrix
        positions = np.zeros(len(self.rows), np.int32)
        positions[self.index] = np.arange(self.size)
        return KernelMatrix(
            matrix.kernel,
            matrix.X,
            pad(positions[centers], Hardware.current().sizes.center_length(len(centers))),
            self.size,
            len(centers),
            dtype,
        ).within(self.budget)

    @property
    def may_use_float32(self) -> bool:
        return False  # the values are already there, so nothing would be saved

    def largest_entry(self) -> float:
        return np.abs(np.diagonal(self.rows)).max()


def float_dtype(*trees: Any) -> np.dtype:
    """The precision that JAX would compute with these values in."""
    floats = [leaf for leaf in jax.tree.leaves(trees) if is_float(leaf)]
    return np.promote_types(jnp.result_type(*floats, float), FLOAT32)


@compiled("dtype")
def _measure_rounding(kernel: Kernel, rows: Rows, size: Array, dtype: np.dtype) -> EntryErrors:
    kernel, rows = jax.lax.stop_gradient((kernel, rows))
    eps, half = jnp.finfo(dtype).eps, count_rows(rows) // 2
    values = cast(kernel, dtype)(cast(rows, dtype), cast(rows, dtype))
    if widest_float() == dtype:  # nothing is more precise, but nudged rows round differently
        rows = jax.tree.map(lambda leaf: leaf * (1 + eps) if is_float(leaf) else leaf, rows)
    errors = jnp.abs(values - kernel(rows, rows))
    # A row meets itself once in `size` entries, not once in a probe's length.
    share = jnp.where(jnp.eye(half, dtype=bool), 1 / size, 1 / half)
    # Adding up a tile's products rounds too, by about twice `eps` for each.
    typical = jnp.sqrt(jnp.sum(share * (errors**2 + (2 * eps * values) ** 2)[:half, :half]) / half)
    return EntryErrors(typical, errors.max(), jnp.abs(values[:half, :half]).max())


@compiled()
def _has_cholesky_factor(matrix: KernelMatrix) -> Array:
    rows = matrix.rows
    own = jnp.where(rows.mask[:, None] & rows.mask, matrix.strip(rows.index), 0)
    # A precomputed matrix may carry the rounding of float32.
    slack = jnp.maximum(1e-5 * jnp.abs(own).max(), jnp.finfo(own.dtype).tiny ** 0.5)
    return jnp.isfinite(jnp.linalg.cholesky(own + slack * jnp.eye(len(own)))).all()
