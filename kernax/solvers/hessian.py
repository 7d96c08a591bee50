"""Linear systems in the Hessian of ½‖f‖² + ½ Σ_i ‖S_iᵀ f(x_i)‖², on features or centres.

With the squared loss this is Falkon (Rudi, Carratino and Rosasco, 2017): ridge on centres by conjugate
gradients, preconditioned from a sample of the rows.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kernax._runtime.arrays import Array, namespace, on_host, pad, ratio, tile_length
from kernax._runtime.compiling import compiled
from kernax._runtime.progress import Progress
from kernax._runtime.pytree import PyTree
from kernax.bases.basis import Basis
from kernax.bases.preconditioners import Preconditioner
from kernax.linalg.cg import ConjugateGradients
from kernax.linalg.curvature import HessianRoot
from kernax.matrices.matrix import rounding, split, walk
from kernax.solvers.driver import Settings, Solution, run
from kernax.solvers.spread import varying_share

MAX_ITER = 1000
# What float32's jitter and rounding may add to the objective.
ALLOWED_JITTER_PENALTY = 1e-3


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
        return self.preconditioner.encode(weights + self.basis.overlap(weights) + image, total)

    def solve(
        self,
        rhs: Array,
        tol: Array,
        max_iter: int,
        progress: Progress,
        is_joint: bool = False,
        share: Array = 1,
    ) -> Any:
        """The last state of conjugate gradients. `tol` is relative to a `share` of the encoded `rhs`."""
        rhs = on_host(rhs)
        reference = share * namespace(rhs).linalg.norm(rhs, axis=None if is_joint else 0)
        solver = ConjugateGradients(self, _Unchanged(), reference, tol, max_iter, is_joint)
        return run(solver, solver.start(rhs), progress)


class _Unchanged(PyTree):
    def __call__(self, x: Array) -> Array:
        return x


@compiled()
def _precondition(basis: Basis, root: HessianRoot, fit_intercept: Array) -> Preconditioner:
    return basis.precondition(jnp.max(root.scale**2 * (1 - root.v**2), axis=1), fit_intercept)


def solve_basis_ridge(basis: Basis, y: Array, cost: Array, settings: Settings) -> Solution:
    """The squared loss. `cost` has one column, or one for each target. The coefficients are padded."""
    length, tol, xp = basis.matrix.height, settings.tol, namespace(y, cost)
    # The intercept takes up the mean, which must not count towards the tolerance.
    mean = settings.fit_intercept * xp.sum(cost * y, 0) / xp.sum(cost, 0)
    scale = pad(xp.sqrt(cost), length)
    hessian = Hessian.of(basis, HessianRoot(scale, 0 * scale), settings.fit_intercept)
    centred = pad(y - mean, length)
    rhs = on_host(jax.block_until_ready(_right_side(hessian, centred)))
    share = varying_share(y, cost[:, 0], settings.fit_intercept)
    state = hessian.solve(rhs, 0.8 * tol, settings.max_iter or MAX_ITER, settings.progress, share=share)
    reference = share * namespace(rhs).linalg.norm(rhs, axis=0)
    solution = on_host(_assess(hessian, centred, reference, state.solution, tol))
    n_iter = on_host(state.status.n_iter)
    return solution._replace(intercept=solution.intercept + mean, n_iter=n_iter, dual=solution.dual[: len(y)])


@compiled()
def _right_side(hessian: Hessian, y: Array) -> Array:
    nothing = jnp.zeros((hessian.basis.size, y.shape[1]), y.dtype)
    dual_coef = hessian.root.scale**2 * y
    return hessian.preconditioner.encode(*sweep(hessian.basis, nothing, lambda _, own: own, dual_coef))


@compiled()
def _assess(hessian: Hessian, y: Array, reference: Array, x: Array, tol: Array) -> Solution:
    basis, cost = hessian.basis, hessian.root.scale**2
    weights, intercept = hessian.preconditioner.decode(x)
    coef, jitter_penalty = basis.coefficients(weights), basis.jitter_penalty(weights)
    misfit = jnp.where(cost > 0, y - basis.matrix.product(coef) - intercept, 0)
    penalty, overlap = basis.penalty(weights)
    objective = penalty + jnp.sum(cost * misfit**2, 0) / 2
    # Sums of misfits round far less than the difference of two large sums would.
    image, total = sweep(basis, 0 * coef, lambda _, own: own, cost * misfit)
    residual = hessian.preconditioner.encode(image - weights - overlap, total)
    gap = ratio(jnp.linalg.norm(residual, axis=0), reference).max()
    noise = rounding(basis.matrix.entry_error, coef) ** 2 * cost.sum(0) / 2
    is_coarse = (jitter_penalty + noise > ALLOWED_JITTER_PENALTY * objective).any() & (
        basis.matrix.dtype == np.float32
    )
    return Solution(
        coef,
        intercept,
        objective.sum(),
        gap,
        0,
        (gap <= tol) & ~is_coarse,
        (gap > tol) | is_coarse,
        cost * misfit,
    )
