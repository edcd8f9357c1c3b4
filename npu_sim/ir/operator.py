"""What every operator provides. The operators themselves are in `npu_sim.ir.ops`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from npu_sim.errors import ModelError
from npu_sim.ir.access import AccessPattern, Axes, AxisKind, Box
from npu_sim.ir.context import Context
from npu_sim.ir.tensor import Shape, TensorType
from npu_sim.ir.work import WorkClass


class RuleError(ModelError):
    """An operator's rule is broken. `graph.blaming` adds the layer to the message."""


def require(holds: object, rule: str) -> None:
    if not holds:
        raise RuleError(rule)


@dataclass(frozen=True)
class Operator(ABC):
    """An operation with its attributes. What TOSA calls a compile-time constant operand is a field."""

    name: ClassVar[str]

    @abstractmethod
    def output_types(self, inputs: Sequence[TensorType]) -> tuple[TensorType, ...]:
        """The shape rule. Raises RuleError for operands or attributes that have no meaning."""

    @abstractmethod
    def execute(
        self, context: Context, inputs: Sequence[np.ndarray], results: Sequence[TensorType]
    ) -> tuple[np.ndarray, ...]:
        """The reference arithmetic. It never changes `inputs`."""

    def check_tosa(self, inputs: Sequence[TensorType]) -> None:  # noqa: B027
        """Raise RuleError if this use has a meaning here, but is not legal TOSA 1.0."""


@dataclass(frozen=True)
class Primitive(Operator):
    """An operator with one result. The compiler knows it only by its `work` and its `access_pattern`."""

    arity: ClassVar[int | None] = 1
    """The number of inputs; None for any number."""

    @property
    @abstractmethod
    def work(self) -> WorkClass:
        """The class of work, which most operators set as a class attribute."""

    @abstractmethod
    def access_pattern(self, inputs: Sequence[Shape]) -> AccessPattern:
        """How each axis of inputs with these shapes is read."""

    @abstractmethod
    def infer(self, inputs: Sequence[TensorType]) -> TensorType: ...

    @abstractmethod
    def compute(self, context: Context, inputs: Sequence[np.ndarray], result: TensorType) -> np.ndarray: ...

    def for_tile(self, box: Box, source: Box, axes: Axes) -> Self:
        """The operator that computes `box` of the result from the box `source` of its first input.

        `axes` is that input's access pattern. A windowed or mapped axis has attributes, such as padding,
        that a tile changes, so an operator with one must override this.
        """
        if any(each.kind in (AxisKind.WINDOWED, AxisKind.MAPPED) for each in axes):
            raise NotImplementedError(f"{self.name} has a windowed or mapped axis, but no for_tile")
        return self

    def with_leading_axis(self, count: int) -> Self | None:
        """The operator for inputs with one more leading axis of `count`; None if its rank is fixed."""
        return None

    def output_types(self, inputs: Sequence[TensorType]) -> tuple[TensorType, ...]:
        require(self.arity in (None, len(inputs)), f"needs {self.arity} inputs, but has {len(inputs)}")
        return (self.infer(inputs),)

    def execute(
        self, context: Context, inputs: Sequence[np.ndarray], results: Sequence[TensorType]
    ) -> tuple[np.ndarray, ...]:
        with self.on_own_engine(context):
            return (np.asarray(self.compute(context, inputs, results[0])),)

    def on_own_engine(self, context: Context) -> AbstractContextManager[None]:
        """The engine depends on the operator alone, so neither fusion nor placement can change a bit."""
        if not context.datapath.engines:
            return nullcontext()
        return context.on_engine_of(self.name, self.work.engine)
