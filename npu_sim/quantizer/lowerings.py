"""Lowers each float operator outside a chain to integer operators: pools, sums, comparisons and so on."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from npu_sim.formats.kit.quantized_type import QuantizedType, scale_of, zero_point
from npu_sim.ir import DType, Node, Primitive, Quantization, Tensor, ops
from npu_sim.quantizer.calibration import MASKED
from npu_sim.quantizer.emitter import INT32_LIMIT, Emitter, quantize_values
from npu_sim.quantizer.equalization import as_affine
from npu_sim.quantizer.planning import params_covering
from npu_sim.quantizer.products import lower_matmul, lower_weighted, requantized_sums, scaled_and_shifted

_FEW_LEVELS = 64
"""Terms with fewer levels than this are added at a finer scale, so that their mean keeps its fraction."""


def _resize(emitter: Emitter, operator: ops.Resize, node: Node) -> Tensor:
    if not operator.bilinear:
        return _selecting(emitter, operator, node)
    (source,), units = node.inputs, operator.scale[0] * operator.scale[2]
    data = emitter.read(source, emitter.plan.result_type(source))
    sums = emitter.builder.add(operator, data)
    return requantized_sums(emitter, sums, scale_of(data) / units, node, zero_point(data) * units)


def _average(emitter: Emitter, operator: ops.AvgPool2d, node: Node) -> Tensor:
    """AVG_POOL2D keeps its input's scale. A global mean needs a finer one, so it is a sum and a rescale."""
    (source,) = node.inputs
    data = emitter.read(source)
    if operator.kernel == source.shape[1:3] and not any(operator.pad):
        rows = emitter.reinterpret(data, (source.shape[0], 1, math.prod(operator.kernel), source.shape[3]))
        sums = _summed(emitter, rows, 2)
        return emitter.requantize(sums, emitter.plan.params(node.output), 1 / rows.shape[2])
    if emitter.bound(data) < _FEW_LEVELS:
        data = emitter.read_as(source, params_covering(emitter.plan.ranges[source], data.dtype))
    operator = dataclasses.replace(operator, input_zp=zero_point(data), output_zp=zero_point(data))
    return emitter.builder.add(operator, data, quantization=data.quantization)


def _summed(emitter: Emitter, values: Tensor, axis: int) -> Tensor:
    count = values.shape[axis]
    terms = emitter.widened(values, scale_of(values) * max(emitter.bound(values) * count / INT32_LIMIT, 1))
    sums = emitter.builder.add(ops.ReduceSum(axis), terms)
    return emitter.with_scale(sums, scale_of(terms), emitter.bound(terms) * count)


def _sum(emitter: Emitter, operator: ops.ReduceSum, node: Node) -> Tensor:
    values, range_ = emitter.lowered[node.inputs[0]], emitter.plan.ranges[node.output]
    count = values.shape[operator.axis]
    step = scale_of(values) * emitter.bound(values) * count / INT32_LIMIT
    is_coarse = step > scale_of(values) and 0 <= range_.low < _FEW_LEVELS * step * count
    if is_coarse and values.dtype is DType.INT32 and emitter.plan.ranges[node.inputs[0]].low >= 0:
        return emitter.finish(_summed_in_parts(emitter, values, operator.axis, range_.high), node.output)
    return emitter.finish(_summed(emitter, values, operator.axis), node.output)


def _summed_in_parts(emitter: Emitter, squares: Tensor, axis: int, most: float) -> Tensor:
    """A sum of squares whose rows differ too much in size for one scale, as with massive activations.

    At the scale that keeps the largest sum within int32, a quiet row's terms would round to 0. So each term
    is added exactly up to a limit, and only its excess at the coarse scale.
    """
    limit, scale = INT32_LIMIT // squares.shape[axis], scale_of(squares)
    small = emitter.expr(squares).minimum(limit)
    parts = (
        emitter.with_scale(small.tensor, scale, limit),
        emitter.with_scale((emitter.expr(squares) - small).tensor, scale, emitter.bound(squares)),
    )
    common = max(scale, 4 * most / INT32_LIMIT)
    sums = [emitter.widened(_summed(emitter, part, axis), common) for part in parts]
    return emitter.with_scale(emitter.builder.add(ops.Add(), *sums), common, sum(map(emitter.bound, sums)))


def multiply(emitter: Emitter, operator: ops.Mul, node: Node) -> Tensor:
    factors = [emitter.read(tensor) for tensor in node.inputs]
    if any(map(zero_point, factors)) or factors[0].dtype is not factors[1].dtype:
        factors = [emitter.widened(factor) for factor in factors]
    product = emitter.builder.add(operator, *factors)
    emitter.with_scale(product, math.prod(map(scale_of, factors)), math.prod(map(emitter.bound, factors)))
    return emitter.finish(product, node.output)


