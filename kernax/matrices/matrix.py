"""The kernel matrix as solvers see it: blocks, a diagonal, and products taken tile by tile."""

import itertools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kernax._runtime.arrays import Array, Rows, cast, count_rows, take, tile_length
from kernax._runtime.hardware import Hardware
from kernax._runtime.pytree import PyTree, static
from kernax.fused.matvec import can_fuse, fused_matvec
from kernax.kernels import Kernel, Linear
from kernax.kernels.base import EmbeddingKernel
from kernax.matrices.lanes import in_any_lane

# On a GPU each tile costs a wait for the host, so tiles are as large as this, budget permitting.
GPU_TILE_BYTES = 2**29
# A round trip's block is four tiles, and a derivative holds about as many.
TILES_IN_BUDGET = 16
MAX_STRIPS = 16


class Selection(NamedTuple):
    """The first `size` entries of `index`. The rest pad it to a fixed length, and name real rows."""

    index: Array
    size: Array

    @classmethod
    def first(cls, size: Array, length: int) -> Self:
        return cls(jnp.minimum(jnp.arange(length, dtype=jnp.int32), size - 1).astype(jnp.int32), size)

    @classmethod
    def where(cls, mask: Array, length: int) -> Self:
        """The first `length` positions at which `mask` holds."""
        ranks = jnp.cumsum(mask, dtype=jnp.int32)
        positions = jnp.arange(len(mask), dtype=jnp.int32)
        index = jnp.zeros(length, jnp.int32).at[jnp.where(mask, ranks - 1, length)].set(positions)
        return cls(index, jnp.minimum(ranks[-1], length))

    def marks(self, length: int) -> Array:
        """For each of `length` positions, whether it is selected."""
        return jnp.zeros(length, bool).at[jnp.where(self.mask, self.index, length)].set(True)

    def scatter(self, values: Array) -> Array:
        """Put `values` at the selected positions of an array of zeros like it."""
        return jnp.zeros_like(values).at[jnp.where(self.mask, self.index, len(values))].set(values)

    @property
    def mask(self) -> Array:
        return jnp.arange(len(self.index)) < self.size


