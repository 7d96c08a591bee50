"""The runner behind `make test-gpu` and `make bench-gpu`."""

import json
import os
import signal

from benchmarks.gpu_runner import Job, run_jobs


def succeed(report):
    report({"process": os.getpid()})


def fail(report):
    raise ValueError("no such tile")


def crash(report):
    report({"note": "so far"})
    os._exit(3)


def hang(report):
    signal.pause()


def test_a_crash_or_a_hang_costs_only_its_own_job(tmp_path):
    order = [succeed, succeed, fail, crash, hang, succeed]
    jobs = [Job(run.__name__, run, 1 if run is hang else 60) for run in order]
    path, lines_on_disk = tmp_path / "results.jsonl", []
    results = run_jobs(jobs, 300, path, lambda _: lines_on_disk.append(len(path.read_text().splitlines())))
    assert [result.get("fault") for result in results] == [
        *[None, None, "failed: ValueError: no such tile"],
        *[None, "crashed with status 3", "stopped after 1 s", None],
    ]
    assert results[0]["process"] == results[1]["process"] != results[-1]["process"]
    assert lines_on_disk == list(range(1, 8))
    assert list(map(json.loads, path.read_text().splitlines())) == results


def name_store(report):
    report({"store": os.environ["KERNAX_CACHE"]})


def test_each_run_has_a_store_of_its_own(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNAX_CACHE", str(tmp_path))
    (result,) = run_jobs([Job("store", name_store, 60)], 60, tmp_path / "results.jsonl", print)
    assert not os.path.exists(result["store"])


def test_jobs_past_the_deadline_are_named(tmp_path):
    results = run_jobs([Job("late", succeed, 60)], 0, tmp_path / "results.jsonl", print)
    assert results == [{"job": "late", "left_out": "no time left"}]
