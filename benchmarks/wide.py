"""Every feature through every interface, at three sizes, beside a peer. The worst ratios come first.

The data is synthetic, and nothing in kernax was tuned on it. Cold is a job's first call in this process.
"""

import argparse
import json
import signal
import subprocess
import sys
import tempfile
from statistics import geometric_mean
from typing import NamedTuple

from benchmarks import peers
from benchmarks.contender import seconds
from benchmarks.race import print_row
from benchmarks.wide_jobs import JOBS

SIZES = (200, 5000, 50000)


def best_later(action):
    """The best of up to five calls, or of one if it is slow."""
    times = [seconds(action)]
    while len(times) < 5 and sum(times) < 0.3:
        times.append(seconds(action))
    return min(times)


def quality(judge, result):
    return f"{judge(result):.4g}" if judge else ""


def serve_as_peer():
    """Peers have a process of their own, so that one which runs too long can be stopped."""
    for name, library, size, limit in map(json.loads, sys.stdin):
        with tempfile.TemporaryDirectory() as folder:
            action, judge = JOBS[name].prepare(library, size, folder)
            signal.setitimer(signal.ITIMER_REAL, limit)  # its default action ends the process
            results = []
            first = seconds(lambda action=action, results=results: results.append(action()))
            signal.setitimer(signal.ITIMER_REAL, 0)
            # A first call also pays for the first touch of its memory, which matters less in a long one.
            later = best_later(action) if first < 10 else first
            print(json.dumps((min(first, later), quality(judge, results[0]))), flush=True)


class Peers:
    def __init__(self):
        self.process, self.finished = None, {}

    def fastest(self, name, size, limit):
        """The fastest peer's time, quality and name. Its quality is None if all reached the limit."""
        job, found = JOBS[name], []
        if known := self.finished.get((job.peers_task, size)):
            return known
        # On the largest size, scikit-learn is several times behind its accelerated version.
        for library in job.peers[: 1 if size == SIZES[-1] else None]:
            found.append((*self.measure(name, library, size, limit), library))
            limit = min(limit, found[-1][0] + 0.5)
        best = min(found, key=lambda entry: entry[0])
        if job.peers_task and best[1] is not None:
            self.finished[job.peers_task, size] = best
        return best

    def measure(self, *job):
        """The time and quality, or the limit and None if that was reached."""
        if self.process is None:
            command = [peers.python(), "-c", "from benchmarks.wide import serve_as_peer; serve_as_peer()"]
            self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        print(json.dumps(job), file=self.process.stdin, flush=True)
        if answer := self.process.stdout.readline():
            return json.loads(answer)
        status, self.process = self.process.wait(), None
        if status != -signal.SIGALRM:
            raise RuntimeError(f"The peer failed on {job}")
        return job[-1], None


def compare(name, size, rivals, patience):
    with tempfile.TemporaryDirectory() as folder:
        action, judge = JOBS[name].prepare("kernax", size, folder)
        results = []
        cold, warm = seconds(lambda: results.append(action())), best_later(action)
        ours = quality(judge, results[0])
    # A peer that is stopped has no warm time, so it gets long enough for that to matter little.
    time, theirs, library = rivals.fastest(name, size, max(patience * warm, 12))
    return Row(name, size, cold, warm, JOBS[name].baseline or library, time, ours, theirs)


class Row(NamedTuple):
    name: str
    size: int
    cold: float
    warm: float
    peer: str
    peers_time: float
    quality: str
    peers_quality: str | None

    @property
    def ratio(self):
        return self.peers_time / self.warm

    @property
    def cells(self):
        bound = "> " * (self.peers_quality is None)
        times = [f"{self.cold:.3g}", f"{self.warm:.3g}", self.peer, f"{bound}{self.peers_time:.3g}"]
        ratio = f"{bound}{self.ratio:.{1 if self.ratio > 0.1 else 3}f}×"
        return self.name, self.size, *times, ratio, self.quality, self.peers_quality or ""


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.wide", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"by default, all of: {', '.join(JOBS)}")
    parser.add_argument("--sizes", type=int, nargs="+", default=SIZES)
    parser.add_argument(
        "--patience", type=float, default=6, help="stop a peer at this many times kernax's time"
    )
    arguments, rivals, rows = parser.parse_args(), Peers(), []
    for name in arguments.names or JOBS:
        for size in [size for size in arguments.sizes if size in JOBS[name].sizes]:
            rows.append(compare(name, size, rivals, arguments.patience))
            print(*rows[-1].cells, sep=" | ", file=sys.stderr, flush=True)
    if rivals.process:
        rivals.process.communicate()
    print("| Job | Rows | Cold (s) | Warm (s) | Peer | Its time (s) | Ratio | Quality | Its quality |")
    print("|---|--:|--:|--:|---|--:|--:|--:|--:|")
    for row in sorted(rows, key=lambda row: row.ratio):
        print_row(*row.cells)
    if long := [row.ratio for row in rows if row.peers_time >= 1 and not JOBS[row.name].baseline]:
        print(
            f"\nGeometric mean over the {len(long)} jobs where a peer needs 1 s or more: "
            f"at least {geometric_mean(long):.1f}×"
        )


if __name__ == "__main__":
    main()
