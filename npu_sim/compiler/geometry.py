"""Describes an operation to the timing model: every operator as a window over height, width and depth."""

import math
from collections.abc import Sequence
from typing import Any

from npu_sim.compiler.tasks import NpuTask
from npu_sim.ir import DType, EngineKind, Shape, WorkClass, access, ops
from npu_sim.machine.encodings import Encoded
from npu_sim.machine.work import Activation, Work, WorkKind, output_class

_WINDOW_KINDS = {
    WorkClass.CONVOLUTION: WorkKind.CONVOLUTION,
    WorkClass.DEPTHWISE: WorkKind.DEPTHWISE,
    WorkClass.POOL: WorkKind.POOL,
    WorkClass.MAX_POOL: WorkKind.POOL,
}


def describe(task: NpuTask, inputs: Sequence[Shape], result: Shape, block_dependency: int) -> Work:
    """One tile's work, from the shapes of the operator's inputs and result. Its block is not yet chosen."""
    kind, fields = _geometry(task, inputs, result)
    work, bits = task.operator.work, [each.source.dtype.itemsize * 8 for each in task.inputs]
    return Work(
        kind=kind,
        block=(1, 1, 1),
        input_bits=bits[0] if work.has_weights else max(bits),
        output_bits=task.output.dtype.itemsize * 8,
        accumulator_bits=48 if task.dtype is DType.INT48 else 32,
        output_class=output_class(
            work,
            wide_input=max(bits) >= 32,
            wide_output=task.output.dtype.bits >= 32,
            wide_sum=task.dtype is DType.INT48,
            unary=len(task.inputs) == 1,
            scaled=any(each.steps for each in task.inputs),
        ),
        activation=_activation(task),
        block_dependency=block_dependency,
        **{"output": _as_map(result), "input_depth": _as_map(result)[2], **fields},
    )


def _as_map(shape: Shape) -> tuple[int, int, int]:
    *leading, width, depth = (1, 1, *shape)
    return math.prod(leading), width, depth


def _geometry(task: NpuTask, inputs: Sequence[Shape], result: Shape) -> tuple[WorkKind, dict[str, Any]]:
    work, data, axes = task.operator.work, inputs[0], task.access_pattern[0]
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
    assert is_streamed and not access.windowed_axes(axes), f"{task.operator.name} cannot be timed as {work}"
    return WorkKind.ELEMENTWISE, {
        "reorders": work is WorkClass.REORDER,
        "repeats": 2 if work is WorkClass.POWER else 1,
    }


def _activation(task: NpuTask) -> Activation:
    operators = [task.operator, *(step.operator for step in task.steps)]
    if any(isinstance(each, Encoded) for each in operators):
        return Activation.TABLE
    return Activation.CLAMP if any(isinstance(each, ops.Clamp) for each in operators) else Activation.NONE
