"""The registry of MIL lowerings. Each one's signature has MIL's argument names, and says how to read them."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from npu_sim.formats.kit.expression import Expr
from npu_sim.formats.kit.registry import Registry, Trait, refuse
from npu_sim.ir import DType, require

Ints = tuple[int, ...]
Value: TypeAlias = Expr | str | tuple["Value", ...]
Result = Expr | np.ndarray


LOWERINGS: Registry[str, Result | Sequence[Result]] = Registry(
    handled_by_reader={"const", "read_state", "write_state", "coreml_update_state", "while_loop", "cond"}
)
lowers = LOWERINGS.register


def call_lowering(kind: str, given: Mapping[str, Value]) -> list[Result]:
    """The caller rounds each result to the type that the program declares."""
    parameters = inspect.signature(LOWERINGS[kind]).parameters
    for name in given.keys() - parameters.keys():
        refuse(f"the argument '{name}' is not supported")
    for name, parameter in parameters.items():
        require(
            name in given or parameter.default is not parameter.empty, f"the argument '{name}' is missing"
        )
    arguments = {name: _READERS[parameters[name].annotation](value, name) for name, value in given.items()}
    if not LOWERINGS.has_trait(kind, Trait.KEEPS_TYPES):
        arguments |= _promoted(arguments, in_fp32=LOWERINGS.has_trait(kind, Trait.IN_FP32))
    results = LOWERINGS[kind](**arguments)
    return [results] if isinstance(results, Result) else list(results)


def _promoted(arguments: Mapping[str, Any], *, in_fp32: bool) -> dict[str, Expr]:
    """Integers become int32. Floats become fp32 if any of them is, or if the lowering asks for it."""
    operands = {name: value for name, value in arguments.items() if isinstance(value, Expr)}
    in_fp32 = in_fp32 or any(x.dtype is DType.FP32 for x in operands.values())
    return {
        name: x.cast(DType.FP32 if x.dtype.is_float else DType.INT32)
        for name, x in operands.items()
        if x.dtype.is_integer or (x.dtype.is_float and in_fp32)
    }


def tensor(value: Value, role: str) -> Expr:
    require(isinstance(value, Expr), f"'{role}' must be a tensor")
    assert isinstance(value, Expr)
    return value


def tensors(value: Value, role: str) -> list[Expr]:
    return [tensor(item, role) for item in (value if isinstance(value, tuple) else [value])]


def known(value: Value, role: str) -> np.ndarray:
    return tensor(value, role).known(f"'{role}'")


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
_READERS[inspect.Parameter.empty] = tensor  # A lambda has no annotations, and takes only tensors.
