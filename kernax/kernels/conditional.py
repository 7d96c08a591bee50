"""The kernel of a generative model with a hidden class."""

from collections.abc import Callable

import jax.numpy as jnp

from kernax._runtime.arrays import Array, Rows
from kernax._runtime.checks import require_non_negative
from kernax._runtime.pytree import static
from kernax.kernels.base import Kernel


class ConditionalExpectation(Kernel):
    """Σ_c p(c) p(x|c) p(z|c): the likelihood that x and z come from one hidden class.

    `log_density` maps n rows to the n × classes array of log p(x|c), and `prior` holds p(c).

    >>> from jax.scipy.stats import norm
    >>> means = jnp.array([-1.0, 1.0])
    >>> kernel = ConditionalExpectation(lambda X: norm.logpdf(X, means), prior=jnp.array([0.5, 0.5]))
    >>> round(kernel(jnp.zeros((1, 1)), jnp.zeros((1, 1))).item(), 3)
    0.059
    """

    log_density: Callable[[Rows], Array] = static()
    prior: Array

    def __call__(self, X: Rows, Z: Rows) -> Array:
        given_x, given_z = jnp.exp(self.log_density(X)), jnp.exp(self.log_density(Z))
        return jnp.matmul(given_x * self.prior, given_z.T, precision="highest")

    def validate(self, X: Rows) -> None:
        require_non_negative("prior", self.prior)

    @property
    def positive_definite(self) -> bool | None:
        return True
