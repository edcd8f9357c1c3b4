"""How each float operator that is not part of a chain is done in integers."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from npu_sim.formats.kit import emit, rescaling
from npu_sim.formats.kit.rescaling import Codes, scale_of
from npu_sim.formats.kit.weighted import accumulator_type, zero_point
from npu_sim.ir import DType, Node, Primitive, Quantization, Tensor, ops, require
from npu_sim.quantizer.calibration import MASKED
from npu_sim.quantizer.emitter import INT48_RULE, ROOM, RULE, Emitter, to_codes
from npu_sim.quantizer.planning import fitted
from npu_sim.quantizer.preparation import along_channels

_LARGEST_WEIGHT = 127
_LARGEST_BIAS = {DType.INT32: 1 << 30, DType.INT48: 1 << 38}
"""Half of what the accumulator holds; NPUs with 16-bit activations often keep only 40 bits."""
_FEW_LEVELS = 64


def _weighted(at: Emitter, operator: ops.Weighted, node: Node) -> Tensor:
    source, weights, bias = node.inputs
    assert bias.data is not None
    require(np.isfinite(bias.data).all(), "its bias holds NaN or infinity")
    data, offsets = at.read(source, at.plan.dtype), np.broadcast_to(bias.data, node.output.shape[-1])
    dtype = accumulator_type(data)
    largest_bias = _LARGEST_BIAS[dtype]
    if weights.data is None:
        held = at.read(weights, DType.INT8)
        scales = np.array([scale_of(held)])
    else:
        require(np.isfinite(weights.data).all(), "its weights hold NaN or infinity")
        # A channel's bias must fit its accumulator, and its rescale must not be too small to state.
        least = np.maximum(np.abs(offsets) / largest_bias, at.plan.codes(node.output).scale / ROOM)
        scales = np.maximum(_peaks(operator, weights.data) / _LARGEST_WEIGHT, least / scale_of(data))
        spread = along_channels(operator, scales, weights)
        held = at.builder.constant(np.rint(weights.data / spread), DType.INT8)
        offsets = offsets - _mean_effect(at, operator, node, held.data * spread - weights.data)
    steps = scale_of(data) * scales
    counts = at.builder.constant(np.clip(np.rint(offsets / steps), -largest_bias, largest_bias), dtype)
    operator = dataclasses.replace(operator, input_zp=zero_point(data), weight_zp=zero_point(held))
    return _narrowed(at, at.builder.add(operator, data, held, counts), steps, node)


def _peaks(operator: ops.Weighted, weights: np.ndarray) -> np.ndarray:
    """The largest weight of each output channel."""
    others = (0, 1) if isinstance(operator, ops.DepthwiseConv2d) else tuple(range(1, weights.ndim))
    return np.abs(weights).max(axis=others).ravel().astype(np.float64)


def _mean_effect(at: Emitter, operator: ops.Weighted, node: Node, errors: np.ndarray) -> np.ndarray:
    """What the weights' rounding adds to each output channel on average, which the bias takes back."""
    source = node.inputs[0]
    typical = np.broadcast_to(at.plan.means.get(source, 0.0), source.shape)
    effects = operator.accumulate([typical, errors], node.output.type)
    return effects.reshape(-1, node.output.shape[-1]).mean(axis=0)


def _narrowed(at: Emitter, sums: Tensor, steps: np.ndarray | float, node: Node, centre: int = 0) -> Tensor:
    output = at.plan.codes(node.output, at.plan.dtype)
    rule = INT48_RULE if sums.dtype is DType.INT48 else RULE
    return rescaling.rescale(at.builder, sums, np.divide(steps, output.scale), rule, output, input_zp=centre)


def _matmul(at: Emitter, operator: ops.MatMul, node: Node) -> Tensor:
    left, right = (at.read(tensor, at.plan.dtype) for tensor in node.inputs)
    sums = at.builder.add(ops.MatMul(a_zp=zero_point(left), b_zp=zero_point(right)), left, right)
    return _narrowed(at, sums, scale_of(left) * scale_of(right), node)


def _resize(at: Emitter, operator: ops.Resize, node: Node) -> Tensor:
    if not operator.bilinear:
        return _on_codes(at, operator, node)
    data, units = at.read(node.inputs[0], at.plan.dtype), operator.scale[0] * operator.scale[2]
    return _narrowed(
        at, at.builder.add(operator, data), scale_of(data) / units, node, zero_point(data) * units
    )


def _average(at: Emitter, operator: ops.AvgPool2d, node: Node) -> Tensor:
    """A pool keeps its input's scale. The mean of a whole image is much smaller, so that is a sum instead."""
    (source,) = node.inputs
    data = at.read(source)
    if operator.kernel == source.shape[1:3] and not any(operator.pad):
        rows = at.relabelled(data, (source.shape[0], 1, math.prod(operator.kernel), source.shape[3]))
        return at.convert(_summed(at, rows, 2), at.plan.codes(node.output), 1 / rows.shape[2])
    if at.bound(data) < _FEW_LEVELS:
        data = at.read_as(source, fitted(at.plan.spans[source], data.dtype))
    operator = dataclasses.replace(operator, input_zp=zero_point(data), output_zp=zero_point(data))
    return at.builder.add(operator, data, quantization=data.quantization)


def _summed(at: Emitter, values: Tensor, axis: int) -> Tensor:
    count = values.shape[axis]
    terms = at.widened(values, scale_of(values) * max(at.bound(values) * count / ROOM, 1))
    return at.described(at.builder.add(ops.ReduceSum(axis), terms), scale_of(terms), at.bound(terms) * count)


