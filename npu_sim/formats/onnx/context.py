"""The registry of ONNX lowerings, and the context that each is called with."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from npu_sim.formats.kit.expression import Expr
from npu_sim.formats.kit.qdq.context import QdqContext
from npu_sim.formats.kit.registry import Registry, Trait, refuse
from npu_sim.ir import DType, GraphBuilder, require

LOWERINGS: Registry[str, Expr | Sequence[Expr]] = Registry(handled_by_reader={"If"})
"""A lowering takes the `NodeContext` and the inputs, None for one left out, then attributes by keyword."""
lowers = LOWERINGS.register

IntList = Expr | Sequence[int] | None
"""A list that newer opsets give as an input, and older ones as an attribute."""

# Constants of these types are only ever shapes, indices and Python's numbers.
_HELD_AS = {"float64": "float32", "uint32": "int64", "uint64": "int64"}


def held_type(dtype: np.dtype) -> DType:
    return DType.from_numpy(np.dtype(_HELD_AS.get(dtype.name, dtype)))


def integers(value: IntList, role: str) -> list[int]:
    return [int(item) for item in (value.known(role).ravel() if isinstance(value, Expr) else value or ())]


@dataclass(frozen=True, kw_only=True)
class NodeContext(QdqContext):
    builder: GraphBuilder
    opset: int
    kind: str = ""
    results: int = 1
    """How many outputs the node names."""

    @property
    def as_onnxruntime(self) -> bool:
        return self.arithmetic.name == "onnxruntime"

    def mlas_operands(self, *values: Expr) -> list[Expr]:
        """The codes behind `values` if onnxruntime's 8-bit kernel is to be followed; otherwise none."""
        operands = (
            self.operands(*values)
            if self.as_onnxruntime and self.target and self.target.dtype.bits == 8
            else []
        )
        return operands if all(codes.dtype is DType.INT8 for codes in operands) else []

    def constant(self, data: Any) -> Expr:
        values = np.asarray(data)
        with np.errstate(over="ignore"):
            return Expr(self.builder, self.builder.constant(values, held_type(values.dtype)))

    def lower(self, inputs: Sequence[Expr | None], attributes: dict[str, Any]) -> list[Expr]:
        """Lower the node. An elementwise function of one quantised tensor also becomes a lookup table."""
        LOWERINGS.require_supported(self.kind)
        lowering = LOWERINGS[self.kind]
        _check_arguments(inspect.signature(lowering), inputs, attributes)
        result = lowering(self, *inputs, **attributes)
        if not isinstance(result, Expr):
            return list(result)
        is_folded_clamp = self.kind in ("Relu", "Clip") and self.views.codes_of(result)
        if (
            LOWERINGS.has_trait(self.kind, Trait.ELEMENTWISE)
            and result.dtype.is_float
            and not is_folded_clamp
        ):
            return [
                self.tabulate(result, inputs, lambda context, samples: context.lower(samples, attributes)[0])
            ]
        return [result]


def _check_arguments(
    signature: inspect.Signature, inputs: Sequence[Expr | None], attributes: dict[str, Any]
) -> None:
    """A lowering's signature says which inputs are needed, and which attributes it understands."""
    _, *parameters = signature.parameters.values()
    if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters):
        for name in attributes.keys() - {parameter.name for parameter in parameters}:
            refuse(f"the attribute '{name}' is not supported")
    for position, parameter in enumerate(parameters):
        if parameter.default is parameter.empty and parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            given = parameter.name in attributes or (position < len(inputs) and inputs[position])
            require(given, f"input {position} ({parameter.name}) is missing")
        if parameter.default is parameter.empty and parameter.kind is parameter.KEYWORD_ONLY:
            require(parameter.name in attributes, f"the attribute '{parameter.name}' is missing")
