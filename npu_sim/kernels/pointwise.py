"""Integer operators that work on each element alone, in int32 if that holds them and otherwise in int64."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from npu_sim.fixedpoint.accumulator import Overflow, signed_range
from npu_sim.fixedpoint.floats import Ties
from npu_sim.fixedpoint.rounding import Rounding
from npu_sim.fixedpoint.tables import INT16_ENTRIES
from npu_sim.ir import Context, DType, Layer, Shape, TensorType, ops
from npu_sim.ir.sizes import ceil_div
from npu_sim.kernels import scaling
from npu_sim.kernels.builder import (
    SPILL_BYTES,
    HazardCounter,
    NoKernelError,
    RoutineBuilder,
    Value,
    bias_of,
    require_supported,
)
from npu_sim.kernels.calls import Address, ElementwiseCall, IntegerArray, Narrowing, Opcode, QuantizeCall
from npu_sim.kernels.chains import Link
from npu_sim.kernels.movement import broadcast, in_buffer

_SHORTEST_PERIOD = 512


def constant(values: Any) -> Value:
    return Value.of_array(np.asarray(values, np.int64), DType.INT64)


def operate(
    builder: RoutineBuilder,
    operation: Opcode,
    operands: Sequence[Value],
    result: TensorType,
    narrowing: Narrowing = Narrowing.TRUNCATE,
    *,
    bounds: tuple[int, int] | None = None,
    zero_points: tuple[int, int] = (0, 0),
    parameter: int = 0,
    table: Address = 0,
    factors: Sequence[np.ndarray] = (),
) -> Value:
    """One call. `factors` broadcast like constant operands, and become the rows of its table."""
    require_supported(not (result.dtype.is_float or any(operand.dtype.is_float for operand in operands)))
    bounds = bounds or result.dtype.range
    require_supported(result.size)
    with contextlib.suppress(NoKernelError), builder.attempt():
        link = Link(builder, result)
        if operation is Opcode.SCALE:
            require_supported(narrowing == Narrowing.SATURATE)
            return link.scale(operands[0], scaling.IntegerScale(*factors), zero_points, bounds)
        require_supported(zero_points == (0, 0))
        return link.operate(operation, operands, narrowing, bounds, parameter, table)
    output = builder.new_value(result.shape, result.dtype)
    patterns = [*factors, *(operand.constant for operand in operands if operand.is_constant)]
    axes = max((_varying_axes(pattern.shape) for pattern in patterns), default=0)
    tail = result.shape[result.rank - axes :]
    repeats = ceil_div(_SHORTEST_PERIOD, math.prod(tail))

    def one_period(pattern: np.ndarray) -> np.ndarray:
        trailing = pattern.reshape(pattern.shape[max(pattern.ndim - axes, 0) :])
        return np.broadcast_to(trailing, (repeats, *tail)).ravel()

    def stream(value: Value, zero_point: int) -> IntegerArray:
        if value.is_constant:
            return IntegerArray(
                _with_spill(one_period(value.constant).astype(np.int64)), 8, zero_point, repeats=True
            )
        held = broadcast(builder, value, result.shape).held
        return IntegerArray(held, value.itemsize, bias_of(value.dtype) + zero_point)

    streams = [stream(operand, zero_points[0]) for operand in operands]
    first, second, third = streams + [IntegerArray()] * (3 - len(streams))
    low, high = (bound - zero_points[1] for bound in bounds)
    if factors:
        table = _with_spill(np.stack([one_period(row) for row in factors]))
    builder.calls.append(
        ElementwiseCall(
            operation,
            first,
            second,
            third,
            output=stream(output, zero_points[1]),
            length=result.size,
            period=repeats * math.prod(tail),
            narrowing=narrowing,
            low=low,
            high=high,
            parameter=parameter,
            table=table,
        )
    )
    return output


def _with_spill(values: np.ndarray) -> np.ndarray:
    """The kernel reads whole vectors."""
    return np.append(values, np.zeros(SPILL_BYTES // values.itemsize, values.dtype))


def _varying_axes(shape: Shape) -> int:
    """How many axes are left without the leading ones of extent 1."""
    return next((len(shape) - axis for axis, extent in enumerate(shape) if extent > 1), 0)


def accumulated(builder: RoutineBuilder, exact: Value, dtype: DType, layer: Layer) -> Value:
    """What the accumulator holds of exact sums, as `Context.accumulated` gives and reports it."""
    bits = min(dtype.bits, builder.datapath.accumulator_bits)
    wraps = builder.datapath.overflow == Overflow.WRAP
    require_supported(bits < 64)
    probe = Context(builder.datapath)
    probe.accumulated(np.array([1 << (bits - 1)]), dtype)
    counter = HazardCounter(builder.new_slot(), layer, probe.hazards[0].rule)
    builder.counters.append(counter)
    return operate(
        builder,
        Opcode.ACCUMULATE,
        [exact],
        TensorType(exact.shape, dtype),
        Narrowing.SATURATE,
        bounds=signed_range(bits),
        parameter=bits if wraps else 64,
        table=counter.slot,
    )


def _direct(operation: Opcode, narrowing: Narrowing = Narrowing.TRUNCATE) -> Callable[..., Value]:
    def emit(builder: RoutineBuilder, operator: Any, operands: Sequence[Value], result: TensorType) -> Value:
        return operate(builder, operation, operands, result, narrowing, parameter=result.dtype.bits)

    return emit


def rescale(
    builder: RoutineBuilder,
    operator: ops.Rescale,
    operands: Sequence[Value],
    result: TensorType,
    clamp: ops.Clamp | None = None,
) -> Value:
    require_supported(not (operator.input_unsigned or operator.output_unsigned))
    datapath, factors = builder.datapath, list[np.ndarray]()
    rounding = datapath.rounding_for(operator.rounding)
    if rounding.uses_floats:
        operation = Opcode.SCALE_FLOAT32 if rounding is Rounding.FLOAT32_EVEN else Opcode.SCALE_FLOAT64
        factors.append(scaling.real_scale(operator, datapath))
    else:
        operation = Opcode.SCALE
        factors += scaling.integer_scale(operator, operands[0].dtype, datapath)
    return operate(
        builder,
        operation,
        operands,
        result,
        Narrowing.SATURATE,
        bounds=(int(clamp.low), int(clamp.high)) if clamp else None,
        zero_points=(operator.input_zp, operator.output_zp),
        factors=factors,
    )


def _multiply(builder: RoutineBuilder, mul: ops.Mul, operands: Sequence[Value], result: TensorType) -> Value:
    require_supported(mul.shift < 63)
    narrowing = Narrowing.GIVE_UP if mul.shift else Narrowing.TRUNCATE
    return operate(builder, Opcode.MULTIPLY, operands, result, narrowing, parameter=mul.shift)


def _divide(
    builder: RoutineBuilder, operator: ops.IntDiv, operands: Sequence[Value], result: TensorType
) -> Value:
    require_supported(result.dtype is DType.INT32)
    return operate(builder, Opcode.DIVIDE, operands, result, Narrowing.GIVE_UP)


def _shift_right(
    builder: RoutineBuilder, shift: ops.ArithmeticRightShift, operands: Sequence[Value], result: TensorType
) -> Value:
    operation = Opcode.SHIFT_RIGHT_ROUNDING if shift.round else Opcode.SHIFT_RIGHT
    return operate(builder, operation, operands, result, parameter=result.dtype.bits)


def _cast(builder: RoutineBuilder, cast: ops.Cast, operands: Sequence[Value], result: TensorType) -> Value:
    require_supported(result.dtype.is_integer)
    narrowing = Narrowing.GIVE_UP if result.dtype is DType.INT48 else Narrowing.TRUNCATE
    return operate(builder, Opcode.COPY, operands, result, narrowing)


def _clamp(builder: RoutineBuilder, clamp: ops.Clamp, operands: Sequence[Value], result: TensorType) -> Value:
    require_supported(result.dtype.is_integer)
    bounds = int(clamp.low), int(clamp.high)
    return operate(builder, Opcode.COPY, operands, result, Narrowing.SATURATE, bounds=bounds)


def _negate(
    builder: RoutineBuilder, negate: ops.Negate, operands: Sequence[Value], result: TensorType
) -> Value:
    narrowing = Narrowing.GIVE_UP if result.dtype is DType.INT32 else Narrowing.SATURATE
    both = constant(negate.input_zp + negate.output_zp)
    return operate(builder, Opcode.SUBTRACT, [both, *operands], result, narrowing)


def _absolute(
    builder: RoutineBuilder, operator: ops.Abs, operands: Sequence[Value], result: TensorType
) -> Value:
    negated = operate(builder, Opcode.SUBTRACT, [constant(0), *operands], result, Narrowing.GIVE_UP)
    return operate(builder, Opcode.MAXIMUM, [negated, *operands], result)


def _invert(builder: RoutineBuilder, operator: Any, operands: Sequence[Value], result: TensorType) -> Value:
    return operate(builder, Opcode.XOR, [*operands, constant(-1)], result)


def _logical_not(
    builder: RoutineBuilder, operator: Any, operands: Sequence[Value], result: TensorType
) -> Value:
    return operate(builder, Opcode.EQUAL, [*operands, constant(0)], result)


def _interpolate(
    builder: RoutineBuilder, table: ops.Table, operands: Sequence[Value], result: TensorType
) -> Value:
    require_supported(operands[0].dtype is DType.INT16)
    require_supported(len(table.entries) == builder.datapath.table_entries == INT16_ENTRIES)
    return operate(builder, Opcode.INTERPOLATE, operands, result, table=table.array.astype(np.int64))


def _quantize(
    builder: RoutineBuilder, quantize: ops.Quantize, operands: Sequence[Value], result: TensorType
) -> Value:
    zero_point = quantize.zero_point + bias_of(result.dtype)
    require_supported(operands[0].dtype is DType.FP32 and result.dtype.bits == 8)
    require_supported(0 <= zero_point <= 255)
    source, output = in_buffer(builder, operands[0]), builder.new_value(result.shape, result.dtype)
    scale = np.array([quantize.scale], np.float32)
    builder.calls.append(
        QuantizeCall(source.held, output.held, result.size, scale, zero_point, quantize.ties == Ties.AWAY)
    )
    return output


EMITTERS: dict[type, Callable[..., Value]] = {
    ops.Abs: _absolute,
    ops.Add: _direct(Opcode.ADD, Narrowing.GIVE_UP),
    ops.ArithmeticRightShift: _shift_right,
    ops.BitwiseAnd: _direct(Opcode.AND),
    ops.BitwiseNot: _invert,
    ops.BitwiseOr: _direct(Opcode.OR),
    ops.BitwiseXor: _direct(Opcode.XOR),
    ops.Cast: _cast,
    ops.Clamp: _clamp,
    ops.Clz: _direct(Opcode.COUNT_LEADING_ZEROS),
    ops.Equal: _direct(Opcode.EQUAL),
    ops.Greater: _direct(Opcode.GREATER),
    ops.GreaterEqual: _direct(Opcode.GREATER_EQUAL),
    ops.IntDiv: _divide,
    ops.LogicalAnd: _direct(Opcode.AND),
    ops.LogicalLeftShift: _direct(Opcode.SHIFT_LEFT),
    ops.LogicalNot: _logical_not,
    ops.LogicalOr: _direct(Opcode.OR),
    ops.LogicalRightShift: _direct(Opcode.SHIFT_RIGHT_UNSIGNED),
    ops.LogicalXor: _direct(Opcode.XOR),
    ops.Maximum: _direct(Opcode.MAXIMUM),
    ops.Minimum: _direct(Opcode.MINIMUM),
    ops.Mul: _multiply,
    ops.Negate: _negate,
    ops.Quantize: _quantize,
    ops.Rescale: rescale,
    ops.Select: _direct(Opcode.SELECT),
    ops.Sub: _direct(Opcode.SUBTRACT, Narrowing.GIVE_UP),
    ops.Table: _interpolate,
}
