"""The timing fields of an `[engine.NAME]` table."""

from npu_sim.target.fields import Count, Duration, Rate, Section


class StagePace(Section):
    """A stage of an engine's datapath that slows the operations which use it."""

    name: str
    elements_per_cycle: Rate | None = None
    latency_cycles: Duration = 0


class Pace(Section):
    elements_per_cycle: Rate | None = None
    """Of its input, for a vector, pooling or table engine."""
    start_cycles: Duration = 0
    """From the start of an operation to its first read."""
    latency_cycles: Duration = 0
    """The depth of the pipeline, from an element's arrival to its result."""
    reads_in_flight: Count | None = None
    """The bursts of its main input that may be requested and not yet consumed."""
    operand_reads_in_flight: Count | None = None
    """The same for each other operand."""
    slow_stages: tuple[StagePace, ...] = ()
