"""A lower bound on the optimum, from rows that are not remembered.

The tangents of all the rows add up to one plane under the total loss, and the least value of the
penalty plus that plane is a bound. It is loose unless the pulls balance the penalty almost exactly, the
more so the larger C is. So a sample of rows keeps its own tangents, and moves them until they do.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from kernax._runtime.arrays import Array, on_host, ratio
from kernax._runtime.compiling import compiled
from kernax._runtime.progress import Progress
from kernax._runtime.pytree import PyTree
from kernax.bases.preconditioners import Preconditioner
from kernax.losses.base import JointLoss, Tangent
from kernax.solvers.sgd.certificate import Function
from kernax.solvers.sgd.chunks import Chunk
from kernax.solvers.sgd.rounds import LEAST_STIFFNESS
from kernax.solvers.sgd.stream import Learner, precondition

# Each iteration forms the sample's kernel values twice. A bound that needs more waits for a later epoch.
MAX_ITERATIONS = 48
# The model swings about during this many, and only then shows where the bound is heading.
FIRST_ITERATIONS = 6


class Plane(NamedTuple):
    """The function f ↦ offset − ⟨total, f⟩, which for each problem lies under the total loss."""

    offset: Array
    total: Function


class Bound(NamedTuple):
    lower: Array
    model: Array
    """The penalty plus the plane, at the function from which the bound was found."""
    gradient: Function
    """The model's."""


def _inner(learner: Learner, first: Function, second: Function) -> Array:
    products = jnp.sum(first.weights * second.weights, axis=0) + first.intercept * second.intercept
    return learner.loss.pool(products)


@compiled()
def bound_from(learner: Learner, plane: Plane, function: Function) -> Bound:
    pool, total = learner.loss.pool, plane.total
    penalty, overlap = learner.basis.penalty(function.weights)
    model = pool(penalty) + plane.offset - _inner(learner, total, function)
    gradient = Function(function.weights + overlap - total.weights, -learner.fit_intercept * total.intercept)
    # Centring the features on their mean separates the intercept's gradient from that of the weights.
    centred = gradient.weights - learner.preconditioner.mean * gradient.intercept
    imbalance = pool(jnp.sum(centred**2, axis=0) / 2)
    imbalance += pool(jnp.abs(gradient.intercept)) * learner.typical_residual
    return Bound(model - imbalance, model, gradient)


class _Search(NamedTuple):
    """The state of nonlinear conjugate gradients."""

    function: Function
    scores: Array
    bound: Bound
    encoded: Array
    """The gradient, in the preconditioner's coordinates."""
    direction: Array
    length: Array


