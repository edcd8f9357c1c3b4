"""The values of literals: written in place, or kept in a weight file that must lie inside the bundle."""

import math
import struct
from pathlib import Path
from typing import NamedTuple

import numpy as np

from npu_sim import files, limits
from npu_sim.errors import ModelError
from npu_sim.formats.kit.registry import refuse
from npu_sim.formats.mil.program import Blob, Literal
from npu_sim.ir import DType, Shape, require

HEADER = struct.Struct("<II56x")
"""The number of blobs, and the version."""
RECORD = struct.Struct("<IIQQ40x")
"""The marker, the element's code, the data's size and its position. Old writers leave garbage after them."""
VERSION, MARKER = 2, 0xDEADBEEF


class Element(NamedTuple):
    held: DType
    bits: int
    stored: str
    """The NumPy type of one stored value."""
    code: int | None = None
    """In a weight file."""


ELEMENTS = {
    "fp16": Element(DType.FP16, 16, "<f2", 1),
    "fp32": Element(DType.FP32, 32, "<f4", 2),
    "uint8": Element(DType.UINT8, 8, "u1", 3),
    "int8": Element(DType.INT8, 8, "i1", 4),
    "int16": Element(DType.INT16, 16, "<i2", 6),
    "uint16": Element(DType.UINT16, 16, "<u2", 7),
    "int4": Element(DType.INT8, 4, "i1", 8),
    "uint1": Element(DType.UINT8, 1, "u1", 9),
    "uint2": Element(DType.UINT8, 2, "u1", 10),
    "uint4": Element(DType.UINT8, 4, "u1", 11),
    "uint3": Element(DType.UINT8, 3, "u1", 12),
    "uint6": Element(DType.UINT8, 6, "u1", 13),
    "int32": Element(DType.INT32, 32, "<i4", 14),
    "uint32": Element(DType.INT64, 32, "<u4", 15),
    "int64": Element(DType.INT64, 64, "<i8"),
    "uint64": Element(DType.INT64, 64, "<u8"),
    "bool": Element(DType.BOOL, 8, "?"),
}


def element_named(name: str) -> Element:
    if name not in ELEMENTS:
        refuse(f"values of type {name} are not supported")
    return ELEMENTS[name]


def inside(bundle: Path, path: Path) -> Path:
    """`path`, if it stays in the bundle once links are followed."""
    try:
        is_inside = path.resolve().is_relative_to(bundle.resolve())
    except (OSError, ValueError, RuntimeError) as cause:
        raise ModelError(f"cannot follow the path {str(path)!r}: {cause}") from cause
    if not is_inside:
        raise ModelError(f"{path} leads outside the bundle {bundle}; a model may only name its own files")
    return path


def unpack_bits(data: np.ndarray, bits: int, count: int) -> np.ndarray:
    """Unsigned values from one stream of bits, lowest bit first."""
    needed = (count * bits + 7) // 8
    require(data.size == needed, f"{count} values of {bits} bits take {needed} bytes, not {data.size}")
    stream = np.unpackbits(data.ravel(), count=count * bits, bitorder="little")
    return np.packbits(stream.reshape(count, bits), axis=1, bitorder="little").ravel()


