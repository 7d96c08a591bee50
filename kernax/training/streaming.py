"""Cutting a task's rows into chunks."""

import dataclasses

import numpy as np

from kernax._runtime.arrays import bucket
from kernax.matrices.matrix import KernelMatrix
from kernax.matrices.source import BYTES_PER_ROW, Source
from kernax.solvers.sgd.chunks import Chunk, StreamedRows
from kernax.training.plan import Plan
from kernax.training.task import Task

# The sample must outvote the noise of the other rows in every direction of the basis.
SAMPLE_PER_WEIGHT = 8


def rows_that_fit(row_length: int, room: int) -> int:
    """A row in a chunk has about four copies in float64, and what a solver keeps for it."""
    return room // (32 * row_length + BYTES_PER_ROW)


@dataclasses.dataclass(frozen=True)
class Chunking:
    task: Task
    edges: np.ndarray
    sample: Source
    """The first rows, on which the basis is built."""
    least_length: int

    @classmethod
    def of(cls, task: Task, plan: Plan) -> "Chunking":
        source = task.source
        machine = source.machine._replace(reserved=plan.memory)
        sizes, row_length = machine.hardware.sizes, task.y.shape[1] + source.row_length
        room = rows_that_fit(row_length, machine.free)
        # Two chunks are held at once.
        most = max(bucket(min(sizes.chunk_entries // row_length, room)), sizes.least_streamed_rows) // 2
        edges = np.linspace(0, source.size, -(-source.size // most) + 1).astype(int)
        sample_size = min(max(edges[1], min(SAMPLE_PER_WEIGHT * plan.size, room)), source.size)
        return cls(task, edges, source.select(np.arange(sample_size)), bucket(min(most, sizes.sample_rows)))

    def against(self, matrix: KernelMatrix) -> StreamedRows:
        """The rows, against the centres of the sample's `matrix`."""
        task, source = self.task, self.task.source

        def load(positions: np.ndarray, cost: np.ndarray, length: int) -> Chunk:
            own = dataclasses.replace(source, index=source.index[positions], shift=self.sample.origin)
            return Chunk.of(own, task.y[positions], cost, matrix, length)

        return StreamedRows(load, task.weights, task.C, self.edges, self.sample.size, self.least_length)
