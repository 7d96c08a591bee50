"""How many centres a fit gets. Left to itself, a model grows until more stop helping on held-out rows."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import optax

from kernax._runtime.arrays import Array, bucket, chunks, on_host, pad, take
from kernax._runtime.compiling import compiled
from kernax.bases.nystrom import is_definite
from kernax.kernels import Linear
from kernax.losses import Loss, MulticlassHinge, PiecewiseQuadratic, Squared
from kernax.matrices.matrix import KernelMatrix
from kernax.solvers.driver import Settings, Solution
from kernax.solvers.spread import masked_median, robust_spread
from kernax.training.centers import block_length, draw_fairly, preconditioner_bytes
from kernax.training.solve import finish_exactly, has_exact_solver, solve
from kernax.training.task import Task

# Up to this many rows, all of them are centres. It is also the most that a trace draws, since it cannot grow.
FEW_ROWS = 4096
FIRST_CENTERS = 512
# Each size compiles its own programs, so the sizes are far apart.
GROWTH = 4
MOST_HELD_OUT = 20000
# Growth ends when it lowers the held-out loss by less than this share.
WORTHWHILE = 0.01
# A held-out row is an outlier if a constant's loss on it is this many times the median.
OUTLIER = 30
# Stochastic steps on m centres cost about as much as the dual solver with this many times m support vectors.
SUPPORT_PER_CENTER = 6
# Up to this many rows, the dual solver is usually done before the first two sizes would be.
EXACT_ROWS = 65536


class Fitted(NamedTuple):
    task: Task
    """With its centres."""
    solution: Solution
    limit: str
    """What decided the number of centres."""


def check_n_centers(n_centers: int | str, max_centers: int | None) -> None:
    for name, value, words in (
        ("n_centers", n_centers, ("auto", "all")),
        ("max_centers", max_centers, (None,)),
    ):
        is_count = isinstance(value, int | np.integer) and not isinstance(value, bool) and value > 0
        if not (is_count or value in words):
            raise ValueError(
                f"{name} must be {', '.join(map(repr, words))} or a whole number above 0, but is {value!r}."
            )


def _settle_centers(
    task: Task, solver: str, n_centers: int | str, max_centers: int | None
) -> tuple[Task, str | None]:
    """The task with its centres, and what decided their number. That is None if the choice is still open."""
    source = task.source
    if task.centers is not None:
        return task, "centers"
    is_exact = solver == "exact" or (not source.is_traced and np.isinf(task.C))
    most = min(max_centers or source.size, source.size)
    if not isinstance(n_centers, str):
        count, limit = n_centers, "n_centers"
    elif n_centers == "all" or task.is_linear:
        count, limit = source.size, "all rows"
    elif is_exact or most < source.size <= FEW_ROWS:
        count, limit = most, "max_centers"
    else:
        return task, None
    return _with_centers(task, count, limit)


def _with_centers(task: Task, count: int, limit: str) -> tuple[Task, str]:
    if count >= task.source.size:
        return task._replace(is_streamed=task.is_streamed and task.is_linear), "all rows"
    return task._replace(centers=take(task.source.index, draw_fairly(task, count))), limit


def train(
    task: Task,
    solver: str,
    settings: Settings,
    optimizer: optax.GradientTransformation | None,
    n_centers: int | str,
    max_centers: int | None,
    warm_start: Callable[[Task], Solution | None],
) -> Fitted:
    """Choose the centres and fit. `warm_start` gives a starting point for a task, if it has one."""
    task, limit = _settle_centers(task, solver, n_centers, max_centers)
    n_rows = task.source.size
    if limit is None:
        all_rows = _AllRows(task, settings, optimizer, max_centers)
        # With the linear kernel on wide rows, as of text, a few centres miss most of the features.
        is_wide = type(task.source.kernel) is Linear
        is_few = is_wide or n_rows <= max(FEW_ROWS, EXACT_ROWS / all_rows.effort)
        if task.source.is_traced and not (all_rows.is_allowed and is_few):
            count = min(max_centers or n_rows, n_rows if is_wide else FEW_ROWS)
            task, limit = _with_centers(task, count, "max_centers")
        else:
            start = warm_start(task)
            return all_rows.fit(start) if all_rows.is_allowed and (start or is_few) else _grow(all_rows)
    return Fitted(task, solve(task, solver, settings, optimizer, warm_start(task)), limit)


class _AllRows(NamedTuple):
    """The alternative to growing: every row a centre, by the exact solver if that may take over."""

    task: Task
    settings: Settings
    optimizer: optax.GradientTransformation | None
    max_centers: int | None

    @property
    def is_allowed(self) -> bool:
        return not self.task.is_streamed and (self.max_centers or np.inf) >= self.task.source.size

    @property
    def effort(self) -> float:
        """What a support vector costs the exact solver, against one in the dual of a single target."""
        if self.optimizer or not has_exact_solver(self.task, self.settings):
            return np.inf
        if type(self.task.loss) in (Squared, MulticlassHinge):  # their columns share all the kernel values
            return 1
        return self.task.y.shape[1] ** 0.5 if isinstance(self.task.loss, PiecewiseQuadratic) else 3

    def fit(self, start: Solution | None) -> Fitted:
        if self.effort < np.inf:
            return Fitted(self.task, finish_exactly(self.task, self.settings, start), "all rows")
        return Fitted(self.task, solve(self.task, "sgd", self.settings, self.optimizer, start), "all rows")


def _grow(all_rows: _AllRows) -> Fitted:
    task, settings, optimizer, max_centers = all_rows
    source, n_rows = task.source, task.source.size
    most, limit = _most_centers(task, max_centers)
    held_out = _hold_out(task)
    weights = task.weights.copy()
    weights[held_out] = 0
    stage = task._replace(weights=weights)
    drawn = draw_fairly(stage, min(FIRST_CENTERS, most))
    start = None
    stages: list[tuple[Task, Solution, np.ndarray]] = []
    while True:
        stage = stage._replace(centers=source.index[drawn])
        solution = solve(stage, "sgd", settings, optimizer, start)
        if not np.isfinite(solution.objective):
            return Fitted(stage, solution, limit)
        if not stages:
            constant = solution._replace(coef=0 * solution.coef, intercept=_typical_score(stage, solution))
            stages.append((stage, solution, _judge(stage, constant, held_out)[0]))
        held_out_losses, pulls = _judge(stage, solution, held_out)
        stages.append((stage, solution, held_out_losses))
        count = min(GROWTH * len(drawn), most, int(np.count_nonzero(weights)))
        if settings.progress.is_late or _has_levelled(
            [losses for *_, losses in stages], task.weights[held_out]
        ):
            limit = "max_time" if settings.progress.is_late else "held-out loss"
            stage, solution, _ = min(stages[-2:], key=lambda found: found[2] @ task.weights[held_out])
            break
        wanted, n_support = GROWTH * len(drawn), n_rows * np.mean(pulls > 0)
        is_cheaper = n_support <= SUPPORT_PER_CENTER * wanted / all_rows.effort
        if all_rows.is_allowed and (is_cheaper or (2 * wanted >= n_rows and limit == "all rows")):
            whole = all_rows.fit(solution._replace(coef=solution.dual) if all_rows.effort < np.inf else None)
            is_worse = settings.progress.is_late and not whole.solution.objective < solution.objective
            return Fitted(stage, solution, "max_time") if is_worse else whole
        if count == len(drawn):
            break
        drawn = np.concatenate([drawn, _draw_more(stage, solution, drawn, count - len(drawn))])
        start = solution._replace(coef=pad(solution.coef, len(drawn)))
    if not settings.progress.is_late:
        stage = stage._replace(weights=task.weights)
        solution = solve(stage, "sgd", settings, optimizer, solution)
    return Fitted(stage, solution, limit)


def _most_centers(task: Task, max_centers: int | None) -> tuple[int, str]:
    budget, definite = task.source.budget, is_definite(task.source)
    most = min(max_centers or task.source.size, task.source.size)
    limit = "max_centers" if most < task.source.size else "all rows"
    while most > 64 and preconditioner_bytes(most, block_length(most, budget) if definite else None) > budget:
        most, limit = 1 << (most - 1).bit_length() - 1, "memory_budget"
    return most, limit


def _hold_out(task: Task) -> np.ndarray:
    """The last rows, and a few of each class, but never more than half of a class."""
    count = min(task.source.size // 10, MOST_HELD_OUT)
    rows, classes = draw_fairly(task, count, np.arange(task.source.size)[::-1]), task.classes
    if classes is None:
        return rows
    rows = rows[np.argsort(classes[rows], kind="stable")]
    own = classes[rows]
    return rows[np.arange(len(rows)) - np.searchsorted(own, own) < np.bincount(classes)[own] // 2]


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


def _typical_score(task: Task, solution: Solution) -> Array:
    if task.classes is not None:
        return np.zeros_like(solution.intercept)
    return np.median(_some_targets(task), axis=0)


def _some_targets(task: Task) -> np.ndarray:
    return np.asarray(task.y[np.flatnonzero(task.weights)[:1000]])


def _draw_more(task: Task, solution: Solution, drawn: np.ndarray, count: int) -> np.ndarray:
    """New centres, mostly where the model still pulls, since the exact model has its centres there."""
    pool = np.setdiff1d(np.arange(min(task.source.size, 16 * count + len(drawn))), drawn)
    pulls = task.weights[pool] * _judge(task, solution, pool)[1]
    odds = np.minimum(pulls, 3 * pulls.mean() + np.quantile(pulls, 0.99)) + (pulls.mean() or 1) / 10
    order = pool[np.argsort(np.random.default_rng(0).exponential(size=len(pool)) / odds)]
    return draw_fairly(task, count, order)


def _judge(task: Task, solution: Solution, rows: np.ndarray) -> np.ndarray:
    """Each row's loss, and below that the size of its pull."""
    some = _some_targets(task)
    dtype, found = task.source.dtype_for(solution.coef, 1e-2 * robust_spread(some, np.ones(len(some)))), []
    for part in chunks(len(rows), task.y.shape[1], 2**22):
        matrix = task.source.select(rows[part]).matrix(dtype, task.centers)
        y = pad(np.asarray(task.y[rows[part]]), bucket(matrix.n_rows))
        coef = pad(solution.coef, len(matrix.columns.index))
        found.append(on_host(_score(matrix, task.loss, y, coef, solution.intercept))[:, : matrix.n_rows])
    return np.hstack(found)


@compiled()
def _score(matrix: KernelMatrix, loss: Loss, y: Array, coef: Array, intercept: Array) -> Array:
    scores = matrix.product(coef) + intercept
    return jnp.stack([loss.per_problem(y, scores).sum(1), jnp.abs(loss.pull(y, scores)).sum(1)])
