"""Named arithmetics: which rule a runtime uses for each kind of layer."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum

import numpy as np
from numpy.typing import ArrayLike

from npu_sim.errors import InputError
from npu_sim.fixedpoint.floats import Ties
from npu_sim.fixedpoint.multiplier import LONGEST_SHIFT, to_multiplier
from npu_sim.fixedpoint.rounding import Rounding


class Kind(StrEnum):
    """The layers that runtimes round differently. Each value lists the file formats' names for them."""

    CONVOLUTION = "CONV_2D Conv QLinearConv"
    DEPTHWISE = "DEPTHWISE_CONV_2D"
    TRANSPOSED = "TRANSPOSE_CONV ConvTranspose"
    FULLY_CONNECTED = "FULLY_CONNECTED Gemm QGemm"
    MATMUL = "BATCH_MATMUL MatMul QLinearMatMul"
    ADD = "ADD Add QLinearAdd"
    SUB = "SUB Sub"
    MUL = "MUL Mul QLinearMul"
    REQUANTIZE = "QUANTIZE QuantizeLinear"
    AVERAGE = "AVERAGE_POOL_2D AveragePool QLinearAveragePool"
    MEAN = "MEAN ReduceMean GlobalAveragePool QLinearGlobalAveragePool"
    SOFTMAX = "SOFTMAX Softmax QLinearSoftmax"
    SIGMOID = "LOGISTIC TANH Sigmoid Tanh QLinearSigmoid"
    HARD_SWISH = "HARD_SWISH"
    RELU6 = "RELU6"
    RSQRT = "RSQRT"
    LEAKY = "LEAKY_RELU"
    RESIZE = "RESIZE_BILINEAR"
    OTHER = "*"

    @classmethod
    def of(cls, layer_kind: str) -> "Kind":
        return next((kind for kind in cls if layer_kind in kind.split()), cls.OTHER)


class Method(StrEnum):
    """How a layer is computed. The values are the words that describe it."""

    RESCALE = "an exact integer result is rescaled"
    ALIGNED = "the inputs are shifted left and brought to one scale, and their sum is rescaled"
    WEIGHTED = "the inputs are weighted by 21-bit multipliers, and their sum is shifted once"
    DIVIDED = "the codes are summed and divided by their count"
    CLAMPED = "the codes are clamped and not rescaled"
    FIXED_POINT = "the function is computed in fixed point"
    TABLE = "the function is interpolated in a table"
    FLOAT = "the layer is computed in float32"


class Precision(StrEnum):
    """The floats in which a runtime works out a constant from a model's float32 scales."""

    FLOAT64 = "float64"
    FLOAT32 = "float32"

    @property
    def number(self) -> type[np.floating]:
        return np.float32 if self is Precision.FLOAT32 else np.float64


_ROUNDING_WORDS = {
    Rounding.SINGLE: "one rounding, ties up",
    Rounding.DOUBLE: "two roundings, the second with ties away from zero",
    Rounding.DOUBLE_UP: "two roundings, both with ties up",
    Rounding.TRUNCATE: "rounded down",
    Rounding.HALF_AWAY: "one rounding, ties away from zero",
    Rounding.HALF_EVEN: "one rounding, ties to even",
    Rounding.FLOAT32_EVEN: "a float32 product, ties to even",
    Rounding.FLOAT64_AWAY: "a float64 product, ties away from zero",
}


