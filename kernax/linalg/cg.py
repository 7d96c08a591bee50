"""Preconditioned conjugate gradients on many right-hand sides, which share each matrix product."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from kernax._runtime.arrays import Array, namespace, ratio
from kernax._runtime.progress import Status
from kernax._runtime.pytree import PyTree, static


class CGState(NamedTuple):
    solution: Array
    residual: Array
    direction: Array
    image: Array
    """The system applied to `direction`."""
    status: Status


class Identity(PyTree):
    """The preconditioner for a system that is already in well-scaled coordinates."""

    def __call__(self, x: Array) -> Array:
        return x


class ConjugateGradients(PyTree):
    """Solve system(x) = rhs until each column's residual is below `tol` times its `reference` norm."""

    system: Any
    preconditioner: Any
    """Both are pytrees that can be called on a block of columns."""
    reference: Array
    tol: Array
    max_iter: Array
    is_joint: bool = static(default=False)
    """Whether the columns together are one unknown."""

    def start(self, rhs: Array) -> CGState:
        xp = namespace(rhs)
        solution, direction, image = (xp.zeros_like(rhs) for _ in range(3))
        return CGState(solution, rhs + 0, direction, image, Status.initial(rhs.dtype))

    def step(self, state: CGState) -> CGState:
        preconditioned = self.preconditioner(state.residual)
        # The flexible form (Notay, 2000): the usual one diverges when a float32 preconditioner rounds.
        shared = ratio(self._dot(preconditioned, state.image), self._dot(state.direction, state.image))
        direction = preconditioned - shared * state.direction
        image = self.system(direction)
        length = ratio(self._dot(state.residual, direction), self._dot(direction, image))
        # A column rests once it is solved, or if the preconditioner has broken down.
        moves = (self._gaps(state.residual) > self.tol) & (length != 0)
        solution = jnp.where(moves, state.solution + length * direction, state.solution)
        residual = jnp.where(moves, state.residual - length * image, state.residual)
        gap, n_iter = self._gaps(residual).max(), state.status.n_iter + 1
        done = (gap <= self.tol) | (n_iter >= self.max_iter) | ~moves.any()
        return CGState(solution, residual, direction, image, Status(gap, n_iter, done))

    def _dot(self, left: Array, right: Array) -> Array:
        return jnp.broadcast_to(jnp.sum(left * right, axis=None if self.is_joint else 0), left.shape[1:])

    def _gaps(self, residual: Array) -> Array:
        return jnp.sqrt(self._dot(residual, residual)) / jnp.maximum(
            self.reference, np.finfo(residual.dtype).tiny
        )
