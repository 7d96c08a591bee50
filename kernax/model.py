"""The fitted function: what `fit` returns, estimators hold, and files store."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from kernax._runtime.arrays import (
    FLOAT64,
    Array,
    Rows,
    as_jax,
    count_rows,
    device_namespace,
    namespace,
    on_host,
    take,
    widest_float,
)
from kernax._runtime.compiling import is_traced
from kernax._runtime.hardware import choose_hardware, using
from kernax._runtime.machine import budget_in_bytes
from kernax._runtime.pytree import PyTree, static
from kernax.kernels import Kernel
from kernax.matrices.host import PythonKernel
from kernax.matrices.precision import in_float64
from kernax.matrices.predictor import Predictor, group_slices
from kernax.matrices.products import as_rows, check_pair, matvec
from kernax.matrices.source import float_dtype
from kernax.matrices.sparse import dense
from kernax.matrices.stored import Columns

# An exported model takes its rows this many at a time.
EXPORTED_ROWS = 72


def pair_of(classes: np.ndarray, columns: np.ndarray, n_classes: int) -> tuple[np.ndarray, np.ndarray]:
    """For coefficients in LIBSVM's layout, the number of their pair, and whether their class is its first."""
    is_first = columns >= classes
    first, second = np.minimum(classes, columns), np.where(is_first, columns + 1, classes)
    return first * (2 * n_classes - first - 1) // 2 + second - first - 1, is_first