class WeightStore:
    """`folder` is what the program calls @model_path."""

    def __init__(self, bundle: Path, folder: Path) -> None:
        self._bundle, self._folder = bundle, folder
        self._contents: dict[Path, bytes | None] = {}
        self._values: dict[tuple[object, ...], np.ndarray] = {}
        self._bytes = 0

    @property
    def missing(self) -> list[Path]:
        """The weight files that are missing. Seeded random values replace their contents."""
        return [path for path, content in self._contents.items() if content is None]

    def value_of(self, literal: Literal) -> np.ndarray:
        element, content = element_named(literal.type.element), literal.content
        shape = tuple(extent for extent in literal.type.shape if extent is not None and extent >= 0)
        require(shape == literal.type.shape, f"a constant needs a known shape, not {literal.type}")
        limits.check_shape("constant", shape)
        if isinstance(content, Blob):
            key = (content, literal.type)
            if key not in self._values:
                self._values[key] = self._blob(content, element, shape)
            return self._values[key]
        if isinstance(content, bytes):
            return _decoded(content, element, shape)
        given = np.array(content)
        allowed = "biuf" if element.held.is_float or not given.size else "biu"
        require(given.dtype.kind in allowed, f"the values of a constant are not of its type, {literal.type}")
        require(given.size == math.prod(shape), f"a constant of {literal.type} has {given.size} values")
        with np.errstate(over="ignore"):
            held = given.astype(element.held.numpy)
        require(element.held.is_float or np.array_equal(held, given), f"a value does not fit {literal.type}")
        return held.reshape(shape)

    def _blob(self, blob: Blob, element: Element, shape: Shape) -> np.ndarray:
        self._bytes += math.prod(shape) * element.bits // 8
        limits.check_limit("the size of the weights in bytes", self._bytes, limits.FILE_BYTES)
        path = inside(self._bundle, self._folder / blob.path.removeprefix("@model_path/"))
        if path not in self._contents:
            self._contents[path] = _read_weight_file(path)
        content = self._contents[path]
        if content is None:
            # The seed is the blob's place in the file, because a protobuf map has no fixed order to count in.
            return _placeholder(element, shape, seed=abs(blob.offset))
        place = f"{path}: the blob at offset {blob.offset}"
        require(
            HEADER.size <= blob.offset <= len(content) - RECORD.size,
            f"{place} lies outside the file's {len(content):,} bytes",
        )
        marker, code, size, start = RECORD.unpack_from(content, blob.offset)
        require(marker == MARKER, f"{place} starts with {marker:#x}, not the marker {MARKER:#x}")
        require(code == element.code, f"{place} has type code {code}, but the program needs {element.code}")
        needed = (math.prod(shape) * element.bits + 7) // 8
        require(size == needed, f"{place} has {size:,} bytes, but shape {list(shape)} needs {needed:,}")
        require(
            start + size <= len(content), f"{place} is cut short: the file has only {len(content):,} bytes"
        )
        return _decoded(content[start : start + size], element, shape)


def _read_weight_file(path: Path) -> bytes | None:
    try:
        if not path.exists():
            return None
    except OSError as cause:
        raise ModelError(f"cannot read {path}: {cause.strerror}") from cause
    require(path.is_file(), f"{path} is not a file")
    content = files.read_bytes(path, ModelError)
    require(not content.startswith(b"version https:"), f"{path} is a Git LFS pointer; run `git lfs pull`")
    require(len(content) >= HEADER.size, f"{path} has only {len(content)} bytes, less than its header")
    _, version = HEADER.unpack_from(content)
    require(version == VERSION, f"{path} is not a weight file of version {VERSION}; it states {version}")
    return content


def _decoded(content: bytes, element: Element, shape: Shape) -> np.ndarray:
    if element.bits >= 8:
        return np.frombuffer(content, element.stored).astype(element.held.numpy).reshape(shape)
    spare = 8 - element.bits
    fields = unpack_bits(np.frombuffer(content, np.uint8), element.bits, math.prod(shape))
    return ((fields << spare).view(element.stored) >> spare).reshape(shape)


def _placeholder(element: Element, shape: Shape, seed: int) -> np.ndarray:
    """Dense values, so that the estimate is realistic. A vector may be a variance, so it is positive."""
    rng = np.random.default_rng(seed)
    if element.held.is_float:
        values = rng.standard_normal(shape, np.float32) / math.sqrt(max(math.prod(shape[1:]), 1))
        return np.asarray(values if len(shape) > 1 else np.abs(values), element.held.numpy)
    if element.bits > 8:
        return np.zeros(shape, element.held.numpy)
    return np.asarray(rng.integers(1 << element.bits, size=shape, dtype=np.uint8)).astype(element.held.numpy)
