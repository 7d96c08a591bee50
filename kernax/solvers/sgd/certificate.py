"""The problem, and how far a candidate can at most be from its optimum."""

from typing import NamedTuple

import jax.numpy as jnp

from kernax._runtime.arrays import Array, ratio
from kernax._runtime.pytree import PyTree
from kernax.bases.basis import Basis
from kernax.losses.base import JointLoss, Loss, Tangent, bisect
from kernax.matrices.matrix import rounding


class Function(NamedTuple):
    weights: Array
    intercept: Array


class Memory(NamedTuple):
    """Every row's tangent, and the function Σ_i cost_i·pull_i·(k(x_i, ·) + 1) that they add up to."""

    tangents: Tangent
    total: Function


class Candidate(NamedTuple):
    """An answer frozen at the start of an epoch, whose kernel blocks then evaluate it at no extra cost."""

    function: Function
    memory: Memory
    coefficients: Array
    """Those of `function`, and then of its gradient if the basis needs values to measure that."""
    values: Array
    """Their values on the rows seen so far."""


class Answer(NamedTuple):
    """A function with, for each of its problems, the objective and the relative duality gap."""

    function: Function
    objective: Array
    gap: Array
    rounding: Array
    """The share of the gap that is due to limited precision."""


class Risk(PyTree):
    """The problem. `y` and `cost` are padded, and padding has no cost."""

    basis: Basis
    loss: Loss
    y: Array
    cost: Array
    fit_intercept: Array
    outlying_loss: Array
    """The gap is measured against the objective with each loss cut off here."""
    typical_pull: Array
    typical_residual: Array
    """All three are taken at the best constant model, and free the solver from the problem's units."""

    def _gradient(self, function: Function, memory: Memory, mean: Array) -> Array:
        """The weights of the objective's gradient, according to `memory`."""
        # Centring the features on `mean` separates the intercept's gradient from that of the weights.
        return function.weights - memory.total.weights + self.fit_intercept * mean * memory.total.intercept

    def freeze(self, function: Function, memory: Memory, mean: Array) -> Candidate:
        coefficients = self.basis.coefficients(function.weights)
        if self.basis.norm_needs_values:
            coefficients = jnp.hstack([coefficients, self._gradient(function, memory, mean)])
        return Candidate(
            function, memory, coefficients, jnp.zeros((len(self.y), coefficients.shape[1]), self.y.dtype)
        )

    def assess(self, candidate: Candidate, newest: Memory, mean: Array) -> tuple[Answer, Array]:
        """The answer that a fully evaluated candidate makes, and its scores."""
        basis, pool, function = self.basis, self.loss.pool, candidate.function
        (pull, offset), total = memory = candidate.memory if basis.norm_needs_values else newest
        values, gradient_values = jnp.split(candidate.values, [self.y.shape[1]], axis=1)
        gradient = (
            candidate.coefficients[:, self.y.shape[1] :]
            if basis.norm_needs_values
            else self._gradient(function, memory, mean)
        )
        scores = values + function.intercept
        penalties, overlap = basis.penalty(function.weights, values)
        penalty, losses = pool(penalties), self.loss.per_problem(self.y, scores)
        objective = penalty + jnp.sum(self.cost * losses, axis=0)

        # The objective exceeds its lower bound by how far the tangents are from touching the loss,
        slack = jnp.sum(self.cost * (losses - offset + pool(pull * scores)), axis=0)
        # by how far their pulls are from balancing the penalty,
        imbalance = pool(jnp.abs(basis.squared_norm(gradient + overlap, gradient_values)) / 2)
        # and by what the intercept could gain from pulls that do not cancel.
        imbalance += self.fit_intercept * pool(jnp.abs(total.intercept)) * self.typical_residual
        error = rounding(basis.matrix.entry_error, basis.coefficients(function.weights))
        error += jnp.finfo(scores.dtype).eps * jnp.abs(function.intercept)
        imprecision = pool(
            basis.avoidable_jitter_penalty(function.weights)
            + error * jnp.linalg.norm(self.cost * pull, axis=0)
        )

        gap = jnp.maximum(slack + imbalance + imprecision, 0)
        # Outliers add a large loss that no model can remove. Counting it would excuse a poor fit elsewhere.
        size = penalty + jnp.sum(self.cost * jnp.minimum(losses, self.outlying_loss), axis=0)
        relative = jnp.where(objective == 0, 0, jnp.where(gap < size, gap / (size - gap), jnp.inf))
        return Answer(function, objective, relative, ratio(imprecision, gap)), scores


def measure_risk(
    basis: Basis, loss: Loss, y: Array, cost: Array, fit_intercept: Array
) -> tuple[Risk, Array, Array]:
    """The problem with its units, the best constant model, and each row's cost times its pull there."""
    y = y[basis.matrix.rows.index]
    constant = fit_intercept * _best_constant(loss, y, cost)
    losses, pulls = loss.per_problem(y, constant + 0 * y), loss.pool(jnp.abs(loss.pull(y, constant + 0 * y)))
    # The best constant often sits on a kink, where a row's pull is an accident of rounding.
    counted = cost * (losses > 1e-9 * jnp.max(losses * (cost > 0), axis=0))
    pull = ratio(jnp.sum(counted * pulls, 0), counted.sum(0))
    # A geometric mean, because gross outliers must not set the scale.
    usual_loss = jnp.exp(
        ratio(jnp.sum(counted * jnp.log(jnp.where(counted > 0, losses, 1)), 0), counted.sum(0))
    )
    residual = ratio(jnp.sum(counted * jnp.minimum(losses, 100 * usual_loss), 0), jnp.sum(counted * pulls, 0))
    pull, residual = jnp.where(pull > 0, pull, 1), jnp.where(residual > 0, residual, 1)
    risk = Risk(basis, loss, y, cost, fit_intercept, 10 * usual_loss, pull, residual)
    return risk, constant, counted * pulls


def _best_constant(loss: Loss, y: Array, cost: Array) -> Array:
    """The middle of the range of constants, within y's own, that minimise the loss."""
    if isinstance(loss, JointLoss):
        return jnp.zeros(y.shape[1], y.dtype)

    def is_below(edges: Array) -> Array:
        low, high = (jnp.sum(cost * loss.pull(y, edge + 0 * y), axis=0) for edge in edges)
        return jnp.stack([low > 0, high >= 0])

    return bisect(is_below, jnp.stack([y.min(0)] * 2), jnp.stack([y.max(0)] * 2), halvings=40).mean(0)
