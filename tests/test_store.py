"""Compiled programs on disk. Forgetting the loaded programs stands in for a later process."""

import errno
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.metrics import pairwise

import kernax
from kernax._runtime import programs as _programs
from kernax._runtime import signature as _signature
from kernax._runtime import store as _store
from kernax.kernels import RBF, Kernel

X = np.random.default_rng(0).normal(size=(5, 3))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty store. The other tests get their loaded programs back afterwards."""
    monkeypatch.setenv("KERNAX_CACHE", str(tmp_path))
    monkeypatch.setattr(_programs, "_slot_for", lambda call: _programs._Slot())
    return _store.folder()


def is_right(gamma=0.5):
    return np.allclose(kernax.gram(RBF(gamma), X), pairwise.rbf_kernel(X, gamma=gamma), atol=1e-6)


def test_a_stored_program_is_neither_traced_nor_compiled(folder, compilations, monkeypatch):
    assert is_right() and len(compilations) == 1
    monkeypatch.setattr(_programs, "_trace", None)
    assert is_right(gamma=2.0) and len(compilations) == 1


def test_the_store_is_private_and_can_be_turned_off(folder, compilations, monkeypatch):
    assert is_right() and folder.stat().st_mode & 0o777 == 0o700
    folder.chmod(0o777)
    assert is_right() and len(compilations) == 2
    monkeypatch.setenv("KERNAX_CACHE", "off")
    assert _store.folder() is None and is_right()


@pytest.mark.parametrize("damage", [lambda data: data[:-100], lambda data: data[:-1] + b"?", lambda _: b""])
def test_a_damaged_entry_is_replaced(folder, compilations, damage):
    assert is_right()
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert is_right() and is_right() and len(compilations) == 2


def test_an_entry_under_another_name_is_not_used(folder):
    _store.write("first", b"program")
    (folder / "first").rename(folder / "second")
    assert _store.read("second") is None


def test_a_full_or_missing_disk_only_costs_time(folder, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail)
    assert is_right() and not list(folder.iterdir())
    (tmp_path / "file").touch()
    monkeypatch.setenv("KERNAX_CACHE", str(tmp_path / "file"))
    assert is_right()


def test_the_entries_unused_for_longest_make_room(folder, monkeypatch):
    monkeypatch.setattr(_store, "MOST_BYTES", 3500)
    for age, key in enumerate("abc"):
        _store.write(key, bytes(1000))
        os.utime(folder / key, (age, age))
    _store.read("a")
    _store.write("d", bytes(1000))
    assert sorted(os.listdir(folder)) == ["a", "c", "d"]


def test_writers_at_once_never_show_half_an_entry(folder):
    contents = [bytes([number]) * 2**18 for number in range(8)]

    def write_and_read(content):
        _store.write("key", content)
        return _store.read("key")

    with ThreadPoolExecutor(4) as pool:
        assert all(found in contents for found in pool.map(write_and_read, contents * 4))


@pytest.mark.parametrize(
    "change",
    [
        lambda patch: patch.setattr(_signature, "_processor", lambda: "another"),
        lambda patch: patch.setattr(jax, "__version__", "another"),
        lambda patch: patch.setattr(_signature, "SOURCE_AT_IMPORT", "another"),
        lambda patch: patch.setenv("XLA_FLAGS", "--xla_cpu_max_isa=AVX2"),
    ],
    ids=["processor", "jax", "kernax", "flags"],
)
def test_other_surroundings_never_meet_an_old_program(folder, compilations, monkeypatch, change):
    assert is_right()
    change(monkeypatch)
    assert is_right() and len(compilations) == 2


def test_nothing_is_stored_once_kernax_has_changed_on_disk(folder, monkeypatch):
    monkeypatch.setattr(_signature, "source_digest", lambda: "another")
    assert is_right() and not folder.exists()


@pytest.mark.parametrize("size", [3, 3000], ids=["in the text", "passed beside it"])
def test_a_changed_kernel_of_the_same_name_gets_a_new_program(folder, compilations, size):
    def own_kernel(weights):
        class Own(Kernel):
            def __call__(self, X, Z):
                return (X @ weights) @ (Z @ weights).T / size

        return Own()

    for seed in 0, 1, 0:
        weights = np.random.default_rng(seed).standard_normal((3, size), np.float32)
        assert np.allclose(
            kernax.gram(own_kernel(weights), X), X @ weights @ weights.T @ X.T / size, atol=1e-4
        )
    assert len(compilations) == 2


def test_a_patched_kernel_gets_a_new_program(folder, monkeypatch):
    assert is_right()
    with monkeypatch.context() as patch:
        patch.setattr(RBF, "profile", lambda self, squared: jnp.exp(-2 * squared))
        assert np.allclose(kernax.gram(RBF(0.5), X), pairwise.rbf_kernel(X, gamma=1.0), atol=1e-6)
    assert is_right()


def test_what_jax_has_cached_is_not_stored_without_its_code(folder):
    setting = "jax_persistent_cache_min_compile_time_secs"
    before = jax.config.values[setting]
    jax.config.update(setting, 0)
    try:
        assert jax.config.jax_compilation_cache_dir and is_right()
        next(folder.iterdir()).unlink()
        assert is_right() and is_right()
    finally:
        jax.config.update(setting, before)


@pytest.mark.slow
def test_a_later_process_compiles_nothing_for_any_solver(tmp_path):
    script = """
import jax, numpy as np, kernax
events, settings = [], dict(jax.config.values)
jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: events.append(event))
X = np.random.default_rng(0).normal(size=(100, 3))
stochastic = kernax.KernelRegressor(n_centers=20, random_state=0)
for model in kernax.SVR(), kernax.KernelRidge(kernel="rbf"), stochastic:
    print(model.fit(X, X[:, 0]).predict(X).tolist())
assert settings.items() <= jax.config.values.items()
print(sum("/compile/" in event and "trace" not in event for event in events))
"""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    environment["KERNAX_CACHE"] = str(tmp_path)
    first, later = (
        subprocess.check_output([sys.executable, "-c", script], env=environment).splitlines()
        for _ in range(2)
    )
    assert first[:-1] == later[:-1] and int(first[-1]) > 0 == int(later[-1])
