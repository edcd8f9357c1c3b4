"""Every movement of data, as runs of bytes."""

from collections.abc import Callable

import numpy as np

from npu_sim.kernels.isa import InstructionSet
from npu_sim.kernels.native.memory import inlined, move, pointer, read_step
from npu_sim.kernels.steps import Copy


@inlined
def _copy_runs(step: Copy, source: int, output: int, size: int) -> None:
    """For runs of `size` to twice `size` bytes: two moves, which may overlap."""
    runs, last = pointer(step.runs, np.int32), step.run_bytes - size
    for run in range(step.run_count):
        start, end = source + runs[2 * run], output + runs[2 * run + 1]
        move(end, start, size)
        if last:
            move(end + last, start + last, size)


@inlined
def _copy_long_runs(step: Copy, source: int, output: int) -> None:
    runs, last = pointer(step.runs, np.int32), step.run_bytes - 64
    for run in range(step.run_count):
        start, end, at = source + runs[2 * run], output + runs[2 * run + 1], 0
        while at < last:
            move(end + at, start + at, 64)
            at += 64
        move(end + last, start + last, 64)


def build(isa: InstructionSet) -> Callable[[int, int, int], int]:
    def copy(address: int, first: int, samples: int) -> int:
        step = read_step(Copy, address)
        for sample in range(samples):
            source = step.source + sample * step.source_stride
            output = step.output + sample * step.output_stride
            if step.run_bytes > 64:
                _copy_long_runs(step, source, output)
            elif step.run_bytes >= 32:
                _copy_runs(step, source, output, 32)
            elif step.run_bytes >= 16:
                _copy_runs(step, source, output, 16)
            elif step.run_bytes >= 8:
                _copy_runs(step, source, output, 8)
            elif step.run_bytes >= 4:
                _copy_runs(step, source, output, 4)
            elif step.run_bytes >= 2:
                _copy_runs(step, source, output, 2)
            else:
                _copy_runs(step, source, output, 1)
        return 0

    return copy