class Model(PyTree):
    """f(x) = Σ_j coef_j·k(centers_j, x) + intercept. Call it on rows to get their decision values.

    It works under `jit`, `vmap`, `grad` and `jax.export`, and outside them it also takes sparse rows. A
    model that float32 cannot hold gives its values, outside a trace, as a NumPy array of float64.

    >>> from kernax.kernels import RBF
    >>> model = Model(RBF(gamma=1.0), centers=np.float32([[0], [1]]), coef=np.float32([1, -1]))
    >>> print(model(np.float32([[0], [0.5]])).round(2))
    [0.63 0.  ]
    """

    kernel: Kernel
    centers: Rows
    coef: Array
    """One entry for each centre, or one row if y had several columns."""
    intercept: Array = 0.0
    objective: Array = np.nan
    """½‖f‖² + C Σ_i w_i·loss(y_i, f(x_i)), summed over the targets."""
    converged: Array = True
    """Whether `gap` is within the tolerance."""
    gap: Array = np.nan
    """The relative distance from optimality."""
    n_iter: Array = 0
    class_sizes: tuple[int, ...] | None = static(default=None)
    """For a one-against-one SVM in LIBSVM's layout, each class's run of centres. Each pair gets a value."""
    precision: str | None = static(default=None)
    """"float32" or "float64", for kernel values. By default it follows the arrays."""
    ranks: tuple[int, ...] | None = static(default=None)
    """For several quantiles, each column's place among a row's values. They are sorted to match."""

    def __post_init__(self) -> None:
        for name in "centers", "coef":
            if isinstance(getattr(self, name), list) and not isinstance(self.kernel, PythonKernel):
                object.__setattr__(self, name, as_rows(getattr(self, name)))

    def __call__(self, X: Rows) -> Array:
        if _has_symbolic_length(X):
            return _in_fixed_runs(self, X)
        is_direct = isinstance(self.kernel, Columns | PythonKernel)
        X = X if is_direct or sparse.issparse(X) else as_rows(X)
        needs_float64 = self._needs_float64 and widest_float() != FLOAT64
        is_table = all(getattr(rows, "ndim", None) == 2 for rows in (X, self.centers))
        if not is_traced(self, X) and (is_direct or (is_table and device_namespace(self.centers, X) is np)):
            if not (is_direct or sparse.issparse(X)):
                check_pair(self.kernel, X, dense(self._predictor.centers[:1]) if len(self.coef) else X)
            with using(choose_hardware(None, self.coef)):
                values = self.from_sums(self.kernel_sums(X, budget_in_bytes(None)))
                return values if needs_float64 else as_jax(values.astype(self._dtype_for(X)))
        if not needs_float64 or namespace(self) is not np:
            return self._by_products(X)
        if namespace(X) is np:
            with jax.ensure_compile_time_eval(), jax.enable_x64(True):
                return np.asarray(self._by_products(X))
        if getattr(X, "ndim", None) != 2:
            raise ValueError(
                "This model needs float64, which a trace can switch on only for a 2-D array of rows. "
                "Call jax.config.update('jax_enable_x64', True) first."
            )
        return in_float64(self._by_products)(X * 1.0)

    def kernel_sums(self, X: Rows, budget: int) -> np.ndarray:
        """The values less the intercept, in float64, for rows that have been checked and are not traced."""
        if isinstance(self.kernel, Columns | PythonKernel):
            n_rows = X.shape[0] if hasattr(X, "shape") else len(X)
            block = self.kernel(X, self.centers) if len(self.coef) else np.zeros((n_rows, 0))
            return self._combine(self._predictor.from_block(np.asarray(block)))
        return self._combine(self._predictor(X, self._dtype_for(X), budget))

    def from_sums(self, sums: Array) -> Array:
        values = sums + on_host(self.intercept)
        return values if self.ranks is None else device_namespace(values).sort(values, axis=1)[:, self.ranks]

    @property
    def weight_vectors(self) -> np.ndarray:
        """For the linear kernel, a weight for each feature and value."""
        coef, centers = np.asarray(self.columns, np.float64), self._predictor.centers
        if self.class_sizes is None:
            return centers.T @ coef
        # A centre has a coefficient in only the pairs of its own class.
        classes = np.repeat(np.arange(len(self.class_sizes)), self.class_sizes)[:, None]
        pairs, _ = pair_of(classes, np.arange(coef.shape[1]), len(self.class_sizes))
        places = (pairs.ravel(), np.repeat(np.arange(len(coef)), coef.shape[1]))
        by_pair = sparse.csr_array((coef.ravel(), places), (math.comb(len(self.class_sizes), 2), len(coef)))
        return dense(by_pair @ centers).T

    @property
    def columns(self) -> Array:
        """`coef` with two axes."""
        coef = on_host(self.coef)
        return coef[:, None] if coef.ndim == 1 else coef

    @functools.cached_property
    def _predictor(self) -> Predictor:
        centers = on_host(self.centers) if isinstance(self.centers, jax.Array) else self.centers
        return Predictor(on_host(self.kernel), centers, np.asarray(self.columns), self.class_sizes)

    def __getstate__(self) -> dict[str, Any]:
        """The predictor holds device arrays, so without it a model loads anywhere."""
        return {name: value for name, value in vars(self).items() if name != "_predictor"}

    @property
    def _needs_float64(self) -> bool:
        return (
            self.precision != "float32" and isinstance(self.coef, np.ndarray) and self.coef.dtype == FLOAT64
        )

    def _dtype_for(self, X: Rows) -> np.dtype:
        if self.precision or self._needs_float64:
            return np.dtype(self.precision or FLOAT64)
        return float_dtype(self.kernel, X, self.centers, self.coef)

    def _by_products(self, X: Rows) -> jax.Array:
        """The way that JAX can transform, and that leaves rows on their accelerator."""

        def of_group(group: slice) -> Array:
            centers, coef = dense(self.centers), self.columns
            if self.class_sizes:
                centers, coef = jax.tree.map(lambda leaf: leaf[group], (centers, coef))
            if isinstance(self.kernel, Columns | PythonKernel):
                return jnp.matmul(self.kernel(X, centers), coef, precision="highest")
            if not len(coef):
                return np.zeros((len(jax.tree.leaves(X)[0]), coef.shape[1]), coef.dtype)
            return matvec(self.kernel, dense(X), centers, coef)

        sums = [of_group(group) for group in group_slices(self.class_sizes or [len(self.coef)])]
        xp = device_namespace(sums)
        return as_jax(self.from_sums(self._combine(xp.stack([xp.asarray(part) for part in sums], axis=1))))

    def _combine(self, sums: Array) -> Array:
        """From rows × groups of centres × columns to the values."""
        if self.class_sizes is not None:
            first, second = np.triu_indices(len(self.class_sizes), 1)
            sums = (sums[:, first, second - 1] + sums[:, second, first])[:, None]
        return sums[:, 0, 0] if self.coef.ndim == 1 else sums[:, 0]


def _has_symbolic_length(X: Rows) -> bool:
    leaves = [] if isinstance(X, list) else jax.tree.leaves(X)
    lengths = (length for leaf in leaves if isinstance(leaf, jax.core.Tracer) for length in leaf.shape[:1])
    return any(map(jax.export.is_symbolic_dim, lengths))


def _in_fixed_runs(model: Model, X: Rows) -> jax.Array:
    """Tiles need known lengths, which `jax.export` does not give for a batch of any size."""
    n_rows = count_rows(X)
    n_runs = (n_rows + EXPORTED_ROWS - 1) // EXPORTED_ROWS
    runs = take(X, jnp.arange(n_runs * EXPORTED_ROWS).reshape(n_runs, EXPORTED_ROWS))
    values = jax.lax.map(model, runs)
    return take(values.reshape(n_runs * EXPORTED_ROWS, *values.shape[2:]), jnp.arange(n_rows))
