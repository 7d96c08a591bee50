"""What scikit-learn's five support vector machines share."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np
from scipy import sparse

from kernax._runtime.arrays import Array
from kernax._runtime.machine import MEGABYTE
from kernax._runtime.progress import Progress
from kernax.estimators._sklearn import Interval, check_sample_weight, num_samples
from kernax.estimators.base import KernelEstimator, Stoppable, select_rows
from kernax.estimators.endings import check_ending
from kernax.estimators.frames import as_attribute
from kernax.estimators.parameters import POSITIVE, parameter, with_parameters
from kernax.kernels import Linear
from kernax.matrices.stored import Columns
from kernax.model import Model
from kernax.solvers.driver import Solution
from kernax.solvers.dual.batch import Outcome
from kernax.solvers.dual.risk import InseparableError
from kernax.training.plan import Plan
from kernax.training.repeats import Distinct
from kernax.training.result import Expansion, Fit
from kernax.training.task import Options, Task


@with_parameters
class SupportVectorMachine(Stoppable, KernelEstimator):
    degree: int = parameter(Interval(Integral, 0, None, closed="left"), default=3)
    tol: float = parameter(POSITIVE, default=1e-3)
    shrinking: bool = parameter("boolean", default=True)
    cache_size: float | None = parameter(POSITIVE, None, default=None)
    max_iter: int = parameter(Interval(Integral, -1, None, closed="left"), default=-1)
    warm_start: bool = parameter("boolean", default=False)
    verbose: bool | None = parameter(default=False)

    @property
    def _cost(self) -> float:
        """The bound on the coefficient of a row of weight 1."""
        return 1.0

    @property
    def _score_shape(self) -> tuple[int, ...]:
        return () if len(self.intercept_) == 1 else (len(self.intercept_),)

    @property
    def _options(self) -> Options:
        return Options(
            tol=self.tol,
            max_iter=None if self.max_iter == -1 else self.max_iter,
            cache_bytes=np.inf if self.cache_size is None else self.cache_size * MEGABYTE,
            shrinking=self.shrinking,
        )

    def _read_weights(self, sample_weight: Any, X: Any, y: np.ndarray) -> np.ndarray:
        """As in scikit-learn's SVMs, a negative weight drops its row."""
        if sample_weight is not None:
            sample_weight = np.maximum(check_sample_weight(sample_weight, y, dtype=np.float64), 0)
        return super()._read_weights(sample_weight, X, y)

    def _previous(self, distinct: Distinct, n_columns: int) -> np.ndarray | None:
        """For a warm start, the last coefficients on the distinct rows, if they have this fit's shape."""
        if not (self.warm_start and hasattr(self, "support_")):
            return None
        if (self.shape_fit_[0], self._support_coef.shape[1]) != (distinct.n_rows, n_columns):
            return None
        return distinct.gather(self.support_, self._support_coef)

    def _report(
        self,
        task: Task,
        plan: Plan,
        coef: np.ndarray,
        intercept: np.ndarray,
        outcomes: Sequence[Outcome],
        progress: Progress,
    ) -> None:
        """Record how the fit ended."""
        if any(outcome.is_inseparable for outcome in outcomes):
            raise InseparableError
        gaps, noise, n_iter = np.array(
            [(outcome.gap, outcome.noise, outcome.n_iter) for outcome in outcomes]
        ).T
        gaps, n_iter, objection = np.maximum(gaps, noise), n_iter.astype(np.int32), self._objection(outcomes)
        solution = Solution(coef, intercept, None, gaps, n_iter, gaps <= self.tol, noise > self.tol)
        check_ending(self, Fit(task, plan, solution), progress.stopped_by, objection)
        self.plan_, self.intercept_, self.gap_ = plan, intercept, float(gaps.max())
        self.converged_ = bool(solution.converged.all()) and not objection
        self.n_iter_: Any = n_iter
        self.fit_status_ = int(not self.converged_)

    def _objection(self, outcomes: Sequence[Outcome]) -> str | None:
        """Why the model is not to be trusted, whatever its gap."""
        return None

    def _keep_support(self, task: Task, coef: np.ndarray, bound: Array, groups: np.ndarray) -> None:
        """Set the model and its attributes. Rows of `coef` are distinct rows, sorted by their `groups`."""
        X, distinct, n_groups = task.pool, task.order, groups[-1] + 1
        assert isinstance(distinct, Distinct)
        kept = np.flatnonzero(coef.any(axis=1))
        sizes = np.bincount(groups[kept], minlength=n_groups)
        if n_groups == 2:  # one sum of mixed signs keeps more digits than two that cancel
            kept, sizes = np.random.default_rng(0).permutation(kept), sizes.sum(keepdims=True)
        # LIBSVM's own answer is only good to about tol, so predictions need be no better.
        self._keep_expansion(
            Expansion(coef[kept], distinct.index[kept], None), X, task.source, self.tol, sizes
        )

        filled = distinct.fill(coef, bound)
        support = np.flatnonzero(filled.any(axis=1))
        own_groups = groups[distinct.group[support]]
        support = support[np.argsort(own_groups, kind="stable")].astype(np.int32)
        vectors = select_rows(X, support).astype(np.float64, copy=False) if self._has_feature_rows else None
        self._publish(
            support, vectors, filled[support], np.bincount(own_groups, minlength=n_groups), task.source.shift
        )
        self.shape_fit_: tuple[int, ...] = getattr(X, "shape", (num_samples(X),))

    def _adopt(self, model: Model, n_features: int | None) -> None:
        """Become the fitted SVM whose support vectors are the centres of `model`."""
        is_precomputed = isinstance(model.kernel, Columns)
        self.kernel_ = "precomputed" if is_precomputed else model.kernel
        self.intercept_ = np.ravel(model.intercept)
        self._set_model(model.centers, model.columns, "float64", model.class_sizes)
        self._center_index = model.centers if is_precomputed else np.arange(len(model.coef), dtype=np.int32)
        self.n_features_in_ = n_features or model.centers.shape[1]
        self.shape_fit_ = (0, self.n_features_in_)
        counts = np.array(model.class_sizes or [len(model.coef)])
        self._publish(self._center_index, None if is_precomputed else model.centers, model.columns, counts)

    def _publish(
        self,
        support: np.ndarray,
        vectors: Any,
        coef: np.ndarray,
        counts: np.ndarray,
        origin: Array | None = None,
    ) -> None:
        """Set the attributes that describe the model. A linear one may have been fitted about an `origin`."""
        self.support_, self.n_support_ = support, counts.astype(np.int32)
        self.support_vectors_ = np.empty((0, 0)) if vectors is None else as_attribute(vectors)
        self._support_coef, self.dual_coef_ = coef, self._like_support_vectors(coef.T)
        if type(self.kernel_) is Linear:
            weights = self.model_.weight_vectors
            self.intercept_ = self.intercept_ if origin is None else self.intercept_ - origin @ weights
            linear = Expansion.of_weights(weights)
            self._set_model(linear.weight_vectors, linear.coef)

    def _like_support_vectors(self, values: np.ndarray) -> Any:
        """A copy that is sparse if they are, and then of their class."""
        vectors = self.support_vectors_
        return type(vectors)(values) if sparse.issparse(vectors) else np.array(values)

    @property
    def _gamma(self) -> float:
        """scikit-learn's name for the γ in use, which is private but much read."""
        return getattr(self.kernel_, "gamma", 0.0)

    @property
    def coef_(self) -> Any:
        """With the linear kernel, the weight of each feature: one read-only row for each problem."""
        weights = self._linear_coef()
        coef = self._like_support_vectors(weights)
        (coef.data if sparse.issparse(coef) else coef).flags.writeable = False
        return coef
