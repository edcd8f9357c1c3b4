"""Integer operations on each element: a block is widened to int64, worked on in place, and narrowed."""

from collections.abc import Callable

import numpy as np
from numba.cpython.unsafe.numbers import leading_zeros

from npu_sim.kernels.calls import ElementwiseCall, IntegerArray, Narrowing, Opcode
from npu_sim.kernels.isa import InstructionSet
from npu_sim.kernels.native.memory import Pointer, helper, inlined, pointer, read_call, stack_int64

_BLOCK = 512
_HUGE = np.float32(2.0**40)
"""A value that overflows every result type but still fits int64."""


def build(isa: InstructionSet) -> Callable[[int, int, int], int]:
    def elementwise(address: int, first: int, samples: int) -> int:
        call = read_call(ElementwiseCall, address)
        a, b, c = stack_int64(_BLOCK), stack_int64(_BLOCK), stack_int64(_BLOCK)
        at, phase, total = 0, 0, samples * call.length
        while at < total:
            count = min(_BLOCK, call.period - phase, total - at)
            _load(call.first, at, phase, count, a)
            _load(call.second, at, phase, count, b)
            _load(call.third, at, phase, count, c)
            if _operate(call, phase, count, a, b, c) or _narrow(call, count, a):
                return 1
            _store(call.output, at, count, a)
            at += count
            phase = 0 if phase + count == call.period else phase + count
        return 0

    return elementwise


@inlined
def _widen(source: Pointer, bias: int, count: int, block: Pointer) -> None:
    for i in range(count):
        block[i] = np.int64(source[i]) - bias


@helper
def _load(stream: IntegerArray, at: int, phase: int, count: int, block: Pointer) -> None:
    address = stream.address + (phase if stream.repeats else at) * stream.itemsize
    if stream.itemsize == 1:
        _widen(pointer(address, np.uint8), stream.bias, count, block)
    elif stream.itemsize == 2:
        _widen(pointer(address, np.uint16), stream.bias, count, block)
    elif stream.itemsize == 4:
        _widen(pointer(address, np.int32), stream.bias, count, block)
    elif stream.itemsize == 8:
        _widen(pointer(address, np.int64), stream.bias, count, block)


@inlined
def _truncate(block: Pointer, bias: int, count: int, output: Pointer) -> None:
    for i in range(count):
        output[i] = block[i] + bias


@helper
def _store(stream: IntegerArray, at: int, count: int, block: Pointer) -> None:
    address = stream.address + at * stream.itemsize
    if stream.itemsize == 1:
        _truncate(block, stream.bias, count, pointer(address, np.uint8))
    elif stream.itemsize == 2:
        _truncate(block, stream.bias, count, pointer(address, np.uint16))
    elif stream.itemsize == 4:
        _truncate(block, stream.bias, count, pointer(address, np.int32))
    else:
        _truncate(block, stream.bias, count, pointer(address, np.int64))


@helper
def _outside(block: Pointer, count: int, low: int, high: int) -> int:
    found = 0
    for i in range(count):
        found += (block[i] < low) | (block[i] > high)
    return found


@helper
def _narrow(call: ElementwiseCall, count: int, a: Pointer) -> bool:
    if call.narrowing == Narrowing.SATURATE:
        for i in range(count):
            a[i] = min(max(a[i], call.low), call.high)
    return call.narrowing == Narrowing.GIVE_UP and _outside(a, count, call.low, call.high) > 0


@inlined
def _operate(call: ElementwiseCall, phase: int, count: int, a: Pointer, b: Pointer, c: Pointer) -> bool:
    """Leaves the result in `a`, and returns true to give up. Each opcode has its own loop, to vectorise."""
    if call.operation <= Opcode.JOIN_HALVES:
        _combine(call.operation, call.parameter, count, a, b, c)
        return False
    if call.operation <= Opcode.SHIFT_RIGHT_ROUNDING:
        return _shift(call.operation, call.parameter, count, a, b)
    if call.operation <= Opcode.SCALE_FLOAT64:
        return _scale(call.operation, call.table + 8 * phase, call.period, count, a)
    if call.operation == Opcode.DIVIDE:
        return _divide(count, a, b)
    return _use_table(call, count, a)


@inlined
def _divide(count: int, a: Pointer, b: Pointer) -> bool:
    """Towards zero. A float64 quotient of int32 values never rounds across a whole number."""
    for i in range(count):
        if b[i] == 0:
            return True
        a[i] = np.int64(a[i] / b[i])
    return False


