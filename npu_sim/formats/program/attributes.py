"""Operators, encodings and work as a name with attributes, which are the fields of their dataclasses."""

import base64
import dataclasses
import inspect
import math
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, TypeVar, get_type_hints

import numpy as np
from pydantic import Base64Bytes, TypeAdapter, ValidationError

from npu_sim.errors import ProgramError, UnsupportedError
from npu_sim.ethosu import arithmetic, tables
from npu_sim.ethosu.encodings import CommandLocation, ScaleRecords, WeightOrder
from npu_sim.formats.program.schema import Attributes, Extents, TypeName
from npu_sim.ir import DType, Graph, Operator, TensorType, ops
from npu_sim.ir.ops.custom import Custom
from npu_sim.ir.ops.float32_sum import Float32Sum
from npu_sim.machine.encodings import PackedRecords, PackedTable, PackedWeights
from npu_sim.machine.weight_layouts import SparseWeights, StripedWeights

Kind = TypeVar("Kind")

_GRAPH_OPERATORS = [
    each
    for each in vars(ops).values()
    if isinstance(each, type) and issubclass(each, Operator) and "name" in vars(each)
]
OPERATORS: dict[str, type] = {
    each.name: each for each in _GRAPH_OPERATORS if not inspect.isabstract(each)
} | {
    Custom.name: Custom,
    Float32Sum.name: Float32Sum,
    "ethos-u.SCALE": arithmetic.Scale,
    "ethos-u.UPSCALE": arithmetic.Upscale,
    "ethos-u.POOL": arithmetic.PoolStage,
    "ethos-u.PASS_SUMS": arithmetic.PassSums,
    "ethos-u.PRELOADED": arithmetic.Preloaded,
    "ethos-u.ELEMENTWISE": arithmetic.Combine,
    "ethos-u.SHIFT_RIGHT": arithmetic.ShiftRight,
    "ethos-u.LEAKY_RELU": arithmetic.LeakyRelu,
    "ethos-u.LOOKUP": tables.Lookup,
    "ethos-u.INTERPOLATION": tables.Interpolation,
    "ethos-u.TANH": tables.TanhTable,
    "ethos-u.SIGMOID": tables.SigmoidTable,
}
WEIGHT_ENCODINGS: dict[str, type] = {
    "packed": PackedWeights,
    "striped": StripedWeights,
    "sparse": SparseWeights,
    "ethos-u.weights": WeightOrder,
}
RECORD_ENCODINGS: dict[str, type] = {"records": PackedRecords, "ethos-u.records": ScaleRecords}
TABLE_ENCODINGS: dict[str, type] = {"table": PackedTable} | {
    name: kind for name, kind in OPERATORS.items() if hasattr(kind, "decode")
}
_NAMES = {
    kind: name
    for kinds in (OPERATORS, WEIGHT_ENCODINGS, RECORD_ENCODINGS, TABLE_ENCODINGS)
    for name, kind in kinds.items()
}
_STORED_AS: dict[Any, Any] = {
    DType: TypeName,
    # An integer bound of a clamp may be too large for a float.
    float: int | float,
    CommandLocation: tuple[str, int],
    tuple[TensorType, ...]: list[tuple[Extents, TypeName]],
}


def write_named(value: Any, write_graph: Callable[[Graph], Any]) -> Attributes:
    if type(value) not in _NAMES:
        raise UnsupportedError(f"a program file cannot hold {type(value).__name__}")
    return {"name": _NAMES[type(value)], **write_fields(value, write_graph)}


def write_fields(value: Any, write_graph: Callable[[Graph], Any]) -> Attributes:
    """Fields that have their default value are left out."""
    found = ((field, getattr(value, field.name)) for field in dataclasses.fields(value))
    return {field.name: _as_json(each, write_graph) for field, each in found if each != field.default}


def _as_json(value: Any, write_graph: Callable[[Graph], Any]) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, Graph):
        return write_graph(value)
    if isinstance(value, Operator):
        return write_named(value, write_graph)
    if isinstance(value, TensorType):
        return [list(value.shape), str(value.dtype)]
    if isinstance(value, CommandLocation):
        return [str(value.operator), value.offset]
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if dataclasses.is_dataclass(value):
        return write_fields(value, write_graph)
    if isinstance(value, tuple):
        return [_as_json(each, write_graph) for each in value]
    is_json = value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
    return value if is_json else str(value)


def read_named(attributes: Any, kinds: Mapping[str, type], read_graph: Callable[[Any], Graph]) -> Any:
    fields = dict(attributes) if isinstance(attributes, dict) else {}
    name = fields.pop("name", None)
    if not isinstance(name, str) or name not in kinds:
        choices = "an operator" if kinds is OPERATORS else f"one of {', '.join(kinds)}"
        raise ProgramError(f"the name {name!r} is not {choices}")
    return read_fields(kinds[name], fields, name, read_graph)


def read_fields(kind: type[Kind], given: Attributes, label: str, read_graph: Callable[[Any], Graph]) -> Kind:
    hints, required = _fields_of(kind)  # type: ignore[arg-type]
    if unknown := [name for name in given if name not in hints]:
        raise ProgramError(f"{label} has no field '{unknown[0]}', only: {', '.join(hints) or 'none'}")
    if missing := [name for name in required if name not in given]:
        raise ProgramError(f"{label} needs the field '{missing[0]}'")
    values = {}
    for name, value in given.items():
        try:
            values[name] = _from_json(hints[name], value, read_graph)
        except ValidationError as cause:
            raise ProgramError(f"{label}.{name}: {cause.errors()[0]['msg']}") from None
    return kind(**values)


def _from_json(hint: Any, value: Any, read_graph: Callable[[Any], Graph]) -> Any:
    if hint is Graph:
        return read_graph(value)
    if isinstance(hint, type) and issubclass(hint, Operator):
        kinds = {name: kind for name, kind in OPERATORS.items() if issubclass(kind, hint)}
        return read_named(value, kinds, read_graph)
    if hint is bytes:
        return _adapter(Base64Bytes).validate_python(value)
    read = _adapter(_STORED_AS.get(hint, hint)).validate_python(value)
    if hint == tuple[TensorType, ...]:
        return tuple(TensorType(*each) for each in read)
    return CommandLocation(*read) if hint is CommandLocation else read


@cache
def _fields_of(kind: type) -> tuple[dict[str, Any], list[str]]:
    hints, fields = get_type_hints(kind), dataclasses.fields(kind)
    required = [each.name for each in fields if each.default is each.default_factory is dataclasses.MISSING]
    return {each.name: hints[each.name] for each in fields}, required


@cache
def _adapter(hint: Any) -> TypeAdapter[Any]:
    return TypeAdapter(hint)
