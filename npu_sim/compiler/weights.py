"""Encodes a convolution's constant weights and scale records, in the chunks that its tiles read."""

import itertools
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from npu_sim.compiler.buffers import aligned, cut_axis
from npu_sim.ir import DType, Shape, WorkClass, ops
from npu_sim.ir.sizes import ceil_div
from npu_sim.machine.encodings import Encoded, Encoding, PackedRecords, PackedWeights, Records, deflate
from npu_sim.machine.memory import Memory, Region, View
from npu_sim.machine.weight_layouts import SparseWeights, StripedWeights
from npu_sim.target.array import Dataflow
from npu_sim.target.schema import Target

GROUP_CHANNELS = 16
"""Channels are compressed in groups of this many, so that a chunk can start at any group."""

_SMALL_WEIGHTS_BYTES = 2048
_PREFETCH_DIVISOR = 4


@dataclass(frozen=True, eq=False)
class WeightChunk:
    """The encoded weights of a range of output channels, followed by their scale records, if any."""

    region: Region
    weights: Encoding[np.ndarray]
    weight_bytes: int
    records: PackedRecords | None
    record_bytes: int

    def read_from(self, region: Region) -> tuple[Encoded[np.ndarray], Encoded[Records] | None]:
        """How an operation reads the chunk from `region`: its own, or a buffer that holds a copy."""
        weights = View.of_bytes(region, 0, self.weight_bytes)
        records = View.of_bytes(region, aligned(self.weight_bytes), self.record_bytes)
        return Encoded((weights,), self.weights), Encoded((records,), self.records) if self.records else None


