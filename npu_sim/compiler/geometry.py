"""Describes an operation to the timing model: every operator as a window over height, width and depth."""

import math
from typing import Any

from npu_sim.compiler.tasks import PASSED_ON, EngineOperation, NpuTask
from npu_sim.ir import DType, EngineKind, Shape, WorkClass, access, ops
from npu_sim.machine.encodings import Encoded
from npu_sim.machine.work import Activation, Work, WorkKind, output_class

_WINDOW_KINDS = {
    WorkClass.CONVOLUTION: WorkKind.CONVOLUTION,
    WorkClass.DEPTHWISE: WorkKind.DEPTHWISE,
    WorkClass.POOL: WorkKind.POOL,
    WorkClass.MAX_POOL: WorkKind.POOL,
}


def describe(task: NpuTask, operation: EngineOperation, data: Shape, result: Shape) -> Work:
    """An operation's work in one tile, from the shapes of its first operand and its result.

    Its block is not yet chosen.
    """
    kind, fields = _geometry(operation, data, result)
    work, bits, is_wide = operation.operator.work, operation.operand_bits, operation.dtype is DType.INT48
    steps = (operation.passed_steps if at == PASSED_ON else task.inputs[at].steps for at in operation.sources)
    if task.weights and work.has_weights:
        fields |= {"sparse": task.weights.is_sparse, "weight_bits": task.weights.bits}
    return Work(
        kind=kind,
        block=(1, 1, 1),
        input_bits=bits[0] if work.has_weights or isinstance(operation.operator, ops.Staged) else max(bits),
        output_bits=operation.result.dtype.itemsize * 8,
        accumulator_bits=48 if is_wide else 32,
        output_class=output_class(
            work,
            wide_input=max(bits) >= 32,
            wide_output=operation.result.dtype.bits >= 32,
            wide_sum=is_wide,
            unary=len(bits) == 1,
            scaled=any(steps),
        ),
        activation=activation_of(operation),
        engine=operation.engine,
        **{"output": _as_map(result), "input_depth": _as_map(result)[2], **fields},
    )


def _as_map(shape: Shape) -> tuple[int, int, int]:
    *leading, width, depth = (1, 1, *shape)
    return math.prod(leading), width, depth


def _geometry(operation: EngineOperation, data: Shape, result: Shape) -> tuple[WorkKind, dict[str, Any]]:
    operator, axes = operation.operator, operation.access_pattern[0]
    work = operator.work
    if work in _WINDOW_KINDS:
        *planes, rows, columns = access.windowed_axes(axes)
        return _WINDOW_KINDS[work], {
            "output": result[-3:],
            "input_depth": data[-1],
            "kernel": (len(rows.taps), len(columns.taps)),
            "stride": (rows.step, columns.step),
            "dilation": (abs(rows.taps.step), abs(columns.taps.step)),
            "upscale": max(rows.divisor, columns.divisor),
            "repeats": math.prod(result[:-3]) * math.prod(len(each.taps) for each in planes),
        }
    if work is WorkClass.MATMUL:
        return WorkKind.CONVOLUTION, {
            "output": (1, *result[1:]),
            "input_depth": data[2],
            "repeats": result[0],
        }
    if work is WorkClass.REDUCTION:
        axis = access.reduced_axes([axes])[0]
        before, after = math.prod(data[:axis]), math.prod(data[axis + 1 :])
        if after == 1:
            return WorkKind.REDUCE, {"output": (1, before, 1), "input_depth": data[axis]}
        return WorkKind.POOL, {"output": (before, 1, after), "input_depth": after, "kernel": (1, data[axis])}
    if work is WorkClass.BILINEAR_RESIZE:
        return WorkKind.POOL, {"kernel": (2, 2)}
    is_streamed = (
        work.engine not in (EngineKind.MAC_ARRAY, EngineKind.POOLING) or work is WorkClass.NEAREST_RESIZE
    )
    assert is_streamed and not access.windowed_axes(axes), f"{operator.name} cannot be timed as {work}"
    return WorkKind.ELEMENTWISE, {
        "reorders": work is WorkClass.REORDER,
        "repeats": 2 if work is WorkClass.POWER else 1,
    }


def activation_of(operation: EngineOperation) -> Activation:
    operators = [operation.operator, *(step.operator for step in operation.steps)]
    if any(isinstance(each, Encoded) for each in operators):
        return Activation.TABLE
    return Activation.CLAMP if any(isinstance(each, ops.Clamp) for each in operators) else Activation.NONE
