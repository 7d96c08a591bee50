"""Time the GPU path, fused and in plain XLA, beside PyTorch, KeOps and cuML where they are installed.

A floor is the time that the card's measured rates allow.
"""

import argparse
import functools
import importlib.util
import sys

from benchmarks import gpu_sweeps
from benchmarks.gpu_jobs import WORK, Setting, measure, rates
from benchmarks.gpu_runner import Job, add_common_options, run_jobs
from benchmarks.race import print_row

PEERS = {"torch": "torch", "keops": "pykeops", "cuml": "cuml"}
SWEEPS = {
    "tiles-8": functools.partial(gpu_sweeps.tiles, 8),
    "tiles-32": functools.partial(gpu_sweeps.tiles, 32),
    "tiles-54": functools.partial(gpu_sweeps.tiles, 54),
    "working-sets": gpu_sweeps.working_sets,
}
HEADLINES = ["matvec-8", "matvec-32", "matvec-784", "svc-mnist", "sgd-covtype", "svc-covtype"]
# The most valuable first, as the deadline cuts the last. Fused must beat plain XLA to be the default.
ORDER = [
    *((name, "fused") for name in HEADLINES),
    *((name, "xla") for name in ["matvec-8", "matvec-32", "svc-mnist", "sgd-covtype"]),
    *((name, "fused") for name in ["tiles-8", "tiles-32", "ridge-1m"]),
    ("svc-covtype", "xla"),
    *((name, "fused") for name in ["tiles-54", "working-sets"]),
    *((name, "torch") for name in HEADLINES[:3]),
    *((name, "keops") for name in HEADLINES[:3]),
    *((name, "cuml") for name in ["svc-mnist", "svc-covtype"]),
    *((name, "fused") for name in ["sgd-10m", "falkon-10m"]),
    ("ridge-1m", "xla"),
]


def _jobs(names, folder, is_rehearsal):
    yield Job("rates", functools.partial(rates, Setting("xla", folder, is_rehearsal)), 60, "jax")
    rehearsed = set()
    for name, library in ORDER:
        is_missing = library in PEERS and not importlib.util.find_spec(PEERS[library])
        # A rehearsal compiles each job's programs once, and not once for each way of running them.
        if is_missing or (names and name not in names) or (name, library in PEERS) in rehearsed:
            continue
        rehearsed |= {(name, library in PEERS)} if is_rehearsal else set()
        setting = Setting(library, folder, is_rehearsal)
        run = functools.partial(SWEEPS.get(name) or functools.partial(measure, name), setting)
        seconds = 180 if is_rehearsal else 45 if name in SWEEPS else 40 + 2.5 * WORK[name].target
        yield Job(f"{name} ({library})", run, seconds, library if library in PEERS else "jax")


class _Table:
    def __init__(self):
        self.rates = None
        print("| Job | Cold (s) | Warm (s) | Target (s) | Floor (s) | Result |\n|---|--:|--:|--:|--:|---|")

    def __call__(self, result):
        self.rates = result.get("rates", self.rates)
        if self.rates and "entries" in result:  # float32's accuracy takes six bfloat16 products
            each = max(12 * result["features"] / self.rates["bfloat16"], 1 / self.rates["exp"])
            result = result | {"floor": result["entries"] * each}
        times = (f"{result[key]:.3g}" if key in result else "" for key in ("cold", "warm", "target", "floor"))
        print_row(
            result["job"], *times, result.get("fault") or result.get("left_out") or result.get("note", "")
        )


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"by default, all of: {', '.join([*WORK, *SWEEPS])}")
    parser.add_argument("--data", default="", help="the folder with mnist.npz and covtype.npz")
    add_common_options(parser, "gpu-benchmarks")
    options = parser.parse_args()
    if unknown := set(options.names) - {*WORK, *SWEEPS}:
        parser.error(f"there is no job called {', '.join(unknown)}; see --help")
    jobs = _jobs(options.names, options.data, options.rehearse)
    results = run_jobs(jobs, 60 * options.minutes, options.output, _Table())
    sys.exit(any("fault" in result or (options.rehearse and "left_out" in result) for result in results))


if __name__ == "__main__":
    main()
