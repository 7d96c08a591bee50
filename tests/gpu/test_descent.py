"""The working-set method of a GPU without the fused loop."""

import functools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from samples import working_set

from kernax._runtime.hardware import using
from kernax.solvers.dual.descent import descend
from kernax.solvers.dual.working_set import solve_working_set

descend_once = jax.jit(descend, static_argnames="n_groups")


def violation(block, variables, coef):
    """Of the optimality conditions, in NumPy's float64."""
    residual = variables.y - block.astype(float) @ coef - variables.ridge * coef
    gains = np.where(
        coef < variables.upper, residual - np.where(coef >= 0, 1, -1) * variables.epsilon, -np.inf
    )
    losses = np.where(
        coef > variables.lower, residual - np.where(coef > 0, 1, -1) * variables.epsilon, np.inf
    )
    return max(
        gains[variables.group == g].max() - losses[variables.group == g].min() for g in set(variables.group)
    )


@pytest.mark.parametrize(("form", "C"), [("svc", 3), ("svc", 1e-3), ("svr", 3), ("squared", 3), ("nu", 1)])
def test_reaches_its_target_within_bounds_and_sums(form, C, float64):
    (block, variables, start, residual), n_groups = working_set(form, 288, np.float32, C=C)
    target = violation(block, variables, start) / 100
    coef, _, n_steps = jax.device_get(descend_once(block, variables, start, residual, target, 1000, n_groups))
    assert 0 < n_steps < 500
    assert violation(block, variables, coef) <= 1.01 * target
    assert np.all((variables.lower <= coef) & (coef <= variables.upper))
    assert_allclose(np.bincount(variables.group, coef - start), 0, atol=1e-12)
    assert not np.any((coef != 0) & (np.abs(coef) < 1e-9 * C))


def test_leaves_an_unbounded_problem_finite(float64):
    (block, variables, start, residual), _ = working_set("squared", 288, np.float32)
    coef, new_residual, n_steps = descend_once(-block, variables, start, residual, np.float64(1e-3), 1000, 1)
    assert n_steps == 0 and np.array_equal(coef, start) and np.array_equal(new_residual, residual)


def test_max_steps_holds(plain, float64):
    problem, n_groups = working_set("svc", 288, np.float32, C=1000)
    with using(plain):
        solve = jax.jit(functools.partial(solve_working_set, n_groups=n_groups))
        for max_steps in 0, 5, 200, 1000:
            assert max_steps * 0.8 <= solve(*problem, 1e-3, np.int32(max_steps))[1] <= max_steps
