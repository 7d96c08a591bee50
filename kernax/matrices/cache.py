"""A cache of kernel columns, for kernels that cost more to compute than to read back."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kernax._arrays import Array, at, count_rows, tile_length
from kernax._compile import as_one_function, compiled
from kernax._pytree import PyTree
from kernax.kernels import Linear
from kernax.matrices.host import HostKernel
from kernax.matrices.matrix import KernelMatrix, Selection
from kernax.matrices.stored import store, stored_bytes

PAGE = 1152
# With fewer features than this, an entry is computed about as fast as it is written and read back.
COSTLY_FEATURES = 400
# Missing pages are computed this many at a time: in wide products where possible, then in narrow ones.
WIDTHS = (144, 36)
# The ring must hold several products' columns at once.
MIN_PAGES = 4608


class NoCache(PyTree):
    def product(
        self, matrix: KernelMatrix, V: Array, rows: Selection, columns: Selection
    ) -> tuple[Array, "NoCache"]:
        return matrix.product(V, rows, columns), self


class PageCache(PyTree):
    """A ring of pages, each one column's entries on one run of rows.

    With rows sorted by class, the pairs (a, b) and (a, c) share the pages on a's rows.
    """

    pages: Array
    serial: Array
    """runs × columns: when each page was written, or −1. Its place in the ring follows from that."""
    n_written: Array

    def product(
        self, matrix: KernelMatrix, V: Array, rows: Selection, columns: Selection
    ) -> tuple[Array, "PageCache"]:
        """`matrix.product` for a single column V, and the cache after it."""
        n_runs, page = len(self.serial), self.pages.shape[1]
        runs = Selection.where(
            jnp.zeros(n_runs, bool).at[jnp.where(rows.mask, rows.index // page, n_runs)].set(True), n_runs
        )
        weights = (V[:, 0] * columns.mask).astype(matrix.dtype)

        def visit(turn: Array, carry: tuple[Array, PageCache]) -> tuple[Array, PageCache]:
            values, cache = carry
            run = runs.index[turn]
            cache = cache._fill(matrix, run, columns)
            places = cache._places(cache.serial[run, columns.index])
            return values.at[run].set(
                as_one_function(_weighted_sum, cache.pages, places, weights, columns.size)
            ), cache

        values, cache = lax.fori_loop(0, runs.size, visit, (jnp.zeros((n_runs, page), matrix.dtype), self))
        return values.ravel()[rows.index, None].astype(V.dtype), cache

    def _places(self, serial: Array) -> Array:
        return serial % (len(self.pages) - WIDTHS[0])

    def _fill(self, matrix: KernelMatrix, run: Array, columns: Selection) -> "PageCache":
        page, capacity = self.pages.shape[1], len(self.pages) - WIDTHS[0]
        # Pages that this very call might overwrite count as missing.
        oldest_safe = jnp.maximum(self.n_written + len(columns.index) + 2 * WIDTHS[0] - capacity, 0)
        missing = Selection.where(
            columns.mask & (self.serial[run, columns.index] < oldest_safe), len(columns.index)
        )
        wanted = jnp.pad(columns.index[missing.index], (0, WIDTHS[0]), mode="edge")
        done, cache = 0, self
        for width, at_least in zip(WIDTHS, (WIDTHS[0] - WIDTHS[1], 0), strict=True):

            def write(carry: tuple[Array, PageCache], width: int = width) -> tuple[Array, PageCache]:
                done, cache = carry
                these, count = (
                    lax.dynamic_slice_in_dim(wanted, done, width),
                    jnp.minimum(missing.size - done, width),
                )
                # A product is written in one piece, so one that would run past the end starts a new lap.
                place = cache._places(cache.n_written)
                first = cache.n_written + jnp.where(place + count > capacity, capacity - place, 0)
                # `done` is never negative, but this stops XLA from fetching the rows when none are missing.
                rows = jnp.minimum(run * page + jnp.arange(page) + (done < 0), matrix.n_rows - 1)
                pages = lax.dynamic_update_slice_in_dim(
                    cache.pages, matrix.block(these, rows), cache._places(first), 0
                )
                offsets = jnp.arange(width, dtype=first.dtype)
                serial = cache.serial.at[run, jnp.where(offsets < count, these, cache.serial.shape[1])].set(
                    first + offsets
                )
                return done + count, PageCache(pages, serial, first + count)

            def has_more(carry: tuple[Array, PageCache], at_least: int = at_least) -> Array:
                return missing.size - carry[0] > at_least

            done, cache = lax.while_loop(has_more, write, (jnp.int32(done), cache))
        return cache


def _weighted_sum(pages: Array, places: Array, weights: Array, count: Array) -> Array:
    """Σ_j weights_j·pages[places_j], read in place: a gather would copy every page first."""

    def add_eight(turn: Array, total: Array) -> Array:
        return total + sum(at(weights, 8 * turn + j) * at(pages, at(places, 8 * turn + j)) for j in range(8))

    return lax.fori_loop(0, (count + 7) // 8, add_eight, jnp.zeros(pages.shape[1], pages.dtype))


def prepare_for_reuse(
    matrix: KernelMatrix, room: float, sizes: np.ndarray
) -> tuple[KernelMatrix, NoCache | PageCache]:
    """The matrix and cache with which to solve problems of these `sizes`, using at most `room` bytes."""
    length = count_rows(matrix.X)
    n_features = sum(leaf.size for leaf in jax.tree.leaves(matrix.X)) // length
    is_on_host = any(isinstance(part, HostKernel) for part in (matrix.kernel, *vars(matrix.kernel).values()))
    is_cheap = n_features < COSTLY_FEATURES or type(matrix.kernel) is Linear
    is_small = sizes.max() <= 2304
    # Small class pairs use every entry between them, and each within a class many times over.
    is_shared = is_small and len(sizes) > 10 and not is_cheap
    if (is_on_host or is_shared) and stored_bytes(matrix) <= room:
        return store(matrix, int(room)), NoCache()
    if matrix.is_stored or (is_cheap and not is_on_host):
        return matrix, NoCache()
    # Clearing memory is not free, so this guesses at the need: a support vector for every six rows.
    page = tile_length(length, PAGE)
    n_pages = int(min(length * max(length / 6, 2304), room / matrix.dtype.itemsize)) // page
    if is_small or n_pages < MIN_PAGES or length**2 / page > n_pages * page:
        return matrix, NoCache()  # too few pages to help, or fewer than their own index would take
    return matrix, _empty(n_pages, page, length, matrix.dtype)


@compiled("n_pages", "page", "length", "dtype")
def _empty(n_pages: int, page: int, length: int, dtype: np.dtype) -> PageCache:
    return PageCache(
        jnp.zeros((n_pages, page), dtype), jnp.full((length // page, length), -1, jnp.int32), jnp.int32(0)
    )
