"""Chooses the registers with which a list of stages comes closest to an affine function.

The recipes are tried from the shortest on, and each is judged by running the stages' own operators on probe
values, so no list of stages can give a bad fit unnoticed.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from npu_sim.fixedpoint.accumulator import signed_range
from npu_sim.fixedpoint.rounding import Rounding
from npu_sim.fixedpoint.stages import Granularity, PipelineStage, StageKind, saturate
from npu_sim.ir import Tensor, ops
from npu_sim.ir.ops.staged import Conversion
from npu_sim.ir.passes.mapping.recipes import (
    FUNCTIONS,
    Affine,
    Operand,
    Role,
    Slot,
    assign_roles,
    recipes_for,
    stream_ends,
)
from npu_sim.ir.stage_chain import operator_of

_NEGLIGIBLE_NOISE = 3e-5
"""In squared LSBs. At this level about one output in two hundred rounds the other way."""
_STAGE_PENALTY = 1.5
"""One more stage must divide the noise by this much to be worth its operands."""
_MOST_FRACTION_BITS = 16
_PROBES = 4096
_LEAST_PROBES_PER_CHANNEL = 24
_SMALLEST_LOSS_LSB = 0.001


class StageUse(NamedTuple):
    operator: ops.StageOperator
    operand: np.ndarray | Tensor | None = None
    """An array holds a constant for each channel."""


@dataclass(frozen=True)
class Fit:
    uses: tuple[StageUse, ...]
    noise: float
    """The mean squared error in LSBs, beyond that of rounding the exact result once."""
    span: float
    """From the least exact result to the greatest, in LSBs."""
    losses: dict[str, str] = field(default_factory=dict)
    """What each stage loses, in words, by the stage's name."""

    @property
    def cost(self) -> float:
        working = sum(not isinstance(use.operator, ops.StageShift) for use in self.uses)
        return (self.noise + _NEGLIGIBLE_NOISE) * _STAGE_PENALTY**working


def fit_affine(affine: Affine, stream: Sequence[Slot], bits: int, size: int) -> Fit | None:
    """The best use of `stream` for an x of `bits` bits, or None if the stages lack a function that it needs.

    `size` counts the elements of x. By it, an operand for each element is told from one for each channel.
    """
    probes, best = _Probes(affine), None
    truncates = any(stage.rounding == Rounding.TRUNCATE for _, stage in stream)
    for slots, recipe in itertools.product(stream_ends(stream, affine.dtype), recipes_for(affine)):
        if (places := assign_roles(recipe, slots, affine, size)) is None:
            continue
        fractions = (_MOST_FRACTION_BITS, 6, 3, 0) if Role.GAIN in recipe else (0,)
        # Half an LSB in the bias turns a truncating stage into one that rounds.
        for fraction_bits, nudge in itertools.product(fractions, (0, 0.5) if truncates else (0,)):
            fit = _Walk(affine, probes, slots, places, bits, nudge).run(fraction_bits)
            if best is None or fit.cost < best.cost:
                best = fit
            if best.noise <= _NEGLIGIBLE_NOISE:
                return best
    return best


