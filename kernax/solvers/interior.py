"""The joint hinge's dual on a large working set, by Mehrotra's interior-point method.

It takes a few dozen factorisations however ill-conditioned the kernel matrix is, as a wide kernel's is at
large C. A variable is the weight t ≥ 0 that a row has moved from a rival class to its own, and each row
has a slack, which is what its cost leaves over. Both are held in one vector, the variables first.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from kernax._runtime.arrays import Array, on_host
from kernax._runtime.compiling import compiled
from kernax._runtime.progress import Status
from kernax._runtime.pytree import PyTree
from kernax.linalg.cholesky import Cholesky
from kernax.matrices.matrix import KernelMatrix
from kernax.solvers.driver import Settings, Solution, run_inner

# A factorisation of this many variables takes a tenth of a second.
MAX_VARIABLES = 2304
MAX_ITER = 80
# The weight of the intercepts' constraints, over a typical kernel value.
CONSTRAINT_WEIGHT = 100
# A row's weight may grow to this many times the largest so far, which bounds a hard margin's too.
REACH = 1e4
# The method ends when rounding a variable to its bound would move the scores by less than this.
SCORE_ERROR = 1e-6


def count_variables(y: Array) -> int:
    return min(len(y) * (y.shape[1] - 1), MAX_VARIABLES)


class InteriorState(NamedTuple):
    primal: Array
    dual: Array
    shift: Array
    """The change in the intercepts."""
    jitter: Array
    status: Status


class InteriorPoint(PyTree):
    rows: Array
    moves: Array
    """variables × classes: +1 on the row's own class and −1 on the rival."""
    is_live: Array
    """Which variables and slacks take part."""
    hessian: Array
    start: Array
    slope: Array
    sums: Array
    """The variables, the gradient and each class's sum of coefficients, before any step."""
    weight: Array
    """Of the constraint on those sums. It is zero without intercepts."""
    magnitude: Array

    def step(self, state: InteriorState) -> InteriorState:
        size, (primal, dual, shift, jitter, status) = len(self.rows), state
        change, is_live = primal[:size] - self.start, self.is_live
        sums = self.sums + change @ self.moves
        gradient = self.slope + self.hessian @ change + self.moves @ (shift + self.weight * sums)
        inverse = self._factor(is_live * dual / primal, jitter)

        def direction(aim: Array) -> tuple[Array, Array, Array]:
            """Newton's step towards primal·dual = aim, and the length at which it meets a bound."""
            force = is_live * aim / primal
            rhs = is_live[:size] * (force[:size] - force[size:][self.rows] - gradient)
            move = inverse(rhs[:, None])[:, 0]
            move = jnp.concatenate([move, -jax.ops.segment_sum(move, self.rows, len(primal) - size)])
            dual_move = is_live * (force - dual - dual / primal * move)
            return move, dual_move, 1 / jnp.maximum(jnp.maximum(-move / primal, -dual_move / dual).max(), 1)

        def mean_product(primal: Array, dual: Array) -> Array:
            return jnp.mean(primal * dual, where=is_live)

        barrier, (move, dual_move, length) = mean_product(primal, dual), direction(0.0)
        predicted = mean_product(primal + length * move, dual + length * dual_move)
        move, dual_move, length = direction(barrier * (predicted / barrier) ** 3 - move * dual_move)
        moves = (move, dual_move, self.weight * (sums + move[:size] @ self.moves))
        is_sound = jnp.isfinite(move).all() & jnp.isfinite(dual_move).all()
        primal, dual, shift = (
            jnp.where(is_sound, old + 0.99 * length * own, old)
            for old, own in zip((primal, dual, shift), moves, strict=True)
        )
        gap = jnp.max(jnp.minimum(self.magnitude * primal, dual), where=is_live, initial=0)
        done = (gap <= SCORE_ERROR) | (status.n_iter + 1 >= MAX_ITER)
        jitter = jnp.where(is_sound, jitter, 100 * jitter)
        return InteriorState(primal, dual, shift, jitter, Status(gap, status.n_iter + 1, done))

    def _factor(self, stiffness: Array, jitter: Array) -> Cholesky:
        size = len(self.rows)
        system = self.hessian + self.weight * self.moves @ self.moves.T
        system += (self.rows[:, None] == self.rows) * stiffness[size:][self.rows]
        system *= self.is_live[:size, None] & self.is_live[:size]
        extra = stiffness[:size] + jitter * jnp.diag(system) + ~self.is_live[:size]
        return Cholesky.of(system + jnp.diag(extra))


