"""The exact dual of the joint multi-class hinge:

    minimise    Σ_c (½ a_cᵀK a_c − y_cᵀa_c)
    subject to  a ≤ cost·y,  with each row of a adding up to zero

With intercepts each column must add up to zero too. No move of two variables keeps both kinds of sum,
so that constraint is left to the method of multipliers, which adds a constant to K.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from kernax._runtime.arrays import Array, at, namespace, on_host, pad, put, take
from kernax._runtime.compiling import compiled, is_traced
from kernax._runtime.progress import Status
from kernax._runtime.pytree import PyTree
from kernax.losses import MulticlassHinge
from kernax.matrices.matrix import KernelMatrix, Selection, rounding
from kernax.solvers.driver import Settings, Solution, repeat, run
from kernax.solvers.dual.problem import has_no_margin
from kernax.solvers.dual.smo import STEPS_BETWEEN_CHECKS, argmax, lane_argmax
from kernax.solvers.interior import count_variables, solve_working_set

# A move takes time in proportion to its working set, and each set a pass over the rows, so long problems have
# long sets.
SHORT_SET, LONG_SET, MANY_ROWS = 288, 1152, 18432
# A row is set aside, until the next check, once it is this many gaps from wanting to move.
SHRINK_MARGIN = 0.5
# The limit on moves, which only ends hopeless fits. A small problem counts as 1,000 rows more.
MOVES_PER_ROW = 5000
# Most fits end within this many moves, and as many for each row. The rest turn to the interior-point method.
PATIENCE, PATIENCE_PER_ROW = 1_000_000, 200


class JointState(NamedTuple):
    coef: Array
    values: Array
    """K·coef, which is up to date on the active rows only."""
    is_active: Array
    intercept: Array
    working_set: Array
    tol: Array
    """For the rows' violations. It falls until the duality gap, too, is within the tolerance."""
    objective: Array
    status: Status


def _violations(coef: Array, upper: Array, residual: Array) -> Array:
    """For arrays of classes × rows, what each row gains from the best move between two of its classes."""
    return jnp.maximum(jnp.where(coef < upper, residual, -jnp.inf).max(0) - residual.min(0), 0)


