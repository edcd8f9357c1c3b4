"""Copies samples in and out, changing between signed values and the unsigned ones that kernels hold."""

from collections.abc import Callable

import numpy as np

from npu_sim.kernels.calls import TransferCall
from npu_sim.kernels.isa import InstructionSet
from npu_sim.kernels.native.memory import pointer, read_call


def build(isa: InstructionSet) -> Callable[[int, int, int], int]:
    def transfer(address: int, first: int, samples: int) -> int:
        call = read_call(TransferCall, address)
        outside = pointer(call.port, np.int64)[0] + first * call.sample_stride
        source, output = (outside, call.buffer) if call.inward else (call.buffer, outside)
        size = samples * call.sample_bytes
        for at in range(size // 2):
            pointer(output, np.uint16)[at] = pointer(source, np.uint16)[at] ^ call.flip
        if size % 2:
            pointer(output, np.uint8)[size - 1] = pointer(source, np.uint8)[size - 1] ^ call.flip
        return 0

    return transfer
