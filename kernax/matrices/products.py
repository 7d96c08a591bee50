"""The public `gram` and `matvec`."""

import jax
import numpy as np

from kernax._runtime.arrays import Array, Rows, as_jax, bucket, count_rows, device_namespace, namespace, pad
from kernax._runtime.checks import require_rows
from kernax._runtime.compiling import compiled, is_traced
from kernax._runtime.hardware import Hardware, choose_hardware, using
from kernax._runtime.machine import budget_in_bytes
from kernax.kernels import Kernel
from kernax.matrices.buffers import build_matrix, find_origin, movable, to_buffer
from kernax.matrices.matrix import KernelMatrix
from kernax.matrices.padding import padded_width
from kernax.matrices.source import float_dtype
from kernax.matrices.sparse import unsparse


def gram(kernel: Kernel, X: Rows, Z: Rows | None = None) -> jax.Array:
    """The matrix of k(x, z) over the rows of X and Z. Without Z, X is taken against itself.

    Unlike `kernel(X, Z)`, it checks its input, and stays accurate on data far from the origin.

    >>> from kernax.kernels import RBF
    >>> print(gram(RBF(gamma=1.0), np.array([[1e9], [1e9 + 1]])).round(2))
    [[1.   0.37]
     [0.37 1.  ]]
    """
    with using(choose_hardware(None, (X, Z))):
        kernel, (X, Z), callback = unsparse(kernel, [X, Z], budget_in_bytes(None), is_traced(kernel, X, Z))
        X, Z = check_pair(kernel, X, X if Z is None else Z)
        block = whole_block(_matrix(kernel, X, Z, float_dtype(kernel, X, Z), count_rows(X), count_rows(Z)))
        return jax.block_until_ready(block) if callback else block


def matvec(kernel: Kernel, X: Rows, Z: Rows, V: Array) -> jax.Array:
    """`gram(kernel, X, Z) @ V` for a vector or matrix V, holding only one tile of the Gram matrix.

    >>> from kernax.kernels import Linear
    >>> matvec(Linear(), np.eye(2), np.ones((3, 2)), np.ones(3)).tolist()
    [3.0, 3.0]
    """
    with using(choose_hardware(None, (X, Z, V))):
        kernel, (X, Z), callback = unsparse(kernel, [X, Z], budget_in_bytes(None), is_traced(kernel, X, Z, V))
        values = _matvec(kernel, *check_pair(kernel, X, Z), as_rows(device_namespace(V).asarray(V)))
        return jax.block_until_ready(values) if callback else values


def _matvec(kernel: Kernel, X: Rows, Z: Rows, V: Array) -> jax.Array:
    n_rows, n_columns, dtype = count_rows(X), count_rows(Z), float_dtype(kernel, X, Z, V)
    if V.ndim not in (1, 2) or len(V) != n_columns:
        raise ValueError(
            f"V has shape {V.shape}, but needs one entry or row for each of Z's {n_columns} rows."
        )
    matrix = _matrix(kernel, X, Z, dtype, bucket(n_rows, at_least=9), bucket(n_columns))
    result = product(matrix, pad(V.reshape(n_columns, -1).astype(dtype), bucket(n_columns)))
    return as_jax(device_namespace(result).asarray(result)[:n_rows].reshape(n_rows, *V.shape[1:]))


def as_rows(X: Rows) -> Rows:
    """Read nested lists and data frames as one array, and anything else as a pytree of arrays."""
    is_table = isinstance(X, list) and not (X and getattr(X[0], "ndim", 0) > 1)
    return movable(namespace(X).asarray(X) if is_table else X, Hardware.current())


def check_pair(kernel: Kernel, X: Rows, Z: Rows) -> tuple[Rows, Rows]:
    X, Z = check_rows(kernel, "X", X), check_rows(kernel, "Z", Z)
    shapes = [jax.tree.map(lambda leaf: leaf.shape[1:], rows) for rows in (X, Z)]
    if shapes[0] != shapes[1]:
        raise ValueError(f"The rows of X have shape {shapes[0]}, but the rows they meet have {shapes[1]}.")
    return X, Z


def check_rows(kernel: Kernel, name: str, X: Rows) -> Rows:
    """X as arrays, once it is known to suit `kernel`."""
    if not isinstance(kernel, Kernel):
        raise TypeError(f"kernel must be a kernax.kernels.Kernel, such as RBF(gamma=1.0), but is {kernel!r}.")
    X = as_rows(X)
    require_rows(name, X)
    kernel.validate(X)
    return X


def _matrix(kernel: Kernel, X: Rows, Z: Rows, dtype: np.dtype, height: int, length: int) -> KernelMatrix:
    origin, n_rows, n_columns = find_origin(kernel, Z), count_rows(X), count_rows(Z)
    Z = to_buffer(
        Z, np.arange(n_columns), origin, dtype, length, padded_width(kernel, Z, max(height, length))
    )
    matrix = build_matrix(kernel, X, np.arange(n_rows), Z, n_columns, origin, dtype, height)
    return matrix.within(budget_in_bytes(None))


@compiled()
def whole_block(matrix: KernelMatrix) -> Array:
    return matrix.block(matrix.rows.index, matrix.columns.index)


@compiled()
def product(matrix: KernelMatrix, V: Array) -> Array:
    return matrix.product(V)


@compiled()
def symmetric_product(matrix: KernelMatrix, V: Array) -> Array:
    return matrix.symmetric_product(V)
