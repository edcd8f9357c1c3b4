"""Exact integer arithmetic that appends graph nodes. Each value's range decides the type that holds it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from npu_sim.fixedpoint.datapath import Datapath
from npu_sim.ir import DType, Layer, Node, Primitive, Shape, Tensor, TensorType, ops
from npu_sim.ir.passes.folding import constant_result
from npu_sim.kernels.rearrangement import Rearrange


class CannotLiftError(Exception):
    """The program has no graph with the same bits, so it keeps running through the emulated memories."""


def require_liftable(holds: object, obstacle: str) -> None:
    if not holds:
        raise CannotLiftError(obstacle)


def fits(dtype: DType, *values: int) -> bool:
    return dtype.range[0] <= min(values) and max(values) <= dtype.range[1]


@dataclass
class TermBuilder:
    datapath: Datapath
    layer: Layer
    """The layer of the nodes to come."""
    nodes: list[Node] = field(default_factory=list)

    def of(self, tensor: Tensor) -> "Term":
        if tensor.data is None or tensor.dtype.is_float or not tensor.type.size:
            return Term(self, tensor, *tensor.dtype.range)
        return Term(self, tensor, int(tensor.data.min()), int(tensor.data.max()))

    def constant(self, values: np.ndarray, dtype: DType) -> "Term":
        held = values.astype(dtype.numpy, copy=False)
        return self.of(Tensor("constant", TensorType(held.shape, dtype), held))

    def apply(
        self, operator: Primitive, inputs: Sequence["Term"], result: TensorType, bounds: Sequence[int] = ()
    ) -> "Term":
        """The operator on the inputs' tensors. Its result lies between the least and greatest of `bounds`."""
        tensor = Tensor(f"{self.layer.name}/{len(self.nodes)}", result)
        node = Node(operator, tuple(each.tensor for each in inputs), (tensor,), self.layer)
        if (value := constant_result(node, node.inputs)) is not None:
            return self.constant(value, result.dtype)
        self.nodes.append(node)
        low, high = result.dtype.range
        return Term(self, tensor, *(min(max(pick(bounds or (low, high)), low), high) for pick in (min, max)))

    def rearranged(self, sources: Sequence["Term"], choice: np.ndarray) -> "Term":
        """The sources have one type and no offset."""
        bounds = [bound for each in sources for bound in each.bounds]
        return self.apply(Rearrange(choice), sources, TensorType(choice.shape, sources[0].dtype), bounds)


