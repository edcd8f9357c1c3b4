"""Decides whether a unit runs on the NPU. Each rule returns the limit that is broken, if any."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from npu_sim.fixedpoint.accumulator import bits_needed
from npu_sim.ir import Primitive, ops
from npu_sim.ir.passes.fusion import Unit, steps_of
from npu_sim.target.support import Support

Constants = Sequence[np.ndarray | None]
"""The value of each input of a unit that is known before the run."""

FREE_OPERATORS = (ops.Reshape, ops.Identity, ops.Slice)
"""They only change how memory is addressed."""


def host_reason(unit: Unit, constants: Constants, support: Support) -> str | None:
    return next(filter(None, (rule(unit, constants, support) for rule in _RULES)), None)


def has_operator(support: Support, name: str) -> bool:
    return support.operators == "all" or name in support.operators


def _operators(unit: Unit, constants: Constants, support: Support) -> str | None:
    for node in steps_of(unit.nodes):
        if not (isinstance(node.operator, Primitive) and has_operator(support, node.operator.name)):
            return f"this target's NPU has no {node.operator.name}"
    return None


def _types(unit: Unit, constants: Constants, support: Support) -> str | None:
    in_records = isinstance(unit.core.operator, ops.Weighted) and constants[2] is not None
    for tensor in (*(unit.inputs[:2] if in_records else unit.inputs), *unit.outputs):
        if str(tensor.dtype) not in support.types:
            return f"this target's NPU has no {tensor.dtype} tensors"
    return None


def _weights(unit: Unit, constants: Constants, support: Support) -> str | None:
    if not isinstance(unit.core.operator, ops.Weighted):
        return None
    _, weights, bias = constants
    if weights is None or bias is None:
        return None if support.variable_weights else "this target's NPU needs constant weights and bias"
    if bias.dtype.kind == "f":
        return None
    return _exceeds("the bias width", bits_needed(int(bias.min()), int(bias.max())), support.bias_bits)


def _window(unit: Unit, constants: Constants, support: Support) -> str | None:
    operator, shapes = unit.core.operator, [tensor.shape for tensor in (*unit.core.inputs, unit.core.output)]
    if not isinstance(operator, ops.Convolution | ops.Pool):
        return None
    # A stride never comes into play along an axis with one window.
    strides = [stride for stride, n in zip(operator.stride, shapes[-1][1:-1], strict=True) if n > 1]
    broken = _exceeds("stride", max(strides, default=1), support.max_stride)
    broken = broken or _exceeds("an extent of", max(*shapes[0], *shapes[-1]), support.max_extent)
    if broken or isinstance(operator, ops.Pool):
        return broken
    reach = operator.window(shapes[1]).reach
    broken = _exceeds("kernel height", reach[-2], support.max_kernel_height)
    return broken or _exceeds("kernel area", math.prod(reach), support.max_kernel_elements)


def _exceeds(what: str, value: int, limit: int | None) -> str | None:
    return f"{what} {value} exceeds this target's limit of {limit}" if limit and value > limit else None


_RULES: tuple[Callable[[Unit, Constants, Support], str | None], ...] = (_operators, _types, _weights, _window)
