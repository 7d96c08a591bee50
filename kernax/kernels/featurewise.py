"""Kernels that add or multiply one term for each feature."""

import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import lax
from scipy import sparse

from kernax._runtime.arrays import Array, namespace
from kernax._runtime.checks import require, require_non_negative
from kernax._runtime.pytree import static
from kernax.kernels.base import StationaryKernel, VectorKernel

# Features are copied as they are regrouped, so wider rows are taken this many at a time.
PANEL = 4096

type Term = Callable[[Array, Array, Array], Array]


def reduce_features(term: Term, X: Array, Z: Array, gamma: Array, multiply: bool = False) -> Array:
    """Σ_f or Π_f of term(x_f, z_f, γ_f) for every pair of rows, with no rows × rows × features array."""
    n_panels, n_left = divmod(X.shape[1], PANEL)
    start = jnp.full((len(X), len(Z)), multiply, jnp.result_type(X, Z, gamma, float))
    parts = (X, Z, jnp.broadcast_to(gamma, (1, X.shape[1])))

    def include_panel(number: Array, total: Array) -> Array:
        panel = [lax.dynamic_slice_in_dim(part, number * PANEL, PANEL, axis=1) for part in parts]
        return _include_features(term, panel, total, multiply)

    total = lax.fori_loop(0, n_panels, include_panel, start) if n_panels else start
    rest = [part[:, n_panels * PANEL :] for part in parts]
    return _include_features(term, rest, total, multiply) if n_left else total


def _include_features(term: Term, parts: Sequence[Array], start: Array, multiply: bool) -> Array:
    """Add or multiply the terms of X, Z and γ, which are the `parts`, into `start`."""
    dtype, n_features = start.dtype, parts[0].shape[1]
    # Each pass over the block takes a group of features, padded with some whose γ is 0. XLA's code is five
    # to ten times slower for one pass, or for more than two unless their groups are of 16.
    size = min(-(-n_features // 2), 16)
    n_passes = max(-(-n_features // size), 2)
    padding = ((0, 0), (0, n_passes * size - n_features))
    features = [jnp.pad(part.astype(dtype), padding).T.reshape(n_passes, size, -1) for part in parts]

    def include(total: Array, group: list[Array]) -> tuple[Array, None]:
        for x, z, weight in zip(*group, strict=True):
            value = term(x[:, None], z, weight)
            total = total * value if multiply else total + value
        return total, None

    return lax.scan(include, start, features)[0]


class DistanceSum(VectorKernel):
    """A function of Σ_f γ_f·d(x_f, z_f), where d(x, 0) = |x| and d(γx, γz) = γ·d(x, z).

    So on sparse rows, only the features that two rows share need any work.
    """

    gamma: Array = 1.0

    def term(self, x: Array, z: Array) -> Array:
        """d(x, z), entry by entry."""
        raise NotImplementedError

    def from_distance(self, distance: Array) -> Array:
        return jnp.exp(-distance)

    def distance(self, X: Array, Z: Array) -> Array:
        return reduce_features(lambda x, z, gamma: gamma * self.term(x, z), X, Z, self.gamma)

    def __call__(self, X: Array, Z: Array) -> Array:
        return self.from_distance(self.distance(X, Z))


class Laplacian(DistanceSum, StationaryKernel):
    """exp(−γ‖x − z‖₁), as in scikit-learn."""

    def term(self, x: Array, z: Array) -> Array:
        return abs(x - z)


class BSpline(StationaryKernel):
    """Π_f B(γ(x_f − z_f)) / B(0), where B is the centred B-spline of an odd degree.

    It is zero once any feature differs by (degree + 1) / 2γ.
    """

    gamma: Array = 1.0
    degree: int = static(default=3)

    def __post_init__(self) -> None:
        super().__post_init__()
        # Even degrees are indefinite, and past 15 the alternating sum below loses float32's digits.
        require(
            "A B-spline's degree", self.degree, lambda n: (n % 2 == 1) & (n > 0) & (n < 16), "odd, 1 to 15"
        )

    def _spline(self, t: Array) -> Array:
        degree = int(self.degree)
        radius = (degree + 1) // 2
        return sum(
            float((-1) ** j * math.comb(degree + 1, j)) * jnp.maximum(radius - j - jnp.abs(t), 0) ** degree
            for j in range(radius)
        )

    def __call__(self, X: Array, Z: Array) -> Array:
        def factor(x: Array, z: Array, gamma: Array) -> Array:
            return self._spline(gamma * (x - z)) / self._spline(0.0)

        return reduce_features(factor, X, Z, self.gamma, multiply=True)


class AdditiveChi2(DistanceSum):
    """−γ Σ_f (x_f − z_f)² / (x_f + z_f) on non-negative features. It is indefinite."""

    def term(self, x: Array, z: Array) -> Array:
        return (x - z) ** 2 / namespace(x, z).where(x + z > 0, x + z, 1)

    def from_distance(self, distance: Array) -> Array:
        return -distance

    def validate(self, X: Array) -> None:
        super().validate(X)
        require_non_negative("With a χ² kernel, X", X.data if sparse.issparse(X) else X)

    @property
    def positive_definite(self) -> bool | None:
        return False


class Chi2(AdditiveChi2):
    """exp(−γ Σ_f (x_f − z_f)² / (x_f + z_f)), for histograms and other non-negative features."""

    def from_distance(self, distance: Array) -> Array:
        return jnp.exp(-distance)

    @property
    def positive_definite(self) -> bool | None:
        return True
