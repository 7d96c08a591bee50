"""What can be found wrong with a GPU program by reading it."""

import math
import re
from collections import defaultdict
from typing import NamedTuple

import jax
import numpy as np
from jax.extend import core, source_info_util

# A wait for the host takes about as long as ten launches, or as writing this many numbers on an H100.
ENTRIES_WORTH_A_WAIT = 2**22
LAUNCHES_WORTH_A_WAIT = 32
NO_LAUNCH = {"parameter", "constant", "get-tuple-element", "tuple", "bitcast", "opt-barrier", "after-all"}


def faults_of(traced, built, budget, pool):
    """`budget` bounds the program's temporaries, and `pool` all that it holds."""
    memory, faults = built.memory, []
    if (temporaries := memory.temp_size_in_bytes) > budget:
        faults.append(f"{temporaries:,} bytes of temporaries, over the budget of {budget:,}")
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    if held + temporaries > pool:
        faults.append(f"{held + temporaries:,} bytes in all, over the card's {pool:,}")
    return [
        *faults,
        *(f"no stated precision: {place}" for place in loose_products(traced.jaxpr)),
        *(f"waits for the host: {loop}" for loop in idle_waits(built.hlo)),
        *(f"a fused kernel spills {size} bytes" for size in built.spills if size),
    ]


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from equations(inner)


def loose_products(jaxpr):
    """Where float32 is multiplied with no stated precision, and so perhaps as TF32."""
    loose = (None, (jax.lax.Precision.DEFAULT,) * 2, (jax.lax.Precision.HIGH,) * 2)
    return [
        source_info_util.summarize(equation.source_info)
        for equation in equations(jaxpr)
        if equation.primitive.name == "dot_general"
        and equation.invars[0].aval.dtype == np.float32
        and equation.params["precision"] in loose
    ]


class Instruction(NamedTuple):
    shape: str
    operation: str
    details: str

    @property
    def callees(self):
        names = re.findall(
            r"(?:body|calls|to_apply|true_computation|false_computation)=(%[\w.-]+)", self.details
        )
        branches = re.search(r"branch_computations=\{(.*?)\}", self.details)
        return names + (branches[1].split(", ") if branches else [])

    @property
    def trip_count(self):
        count = re.search(r'known_trip_count":\{"n":"(\d+)', self.details)
        return count and int(count[1])

    @property
    def entries(self):
        """How many it computes. An update in place has the shape of all that it leaves alone."""
        if self.operation in (*NO_LAUNCH, "dynamic-update-slice", "scatter", "fusion", "copy"):
            return 0
        shapes = re.findall(r"\[([\d,]+)\]", self.shape)
        return max((math.prod(map(int, shape.split(","))) for shape in shapes), default=1)


def _computations(hlo):
    found = defaultdict(list)
    for line in hlo.splitlines():
        if heading := re.match(r"(?:ENTRY )?(%[\w.-]+) \(.*\{$", line):
            name = heading[1]
        elif parts := re.match(r"\s+(?:ROOT )?%[\w.-]+ = (\(.*?\)|\S+) ([\w-]+)\((.*)", line):
            found[name].append(Instruction(*parts.groups()))
    assert found, "XLA's text has changed its form"
    return found


def idle_waits(hlo):
    """The loops that wait for the host on every turn, with too little work in a turn to hide the wait.

    The host decides each branch, and each turn of a loop whose length is not known beforehand.
    """
    computations = _computations(hlo)

    def work(instruction):
        """In waits that it would hide."""
        if "mosaic_gpu" in instruction.details or "cusolver" in instruction.details:  # each is a whole method
            return 1
        inside = [own for name in instruction.callees for own in computations[name]]
        if instruction.operation in ("while", "conditional", "call", "async-start"):
            return (instruction.trip_count or 1) * sum(map(work, inside))
        entries = max(own.entries for own in [instruction, *inside])
        return (
            instruction.operation not in NO_LAUNCH
        ) / LAUNCHES_WORTH_A_WAIT + entries / ENTRIES_WORTH_A_WAIT

    faults = []
    for instruction in (own for body in computations.values() for own in body):
        if "callback" in instruction.details.partition("metadata=")[0]:
            faults.append(f"a call to Python: {instruction.details[:200]}")
        if instruction.operation == "while":
            body = computations[instruction.callees[0]]
            waits = not instruction.trip_count or any(own.operation == "conditional" for own in body)
            if waits and sum(map(work, body)) < 1:
                faults.append(re.search(r'op_name="(.*?)"|$', instruction.details)[1] or instruction.shape)
    return faults
