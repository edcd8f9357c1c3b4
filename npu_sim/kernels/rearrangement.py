"""The most general data movement, for graphs that are made only to run on the kernels."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from npu_sim.ir import Context, Shape, TensorType, WorkClass, access
from npu_sim.ir.access import AccessPattern
from npu_sim.ir.ops import Movement


@dataclass(frozen=True)
class Rearrange(Movement):
    """Any fixed choice among the elements of its inputs, which are numbered through in row-major order."""

    name = "REARRANGE"
    work = WorkClass.REORDER
    arity = None

    choice: np.ndarray = field(repr=False)
    """The number of each element of the result."""
    leading: Shape = ()
    """The extents of leading axes, which the inputs and the result share."""

    __eq__, __hash__ = object.__eq__, object.__hash__

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        return TensorType((*self.leading, *self.choice.shape), inputs[0].dtype)

    def access_pattern(self, inputs: Sequence[Shape]) -> AccessPattern:
        return [tuple(map(access.whole, shape)) for shape in inputs]

    def with_leading_axis(self, count: int) -> Self:
        return replace(self, leading=(count, *self.leading))

    def compute(self, context: Context, inputs: Sequence[np.ndarray], result: TensorType) -> np.ndarray:
        rows = [values.reshape(*self.leading, -1) for values in inputs]
        return np.concatenate(rows, axis=-1).take(self.choice, axis=-1)
