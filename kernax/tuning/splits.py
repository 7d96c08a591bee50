"""Which rows to hold out."""

import inspect
from collections.abc import Callable
from numbers import Integral
from typing import Any

import numpy as np
from sklearn.model_selection import GroupKFold, StratifiedGroupKFold, check_cv

from kernax._runtime.arrays import ranks_within

FEWEST_OF_A_CLASS = 4

Split = tuple[np.ndarray, np.ndarray]


def make_splits(
    cv: Any, X: Any, y: np.ndarray, groups: Any, weights: np.ndarray, has_classes: bool
) -> list[Split]:
    """The user's splits. Where `cv` leaves the choice open, groups are kept whole and nothing is shuffled.

    Neighbours in a series are alike, so shuffled folds would score a model on rows that it has all but seen.
    """
    if groups is not None and (cv is None or isinstance(cv, Integral)):
        cv = (StratifiedGroupKFold if has_classes else GroupKFold)(cv or min(5, len(np.unique(groups))))
    elif cv is None:
        largest = np.unique(y, return_counts=True)[1].max() if has_classes else len(y)
        cv = int(max(min(5, largest), 2))
    splitter = check_cv(cv, y, classifier=has_classes)
    extra = (
        {"sample_weight": weights} if "sample_weight" in inspect.signature(splitter.split).parameters else {}
    )
    positions = np.arange(len(y))
    splits = [
        (positions[train], positions[held_out]) for train, held_out in splitter.split(X, y, groups, **extra)
    ]
    if splits := [split for split in splits if weights[split[0]].any() and weights[split[1]].any()]:
        return splits
    raise ValueError(
        "cv gave no split with rows of positive weight on both sides. Check cv and sample_weight."
    )


def set_judge_aside(
    splits: list[Split], can_train_on: Callable[[np.ndarray], bool]
) -> tuple[list[Split], Split | None]:
    """Splits to tune on, and one whose held-out rows are on neither side of those.

    Even as training rows they would steer the tuning, towards kernels that suit their own noise.
    """
    train, judged = splits[-1]
    for tuning, aside in (splits[:-1], judged), (splits[-1:], judged[3 * len(judged) // 4 :]):
        kept = [(np.setdiff1d(rows, aside), np.setdiff1d(held_out, aside)) for rows, held_out in tuning]
        # Too few training rows would call for other settings than the whole set does.
        kept = [split for split in kept if len(split[1]) and 3 * len(split[0]) > len(train)]
        if kept := [split for split in kept if can_train_on(split[0])]:
            return kept, (train, aside)
    return splits, None


def at_most(count: int, rows: np.ndarray, weights: np.ndarray, classes: np.ndarray | None) -> np.ndarray:
    """The rows or, if more than `count`, a random sample of those with weight that misses no class."""
    if len(rows) <= count:
        return rows
    rows = np.random.default_rng(0).permutation(rows[weights[rows] > 0])
    if classes is not None:
        rows = rows[np.argsort(ranks_within(classes[rows]) >= FEWEST_OF_A_CLASS, kind="stable")]
    return np.sort(rows[:count])
