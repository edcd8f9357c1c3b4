"""The type of a quantised result, and accessors for a tensor's quantisation parameters."""

import math
from dataclasses import dataclass

from npu_sim.ir import DType, Quantization, Tensor, require


@dataclass(frozen=True)
class QuantizedType:
    """What a quantised layer writes: its element type and parameters, and a fused activation's limits."""

    dtype: DType
    quantization: Quantization | None = None
    low: float = -math.inf
    high: float = math.inf

    @property
    def scale(self) -> float:
        return _required(self.quantization, "the output").scale

    @property
    def zero_point(self) -> int:
        return self.quantization.zero_point if self.quantization else 0


PLAIN_INT32 = QuantizedType(DType.INT32)
"""Integers without quantisation parameters, as they pass between the steps of a recipe."""


def scale_of(tensor: Tensor) -> float:
    return _required(tensor.quantization, f"'{tensor.name}'").scale


def zero_point(tensor: Tensor) -> int:
    return tensor.quantization.zero_point if tensor.quantization and tensor.dtype.is_integer else 0


def accumulator_type(dtype: DType) -> DType:
    """The type in which TOSA accumulates the products of a convolution whose input is `dtype`."""
    return {DType.INT8: DType.INT32, DType.INT16: DType.INT48}.get(dtype, dtype)


def _required(quantization: Quantization | None, owner: str) -> Quantization:
    require(quantization, f"{owner} needs a scale and a zero point")
    assert quantization
    return quantization
