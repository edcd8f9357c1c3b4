"""Opens a TOSA file: tells which version wrote it, and decodes it with that version's tables."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from npu_sim import files, limits
from npu_sim.errors import InputError, ModelError, UnsupportedError
from npu_sim.formats.tosa import legacy_schema, schema
from npu_sim.formats.tosa.fields import Buffer, FormatError, Record, Table

Version = tuple[int, int]
_READABLE = "npu-sim reads TOSA 0.30 to 0.80, 1.0, and the 1.1 drafts that extend 1.0"


@dataclass(frozen=True)
class Document:
    version: Version | None
    """None for a binary of 0.60 or older, which does not say."""
    regions: tuple[Record, ...]
    content: bytes
    """A binary's bytes. Large constants may be stored after its tables."""

    @property
    def is_legacy(self) -> bool:
        return self.version is None or self.version < (1, 0)

    @property
    def blocks(self) -> list[Record]:
        return [block for region in self.regions for block in region["blocks"]]

    def entry(self, name: str | None) -> Record:
        if name is None and len(self.blocks) == 1:
            return self.blocks[0]
        return self.block(name or "main")

    def block(self, name: str) -> Record:
        """A region's first block, whatever that is called; failing that, a block of this name."""
        found = [
            region["blocks"][0] for region in self.regions if region["name"] == name and region["blocks"]
        ]
        named = [block for block in self.blocks if block["name"] == name]
        if name == "main":
            found = named + found
        for block in found + named:
            return block
        known = [block["name"] for block in self.blocks]
        raise ModelError(f"the file has no graph called '{name}'; it has {known}")


def open_document(path: Path, stated_version: str | None = None) -> Document:
    stated = _parse_version(stated_version) if stated_version else None
    try:
        source = _Json(path) if path.suffix.lower() == ".json" else _Binary(path)
        return _decode(source, stated)
    except FormatError as error:
        raise ModelError(f"{path} is not a valid TOSA file: {error}") from None
    except UnsupportedError as error:
        raise UnsupportedError(f"{path}: {error}; {_READABLE}") from None


def read_json(path: Path) -> Any:
    """Strict JSON, or flatc's relaxed kind."""
    text = files.read_text(path, ModelError)
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        import pyjson5

        # flatc prints special floats as C does.
        special = {"inf": "Infinity", "nan": "NaN"}
        text = re.sub(r'"(?:[^"\\]|\\.)*"|\b(inf|nan)\b', lambda m: special.get(m[1], m[0]), text)
        try:
            return pyjson5.decode(text, maxdepth=limits.NESTING_DEPTH)
        except pyjson5.Json5Exception as error:
            raise ModelError(f"{path} is not valid JSON; it may be truncated: {error.message}") from None


class _Binary:
    def __init__(self, path: Path) -> None:
        self.content = files.read_bytes(path, ModelError)
        identifier = self.content[4:8]
        # Writers up to 0.40 left the identifier out, so only another format's is a sure sign.
        if identifier != schema.IDENTIFIER and identifier.isalnum():
            raise FormatError(f"its identifier must be 'TOSA', not '{identifier.decode()}'")

    def read(self, table: Table) -> Record:
        return table.decode(Buffer(self.content), 0)

    def has_regions(self) -> bool:
        """The root's second field lists regions, which have two fields, or blocks, which have more."""
        buffer = Buffer(self.content)
        slots = buffer.slots(0)
        if len(slots) < 2 or not slots[1]:
            return True
        start, count = buffer.vector(slots[1])
        return count == 0 or not any(buffer.slots(start)[2:])


class _Json:
    content = b""

    def __init__(self, path: Path) -> None:
        self._root = read_json(path)
        if not isinstance(self._root, dict) or not {"regions", "blocks"} & self._root.keys():
            is_test = isinstance(self._root, dict) and "tosa_file" in self._root
            advice = f"; it describes a test whose graph is {self._root['tosa_file']}" if is_test else ""
            raise FormatError(f"it has neither 'regions' nor 'blocks'{advice}")

    def read(self, table: Table) -> Record:
        return table.parse(self._root)

    def has_regions(self) -> bool:
        return "regions" in self._root


def _decode(source: _Binary | _Json, stated: Version | None) -> Document:
    label = source.read(Table(version=schema.VERSION))["version"] or schema.VERSION.defaults
    written = (max(label["_major"], 0), max(label["_minor"], 0))
    version = stated if written == (0, 0) else written
    if stated and stated != version:
        raise InputError(f"the file says that it is TOSA {_name(written)}, not {_name(stated)}")
    if version is None or (0, 30) <= version <= (0, 80):
        return _decode_legacy(source, version)
    if version not in ((1, 0), (1, 1)):
        raise UnsupportedError(f"this is TOSA {_name(version)}")
    if label["_draft"] and _is_early_draft(source.read(schema.OUTLINE)):
        raise UnsupportedError(
            f"this is an early draft of TOSA {_name(version)}, from before the operators were renumbered"
        )
    return Document(version, source.read(schema.GRAPH)["regions"], source.content)


def _decode_legacy(source: _Binary | _Json, version: Version | None) -> Document:
    if source.has_regions():
        return Document(version, source.read(legacy_schema.GRAPH)["regions"], source.content)
    blocks = source.read(legacy_schema.GRAPH_OF_BLOCKS)["blocks"]
    for block in blocks:
        if any(operator["quant_info"] for operator in block["operators"]):
            raise UnsupportedError("this is TOSA 0.23, which keeps zero points in 'quant_info'")
        if version is None and any(tensor["data"].endswith(b".npy") for tensor in block["tensors"]):
            raise UnsupportedError("this is TOSA 0.22 or older, which keeps constants in other files")
        if version is None and any(map(_has_int32_table, block["operators"])):
            raise UnsupportedError(
                "a table has int32 entries, so this seems to be TOSA 0.23 (state the version if it is not)"
            )
    return Document(version, ({"name": "", "blocks": blocks},), source.content)


def _has_int32_table(operator: Record) -> bool:
    """Read as int16, every second entry of such a table only extends the sign of the one before."""
    is_table = operator["attribute_type"] == "TableAttribute" and operator["attribute"]
    entries = operator["attribute"]["table"] if is_table else ()
    pairs = zip(entries[::2], entries[1::2], strict=False)
    return bool(entries) and all(high == low >> 15 for low, high in pairs)


def _is_early_draft(outline: Record) -> bool:
    """Since the renumbering, each operator has an attribute table of its own number."""
    operators = [
        (operator["op"], operator["attribute_type"])
        for region in outline["regions"]
        for block in region["blocks"]
        for operator in block["operators"]
        if operator["op"] in schema.ATTRIBUTES and operator["op"] not in ("CONST", "CONST_SHAPE")
    ]
    own = [kind == schema.attribute_type(op) for op, kind in operators]
    foreign = [kind not in ("NONE", schema.attribute_type(op)) for op, kind in operators]
    return not outline["software_version"] and bool(operators) and (any(foreign) or not any(own))


def _parse_version(text: str) -> Version:
    match = re.fullmatch(r"v?(\d{1,3})\.(\d{1,3})(\.\d+)?", str(text))
    if not match:
        raise InputError(f"the TOSA version must look like 0.30 or 0.80.1, not {text!r}")
    return int(match[1]), int(match[2])


def _name(version: Version) -> str:
    return f"{version[0]}.{version[1]}"
