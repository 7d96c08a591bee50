"""One problem, solved a working set at a time."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from kernax._runtime.arrays import Array, namespace, take
from kernax._runtime.progress import Status
from kernax._runtime.pytree import PyTree, static
from kernax.matrices.lanes import in_any_lane, select
from kernax.matrices.matrix import KernelMatrix, Selection, rounding
from kernax.solvers.dual.problem import Extremes, Variables, has_no_margin, of_group
from kernax.solvers.dual.smo import lane_argmax
from kernax.solvers.dual.working_set import solve_working_set

# A working set is solved until its gap is this share of the whole problem's. Going further is wasted,
# since the variables outside it have yet to respond, unless the set holds every active one.
SET_PROGRESS = 0.25
# A variable is set aside once it is at a bound by this share of the gap. LIBSVM's rule comes to 0.5.
SHRINK_MARGIN = 0.4
# Everything is checked again when the gap has fallen by this factor.
CHECK_AFTER = 0.05


class Point(NamedTuple):
    coef: Array
    residual: Array
    """y − K·coef − ridge·coef."""


class DualState(NamedTuple):
    point: Point
    """Its residual is up to date on the active variables only."""
    checked: Point
    """The last point whose residual was computed afresh on every variable."""
    is_active: Array
    is_checking: Array
    check_below: Array
    stalls: Array
    working_set: Array
    status: Status
    """Counts SMO's steps."""


