"""The fitted model of the functional core."""

import jax
import numpy as np

from kernax._runtime.arrays import Array, Rows, as_jax, device_namespace, namespace, on_host, widest_float
from kernax._runtime.pytree import PyTree
from kernax.kernels import Kernel
from kernax.matrices.precision import in_float64
from kernax.matrices.products import matvec


class Model(PyTree):
    """f(x) = Σ_j coef_j·k(centers_j, x) + intercept. Call it on rows to get their decision values.

    If float32 cannot hold the model, `coef` is a float64 NumPy array. So are its values, outside a trace.
    """

    kernel: Kernel
    centers: Rows
    coef: Array
    """One entry for each centre, or one row if y had several columns."""
    intercept: Array
    objective: Array
    """½‖f‖² + C Σ_i w_i·loss(y_i, f(x_i)), summed over the targets."""
    converged: Array
    """Whether `gap` is within the tolerance."""
    gap: Array
    """The relative distance from optimality."""
    n_iter: Array

    def __call__(self, X: Rows) -> Array:
        is_wide = isinstance(self.coef, np.ndarray) and self.coef.dtype.itemsize > widest_float().itemsize
        if not is_wide or namespace(self) is not np:
            return self._values(X)
        if namespace(X) is np:
            with jax.ensure_compile_time_eval(), jax.enable_x64(True):
                return np.asarray(self._values(X))
        if getattr(X, "ndim", None) != 2:
            raise ValueError(
                "This model needs float64, which a trace can switch on only for a 2-D array of rows. "
                "Call jax.config.update('jax_enable_x64', True) first."
            )
        return in_float64(self._values)(X * 1.0)

    def _values(self, X: Rows) -> jax.Array:
        values = matvec(self.kernel, X, self.centers, self.coef)
        return as_jax(device_namespace(values).asarray(values) + on_host(self.intercept))