@dataclass(frozen=True)
class Rule:
    rounding: Rounding = Rounding.DOUBLE
    method: Method = Method.RESCALE
    precision: Precision = Precision.FLOAT64
    multiplier_bits: int = 32
    """32, or 16 for the 32-bit multiplier's rounded upper half."""
    fraction_bits: int | None = None
    """Set where the multiplier is not normalised, but has this many fraction bits."""
    tables: Precision = Precision.FLOAT64
    """In which an interpolated table is filled."""
    lanes: int = 1
    """Values beyond the last whole vector of this many take double rounding, as scalar code does."""
    shifts_powers_of_two: bool = False
    """Whether an int16 sum that asks for it with `pot_scale_int16` only shifts its inputs."""

    def __str__(self) -> str:
        parts = [f"{self.method} with '{self.rounding}' rounding ({_ROUNDING_WORDS[self.rounding]})"]
        if self.multiplier_bits < 32:
            parts.append(f"a {self.multiplier_bits}-bit multiplier")
        if self.fraction_bits is not None:
            parts.append(f"a multiplier with {self.fraction_bits} fraction bits")
        if self.precision is not Precision.FLOAT64:
            parts.append(f"the scale worked out in {self.precision}")
        if self.method is Method.TABLE:
            parts.append(f"its entries worked out in {self.tables}")
        if self.lanes > 1:
            parts.append(f"double rounding beyond the last whole vector of {self.lanes}")
        if self.shifts_powers_of_two:
            parts.append("but with pot_scale_int16 and power-of-two scales each input is only shifted right")
        return ", ".join(parts)

    def real_scale(self, first: float, second: ArrayLike, divisor: float) -> np.ndarray:
        """first * second / divisor, as the runtime works it out."""
        number = self.precision.number
        with np.errstate(over="ignore"):
            return np.asarray(number(first) * np.asarray(second, number) / number(divisor), np.float64)

    def factors(self, real: float) -> tuple[int, int]:
        """The multiplier and right shift that stand for a finite, non-negative scale."""
        if self.rounding is Rounding.FLOAT64_AWAY:
            fraction, exponent = math.frexp(real)
            return int(math.ldexp(fraction, 53)), 53 - exponent
        if self.fraction_bits is not None:
            real = math.ldexp(round(math.ldexp(real, self.fraction_bits)), -self.fraction_bits)
        multiplier, shift = to_multiplier(real) if real >= 2.0 ** (30 - LONGEST_SHIFT) else (0, LONGEST_SHIFT)
        if self.multiplier_bits == 16:
            return min((multiplier + (1 << 15)) >> 16, (1 << 15) - 1), shift - 16
        return multiplier, shift


@dataclass(frozen=True, eq=False)
class Arithmetic:
    name: str
    summary: str
    rules: Mapping[Kind, Rule] = field(repr=False)
    """For 8-bit activations. A kind that is not listed takes the rule of OTHER."""
    rules_int16: Mapping[Kind, Rule] = field(repr=False)
    """Likewise for 16-bit activations."""
    quantize_ties: Ties = Ties.AWAY
    """Where a float that lies halfway between two quantised values goes."""
    fallback: "Arithmetic | None" = field(default=None, repr=False)
    """For a delegate: the arithmetic of the layers that it leaves to the runtime's own kernels."""

    def rule(self, kind: Kind, bits: int = 8) -> Rule:
        """`bits` is the width of the layer's input."""
        rules = self.rules if bits <= 8 else self.rules_int16
        return rules.get(kind, rules[Kind.OTHER])

    def describe(self, layer_kind: str, bits: int = 8) -> str:
        """The rule, in words, for a layer that its file calls `layer_kind`."""
        return str(self.rule(Kind.of(layer_kind), bits))


_WEIGHTED = (Kind.CONVOLUTION, Kind.DEPTHWISE, Kind.TRANSPOSED, Kind.FULLY_CONNECTED, Kind.MATMUL)
_SCALE16 = Rule(Rounding.SINGLE, multiplier_bits=16)
_FLOAT32 = Rule(Rounding.FLOAT32_EVEN, precision=Precision.FLOAT32)
_IN_FLOATS = replace(_FLOAT32, method=Method.FLOAT)
_FLOAT64 = Rule(Rounding.FLOAT64_AWAY)
_DOUBLE_UP = Rule(Rounding.DOUBLE_UP)
_ALIGNED = Rule(method=Method.ALIGNED)

