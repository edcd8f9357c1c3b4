"""Decodes a .pte into methods: their values, instructions, delegates and constants."""

import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple, TypeVar

import numpy as np

from npu_sim import limits
from npu_sim.errors import InputError, ModelError, UnsupportedError
from npu_sim.formats.executorch import schema
from npu_sim.formats.kit.registry import refuse
from npu_sim.formats.tosa.fields import Buffer, FormatError, Record
from npu_sim.ir import DType, RuleError, Shape, TensorType, require

_POINTER_BYTES, _VALUE_BYTES, _TENSOR_BYTES, _DELEGATE_BYTES, _METHOD_BYTES = 8, 24, 64, 128, 256
_Item = TypeVar("_Item")

_DTYPES = {
    0: DType.UINT8,
    1: DType.INT8,
    2: DType.INT16,
    3: DType.INT32,
    4: DType.INT64,
    5: DType.FP16,
    6: DType.FP32,
    11: DType.BOOL,
    27: DType.UINT16,
}
_FLOAT64 = 7
_OTHER_TYPES = {_FLOAT64: "float64", 15: "bfloat16", 28: "uint32", 29: "uint64"}
_EXTENDED_HEADER = b"eh00"
_IN_SEGMENT = _EXTERNAL = 1
_UNBOUNDED = 2


@dataclass(frozen=True)
class TensorValue:
    """An entry of a method's table of values. Its type has the logical shape, whatever the `dim_order`."""

    type: TensorType
    dim_order: tuple[int, ...]
    """The axes as they lie in memory, the outermost first."""
    address: tuple[int, int] | None = None
    """The planned arena, and the offset in it."""
    data: np.ndarray | None = field(default=None, compare=False)
    """A constant or, if the tensor has an address too, a state's first value."""
    name: str = ""

    @property
    def stored_shape(self) -> Shape:
        return tuple(self.type.shape[axis] for axis in self.dim_order)

    @property
    def logical_order(self) -> tuple[int, ...]:
        """The permutation that undoes `dim_order`."""
        return tuple(sorted(range(self.type.rank), key=self.dim_order.__getitem__))


@dataclass(frozen=True)
class ValueList:
    """A list of integers or tensors, which are themselves entries of the table. -1 stands for None."""

    indices: tuple[int, ...]


Value = TensorValue | ValueList | tuple[float, ...] | int | float | str | None


class Delegate(NamedTuple):
    backend: str
    content: bytes
    compile_specs: Mapping[str, str]


class PteFile:
    """A .pte, or the one inside a .bpte. What is wrong with a part raises RuleError when that is used."""

    def __init__(self, content: bytes, name: str) -> None:
        self.name = name
        self.test_suites: Sequence[Record] = ()
        """A .bpte's inputs and expected outputs, for each method."""
        try:
            if content[4:8] == schema.BUNDLE_IDENTIFIER:
                bundle = schema.BUNDLE.decode(Buffer(content), 0)
                content, self.test_suites = bundle["program"], bundle["method_test_suites"]
            _require_identifier(content, name)
            self._root = schema.PROGRAM.decode(Buffer(content), 0)
        except FormatError as error:
            raise ModelError(f"{name} is not a valid ExecuTorch program: {error}") from None
        self._content = memoryview(content)
        has_header = content[8:12] == _EXTENDED_HEADER and len(content) >= 32
        self._segment_base: int = struct.unpack_from("<Q", content, 24)[0] if has_header else 0

    @property
    def methods(self) -> dict[str, "Method"]:
        return {record["name"]: Method(self, record) for record in self._root["execution_plan"]}

    def method(self, name: str | None) -> "Method":
        """By default `forward`, or else the first method that computes anything."""
        methods = self.methods
        if not methods:
            raise ModelError(f"{self.name} has no method")
        if name is None:
            computing = (each for each in methods.values() if each.instructions)
            return methods.get("forward") or next(computing, next(iter(methods.values())))
        if name not in methods:
            raise InputError(f"{self.name} has no method '{name}'; it has {list(methods)}")
        return methods[name]

    def delegate_data(self, reference: Record | None) -> bytes:
        if reference is None:
            raise RuleError("the delegate has no data")
        if reference["location"] == _IN_SEGMENT:
            return bytes(self._segment(reference["index"]))
        return entry(self._root["backend_delegate_data"], reference["index"], "inline delegate")["data"]

    def named_data(self, key: str) -> bytes:
        segments = {each["key"]: each["segment_index"] for each in self._root["named_data"]}
        if key not in segments:
            refuse(f"its data '{key}' is kept in a .ptd file; export the program with its data inside")
        return bytes(self._segment(segments[key]))

    def tensor_data(self, tensor: Record) -> memoryview | None:
        """The bytes from the tensor's first to the end of its buffer; None if it has no stored value."""
        index, extra = tensor["data_buffer_idx"], tensor["extra_tensor_info"]
        if extra and extra["location"] == _EXTERNAL:
            return memoryview(self.named_data(extra["name"]))
        if not index:
            return None
        table = self._root["constant_segment"]
        if tensor["allocation_info"]:
            position = extra["mutable_data_segments_idx"] if extra else 0
            table = entry(self._root["mutable_data_segments"], position, "segment of first values")
        elif not (table and table["offsets"]):
            return memoryview(entry(self._root["constant_buffer"], index, "constant")["data"])
        return self._segment(table["segment_index"])[entry(table["offsets"], index, "constant") :]

    def _segment(self, index: int) -> memoryview:
        segment = entry(self._root["segments"], index, "segment")
        start, size = self._segment_base + segment["offset"], segment["size"]
        require(self._segment_base or not size, "the file has segments, but no header that says where")
        require(
            start + size <= len(self._content) or not size,
            f"segment {index} ends at byte {start + size:,}, but the program has {len(self._content):,}; "
            "the file is truncated",
        )
        return self._content[start : start + size]