class _Probes:
    """Values of x for each channel. Rows 0 and 1 bound those that leave the result unsaturated."""

    def __init__(self, affine: Affine) -> None:
        gain, offset, least, most = np.broadcast_arrays(affine.gain, affine.offset, *affine.reach)
        count = max(_PROBES // gain.size, _LEAST_PROBES_PER_CHANNEL)
        rng = np.random.default_rng(0)
        self.operands = {
            each.tensor: rng.integers(*each.tensor.dtype.range, (count, gain.size), endpoint=True)
            for each in (affine.factor, affine.addend)
            if each
        }
        added = self._term(affine.addend, 0)
        self.addend_reach = float(np.abs(added).max())
        ends = np.array([least, most], np.float64)
        if not affine.factor:
            limits = np.array([[affine.low - 1 - added.max()], [affine.high + 1 - added.min()]])
            inner = (limits - affine.zero_point - offset) / np.where(gain == 0, 1e-30, gain)
            ends = np.clip(inner, least, most)
        spread = ends[0] + rng.random((count - 4, gain.size)) * (ends[1] - ends[0])
        self.values = np.rint(np.vstack([ends, least, most, spread])).astype(np.int64)
        exact = (gain * self.values + offset) * self._term(affine.factor, 1) + added + affine.zero_point
        self.wanted = np.clip(exact, affine.low, affine.high)
        self._rounding_noise = np.mean((np.rint(self.wanted) - self.wanted) ** 2)

    def noise_of(self, results: np.ndarray) -> float:
        return float(np.mean((results - self.wanted) ** 2) - self._rounding_noise)

    def _term(self, operand: Operand | None, absent: int) -> np.ndarray:
        if operand is None:
            return np.array(absent)
        return operand.weight * (self.operands[operand.tensor] - operand.zero_point)


class _Walk:
    """Sets the stages of one recipe in order. Throughout, the exact result is values * step + pending."""

    def __init__(
        self,
        affine: Affine,
        probes: _Probes,
        slots: Sequence[Slot],
        places: dict[int, Role],
        bits: int,
        nudge: float,
    ) -> None:
        self._affine, self._probes, self._slots, self._places, self._bits = (
            affine,
            probes,
            slots,
            places,
            bits,
        )
        self._values, self._at = probes.values, 0
        self._nudge, self._final_offset = nudge, affine.zero_point + nudge
        if affine.addend:
            self._final_offset -= affine.addend.weight * affine.addend.zero_point
        self._step = np.broadcast_to(affine.gain, self._values.shape[1:]).astype(np.float64)
        self._pending = (
            affine.offset + np.zeros_like(self._step) + (0 if affine.factor else self._final_offset)
        )
        self._uses: list[StageUse] = []
        self._losses: dict[str, str] = {}
        self._last_bias: tuple[PipelineStage, str] | None = None

    def run(self, fraction_bits: int) -> Fit:
        for at, (_, stage) in enumerate(self._slots):
            self._at = at
            match role := self._places.get(at):
                case None:
                    self._pass_by(stage)
                case Role.BIAS:
                    self._add_bias(stage)
                case Role.GAIN:
                    self._apply_gain(stage, fraction_bits)
                case Role.FACTOR:
                    self._multiply_by_factor(stage)
                case Role.ADDEND:
                    self._add_addend(stage)
                case Role.RELU:
                    self._use()
                case Role.FLOOR | Role.CEILING:
                    self._clamp(stage, role)
                case _:
                    self._round(stage, role)
        results = saturate(self._values, self._affine.dtype.bits)
        span = float(np.ptp(self._probes.wanted))
        return Fit(tuple(self._uses), self._probes.noise_of(results), span, self._losses)

    def _pass_by(self, stage: PipelineStage) -> None:
        """An idle shifter keeps the sums within the stages up to the next multiplier."""
        shift = 0
        if stage.kind == StageKind.SHIFT:
            ends = self._values[:2]
            biased = ends + _ratio(self._pending - self._bias_base(), self._step) * (
                Role.BIAS in self._until_scaled()
            )
            shift = _excess_bits(max(np.abs(ends).max(), np.abs(biased).max()), self._narrowest_ahead(0))
            shift = min(shift, stage.max_shift)
        if shift or stage.bits < self._bits:
            self._use(kind=ops.StageShift, shift=shift)
            self._step = self._step * 2.0**shift
            self._note(stage, f"drops {shift} bits of the sum", 0.5 * np.abs(self._step).max() * bool(shift))

    def _add_bias(self, stage: PipelineStage) -> None:
        base = self._bias_base()
        wanted = _ratio(self._pending - base, self._step)
        if Granularity.CHANNEL not in stage.granularity:
            wanted = np.full_like(wanted, np.median(wanted))
        bits = _operand_bits(stage, wanted)
        shift = min(_excess_bits(np.abs(wanted).max(), bits), stage.max_shift)
        operand = _whole(wanted / 2.0**shift, bits)
        self._use(operand, function="add", shift=shift)
        self._pending = self._pending - operand * 2.0**shift * self._step
        self._last_bias = stage, f"holds the bias in {bits} bits with a shared shift of {shift}"

    def _bias_base(self) -> float:
        """What a bias leaves for later stages to add: the zero point, or the level at which a ReLU cuts."""
        ahead = self._roles_ahead()
        if Role.FACTOR in ahead:
            return 0
        if Role.RELU in ahead:
            return self._affine.low
        has_offset = any(self._slots[at][1].kind == StageKind.CONVERT and self._slots[at][1].offset_bits
                         for at in self._places if at > self._at)  # fmt: skip
        return self._affine.zero_point if has_offset or Role.BIAS in ahead else 0

    def _apply_gain(self, stage: PipelineStage, fraction_bits: int) -> None:
        ahead, addend = self._roles_ahead(), self._affine.addend
        # An addend is only shifted, so the step must be its weight over a power of two.
        coarsest = addend.weight if addend and Role.ADDEND in ahead and not self._affine.factor else 1.0
        ends = self._values[:2] * self._step
        span = max(np.abs(ends).max(), np.abs(ends + self._pending).max()) + self._probes.addend_reach + 1
        if Role.FACTOR in ahead:
            coarsest = 2.0 ** math.floor(math.log2(np.abs(ends).max() + 1e-9) - 7)
        bits = _operand_bits(stage, self._step)
        limits = [
            fraction_bits,
            -_excess_bits(span / abs(coarsest), self._narrowest_ahead(1), least=-64),
            -_excess_bits(np.abs(self._step / coarsest).max(), bits, least=-64),
            *(_longest_left_shift(self._slots[at][1]) for at in self._places_of(Role.ADDEND)),
        ]
        step = coarsest / 2.0 ** max(min(limits), 0)
        ratios = self._step / step
        if Granularity.CHANNEL not in stage.granularity:
            ratios = np.full_like(ratios, np.median(ratios))
        operand, shift = _multipliers(ratios, bits, stage.max_shift)
        before = self._values[:2]
        if Role.GAIN in ahead:
            # The next multiplier corrects this one's error, so no channel may be lost here.
            operand = np.where(operand == 0, 1, operand)
            self._step = self._step * 2.0**shift / operand
        else:
            error = self._step - step * operand / 2.0**shift
            self._pending = self._pending + before.mean(0) * error * (Role.BIAS in ahead)
            self._step = np.full_like(self._step, step)
            kept = int(np.abs(operand).min()).bit_length()
            lost = np.abs((before - before.mean(0) * (Role.BIAS in ahead)) * error).max() + abs(step) / 2 * (
                step != 1
            )
            self._note(stage, f"keeps {kept} bits of the smallest multiplier under a shift of {shift}", lost)
        self._use(operand, function="multiply", shift=shift)

    def _multiply_by_factor(self, stage: PipelineStage) -> None:
        factor = self._affine.factor
        assert factor
        largest = np.abs(self._values[:2]).max() * 2.0**factor.tensor.dtype.bits
        shift = min(_excess_bits(largest, self._narrowest_ahead(0)), stage.max_shift)
        conversion = Conversion(factor.zero_point) if factor.zero_point else None
        self._use(factor.tensor, function="multiply", shift=shift, conversion=conversion)
        self._step = self._step * factor.weight * 2.0**shift
        self._pending = np.full_like(self._step, self._final_offset)

    def _add_addend(self, stage: PipelineStage) -> None:
        addend = self._affine.addend
        assert addend
        wanted = round(math.log2(abs(addend.weight) / max(abs(self._common_step), 1e-30)))
        wanted = min(max(wanted, 0), _longest_left_shift(stage))
        shift = min(wanted, stage.max_shift)
        conversion = Conversion(0, 1 << (wanted - shift)) if wanted > shift else None
        self._use(addend.tensor, function="add", shift=shift, conversion=conversion)

    def _clamp(self, stage: PipelineStage, role: Role) -> None:
        limit = self._affine.low if role is Role.FLOOR else self._affine.high
        wanted = _ratio(np.array([limit - np.median(self._pending)]), np.array([self._common_step]))
        bits = _operand_bits(stage, wanted)
        shift = min(_excess_bits(abs(wanted[0]), bits), stage.max_shift)
        self._use(_whole(wanted / 2.0**shift, bits), function=FUNCTIONS[role], shift=shift)

    def _round(self, stage: PipelineStage, role: Role) -> None:
        step = self._common_step
        operand, shift = _multipliers(np.array([step]), _operand_bits(stage, np.zeros(1)), stage.max_shift)
        if stage.kind == StageKind.SHIFT:
            operand, shift = np.ones(1), min(max(round(-math.log2(abs(step) or 1)), 0), stage.max_shift)
            self._use(shift=shift)
        elif stage.kind == StageKind.MULTIPLY:
            self._use(operand, function="multiply", shift=shift)
        else:
            is_last = role is Role.CONVERT
            base = 0 if is_last else self._bias_base()
            wanted = _ratio(np.array([base - np.median(self._pending)]), np.array([step]))
            offset = int(_whole(wanted, stage.offset_bits)[0]) if stage.offset_bits else 0
            dtype = self._affine.dtype if is_last else ops.staged.operand_type(min(stage.bits, 32))
            self._use(dtype=dtype, offset=offset, scale=int(operand[0]), shift=shift)
            self._pending = self._pending + offset * step
        if shift:
            error = abs(operand[0] / 2.0**shift / (step or 1) - 1) * (self._affine.high - self._affine.low)
            self._losses[stage.name] = f"rounds {stage.rounding}"
            self._note(stage, f"rounds {stage.rounding}, with a scale of {operand[0]:.0f} / 2^{shift}", error)
        self._step = np.ones_like(self._step)
        if role is Role.CONVERT and self._last_bias:
            self._note(*self._last_bias, np.abs(self._pending - self._nudge).max())

    def _use(
        self,
        operand: np.ndarray | Tensor | None = None,
        kind: type[ops.StageOperator] | None = None,
        **settings: Any,
    ) -> None:
        engine, stage = self._slots[self._at]
        if isinstance(operand, np.ndarray) and _in_register(stage, operand):
            settings["operand"] = int(operand[0])
            operand = None
        operator = (kind or operator_of(stage))(engine=engine, stage=stage, **settings)
        assert isinstance(operator, ops.ElementwiseStage)
        second = self._probes.operands[operand] if isinstance(operand, Tensor) else operand
        exact = operator.exact(self._values, *([] if second is None else [second]))
        self._values, self._bits = saturate(exact, stage.bits), stage.bits
        self._uses.append(StageUse(operator, operand))

    def _note(self, stage: PipelineStage, what: str, lsb: float) -> None:
        if lsb >= _SMALLEST_LOSS_LSB:
            self._losses[stage.name] = f"{what} (up to {lsb:.2g} LSB)"

    @property
    def _common_step(self) -> float:
        return float(np.median(self._step))

    def _roles_ahead(self) -> list[Role]:
        return [role for at, role in self._places.items() if at > self._at]

    def _places_of(self, wanted: Role) -> list[int]:
        return [at for at, role in self._places.items() if at > self._at and role is wanted]

    def _next_scaling(self, *, gains: bool = True) -> int:
        roles = (Role.FACTOR, Role.ROUND, Role.CONVERT, *[Role.GAIN] * gains)
        return min(at for role in roles for at in self._places_of(role))

    def _until_scaled(self) -> list[Role]:
        return [role for at, role in self._places.items() if self._at < at < self._next_scaling()]

    def _narrowest_ahead(self, passes_gains: int) -> int:
        """The width that the value has until it is next scaled."""
        stages = [stage for _, stage in self._slots[self._at : self._next_scaling(gains=not passes_gains)]]
        widened = [stage.widened_operand_bits for stage in stages if stage.kind == StageKind.ALU]
        return min(*widened, *(stage.bits for stage in stages), 48)


def _ratio(amounts: np.ndarray, steps: np.ndarray) -> np.ndarray:
    return np.divide(amounts, steps, out=np.zeros(np.broadcast(amounts, steps).shape), where=steps != 0)


def _in_register(stage: PipelineStage, values: np.ndarray) -> bool:
    return np.ptp(values) == 0 and Granularity.LAYER in stage.granularity


def _operand_bits(stage: PipelineStage, values: np.ndarray) -> int:
    return stage.operand_bits_for(Granularity.LAYER if _in_register(stage, values) else Granularity.CHANNEL)


def _longest_left_shift(stage: PipelineStage) -> int:
    """An operand's converter can multiply it by a power of two, as its shifter does."""
    return stage.max_shift + (stage.operand_bits - 2) * stage.operand_converter


def _excess_bits(size: float, bits: int, least: int = 0) -> int:
    """The right shift after which a value of this size fits a signed width."""
    return max(math.ceil(math.log2(max(size, 1e-30) / signed_range(bits)[1])), least)


def _whole(values: np.ndarray, bits: int) -> np.ndarray:
    return np.clip(np.rint(values), *signed_range(bits)).astype(np.int64)


def _multipliers(ratios: np.ndarray, bits: int, max_shift: int) -> tuple[np.ndarray, int]:
    """Integers over one power of two, as wide as the largest allows, without common trailing zeros."""
    shift = min(max(-_excess_bits(np.abs(ratios).max(), bits, least=-64), 0), max_shift)
    operand = _whole(ratios * 2.0**shift, bits)
    while shift and not (operand & 1).any():
        operand, shift = operand >> 1, shift - 1
    return operand, shift
