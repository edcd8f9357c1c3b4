"""A tensor under construction, so that a long recipe reads as its formula: `x * x.map(ops.Sigmoid())`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from npu_sim import limits
from npu_sim.formats.kit import emit, floats, movement
from npu_sim.ir import DType, GraphBuilder, Primitive, Shape, Tensor, ops

Operand: TypeAlias = "Expr | float"


@dataclass(frozen=True)
class Expr:
    """Operands broadcast as NumPy's do, axes may count from the end, and constants fold."""

    builder: GraphBuilder
    tensor: Tensor

    @property
    def shape(self) -> Shape:
        return self.tensor.shape

    @property
    def rank(self) -> int:
        return self.tensor.type.rank

    @property
    def size(self) -> int:
        return self.tensor.type.size

    @property
    def dtype(self) -> DType:
        return self.tensor.dtype

    @property
    def data(self) -> np.ndarray | None:
        return self.tensor.data

    def axis(self, axis: int) -> int:
        return emit.axis_of(self.tensor, axis)

    def wrap(self, tensor: Tensor) -> "Expr":
        return Expr(self.builder, tensor)

    def constant(self, data: ArrayLike, dtype: DType | None = None) -> "Expr":
        """A constant of this expression's type, unless another is given."""
        with np.errstate(over="ignore"):
            return self.wrap(self.builder.constant(data, dtype or self.dtype))

    def then(self, recipe: Callable[..., Tensor], *arguments: Any, **options: Any) -> "Expr":
        """Any recipe that takes a builder and a tensor first."""
        plain = (argument.tensor if isinstance(argument, Expr) else argument for argument in arguments)
        return self.wrap(recipe(self.builder, self.tensor, *plain, **options))

    def map(self, operator: Primitive, *others: Operand) -> "Expr":
        """An elementwise operator, with this as its first input."""
        operands = (other.tensor if isinstance(other, Expr) else other for other in others)
        return self.wrap(emit.elementwise(self.builder, operator, self.tensor, *operands))

    def __add__(self, other: Operand) -> "Expr":
        return self.map(ops.Add(), other)

    def __sub__(self, other: Operand) -> "Expr":
        return self.map(ops.Sub(), other)

    def __rsub__(self, other: float) -> "Expr":
        return self.constant(other) - self

    def __mul__(self, other: Operand) -> "Expr":
        return self.map(ops.Mul(), other)

    def __truediv__(self, other: Operand) -> "Expr":
        """Integers are truncated towards zero."""
        return self.map(ops.Divide() if self.dtype.is_float else ops.IntDiv(), other)

    def __neg__(self) -> "Expr":
        return 0 - self if self.dtype is DType.INT64 else self.map(ops.Negate())

    def __gt__(self, other: Operand) -> "Expr":
        return self.map(ops.Greater(), other)

    def __lt__(self, other: Operand) -> "Expr":
        return (other if isinstance(other, Expr) else self.constant(other)) > self

    def where(self, condition: "Expr", otherwise: Operand) -> "Expr":
        """This where `condition` holds."""
        return condition.map(ops.Select(), self, otherwise)

    def clamp(self, low: float = -math.inf, high: float = math.inf) -> "Expr":
        return self.then(emit.clamp, low, high)

    def cast(self, dtype: DType) -> "Expr":
        return self.then(emit.cast, dtype)

    def reshape(self, *shape: int) -> "Expr":
        """One extent may be -1."""
        return self.then(emit.reshape, shape)

    def shape_with(self, axis: int, *extents: int) -> Shape:
        """The shape with `extents` in the place of one axis."""
        axis = self.axis(axis)
        return (*self.shape[:axis], *extents, *self.shape[axis + 1 :])

    def transpose(self, *perm: int) -> "Expr":
        """Always a TRANSPOSE, even of extents of 1, so that the layout pass can cancel it."""
        if perm == tuple(range(self.rank)):
            return self
        operator, meaning = ops.Transpose(tuple(map(self.axis, perm))), self.tensor.quantization
        return self.wrap(emit.apply(self.builder, operator, self.tensor, quantization=meaning))

    def move_axis(self, source: int, destination: int) -> "Expr":
        perm = [axis for axis in range(self.rank) if axis != self.axis(source)]
        perm.insert(self.axis(destination), self.axis(source))
        return self.transpose(*perm)

    def narrow(self, axis: int, start: int, size: int) -> "Expr":
        return self.then(movement.crop_axis, axis, start, size)

    def split(self, axis: int, sizes: Sequence[int]) -> list["Expr"]:
        parts = map(
            self.wrap, movement.split(self.builder, self.tensor, axis, [size for size in sizes if size])
        )
        return [next(parts) if size else self.constant(np.zeros(self.shape_with(axis, 0))) for size in sizes]

    def chunks(self, axis: int, count: int) -> list["Expr"]:
        limits.check_unrolling("the parts of a split", count)
        return self.split(axis, [self.shape[self.axis(axis)] // count] * count)

    def pad(self, axis: int, before: int, after: int, value: float = 0) -> "Expr":
        padding, axis = [0, 0] * self.rank, self.axis(axis)
        padding[2 * axis : 2 * axis + 2] = before, after
        return self.then(movement.pad, padding, value)

    def reduce(self, reduction: type[ops.Reduction], axes: Sequence[int]) -> "Expr":
        """The axes stay, with an extent of 1."""
        return self.wrap(emit.reduce(self.builder, reduction(0), self.tensor, axes))

    def mean(self, axes: Sequence[int]) -> "Expr":
        return self.then(floats.mean, axes)


def concatenate(parts: Sequence[Expr], axis: int) -> Expr:
    return parts[0].wrap(movement.concat(parts[0].builder, [part.tensor for part in parts], axis))
