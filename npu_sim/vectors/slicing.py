"""States a case as a described layer, and cuts a described layer down to a part of its result."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from npu_sim.check.computation import Computation
from npu_sim.ir import Primitive, Shape, ops
from npu_sim.ir.access import Box
from npu_sim.ir.fused import Step
from npu_sim.vectors.random_layers.spec import (
    POOLS,
    WEIGHTED,
    AnyStep,
    ClampStep,
    LayerSpec,
    PlainStep,
    RescaleStep,
    StageStep,
    TableStep,
)
from npu_sim.vectors.random_layers.values import Values, array_of

_KINDS = {
    ops.Conv2d: "conv",
    ops.DepthwiseConv2d: "depthwise",
    ops.TransposeConv2d: "transposed",
    ops.MatMul: "matmul",
    ops.MaxPool2d: "max_pool",
    ops.AvgPool2d: "average_pool",
    ops.Add: "add",
    ops.Mul: "multiply",
    ops.Identity: "steps",
}
_ATTRIBUTES = {"out_pad": "pad", "a_zp": "input_zp", "b_zp": "weight_zp"} | {
    name: name for name in ("kernel", "stride", "dilation", "pad", "input_zp", "weight_zp", "output_zp")
}


def listed(values: np.ndarray) -> tuple[int, ...]:
    return tuple(values.ravel().tolist())


def four_axes(shape: Shape) -> Shape:
    return (math.prod(shape[:-3]), *(1,) * (3 - len(shape)), *shape[-3:])


def spec_of(computation: Computation) -> LayerSpec | None:
    """None if a description has no words for it. The caller must see whether it gives the case's values."""
    operator, operation, inputs = computation.operator, computation.operation, computation.inputs
    kind = _KINDS.get(type(operator))
    steps, before = list(map(_step, operation.after)), [_step(s) for each in operation.before for s in each]
    if not kind or None in (*steps, *before) or not all(e.dtype.is_integer and e.values.size for e in inputs):
        return None
    own = vars(operator)
    fields: dict[str, Any] = {to: own[name] for name, to in _ATTRIBUTES.items() if name in own}
    data = inputs[0].values
    if kind in ("add", "multiply"):
        data, second = (np.broadcast_to(each.values, computation.shape) for each in inputs[:2])
        fields |= {"weights": listed(second), "input_steps": tuple(before) or None}
    elif kind == "matmul":
        data = data[:, None]
        fields |= {"weights": listed(inputs[1].values), "channels": computation.shape[-1]}
    elif kind in WEIGHTED:
        weights = inputs[1].values.transpose(3, 0, 1, 2) if kind == "depthwise" else inputs[1].values
        fields |= {"weights": listed(weights), "bias": listed(inputs[2].values) if inputs[2:] else (0,)}
        fields |= {"channels": len(weights), "kernel": weights.shape[1:3]}
    stated = {
        "kind": kind,
        "dtype": str(inputs[0].dtype),
        "shape": four_axes(data.shape),
        "input": listed(data),
    }
    return LayerSpec(kind="steps", shape=(1, 1, 1, 1), input=(0,)).changed(**stated, **fields, steps=steps)


def _step(step: Step[Primitive]) -> PlainStep | None:
    match step.operator:
        case ops.Rescale() as rescale:
            names = "multiplier", "shift", "input_zp", "output_zp", "rounding"
            fields = {name: getattr(rescale, name) for name in names} | {"dtype": str(rescale.dtype)}
            return RescaleStep.model_validate(fields)
        case ops.Clamp() as clamp if step.dtype.is_integer:
            return ClampStep(low=int(clamp.low), high=int(clamp.high))
        case ops.Table() as table:
            return TableStep(entries=table.entries)
    return None


def weights_of(spec: LayerSpec) -> np.ndarray:
    """Or the second input. They are in the description's own layout."""
    batch, _, _, depth = spec.shape
    shapes = {"matmul": (batch, depth, spec.channels), "add": spec.shape, "multiply": spec.shape}
    return array_of(spec.weights, shapes.get(spec.kind, (spec.channels, *spec.kernel, depth)))


def _part(values: np.ndarray, box: Sequence[range]) -> np.ndarray:
    return values[tuple(slice(each.start, each.stop) for each in box)]


def sliced(spec: LayerSpec, result: Shape, box: Box) -> LayerSpec | None:
    """The layer that gives this box of the result, both on four axes. It may give more channels of a
    depthwise layer.

    None if the box reads nothing but padding, or a stage pools the result.
    """
    if any(isinstance(step, StageStep) and "kernel" in step.settings for step in spec.steps):
        return None
    data, weights, fields = array_of(spec.input, spec.shape), weights_of(spec), dict[str, Any]()
    source, channels = list(box), box[3]
    if spec.kind == "matmul":
        # Its result has three axes, so the batch is the second of the four.
        data, source = (
            data.reshape(result[1], 1, result[2], -1),
            [box[1], box[0], box[2], range(spec.shape[3])],
        )
        weights = _part(weights, (box[1], source[3], channels))
    elif spec.kind in ("add", "multiply"):
        weights = _part(weights, box)
    elif spec.kind == "depthwise":
        source[3] = range(channels.start // spec.channels, (channels.stop - 1) // spec.channels + 1)
        first = source[3].start * spec.channels
        if len(source[3]) > 1:
            channels = range(first, source[3].stop * spec.channels)
        weights = weights[channels.start - first : channels.stop - first, ..., source[3]]
    elif spec.kind in (*WEIGHTED, "sum"):
        source[3], weights = range(spec.shape[3]), weights[channels.start : channels.stop]
    box = (*box[:3], channels)
    if spec.kind in (*WEIGHTED, *POOLS):
        operator, filters = spec.operator(), (spec.channels, *spec.kernel, spec.shape[3])
        shapes = [spec.shape, (*filters[1:], filters[0]) if spec.kind == "depthwise" else filters]
        axes = operator.access_pattern(shapes)[0]
        source[1:3] = (each.span(box) for each in axes[1:3])
        if not all(source):
            return None
        tile = vars(operator.for_tile(box, tuple(source), axes))
        fields["pad"] = tile.get("pad") or tile["out_pad"]
    if spec.kind in (*WEIGHTED, "matmul"):
        fields["channels"] = len(weights) if spec.kind != "matmul" else len(channels)
        fields["bias"] = listed(_part(array_of(spec.bias, result[3:]), [channels]))
    if spec.kind in (*WEIGHTED, "matmul", "add", "multiply"):
        fields["weights"] = listed(weights)
    data, steps = _part(data, source), [_sliced_step(each, result, box) for each in spec.steps]
    before = spec.input_steps and [_sliced_step(each, result, box) for each in spec.input_steps]
    return spec.changed(shape=data.shape, input=listed(data), steps=steps, input_steps=before, **fields)


def _sliced_step(step: AnyStep, result: Shape, box: Box) -> AnyStep:
    def by_channel(values: Values) -> tuple[int, ...]:
        return listed(_part(array_of(values, result[3:]), box[3:]))

    if isinstance(step, RescaleStep) and max(len(step.multiplier), len(step.shift)) > 1:
        return step.model_copy(
            update={"multiplier": by_channel(step.multiplier), "shift": by_channel(step.shift)}
        )
    if isinstance(step, StageStep) and step.operand is not None:
        is_whole = step.operand_for == "element"
        operand = listed(_part(array_of(step.operand, result), box)) if is_whole else by_channel(step.operand)
        return step.model_copy(update={"operand": operand})
    return step
