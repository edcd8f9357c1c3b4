"""The memory layouts of Ethos-U weight streams and of bias and scale records."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from npu_sim.ethosu.stream import stream_error
from npu_sim.fixedpoint import packing
from npu_sim.ir import RuleError
from npu_sim.ir.sizes import round_up
from npu_sim.machine.encodings import Records

RECORD_BYTES = 10
EMPTY = -1
"""A tap slot that is padding."""


class CommandLocation(NamedTuple):
    """The command that an encoding belongs to, for messages."""

    operator: object
    offset: int


@dataclass(frozen=True, kw_only=True)
class WeightOrder:
    """The order in which the MAC array takes weights. Slowest first, a stream runs through:

    output blocks, input blocks, sub-kernels, passes over the input block, output micro-blocks,
    tap slots, groups of inputs, the micro-block's output channels, the group's input channels.
    """

    shape: tuple[int, int, int, int]
    """Output channels, height, width, and input channels (1 for depthwise)."""
    depthwise: bool
    sub_kernels: tuple[tuple[int, ...], ...]
    """The tap in each slot, counted row by row in the whole kernel."""
    block_depth: int
    micro_block_depth: int
    input_block_depth: int
    pass_depth: int
    group_depth: int
    streams: int
    interleave: int
    """The streams take turns, with this many output channels each."""
    equal_streams: bool = False
    """A stream goes on with padding after its last channel, for as long as any other has one."""
    turns_back: bool = False
    """Every other output block takes the input blocks in reverse."""
    fast_turn: int = 0
    """If set, the streams are merged into one for the fast decoder, with this many weights in a turn."""
    place: CommandLocation = field(compare=False)

    def decode(self, chunks: Sequence[bytes]) -> np.ndarray:
        """[output, height, width, input] or, for depthwise, [height, width, channel, 1]."""
        outputs, height, width, inputs = self.shape
        # Padding lands in one more output channel, one more tap, and inputs beyond the last.
        weights = np.zeros((outputs + 1, height * width + 1, round_up(inputs, self.pass_depth)), np.int16)
        try:
            sequences = self._sequences(chunks)
        except RuleError as broken:
            raise stream_error(*self.place, broken) from None
        for stream, sequence in enumerate(sequences):
            self._scatter(sequence, stream, weights)
        dense = weights[:outputs, :-1, :inputs].reshape(self.shape)
        return np.ascontiguousarray(dense.transpose(1, 2, 0, 3) if self.depthwise else dense)

    def _sequences(self, chunks: Sequence[bytes]) -> list[np.ndarray]:
        from npu_sim.ethosu import compression  # Imported late, so that an estimate does not load Numba.

        per_channel = sum(map(len, self.sub_kernels)) * round_up(self.shape[3], self.pass_depth)
        counts = [per_channel * sum(map(len, self._blocks(stream))) for stream in range(self.streams)]
        if not self.fast_turn:
            return [compression.decode_standard(*pair) for pair in zip(chunks, counts, strict=True)]
        turns = compression.decode_fast(chunks[0], sum(counts)).reshape(-1, self.streams, self.fast_turn)
        return [turns[:, stream].ravel() for stream in range(self.streams)]

    def _blocks(self, stream: int) -> Iterator[np.ndarray]:
        """The output channels that a stream carries in each block, with those of the padding."""
        outputs = self.shape[0]
        for first in range(0, outputs, self.block_depth):
            depth = min(self.block_depth, outputs - first)
            offsets = np.arange(round_up(depth, self.micro_block_depth))
            own = offsets[offsets // self.interleave % self.streams == stream]
            if not self.equal_streams:
                own = own[: round_up(np.count_nonzero(own < depth), self.micro_block_depth // self.streams)]
            yield np.minimum(first + own, outputs)

    def _scatter(self, sequence: np.ndarray, stream: int, weights: np.ndarray) -> None:
        lanes, groups = self.micro_block_depth // self.streams, self.pass_depth // self.group_depth
        starts, position = range(0, weights.shape[2], self.input_block_depth), 0
        for number, channels in enumerate(self._blocks(stream)):
            block = np.zeros((len(channels), *weights.shape[1:]), np.int16)
            backwards = self.turns_back and number % 2
            for first, taps in itertools.product(starts[::-1] if backwards else starts, self.sub_kernels):
                depth = min(self.input_block_depth, weights.shape[2] - first)
                axes = (depth // self.pass_depth, len(channels) // lanes, len(taps), groups, lanes)
                size = math.prod(axes) * self.group_depth
                part = sequence[position : position + size].reshape(*axes, self.group_depth)
                by_channel = part.transpose(1, 4, 2, 0, 3, 5).reshape(len(channels), len(taps), depth)
                block[:, taps, first : first + depth] = by_channel
                position += size
            weights[channels] = block


@dataclass(frozen=True)
class ScaleRecords:
    """A bias and a multiplier in 8 or 9 bytes, then a shift. Cores take the channels in turn."""

    channels: int
    bias_bytes: int
    shift_byte: int

    def decode(self, chunks: Sequence[bytes]) -> Records:
        rows = np.zeros((self.channels, RECORD_BYTES), np.uint8)
        for core, chunk in enumerate(chunks):
            own = rows[core :: len(chunks)]
            own[...] = np.frombuffer(chunk, np.uint8, own.size).reshape(own.shape)
        multipliers = packing.join_bytes(rows[:, self.bias_bytes : self.shift_byte]) & 0xFFFF_FFFF
        shifts = rows[:, self.shift_byte] & 0x3F
        bias = packing.join_bytes(rows[:, : self.bias_bytes])
        return Records(bias, tuple(multipliers.tolist()), tuple(shifts.tolist()))


def padded_taps(taps: Sequence[int], multiple: int) -> tuple[int, ...]:
    return (*taps, *[EMPTY] * (-len(taps) % multiple))
