"""The properties of an NPU that can change a value."""

from dataclasses import dataclass
from enum import StrEnum
from typing import ClassVar, Literal

import numpy as np

from npu_sim.errors import TargetError
from npu_sim.fixedpoint.accumulator import Overflow
from npu_sim.fixedpoint.floats import Ties
from npu_sim.fixedpoint.multiplier import shorten
from npu_sim.fixedpoint.rounding import Rounding
from npu_sim.fixedpoint.tables import INT16_ENTRIES

_TABLE_SIZES = (3, 5, 9, 17, 33, 65, 129, 257, INT16_ENTRIES)


@dataclass(frozen=True)
class Datapath:
    """A target's `[datapath]` table. The defaults compute exactly what the model says."""

    __pydantic_config__: ClassVar = {"extra": "forbid"}

    accumulator_bits: int = 48
    """A sum is held in this many bits, or in its tensor's type if that is narrower."""
    overflow: Overflow = Overflow.WRAP
    multiplier_bits: int = 32
    """Below 32, a rescale's multiplier is rounded to its leading bits."""
    rounding: Rounding | Literal["model"] = "model"
    """The rule for every rescale; "model" leaves each its own."""
    table_entries: int = INT16_ENTRIES
    """How many entries of an interpolated int16 table are kept."""
    float_ties: Ties = Ties.EVEN
    """Which way a float result goes when it lies halfway between two values of its type."""
    round_ties: Ties = Ties.EVEN
    """Which way the ROUND operator takes halves."""

    def __post_init__(self) -> None:
        self._require("accumulator_bits", 2 <= self.accumulator_bits <= 64, "from 2 to 64")
        self._require("multiplier_bits", 2 <= self.multiplier_bits <= 32, "from 2 to 32")
        self._require("table_entries", self.table_entries in _TABLE_SIZES, f"one of {_TABLE_SIZES}")
        self._require_member("overflow", Overflow)
        self._require_member("float_ties", Ties)
        self._require_member("round_ties", Ties)
        if self.rounding != "model":
            self._require_member("rounding", Rounding)

    def rounding_for(self, own: Rounding) -> Rounding:
        return own if self.rounding == "model" else Rounding(self.rounding)

    def factors_for(
        self, multipliers: np.ndarray, shifts: np.ndarray, own: Rounding
    ) -> tuple[np.ndarray, np.ndarray]:
        """A rescale's multipliers and shifts as the registers hold them. A negative shift is to the left."""
        # A rule that rounds in floats may carry a 53-bit multiplier, which no integer rule can take.
        leaves_floats = own.uses_floats and not self.rounding_for(own).uses_floats
        if self.multiplier_bits < 32 or leaves_floats:
            return shorten(multipliers, shifts, self.multiplier_bits)
        return multipliers, shifts

    def _require_member(self, field: str, choices: type[StrEnum]) -> None:
        self._require(field, getattr(self, field) in list(choices), f"one of {', '.join(choices)}")

    def _require(self, field: str, holds: bool, rule: str) -> None:
        if not holds:
            raise TargetError(f"datapath.{field} must be {rule}, not {getattr(self, field)!r}")
