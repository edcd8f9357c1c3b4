"""Opens a TOSA file: tells which version wrote it, and decodes it with that version's tables."""

import itertools
import json
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from npu_sim import files, limits
from npu_sim.errors import InputError, ModelError, UnsupportedError
from npu_sim.formats.model_file import read_model_bytes
from npu_sim.formats.tosa import legacy_schema, schema
from npu_sim.formats.tosa.fields import Buffer, FlatTable, FormatError, Record

Version = tuple[int, int]
_READABLE = "npu-sim reads TOSA 0.30 to 0.80, 1.0, and the 1.1 drafts that extend 1.0"


@dataclass(frozen=True)
class Document:
    path: Path
    version: Version | None
    """None for a binary of 0.60 or older, which does not say."""
    regions: tuple[Record, ...]
    content: bytes
    """A binary's bytes. Large constants may be stored after its tables."""

    @property
    def is_legacy(self) -> bool:
        return self.version is None or self.version < (1, 0)

    @cached_property
    def blocks(self) -> list[Record]:
        return [block for region in self.regions for block in region["blocks"]]

    @cached_property
    def variables(self) -> dict[str, Record]:
        """Each block may declare a variable again. The first declaration with data gives its first value."""
        found: dict[str, Record] = {}
        for tensor in (tensor for block in self.blocks for tensor in block["tensors"] if tensor["variable"]):
            known = found.get(tensor["name"])
            if not known or not (known["data"] or known["size"]):
                found[tensor["name"]] = tensor
        return found

    def entry(self, name: str | None) -> Record:
        if name is None and len(self.blocks) == 1:
            return self.blocks[0]
        wanted = name or "main"
        return next((block for block in self.blocks if block["name"] == wanted), None) or self.block(wanted)

    def block(self, name: str) -> Record:
        """A region's first block, whatever that is called; failing that, a block of this name."""
        if name not in self._named_blocks:
            raise ModelError(f"the file has no graph called '{name}'; it has {list(self._named_blocks)}")
        return self._named_blocks[name]

    @cached_property
    def _named_blocks(self) -> dict[str, Record]:
        regions = {
            each["name"]: each["blocks"][0] for each in self.regions if each["name"] and each["blocks"]
        }
        return {block["name"]: block for block in reversed(self.blocks)} | regions

    @cached_property
    def first_indices(self) -> dict[int, int]:
        """For the `id` of each block, how many operators come before its own in the file."""
        starts = itertools.accumulate((len(block["operators"]) for block in self.blocks), initial=0)
        return dict(zip(map(id, self.blocks), starts, strict=False))


def open_document(path: Path, stated_version: str | None = None, content: bytes | None = None) -> Document:
    """With `content`, a binary that lies inside another file, `path` only names it in messages."""
    stated = _parse_version(stated_version) if stated_version else None
    try:
        if content is None and path.suffix.lower() == ".json":
            return _decode(_Json(path), stated)
        return _decode(_Binary(path, read_model_bytes(path) if content is None else content), stated)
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
    def __init__(self, path: Path, content: bytes) -> None:
        self.path, self.content = path, content
        identifier = self.content[4:8]
        # Writers up to 0.40 left the identifier out, so only another format's is a sure sign.
        if identifier != schema.IDENTIFIER and identifier.isalnum():
            raise FormatError(f"its identifier must be 'TOSA', not '{identifier.decode()}'")

    def read(self, table: FlatTable) -> Record:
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
        self.path = path
        self._root = read_json(path)
        if not isinstance(self._root, dict) or not {"regions", "blocks"} & self._root.keys():
            is_test = isinstance(self._root, dict) and "tosa_file" in self._root
            advice = f"; it describes a test whose graph is {self._root['tosa_file']}" if is_test else ""
            raise FormatError(f"it has neither 'regions' nor 'blocks'{advice}")

    def read(self, table: FlatTable) -> Record:
        return table.parse(self._root)

    def has_regions(self) -> bool:
        return "regions" in self._root


