"""A cache of kernel columns, for kernels that cost more to compute than to read back."""

import jax.numpy as jnp
import numpy as np
from jax import lax

from kernax._runtime.arrays import Array, at, tile_length
from kernax._runtime.compiling import compiled
from kernax._runtime.pytree import PyTree
from kernax.matrices.host import HostKernel
from kernax.matrices.matrix import KernelMatrix, Selection

# Missing pages are computed this many at a time: in wide products where possible, then in narrow ones.
WIDTHS = (144, 32)
# The ring must hold several products' columns at once.
MIN_PAGES = 4608
# A full ring is made this many times longer, if there is room. Each length compiles a program.
GROWTH = 3


class NoCache(PyTree):
    def product(
        self, matrix: KernelMatrix, V: Array, rows: Selection, columns: Selection, likely: Selection
    ) -> tuple[Array, "NoCache"]:
        return matrix.product(V, rows, columns), self

    def grown(self, room: int) -> "NoCache":
        return self


class PageCache(PyTree):
    """A ring of pages, each one column's entries on one run of rows.

    With rows sorted by class, the pairs (a, b) and (a, c) share the pages on a's rows.
    """

    pages: Array
    serial: Array
    """runs × columns: when each page was written, or −1. Its place in the ring follows from that."""
    n_written: Array

    def product(
        self, matrix: KernelMatrix, V: Array, rows: Selection, columns: Selection, likely: Selection
    ) -> tuple[Array, "PageCache"]:
        """`matrix.product` for a single column V, and the cache after it.

        A block of missing columns is filled up with those `likely` to be wanted next, best first.
        """
        n_runs, page = len(self.serial), self.pages.shape[1]
        runs = Selection.where(Selection(rows.index // page, rows.size).marks(n_runs), n_runs)
        weights = (V[:, 0] * columns.mask).astype(matrix.dtype)

        def visit(turn: Array, carry: tuple[Array, PageCache]) -> tuple[Array, PageCache]:
            values, cache = carry
            run = runs.index[turn]
            cache = cache._fill(matrix, run, columns, likely)
            places = cache.serial[run, columns.index] % self._capacity
            return values.at[run].set(_weighted_sum(cache.pages, places, weights, columns.size)), cache

        values, cache = lax.fori_loop(0, runs.size, visit, (jnp.zeros((n_runs, page), matrix.dtype), self))
        return values.ravel()[rows.index, None].astype(V.dtype), cache

    def grown(self, room: int) -> "PageCache":
        """A longer ring, if this one has begun to overwrite itself and `room` bytes would hold both."""
        factor = min(GROWTH, room // self.pages.nbytes - 1, -(-self.serial.size // self._capacity))
        return self._repeated(factor) if factor > 1 and int(self.n_written) > self._capacity else self

    @compiled("factor")
    def _repeated(self, factor: int) -> "PageCache":
        """Every page is then at its place in the longer ring too."""
        places = jnp.arange(factor * self._capacity + WIDTHS[0]) % self._capacity
        serial = jnp.where(self.serial < self.n_written + WIDTHS[0] - self._capacity, -1, self.serial)
        return PageCache(self.pages.at[places].get(mode="promise_in_bounds"), serial, self.n_written)

    @property
    def _capacity(self) -> int:
        """The ring leaves spare pages at the end, for the padding of a block."""
        return len(self.pages) - WIDTHS[0]

    def _fill(self, matrix: KernelMatrix, run: Array, columns: Selection, likely: Selection) -> "PageCache":
        """The cache with every one of these columns present on this run of rows."""
        length, (wide, narrow) = len(columns.index), WIDTHS
        # Pages that this very call might overwrite count as missing.
        oldest_safe = jnp.maximum(self.n_written + length + 2 * wide - self._capacity, 0)
        index = jnp.concatenate([columns.index, likely.index])
        is_missing = jnp.concatenate([columns.mask, likely.mask]) & (self.serial[run, index] < oldest_safe)
        missing, n_needed = Selection.where(is_missing, length), is_missing[:length].sum()
        wanted = jnp.pad(index[missing.index], (0, wide), mode="edge")

        def write_until(n_left: int, width: int, start: tuple[Array, PageCache]) -> tuple[Array, PageCache]:
            def write(carry: tuple[Array, PageCache]) -> tuple[Array, PageCache]:
                done, cache = carry
                count = jnp.minimum(missing.size - done, width)
                these = Selection(lax.dynamic_slice_in_dim(wanted, done, width), count)
                # `done` is never negative, but this stops XLA from fetching the rows when none are missing.
                return done + count, cache._write(matrix, run + (done < 0), these)

            return lax.while_loop(lambda carry: n_needed - carry[0] > n_left, write, start)

        return write_until(0, narrow, write_until(wide - 2 * narrow, wide, (jnp.int32(0), self)))[1]

    def _write(self, matrix: KernelMatrix, run: Array, columns: Selection) -> "PageCache":
        page = self.pages.shape[1]
        rows = jnp.minimum(run * page + jnp.arange(page), matrix.n_rows - 1)
        # XLA is quickest with the few columns as a product's second factor, and SciPy with them first.
        is_on_host = matrix.kernel.contains(HostKernel)
        block = matrix.block(columns.index, rows) if is_on_host else matrix.block(rows, columns.index).T
        # A block is written in one piece, so one that would pass the end of the ring starts a new lap.
        room = self._capacity - self.n_written % self._capacity
        first = self.n_written + jnp.where(columns.size > room, room, 0)
        pages = lax.dynamic_update_slice_in_dim(self.pages, block, first % self._capacity, 0)
        written = jnp.where(columns.mask, columns.index, self.serial.shape[1])
        serial = self.serial.at[run, written].set(first + jnp.arange(len(written)))
        return PageCache(pages, serial, first + columns.size)


def _weighted_sum(pages: Array, places: Array, weights: Array, count: Array) -> Array:
    """Σ_j weights_j·pages[places_j], read in place: a gather would copy every page first."""

    def add_eight(turn: Array, total: Array) -> Array:
        return total + sum(at(weights, 8 * turn + j) * at(pages, at(places, 8 * turn + j)) for j in range(8))

    return lax.fori_loop(0, (count + 7) // 8, add_eight, jnp.zeros(pages.shape[1], pages.dtype))


def empty_cache(matrix: KernelMatrix, room: int, n_problems: int) -> NoCache | PageCache:
    """A cache of at most `room` bytes, unless that is too small to help."""
    length, page_rows = matrix.height, matrix.hardware.sizes.page_rows
    # A pair of classes wants only some runs of rows, so its pages are shorter.
    page = tile_length(length, page_rows if n_problems > 1 else 2 * page_rows)
    # Clearing memory is not free, so it starts with a column for every six rows. Pairs need half of each,
    # and where a miss means a call to Python, it pays to be generous.
    rows_per_column = 2 if matrix.kernel.contains(HostKernel) else 6 if n_problems == 1 else 12
    n_columns = max(length / rows_per_column, MIN_PAGES / 2)
    n_pages = int(min(length * n_columns, room / matrix.dtype.itemsize)) // page
    index_entries = length**2 / page
    # With a small share of the columns, pages are overwritten before they are read, which is worse than none.
    is_too_small = n_pages < MIN_PAGES or n_pages * page < length * min(length / 16, MIN_PAGES / 2)
    if is_too_small or 4 * index_entries > n_pages * page:
        return NoCache()
    return _empty(n_pages, page, length, matrix.dtype)


@compiled("n_pages", "page", "length", "dtype")
def _empty(n_pages: int, page: int, length: int, dtype: np.dtype) -> PageCache:
    return PageCache(
        jnp.zeros((n_pages, page), dtype), jnp.full((length // page, length), -1, jnp.int64), jnp.int64(0)
    )
