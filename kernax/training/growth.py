"""Adding centres until more stop helping on held-out rows."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from kernax._runtime import programs
from kernax._runtime.arrays import Array, bucket, chunks, count_rows, on_host, pad
from kernax._runtime.compiling import compiled
from kernax._runtime.progress import Progress, agreed
from kernax.losses import Loss, PiecewiseQuadratic
from kernax.matrices.matrix import KernelMatrix
from kernax.solvers.driver import Solution
from kernax.solvers.spread import masked_median, robust_spread
from kernax.training.choose import exact_effort, may_use_all_rows, most_centers, plan_after_steps, plan_on
from kernax.training.pace import Pace
from kernax.training.plan import Method, Plan
from kernax.training.result import Fit
from kernax.training.sampling import draw_fairly, hold_out
from kernax.training.task import Task

# Growth ends when it lowers the held-out loss by less than this share.
WORTHWHILE = 0.01
# A held-out row is an outlier if a constant's loss on it is this many times the median.
OUTLIER = 30
# A large exact fit takes about as long as this many products of its rows and support vectors.
EXACT_PRODUCTS = 15

type Solve = Callable[[Task, Plan, Solution | None], Fit]


class Evaluation(NamedTuple):
    """For each of some rows."""

    losses: np.ndarray
    pulls: np.ndarray
    """The size of the loss's gradient. The exact model has its centres where that is not zero."""


def grow(task: Task, plan: Plan, progress: Progress, pace: Pace, solve: Solve) -> Fit:
    growth = _Growth(task, progress, pace, solve)
    fit = growth.run(plan.size)
    return fit._replace(
        held_out_losses=tuple((len(stage.task.centers), loss) for stage, loss in growth.stages)
    )


