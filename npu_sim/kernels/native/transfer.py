"""Copies samples in and out, changing between signed values and the unsigned ones that kernels hold."""

from collections.abc import Callable

import numpy as np

from npu_sim.kernels.isa import InstructionSet
from npu_sim.kernels.native.memory import pointer, read_step
from npu_sim.kernels.steps import Transfer


def build(isa: InstructionSet) -> Callable[[int, int, int], int]:
    def transfer(address: int, first: int, samples: int) -> int:
        step = read_step(Transfer, address)
        outside = pointer(step.port, np.int64)[0] + first * step.sample_bytes
        source, output = (outside, step.buffer) if step.inward else (step.buffer, outside)
        size = samples * step.sample_bytes
        for at in range(size // 2):
            pointer(output, np.uint16)[at] = pointer(source, np.uint16)[at] ^ step.flip
        if size % 2:
            pointer(output, np.uint8)[size - 1] = pointer(source, np.uint8)[size - 1] ^ step.flip
        return 0

    return transfer