class KernelMatrix(PyTree):
    """k(x, z) between the first `n_rows` of X and the first `n_columns` of Z.

    X and Z are padded buffers and the sizes are run-time values, so one program serves many sizes.
    """

    kernel: Kernel
    X: Rows
    Z: Rows
    n_rows: Array
    n_columns: Array
    dtype: np.dtype = static()
    entry_error: Array = 0.0
    """The typical rounding error of an entry."""
    hardware: Hardware = static(default_factory=Hardware.current)
    tile_bytes: int = static(default=GPU_TILE_BYTES)
    """On a GPU. A CPU's tiles are sized for its cache, which any workable budget exceeds."""

    is_stored: ClassVar[bool] = False

    @property
    def height(self) -> int:
        """The rows with their padding."""
        return count_rows(self.X)

    @property
    def rows(self) -> Selection:
        return Selection.first(self.n_rows, self.height)

    @property
    def columns(self) -> Selection:
        return Selection.first(self.n_columns, count_rows(self.Z))

    @property
    def row_length(self) -> int:
        """The numbers in a row of X."""
        return sum(leaf.size for leaf in jax.tree.leaves(self.X)) // count_rows(self.X)

    def fetch(self, rows: Array) -> Rows:
        return take(self.X, rows)

    def block(self, rows: Array, columns: Array) -> Array:
        return self.evaluate(self.fetch(rows), take(self.Z, columns))

    def square(self, rows: Array) -> Array:
        """These rows of a symmetric matrix against themselves. Long rows repay mirroring a quarter of it."""
        if not self._has_long_rows:
            return self.block(rows, rows)
        half = len(rows) // 2
        left, corner = self.block(rows, rows[:half]), self.block(rows[half:], rows[half:])
        return jnp.hstack([left, jnp.vstack([left[half:].T, corner])])

    def strip(self, rows: Array) -> Array:
        """The block of these rows against every column."""
        return self.block(rows, self.columns.index)

    def diagonal(self, rows: Array) -> Array:
        """k(x, x) for some rows of X."""
        return self.kernel.diagonal(self.fetch(rows)).astype(self.dtype)

    def magnitude(self, rows: Array) -> Array:
        """The typical k(x, x) of these rows or, where that is zero, their typical entry."""
        own = jnp.abs(self.diagonal(rows[:72])).mean()
        return jnp.where(own > 0, own, jnp.abs(self.block(rows[:72], self.columns.index[:8])).mean())

    def between_columns(self) -> "KernelMatrix":
        """The matrix of Z against itself."""
        return self.replace(X=self.Z, n_rows=self.n_columns)

    def astype(self, dtype: np.dtype) -> "KernelMatrix":
        kernel, X, Z = cast((self.kernel, self.X, self.Z), dtype)
        return self.replace(kernel=kernel, X=X, Z=Z, dtype=dtype)

    def within(self, budget: int) -> Self:
        """This matrix with tiles that suit the budget. Nearby budgets share their programs."""
        if not self.hardware.is_gpu:
            return self
        return self.replace(
            tile_bytes=min(2 ** int(budget // TILES_IN_BUDGET).bit_length() // 2, GPU_TILE_BYTES)
        )

    def product(self, V: Array, rows: Selection | None = None, columns: Selection | None = None) -> Array:
        """K[rows, columns] @ V, summed over tiles in V's dtype. Padding rows hold arbitrary values.

        Derivatives recompute each tile, so they too need only a tile's memory.
        """
        if isinstance(self.kernel, EmbeddingKernel):
            inner = self._embedded(self.kernel, rows or self.rows, columns or self.columns)
            return inner.product(V, rows and inner.rows)
        # A selection is often mostly padding, which half-sized tiles skip more of.
        divisor = 2 if rows else 1
        rows, columns = rows or self.rows, columns or self.columns
        V = jnp.where(columns.mask[:, None], V, 0)
        if type(self.kernel) is Linear:
            weights = take(self.Z, columns.index).T @ V.astype(self.dtype)
            return take(self.X @ weights, rows.index).astype(V.dtype)
        if can_fuse(self.hardware, self.kernel, self.X, V):
            return _fused_product(self, V, rows, columns)
        return self._tiled_product(V, rows, columns, divisor)

    def symmetric_product(self, V: Array) -> Array:
        """`product` for a matrix of rows against themselves, with each tile serving as its own mirror image.

        It has no derivatives.
        """
        if isinstance(self.kernel, EmbeddingKernel) and type(self) is KernelMatrix:
            return self._embedded(self.kernel, self.rows, self.rows).symmetric_product(V)
        side = tile_length(self.height, self.hardware.sizes.tile_rows)
        is_plain = type(self) is KernelMatrix and type(self.kernel) is not Linear
        if not is_plain or self.hardware.is_gpu or self.height < 4 * side:
            return self.product(V)
        width = tile_length(side, self._tile_entries // side)
        index, weights = self.rows.index, jnp.where(self.rows.mask[:, None], V, 0).astype(self.dtype)

        def add_strip(number: Array, sums: Array) -> Array:
            top = number * side
            own, own_weights = (lax.dynamic_slice_in_dim(part, top, side) for part in (index, weights))
            x = take(self.X, own)

            def add_tile(turn: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
                total, sums = carry
                columns, amounts, old = (
                    lax.dynamic_slice_in_dim(part, turn * width, width) for part in (index, weights, sums)
                )
                block = self.evaluate(x, take(self.Z, columns))
                new = old + (turn * width < top) * _transposed_times(block, own_weights)
                return total + times(block, amounts), lax.dynamic_update_slice_in_dim(
                    sums, new, turn * width, 0
                )

            n_tiles = -(-jnp.minimum(top + side, self.n_rows) // width)
            total, sums = lax.fori_loop(0, n_tiles, add_tile, (jnp.zeros_like(V[:side]), sums))
            return lax.dynamic_update_slice_in_dim(sums, total, top, 0)

        return lax.fori_loop(0, -(-self.n_rows // side), add_strip, jnp.zeros_like(V))

    def round_trip(
        self, rows: Array, V: Array, respond: Callable[[Array, Any], tuple[Array, Any]], per_row: Any
    ) -> tuple[Array, Any]:
        """K[rows]ᵀ·amounts and `notes`, where `amounts, notes = respond(K[rows]·V, per_row)`.

        `respond` must treat each row on its own. It is called a tile at a time, so that each kernel
        value is formed once for both products.
        """
        if isinstance(self.kernel, EmbeddingKernel):
            inner = self._embedded(self.kernel, Selection(rows, len(rows)), self.columns)
            return inner.round_trip(inner.rows.index, V, respond, per_row)
        if can_fuse(self.hardware, self.kernel, self.X, V):
            whole = Selection(rows, len(rows))
            amounts, notes = respond(self.product(V, whole), per_row)
            mirror = self.replace(X=self.Z, Z=self.X, n_rows=self.n_columns, n_columns=self.n_rows)
            return mirror.product(amounts, columns=whole), notes

        # One wide block is half as fast on a CPU as several narrow ones, whose memory XLA reuses.
        sizes, is_one_strip = self.hardware.sizes, self.is_stored or self.hardware.is_gpu
        n_strips = 1 if is_one_strip else min(-(-len(V) // sizes.tile_rows), MAX_STRIPS)
        edges = np.linspace(0, len(V), n_strips + 1).astype(int)
        strips = [slice(*pair) for pair in itertools.pairwise(edges)]

        def visit(tile: tuple[Array, Any]) -> tuple[Array, Any]:
            blocks = (
                [self.strip(tile[0])]
                if n_strips == 1
                else [self.block(tile[0], self.columns.index[s]) for s in strips]
            )
            values = sum(
                times(block, V[s].astype(self.dtype)).astype(V.dtype)
                for block, s in zip(blocks, strips, strict=True)
            )
            amounts, notes = respond(values, tile[1])
            sums = [_transposed_times(block, amounts.astype(self.dtype)) for block in blocks]
            return jnp.vstack(sums).astype(V.dtype), notes

        tallest = int(sizes.trip_entries * self._stretch**2) // len(V)
        height = tile_length(len(rows), max(tallest, sizes.shortest_trip))
        if height == len(rows):
            return visit((rows, per_row))
        sums, notes = lax.map(visit, split((rows, per_row), height))
        return sums.sum(0), jax.tree.map(lambda leaf: leaf.reshape(len(rows), *leaf.shape[2:]), notes)

    def _embedded(self, kernel: EmbeddingKernel, rows: Selection, columns: Selection) -> "KernelMatrix":
        X, Z = cast(kernel.embed_pair(take(self.X, rows.index), take(self.Z, columns.index)), self.dtype)
        inner = cast(kernel.inner, self.dtype)
        return self.replace(kernel=inner, X=X, Z=Z, n_rows=rows.size, n_columns=columns.size)

    @property
    def _has_long_rows(self) -> bool:
        return self.row_length >= self.hardware.sizes.long_row

    @property
    def _tile_entries(self) -> int:
        return self.hardware.sizes.tile_rows * self.hardware.sizes.tile_columns

    @property
    def _stretch(self) -> float:
        """How many times longer than a CPU's the sides of a tile are."""
        return (
            (self.tile_bytes / self.dtype.itemsize / self._tile_entries) ** 0.5 if self.hardware.is_gpu else 1
        )

    def _tiled_product(self, V: Array, rows: Selection, columns: Selection, divisor: int = 1) -> Array:
        # A squarer tile reads long rows fewer times.
        tallest = int(self.hardware.sizes.tile_rows * self._stretch) // (
            4 if self._has_long_rows else divisor
        )
        height = tile_length(len(rows.index), tallest)
        width = tile_length(
            len(columns.index), int(self._tile_entries * self._stretch**2) // divisor // height
        )
        column_tiles = split((take(self.Z, columns.index), V.astype(self.dtype)), width)
        zeros = jnp.zeros((height, V.shape[1]), V.dtype)

        def strip(_: Array, index: Array) -> Array:
            x = take(self.X, index)

            def add_tile(total: Array, tile: tuple[Rows, Array]) -> Array:
                return total + times(self.evaluate(x, tile[0]), tile[1])

            return walk(add_tile, zeros, column_tiles, columns.size)[0]

        strips = walk(strip, zeros, split(rows.index, height), rows.size, keep=True)[1]
        return strips.reshape(len(rows.index), -1)

    def evaluate(self, x: Rows, z: Rows) -> Array:
        block = jnp.asarray(self.kernel(x, z), self.dtype)
        if block.shape != (expected := (count_rows(x), count_rows(z))):
            raise ValueError(
                f"{type(self.kernel).__name__} returned shape {block.shape} where {expected} was due. "
                "A kernel maps two batches of rows to the matrix of all their pairs."
            )
        return block


@jax.custom_jvp
def _fused_product(matrix: KernelMatrix, V: Array, rows: Selection, columns: Selection) -> Array:
    X, Z = take(matrix.X, rows.index), take(matrix.Z, columns.index)
    return fused_matvec(
        matrix.hardware, matrix.kernel, X, Z, V, jnp.array([rows.size, columns.size], jnp.int32)
    )


@_fused_product.defjvp
def _derive_from_tiles(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    return _fused_product(*primals), jax.jvp(KernelMatrix._tiled_product, primals, tangents)[1]


def rounding(entry_error: Array, coef: Array) -> Array:
    """For each column of `coef`, about the worst rounding error in its product with a matrix."""
    return 3 * entry_error * (coef**2).sum(0) ** 0.5


def times(block: Array, V: Array) -> Array:
    """block @ V. A single column is written as a sum, which XLA fuses with the making of the block."""
    return jnp.sum(block * V[:, 0], axis=1, keepdims=True) if V.shape[1] == 1 else block @ V


def _transposed_times(block: Array, V: Array) -> Array:
    return jnp.sum(block * V, axis=0)[:, None] if V.shape[1] == 1 else (V.T @ block).T


def split(rows: Rows, length: int) -> Rows:
    """Cut the leading axis into tiles."""
    return jax.tree.map(lambda leaf: leaf.reshape(len(leaf) // length, length, *leaf.shape[1:]), rows)


def walk(
    visit: Callable[[Array, Rows], Array], start: Array, tiles: Rows, size: Array, keep: bool = False
) -> tuple[Array, Array]:
    """Fold `visit` over the tiles that hold the first `size` rows; `keep` stacks every result too.

    A scan that skips the padding is differentiable, which a loop with a run-time length is not.
    Padding may be visited all the same, and must then add nothing.
    """
    n_tiles, length = jax.tree.leaves(tiles)[0].shape[:2]

    @jax.checkpoint
    def step(carry: Array, offset_and_tile: tuple[Array, Rows]) -> tuple[Array, Array]:
        offset, tile = offset_and_tile
        carry = lax.cond(in_any_lane(offset < size), visit, lambda carry, _: carry, carry, tile)
        return carry, carry if keep else None

    if n_tiles == 1:
        result = visit(start, jax.tree.map(lambda leaf: leaf[0], tiles))
        return result, result[None]
    return lax.scan(step, start, (jnp.arange(n_tiles) * length, tiles))
