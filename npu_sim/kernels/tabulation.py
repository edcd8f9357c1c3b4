"""Turns an elementwise fused operation on one or two byte operands into a lookup table.

The plain operators fill the table. That gives their bits for every rounding rule and datapath, and
proves that no input can cause a hazard.
"""

import functools
from collections.abc import Sequence

import numpy as np

from npu_sim.errors import UnpredictableError
from npu_sim.fixedpoint.datapath import Datapath
from npu_sim.ir import Context, DType, Shape, ops
from npu_sim.ir.fused import FusedOperation
from npu_sim.ir.ops.conversion import is_per_channel
from npu_sim.kernels import formulas
from npu_sim.kernels.builder import NoKernelError, RoutineBuilder, Value, as_held, bias_of, require_supported
from npu_sim.kernels.calls import BilinearCall, LookupCall
from npu_sim.kernels.movement import broadcast

_Source = tuple[DType, bytes | None]
"""An operand's type, and its value if that is a single constant."""


def tabulate(
    builder: RoutineBuilder, operation: FusedOperation, operands: Sequence[Value], shape: Shape
) -> Value:
    operators = [step.operator for steps in (*operation.before, operation.pipeline) for step in steps]
    require_supported(
        all(isinstance(each, ops.Elementwise) and not is_per_channel(each) for each in operators)
    )
    single = [operand.is_constant and operand.type.size == 1 for operand in operands]
    varying = [operand for operand, is_single in zip(operands, single, strict=True) if not is_single]
    require_supported(all(operand.dtype.bits == 8 and operand.dtype.is_integer for operand in varying))
    output = builder.new_value(shape, operation.pipeline[-1].dtype)
    require_supported((len(varying), output.itemsize) in ((1, 1), (1, 2), (1, 4), (2, 1)))
    sources = tuple(
        (operand.dtype, operand.constant.tobytes() if is_single else None)
        for operand, is_single in zip(operands, single, strict=True)
    )
    table, formula = _every_result(sources, operation, builder.datapath)
    first, second = (*(broadcast(builder, operand, shape).held for operand in varying), 0)[:2]
    arguments = first, second, table, output.held, output.type.size
    builder.calls.append(
        LookupCall(*arguments, output.itemsize) if formula is None else BilinearCall(*arguments, formula)
    )
    return output


@functools.lru_cache(maxsize=32)  # The tiles of a layer share a table.
def _every_result(
    sources: tuple[_Source, ...], operation: FusedOperation, datapath: Datapath
) -> tuple[np.ndarray, np.ndarray | None]:
    """The table and, if there is one, a formula for it."""
    context, axes = Context(datapath), [(1, 256), (256, 1)]

    def every_value(dtype: DType, single: bytes | None) -> np.ndarray:
        if single is not None:
            return np.frombuffer(single, dtype.numpy).reshape(1, 1)
        return (np.arange(256) - bias_of(dtype)).astype(dtype.numpy).reshape(axes.pop())

    operands, dtype = [every_value(*source) for source in sources], operation.pipeline[-1].dtype
    shape = np.broadcast_shapes(*(each.shape for each in operands))
    with np.errstate(all="ignore"):
        try:
            table = as_held(operation.execute(context, operands, shape), dtype)
        except UnpredictableError:
            raise NoKernelError from None
        require_supported(not context.hazards)
        if axes:
            return table, None
        corners = [each[:2, :2].astype(np.float64) for each in operands]
        exact = formulas.unrounded(operation.pipeline, *map(formulas.unrounded, operation.before, corners))
        return table, formulas.fit(exact + bias_of(dtype), table)
