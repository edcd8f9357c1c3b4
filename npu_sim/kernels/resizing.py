"""Integer bilinear resizing, one axis after the other."""

import numpy as np

from npu_sim.ir import DType, Primitive, TensorType, ops
from npu_sim.ir.fused import Step
from npu_sim.kernels import pointwise
from npu_sim.kernels.assembly import Assembly, Value, cover
from npu_sim.kernels.movement import modest, move, numbered, rearrange
from npu_sim.kernels.steps import Operation


def resize(assembly: Assembly, step: Step[Primitive], data: Value, result: TensorType) -> Value:
    operator = step.operator
    assert isinstance(operator, ops.Resize)
    if not operator.bilinear:
        return move(assembly, operator, [data], result)
    cover(data.dtype.is_integer)
    for axis in range(2):
        data = _blend(assembly, operator, data, axis, result.shape[1 + axis])
    return pointwise.accumulated(assembly, data, result.dtype, step.layer)


def _blend(assembly: Assembly, operator: ops.Resize, data: Value, axis: int, extent: int) -> Value:
    (numerator, denominator), unit = operator.ratio(axis), data.shape[2 + axis :]
    result = TensorType(modest((*data.shape[: 1 + axis], extent, *unit)), DType.INT64)
    whole, part = np.divmod(np.arange(extent) * denominator + operator.offset[axis], numerator)
    terms = []
    for index, weight in ((whole, numerator - part), (whole + 1, part)):
        lines = numbered(data.shape[: 2 + axis]).take(index, 1 + axis, mode="clip")
        operands = (
            rearrange(assembly, data, lines, unit),
            pointwise.constant(weight.reshape(-1, *[1] * len(unit))),
        )
        terms.append(pointwise.operate(assembly, Operation.MULTIPLY, operands, result))
    return pointwise.operate(assembly, Operation.ADD, terms, result)
