"""Pooling, and reductions along an axis."""

from collections.abc import Callable
from functools import partial

import numpy as np
from llvmlite import ir

from npu_sim.kernels.isa import InstructionSet
from npu_sim.kernels.native.memory import pointer, read_step
from npu_sim.kernels.native.vectors import I8, I16, I32, I64, Value, Vectors, vector_code
from npu_sim.kernels.steps import Reduce

_CHANNELS = 16
"""Channels reduced at once. Any beyond a row's end spill into the next row, which is made later."""


def build(isa: InstructionSet) -> Callable[[int, int, int], int]:
    reduce_channels = vector_code(isa, Reduce, _emit_any)

    def reduce(address: int, first: int, samples: int) -> int:
        step = read_step(Reduce, address)
        rows = pointer(step.rows, np.int32)
        for sample in range(samples):
            for row in range(step.row_count):
                source = step.source + sample * step.source_stride + rows[row]
                position = (sample * step.row_count + row) * step.channels
                for channel in range(0, step.channels, _CHANNELS):
                    reduce_channels(step, (source + channel * step.itemsize, position + channel))
        return 0

    return reduce


def _emit_any(v: Vectors, step: Reduce, source: Value, position: Value) -> None:
    def for_each_type(emit: Callable[..., None]) -> Callable[[], None]:
        cases = {kind.width // 8: partial(emit, v, step, kind, source, position) for kind in (I8, I16, I32)}
        return partial(v.switch, step.itemsize, cases)

    v.switch(step.sums, {False: for_each_type(_emit_greatest), True: for_each_type(_emit_sum)})


def _emit_greatest(v: Vectors, step: Reduce, element: ir.IntType, source: Value, position: Value) -> None:
    kind = ir.VectorType(element, _CHANNELS)
    greatest = [v.load(v.offset(source, v.entry(step.taps, 0)), kind)]
    with v.summing(step.tap_count, greatest) as tap:
        values = v.load(v.offset(source, v.entry(step.taps, tap)), kind)
        greatest[0] = v.lanewise("smax" if element == I32 else "umax", greatest[0], values)
    v.store(v.offset(step.output, position, element.width // 8), greatest[0])


def _emit_sum(v: Vectors, step: Reduce, element: ir.IntType, source: Value, position: Value) -> None:
    wide, extend = ir.VectorType(I64, _CHANNELS), v.builder.sext if element == I32 else v.builder.zext
    total = [wide(None)]
    with v.summing(step.tap_count, total) as tap:
        values = v.load(v.offset(source, v.entry(step.taps, tap)), ir.VectorType(element, _CHANNELS))
        total[0] = v.builder.add(total[0], extend(values, wide))
    v.store(v.offset(step.output, position, 8), total[0])
