"""`Expr`, a tensor of a graph under construction, with which a recipe reads as its formula."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from npu_sim import limits
from npu_sim.formats.kit.quantized_type import scale_of, zero_point
from npu_sim.formats.kit.registry import refuse
from npu_sim.ir import (
    Context,
    DType,
    GraphBuilder,
    Layer,
    Primitive,
    Quantization,
    Shape,
    Tensor,
    TensorType,
    ops,
    require,
)
from npu_sim.ir.passes.folding import is_worth_folding

Operand: TypeAlias = "Expr | float"


@dataclass(frozen=True)
class Expr:
    """Operands broadcast as NumPy's do, axes may count from the end, and constants fold.

    A method that would change nothing adds no node. One that only moves elements keeps their quantisation.
    """

    builder: GraphBuilder
    tensor: Tensor

    @property
    def type(self) -> TensorType:
        return self.tensor.type

    @property
    def shape(self) -> Shape:
        return self.tensor.shape

    @property
    def rank(self) -> int:
        return self.type.rank

    @property
    def size(self) -> int:
        return self.type.size

    @property
    def dtype(self) -> DType:
        return self.tensor.dtype

    @property
    def data(self) -> np.ndarray | None:
        return self.tensor.data

    @property
    def quantization(self) -> Quantization | None:
        return self.tensor.quantization

    @property
    def scale(self) -> float:
        return scale_of(self.tensor)

    @property
    def zero_point(self) -> int:
        return zero_point(self.tensor)

    def known(self, role: str) -> np.ndarray:
        """The values of an operand that must be a constant."""
        if self.data is None:
            refuse(f"{role} must be known when the model is loaded, but depends on its inputs")
        return self.data

    def axis(self, axis: int, added: int = 0) -> int:
        """The non-negative index of `axis`, in a shape that has `added` more axes than this one."""
        rank = self.rank + added
        require(-rank <= axis < rank, f"axis {axis} is outside shape {list(self.shape)}")
        return int(axis) % rank

    def shape_with(self, axis: int, *extents: int) -> Shape:
        """The shape with `extents` in the place of one axis."""
        axis = self.axis(axis)
        return (*self.shape[:axis], *extents, *self.shape[axis + 1 :])

    def annotate(self, quantization: Quantization | None) -> "Expr":
        """Set the quantisation parameters in place. The caller must be the one that made this tensor."""
        self.tensor.quantization = quantization
        return self

    def constant(self, data: ArrayLike, dtype: DType | None = None) -> "Expr":
        """A constant of this expression's type, unless another is given."""
        with np.errstate(over="ignore"):
            return Expr(self.builder, self.builder.constant(data, dtype or self.dtype))

    def emit(self, operator: Primitive, *others: "Expr", quantization: Quantization | None = None) -> "Expr":
        """Add exactly one node, with this as its first input. Nothing is broadcast or folded."""
        inputs = (operand.tensor for operand in (self, *others))
        return Expr(self.builder, self.builder.add(operator, *inputs, quantization=quantization))

    def apply(self, operator: Primitive, *others: "Expr", quantization: Quantization | None = None) -> "Expr":
        """As `emit`, but the result is computed now if every input is a constant."""
        values = [operand.data for operand in (self, *others) if operand.data is not None]
        if len(values) > len(others):
            types = [operand.type for operand in (self, *others)]
            (result,) = operator.output_types(types)
            if is_worth_folding(operator, types, result):
                context = Context()
                context.layer = Layer(0, self.tensor.name, operator.name)
                with np.errstate(all="ignore"):
                    (folded,) = operator.execute(context, values, [result])
                return self.constant(folded, result.dtype).annotate(quantization)
        return self.emit(operator, *others, quantization=quantization)

    def rearrange(self, operator: Primitive, *others: "Expr") -> "Expr":
        """Apply an operator that only moves or selects elements, so that the quantisation is kept."""
        return self.apply(operator, *others, quantization=self.quantization)

    def map(self, operator: Primitive, *others: Operand) -> "Expr":
        """An elementwise operator, with this as its first input."""
        return elementwise(operator, self, *others)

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

    def __lshift__(self, bits: Operand) -> "Expr":
        return self.map(ops.LogicalLeftShift(), bits)

    def __rshift__(self, bits: Operand) -> "Expr":
        return self.map(ops.ArithmeticRightShift(), bits)

    def __gt__(self, other: Operand) -> "Expr":
        return self.map(ops.Greater(), other)

    def __ge__(self, other: Operand) -> "Expr":
        return self.map(ops.GreaterEqual(), other)

    def __lt__(self, other: Operand) -> "Expr":
        return elementwise(ops.Greater(), other, self)

    def high_mul(self, other: Operand) -> "Expr":
        """The int32 product shifted right by 31 with rounding: gemmlowp's rounding doubling high multiply."""
        return self.map(ops.Mul(31), other)

    def maximum(self, other: Operand) -> "Expr":
        return self.map(ops.Maximum(), other)

    def minimum(self, other: Operand) -> "Expr":
        return self.map(ops.Minimum(), other)

    def where(self, condition: "Expr", otherwise: Operand) -> "Expr":
        """This where `condition` holds."""
        return condition.map(ops.Select(), self, otherwise)

    def clamp(self, low: float = -math.inf, high: float = math.inf) -> "Expr":
        """Works on any type. The limits may be infinite, or beyond the type's range."""
        least, greatest = (-np.inf, np.inf) if self.dtype.is_float else self.dtype.range
        low, high = min(max(low, least), greatest), max(min(high, greatest), least)
        if (low, high) == (least, greatest):
            return self
        if self.dtype in ops.Clamp.tosa_types:
            limited = ops.Clamp(low, high) if self.dtype.is_float else ops.Clamp(int(low), int(high))
            return self.apply(limited, quantization=self.quantization)
        raised = self if low == least else self.maximum(low)
        return raised if high == greatest else raised.minimum(high)

    def cast(self, dtype: DType) -> "Expr":
        return self if self.dtype is dtype else self.apply(ops.Cast(dtype))

    def reshape(self, *shape: int) -> "Expr":
        """One extent may be -1."""
        extents = [int(extent) for extent in shape]
        if extents.count(-1) == 1 and min(extents) == -1 and 0 not in extents:
            extents[extents.index(-1)] = self.size // -math.prod(extents)
        return self if tuple(extents) == self.shape else self.rearrange(ops.Reshape(tuple(extents)))

    def to_rank(self, rank: int) -> "Expr":
        """Add leading axes of extent 1."""
        return self.reshape(*(1,) * (rank - self.rank), *self.shape)

    def transpose(self, *perm: int) -> "Expr":
        """This is a TRANSPOSE even if only axes of extent 1 move, so that the layout pass can cancel it."""
        if perm == tuple(range(self.rank)):
            return self
        return self.rearrange(ops.Transpose(tuple(map(self.axis, perm))))

    def move_axis(self, source: int, destination: int) -> "Expr":
        perm = [axis for axis in range(self.rank) if axis != self.axis(source)]
        perm.insert(self.axis(destination), self.axis(source))
        return self.transpose(*perm)

    def crop(self, start: Sequence[int], size: Sequence[int]) -> "Expr":
        if tuple(size) == self.shape and not any(start):
            return self
        return self.rearrange(ops.Slice(tuple(map(int, start)), tuple(map(int, size))))

    def narrow(self, axis: int, start: int, size: int) -> "Expr":
        """Crop one axis."""
        starts = [0] * self.rank
        starts[self.axis(axis)] = start
        return self.crop(starts, self.shape_with(axis, size))

    def split(self, axis: int, sizes: Sequence[int]) -> list["Expr"]:
        extent = self.shape[self.axis(axis)]
        require(sum(sizes) == extent, f"the parts {list(sizes)} must add up to {extent}")
        limits.check_unrolling("the parts of a split", len(sizes))
        return [
            self.narrow(axis, start, size) if size else self.constant(np.zeros(self.shape_with(axis, 0)))
            for start, size in zip(itertools.accumulate(sizes, initial=0), sizes, strict=False)
        ]

    def chunks(self, axis: int, count: int) -> list["Expr"]:
        limits.check_unrolling("the parts of a split", count)
        return self.split(axis, [self.shape[self.axis(axis)] // count] * count)

    def pad_all(self, padding: Sequence[int], value: float = 0) -> "Expr":
        """`padding` is before and after, for each axis in turn."""
        return self.rearrange(ops.Pad(tuple(map(int, padding)), value)) if any(padding) else self

    def pad(self, axis: int, before: int, after: int, value: float = 0) -> "Expr":
        padding, axis = [0, 0] * self.rank, self.axis(axis)
        padding[2 * axis : 2 * axis + 2] = before, after
        return self.pad_all(padding, value)

    def reduce(self, reduction: Callable[[int], ops.Reduction], axes: Iterable[int]) -> "Expr":
        """The axes stay, with an extent of 1."""
        result = self
        for axis in sorted(set(map(self.axis, axes))):
            if self.shape[axis] > 1:
                result = result.apply(reduction(axis), quantization=self.quantization)
        return result

    def mean(self, axes: Iterable[int]) -> "Expr":
        """The axes stay, with an extent of 1. The mean of integers is truncated towards zero."""
        total = self.reduce(ops.ReduceSum, axes)
        if not self.dtype.is_float:
            return total / (self.size // total.size)
        return total if total is self else total * (total.size / self.size)


def same_rank(*operands: Expr) -> list[Expr]:
    rank = max(operand.rank for operand in operands)
    return [operand.to_rank(rank) for operand in operands]


def elementwise(operator: Primitive, *operands: Operand) -> Expr:
    """Operands broadcast as in NumPy. A plain number takes the type of the last `Expr` among them."""
    last = [operand for operand in operands if isinstance(operand, Expr)][-1]
    first, *others = same_rank(
        *(item if isinstance(item, Expr) else last.constant(item) for item in operands)
    )
    return first.apply(operator, *others)


def select(condition: Expr, chosen: Operand, otherwise: Operand) -> Expr:
    return elementwise(ops.Select(), condition, chosen, otherwise)


def concatenate(parts: Sequence[Expr], axis: int) -> Expr:
    require(parts, "needs at least one input")
    axis = parts[0].axis(axis)
    first, *others = [part for part in parts if part.size] or parts[:1]
    return first.rearrange(ops.Concat(axis), *others) if others else first
