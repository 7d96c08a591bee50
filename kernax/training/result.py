"""From a solver's coefficients to a model's, and from an earlier model to a starting point."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from kernax._runtime.arrays import Array, Rows, cast, namespace, take
from kernax.kernels import Linear
from kernax.solvers.driver import Solution
from kernax.training.plan import BasisKind, Plan
from kernax.training.task import Task


class Expansion(NamedTuple):
    """A model's terms, in the caller's order. Of `center_rows` and `weight_vectors`, one is None."""

    coef: Array
    center_rows: Array
    """Positions in X, or in the given centres."""
    weight_vectors: Array
    """A linear model's. Each serves as a centre, so a model's formula holds as it stands."""

    @classmethod
    def of_weights(cls, weights: Array) -> "Expansion":
        return cls(np.eye(weights.shape[1]), None, weights.T)

    def centers(self, pool: Rows, select: Callable[[Rows, Array], Rows] = take) -> Rows:
        return self.weight_vectors if self.center_rows is None else select(pool, self.center_rows)


class Fit(NamedTuple):
    task: Task
    """With its centres."""
    plan: Plan
    """The one that gave the solution."""
    solution: Solution
    held_out_losses: tuple[tuple[int, float], ...] = ()
    """Each number of centres that was tried, with its mean loss."""

    def expansion(self) -> Expansion:
        coef, order = self.solution.coef, self.task.order
        if self.plan.basis == BasisKind.FEATURES:
            return Expansion.of_weights(coef)
        if self.plan.basis == BasisKind.CENTERS:
            return Expansion(coef, self.task.centers, None)
        return Expansion(take(order.spread(coef), order.kept), order.kept, None)


def starting_point(task: Task, basis: BasisKind) -> Solution | None:
    """The task's warm start as a solution in this basis, if it has the same centres and columns."""
    if task.warm_start is None:
        return None
    (model, center_rows, dual, _), order, source = task.warm_start, task.order, task.source
    coef = model.columns
    if coef.shape[1] != task.y.shape[1]:
        return None
    if basis == BasisKind.FEATURES:
        if type(model.kernel) is not Linear or model.centers.shape[1] != source.rows.shape[1]:
            return None
        coef = model.centers.T @ coef
    else:
        wanted = order.kept if basis == BasisKind.ROWS else task.centers
        is_comparable = center_rows is not None and source.given_centers is None
        if len(wanted) != len(coef) or (is_comparable and not np.array_equal(wanted, center_rows)):
            return None
    if basis == BasisKind.ROWS:
        coef = order.gather(order.kept, coef)
    if dual is not None and len(dual) == order.n_rows:
        dual = order.gather(np.arange(len(dual)), dual)
    else:
        dual = coef if basis == BasisKind.ROWS else None
    return Solution.guess(
        *cast((coef, namespace(model.intercept).reshape(model.intercept, -1), dual), task.weights.dtype)
    )
