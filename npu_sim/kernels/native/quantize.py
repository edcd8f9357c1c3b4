"""Quantises a float input."""

from collections.abc import Callable

import numpy as np

from npu_sim.kernels.isa import InstructionSet
from npu_sim.kernels.native.memory import pointer, read_step
from npu_sim.kernels.steps import Quantize


def build(isa: InstructionSet) -> Callable[[int, int, int], int]:
    def quantize(address: int, first: int, samples: int) -> int:
        step = read_step(Quantize, address)
        source, output = pointer(step.source, np.float32), pointer(step.output, np.uint8)
        scale, zero_point = pointer(step.scale, np.float32)[0], np.float32(step.zero_point)
        found_nan = False
        for at in range(samples * step.length):
            steps = source[at] / scale
            nearest = np.rint(steps)
            if step.ties_away and abs(steps - nearest) == 0.5:
                nearest = steps + np.copysign(np.float32(0.5), steps)
            code = nearest + zero_point
            found_nan |= code != code
            code = code if code > 0 else np.float32(0)
            output[at] = np.int32(code if code < 255 else np.float32(255))
        return found_nan

    return quantize
