"""Copies runs of bytes, which is how every data movement operator is computed."""

from collections.abc import Callable

import numpy as np

from npu_sim.kernels.calls import CopyCall
from npu_sim.kernels.isa import InstructionSet
from npu_sim.kernels.native.memory import inlined, move, pointer, read_call


@inlined
def _copy_runs(call: CopyCall, source: int, output: int, size: int) -> None:
    """For runs of `size` to twice `size` bytes: two moves, which may overlap."""
    runs, last = pointer(call.runs, np.int32), call.run_bytes - size
    for run in range(call.run_count):
        start, end = source + runs[2 * run], output + runs[2 * run + 1]
        move(end, start, size)
        if last:
            move(end + last, start + last, size)


@inlined
def _copy_long_runs(call: CopyCall, source: int, output: int) -> None:
    runs, last = pointer(call.runs, np.int32), call.run_bytes - 64
    for run in range(call.run_count):
        start, end, at = source + runs[2 * run], output + runs[2 * run + 1], 0
        while at < last:
            move(end + at, start + at, 64)
            at += 64
        move(end + last, start + last, 64)


def build(isa: InstructionSet) -> Callable[[int, int, int], int]:
    def copy(address: int, first: int, samples: int) -> int:
        call = read_call(CopyCall, address)
        for sample in range(samples):
            source = call.source + sample * call.source_stride
            output = call.output + sample * call.output_stride
            if call.run_bytes > 64:
                _copy_long_runs(call, source, output)
            elif call.run_bytes >= 32:
                _copy_runs(call, source, output, 32)
            elif call.run_bytes >= 16:
                _copy_runs(call, source, output, 16)
            elif call.run_bytes >= 8:
                _copy_runs(call, source, output, 8)
            elif call.run_bytes >= 4:
                _copy_runs(call, source, output, 4)
            elif call.run_bytes >= 2:
                _copy_runs(call, source, output, 2)
            else:
                _copy_runs(call, source, output, 1)
        return 0

    return copy