class Method:
    def __init__(self, file: PteFile, record: Record) -> None:
        self.file, self._record = file, record
        self.name: str = record["name"]
        self.inputs: tuple[int, ...] = record["inputs"]
        self.outputs: tuple[int, ...] = record["outputs"]
        self.instructions: list[Record] = [
            each for chain in record["chains"] for each in chain["instructions"]
        ]
        self._values: dict[int, Value] = {}

    @property
    def planned_bytes(self) -> int:
        """The size of all planned arenas. The list's first entry is not one."""
        return sum(max(size, 0) for size in self._record["non_const_buffer_sizes"][1:])

    @property
    def record_bytes(self) -> int:
        """An estimate of what the runtime allocates as it loads the method, with 64-bit pointers.

        Each value has a record, and a tensor another with its sizes, order and strides. Each instruction has
        its kernel and a pointer to each argument.
        """
        size = _METHOD_BYTES + _DELEGATE_BYTES * self.delegate_count
        for value in self._record["values"]:
            size += _VALUE_BYTES
            match value["item_type"], value["item"]:
                case "Tensor", {"sizes": sizes}:
                    size += _TENSOR_BYTES + 3 * _POINTER_BYTES + 9 * len(sizes)
                case str(kind), {"value": tuple(items) | list(items)} if kind.endswith("List"):
                    size += _TENSOR_BYTES + 2 * _POINTER_BYTES * len(items)
        calls = (each["item"] or {} for each in self.instructions)
        return size + sum(_POINTER_BYTES * (3 + len(call.get("args", ()))) for call in calls)

    @property
    def delegate_count(self) -> int:
        return len(self._record["delegates"])

    def interface(self, role: Literal["input", "output"]) -> dict[str, tuple[int, TensorValue]]:
        """The tensors, with their positions, by the names that we give them. Export fixed any number."""
        values = enumerate(map(self.value, self.inputs if role == "input" else self.outputs))
        return {f"{role}_{at}": (at, value) for at, value in values if isinstance(value, TensorValue)}

    @cached_property
    def initialised(self) -> dict[tuple[int, int] | None, TensorValue]:
        """By their addresses, the planned tensors that have a first value."""
        items = (each["item"] for each in self._record["values"] if each["item_type"] == "Tensor")
        stored = (item for item in items if item and item["allocation_info"] and item["data_buffer_idx"])
        return {tensor.address: tensor for tensor in map(self._tensor, stored)}

    def operator(self, index: int) -> tuple[str, str]:
        """The name, such as `aten::add`, and the overload, such as `out`."""
        record = entry(self._record["operators"], index, "operator")
        return record["name"], record["overload"]

    def backend(self, index: int) -> str:
        return entry(self._record["delegates"], index, "delegate")["id"]

    def delegate(self, index: int) -> Delegate:
        record = entry(self._record["delegates"], index, "delegate")
        specs = {each["key"]: each["value"].decode(errors="replace") for each in record["compile_specs"]}
        return Delegate(record["id"], self.file.delegate_data(record["processed"]), specs)

    def value(self, index: int) -> Value:
        if index not in self._values:
            self._values[index] = self._decoded(entry(self._record["values"], index, "value"))
        return self._values[index]

    def tensor(self, index: int) -> TensorValue:
        if not isinstance(value := self.value(index), TensorValue):
            raise RuleError(f"value {index} must be a tensor")
        return value

    def _decoded(self, record: Record) -> Value:
        kind, item = record["item_type"], record["item"]
        if kind == "Null":
            return None
        require(isinstance(item, dict), f"a value is of the unknown kind {kind}, or is empty")
        if kind == "Tensor":
            return self._tensor(item)
        if kind in ("Bool", "Double"):  # The file leaves a zero out, and its default is an integer.
            return bool(item["value"]) if kind == "Bool" else float(item["value"])
        return ValueList(item["value"]) if kind.endswith(("IntList", "TensorList")) else item["value"]

    def _tensor(self, record: Record) -> TensorValue:
        require(not record["storage_offset"], "a tensor has a storage offset, which the runtime refuses")
        if record["shape_dynamism"] == _UNBOUNDED:
            refuse("a tensor has a dynamic shape with no upper bound")
        place, extra = record["allocation_info"], record["extra_tensor_info"]
        address = place and (place["memory_id"], place["offset_low"] | place["offset_high"] << 32)
        return tensor_value(record, self.file.tensor_data(record), address, extra["name"] if extra else "")


