"""The values of a described tensor: a list, or a rule that fills any shape."""

from collections.abc import Sequence
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, model_validator

Style = Literal["uniform", "mixed", "ends", "spread"]
Word = Annotated[int, Field(ge=-(1 << 47), lt=1 << 47)]


class Description(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Fill(Description):
    """Each value depends on the seed and its own coordinate alone, so a smaller tensor is a corner of a
    larger one, whatever the version of NumPy.
    """

    seed: int = Field(ge=0, lt=1 << 32)
    low: Word
    high: Word
    style: Style = "uniform"
    """With "mixed", three in eight are `low`, `high` or zero. "ends" has only `low` and `high`, and "spread"
    has every order of magnitude."""

    @model_validator(mode="after")
    def _is_a_range(self) -> Self:
        if self.low > self.high:
            raise ValueError(f"low, {self.low}, is above high, {self.high}")
        return self

    def array(self, shape: Sequence[int]) -> np.ndarray:
        state = np.full(shape, self.seed, np.uint64)
        for grid in np.indices(shape, np.uint64, sparse=True):
            state = _mixed(state + grid)
        values = (_mixed(state) % np.uint64(self.high - self.low + 1)).astype(np.int64) + self.low
        dice = (state >> np.uint64(40)).astype(np.int64)
        if self.style == "ends":
            return np.where(dice & 1, self.high, self.low)
        if self.style == "mixed":
            values = np.select([dice % 8 == each for each in range(3)], [self.low, self.high, 0], values)
        elif self.style == "spread":
            values >>= dice % max(self.high, -self.low, 1).bit_length()
        return np.clip(values, self.low, self.high)


Values = Fill | Annotated[tuple[Word, ...], Field(min_length=1)]
"""A list is row-major, and is cut or repeated to fill its tensor."""


def array_of(values: Values, shape: Sequence[int]) -> np.ndarray:
    return values.array(shape) if isinstance(values, Fill) else np.resize(np.array(values, np.int64), shape)


def _mixed(state: np.ndarray) -> np.ndarray:
    """One step of SplitMix64."""
    state = state + np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))
