"""The stages of an engine's output pipeline: what each can compute, and in how many bits."""

from dataclasses import dataclass, fields
from enum import StrEnum
from typing import ClassVar, Literal

import numpy as np
from numpy.typing import ArrayLike

from npu_sim.errors import TargetError
from npu_sim.fixedpoint.accumulator import Overflow, signed_range
from npu_sim.fixedpoint.rounding import Rounding, scale


class StageKind(StrEnum):
    SHIFT = "shift"
    """value / 2**shift."""
    ALU = "alu"
    """The sum, maximum or minimum of the value and operand * 2**shift."""
    MULTIPLY = "multiply"
    """value * operand / 2**shift. As a PReLU it scales negative values only."""
    RELU = "relu"
    CONVERT = "convert"
    """(value - offset) * scale / 2**shift, saturated to the result's type."""
    TABLE = "table"
    POOL = "pool"
    """A window's maximum or minimum, or its sum times the reciprocal of its width and then of its height."""


class Granularity(StrEnum):
    LAYER = "layer"
    CHANNEL = "channel"
    ELEMENT = "element"


_FUNCTIONS = {
    StageKind.ALU: ("add", "max", "min"),
    StageKind.MULTIPLY: ("multiply", "prelu"),
    StageKind.POOL: ("average", "max", "min"),
}
_OPERAND_FIELDS = (
    *("functions", "granularity", "operand_bits", "layer_operand_bits", "widened_operand_bits"),
    *("operand_converter", "offset_bits", "rounding", "max_shift"),
)
_FIELDS = {
    StageKind.SHIFT: ("rounding", "max_shift", "rounding_window_bits"),
    StageKind.ALU: _OPERAND_FIELDS,
    StageKind.MULTIPLY: (*_OPERAND_FIELDS, "prelu_overflow"),
    StageKind.RELU: (),
    StageKind.CONVERT: ("rounding", "max_shift", "operand_bits", "offset_bits"),
    StageKind.TABLE: ("rounding", "max_shift", "operand_bits", "entries", "logarithmic", "interpolation"),
    StageKind.POOL: ("functions", "rounding", "fraction_bits"),
}
_ROUNDINGS = (Rounding.SINGLE, Rounding.TRUNCATE, Rounding.HALF_AWAY, Rounding.HALF_EVEN)
_RANGES = {
    "bits": (2, 48),
    "max_shift": (0, 63),
    "rounding_window_bits": (1, 63),
    "operand_bits": (2, 32),
    "layer_operand_bits": (2, 32),
    "widened_operand_bits": (2, 48),
    "offset_bits": (0, 48),
    "fraction_bits": (1, 30),
}
# An entry times a fraction of 33 bits must stay within int64.
_WIDEST_ENTRY_BITS = 24