class _Growth:
    def __init__(self, task: Task, progress: Progress, pace: Pace, solve: Solve) -> None:
        self.task, self.progress, self.pace, self.solve = task, progress, pace, solve
        self.sizes = task.source.machine.hardware.sizes
        self.most, self.limit = most_centers(task)
        self.held_out = hold_out(task)
        weights = task.weights.copy()
        weights[self.held_out] = 0
        self.training = task._replace(weights=weights)
        self.stages: list[tuple[Fit, float]] = []
        """Each with its mean held-out loss."""
        self.row_losses: list[np.ndarray] = []
        """On the held-out rows, from the constant model on."""

    def run(self, first_size: int) -> Fit:
        index, drawn, start = self.task.source.index, draw_fairly(self.training, first_size), None
        while True:
            # Only a stage that leaves time for a larger one can afford to hold rows out.
            later = 1.2 * self._seconds(min(2 * len(drawn), self.most))
            if self.progress.is_timed and self.progress.seconds_left() < self._seconds(len(drawn)) + later:
                return self._finish(index[drawn], start, "max_time" if len(drawn) < self.most else self.limit)
            with self.progress.leaving(later):
                fit = self._fit_stage(index[drawn], start)
            if not np.isfinite(fit.solution.objective):
                return fit
            pulls = self._record(fit)
            if self.progress.must_stop or _has_levelled(self.row_losses, self.task.weights[self.held_out]):
                best, _ = min(self.stages[-2:], key=lambda stage: stage[1])
                limit = self.progress.stopped_by or "held-out loss"
                return _limited(best, limit) if self.progress.must_stop else self._finish_stage(best, limit)
            if whole := self._on_all_rows(fit, self.task.source.size * np.mean(pulls > 0)):
                return whole
            count, limit = self._next_size(len(drawn))
            if count == len(drawn) or self.progress.must_stop:
                return self._finish_stage(fit, self.progress.stopped_by or limit)
            drawn = np.concatenate([drawn, _draw_more(fit, drawn, count - len(drawn))])
            start = fit.solution._replace(coef=pad(fit.solution.coef, len(drawn)))

    def _seconds(self, n_centers: int) -> float:
        if not self.progress.is_timed:
            return 0
        return self.pace.seconds(self.task, plan_on(self.task, min(n_centers, self.task.source.size - 1), ""))

    def _fit_stage(self, centers: np.ndarray, start: Solution | None) -> Fit:
        stage, before = self.training._replace(centers=centers), programs.seconds_spent
        fit = self.solve(stage, plan_on(stage, len(centers), "held-out loss"), start)
        # If these programs were not in the store, the next size's will not be either.
        self.pace = self.pace._replace(compiling=agreed(programs.seconds_spent - before)[0])
        return fit

    def _record(self, fit: Fit) -> np.ndarray:
        """Add a stage to the history, and return the held-out rows' pulls."""
        if not self.stages:
            self.row_losses.append(_evaluate(_constant_like(fit), self.held_out).losses)
        losses, pulls = _evaluate(fit, self.held_out)
        self.row_losses.append(losses)
        self.stages.append((fit, self._mean(losses)))
        self.progress.display.note(f"held-out loss {self._mean(losses):.4g} with {fit.plan.size:,} centres")
        return pulls

    def _mean(self, losses: np.ndarray) -> float:
        return float(np.average(losses, weights=self.task.weights[self.held_out]))

    def _next_size(self, size: int) -> tuple[int, str]:
        """And what keeps it from being larger."""
        count = min(self.sizes.growth * size, self.most, int(np.count_nonzero(self.training.weights)))
        limit = self.limit
        while count > size and self._seconds(count) > self.progress.seconds_left() and self.progress.is_timed:
            count, limit = max(count // 2, size), "max_time"
        return count, limit

    def _on_all_rows(self, last: Fit, n_support: float) -> Fit | None:
        """The fit with every row a centre, if that should be as quick as the next size would be."""
        task, wanted, effort = self.task, self.sizes.growth * last.plan.size, exact_effort(self.task)
        if not may_use_all_rows(task):
            return None
        has_blocks = (
            wanted > self.sizes.whole_centers
            and isinstance(task.loss, PiecewiseQuadratic)
            and not task.is_least_squares
        )
        worth = self.sizes.support_per_blocked_center if has_blocks else self.sizes.support_per_center
        is_near = 2 * wanted >= task.source.size and self.limit == "all rows"
        if not (n_support <= worth * wanted / effort or is_near):
            return None
        plan = plan_after_steps(
            task, f"after {last.plan.size:,} centres, more would be no quicker than all rows"
        )
        seconds, refit = self.pace.seconds(task, plan), self._seconds(last.plan.size)
        if plan.method == Method.SMO:
            seconds = EXACT_PRODUCTS * effort * task.source.size * n_support * self.pace.entry
        if self.progress.is_timed and seconds + refit > self.progress.seconds_left():
            return None
        with self.progress.leaving(refit):
            is_warm = plan.is_exact and not plan.uses_cells(self.progress)
            whole = self.solve(
                task, plan, last.solution._replace(coef=last.solution.dual) if is_warm else None
            )
            was_stopped = self.progress.must_stop
        if not was_stopped:
            return whole
        is_better = self._mean(_evaluate(whole, self.held_out).losses) < self.stages[-1][1]
        limit = self.progress.stopped_by or "max_time"
        return _limited(whole, limit) if is_better else self._finish_stage(last, limit)

    def _finish_stage(self, stage: Fit, limit: str) -> Fit:
        if self.progress.must_stop:
            return _limited(stage, limit)
        return self._finish(stage.task.centers, stage.solution, limit)

    def _finish(self, centers: np.ndarray, start: Solution | None, limit: str) -> Fit:
        """The last fit, which uses the held-out rows too."""
        task = self.task._replace(centers=centers)
        fit = self.solve(task, plan_on(task, len(centers), limit), start)
        # A warm start holds still for its first epoch, so after that the new centres have yet to be used.
        if self.progress.must_stop and self.stages and not fit.plan.is_exact and fit.solution.n_iter < 1:
            return _limited(self.stages[-1][0], self.progress.stopped_by or limit)
        return fit


def _limited(fit: Fit, limit: str) -> Fit:
    return fit._replace(plan=dataclasses.replace(fit.plan, centers_limit=limit))


def _has_levelled(losses: list[np.ndarray], weights: np.ndarray) -> bool:
    """Whether the last growth gained little, given each held-out row's loss from the constant model on."""
    if len(losses) < 3:
        return False
    share = weights / weights.sum()
    gains = losses[-2] - losses[-1]
    gain, error = share @ gains, np.linalg.norm(share * (gains - share @ gains))
    # With a narrow kernel the first centres reach few rows, and each growth gains more than the last.
    if gain > max(share @ (losses[-3] - losses[-2]), 2 * error):
        return False
    # No model explains a gross outlier, and beside its loss any gain would look small.
    typical = masked_median(losses[0], losses[0] > 0)
    share = share * (losses[0] <= OUTLIER * typical)
    return gain + error <= WORTHWHILE * max(share @ losses[-1], share @ losses[0] / 20)


def _constant_like(fit: Fit) -> Fit:
    coef, intercept = fit.solution.coef, fit.solution.intercept
    typical = (
        np.median(_some_targets(fit.task), axis=0) if fit.task.classes is None else np.zeros_like(intercept)
    )
    return fit._replace(solution=Solution.guess(np.zeros_like(coef), typical, None))


def _some_targets(task: Task) -> np.ndarray:
    return np.asarray(task.y[np.flatnonzero(task.weights)[:1000]])


def _draw_more(fit: Fit, drawn: np.ndarray, count: int) -> np.ndarray:
    """New centres, mostly among the rows that the model has yet to fit."""
    task = fit.task
    pool = np.setdiff1d(np.arange(min(task.source.size, 16 * count + len(drawn))), drawn)
    pulls = task.weights[pool] * _evaluate(fit, pool).pulls
    odds = np.minimum(pulls, 3 * pulls.mean() + np.quantile(pulls, 0.99)) + (pulls.mean() or 1) / 10
    order = pool[np.argsort(np.random.default_rng(0).exponential(size=len(pool)) / odds)]
    return draw_fairly(task, count, order)


def _evaluate(fit: Fit, rows: np.ndarray) -> Evaluation:
    task, coef, centers = fit.task, fit.solution.coef, fit.task.centers
    if centers is None:
        in_use = coef.any(1) | (np.arange(len(coef)) == 0)
        coef, centers = coef[in_use], task.source.index[in_use]
    some = _some_targets(task)
    dtype, found = task.source.dtype_for(coef, 1e-2 * robust_spread(some, np.ones(len(some)))), []
    for part in chunks(len(rows), task.y.shape[1], 2**22):
        matrix = task.source.select(rows[part]).matrix(dtype, centers)
        y = pad(np.asarray(task.y[rows[part]]), bucket(matrix.n_rows))
        values = _score(matrix, task.loss, y, pad(coef, count_rows(matrix.Z)), fit.solution.intercept)
        found.append(on_host(values)[:, : matrix.n_rows])
    return Evaluation(*np.hstack(found))


@compiled()
def _score(matrix: KernelMatrix, loss: Loss, y: Array, coef: Array, intercept: Array) -> Array:
    scores = matrix.product(coef) + intercept
    return jnp.stack([loss.per_problem(y, scores).sum(1), jnp.abs(loss.pull(y, scores)).sum(1)])