def solve_working_set(
    matrix: KernelMatrix, y: Array, cost: Array, start: Solution, settings: Settings
) -> Solution:
    """Improve on a feasible `start`. Every array is padded like the matrix."""
    solver, state = _start(matrix, y, cost, start.coef, start.intercept, settings.fit_intercept)
    state = run_inner(solver, state, settings.progress)
    coef, intercept = on_host(_finish(solver, state, start.coef, start.intercept))
    return start._replace(coef=coef, intercept=intercept)


def _choose(y: Array, cost: Array, coef: Array, residual: Array) -> tuple[Array, Array]:
    """The rows and rivals of the variables that are free, that most want to move, or that nearly do."""
    has_room = coef < jnp.where(y > 0, cost, 0)
    gains = jnp.where(has_room, residual, -jnp.inf).max(1, keepdims=True) - residual
    is_free = has_room & (has_room.sum(1, keepdims=True) > 1)
    # A variable that is away from zero can move only against another class of its row.
    best = jnp.where(has_room & ~is_free, -jnp.inf, gains).max(1, keepdims=True)
    scores, size = jnp.where(has_room, best, gains), count_variables(y)
    has_few_free = jnp.sum(is_free & (y == 0)) <= 3 * size // 4
    scores = jnp.where(is_free & has_few_free, jnp.inf, scores)
    scores = jnp.where((y == 0) & (cost > 0), scores, -jnp.inf)
    return jnp.divmod(jnp.argsort(scores.ravel(), descending=True)[:size], y.shape[1])


@compiled()
def _start(
    matrix: KernelMatrix, y: Array, cost: Array, coef: Array, intercept: Array, fit_intercept: Array
) -> tuple[InteriorPoint, InteriorState]:
    residual = y - matrix.product(coef) - intercept
    rows, rivals = _choose(y, cost, coef, residual)
    is_rival = y[rows, rivals] == 0
    start = -coef[rows, rivals] * is_rival
    limit = jnp.minimum(cost[:, 0], REACH * coef.max())
    room = limit - jnp.sum(y * coef, axis=1) + jax.ops.segment_sum(start, rows, len(y))
    is_live = is_rival & (room > 1e-9 * limit)[rows]
    counts = jax.ops.segment_sum(is_live.astype(y.dtype), rows, len(y))
    moves = is_live[:, None] * (y[rows] - jax.nn.one_hot(rivals, y.shape[1], dtype=y.dtype))
    index, magnitude = matrix.rows.index[rows], matrix.magnitude(matrix.rows.index)
    solver = InteriorPoint(
        rows=rows,
        moves=moves,
        is_live=jnp.concatenate([is_live, counts > 0]),
        hessian=matrix.block(index, index) * (moves @ moves.T),
        start=start,
        slope=-jnp.sum(moves * residual[rows], axis=1),
        sums=coef.sum(0),
        weight=fit_intercept * CONSTRAINT_WEIGHT * magnitude,
        magnitude=magnitude,
    )
    # Each row's room is shared evenly, and the multipliers start above any gradient there.
    shares = room / (counts + 1)
    primal = jnp.where(solver.is_live, jnp.concatenate([shares[rows], shares]), 1)
    steepest = jnp.abs(solver.slope + solver.hessian @ (primal[: len(rows)] - start)).max()
    jitter = jnp.array(16 * np.finfo(y.dtype).eps, y.dtype)
    dual = jnp.full_like(primal, 1 + steepest)
    return solver, InteriorState(primal, dual, jnp.zeros_like(intercept), jitter, Status.initial(y.dtype))


@compiled()
def _finish(
    solver: InteriorPoint, state: InteriorState, coef: Array, intercept: Array
) -> tuple[Array, Array]:
    size = len(solver.rows)
    found = jnp.where(solver.magnitude * state.primal < state.dual, 0, state.primal)[:size]
    return coef.at[solver.rows].add((found - solver.start)[:, None] * solver.moves), intercept + state.shift
