"""A loss's Hessian in its scores, written SSᵀ, and the linear system that it makes with a kernel matrix."""

import jax.numpy as jnp

from kernax._runtime.arrays import Array
from kernax._runtime.pytree import PyTree
from kernax.matrices.matrix import KernelMatrix


class HessianRoot(PyTree):
    """S = scale·(I − vvᵀ) on each row."""

    scale: Array
    v: Array

    def project(self, x: Array) -> Array:
        return x - self.v * jnp.sum(self.v * x, axis=1, keepdims=True)

    def __call__(self, x: Array) -> Array:
        return self.scale * self.project(x)

    def transposed(self, x: Array) -> Array:
        return self.project(self.scale * x)

    def system(self, matrix: KernelMatrix, x: Array, constant: Array | None = None) -> Array:
        """(I + SᵀKS)·x, with any `constant` added to every entry of K."""
        amounts = self(x)
        values = matrix.symmetric_product(amounts)
        return x + self.transposed(values if constant is None else values + constant * amounts.sum(0))
