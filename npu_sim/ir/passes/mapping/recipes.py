"""The orders in which stages could compute an affine function.

A *recipe* is a sequence of roles, such as "add the bias, multiply each channel, convert". Each role takes the
next stage that can play it.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from npu_sim.fixedpoint.stages import Granularity, PipelineStage, StageKind
from npu_sim.ir import DType, Tensor

Slot = tuple[str, PipelineStage]
"""A stage, after the name of its engine."""


@dataclass(frozen=True)
class Operand:
    """A second tensor. Its term is weight * (tensor - zero_point)."""

    tensor: Tensor
    weight: float = 1
    zero_point: int = 0


@dataclass(frozen=True)
class Affine:
    """clip(round((gain * x + offset) * factor + addend + zero_point), low, high), in LSBs of the result.

    Each array has one value, or one for each channel.
    """

    gain: np.ndarray
    offset: np.ndarray
    reach: tuple[np.ndarray, np.ndarray]
    """The least and the greatest x."""
    dtype: DType
    low: int
    high: int
    zero_point: int = 0
    factor: Operand | None = None
    addend: Operand | None = None


class Role(Enum):
    BIAS = auto()
    GAIN = auto()
    """Multiplies each channel, so that all have the same number of fraction bits."""
    FACTOR = auto()
    ADDEND = auto()
    RELU = auto()
    FLOOR = auto()
    CEILING = auto()
    ROUND = auto()
    """Drops the fraction bits, where the last converter cannot."""
    CONVERT = auto()


_B, _G = Role.BIAS, Role.GAIN
_OPENINGS = ((), (_B,), (_G,), (_B, _G), (_G, _B), (_B, _G, _B), (_B, _G, _G), (_B, _G, _B, _G), (_G, _G, _B))
FUNCTIONS = {
    Role.BIAS: "add",
    Role.ADDEND: "add",
    Role.FLOOR: "max",
    Role.CEILING: "min",
    Role.GAIN: "multiply",
    Role.FACTOR: "multiply",
    Role.ROUND: "multiply",
}


def has_channel_gain(stream: Sequence[Slot]) -> bool:
    return any(_plays(stage, Role.GAIN) and Granularity.CHANNEL in stage.granularity for _, stage in stream)


def stream_ends(stream: Sequence[Slot], dtype: DType) -> Iterator[list[Slot]]:
    """The stream up to each converter that can write `dtype`. Without a last one, the write saturates."""
    slots = list(itertools.takewhile(lambda slot: slot[1].kind != StageKind.POOL, stream))
    for at, (_, stage) in enumerate(slots):
        if stage.kind == StageKind.CONVERT and stage.bits >= dtype.bits:
            yield slots[: at + 1]
    if stream and not (slots and slots[-1][1].kind == StageKind.CONVERT):
        write = PipelineStage("output", StageKind.CONVERT, max_shift=0, operand_bits=2, offset_bits=0)
        yield [*slots, ((slots or stream)[-1][0], write)]


def recipes_for(affine: Affine) -> list[tuple[Role, ...]]:
    least, greatest = affine.dtype.range
    floors = [(Role.RELU,), (Role.FLOOR,)] if affine.low > least else [()]
    ceiling = (Role.CEILING,) if affine.high < greatest else ()
    clamps = dict.fromkeys(order for floor in floors for order in (floor + ceiling, ceiling + floor))
    operands = (Role.FACTOR,) * bool(affine.factor) + (Role.ADDEND,) * bool(affine.addend)
    middles = [operands, (*operands, _B)] if operands else [()]
    roundings = ((), (Role.ROUND,), (Role.ROUND, _B))
    recipes = dict.fromkeys(
        (*opening, *middle, *ending, Role.CONVERT)
        for opening, middle, clamp, rounding in itertools.product(_OPENINGS, middles, clamps, roundings)
        for ending in (clamp + rounding, rounding + clamp)
        if _G in opening or np.ptp(affine.gain) == 0
    )
    return sorted(recipes, key=len)


def _plays(stage: PipelineStage, role: Role) -> bool:
    if role is Role.RELU:
        return stage.kind == StageKind.RELU
    if role is Role.ROUND and stage.kind in (StageKind.SHIFT, StageKind.CONVERT):
        return True
    return stage.kind != StageKind.POOL and FUNCTIONS[role] in stage.offered_functions


def assign_roles(
    recipe: Sequence[Role], slots: Sequence[Slot], affine: Affine, size: int
) -> dict[int, Role] | None:
    """The position of the stage that plays each role."""

    def suits(stage: PipelineStage, role: Role, is_first: bool) -> bool:
        if not _plays(stage, role):
            return False
        if operand := {Role.FACTOR: affine.factor, Role.ADDEND: affine.addend}.get(role):
            tensor = operand.tensor
            is_row = tensor.type.size == tensor.shape[-1]
            takes = (is_row and Granularity.CHANNEL in stage.granularity) or (
                tensor.type.size == size and Granularity.ELEMENT in stage.granularity
            )
            converts = role is Role.ADDEND or not operand.zero_point or _subtracts(stage, operand.zero_point)
            return takes and converts and tensor.dtype.bits <= stage.operand_bits
        varies = {_G: np.ptp(affine.gain), _B: np.ptp(affine.offset)}.get(role) and is_first
        return Granularity.CHANNEL in stage.granularity or (
            not varies and Granularity.LAYER in stage.granularity
        )

    places: dict[int, Role] = {}
    ahead = iter(range(len(slots) - 1))
    for role in recipe[:-1]:
        is_first = role not in places.values()
        if (at := next((at for at in ahead if suits(slots[at][1], role, is_first)), None)) is None:
            return None
        places[at] = role
    return places | {len(slots) - 1: Role.CONVERT}


def _subtracts(stage: PipelineStage, zero_point: int) -> bool:
    return stage.operand_converter and abs(zero_point) < 2 ** (stage.offset_bits - 1)