@dataclass(frozen=True, eq=False)
class Term:
    """The integers `tensor + offset`, which lie from `low` to `high` unless a node reports a hazard.

    The offset is added only when it must be, since zero points mostly cancel or go into a rescale.
    """

    builder: TermBuilder
    tensor: Tensor
    low: int
    high: int
    offset: int = 0

    @property
    def shape(self) -> Shape:
        return self.tensor.shape

    @property
    def dtype(self) -> DType:
        return self.tensor.dtype

    @property
    def bounds(self) -> tuple[int, int]:
        return self.low, self.high

    @property
    def magnitude(self) -> int:
        return max(-self.low, self.high)

    @property
    def stored(self) -> "Term":
        """The tensor alone."""
        return self - self.offset

    def __add__(self, other: "Term | int") -> "Term":
        other = _simplest(other)
        if isinstance(other, int):
            return replace(self, low=self.low + other, high=self.high + other, offset=self.offset + other)
        if isinstance(own := _simplest(self), int):
            return other + own
        return self.combined(ops.Add(), [other], (self.low + other.low, self.high + other.high))

    def __sub__(self, other: "Term | int") -> "Term":
        other = _simplest(other)
        if isinstance(other, int):
            return self + -other
        return self.combined(ops.Sub(), [other], (self.low - other.high, self.high - other.low))

    def __neg__(self) -> "Term":
        return self.like(0).combined(ops.Sub(), [self], (-self.high, -self.low))

    def __invert__(self) -> "Term":
        return -self - 1

    def __abs__(self) -> "Term":
        return self if self.low >= 0 else self.combined(ops.Abs(), [], (0, self.magnitude))

    def __mul__(self, other: "Term | int") -> "Term":
        other = self.like(other)
        if 1 in (_simplest(self), _simplest(other)):
            return self if _simplest(other) == 1 else other
        return self.combined(ops.Mul(), [other], [a * b for a in self.bounds for b in other.bounds])

    def __lshift__(self, counts: "Term | int") -> "Term":
        counts = _simplest(counts)
        if isinstance(counts, int):
            return self * (1 << counts)
        bounds = [a << b for a in self.bounds for b in counts.bounds]
        return self._shifted(ops.LogicalLeftShift(), counts, bounds)

    def __rshift__(self, counts: "Term | int") -> "Term":
        return self.shifted_right(counts, rounds=False)

    def __and__(self, other: "Term | int") -> "Term":
        other = self.like(other)
        if other.low >= 0:
            return self.combined(ops.BitwiseAnd(), [other], (0, other.high))
        return self.bitwise(ops.BitwiseAnd(), other)

    def bitwise(self, operator: Primitive, other: "Term") -> "Term":
        limit = 1 << max(bound if bound >= 0 else ~bound for bound in self.bounds + other.bounds).bit_length()
        return self.combined(operator, [other], (-limit, limit - 1))

    def shifted_right(self, counts: "Term | int", *, rounds: bool) -> "Term":
        """Rounding takes ties up."""
        counts = self.like(counts)
        if counts.high == 0:
            return self
        bounds = [(a + (rounds << b >> 1)) >> b for a in self.bounds for b in counts.bounds]
        return self._shifted(ops.ArithmeticRightShift(round=rounds), counts, bounds)

    def compared(self, operator: ops.Comparison, other: "Term | int") -> "Term":
        operands = self._in_one_type([self, self.like(other)], ())
        return self.builder.apply(operator, operands, _broadcast(operands, DType.BOOL))

    def select(self, chosen: "Term | int", otherwise: "Term | int") -> "Term":
        """This term is the condition."""
        sides = self._in_one_type([self.like(chosen), self.like(otherwise)], ())
        result = _broadcast([self, *sides], sides[0].dtype)
        return self.builder.apply(ops.Select(), [self, *sides], result, sides[0].bounds + sides[1].bounds)

    def by_sign(self, otherwise: "Term | int", negative: "Term | int") -> "Term":
        if self.low >= 0 or self.high < 0:
            return self.like(otherwise if self.low >= 0 else negative)
        return self.compared(ops.GreaterEqual(), 0).select(otherwise, negative)

    def combined(self, operator: Primitive, others: Sequence["Term"], bounds: Sequence[int]) -> "Term":
        """An elementwise operator, in a type that holds its operands and `bounds`."""
        operands = self._in_one_type([self, *others], bounds)
        return self.builder.apply(operator, operands, _broadcast(operands, operands[0].dtype), bounds)

    def clamped(self, low: int, high: int) -> "Term":
        if low <= self.low and self.high <= high:
            return self
        is_ready = not self.offset and fits(self.dtype, low, high)
        held = self if is_ready else self.widened(low, high)
        bounds = [min(max(bound, low), high) for bound in self.bounds]
        return self.builder.apply(ops.Clamp(low, high), [held], held.tensor.type, bounds)

    def saturated(self, dtype: DType) -> "Term":
        """Held in `dtype`, with no offset."""
        if self.dtype is dtype and not self.offset:
            return self
        if dtype.bits <= 32 and fits(DType.INT32, *self.bounds):
            unit = ops.Rescale(dtype=dtype, multiplier=(1,), shift=(0,), input_zp=-self.offset, scale32=False)
            return self.builder.apply(unit, [self], TensorType(self.shape, dtype), self.bounds)
        return self.clamped(*dtype.range).wrapped(dtype)

    def wrapped(self, dtype: DType) -> "Term":
        """The low bits, held in `dtype` with no offset."""
        held, is_float = self, self.dtype.is_float or dtype.is_float
        require_liftable(self.dtype is dtype or not is_float, "a stream computes on the bytes of a float")
        if self.offset and fits(DType.INT32, *self.bounds):
            held = self.saturated(dtype if dtype.bits <= 32 and fits(dtype, *self.bounds) else DType.INT32)
        elif self.offset:
            held = self.stored.combined(ops.Add(), [self.like(self.offset)], self.bounds)
        if held.dtype is dtype:
            return held
        bounds = self.bounds if fits(dtype, *self.bounds) else ()
        return self.builder.apply(ops.Cast(dtype), [held], TensorType(self.shape, dtype), bounds)

    def widened(self, *more: int) -> "Term":
        """Held in int32, or else int64, with no offset. The type also has room for `more`."""
        return self._in_one_type([self], more)[0]

    def reshaped(self, shape: Shape) -> "Term":
        return self if shape == self.shape else self.chosen_by(ops.Reshape(shape), shape)

    def broadcast(self, shape: Shape) -> "Term":
        return self if shape == self.shape else self.at(np.broadcast_to(self.numbers, shape))

    @property
    def numbers(self) -> np.ndarray:
        return np.arange(self.tensor.type.size, dtype=np.int32).reshape(self.shape)

    def at(self, numbers: np.ndarray) -> "Term":
        return self.chosen_by(Rearrange(numbers), numbers.shape)

    def chosen_by(self, operator: Primitive, shape: Shape) -> "Term":
        """An operator whose results are some of this term's elements, and that an offset does not affect."""
        stored = self.stored
        chosen = self.builder.apply(operator, [stored], TensorType(shape, self.dtype), stored.bounds)
        return chosen + self.offset

    def like(self, value: "Term | int") -> "Term":
        """An integer as a constant of this term's rank."""
        if isinstance(value, Term):
            return value
        require_liftable(fits(DType.INT64, value), "a value needs more than 64 bits")
        return self.builder.constant(np.full((1,) * len(self.shape), value), DType.INT64)

    def _shifted(self, operator: Primitive, counts: "Term", bounds: Sequence[int]) -> "Term":
        """A count must be less than the width of the type."""
        operands = self._in_one_type([self, counts], (*bounds, -(1 << counts.high)))
        return self.builder.apply(operator, operands, _broadcast(operands, operands[0].dtype), bounds)

    @staticmethod
    def _in_one_type(terms: Sequence["Term"], more: Sequence[int]) -> list["Term"]:
        values = [*more, *(bound for each in terms for bound in each.bounds)]
        require_liftable(fits(DType.INT64, *values), "a value needs more than 64 bits")
        return [each.wrapped(DType.INT32 if fits(DType.INT32, *values) else DType.INT64) for each in terms]


def _simplest(value: Term | int) -> Term | int:
    """A constant of one element as an integer."""
    is_scalar = isinstance(value, Term) and value.tensor.is_constant and value.tensor.type.size == 1
    return value.low if isinstance(value, Term) and is_scalar else value


def _broadcast(terms: Sequence[Term], dtype: DType) -> TensorType:
    return TensorType(np.broadcast_shapes(*(each.shape for each in terms)), dtype)