class JointHinge(PyTree):
    matrix: KernelMatrix
    y: Array
    cost: Array
    constant: Array
    max_iter: Array

    @property
    def upper(self) -> Array:
        return jnp.where(self.y > 0, self.cost, 0)

    def measure(self, state: JointState) -> tuple[Array, Array, Array]:
        """The residuals, each row's violation, and the move that the intercept is due."""
        drift = self.constant * state.coef.sum(0)
        residual = self.y - state.values - state.intercept - drift
        return residual, state.is_active * _violations(state.coef.T, self.upper.T, residual.T), drift

    def step(self, state: JointState) -> JointState:
        residual, violations, _ = self.measure(state)
        positions = self._choose(state, violations)
        rows, is_real = take(self.matrix.rows.index, positions), (positions < len(violations))[:, None]
        old, target = take(state.coef, positions), jnp.maximum(violations.max() / 4, state.tol / 2)
        upper = jnp.where(is_real, take(self.upper, positions), old)
        block = self.matrix.block(rows, rows).astype(old.dtype) + self.constant
        new, n_moves = _improve(block, upper.T, old.T, take(residual, positions).T, target)
        moved = Selection.where((old != new.T).any(1), len(rows))
        change = (new.T - old)[moved.index]
        active = Selection.where(state.is_active, len(violations))
        effect = self.matrix.product(change, active, Selection(rows[moved.index], moved.size))
        values = state.values + active.scatter(effect)
        state = state._replace(coef=state.coef.at[positions].set(new.T), values=values, working_set=positions)

        residual, violations, drift = self.measure(state)
        gap = jnp.maximum(violations.max(), jnp.abs(drift).max())
        is_due = violations.max() <= jnp.abs(drift).max()
        n_iter = state.status.n_iter + jnp.maximum(n_moves, len(rows))
        is_close = ~(gap > jnp.maximum(state.tol, self.noise(state)))
        done = is_close | (n_iter >= self.max_iter) | self.is_inseparable(state)
        return state._replace(
            intercept=state.intercept + (is_due & ~done) * drift,
            is_active=state.is_active & (self._slacks(state, residual) <= SHRINK_MARGIN * gap),
            status=Status(gap, n_iter, done),
        )

    def _slacks(self, state: JointState, residual: Array) -> Array:
        """How far each row is from wanting to move. Only a row with room in just one class can be far."""
        has_room = state.coef < self.upper
        least_of_others = jnp.where(has_room, jnp.inf, residual).min(1)
        return jnp.where(has_room.sum(1) > 1, 0, least_of_others - jnp.sum(has_room * residual, axis=1))

    def noise(self, state: JointState) -> Array:
        """The violation that rounding alone can cause."""
        least = jnp.finfo(self.matrix.dtype).eps * self.matrix.magnitude(self.matrix.rows.index)
        return rounding(jnp.maximum(self.matrix.entry_error, least), state.coef).max()

    def is_inseparable(self, state: JointState) -> Array:
        size = self.matrix.magnitude(self.matrix.rows.index)
        is_thin = has_no_margin(jnp.sum(state.coef * state.values), jnp.sum(state.coef * self.y), size)
        return jnp.isinf(self.cost).any() & is_thin

    def _choose(self, state: JointState, violations: Array) -> Array:
        """Half the last set, rows on the margin first, and the worst violators."""
        last, length = state.working_set, len(violations)
        is_on_margin = jnp.sum(take(state.coef < self.upper, last), axis=1) > 1
        kept = last[jnp.argsort(~is_on_margin | (last == length), stable=True)[: len(last) // 2]]
        kept = jnp.where(take(state.is_active, kept), kept, length)
        scores = jnp.where(state.is_active, violations, -1).at[kept].set(-1)
        best = lane_argmax(scores, len(kept))
        return jnp.concatenate([jnp.where(scores[best] >= 0, best, length), kept])


def _improve(block: Array, upper: Array, coef: Array, residual: Array, target: Array) -> tuple[Array, Array]:
    """Move weight between two classes of the worst row, again and again. Arrays are classes × rows."""
    floor = jnp.finfo(block.dtype).tiny ** 0.5

    def step(carry: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        coef, residual, n_moves, _ = carry
        row = argmax(_violations(coef, upper, residual) / target)
        own, room = at(residual.T, row), at(upper.T, row) - at(coef.T, row)
        gains = jnp.where(room > 0, own, -jnp.inf)
        rising = jnp.argmax(gains)
        falling = jnp.argmin(own)
        violation = jnp.maximum(gains.max() - own.min(), 0)
        kernel_row = at(block, row)
        amount = jnp.minimum(violation / jnp.maximum(2 * at(kernel_row, row), floor), at(room, rising))
        raised = jnp.where(amount >= at(room, rising), upper[rising, row], coef[rising, row] + amount)
        coef = coef.at[rising, row].set(raised)
        coef = coef.at[falling, row].set(coef[falling, row] - amount)
        for label, sign in (rising, -1), (falling, 1):
            residual = put(residual, label, at(residual, label) + sign * amount * kernel_row)
        return coef, residual, n_moves + 1, violation > target

    start = (coef, residual, jnp.int32(0), jnp.bool_(True))
    # A loop of fixed length does not make a GPU wait for the host.
    burst = functools.partial(lax.fori_loop, 0, STEPS_BETWEEN_CHECKS, lambda _, carry: step(carry))
    coef, _, n_moves, _ = lax.while_loop(lambda carry: carry[3] & (carry[2] < 20 * len(block)), burst, start)
    return coef, n_moves


def solve_joint_hinge(
    matrix: KernelMatrix, y: Array, cost: Array, settings: Settings, init: Solution | None
) -> Solution:
    """Stop when fresh values put both the violations and the relative duality gap within tol.

    The gap is infinite if a hard margin does not exist.
    """
    n_rows, length = len(y), matrix.height
    max_iter = np.int32(min(settings.max_iter or MOVES_PER_ROW * (1000 + n_rows), 2e9))
    solver = JointHinge(matrix, pad(y, length), pad(cost, length)[:, None], 0.0, max_iter)
    coef, intercept = (
        (0 * y, 0 * y[0]) if init is None else (init.coef, settings.fit_intercept * init.intercept)
    )
    start = Solution.guess(pad(coef, length), intercept, None)._replace(n_iter=np.int32(0))
    # This many moves take about as long as the interior-point method does on one working set.
    n_moves = np.int32(count_variables(solver.y) ** 3 // 8000 + 20 * length)
    is_narrow_trace = is_traced(solver) and matrix.dtype != np.float64
    patience = np.int32(min(np.inf if is_narrow_trace else PATIENCE + PATIENCE_PER_ROW * n_rows, max_iter))

    def advance(last: Solution) -> Solution:
        found = solve_working_set(matrix, solver.y, solver.cost, last, settings)
        return last if settings.progress.must_stop else _move(solver, found, n_moves, settings)

    def is_done(last: Solution) -> Array:
        return last.converged | last.hit_rounding | (last.n_iter >= max_iter)

    solution = _move(solver, start, patience, settings)
    if matrix.dtype == np.float64 and not settings.progress.must_stop:
        solution = repeat(advance, solution, is_done, settings.progress)
    is_stuck = ~solution.converged & (solution.n_iter < max_iter)
    return solution._replace(coef=solution.coef[:n_rows], hit_rounding=is_stuck)


def _move(solver: JointHinge, start: Solution, n_moves: Array, settings: Settings) -> Solution:
    """Up to `n_moves` more moves, from the feasible point nearest to `start`."""
    tol = settings.tol
    n_moves = namespace(solver, start).minimum(n_moves, solver.max_iter - start.n_iter)
    constant, state = _start(solver, start.coef, start.intercept, tol, settings.fit_intercept)
    solver = solver.replace(constant=constant, max_iter=n_moves)

    def check(state: JointState) -> JointState:
        return _check(solver, state, tol)

    state = repeat(
        lambda state: check(run(solver, state, settings.progress)),
        check(state),
        lambda state: state.status.done,
        settings.progress,
    )
    end = on_host(state)
    gap, n_iter, _ = end.status
    intercept = end.intercept + on_host(constant) * end.coef.sum(0)
    # Short of the limit, only rounding can have ended the moves.
    is_stuck = ~(gap <= tol) & (n_iter < n_moves)
    return Solution(end.coef, intercept, end.objective, gap, start.n_iter + n_iter, gap <= tol, is_stuck)


@compiled()
def _start(
    solver: JointHinge, guess: Array, intercept: Array, tol: Array, fit_intercept: Array
) -> tuple[Array, JointState]:
    others = jnp.minimum(guess, 0) * (1 - solver.y) * (solver.cost > 0)
    total = -others.sum(1, keepdims=True)
    share = jnp.where(total > solver.cost, solver.cost / total, 1)
    coef = share * others + solver.y * jnp.minimum(total, solver.cost)
    # A larger constant settles the intercept sooner, but makes every move within a set shorter.
    constant = fit_intercept * (
        solver.matrix.diagonal(solver.matrix.rows.index).mean() / 10 + 10 / solver.cost.sum()
    )
    set_size = LONG_SET if len(coef) > MANY_ROWS else min(SHORT_SET, len(coef))
    positions = jnp.full(set_size, len(coef), jnp.int32)
    zero = jnp.zeros((), coef.dtype)
    return constant, JointState(
        coef,
        coef,
        solver.matrix.rows.mask,
        intercept,
        positions,
        zero + tol,
        zero,
        Status.initial(coef.dtype),
    )


@compiled()
def _check(solver: JointHinge, state: JointState, tol: Array) -> JointState:
    state = state._replace(
        values=solver.matrix.symmetric_product(state.coef), is_active=solver.matrix.rows.mask
    )
    residual, violations, drift = solver.measure(state)
    penalty = jnp.sum(state.coef * state.values) / 2
    losses = MulticlassHinge().value(solver.y, solver.y - residual)
    objective = penalty + jnp.sum(jnp.where(jnp.isinf(solver.cost), 0, solver.cost)[:, 0] * losses)
    noise = solver.noise(state)
    violation = jnp.maximum(jnp.maximum(violations.max(), jnp.abs(drift).max()), noise)
    duality_gap = 1 - (jnp.sum(state.coef * (solver.y - state.intercept)) - penalty) / objective
    gap = jnp.where(jnp.isinf(solver.cost).any(), violation, jnp.maximum(violation, duality_gap))
    gap = jnp.where(solver.is_inseparable(state), jnp.inf, gap)
    done = ~(gap > tol) | (state.status.n_iter >= solver.max_iter) | jnp.isinf(gap) | (noise >= state.tol)
    tighter = jnp.where(violation <= state.tol, state.tol / 4, state.tol)
    return state._replace(tol=tighter, objective=objective, status=Status(gap, state.status.n_iter, done))
