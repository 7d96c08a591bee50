"""Dense rows with their targets and weights."""

from typing import NamedTuple

import numpy as np

from kernax._runtime.arrays import Array, pad


class Sample(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    """Values, or class numbers."""
    weights: np.ndarray

    def select(self, index: Array) -> "Sample":
        return Sample(self.X[index], self.y[index], self.weights[index])

    def padded(self, length: int) -> "Sample":
        """With more rows of no weight, so that problems of about one size share their programs."""
        return self.select(np.resize(np.arange(len(self.y)), length))._replace(
            weights=pad(self.weights, length)
        )

    def joined(self, other: "Sample") -> "Sample":
        return Sample(*map(np.concatenate, zip(self, other, strict=True)))
