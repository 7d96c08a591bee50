"""Weighted samples that stand for more rows than can be kept (Duffield, Lund and Thorup, 2007)."""

import functools

import numpy as np


def priority_sample(
    importance: np.ndarray, size: int, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The positions of up to `size` rows drawn by importance, and for how many rows each one stands."""
    if len(importance) <= size:
        return np.arange(len(importance)), np.ones(len(importance))
    priorities = importance / (1 - random.random(len(importance), np.float32))
    ranked = np.argpartition(priorities, -size - 1)
    drawn, threshold = np.sort(ranked[-size:]), priorities[ranked[-size - 1]]
    return drawn, np.maximum(threshold / importance[drawn], 1)


def shares(*amounts: np.ndarray) -> np.ndarray:
    """Each row's part of the total, added up over several kinds of amount."""
    return functools.reduce(np.add, (kind / (kind.sum() or 1) for kind in amounts))
