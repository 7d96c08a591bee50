"""Ridge on centres by conjugate gradients, as in Falkon (Rudi, Carratino and Rosasco, 2017).

The preconditioner comes from a sample of the rows. All else is a sum over them, so they may come in chunks.
"""

import functools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from kernax._runtime.arrays import Array, namespace, on_host, pad
from kernax._runtime.compiling import compiled
from kernax.bases.basis import Basis
from kernax.linalg.cg import CGState, ConjugateGradients, Identity
from kernax.linalg.curvature import HessianRoot
from kernax.matrices.matrix import rounding
from kernax.solvers.driver import Settings, Solution, drive, run
from kernax.solvers.hessian import Hessian, sweep
from kernax.solvers.sgd.chunks import Reader, StreamedRows
from kernax.solvers.spread import varying_share

MAX_ITER = 1000
# What float32's jitter and rounding may add to the objective.
ALLOWED_JITTER_PENALTY = 1e-3


class _Sums(NamedTuple):
    """A function, and what a pass over some of the rows finds about it."""

    coef: Array
    intercept: Array
    jitter_penalty: Array
    objective: Array
    residual: Array
    dual: Array


class _Rows(NamedTuple):
    """The problem. With `streamed` rows, `hessian` is that of their sample."""

    hessian: Hessian
    y: Array
    mean: Array
    C: Array
    streamed: StreamedRows | None

    def parts(self) -> Iterator[tuple[Hessian, Array]]:
        """Each chunk's Hessian, and its targets less their mean."""
        hessian, rows = self.hessian, self.streamed
        if rows is None:
            yield hessian, pad(self.y - self.mean, hessian.basis.matrix.height)
            return
        with ThreadPoolExecutor(1) as thread:
            for chunk in Reader(rows, thread).one_epoch():
                basis, root = hessian.basis.replace(matrix=chunk.matrix), _root(self.C * on_host(chunk.cost))
                own = hessian.replace(basis=basis, root=root, penalty_share=1 / rows.n_chunks)
                yield own, on_host(chunk.y) - self.mean

    def right_side(self) -> Array:
        return sum(on_host(_right_side(hessian, y)) for hessian, y in self.parts())

    def assess(self, x: Array) -> _Sums:
        parts = (on_host(_assess(hessian, y, x)) for hessian, y in self.parts())
        return functools.reduce(
            lambda a, b: a._replace(
                objective=a.objective + b.objective, residual=a.residual + b.residual, dual=None
            ),
            parts,
        )

    def solve(self, rhs: Array, reference: Array, settings: Settings) -> CGState:
        limits, progress = (reference, 0.8 * settings.tol, settings.max_iter or MAX_ITER), settings.progress
        if self.streamed is None:
            solver = ConjugateGradients(self.hessian, Identity(), *limits)
            return on_host(run(solver, solver.start(rhs), progress))

        def multiply(x: Array) -> Array:
            return sum(on_host(_multiply(hessian, x)) for hessian, _ in self.parts())

        def advance(state: CGState, n_steps: int) -> CGState:
            for _ in range(n_steps):
                state = state if state.status.done else solver.step(state)
            return state

        solver = ConjugateGradients(multiply, Identity(), *limits)
        return on_host(drive(advance, solver.start(rhs), progress))


def _root(cost: Array) -> HessianRoot:
    return HessianRoot(cost**0.5, 0 * cost)


def solve_basis_ridge(
    basis: Basis,
    y: Array,
    weights: Array,
    C: Array,
    settings: Settings,
    streamed: StreamedRows | None,
) -> Solution:
    """`C` is one number, or one for each target. The coefficients are padded.

    `streamed` rows have a C of 1, and `basis` is on the first of them.
    """
    first = weights[: streamed.sample_size] if streamed else weights
    cost = C * pad(first * (weights.sum() / first.sum()), basis.matrix.height)[:, None]
    hessian = Hessian.of(basis, _root(cost), settings.fit_intercept)
    # The intercept takes up the mean, which must not count towards the tolerance.
    mean = settings.fit_intercept * (weights @ y) / weights.sum()
    rows = _Rows(hessian, y, mean, C, streamed)

    rhs = rows.right_side()
    reference = varying_share(y, weights, settings.fit_intercept) * _norms(rhs)
    state = rows.solve(rhs, reference, settings)
    found = rows.assess(state.solution)

    xp, tol = namespace(found, reference), settings.tol
    gap = (_norms(found.residual) / xp.where(reference > 0, reference, np.inf)).max()
    noise = rounding(basis.matrix.entry_error, found.coef) ** 2 * cost.sum(0) / 2
    is_coarse = xp.any(found.jitter_penalty + noise > ALLOWED_JITTER_PENALTY * found.objective)
    is_coarse &= basis.matrix.dtype == np.float32
    return Solution(
        found.coef,
        found.intercept + mean,
        found.objective.sum(),
        gap,
        state.status.n_iter,
        (gap <= tol) & ~is_coarse,
        (gap > tol) | is_coarse,
        None if streamed else found.dual[: len(y)],
    )


def _norms(columns: Array) -> Array:
    return namespace(columns).linalg.norm(columns, axis=0)


@compiled()
def _right_side(hessian: Hessian, y: Array) -> Array:
    nothing = jnp.zeros((hessian.basis.size, y.shape[1]), y.dtype)
    dual_coef = hessian.root.scale**2 * y
    return hessian.preconditioner.encode(*sweep(hessian.basis, nothing, lambda _, own: own, dual_coef))


@compiled()
def _multiply(hessian: Hessian, x: Array) -> Array:
    return hessian(x)


@compiled()
def _assess(hessian: Hessian, y: Array, x: Array) -> _Sums:
    basis, cost, share = hessian.basis, hessian.root.scale**2, hessian.penalty_share
    weights, intercept = hessian.preconditioner.decode(x)
    coef = basis.coefficients(weights)
    misfit = jnp.where(cost > 0, y - basis.matrix.product(coef) - intercept, 0)
    penalty, overlap = basis.penalty(weights)
    objective = share * penalty + jnp.sum(cost * misfit**2, 0) / 2
    # Sums of misfits round far less than the difference of two large sums would.
    image, total = sweep(basis, 0 * coef, lambda _, own: own, cost * misfit)
    residual = hessian.preconditioner.encode(image - share * (weights + overlap), total)
    return _Sums(coef, intercept, basis.jitter_penalty(weights), objective, residual, cost * misfit)
