"""Kernel selection: chooses the kernels that compute a fused operation."""

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from npu_sim.fixedpoint.datapath import Datapath
from npu_sim.ir import Primitive, Shape, TensorType, ops
from npu_sim.ir.fused import FusedOperation, Pipeline
from npu_sim.kernels import convolution, float_chains, floats, movement, pointwise, pooling, resizing
from npu_sim.kernels.builder import NoKernelError, RoutineBuilder, Value, require_supported
from npu_sim.kernels.tabulation import tabulate
from npu_sim.kernels.windows import require_bounded_padding

# These take the whole step, so that they can report an accumulator overflow against its layer.
_SUMMING: dict[type, Callable[..., Value]] = pooling.EMITTERS | {ops.Resize: resizing.resize}
_EMITTERS: dict[type, Callable[..., Value]] = (
    pointwise.EMITTERS | dict.fromkeys(movement.OPERATORS, movement.move) | {ops.Gather: movement.gather}
)


def has_kernel(operator: Primitive) -> bool:
    """Whether there may be a kernel for an operator."""
    return type(operator) in (*convolution.OPERATORS, *_SUMMING, *_EMITTERS, *float_chains.OPERATORS)


def emit(
    builder: RoutineBuilder, operation: FusedOperation, operands: Sequence[Value], shape: Shape
) -> Value:
    """Add the kernel calls for an operation whose result has `shape`, or raise NoKernelError."""
    first, second = (
        (_compute, tabulate) if _only_widens(operation, builder.datapath) else (tabulate, _compute)
    )
    with contextlib.suppress(NoKernelError), builder.attempt():
        return first(builder, operation, operands, shape)
    return second(builder, operation, operands, shape)


def _only_widens(operation: FusedOperation, datapath: Datapath) -> bool:
    """Such a step joins the chain that reads its result, which is quicker than a table of wide entries."""
    operator, dtype = operation.core.operator, operation.core.dtype
    if operation.after or any(operation.before) or not dtype.is_integer or dtype.bits <= 8:
        return False
    if isinstance(operator, ops.Rescale):
        return not datapath.rounding_for(operator.rounding).uses_floats
    return isinstance(operator, ops.Cast)


def _compute(
    builder: RoutineBuilder, operation: FusedOperation, operands: Sequence[Value], shape: Shape
) -> Value:
    require_supported(has_kernel(operation.core.operator))
    for steps in (*operation.before, operation.pipeline):
        require_supported(all(_is_on(builder.datapath, step.operator) for step in steps))
    operands = [_emit_steps(builder, *pair) for pair in zip(operation.before, operands, strict=True)]
    value, done = _emit_first(builder, operation.pipeline, operands, TensorType(shape, operation.core.dtype))
    return _emit_steps(builder, operation.pipeline[done:], value)


def _is_on(datapath: Datapath, operator: Primitive) -> bool:
    """Kernels follow the main array's datapath, so they serve no engine whose arithmetic differs from it."""
    if not datapath.engines:
        return True
    own = datapath.of_engine(datapath.engine_for(operator.name, operator.work.engine))
    return replace(own, stages=datapath.stages, engines=datapath.engines) == datapath


def _emit_steps(builder: RoutineBuilder, steps: Pipeline, value: Value) -> Value:
    if not steps:
        return value
    return emit(builder, FusedOperation(((),), steps[0], steps[1:]), [value], value.shape)


def _emit_first(
    builder: RoutineBuilder, steps: Pipeline, operands: Sequence[Value], result: TensorType
) -> tuple[Value, int]:
    """Emit as many leading steps as one kernel fuses. Returns their result and their number."""
    operator, following = steps[0].operator, steps[1].operator if steps[1:] else None
    if type(operator) in float_chains.OPERATORS and result.dtype.is_float:
        return float_chains.operate(builder, operator, operands, result), 1
    if type(operator) in _SUMMING:
        return _SUMMING[type(operator)](builder, steps[0], operands[0], result), 1
    if isinstance(operator, ops.Rescale) and isinstance(following, ops.Clamp):
        return pointwise.rescale(builder, operator, operands, result, following), 2
    if type(operator) in _EMITTERS:
        return _EMITTERS[type(operator)](builder, operator, operands, result), 1
    require_bounded_padding(math.prod(result.shape[:-1]), math.prod(operands[0].shape[:-1]))
    if result.dtype.is_float:
        return floats.convolve(builder, operator, operands, result), 1
    return convolution.convolve(builder, steps, operands, result.shape)
