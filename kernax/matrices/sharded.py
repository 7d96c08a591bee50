"""A kernel matrix whose rows are shared among several devices. Everything else is the same on each."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from kernax._runtime.arrays import Array, Rows, bucket, count_rows, pad, take
from kernax._runtime.hardware import ROWS
from kernax._runtime.pytree import static
from kernax.matrices.matrix import KernelMatrix, Selection


def shard_length(length: int, n_devices: int) -> int:
    """Each device's share of `length` rows. An uneven share is rounded up to a length that tiles well."""
    return length // n_devices if length % n_devices == 0 else bucket(-(-length // n_devices), at_least=9)


def round_robin_order(length: int, n_devices: int) -> np.ndarray:
    """The row at each place of a sharded buffer. The devices take turns, so they share the padding too."""
    return np.arange(n_devices * shard_length(length, n_devices)).reshape(-1, n_devices).T.ravel()


class ShardedMatrix(KernelMatrix):
    """X is in `round_robin_order`, and each device holds one run of it. Results are whole on every device."""

    length: int = static(default=0)
    """X may be longer than this, if the devices do not divide it."""

    @property
    def height(self) -> int:
        return self.length

    @property
    def _n_devices(self) -> int:
        return len(self.hardware.devices)

    def _on_one_device(self, **changes: Any) -> KernelMatrix:
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(KernelMatrix)}
        return KernelMatrix(**fields).replace(hardware=self.hardware.local, **changes)

    def _on_each(self, function: Callable[..., Any], sharded: Any, *shared: Any) -> Any:
        """`function(this matrix without X, a part of sharded, *shared)`, which must agree on all."""
        whole, parts = PartitionSpec(), PartitionSpec(ROWS)
        specs = (whole, parts, *[whole] * len(shared))
        mapped = jax.shard_map(
            function, mesh=self.hardware.mesh, in_specs=specs, out_specs=whole, check_vma=False
        )
        return mapped(self._on_one_device(X=None), sharded, *shared)

    def between_columns(self) -> KernelMatrix:
        return self._on_one_device().between_columns()

    def fetch(self, rows: Array) -> Rows:
        def collect(_: KernelMatrix, X: Rows, rows: Array) -> Rows:
            is_own = rows % self._n_devices == lax.axis_index(ROWS)
            return jax.tree.map(
                lambda leaf: lax.psum(jnp.where(is_own, leaf.T, 0).T, ROWS).astype(leaf.dtype),
                take(X, rows // self._n_devices),
            )

        return self._on_each(collect, self.X, rows)

    def product(self, V: Array, rows: Selection | None = None, columns: Selection | None = None) -> Array:
        rows, length = rows or self.rows, count_rows(self.X)

        def own_rows(matrix: KernelMatrix, X: Rows, V: Array, is_wanted: Array, columns: Selection) -> Array:
            own = Selection.where(
                is_wanted.reshape(-1, self._n_devices)[:, lax.axis_index(ROWS)], count_rows(X)
            )
            values = own.scatter(matrix.replace(X=X).product(V, own, columns))
            return lax.all_gather(values, ROWS, axis=1).reshape(length, -1)

        return take(
            self._on_each(own_rows, self.X, V, rows.marks(length), columns or self.columns), rows.index
        )

    def round_trip(
        self, rows: Array, V: Array, respond: Callable[[Array, Any], tuple[Array, Any]], per_row: Any
    ) -> tuple[Array, Any]:
        places, X = jnp.arange(self._n_devices * shard_length(len(rows), self._n_devices)), self.fetch(rows)

        def there(matrix: KernelMatrix, places: Array, X: Rows, V: Array) -> Array:
            values = matrix.replace(X=X).product(V, Selection(places, len(places)))
            return lax.all_gather(values, ROWS, tiled=True)

        def back(matrix: KernelMatrix, places: Array, X: Rows, V: Array, amounts: Array) -> Array:
            sums, _ = matrix.replace(X=X).round_trip(places, V, lambda _, own: (own, None), amounts[places])
            return lax.psum(sums, ROWS)

        amounts, notes = respond(self._on_each(there, places, X, V)[: len(rows)], per_row)
        return self._on_each(back, places, X, V, pad(amounts, len(places))), notes
