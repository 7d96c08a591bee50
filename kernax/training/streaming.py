"""Tasks whose rows are taken a chunk at a time."""

import dataclasses
import math

import numpy as np
import optax

from kernax._runtime.arrays import bucket
from kernax._runtime.hardware import Hardware
from kernax._runtime.machine import is_large_file
from kernax.bases.basis import Basis
from kernax.matrices.source import BYTES_PER_ROW
from kernax.solvers.driver import Settings, Solution
from kernax.solvers.sgd import rounds
from kernax.solvers.sgd.chunks import Chunk, StreamedRows
from kernax.solvers.sgd.epochs import solve_streamed
from kernax.training.basis import on_basis
from kernax.training.task import Task

# Beyond this many targets, steps that remember nothing are also the quicker way.
MOST_REMEMBERED = 2**23
# A streamed chunk's rows and targets together have at most this many numbers.
CHUNK_ENTRIES = 2**22
# A sample that stands for all the rows has this many, unless they are long.
SAMPLE_ROWS = 18432
SAMPLE_PER_WEIGHT = 8


def should_stream(X: object, y_shape: tuple[int, int], budget: int) -> bool:
    """Whether the stochastic solver should take the rows a chunk at a time."""
    size, n_targets = getattr(X, "nbytes", 0), y_shape[0] * y_shape[1]
    if y_shape[0] <= 4608:
        return False
    is_wide = n_targets > MOST_REMEMBERED and not Hardware.current().is_gpu
    return is_large_file(X) or is_wide or size + BYTES_PER_ROW * n_targets > budget


def solve_in_chunks(
    task: Task, settings: Settings, optimizer: optax.GradientTransformation | None, init: Solution | None
) -> Solution:
    source = task.source
    row_length = task.y.shape[1] + math.prod(getattr(source.rows, "shape", ())[1:])
    room = source.budget // (32 * row_length + BYTES_PER_ROW)
    most = max(bucket(min(CHUNK_ENTRIES // row_length, room)) // 2, 2304)
    edges = np.linspace(0, source.size, -(-source.size // most) + 1).astype(int)
    # The sample must be able to outvote the noise of the other rows in every direction of the basis.
    n_weights = row_length - task.y.shape[1] if task.centers is None else len(task.centers)
    sample_size = int(min(max(edges[1], min(SAMPLE_PER_WEIGHT * n_weights, room)), source.size))
    first = task._replace(source=source.select(np.arange(sample_size)))

    def learn(basis: Basis, start: Solution | None) -> Solution:
        def load(positions: np.ndarray, cost: np.ndarray, length: int) -> Chunk:
            own = dataclasses.replace(source, index=source.index[positions], shift=first.source.origin)
            return Chunk.of(own, task.y[positions], cost, basis.matrix, length)

        rows = StreamedRows(load, task.weights, task.C, edges, sample_size, bucket(min(most, SAMPLE_ROWS)))
        return solve_streamed(basis, task.loss, rows, settings, optimizer, start)

    return on_basis(first, settings.tol or rounds.DEFAULT_TOL, settings, learn, init)
