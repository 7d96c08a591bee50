"""k(X, Z) @ V in one GPU kernel, whose tiles never leave the registers.

Tensor cores multiply bfloat16, which has 8 bits. A float32 is the sum of three such pieces, and six of the
nine products of pieces give float32's accuracy. This file lays out the operands, and `strips` is the kernel.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kernax._runtime.arrays import Array
from kernax._runtime.hardware import Hardware
from kernax.fused.formula import COARSE_WHEN_QUICK, operations_in
from kernax.fused.launch import launch, passes_trial
from kernax.fused.tiling import BROADEST, Tiling, choose_tiling
from kernax.kernels import Kernel
from kernax.kernels.euclidean import EuclideanKernel, needs_differences

# Past either of these, arithmetic outweighs writing each tile and reading it back, so XLA does as well.
MOST_FEATURES, MOST_VECTORS = 128, 60
# Enough programs to fill the largest card several times over.
PROGRAMS = 2048
# Filling the pipeline takes as long as a few tiles, so a program is given at least this many.
FEWEST_TILES = 4
# In operations. The RBF kernel's formula has six.
SHORT_FORMULA = 10
# How far a trial may miss, as a share of the norm of a sum's terms. TF32 would miss by 3e-4.
TRIAL_TOLERANCE = 1e-5


def can_fuse(hardware: Hardware, kernel: Kernel, X: Any, V: Array) -> bool:
    """Whether the fused product serves this kernel on these rows, and has passed its trial on the card."""
    if not hardware.is_fused or getattr(X, "ndim", None) != 2 or X.dtype != jnp.float32:
        return False
    n_features, n_vectors = X.shape[1], V.shape[1]
    has_formula = isinstance(kernel, EuclideanKernel) or (
        kernel.has_product_form and not needs_differences(kernel, n_features)
    )
    if not (has_formula and 0 < n_features <= MOST_FEATURES and 0 < n_vectors <= MOST_VECTORS):
        return False
    leaves, structure = jax.tree.flatten(kernel)
    return _is_sound(hardware.local, structure, tuple(map(jnp.shape, leaves)), n_features, n_vectors)


@functools.cache
def _is_sound(hardware: Hardware, structure: Any, shapes: tuple, n_features: int, n_vectors: int) -> bool:
    """A trial on made-up numbers, since the real ones may be traced, with ragged sizes and many tiles."""
    random = np.random.default_rng(0)
    kernel = structure.unflatten([random.uniform(0.5, 1, shape).astype(np.float32) for shape in shapes])
    X, Z = (random.random((n, n_features), np.float32) / np.float32(n_features**0.5) for n in (150, 900))
    V = random.standard_normal((len(Z), n_vectors), np.float32)

    def plain(kernel: Kernel, X: Array, Z: Array, V: Array, _: Array) -> tuple[Array, Array]:
        terms = kernel(X, Z)[:, :, None] * V
        return terms.sum(1), jnp.linalg.norm(terms, axis=1)

    def agree(found: Array, expected: tuple[Array, Array]) -> bool:
        return bool(np.all(np.abs(found - expected[0]) <= TRIAL_TOLERANCE * expected[1]))

    arguments = (kernel, X, Z, V, np.int32([len(X), len(Z)]))
    return passes_trial(
        "product", hardware, functools.partial(fused_matvec, hardware), plain, arguments, agree
    )


def fused_matvec(
    hardware: Hardware,
    kernel: Kernel,
    X: Array,
    Z: Array,
    V: Array,
    sizes: Array,
    tiling: Tiling | None = None,
) -> Array:
    """The product over the first `sizes` rows of X and of Z. V must be zero beyond that."""
    from kernax.fused.strips import Program, entries  # Pallas takes half a second to import

    (n_rows, n_features), n_vectors = X.shape, V.shape[1]
    n_groups = -(-n_vectors // BROADEST)
    breadth = -(-n_vectors // n_groups)
    by_differences = needs_differences(kernel, n_features)
    leaves, structure = jax.tree.flatten(kernel)
    # Only the metric can be a vector, and that is applied to the rows beforehand.
    numbers = jnp.array([0 if jnp.ndim(leaf) else leaf for leaf in leaves] or [0], jnp.float32)
    one = np.float32(1)
    terms = [one] * (1 if by_differences else 3)
    operations = operations_in(entries, jax.tree.map(lambda _: one, kernel), *terms)
    is_quick = COARSE_WHEN_QUICK.isdisjoint(operations)
    is_light = is_quick and len(operations) <= SHORT_FORMULA and breadth <= 2 and not by_differences
    tiling = tiling or choose_tiling(hardware, n_features, is_light, breadth)

    X, Z = _pad(X, 0, tiling.height, "edge"), _pad(Z, 0, tiling.width, "edge")
    metric = kernel.metric if isinstance(kernel, EuclideanKernel) else 1.0
    if by_differences:
        of_rows, of_columns = ((rows * jnp.sqrt(metric)).T for rows in (X, Z))
        pieces = []
    else:
        of_rows, of_columns = (jnp.sum(rows * metric * rows, 1)[None] for rows in (X, Z))
        pieces = [_pieces(X), _in_tiles(_pieces(Z * metric), tiling.width)]
    vectors = _pad(_pad(V.astype(jnp.float32), 0, tiling.width), 1, breadth).T.reshape(n_groups, breadth, -1)
    # A group's vectors travel through the pipeline together with the rest of what a column needs.
    lines = _pad(jnp.concatenate([vectors, jnp.tile(of_columns, (n_groups, 1, 1))], axis=1), 1, 4)
    of_columns = lines.reshape(*lines.shape[:2], -1, tiling.width).swapaxes(1, 2)

    n_bands = len(X) // tiling.height
    n_segments = max(min(PROGRAMS // (n_bands * n_groups), len(Z) // (tiling.width * FEWEST_TILES)), 1)
    sums = launch(
        Program(hardware, structure, tiling),
        hardware,
        approx_math=is_quick,
        out_type=jax.ShapeDtypeStruct((n_segments, 2, n_groups * breadth, len(X)), jnp.float32),
        grid=(n_groups, n_segments, n_bands),
        grid_names=("group", "segment", "band"),
        kernel_name="fused_product",
    )(sizes, numbers, of_rows, of_columns, *pieces)
    return sums[:, :, :n_vectors, :n_rows].sum((0, 1), dtype=V.dtype).T


def _pad(array: Array, axis: int, multiple: int, mode: str = "constant") -> Array:
    extra = -array.shape[axis] % multiple
    return jnp.pad(array, [(0, extra * (a == axis)) for a in range(array.ndim)], mode)


def _pieces(rows: Array) -> Array:
    """Three bfloat16 pieces that add up to `rows`, each cut into runs of features, all on one axis."""
    depth = 16 if rows.shape[1] <= 16 else 32
    rest, pieces = _pad(rows, 1, depth).reshape(len(rows), -1, depth).swapaxes(0, 1), []
    for _ in range(3):
        # Not a cast and back, which XLA would be free to drop.
        rounded = lax.reduce_precision(rest, exponent_bits=8, mantissa_bits=7)
        pieces.append(rounded.astype(jnp.bfloat16))
        rest = rest - rounded
    return jnp.concatenate(pieces)


def _in_tiles(pieces: Array, width: int) -> Array:
    """Each tile as one matrix in one stretch of memory, which is all that Ampere's copies can move."""
    n_runs, _, depth = pieces.shape
    return pieces.reshape(n_runs, -1, width, depth).swapaxes(0, 1).reshape(-1, n_runs * width, depth)
