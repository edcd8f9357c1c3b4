"""FlatBuffers field types. Each reads itself from a binary or from flatc's JSON, and writes itself.

Both readers give the same plain values: a table is a dictionary with every field present, a vector
is a tuple, an enum is its name. The `flatbuffers` package only builds files here, because its
readers trust every offset.
"""

import struct
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from npu_sim.errors import ModelError

Record = dict[str, Any]


class FormatError(ModelError):
    """The bytes or the JSON do not follow the schema."""

    def __init__(self, problem: str, place: str = "") -> None:
        super().__init__(f"{place.lstrip('.')}: {problem}" if place else problem)
        self.problem, self.place = problem, place

    def inside(self, step: str) -> "FormatError":
        return FormatError(self.problem, step + self.place)


class Buffer:
    """A binary file, read with bounds checks."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        # Offsets can share a target, so a small file could decode to a huge tree.
        self._allowance = 16 * len(data) + (1 << 20)

    def take(self, position: int, size: int) -> bytes:
        if position < 0 or position + size > len(self.data):
            raise FormatError(
                f"needs {size:,} bytes at offset {position:,}, but the file has {len(self.data):,}; "
                "it is truncated or damaged"
            )
        self._allowance -= size
        if self._allowance < 0:
            raise FormatError("the same bytes are referred to too often; the file is damaged")
        return self.data[position : position + size]

    def number(self, code: str, position: int) -> Any:
        return struct.unpack(code, self.take(position, struct.calcsize(code)))[0]

    def follow(self, position: int) -> int:
        return position + self.number("<I", position)

    def vector(self, position: int) -> tuple[int, int]:
        """The first element's position and the length, of the vector that `position` points to."""
        start = self.follow(position)
        return start + 4, self.number("<I", start)

    def slots(self, position: int) -> list[int]:
        """Where each field is, of the table that `position` points to; 0 for one that is absent."""
        table = self.follow(position)
        vtable = table - self.number("<i", table)
        count = max(self.number("<H", vtable) // 2 - 2, 0)
        offsets = struct.unpack(f"<{count}H", self.take(vtable + 4, 2 * count))
        return [offset and table + offset for offset in offsets]


class Field(ABC):
    default: Any = None

    @abstractmethod
    def decode(self, buffer: Buffer, position: int) -> Any: ...

    @abstractmethod
    def parse(self, value: Any) -> Any:
        """Check a value from JSON."""

    def encode(self, builder: Any, value: Any) -> Any:
        """Build what a table's slot will hold or point to."""
        return value

    def store(self, builder: Any, slot: int, encoded: Any) -> None:
        builder.PrependUOffsetTRelativeSlot(slot, encoded, 0)


def _expect(holds: object, wanted: str, value: Any) -> None:
    if not holds:
        raise FormatError(f"must be {wanted}, not {value!r:.40}")


class Scalar(Field):
    def __init__(self, code: str, name: str, default: int = 0) -> None:
        self.code, self.name, self.default = code, name, default

    def decode(self, buffer: Buffer, position: int) -> Any:
        return buffer.number(f"<{self.code}", position)

    def parse(self, value: Any) -> Any:
        return self.parse_all([value])[0]

    def parse_all(self, values: Sequence[Any]) -> tuple[Any, ...]:
        if self.code == "?":
            _expect(all(value in (0, 1) for value in values), "true or false", values[0])
        code = f"<{len(values)}{self.code}"
        try:
            return struct.unpack(code, struct.pack(code, *values))
        except (struct.error, OverflowError):
            _expect(len(values) > 1, f"of type {self.name.lower()}", values[0])
            return tuple(map(self.parse, values))

    def store(self, builder: Any, slot: int, encoded: Any) -> None:
        getattr(builder, f"Prepend{self.name}Slot")(slot, encoded, self.default)


class Enum(Scalar):
    """`names` are separated by spaces and numbered from 1."""

    def __init__(self, names: str, code: str = "I", name: str = "Uint32", zero: str = "UNKNOWN") -> None:
        super().__init__(code, name)
        self.names = [zero, *names.split()]
        self.default: Any = zero

    def decode(self, buffer: Buffer, position: int) -> str:
        return self.parse(super().decode(buffer, position))

    def parse(self, value: Any) -> str:
        if isinstance(value, str):
            return value
        number = super().parse(value)
        return self.names[number] if number < len(self.names) else f"number {number}"

    def store(self, builder: Any, slot: int, encoded: Any) -> None:
        getattr(builder, f"Prepend{self.name}Slot")(slot, self.names.index(encoded), 0)


BOOL = Scalar("?", "Bool")
UINT8 = Scalar("B", "Uint8")
INT16 = Scalar("h", "Int16")
INT32 = Scalar("i", "Int32")
UINT32 = Scalar("I", "Uint32")
UINT64 = Scalar("Q", "Uint64")
FLOAT32 = Scalar("f", "Float32")


class Bytes(Field):
    default: Any = b""

    def decode(self, buffer: Buffer, position: int) -> Any:
        return buffer.take(*buffer.vector(position))

    def parse(self, value: Any) -> Any:
        _expect(isinstance(value, list), "a list of bytes", value)
        return bytes(UINT8.parse_all(value))

    def encode(self, builder: Any, value: bytes) -> int:
        builder.Prep(8, len(value))  # The schema aligns data to 8 bytes.
        return builder.CreateByteVector(value)


class String(Field):
    default = ""

    def decode(self, buffer: Buffer, position: int) -> str:
        return buffer.take(*buffer.vector(position)).decode(errors="backslashreplace")

    def parse(self, value: Any) -> str:
        _expect(isinstance(value, str), "a string", value)
        return value.encode(errors="backslashreplace").decode()

    def encode(self, builder: Any, value: str) -> int:
        return builder.CreateSharedString(value)


class Ignored(Field):
    """A field that has no bearing on values."""

    def decode(self, buffer: Buffer, position: int) -> bool:
        return True

    def parse(self, value: Any) -> bool:
        return True


class Vector(Field):
    default = ()

    def __init__(self, element: Field) -> None:
        self.element = element

    def decode(self, buffer: Buffer, position: int) -> tuple[Any, ...]:
        start, count = buffer.vector(position)
        if isinstance(self.element, Scalar):
            code = f"<{count}{self.element.code}"
            return struct.unpack(code, buffer.take(start, struct.calcsize(code)))
        buffer.take(start, 4 * count)
        return self._each(lambda at: self.element.decode(buffer, at), range(start, start + 4 * count, 4))

    def parse(self, value: Any) -> tuple[Any, ...]:
        _expect(isinstance(value, list), "a list", value)
        if isinstance(self.element, Scalar):
            return self.element.parse_all(value)
        return self._each(self.element.parse, value)

    def encode(self, builder: Any, value: Sequence[Any]) -> int:
        encoded = [self.element.encode(builder, item) for item in value]
        kind = self.element.name if isinstance(self.element, Scalar) else "UOffsetTRelative"
        size = struct.calcsize(self.element.code) if isinstance(self.element, Scalar) else 4
        builder.StartVector(size, len(encoded), size)
        for item in reversed(encoded):
            getattr(builder, f"Prepend{kind}")(item)
        return builder.EndVector()

    @staticmethod
    def _each(read: Any, sources: Sequence[Any]) -> tuple[Any, ...]:
        items: list[Any] = []
        try:
            items.extend(map(read, sources))
        except FormatError as error:
            raise error.inside(f"[{len(items)}]") from None
        return tuple(items)


class Union:
    """A table whose type is named by the field before it. A type without an entry is skipped."""

    default = None

    def __init__(self, tables: Mapping[str, Field]) -> None:
        self.tables = tables


class FlatTable(Field):
    """Fields in slot order. A strict table refuses others, which would change its meaning unseen."""

    def __init__(self, strict: bool = False, /, **fields: Field | Union) -> None:
        self.strict, self.fields = strict, fields
        self.defaults = {name: field.default for name, field in fields.items()}

    def decode(self, buffer: Buffer, position: int) -> Record:
        slots = buffer.slots(position)
        if self.strict and any(slots[len(self.fields) :]):
            raise FormatError(f"has {len(slots)} fields, but this version of TOSA has {len(self.fields)}")
        present = {name: slot for name, slot in zip(self.fields, slots, strict=False) if slot}
        return self._read(present, lambda field, slot: field.decode(buffer, slot))

    def parse(self, value: Any) -> Record:
        _expect(isinstance(value, dict), "an object", value)
        unknown = [name for name in value if name not in self.fields]
        if unknown and self.strict:
            raise FormatError(f"has the field '{unknown[0]}'; this version of TOSA has {list(self.fields)}")
        present = {name: value[name] for name in self.fields if value.get(name) is not None}
        return self._read(present, lambda field, item: field.parse(item))

    def encode(self, builder: Any, value: Record) -> int:
        fields = {name: self._field(name, value) for name in value}
        encoded = {name: field.encode(builder, value[name]) for name, field in fields.items()}
        builder.StartObject(len(self.fields))
        for slot, name in enumerate(self.fields):
            if name in encoded:
                fields[name].store(builder, slot, encoded[name])
        return builder.EndObject()

    def _read(self, present: Record, read: Any) -> Record:
        record = dict(self.defaults)
        for name, source in present.items():
            try:
                record[name] = read(self._field(name, record), source)
            except FormatError as error:
                raise error.inside(f".{name}") from None
        return record

    def _field(self, name: str, record: Record) -> Field:
        field = self.fields[name]
        return field.tables.get(record[f"{name}_type"], IGNORED) if isinstance(field, Union) else field


BYTES = Bytes()
STRING = String()
IGNORED = Ignored()
INTS = Vector(INT32)
STRINGS = Vector(STRING)
