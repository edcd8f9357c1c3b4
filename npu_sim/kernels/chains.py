"""Writes elementwise operations that fit int32 as calls of the chain kernel, one operation to a call.

`npu_sim.kernels.chain_fusion` joins those calls, so that the values between them stay in registers.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np

from npu_sim.ir import DType, Shape, TensorType
from npu_sim.ir.sizes import ceil_div
from npu_sim.kernels.builder import (
    SPILL_BYTES,
    RoutineBuilder,
    ScratchBuffer,
    Value,
    aligned_bytes,
    bias_of,
    require_supported,
)
from npu_sim.kernels.calls import Address, ChainCall, Narrowing, Opcode
from npu_sim.kernels.instructions import (
    BLOCK,
    Combine,
    Instruction,
    Load,
    Operation,
    Scale,
    ScaleChannels,
    Store,
)
from npu_sim.kernels.movement import in_buffer, numbered
from npu_sim.kernels.scaling import IntegerScale

WHOLE = 1 << 40
"""The run length of a load that does not broadcast."""
_ONE_RUN = np.zeros(1, np.int32)
_INT32 = DType.INT32.range
_WIDENING = (Opcode.ADD, Opcode.SUBTRACT, Opcode.MULTIPLY, Opcode.SHIFT_LEFT, Opcode.SHIFT_RIGHT_UNSIGNED)
"""These may exceed int32 before the result is narrowed."""
_SHIFTS = (Opcode.SHIFT_LEFT, Opcode.SHIFT_RIGHT, Opcode.SHIFT_RIGHT_UNSIGNED, Opcode.SHIFT_RIGHT_ROUNDING)
_COMPARISONS = (Opcode.EQUAL, Opcode.GREATER, Opcode.GREATER_EQUAL)


class Register(ScratchBuffer):
    def __init__(self) -> None:
        super().__init__(4 * BLOCK + SPILL_BYTES)


def one_period(pattern: np.ndarray, shape: Shape) -> np.ndarray:
    """The shortest start of the flattened `pattern`, broadcast to `shape`, that all the rest repeats."""
    axes = next((pattern.ndim - axis for axis, extent in enumerate(pattern.shape) if extent > 1), 0)
    trailing = pattern.reshape(pattern.shape[pattern.ndim - axes :])
    return np.broadcast_to(trailing, shape[len(shape) - axes :]).ravel()


class Link:
    """The instructions of one operation. Its methods raise NoKernelError for what may not fit int32."""

    def __init__(self, builder: RoutineBuilder, result: TensorType) -> None:
        require_supported(result.dtype.numpy.itemsize <= 4)
        self._builder, self._result = builder, result
        self._instructions: list[Instruction] = []

    def operate(
        self,
        opcode: Opcode,
        operands: Sequence[Value],
        narrowing: Narrowing,
        bounds: tuple[int, int],
        parameter: int,
        table: Address,
    ) -> Value:
        """As `npu_sim.kernels.pointwise.operate`."""
        require_supported(opcode is Opcode.COPY or opcode.name in Operation.__members__)
        require_supported(narrowing != Narrowing.GIVE_UP or bounds == _INT32)
        self._require_storable(bounds)
        registers = [self.read(operand) for operand in operands]
        if opcode is Opcode.COPY:
            (value,) = registers
        else:
            operation, argument = _translate(opcode, operands, narrowing, parameter, table)
            value = self.combine(operation, *registers, parameter=argument)
        dtype = self._result.dtype
        if narrowing == Narrowing.SATURATE and bounds != _INT32:
            value = self.combine(Operation.MAXIMUM, value, _scalar(bounds[0]))
            value = self.combine(Operation.MINIMUM, value, _scalar(bounds[1]))
        elif dtype.numpy.itemsize < 4 and opcode not in _COMPARISONS:
            mask = 256**dtype.numpy.itemsize - 1
            value = self.combine(Operation.WRAP, value, _scalar(bias_of(dtype)), parameter=mask)
        return self.finish(value)

    def scale(
        self, source: Value, scale: IntegerScale, zero_points: tuple[int, int], bounds: tuple[int, int]
    ) -> Value:
        """A saturating rescale. Its factors broadcast against the result."""
        zero_point, output_zero_point = zero_points
        clip = bounds[0] - output_zero_point, bounds[1] - output_zero_point
        require_supported(all(_INT32[0] <= each <= _INT32[1] for each in (*clip, output_zero_point)))
        require_supported(source.shape == self._result.shape)
        self._require_storable(bounds)
        least, greatest = (edge - zero_point for edge in source.dtype.range)
        is_wide = source.itemsize == 8
        if not is_wide:
            scale = scale._replace(
                lowest=np.maximum(scale.lowest, least), highest=np.minimum(scale.highest, greatest)
            )
        _require_int32_results(scale)
        first = in_buffer(self._builder, source).held if is_wide else self.read(source)
        output, ending = Register(), (*clip, output_zero_point)
        fits = _INT32[0] <= least and greatest <= _INT32[1] and scale.multiplier.max() <= _INT32[1]
        if fits and all(row.size == 1 for row in scale):
            terms = Operation.SCALE, output, first, zero_point, *(row.item() for row in scale), *ending
            self._instructions.append(_quickest(Scale._make(terms)))
        else:
            rows = [one_period(row, source.shape) for row in np.broadcast_arrays(*scale)]
            period = math.lcm(len(rows[0]), 8) if len(rows[0]) < BLOCK else len(rows[0])
            table = _aligned(np.stack([np.resize(row, period + BLOCK) for row in rows]).astype(np.int64))
            self._instructions.append(
                ScaleChannels(
                    Operation.SCALE_CHANNELS, output, first, is_wide, zero_point, table, period, *ending
                )
            )
        return self.finish(output)

    def _require_storable(self, bounds: tuple[int, int]) -> None:
        """A later operation reads the register, which must therefore equal what is stored."""
        low, high = self._result.dtype.range
        require_supported(low <= bounds[0] <= bounds[1] <= high)

    def read(self, value: Value) -> Address:
        shape, register = self._result.shape, Register()
        require_supported(_INT32[0] <= _range_of(value)[0] and _range_of(value)[1] <= _INT32[1])
        if value.is_constant:
            period = one_period(value.constant, shape)
            if (period == period[0]).all():
                return _scalar(int(period[0]))
            length = ceil_div(BLOCK, len(period)) * len(period)
            source = _aligned(np.resize(period.astype(np.int32), length + SPILL_BYTES // 4))
            load = Load(Operation.LOAD, register, source, 4, 0, length, False, _ONE_RUN, 1, 0)
        else:
            length, repeats, offsets = _runs(value, shape)
            held = value.held, value.itemsize, bias_of(value.dtype)
            stride = value.type.size * value.itemsize
            load = Load(Operation.LOAD, register, *held, length, repeats, offsets, len(offsets), stride)
        self._instructions.append(load)
        return register

    def combine(self, operation: Operation, *operands: Address, parameter: Address = 0) -> Address:
        output, (first, second, third) = Register(), (*operands, 0, 0)[:3]
        self._instructions.append(Combine(operation, output, first, second, third, parameter))
        return output

    def finish(self, value: Address) -> Value:
        output = self._builder.new_value(self._result.shape, self._result.dtype)
        store = Store(Operation.STORE, value, output.held, output.itemsize, bias_of(output.dtype))
        instructions = (*self._instructions, store)
        self._builder.calls.append(ChainCall(self._result.size, len(instructions), instructions))
        return output


def _translate(
    opcode: Opcode, operands: Sequence[Value], narrowing: Narrowing, parameter: int, table: Address
) -> tuple[Operation, Address]:
    """The instruction's operation and parameter."""
    operation = Operation[opcode.name]
    if opcode is Opcode.MULTIPLY and (parameter or narrowing == Narrowing.GIVE_UP):
        require_supported(narrowing == Narrowing.GIVE_UP)
        return Operation.MULTIPLY_ROUNDING, parameter
    if opcode in (Opcode.ADD, Opcode.SUBTRACT):
        reach = sum(max(map(abs, _range_of(operand))) for operand in operands)
        require_supported(narrowing != Narrowing.SATURATE or reach <= _INT32[1])
        return operation, -(narrowing == Narrowing.GIVE_UP)
    require_supported(opcode not in _WIDENING or narrowing == Narrowing.TRUNCATE)
    require_supported(opcode not in _SHIFTS or 0 < parameter <= 32)
    if opcode is Opcode.INTERPOLATE:
        pairs = np.stack([table[:-1], np.diff(table)], axis=1)
        require_supported((pairs == pairs.astype(np.int16)).all())
        return operation, _aligned(pairs.astype(np.int16))
    return operation, parameter


