"""Branching under `vmap`, where a `cond` on each lane's own flag copies all that it reads for every lane."""

from typing import Any

import jax
import jax.numpy as jnp

from kernax._runtime.arrays import Array


@jax.custom_batching.custom_vmap
def in_any_lane(flag: Array) -> Array:
    """`flag` or, under `vmap`, one flag for all the lanes. A `cond` on it stays a branch."""
    return flag


@in_any_lane.def_vmap
def _over_lanes(n_lanes: int, is_mapped: list[bool], flags: Array) -> tuple[Array, bool]:
    return in_any_lane(flags.any()), False


def select(flag: Array, if_true: Any, if_false: Any) -> Any:
    """One of two pytrees, both of which have been computed."""
    return jax.tree.map(lambda yes, no: jnp.where(flag, yes, no), if_true, if_false)
