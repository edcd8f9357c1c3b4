"""A table of two bytes that a formula nearly equals. The formula vectorises, and the table settles doubts."""

from collections.abc import Callable

import numpy as np

from npu_sim.kernels.isa import InstructionSet
from npu_sim.kernels.native.memory import pointer, read_step
from npu_sim.kernels.steps import Bilinear

_BLOCK = 128


def build(isa: InstructionSet) -> Callable[[int, int, int], int]:
    def bilinear(address: int, first: int, samples: int) -> int:
        step = read_step(Bilinear, address)
        table, terms = pointer(step.table, np.uint8), pointer(step.formula, np.float32)
        one, by_a, by_b, by_both = terms[0], terms[1], terms[2], terms[3]
        low, high, trusted = terms[4], terms[5], terms[6]
        for start in range(0, samples * step.length, _BLOCK):
            firsts, seconds = pointer(step.first + start, np.uint8), pointer(step.second + start, np.uint8)
            output, in_doubt = pointer(step.output + start, np.uint8), False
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