class Balancing(PyTree):
    """Minimises the model, with the sample's tangents replaced by its losses smoothed around them."""

    learner: Learner
    plane: Plane
    sample: Chunk
    tangents: Tangent
    """The sample's part of the plane."""
    curvature: Array
    """For each problem, that of the smoothed loss at a kink."""

    def _moved(self, scores: Array) -> Tangent:
        return self.learner.loss.move_tangent(self.sample.y, scores, self.tangents, self.curvature)

    def _values(self, function: Function) -> Array:
        matrix, coef = self.sample.matrix, self.learner.basis.coefficients(function.weights)
        return (matrix.product(coef) + function.intercept) * matrix.rows.mask[:, None]

    @compiled()
    def attainable(self, function: Function) -> tuple[Array, Array]:
        """What the bound would be if the pulls balanced at this function, and the sample's scores."""
        scores, pool = self._values(function), self.learner.loss.pool
        pull, offset = jax.tree.map(jnp.subtract, self._moved(scores), self.tangents)
        gain = jnp.sum(self.sample.cost * (offset - pool(pull * scores)), axis=0)
        return bound_from(self.learner, self.plane, function).model + gain, scores

    @compiled()
    def start(self, function: Function, scores: Array) -> tuple[Array, _Search]:
        """The curvature of each row's smoothed loss, and the first state."""
        learner, (_, y, _) = self.learner, self.sample
        along = y if isinstance(learner.loss, JointLoss) else 1
        radius = learner.typical_residual / 100
        curvatures = jnp.abs(
            self._moved(scores - radius * along).pull - self._moved(scores + radius * along).pull
        )
        curvatures = learner.loss.pool(curvatures * along) / (2 * radius)
        curvatures = jnp.mean(
            curvatures + LEAST_STIFFNESS * jnp.maximum(curvatures.mean(0), learner.level / 8), axis=1
        )
        bound = bound_from(learner, self.plane, function)
        zeros = jnp.zeros_like(learner.preconditioner.encode(*function))
        return curvatures, _Search(function, scores, bound, zeros, zeros, jnp.ones_like(bound.lower))

    @compiled()
    def step(self, preconditioner: Preconditioner, search: _Search) -> _Search:
        """Find the bound at the search's function, and then move on."""
        learner, (matrix, _, cost), pool = self.learner, self.sample, self.learner.loss.pool
        basis, moved = learner.basis.replace(matrix=matrix), self._moved(search.scores)
        amounts = cost * (moved.pull - self.tangents.pull)
        unused = jnp.zeros_like(search.function.weights[:, :1])
        weights, *_ = basis.round_trip(matrix.rows.index, unused, lambda _, own: (own, None), amounts)
        plane = Plane(
            jnp.sum(cost * (moved.offset - self.tangents.offset), 0), Function(weights, amounts.sum(0))
        )
        bound = bound_from(learner, jax.tree.map(jnp.add, self.plane, plane), search.function)

        # Polak and Ribière's direction, or the steepest where that does not descend.
        encoded = preconditioner.encode(*bound.gradient)
        turn, last = (
            pool(jnp.sum(part, 0)) for part in (encoded * (encoded - search.encoded), search.encoded**2)
        )
        direction = jnp.maximum(ratio(turn, last), 0) * search.direction - encoded
        direction = jnp.where(pool(jnp.sum(direction * encoded, 0)) < 0, direction, -encoded)
        change = Function(*preconditioner.decode(direction))
        values = self._values(change)

        # One secant step along the line.
        trial = self._moved(search.scores + search.length * values)
        curvature = pool(jnp.sum(cost * (moved.pull - trial.pull) * values, 0)) / search.length
        curvature += pool(jnp.sum(change.weights * (change.weights + basis.overlap(change.weights)), 0))
        length = jnp.clip(ratio(-_inner(learner, bound.gradient, change), curvature), 1e-6, 4 * search.length)
        function = jax.tree.map(lambda old, new: old + length * new, search.function, change)
        return _Search(function, search.scores + length * values, bound, encoded, direction, length)


def tightened(
    balancing: Balancing, odds: Array, function: Function, wanted: Array, progress: Progress
) -> Array:
    """A higher bound, sought near `function` until it is as high as `wanted` or that is out of reach.

    A preconditioner draws from the sample by `odds`.
    """
    learner, sample = balancing.learner, balancing.sample
    lower, (attainable, scores) = np.full_like(wanted, -np.inf), balancing.attainable(function)
    if np.any(on_host(attainable) < wanted) or not progress.may_begin():
        return lower
    curvatures, search = balancing.start(function, scores)
    basis, curvatures = learner.basis.replace(matrix=sample.matrix), on_host(curvatures)
    preconditioner = precondition(
        basis, on_host(sample.cost)[:, 0] * curvatures, learner.fit_intercept, odds * curvatures
    )
    for count in range(MAX_ITERATIONS):
        search = balancing.step(preconditioner, search)
        bound = on_host(search.bound)
        lower = np.fmax(lower, bound.lower)
        is_out_of_reach = count >= FIRST_ITERATIONS and not np.all(bound.model >= wanted)
        if np.all(lower >= wanted) or is_out_of_reach or not progress.may_begin():
            break
    return lower
