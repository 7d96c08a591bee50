"""The optimum as the root of its conditions, which JAX can differentiate in any mode and to any order.

These are the conditions that `pull_back` transposes, from the same `Loss.linearize`. Here their whole
Jacobian is formed, so the rows are limited by memory.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kernax._runtime.arrays import Array, count_rows, take
from kernax._runtime.compiling import compiled
from kernax._runtime.machine import require_memory
from kernax.gradients.pull_back import LARGEST_C, linearize_at
from kernax.losses import JointLoss, Loss, MulticlassHinge, PiecewiseQuadratic
from kernax.matrices.products import gram
from kernax.training.arguments import Arguments
from kernax.training.plan import BasisKind, Plan
from kernax.training.result import Expansion

# The kernel matrix, the Jacobian, its factors and their tangents.
COPIES = 8


def follow_optimum(
    arguments: Arguments,
    expansion: Expansion,
    intercept: Array,
    dual: Array,
    plan: Plan,
    fit_intercept: bool,
    budget: int,
) -> list[Array]:
    """Arrays with the derivatives of the coefficients, intercept and objective at this optimum."""
    kernel, loss, X, centers, y, weights, C = arguments[:7]
    n_rows, n_columns = count_rows(X), len(intercept)
    job = f"A forward or second derivative of a fit to {n_rows:,} rows and {n_columns} column(s)"
    require_memory(
        8 * COPIES * (n_rows * n_columns) ** 2, budget, job, "use jax.grad, which has no such limit"
    )
    y = jax.nn.one_hot(y, n_columns) if isinstance(loss, JointLoss) and y.ndim == 1 else y.reshape(n_rows, -1)
    if plan.basis == BasisKind.ROWS:
        across, projection, coef = gram(kernel, X), None, expansion.coef
    elif plan.basis == BasisKind.FEATURES:
        across, projection, coef = X * 1.0, X.T * 1.0, expansion.weight_vectors.T
    else:
        centers = take(X if centers is None else centers, expansion.center_rows)
        across, own, coef = gram(kernel, X, centers), gram(kernel, centers), expansion.coef
        jitter = 2 * len(own) * jnp.finfo(own.dtype).eps * jnp.diag(jnp.diag(own))
        projection = jnp.linalg.solve(own + jitter, across.T)
    weights = np.ones(n_rows) if weights is None else weights
    loss, y, weights, C = jax.tree.map(
        lambda leaf: jnp.asarray(leaf, across.dtype), (loss, y, weights[:, None], jnp.minimum(C, LARGEST_C))
    )
    found = _follow(
        across, projection, loss, y, weights, C, coef, intercept, dual, fit_intercept, plan.is_exact
    )
    return [found[0].T if plan.basis == BasisKind.FEATURES else found[0], *found[1:]]


@compiled("fit_intercept", "is_exact")
def _follow(
    across: Array,
    projection: Array,
    loss: Loss,
    y: Array,
    weights: Array,
    C: Array,
    coef: Array,
    intercept: Array,
    dual: Array,
    fit_intercept: bool,
    is_exact: bool,
) -> list[Array]:
    """The scores are `across` times the coefficients, which are `projection` times the dual ones."""
    K, cost = across if projection is None else across @ projection, C * weights
    fixed = lax.stop_gradient(
        (loss, y, weights, C, across @ coef + intercept, dual, jnp.abs(jnp.diag(K)).mean())
    )
    optimum, root, nearest_rows = linearize_at(*fixed, is_exact)
    dual = optimum.C * optimum.weights * optimum.pull
    is_piecewise = isinstance(loss, PiecewiseQuadratic | MulticlassHinge)

    def change_in(value: Array) -> Array:
        return value - lax.stop_gradient(value)

    def respond(unknowns: Array) -> tuple:
        """The unknowns are the changes in the dual coefficients and, in their last row, in the intercept."""
        moved = change_in(K) @ dual + K @ unknowns[:-1] + unknowns[-1]
        response = loss.linearize(y, optimum.scores + moved, optimum.pull, optimum.width)
        return response, response.aim - start.aim - moved

    start = optimum.loss.linearize(optimum.y, optimum.scores, optimum.pull, optimum.width)

    def conditions(unknowns: Array) -> Array:
        response, shortfall = respond(unknowns)
        balance = cost * response.pull - optimum.C * optimum.weights * start.pull - unknowns[:-1]
        if is_piecewise:  # stiff rows are scaled down, so that no digits are lost
            stiff, along = cost / jnp.maximum(optimum.C * optimum.weights, 1e-30), root.project(balance)
            balance += (along + stiff * root(root.transposed(shortfall))) / (1 + root.scale**2) - along
        sums = unknowns[:-1].sum(0) + isinstance(loss, JointLoss) * unknowns[-1].mean()
        sums = jnp.where(nearest_rows.any(0), jnp.sum(nearest_rows * shortfall, 0), sums)
        return jnp.vstack([balance, sums if fit_intercept else unknowns[-1]])

    def solve_linear(multiply: Array, right: Array) -> Array:
        jacobian = jax.jacfwd(multiply)(zeros).reshape(zeros.size, -1)
        return jnp.linalg.solve(jacobian, right.ravel()).reshape(zeros.shape)

    zeros = jnp.zeros((len(y) + 1, y.shape[1]), y.dtype)
    unknowns = lax.custom_root(conditions, zeros, lambda _, guess: guess, solve_linear)
    (response, shortfall), dual = respond(unknowns), dual + unknowns[:-1]
    objective = jnp.sum(dual * (K @ dual)) / 2 + jnp.sum(cost * response.value)
    if is_piecewise:  # its value holds the pull still, which is right only to first order
        objective += jnp.sum((dual - cost * response.pull) * shortfall) / 2
    return [dual if projection is None else projection @ dual, unknowns[-1], objective]
