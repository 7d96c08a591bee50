"""A kernel matrix whose rows are sharded over several devices. Everything else is the same on each."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from kernax._runtime.arrays import Array, Rows, count_rows, pad, take
from kernax._runtime.hardware import ROWS
from kernax.matrices.matrix import KernelMatrix, Selection


def round_robin_order(length: int, n_devices: int) -> np.ndarray:
    """The row at each place of a buffer. Rows go round like cards, so that padding is shared evenly."""
    return np.arange(length).reshape(-1, n_devices).T.ravel()


class ShardedMatrix(KernelMatrix):
    """X is in `round_robin_order`, and each device holds one run of it. Results are whole on every device."""

    @property
    def _n_devices(self) -> int:
        return len(self.hardware.devices)

    def _on_one_device(self, **changes: Any) -> KernelMatrix:
        fields: dict[str, Any] = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        fields |= {"hardware": self.hardware.local, **changes}
        return KernelMatrix(**fields)

    def _on_each(self, function: Callable[..., Any], sharded: Any, *shared: Any) -> Any:
        """`function(this matrix without X, own part of sharded, *shared)`, which must agree across devices."""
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
        places, X = jnp.arange(-(-len(rows) // self._n_devices) * self._n_devices), self.fetch(rows)

        def there(matrix: KernelMatrix, places: Array, X: Rows, V: Array) -> Array:
            values = matrix.replace(X=X).product(V, Selection(places, len(places)))
            return lax.all_gather(values, ROWS, tiled=True)

        def back(matrix: KernelMatrix, places: Array, X: Rows, V: Array, amounts: Array) -> Array:
            sums, _ = matrix.replace(X=X).round_trip(places, V, lambda _, own: (own, None), amounts[places])
            return lax.psum(sums, ROWS)

        amounts, notes = respond(self._on_each(there, places, X, V)[: len(rows)], per_row)
        return self._on_each(back, places, X, V, pad(amounts, len(places))), notes