def _decode(source: _Binary | _Json, stated: Version | None) -> Document:
    label: Record = source.read(FlatTable(version=schema.VERSION))["version"] or schema.VERSION.defaults
    written = (max(label["_major"], 0), max(label["_minor"], 0))
    version = stated if written == (0, 0) else written
    if stated and stated != version:
        raise InputError(f"the file says that it is TOSA {_name(written)}, not {_name(stated)}")
    if version is None or (0, 30) <= version <= (0, 80):
        return _decode_legacy(source, version)
    if version not in ((1, 0), (1, 1)):
        raise UnsupportedError(f"this is TOSA {_name(version)}")
    if label["_draft"] and _is_early_draft(source.read(schema.OUTLINE), bool(source.content)):
        raise UnsupportedError(
            f"this is an early draft of TOSA {_name(version)}, from before its format was settled in May 2025"
        )
    return Document(source.path, version, source.read(schema.GRAPH)["regions"], source.content)


def _decode_legacy(source: _Binary | _Json, version: Version | None) -> Document:
    if source.has_regions():
        return Document(source.path, version, source.read(legacy_schema.GRAPH)["regions"], source.content)
    blocks = source.read(legacy_schema.GRAPH_OF_BLOCKS)["blocks"]
    for block in blocks:
        if version is None:
            _refuse_before_0_30(block)
        for operator in block["operators"]:
            _move_zero_points(operator)
    return Document(source.path, version, ({"name": "", "blocks": blocks},), source.content)


def _refuse_before_0_30(block: Record) -> None:
    """An older binary looks like one of 0.30, and means the same unless it has one of these."""
    if any(tensor["data"].endswith(b".npy") for tensor in block["tensors"]):
        raise UnsupportedError("this is TOSA 0.22 or older, which keeps constants in other files")
    for operator in block["operators"]:
        attributes = operator["attribute"] if isinstance(operator["attribute"], dict) else {}
        if _is_int32_table(attributes.get("table", ())):
            raise UnsupportedError(
                "a table looks like int32 entries, so this seems to be TOSA 0.23 "
                "(state the TOSA version to have it read as the int16 entries of 0.30 and later)"
            )
        if len(attributes.get("out_pad", ())) == 2:
            raise UnsupportedError("this is TOSA 0.23, whose TRANSPOSE_CONV2D has another definition")


def _is_int32_table(entries: tuple[int, ...]) -> bool:
    """Read as int16, every second entry of such a table only extends the sign of the one before."""
    pairs = zip(entries[::2], entries[1::2], strict=False)
    return bool(entries) and all(high == low >> 15 for low, high in pairs)


def _move_zero_points(operator: Record) -> None:
    zero_points, kind = operator["quant_info"], operator["op"]
    if not isinstance(zero_points, dict) or not any(zero_points.values()):
        return
    if kind == "NEGATE":
        zero_points["input1_zp"] = zero_points.pop("input_zp", 0)
    table = legacy_schema.ATTRIBUTE_TYPES.get(kind, "NONE")
    defaults = legacy_schema.TABLES.get(table, FlatTable()).defaults
    if operator["attribute_type"] not in (table, "NONE") or not zero_points.keys() <= defaults.keys():
        raise UnsupportedError(f"this is TOSA 0.23, whose {kind} has zero points")
    operator.update(attribute_type=table, attribute=defaults | (operator["attribute"] or {}) | zero_points)


def _is_early_draft(outline: Record, is_binary: bool) -> bool:
    """Operators were renumbered first, each with an attribute table of its own number, and types later.

    Only `shapes`, which came just after, shows that a binary has the new type numbers.
    """
    blocks = [block for region in outline["regions"] for block in region["blocks"]]
    if outline["software_version"] or any(block["shapes"] for block in blocks):
        return False
    return is_binary or any(
        operator["attribute_type"] not in ("NONE", schema.attribute_type(operator["op"]))
        for block in blocks
        for operator in block["operators"]
        if operator["op"] != "IDENTITY"
    )


def _parse_version(text: str) -> Version:
    match = re.fullmatch(r"v?(\d{1,3})\.(\d{1,3})(\.\d+)?", str(text))
    if not match:
        raise InputError(f"the TOSA version must look like 0.30 or 0.80.1, not {text!r}")
    return int(match[1]), int(match[2])


def _name(version: Version) -> str:
    return f"{version[0]}.{version[1]}"