def _quickest(scale: Scale) -> Scale:
    """The same scale by the instruction that does least. A multiplier's trailing zeros can go."""
    if scale.addend != scale.negative_addend and scale.lowest < 0:
        return scale
    zeros = min((scale.multiplier & -scale.multiplier or 1).bit_length() - 1, scale.shift)
    multiplier, addend, shift = scale.multiplier >> zeros, scale.addend >> zeros, scale.shift - zeros
    if shift < 32 and max(-scale.lowest, scale.highest, 1) * multiplier + addend <= _INT32[1]:
        return scale._replace(
            operation=Operation.SCALE_NARROW, multiplier=multiplier, shift=shift, addend=addend
        )
    return scale._replace(operation=Operation.SCALE_ALIKE)


def _range_of(value: Value) -> tuple[int, int]:
    if value.is_constant:
        return int(value.constant.min()), int(value.constant.max())
    return value.dtype.range


def _require_int32_results(scale: IntegerScale) -> None:
    """Scaling is monotonic, so the ends of the inputs that it takes give the ends of its results."""
    require_supported((scale.lowest <= scale.highest).all())
    for ends in (scale.lowest, scale.highest):
        addends = np.where(ends < 0, scale.negative_addend, scale.addend)
        results = (ends.astype(object) * scale.multiplier + addends) >> scale.shift
        require_supported(_INT32[0] <= results.min() and results.max() <= _INT32[1])


def _runs(value: Value, shape: Shape) -> tuple[int, bool, np.ndarray]:
    """How to read a value at full size: the length of a run, whether it repeats one item, and its offsets."""
    if value.type.size == math.prod(shape):
        return WHOLE, False, _ONE_RUN
    own = (1,) * (len(shape) - len(value.shape)) + value.shape
    spread = {axis: own[axis] == 1 for axis, extent in enumerate(shape) if extent > 1}
    repeats = spread[max(spread)]
    split = max((axis + 1 for axis, is_spread in spread.items() if is_spread != repeats), default=0)
    starts = numbered(own[:split]) * (math.prod(own[split:]) * value.itemsize)
    return (
        math.prod(shape[split:]),
        repeats,
        np.ascontiguousarray(np.broadcast_to(starts, shape[:split])).ravel(),
    )


def _aligned(values: np.ndarray) -> np.ndarray:
    copy = aligned_bytes(values.nbytes)
    copy.view(values.dtype)[...] = values.ravel()
    return copy


@functools.lru_cache(maxsize=256)
def _scalar(value: int) -> np.ndarray:
    """A register that holds one value throughout."""
    return _aligned(np.full(BLOCK, value, np.int32))