class Decomposition(PyTree):
    matrix: KernelMatrix
    variables: Variables
    size: Array
    tol: Array
    max_iter: Array
    shrink_margin: Array
    aim: Array
    """The share of `tol` that a problem of one working set is solved to."""
    n_groups: int = static()
    set_size: int = static()
    hard_margin: bool = static()
    has_slack: bool = static()

    def start(self, coef: Array) -> DualState:
        y, xp = self.variables.y, namespace(coef, self.size)
        return DualState(
            point=Point(coef, y),
            checked=Point(xp.zeros_like(coef), y),
            is_active=xp.arange(len(y)) < self.size,
            is_checking=np.True_,
            check_below=self.tol,
            stalls=np.int32(0),
            working_set=xp.full(self.set_size, len(y), np.int32),
            status=Status.initial(y.dtype),
        )

    def noise(self, coef: Array) -> Array:
        """The gap that rounding alone can cause."""
        largest = jnp.abs(self.variables.y).max()
        return rounding(self.matrix.entry_error, coef) + 4 * jnp.finfo(coef.dtype).eps * largest

    def is_inseparable(self, point: Point) -> Array:
        if not self.hard_margin:
            return jnp.bool_(False)
        coef, y = point.coef, self.variables.y
        size = self.matrix.magnitude(jnp.maximum(self.variables.row, 0))
        return has_no_margin(coef @ (y - point.residual), coef @ y, size)

    def _extremes(self, point: Point, among: Array) -> tuple[Array, Array, Extremes]:
        gains = jnp.where(among, point.residual + self.variables.rise(point.coef), -jnp.inf)
        losses = jnp.where(among, point.residual + self.variables.fall(point.coef), jnp.inf)
        return gains, losses, Extremes.of(gains, losses, self.variables.group, self.n_groups)

    def _block(self, rows: Array) -> Array:
        block = self.matrix.square(jnp.maximum(rows, 0))
        if not self.has_slack:
            return block
        is_real = (rows >= 0).astype(block.dtype)
        return block * is_real[:, None] * is_real

    def _steps_left(self, state: DualState, per_variable: int) -> Array:
        return jnp.minimum(self.max_iter - state.status.n_iter, per_variable * self.set_size)

    def step(self, state: DualState, cache: Any) -> tuple[DualState, Any]:
        if self.set_size == len(self.variables.y):
            return self._solve_whole(state), cache
        is_checking, variables = state.is_checking, self.variables
        state, positions, change = self._check_or_improve(state)
        among = is_checking & (jnp.arange(len(variables.y)) < self.size) | state.is_active
        changed = Selection.where((change != 0) & (take(variables.row, positions) >= 0), len(change))
        columns = Selection(jnp.maximum(take(variables.row, positions[changed.index]), 0), changed.size)
        values, cache = self._product(
            cache, change[changed.index, None], among & (variables.row >= 0), columns, self._likely(state)
        )
        effect = values.at[positions].add(take(variables.ridge, positions) * change)
        checked = state.checked._replace(residual=state.checked.residual - is_checking * effect)
        point = state.point._replace(
            residual=jnp.where(is_checking, checked.residual, state.point.residual - effect)
        )
        return self._review(state._replace(point=point, checked=checked), among, changed.size > 0), cache

    def _likely(self, state: DualState) -> Selection:
        """The rows of the variables at zero that are nearest to moving, nearest first."""
        gains, losses, extremes = self._extremes(state.point, state.is_active)
        middle = of_group(extremes.middle, self.variables.group)
        scores = jnp.where(state.point.coef == 0, jnp.maximum(gains - middle, middle - losses), -jnp.inf)
        best = lane_argmax(scores, self.set_size // 4)
        rows = self.variables.row[best[jnp.argsort(-scores[best])]]
        return Selection(jnp.maximum(rows, 0), jnp.sum(scores[best] > -jnp.inf))

    def _product(
        self, cache: Any, V: Array, among: Array, columns: Selection, likely: Selection
    ) -> tuple[Array, Any]:
        """K[:, columns]·V for the variables `among`, and zero for the others."""
        own_rows, n_rows = jnp.maximum(self.variables.row, 0), self.matrix.height
        wanted = Selection.where(among, len(among))
        rows = Selection(own_rows[wanted.index], wanted.size)
        if len(among) <= n_rows:
            values, cache = cache.product(self.matrix, V, rows, columns, likely)
            return wanted.scatter(values[:, 0]), cache
        # Variables share rows, as in ν-SVR, and each row need be computed only once.
        rows = Selection.where(rows.marks(n_rows), n_rows)
        values, cache = cache.product(self.matrix, V, rows, columns, likely)
        return jnp.where(among, rows.scatter(values[:, 0])[own_rows], 0), cache

    def _check_or_improve(self, state: DualState) -> tuple[DualState, Array, Array]:
        """The state, and the positions and amounts by which the residual has yet to be changed."""
        if not self.matrix.hardware.is_gpu:
            return lax.cond(state.is_checking, self._next_to_check, self._improve, state)
        # Problems side by side take both branches. One that is checking, or done, must not hold up the rest.
        checking, is_idle = self._next_to_check(state), state.is_checking | state.status.done
        limited = self.replace(max_iter=jnp.where(is_idle, 0, self.max_iter))
        return lax.cond(
            in_any_lane(~is_idle),
            lambda: select(is_idle, checking, limited._improve(state)),
            lambda: checking,
        )

    def _next_to_check(self, state: DualState) -> tuple[DualState, Array, Array]:
        """A check adds up everything that has moved since the last one, a bounded part at a time."""
        coef, checked = state.point.coef, state.checked
        moved = Selection.where(coef != checked.coef, self.set_size)
        positions = jnp.where(moved.mask, moved.index, len(coef))
        change = moved.mask * (coef - checked.coef)[moved.index]
        checked = checked._replace(coef=checked.coef.at[positions].set(coef[moved.index]))
        return state._replace(checked=checked), positions, change

    def _improve(self, state: DualState) -> tuple[DualState, Array, Array]:
        coef, residual = state.point
        active = Selection.where(state.is_active, self.set_size)
        fits = state.is_active.sum() <= self.set_size
        positions = jnp.where(fits, jnp.where(active.mask, active.index, len(coef)), self._choose(state))
        chosen, old = take(self.variables, positions), take(coef, positions)
        is_real = positions < len(coef)
        chosen = chosen._replace(
            lower=jnp.where(is_real, chosen.lower, old), upper=jnp.where(is_real, chosen.upper, old)
        )
        target = jnp.maximum(
            jnp.where(fits, SET_PROGRESS / 20, SET_PROGRESS) * state.status.gap, self.tol / 2
        )
        new, n_moves = solve_working_set(
            self._block(chosen.row),
            chosen,
            old,
            take(residual, positions),
            target,
            self._steps_left(state, 20),
            self.n_groups,
        )
        status = state.status._replace(n_iter=state.status.n_iter + n_moves)
        state = state._replace(
            point=Point(coef.at[positions].set(new), residual), working_set=positions, status=status
        )
        return state, positions, new - old

    def _choose(self, state: DualState) -> Array:
        """Half the last set, free variables first, and the worst violators in each direction."""
        length, last = len(state.is_active), state.working_set
        is_live = state.is_active.at[last].get(mode="fill", fill_value=False)
        rank = 2 * ~is_live + ~take(self.variables, last).is_free(take(state.point.coef, last))
        n_new = self.set_size // 2
        kept = jnp.where(is_live, last, length)[jnp.argsort(rank, stable=True)[: self.set_size - n_new]]

        gains, losses, extremes = self._extremes(state.point, state.is_active)
        middle = of_group(extremes.middle, self.variables.group)
        upward, downward = gains - middle, middle - losses
        is_new = state.is_active.at[kept].set(False)

        # The rows are shuffled, so the best of each lane is about as good as a sort, and far cheaper.
        def best_of_lanes(scores: Array, is_eligible: Array) -> Array:
            scores = jnp.where(is_new & is_eligible, scores / state.status.gap, -jnp.inf)
            best = lane_argmax(scores, n_new // 2)
            return jnp.where(scores[best] > -jnp.inf, best, length)

        fresh = [best_of_lanes(upward, upward >= downward), best_of_lanes(downward, downward > upward)]
        return jnp.concatenate([*fresh, kept])

    def _review(self, state: DualState, among: Array, has_moved: Array) -> DualState:
        """Measure the gap, set aside the variables that are firmly at a bound, and decide what is next."""
        coef, n_iter = state.point.coef, state.status.n_iter
        gains, losses, extremes = self._extremes(state.point, among)
        middle, gap = of_group(extremes.middle, self.variables.group), extremes.gap
        # From a start of zero nearly all are active, and haste saves more than the first check has to repair.
        margin = self.shrink_margin * jnp.where(state.checked.coef.any(), 1, 1 / 2)
        is_active = among & (jnp.maximum(gains - middle, middle - losses) >= -margin * gap)

        is_unfinished = state.is_checking & jnp.any(coef != state.checked.coef)
        is_fresh = state.is_checking & ~is_unfinished
        good_enough = jnp.maximum(self.tol, self.noise(coef))
        must_stop = (n_iter >= self.max_iter) | (~is_unfinished & self.is_inseparable(state.point))
        # Right after a check the worst pair is in the set, so if nothing moves, nothing ever will.
        stalls = jnp.where(state.is_checking, state.stalls, jnp.where(has_moved, 0, state.stalls + 1))
        must_stop |= stalls > 2
        done = is_fresh & (~(gap > good_enough) | must_stop)
        is_due = ~(gap > jnp.maximum(state.check_below, good_enough)) | must_stop | ~has_moved
        return state._replace(
            is_active=is_active,
            is_checking=is_unfinished | (~state.is_checking & is_due),
            # Checking on the way down catches variables that were set aside too soon.
            check_below=jnp.where(is_fresh, gap * CHECK_AFTER, state.check_below),
            stalls=stalls,
            status=Status(jnp.where(is_unfinished, state.status.gap, gap), n_iter, done),
        )

    def _solve_whole(self, state: DualState) -> DualState:
        """A problem that fits in one working set: its block serves for the check too."""
        variables, block = self.variables, self._block(self.variables.row)

        def residual_at(coef: Array) -> Array:
            return variables.y - block @ coef.astype(block.dtype) - variables.ridge * coef

        coef = state.point.coef
        target = jnp.maximum(self.aim * self.tol, self.noise(coef))
        coef, n_moves = solve_working_set(
            block, variables, coef, residual_at(coef), target, self._steps_left(state, 100), self.n_groups
        )
        point, n_iter = Point(coef, residual_at(coef)), state.status.n_iter + n_moves
        gap = self._extremes(point, True)[2].gap
        done = ~(gap > jnp.maximum(self.tol, self.noise(coef))) | (n_iter >= self.max_iter) | (n_moves == 0)
        done |= self.is_inseparable(point)
        return state._replace(point=point, status=Status(gap, n_iter, done))