_TFLM = {
    Kind.OTHER: Rule(),
    Kind.ADD: _ALIGNED,
    Kind.SUB: _ALIGNED,
    Kind.AVERAGE: Rule(Rounding.HALF_AWAY, Method.DIVIDED),
    Kind.SOFTMAX: Rule(method=Method.FIXED_POINT),
    Kind.SIGMOID: Rule(method=Method.FIXED_POINT),
    Kind.HARD_SWISH: Rule(method=Method.FIXED_POINT),
    Kind.RELU6: Rule(method=Method.CLAMPED),
}
_INT16 = {
    **dict.fromkeys(_WEIGHTED, _SCALE16),
    Kind.SOFTMAX: Rule(method=Method.TABLE, tables=Precision.FLOAT32),
}
_REFERENCE = _TFLM | {
    Kind.FULLY_CONNECTED: _FLOAT64,
    Kind.RELU6: Rule(),
    Kind.HARD_SWISH: Rule(method=Method.FIXED_POINT, precision=Precision.FLOAT32),
    Kind.SIGMOID: Rule(Rounding.HALF_AWAY, Method.FLOAT),
}
_REFERENCE_INT16 = {
    **_REFERENCE,
    **_INT16,
    Kind.FULLY_CONNECTED: _FLOAT64,
    **dict.fromkeys((Kind.ADD, Kind.SUB), replace(_ALIGNED, shifts_powers_of_two=True)),
    Kind.SIGMOID: _TFLM[Kind.SIGMOID],
    Kind.SOFTMAX: Rule(method=Method.TABLE),
    Kind.RSQRT: Rule(Rounding.SINGLE, Method.TABLE, tables=Precision.FLOAT32),
}
_OPTIMISED = _REFERENCE | {
    **dict.fromkeys((Kind.CONVOLUTION, Kind.FULLY_CONNECTED, Kind.MATMUL), _DOUBLE_UP),
    Kind.DEPTHWISE: replace(_DOUBLE_UP, lanes=8),
    Kind.REQUANTIZE: replace(_DOUBLE_UP, lanes=16),
    Kind.SOFTMAX: Rule(Rounding.HALF_AWAY, Method.FLOAT),
}
_XNNPACK = _OPTIMISED | {
    **dict.fromkeys((*_WEIGHTED, Kind.MUL, Kind.MEAN), _FLOAT32),
    **dict.fromkeys((Kind.ADD, Kind.SUB), Rule(Rounding.SINGLE, Method.WEIGHTED, Precision.FLOAT32)),
    **dict.fromkeys(
        (Kind.REQUANTIZE, Kind.LEAKY), Rule(Rounding.SINGLE, precision=Precision.FLOAT32, fraction_bits=8)
    ),
    Kind.SIGMOID: _IN_FLOATS,
    Kind.RESIZE: Rule(Rounding.SINGLE, Method.FLOAT),
}
_SINGLE = {
    kind: replace(rule, rounding=Rounding.SINGLE) if rule.rounding is Rounding.DOUBLE else rule
    for kind, rule in _TFLM.items()
}
_ONNXRUNTIME = {
    Kind.OTHER: _FLOAT32,
    **dict.fromkeys((Kind.ADD, Kind.SUB, Kind.AVERAGE, Kind.SOFTMAX, Kind.SIGMOID), _IN_FLOATS),
}

_LITERT = Arithmetic("litert-optimised", "LiteRT's own kernels on x86-64", _OPTIMISED, _REFERENCE_INT16)

ARITHMETICS: Mapping[str, Arithmetic] = {
    arithmetic.name: arithmetic
    for arithmetic in (
        Arithmetic("tflm", "tflite-micro's reference kernels", _TFLM, _TFLM | _INT16),
        Arithmetic("litert-reference", "LiteRT's reference kernels", _REFERENCE, _REFERENCE_INT16),
        _LITERT,
        Arithmetic(
            "xnnpack", "LiteRT's default: XNNPACK on x86-64", _XNNPACK, _REFERENCE_INT16, Ties.EVEN, _LITERT
        ),
        Arithmetic("single-rounding", "tflite-micro with single rounding", _SINGLE, _SINGLE | _INT16),
        Arithmetic("onnxruntime", "onnxruntime's CPU kernels", _ONNXRUNTIME, _ONNXRUNTIME, Ties.EVEN),
    )
}


def arithmetic_named(name: str) -> Arithmetic:
    if name not in ARITHMETICS:
        raise InputError(f"there is no arithmetic '{name}'; choose one of {', '.join(ARITHMETICS)}")
    return ARITHMETICS[name]
