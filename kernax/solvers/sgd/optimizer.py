"""An optax optimiser at work in a preconditioner's coordinates."""

from typing import Any

import jax
import jax.numpy as jnp

from kernax._runtime.arrays import Array
from kernax._runtime.compiling import compiled
from kernax._runtime.pytree import PyTree, static
from kernax.solvers.driver import Transformation
from kernax.solvers.sgd.certificate import Function


class Optimizer(PyTree):
    """Its gradients are already scaled to a safe step, so a learning rate is a multiple of that."""

    preconditioner: Any
    """A `Preconditioner`, once there is one."""
    unit: Array
    """The size of a typical coordinate, which the transformation sees as 1."""
    choice: Transformation | None = static()
    """None takes plain steps, as `optax.sgd(1.0)` would."""

    def _parameters(self, function: Function) -> Array:
        return self.preconditioner.coordinates(*function) / self.unit

    @compiled()
    def start(self, function: Function) -> Any:
        return None if self.choice is None else self.choice.init(self._parameters(function))

    def step(self, function: Function, gradient: Array, state: Any) -> tuple[Function, Any]:
        """The next function and state, given an encoded gradient."""
        update = -gradient
        if self.choice is not None:
            update, state = self.choice.update(gradient / self.unit, state, self._parameters(function))
            update *= self.unit
        change = Function(*self.preconditioner.decode(update))
        return jax.tree.map(jnp.add, function, change), state
