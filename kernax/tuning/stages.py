"""The stages of a search: the shared settings, then a richer kernel, then the scoring of the finalists."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from kernax._runtime.progress import Progress
from kernax.estimators.svc import SVC
from kernax.kernels import Mahalanobis
from kernax.losses import Squared
from kernax.tuning import descent
from kernax.tuning.rows import SearchRows
from kernax.tuning.settings import Point, Space
from kernax.tuning.splits import Split, set_judge_aside
from kernax.tuning.validation import Fold, LeaveOneOut, PairwiseFold

# Adam moves each logarithm by up to about this much in a step, while γ is shared and then for each feature.
SHARED_RATE, FEATURE_RATE = 0.5, 0.3
# No trial has more rows than this on either side, so a search takes no longer on a larger set.
MOST_ROWS = 9216
# A learned metric seldom loses on more than a few rows, so its rival and its judge get fewer.
RIVAL_ROWS, JUDGED_ROWS = 1152, 3456
# The factor between the values of C that are compared.
C_RATIO = 4


class Stages:
    def __init__(
        self, rows: SearchRows, splits: list[Split], has_closed_form: bool, progress: Progress
    ) -> None:
        self.rows, self.splits, self.has_closed_form, self.progress = rows, splits, has_closed_form, progress
        self.history: list[dict[str, Any]] = []

    def _capped(self, split: Split, most: int) -> Split:
        train, held_out = self.rows.capped(split, most)
        # In closed form, each held-out row is one of the training rows.
        return train, split[1][np.isin(split[1], train)] if self.has_closed_form else held_out

    def fold(self, space: Space, split: Split, most: int = MOST_ROWS) -> Fold:
        train, held_out = self._capped(split, most)
        if self.has_closed_form:
            return LeaveOneOut(space, self.rows.batches(train)[0], np.searchsorted(train, held_out))
        kind = PairwiseFold if isinstance(self.rows.last, SVC) and space.n_classes > 2 else Fold
        return kind(space, *self.rows.batches(train, held_out))

    def tune(self, space: Space, per_feature: bool | str, n_steps: int) -> tuple[Space, list[Point]]:
        """The tuned point and then, if it must compete too, the start."""
        has_metric = bool(per_feature) and type(space.kernel) is Mahalanobis
        has_stages = has_metric or bool(per_feature and space.start()["offsets"])
        is_judged = has_stages and per_feature == "auto"
        tuning, judge = (
            set_judge_aside(self.splits, self.rows.can_train_on) if is_judged else (self.splits, None)
        )
        folds = [self.fold(space, split) for split in tuning]
        first_folds = [self.fold(space, split, RIVAL_ROWS) for split in tuning] if has_metric else folds
        descend: Callable[..., Point] = functools.partial(
            descent.descend, space, progress=self.progress, history=self.history
        )

        some = first_folds[0].train.X[:2]
        start = _best_on(
            first_folds[0], [space.valid_part(own, space.start(), some) for own in space.candidates()]
        )
        n_shared = n_steps // 4 if has_stages else n_steps
        point = shared = start
        if judge or not has_metric:
            point = shared = descend(first_folds, start, n_shared, SHARED_RATE, per_feature=False)
        if has_metric:
            richer, point = self._learn_metric(space, tuning, n_steps)
            if not judge or self._metric_wins(judge, (richer, point), (space, shared)):
                return richer, [point]
        elif has_stages:
            point = descend(folds, point, n_steps - n_shared, FEATURE_RATE, per_feature=True)
        if judge and (has_metric or not _gammas_win(self.fold(space, judge), point, shared)):
            point = descend(folds, shared, n_shared, SHARED_RATE / 2, per_feature=False)
        # With an indefinite kernel the held-out loss has poles, so a descent can end worse than it began.
        return space, [point] if space.kernel.positive_definite else [point, start]

    def _metric_wins(self, judge: Split, *rivals: tuple[Space, Point]) -> bool:
        losses = (self.fold(space, judge, JUDGED_ROWS).losses(point) for space, point in rivals)
        return descent.is_clear_gain(*losses)

    def _learn_metric(self, space: Space, tuning: list[Split], n_steps: int) -> tuple[Space, Point]:
        # A batch cannot be left out of itself, so leaving one out becomes five folds.
        splits = _in_folds(tuning[0][1]) if self.has_closed_form else tuning
        folds = [Fold(space, *self.rows.batches(*self.rows.capped(split, MOST_ROWS))) for split in splits]
        richer, point = descent.learn_metric(space, folds, n_steps, self.progress, self.history)
        if type(space.loss) is Squared:
            return richer, point
        return richer, _best_on(
            self.fold(richer, tuning[0], JUDGED_ROWS), [point, *neighbours(richer, point)]
        )

    def score(self, space: Space, finalists: list[Point], scoring: Any) -> np.ndarray:
        """A finalists × splits array."""
        rows, scores = self.rows, []
        for split in self.splits:
            weights = rows.weights[self._capped(split, MOST_ROWS)[1]] if np.ptp(rows.weights) else None
            fold = self.fold(space, split)
            scores.append([fold.score(point, scoring, weights, rows.classes) for point in finalists])
        return np.transpose(scores)


def neighbours(space: Space, point: Point) -> list[Point]:
    """The point with more regularisation, and with less if it may have less."""
    others = (space.bounded(point | {"C": point["C"] + sign * np.log(C_RATIO)}) for sign in (-1, 1))
    return [other for other in others if other["C"] != point["C"]]


def _best_on(fold: Fold, points: list[Point]) -> Point:
    return min(points, key=lambda point: np.nan_to_num(fold.losses(point).sum(), nan=np.inf))


def _gammas_win(judge: Fold, point: Point, shared: Point) -> bool:
    """`point` has had longer to tune C too, so it must also beat itself with its γ averaged."""
    own = judge.losses(point)
    return all(descent.is_clear_gain(own, judge.losses(rival)) for rival in (shared, descent.averaged(point)))


def _in_folds(rows: np.ndarray) -> list[Split]:
    return [(np.setdiff1d(rows, part), part) for part in np.array_split(rows, min(5, len(rows)))]