class ConstantWeights:
    """The weights are stored in the narrowest type and the layout that the target's array reads."""

    def __init__(
        self,
        name: str,
        operator: ops.Weighted,
        values: np.ndarray,
        dtype: DType,
        records: tuple[Records, PackedRecords] | None,
        memory: Memory,
        target: Target,
    ) -> None:
        self.name, self.memory = name, memory
        self.shape: Shape = values.shape
        self.channels = operator.channels(values.shape)[1]
        self._axis = 2 if isinstance(operator, ops.DepthwiseConv2d) else 0
        self._by_channel = np.moveaxis(values, self._axis, 0)
        self._per_row = self.channels // len(self._by_channel)
        self._row_size = self._by_channel[0].size
        self.group = GROUP_CHANNELS * self._per_row
        array = self._array = target.npu.array
        is_symmetric, mixes_channels = operator.weight_zp == 0, operator.work is WorkClass.CONVOLUTION
        narrows = array.int4_speedup > 1 and dtype is DType.INT8 and is_symmetric and _fits_int4(values)
        self._dtype = DType.INT4 if narrows else dtype
        self.bits = self._dtype.bits
        self.is_sparse = (
            bool(array.sparsity) and mixes_channels and is_symmetric and SparseWeights.can_hold(values)
        )
        self._compress = target.support.compressed_weights and not self.is_sparse
        self._is_striped = array.dataflow is Dataflow.STRIPES and mixes_channels and values.size > 0
        self._record_layout = records[1] if records else None
        self._records = records[1].encode(records[0]) if records else b""
        self._record_bytes = records[1].record_bytes if records else 0
        self._encoded = cache(self._encode)
        self.size = cache(self._size)
        self.chunk_sizes = cache(self._chunk_sizes)

    @property
    def layout(self) -> Hashable:
        """All that decides how a chunk is stored and timed, besides `compressed_sizes`."""
        stored = self._dtype, self.is_sparse, self._compress, self._is_striped, self._record_bytes
        return self.shape, self._axis, self.channels, self.memory, *stored

    @cached_property
    def compressed_sizes(self) -> tuple[int, ...]:
        """The bytes of each group, if they depend on its values."""
        return tuple(map(len, self._groups)) if self._compress else ()

    @cached_property
    def least_density(self) -> int:
        """The fewest bytes for each channel, in any chunk of whole sums."""
        groups = cut_axis(self.channels, self.group)
        plain = self.encoded_bytes(groups[0], self.shape[-1]) // len(groups[0])
        return min([plain, *(n // len(each) for n, each in zip(self.compressed_sizes, groups, strict=False))])

    @cached_property
    def prefetched(self) -> range:
        """The output channels whose weights may be prefetched while the previous layer is still running."""
        if self.size(range(self.channels)) <= _SMALL_WEIGHTS_BYTES:
            return range(self.channels)
        return range(min(ceil_div(self.channels, _PREFETCH_DIVISOR * self.group) * self.group, self.channels))

    def _size(self, channels: range, depth: int | None = None) -> int:
        """The bytes of a chunk, over `depth` of the input channels or all of them."""
        return aligned(self.encoded_bytes(channels, depth)) + aligned(self.record_bytes(channels))

    def record_bytes(self, channels: range) -> int:
        return len(channels) * self._record_bytes

    def encoded_bytes(self, channels: range, depth: int | None = None) -> int:
        """Those of a chunk's weights, without its scale records."""
        if depth is None and (groups := self._groups_of(channels)):
            return self._group_starts[groups.stop] - self._group_starts[groups.start]
        if self.is_sparse:
            return SparseWeights(
                (len(channels), *self.shape[1:-1], depth or self.shape[-1]), self._dtype
            ).nbytes
        return self.plain_bytes(channels, depth)

    def plain_bytes(self, channels: range, depth: int | None = None) -> int:
        count = self._row_size * (len(channels) // self._per_row)
        return self._dtype.packed_size(count if depth is None else count // self.shape[-1] * depth)

    def _chunk_sizes(self, first: int, channels: int, depth: int | None) -> list[int]:
        """The sizes of the chunks of `channels` channels each, from channel `first` on."""
        starts = range(first, self.channels, channels)
        return [self.size(range(at, min(at + channels, self.channels)), depth) for at in starts]

    def chunk(self, channels: range, part: range | None = None) -> WeightChunk:
        return self._encoded(channels, part)

    def _encode(self, channels: range, part: range | None) -> WeightChunk:
        values = self._by_channel[channels.start // self._per_row : channels.stop // self._per_row]
        values = values if part is None else values[..., part.start : part.stop]
        groups = self._groups_of(channels) if part is None else None
        encoding: Encoding[np.ndarray]
        if not groups and (layout := self._array_layout(values.shape)):
            encoding, weights = layout, layout.encode(values)
        else:
            shape = (*values.shape[1 : 1 + self._axis], len(values), *values.shape[1 + self._axis :])
            encoding = PackedWeights(shape, self._dtype, self._axis, compressed=bool(groups))
            weights = b"".join(self._groups[groups]) if groups else self._dtype.pack(values)
        records = self._records[channels.start * self._record_bytes : channels.stop * self._record_bytes]
        contents = b"".join(data.ljust(aligned(len(data)), b"\0") for data in (weights, records))
        region = Region(f"{self.name}: weights", self.memory, len(contents), contents)
        return WeightChunk(region, encoding, len(weights), self._record_layout, len(records))

    def _array_layout(self, shape: Shape) -> SparseWeights | StripedWeights | None:
        """None for an array that reads weights in the model's own order."""
        if self.is_sparse:
            return SparseWeights(shape, self._dtype)
        if not self._is_striped:
            return None
        kernels = max(self._array.columns // self._dtype.itemsize, 1)
        return StripedWeights(shape, self._dtype, kernels, self._array.rows)

    def _groups_of(self, channels: range) -> slice | None:
        """The compressed groups that make up `channels`. Other cuts are stored uncompressed."""
        on_edges = channels.start % self.group == 0 and (
            channels.stop % self.group == 0 or channels.stop == self.channels
        )
        if not (self._compress and on_edges):
            return None
        return slice(channels.start // self.group, ceil_div(channels.stop, self.group))

    @cached_property
    def _groups(self) -> list[bytes]:
        starts = range(0, len(self._by_channel), GROUP_CHANNELS)
        return [deflate(self._dtype.pack(self._by_channel[at : at + GROUP_CHANNELS])) for at in starts]

    @cached_property
    def _group_starts(self) -> list[int]:
        return [0, *itertools.accumulate(self.compressed_sizes)]


def _fits_int4(values: np.ndarray) -> bool:
    least, greatest = DType.INT4.range
    return bool(least <= values.min(initial=0) and values.max(initial=0) <= greatest)
