"""The Ethos-U's arithmetic stages that have no exact equivalent among the graph's operators."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from npu_sim.fixedpoint.rounding import Rounding, scale
from npu_sim.ir import Context, DType, Primitive, RuleError, Shape, TensorType, WorkClass, ops
from npu_sim.ir.access import AccessPattern
from npu_sim.ir.ops import Accumulating, Rescale
from npu_sim.ir.ops.elementwise import Elementwise
from npu_sim.ir.ops.sums import widen

PAD_VALUE = 1 << 62
"""Padding counts as this in a minimum, and as its negative in a maximum."""


@dataclass(frozen=True)
class HardwareStage(Primitive):
    """Part of an NPU operation. The command gives its result's type, and it never stands in a graph."""

    def output_types(self, inputs: Sequence[TensorType]) -> tuple[TensorType, ...]:
        return (self.infer(inputs),)

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        raise RuleError(f"{self.name} exists only inside an Ethos-U program")

    def access_pattern(self, inputs: Sequence[Shape]) -> AccessPattern:
        raise RuleError(f"{self.name} is part of a compiled command, which is not tiled again")


@dataclass(frozen=True, kw_only=True)
class Scale(Rescale):
    """A rescale without TOSA's limits on its operand: saturating is normal here, and no hazard."""

    headroom: int = 0
    """Round as if the value were shifted left by this much and the shift were that much longer."""
    on_magnitude: bool = False
    """Round the magnitude, and keep the sign."""
    wraps: bool = False
    """Keep the low bits of the result, in place of saturating."""

    def compute(self, context: Context, inputs: Sequence[np.ndarray], result: TensorType) -> np.ndarray:
        values = widen(inputs[0], self.input_zp)
        if (self.multiplier, self.shift) != ((1,), (0,)):
            values = self._scaled(context, values)
        if self.output_zp:
            values = values + self.output_zp
        return values.astype(self.dtype.numpy) if self.wraps else context.saturated(values, self.dtype)

    def equivalent(self) -> Primitive:
        """For the tuned kernels. Without `scale32`, a rescale's only rule is that its results fit int32."""
        if self.headroom or self.on_magnitude or self.wraps:
            return self
        kept = {field.name: getattr(self, field.name) for field in fields(Rescale)}
        return replace(Rescale(**kept), scale32=False)

    def _scaled(self, context: Context, values: np.ndarray) -> np.ndarray:
        multipliers, shifts = self.factors_on(context.datapath)
        if self.headroom:
            values, shifts = values << self.headroom, np.minimum(shifts + self.headroom, 63)
        rounding = context.datapath.rounding_for(self.rounding)
        if self.on_magnitude:
            return np.sign(values) * scale(np.abs(values), multipliers, shifts, rounding)
        return scale(values, multipliers, shifts, rounding)


@dataclass(frozen=True)
class Upscale(HardwareStage):
    """Doubles height and width, up to `extents`. Elements are repeated, unless `fill` goes between them."""

    name = "UPSCALE"
    work = WorkClass.NEAREST_RESIZE

    extents: Shape
    fill: int | None

    def compute(self, context: Context, inputs: Sequence[np.ndarray], result: TensorType) -> np.ndarray:
        doubled = inputs[0].repeat(2, axis=1).repeat(2, axis=2)
        if self.fill is not None:
            doubled = widen(doubled)
            doubled[:, 1::2] = doubled[:, :, 1::2] = self.fill
        return doubled[:, : self.extents[0], : self.extents[1]]


