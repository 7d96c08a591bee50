"""Tasks whose rows are taken a chunk at a time."""

import dataclasses
import math

import numpy as np
import optax

from kernax._arrays import bucket
from kernax._hardware import Hardware
from kernax.matrices.memory import is_large_file
from kernax.matrices.source import BYTES_PER_ROW
from kernax.solvers.bases import Basis
from kernax.solvers.driver import Settings, Solution
from kernax.solvers.sgd import rounds
from kernax.solvers.sgd.stream import Chunk, Learner, solve_streamed
from kernax.training.basis import on_basis
from kernax.training.task import Task

# Beyond this many targets, steps that remember nothing are also the quicker way.
MOST_REMEMBERED = 2**23
# A streamed chunk's rows and targets together have at most this many numbers.
CHUNK_ENTRIES = 2**22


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
    affordable = min(CHUNK_ENTRIES // row_length, source.budget // (32 * row_length + BYTES_PER_ROW))
    most = max(bucket(affordable) // 2, 2304)
    parts = np.linspace(0, source.size, -(-source.size // most) + 1).astype(int)
    # The first chunk also serves as the preconditioner's sample.
    first = task._replace(source=source.select(np.arange(parts[1])))

    def learn(basis: Basis, start: Solution | None) -> Solution:
        def load(number: int) -> Chunk:
            rows = slice(*parts[number : number + 2])
            own = dataclasses.replace(source, index=source.index[rows], shift=first.source.origin)
            return Chunk.of(
                own, task.y[rows], task.C * task.weights[rows], basis.matrix, bucket(parts[1] + 1)
            )

        total_cost = task.C * task.weights.sum()
        begun = Learner.start(basis, task.loss, load(0), total_cost, settings.fit_intercept, optimizer, start)
        return solve_streamed(*begun, load, len(parts) - 1, source.size, settings)

    return on_basis(first, settings.tol or rounds.DEFAULT_TOL, settings, learn, init)