def _aligned(emitter: Emitter, node: Node) -> list[Tensor]:
    """Both operands as int32, at the finest common scale at which their sum cannot overflow."""
    variables = {t: emitter.lowered[t] for t in node.inputs if not t.is_constant}
    reach = sum(emitter.bound(variables[t]) * scale_of(variables[t]) for t in node.inputs if t in variables)
    # A constant beyond this, such as a mask, saturates the result whatever the other operand is.
    most = 2 * reach + 2 * (emitter.plan.ranges[node.output].peak if node.output.dtype.is_float else 0)
    constants = {
        t: np.clip(np.nan_to_num(t.data, neginf=MASKED), -most, most)
        for t in node.inputs
        if t.data is not None
    }
    reach += sum(float(np.abs(values).max()) for values in constants.values())
    params = QuantizedType(DType.INT32, Quantization(reach / INT32_LIMIT))
    return [
        emitter.constant(constants[t], params) if t in constants else emitter.requantize(variables[t], params)
        for t in node.inputs
    ]


def _binary(emitter: Emitter, operator: Primitive, node: Node) -> Tensor:
    if emitter.plan.precision.is_mixed and isinstance(operator, ops.Add):
        # The gain and the bias that end a normalisation need no rescale between them.
        source, gain, bias, _ = as_affine(emitter.plan.def_use, node.output)
        if source not in (node.output, *node.inputs) and node.output not in emitter.plan.masks.masked:
            return emitter.finish(scaled_and_shifted(emitter, emitter.read(source), gain, bias), node.output)
    node = emitter.plan.masks.restated(node)
    operands = _aligned(emitter, node)
    (result,) = emitter.builder.add_node(node.operator, operands)
    if not node.output.dtype.is_float:
        return result
    return emitter.finish(emitter.with_scale(result, scale_of(operands[0]), INT32_LIMIT + 2), node.output)


def _selecting(emitter: Emitter, operator: Primitive, node: Node) -> Tensor:
    """The operator only moves or selects values, so it runs directly on the quantised ones."""
    source, *others = node.inputs
    is_table = source.is_constant and node.output.dtype.is_float
    data = emitter.read(source, emitter.plan.params(node.output).dtype if is_table else None)
    quantization = data.quantization if node.output.dtype.is_float else None
    return emitter.builder.add(operator, data, *map(emitter.read, others), quantization=quantization)


def _merge(emitter: Emitter, operator: Primitive, node: Node) -> Tensor:
    """The float operands are first requantised to common parameters."""
    params = emitter.plan.params(node.output)
    varying = [emitter.read(t) for t in node.inputs if t.dtype.is_float and not t.is_constant]
    forms = {(lowered.dtype, lowered.quantization) for lowered in varying}
    fixed = [t.data for t in node.inputs if t.dtype.is_float and t.data is not None]
    fixed += [np.array(operator.value)] if isinstance(operator, ops.Pad) else []
    low, high, _ = emitter.plan.ranges[node.output]
    if len(forms) == 1 and all(_covers(varying[0], np.clip(values, low, high)) for values in fixed):
        params = QuantizedType(*forms.pop())
    operands = [emitter.read_as(t, params) if t.dtype.is_float else emitter.read(t) for t in node.inputs]
    if isinstance(operator, ops.Pad):
        operator = ops.Pad(operator.padding, int(quantize_values(operator.value, params)))
    return emitter.builder.add(operator, *operands, quantization=params.quantization)


def _covers(tensor: Tensor, values: np.ndarray) -> bool:
    (low, high), steps = tensor.dtype.range, values / scale_of(tensor) + zero_point(tensor)
    return bool(((low - 1 <= steps) & (steps <= high + 1)).all())


def _conversion(emitter: Emitter, operator: ops.Cast | ops.Quantize | ops.Dequantize, node: Node) -> Tensor:
    """A conversion between floats and an integer tensor that the float model already has."""
    (source,), dtype = node.inputs, node.output.dtype
    scale, offset = (1.0, 0) if isinstance(operator, ops.Cast) else (operator.scale, operator.zero_point)
    if dtype.is_float:
        whole = (emitter.expr(emitter.read(source)).cast(DType.INT32) - offset).tensor
        bound = min(max(abs(edge - offset) for edge in source.dtype.range), 1 << 31)
        return emitter.finish(emitter.with_scale(whole, scale, bound), node.output)
    if dtype is DType.BOOL:
        return emitter.builder.add(ops.Cast(dtype), emitter.widened(emitter.lowered[source]))
    shifted = emitter.expr(emitter.widened(emitter.lowered[source], scale)) + offset
    result = shifted.clamp(*dtype.range).cast(dtype).tensor
    result.quantization = node.output.quantization
    return result


_Lowering = Callable[[Emitter, Any, Node], Tensor]
_LOWERINGS: dict[Any, _Lowering] = {
    ops.Weighted: lower_weighted,
    ops.MatMul: lower_matmul,
    ops.Resize: _resize,
    ops.AvgPool2d: _average,
    ops.ReduceSum: _sum,
    ops.Mul: multiply,
    ops.Add | ops.Sub | ops.Maximum | ops.Minimum | ops.Comparison: _binary,
    ops.Concat | ops.Pad | ops.Scatter | ops.Select: _merge,
    ops.Movement | ops.MaxPool2d | ops.ReduceMax | ops.ReduceMin | ops.ArgMax: _selecting,
    ops.Cast | ops.Quantize | ops.Dequantize: _conversion,
}


def lowering_for(node: Node) -> _Lowering | None:
    if isinstance(node.operator, ops.Weighted) and not node.inputs[2].is_constant:
        return None
    return next((lower for kinds, lower in _LOWERINGS.items() if isinstance(node.operator, kinds)), None)
