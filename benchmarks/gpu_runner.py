"""Running jobs against a deadline, so that one job's crash or hang costs only that job."""

import collections
import json
import multiprocessing
import os
import signal
import tempfile
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

# Less time than this is not worth starting a job in.
SHORTEST_SECONDS = 5


class Job(NamedTuple):
    name: str
    run: Callable
    """Takes a function, and calls it with each result, a dict, as soon as it has one."""
    seconds: float
    group: str = ""
    """Consecutive jobs of one group share a process, which saves starting JAX and the card for each."""


def _serve(connection, store):
    os.setsid()  # so that whatever a job starts is stopped with it
    # An earlier run's programs would hide the compiler's time, and spare the fused kernels their trials.
    os.environ["KERNAX_CACHE"] = store
    while True:
        job = connection.recv()
        try:
            job.run(connection.send)
        except Exception as error:
            traceback.print_exc()
            message = " ".join(str(error).split())[:200]
            connection.send({"fault": f"failed: {type(error).__name__}: {message}"})
        connection.send(None)


class _Worker:
    def __init__(self, group, store):
        context = multiprocessing.get_context("spawn")
        self.group, (self.connection, theirs) = group, context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, store))
        self.process.start()
        theirs.close()

    def results(self, job, seconds):
        end = time.monotonic() + seconds
        try:
            self.connection.send(job)
            while self.connection.poll(max(end - time.monotonic(), 0)):
                if (result := self.connection.recv()) is None:
                    return
                yield result
            yield {"fault": f"stopped after {seconds:.0f} s"}
        except (EOFError, ConnectionError):
            self.process.join(1)
            yield {"fault": f"crashed with status {self.process.exitcode}"}

    def stop(self):
        try:
            os.killpg(self.process.pid, signal.SIGKILL)
        except ProcessLookupError:  # it has ended, or has yet to lead a group
            self.process.kill()
        self.process.join(5)


def run_jobs(jobs, seconds, path, show, n_workers=1):
    """Start the jobs in order. Each result is added to the file at `path` and passed to `show` at once.

    Returns all the results. One with a "fault" says why a job went wrong, and one with "left_out" why it
    was not started.
    """
    deadline, waiting, results = time.monotonic() + seconds, collections.deque(jobs), []
    Path(path).parent.mkdir(parents=True, exist_ok=True)

    def record(job, result):
        results.append(result := {"job": job.name} | result)
        file.write(json.dumps(result) + "\n")
        show(result)

    def work(store):
        worker = None
        try:
            for job in _taken_from(waiting):
                if (left := deadline - time.monotonic()) < SHORTEST_SECONDS:
                    record(job, {"left_out": "no time left"})
                    continue
                if worker and worker.group != job.group:
                    worker.stop()
                    worker = None
                worker = worker or _Worker(job.group, store)
                for result in worker.results(job, min(job.seconds, left)):
                    record(job, result)
                    if "fault" in result:  # a card's errors last as long as the process does
                        worker.group = None
        finally:
            if worker:
                worker.stop()

    with (
        open(path, "w", buffering=1, encoding="utf-8") as file,
        tempfile.TemporaryDirectory() as store,
        ThreadPoolExecutor(n_workers) as pool,
    ):
        try:
            for future in [pool.submit(work, store) for _ in range(n_workers)]:
                future.result()
        except KeyboardInterrupt:
            waiting.clear()
            for process in multiprocessing.active_children():
                process.kill()
            raise
    return results


def _taken_from(waiting):
    while True:
        try:
            yield waiting.popleft()
        except IndexError:
            return


def add_common_options(parser, name):
    folder = os.environ.get("OUT", "build")
    parser.add_argument("--minutes", type=float, default=7.5, help="what does not fit in this is left out")
    parser.add_argument("--output", default=f"{folder}/{name}.jsonl", help="the file of results")
    parser.add_argument("--rehearse", action="store_true", help="go through it all on a CPU, at small sizes")
