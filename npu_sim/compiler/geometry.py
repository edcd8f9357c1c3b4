"""Describes an operation to the timing model: every operator as a window over height, width and depth."""

import math
from collections.abc import Sequence
from typing import Any

from npu_sim.compiler.tasks import NpuTask
from npu_sim.ir import DType, Shape, ops
from npu_sim.ir.ops.float_functions import FloatFunction
from npu_sim.machine.encodings import Encoded
from npu_sim.machine.work import Activation, OutputClass, Work, WorkKind

_DIVISIONS = (ops.IntDiv, ops.Divide, ops.Reciprocal, ops.Sqrt, ops.Rsqrt)
"""They find their result digit by digit, on the divider."""
_PRODUCTS = (ops.Mul, ops.Quantize, ops.Dequantize)


def describe(task: NpuTask, inputs: Sequence[Shape], result: Shape, block_dependency: int) -> Work:
    """One tile's work, from the shapes of the operator's inputs and result. Its block is not yet chosen."""
    kind, fields = _geometry(task, inputs, result)
    bits = [each.source.dtype.itemsize * 8 for each in task.inputs]
    return Work(
        kind=kind,
        block=(1, 1, 1),
        input_bits=bits[0] if isinstance(task.operator, ops.Weighted) else max(bits),
        output_bits=task.output.dtype.itemsize * 8,
        accumulator_bits=48 if task.dtype is DType.INT48 else 32,
        output_class=_output_class(task, max(bits)),
        activation=_activation(task),
        block_dependency=block_dependency,
        **{"output": _as_map(result), "input_depth": _as_map(result)[2], **fields},
    )


def _as_map(shape: Shape) -> tuple[int, int, int]:
    *leading, width, depth = (1, 1, *shape)
    return math.prod(leading), width, depth


def _geometry(task: NpuTask, inputs: Sequence[Shape], result: Shape) -> tuple[WorkKind, dict[str, Any]]:
    operator = task.operator
    if isinstance(operator, ops.Weighted):
        kernel = operator.kernel(inputs[1])
        fields = {
            "output": result[-3:],
            "input_depth": inputs[0][-1],
            "kernel": kernel[-2:],
            "repeats": math.prod(result[:-3]) * math.prod(kernel[:-2]),
        }
        if isinstance(operator, ops.TransposeConv2d):
            return WorkKind.CONVOLUTION, fields | {"upscale": max(operator.stride)}
        assert isinstance(operator, ops.Convolution)
        kind = WorkKind.DEPTHWISE if isinstance(operator, ops.DepthwiseConv2d) else WorkKind.CONVOLUTION
        return kind, fields | {"stride": operator.stride[-2:], "dilation": operator.dilation[-2:]}
    if isinstance(operator, ops.MatMul):
        return WorkKind.CONVOLUTION, {
            "output": (1, *result[1:]),
            "input_depth": inputs[0][2],
            "repeats": result[0],
        }
    if isinstance(operator, ops.Pool):
        fields = {"output": result[1:], "kernel": operator.kernel, "stride": operator.stride}
        return WorkKind.POOL, fields | {"repeats": result[0]}
    if isinstance(operator, ops.Resize) and operator.bilinear:
        return WorkKind.POOL, {"kernel": (2, 2)}
    if isinstance(operator, ops.Reduction | ops.ArgMax):
        data, axis = inputs[0], operator.axis
        before, after = math.prod(data[:axis]), math.prod(data[axis + 1 :])
        if after == 1:
            return WorkKind.REDUCE, {"output": (1, before, 1), "input_depth": data[axis]}
        window = (1, data[axis])
        return WorkKind.POOL, {"output": (before, 1, after), "input_depth": after, "kernel": window}
    if isinstance(operator, ops.Transpose | ops.Reverse):
        return WorkKind.ELEMENTWISE, {"reorders": True}
    if isinstance(operator, ops.Pow):
        # It takes a logarithm and then an exponential.
        return WorkKind.ELEMENTWISE, {"repeats": 2}
    assert isinstance(operator, ops.Elementwise | ops.Movement | ops.Resize), (
        f"{operator.name} has no geometry"
    )
    return WorkKind.ELEMENTWISE, {}


def _output_class(task: NpuTask, input_bits: int) -> OutputClass:
    operator = task.operator
    if isinstance(operator, _DIVISIONS):
        return OutputClass.DIVIDE
    if isinstance(operator, FloatFunction) and not isinstance(operator, ops.Ceil | ops.Floor):
        return OutputClass.TRANSCENDENTAL
    if isinstance(operator, ops.Elementwise | ops.Identity) and input_bits >= 32:
        return OutputClass.BINARY32 if len(task.inputs) > 1 else OutputClass.UNARY32
    if isinstance(operator, _PRODUCTS):
        return OutputClass.MUL_TO_32 if task.output.dtype.bits >= 32 else OutputClass.MUL
    if isinstance(operator, ops.Add | ops.Sub):
        return OutputClass.ADD if any(each.steps for each in task.inputs) else OutputClass.SIMPLE_ADD
    if isinstance(operator, ops.MaxPool2d):
        return OutputClass.MAX
    return OutputClass.MUL if task.dtype is DType.INT48 else OutputClass.OTHER


def _activation(task: NpuTask) -> Activation:
    actions = [task.operator, *(step.action for step in task.steps)]
    if any(isinstance(action, Encoded) for action in actions):
        return Activation.TABLE
    return Activation.CLAMP if any(isinstance(action, ops.Clamp) for action in actions) else Activation.NONE
