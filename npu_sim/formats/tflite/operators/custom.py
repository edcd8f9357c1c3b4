"""The custom operators that ship with the runtimes. Their options are a FlexBuffer map."""

import math
import struct
from collections.abc import Sequence

import numpy as np
from flatbuffers import flexbuffers

from npu_sim import limits
from npu_sim.formats.kit.expression import Expr, concatenate
from npu_sim.formats.kit.registry import refuse
from npu_sim.formats.tflite.context import OperatorContext, lowers
from npu_sim.formats.tflite.operators.conversions import real_values
from npu_sim.formats.tflite.scope import reset_value
from npu_sim.ir import DType, RuleError, ops, require

DETECTION_KIND = "TFLite_Detection_PostProcess"

_DAMAGE = (struct.error, ValueError, TypeError, IndexError, OverflowError, AssertionError)
_DETECTIONS_PER_CLASS = 100
_UNSTRIDED_SLOTS = (5, 13, 25)
"""Without a stated period, tflite-micro gives buffers of these lengths 1, and the others 2."""


def _number(context: OperatorContext, name: str, default: float | None = None) -> float:
    """Only the one entry is decoded, since a damaged map can refer to itself."""
    content = context.operator.custom_options
    try:
        value = flexbuffers.GetRoot(content).AsMap[name].AsFloat if content else default
    except KeyError:
        value = default
    except _DAMAGE:
        raise RuleError(f"its custom options are damaged, or '{name}' is not a number") from None
    if value is None or not math.isfinite(value):
        raise RuleError(f"needs a finite number as its option '{name}'")
    return float(value)


@lowers(DETECTION_KIND)
def _detection_post_process(context: OperatorContext) -> Sequence[Expr]:
    boxes, scores, anchors = (real_values(context, position) for position in range(3))
    require(
        (boxes.rank, scores.rank, anchors.rank) == (3, 3, 2) and boxes.shape[0] == 1,
        "needs boxes [1, anchors, 4], scores [1, anchors, classes] and anchors [anchors, 4]",
    )
    classes, count = int(_number(context, "num_classes")), int(_number(context, "max_detections"))
    background = scores.shape[2] - classes
    require(background in (0, 1) and classes > 0, f"{scores.shape[2]} scores do not fit {classes} classes")
    if (per_box := _number(context, "max_classes_per_detection")) != 1:
        refuse(f"max_classes_per_detection is {per_box:g}; only 1 is supported")
    is_regular = _number(context, "use_regular_nms", 0)
    operator = ops.DetectionPostProcess(
        count=count,
        scales=tuple(float(np.float32(_number(context, f"{axis}_scale"))) for axis in "yxhw"),
        score_threshold=_number(context, "nms_score_threshold"),
        iou_threshold=_number(context, "nms_iou_threshold"),
        per_class=int(_number(context, "detections_per_class", _DETECTIONS_PER_CLASS))
        if is_regular
        else None,
    )
    found = boxes.narrow(2, 0, 4).emit(operator, scores.narrow(2, background, classes), anchors.to_rank(3))
    corners, labels, best, counts = found.split(2, [4, 1, 1, 1])
    return [corners, labels.reshape(1, count), best.reshape(1, count), counts.narrow(1, 0, 1).reshape(1)]


@lowers("CIRCULAR_BUFFER")
def _circular_buffer(context: OperatorContext, data: Expr) -> Expr:
    """The output keeps the latest inputs along axis 1, oldest first."""
    scope, target = context.scope, context.target
    require(
        data.dtype is DType.INT8 and len(target.shape) == 4 and data.shape == (1, 1, *target.shape[2:]),
        f"needs an int8 input [1, 1, width, depth] that fits {list(target.shape)}, not {data.type}",
    )
    slots, period = target.shape[1], int(_number(context, "cycles_max", 0))
    period = period if period > 0 else 1 if slots in _UNSTRIDED_SLOTS else 2
    if period > 1:
        refuse(f"a stride in time (cycles_max = {period}), which ends some runs early, is not supported")
    if target.is_variable:
        state = scope.tensor(target)
    else:
        limits.check_shape(target.name, target.shape)
        initial = reset_value(target, target.shape)
        state = scope.new_state(f"{scope.name_of(target)}/state", initial, DType.INT8, data.quantization)
    latest = concatenate([Expr(context.builder, state), data], 1).narrow(1, 1, slots)
    if target.is_variable:
        scope.overwrite(target, latest.tensor)
    else:
        scope.keep(state, latest.tensor)
    return latest
