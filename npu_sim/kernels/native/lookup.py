"""Any function of one or two bytes, from a table of all its values."""

from collections.abc import Callable

import numpy as np

from npu_sim.kernels.calls import LookupCall
from npu_sim.kernels.isa import VNNI, InstructionSet
from npu_sim.kernels.native.memory import inlined, pointer, read_call
from npu_sim.kernels.native.vectors import Value, VectorEmitter, VnniVectors, vector_code


@inlined
def _look_up(call: LookupCall, count: int, element: type) -> None:
    indices = pointer(call.first, np.uint8)
    table, output = pointer(call.table, element), pointer(call.output, element)
    for at in range(count):
        output[at] = table[indices[at]]


@inlined
def _look_up_pairs(call: LookupCall, count: int) -> None:
    first, second = pointer(call.first, np.uint8), pointer(call.second, np.uint8)
    table, output = pointer(call.table, np.uint8), pointer(call.output, np.uint8)
    for at in range(count):
        output[at] = table[256 * first[at] + second[at]]


def _emit_register(v: VectorEmitter, call: LookupCall, at: Value) -> None:
    if isinstance(v, VnniVectors):
        v.store(v.offset(call.output, at), v.look_up(call.table, v.load(v.offset(call.first, at), v.bytes)))


def build(isa: InstructionSet) -> Callable[[int, int, int], int]:
    permutes, look_up_register = isa is VNNI, vector_code(isa, LookupCall, _emit_register)

    def lookup(address: int, first: int, samples: int) -> int:
        call = read_call(LookupCall, address)
        count = samples * call.length
        if call.second:
            _look_up_pairs(call, count)
        elif call.itemsize == 1 and permutes:
            for at in range(0, count, 64):
                look_up_register(call, (at,))
        elif call.itemsize == 1:
            _look_up(call, count, np.uint8)
        elif call.itemsize == 2:
            _look_up(call, count, np.uint16)
        else:
            _look_up(call, count, np.uint32)
        return 0

    return lookup
