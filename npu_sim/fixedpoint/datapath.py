"""The properties of an NPU that can change a value."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from typing import ClassVar, Literal

import numpy as np

from npu_sim.errors import TargetError
from npu_sim.fixedpoint.accumulator import CHANNELS_INNERMOST, Accumulator, Loop, Overflow
from npu_sim.fixedpoint.floats import Ties
from npu_sim.fixedpoint.multiplier import shorten
from npu_sim.fixedpoint.rounding import Rounding
from npu_sim.fixedpoint.stages import PipelineStage
from npu_sim.fixedpoint.tables import INT16_ENTRIES

_TABLE_SIZES = (3, 5, 9, 17, 33, 65, 129, 257, INT16_ENTRIES)
# These fuse into other operators on any engine, so an engine's kind alone does not claim them.
_OUTPUT_STEPS = ("RESCALE", "CAST", "CLAMP")

MAIN_ENGINE = "npu"
"""The name of the MAC array that `[npu]` describes."""


@dataclass(frozen=True)
class EngineDatapath:
    """What the arithmetic needs to know of one engine."""

    name: str
    kind: str
    """An `EngineKind`."""
    operators: tuple[str, ...] | None
    """None for all of its kind."""
    streams_into: str | None
    datapath: "Datapath"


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
    saturates_each_addition: bool = False
    """Otherwise a sum is exact, and only its final value is narrowed."""
    addition_channels: int = 1
    """The input channels whose products at one kernel tap are summed exactly, and added as one."""
    addition_order: tuple[Loop, ...] = CHANNELS_INNERMOST
    """The loops over groups of channels, kernel rows and kernel columns, outermost first."""
    stages: tuple[PipelineStage, ...] = ()
    """The output pipeline, in order. With none, the engine rescales as the model states."""
    engines: tuple[EngineDatapath, ...] = ()
    """Every engine, the main array first, or none if it has no company. `Target` fills this in."""

    def __post_init__(self) -> None:
        self._require("accumulator_bits", 2 <= self.accumulator_bits <= 64, "from 2 to 64")
        self._require("multiplier_bits", 2 <= self.multiplier_bits <= 32, "from 2 to 32")
        self._require("table_entries", self.table_entries in _TABLE_SIZES, f"one of {_TABLE_SIZES}")
        self._require_member("overflow", Overflow)
        self._require_member("float_ties", Ties)
        self._require_member("round_ties", Ties)
        if self.rounding != "model":
            self._require_member("rounding", Rounding)
        self._require("addition_channels", self.addition_channels >= 1, "at least 1")
        is_order = sorted(self.addition_order) == sorted(CHANNELS_INNERMOST)
        self._require("addition_order", is_order, "an order of channels, rows and columns")
        if self.saturates_each_addition:
            self._require(
                "overflow", self.overflow == Overflow.SATURATE, "saturate with saturates_each_addition"
            )
        elif (self.addition_channels, self.addition_order) != (1, CHANNELS_INNERMOST):
            raise TargetError("datapath.addition_channels and addition_order need saturates_each_addition")
        if self.stages:
            self._require("accumulator_bits", self.accumulator_bits <= 48, "at most 48 with stages")
        names = [stage.name for stage in self.stages]
        if twice := [name for name in names if names.count(name) > 1]:
            raise TargetError(f"datapath.stages has two stages named '{twice[0]}'")

    @property
    def accumulator(self) -> Accumulator:
        order = self.addition_channels, self.addition_order
        return Accumulator(self.accumulator_bits, self.overflow, self.saturates_each_addition, *order)

    @property
    def has_stages(self) -> bool:
        """Whether any engine lists its stages."""
        return bool(self.stages) or any(engine.datapath.stages for engine in self.engines)

    def of_engine(self, name: str) -> "Datapath":
        """The main array's datapath is this one, so that a changed copy changes it too."""
        others = (each.datapath for each in self.engines if each.name == name != MAIN_ENGINE)
        return next(others, self)

    def engine_for(self, operator: str, kind: str) -> str:
        """The engine whose arithmetic an operator has: the first that names it, or else is of its kind."""
        others = [each for each in self.engines if each.name != MAIN_ENGINE]
        named = [each for each in others if operator in (each.operators or ())]
        alike = [each for each in others if each.operators is None and each.kind == kind]
        takers = named if operator in _OUTPUT_STEPS or kind == "mac_array" else named + alike
        return takers[0].name if takers else MAIN_ENGINE

    def stream_from(self, engine: str) -> Iterator[tuple[str, PipelineStage]]:
        """Each stage that a value can pass from the start of `engine` on, with the name of its engine."""
        following = {each.name: each.streams_into for each in self.engines}
        name: str | None = engine
        while name is not None:
            yield from ((name, stage) for stage in self.of_engine(name).stages)
            name = following.pop(name, None)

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
