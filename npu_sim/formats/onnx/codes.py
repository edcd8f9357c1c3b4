"""Remembers which tensors are only another view of signed integer codes.

DequantizeLinear is lowered as it stands, and so is every uint8 tensor. A reader that can work on the
codes looks them up here instead, and the conversion that nothing then reads is removed as dead code.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from npu_sim.formats.kit import emit, rescaling
from npu_sim.formats.kit.expression import Expr
from npu_sim.ir import DType, Quantization, Tensor, ops

_SIGNED = {DType.UINT8: DType.INT8, DType.UINT16: DType.INT16}


def offset_of(dtype: DType) -> int:
    """How much lower the codes of a file's type are held."""
    return 1 << (dtype.bits - 1) if dtype in _SIGNED else 0


@dataclass(frozen=True)
class Encoding:
    """One scale and zero point, with the type that the file gives the codes."""

    dtype: DType
    scale: float
    zero_point: int

    @property
    def held(self) -> rescaling.Codes:
        meaning = Quantization(self.scale, self.zero_point - offset_of(self.dtype))
        return rescaling.Codes(_SIGNED.get(self.dtype, self.dtype), meaning)

    def holds(self, codes: Expr) -> bool:
        return (codes.dtype, codes.tensor.quantization) == (self.held.dtype, self.held.quantization)

    def encode(self, reals: np.ndarray | float) -> np.ndarray:
        """The held codes of real values, as QuantizeLinear finds them."""
        with np.errstate(all="ignore"):
            steps = np.rint(np.asarray(reals, np.float32) / np.float32(self.scale)).astype(np.float64)
        codes = np.nan_to_num(steps, nan=-np.inf) + self.held.zero_point
        return np.clip(codes, *self.held.dtype.range).astype(np.int64)


@dataclass(frozen=True)
class Weights:
    """Constant signed codes. `scales` and `zero_points` broadcast against them."""

    codes: Expr
    scales: np.ndarray
    zero_points: np.ndarray


@dataclass(frozen=True)
class Curve:
    """A float tensor that is a function of `codes`. `values` holds it for every code, from the lowest."""

    codes: Expr
    values: Expr


class Codebook:
    def __init__(self) -> None:
        self._signed: dict[Tensor, Expr] = {}
        self._codes: dict[Tensor, Expr] = {}
        self.weights: dict[Tensor, Weights] = {}
        """For constants with a scale for each channel."""
        self.curves: dict[Tensor, Curve] = {}

    def signed(self, value: Expr) -> Expr:
        """The held codes of an unsigned tensor; any other tensor itself."""
        if value.dtype not in _SIGNED:
            return value
        if value.tensor not in self._signed:
            self._signed[value.tensor] = _with_sign(value, _SIGNED[value.dtype])
        return self._signed[value.tensor]

    def in_file_type(self, held: Expr, dtype: DType) -> Expr:
        if dtype not in _SIGNED:
            return held
        unsigned = _with_sign(held, dtype)
        self._signed[unsigned.tensor] = held
        return unsigned

    def dequantized(self, codes: Expr, dtype: DType = DType.FP32) -> Expr:
        """The real values of codes that carry their quantisation."""
        meaning = rescaling.known(codes.tensor.quantization, f"'{codes.tensor.name}'")
        real = codes.map(ops.Dequantize(scale=meaning.scale, zero_point=meaning.zero_point, dtype=dtype))
        if codes.dtype in _SIGNED.values():
            self._codes[real.tensor] = codes
        return real

    def codes_of(self, real: Expr) -> Expr | None:
        return self._codes.get(real.tensor)

    def weights_of(self, real: Expr) -> Weights | None:
        codes = self.codes_of(real)
        if codes and (meaning := codes.tensor.quantization):
            return Weights(codes, np.array(meaning.scale), np.array(meaning.zero_point))
        return self.weights.get(real.tensor)

    def curve_of(self, real: Expr) -> Curve | None:
        codes = self.codes_of(real)
        if codes and codes.data is None and real.tensor not in self.curves:
            low, high = codes.dtype.range
            every = described(codes.constant(np.arange(low, high + 1)), codes.tensor.quantization)
            self.curves[real.tensor] = Curve(codes, self.dequantized(every, real.dtype))
        return self.curves.get(real.tensor)

    def moved(self, value: Expr, move: Callable[[Expr], Sequence[Expr]]) -> list[Expr]:
        """Rearrange or select the codes behind `value`, if it has any, and present them as `value` was."""
        codes = self.codes_of(value)
        if codes:
            parts = (described(part, codes.tensor.quantization) for part in move(codes))
            return [self.dequantized(part, value.dtype) for part in parts]
        return [self.in_file_type(part, value.dtype) for part in move(self.signed(value))]


def described(codes: Expr, meaning: Quantization | None) -> Expr:
    """`codes` with this quantisation. Ones that already have another get a tensor of their own."""
    if codes.tensor.quantization in (None, meaning):
        codes.tensor.quantization = meaning
        return codes
    return codes.wrap(emit.apply(codes.builder, ops.Identity(), codes.tensor, quantization=meaning))


def about(codes: Expr, zero_point: int) -> Expr:
    """`codes` for a recipe that takes a zero point from its operand, and needs no scale."""
    meaning = Quantization(1.0, zero_point)
    return codes.wrap(emit.apply(codes.builder, ops.Identity(), codes.tensor, quantization=meaning))


def _with_sign(codes: Expr, dtype: DType) -> Expr:
    before, after = offset_of(codes.dtype), offset_of(dtype)
    shifted = codes.map(
        ops.Rescale(dtype=dtype, multiplier=(1 << 30,), shift=(30,), input_zp=before, output_zp=after)
    )
    if meaning := codes.tensor.quantization:
        shifted.tensor.quantization = Quantization(meaning.scale, meaning.zero_point + after - before)
    return shifted
