"""Linear systems in the Hessian of ½‖f‖² + ½ Σ_i ‖S_iᵀ f(x_i)‖², on features or centres."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from kernax._runtime.arrays import Array, namespace, on_host, tile_length
from kernax._runtime.compiling import compiled
from kernax._runtime.progress import Progress
from kernax._runtime.pytree import PyTree
from kernax.bases.basis import Basis
from kernax.bases.preconditioners import Preconditioner
from kernax.linalg.cg import CGState, ConjugateGradients, Identity
from kernax.linalg.curvature import HessianRoot
from kernax.matrices.matrix import split, walk
from kernax.solvers.driver import run


def sweep(
    basis: Basis, coef: Array, respond: Callable[[Array, Any], Array], per_row: Any
) -> tuple[Array, Array]:
    """A round trip over every row: the weights and the intercept of Σ_i amounts_i·(k(x_i, ·) + 1)."""
    matrix = basis.matrix
    height = tile_length(matrix.height, matrix.hardware.sizes.sweep_rows)

    def add_tile(total: Array, tile: tuple[Array, Any]) -> Array:
        sums, amounts = matrix.round_trip(tile[0], coef, lambda *own: (respond(*own),) * 2, tile[1])
        return total + jnp.vstack([amounts.sum(0), sums])

    tiles = split((matrix.rows.index, per_row), height)
    total, _ = walk(add_tile, jnp.zeros((len(coef) + 1, coef.shape[1]), coef.dtype), tiles, matrix.n_rows)
    return basis.project(total[1:]), total[0]


class Hessian(PyTree):
    """The Hessian in the preconditioner's coordinates, where it is near the identity."""

    basis: Basis
    root: HessianRoot
    preconditioner: Preconditioner
    penalty_share: Array = 1.0
    """If the rows are one chunk of several, the chunks' Hessians add up to the whole."""

    @classmethod
    def of(cls, basis: Basis, root: HessianRoot, fit_intercept: bool) -> "Hessian":
        return cls(basis, root, _precondition(basis, root, np.array(fit_intercept, root.scale.dtype)))

    def __call__(self, x: Array) -> Array:
        weights, intercept = self.preconditioner.decode(x)
        image, total = sweep(
            self.basis,
            self.basis.coefficients(weights),
            lambda values, root: root(root.transposed(values + intercept)),
            self.root,
        )
        penalty = self.penalty_share * (weights + self.basis.overlap(weights))
        return self.preconditioner.encode(penalty + image, total)

    def solve(self, rhs: Array, tol: Array, max_iter: int, progress: Progress, is_joint: bool) -> CGState:
        """The last state of conjugate gradients. `tol` is relative to the encoded `rhs`."""
        rhs = on_host(rhs)
        reference = namespace(rhs).linalg.norm(rhs, axis=None if is_joint else 0)
        solver = ConjugateGradients(self, Identity(), reference, tol, max_iter, is_joint)
        return run(solver, solver.start(rhs), progress)


@compiled()
def _precondition(basis: Basis, root: HessianRoot, fit_intercept: Array) -> Preconditioner:
    return basis.precondition(jnp.max(root.scale**2 * (1 - root.v**2), axis=1), fit_intercept)