@helper
def _combine(operation: int, shift: int, count: int, a: Pointer, b: Pointer, c: Pointer) -> None:
    if operation == Opcode.ADD:
        for i in range(count):
            a[i] += b[i]
    elif operation == Opcode.SUBTRACT:
        for i in range(count):
            a[i] -= b[i]
    elif operation == Opcode.MULTIPLY:
        for i in range(count):
            a[i] = (a[i] * b[i] + (1 << shift >> 1)) >> shift
    elif operation == Opcode.MAXIMUM:
        for i in range(count):
            a[i] = max(a[i], b[i])
    elif operation == Opcode.MINIMUM:
        for i in range(count):
            a[i] = min(a[i], b[i])
    elif operation == Opcode.AND:
        for i in range(count):
            a[i] &= b[i]
    elif operation == Opcode.OR:
        for i in range(count):
            a[i] |= b[i]
    elif operation == Opcode.XOR:
        for i in range(count):
            a[i] ^= b[i]
    elif operation == Opcode.EQUAL:
        for i in range(count):
            a[i] = a[i] == b[i]
    elif operation == Opcode.GREATER:
        for i in range(count):
            a[i] = a[i] > b[i]
    elif operation == Opcode.GREATER_EQUAL:
        for i in range(count):
            a[i] = a[i] >= b[i]
    elif operation == Opcode.SELECT:
        for i in range(count):
            a[i] = b[i] if a[i] else c[i]
    elif operation == Opcode.COUNT_LEADING_ZEROS:
        for i in range(count):
            a[i] = leading_zeros(np.uint32(a[i]))
    elif operation == Opcode.JOIN_HALVES:
        for i in range(count):
            a[i] = np.int32(a[i]) + (a[i] >> 32 << 8) + b[i]


@helper
def _shift(operation: int, bits: int, count: int, a: Pointer, b: Pointer) -> bool:
    if _outside(b, count, 0, bits - 1):
        return True
    if operation == Opcode.SHIFT_LEFT:
        for i in range(count):
            a[i] <<= b[i]
    elif operation == Opcode.SHIFT_RIGHT:
        for i in range(count):
            a[i] >>= b[i]
    elif operation == Opcode.SHIFT_RIGHT_UNSIGNED:
        for i in range(count):
            a[i] = np.uint64(a[i] << (64 - bits)) >> np.uint64(64 - bits) >> np.uint64(b[i])
    else:
        for i in range(count):
            a[i] = (a[i] >> b[i]) + ((a[i] << 1 >> b[i]) & 1)
    return False


@helper
def _scale(operation: int, table: int, period: int, count: int, a: Pointer) -> bool:
    """The table has a row of `period` values for each field of `IntegerScale`, or one row of floats."""
    too_large = False
    if operation == Opcode.SCALE:
        rows = pointer(table, np.int64)
        for i in range(count):
            multiplier, shift = rows[i], rows[period + i]
            addend, negative_addend = rows[2 * period + i], rows[3 * period + i]
            too_large |= (a[i] < rows[4 * period + i]) | (a[i] > rows[5 * period + i])
            a[i] = (a[i] * multiplier + (negative_addend if a[i] < 0 else addend)) >> shift
    elif operation == Opcode.SCALE_FLOAT32:
        for i in range(count):
            product = np.float32(a[i]) * np.float32(pointer(table, np.float64)[i])
            a[i] = np.int64(np.minimum(np.maximum(np.rint(product), -_HUGE), _HUGE))
    else:
        for i in range(count):
            product = min(max(a[i] * pointer(table, np.float64)[i], -_HUGE), _HUGE)
            whole = np.int64(product)  # Conversion truncates, so this takes ties away from zero.
            a[i] = whole + np.int64(2 * (product - whole))
    return too_large


@helper
def _use_table(call: ElementwiseCall, count: int, a: Pointer) -> bool:
    """The table holds entries to look up, or a count of overflows to add to."""
    table = pointer(call.table, np.int64)
    if call.operation == Opcode.INTERPOLATE:
        steep = False
        for i in range(count):
            index = (a[i] + 32768) >> 7
            slope = table[index + 1] - table[index]
            steep |= slope != np.int16(slope)
            a[i] = (table[index] << 7) + slope * (a[i] & 127)
        return steep
    table[0] += _outside(a, count, call.low, call.high)
    spare = 64 - call.parameter
    for i in range(count):
        a[i] = a[i] << spare >> spare
    return False
