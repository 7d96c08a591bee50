"""Time the GPU path, fused and in plain XLA, beside PyTorch, KeOps and cuML where they are installed.

Each contender has a process of its own. A floor is the time that the card's measured rates allow.
"""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import time

from benchmarks.data import is_available
from benchmarks.gpu_jobs import JOBS
from benchmarks.race import print_row

MODULES = {"fused": "jax", "xla": "jax", "torch": "torch", "keops": "pykeops", "cuml": "cuml"}


def measure(name, library, arguments, seconds):
    """The job's result, or a few words on why there is none."""
    command = [
        sys.executable,
        "-m",
        "benchmarks.gpu_jobs",
        name,
        library,
        str(arguments.shrink),
        arguments.data,
    ]
    environment = os.environ | {"KERNAX_FUSED": str(int(library == "fused"))}
    try:
        process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=seconds)
    except subprocess.TimeoutExpired:
        return f"stopped after {seconds:.0f} s"
    if process.returncode:
        return f"failed: {process.stderr.strip().splitlines()[-1][:200]}"
    if "plain XLA runs" in process.stderr:
        return "the fused kernel did not compile"
    return json.loads(process.stdout.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"by default, all of: {', '.join(JOBS)}")
    parser.add_argument("--data", default="", help="the folder with mnist.npz and covtype.npz")
    parser.add_argument("--minutes", type=float, default=7.5, help="what does not fit in this is left out")
    parser.add_argument("--shrink", type=int, default=1, help="divide every size by this, for a dry run")
    arguments = parser.parse_args()
    deadline = time.monotonic() + 60 * arguments.minutes
    rates = measure("rates", "xla", arguments, 60)
    if isinstance(rates, str):
        sys.exit(f"Measuring the card's rates {rates}")
    print(
        f"{rates['device']}: {rates['bfloat16'] / 1e12:.3g} TFLOP/s in bfloat16, {rates['exp']:.2g} exp/s\n"
    )
    print("| Job | Library | Cold (s) | Warm (s) | Target (s) | Floor (s) | Result |")
    print("|---|---|--:|--:|--:|--:|---|")
    # Every job runs fused before any runs otherwise, so that the deadline cuts the comparisons first.
    for library, module in MODULES.items():
        for name in arguments.names or JOBS:
            job = JOBS[name]
            if library not in job.libraries or not importlib.util.find_spec(module):
                continue
            left = deadline - time.monotonic()
            if job.data and not is_available(job.data, arguments.data):
                result = f"needs {job.data}.npz in the data folder"
            else:
                result = (
                    measure(
                        name,
                        library,
                        arguments,
                        min(left, 30 + (15 if name.endswith("10m") else 3) * job.target),
                    )
                    if left > 5
                    else "no time left"
                )
            if isinstance(result, str):
                print_row(name, library, "", "", job.target, "", result)
                continue
            # Float32's accuracy takes six bfloat16 products.
            floor = result["entries"] * max(12 * result["features"] / rates["bfloat16"], 1 / rates["exp"])
            cold, warm = (f"{result[key]:.3g}" for key in ("cold", "warm"))
            print_row(name, library, cold, warm, job.target, f"{floor:.2g}", result["note"])


if __name__ == "__main__":
    main()
