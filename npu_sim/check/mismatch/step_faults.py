"""Faults of an output stage: in its rescale, its saturation, its tables, or a target's own stages."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from npu_sim.check.computation import BoundStage, unbound
from npu_sim.check.mismatch.fault import (
    Change,
    Fault,
    StepChange,
    as_register,
    channel_mixups,
    in_steps,
    stuck,
)
from npu_sim.fixedpoint.accumulator import signed_range, wrap
from npu_sim.fixedpoint.rounding import Rounding
from npu_sim.fixedpoint.tables import FRACTION_BITS, INT8_ENTRIES
from npu_sim.ir import Context, TensorType, ops
from npu_sim.ir.ops.sums import widen

INTEGER_RULES = tuple(str(rule) for rule in Rounding if not rule.uses_floats)
_OTHER_RULES = {
    "half-down": "to the nearest, with ties down",
    "half-zero": "to the nearest, with ties towards zero",
    "half-odd": "to the nearest, with ties to odd",
    "zero": "towards zero",
    "ceiling": "up",
}


@dataclass(frozen=True)
class Rescaler:
    """A rescale as its registers hold it, with a place for a fault at each wire."""

    values: np.ndarray
    input_zp: int
    multiplier: np.ndarray
    shift: np.ndarray
    rule: str
    output_zp: int
    low: int
    high: int
    product_bits: int | None = None
    scaled_bits: int | None = None
    saturates_early: bool = False

    @classmethod
    def of(cls, operator: ops.Rescale, context: Context, codes: np.ndarray) -> "Rescaler":
        values = widen(codes.astype(f"uint{8 * codes.itemsize}") if operator.input_unsigned else codes)
        multiplier, shift = map(np.atleast_1d, operator.factors_on(context.datapath))
        rule, limits = (
            context.datapath.rounding_for(operator.rounding),
            operator.meant_types(operator.dtype)[1],
        )
        return cls(values, operator.input_zp, multiplier, shift, str(rule), operator.output_zp, *limits.range)

    def scaled(self) -> np.ndarray:
        """With the output's zero point, but not saturated. In Python's integers if int64 is too narrow."""
        values, shift = np.atleast_1d(self.values - self.input_zp), self.shift.clip(0)
        peak = int(np.abs(values).max(initial=0)) * int(np.abs(self.multiplier).max())
        if peak >= 1 << 60 or shift.max() > 60:
            values, shift = values.astype(object), shift.astype(object)
        product = values * self.multiplier.astype(values.dtype)
        if self.product_bits and peak >= 1 << self.product_bits - 1:
            product = _wrapped(product, self.product_bits)
        rounded = (product + self._addend(product, shift)) >> shift
        if self.saturates_early:
            rounded = rounded.clip(self.low, self.high)
        return (
            _wrapped(rounded + self.output_zp, self.scaled_bits)
            if self.scaled_bits
            else rounded + self.output_zp
        )

    def _addend(self, product: np.ndarray, shift: np.ndarray) -> Any:
        whole = np.ones_like(shift) << shift
        half, is_negative = whole >> 1, (product < 0).astype(np.int64)
        first_half, drops = (shift > 31).astype(np.int64) << 30, (shift > 0).astype(np.int64)
        addends: dict[str, Callable[[], Any]] = {
            "double": lambda: half + first_half * (1 - 2 * is_negative),
            "double-up": lambda: half + first_half,
            "truncate": lambda: 0,
            "half-away": lambda: half - drops * is_negative,
            "half-even": lambda: half - drops * (~product >> shift & 1),
            "half-odd": lambda: half - drops * (product >> shift & 1),
            "half-down": lambda: half - drops,
            "half-zero": lambda: half - drops * (1 - is_negative),
            "zero": lambda: (whole - 1) * is_negative,
            "ceiling": lambda: whole - 1,
        }
        return addends.get(self.rule, lambda: half)()

    def result(self) -> np.ndarray:
        """A value that is not saturated keeps its low bits."""
        scaled = self.scaled().clip(self.low, self.high)
        return np.asarray(_wrapped(scaled, 60)).astype(np.int64).reshape(self.values.shape)


def _wrapped(values: np.ndarray, bits: int) -> np.ndarray:
    if values.dtype != object:
        return wrap(values, bits) if bits < 64 else values
    half = 1 << bits - 1
    return np.asarray((values + half) % (2 * half) - half)


def _rescaling(change: Callable[[Rescaler], Rescaler]) -> tuple[type, StepChange]:
    def compute(operator: ops.Rescale, context: Context, codes: np.ndarray, result: TensorType) -> np.ndarray:
        # Some rescales have rules that a Rescaler lacks, so only what the fault alters is taken from it.
        right = Rescaler.of(operator, context, codes)
        faulty = change(right).result()
        return np.where(faulty == right.result(), operator.compute(context, [codes], result), faulty)

    return ops.Rescale, compute


def _rescale_fault(text: str, **fields: Any) -> Fault:
    """Each field gets a value, or what a function makes of its own."""

    def change(right: Rescaler) -> Rescaler:
        made = {name: to(getattr(right, name)) if callable(to) else to for name, to in fields.items()}
        return replace(right, **made)

    return in_steps(text, _rescaling(change))


def step_faults() -> Iterator[Fault]:
    yield from _saturation_faults()
    yield from _rounding_faults()
    yield from _register_faults()
    yield from _table_faults()
    yield from _stage_faults()


def _rounding_faults() -> Iterator[Fault]:
    def instead(own: str, used: str) -> Callable[[str], str]:
        return lambda rule: used if rule == own else rule

    for own, used in itertools.permutations(INTEGER_RULES, 2):
        yield _rescale_fault(f"the rule '{own}' rounds as '{used}'", rule=instead(own, used))
    for used, words in _OTHER_RULES.items():
        yield _rescale_fault(f"a rescale rounds {words}", rule=used)
        for own in INTEGER_RULES:
            yield _rescale_fault(f"the rule '{own}' rounds {words}", rule=instead(own, used))


def _saturation_faults() -> Iterator[Fault]:
    """Hardware has one pair of limits for a rescale and the clamp after it, so most of these change both."""

    def clamping(low: Callable[[int], int], high: Callable[[int], int]) -> tuple[type, StepChange]:
        return ops.Clamp, lambda op, _, values, __: widen(values).clip(low(int(op.low)), high(int(op.high)))

    def limited(text: str, low: Callable[[int], int] = int, high: Callable[[int], int] = int) -> Fault:
        rescaling = _rescaling(lambda right: replace(right, low=low(right.low), high=high(right.high)))
        return in_steps(text, rescaling, clamping(low, high))

    def no_low(_: int) -> int:
        return -(1 << 62)

    def no_high(_: int) -> int:
        return 1 << 62

    yield from (_unsaturated(*ends) for ends in ((True, True), (True, False), (False, True)))
    yield in_steps(
        "a result wraps in place of saturating, and is clamped after that",
        _rescaling(
            lambda right: replace(
                right, scaled_bits=(right.high - right.low).bit_length(), low=-right.high - 1
            )
        ),
    )
    yield in_steps("the clamp is ignored", clamping(no_low, no_high))
    yield in_steps("the clamp's lower limit is ignored", clamping(no_low, int))
    yield in_steps("the clamp's upper limit is ignored", clamping(int, no_high))
    yield limited("the upper limit is one too low", high=lambda high: high - 1)
    yield limited("the lower limit is one too high", low=lambda low: low + 1)
    yield _rescale_fault(
        "saturation is symmetric, and never gives the type's least value", low=lambda low: low + (low < 0)
    )
    yield _rescale_fault("a result is saturated before its zero point is added", saturates_early=True)
    for bits in range(9, 49):
        yield _rescale_fault(f"a scaled value wraps at {bits} bits before it is saturated", scaled_bits=bits)


def _unsaturated(low: bool, high: bool) -> Fault:
    """A value beyond these limits of a rescale, or of the clamp after it, keeps its low bits."""
    beyond: list[np.ndarray] = []

    def rescale(operator: ops.Rescale, context: Context, codes: np.ndarray, result: TensorType) -> np.ndarray:
        right = Rescaler.of(operator, context, codes)
        scaled = right.scaled().reshape(codes.shape)
        beyond[:] = [((scaled < right.low) & low) | ((scaled > right.high) & high)]
        kept = _wrapped(scaled, 60).astype(np.int64)
        return np.where(beyond[0], kept, operator.compute(context, [codes], result))

    def clamp(operator: ops.Clamp, context: Context, values: np.ndarray, result: TensorType) -> np.ndarray:
        passes = ((values < operator.low) & low) | ((values > operator.high) & high)
        if beyond and (wrapped := beyond.pop()).shape == values.shape:
            passes = passes | wrapped
        return np.where(passes, values, operator.compute(context, [values], result))

    def forgetting(fault: Fault) -> Fault:
        def replay(seen: Any) -> np.ndarray | None:
            beyond.clear()
            return fault.replay(seen)

        return replace(fault, replay=replay)

    where = "" if low and high else f" at the {'lower' if low else 'upper'} limit"
    text = f"a result wraps in place of saturating{where}"
    return forgetting(in_steps(text, (ops.Rescale, rescale), (ops.Clamp, clamp)))


def _register_faults() -> Iterator[Fault]:
    def without_low(bits: int) -> Change:
        return lambda values: values >> bits << bits

    for role in ("input", "output"):
        changes: dict[str, Callable[[int], int]] = {
            "is ignored": lambda _: 0,
            "has the wrong sign": lambda zero: -zero,
            "is read as unsigned": lambda zero: zero & 255 if zero < 0 else zero,
        }
        for outcome, change in changes.items():
            yield _rescale_fault(f"a rescale's {role} zero point {outcome}", **{f"{role}_zp": change})
    yield _rescale_fault("the shift is one too long", shift=lambda shift: shift + 1)
    yield _rescale_fault("the shift is one too short", shift=lambda shift: shift - 1)
    for which, mixed in channel_mixups().items():
        yield _rescale_fault(f"a channel takes the multiplier of {which}", multiplier=mixed)
        yield _rescale_fault(f"a channel takes the shift of {which}", shift=mixed)
        yield _rescale_fault(
            f"a channel takes the multiplier and shift of {which}", multiplier=mixed, shift=mixed
        )
    for bits in range(3, 6):
        low_bits = partial(as_register, bits=bits, is_unsigned=True)
        yield _rescale_fault(f"the shift keeps only {bits} bits", shift=low_bits)
    for longest in range(15, 63):
        yield _rescale_fault(f"the shift is at most {longest}", shift=partial(np.minimum, longest))
    for bits in range(1, 31):
        low_bits = partial(as_register, bits=bits, is_unsigned=True)
        yield _rescale_fault(f"the multiplier loses its low {bits} bits", multiplier=without_low(bits))
        yield _rescale_fault(f"the multiplier keeps only its low {bits} bits", multiplier=low_bits)
        yield _rescale_fault(
            f"the multiplier wraps at {bits + 1} bits", multiplier=partial(wrap, bits=bits + 1)
        )
    for name, width in (("multiplier", 31), ("shift", 6)):
        for bit, level in itertools.product(range(width), (0, 1)):
            held = partial(stuck, bit=bit, level=level)
            yield _rescale_fault(f"bit {bit} of the {name} is stuck at {level}", **{name: held})
    for bits in range(8, 48):
        yield _rescale_fault(f"a rescale's input wraps at {bits} bits", values=partial(wrap, bits=bits))
    for bits in range(24, 80):
        yield _rescale_fault(f"a rescale's product wraps at {bits} bits", product_bits=bits)


def _table_faults() -> Iterator[Fault]:
    def indexed(text: str, change: Change, entries: int | None = INT8_ENTRIES) -> Fault:
        def compute(table: ops.Table, context: Context, codes: np.ndarray, result: TensorType) -> np.ndarray:
            is_meant = entries in (None, len(table.entries))
            return table.compute(context, [change(codes) if is_meant else codes], result)

        return in_steps(text, (ops.Table, compute))

    def interpolated(text: str, between: Callable[..., np.ndarray]) -> Fault:
        def compute(table: ops.Table, context: Context, codes: np.ndarray, result: TensorType) -> np.ndarray:
            if len(table.entries) == INT8_ENTRIES:
                return table.compute(context, [codes], result)
            entries = widen(table.array_on(context.datapath))
            step_bits = 16 - (len(entries) - 2).bit_length()
            index, fraction = np.divmod(widen(codes) + (1 << 15), 1 << step_bits)
            rise = between(entries[index + 1] - entries[index], fraction, entries, index)
            return np.asarray(((entries[index] << step_bits) + rise) >> step_bits - FRACTION_BITS)

        return in_steps(text, (ops.Table, compute))

    def sign_flipped(codes: np.ndarray) -> np.ndarray:
        return np.asarray(codes ^ np.iinfo(codes.dtype).min)

    def with_last(entry: int) -> Callable[..., np.ndarray]:
        return lambda slope, fraction, entries, at: (
            fraction * np.where(at == len(entries) - 2, entries[entry] - entries[at], slope)
        )

    yield indexed("an int8 table is indexed by the unsigned code", sign_flipped)
    yield indexed("every table is indexed by the unsigned code", sign_flipped, None)
    yield indexed("an int8 table's index is one too high", lambda codes: codes + np.int8(1))
    yield indexed("an int8 table's index is one too low", lambda codes: codes - np.int8(1))
    yield in_steps("the table is bypassed", (ops.Table, lambda _, __, codes, ___: codes))
    yield interpolated("an int16 table does not interpolate", lambda *_: np.array(0))
    yield interpolated(
        "an int16 table's slope wraps at 16 bits", lambda slope, part, *_: wrap(slope, 16) * part
    )
    yield interpolated("an int16 table's slope has the wrong sign", lambda slope, part, *_: -slope * part)
    yield interpolated("an int16 table's fraction is signed", lambda slope, part, *_: slope * wrap(part, 7))
    yield interpolated("an int16 table reads its first entry for its last", with_last(0))
    yield interpolated("an int16 table lacks its last entry, and repeats the one before", with_last(-2))


def _stage_faults() -> Iterator[Fault]:
    def fault(text: str, change: StepChange, kind: type = ops.ElementwiseStage) -> Fault:
        def compute(operator: Any, context: Context, values: np.ndarray, result: TensorType) -> np.ndarray:
            if isinstance(unbound(operator), kind):
                return change(operator, context, values, result)
            return np.asarray(operator.compute(context, [values], result))

        return in_steps(text, (ops.ElementwiseStage, compute), (BoundStage, compute))

    def limited(narrowed: Callable[[np.ndarray, int], np.ndarray]) -> StepChange:
        def compute(operator: Any, context: Context, values: np.ndarray, result: TensorType) -> np.ndarray:
            operands = [widen(operator.operand.values)] if isinstance(operator, BoundStage) else []
            stage: Any = unbound(operator)
            exact = stage.exact(widen(values), *operands).reshape(values.shape)
            return narrowed(exact, min(stage.stage.bits, result.dtype.bits))

        return compute

    def with_register(name: str, change: Callable[[int], int]) -> StepChange:
        return lambda op, context, values, result: replace(op, **{name: change(getattr(op, name))}).compute(
            context, [values], result
        )

    def with_operand(change: Change) -> StepChange:
        def compute(operator: Any, context: Context, values: np.ndarray, result: TensorType) -> np.ndarray:
            if isinstance(operator, BoundStage):
                operand = replace(operator.operand, values=change(operator.operand.values))
                operator = replace(operator, operand=operand)
            return np.asarray(operator.compute(context, [values], result))

        return compute

    def symmetric(values: np.ndarray, bits: int) -> np.ndarray:
        return values.clip(-signed_range(bits)[1], signed_range(bits)[1])

    kinds = {
        "a converter": ops.StageConvert,
        "an ALU stage": ops.StageAlu,
        "a multiplier stage": ops.StageMultiply,
    }
    for name, kind in (
        kinds | {"a shift stage": ops.StageShift, "every stage": ops.ElementwiseStage}
    ).items():
        yield fault(f"{name} wraps in place of saturating", limited(wrap), kind)
        yield fault(f"{name} saturates symmetrically", limited(symmetric), kind)
    yield fault("a ReLU stage is bypassed", lambda _, __, values, ___: values, ops.StageRelu)
    yield fault("a converter's offset is ignored", with_register("offset", lambda _: 0), ops.StageConvert)
    yield fault(
        "a converter's offset has the wrong sign", with_register("offset", lambda n: -n), ops.StageConvert
    )
    for which, mixed in channel_mixups().items():
        yield fault(f"a channel takes the stage operand of {which}", with_operand(mixed))
