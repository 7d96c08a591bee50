"""The three ways in which the solver holds a function: by features, by centres or by all the rows."""

from typing import ClassVar

import jax.numpy as jnp

from kernax._arrays import Array, count_rows, take
from kernax._pytree import PyTree, static
from kernax.matrices.matrix import KernelMatrix
from kernax.solvers.factor import apply, apply_transpose
from kernax.solvers.nystrom import whiten_centers
from kernax.solvers.sgd.preconditioners import Preconditioner, Sampled, Spectral


class Basis(PyTree):
    """A function is `weights`, and its values on some rows are `block(rows) @ coefficients(weights)`."""

    matrix: KernelMatrix

    norm_needs_values: ClassVar[bool] = False

    @property
    def size(self) -> int:
        return count_rows(self.matrix.Z)

    def block(self, rows: Array) -> Array:
        return self.matrix.strip(rows)

    def coefficients(self, weights: Array) -> Array:
        return weights

    def weights(self, coef: Array, cost: Array, fit_intercept: Array) -> Array:
        """The reverse of `coefficients`, for a warm start."""
        return coef

    def combine(self, block: Array, rows: Array, amounts: Array) -> Array:
        """The weights of Σ_i amounts_i·k(x_i, ·), projected on this basis."""
        return apply_transpose(block, amounts)

    def squared_norm(self, weights: Array, values: Array) -> Array:
        """‖f‖² for each column, given f's values on all the rows."""
        return jnp.sum(weights**2, axis=0)

    def blur(self, weights: Array) -> Array:
        """For each column, what jitter has added to ½‖f‖²."""
        return jnp.zeros_like(weights[0])

    def precondition(self, stiffness: Array, fit_intercept: Array) -> Preconditioner:
        raise NotImplementedError


class Features(Basis):
    """The linear kernel: one weight for each column of X."""

    @property
    def size(self) -> int:
        return self.matrix.X.shape[1]

    def block(self, rows: Array) -> Array:
        return take(self.matrix.X, rows).astype(self.matrix.dtype)

    def precondition(self, stiffness: Array, fit_intercept: Array) -> Preconditioner:
        sample_size = max(4 * self.size, 18432)
        return Sampled.build(
            lambda rows: self.block(rows).T, self.coefficients, stiffness, fit_intercept, sample_size
        )


class Centers(Basis):
    """Nyström's features W·k(Z, x), in which the penalty is the plain ‖weights‖²."""

    whitener: Array
    jitter: Array

    @classmethod
    def of(cls, matrix: KernelMatrix, dtype: jnp.dtype, definite: bool) -> "Centers":
        return cls(matrix, *whiten_centers(matrix, dtype, definite))

    def coefficients(self, weights: Array) -> Array:
        return apply_transpose(self.whitener, weights)

    def weights(self, coef: Array, cost: Array, fit_intercept: Array) -> Array:
        return apply(self.whitener, self.matrix.between_columns().product(coef) + self.jitter * coef)

    def combine(self, block: Array, rows: Array, amounts: Array) -> Array:
        return apply(self.whitener, apply_transpose(block, amounts))

    def blur(self, weights: Array) -> Array:
        return jnp.sum(self.jitter * self.coefficients(weights) ** 2, axis=0) / 2

    def precondition(self, stiffness: Array, fit_intercept: Array) -> Preconditioner:
        def features_of(rows: Array) -> Array:
            return self.whitener @ self.block(rows).T

        # A larger sample saves epochs, which are worth more the more rows there are.
        sample_size = max(min(len(stiffness) // 48, 4 * self.size), 2 * self.size, 4608)
        n_centers = min(self.size, len(stiffness))
        return Sampled.build(features_of, self.coefficients, stiffness, fit_intercept, sample_size, n_centers)


class AllRows(Basis):
    """One coefficient for each row, which by the representer theorem loses nothing."""

    rank: int = static()

    norm_needs_values: ClassVar[bool] = True

    def weights(self, coef: Array, cost: Array, fit_intercept: Array) -> Array:
        # Steps keep the weights on rows that have a cost and, with an intercept, keep their sum.
        coef *= cost > 0
        return coef - fit_intercept * cost / cost.sum() * coef.sum(0)

    def combine(self, block: Array, rows: Array, amounts: Array) -> Array:
        return jnp.zeros((self.size, amounts.shape[1]), amounts.dtype).at[rows].add(amounts)

    def squared_norm(self, weights: Array, values: Array) -> Array:
        return jnp.sum(weights * values, axis=0)

    def precondition(self, stiffness: Array, fit_intercept: Array) -> Preconditioner:
        return Spectral.build(self.matrix, stiffness, fit_intercept, self.rank)