def tensor_value(
    record: Record, content: memoryview | None, address: tuple[int, int] | None = None, name: str = ""
) -> TensorValue:
    """A program's or a bundle's tensor. `content` starts with its elements, in their `dim_order`."""
    shape, rank = record["sizes"], len(record["sizes"])
    limits.check_shape(name or "in the program", shape)
    require(min(shape, default=0) >= 0, f"a tensor has a negative dimension: {list(shape)}")
    order = tuple(record["dim_order"] or range(rank))
    require(sorted(order) == list(range(rank)), f"{list(order)} is no dim_order for shape {list(shape)}")
    # Kernels narrow a float64 constant, such as the scales of each channel, before they use it.
    is_narrowed = record["scalar_type"] == _FLOAT64 and content is not None and not address
    dtype = DType.FP32 if is_narrowed else dtype_of(record["scalar_type"])
    tensor = TensorValue(TensorType(shape, dtype), order, address, None, name)
    if content is None:
        return tensor
    size = tensor.type.nbytes * (2 if is_narrowed else 1)
    require(len(content) >= size, f"{tensor.type} needs {size:,} bytes, but the file holds {len(content):,}")
    stored = bytes(content[:size])
    flat = np.frombuffer(stored, "<f8") if is_narrowed else dtype.unpack(stored, tensor.type.size)
    with np.errstate(all="ignore"):
        data = np.array(
            flat.reshape(tensor.stored_shape).transpose(tensor.logical_order), dtype.numpy, order="C"
        )
    return TensorValue(tensor.type, order, address, data, name)


def dtype_of(scalar_type: int) -> DType:
    if scalar_type not in _DTYPES:
        refuse(f"tensors of type {_OTHER_TYPES.get(scalar_type, scalar_type)} are not supported")
    return _DTYPES[scalar_type]


def entry(table: Sequence[_Item], index: int, role: str) -> _Item:
    require(0 <= index < len(table), f"there is no {role} {index}: the file has {len(table)}")
    return table[index]


def _require_identifier(content: bytes, name: str) -> None:
    found = content[4:8]
    if found == schema.PROGRAM_IDENTIFIER:
        return
    if found[:2] in (b"ET", b"BP") and found[2:].isdigit():
        raise UnsupportedError(f"{name} has the format {found.decode()}; npu-sim reads ET12 and BP08")
    if content.startswith(b"version https://git-lfs"):
        raise ModelError(f"{name} is a Git LFS pointer; fetch the program itself with `git lfs pull`")
    raise FormatError(f"bytes 4 to 7 must be ET12 or BP08, not {found!r}")
