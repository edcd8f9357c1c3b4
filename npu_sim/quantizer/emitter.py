"""Builds the integer graph: maps each float tensor to its quantised one, and requantises on demand."""

import dataclasses
import math

import numpy as np

from npu_sim.fixedpoint.arithmetic import Rule
from npu_sim.fixedpoint.rounding import Rounding
from npu_sim.formats.kit import rescaling
from npu_sim.formats.kit.expression import Expr
from npu_sim.formats.kit.quantized_type import QuantizedType, scale_of, zero_point
from npu_sim.ir import DType, GraphBuilder, Quantization, Tensor, ops
from npu_sim.quantizer.calibration import MASKED, Range
from npu_sim.quantizer.equalization import Equalization
from npu_sim.quantizer.evaluation import blocks
from npu_sim.quantizer.planning import QuantizationPlan, params_covering

RULE = Rule(Rounding.SINGLE)
INT48_RULE = Rule(Rounding.SINGLE, multiplier_bits=16)
INT32_LIMIT = 1 << 28
"""int32 values are kept below this, well within what TOSA requires of a RESCALE's operand and result."""


class Emitter:
    """`lowered` maps a float tensor to an int8 or int16 one, or to int32 with a known bound."""

    def __init__(self, builder: GraphBuilder, plan: QuantizationPlan) -> None:
        self.builder, self.plan = builder, plan
        self.lowered: dict[Tensor, Tensor] = {}
        self.equalized: dict[Equalization, Tensor] = {}
        """The operand of each equalisation so far, which several convolutions may share."""
        self._bounds: dict[Tensor, int] = {}
        self._converted: dict[tuple[Tensor, QuantizedType], Tensor] = {}

    def bind(self, tensor: Tensor, values: Tensor) -> None:
        """Make `values` the integer form of `tensor`, under its name and origin."""
        self.lowered[tensor] = values
        values.name, values.origin = tensor.name, tensor.origin
        if tensor.origin and tensor.dtype.is_float:
            values.origin = dataclasses.replace(tensor.origin, dtype=values.dtype)

    def expr(self, values: Tensor) -> Expr:
        return Expr(self.builder, values)

    def bound(self, values: Tensor) -> int:
        """The worst case of |value - zero point| over all inputs."""
        return self._bounds.get(values) or max(abs(edge - zero_point(values)) for edge in values.dtype.range)

    def with_scale(self, values: Tensor, scale: float, bound: float) -> Tensor:
        """Record the scale and the bound of a new result whose zero point is 0."""
        values.quantization, self._bounds[values] = Quantization(scale), max(math.ceil(bound), 1)
        return values

    def reinterpret(self, values: Tensor, shape: tuple[int, ...], gain: float = 1.0) -> Tensor:
        """Reshape, and fold a constant gain into the scale; the integers do not change."""
        operator = ops.Identity() if shape == values.shape else ops.Reshape(shape)
        quantization = Quantization(scale_of(values) * gain, zero_point(values))
        result = self.builder.add(operator, values, quantization=quantization)
        self._bounds[result] = self.bound(values)
        return result

    def read(self, tensor: Tensor, dtype: DType | None = None) -> Tensor:
        """A float tensor quantised to `dtype`, by default its own int8 or int16. Others are unchanged."""
        if not tensor.dtype.is_float:
            if tensor.data is not None and tensor not in self.lowered:
                self.lowered[tensor] = self.builder.constant(tensor.data, tensor.dtype)
            return self.lowered[tensor]
        if tensor.data is not None:
            return self.read_as(tensor, constant_params(tensor, dtype or DType.INT16))
        lowered = self.lowered[tensor]
        if lowered.dtype is dtype or (dtype is None and lowered.dtype is not DType.INT32):
            return lowered
        return self.read_as(tensor, self.plan.params(tensor, dtype or DType.INT16))

    def read_as(self, tensor: Tensor, params: QuantizedType) -> Tensor:
        if (tensor, params) not in self._converted:
            if tensor.data is None:
                self._converted[tensor, params] = self.requantize(self.lowered[tensor], params)
            else:
                self._converted[tensor, params] = self.constant(tensor.data, params)
        return self._converted[tensor, params]

    def constant(self, values: np.ndarray, params: QuantizedType) -> Tensor:
        data = np.empty(values.shape, params.dtype.numpy)
        # A whole embedding table in float64 would take most of the memory.
        for block in blocks(values.shape) if values.size else ():
            data[block] = quantize_values(values[block], params)
        return self.builder.constant(data, params.dtype, quantization=params.quantization)

    def requantize(self, values: Tensor, params: QuantizedType, gain: float = 1.0) -> Tensor:
        """Requantise `gain` times the real values to `params`. No node is added if nothing changes."""
        ratio, offset, bound = scale_of(values) * gain / params.scale, zero_point(values), self.bound(values)
        if (values.dtype, offset, gain) == (params.dtype, params.zero_point, 1) and math.isclose(ratio, 1):
            return values
        ratio = min(ratio, INT32_LIMIT)
        if bound * ratio > 2 * INT32_LIMIT:  # Such values would saturate anyway.
            bound = math.ceil(INT32_LIMIT / ratio)
            values = self.expr(values).clamp(offset - bound, offset + bound).tensor
        result = rescaling.rescale(self.expr(values), ratio, RULE, params, input_zp=offset).tensor
        self._bounds[result] = min(self.bound(result), math.ceil(bound * ratio))
        return result

    def widened(self, values: Tensor, scale: float | None = None) -> Tensor:
        """As int32 without a zero point, at its own scale unless another is given."""
        return self.requantize(values, QuantizedType(DType.INT32, Quantization(scale or scale_of(values))))

    def finish(self, values: Tensor, tensor: Tensor) -> Tensor:
        """Requantise an int32 result to the parameters of `tensor`, unless the plan keeps it in int32."""
        return values if tensor in self.plan.kept_int32 else self.requantize(values, self.plan.params(tensor))


def constant_params(constant: Tensor, dtype: DType) -> QuantizedType:
    assert constant.data is not None
    values = constant.data
    if not np.isfinite(values).all():
        values = np.nan_to_num(values, nan=0, neginf=MASKED, posinf=-MASKED)
    range_ = Range(float(values.min(initial=0)), float(values.max(initial=0)), needs_headroom=False)
    return params_covering(range_, dtype)


def quantize_values(values: np.ndarray | float, params: QuantizedType) -> np.ndarray:
    steps = np.nan_to_num(np.asarray(values, np.float64) / params.scale)
    return np.clip(np.rint(steps) + params.zero_point, *params.dtype.range).astype(np.int64)
