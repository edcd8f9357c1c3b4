"""The geometry of a window that slides over the middle axes of a channels-last tensor."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from npu_sim import limits
from npu_sim.ir import Shape, access, require
from npu_sim.ir.access import Axes, AxisDependence, AxisKind
from npu_sim.ir.ops.rules import require_values


class Tap(NamedTuple):
    """One kernel position, with the slice of the input that it reads and that of the output it feeds."""

    position: tuple[int, ...]
    source: tuple[slice, ...]
    result: tuple[slice, ...]


@dataclass(frozen=True)
class Window:
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    pad: tuple[int, ...]
    """Before and after, for each axis in turn."""
    ends_exactly: bool = True
    """TOSA's rule: the last window must end at the end of the padded input, and leave nothing over."""

    @property
    def size(self) -> int:
        return math.prod(self.kernel)

    @property
    def reach(self) -> Shape:
        """The extent of the dilated kernel."""
        return tuple((taps - 1) * gap + 1 for taps, gap in zip(self.kernel, self.dilation, strict=True))

    def output_extents(self, extents: Sequence[int]) -> Shape:
        axes = len(extents)
        require_values("kernel", self.kernel, axes, least=1)
        require_values("stride", self.stride, axes, least=1)
        require_values("dilation", self.dilation, axes, least=1)
        require_values("pad", self.pad, 2 * axes, least=0)
        padded = self._padded(extents)
        limits.check_limit(f"the size of kernel {list(self.kernel)}", self.size, limits.KERNEL_POSITIONS)
        limits.check_limit(f"a side of kernel {list(self.kernel)}", max(self.kernel), limits.KERNEL_EXTENT)
        for extent, reach, stride in zip(padded, self.reach, self.stride, strict=True):
            require(extent >= reach, f"the kernel spans {reach}, more than the padded input's {extent}")
            require(
                (extent - reach) % stride == 0 or not self.ends_exactly,
                f"stride {stride} must divide the padded input's {extent} less the kernel's span of {reach}",
            )
        return tuple((e - r) // s + 1 for e, r, s in zip(padded, self.reach, self.stride, strict=True))

    def axes(self, data: Shape, channels: AxisDependence) -> Axes:
        """The access pattern of an input that this window slides over, given how its channels are read."""
        spatial = []
        for at, (before, reach) in enumerate(zip(self.pad[::2], self.reach, strict=True)):
            taps = range(-before, reach - before, self.dilation[at])
            step, ends = self.stride[at], (taps[0], taps[-1])
            spatial.append(AxisDependence(AxisKind.WINDOWED, data[1 + at], 1 + at, step, *ends, taps=taps))
        return (access.identical(data[0], 0), *spatial, channels)

    def taps(self, extents: Sequence[int]) -> Iterator[Tap]:
        """The kernel positions, in row-major order, that read more than padding.

        Padding may be thousands of times larger than the input, so it is never built.
        """
        axes = zip(
            extents,
            self._padded(extents),
            self.pad[::2],
            self.kernel,
            self.stride,
            self.dilation,
            strict=True,
        )
        for parts in itertools.product(*itertools.starmap(_axis_taps, axes)):
            position, source, result = zip(*parts, strict=True)
            yield Tap(position, (slice(None), *source), (slice(None), *result))

    def most_seen(self, extents: Sequence[int]) -> int:
        """A bound on the input elements that one window covers."""
        return math.prod(map(min, self.kernel, extents))

    def along(self, axis: int) -> "Window":
        """This window on one axis, and a single element on the others."""

        def kept(values: tuple[int, ...], other: int, each: int = 1) -> tuple[int, ...]:
            return tuple(value if at // each == axis else other for at, value in enumerate(values))

        return Window(
            kept(self.kernel, 1), kept(self.stride, 1), kept(self.dilation, 1), kept(self.pad, 0, 2)
        )

    def _padded(self, extents: Sequence[int]) -> Shape:
        return tuple(size + sum(self.pad[2 * axis : 2 * axis + 2]) for axis, size in enumerate(extents))


def _axis_taps(
    extent: int, padded: int, before: int, taps: int, stride: int, dilation: int
) -> list[tuple[int, slice, slice]]:
    outputs = (padded - (taps - 1) * dilation - 1) // stride + 1
    pairs = strided_overlaps(outputs, stride, np.arange(taps) * dilation - before, extent)
    return [(tap, source, result) for tap, result, source in pairs]


def strided_overlaps(
    count: int, stride: int, offsets: np.ndarray, extent: int
) -> list[tuple[int, slice, slice]]:
    """For each offset, those of `count` positions p at which p * stride + offset lies within `extent`.

    Gives the offset's index, the positions and where they lie. An offset that has none is left out.
    """
    firsts = np.maximum(-(offsets // stride), 0)
    ends = np.minimum((extent - 1 - offsets) // stride + 1, count)
    kept = np.flatnonzero(ends > firsts)
    rows = zip(kept.tolist(), offsets[kept].tolist(), firsts[kept].tolist(), ends[kept].tolist(), strict=True)
    return [
        (index, slice(first, end), slice(offset + first * stride, offset + end * stride, stride))
        for index, offset, first, end in rows
    ]
