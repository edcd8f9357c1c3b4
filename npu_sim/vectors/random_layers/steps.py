"""Draws the rescale, clamp and table after an operator, to suit the values that reach each."""

import math
from collections.abc import Callable

import numpy as np

from npu_sim.compiler.placement import has_operator
from npu_sim.fixedpoint.multiplier import LONGEST_SHIFT, to_multiplier
from npu_sim.fixedpoint.rounding import Rounding
from npu_sim.ir import Context, DType, TensorType
from npu_sim.target.schema import Target
from npu_sim.vectors.coverage.bins import INTEGER_ROUNDINGS
from npu_sim.vectors.coverage.step_points import step_points
from npu_sim.vectors.random_layers.constraints import LayerConstraints
from npu_sim.vectors.random_layers.dice import Dice, RejectedDrawError
from npu_sim.vectors.random_layers.spec import ClampStep, Kind, PlainStep, RescaleStep, TableStep

TRIES = 12
_NARROW = (DType.INT8, DType.INT16)


class StepDrawer:
    """`values`, of type `dtype`, are the result so far."""

    def __init__(
        self, dice: Dice, target: Target, limits: LayerConstraints, values: np.ndarray, dtype: DType
    ) -> None:
        self._dice, self._target, self._limits = dice, target, limits
        self._values, self._dtype = values, dtype
        self._steps: list[PlainStep] = []

    def draw(self, kind: Kind) -> list[PlainStep]:
        dice, support = self._dice, self._target.support

        def takes(name: str, share: float) -> bool:
            is_allowed = self._limits.steps is None or name in self._limits.steps
            return (
                is_allowed
                and has_operator(support, name.upper())
                and (dice.wants(name) or dice.chance(share))
            )

        if self._dtype.is_float:
            return [ClampStep(low=-dice.randint(0, 6), high=6)] if takes("clamp", 0.3) else []
        has_table, is_stored = (
            takes("table", 0.4 if kind == "steps" else 0.2),
            str(self._dtype) in support.types,
        )
        wanted = dice.wants("rescale", "clamp") or dice.chance(0.3 if self._dtype in _NARROW else 0.92)
        needed = not is_stored or (kind == "steps" and not has_table)
        if has_operator(support, "RESCALE") and (
            wanted or needed or (has_table and self._dtype not in _NARROW)
        ):
            self._rescale(
                list(_NARROW) if has_table else self._stored_types(), "table.type" if has_table else ""
            )
            if self._dtype in _NARROW and takes("clamp", 0.3):
                self._add("clamp", self._clamp)
        if has_table and self._dtype in _NARROW:
            self._add("table", self._table)
        if str(self._dtype) not in support.types:
            self._rescale(self._stored_types(), "")
        return self._steps

    def _stored_types(self) -> list[DType]:
        options = (
            [DType.INT8] * 5 + [DType.INT16] * 3 + [DType.INT32] + [DType.UINT8] * (self._dtype in _NARROW)
        )
        return [each for each in options if str(each) in self._target.support.types]

    def _add(self, prefix: str, draw: Callable[[], PlainStep]) -> None:
        """Of several draws that break none of TOSA's rules, the first with the most wanted points."""
        found, datapath = [], self._target.datapath
        for _ in range(TRIES):
            step, context = draw(), Context(datapath)
            operator = step.operator(self._values.shape, self._dtype)
            result = operator.infer([TensorType(self._values.shape, self._dtype)])
            made = operator.compute(context, [self._values], result)
            if not context.hazards:
                missed = self._dice.missed(prefix, step_points(operator, self._values, datapath))
                found.append((missed, step, made, result.dtype))
                if not missed:
                    break
        if not found:
            raise RejectedDrawError(f"no {prefix} suits the values")
        _, step, self._values, self._dtype = min(found, key=lambda each: each[0])
        self._steps.append(step)

    def _rescale(self, types: list[DType], point: str) -> None:
        dice = self._dice
        if dice.aim.get("rescale.output_zp", "0") != "0":
            types = [each for each in types if each is DType.INT8] or types
        if point and dice.wants("table.interpolation"):
            types = [DType.INT16]
        dtype = dice.pick(point if point in dice.aim else "rescale.type", types)
        self._add("rescale", lambda: self._rescale_to(dtype))

    def _rescale_to(self, dtype: DType) -> RescaleStep:
        dice, (low, high), has_zero_points = self._dice, dtype.range, self._limits.zero_points
        zero_points = {"0": 0, "least": low, "greatest": high, "other": dice.randint(low // 2, high // 2)}
        output_zp = zero_points[dice.pick("rescale.output_zp", ["other"] * 4 + list(zero_points))]
        output_zp *= has_zero_points and dtype.bits == 8
        input_zp = dice.randint(-128, 127) * (has_zero_points and self._dtype is DType.INT8)
        values = self._values.astype(np.int64).reshape(-1, self._values.shape[-1]) - input_zp
        needs32 = dice.wants("rescale.rounds_twice") or "double" in dice.aim.get("rescale.rounding", "")
        # TOSA gives an int48 value a 16-bit multiplier, and that rounds once.
        scale32 = self._dtype is not DType.INT48 and (needs32 or dice.chance(0.9))
        rules = [
            each
            for each in ("single", "double", "double", *INTEGER_ROUNDINGS)
            if scale32 or "double" not in each
        ]
        has_one = dice.pick("rescale.factors", ["one", "for each channel", "for each channel"]) == "one"
        columns = [values.ravel()] if has_one else list(values.T)
        room = (low - output_zp, high - output_zp)
        # Only one channel takes a corner that leaves little to see in its results.
        special = dice.randrange(len(columns))
        factors = [
            self._factors(column, room, 32 if scale32 else 16, at == special)
            for at, column in enumerate(columns)
        ]
        return RescaleStep(
            dtype=str(dtype),  # type: ignore[arg-type]
            multiplier=tuple(each[0] for each in factors),
            shift=tuple(each[1] for each in factors),
            input_zp=input_zp,
            output_zp=output_zp,
            rounding=Rounding(dice.pick("rescale.rounding", rules)),
            scale32=scale32,
        )

    def _factors(
        self, values: np.ndarray, room: tuple[int, int], bits: int, is_special: bool
    ) -> tuple[int, int]:
        """A multiplier and a shift that bring `values` to about the range `room`."""
        dice, aim, held = self._dice, self._dice.aim, min(bits, self._target.datapath.multiplier_bits)
        peak, reach = max(int(np.abs(values).max()), 1), min(max(room[1], -room[0]), 1 << 24)
        saturates = reach < 1 << 24 and dice.chance(0.6 if "rescale.saturation" in aim else 0.2)
        real = reach / peak * (dice.uniform(1.2, 6) if saturates else dice.uniform(0.4, 1))
        seeks_ties = dice.wants("rescale.tie", "rescale.rounds_twice") or dice.chance(0.35)
        real = min(real, dice.uniform(0.1, 0.9) if seeks_ties else 1 << 10)
        edge = dice.corner("rescale.saturation", ["one below", "one above"], 0.05) if is_special else None
        if edge in ("one below", "one above"):
            end, value = (room[0] - 1, values.min()) if edge == "one below" else (room[1] + 1, values.max())
            real = min(end / int(value), 1 << 12) if end * int(value) > 0 and reach < 1 << 24 else real
        multiplier, shift = to_multiplier(real, bits)
        styles = [
            "power of two",
            "largest",
            "odd",
            "unnormalised",
            *["0"] * (len(values) < self._values.size),
        ]
        style = dice.corner("rescale.multiplier", styles, 0.3) if is_special else None
        spare = bits - held
        if style == "power of two" or (not style and not edge and seeks_ties and dice.chance(0.7)):
            dropped = max(bits - (2 if style else dice.randint(2, 4)), 0)
            multiplier = multiplier >> dropped << dropped
        elif style == "unnormalised" and shift > 2:
            dropped = dice.randint(0, min(bits - 2, shift - 2))
            multiplier, shift = multiplier >> dropped, shift - dropped
        elif style:
            largest = ((1 << (held - 1)) - 1) << spare
            multiplier = {"0": 0, "largest": largest}.get(style, (multiplier >> spare | 1) << spare)
        shifts = {
            "under 16": dice.randint(2, 15),
            "31": 31,
            "32": 32,
            "over 47": dice.randint(48, 61),
            "62": 62,
        }
        corner = dice.corner("rescale.shift", list(shifts), 0.1) if is_special else None
        if corner == "left":
            multiplier, shift = max(multiplier, 1 << (bits - 2)), dice.randint(2, max(spare - 1, 2))
        elif corner:
            shift = shifts[corner]
            multiplier = min(max(round(math.ldexp(real, shift)), 1), (1 << (held - 1)) - 1)
        return multiplier, min(max(shift, 2), LONGEST_SHIFT)

    def _clamp(self) -> ClampStep:
        dice = self._dice
        low, high = np.quantile(self._values, [dice.uniform(0, 0.3), dice.uniform(0.7, 1)])
        return ClampStep(low=int(low), high=int(high) if dice.chance(0.8) else self._dtype.range[1])

    def _table(self) -> TableStep:
        # TOSA holds the difference of two neighbouring entries in 16 bits.
        span = self._dtype.range
        if self._dtype is DType.INT16:
            span = self._dice.choice([(-16384, 16383), (-16384, 16383), (0, 32767), (-32768, -1)])
        return TableStep(entries=self._dice.fill(*span, self._dice.choice(["uniform", "mixed"])))
