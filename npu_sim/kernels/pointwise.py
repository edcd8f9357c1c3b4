"""Integer operators that work on each element alone, as steps of the elementwise kernel."""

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
from npu_sim.kernels.assembly import Assembly, Tally, Value, bias_of, cover
from npu_sim.kernels.movement import broadcast, in_buffer
from npu_sim.kernels.steps import Address, Elementwise, Narrowing, Operation, Quantize, Stream

_SHORTEST_PERIOD = 512


def constant(values: Any) -> Value:
    array = np.asarray(values, np.int64)
    return Value(TensorType(array.shape, DType.INT64), array)


def operate(
    assembly: Assembly,
    operation: Operation,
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
    """One step. `factors` broadcast like constant operands, and become the rows of its table."""
    cover(not (result.dtype.is_float or any(operand.dtype.is_float for operand in operands)))
    output = assembly.new_value(result.shape, result.dtype)
    patterns = [*factors, *(operand.constant for operand in operands if operand.is_constant)]
    axes = max((_varying_axes(pattern.shape) for pattern in patterns), default=0)
    tail = result.shape[result.rank - axes :]
    repeats = ceil_div(_SHORTEST_PERIOD, math.prod(tail))

    def one_period(pattern: np.ndarray) -> np.ndarray:
        trailing = pattern.reshape(pattern.shape[max(pattern.ndim - axes, 0) :])
        return np.broadcast_to(trailing, (repeats, *tail)).ravel()

    def stream(value: Value, zero_point: int) -> Stream:
        if value.is_constant:
            return Stream(one_period(value.constant).astype(np.int64), 8, zero_point, repeats=True)
        held = broadcast(assembly, value, result.shape).held
        return Stream(held, value.itemsize, bias_of(value.dtype) + zero_point)

    streams = [stream(operand, zero_points[0]) for operand in operands]
    first, second, third = streams + [Stream()] * (3 - len(streams))
    low, high = (bound - zero_points[1] for bound in bounds or result.dtype.range)
    if factors:
        table = np.stack([one_period(row) for row in factors])
    assembly.steps.append(
        Elementwise(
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


def _varying_axes(shape: Shape) -> int:
    """How many axes are left without the leading ones of extent 1."""
    return next((len(shape) - axis for axis, extent in enumerate(shape) if extent > 1), 0)


def accumulated(assembly: Assembly, exact: Value, dtype: DType, layer: Layer, zero_point: int = 0) -> Value:
    """What the accumulator holds of exact sums, as `Context.accumulated` gives and reports it."""
    bits = min(dtype.bits, assembly.datapath.accumulator_bits)
    wraps = assembly.datapath.overflow == Overflow.WRAP
    cover(bits < 64)
    witness = Context(assembly.datapath)
    witness.accumulated(np.array([1 << (bits - 1)]), dtype)
    tally = Tally(assembly.new_slot(), layer, witness.hazards[0].rule)
    assembly.tallies.append(tally)
    return operate(
        assembly,
        Operation.ACCUMULATE,
        [exact],
        TensorType(exact.shape, dtype),
        Narrowing.SATURATE,
        bounds=signed_range(bits),
        zero_points=(zero_point, 0),
        parameter=bits if wraps else 64,
        table=tally.slot,
    )


def _direct(operation: Operation, narrowing: Narrowing = Narrowing.TRUNCATE) -> Callable[..., Value]:
    def emit(assembly: Assembly, operator: Any, operands: Sequence[Value], result: TensorType) -> Value:
        return operate(assembly, operation, operands, result, narrowing, parameter=result.dtype.bits)

    return emit


def rescale(
    assembly: Assembly,
    operator: ops.Rescale,
    operands: Sequence[Value],
    result: TensorType,
    clamp: ops.Clamp | None = None,
) -> Value:
    cover(not (operator.input_unsigned or operator.output_unsigned))
    datapath, factors = assembly.datapath, list[np.ndarray]()
    rounding = datapath.rounding_for(operator.rounding)
    if rounding.uses_floats:
        operation = Operation.SCALE_FLOAT32 if rounding is Rounding.FLOAT32_EVEN else Operation.SCALE_FLOAT64
        factors.append(scaling.real_scale(operator, datapath))
    else:
        operation = Operation.SCALE
        factors += scaling.integer_scale(operator, operands[0].dtype, datapath)
    return operate(
        assembly,
        operation,
        operands,
        result,
        Narrowing.SATURATE,
        bounds=(int(clamp.low), int(clamp.high)) if clamp else None,
        zero_points=(operator.input_zp, operator.output_zp),
        factors=factors,
    )


def _multiply(assembly: Assembly, mul: ops.Mul, operands: Sequence[Value], result: TensorType) -> Value:
    cover(mul.shift < 63)
    narrowing = Narrowing.GIVE_UP if mul.shift else Narrowing.TRUNCATE
    return operate(assembly, Operation.MULTIPLY, operands, result, narrowing, parameter=mul.shift)


def _divide(assembly: Assembly, operator: ops.IntDiv, operands: Sequence[Value], result: TensorType) -> Value:
    cover(result.dtype is DType.INT32)
    return operate(assembly, Operation.DIVIDE, operands, result, Narrowing.GIVE_UP)


def _shift_right(
    assembly: Assembly, shift: ops.ArithmeticRightShift, operands: Sequence[Value], result: TensorType
) -> Value:
    operation = Operation.SHIFT_RIGHT_ROUNDING if shift.round else Operation.SHIFT_RIGHT
    return operate(assembly, operation, operands, result, parameter=result.dtype.bits)


def _cast(assembly: Assembly, cast: ops.Cast, operands: Sequence[Value], result: TensorType) -> Value:
    cover(result.dtype.is_integer)
    narrowing = Narrowing.GIVE_UP if result.dtype is DType.INT48 else Narrowing.TRUNCATE
    return operate(assembly, Operation.COPY, operands, result, narrowing)


def _clamp(assembly: Assembly, clamp: ops.Clamp, operands: Sequence[Value], result: TensorType) -> Value:
    cover(result.dtype.is_integer)
    bounds = int(clamp.low), int(clamp.high)
    return operate(assembly, Operation.COPY, operands, result, Narrowing.SATURATE, bounds=bounds)


def _negate(assembly: Assembly, negate: ops.Negate, operands: Sequence[Value], result: TensorType) -> Value:
    narrowing = Narrowing.GIVE_UP if result.dtype is DType.INT32 else Narrowing.SATURATE
    both = constant(negate.input_zp + negate.output_zp)
    return operate(assembly, Operation.SUBTRACT, [both, *operands], result, narrowing)


def _absolute(assembly: Assembly, operator: ops.Abs, operands: Sequence[Value], result: TensorType) -> Value:
    negated = operate(assembly, Operation.SUBTRACT, [constant(0), *operands], result, Narrowing.GIVE_UP)
    return operate(assembly, Operation.MAXIMUM, [negated, *operands], result)


def _invert(assembly: Assembly, operator: Any, operands: Sequence[Value], result: TensorType) -> Value:
    return operate(assembly, Operation.XOR, [*operands, constant(-1)], result)


def _interpolate(
    assembly: Assembly, table: ops.Table, operands: Sequence[Value], result: TensorType
) -> Value:
    cover(operands[0].dtype is DType.INT16)
    cover(len(table.entries) == assembly.datapath.table_entries == INT16_ENTRIES)
    return operate(assembly, Operation.INTERPOLATE, operands, result, table=table.array.astype(np.int64))


def _gather(assembly: Assembly, operator: ops.Gather, operands: Sequence[Value], result: TensorType) -> Value:
    """From one constant table of single values."""
    values, indices = operands
    cover(values.shape[::2] == (1, 1) and not values.dtype.is_float)
    table = values.constant.ravel().astype(np.int64)
    return operate(
        assembly,
        Operation.GATHER,
        [indices.reshaped(result.shape)],
        result,
        parameter=len(table),
        table=table,
    )


def _quantize(
    assembly: Assembly, quantize: ops.Quantize, operands: Sequence[Value], result: TensorType
) -> Value:
    zero_point = quantize.zero_point + bias_of(result.dtype)
    cover(operands[0].dtype is DType.FP32 and result.dtype.bits == 8)
    cover(0 <= zero_point <= 255)
    source, output = in_buffer(assembly, operands[0]), assembly.new_value(result.shape, result.dtype)
    scale = np.array([quantize.scale], np.float32)
    assembly.steps.append(
        Quantize(source.held, output.held, result.size, scale, zero_point, quantize.ties == Ties.AWAY)
    )
    return output


EMITTERS: dict[type, Callable[..., Value]] = {
    ops.Abs: _absolute,
    ops.Add: _direct(Operation.ADD, Narrowing.GIVE_UP),
    ops.ArithmeticRightShift: _shift_right,
    ops.BitwiseAnd: _direct(Operation.AND),
    ops.BitwiseNot: _invert,
    ops.BitwiseOr: _direct(Operation.OR),
    ops.BitwiseXor: _direct(Operation.XOR),
    ops.Cast: _cast,
    ops.Clamp: _clamp,
    ops.Clz: _direct(Operation.COUNT_LEADING_ZEROS),
    ops.Equal: _direct(Operation.EQUAL),
    ops.Gather: _gather,
    ops.Greater: _direct(Operation.GREATER),
    ops.GreaterEqual: _direct(Operation.GREATER_EQUAL),
    ops.IntDiv: _divide,
    ops.LogicalAnd: _direct(Operation.AND),
    ops.LogicalLeftShift: _direct(Operation.SHIFT_LEFT),
    ops.LogicalOr: _direct(Operation.OR),
    ops.LogicalRightShift: _direct(Operation.SHIFT_RIGHT_UNSIGNED),
    ops.LogicalXor: _direct(Operation.XOR),
    ops.Maximum: _direct(Operation.MAXIMUM),
    ops.Minimum: _direct(Operation.MINIMUM),
    ops.Mul: _multiply,
    ops.Negate: _negate,
    ops.Quantize: _quantize,
    ops.Rescale: rescale,
    ops.Select: _direct(Operation.SELECT),
    ops.Sub: _direct(Operation.SUBTRACT, Narrowing.GIVE_UP),
    ops.Table: _interpolate,
}
