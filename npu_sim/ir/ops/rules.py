"""Checks that several operator families share."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import ClassVar

from npu_sim.ir import DType, Primitive, Shape, TensorType, require

FLOATS = (DType.FP16, DType.FP32)
NARROW_INTEGERS = (DType.INT8, DType.INT16)
INTEGERS = (*NARROW_INTEGERS, DType.INT32)
ALL_TYPES = tuple(DType)


@dataclass(frozen=True)
class Typed(Primitive):
    """An operator that lists the element types which its data may have."""

    tosa_types: ClassVar[tuple[DType, ...]]
    extra_types: ClassVar[tuple[DType, ...]] = ()
    """Types that other formats need and TOSA 1.0 does not allow."""
    data_operand: ClassVar[int] = 0

    def output_types(self, inputs: Sequence[TensorType]) -> tuple[TensorType, ...]:
        if len(inputs) > self.data_operand:
            require_type(inputs[self.data_operand], (*self.tosa_types, *self.extra_types))
        return super().output_types(inputs)

    def check_tosa(self, inputs: Sequence[TensorType]) -> None:
        require(self.tosa_types, "is not an operator of TOSA 1.0")
        require_type(inputs[self.data_operand], self.tosa_types)

    def products(self, inputs: Sequence[TensorType], result: TensorType) -> int:
        """A bound on the terms of all results, for operators that can have far more terms than elements."""
        return 0


def require_type(operand: TensorType, allowed: Collection[DType], role: str = "input") -> None:
    if operand.dtype not in allowed:
        names = ", ".join(map(str, dict.fromkeys(allowed)))
        require(False, f"the {role} type must be one of {names}, not {operand.dtype}")


def require_same_type(operands: Sequence[TensorType]) -> None:
    dtypes = [operand.dtype for operand in operands]
    require(len(set(dtypes)) == 1, f"the inputs must have one type, not {dtypes}")


def require_rank(operand: TensorType, rank: int, role: str = "input") -> None:
    require(operand.rank == rank, f"the {role} must have rank {rank}, not shape {list(operand.shape)}")


def require_axis(operand: TensorType, axis: int) -> None:
    require(0 <= axis < operand.rank, f"axis {axis} is outside shape {list(operand.shape)}")


def require_values(name: str, values: Sequence[int], count: int, least: int | None = None) -> None:
    require(len(values) == count, f"{name} must have {count} values, not {list(values)}")
    if least is not None:
        require(min(values, default=least) >= least, f"{name} must be at least {least}, not {list(values)}")


def require_tosa_zero_point(name: str, zero_point: int, dtype: DType) -> None:
    require(dtype is DType.INT8 or zero_point == 0, f"{name} must be 0 for {dtype}, not {zero_point}")
    require(-128 <= zero_point <= 127, f"{name} must fit int8, not {zero_point}")


def broadcast_shape(operands: Sequence[TensorType]) -> Shape:
    shapes = [list(operand.shape) for operand in operands]
    require(len({len(shape) for shape in shapes}) == 1, f"the inputs must have one rank, not shapes {shapes}")
    extents = [set(column) - {1} or {1} for column in zip(*shapes, strict=True)]
    require(all(len(choices) == 1 for choices in extents), f"shapes {shapes} do not broadcast")
    return tuple(choices.pop() for choices in extents)
