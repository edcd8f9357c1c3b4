"""Widens the operands of products, and rounds float sums, ties to even, unless one is infinite or NaN."""

from collections.abc import Callable

import numpy as np

from npu_sim.kernels.calls import ConvertCall
from npu_sim.kernels.isa import InstructionSet
from npu_sim.kernels.native.memory import Pointer, inlined, pointer, read_call


@inlined
def _widen(source: Pointer, output: Pointer, count: int) -> bool:
    for at in range(count):
        output[at] = source[at]
    return False


@inlined
def _double_to_single(source: Pointer, output: Pointer, count: int) -> bool:
    special = False
    for at in range(count):
        rounded = np.float32(source[at])
        special |= not abs(rounded) < np.inf
        output[at] = rounded
    return special


@inlined
def _double_to_half(source: Pointer, bits: Pointer, output: Pointer, count: int) -> bool:
    """A normal number drops 42 bits of its fraction, and its exponent's bias falls by 1008."""
    special = False
    for at in range(count):
        size, unsigned = abs(source[at]), bits[at] & ((1 << 63) - 1)
        special |= not size < 65520
        normal = ((unsigned + (1 << 41) - 1 + ((unsigned >> 42) & 1)) >> 42) - (1008 << 10)
        half = np.int64(np.rint(size * 2.0**24)) if size < 2.0**-14 else normal
        output[at] = half | (bits[at] >> 48 & 0x8000)
    return special


def build(isa: InstructionSet) -> Callable[[int, int, int], int]:
    def convert(address: int, first: int, samples: int) -> int:
        call = read_call(ConvertCall, address)
        count, doubles = samples * call.length, pointer(call.source, np.float64)
        if call.source_itemsize == 1:
            return _widen(pointer(call.source, np.uint8), pointer(call.output, np.int16), count)
        if call.source_itemsize == 4:
            return _widen(pointer(call.source, np.float32), pointer(call.output, np.float64), count)
        if call.output_itemsize == 4:
            return _double_to_single(doubles, pointer(call.output, np.float32), count)
        return _double_to_half(
            doubles, pointer(call.source, np.int64), pointer(call.output, np.uint16), count
        )

    return convert
