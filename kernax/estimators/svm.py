"""What scikit-learn's five support vector machines share."""

import dataclasses
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any, ClassVar

import numpy as np
from scipy import sparse
from sklearn.utils._param_validation import Interval
from sklearn.utils.validation import _check_sample_weight, _num_samples, check_is_fitted

from kernax._runtime.arrays import Array
from kernax._runtime.machine import MEGABYTE
from kernax.estimators.base import KernelEstimator, select_rows
from kernax.estimators.frames import as_attribute
from kernax.estimators.protocol import POSITIVE
from kernax.estimators.repeats import Distinct
from kernax.kernels import Linear
from kernax.matrices.source import Source
from kernax.solvers.driver import Progress, Solution
from kernax.solvers.dual.batch import Outcome
from kernax.solvers.dual.solver import DualSolver, Options
from kernax.solvers.exact import InseparableError

COST: Any = Interval(Real, 0, None, closed="right")
FRACTION: Any = Interval(Real, 0, 1, closed="right")


class SupportVectorMachine(KernelEstimator):
    _parameter_constraints: ClassVar[dict[str, list]] = {
        **KernelEstimator._parameter_constraints,
        "degree": [Interval(Integral, 0, None, closed="left")],
        "tol": [POSITIVE],
        "shrinking": ["boolean"],
        "cache_size": [POSITIVE, None],
        "max_iter": [Interval(Integral, -1, None, closed="left")],
        "warm_start": ["boolean"],
    }
    C: float
    nu: float
    epsilon: float
    tol: float
    shrinking: bool
    cache_size: float | None
    max_iter: int
    warm_start: bool

    def _read_weights(self, sample_weight: Any, X: Any, y: np.ndarray) -> np.ndarray:
        """As in scikit-learn's SVMs, a negative weight drops its row."""
        weights = _check_sample_weight(sample_weight, y, dtype=np.float64)
        return super()._read_weights(np.maximum(weights, 0), X, y)

    def _solver(self, source: Source, progress: Progress, hard_margin: bool = False) -> DualSolver:
        cache_bytes = np.inf if self.cache_size is None else self.cache_size * MEGABYTE
        max_iter = None if self.max_iter == -1 else self.max_iter
        return DualSolver(
            source, self.tol, Options(progress, max_iter, cache_bytes, self.shrinking, hard_margin)
        )

    def _centred(self, source: Source) -> Source:
        """Where the coefficients add up to zero, shifting X changes only a linear model's intercept."""
        is_linear = type(source.kernel) is Linear
        return dataclasses.replace(source, shift=source.middle) if is_linear else source

    def _previous(self, distinct: Distinct, n_columns: int) -> np.ndarray | None:
        """For a warm start, the last coefficients on the distinct rows, if they have this fit's shape."""
        if not (self.warm_start and hasattr(self, "support_")):
            return None
        if (self.shape_fit_[0], self._support_coef.shape[1]) != (len(distinct.group), n_columns):
            return None
        return distinct.gather(self.support_, self._support_coef)

    def _keep(
        self,
        source: Source,
        X: Any,
        distinct: Distinct,
        coef: np.ndarray,
        bound: Array,
        intercept: np.ndarray,
        outcomes: Sequence[Outcome],
        groups: np.ndarray,
    ) -> None:
        """Set the fitted attributes. Rows of `coef` are distinct rows, sorted by their `groups`."""
        if any(outcome.is_inseparable for outcome in outcomes):
            raise InseparableError
        gap, n_iter = np.array([(outcome.worst_gap, outcome.n_iter) for outcome in outcomes]).T
        self._report(
            source,
            Solution(coef, intercept, gap, gap, n_iter.astype(int), gap <= self.tol, False),
            self._objection(outcomes),
        )
        n_groups, kept = groups[-1] + 1, np.flatnonzero(coef.any(axis=1))
        sizes = np.bincount(groups[kept], minlength=n_groups)
        if n_groups == 2:  # one sum of mixed signs keeps more digits than two that cancel
            kept, sizes = np.random.default_rng(0).permutation(kept), sizes.sum(keepdims=True)
        # LIBSVM's own answer is only good to about tol, so predictions need be no better.
        self._keep_expansion(source, X, distinct.index[kept], coef[kept], self.tol / 1e-3, sizes)

        filled = distinct.fill(coef, bound)
        support = np.flatnonzero(filled.any(axis=1))
        own_groups = groups[distinct.group[support]]
        support = support[np.argsort(own_groups, kind="stable")].astype(np.int32)
        vectors = (
            select_rows(X, support).astype(np.float64, copy=False)
            if self._has_feature_rows
            else np.empty((0, 0))
        )
        self._publish(
            support, vectors, filled[support], np.bincount(own_groups, minlength=n_groups), intercept
        )
        if source.shift is not None:
            self.intercept_ = intercept - self._expansion.centers @ source.shift
        self.fit_status_ = int(not self.converged_)
        self.shape_fit_: tuple[int, ...] = getattr(X, "shape", (_num_samples(X),))
        self.n_iter_: Any = n_iter.astype(np.int32)

    def _objection(self, outcomes: Sequence[Outcome]) -> str | None:
        """Why the model is not to be trusted, whatever its gap."""
        return None

    def _publish(
        self, support: np.ndarray, vectors: Any, coef: np.ndarray, counts: np.ndarray, intercept: np.ndarray
    ) -> None:
        """Set the attributes that describe the model, once there is an expansion."""
        self.support_, self.n_support_ = support, counts.astype(np.int32)
        self.support_vectors_ = as_attribute(vectors)
        self._support_coef, self.intercept_ = coef, intercept
        self.dual_coef_ = self._like_support_vectors(coef.T)
        if type(self.kernel_) is Linear:
            self._keep_weight_vectors(self._combine(self._expansion.weight_vectors), self._expansion.budget)

    def _like_support_vectors(self, values: np.ndarray) -> Any:
        """A copy that is sparse if they are, and then of their class."""
        vectors = self.support_vectors_
        return type(vectors)(values) if sparse.issparse(vectors) else np.array(values)

    def _combine(self, sums: np.ndarray) -> np.ndarray:
        """From the expansion's rows × groups × columns to one column for each problem."""
        return sums[:, 0]

    @property
    def _gamma(self) -> float:
        """scikit-learn's name for the γ in use, which is private but much read."""
        return getattr(self.kernel_, "gamma", 0.0)

    @property
    def coef_(self) -> Any:
        """With the linear kernel, the weight of each feature: one read-only row for each problem."""
        check_is_fitted(self)
        if type(self.kernel_) is not Linear:
            raise AttributeError("coef_ is only available when using a linear kernel")
        coef = self._like_support_vectors(self._expansion.centers)
        (coef.data if sparse.issparse(coef) else coef).flags.writeable = False
        return coef
