"""Novelty detection, with scikit-learn's interface and LIBSVM's answers."""

from typing import Any, Self

import numpy as np
from sklearn.base import OutlierMixin

from kernax.estimators.parameters import FRACTION, parameter, with_parameters
from kernax.estimators.svr import SingleProblem
from kernax.solvers.dual import formulations
from kernax.solvers.dual.batch import Outcome
from kernax.solvers.dual.problem import Problem


@with_parameters
class OneClassSVM(OutlierMixin, SingleProblem):
    """Novelty detection, like `sklearn.svm.OneClassSVM`. See `SVC` for the parameters that differ.

    >>> OneClassSVM(nu=0.5).fit([[0.0], [0.1], [0.2], [0.3], [0.4]]).predict([[0.2], [9.0]]).tolist()
    [1, -1]
    """

    nu: float = parameter(FRACTION, default=0.5)

    def _problem(self, rows: np.ndarray, y: np.ndarray, weights: np.ndarray) -> Problem:
        return formulations.one_class(rows, weights, self.nu, self.tol)

    def _intercept(self, outcome: Outcome) -> float:
        """Rows on the boundary belong inside, so it is drawn on the far side of their rounding."""
        slack = outcome.worst_gap if outcome.worst_gap <= self.tol else 0
        return outcome.multipliers[0] + slack + 1e-12 * abs(outcome.multipliers[0])

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, **params: Any) -> Self:
        """Find a region that holds all but about ν of the rows. y is ignored."""
        return self._fit(X, None, sample_weight, params, is_supervised=False)

    def _set_model(self, *parts: Any) -> None:
        super()._set_model(*parts)
        self.offset_ = -self.intercept_

    def decision_function(self, X: Any) -> np.ndarray:
        """Positive inside the region, and negative outside."""
        return self._evaluate(X)

    def score_samples(self, X: Any) -> np.ndarray:
        """`decision_function` without the offset."""
        return self.decision_function(X) + self.offset_

    def predict(self, X: Any) -> np.ndarray:
        """+1 inside the region, and −1 outside."""
        return np.where(self.decision_function(X) > 0, 1, -1)