@dataclass(frozen=True, kw_only=True)
class PoolStage(HardwareStage, Accumulating):
    """One value from each window. Further inputs, such as a bias, are added to it."""

    name = "POOL"

    mode: str
    kernel: Shape
    stride: Shape
    pad: Shape
    input_zp: int

    @property
    def work(self) -> WorkClass:
        return {"MAX": WorkClass.MAX_POOL, "REDUCE_SUM": WorkClass.REDUCTION}.get(self.mode, WorkClass.POOL)

    def accumulate(self, inputs: Sequence[np.ndarray], result: TensorType) -> np.ndarray:
        return _POOLS[self.mode](self, widen(inputs[0], self.input_zp))

    def finish(
        self, context: Context, total: np.ndarray, inputs: Sequence[np.ndarray], result: TensorType
    ) -> np.ndarray:
        total = sum(inputs[1:], total)
        return context.accumulated(total, result.dtype) if self.mode in ("SUM", "REDUCE_SUM") else total

    def windows(self, values: np.ndarray, fill: int) -> np.ndarray:
        """[1, height, width, channels, kernel height, kernel width]."""
        if any(self.pad):
            values = np.pad(values, ((0, 0), self.pad[:2], self.pad[2:], (0, 0)), constant_values=fill)
        for axis in range(2):
            values = sliding_window_view(values, self.kernel[axis], 1 + axis)
        return values[:, :: self.stride[0], :: self.stride[1]]


def _sum(pool: PoolStage, values: np.ndarray) -> np.ndarray:
    return pool.windows(values, 0).sum((4, 5))


