"""The table of lowering rules. A rule's signature has MIL's argument names, and says how to read each."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, TypeAlias, TypeVar

import numpy as np

from npu_sim.formats.kit.expression import Expr
from npu_sim.formats.refusals import refuse
from npu_sim.ir import DType, require

Ints = tuple[int, ...]
Value: TypeAlias = Expr | str | tuple["Value", ...]
Result = Expr | np.ndarray
Lowering = Callable[..., Result | Sequence[Result]]
_Lowering = TypeVar("_Lowering", bound=Lowering)


class Operands(Enum):
    """The type that a rule works in. The reader rounds its result to the type that the program declares."""

    AS_GIVEN = "their own"
    COMMON = "fp32 if the floats differ, and int32 for narrow integers"
    WIDE = "fp32, since the rule has several steps and only its result may be rounded to fp16"


@dataclass(frozen=True)
class Rule:
    lowering: Lowering
    operands: Operands

    def apply(self, given: Mapping[str, Value]) -> list[Result]:
        parameters = inspect.signature(self.lowering).parameters
        for name in given.keys() - parameters.keys():
            refuse(f"the argument '{name}' is not supported")
        for name, parameter in parameters.items():
            require(
                name in given or parameter.default is not parameter.empty, f"the argument '{name}' is missing"
            )
        arguments = {
            name: _READERS[parameters[name].annotation](value, name) for name, value in given.items()
        }
        results = self.lowering(**self._promoted(arguments))
        return [results] if isinstance(results, Result) else list(results)

    def _promoted(self, arguments: dict[str, Any]) -> dict[str, Any]:
        if self.operands is Operands.AS_GIVEN:
            return arguments
        tensors = {name: value for name, value in arguments.items() if isinstance(value, Expr)}
        is_wide = self.operands is Operands.WIDE or any(x.dtype is DType.FP32 for x in tensors.values())
        for name, x in tensors.items():
            if x.dtype.is_integer or (x.dtype.is_float and is_wide):
                arguments[name] = x.cast(DType.FP32 if x.dtype.is_float else DType.INT32)
        return arguments


RULES: dict[str, Rule] = {}


def lowers(*kinds: str, operands: Operands = Operands.COMMON) -> Callable[[_Lowering], _Lowering]:
    def register(lowering: _Lowering) -> _Lowering:
        RULES.update(dict.fromkeys(kinds, Rule(lowering, operands)))
        return lowering

    return register


def tensor(value: Value, role: str) -> Expr:
    require(isinstance(value, Expr), f"'{role}' must be a tensor")
    assert isinstance(value, Expr)
    return value


def tensors(value: Value, role: str) -> list[Expr]:
    return [tensor(item, role) for item in (value if isinstance(value, tuple) else [value])]


def known(value: Value, role: str) -> np.ndarray:
    data = tensor(value, role).data
    if data is None:
        refuse(f"'{role}' must be known when the model is loaded, but depends on its inputs")
    return data


def _text(value: Value, role: str) -> str:
    require(isinstance(value, str), f"'{role}' must be a string")
    return str(value)


def _scalar(kind: type) -> Callable[[Value, str], Any]:
    return lambda value, role: kind(known(value, role).item())


_PLAIN_READERS: dict[Any, Callable[[Value, str], Any]] = {
    Expr: tensor,
    list[Expr]: tensors,
    np.ndarray: known,
    Ints: lambda value, role: tuple(map(int, known(value, role).ravel())),
    str: _text,
    object: lambda value, role: value,
    **{kind: _scalar(kind) for kind in (int, float, bool)},
}
_READERS = _PLAIN_READERS | {kind | None: reader for kind, reader in _PLAIN_READERS.items()}
