"""Support vector regression and novelty detection, with scikit-learn's interface and LIBSVM's answers."""

from os import PathLike
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import OutlierMixin, RegressorMixin
from sklearn.utils import column_or_1d
from sklearn.utils.validation import _num_samples

from kernax._runtime.hardware import DeviceChoice
from kernax.estimators.protocol import NON_NEGATIVE, POSITIVE
from kernax.estimators.svm import COST, FRACTION, SupportVectorMachine
from kernax.estimators.targets import read_values
from kernax.losses import EpsilonInsensitive
from kernax.solvers.dual import formulations
from kernax.solvers.dual.batch import Outcome
from kernax.solvers.dual.problem import Problem


class SingleProblem(SupportVectorMachine):
    def _problem(self, rows: np.ndarray, y: np.ndarray, weights: np.ndarray) -> Problem:
        raise NotImplementedError

    def _intercept(self, outcome: Outcome) -> float:
        return outcome.multipliers.mean()

    def _fit(self, X: Any, y: Any, sample_weight: Any, is_supervised: bool = True) -> Self:
        with self._fitting(X, y, sample_weight) as progress:
            X = self._read(X, reset=True)
            y = column_or_1d(read_values(y), warn=True) if is_supervised else np.zeros(_num_samples(X))
            source, distinct = self._prepare(X, y, self._read_weights(sample_weight, X, y))
            source = self._centred(source) if is_supervised else source
            problem = self._problem(
                np.arange(source.size, dtype=np.int32), y[distinct.index], distinct.weights
            )
            if (previous := self._previous(distinct, 1)) is not None:
                problem = problem.starting_near(previous[problem.variables.row, 0])
            (outcome,) = self._solver(source, progress).solve([problem])
            coef = np.bincount(problem.variables.row, outcome.coef)[:, None]
            intercept, groups = np.array([self._intercept(outcome)]), np.zeros(source.size, int)
            self._keep(source, X, distinct, coef, getattr(self, "C", 1.0), intercept, [outcome], groups)
            self.n_iter_ = int(self.n_iter_[0])
        return self

    def _scores(self, X: Any) -> np.ndarray:
        return self._evaluate(X, lambda sums: sums[:, 0, 0] + self.intercept_)


class Regressor(RegressorMixin, SingleProblem):
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit one target. For several, see `KernelRegressor(solver="exact")`."""
        return self._fit(X, y, sample_weight)

    def predict(self, X: Any) -> np.ndarray:
        """The regression function's values."""
        return self._scores(X)


class SVR(Regressor):
    """ε-support vector regression, like `sklearn.svm.SVR`. See `SVC` for the parameters that differ.

    >>> SVR(kernel="linear", epsilon=0).fit([[0], [1], [2]], [1, 2, 3]).predict([[4]]).round(2)
    array([5.])
    """

    _parameter_constraints: ClassVar[dict[str, list]] = {
        **Regressor._parameter_constraints,
        "C": [COST],
        "epsilon": [NON_NEGATIVE],
    }

    def __init__(
        self,
        *,
        kernel: Any = "rbf",
        degree: int = 3,
        gamma: Any = "scale",
        coef0: float = 0.0,
        tol: float = 1e-3,
        C: float = 1.0,
        epsilon: float = 0.1,
        shrinking: bool = True,
        cache_size: float | None = None,
        verbose: bool | None = False,
        max_iter: int = -1,
        warm_start: bool = False,
        memory_budget: float | str | None = None,
        device: DeviceChoice = None,
        max_time: float | None = None,
        checkpoint: str | PathLike | None = None,
    ) -> None:
        self._store_parameters(locals())

    def _problem(self, rows: np.ndarray, y: np.ndarray, weights: np.ndarray) -> Problem:
        return formulations.for_loss(
            EpsilonInsensitive(float(self.epsilon)), rows, y, weights, float(self.C), self.tol
        )


class NuSVR(Regressor):
    """`SVR` with ν in place of ε: the tube's width adapts so that at most that share of rows lie outside.

    >>> NuSVR(kernel="linear", C=10).fit([[0], [1], [2]], [1, 2, 3]).predict([[4]]).round(2)
    array([5.])
    """

    _parameter_constraints: ClassVar[dict[str, list]] = {
        **Regressor._parameter_constraints,
        "C": [POSITIVE],
        "nu": [FRACTION],
    }

    def __init__(
        self,
        *,
        nu: float = 0.5,
        C: float = 1.0,
        kernel: Any = "rbf",
        degree: int = 3,
        gamma: Any = "scale",
        coef0: float = 0.0,
        shrinking: bool = True,
        tol: float = 1e-3,
        cache_size: float | None = None,
        verbose: bool | None = False,
        max_iter: int = -1,
        warm_start: bool = False,
        memory_budget: float | str | None = None,
        device: DeviceChoice = None,
        max_time: float | None = None,
        checkpoint: str | PathLike | None = None,
    ) -> None:
        self._store_parameters(locals())

    def _problem(self, rows: np.ndarray, y: np.ndarray, weights: np.ndarray) -> Problem:
        return formulations.nu_regression(rows, y, self.C * weights, self.nu, self.tol)


class OneClassSVM(OutlierMixin, SingleProblem):
    """Novelty detection, like `sklearn.svm.OneClassSVM`. See `SVC` for the parameters that differ.

    >>> OneClassSVM(nu=0.5).fit([[0.0], [0.1], [0.2], [0.3], [0.4]]).predict([[0.2], [9.0]]).tolist()
    [1, -1]
    """

    _parameter_constraints: ClassVar[dict[str, list]] = {
        **SingleProblem._parameter_constraints,
        "nu": [FRACTION],
    }

    def __init__(
        self,
        *,
        kernel: Any = "rbf",
        degree: int = 3,
        gamma: Any = "scale",
        coef0: float = 0.0,
        tol: float = 1e-3,
        nu: float = 0.5,
        shrinking: bool = True,
        cache_size: float | None = None,
        verbose: bool | None = False,
        max_iter: int = -1,
        warm_start: bool = False,
        memory_budget: float | str | None = None,
        device: DeviceChoice = None,
        max_time: float | None = None,
        checkpoint: str | PathLike | None = None,
    ) -> None:
        self._store_parameters(locals())

    def _problem(self, rows: np.ndarray, y: np.ndarray, weights: np.ndarray) -> Problem:
        return formulations.one_class(rows, weights, self.nu, self.tol)

    def _intercept(self, outcome: Outcome) -> float:
        """Rows on the boundary belong inside, so it is drawn on the far side of their rounding."""
        return outcome.multipliers[0] + outcome.worst_gap + 1e-12 * abs(outcome.multipliers[0])

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Find a region that holds all but about ν of the rows. y is ignored."""
        self._fit(X, None, sample_weight, is_supervised=False)
        self.offset_ = -self.intercept_
        return self

    def decision_function(self, X: Any) -> np.ndarray:
        """Positive inside the region, and negative outside."""
        return self._scores(X)

    def score_samples(self, X: Any) -> np.ndarray:
        """`decision_function` without the offset."""
        return self.decision_function(X) + self.offset_

    def predict(self, X: Any) -> np.ndarray:
        """+1 inside the region, and −1 outside."""
        return np.where(self.decision_function(X) > 0, 1, -1)
