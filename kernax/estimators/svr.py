"""Support vector regression, with scikit-learn's interface and LIBSVM's answers."""

from typing import Any, Self

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.utils import column_or_1d

from kernax.estimators._sklearn import num_samples
from kernax.estimators.parameters import COST, FRACTION, NON_NEGATIVE, POSITIVE, parameter, with_parameters
from kernax.estimators.svm import SupportVectorMachine
from kernax.estimators.targets import read_values
from kernax.kernels import Linear
from kernax.losses import EpsilonInsensitive
from kernax.model import Model
from kernax.solvers.dual import formulations
from kernax.solvers.dual.batch import Outcome
from kernax.solvers.dual.problem import Problem
from kernax.training.run import begin_dual
from kernax.training.task import Task


class SingleProblem(SupportVectorMachine):
    """An SVM that is one dual problem."""

    def _problem(self, rows: np.ndarray, y: np.ndarray, weights: np.ndarray) -> Problem:
        raise NotImplementedError

    def _intercept(self, outcome: Outcome) -> float:
        return outcome.multipliers.mean()

    @classmethod
    def from_model(cls, model: Model, n_features: int | None = None, **parameters: Any) -> Self:
        """The fitted SVM whose support vectors are the centres of `model`."""
        estimator = cls(kernel=model.kernel).set_params(**parameters)
        estimator._adopt(model, n_features)
        return estimator

    def fit(self, X: Any, y: Any, sample_weight: Any = None, **params: Any) -> Self:
        """Fit one target. For several, see `KernelRegressor(solver="exact")`."""
        return self._fit(X, y, sample_weight, params, is_supervised=True)

    def _fit(self, X: Any, y: Any, sample_weight: Any, params: dict[str, Any], is_supervised: bool) -> Self:
        with self._fitting(X, y, sample_weight, params) as progress:
            X = self._read(X, reset=True)
            y = column_or_1d(read_values(y), warn=True) if is_supervised else np.zeros(num_samples(X))
            source, distinct = self._prepare(X, y, self._read_weights(sample_weight, X, y))
            # Where the coefficients add up to zero, shifting X changes only a linear model's intercept.
            source = source.centred() if is_supervised and type(source.kernel) is Linear else source
            problem = self._problem(
                np.arange(source.size, dtype=np.int32), y[distinct.index], distinct.weights
            )
            if (previous := self._previous(distinct, 1)) is not None:
                problem = problem.starting_near(previous[problem.variables.row, 0])
            task = Task.of(source, distinct, EpsilonInsensitive(), y, 1.0, self._options, X)
            plan, solver = begin_dual(task._replace(problem_sizes=np.array([len(problem.start)])), progress)
            (outcome,) = solver.solve([problem])
            progress.end_stage()
            coef = np.bincount(problem.variables.row, outcome.coef)[:, None]
            self._report(task, plan, coef, np.array([self._intercept(outcome)]), [outcome], progress)
            self.n_iter_ = int(outcome.n_iter)
            self._keep_support(task, coef, self._cost, np.zeros(source.size, int))
        return self

    def predict(self, X: Any) -> np.ndarray:
        """The regression function's values."""
        return self._evaluate(X)


@with_parameters
class SVR(RegressorMixin, SingleProblem):
    """ε-support vector regression, like `sklearn.svm.SVR`. See `SVC` for the parameters that differ.

    >>> SVR(kernel="linear", epsilon=0).fit([[0], [1], [2]], [1, 2, 3]).predict([[4]]).round(2)
    array([5.])
    """

    C: float = parameter(COST, default=1.0)
    epsilon: float = parameter(NON_NEGATIVE, default=0.1)

    @property
    def _cost(self) -> float:
        return float(self.C)

    def _problem(self, rows: np.ndarray, y: np.ndarray, weights: np.ndarray) -> Problem:
        return formulations.for_loss(
            EpsilonInsensitive(float(self.epsilon)), rows, y, weights, self._cost, self.tol
        )


@with_parameters
class NuSVR(RegressorMixin, SingleProblem):
    """`SVR` with ν in place of ε: the tube's width adapts so that at most that share of rows lie outside.

    >>> NuSVR(kernel="linear", C=10).fit([[0], [1], [2]], [1, 2, 3]).predict([[4]]).round(2)
    array([5.])
    """

    nu: float = parameter(FRACTION, default=0.5)
    C: float = parameter(POSITIVE, default=1.0)

    @property
    def _cost(self) -> float:
        return float(self.C)

    def _problem(self, rows: np.ndarray, y: np.ndarray, weights: np.ndarray) -> Problem:
        return formulations.nu_regression(rows, y, self._cost * weights, self.nu, self.tol)
