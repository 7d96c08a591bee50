"""Losses: immutable pytrees that score a prediction f against a target y."""

from kernax.losses.base import DualForm, JointLoss, Loss, PiecewiseQuadratic
from kernax.losses.classification import (
    Hinge,
    HuberizedHinge,
    Logistic,
    MulticlassHinge,
    Softmax,
    SquaredHinge,
)
from kernax.losses.regression import Absolute, EpsilonInsensitive, Huber, Quantile, Squared

__all__ = [
    "Absolute",
    "DualForm",
    "EpsilonInsensitive",
    "Hinge",
    "Huber",
    "HuberizedHinge",
    "JointLoss",
    "Logistic",
    "Loss",
    "MulticlassHinge",
    "PiecewiseQuadratic",
    "Quantile",
    "Softmax",
    "Squared",
    "SquaredHinge",
]
