"""The three ways in which a solver holds a function: by features, by centres or by all the rows."""

from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax

from kernax._runtime.arrays import Array, Rows, count_rows, fixed_noise, pad, ratio, take
from kernax._runtime.compiling import compiled
from kernax._runtime.pytree import PyTree, static
from kernax.bases.nystrom import Whitening, whiten_centers
from kernax.bases.preconditioners import Moments, Preconditioner, Sampled, Spectral, importance_sample
from kernax.linalg.factor import Arrowhead
from kernax.linalg.triangular import lower_times
from kernax.matrices.matrix import KernelMatrix, Selection, split
from kernax.matrices.stored import Columns


class Basis(PyTree):
    """A function is `weights`, and its values are `matrix` times `coefficients(weights)`."""

    matrix: KernelMatrix

    norm_needs_values: ClassVar[bool] = False

    @property
    def size(self) -> int:
        return count_rows(self.matrix.Z)

    @property
    def factor_width(self) -> int:
        """The side of the dense factors that every step reads."""
        return 0

    def coefficients(self, weights: Array) -> Array:
        return weights

    def weights(self, coef: Array, cost: Array, fit_intercept: Array) -> Array:
        """The reverse of `coefficients`, for a warm start."""
        return coef

    def project(self, sums: Array) -> Array:
        """The transpose of `coefficients`."""
        return sums

    def round_trip(
        self, rows: Array, V: Array, respond: Callable[[Array, Any], tuple[Array, Any]], per_row: Any
    ) -> tuple[Array, Array, Any]:
        """The matrix's `round_trip`: the weights of Σ_i amounts_i·k(x_i, ·), the amounts, and the notes."""

        def keeping_amounts(values: Array, own: Any) -> tuple[Array, Any]:
            amounts, notes = respond(values, own)
            return amounts, (amounts, notes)

        sums, (amounts, notes) = self.matrix.round_trip(rows, V, keeping_amounts, per_row)
        return self.project(sums), amounts, notes

    def overlap(self, weights: Array) -> Array:
        """The gradient of ½‖f‖², less `weights`. It is zero if the basis is orthonormal."""
        return jnp.zeros_like(weights)

    def follow_overlap(self, last: Array, weights: Array) -> Array:
        """The overlap for the next run of steps. It costs centres², so they share one."""
        return last

    def squared_norm(self, weights: Array, values: Array) -> Array:
        """‖f‖² for each column, apart from the `overlap`, given f's values on all the rows."""
        return jnp.sum(weights**2, axis=0)

    def jitter_penalty(self, weights: Array) -> Array:
        """For each column, what jitter has added to ½‖f‖²."""
        return jnp.zeros_like(weights[0])

    def avoidable_jitter_penalty(self, weights: Array) -> Array:
        """For each column, how much lower the optimum may be in float64, whose jitter is the least there is.

        It is lower by at least the jitter_penalty, and three times that covered every trial.
        """
        return 3 * self.jitter_penalty(weights) * (self.matrix.dtype != jnp.float64)

    def penalty(self, weights: Array, values: Array | None = None) -> tuple[Array, Array]:
        """½‖f‖² for each column, and the `overlap`. `values` is for a basis whose norm needs them."""
        overlap = self.overlap(weights)
        twice = self.squared_norm(weights, values) + jnp.sum(weights * overlap, axis=0)
        return twice / 2 - self.jitter_penalty(weights), overlap

    def precondition(
        self, stiffness: Array, fit_intercept: Array, odds: Array | None = None
    ) -> Preconditioner:
        """A basis that samples the rows draws them by `odds`, or else by stiffness."""
        raise NotImplementedError


class Features(Basis):
    """The linear kernel: one weight for each column of X."""

    @classmethod
    def of(cls, matrix: KernelMatrix) -> "Features":
        columns = jnp.arange(matrix.X.shape[1], dtype=jnp.int32)
        return cls(matrix.replace(kernel=Columns(), Z=columns, n_columns=len(columns)))

    def precondition(
        self, stiffness: Array, fit_intercept: Array, odds: Array | None = None
    ) -> Preconditioner:
        sample, stands_for = importance_sample(stiffness, max(4 * self.size, 18432), odds)
        root, mean = Moments.of(self.matrix.strip(sample).T, stands_for).inverse_root(fit_intercept)
        return Sampled.of(Arrowhead(root), mean, self.coefficients)


