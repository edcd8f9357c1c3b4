"""Data layout operators, which move elements to fixed positions without changing their values."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from npu_sim.ir import Context, DType, Shape, TensorType, WorkClass, access, require
from npu_sim.ir.access import AccessPattern, Axes, AxisDependence, AxisKind, Box
from npu_sim.ir.ops import rules


@dataclass(frozen=True)
class Movement(rules.Typed):
    tosa_types: ClassVar[tuple[DType, ...]] = (DType.BOOL, *rules.INTEGERS, *rules.FLOATS)
    extra_types = rules.ALL_TYPES
    least_tosa_rank: ClassVar[int] = 1

    def check_tosa(self, inputs: Sequence[TensorType]) -> None:
        super().check_tosa(inputs)
        require(inputs[0].rank >= self.least_tosa_rank, "the input must have rank 1 or more, not rank 0")


class Identity(Movement):
    name = "IDENTITY"
    work = WorkClass.VIEW
    tosa_types = (*Movement.tosa_types, DType.INT4, DType.INT48)
    least_tosa_rank = 0

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        return inputs[0]

    def access_pattern(self, inputs: Sequence[Shape]) -> AccessPattern:
        return [access.aligned(inputs[0])]

    def with_leading_axis(self, count: int) -> Self:
        return self

    def compute(self, context: Context, inputs: Sequence[np.ndarray], result: TensorType) -> np.ndarray:
        return inputs[0]


@dataclass(frozen=True)
class Reshape(Movement):
    name = "RESHAPE"
    work = WorkClass.VIEW
    least_tosa_rank = 0

    shape: Shape

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        (data,) = inputs
        same_size = min(self.shape, default=0) >= 0 and math.prod(self.shape) == data.size
        require(same_size, f"cannot reshape {list(data.shape)} to {list(self.shape)}")
        return TensorType(self.shape, data.dtype)

    def access_pattern(self, inputs: Sequence[Shape]) -> AccessPattern:
        return [tuple(map(access.whole, inputs[0]))]

    def with_leading_axis(self, count: int) -> Self:
        return replace(self, shape=(count, *self.shape))

    def compute(self, context: Context, inputs: Sequence[np.ndarray], result: TensorType) -> np.ndarray:
        return inputs[0].reshape(self.shape)


@dataclass(frozen=True)
class Transpose(Movement):
    name = "TRANSPOSE"
    work = WorkClass.REORDER

    perms: tuple[int, ...]

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        (data,) = inputs
        is_permutation = sorted(self.perms) == list(range(data.rank))
        require(is_permutation, f"perms {list(self.perms)} must name each of the {data.rank} axes once")
        return TensorType(tuple(data.shape[axis] for axis in self.perms), data.dtype)

    def access_pattern(self, inputs: Sequence[Shape]) -> AccessPattern:
        return [tuple(access.identical(n, self.perms.index(axis)) for axis, n in enumerate(inputs[0]))]

    def with_leading_axis(self, count: int) -> Self:
        return replace(self, perms=(0, *(axis + 1 for axis in self.perms)))

    def compute(self, context: Context, inputs: Sequence[np.ndarray], result: TensorType) -> np.ndarray:
        return inputs[0].transpose(self.perms)


@dataclass(frozen=True)
class Reverse(Movement):
    name = "REVERSE"
    work = WorkClass.REORDER

    axis: int

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        rules.require_axis(inputs[0], self.axis)
        return inputs[0]

    def access_pattern(self, inputs: Sequence[Shape]) -> AccessPattern:
        last = inputs[0][self.axis] - 1
        flipped = AxisDependence(AxisKind.MAPPED, last + 1, self.axis, step=-1, first=last, last=last)
        return [access.aligned(inputs[0], {self.axis: flipped})]

    def for_tile(self, box: Box, source: Box, axes: Axes) -> Self:
        return self

    def with_leading_axis(self, count: int) -> Self:
        return replace(self, axis=self.axis + 1)

    def compute(self, context: Context, inputs: Sequence[np.ndarray], result: TensorType) -> np.ndarray:
        return np.flip(inputs[0], self.axis)


@dataclass(frozen=True)
class Slice(Movement):
    name = "SLICE"
    work = WorkClass.VIEW

    start: tuple[int, ...]
    size: Shape

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        (data,) = inputs
        rules.require_values("start", self.start, data.rank, least=0)
        rules.require_values("size", self.size, data.rank, least=1)
        require(
            all(
                at + size <= extent
                for at, size, extent in zip(self.start, self.size, data.shape, strict=True)
            ),
            f"start {list(self.start)} and size {list(self.size)} reach outside {list(data.shape)}",
        )
        return TensorType(self.size, data.dtype)

    def access_pattern(self, inputs: Sequence[Shape]) -> AccessPattern:
        return [tuple(map(access.whole, inputs[0]))]

    def with_leading_axis(self, count: int) -> Self:
        return replace(self, start=(0, *self.start), size=(count, *self.size))

    def compute(self, context: Context, inputs: Sequence[np.ndarray], result: TensorType) -> np.ndarray:
        return inputs[0][tuple(slice(at, at + size) for at, size in zip(self.start, self.size, strict=True))]


@dataclass(frozen=True)
class Pad(Movement):
    name = "PAD"
    work = WorkClass.COPY

    padding: tuple[int, ...]
    """Before and after, for each axis in turn."""
    value: float = 0

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        (data,) = inputs
        rules.require_values("padding", self.padding, 2 * data.rank, least=0)
        if not data.dtype.is_float:
            low, high = data.dtype.range
            require(low <= self.value <= high, f"the padding value {self.value} does not fit {data.dtype}")
        shape = (size + sum(self.padding[2 * axis : 2 * axis + 2]) for axis, size in enumerate(data.shape))
        return TensorType(tuple(shape), data.dtype)

    def access_pattern(self, inputs: Sequence[Shape]) -> AccessPattern:
        return [access.shifted(inputs[0], self.padding[::2])]

    def for_tile(self, box: Box, source: Box, axes: Axes) -> Self:
        return replace(self, padding=access.tile_padding(box, source, axes))

    def with_leading_axis(self, count: int) -> Self:
        return replace(self, padding=(0, 0, *self.padding))

    def compute(self, context: Context, inputs: Sequence[np.ndarray], result: TensorType) -> np.ndarray:
        (data,) = inputs
        padded = np.full(result.shape, self.value, data.dtype)
        padded[
            tuple(slice(at, at + size) for at, size in zip(self.padding[::2], data.shape, strict=True))
        ] = data
        return padded


@dataclass(frozen=True)
class Tile(Movement):
    name = "TILE"
    work = WorkClass.COPY

    multiples: tuple[int, ...]

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        (data,) = inputs
        rules.require_values("multiples", self.multiples, data.rank, least=1)
        shape = (size * times for size, times in zip(data.shape, self.multiples, strict=True))
        return TensorType(tuple(shape), data.dtype)

    def access_pattern(self, inputs: Sequence[Shape]) -> AccessPattern:
        return [tuple(map(access.whole, inputs[0]))]

    def with_leading_axis(self, count: int) -> Self:
        return replace(self, multiples=(1, *self.multiples))

    def compute(self, context: Context, inputs: Sequence[np.ndarray], result: TensorType) -> np.ndarray:
        return np.tile(inputs[0], self.multiples)


@dataclass(frozen=True)
class Concat(Movement):
    name = "CONCAT"
    work = WorkClass.COPY
    arity = None

    axis: int

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        require(inputs, "needs at least one input")
        rules.require_same_type(inputs)
        for operand in inputs:
            rules.require_axis(operand, self.axis)
        others = {(operand.shape[: self.axis], operand.shape[self.axis + 1 :]) for operand in inputs}
        shapes = [list(operand.shape) for operand in inputs]
        require(len(others) == 1, f"shapes {shapes} may differ only on axis {self.axis}")
        before, after = others.pop()
        return TensorType((*before, sum(shape[self.axis] for shape in shapes), *after), inputs[0].dtype)

    def access_pattern(self, inputs: Sequence[Shape]) -> AccessPattern:
        pattern, offsets = [], [0] * len(inputs[0])
        for shape in inputs:
            pattern.append(access.shifted(shape, offsets))
            offsets[self.axis] += shape[self.axis]
        return pattern

    def for_tile(self, box: Box, source: Box, axes: Axes) -> Self:
        """An input that lies outside the tile is passed empty."""
        return self

    def with_leading_axis(self, count: int) -> Self:
        return replace(self, axis=self.axis + 1)

    def compute(self, context: Context, inputs: Sequence[np.ndarray], result: TensorType) -> np.ndarray:
        return np.concatenate(inputs, self.axis)
