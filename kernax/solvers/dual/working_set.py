"""The choice of method for one working set."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from kernax._runtime.arrays import Array
from kernax._runtime.hardware import Hardware
from kernax.fused.launch import passes_trial
from kernax.solvers.dual.descent import descend
from kernax.solvers.dual.problem import Variables
from kernax.solvers.dual.smo import STEPS_BETWEEN_CHECKS, smo

# Shorter sets take SMO few steps, and it polishes them.
SHORTEST_DESCENT = 288
# The steps of SMO that one of `descend`'s counts as, in `n_iter` and against `max_iter`.
STEP_WORTH = 8


def solve_working_set(
    block: Array,
    variables: Variables,
    coef: Array,
    residual: Array,
    target: Array,
    max_steps: Array,
    n_groups: int,
) -> tuple[Array, Array]:
    """What `smo` returns, by the way that is quickest on this hardware."""
    hardware, length = Hardware.current(), len(coef)
    can_fuse = hardware.is_fused and len(hardware.devices) == 1 and length <= hardware.sizes.working_set
    if can_fuse and _is_sound(hardware, length, n_groups, block.dtype, coef.dtype):
        return smo(block, variables, coef, residual, target, max_steps, n_groups, is_fused=True)
    if not hardware.is_gpu or length < SHORTEST_DESCENT:
        return smo(block, variables, coef, residual, target, max_steps, n_groups)
    allowance = (max_steps - STEPS_BETWEEN_CHECKS) // STEP_WORTH
    coef, residual, n_steps = descend(block, variables, coef, residual, target, allowance, n_groups)
    # SMO has the last word, so the decomposition converges as surely as it does with SMO alone.
    left = max_steps - STEP_WORTH * n_steps
    left = jnp.where(n_steps > 0, jnp.minimum(left, 2 * STEPS_BETWEEN_CHECKS), left)
    coef, n_moves = smo(block, variables, coef, residual, target, left, n_groups)
    return coef, n_moves + STEP_WORTH * n_steps


@functools.cache
def _is_sound(hardware: Hardware, length: int, n_groups: int, block_dtype: np.dtype, dtype: np.dtype) -> bool:
    """A trial of the fused loop on a made-up problem that has bounds, a ridge and a tube."""
    random, positions = np.random.default_rng(0), np.arange(length, dtype=np.int32)
    X, y, ones = random.standard_normal((length, 4)), random.standard_normal(length), np.ones(length, dtype)
    block = np.exp(-((X[:, None] - X) ** 2).sum(2) / 4).astype(block_dtype)
    variables = Variables(
        positions, y.astype(dtype), -ones, 2 * ones, ones / 8, ones / 4, positions % n_groups
    )
    arguments = (block, variables, 0 * ones, variables.y, dtype.type(0), np.int32(12))

    # Rounding could turn a near tie either way, but these few steps meet none.
    def agree(found: tuple[Array, Array], expected: tuple[Array, Array]) -> bool:
        return all(jax.tree.map(functools.partial(np.allclose, rtol=0, atol=1e-4), found, expected))

    plain = functools.partial(smo, n_groups=n_groups)
    return passes_trial(
        "SMO loop", hardware, functools.partial(plain, is_fused=True), plain, arguments, agree
    )
