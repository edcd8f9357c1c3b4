"""Changes of element type: RESCALE and CAST."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self, TypeGuard

import numpy as np

from npu_sim.fixedpoint.datapath import Datapath
from npu_sim.fixedpoint.multiplier import LONGEST_SHIFT
from npu_sim.fixedpoint.rounding import Rounding, scale
from npu_sim.ir import Context, DType, Operator, TensorType, WorkClass, require
from npu_sim.ir.access import Axes, Box
from npu_sim.ir.ops import rules
from npu_sim.ir.ops.elementwise import Elementwise
from npu_sim.ir.ops.sums import widen

_UNSIGNED = {DType.INT8: DType.UINT8, DType.INT16: DType.UINT16}


@dataclass(frozen=True, kw_only=True)
class Rescale(Elementwise):
    """(value - input_zp) * multiplier / 2**shift, rounded, plus output_zp, saturated to `dtype`.

    There is one multiplier and shift, or one for each position on the last axis. Zero points are
    given as logical values, even where a signed type carries unsigned bits.
    """

    name = "RESCALE"
    work = WorkClass.SIMPLE
    tosa_types = (*rules.INTEGERS, DType.INT48, DType.UINT8, DType.UINT16)
    extra_types = (DType.INT64,)

    dtype: DType
    multiplier: tuple[int, ...]
    shift: tuple[int, ...]
    input_zp: int = 0
    output_zp: int = 0
    rounding: Rounding = Rounding.SINGLE
    scale32: bool = True
    """False for a 16-bit multiplier."""
    input_unsigned: bool = False
    output_unsigned: bool = False

    @property
    def per_channel(self) -> bool:
        return len(self.multiplier) > 1

    @cached_property
    def factors(self) -> tuple[np.ndarray, np.ndarray]:
        """The multipliers and shifts, shaped to broadcast against the input."""
        shape = (-1,) if self.per_channel else ()
        multipliers, shifts = np.array(self.multiplier, np.int64), np.array(self.shift, np.int64)
        return multipliers.reshape(shape), shifts.reshape(shape)

    def factors_on(self, datapath: Datapath) -> tuple[np.ndarray, np.ndarray]:
        """`factors` as the datapath holds them, with any left shift folded into the multiplier."""
        multipliers, shifts = datapath.factors_for(*self.factors, self.rounding)
        if shifts is self.factors[1]:
            return multipliers, shifts
        return multipliers << np.maximum(-shifts, 0), np.maximum(shifts, 0)

    def meant_types(self, source: DType) -> tuple[DType, DType]:
        """The logical types of the input and output, with the unsigned flags applied."""
        return _meant(source, self.input_unsigned), _meant(self.dtype, self.output_unsigned)

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        (data,) = inputs
        result = TensorType(data.shape, self.dtype)
        rules.require_type(result, (*rules.INTEGERS, DType.UINT8, DType.UINT16), "output")
        channels = data.shape[-1] if data.rank and self.per_channel else 1
        require(
            len(self.multiplier) == len(self.shift) == channels,
            f"needs {channels} multipliers and shifts, not {len(self.multiplier)} and {len(self.shift)}",
        )
        require(min(self.multiplier) >= 0, f"a multiplier must not be negative, as {min(self.multiplier)} is")
        if not self.rounding.uses_floats:
            bits, largest = 31 if self.scale32 else 15, max(self.multiplier)
            require(largest < 1 << bits, f"multiplier {largest} does not fit int{bits + 1}")
            self._require_shifts(0, 63)
        for unsigned, dtype in ((self.input_unsigned, data.dtype), (self.output_unsigned, self.dtype)):
            require(not unsigned or dtype.bits <= 16, f"{dtype} cannot be unsigned")
        return result

    def for_tile(self, box: Box, source: Box, axes: Axes) -> Self:
        if not self.per_channel:
            return self
        channels = slice(box[-1].start, box[-1].stop)
        return replace(self, multiplier=self.multiplier[channels], shift=self.shift[channels])

    def check_tosa(self, inputs: Sequence[TensorType]) -> None:
        super().check_tosa(inputs)
        source, result = self.meant_types(inputs[0].dtype)
        require(
            self.rounding in (Rounding.SINGLE, Rounding.DOUBLE), f"TOSA has no '{self.rounding}' rounding"
        )
        require(self.scale32 or self.rounding is Rounding.SINGLE, "double rounding needs a 32-bit multiplier")
        require(not (self.scale32 and source is DType.INT48), "an int48 input needs a 16-bit multiplier")
        self._require_shifts(2, LONGEST_SHIFT)
        if source.is_unsigned or result.is_unsigned:
            signed = result if source.is_unsigned else source
            require(signed in rules.NARROW_INTEGERS, f"cannot convert {source} to {result}")
        _require_zero_point("input_zp", self.input_zp, source)
        _require_zero_point("output_zp", self.output_zp, result)

    def compute(self, context: Context, inputs: Sequence[np.ndarray], result: TensorType) -> np.ndarray:
        codes = inputs[0].astype(f"uint{8 * inputs[0].itemsize}") if self.input_unsigned else inputs[0]
        multipliers, shifts = self.factors_on(context.datapath)
        values = widen(codes, self.input_zp)
        scaled = scale(values, multipliers, shifts, context.datapath.rounding_for(self.rounding))
        self._report_range(context, codes, values, scaled)
        meant = _meant(self.dtype, self.output_unsigned)
        return context.saturated(scaled + self.output_zp, meant).astype(self.dtype.numpy, copy=False)

    def _report_range(
        self, context: Context, codes: np.ndarray, values: np.ndarray, scaled: np.ndarray
    ) -> None:
        """TOSA's REQUIRE rules, which keep a scaled value within int32."""
        if self.rounding.uses_floats:
            return
        if not self.scale32 or codes.itemsize == 8:
            context.report(
                "a scaled value exceeded int32", np.count_nonzero(scaled != scaled.astype(np.int32))
            )
        elif min(self.shift) < min(8 * codes.itemsize + 1, 32):  # The input type can exceed the range.
            excess = values >> np.maximum(self.factors[1] - 1, 0)
            outside = np.count_nonzero((excess < -1) | (excess > 0))
            context.report("a value was too large for the rescale's shift", outside)

    def _require_shifts(self, least: int, greatest: int) -> None:
        for shift in (min(self.shift), max(self.shift)):
            require(least <= shift <= greatest, f"a shift must be from {least} to {greatest}, not {shift}")


