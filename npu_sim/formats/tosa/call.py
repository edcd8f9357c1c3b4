"""One operator of a TOSA file as its reader sees it: attributes, resolved operands and declared results."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from npu_sim.errors import UnpredictableError, UnsupportedError
from npu_sim.formats.tosa.document import Version
from npu_sim.formats.tosa.fields import Record
from npu_sim.ir import DType, GraphBuilder, Layer, Operator, Tensor, TensorType, require


@dataclass(frozen=True)
class TosaCall:
    builder: GraphBuilder
    layer: Layer
    version: Version | None
    attributes: Record
    inputs: Sequence[Tensor]
    names: Sequence[str]
    """The results' names."""
    declared: Sequence[TensorType]
    """The results' types as the file gives them. An extent of -1 is left open."""
    constant_of: Callable[[Tensor], np.ndarray | None]

    @property
    def dtype(self) -> DType:
        return self.inputs[0].dtype

    def __getitem__(self, attribute: str) -> Any:
        return self.attributes[attribute]

    def expect_inputs(self, count: int) -> None:
        require(len(self.inputs) == count, f"needs {count} inputs, but has {len(self.inputs)}")

    def values(self, position: int, role: str, dtype: DType) -> tuple[Any, ...]:
        """An operand that TOSA calls a compile-time constant, of rank 1."""
        operand = self.inputs[position]
        require(operand.dtype is dtype, f"the type of {role} must be {dtype}, not {operand.dtype}")
        require(operand.type.rank == 1, f"{role} must have rank 1, not shape {list(operand.shape)}")
        data = self.constant_of(operand)
        if data is None:
            raise UnsupportedError(
                f"{self.layer}: {role} must be a constant, but '{operand.name}' is not; "
                "the EXT-DYNAMIC extension is not supported"
            )
        return tuple(data.tolist())

    def value(self, position: int, role: str, dtype: DType) -> Any:
        values = self.values(position, role, dtype)
        require(len(values) == 1, f"{role} must have one value, not {len(values)}")
        return values[0]

    def shape(self, position: int, role: str) -> tuple[int, ...]:
        """A shape operand. No tensor of a file is int64, so that type marks shape values."""
        name = self.inputs[position].name
        require(
            self.inputs[position].dtype is DType.INT64, f"{role} must be a shape, but '{name}' is a tensor"
        )
        return self.values(position, role, DType.INT64)

    def choice(self, attribute: str, choices: dict[str, Any]) -> Any:
        value = self[attribute]
        require(value in choices, f"{attribute} must be one of {', '.join(choices)}, not {value}")
        return choices[value]

    def require_predictable(self, values: Sequence[int], low: int, high: int, what: str) -> None:
        """Check a REQUIRE rule on constants. If it is broken, it is broken for every input."""
        for value in (min(values, default=low), max(values, default=low)):
            if not low <= value <= high:
                raise UnpredictableError(
                    f"{self.layer}: the result is unpredictable: "
                    f"{what} must be from {low} to {high}, but found {value}"
                )

    def step(self, operator: Operator, *inputs: Tensor) -> Tensor:
        """Add an intermediate node."""
        return self.builder.add_node(operator, inputs)[0]

    def finish(self, operator: Operator, inputs: Sequence[Tensor], checked: bool = True) -> Sequence[Tensor]:
        """Add the node that gives the results. Unless it is `checked`, it need not be legal in 1.0."""
        results = self.builder.add_node(operator, inputs, self.names)
        if checked:
            operator.check_tosa([tensor.type for tensor in inputs])
        return results