@dataclass(frozen=True)
class PipelineStage:
    """One entry of a datapath's `stages`. A layer that does not use it is still saturated to its `bits`."""

    __pydantic_config__: ClassVar = {"extra": "forbid"}

    name: str
    kind: StageKind
    bits: int = 32
    """The result saturates to this signed width."""
    rounding: Rounding = Rounding.SINGLE
    max_shift: int = 63
    """The longest shift. A layer has one shift for all of its channels."""
    rounding_window_bits: int | None = None
    """The rounder sees only this many of the dropped bits, from the top."""
    functions: tuple[str, ...] = ()
    """Those of its kind's functions that it has. Left out, it has all."""
    granularity: tuple[Granularity, ...] = tuple(Granularity)
    """An operand for the layer is held in a register; those for channels or elements are read from memory."""
    operand_bits: int = 16
    """The signed width of an operand, of a converter's scale, or of a table's entries and slopes."""
    layer_operand_bits: int | None = None
    """The width of the register for a layer's operand, if it is not `operand_bits`."""
    widened_operand_bits: int = 32
    """An operand saturates to this width after its left shift or its converter."""
    operand_converter: bool = False
    """Whether an operand from memory may first pass a converter, whose scale has `operand_bits`."""
    offset_bits: int = 32
    """The width of a converter's offset; 0 if it has none."""
    prelu_overflow: Overflow = Overflow.SATURATE
    """What becomes of a positive value that a PReLU passes on, if it exceeds `bits`."""
    entries: tuple[int, ...] = ()
    """The size of each table. Two tables may cover different ranges of one function."""
    logarithmic: tuple[bool, ...] = ()
    """For each table, whether it can be indexed by the input's exponent."""
    interpolation: Literal["increment", "value"] = "increment"
    """What is rounded: the increment over the lower entry, or the whole interpolated value."""
    fraction_bits: int = 16
    """The fraction bits of a pool's reciprocals."""

    def __post_init__(self) -> None:
        self._require("kind", self.kind in list(StageKind), f"one of {', '.join(StageKind)}")
        for field in fields(self)[3:]:
            if field.name not in _FIELDS[self.kind] and getattr(self, field.name) != field.default:
                raise TargetError(f"stage '{self.name}': {field.name} does not apply to kind '{self.kind}'")
        for name, (least, greatest) in _RANGES.items():
            value = getattr(self, name)
            self._require(name, value is None or least <= value <= greatest, f"from {least} to {greatest}")
        self._require("rounding", self.rounding in _ROUNDINGS, f"one of {', '.join(_ROUNDINGS)}")
        known = _FUNCTIONS.get(self.kind, ())
        self._require("functions", set(self.functions) <= set(known), f"among {', '.join(known)}")
        self._require("granularity", bool(self.granularity), f"some of {', '.join(Granularity)}")
        if self.kind == StageKind.MULTIPLY:
            self._require("widened_operand_bits", self.widened_operand_bits <= 32, "at most 32")
        if self.kind == StageKind.TABLE:
            sized = len(self.entries) in (1, 2) and min(self.entries) >= 2
            self._require("entries", sized, "one or two sizes of at least 2")
            self._require(
                "logarithmic", len(self.logarithmic) in (0, len(self.entries)), "one for each table"
            )
            self._require("operand_bits", self.operand_bits <= _WIDEST_ENTRY_BITS, "at most 24")

    def __str__(self) -> str:
        return self.name

    @property
    def offered_functions(self) -> tuple[str, ...]:
        return self.functions or _FUNCTIONS.get(self.kind, ())

    def operand_bits_for(self, granularity: Granularity) -> int:
        is_register = granularity == Granularity.LAYER
        return (self.layer_operand_bits if is_register else None) or self.operand_bits

    def scaled(self, values: np.ndarray, multiplier: ArrayLike, shift: ArrayLike) -> np.ndarray:
        """values * multiplier / 2**shift, rounded once and not yet saturated. The multiplier is signed."""
        signed = np.asarray(multiplier, np.int64)
        return scale(values * np.sign(signed), np.abs(signed), shift, Rounding(self.rounding))

    def shifted(self, values: np.ndarray, shift: int) -> np.ndarray:
        """values / 2**shift, rounded on the bits that the rounder sees."""
        unseen = max(shift - (self.rounding_window_bits or shift), 0)
        return self.scaled(values >> unseen, 1, shift - unseen)

    def _require(self, field: str, holds: bool, rule: str) -> None:
        if not holds:
            raise TargetError(f"stage '{self.name}': {field} must be {rule}, not {getattr(self, field)!r}")


def saturate(values: np.ndarray, bits: int) -> np.ndarray:
    low, high = signed_range(bits)
    return np.minimum(np.maximum(values, low), high)


def shift_left(values: np.ndarray, shift: int, bits: int) -> np.ndarray:
    """values * 2**shift, saturated to `bits`, without overflowing int64 on the way."""
    shift = min(shift, bits)
    return saturate(saturate(values, bits - shift + 2) << shift, bits)
