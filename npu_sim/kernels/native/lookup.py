"""Any function of one or two bytes, from a table of all its values."""

from collections.abc import Callable

import numpy as np

from npu_sim.kernels.isa import VNNI, InstructionSet
from npu_sim.kernels.native.memory import inlined, pointer, read_step
from npu_sim.kernels.native.vectors import Value, Vectors, VnniVectors, vector_code
from npu_sim.kernels.steps import Lookup


@inlined
def _look_up(step: Lookup, count: int, element: type) -> None:
    indices = pointer(step.first, np.uint8)
    table, output = pointer(step.table, element), pointer(step.output, element)
    for at in range(count):
        output[at] = table[indices[at]]


@inlined
def _look_up_pairs(step: Lookup, count: int) -> None:
    first, second = pointer(step.first, np.uint8), pointer(step.second, np.uint8)
    table, output = pointer(step.table, np.uint8), pointer(step.output, np.uint8)
    for at in range(count):
        output[at] = table[256 * first[at] + second[at]]


def _emit_register(v: Vectors, step: Lookup, at: Value) -> None:
    if isinstance(v, VnniVectors):
        v.store(v.offset(step.output, at), v.look_up(step.table, v.load(v.offset(step.first, at), v.bytes)))


def build(isa: InstructionSet) -> Callable[[int, int, int], int]:
    permutes, look_up_register = isa is VNNI, vector_code(isa, Lookup, _emit_register)

    def lookup(address: int, first: int, samples: int) -> int:
        step = read_step(Lookup, address)
        count = samples * step.length
        if step.second:
            _look_up_pairs(step, count)
        elif step.itemsize == 1 and permutes:
            for at in range(0, count, 64):
                look_up_register(step, (at,))
        elif step.itemsize == 1:
            _look_up(step, count, np.uint8)
        elif step.itemsize == 2:
            _look_up(step, count, np.uint16)
        else:
            _look_up(step, count, np.uint32)
        return 0

    return lookup
