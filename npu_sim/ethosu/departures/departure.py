"""What is reported about a layer whose result in the command stream is not the source model's."""

from dataclasses import dataclass

from npu_sim.ir import Layer
from npu_sim.serialization import Serializable

ROUNDING_LSB = 1
"""Vela rounds a few constants and results in its own way, which moves a value by this much."""


@dataclass(frozen=True)
class Departure(Serializable):
    """`count` of a layer's `elements` values differ from what the source makes of the same inputs."""

    layer: Layer
    cause: str | None
    """None if it is none of Vela's known departures."""
    count: int
    elements: int
    largest_error: int | float
    """In LSB."""
    is_miscompiled: bool
    """Whether that is more than rounding explains."""
    measured_at: Layer | None = None
    """If the layer's own result could not be picked out of the stream: the later layer that the figures
    are for. The fault is then in `layer` or, less probably, in a layer between the two."""

    @property
    def extent(self) -> str:
        where = f" at {self.measured_at}, the next result that could be read" if self.measured_at else ""
        size = f"by up to {self.largest_error:,.0f} LSB"
        return f"{self.count:,} of {self.elements:,} values differ, {size}{where}"

    @property
    def explanation(self) -> str:
        return self.cause or "none of Vela's known departures explains it"

    def __str__(self) -> str:
        return f"{self.layer}: {self.extent}; {self.explanation}"
