"""Kernel ridge with an alpha for each target, chosen from one eigendecomposition for each fold."""

from typing import Any, ClassVar, Self

import jax
import numpy as np
from sklearn.utils import indexable

from kernax._runtime.arrays import FLOAT64, on_host, take
from kernax._runtime.checks import require
from kernax._runtime.hardware import DeviceChoice
from kernax._runtime.machine import require_memory
from kernax.estimators.base import KernelEstimator
from kernax.estimators.frames import as_attribute
from kernax.estimators.kernel_ridge import KernelRidge
from kernax.estimators.targets import read_values
from kernax.matrices.products import whole_block
from kernax.matrices.source import Source
from kernax.solvers.driver import Settings, Status
from kernax.solvers.linear_ridge import Features, ridge_features, solve_linear_ridge
from kernax.solvers.spectrum import LinearSpectrum, Spectrum
from kernax.solvers.spread import robust_spread
from kernax.tuning.splits import make_splits

# The matrix, its eigenvectors, LAPACK's workspace and a fold's blocks.
COPIES = 7


class KernelRidgeCV(KernelRidge):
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

    >>> X, noise = np.split(np.random.default_rng(0).normal(size=(100, 3)), [2], axis=1)
    >>> KernelRidgeCV(alphas=[1e-3, 1e3]).fit(X, np.hstack([X[:, :1], noise])).alpha_.tolist()
    [0.001, 1000.0]
    """

    _parameter_constraints: ClassVar[dict[str, list]] = {
        **KernelEstimator._parameter_constraints,
        **{
            name: KernelRidge._parameter_constraints[name]
            for name in ("gamma", "kernel_params", "fit_intercept")
        },
        "alphas": ["array-like"],
        "cv": ["cv_object"],
        "alpha_per_target": ["boolean"],
    }
    alphas: Any
    cv: Any
    alpha_per_target: bool
    max_time, checkpoint = None, None

    def __init__(
        self,
        alphas: Any = (0.001, 0.01, 0.1, 1.0, 10.0, 100.0, 1000.0),
        *,
        kernel: Any = "linear",
        gamma: Any = None,
        degree: float = 3,
        coef0: float = 1,
        kernel_params: dict | None = None,
        fit_intercept: bool = False,
        cv: Any = None,
        alpha_per_target: bool = True,
        memory_budget: float | str | None = None,
        verbose: bool | None = None,
        device: DeviceChoice = None,
    ) -> None:
        self._store_parameters(locals())

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Choose the alphas, and fit all the rows with them."""
        with self._fitting(X) as progress:
            X, y = self._read(X, reset=True), read_values(y)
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
            job = f"Cross-validating ridge on {n_rows:,} rows"
            require_memory(
                8 * COPIES * source.size**2, source.budget, job, "use GradientSearchCV(KernelRidge())"
            )
            index, rows, features = distinct.index, distinct.group, ridge_features(source)
            whole = _decompose(source, features, distinct.weights, self.fit_intercept)
            if self.cv is None and groups is None:
                errors = whole.left_out_errors(targets, index, alphas)
            else:
                splits = make_splits(self.cv, X, y, indexable(y, groups)[1], weights, False)
                errors = np.zeros((len(alphas), targets.shape[1]))
                for number, split in enumerate(splits):
                    train, held_out = (rows[part][rows[part] >= 0] for part in split)
                    errors += whole.fold_errors(targets, index, train, held_out, alphas) / len(splits)
                    progress.report(
                        Status(errors.min(0).mean() * len(splits) / (number + 1), number + 1, False), "error"
                    )
            chosen = _best_alphas(alphas, errors, self.alpha_per_target)
            if features:
                settings = Settings(self.fit_intercept, None, None, progress)
                solution, coef = solve_linear_ridge(
                    features, targets[index], distinct.weights, chosen, settings
                )
                intercept = solution.intercept
                self._keep_weight_vectors(solution.coef, source.budget)
            else:
                coef, intercept = whole.solve(targets, index, chosen)
                self._keep_expansion(source, X, index, coef, robust_spread(targets[index], distinct.weights))
            self.X_fit_, self.dual_coef_ = as_attribute(X), distinct.spread(coef).reshape(y.shape)
            self.intercept_, self.alpha_ = (part.reshape(y.shape[1:])[()] for part in (intercept, chosen))
            self.cv_errors_ = errors.reshape(len(alphas), *y.shape[1:])
            self.converged_ = True
        return self


def _decompose(
    source: Source, features: Features | None, weights: np.ndarray, fit_intercept: bool
) -> Spectrum:
    every = np.arange(source.size)
    if features:
        table = on_host(take(features.source.rows, features.source.index)).astype(float)
        return LinearSpectrum(table, every, weights, fit_intercept)
    table = np.asarray(jax.block_until_ready(whole_block(source.matrix(FLOAT64))))
    return Spectrum(table[: source.size, : source.size], every, weights, fit_intercept)


def _best_alphas(alphas: np.ndarray, errors: np.ndarray, per_target: bool) -> np.ndarray:
    """One for each target. Ties, as on a constant target, go to the strongest penalty."""
    ranked = np.argsort(-alphas)
    errors = errors if per_target else np.broadcast_to(errors.mean(1, keepdims=True), errors.shape)
    return alphas[ranked][np.argmin(errors[ranked], axis=0)]
