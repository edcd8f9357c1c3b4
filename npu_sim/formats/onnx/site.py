"""The table of lowering rules, and what a rule may know and ask."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from npu_sim.fixedpoint.arithmetic import Arithmetic, Kind, Rule
from npu_sim.formats.kit.expression import Expr
from npu_sim.formats.onnx.codes import Codebook, Encoding
from npu_sim.formats.refusals import refuse
from npu_sim.ir import DType, GraphBuilder, require

Lowering = Callable[..., Expr | Sequence[Expr]]
"""Takes the `Site` and the node's inputs, None for one left out, then its attributes by keyword."""
_Lowering = TypeVar("_Lowering", bound=Lowering)

RULES: dict[str, Lowering] = {}
ELEMENTWISE: set[str] = set()
"""Operators whose chains on one quantised tensor become a table."""
ORDER_PRESERVING: set[str] = set()
"""Operators that give the same codes whether their data is quantised before them or after."""

# Constants of these types are only ever shapes, indices and Python's numbers.
_HELD_AS = {"float64": "float32", "uint32": "int64", "uint64": "int64"}


def lowers(*kinds: str, group: set[str] | None = None) -> Callable[[_Lowering], _Lowering]:
    def register(rule: _Lowering) -> _Lowering:
        RULES.update(dict.fromkeys(kinds, rule))
        if group is not None:
            group.update(kinds)
        return rule

    return register


def held_type(dtype: np.dtype) -> DType:
    return DType.from_numpy(np.dtype(_HELD_AS.get(dtype.name, dtype)))


def known(value: Expr, role: str) -> np.ndarray:
    if value.data is None:
        refuse(f"{role} must be known when the model is loaded, but depends on its inputs")
    return value.data


def integers(value: Expr | Sequence[int] | None, role: str) -> list[int]:
    """A list that newer opsets give as an input and older ones as an attribute."""
    return [int(item) for item in (known(value, role).ravel() if isinstance(value, Expr) else value or ())]


@dataclass(frozen=True)
class Site:
    builder: GraphBuilder
    book: Codebook
    arithmetic: Arithmetic
    opset: int
    kind: str
    results: int = 1
    """How many outputs the node names."""
    target: Encoding | None = None
    """The codes that the node's float result is bound to become, so that it may be computed in them."""

    @property
    def as_onnxruntime(self) -> bool:
        return self.arithmetic.name == "onnxruntime"

    def rule(self, kind: Kind, data: Expr) -> Rule:
        return self.arithmetic.rule(kind, data.dtype.bits)

    def constant(self, data: Any) -> Expr:
        values = np.asarray(data)
        with np.errstate(over="ignore"):
            return Expr(self.builder, self.builder.constant(values, held_type(values.dtype)))

    def operands(self, *values: Expr) -> list[Expr]:
        """The codes behind `values` if all have some and the result is to be quantised; otherwise none."""
        found = [codes for value in values if (codes := self.book.codes_of(value))]
        return found if self.target and len(found) == len(values) else []

    def lower(self, inputs: Sequence[Expr | None], attributes: dict[str, Any]) -> list[Expr]:
        if self.kind not in RULES:
            refuse("this operator is not supported")
        rule = RULES[self.kind]
        _check_arguments(inspect.signature(rule), inputs, attributes)
        results = rule(self, *inputs, **attributes)
        return [results] if isinstance(results, Expr) else list(results)


def _check_arguments(
    signature: inspect.Signature, inputs: Sequence[Expr | None], attributes: dict[str, Any]
) -> None:
    """A rule's signature says which inputs are needed, and which attributes it understands."""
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
