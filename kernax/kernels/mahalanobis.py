"""A kernel with a full metric, and the warp of each feature that may come before it."""

import jax.numpy as jnp
import numpy as np

from kernax._runtime.arrays import Array
from kernax._runtime.checks import require
from kernax._runtime.pytree import PyTree
from kernax.kernels.base import EmbeddingKernel, Kernel
from kernax.kernels.euclidean import Exponential


class PoweredExponential(Exponential):
    """exp(−(γ‖x − z‖₂)^power)."""

    power: Array = 1.0

    def profile(self, squared: Array) -> Array:
        # The inner choice keeps the gradient finite at zero.
        logarithm = jnp.log(jnp.where(squared > 0, squared, 1))
        return jnp.where(squared > 0, jnp.exp(-jnp.exp(self.power / 2 * logarithm)), 1)


class Warp(PyTree):
    """For each feature, the broken line through its `knots` and `values`. It is level beyond the knots.

    Both are features × points, and the knots do not fall.
    """

    knots: Array
    values: Array

    def __call__(self, X: Array) -> Array:
        widths = jnp.diff(self.knots)
        shares = jnp.clip((X[..., None] - self.knots[:, :-1]) / jnp.where(widths > 0, widths, 1), 0, 1)
        return self.values[:, 0] + jnp.sum(shares * jnp.diff(self.values), axis=-1)


class Mahalanobis(EmbeddingKernel):
    """exp(−‖(x − z) @ metric‖^power), for 0 < power ≤ 2. `GradientSearchCV` learns all three fields.

    `metric` is a matrix with a row for each feature, or its diagonal, or one number. A `warp` is applied to
    x and z first.

    >>> kernel = Mahalanobis(metric=np.array([[3.0], [-1.0]]), power=1.0)
    >>> round(kernel(jnp.zeros((1, 2)), jnp.ones((1, 2))).item(), 3)
    0.135
    """

    metric: Array = 1.0
    power: Array = 1.0
    warp: Warp | None = None

    def __post_init__(self) -> None:
        if isinstance(self.metric, list | tuple):
            object.__setattr__(self, "metric", np.array(self.metric, float))

    @property
    def inner(self) -> Kernel:
        return PoweredExponential(power=self.power)

    def embed(self, X: Array) -> Array:
        X = X if self.warp is None else self.warp(X)
        return (
            jnp.matmul(X, self.metric, precision="highest") if np.ndim(self.metric) == 2 else X * self.metric
        )

    def validate(self, X: Array) -> None:
        if getattr(X, "ndim", None) != 2:
            raise ValueError("Mahalanobis needs a 2-D array of rows. For a single feature, use X[:, None].")
        require("power", self.power, lambda power: (power > 0) & (power <= 2), "above 0 and at most 2")
        require("metric", self.metric, np.isfinite, "finite numbers")
        shape = np.shape(self.metric)
        if shape[:1] not in ((), X.shape[1:]) or len(shape) > 2 or 0 in shape:
            raise ValueError(
                f"metric has shape {shape}, but X has {X.shape[1]} features. "
                "Give one number, one for each feature, or a matrix with a row for each."
            )
        if self.warp is not None and len(self.warp.knots) != X.shape[1]:
            raise ValueError(f"warp has {len(self.warp.knots)} features, but X has {X.shape[1]}.")

    def shift_invariant(self, n_features: int) -> np.ndarray:
        return np.full(n_features, self.warp is None)
