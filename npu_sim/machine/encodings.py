"""How weights, scale records and tables lie in memory.

An encoding is a hashable value, so that what it decodes can be cached by content.
"""

import math
import zlib
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from npu_sim.errors import ProgramError
from npu_sim.fixedpoint import packing
from npu_sim.ir import DType, Primitive, Shape
from npu_sim.ir.ops import Rescale, Table
from npu_sim.machine.memory import View

Decoded_co = TypeVar("Decoded_co", covariant=True)


class Encoding(Hashable, Protocol[Decoded_co]):
    def decode(self, chunks: Sequence[bytes]) -> Decoded_co: ...


@dataclass(frozen=True)
class Encoded(Generic[Decoded_co]):
    """Byte ranges, such as one for each core, that are decoded when the operation runs."""

    ranges: tuple[View, ...]
    encoding: Encoding[Decoded_co]

    @property
    def nbytes(self) -> int:
        return sum(view.nbytes for view in self.ranges)


class Records(NamedTuple):
    """Scale records: a bias for each output channel and, with a rescale, a multiplier and a shift."""

    bias: np.ndarray
    multiplier: tuple[int, ...] = ()
    shift: tuple[int, ...] = ()


@dataclass(frozen=True)
class PackedWeights:
    """Weights packed as in a TOSA file with `axis` slowest, or deflate streams of that, end to end."""

    shape: Shape
    dtype: DType
    axis: int = 0
    compressed: bool = False

    def decode(self, chunks: Sequence[bytes]) -> np.ndarray:
        data, count = _inflate(chunks[0]) if self.compressed else chunks[0], math.prod(self.shape)
        if len(data) < self.dtype.packed_size(count):
            raise ProgramError(f"{len(data)} bytes are too few for {self.dtype} weights {list(self.shape)}")
        others = self.shape[: self.axis] + self.shape[self.axis + 1 :]
        return np.moveaxis(self.dtype.unpack(data, count).reshape(-1, *others), 0, self.axis)


def deflate(data: bytes) -> bytes:
    """Entropy coding with runs and no dictionary, which is what NPUs' weight decoders do."""
    compressor = zlib.compressobj(wbits=-zlib.MAX_WBITS, strategy=zlib.Z_RLE)
    return compressor.compress(data) + compressor.flush()


def _inflate(streams: bytes) -> bytes:
    parts = []
    while streams:
        decompressor = zlib.decompressobj(wbits=-zlib.MAX_WBITS)
        try:
            parts.append(decompressor.decompress(streams))
        except zlib.error as cause:
            raise ProgramError("the compressed weights are damaged") from cause
        streams = decompressor.unused_data
    return b"".join(parts)


@dataclass(frozen=True)
class PackedRecords:
    """For each channel a bias and, if `scaled`, a 32-bit multiplier and a shift byte."""

    bias_dtype: DType
    bias_bytes: int
    scaled: bool

    @staticmethod
    def can_hold(rescale: Rescale) -> bool:
        return max(rescale.multiplier) < 1 << 32 and max(rescale.shift) < 1 << 8

    @property
    def record_bytes(self) -> int:
        return self.bias_bytes + 5 * self.scaled

    def encode(self, records: Records) -> bytes:
        if self.bias_dtype.is_float:
            return self.bias_dtype.pack(records.bias)
        fields = [packing.split_bytes(records.bias, self.bias_bytes)]
        if self.scaled:
            fields.append(packing.split_bytes(np.array(records.multiplier), 4))
            fields.append(packing.split_bytes(np.array(records.shift), 1))
        return np.hstack(fields).tobytes()

    def decode(self, chunks: Sequence[bytes]) -> Records:
        count = len(chunks[0]) // self.record_bytes
        if self.bias_dtype.is_float:
            return Records(self.bias_dtype.unpack(chunks[0], count))
        rows = np.frombuffer(chunks[0], np.uint8, count * self.record_bytes).reshape(count, -1)
        bias = packing.join_bytes(rows[:, : self.bias_bytes])
        if not self.scaled:
            return Records(bias)
        multipliers = packing.join_bytes(rows[:, self.bias_bytes : -1]) & 0xFFFF_FFFF
        return Records(bias, tuple(multipliers.tolist()), tuple(rows[:, -1].tolist()))


@dataclass(frozen=True)
class PackedTable:
    """The int8 or int16 entries of a TABLE."""

    dtype: DType

    def encode(self, table: Table) -> bytes:
        return self.dtype.pack(table.array)

    def decode(self, chunks: Sequence[bytes]) -> Primitive:
        return Table(tuple(self.dtype.unpack(chunks[0], len(chunks[0]) // self.dtype.itemsize).tolist()))
