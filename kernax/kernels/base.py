"""What a kernel is, and the ways to combine kernels."""

import dataclasses
from collections.abc import Callable, Sequence
from numbers import Real

import jax
import jax.numpy as jnp
import numpy as np

from kernax._runtime.arrays import Array, Rows
from kernax._runtime.checks import require_non_negative
from kernax._runtime.pytree import PyTree, mixed, static


class Kernel(PyTree):
    """A kernel. Subclass it, list the hyperparameters as fields and write `__call__`.

    >>> import jax.numpy as jnp
    >>> class Tanimoto(Kernel):
    ...     def __call__(self, X, Z):
    ...         shared = X @ Z.T
    ...         return shared / (X.sum(1)[:, None] + Z.sum(1) - shared)
    >>> bits = jnp.array([[1.0, 1.0], [1.0, 0.0]])
    >>> (2 * Tanimoto())(bits, bits).tolist()
    [[2.0, 1.0], [1.0, 2.0]]

    The other methods are optional. They tell the library what it may assume.
    """

    __array_ufunc__ = None  # so that a NumPy scalar times a kernel reaches __rmul__

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            is_vector = isinstance(value, list | tuple) and all(isinstance(entry, Real) for entry in value)
            if is_vector and not field.metadata.get("static"):
                object.__setattr__(self, field.name, np.array(value, float))

    def __call__(self, X: Rows, Z: Rows) -> Array:
        """The matrix of k(x, z) over the rows x of X and z of Z."""
        raise NotImplementedError(f"{type(self).__name__} must define __call__(self, X, Z).")

    def diagonal(self, X: Rows) -> Array:
        """k(x, x) for each row of X."""
        batches_of_one = jax.tree.map(lambda leaf: leaf[:, None], X)
        return jax.vmap(self)(batches_of_one, batches_of_one)[:, 0, 0]

    def validate(self, X: Rows) -> None:
        """Raise a ValueError if the hyperparameters are invalid, or do not suit X."""

    def shift_invariant(self, n_features: int) -> np.ndarray:
        """For each feature, whether adding a constant to it leaves the kernel unchanged."""
        return np.zeros(n_features, bool)

    @property
    def positive_definite(self) -> bool | None:
        """Whether every Gram matrix is positive semi-definite, or None if that is not known."""
        return None

    @property
    def has_product_form(self) -> bool:
        """Whether `from_products` can stand in for the rows, as wide sparse data needs."""
        return False

    def from_products(self, xz: Array, xx: Array, zz: Array) -> Array:
        """The kernel from ⟨x, z⟩, ⟨x, x⟩ and ⟨z, z⟩, entry by entry."""
        raise NotImplementedError

    @property
    def parts(self) -> list["Kernel"]:
        """The kernels that this one is made of."""
        return [field for field in vars(self).values() if isinstance(field, Kernel)]

    def contains(self, kind: type) -> bool:
        return isinstance(self, kind) or any(part.contains(kind) for part in self.parts)

    def on(self, columns: int | Sequence[int]) -> "OnColumns":
        """This kernel, seeing only the features at the positions `columns`."""
        positions = np.atleast_1d(columns)
        if positions.dtype.kind not in "iu" or positions.ndim != 1:
            raise ValueError(f"columns must be one or more integer positions, but is {columns!r}.")
        return OnColumns(self, tuple(positions.tolist()))

    def after(self, feature_map: Callable[[Rows], Rows]) -> "Mapped":
        """k(g(x), g(z)), where g maps one row. If it is a pytree, gradients reach its arrays."""
        if not callable(feature_map):
            raise TypeError(f"feature_map must be callable on one row, but is {feature_map!r}.")
        return Mapped(self, feature_map)

    def __add__(self, other: "Kernel") -> "Kernel":
        return Sum(self, other) if isinstance(other, Kernel) else NotImplemented

    def __mul__(self, other: "Kernel | Array") -> "Kernel":
        return Product(self, other) if isinstance(other, Kernel) else Scaled(self, other)

    __rmul__ = __mul__


class _Combination(Kernel):
    """Kernels combined entry by entry: the result has each property that all its parts have."""

    def combine(self, *values: Array) -> Array:
        raise NotImplementedError

    def __call__(self, X: Rows, Z: Rows) -> Array:
        return self.combine(*(part(X, Z) for part in self.parts))

    def from_products(self, xz: Array, xx: Array, zz: Array) -> Array:
        return self.combine(*(part.from_products(xz, xx, zz) for part in self.parts))

    def validate(self, X: Rows) -> None:
        for part in self.parts:
            part.validate(X)

    def shift_invariant(self, n_features: int) -> np.ndarray:
        return np.all([part.shift_invariant(n_features) for part in self.parts], axis=0)

    @property
    def positive_definite(self) -> bool | None:
        verdicts = {part.positive_definite for part in self.parts}
        return False if False in verdicts else None if None in verdicts else True

    @property
    def has_product_form(self) -> bool:
        return all(part.has_product_form for part in self.parts)


