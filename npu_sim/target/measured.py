"""The record of a comparison with measurements, for a target's NPU or for its host's kernels."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from npu_sim.target.fields import NUMBER, Count, Duration, Section

_ROUNDING_PERCENT = 0.11
_SignedError = Annotated[float, Field(gt=-100, le=1_000_000_000), NUMBER]


class Validation(Section):
    """A comparison with measurements. It holds only while the timing fields have this `fingerprint`."""

    fingerprint: str
    """Spaces separate those of the placements of the weights that were measured."""
    against: str
    networks: Count | None = None
    layers: Count | None = None
    """The single layers that were measured, in place of whole networks or beside them."""
    held_out: bool = True
    stand_in: bool = False
    """Only similar hardware was measured, which gives a range but validates nothing."""
    median_error_percent: Duration
    worst_error_percent: Duration
    error_span_percent: tuple[_SignedError, _SignedError] | None = None
    """The least and the greatest of estimate / measured - 1. Left out, the worst error counts both ways."""
    pooled_span_percent: tuple[_SignedError, _SignedError] | None = None
    """The span on all chips together. It widens the range, since a few networks say little of the worst."""
    own_compiler_error_percent: Duration | None = None
    """Stored files may hold this. No result quotes it, since no board runs our compiler's programs."""
    unmeasured: tuple[str, ...] = ()
    """The kinds of work, such as "depthwise" or "int16", and the engines that no measurement covers."""

    def covers(self, fingerprint: str) -> bool:
        return fingerprint in self.fingerprint.split()

    @property
    def factors(self) -> tuple[float, float]:
        """The least and the greatest of measured / estimate, widened so that the estimate lies between."""
        worst = self.worst_error_percent
        # An estimate cannot be 100% low, so such an error is taken as the same ratio in both directions.
        low, high = -worst if worst < 100 else -100 * worst / (100 + worst), worst
        # Signs do not carry over to other hardware. A span that misses the worst error was only inherited.
        span = None if self.stand_in else self.error_span_percent
        if span and abs(max(map(abs, span)) - worst) <= _ROUNDING_PERCENT:
            low, high = min(*span, 0), max(*span, 0)
        if pooled := self.pooled_span_percent:
            low, high = min(low, *pooled), max(high, *pooled)
        return 100 / (100 + high), 100 / (100 + low)

    @model_validator(mode="after")
    def _measured_something(self) -> Self:
        if not (self.networks or self.layers):
            raise ValueError("networks or layers must say how many were measured")
        return self
