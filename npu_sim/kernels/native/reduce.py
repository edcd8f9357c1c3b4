"""Pooling, and reductions along an axis."""

from collections.abc import Callable
from functools import partial

import numpy as np
from llvmlite import ir

from npu_sim.kernels.calls import ReduceCall
from npu_sim.kernels.isa import InstructionSet
from npu_sim.kernels.native.memory import pointer, read_call
from npu_sim.kernels.native.vectors import I8, I16, I32, I64, Value, VectorEmitter, vector_code

_CHANNELS = 16
"""Channels reduced at once. Any beyond a row's end spill into the next row, which is made later."""


def build(isa: InstructionSet) -> Callable[[int, int, int], int]:
    reduce_channels = vector_code(isa, ReduceCall, _emit_any)

    def reduce(address: int, first: int, samples: int) -> int:
        call = read_call(ReduceCall, address)
        rows = pointer(call.rows, np.int32)
        for sample in range(samples):
            for row in range(call.row_count):
                source = call.source + sample * call.source_stride + rows[row]
                position = (sample * call.row_count + row) * call.channels
                for channel in range(0, call.channels, _CHANNELS):
                    reduce_channels(call, (source + channel * call.itemsize, position + channel))
        return 0

    return reduce


def _emit_any(v: VectorEmitter, call: ReduceCall, source: Value, position: Value) -> None:
    def for_each_type(emit: Callable[..., None]) -> Callable[[], None]:
        cases = {kind.width // 8: partial(emit, v, call, kind, source, position) for kind in (I8, I16, I32)}
        return partial(v.switch, call.itemsize, cases)

    v.switch(call.sums, {False: for_each_type(_emit_greatest), True: for_each_type(_emit_sum)})


def _emit_greatest(
    v: VectorEmitter, call: ReduceCall, element: ir.IntType, source: Value, position: Value
) -> None:
    kind = ir.VectorType(element, _CHANNELS)
    greatest = [v.load(v.offset(source, v.entry(call.taps, 0)), kind)]
    with v.summing(call.tap_count, greatest) as tap:
        values = v.load(v.offset(source, v.entry(call.taps, tap)), kind)
        greatest[0] = v.lanewise("smax" if element == I32 else "umax", greatest[0], values)
    v.store(v.offset(call.output, position, element.width // 8), greatest[0])


def _emit_sum(
    v: VectorEmitter, call: ReduceCall, element: ir.IntType, source: Value, position: Value
) -> None:
    wide, extend = ir.VectorType(I64, _CHANNELS), v.builder.sext if element == I32 else v.builder.zext
    total = [wide(None)]
    with v.summing(call.tap_count, total) as tap:
        values = v.load(v.offset(source, v.entry(call.taps, tap)), ir.VectorType(element, _CHANNELS))
        total[0] = v.builder.add(total[0], extend(values, wide))
    v.store(v.offset(call.output, position, 8), total[0])