def _sum(at: Emitter, operator: ops.ReduceSum, node: Node) -> Tensor:
    return at.finish(_summed(at, at.held[node.inputs[0]], operator.axis), node.output)


def multiply(at: Emitter, operator: ops.Mul, node: Node) -> Tensor:
    factors = [at.read(tensor) for tensor in node.inputs]
    if any(map(zero_point, factors)) or factors[0].dtype is not factors[1].dtype:
        factors = [at.widened(factor) for factor in factors]
    product = at.builder.add(operator, *factors)
    at.described(product, math.prod(map(scale_of, factors)), math.prod(map(at.bound, factors)))
    return at.finish(product, node.output)


def _aligned(at: Emitter, node: Node) -> list[Tensor]:
    """Both operands as int32, at one scale that is as fine as their sum has room for."""
    reach = sum(at.bound(at.held[t]) * scale_of(at.held[t]) for t in node.inputs if not t.is_constant)
    # A constant beyond this, such as a mask, saturates the result whatever the other operand is.
    most = 2 * reach + 2 * (at.plan.spans[node.output].peak if node.output.dtype.is_float else 0)
    constants = {
        t: np.clip(np.nan_to_num(t.data, neginf=MASKED), -most, most)
        for t in node.inputs
        if t.data is not None
    }
    reach += sum(float(np.abs(values).max()) for values in constants.values())
    codes = Codes(DType.INT32, Quantization(reach / ROOM))
    return [
        at.constant(constants[t], codes) if t in constants else at.convert(at.held[t], codes)
        for t in node.inputs
    ]


def _binary(at: Emitter, operator: Primitive, node: Node) -> Tensor:
    operands = _aligned(at, node)
    result = at.builder.add(operator, *operands)
    if not node.output.dtype.is_float:
        return result
    return at.finish(at.described(result, scale_of(operands[0]), ROOM + 2), node.output)


def _on_codes(at: Emitter, operator: Primitive, node: Node) -> Tensor:
    """The operator only picks among values, so it runs on its one real operand's codes."""
    source, *others = node.inputs
    is_table = source.is_constant and node.output.dtype.is_float
    data = at.read(source, at.plan.codes(node.output).dtype if is_table else None)
    meaning = data.quantization if node.output.dtype.is_float else None
    return at.builder.add(operator, data, *map(at.read, others), quantization=meaning)


def _merge(at: Emitter, operator: Primitive, node: Node) -> Tensor:
    """Several real operands must first have the same codes."""
    codes = at.plan.codes(node.output)
    varying = [at.read(t) for t in node.inputs if t.dtype.is_float and not t.is_constant]
    forms = {(held.dtype, held.quantization) for held in varying}
    fixed = [t.data for t in node.inputs if t.dtype.is_float and t.data is not None]
    fixed += [np.array(operator.value)] if isinstance(operator, ops.Pad) else []
    low, high, _ = at.plan.spans[node.output]
    if len(forms) == 1 and all(_covers(varying[0], np.clip(values, low, high)) for values in fixed):
        codes = Codes(*forms.pop())
    operands = [at.read_as(t, codes) if t.dtype.is_float else at.read(t) for t in node.inputs]
    if isinstance(operator, ops.Pad):
        operator = ops.Pad(operator.padding, int(to_codes(operator.value, codes)))
    return at.builder.add(operator, *operands, quantization=codes.quantization)


def _covers(codes: Tensor, values: np.ndarray) -> bool:
    (low, high), steps = codes.dtype.range, values / scale_of(codes) + zero_point(codes)
    return bool(((low - 1 <= steps) & (steps <= high + 1)).all())


def _conversion(at: Emitter, operator: ops.Cast | ops.Quantize | ops.Dequantize, node: Node) -> Tensor:
    """Between real numbers and the model's own integers."""
    (source,), dtype = node.inputs, node.output.dtype
    scale, centre = (1.0, 0) if isinstance(operator, ops.Cast) else (operator.scale, operator.zero_point)
    if dtype.is_float:
        whole = emit.elementwise(
            at.builder, ops.Sub(), emit.cast(at.builder, at.read(source), DType.INT32), centre
        )
        bound = min(max(abs(edge - centre) for edge in source.dtype.range), 1 << 31)
        return at.finish(at.described(whole, scale, bound), node.output)
    if dtype is DType.BOOL:
        return at.builder.add(ops.Cast(dtype), at.widened(at.held[source]))
    codes = emit.elementwise(at.builder, ops.Add(), at.widened(at.held[source], scale), centre)
    result = emit.cast(at.builder, emit.clamp(at.builder, codes, *dtype.range), dtype)
    result.quantization = node.output.quantization
    return result


Recipe = Callable[[Emitter, Any, Node], Tensor]
_RECIPES: dict[Any, Recipe] = {
    ops.Weighted: _weighted,
    ops.MatMul: _matmul,
    ops.Resize: _resize,
    ops.AvgPool2d: _average,
    ops.ReduceSum: _sum,
    ops.Mul: multiply,
    ops.Add | ops.Sub | ops.Maximum | ops.Minimum | ops.Comparison: _binary,
    ops.Concat | ops.Pad | ops.Scatter | ops.Select: _merge,
    ops.Movement | ops.MaxPool2d | ops.ReduceMax | ops.ReduceMin | ops.ArgMax: _on_codes,
    ops.Cast | ops.Quantize | ops.Dequantize: _conversion,
}


def recipe_for(node: Node) -> Recipe | None:
    if isinstance(node.operator, ops.Weighted) and not node.inputs[2].is_constant:
        return None
    return next((recipe for kinds, recipe in _RECIPES.items() if isinstance(node.operator, kinds)), None)
