"""A function of two bytes by a vectorised formula. Results near a rounding tie are read from a table."""

from collections.abc import Callable

import numpy as np

from npu_sim.kernels.calls import BilinearCall
from npu_sim.kernels.isa import InstructionSet
from npu_sim.kernels.native.memory import pointer, read_call

_BLOCK = 128


def build(isa: InstructionSet) -> Callable[[int, int, int], int]:
    def bilinear(address: int, first: int, samples: int) -> int:
        call = read_call(BilinearCall, address)
        table, terms = pointer(call.table, np.uint8), pointer(call.formula, np.float32)
        one, by_a, by_b, by_both = terms[0], terms[1], terms[2], terms[3]
        low, high, trusted = terms[4], terms[5], terms[6]
        for start in range(0, samples * call.length, _BLOCK):
            firsts, seconds = pointer(call.first + start, np.uint8), pointer(call.second + start, np.uint8)
            output, in_doubt = pointer(call.output + start, np.uint8), False
            for at in range(_BLOCK):
                a, b = np.float32(firsts[at]), np.float32(seconds[at])
                value = (one + by_a * a) + (by_b + by_both * a) * b
                value = value if value > low else low
                value = value if value < high else high
                nearest = np.rint(value)
                in_doubt |= abs(value - nearest) >= trusted
                output[at] = np.int32(nearest)
            if in_doubt:
                for at in range(_BLOCK):
                    output[at] = table[256 * firsts[at] + seconds[at]]
        return 0

    return bilinear
