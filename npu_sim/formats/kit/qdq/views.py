"""Remembers which float or unsigned tensors are only a view of signed quantised values, here called codes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from npu_sim.formats.kit.expression import Expr
from npu_sim.formats.kit.quantized_type import QuantizedType
from npu_sim.formats.kit.rescaling import SIGNED_TYPES, change_signedness, unsigned_offset
from npu_sim.ir import DType, Quantization, Tensor, ops


@dataclass(frozen=True)
class TensorEncoding:
    """Per-tensor quantisation as a file states it, in a type that may be unsigned."""

    dtype: DType
    scale: float
    zero_point: int

    @property
    def signed(self) -> QuantizedType:
        """The same encoding in the signed type that the graph computes in."""
        quantization = Quantization(self.scale, self.zero_point - unsigned_offset(self.dtype))
        return QuantizedType(SIGNED_TYPES.get(self.dtype, self.dtype), quantization)

    def matches(self, codes: Expr) -> bool:
        return (codes.dtype, codes.quantization) == (self.signed.dtype, self.signed.quantization)

    def encode(self, reals: np.ndarray | float) -> np.ndarray:
        """The signed codes of real values: a float32 division by the scale, rounded with ties to even."""
        with np.errstate(all="ignore"):
            steps = np.rint(np.asarray(reals, np.float32) / np.float32(self.scale)).astype(np.float64)
        codes = np.nan_to_num(steps, nan=-np.inf) + self.signed.zero_point
        return np.clip(codes, *self.signed.dtype.range).astype(np.int64)


@dataclass(frozen=True)
class QuantizedWeights:
    """Signed codes, with `scales` and `zero_points` that broadcast against them."""

    codes: Expr
    scales: np.ndarray
    zero_points: np.ndarray


@dataclass(frozen=True)
class Tabulation:
    """A float tensor that is a function of `codes`. `values` holds it for every code, from the lowest."""

    codes: Expr
    values: Expr


class QuantizedViews:
    def __init__(self) -> None:
        self._signed: dict[Tensor, Expr] = {}
        self._codes: dict[Tensor, Expr] = {}
        self.weights: dict[Tensor, QuantizedWeights] = {}
        """The constants that were dequantised per channel or per block."""
        self.tabulations: dict[Tensor, Tabulation] = {}

    def signed(self, value: Expr) -> Expr:
        """The signed form of an unsigned tensor. Any other tensor is returned as it is."""
        if value.dtype not in SIGNED_TYPES:
            return value
        if value.tensor not in self._signed:
            self._signed[value.tensor] = change_signedness(value, SIGNED_TYPES[value.dtype])
        return self._signed[value.tensor]

    def in_file_type(self, signed: Expr, dtype: DType) -> Expr:
        """The inverse of `signed`, for a tensor that has the type `dtype` in the file."""
        if dtype not in SIGNED_TYPES:
            return signed
        unsigned = change_signedness(signed, dtype)
        self._signed[unsigned.tensor] = signed
        return unsigned

    def dequantized(self, codes: Expr, dtype: DType = DType.FP32) -> Expr:
        """The real values of codes that carry their quantisation parameters."""
        real = codes.map(ops.Dequantize(scale=codes.scale, zero_point=codes.zero_point, dtype=dtype))
        if codes.dtype in SIGNED_TYPES.values():
            self._codes[real.tensor] = codes
        return real

    def codes_of(self, real: Expr) -> Expr | None:
        return self._codes.get(real.tensor)

    def weights_of(self, real: Expr) -> QuantizedWeights | None:
        if codes := self.codes_of(real):
            return QuantizedWeights(codes, np.array(codes.scale), np.array(codes.zero_point))
        return self.weights.get(real.tensor)

    def tabulation_of(self, real: Expr) -> Tabulation | None:
        codes = self.codes_of(real)
        if codes and codes.data is None and real.tensor not in self.tabulations:
            low, high = codes.dtype.range
            every = codes.constant(np.arange(low, high + 1)).annotate(codes.quantization)
            self.tabulations[real.tensor] = Tabulation(codes, self.dequantized(every, real.dtype))
        return self.tabulations.get(real.tensor)

    def moved_parts(self, value: Expr, move: Callable[[Expr], Sequence[Expr]]) -> list[Expr]:
        """Rearrange or select the codes behind `value`, if it has any. The results have its type."""
        codes = self.codes_of(value)
        if codes:
            parts = (with_quantization(part, codes.quantization) for part in move(codes))
            return [self.dequantized(part, value.dtype) for part in parts]
        return [self.in_file_type(part, value.dtype) for part in move(self.signed(value))]

    def moved(self, value: Expr, move: Callable[[Expr], Expr]) -> Expr:
        """As `moved_parts`, for one result."""
        return self.moved_parts(value, lambda data: [move(data)])[0]


def with_quantization(codes: Expr, quantization: Quantization | None) -> Expr:
    """`codes` with these parameters. A tensor that already has others is copied first."""
    if codes.quantization in (None, quantization):
        return codes.annotate(quantization)
    return codes.apply(ops.Identity(), quantization=quantization)


def with_zero_point(codes: Expr, zero_point: int) -> Expr:
    """A copy of `codes` for a recipe that takes a zero point from its operand, and needs no scale."""
    return codes.apply(ops.Identity(), quantization=Quantization(1.0, zero_point))
