"""What a board says about a tensor, and whether the emulator agrees."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import ClassVar

import numpy as np

from npu_sim.fixedpoint.difference import Difference
from npu_sim.model import TensorInfo

Tensors = Mapping[str, np.ndarray]

NUMBER = r"[-+]?(?:(?:\d{1,60}\.?\d{0,60}|\.\d{1,60})(?:[eE][-+]?\d{1,2})?|nan|inf)"
"""A number as C's printf writes it."""
# Firmware dequantises in float32, and %g keeps six digits.
_PRINTED_SHARE = 2.0**-22 + 5e-6


@dataclass(frozen=True)
class TensorComparison:
    """One tensor of one sample. `first_*` describe the first element that differs."""

    tensor: str
    compared_as: str
    """"exact", "printed" (real values, to the digits shown) or "score" (one mean squared error)."""
    elements: int
    differing: int
    largest_error: int | float
    first_position: tuple[int, ...] | None = None
    first_board: bool | int | float | None = None
    first_emulator: bool | int | float | None = None


@dataclass(frozen=True, eq=False)
class BoardReading:
    """A tensor that the board gave exactly, in the tensor's own type."""

    kind: ClassVar[str] = "exact"

    tensor: TensorInfo
    values: np.ndarray

    def compare(self, tensors: Tensors, tolerance: float = 0) -> TensorComparison:
        """`tolerance` is a share of the emulator's largest value, for what is computed in floats."""
        ours, allowed = self.expected(tensors), np.zeros(())
        if self.values.dtype.kind == "f":
            allowed = self._margin() + tolerance * np.abs(ours[np.isfinite(ours)]).max(initial=0)
        found = Difference.between(ours, self.values, allowed)
        first = (found.first.coordinate, found.first.theirs, found.first.ours) if found.first else ()
        figures = found.elements, found.differing, found.largest_error
        return TensorComparison(self.tensor.name, self.kind, *figures, *first)

    def expected(self, tensors: Tensors) -> np.ndarray:
        return tensors[self.tensor.name].reshape(self.values.shape)

    def _margin(self) -> np.ndarray | float:
        return 0


@dataclass(frozen=True, eq=False)
class Printed(BoardReading):
    """Real values, rounded or truncated to multiples of `step`."""

    kind = "printed"

    step: float

    @classmethod
    def of(cls, tensor: TensorInfo, texts: Sequence[str]) -> "Printed":
        return cls(tensor, np.array(texts, np.float64).reshape(tensor.shape), printing_step(texts))

    def compare(self, tensors: Tensors, tolerance: float = 0) -> TensorComparison:
        """No element counts as compared if one last digit spans the type's range, as 0 or 1 for a softmax."""
        found = super().compare(tensors, tolerance)
        if found.differing or self.kind != Printed.kind or self.tensor.dtype.kind not in "iu":
            return found
        bounds = np.iinfo(self.tensor.dtype)
        is_blind = self.step >= (bounds.max - bounds.min) * (self.tensor.scale or 1)
        return replace(found, elements=0) if is_blind else found

    def is_representable(self) -> bool:
        """Whether every value stands for one that the tensor can hold."""
        if self.tensor.dtype.kind not in "iu":
            return True
        error = np.abs(real_values(self.tensor, self._quantized()) - self.values)
        return bool(np.isfinite(self.values).all() and (error <= self._margin()).all())

    def recovered(self) -> BoardReading:
        """The tensor's own integers, if the digits leave no doubt about them."""
        distinct = self.tensor.dtype.kind in "iu" and (self.tensor.scale or 1) > 2 * np.max(self._margin())
        return BoardReading(self.tensor, self._quantized()) if distinct and self.is_representable() else self

    def _quantized(self) -> np.ndarray:
        steps = np.rint(np.nan_to_num(self.values / (self.tensor.scale or 1)))
        bounds = np.iinfo(self.tensor.dtype)
        return np.clip(steps + (self.tensor.zero_point or 0), bounds.min, bounds.max).astype(bounds.dtype)

    def expected(self, tensors: Tensors) -> np.ndarray:
        return real_values(self.tensor, super().expected(tensors))

    def _margin(self) -> np.ndarray | float:
        return self.step + _PRINTED_SHARE * np.abs(np.nan_to_num(self.values, posinf=0, neginf=0))


@dataclass(frozen=True, eq=False)
class Score(Printed):
    """The mean squared difference between an autoencoder's output and its input, `source`."""

    kind = "score"

    source: TensorInfo

    def expected(self, tensors: Tensors) -> np.ndarray:
        made, given = (real_values(each, tensors[each.name]).ravel() for each in (self.tensor, self.source))
        return np.mean(np.square(made - given), keepdims=True)

    def _margin(self) -> np.ndarray | float:
        # Each float32 addition may lose half a unit in the last place of the sum.
        return super()._margin() + np.prod(self.tensor.shape) * 2.0**-24 * np.abs(np.nan_to_num(self.values))


def printing_step(texts: Sequence[str]) -> float:
    """The place value of the last printed digit. The finest is used, as some formats drop trailing zeros."""
    exponents = [Decimal(text).as_tuple().exponent for text in set(texts)]
    return 10.0 ** min((exponent for exponent in exponents if isinstance(exponent, int)), default=0)


def real_values(tensor: TensorInfo, values: np.ndarray) -> np.ndarray:
    if tensor.scale is None or tensor.dtype.kind == "f":
        return values.astype(np.float64)
    return (values.astype(np.float64) - (tensor.zero_point or 0)) * tensor.scale


def byte_count(tensor: TensorInfo) -> int:
    return int(np.prod(tensor.shape)) * tensor.dtype.itemsize


def to_bytes(values: np.ndarray, dim_order: Sequence[int] | None = None) -> bytes:
    """As a Cortex-M holds a tensor: little-endian, and row-major unless it has a `dim_order`."""
    stored = values.transpose(dim_order) if dim_order else values
    return stored.astype(values.dtype.newbyteorder("<")).tobytes()


def from_memory_order(tensor: TensorInfo, elements: np.ndarray) -> np.ndarray:
    """The tensor whose elements a board holds in this order."""
    if not tensor.dim_order:
        return elements.reshape(tensor.shape)
    stored = elements.reshape([tensor.shape[axis] for axis in tensor.dim_order])
    return stored.transpose(np.argsort(tensor.dim_order))


def from_bytes(tensors: Sequence[TensorInfo], data: bytes) -> dict[str, np.ndarray]:
    """Tensors that lie one after another, and fill `data`."""
    values, offset = {}, 0
    for tensor in tensors:
        stored = np.dtype(np.uint8) if tensor.dtype.kind == "b" else tensor.dtype.newbyteorder("<")
        flat = np.frombuffer(data, stored, int(np.prod(tensor.shape)), offset)
        values[tensor.name] = from_memory_order(tensor, flat.astype(tensor.dtype))
        offset += byte_count(tensor)
    return values


def same(first: Sequence[BoardReading], second: Sequence[BoardReading]) -> bool:
    return [each.values.tobytes() for each in first] == [each.values.tobytes() for each in second]
