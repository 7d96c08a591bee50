"""Features of zeros, added so that nearby numbers of features share one compiled program."""

import jax
import numpy as np

from kernax import kernels
from kernax._runtime.arrays import Array, Rows, device_namespace
from kernax.kernels import Kernel

# A feature that is zero in both rows changes none of these. A subclass may count its features, and the
# linear kernel has a weight for each.
UNAFFECTED = {
    kernels.AdditiveChi2,
    kernels.BSpline,
    kernels.Chi2,
    kernels.Cosine,
    kernels.Exponential,
    kernels.Laplacian,
    kernels.Matern,
    kernels.Polynomial,
    kernels.Product,
    kernels.RBF,
    kernels.Scaled,
    kernels.Sigmoid,
    kernels.Sum,
}
# Up to this many rows, compiling takes far longer than any number of extra features does.
FEW_ROWS = 2304


def padded_width(kernel: Kernel, rows: Rows, n_rows: int) -> int | None:
    """The number of features to give `n_rows` of these rows, or None if they must stay as they are."""
    if getattr(rows, "ndim", None) != 2 or not _is_unaffected(kernel):
        return None
    n_features = rows.shape[1]
    power_of_two = 2 ** n_features.bit_length()
    step = max(power_of_two // 8, 16) if n_rows <= FEW_ROWS else max(power_of_two // 64, 4)
    return -(-n_features // step) * step


def _is_unaffected(kernel: Kernel) -> bool:
    return type(kernel) in UNAFFECTED and all(map(_is_unaffected, kernel.parts))


def widen(array: Array, width: int | None) -> Array:
    """Extend the last axis to `width` with zeros."""
    if width is None or array.shape[-1] == width:
        return array
    return device_namespace(array).pad(array, [(0, 0)] * (array.ndim - 1) + [(0, width - array.shape[-1])])


def widen_kernel(kernel: Kernel, width: int | None) -> Kernel:
    """The kernel for rows of this `width`. In those that may be padded, only a γ can be a vector."""
    if width is None:
        return kernel
    return jax.tree.map(lambda leaf: widen(leaf, width) if np.ndim(leaf) else leaf, kernel)
