"""Choosing devices, and sharing rows among several. Those with several run in processes of their own."""

import os
import pickle
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from on_a_mesh import results
from problems import classification
from sklearn.base import clone

import kernax
from kernax._runtime.hardware import Hardware, choose_hardware, using
from kernax._runtime.machine import budget_in_bytes
from kernax._runtime.sizes import GPU
from kernax.bases.blocks import block_length, preconditioner_bytes

X, y = classification()


@pytest.mark.parametrize("device", ["cpu", "cpu:0", jax.devices("cpu")[0]])
def test_estimators_say_where_they_ran(device):
    model = clone(kernax.SVC(device=device)).fit(X, y)
    assert model.device_ == "cpu:0" and model.device == device
    assert_allclose(pickle.loads(pickle.dumps(model)).decision_function(X), model.decision_function(X))


@pytest.mark.parametrize(
    ("device", "message"), [("tpu", "no device 'tpu' here"), ("cpu:9", "no device"), ("0", "a name such as")]
)
def test_missing_device_is_named(device, message):
    with pytest.raises(ValueError, match=message):
        kernax.SVC(device=device).fit(X, y)


def test_model_works_without_the_device_that_it_was_fitted_on():
    model = kernax.SVC(probability=True).fit(X, y)
    moved = pickle.loads(pickle.dumps(model)).set_params(device="tpu:3")
    assert_allclose(moved.predict_proba(X), model.predict_proba(X), atol=1e-6)


def test_arrays_on_the_default_device_give_the_same_model():
    rows = X.astype(np.float32)
    expected = kernax.SVC().fit(rows, y).decision_function(rows)
    assert_allclose(
        kernax.SVC().fit(jax.device_put(rows), y).decision_function(jax.device_put(rows)), expected, atol=1e-5
    )


@pytest.mark.parametrize("in_use", [0, 700])
def test_default_budget_does_not_follow_the_memory_in_use(in_use, monkeypatch):
    statistics = {"bytes_limit": 1000, "bytes_in_use": in_use}
    monkeypatch.setattr(type(jax.devices()[0]), "memory_stats", lambda _: statistics)
    assert budget_in_bytes(None) == 500


@pytest.mark.parametrize("gigabytes", [8, 12, 16, 24, 80])
def test_every_card_takes_many_centres(gigabytes):
    budget = int(gigabytes * 2**30 * 0.75 / 2)
    with using(Hardware.current()._replace(is_gpu=True)):
        for n_centers in 5000, 8193, 16384, 50000, 100000:
            block = block_length(n_centers, budget)
            assert preconditioner_bytes(n_centers, block) <= budget
            assert GPU.center_length(n_centers) % (block or 1) == 0


@pytest.mark.parametrize(
    ("capability", "is_fused"), [("7.5", False), ("8.0", True), ("12.0", True), ("gfx942", False)]
)
def test_fused_kernels_are_chosen_by_compute_capability(capability, is_fused, monkeypatch):
    card = SimpleNamespace(platform="gpu", compute_capability=capability)
    monkeypatch.setattr("kernax._runtime.hardware._find", lambda _: (card,))
    monkeypatch.delenv("KERNAX_FUSED", raising=False)
    assert not Hardware.of("gpu").is_fused
    monkeypatch.setenv("KERNAX_FUSED", "1")
    assert Hardware.of("gpu").is_fused == is_fused


def test_rows_on_the_device_in_use_keep_its_settings(monkeypatch):
    monkeypatch.setattr("kernax._runtime.hardware.is_resident", lambda _: True)
    hardware = Hardware.of("cpu")._replace(is_gpu=True, is_fused=True)
    with using(hardware):
        assert choose_hardware(None, jax.device_put(X)) == hardware


@pytest.fixture(scope="module")
def on_one_device():
    return results(None)


@pytest.mark.slow
@pytest.mark.parametrize(("n_processes", "n_devices"), [(1, 5), (2, 1)])
def test_shared_rows_give_the_model_of_one_device(n_processes, n_devices, on_one_device, tmp_path):
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{listener.getsockname()[1]}"
    environment = os.environ | {
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": str(n_devices),
        "JAX_ENABLE_COMPILATION_CACHE": "0",
    }
    command = [sys.executable, Path(__file__).with_name("on_a_mesh.py"), address, str(n_processes)]
    processes = [
        subprocess.Popen([*command, str(number), tmp_path / f"{number}.npz"], env=environment)
        for number in range(n_processes)
    ]
    try:
        assert [process.wait(300) for process in processes] == [0] * n_processes
    finally:
        for process in processes:
            process.kill()
    for number in range(n_processes):
        with np.load(tmp_path / f"{number}.npz") as shared:
            for name, expected in on_one_device.items():
                assert_allclose(shared[name], expected, atol=5e-3, err_msg=name)
