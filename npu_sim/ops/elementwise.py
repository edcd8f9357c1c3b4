"""The base classes of operators that work on each element alone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from npu_sim.ir import Context, TensorType
from npu_sim.ops import rules
from npu_sim.ops.sums import widen


@dataclass(frozen=True)
class Elementwise(rules.Typed):
    """The inputs have one rank and broadcast where an extent is 1."""

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        rules.require_same_type(inputs)
        return TensorType(rules.broadcast_shape(inputs), inputs[0].dtype)


@dataclass(frozen=True)
class Exact(Elementwise):
    """A function whose result always fits the operands' own type."""

    function: ClassVar[Callable[..., np.ndarray]]

    def compute(self, context: Context, inputs: Sequence[np.ndarray], result: TensorType) -> np.ndarray:
        return type(self).function(*inputs)


@dataclass(frozen=True)
class Widened(Elementwise):
    """A function that is computed in int64 or float64, then wrapped or rounded once."""

    function: ClassVar[Callable[..., np.ndarray]]

    def compute(self, context: Context, inputs: Sequence[np.ndarray], result: TensorType) -> np.ndarray:
        wide = np.asarray(type(self).function(*map(widen, inputs)))
        narrow = context.rounded if result.dtype.is_float else context.wrapped
        return narrow(wide, result.dtype)
