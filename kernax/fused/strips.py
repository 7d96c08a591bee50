"""The kernel of the fused product. A program keeps a few strips of X, and passes along a segment of Z."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from kernax._runtime.arrays import Array
from kernax._runtime.hardware import HOPPER, Hardware
from kernax.fused.formula import restated
from kernax.fused.launch import is_interpreted
from kernax.fused.tiling import STRIP, Tiling
from kernax.kernels.euclidean import EuclideanKernel

# Each piece of Z, with the pieces of X that it meets. Tensor cores round towards zero, so the largest
# product comes last.
PIECE_PAIRS = ((2, (0,)), (1, (1, 0)), (0, (2, 1)), (0, (0,)))

type Ref = Any
"""An array in the card's global or shared memory."""
type Multiply = Callable[[int, Ref], Array]
"""The inner products of a strip, given by its number, with a tile of Z's pieces."""


def entries(kernel: Any, *terms: Array) -> Array:
    """Kernel values from ⟨x, z⟩, ⟨x, x⟩ and ⟨z, z⟩, or from squared distances alone."""
    if len(terms) == 1:
        return kernel.profile(*terms)
    return kernel.formula(*terms) if isinstance(kernel, EuclideanKernel) else kernel.from_products(*terms)


@dataclasses.dataclass(frozen=True)
class Program:
    hardware: Hardware
    structure: Any
    """Of the kernel, whose leaves arrive as `numbers`."""
    tiling: Tiling

    def __call__(self, sizes: Ref, numbers: Ref, of_rows: Ref, of_columns: Ref, *rest: Ref) -> None:
        """`of_rows` holds X's squared norms or, if there are no pieces, its features.

        `of_columns` holds, for each group and tile, the group's vectors and then the same of Z.
        """
        *pieces, sums = rest
        work = functools.partial(self._sum_segment, sizes, numbers, of_rows, of_columns, pieces[1:], sums)
        with jax.enable_x64(False):  # here and not around the launch, since `vmap` traces this again later
            if not pieces:
                work(None)
            elif self.hardware.capability == HOPPER:
                self._with_wgmma(pieces[0], work)
            else:
                self._with_mma(pieces[0], work)

    @property
    def _layout(self) -> Any:
        """Of a tile in registers."""
        is_hopper = self.hardware.capability == HOPPER
        return plgpu.Layout.WGMMA if is_hopper else plgpu.Layout.MMA_ACC(jnp.bfloat16)

    def _strips(self) -> list[Any]:
        top = lax.axis_index("band") * self.tiling.height
        return [pl.ds(top + number * STRIP, STRIP) for number in range(self.tiling.n_strips)]

    def _pairs(self, z: Ref) -> Iterator[tuple[Ref, list[int]]]:
        """`PIECE_PAIRS` for each run of features: that run of the tile, transposed, and its partners."""
        width = self.tiling.width
        n_runs = z.shape[0] // width // 3
        for piece, partners in PIECE_PAIRS:
            for run in range(n_runs):
                own = z.at[pl.ds((piece * n_runs + run) * width, width)]
                yield own.transpose((1, 0)), [partner * n_runs + run for partner in partners]

    def _with_wgmma(self, left: Ref, work: Callable[[Multiply], None]) -> None:
        """Hopper's tensor cores read both factors from shared memory."""

        def with_strips(x: Ref, arrived: Ref) -> None:
            for number, rows in enumerate(self._strips()):
                plgpu.copy_gmem_to_smem(left.at[:, rows], x.at[number], arrived)
            plgpu.barrier_wait(arrived)

            def multiply(strip: int, z: Ref, total: Ref) -> Array:
                for factor, partners in self._pairs(z):
                    for i in partners:
                        plgpu.wgmma(total, x.at[strip, i], factor)
                return total[...]

            accumulator = plgpu.ACC((STRIP, self.tiling.width), jnp.float32)
            work(lambda strip, z: pl.run_scoped(functools.partial(multiply, strip, z), accumulator))

        n_strips, (n_runs, _, depth) = self.tiling.n_strips, left.shape
        strips = plgpu.SMEM((n_strips, n_runs, STRIP, depth), left.dtype, transforms=_swizzled(depth))
        pl.run_scoped(with_strips, strips, plgpu.Barrier(num_arrivals=n_strips))

    def _with_mma(self, left: Ref, work: Callable[[Multiply], None]) -> None:
        """The other cards' tensor cores read both factors from registers."""
        lhs, rhs = plgpu.Layout.MMA_LHS(left.dtype), plgpu.Layout.MMA_RHS(left.dtype)
        mma = _plain_mma if is_interpreted(self.hardware) else plgpu.mma
        x = [
            [plgpu.load(left.at[i, rows], layout=lhs, optimized=False) for i in range(left.shape[0])]
            for rows in self._strips()
        ]

        def multiply(strip: int, z: Ref) -> Array:
            total = plgpu.layout_cast(jnp.zeros((STRIP, self.tiling.width), jnp.float32), self._layout)
            for run, partners in self._pairs(z):
                factor = plgpu.load(run, layout=rhs)
                for i in partners:
                    total = mma(total, x[strip][i], factor)
            return total

        work(multiply)

    def _sum_segment(
        self,
        sizes: Ref,
        numbers: Ref,
        of_rows: Ref,
        of_columns: Ref,
        right: list[Ref],
        sums: Ref,
        multiply: Multiply | None,
    ) -> None:
        width, strips, n_own = self.tiling.width, self._strips(), of_rows.shape[0]
        group, segment = lax.axis_index("group"), lax.axis_index("segment")
        n_segments, breadth = sums.shape[0], sums.shape[2] // of_columns.shape[0]
        kernel = self.structure.unflatten([numbers[i] for i in range(self.structure.num_leaves)])
        own = [[self._vector(of_rows.at[f, rows], axis=0) for f in range(n_own)] for rows in strips]

        def spread(vector: Array, axis: int) -> Array:
            return plgpu.layout_cast(lax.broadcast_in_dim(vector, (STRIP, width), [axis]), self._layout)

        def add_tile(_: Any, columns: Ref, *rest: Any) -> list:
            *z, totals = rest

            def across(line: int) -> Array:
                return spread(self._vector(columns.at[line], axis=1), 1)

            def tile(strip: int) -> Array:
                if multiply:
                    return restated(
                        entries, kernel, multiply(strip, *z), spread(own[strip][0], 0), across(breadth)
                    )
                gaps = (spread(x, 0) - across(breadth + f) for f, x in enumerate(own[strip]))
                return restated(entries, kernel, functools.reduce(jnp.add, (gap * gap for gap in gaps)))

            totals = [
                [_add(total, (values * across(line)).sum(1)) for line, total in enumerate(own_totals)]
                for values, own_totals in zip(map(tile, range(len(strips))), totals, strict=True)
            ]
            if self.hardware.capability >= HOPPER:  # older cards lack this fence, and have no need of it
                plgpu.commit_smem()  # or the next copy may overtake the reads above
            return totals

        is_wanted = lax.axis_index("band") * self.tiling.height < sizes[0]
        n_tiles = jnp.where(is_wanted, pl.cdiv(sizes[1], width), 0)
        share = pl.cdiv(n_tiles, n_segments)
        first = segment * share
        specs = [plgpu.BlockSpec((None, None, *of_columns.shape[2:]), lambda t: (group, first + t, 0, 0))]
        for _, length, depth in (ref.shape for ref in right):
            shape = (None, length, depth)
            specs.append(plgpu.BlockSpec(shape, lambda t: (first + t, 0, 0), transforms=_swizzled(depth)))
        zeros = plgpu.layout_cast(jnp.zeros(STRIP, jnp.float32), self._layout.reduce(1))
        totals = plgpu.emit_pipeline(
            add_tile,
            grid=(jnp.clip(n_tiles - first, 0, share),),
            in_specs=specs,
            max_concurrent_steps=self.tiling.n_stages,
            init_carry=[[(zeros, zeros)] * breadth] * len(strips),
        )(of_columns, *right)
        for rows, own_totals in zip(strips, totals, strict=True):
            for line, (total, remainder) in enumerate(own_totals):
                sums[segment, 0, group * breadth + line, rows] = total
                sums[segment, 1, group * breadth + line, rows] = remainder

    def _vector(self, ref: Ref, axis: int) -> Array:
        """One number for each row (axis 0) or column (axis 1) of a tile, in the threads that need it."""
        return plgpu.load(ref, layout=self._layout.reduce(1 - axis), optimized=False)


def _add(total_and_remainder: tuple[Array, Array], term: Array) -> tuple[Array, Array]:
    """Kahan's summation, so that rounding does not grow with the length of a segment."""
    total, remainder = total_and_remainder
    term = term + remainder
    new_total = total + term
    return new_total, term - (new_total - total)


def _swizzled(depth: int) -> tuple[Any, Any]:
    # JAX leaves a method of these undefined, which only mypy minds.
    return plgpu.TilingTransform((8, depth)), plgpu.SwizzleTransform(2 * depth)  # type: ignore[abstract]


def _plain_mma(total: Array, x: Array, z: Array) -> Array:
    """The interpreter has no rule for `mma`."""
    return total + jnp.dot(x, z, preferred_element_type=total.dtype)