class Centers(Basis):
    """Nyström's features W·k(Z, x), in which the penalty is ‖weights‖², or near it if W is in blocks."""

    whitening: Whitening
    is_triangular: bool = static()
    """Whether W is lower-triangular, as it is if K_zz is definite."""
    top_eigenvalue: Array = 1.0
    """The largest ratio of ‖f‖² to ‖weights‖²."""

    @classmethod
    def of(cls, matrix: KernelMatrix, dtype: jnp.dtype, definite: bool, block: int | None) -> "Centers":
        basis = cls(matrix, whiten_centers(matrix, dtype, definite, block), definite)
        return basis.replace(top_eigenvalue=basis._measure_top_eigenvalue()) if block else basis

    @property
    def factor_width(self) -> int:
        return len(self.whitening.whitener.corner)

    @compiled()
    def _measure_top_eigenvalue(self) -> Array:
        def power_step(_: int, weights: Array) -> Array:
            return self._penalty_gradient(self.coefficients(weights / jnp.linalg.norm(weights)))

        start = fixed_noise(self.size, 1).astype(self.whitening.jitter.dtype)
        return jnp.maximum(jnp.linalg.norm(lax.fori_loop(0, 5, power_step, start)), 1)

    def coefficients(self, weights: Array) -> Array:
        return self.whitening.whitener.transposed(weights)

    def project(self, sums: Array) -> Array:
        return self.whitening.whitener(sums)

    def _penalty_gradient(self, coef: Array) -> Array:
        return self.project(self.matrix.between_columns().product(coef) + self.whitening.jitter * coef)

    def weights(self, coef: Array, cost: Array, fit_intercept: Array) -> Array:
        whitener = self.whitening.whitener
        return (
            self._penalty_gradient(coef) if whitener.block_rows is None else whitener.solve_transposed(coef)
        )

    def overlap(self, weights: Array) -> Array:
        if self.whitening.whitener.block_rows is None:
            return super().overlap(weights)
        return self._penalty_gradient(self.coefficients(weights)) - weights

    def follow_overlap(self, last: Array, weights: Array) -> Array:
        # Steps would overshoot if the overlap caught up at once.
        return last + (self.overlap(weights) - last) * jnp.minimum(1.5 / self.top_eigenvalue, 1)

    def jitter_penalty(self, weights: Array) -> Array:
        return jnp.sum(self.whitening.jitter * self.coefficients(weights) ** 2, axis=0) / 2

    def precondition(
        self, stiffness: Array, fit_intercept: Array, odds: Array | None = None
    ) -> Preconditioner:
        matrix, (corner, block_rows) = self.matrix, self.whitening.whitener
        # A sample misses some centres' neighbourhoods altogether, so the centres fill those in.
        # At full weight they would stiffen too much.
        filler = stiffness.sum() / matrix.n_columns / 5

        def factor(places: Array, whitener: Array, sample: Array, stands_for: Array) -> tuple[Array, Array]:
            centers = take(matrix.Z, matrix.columns.index[places])
            rows = jax.tree.map(lambda *parts: jnp.concatenate(parts), matrix.fetch(sample), centers)
            stands_for = jnp.concatenate([stands_for, filler * (places < matrix.n_columns)])
            return self._moments(rows, stands_for, centers, whitener).inverse_root(fit_intercept)

        # A larger sample saves epochs, which are worth more the more rows there are.
        shared, width = jnp.arange(len(corner)), len(corner)
        sample_size = max(min(len(stiffness) // 48, 4 * width), 2 * width, 4608)
        root, mean = factor(shared, corner, *importance_sample(stiffness, sample_size, odds))
        if block_rows is None:
            return Sampled.of(Arrowhead(root), mean, self.coefficients)
        pool, pool_stiffness = importance_sample(stiffness, 4 * self.size, odds)

        def factor_block(number_and_row: tuple[Array, Array]) -> tuple[Array, Array]:
            number, block_row = number_and_row
            own = (number + 1) * width + shared
            columns = Selection(matrix.columns.index[own], width)
            ones = jnp.ones((width, 1), stiffness.dtype)
            nearness = jnp.abs(matrix.product(ones, Selection(pool, len(pool)), columns)[:, 0])
            # Most of the sample comes from near the block, and the rest pins down the shared features.
            bias = 0.25 + ratio(nearness, jnp.average(nearness, weights=pool_stiffness))
            drawn, stands_for = importance_sample(pool_stiffness, 6 * width, pool_stiffness * bias)
            whitener = jnp.vstack([jnp.pad(corner, ((0, 0), (0, width))), block_row])
            root, mean = factor(jnp.concatenate([shared, own]), whitener, pool[drawn], stands_for)
            return root[-width:], mean[-width:]

        roots, means = lax.map(factor_block, (jnp.arange(len(block_rows)), block_rows))
        return Sampled.of(Arrowhead(root, roots), jnp.vstack([mean, means.reshape(-1, 1)]), self.coefficients)

    def _moments(self, rows: Rows, stiffness: Array, centers: Rows, whitener: Array) -> Moments:
        """Those of the rows' features, which are formed a run of rows at a time."""
        multiply = lower_times if self.is_triangular else jnp.matmul
        n_runs = -(-len(stiffness) * len(whitener) // self.matrix.hardware.sizes.feature_entries)
        length = -(-len(stiffness) // n_runs)
        # Padding repeats the last row, with no stiffness.
        rows = take(rows, jnp.minimum(jnp.arange(n_runs * length), len(stiffness) - 1))
        runs = split((rows, pad(stiffness, n_runs * length)), length)

        def of_run(number: Array) -> Moments:
            own, own_stiffness = jax.tree.map(lambda leaf: leaf[number], runs)
            return Moments.of(multiply(whitener, self.matrix.evaluate(own, centers).T), own_stiffness)

        if n_runs == 1:
            return of_run(0)
        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(of_run, 0))
        return lax.fori_loop(0, n_runs, lambda i, total: jax.tree.map(jnp.add, total, of_run(i)), zeros)


class AllRows(Basis):
    """One coefficient for each row, which by the representer theorem loses nothing."""

    rank: int = static()

    norm_needs_values: ClassVar[bool] = True

    def weights(self, coef: Array, cost: Array, fit_intercept: Array) -> Array:
        # Steps keep the weights on rows that have a cost and, with an intercept, keep their sum.
        coef *= cost > 0
        return coef - fit_intercept * cost / cost.sum() * coef.sum(0)

    def round_trip(
        self, rows: Array, V: Array, respond: Callable[[Array, Any], tuple[Array, Any]], per_row: Any
    ) -> tuple[Array, Array, Any]:
        _, amounts, notes = super().round_trip(rows, V, respond, per_row)
        return jnp.zeros((self.size, amounts.shape[1]), amounts.dtype).at[rows].add(amounts), amounts, notes

    def squared_norm(self, weights: Array, values: Array) -> Array:
        return jnp.sum(weights * values, axis=0)

    def precondition(
        self, stiffness: Array, fit_intercept: Array, odds: Array | None = None
    ) -> Preconditioner:
        return Spectral.build(self.matrix, stiffness, fit_intercept, self.rank)