class Sum(_Combination):
    """k₁(x, z) + k₂(x, z), written `first + second`."""

    first: Kernel
    second: Kernel

    def combine(self, *values: Array) -> Array:
        return values[0] + values[1]


class Product(_Combination):
    """k₁(x, z) · k₂(x, z), written `first * second`."""

    first: Kernel
    second: Kernel

    def combine(self, *values: Array) -> Array:
        return values[0] * values[1]


class Scaled(_Combination):
    """s · k(x, z) for s ≥ 0, written `scale * kernel`."""

    kernel: Kernel
    scale: Array

    def combine(self, *values: Array) -> Array:
        return self.scale * values[0]

    def validate(self, X: Rows) -> None:
        require_non_negative("A kernel's multiplier", self.scale)
        super().validate(X)


class OnColumns(Kernel):
    """A kernel on some of the features, written `kernel.on(columns)`."""

    kernel: Kernel
    columns: tuple[int, ...] = static()

    def __call__(self, X: Array, Z: Array) -> Array:
        return self.kernel(X[:, self.columns], Z[:, self.columns])

    def validate(self, X: Array) -> None:
        if not all(-X.shape[1] <= column < X.shape[1] for column in self.columns):
            raise ValueError(f"The kernel is on columns {self.columns}, but X has {X.shape[1]} features.")
        self.kernel.validate(X[:, self.columns])

    def shift_invariant(self, n_features: int) -> np.ndarray:
        invariant = np.ones(n_features, bool)
        invariant[list(self.columns)] = self.kernel.shift_invariant(len(self.columns))
        return invariant

    @property
    def positive_definite(self) -> bool | None:
        return self.kernel.positive_definite


class EmbeddingKernel(Kernel):
    """An `inner` kernel on mapped rows. A product maps each row once, not once for each tile."""

    @property
    def inner(self) -> Kernel:
        raise NotImplementedError

    def embed(self, X: Rows) -> Rows:
        raise NotImplementedError

    def embed_pair(self, X: Rows, Z: Rows) -> tuple[Rows, Rows]:
        """Near the origin if the inner kernel allows, since distances round badly far from it."""
        X, Z = self.embed(X), self.embed(Z)
        if getattr(Z, "ndim", None) != 2:
            return X, Z
        origin = jax.lax.stop_gradient(jnp.median(Z[:9], axis=0)) * self.inner.shift_invariant(Z.shape[1])
        return X - origin, Z - origin

    def __call__(self, X: Rows, Z: Rows) -> Array:
        return self.inner(*self.embed_pair(X, Z))

    @property
    def positive_definite(self) -> bool | None:
        return self.inner.positive_definite


class Mapped(EmbeddingKernel):
    """A kernel on the features that a function gives each row, written `kernel.after(feature_map)`."""

    kernel: Kernel
    feature_map: Callable[[Rows], Rows] = mixed()

    @property
    def inner(self) -> Kernel:
        return self.kernel

    def embed(self, X: Rows) -> Rows:
        return jax.tree.map(
            lambda leaf: leaf[:, None] if leaf.ndim == 1 else leaf, jax.vmap(self.feature_map)(X)
        )

    def validate(self, X: Rows) -> None:
        try:
            some = self.embed(jax.tree.map(lambda leaf: leaf[:2], X))
        except (TypeError, IndexError) as error:
            raise ValueError(
                f"feature_map failed on a row of X ({error}). It is given one row at a time, as a JAX array."
            ) from error
        self.kernel.validate(some)


class VectorKernel(Kernel):
    """A kernel on the rows of a matrix, whose `gamma` is one number or one for each feature."""

    def validate(self, X: Array) -> None:
        name, gamma = type(self).__name__, getattr(self, "gamma", 1.0)
        if getattr(X, "ndim", None) != 2:
            raise ValueError(f"{name} needs a 2-D array of rows. For a single feature, use X[:, None].")
        require_non_negative("gamma", gamma)
        if np.shape(gamma) not in ((), X.shape[1:]):
            raise ValueError(
                f"gamma has shape {np.shape(gamma)}, but X has {X.shape[1]} features. "
                "Give one number, or one for each feature."
            )

    @property
    def positive_definite(self) -> bool | None:
        return True


class StationaryKernel(VectorKernel):
    """A kernel that depends on x − z alone."""

    def shift_invariant(self, n_features: int) -> np.ndarray:
        return np.ones(n_features, bool)
