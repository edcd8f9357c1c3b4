"""Integer bilinear resizing, one axis after the other."""

import numpy as np

from npu_sim.ir import DType, TensorType, ops
from npu_sim.ir.fused import Step
from npu_sim.kernels import pointwise
from npu_sim.kernels.builder import RoutineBuilder, Value, require_supported
from npu_sim.kernels.calls import Opcode
from npu_sim.kernels.movement import checked_shape, move, numbered, rearrange


def resize(builder: RoutineBuilder, step: Step[ops.Resize], data: Value, result: TensorType) -> Value:
    operator = step.operator
    if not operator.bilinear:
        return move(builder, operator, [data], result)
    require_supported(data.dtype.is_integer)
    for axis in range(2):
        data = _blend(builder, operator, data, axis, result.shape[1 + axis])
    return pointwise.accumulated(builder, data, result.dtype, step.layer)


def _blend(builder: RoutineBuilder, operator: ops.Resize, data: Value, axis: int, extent: int) -> Value:
    (numerator, denominator), unit = operator.ratio(axis), data.shape[2 + axis :]
    result = TensorType(checked_shape((*data.shape[: 1 + axis], extent, *unit)), DType.INT64)
    whole, part = np.divmod(np.arange(extent) * denominator + operator.offset[axis], numerator)
    terms = []
    for index, weight in ((whole, numerator - part), (whole + 1, part)):
        lines = numbered(data.shape[: 2 + axis]).take(index, 1 + axis, mode="clip")
        operands = (
            rearrange(builder, data, lines, unit),
            pointwise.constant(weight.reshape(-1, *[1] * len(unit))),
        )
        terms.append(pointwise.operate(builder, Opcode.MULTIPLY, operands, result))
    return pointwise.operate(builder, Opcode.ADD, terms, result)
