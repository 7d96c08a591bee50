"""The fused SMO loop: on the GPU if there is one, and otherwise in the interpreter."""

import functools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from problems import classification
from samples import working_set
from sklearn import svm

import kernax
from kernax._runtime.hardware import using
from kernax.fused.launch import is_interpreted
from kernax.solvers.dual import working_set as choice
from kernax.solvers.dual.smo import smo


@pytest.fixture(autouse=True)
def no_trials_yet():
    choice._is_sound.cache_clear()
    yield
    choice._is_sound.cache_clear()


@pytest.mark.parametrize(("form", "dtype"), [("svr", np.float32), ("nu", np.float64)])
def test_lanes_take_the_steps_of_plain_xla(form, dtype, fused, float64):
    length = 150 if is_interpreted(fused) else 1152
    (first, n_groups), (second, _) = (working_set(form, length, dtype, seed) for seed in (0, 1))
    lanes = *jax.tree.map(lambda *parts: np.stack(parts), first, second), np.zeros(2), np.int32([20, 0])
    with using(fused):
        found, expected = (
            jax.jit(jax.vmap(functools.partial(smo, n_groups=n_groups, is_fused=is_fused)))(*lanes)
            for is_fused in (True, False)
        )
    assert found[1].tolist() == expected[1].tolist() == [20, 0]
    assert_allclose(found[0], expected[0], atol=1e-4)


def test_a_whole_fit_matches_libsvm(fused, float64):
    """The interpreter cannot run inside a loop under `vmap`, so class pairs need a card."""
    X, y = classification(30)
    X, theirs = X.astype(np.float32), svm.NuSVC(gamma=1.0).fit(X, y)
    with using(fused):
        ours = kernax.NuSVC(gamma=1.0).fit(X, y)
        assert_allclose(ours.decision_function(X), theirs.decision_function(X), atol=0.01)
    assert choice._is_sound.cache_info().currsize == 1


def test_is_chosen_once_it_has_passed_its_trial(fused):
    problem, n_groups = working_set("svc", 72, np.float32)
    with using(fused):
        program = jax.make_jaxpr(lambda *own: choice.solve_working_set(*own, n_groups))(*problem, 1e-3, 100)
    assert "fused_loop" in str(program)


def test_gives_way_to_plain_xla(fused, monkeypatch):
    monkeypatch.setattr("kernax.solvers.dual.smo._iterate_fused", lambda n_groups, constants, start: start)
    problem, n_groups = working_set("svc", 72, np.float32)
    with using(fused), pytest.warns(RuntimeWarning, match="fused SMO loop gives a wrong result"):
        _, n_moves = jax.jit(lambda *own: choice.solve_working_set(*own, n_groups))(*problem, 1e-3, 10)
    assert n_moves == 10