def is_per_channel(operator: Operator) -> TypeGuard[Rescale]:
    """The one elementwise operator whose result depends on an element's position."""
    return isinstance(operator, Rescale) and operator.per_channel


def _meant(dtype: DType, unsigned: bool) -> DType:
    return _UNSIGNED.get(dtype, dtype) if unsigned else dtype


def _require_zero_point(name: str, zero_point: int, dtype: DType) -> None:
    if dtype.bits == 8:
        require(dtype.range[0] <= zero_point <= dtype.range[1], f"{name} {zero_point} does not fit {dtype}")
    elif dtype is DType.UINT16:
        require(zero_point in (0, 32768), f"{name} must be 0 or 32768 for {dtype}, not {zero_point}")
    else:
        require(zero_point == 0, f"{name} must be 0 for {dtype}, not {zero_point}")


@dataclass(frozen=True)
class Cast(Elementwise):
    """Integers keep their low bits. Floats become integers by rounding, ties to even, and saturating."""

    name = "CAST"
    work = WorkClass.SIMPLE
    tosa_types = (DType.BOOL, *rules.INTEGERS, *rules.FLOATS)
    extra_types = rules.ALL_TYPES

    dtype: DType

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        require(self.dtype is not DType.INT4, "cannot cast to int4")
        return TensorType(inputs[0].shape, self.dtype)

    def check_tosa(self, inputs: Sequence[TensorType]) -> None:
        super().check_tosa(inputs)
        pair = {inputs[0].dtype, self.dtype}
        legal = self.dtype in self.tosa_types and len(pair) == 2
        mixes_bool_and_float = DType.BOOL in pair and not pair.isdisjoint(rules.FLOATS)
        require(legal and not mixes_bool_and_float, f"cannot cast {inputs[0].dtype} to {self.dtype}")

    def compute(self, context: Context, inputs: Sequence[np.ndarray], result: TensorType) -> np.ndarray:
        (values,) = inputs
        if self.dtype.is_float:
            return context.rounded(values.astype(np.float64), self.dtype)
        if values.dtype.kind == "f" and self.dtype.is_integer:
            return saturate_whole_floats(context, np.rint(values), self.dtype)
        if self.dtype is DType.INT48:
            return context.wrapped(widen(values), self.dtype)
        return values.astype(self.dtype.numpy)


def saturate_whole_floats(context: Context, values: np.ndarray, dtype: DType) -> np.ndarray:
    context.report("NaN was converted to an integer and became 0", np.count_nonzero(np.isnan(values)))
    bounded = np.clip(np.nan_to_num(values.astype(np.float64)), -(2.0**62), 2.0**62)
    return context.saturated(bounded.astype(np.int64), dtype)
