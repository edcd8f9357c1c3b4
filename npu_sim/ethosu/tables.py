"""The output stage's lookups, decoded from table RAM when an operation runs."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from npu_sim.ethosu.arithmetic import HardwareStage
from npu_sim.fixedpoint.activations import sigmoid_knots
from npu_sim.ir import Context, DType, Primitive, TensorType, WorkClass
from npu_sim.ir.ops.elementwise import Elementwise

SEGMENTS = 512
INTERPOLATED_BYTES = 4 * SEGMENTS
"""Each segment is an int16 base and an int16 slope."""


@dataclass(frozen=True)
class Lookup(HardwareStage, Elementwise):
    """256 entries, of which the first is for the input `lowest`."""

    name = "TABLE"
    work = WorkClass.LOOKUP

    dtype: DType
    lowest: int
    entries: bytes = field(default=b"", repr=False)

    @property
    def nbytes(self) -> int:
        return 256 * self.dtype.itemsize

    @property
    def points(self) -> np.ndarray:
        return self.dtype.unpack(self.entries, 256)

    def decode(self, chunks: Sequence[bytes]) -> Primitive:
        return Lookup(self.dtype, self.lowest, chunks[0])

    def compute(self, context: Context, inputs: Sequence[np.ndarray], result: TensorType) -> np.ndarray:
        return self.points[(inputs[0].astype(np.intp) - self.lowest) & 0xFF]


@dataclass(frozen=True)
class Interpolation(HardwareStage):
    """Straight segments over the int16 range. An int32 result keeps the 7 fraction bits."""

    name = "TABLE"
    work = WorkClass.LOOKUP
    nbytes = INTERPOLATED_BYTES

    entries: bytes = field(default=b"", repr=False)

    @functools.cached_property
    def segments(self) -> np.ndarray:
        """The bases, and the slopes."""
        return DType.INT16.unpack(self.entries, 2 * SEGMENTS).reshape(SEGMENTS, 2).T.astype(np.int64)

    @property
    def points(self) -> np.ndarray:
        """Where each segment starts, and where the last ends."""
        return np.append(self.segments[0], self.segments[:, -1].sum())

    def decode(self, chunks: Sequence[bytes]) -> Primitive:
        return type(self)(chunks[0])

    def compute(self, context: Context, inputs: Sequence[np.ndarray], result: TensorType) -> np.ndarray:
        exact = self._along(inputs[0].astype(np.int64), 7)
        return context.saturated(exact if result.dtype.bits == 32 else (exact + 64) >> 7, result.dtype)

    def _along(self, values: np.ndarray, fraction_bits: int) -> np.ndarray:
        limit = SEGMENTS // 2 << fraction_bits
        position = np.clip(values, -limit, limit - 1) + limit
        base, slope = self.segments[:, position >> fraction_bits]
        return (base << fraction_bits) + slope * (position & ((1 << fraction_bits) - 1))


@dataclass(frozen=True)
class TanhTable(Interpolation):
    """Takes units of 1/12288. tanh(x) = 2 sigmoid(2x) - 1, and the table holds sigmoid(i/24) - 1/2."""

    name = "TANH"

    def compute(self, context: Context, inputs: Sequence[np.ndarray], result: TensorType) -> np.ndarray:
        exact = self._along(inputs[0].astype(np.int64), 8)
        return context.saturated((exact + 128 - (inputs[0] < 0)) >> 8, result.dtype)


@dataclass(frozen=True)
class SigmoidTable(Interpolation):
    """Takes units of 1/12288, and gives 1 to 32767."""

    name = "SIGMOID"

    def compute(self, context: Context, inputs: Sequence[np.ndarray], result: TensorType) -> np.ndarray:
        exact = self._along(inputs[0].astype(np.int64), 9) + (1 << 24)
        return np.clip((exact + 512 - (inputs[0] < 0)) >> 10, 1, 32767).astype(result.dtype.numpy)


@functools.cache
def built_in_entries() -> bytes:
    """The segments that a U55 or U65 has in ROM, and that Vela loads into a U85."""
    upper = sigmoid_knots() - 0x8000
    points = np.concatenate([-upper[-1:], -upper[:0:-1], upper, upper[-1:]])
    return DType.INT16.pack(np.stack([points[:-1], np.diff(points)], axis=-1))
