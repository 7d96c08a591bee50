"""Run the tests that matter most on a GPU, several at a time, the most telling first."""

import argparse
import contextlib
import functools
import io
import os
import shlex
import sys
import time

from benchmarks.gpu_runner import Job, add_common_options, run_jobs

# What only a card can show about the fused kernels and the GPU's own code paths.
OWN = [
    "test_fused_product.py -k accurate",
    "test_fused_smo.py",
    "test_small_fits.py -k svm",
    "test_small_fits.py -k 'not svm'",
    "test_fused_product.py -k 'not accurate'",
    "test_descent.py",
]
# These run on the card because it is the default device: first as users get them, then fused.
GENERAL = ["svm", "ridge", "sgd", "functional", "gradients", "exact", "kernels", "scale"]
# Imports are lazy only from Python 3.15, which a GPU's machine may lack.
QUICK = ["-m", "not slow", "-k", "not leaves_scikit_learn"]


class _Reporter:
    """A pytest plugin."""

    def __init__(self, report):
        self.report = report

    def pytest_runtest_logreport(self, report):
        if report.failed:
            self.report({"test": report.nodeid, "fault": f"failed\n{report.longreprtext[-1500:]}"})
        elif report.when == "call":
            self.report({"test": report.nodeid, "note": f"{report.outcome} in {report.duration:.1f} s"})


def _run_pytest(arguments, is_fused, report):
    import pytest

    # Several processes share the card.
    os.environ.update(XLA_PYTHON_CLIENT_PREALLOCATE="false", KERNAX_FUSED=str(int(is_fused)))
    with contextlib.redirect_stdout(io.StringIO()) as output:
        status = pytest.main(["-q", "--tb=short", "-p", "no:cacheprovider", *arguments], [_Reporter(report)])
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        report({"fault": f"pytest ended with {status!r}\n{output.getvalue()[-1500:]}"})


def _name_card(report):
    import jax

    report({"note": f"{jax.devices('gpu')[0].device_kind}, JAX {jax.__version__}"})


def _jobs(is_rehearsal):
    for selection in OWN:
        arguments = ["--confcutdir", "tests/gpu", *shlex.split(f"tests/gpu/{selection}")]
        yield Job(selection, functools.partial(_run_pytest, arguments, False), 400 if is_rehearsal else 240)
    for is_fused in (False,) if is_rehearsal else (False, True):
        for name in GENERAL:
            arguments = [f"tests/test_{name}.py", *QUICK, *["--collect-only"] * is_rehearsal]
            run = functools.partial(_run_pytest, arguments, is_fused)
            yield Job(f"{name}{', fused' * is_fused}", run, 300, f"general {is_fused}")


def _show(result):
    print(
        result.get("test", result["job"]),
        result.get("fault") or result.get("left_out") or result["note"],
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_tests", description=__doc__)
    add_common_options(parser, "gpu-tests")
    options = parser.parse_args()
    deadline = time.monotonic() + 60 * options.minutes
    card = Job("card", _name_card, 120)  # a new machine's first import can be slow
    if not options.rehearse and "fault" in run_jobs([card], card.seconds, options.output, _show)[0]:
        sys.exit("JAX finds no GPU. To go through these tests on a CPU, use `make test-gpu REHEARSE=1`.")
    n_workers = min(max(os.cpu_count() // 2, 1), 8)
    results = run_jobs(_jobs(options.rehearse), deadline - time.monotonic(), options.output, _show, n_workers)
    n_faults, n_left_out = (sum(key in result for result in results) for key in ("fault", "left_out"))
    n_passed = sum(result.get("note", "").startswith("passed") for result in results)
    print(f"{n_passed} passed, {n_faults} failed, {n_left_out} jobs left out")
    sys.exit(bool(n_faults or n_left_out))


if __name__ == "__main__":
    main()
