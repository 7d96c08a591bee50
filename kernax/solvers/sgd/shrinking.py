"""Setting aside the rows whose pull has settled, as LIBSVM does with its variables.

Where the loss is straight, a row's tangent stays as it is, and a visit to that row changes nothing. So
epochs pass over the active rows alone, and now and then one product checks them all.
"""

import jax.numpy as jnp

from kernax._runtime.arrays import Array, ratio
from kernax._runtime.compiling import compiled
from kernax.losses.base import JointLoss, Loss
from kernax.matrices.matrix import Selection
from kernax.solvers.sgd.certificate import Risk
from kernax.solvers.sgd.steps import Round, SGDState

# A row stays active if the loss bends within this many times the distance that scores have lately moved.
REACH = 2
# With more of the rows active than this, the checks would cost more than the others' visits do.
MOST_ACTIVE = 0.75


def secant_curvature(loss: Loss, y: Array, scores: Array, radius: Array) -> Array:
    """For each row and problem, how much the pull changes within `radius` of the scores, over `radius`."""
    along = y if isinstance(loss, JointLoss) else 1
    below, above = (loss.pull(y, scores + sign * radius * along) for sign in (-1, 1))
    return loss.pool(jnp.abs(below - above) * along) / radius


def typical_drift(risk: Risk, state: SGDState, radius: Array) -> Array:
    """For each problem, how far the scores have lately moved on the rows within `radius` of a bend."""
    along = risk.y if isinstance(risk.loss, JointLoss) else 1
    weight = risk.cost * secant_curvature(risk.loss, risk.y, state.scores, radius)
    return jnp.sqrt(ratio(jnp.sum(weight * risk.loss.pool(state.drift**2 * along), 0), weight.sum(0)))


@compiled()
def check(solver: Round, state: SGDState) -> SGDState:
    """The state once its average has been assessed on every row."""
    risk, matrix = solver.risk, solver.risk.basis.matrix
    values = matrix.product(state.candidate.coefficients) * matrix.rows.mask[:, None]
    candidate = state.candidate._replace(values=values)
    answer, scores = risk.assess(candidate, candidate.memory, solver.preconditioner.mean)
    return solver.record(state, answer)._replace(scores=scores, drift=scores - state.scores)


def is_unsettled(risk: Risk, state: SGDState) -> Array:
    """For each row, whether its tangent differs from the loss's own at its score."""
    return _matters(risk, risk.loss.pull(risk.y, state.scores) - state.memory.tangents.pull)


def _matters(risk: Risk, pulls: Array) -> Array:
    return jnp.any((jnp.abs(pulls) > 1e-6 * risk.typical_pull) & (risk.cost > 0), axis=1)


@compiled()
def choose_active(risk: Risk, state: SGDState, radius: Array) -> Selection:
    """The rows that are unsettled or near a bend."""
    every = risk.basis.matrix.rows
    reach = jnp.maximum(REACH * typical_drift(risk, state, radius), 1e-6 * risk.typical_residual)
    is_near = _matters(risk, reach * secant_curvature(risk.loss, risk.y, state.scores, reach))
    is_active = is_near | is_unsettled(risk, state)
    is_worthwhile = is_active.any() & (is_active.sum() <= MOST_ACTIVE * every.size)
    return Selection.where(jnp.where(is_worthwhile, is_active, every.mask), len(is_active))
