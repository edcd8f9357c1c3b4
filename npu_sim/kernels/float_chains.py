"""Float arithmetic on each element, in the chain kernel. Its registers then hold the bits of float32."""

from collections.abc import Sequence

import numpy as np

from npu_sim.fixedpoint.floats import Ties
from npu_sim.ir import DType, Primitive, TensorType, ops
from npu_sim.kernels.builder import RoutineBuilder, Value, require_supported
from npu_sim.kernels.calls import Address
from npu_sim.kernels.chains import Link
from npu_sim.kernels.instructions import Operation
from npu_sim.kernels.movement import in_buffer

_BINARY: dict[type, Operation] = {
    ops.Add: Operation.FLOAT_ADD,
    ops.Sub: Operation.FLOAT_SUBTRACT,
    ops.Mul: Operation.FLOAT_MULTIPLY,
    ops.Divide: Operation.FLOAT_DIVIDE,
    ops.Maximum: Operation.FLOAT_MAXIMUM,
    ops.Minimum: Operation.FLOAT_MINIMUM,
}
OPERATORS = (*_BINARY, ops.Cast, ops.Clamp)


def operate(
    builder: RoutineBuilder, operator: Primitive, operands: Sequence[Value], result: TensorType
) -> Value:
    require_supported(builder.datapath.float_ties == Ties.EVEN and result.size)
    require_supported(all(operand.dtype.is_float for operand in operands))
    link = Link(builder, result)
    value, *others = (_read(link, operand) for operand in operands)
    if isinstance(operator, ops.Clamp):
        for operation, limit in (
            (Operation.FLOAT_MAXIMUM, operator.low),
            (Operation.FLOAT_MINIMUM, operator.high),
        ):
            with np.errstate(over="ignore"):
                bound = Value.of_array(np.array(limit, result.dtype.numpy))
            value = link.combine(operation, value, _read(link, bound))
    elif others:
        value = link.combine(_BINARY[type(operator)], value, *others)
    return link.finish(link.combine(Operation.TO_HALF, value) if result.dtype is DType.FP16 else value)


def as_single(builder: RoutineBuilder, value: Value) -> Value:
    """The value as float32, in a buffer."""
    if value.dtype is DType.FP32:
        return in_buffer(builder, value)
    return operate(builder, ops.Cast(DType.FP32), [value], TensorType(value.shape, DType.FP32))


def _read(link: Link, value: Value) -> Address:
    if value.is_constant:
        require_supported(not np.isnan(value.constant).any())
        return link.read(Value.of_array(value.constant.astype(np.float32).view(np.int32)))
    if value.dtype is DType.FP32:
        return link.read(Value(TensorType(value.shape, DType.INT32), value.held))
    halves = link.read(Value(TensorType(value.shape, DType.UINT16), value.held))
    return link.combine(Operation.FROM_HALF, halves)
