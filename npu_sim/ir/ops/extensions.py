"""The closed set of operators that TOSA 1.0 cannot express exactly. Saving refuses them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from npu_sim.fixedpoint.floats import Ties, round_to_whole
from npu_sim.ir import Context, DType, TensorType, WorkClass, require
from npu_sim.ir.ops import rules
from npu_sim.ir.ops.conversion import saturate_whole_floats
from npu_sim.ir.ops.elementwise import Elementwise, Widened
from npu_sim.ir.ops.sums import widen


class Divide(Widened):
    """True division. A reciprocal and a product would round twice."""

    name = "DIVIDE"
    work = WorkClass.DIVIDE
    arity = 2
    tosa_types = ()
    extra_types = rules.FLOATS
    function = np.divide
    divides = True


class Sqrt(Widened):
    name = "SQRT"
    work = WorkClass.DIVIDE
    tosa_types = ()
    extra_types = rules.FLOATS
    function = np.sqrt


class Round(Elementwise):
    """The nearest whole number; the datapath's `round_ties` says where halves go."""

    name = "ROUND"
    work = WorkClass.SIMPLE
    tosa_types = ()
    extra_types = rules.FLOATS

    def compute(self, context: Context, inputs: Sequence[np.ndarray], result: TensorType) -> np.ndarray:
        return round_to_whole(inputs[0], context.datapath.round_ties)


@dataclass(frozen=True, kw_only=True)
class Quantize(Elementwise):
    """round(value / scale) + zero_point, saturated. The quotient is a float32, as in the runtimes."""

    name = "QUANTIZE"
    work = WorkClass.MULTIPLY
    tosa_types = ()
    extra_types = rules.FLOATS

    dtype: DType
    scale: float
    zero_point: int = 0
    ties: Ties = Ties.EVEN

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        require(self.dtype.is_integer, f"the output must be an integer type, not {self.dtype}")
        require(0 < self.scale < np.inf, f"the scale must be positive and finite, not {self.scale}")
        return TensorType(inputs[0].shape, self.dtype)

    def compute(self, context: Context, inputs: Sequence[np.ndarray], result: TensorType) -> np.ndarray:
        steps = round_to_whole(inputs[0].astype(np.float32) / np.float32(self.scale), self.ties)
        return saturate_whole_floats(context, widen(steps) + self.zero_point, self.dtype)


@dataclass(frozen=True, kw_only=True)
class Dequantize(Elementwise):
    """(value - zero_point) * scale, rounded once."""

    name = "DEQUANTIZE"
    work = WorkClass.MULTIPLY
    tosa_types = ()
    extra_types = (DType.INT4, *rules.INTEGERS, DType.UINT8, DType.UINT16, DType.INT48)

    scale: float
    zero_point: int = 0
    dtype: DType = DType.FP32

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        require(self.dtype.is_float, f"the output must be a float type, not {self.dtype}")
        return TensorType(inputs[0].shape, self.dtype)

    def compute(self, context: Context, inputs: Sequence[np.ndarray], result: TensorType) -> np.ndarray:
        return context.rounded(widen(inputs[0], self.zero_point) * np.float64(self.scale), self.dtype)
