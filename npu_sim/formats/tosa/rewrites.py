"""Rewrites one node as legal TOSA 1.0 operators that give the same bits, or raises RuleError.

Operands arrive in the types of `STORED_AS`: unsigned bits in the signed type, and int64 values, which
only casts and movement may touch, in int32.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from npu_sim.fixedpoint.multiplier import LONGEST_SHIFT
from npu_sim.fixedpoint.rounding import Rounding
from npu_sim.formats.tosa import schema
from npu_sim.formats.tosa.side_file import STORED_AS
from npu_sim.formats.tosa.tensors import require_legal_shape
from npu_sim.ir import (
    Context,
    DType,
    GraphBuilder,
    Node,
    Operator,
    RuleError,
    Tensor,
    TensorType,
    ops,
    require,
)


class LegalEmitter:
    """Adds operators and checks that each is legal. Unlike `Expr`, it folds and omits none of them."""

    def __init__(self, builder: GraphBuilder) -> None:
        self._builder = builder
        self.prefix = ""

    def add_node(self, operator: Operator, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        types = [tensor.type for tensor in inputs]
        require(operator.name in schema.ATTRIBUTES, "is not an operator of TOSA 1.0")
        results = operator.output_types(types)
        operator.check_tosa(types)
        for each in (*types, *results):
            require_legal_shape(self.prefix, each.shape)
        return self._builder.add_node(operator, inputs, [f"{self.prefix}/tosa"] * len(results))

    def __call__(self, operator: Operator, *inputs: Tensor) -> Tensor:
        return self.add_node(operator, inputs)[0]

    def constant(self, data: ArrayLike, dtype: DType) -> Tensor:
        return self._builder.constant(data, dtype, f"{self.prefix}/tosa")

    def with_scalar(self, operator: Operator, tensor: Tensor, value: float) -> Tensor:
        return self(operator, tensor, self.constant(np.full((1,) * tensor.type.rank, value), tensor.dtype))

    def cast(self, tensor: Tensor, dtype: DType) -> Tensor:
        return self(ops.Identity() if tensor.dtype is dtype else ops.Cast(dtype), tensor)

    def int32(self, tensor: Tensor, logical: DType, zero_point: int = 0) -> Tensor:
        """Widen to int32, reading the stored bits as `logical`, and subtract a zero point."""
        wide = tensor if tensor.dtype is DType.INT32 else self(ops.Cast(DType.INT32), tensor)
        if logical.is_unsigned:
            wide = self.with_scalar(ops.BitwiseAnd(), wide, logical.range[1])
        return self.with_scalar(ops.Sub(), wide, zero_point) if zero_point else wide

    def saturated(self, wide: Tensor, logical: DType, zero_point: int = 0) -> Tensor:
        """The inverse of `int32`, clipped to the type."""
        low, high = (limit - zero_point for limit in logical.range)
        wide = self.with_scalar(ops.Maximum(), wide, max(low, DType.INT32.range[0]))
        wide = self.with_scalar(ops.Minimum(), wide, min(high, DType.INT32.range[1]))
        return self.cast(self.with_scalar(ops.Add(), wide, zero_point), STORED_AS.get(logical, logical))


def rewrite(emit: LegalEmitter, node: Node, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    operator = node.operator
    if not isinstance(operator, ops.Reshape | ops.Rescale):
        shapes_agree = all(old.shape == new.shape for old, new in zip(node.inputs, inputs, strict=True))
        require(shapes_agree, "its int48 input would have to be reshaped")
    for kind, rewriter in _REWRITES.items():
        if isinstance(operator, kind):
            return [rewriter(emit, operator, node, *inputs)]
    if not isinstance(operator, ops.Select):
        operator.check_tosa(node.input_types)
    return emit.add_node(operator, inputs)


def _movement(emit: LegalEmitter, operator: ops.Movement, node: Node, *inputs: Tensor) -> Tensor:
    data = inputs[0]
    if isinstance(operator, ops.Reshape) and data.dtype is DType.INT48:
        return data  # No RESHAPE takes int48, so the RESCALE that follows does it afterwards.
    if data.type.rank == 0 and not isinstance(operator, ops.Reshape):
        return emit(ops.Identity(), data)
    if isinstance(operator, ops.Pad) and node.output.dtype.is_unsigned:
        operator = ops.Pad(operator.padding, np.array(operator.value).astype(data.dtype.numpy).item())
    return emit(operator, *inputs)


def _cast(emit: LegalEmitter, operator: ops.Cast, node: Node, data: Tensor) -> Tensor:
    source, result = node.inputs[0].dtype, operator.dtype
    if source.is_float and result is DType.BOOL:
        return emit(ops.LogicalNot(), emit.with_scalar(ops.Equal(), data, 0))
    if source.is_float and result in STORED_AS:
        require(result is not DType.INT64, "TOSA has no int64")
        return emit.saturated(emit.cast(data, DType.INT32), result)
    needs_widening = source.is_unsigned and (result.is_float or result.bits > source.bits)
    if needs_widening or (source is DType.BOOL and result.is_float):
        data = emit.int32(data, source)
    return emit.cast(data, STORED_AS.get(result, result))


def _rescale(emit: LegalEmitter, operator: ops.Rescale, node: Node, data: Tensor) -> Tensor:
    shape = node.output.shape
    if data.shape == shape:
        return _rescale_in_place(emit, operator, node, data)
    require(not operator.per_channel or data.shape[-1:] == shape[-1:], "TOSA cannot reshape int48")
    return emit(ops.Reshape(shape), _rescale_in_place(emit, operator, node, data))


def _rescale_in_place(emit: LegalEmitter, operator: ops.Rescale, node: Node, data: Tensor) -> Tensor:
    source, result = operator.meant_types(node.inputs[0].dtype)
    operator = dataclasses.replace(
        _with_legal_factors(operator, source),
        dtype=STORED_AS.get(result, result),
        input_unsigned=source.is_unsigned,
        output_unsigned=result.is_unsigned,
    )
    try:
        return emit(operator, data)
    except RuleError:
        # Zero points and unsigned types are legal only in some combinations, so they are handled apart.
        bare = dataclasses.replace(
            operator, dtype=DType.INT32, input_zp=0, output_zp=0, input_unsigned=False, output_unsigned=False
        )
        if source is not DType.INT48 or operator.input_zp:
            data = emit.int32(data, source, operator.input_zp)
        return emit.saturated(emit(bare, data), result, operator.output_zp)


def _with_legal_factors(operator: ops.Rescale, source: DType) -> ops.Rescale:
    """The same ratios and results, with the multiplier width and the shifts that TOSA allows."""
    rounding = operator.rounding
    if rounding in (Rounding.DOUBLE, Rounding.DOUBLE_UP) and max(operator.shift) <= 31:
        rounding = Rounding.SINGLE
    scale32 = source is not DType.INT48 and (operator.scale32 or rounding is Rounding.DOUBLE)
    multipliers, shifts = [], []
    for multiplier, shift in zip(operator.multiplier, operator.shift, strict=True):
        while shift < 2:
            multiplier, shift = 2 * multiplier, shift + 1
        too_wide = 1 << (31 if scale32 else 15)
        while (multiplier >= too_wide or shift > LONGEST_SHIFT) and multiplier % 2 == 0 and shift > 2:
            if rounding is not Rounding.SINGLE and multiplier:
                break
            multiplier, shift = multiplier // 2, shift - 1
        multipliers.append(multiplier)
        shifts.append(shift)
    return dataclasses.replace(
        operator, multiplier=tuple(multipliers), shift=tuple(shifts), rounding=rounding, scale32=scale32
    )


def _transpose_convolution(
    emit: LegalEmitter, operator: ops.TransposeConv2d, node: Node, *inputs: Tensor
) -> Tensor:
    """TOSA lets `out_pad` crop only less than one kernel, so a SLICE crops the rest."""
    kernel = operator.kernel(inputs[1].shape)
    legal = tuple(max(pad, 1 - kernel[edge // 2]) for edge, pad in enumerate(operator.out_pad))
    whole = emit(dataclasses.replace(operator, out_pad=legal), *inputs)
    if legal == operator.out_pad:
        return whole
    start = (0, legal[0] - operator.out_pad[0], legal[2] - operator.out_pad[2], 0)
    return emit(ops.Slice(start, node.output.shape), whole)


def _dequantize(emit: LegalEmitter, operator: ops.Dequantize, node: Node, quantized: Tensor) -> Tensor:
    """Both factors are exact in float32, so one product rounds once, as the definition does."""
    source = node.inputs[0].dtype
    require(source.bits <= 16, f"float32 does not hold every {source} value")
    is_float32 = float(np.float32(operator.scale)) == operator.scale
    require(is_float32 and operator.dtype is DType.FP32, "the scale and the result must be float32")
    steps = emit.cast(emit.int32(quantized, source, operator.zero_point), DType.FP32)
    return emit.with_scalar(ops.Mul(), steps, operator.scale)


def _quantize(emit: LegalEmitter, operator: ops.Quantize, node: Node, data: Tensor) -> Tensor:
    """TOSA cannot divide. Multiplying by 1/scale is right to 1 LSB, and a threshold table corrects that."""
    require(operator.dtype.bits in (8, 16), f"TOSA cannot divide, and {operator.dtype} has too many values")
    require(2.0**-100 < operator.scale < 2.0**100, f"the scale {operator.scale} is too extreme")
    low, high = operator.dtype.range
    values = emit(ops.Reshape((1, data.type.size)), emit.cast(data, DType.FP32))
    steps = emit.with_scalar(ops.Mul(), values, 1 / operator.scale)
    bounded = emit(ops.Clamp(low - operator.zero_point, high - 1 - operator.zero_point), steps)
    below = emit.cast(emit(ops.Floor(), bounded), DType.INT32)
    index = emit.with_scalar(ops.Add(), below, operator.zero_point - low)
    thresholds = emit(ops.Gather(), emit.constant(_thresholds(operator).reshape(1, -1, 1), DType.FP32), index)
    is_above = emit(ops.GreaterEqual(), values, emit(ops.Reshape(values.shape), thresholds))
    quantized = emit.with_scalar(ops.Add(), emit(ops.Add(), index, emit.cast(is_above, DType.INT32)), low)
    return emit(ops.Reshape(data.shape), emit.cast(quantized, STORED_AS.get(operator.dtype, operator.dtype)))


def _thresholds(operator: ops.Quantize) -> np.ndarray:
    """For each quantised value but the lowest, the least float32 that rounds to it, found by bisection."""
    quantized = np.arange(*operator.dtype.range) + 1
    steps = (quantized - operator.zero_point) * operator.scale
    short, enough = (steps - operator.scale).astype(np.float32), steps.astype(np.float32)
    result = TensorType(quantized.shape, operator.dtype)
    while (np.nextafter(short, enough) < enough).any():
        middle = (short + enough) / 2
        reaches = operator.compute(Context(), [middle], result) >= quantized
        short, enough = np.where(reaches, short, middle), np.where(reaches, middle, enough)
    return enough


_REWRITES: dict[type, Callable[..., Any]] = {
    ops.Movement: _movement,
    ops.Cast: _cast,
    ops.Rescale: _rescale,
    ops.TransposeConv2d: _transpose_convolution,
    ops.Dequantize: _dequantize,
    ops.Quantize: _quantize,
}
