"""Models that float32 cannot hold, such as those whose large coefficients nearly cancel."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap

from kernax._runtime.arrays import Array, Rows, cast, count_rows, on_host, take
from kernax.kernels import Kernel, Linear
from kernax.kernels.base import StationaryKernel
from kernax.matrices.products import matvec

PROBE_ROWS = 72


def float32_error(kernel: Kernel, centers: Rows, coef: np.ndarray, intercept: np.ndarray, X: Rows) -> Array:
    """For each target, about how far float32 would move the model's values on rows like X.

    float64 must be enabled. The usual kernels have a formula for it, which spares compiling a program.
    """
    eps, probe = np.finfo(np.float32).eps, on_host(take(X, _evenly(count_rows(X))))
    if type(kernel) is Linear:
        terms = np.abs(probe).max(0) @ np.abs(on_host(centers)).T @ np.abs(coef)
    elif isinstance(kernel, StationaryKernel):
        # Distances come from inner products, whose rounding grows with the distance from the middle.
        metric = on_host(getattr(kernel, "metric", getattr(kernel, "gamma", 1.0) ** 2))
        distance = np.median(np.sum(metric * (probe - np.median(probe, axis=0)) ** 2, axis=1))
        terms = (1 + distance) * np.linalg.norm(coef, axis=0)
    else:
        precise = on_host(matvec(kernel, probe, centers, coef))
        coarse = on_host(matvec(*cast((kernel, probe, centers, coef), np.dtype(np.float32))))
        terms = np.nan_to_num(np.abs(coarse - precise).max(0), nan=np.inf) / eps
    return eps * (terms + np.abs(intercept))


def _evenly(n_rows: int) -> np.ndarray:
    return np.linspace(0, n_rows - 1, PROBE_ROWS).astype(int)


def in_float64(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """A `function` that treats each row on its own, computed in float64 inside a float32 trace.

    JAX cannot transform such a region from outside, so each transformation is done within it.
    """

    @custom_vmap
    def evaluate(X: Array) -> Array:
        with jax.enable_x64(True):
            return function(X.astype(np.float64)).astype(np.float32)

    @evaluate.def_vmap
    def evaluate_batches(_: int, __: list[bool], batches: Array) -> tuple[Array, bool]:
        values = evaluate(batches.reshape(-1, *batches.shape[2:]))
        return values.reshape(*batches.shape[:2], *values.shape[1:]), True

    def slopes(X: Array) -> Array:
        """rows × the shape of a row's value × features. Reverse mode fails to compile in such a region."""

        def along(unit: Array) -> Array:
            return jax.jvp(function, (X,), (jnp.broadcast_to(unit, X.shape),))[1]

        return jnp.moveaxis(jax.lax.map(along, jnp.eye(X.shape[1], dtype=X.dtype)), 0, -1)

    differentiable = jax.custom_jvp(lambda X: evaluate(X))

    @differentiable.defjvp
    def derive(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
        change = jnp.einsum("i...f,if->i...", in_float64(slopes)(*primals), *tangents, precision="highest")
        return differentiable(*primals), change

    return differentiable
