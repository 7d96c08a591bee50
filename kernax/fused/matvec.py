"""k(X, Z) @ V in one GPU kernel, whose tiles never leave the registers.

Tensor cores multiply bfloat16, which has 8 bits. A float32 is the sum of three such pieces, and the six
products of pieces that matter are laid side by side, so that one long product has float32's accuracy.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from kernax._arrays import Array
from kernax._hardware import Hardware
from kernax.fused.launch import launch
from kernax.kernels import Kernel
from kernax.kernels.euclidean import EuclideanKernel, needs_differences

# These sizes compile for an H100 without spilling registers. They have not been tuned by timing.
HEIGHT, DEPTH, N_WARPS = 128, 64, 8
# Up to this depth a program keeps its rows of X while it passes along Z.
KEPT_DEPTH = 256
# Enough programs to fill the largest card several times over.
PROGRAMS = 1024
# A program sums in float32, so it is given no more columns than this.
LONGEST_SUM = 2**16
# Tensor cores round towards zero, so the smallest products come first.
PIECE_PAIRS = ((2, 0), (0, 2), (1, 1), (1, 0), (0, 1), (0, 0))


def is_fusable(kernel: Kernel, X: Any) -> bool:
    """Whether the kernel is a function of distances or inner products between the float32 rows X."""
    if getattr(X, "ndim", None) != 2 or X.dtype != jnp.float32:
        return False
    return isinstance(kernel, EuclideanKernel) or (
        kernel.has_product_form and not needs_differences(kernel, X.shape[1])
    )


def fused_matvec(hardware: Hardware, kernel: Kernel, X: Array, Z: Array, V: Array, sizes: Array) -> Array:
    """The product over the first `sizes` rows of X and of Z. V must be zero beyond that."""
    n_rows, n_vectors = len(X), V.shape[1]
    breadth = 1 if n_vectors == 1 else 16 if n_vectors <= 16 else 32
    metric = kernel.metric if isinstance(kernel, EuclideanKernel) else 1.0
    width = 128 if 6 * X.shape[1] > KEPT_DEPTH and n_vectors == 1 else 64
    width = 32 if needs_differences(kernel, X.shape[1]) else width
    X, Z = _pad(X, 0, HEIGHT, "edge"), _pad(Z, 0, width, "edge")
    vectors = _pad(_pad(V.astype(jnp.float32), 0, width), 1, breadth)
    if needs_differences(kernel, X.shape[1]):
        left, right = ((rows * jnp.sqrt(metric)).T for rows in (X, Z))
    else:
        x_pieces, z_pieces = _pieces(X), _pieces(Z * metric)
        left = _pad(jnp.hstack([x_pieces[i] for i, _ in PIECE_PAIRS]), 1, DEPTH)
        right = _pad(jnp.hstack([z_pieces[j] for _, j in PIECE_PAIRS]), 1, DEPTH)
    leaves, structure = jax.tree.flatten(kernel)
    # Only the metric can be a vector, and that has been applied already.
    numbers = jnp.array([0 if jnp.ndim(leaf) else leaf for leaf in leaves] or [0], jnp.float32)

    n_strips, n_tiles = len(X) // HEIGHT, len(Z) // width
    n_segments = min(max(PROGRAMS // n_strips, len(Z) // LONGEST_SUM // n_vectors, 1), n_tiles)
    sums = launch(
        functools.partial(_program, structure, width, breadth),
        hardware,
        N_WARPS,
        grid=(n_strips, n_segments, vectors.shape[1] // breadth),
        out_shape=jax.ShapeDtypeStruct((n_segments, len(X), vectors.shape[1]), jnp.float32),
    )(sizes, numbers, left, right, jnp.sum(X * metric * X, 1), jnp.sum(Z * metric * Z, 1), vectors)
    return sums[:, :n_rows, :n_vectors].sum(0, dtype=V.dtype)


def _pad(array: Array, axis: int, multiple: int, mode: str = "constant") -> Array:
    extra = -array.shape[axis] % multiple
    return jnp.pad(array, [(0, extra * (a == axis)) for a in range(array.ndim)], mode)


def _pieces(values: Array) -> list[Array]:
    pieces = []
    for _ in range(3):
        # Not a cast and back, which XLA would be free to drop.
        rounded = lax.reduce_precision(values, exponent_bits=8, mantissa_bits=7)
        pieces.append(rounded.astype(jnp.bfloat16))
        values = values - rounded
    return pieces


def _program(structure: Any, width: int, breadth: int, *references: Any) -> None:
    """One strip of rows against one segment of the columns, for `breadth` of the vectors."""
    from jax.experimental import pallas as pl

    sizes, numbers, left, right, xx, zz, vectors, sums = references
    kernel = structure.unflatten([numbers[i] for i in range(structure.num_leaves)])
    formula = kernel.formula if isinstance(kernel, EuclideanKernel) else kernel.from_products
    strip, segment = pl.program_id(0), pl.program_id(1)
    rows, own_vectors = pl.ds(strip * HEIGHT, HEIGHT), pl.ds(pl.program_id(2) * breadth, breadth)
    is_split = left.dtype == jnp.bfloat16
    is_kept = is_split and left.shape[1] <= KEPT_DEPTH
    kept = [left[rows, pl.ds(start, DEPTH)] for start in range(0, left.shape[1] * is_kept, DEPTH)]
    own_norms, zeros = xx[rows][:, None], jnp.zeros((HEIGHT, width), jnp.float32)

    def tile_of(columns: Any) -> Array:
        if not is_split:
            gaps = (left[f, rows][:, None] - right[f, columns][None, :] for f in range(left.shape[0]))
            return kernel.profile(sum(gap * gap for gap in gaps))

        def deeper(step: Any, total: Array) -> Array:
            depths = pl.ds(step * DEPTH, DEPTH)
            x = kept[step] if is_kept else left[rows, depths]
            return total + _dot(x, right[columns, depths].T, lax.Precision.DEFAULT)

        if is_kept:
            xz = functools.reduce(lambda total, step: deeper(step, total), range(len(kept)), zeros)
        else:
            xz = lax.fori_loop(jnp.int32(0), jnp.int32(left.shape[1] // DEPTH), deeper, zeros)
        return formula(xz, own_norms, zz[columns][None, :])

    def add_tile(number: Array, total: Array) -> Array:
        columns = pl.ds(number * width, width)
        if breadth == 1:  # adding across a row is the costly part, so it waits until the end
            return total + tile_of(columns) * vectors[columns, 0][None, :]
        precision = lax.DotAlgorithmPreset.BF16_BF16_F32_X6
        return total + _dot(tile_of(columns), vectors[columns, own_vectors], precision)

    n_tiles = jnp.where(strip * HEIGHT < sizes[0], pl.cdiv(sizes[1], jnp.int32(width)), 0)
    share = pl.cdiv(n_tiles, jnp.int32(sums.shape[0]))
    start = zeros if breadth == 1 else jnp.zeros((HEIGHT, breadth), jnp.float32)
    total = lax.fori_loop(segment * share, jnp.minimum((segment + 1) * share, n_tiles), add_tile, start)
    sums[segment, rows, own_vectors] = total.sum(1, keepdims=True) if breadth == 1 else total


def _dot(left: Array, right: Array, precision: Any) -> Array:
    return jnp.dot(left, right, precision=precision, preferred_element_type=jnp.float32)
