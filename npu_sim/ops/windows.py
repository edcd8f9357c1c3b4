"""The geometry of a window that slides over the middle axes of a channels-last tensor."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from npu_sim import limits
from npu_sim.ir import Shape, require
from npu_sim.ops.rules import require_values


@dataclass(frozen=True)
class Window:
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    pad: tuple[int, ...]
    """Before and after, for each axis in turn."""

    @property
    def reach(self) -> Shape:
        """The extent of the dilated kernel."""
        return tuple((taps - 1) * gap + 1 for taps, gap in zip(self.kernel, self.dilation, strict=True))

    def output_extents(self, extents: Sequence[int]) -> Shape:
        """TOSA's rule: the last window must end exactly at the end of the padded input."""
        axes = len(extents)
        require_values("kernel", self.kernel, axes, least=1)
        require_values("stride", self.stride, axes, least=1)
        require_values("dilation", self.dilation, axes, least=1)
        require_values("pad", self.pad, 2 * axes, least=0)
        padded = self._padded(extents)
        limits.check_shape("padded input", padded)
        for extent, reach, stride in zip(padded, self.reach, self.stride, strict=True):
            require(extent >= reach, f"the kernel spans {reach}, more than the padded input's {extent}")
            require(
                (extent - reach) % stride == 0,
                f"stride {stride} must divide the padded input's {extent} less the kernel's span of {reach}",
            )
        return tuple((e - r) // s + 1 for e, r, s in zip(padded, self.reach, self.stride, strict=True))

    def taps(self, values: np.ndarray, fill: float = 0) -> Iterator[np.ndarray]:
        """For each kernel position in row-major order, what it sees at every output position."""
        extents = values.shape[1:-1]
        padded_extents = self._padded(extents)
        padded = values
        if any(self.pad):
            padded = np.full((values.shape[0], *padded_extents, values.shape[-1]), fill, values.dtype)
            inside = (
                slice(before, before + size) for before, size in zip(self.pad[::2], extents, strict=True)
            )
            padded[:, *inside] = values
        per_axis = [
            [slice(tap * gap, tap * gap + extent - reach + 1, stride) for tap in range(taps)]
            for taps, gap, stride, reach, extent in zip(
                self.kernel, self.dilation, self.stride, self.reach, padded_extents, strict=True
            )
        ]
        for position in itertools.product(*per_axis):
            yield padded[:, *position]

    def _padded(self, extents: Sequence[int]) -> Shape:
        return tuple(size + sum(self.pad[2 * axis : 2 * axis + 2]) for axis, size in enumerate(extents))
