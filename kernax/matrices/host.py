"""Kernel values that only Python can compute, fetched from inside compiled programs."""

import itertools
import weakref
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kernax._runtime.arrays import Array, Rows
from kernax._runtime.pytree import static
from kernax.kernels import Kernel

BlockFunction = Callable[[np.ndarray, np.ndarray], np.ndarray]

# A program holds a function's number, not the function, so that new data compiles nothing.
_functions: weakref.WeakValueDictionary[int, BlockFunction] = weakref.WeakValueDictionary()
_numbers = itertools.count()


class HostKernel(Kernel):
    """A kernel whose rows are positions, and whose blocks come from a Python function of them."""

    number: Array
    one: Array = 1.0
    """Takes on the dtype that the blocks should have."""

    @classmethod
    def of(cls, function: BlockFunction) -> "HostKernel":
        """The caller keeps `function` alive for as long as the kernel is used."""
        number = next(_numbers)
        _functions[number] = function
        return cls(np.int32(number))

    def __call__(self, X: Array, Z: Array) -> Array:
        return self._fetch(lambda function, x, z: function(x, z), (len(X), len(Z)), X, Z)

    def diagonal(self, X: Array) -> Array:
        def along_diagonal(function: BlockFunction, x: np.ndarray) -> np.ndarray:
            return np.concatenate([np.diag(function(few, few)) for few in np.split(x, range(72, len(x), 72))])

        return self._fetch(along_diagonal, (len(X),), X)

    def _fetch(self, compute: Callable[..., np.ndarray], shape: tuple[int, ...], *positions: Array) -> Array:
        dtype = jnp.result_type(self.one)
        words = (*shape, dtype.itemsize // 4)

        # Values travel as bits: the thread that runs this is outside enable_x64, and would round them.
        def callback(number: Array, *positions: Array) -> np.ndarray:
            values = compute(_functions[int(number)], *map(np.asarray, positions))
            return np.ascontiguousarray(values, dtype).view(np.uint32).reshape(words)

        result = jax.ShapeDtypeStruct(words, np.uint32)
        bits = jax.pure_callback(callback, result, self.number, *positions, vmap_method="sequential")
        return lax.bitcast_convert_type(bits, dtype).reshape(shape)


class PythonKernel(Kernel):
    """A model's kernel, when that is a plain function of two batches of rows of any kind."""

    function: Callable[[Rows, Rows], Array] = static()

    def __call__(self, X: Rows, Z: Rows) -> Array:
        return self.function(X, Z)
