"""kernax against its peers on the named cases."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import geometric_mean

import numpy as np

from benchmarks import peers
from benchmarks.cases import CASES
from benchmarks.data import load

HEADER = (
    "| Case | Library | Empty store (s) | Cold (s) | Warm (s) | Predict (s) | Peak (MB) | Accuracy "
    "| Fit ratio | Predict ratio |\n|---|---|--:|--:|--:|--:|--:|---|--:|--:|"
)

REFERENCE = ("sklearn", "float64")
TIMES = ("empty", "cold", "warm", "predict")


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def run(name, library, dtype, folder, limit=0.0, store=None, is_cold_only=False, **changes):
    """The contender's measurements, or None if its first fit ran past `limit` seconds."""
    python = sys.executable if library == "kernax" else peers.python()
    job = json.dumps([name, library, dtype, limit, folder, is_cold_only, changes])
    environment = os.environ | {"KERNAX_CACHE": store or "off"}
    command = [python, "-m", "benchmarks.contender", job]
    process = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if process.returncode == -signal.SIGALRM:
        return None
    if process.returncode:
        raise RuntimeError(f"{library} failed on {name} with status {process.returncode}:\n{process.stderr}")
    return json.loads(process.stdout.splitlines()[-1])


def peers_for(case):
    if case.estimator == "KernelClassifier":
        return [("sklearn", "float32"), ("sklearn", "float64")]
    has_intelex = case.estimator != "KernelRidge" and "sklearnex" in peers.SVMS
    # scikit-learn's SVMs convert float32 to float64, and its float32 ridge misses the accuracy asked for.
    return [("sklearnex", "float32"), ("sklearnex", "float64")] * has_intelex + [("sklearn", "float64")]


def stored_reference(name, folder):
    """LIBSVM's answer, where the data folder records it. That saves waiting for the slowest peer."""
    path = Path(folder or "", "cases.json")
    return json.loads(path.read_text()).get(name, {}).get("reference") if folder and path.exists() else None


def has_repeats(case, folder):
    X = load(case, folder)[0]
    return len(np.unique(X @ np.random.default_rng(0).normal(size=X.shape[1]))) < 0.99 * X.shape[0]


def judge(result, reference, count_is_open):
    """Whether a result is as accurate as the reference, and a description."""
    notes, is_accurate = [f"score {result['test_score']:.4f}"], True
    if "objective" in result:
        return True, f"{notes[0]}, objective {result['objective']:.5g}"
    if reference is None:
        return True, notes[0]
    if "predictions" in result:
        error = np.abs(np.subtract(result["predictions"], reference["predictions"])).max()
        return error <= 1e-3, f"{notes[0]}, largest error {error:.1e}"
    excess = result["n_support"] / reference["n_support"] - 1
    notes.append(f"vectors {excess:+.1%}")
    is_accurate = abs(result["test_score"] - reference["test_score"]) <= 1e-3 and (
        abs(excess) <= 0.01 or count_is_open
    )
    if "dual_objective" in reference:
        surplus = result["dual_objective"] / reference["dual_objective"] - 1
        notes.append(f"dual {surplus:+.0e}")
        is_accurate &= surplus >= -1e-5
    return is_accurate, ", ".join(notes)


def row(name, label, result, verdict, ratios=("", "")):
    times = " | ".join(f"{result[key]:.3g}" if key in result else "" for key in TIMES)
    flags = ("" if verdict[0] else ", **inaccurate**") + (
        ", **not converged**" if result["converged"] is False else ""
    )
    print_row(name, label, times, round(result["megabytes"]), verdict[1] + flags, *ratios)


def race(name, folder, has_one_peer):
    """Print one case's rows, and return the fastest accurate peer's fit time and kernax's two ratios."""
    case, finished = CASES[name], {}
    rivals = peers_for(case)[: 1 if has_one_peer else None] if case.has_peers else []
    reference = stored_reference(name, folder) if case.estimator in ("SVC", "SVR") else None
    if reference is None and rivals and case.estimator != "KernelClassifier":
        oracle = rivals[0] if has_one_peer else REFERENCE
        reference = finished[oracle] = run(name, *oracle, folder)
    count_is_open = case.estimator in ("SVC", "SVR") and has_repeats(case, folder)
    accurate = []
    for peer in rivals:
        # A peer still fitting well after another has finished cannot be the fastest.
        limit = min((result["cold"] + 2 for result in accurate), default=0)
        result = finished.get(peer) or run(name, *peer, folder, limit)
        if result is None:
            print_row(name, " ".join(peer), "", f"> {limit:.3g}", *[""] * 6)
            continue
        verdict = judge(result, reference, count_is_open)
        row(name, " ".join(peer), result, verdict)
        accurate += [result] * bool(verdict[0])
    with tempfile.TemporaryDirectory() as store:
        first = run(name, "kernax", "float64", folder, store=store, is_cold_only=True)
        ours = run(name, "kernax", "float64", folder, store=store) | {"empty": first["cold"]}
    best = {key: min(result[key] for result in accurate) for key in ("warm", "predict") if accurate}
    ratios = [time / ours[key] for key, time in best.items()]
    row(
        name, "kernax", ours, judge(ours, reference, count_is_open), [f"{r:.1f}×" for r in ratios] or ("", "")
    )
    return [best["warm"], *ratios] if accurate else None


def race_all(names, folder, has_one_peer=False):
    print(HEADER)
    results = {name: race(name, folder, has_one_peer) for name in names}
    svms = [found for name, found in results.items() if found and CASES[name].estimator in ("SVC", "SVR")]
    if long := [found for found in svms if found[0] >= 0.5]:
        fit, predict = (geometric_mean(found[i] for found in long) for i in (1, 2))
        print(f"\nGeometric means over the {len(long)} SVMs where the peer needs 0.5 s or more:")
        print(f"fit {fit:.1f}×, predict {predict:.1f}×")
