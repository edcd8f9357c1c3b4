"""Interpolated tables of any size and range, which continue as straight lines beyond their ends."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from npu_sim.fixedpoint.stages import PipelineStage, saturate, shift_left


class Slope(NamedTuple):
    """scale / 2**shift. A negative shift is to the left."""

    scale: int = 0
    shift: int = 0


FLAT = Slope()


class TableReading(NamedTuple):
    values: np.ndarray
    below: np.ndarray
    """Where the input is at or before the table's first entry."""
    above: np.ndarray
    """Where it is at or after the last."""


@dataclass(frozen=True)
class LookupTable:
    """Entry i is the result at start + i * 2**index_shift."""

    entries: tuple[int, ...]
    start: int = 0
    index_shift: int = 0
    below: Slope = FLAT
    above: Slope = FLAT
    end: int | None = None
    """The input from which the slope `above` is measured. Left out, that of the last entry."""
    first_exponent: int | None = None
    """If given, the table is logarithmic: entry i is the result at start + 2**(first_exponent + i)."""

    def __str__(self) -> str:
        return f"{len(self.entries)} entries from {self.start} to {self.last_input}"

    @property
    def last_input(self) -> int:
        if self.end is not None:
            return self.end
        steps = len(self.entries) - 1
        if self.first_exponent is not None:
            # No input of 32 bits reaches an entry beyond 2**33.
            return self.start + (1 << min(max(self.first_exponent + steps, 0), 33))
        return self.start + (
            steps << self.index_shift if self.index_shift >= 0 else steps >> -self.index_shift
        )

    def look_up(self, values: np.ndarray, stage: PipelineStage) -> TableReading:
        """The results for int64 values of at most 32 bits, with the rounding and width of `stage`."""
        entries, distance = np.array(self.entries, np.int64), values - self.start
        index, fraction_bits = self._position(np.maximum(distance, 1))
        below = (distance <= 0) | (index < 0)
        above = ~below & (index >= len(entries) - 1)
        index = np.clip(index, 0, len(entries) - 2)
        base = entries[index]
        increment = (entries[index + 1] - base) * (distance & ((1 << fraction_bits) - 1))
        if stage.interpolation == "value":
            inside = stage.scaled((base << fraction_bits) + increment, 1, fraction_bits)
        else:
            inside = base + stage.scaled(increment, 1, fraction_bits)
        if self.first_exponent is not None and self.first_exponent >= 0:
            distance = distance - (1 << self.first_exponent)
        before = entries[0] + _along(self.below, distance, stage)
        after = entries[-1] + _along(self.above, values - self.last_input, stage)
        return TableReading(np.select([below, above], [before, after], inside), below, above)

    def _position(self, distance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For positive distances from `start`, the entry before each, and how many low bits lie past it."""
        if self.first_exponent is not None:
            exponent = np.frexp(distance)[1].astype(np.int64) - 1
            return exponent - self.first_exponent, exponent
        if self.index_shift < 0:
            return shift_left(distance, -self.index_shift, 48), np.zeros_like(distance)
        return distance >> self.index_shift, np.full_like(distance, self.index_shift)


def _along(slope: Slope, distance: np.ndarray, stage: PipelineStage) -> np.ndarray:
    bits = max(stage.bits, 32)
    term = saturate(stage.scaled(distance, slope.scale, max(slope.shift, 0)), bits)
    return shift_left(term, max(-slope.shift, 0), bits)
