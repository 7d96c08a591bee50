"""The line on which a long fit says what it is doing."""

__lazy_modules__ = ["tqdm.auto"]

import math
import sys
import threading
import time
from typing import Any, NamedTuple

from tqdm.auto import tqdm

SECONDS_BEFORE_SHOWING = 2.0
SECONDS_BETWEEN_UPDATES = 0.5


class Reading(NamedTuple):
    time: float
    n_iter: int
    gap: float
    share_done: float | None


class Display:
    """A thread of its own redraws the line, so that it stays alive while one long program runs."""

    def __init__(self, verbose: bool | None, deadline: float) -> None:
        self._is_verbose, self._deadline = bool(verbose), deadline
        self._delay = _seconds_before_showing(verbose)
        self._began = self._stage_began = time.perf_counter()
        self._stage, self._n_stages, self._note = "reading the data", 0, ""
        self._goal: float | None = None
        self._readings: list[Reading] = []
        self._line: Any = None
        self._closed, self._lock = threading.Event(), threading.Lock()

    def open(self) -> None:
        if self._delay < math.inf:
            threading.Thread(target=self._keep_drawing, daemon=True).start()

    def close(self) -> None:
        self._draw()
        with self._lock:
            self._closed.set()
            if self._line is not None:
                self._line.close()

    def announce(self, plan: object) -> None:
        """With `verbose=True`, print lines that stay."""
        if self._is_verbose and self._delay < math.inf:
            tqdm.write(str(plan), sys.stderr)

    def begin_stage(self, name: str, goal: float | None) -> None:
        self._stage, self._goal, self._readings = name, goal, []
        self._n_stages += 1
        self._stage_began = time.perf_counter()
        self._draw()

    def note(self, text: str) -> None:
        """Something to show until the next note, such as the held-out loss."""
        self._note = text

    def record(self, n_iter: int, gap: float, share_done: float | None) -> None:
        if self._delay < math.inf:
            self._readings.append(Reading(time.perf_counter(), n_iter, gap, share_done))

    def describe(self) -> str:
        parts = [f"stage {self._n_stages}, {self._stage}" if self._n_stages > 1 else self._stage]
        readings = self._readings
        if not readings:
            parts += ["preparing"] if self._n_stages else []
        elif self._goal is None:
            parts.append(f"step {readings[-1].n_iter:,}")
        else:
            _, n_iter, gap, _ = readings[-1]
            measured = f"gap {gap:.2g}" if math.isfinite(gap) else "gap not known yet"
            parts.append(f"iteration {n_iter:,}, {measured} (goal {self._goal:g})")
        parts += [self._note] if self._note else []
        now = time.perf_counter()
        left = min(estimate_end(self._stage_began, readings, self._goal), self._deadline) - now
        timing = f"{_duration(now - self._began)} so far"
        return "; ".join(
            [*parts, f"{timing}, about {_duration(left)} left" if 0 < left < math.inf else timing]
        )

    def _keep_drawing(self) -> None:
        while not self._closed.wait(SECONDS_BETWEEN_UPDATES):
            self._draw()

    def _draw(self) -> None:
        with self._lock:
            if self._closed.is_set() or time.perf_counter() < self._began + self._delay:
                return
            text = f"kernax: {self.describe()}"
            if self._line is None:
                self._line = tqdm(desc=text, bar_format="{desc}", leave=self._is_verbose)
            self._line.set_description_str(text)


def estimate_end(began: float, readings: list[Reading], goal: float | None) -> float:
    """When the stage should end: from its share done, or else from how fast its gap has lately fallen."""
    if readings and readings[-1].share_done:
        return began + (readings[-1].time - began) / readings[-1].share_done
    known = [reading for reading in readings if 0 < reading.gap < math.inf]
    if goal is None or len(known) < 2:
        return math.inf
    earlier, latest = known[(len(known) - 1) // 2], known[-1]
    if latest.gap >= earlier.gap:
        return math.inf
    seconds_per_decade = (latest.time - earlier.time) / math.log10(earlier.gap / latest.gap)
    return latest.time + seconds_per_decade * math.log10(latest.gap / goal)


def _duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} min"


def _seconds_before_showing(verbose: bool | None) -> float:
    # A windowed program has no stderr, and a logger that stands in for it may have only `write`.
    if sys.stderr is None or getattr(sys.stderr, "closed", False):
        return math.inf
    if verbose is not None:
        return 0 if verbose else math.inf
    is_terminal = hasattr(sys.stderr, "isatty") and sys.stderr.isatty()
    return SECONDS_BEFORE_SHOWING if is_terminal or "ipykernel" in sys.modules else math.inf
