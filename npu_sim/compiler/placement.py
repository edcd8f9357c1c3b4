"""Decides whether a fused operation runs on the NPU or falls back to the host CPU.

Each rule returns the target's limit that the operation breaks, if any.
"""

import math
from collections.abc import Sequence

import numpy as np

from npu_sim.fixedpoint.accumulator import bits_needed
from npu_sim.ir import Operator, Primitive, WorkClass, access
from npu_sim.ir.passes.fusion import FusionGroup, steps_of
from npu_sim.target.support import Support

Constants = Sequence[np.ndarray | None]
"""The value of each input of a unit that is known before the run."""


def is_view(operator: Operator) -> bool:
    """Whether the operator only changes how memory is addressed, and so needs no command."""
    return isinstance(operator, Primitive) and operator.work is WorkClass.VIEW


def _has_weights(operator: Operator) -> bool:
    return isinstance(operator, Primitive) and operator.work.has_weights


def host_reason(unit: FusionGroup, constants: Constants, support: Support) -> str | None:
    reason = _operators(unit, support) or _types(unit, constants, support)
    return reason or _weights(unit, constants, support) or _window(unit, support)


def has_operator(support: Support, name: str) -> bool:
    return support.operators == "all" or name in support.operators


def _operators(unit: FusionGroup, support: Support) -> str | None:
    for node in steps_of(unit.nodes):
        if not (isinstance(node.operator, Primitive) and has_operator(support, node.operator.name)):
            return f"this target's NPU has no {node.operator.name}"
    return None


def _types(unit: FusionGroup, constants: Constants, support: Support) -> str | None:
    in_records = _has_weights(unit.core.operator) and constants[2] is not None
    for tensor in (*(unit.inputs[:2] if in_records else unit.inputs), *unit.outputs):
        if str(tensor.dtype) not in support.types:
            return f"this target's NPU has no {tensor.dtype} tensors"
    return None


def _weights(unit: FusionGroup, constants: Constants, support: Support) -> str | None:
    if not _has_weights(unit.core.operator):
        return None
    _, weights, bias = constants
    if weights is None or bias is None:
        return None if support.variable_weights else "this target's NPU needs constant weights and bias"
    if bias.dtype.kind == "f":
        return None
    return _exceeds("the bias width", bits_needed(int(bias.min()), int(bias.max())), support.bias_bits)


def _window(unit: FusionGroup, support: Support) -> str | None:
    operator, result = unit.core.operator, unit.core.output.shape
    assert isinstance(operator, Primitive)
    shapes = [tensor.shape for tensor in unit.core.inputs]
    window = access.windowed_axes(operator.access_pattern(shapes)[0])
    # The limits are those of a sliding window. A transposed convolution, whose taps run backwards, has none.
    if not window or window[0].taps.step < 0:
        return None
    # The stride is never applied along an axis that has a single output position.
    strides = [each.step for each in window if each.axis is not None and result[each.axis] > 1]
    broken = _exceeds("stride", max(strides, default=1), support.max_stride)
    broken = broken or _exceeds("an extent of", max(*shapes[0], *result), support.max_extent)
    if broken or not operator.work.has_weights:
        return broken
    reach = [each.last - each.first + 1 for each in window]
    broken = _exceeds("kernel height", reach[-2], support.max_kernel_height)
    return broken or _exceeds("kernel area", math.prod(reach), support.max_kernel_elements)


def _exceeds(what: str, value: int, limit: int | None) -> str | None:
    return f"{what} {value} exceeds this target's limit of {limit}" if limit and value > limit else None
