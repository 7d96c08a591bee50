"""The fitted model of the functional core."""

import jax

from kernax._arrays import Array, Rows, as_jax, home, on_host
from kernax._pytree import PyTree
from kernax.kernels import Kernel
from kernax.matrices.products import matvec


class Model(PyTree):
    """f(x) = Σ_j coef_j·k(centers_j, x) + intercept. Call it on rows to get their decision values."""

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

    def __call__(self, X: Rows) -> jax.Array:
        values = matvec(self.kernel, X, self.centers, self.coef)
        return as_jax(home(values).asarray(values) + on_host(self.intercept))
