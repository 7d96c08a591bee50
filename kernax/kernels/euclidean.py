"""Kernels that are a function of Euclidean inner products, so that a block is one matrix product."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from kernax._runtime.arrays import Array, namespace
from kernax._runtime.checks import require
from kernax._runtime.hardware import Hardware
from kernax._runtime.pytree import static
from kernax.kernels.base import Kernel, StationaryKernel, VectorKernel
from kernax.kernels.featurewise import reduce_features


def _inner_products(X: Array, Z: Array) -> Array:
    return jnp.matmul(X, Z.T, precision=Hardware.current().precision_for(X, Z))


class EuclideanKernel(VectorKernel):
    """An elementwise `formula` of the inner products ⟨x, z⟩ = Σ_f metric_f x_f z_f."""

    @property
    def metric(self) -> Array:
        return getattr(self, "gamma", 1.0)

    def formula(self, xz: Array, xx: Array, zz: Array) -> Array:
        raise NotImplementedError

    def __call__(self, X: Array, Z: Array) -> Array:
        xz = _inner_products(X, Z * self.metric)
        return self.formula(xz, self._squared_norms(X), self._squared_norms(Z).T)

    def _squared_norms(self, X: Array) -> Array:
        return jnp.sum(X * self.metric * X, 1, keepdims=True)

    @property
    def has_product_form(self) -> bool:
        return np.ndim(self.metric) == 0

    def from_products(self, xz: Array, xx: Array, zz: Array) -> Array:
        return self.formula(self.metric * xz, self.metric * xx, self.metric * zz)


class Linear(EuclideanKernel):
    """⟨x, z⟩."""

    def formula(self, xz: Array, xx: Array, zz: Array) -> Array:
        return xz


class Polynomial(EuclideanKernel):
    """(γ⟨x, z⟩ + coef0)^degree."""

    gamma: Array = 1.0
    degree: float = static(default=3)
    coef0: Array = 1.0

    def formula(self, xz: Array, xx: Array, zz: Array) -> Array:
        return (xz + self.coef0) ** (int(self.degree) if self.degree % 1 == 0 else self.degree)

    @property
    def positive_definite(self) -> bool | None:
        if self.degree % 1:
            return False
        return None if namespace(self.coef0) is jnp else bool(self.coef0 >= 0)


class Sigmoid(EuclideanKernel):
    """tanh(γ⟨x, z⟩ + coef0), which is indefinite in general."""

    gamma: Array = 1.0
    coef0: Array = 1.0

    def formula(self, xz: Array, xx: Array, zz: Array) -> Array:
        return jnp.tanh(xz + self.coef0)

    @property
    def positive_definite(self) -> bool | None:
        return False


class Cosine(EuclideanKernel):
    """⟨x, z⟩ / (‖x‖ ‖z‖), and 0 for a row of zeros."""

    def formula(self, xz: Array, xx: Array, zz: Array) -> Array:
        return xz * jnp.where(xx > 0, xx, 1) ** -0.5 * jnp.where(zz > 0, zz, 1) ** -0.5


@jax.custom_jvp
def _non_negative(squared: Array) -> Array:
    """Rounding alone takes a squared distance below zero, so its derivatives pass through unchanged."""
    return jnp.maximum(squared, 0)


_non_negative.defjvps(lambda tangent, *_: tangent)


class DistanceKernel(EuclideanKernel, StationaryKernel):
    """An elementwise `profile` of the squared distance."""

    def profile(self, squared: Array) -> Array:
        raise NotImplementedError

    def formula(self, xz: Array, xx: Array, zz: Array) -> Array:
        return self.profile(_non_negative(xx + zz - 2 * xz))

    def __call__(self, X: Array, Z: Array) -> Array:
        if X.shape[1] > len(Z) / 2:  # copying X would cost more than it saves
            return super().__call__(X, Z)
        # With one more column the product adds Z's norms too, which saves two passes over the block.
        # X's stay outside it: their sum is what makes XLA fuse the profile with the product.
        left = jnp.pad(X, ((0, 0), (0, 1)), constant_values=1)
        right = jnp.hstack([-2 * self.metric * Z, self._squared_norms(Z)])
        return self.profile(_non_negative(self._squared_norms(X) + _inner_products(left, right)))


class RBF(DistanceKernel):
    """exp(−γ‖x − z‖²), or exp(−Σ_f γ_f (x_f − z_f)²) with a γ for each feature.

    >>> round(RBF(gamma=0.5)(jnp.zeros((1, 2)), jnp.ones((1, 2))).item(), 3)
    0.368
    """

    gamma: Array = 1.0

    def profile(self, squared: Array) -> Array:
        return jnp.exp(-squared)


@jax.custom_jvp
def _root(squared: Array) -> Array:
    """The square root, with gradient 0 at 0, where the distance does not depend on γ."""
    return jnp.sqrt(squared)


@_root.defjvp
def _derive_root(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    root = _root(*primals)
    return root, tangents[0] * (root > 0) / jnp.where(root > 0, 2 * root, 1)


class Exponential(DistanceKernel):
    """exp(−γ‖x − z‖₂), which some textbooks call the Laplacian RBF."""

    gamma: Array = 1.0

    @property
    def metric(self) -> Array:
        return self.gamma**2

    def profile(self, squared: Array) -> Array:
        return jnp.exp(-_root(squared))

    def __call__(self, X: Array, Z: Array) -> Array:
        if not needs_differences(self, X.shape[1]):
            return EuclideanKernel.__call__(self, X, Z)  # through `formula`, which finds the repeats
        return self.profile(reduce_features(lambda x, z, gamma: (gamma * (x - z)) ** 2, X, Z, self.gamma))

    def formula(self, xz: Array, xx: Array, zz: Array) -> Array:
        shrink = 1 - 8 * jnp.finfo(xz.dtype).eps  # so that repeats are at distance zero
        return super().formula(xz, shrink * xx, shrink * zz)


def needs_differences(kernel: Kernel, n_features: int) -> bool:
    """Whether inner products are too coarse for this kernel, or for one of its parts.

    `Exponential`'s root magnifies rounding near zero: an error of 1e-6 in the square becomes one of 1e-3.
    With few features near pairs are common, and exact differences cheap. With many, the near pairs are
    repeats, whose distance is rounded to zero.
    """
    return n_features <= 16 and kernel.contains(Exponential)


class Matern(DistanceKernel):
    """The Matérn kernel with length scale 1/γ and smoothness ν = 1.5 or 2.5.

    With r = √(2ν) γ‖x − z‖₂, it is (1 + r) exp(−r) or (1 + r + r²/3) exp(−r).
    """

    gamma: Array = 1.0
    nu: float = static(default=1.5)

    def __post_init__(self) -> None:
        super().__post_init__()
        require("nu", self.nu, lambda nu: np.isin(nu, (1.5, 2.5)), "1.5 or 2.5 (for 0.5 use Exponential)")

    @property
    def metric(self) -> Array:
        return 2 * self.nu * self.gamma**2

    def profile(self, squared: Array) -> Array:
        return _matern(self.nu, squared)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _matern(nu: float, squared: Array) -> Array:
    r = _root(squared)
    return (1 + r + (squared / 3 if nu == 2.5 else 0)) * jnp.exp(-r)


@_matern.defjvp
def _derive_matern(nu: float, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """The slope in r² is a multiple of the next rougher kernel, which holds at r = 0 too."""
    rougher = _matern(1.5, *primals) if nu == 2.5 else jnp.exp(-_root(*primals))
    return _matern(nu, *primals), -tangents[0] * rougher / (4 * (nu - 1))
