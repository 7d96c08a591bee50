"""Kernels: immutable pytrees that map two batches of rows to their block of the Gram matrix."""

from kernax.kernels.base import Kernel, Mapped, OnColumns, Product, Scaled, Sum
from kernax.kernels.conditional import ConditionalExpectation
from kernax.kernels.euclidean import RBF, Cosine, Exponential, Linear, Matern, Polynomial, Sigmoid
from kernax.kernels.featurewise import AdditiveChi2, BSpline, Chi2, Laplacian
from kernax.kernels.mahalanobis import Mahalanobis, Warp

__all__ = [
    "RBF",
    "AdditiveChi2",
    "BSpline",
    "Chi2",
    "ConditionalExpectation",
    "Cosine",
    "Exponential",
    "Kernel",
    "Laplacian",
    "Linear",
    "Mahalanobis",
    "Mapped",
    "Matern",
    "OnColumns",
    "Polynomial",
    "Product",
    "Scaled",
    "Sigmoid",
    "Sum",
    "Warp",
]
