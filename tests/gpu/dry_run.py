"""Going through a large fit without doing its work, to learn which programs it would run."""

import contextlib
import math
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


def programs_of(action, card):
    """The name and the trace of each large program that `action()` calls, with its use of float64."""
    programs, traces, calls = {}, [], []

    def stand_in(call):
        if call not in programs:
            traced, results = _trace(call, card)
            types = [*call.types, *jax.tree.leaves(results)]
            if max(math.prod(own.shape) for own in types) < LARGE:
                programs[call] = program_for(call)
            else:
                traces.append((call.function.__name__, traced, call.allows_float64))
                leaves, structure = jax.tree.flatten(jax.tree.map_with_path(_made_up, results))
                programs[call] = Program(lambda *_: leaves, structure)
        calls.append(call)
        if len(calls) > MOST_CALLS:
            raise EnoughSeen
        return programs[call]

    def put(array, *where, put=jax.device_put):
        return array if isinstance(array, np.ndarray) and not any(array.strides) else put(array, *where)

    with (
        mock.patch("kernax._runtime.compiling.program_for", stand_in),
        mock.patch("jax.device_put", put),
        contextlib.suppress(EnoughSeen),
    ):
        action()
    return traces


def _trace(call, card):
    def function(*leaves):
        return call.function(**call.structure.unflatten(leaves), **dict(call.statics))

    places = call.structure.unflatten(range(len(call.types)))
    donated = jax.tree.leaves([places[name] for name in call.donated])
    types = [jax.ShapeDtypeStruct(own.shape, own.dtype, weak_type=own.weak_type) for own in call.types]
    traced = trace_for(card, function, *types, donated=donated)
    return traced, traced.out_info


def _made_up(path, result):
    """Ones that take no memory, and a solver that has converged."""
    name = getattr(path[-1], "name", "") if path else ""
    value = name in ("done", "converged") if result.dtype == bool else name not in ("gap", "noise")
    return np.broadcast_to(np.array(value, result.dtype), result.shape)
