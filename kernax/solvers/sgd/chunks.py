"""Rows that are read a chunk at a time."""

import dataclasses
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import jax
import numpy as np

from kernax._runtime.arrays import Array, bucket, pad
from kernax._runtime.hardware import for_thread
from kernax.matrices.buffers import build_matrix
from kernax.matrices.matrix import KernelMatrix
from kernax.matrices.source import Source


class Chunk(NamedTuple):
    """Some rows against the centres. `y` and `cost` are padded, and padding has no cost."""

    matrix: KernelMatrix
    y: Array
    cost: Array

    @classmethod
    def of(cls, source: Source, y: Array, cost: Array, like: KernelMatrix, length: int) -> "Chunk":
        """The source's rows in a buffer of `length`, against the centres of `like`."""
        matrix = build_matrix(
            like.kernel, source.rows, source.index, like.Z, like.n_columns, source.origin, like.dtype, length
        )
        y = np.asarray(y).reshape(source.size, -1).take(np.arange(length), 0, mode="clip")
        return cls(matrix, *jax.device_put((y, pad(cost, length)[:, None])))


class StreamedRows(NamedTuple):
    """Rows in random order, of which only a few can be held at once."""

    load: Callable[[np.ndarray, np.ndarray, int], Chunk]
    """The rows at some positions, with these costs, in a buffer of some length."""
    weights: np.ndarray
    C: float
    edges: np.ndarray
    """Where each chunk starts, and where the last one ends."""
    sample_size: int
    least_length: int
    """Buffers are no shorter than this, so that small problems share their programs."""

    @property
    def n_chunks(self) -> int:
        return len(self.edges) - 1

    def chunk(self, number: int) -> Chunk:
        positions = np.arange(*self.edges[number : number + 2])
        return self.load(positions, self.C * self.weights[positions], self._length(np.diff(self.edges).max()))

    def sample(self, positions: np.ndarray, stands_for: Array) -> Chunk:
        return self.load(
            positions, self.C * self.weights[positions] * stands_for, self._length(self.sample_size)
        )

    def _length(self, size: int) -> int:
        return max(bucket(size), self.least_length)


@dataclasses.dataclass
class Reader:
    """Goes through the chunks in a new order each epoch, and reads one ahead."""

    rows: StreamedRows
    thread: ThreadPoolExecutor
    coming: dict[int, Future[tuple[Chunk, int, int]]] = dataclasses.field(default_factory=dict)

    def __call__(self, count: int) -> tuple[Chunk, int, int]:
        """The chunk that comes after `count` others, and where it starts and stops."""
        found = self.coming.pop(count).result() if count in self.coming else self._read(count)
        self.coming[count + 1] = self.thread.submit(for_thread(self._read), count + 1)
        return found

    def one_epoch(self) -> Iterator[Chunk]:
        return (self(count)[0] for count in range(self.rows.n_chunks))

    def _read(self, count: int) -> tuple[Chunk, int, int]:
        epoch, turn = divmod(count, self.rows.n_chunks)
        number = int(np.random.default_rng(epoch).permutation(self.rows.n_chunks)[turn])
        return self.rows.chunk(number), self.rows.edges[number], self.rows.edges[number + 1]
