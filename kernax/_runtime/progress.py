"""Watching over one fit: its time limit, its checkpoint, and what it tells the user."""

import contextlib
import threading
import time
from collections.abc import Iterator
from concurrent.futures import CancelledError
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from jax.experimental import multihost_utils

from kernax._runtime import programs
from kernax._runtime.arrays import Array
from kernax._runtime.checkpoint import Checkpoint
from kernax._runtime.display import Display
from kernax._runtime.hardware import Hardware


class Status(NamedTuple):
    """Where a solver stands."""

    gap: Array
    """The distance from optimality, in the solver's own measure."""
    n_iter: Array
    done: Array

    @classmethod
    def initial(cls, dtype: np.dtype) -> "Status":
        return cls(np.array(np.inf, dtype), np.int32(0), np.False_)


class Listener(Protocol):
    """Someone else's interest in a fit. A method that returns True asks it to stop."""

    def on_stage_begin(self, name: str) -> None: ...

    def on_iterations(self) -> bool: ...

    def on_stage_end(self, result: Any) -> bool: ...


def work_clock() -> float:
    """Seconds, not counting those spent on compiling, which the same work will not need again."""
    return time.perf_counter() - programs.seconds_spent


def agreed(*numbers: float) -> list[float]:
    """Every process of a fit must take the same steps, so all go by the first one's clock."""
    if len({device.process_index for device in Hardware.current().devices}) == 1:
        return list(numbers)
    return multihost_utils.broadcast_one_to_all(np.array(numbers, np.float32)).tolist()


class Progress:
    """`verbose` of None shows the progress of long fits, in a terminal or notebook."""

    def __init__(
        self,
        verbose: bool | None,
        max_time: float | None = None,
        checkpoint: Checkpoint | None = None,
        listener: Listener | None = None,
    ) -> None:
        self.checkpoint, self._listener = checkpoint, listener
        self.deadline = time.perf_counter() + (max_time or np.inf)
        self.display = Display(verbose, self.deadline)
        self.stopped_by: str | None = None
        """"max_time" or "callback", once the fit must wind up."""
        self.is_cancelled = False
        self.seconds_stepping = 0.0
        """The part of the work so far that could have been stopped at any moment."""
        self._wind_up = 0.0
        self._counts: dict[int, int] = {}
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        self.display.open()
        return self

    def __exit__(self, *_: object) -> None:
        self.display.close()

    @property
    def must_stop(self) -> bool:
        return self.stopped_by is not None

    @property
    def is_timed(self) -> bool:
        """Whether to plan around the deadline. Every try of a checkpointed fit must do the same work."""
        return self.deadline < np.inf and self.checkpoint is None

    def seconds_left(self) -> float:
        return agreed(self.deadline - time.perf_counter())[0] if self.deadline < np.inf else np.inf

    def may_begin(self, seconds: float = 0.0) -> bool:
        """Whether to begin work that cannot be cut short. If there is no time for it, the fit must stop."""
        # However short the limit, a fit takes one step.
        if self.seconds_stepping and self.seconds_left() < (seconds + self._wind_up if self.is_timed else 0):
            self._stop("max_time")
        return not self.must_stop

    @contextlib.contextmanager
    def leaving(self, seconds: float) -> Iterator[None]:
        """The work inside must stop this long before the deadline."""
        deadline = self.deadline
        self.deadline -= seconds
        try:
            yield
        finally:
            self.deadline = deadline
            if seconds and self.stopped_by == "max_time":
                self.stopped_by = None

    def begin_stage(self, name: str, goal: float | None, wind_up: float = 0.0) -> None:
        """`wind_up` is the seconds that the stage needs after its last step."""
        self._wind_up = wind_up
        self._counts.clear()
        self.display.begin_stage(name, goal)
        if self._listener:
            self._listener.on_stage_begin(name)

    def end_stage(self, result: Any = None) -> None:
        self._wind_up = 0.0
        if self._listener and self._listener.on_stage_end(result):
            self._stop("callback")

    def report(self, status: Status | None, share_done: float | None = None) -> None:
        """Called between steps, from any thread. An inner loop has no `status` that a user would know."""
        if self.is_cancelled:
            raise CancelledError
        if status is None:
            return
        with self._lock:
            has_advanced = self._counts.get(threading.get_ident(), 0) != status.n_iter
            self._counts[threading.get_ident()] = int(status.n_iter)
            self.display.record(sum(self._counts.values()), float(status.gap), share_done)
            if has_advanced and self._listener and self._listener.on_iterations():
                self._stop("callback")

    def _stop(self, cause: str) -> None:
        self.stopped_by = self.stopped_by or cause