def _mean(pool: PoolStage, values: np.ndarray) -> np.ndarray:
    """Over the real elements alone, with ties away from zero."""
    total, count = _sum(pool, values), np.maximum(_sum(pool, np.ones_like(values[..., :1])), 1)
    return np.sign(total) * ((np.abs(total) + count // 2) // count)


def _position_of_maximum(pool: PoolStage, values: np.ndarray, other_axis: int) -> np.ndarray:
    return pool.windows(values, -PAD_VALUE).max(other_axis).argmax(-1) << 16


_POOLS: dict[str, Callable[[PoolStage, np.ndarray], np.ndarray]] = {
    "MAX": lambda pool, values: pool.windows(values, -PAD_VALUE).max((4, 5)),
    "MIN": lambda pool, values: pool.windows(values, PAD_VALUE).min((4, 5)),
    "SUM": _sum,
    "AVERAGE": _mean,
    "REDUCE_SUM": lambda pool, values: _sum(pool, values.sum(-1, keepdims=True)),
    "ARGMAX_X": lambda pool, values: _position_of_maximum(pool, values, 4),
    "ARGMAX_Y": lambda pool, values: _position_of_maximum(pool, values, 5),
}


@dataclass(frozen=True)
class PassSums(HardwareStage, Accumulating):
    """Passes on the preloaded accumulators or the partial sums, and adds nothing to them."""

    name = "PASS_SUMS"
    work = WorkClass.POOL

    def accumulate(self, inputs: Sequence[np.ndarray], result: TensorType) -> np.ndarray:
        return np.zeros(result.shape, np.int64)

    def finish(
        self, context: Context, total: np.ndarray, inputs: Sequence[np.ndarray], result: TensorType
    ) -> np.ndarray:
        return context.accumulated(sum(inputs, total), result.dtype)


@dataclass(frozen=True)
class Preloaded(HardwareStage, Accumulating):
    """`operator`, with accumulators that start from the first input in place of zero."""

    name = "PRELOADED"

    operator: Accumulating
    merge: str = "ADD"

    @property
    def work(self) -> WorkClass:
        return self.operator.work

    def accumulate(self, inputs: Sequence[np.ndarray], result: TensorType) -> np.ndarray:
        # An accumulator has 48 bits at most, so the top two bytes of a 64-bit element are not loaded.
        start = (widen(inputs[0]) << 16) >> 16
        return _FUNCTIONS[self.merge](self.operator.accumulate(inputs[1:], result), start)

    def finish(
        self, context: Context, total: np.ndarray, inputs: Sequence[np.ndarray], result: TensorType
    ) -> np.ndarray:
        return self.operator.finish(context, total, inputs[1:], result)


def _leading_zeros(values: np.ndarray) -> np.ndarray:
    return 32 - np.frexp(values & 0xFFFF_FFFF)[1].astype(np.int64)


def _divide(dividend: np.ndarray, divisor: np.ndarray) -> np.ndarray:
    """Towards zero."""
    return np.sign(dividend) * np.sign(divisor) * (np.abs(dividend) // np.abs(divisor))


def _mask(compare: np.ufunc) -> Callable[..., np.ndarray]:
    """A comparison sets every bit of its result."""
    return lambda first, second: -compare(first, second).astype(np.int64)


_FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    "MUL": np.multiply,
    "ADD": np.add,
    "SUB": np.subtract,
    "MIN": np.minimum,
    "MAX": np.maximum,
    "ABS": np.abs,
    "CLZ": _leading_zeros,
    "SHL": lambda values, by: values << np.clip(by, 0, 31),
    "DIV": _divide,
    "CMP_EQ": _mask(np.equal),
    "CMP_NE": _mask(np.not_equal),
    "CMP_GE": _mask(np.greater_equal),
    "CMP_GT": _mask(np.greater),
    "AND": np.bitwise_and,
    "OR": np.bitwise_or,
    "XOR": np.bitwise_xor,
    "NOT": np.invert,
    "AND_NOT": lambda first, second: first & ~second,
}
_ARITHMETIC_WORK = {
    "ADD": WorkClass.ADD,
    "SUB": WorkClass.ADD,
    "MUL": WorkClass.MULTIPLY,
    "DIV": WorkClass.DIVIDE,
}
_EQUIVALENTS: dict[str, Primitive] = {
    "ADD": ops.Add(),
    "SUB": ops.Sub(),
    "MUL": ops.Mul(),
    "MIN": ops.Minimum(),
    "MAX": ops.Maximum(),
    "CLZ": ops.Clz(),
}


@dataclass(frozen=True)
class Combine(HardwareStage):
    """An elementwise function of int64 operands, which the operands' own steps have made."""

    name = "ELEMENTWISE"

    mode: str

    @property
    def work(self) -> WorkClass:
        return _ARITHMETIC_WORK.get(self.mode, WorkClass.SIMPLE)

    def compute(self, context: Context, inputs: Sequence[np.ndarray], result: TensorType) -> np.ndarray:
        if self.mode == "DIV":
            context.require(inputs[1] != 0, inputs[1], "a divisor must not be zero")
        return np.broadcast_to(_FUNCTIONS[self.mode](*inputs), result.shape)

    def equivalent(self) -> Primitive:
        return _EQUIVALENTS.get(self.mode, self)


@dataclass(frozen=True)
class ShiftRight(HardwareStage):
    name = "SHIFT_RIGHT"
    work = WorkClass.SIMPLE

    rounding: Rounding
    unsigned_bits: int | None = None
    """If set, the value is taken as this many bits without a sign."""

    def compute(self, context: Context, inputs: Sequence[np.ndarray], result: TensorType) -> np.ndarray:
        values, shifts = (np.broadcast_to(operand, result.shape) for operand in inputs)
        if self.unsigned_bits:
            values = values & ((1 << self.unsigned_bits) - 1)
        return scale(values, 1, np.clip(shifts, 0, 63), self.rounding)

    def equivalent(self) -> Primitive:
        plain = self.rounding is Rounding.SINGLE and not self.unsigned_bits
        return ops.ArithmeticRightShift(round=True) if plain else self


@dataclass(frozen=True)
class LeakyRelu(HardwareStage, Elementwise):
    name = "LEAKY_RELU"
    work = WorkClass.SIMPLE

    positive: Scale
    negative: Scale

    def compute(self, context: Context, inputs: Sequence[np.ndarray], result: TensorType) -> np.ndarray:
        sides = (side.compute(context, inputs, result) for side in (self.positive, self.negative))
        return np.broadcast_to(np.where(inputs[0] >= 0, *sides), result.shape)


def unscaled(dtype: DType = DType.INT64, input_zp: int = 0) -> Scale:
    return Scale(dtype=dtype, multiplier=(1,), shift=(0,), input_zp=input_zp)
