"""The integer graph under construction, and which of its tensors holds each tensor of the float graph."""

import math

import numpy as np

from npu_sim.fixedpoint.arithmetic import Rule
from npu_sim.fixedpoint.rounding import Rounding
from npu_sim.formats.kit import emit, rescaling
from npu_sim.formats.kit.rescaling import Codes, scale_of
from npu_sim.formats.kit.weighted import zero_point
from npu_sim.ir import DType, GraphBuilder, Quantization, Tensor, ops
from npu_sim.quantizer.calibration import MASKED, Span
from npu_sim.quantizer.planning import Plan, fitted

RULE = Rule(Rounding.SINGLE)
INT48_RULE = Rule(Rounding.SINGLE, multiplier_bits=16)
ROOM = 1 << 28
"""int32 values are kept below this, well within what TOSA requires of a RESCALE's operand and result."""


class Emitter:
    """A real tensor is held as int8 or int16 codes, or as int32 with a known bound. Readers convert."""

    def __init__(self, builder: GraphBuilder, plan: Plan) -> None:
        self.builder, self.plan = builder, plan
        self.held: dict[Tensor, Tensor] = {}
        self._bounds: dict[Tensor, int] = {}
        self._converted: dict[tuple[Tensor, Codes], Tensor] = {}

    def bound(self, codes: Tensor) -> int:
        """No input can take them further than this from their zero point."""
        return self._bounds.get(codes) or max(abs(edge - zero_point(codes)) for edge in codes.dtype.range)

    def described(self, values: Tensor, scale: float, bound: float) -> Tensor:
        """Say what a new result without a zero point stands for."""
        values.quantization, self._bounds[values] = Quantization(scale), max(math.ceil(bound), 1)
        return values

    def relabelled(self, codes: Tensor, shape: tuple[int, ...], gain: float = 1.0) -> Tensor:
        """The same codes as a new tensor, standing for `gain` times as much. It costs nothing."""
        operator = ops.Identity() if shape == codes.shape else ops.Reshape(shape)
        meaning = Quantization(scale_of(codes) * gain, zero_point(codes))
        result = self.builder.add(operator, codes, quantization=meaning)
        self._bounds[result] = self.bound(codes)
        return result

    def read(self, tensor: Tensor, dtype: DType | None = None) -> Tensor:
        """As `dtype`, or else as whichever of int8 and int16 it is. What is not real stays as it is."""
        if not tensor.dtype.is_float:
            if tensor.data is not None and tensor not in self.held:
                self.held[tensor] = self.builder.constant(tensor.data, tensor.dtype)
            return self.held[tensor]
        if tensor.data is not None:
            values = np.nan_to_num(tensor.data, nan=0, neginf=MASKED, posinf=-MASKED)
            span = Span(float(values.min(initial=0)), float(values.max(initial=0)), is_firm=True)
            return self.read_as(tensor, fitted(span, dtype or DType.INT16))
        held = self.held[tensor]
        if held.dtype is dtype or (dtype is None and held.dtype is not DType.INT32):
            return held
        return self.read_as(tensor, self.plan.codes(tensor, dtype or DType.INT16))

    def read_as(self, tensor: Tensor, codes: Codes) -> Tensor:
        if (tensor, codes) not in self._converted:
            if tensor.data is None:
                self._converted[tensor, codes] = self.convert(self.held[tensor], codes)
            else:
                self._converted[tensor, codes] = self.constant(tensor.data, codes)
        return self._converted[tensor, codes]

    def constant(self, values: np.ndarray, codes: Codes) -> Tensor:
        return self.builder.constant(to_codes(values, codes), codes.dtype, quantization=codes.quantization)

    def convert(self, values: Tensor, codes: Codes, gain: float = 1.0) -> Tensor:
        """`gain` times the real values, in other codes. Nothing is added if the codes are the same."""
        ratio, centre, bound = scale_of(values) * gain / codes.scale, zero_point(values), self.bound(values)

        if (values.dtype, centre, gain) == (codes.dtype, codes.zero_point, 1) and math.isclose(ratio, 1):
            return values
        ratio = min(ratio, ROOM)
        if bound * ratio > 2 * ROOM:  # Such values would saturate anyway.
            bound = math.ceil(ROOM / ratio)
            values = emit.clamp(self.builder, values, centre - bound, centre + bound)
        result = rescaling.rescale(self.builder, values, ratio, RULE, codes, input_zp=centre)
        self._bounds[result] = min(self.bound(result), math.ceil(bound * ratio))
        return result

    def widened(self, codes: Tensor, scale: float | None = None) -> Tensor:
        """As int32 without a zero point, at its own scale unless another is given."""
        return self.convert(codes, Codes(DType.INT32, Quantization(scale or scale_of(codes))))

    def finish(self, values: Tensor, tensor: Tensor) -> Tensor:
        """An int32 result in the form that the plan gives `tensor`."""
        return values if tensor in self.plan.exact else self.convert(values, self.plan.codes(tensor))


def to_codes(values: np.ndarray | float, codes: Codes) -> np.ndarray:
    steps = np.nan_to_num(np.asarray(values, np.float64) / codes.scale)
    return np.clip(np.rint(steps) + codes.zero_point, *codes.dtype.range).astype(np.int64)
