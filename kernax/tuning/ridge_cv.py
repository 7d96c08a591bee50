"""Kernel ridge with an alpha for each target, chosen from one eigendecomposition for each fold."""

from typing import Any, Self

import jax
import numpy as np
from sklearn.utils import indexable

from kernax._runtime.arrays import FLOAT64, on_host, take
from kernax._runtime.checks import require
from kernax._runtime.progress import Status
from kernax.estimators.kernel_ridge import RidgeEstimator
from kernax.estimators.parameters import parameter, with_parameters
from kernax.estimators.targets import read_values
from kernax.losses import Squared
from kernax.matrices.products import whole_block
from kernax.solvers.driver import Solution
from kernax.solvers.linear_ridge import narrowed
from kernax.solvers.spectrum import LinearSpectrum, Spectrum
from kernax.training.choose import plan_cross_validation
from kernax.training.plan import BasisKind, Plan
from kernax.training.result import Fit
from kernax.training.run import solve
from kernax.training.task import Options, Task
from kernax.tuning.splits import make_splits


@with_parameters
class KernelRidgeCV(RidgeEstimator):
    """`KernelRidge` with each target's alpha chosen by its mean squared error in cross-validation.

    It holds the Gram matrix whole, and takes time as rows³ and as rows² × targets × alphas.

    Args:
        alphas: The penalties to choose among.
        cv: A number of folds, a scikit-learn splitter, or a list of splits. None is leave-one-out or,
            if `fit` is given `groups`, five folds that keep them whole.
        alpha_per_target: Whether each target gets its own alpha, or all get the one best on average.

    The other parameters are those of `KernelRidge`.

    Attributes:
        alpha_: The chosen alphas, shaped like a row of y.
        cv_errors_: The mean squared error for each alpha and target.
        loo_residuals_: Each row's y less its prediction by a fit without that row, with the chosen alphas.

    >>> X, noise = np.split(np.random.default_rng(0).normal(size=(100, 3)), [2], axis=1)
    >>> KernelRidgeCV(alphas=[1e-3, 1e3]).fit(X, np.hstack([X[:, :1], noise])).alpha_.tolist()
    [0.001, 1000.0]
    """

    alphas: Any = parameter("array-like", default=(0.001, 0.01, 0.1, 1.0, 10.0, 100.0, 1000.0), kw_only=False)
    cv: Any = parameter("cv_object", default=None)
    alpha_per_target: bool = parameter("boolean", default=True)

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None, **params: Any) -> Self:
        """Choose the alphas, and fit all the rows with them."""
        with self._fitting(X, y, sample_weight, params) as progress:
            given, X, y = X, self._read(X, reset=True), read_values(y)
            weights = self._read_weights(sample_weight, X, y)
            alphas = np.ravel(np.asarray(self.alphas, float))
            require(
                "alphas",
                alphas if len(alphas) else np.nan,
                lambda a: (a > 0) & (a < np.inf),
                "one or more positive numbers",
            )
            targets, n_rows = y.reshape(len(y), -1), len(y)
            # Rows are held out one by one, so repeats must not be merged.
            source, distinct = self._prepare(X, np.arange(n_rows), weights)
            task = Task.of(
                source, distinct, Squared(), y, 1 / alphas, Options(fit_intercept=self.fit_intercept), X
            )
            plan = plan_cross_validation(task)
            progress.display.announce(plan)
            progress.begin_stage(plan.title, None)
            index, rows, whole = distinct.index, distinct.group, _decompose(task, plan)
            if self.cv is None and groups is None:
                errors = whole.left_out_errors(targets, index, alphas)
            else:
                splits = make_splits(self.cv, X, y, indexable(y, groups)[1], weights, False)
                errors = np.zeros((len(alphas), targets.shape[1]))
                for number, split in enumerate(splits):
                    train, held_out = (rows[part][rows[part] >= 0] for part in split)
                    errors += whole.fold_errors(targets, index, train, held_out, alphas) / len(splits)
                    progress.report(Status(np.inf, number + 1, False), (number + 1) / len(splits))
            progress.end_stage()
            chosen = _best_alphas(alphas, errors, self.alpha_per_target)
            if plan.basis == BasisKind.FEATURES:
                fit = solve(task._replace(C=1 / chosen), plan, None, progress)
            else:
                coef, intercept = whole.solve(targets, index, chosen)
                solution = Solution(coef, intercept, np.nan, np.nan, 1, True, False, coef)
                fit = Fit(task._replace(C=1 / chosen), plan, solution)
            self._keep(fit, X)
            residuals = whole.left_out_residuals(fit.solution.dual, chosen)[rows]
            if len(unseen := np.flatnonzero(rows < 0)):  # rows of no weight are left out as it is
                residuals[unseen] = (y - self.predict(given)).reshape(n_rows, -1)[unseen]
            self.loo_residuals_ = residuals.reshape(y.shape)
            self.alpha_ = chosen.reshape(y.shape[1:])[()]
            self.cv_errors_ = errors.reshape(len(alphas), *y.shape[1:])
        return self


def _decompose(task: Task, plan: Plan) -> Spectrum:
    source, weights, fit_intercept = task.source, task.weights, task.options.fit_intercept
    every = np.arange(source.size)
    if plan.basis == BasisKind.FEATURES:
        features, _ = narrowed(source)
        return LinearSpectrum(
            on_host(take(features.rows, features.index)).astype(float), every, weights, fit_intercept
        )
    table = np.asarray(jax.block_until_ready(whole_block(source.matrix(FLOAT64))))
    return Spectrum(table[: source.size, : source.size], every, weights, fit_intercept)


def _best_alphas(alphas: np.ndarray, errors: np.ndarray, per_target: bool) -> np.ndarray:
    """One for each target. Ties, as on a constant target, go to the strongest penalty."""
    ranked = np.argsort(-alphas)
    errors = errors if per_target else np.broadcast_to(errors.mean(1, keepdims=True), errors.shape)
    return alphas[ranked][np.argmin(errors[ranked], axis=0)]
