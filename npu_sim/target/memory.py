"""A target's `[memory]` tables."""

from typing import Annotated

from pydantic import Field

from npu_sim.target.fields import NUMBER, Count, Duration, Rate, Section, Size


class MemorySpec(Section):
    """A memory, as the NPU sees it through its bus."""

    size_bytes: Size
    bytes_per_cycle: Rate
    duplex: bool = False
    rate_window_cycles: Duration = 0
    open_share: Annotated[float, Field(ge=0.01, le=1), NUMBER] = 1
    beat_bytes: Count = 16
    burst_bytes: Count = 64
    read_latency_cycles: Duration = 0
    write_latency_cycles: Duration = 0
    pending_reads: Count | None = None
    pending_writes: Count | None = None


class External(MemorySpec):
    writable: bool = True
    direct_access: bool = False


class Memories(Section):
    sram: MemorySpec
    external: External | None = None
