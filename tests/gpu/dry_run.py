"""Going through a large fit without doing its work, to learn which programs it would run."""

import contextlib
import functools
import inspect
import math
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np
from cards import trace_for

from kernax._runtime.hardware import using
from kernax._runtime.programs import Program, program_for

# A program with no array this large is simply run.
LARGE = 2**18
# Made-up results may never satisfy a solver, which by now has shown all its programs.
MOST_CALLS = 60


class EnoughSeen(BaseException):
    pass


@contextlib.contextmanager
def posing_as(card, is_fused):
    """kernax makes the choices that it would on `card`, and takes its fused kernels to be sound."""
    with (
        using(card.hardware(is_fused)),
        mock.patch("kernax._runtime.machine._device_memory", lambda: card.pool),
        mock.patch("kernax.fused.launch.is_interpreted", lambda _: False),
        mock.patch("kernax.fused.strips.is_interpreted", lambda _: False),
        mock.patch("kernax.fused.matvec._is_sound", lambda *_: True),
        mock.patch("kernax.solvers.dual.working_set._is_sound", lambda *_: True),
    ):
        yield


class Found(NamedTuple):
    name: str
    """The function's, with the type of its first argument, as in "_advance(Batch)"."""
    traced: jax.stages.Traced
    allows_float64: bool


def programs_of(action, card):
    """Each large program that `action()` calls."""
    results, found, calls = {}, [], []

    def stand_in(call):
        if len(calls) >= MOST_CALLS:
            raise EnoughSeen
        is_repeat = call in results
        calls.append(call)
        if not is_repeat:
            traced = _trace(call, card)
            types = [*call.types, *jax.tree.leaves(traced.out_info)]
            is_large = max(math.prod(own.shape) for own in types) >= LARGE
            results[call] = traced.out_info if is_large else None
            found.extend([Found(_name(call), traced, call.allows_float64)] * is_large)
        if results[call] is None:
            return program_for(call)
        # Were a solver to hear at once that it is done, it would take no step.
        made_up = jax.tree.map_with_path(functools.partial(_made_up, is_repeat), results[call])
        leaves, structure = jax.tree.flatten(made_up)
        return Program(lambda *_: leaves, structure)

    def put(array, *where, put=jax.device_put):
        return array if isinstance(array, np.ndarray) and not any(array.strides) else put(array, *where)

    with (
        mock.patch("kernax._runtime.compiling.program_for", stand_in),
        mock.patch("jax.device_put", put),
        contextlib.suppress(EnoughSeen),
    ):
        action()
    return found


def _name(call):
    first = next(iter(inspect.signature(call.function).parameters))
    return f"{call.function.__name__}({type(call.structure.unflatten(call.types).get(first)).__name__})"


def _trace(call, card):
    def function(*leaves):
        return call.function(**call.structure.unflatten(leaves), **dict(call.statics))

    places = call.structure.unflatten(range(len(call.types)))
    donated = jax.tree.leaves([places[name] for name in call.donated])
    types = [jax.ShapeDtypeStruct(own.shape, own.dtype, weak_type=own.weak_type) for own in call.types]
    return trace_for(card, function, *types, donated=donated)


def _made_up(is_done, path, result):
    """Ones that take no memory, and a solver that has converged if it `is_done`."""
    name = getattr(path[-1], "name", "") if path else ""
    if result.dtype == bool:
        value = is_done and name in ("done", "converged", "is_finished")
    else:
        value = name != "noise" and not (is_done and name == "gap")
    return np.broadcast_to(np.array(value, result.dtype), result.shape)
