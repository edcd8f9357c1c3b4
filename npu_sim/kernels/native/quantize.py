"""Quantises a float input."""

from collections.abc import Callable

import numpy as np

from npu_sim.kernels.calls import QuantizeCall
from npu_sim.kernels.isa import InstructionSet
from npu_sim.kernels.native.memory import pointer, read_call


def build(isa: InstructionSet) -> Callable[[int, int, int], int]:
    def quantize(address: int, first: int, samples: int) -> int:
        call = read_call(QuantizeCall, address)
        source, output = pointer(call.source, np.float32), pointer(call.output, np.uint8)
        scale, zero_point = pointer(call.scale, np.float32)[0], np.float32(call.zero_point)
        found_nan = False
        for at in range(samples * call.length):
            steps = source[at] / scale
            nearest = np.rint(steps)
            if call.ties_away and abs(steps - nearest) == 0.5:
                nearest = steps + np.copysign(np.float32(0.5), steps)
            code = nearest + zero_point
            found_nan |= code != code
            code = code if code > 0 else np.float32(0)
            output[at] = np.int32(code if code < 255 else np.float32(255))
        return found_nan

    return quantize
