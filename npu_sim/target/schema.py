"""What a target file may say. docs/targets.md explains each field."""

import math
from enum import StrEnum
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from npu_sim.fixedpoint.datapath import Datapath
from npu_sim.target.support import Support


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("input should be a number")
    return value


# The upper limits keep every product of these finite and exact.
_NUMBER = BeforeValidator(_not_a_flag)
Count = Annotated[int, Field(ge=1, le=1 << 24), _NUMBER]
Size = Annotated[int, Field(ge=1, le=1 << 40), _NUMBER]
Rate = Annotated[float, Field(ge=0.001, le=1_000_000), _NUMBER]
Duration = Annotated[float, Field(ge=0, le=1_000_000_000), _NUMBER]
Box = tuple[Count, Count, Count]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Dataflow(StrEnum):
    BLOCKS = "blocks"
    """Dot-product units that fill a block of accumulators. The others are systolic."""
    WEIGHT_STATIONARY = "weight-stationary"
    OUTPUT_STATIONARY = "output-stationary"
    INPUT_STATIONARY = "input-stationary"


class Array(Section):
    dataflow: Dataflow = Dataflow.BLOCKS
    rows: Count = 1
    columns: Count = 1
    cores: Count = 1
    micro_blocks: tuple[Box, ...] = Field(((1, 1, 1),), min_length=1)
    step_cycles: Count = 1
    weights_per_cycle: Rate | None = None


class Buffers(Section):
    input_bytes: Size
    accumulator_bytes: Size
    max_block: Box


class OutputStage(Section):
    """Cycles per element, for each path through the output stage and for each activation."""

    unary32: Duration
    binary32: Duration
    mul_to_32: Duration
    mul: Duration
    simple_add: Duration
    add: Duration
    max: Duration
    divide: Duration
    other: Duration
    clamp: Duration
    table: Duration


class Control(Section):
    operation_cycles: Duration
    dma_cycles: Duration
    operations_in_flight: Count = 2
    dmas_in_flight: Count = 1


class Npu(Section):
    configuration: str | None = None
    clock_mhz: Rate
    macs_per_cycle: Count
    array: Array
    buffers: Buffers
    output_cycles: OutputStage
    control: Control

    @model_validator(mode="after")
    def _array_has_these_macs(self) -> Self:
        array = self.array
        if array.dataflow is not Dataflow.BLOCKS:
            if array.rows * array.columns != self.macs_per_cycle:
                raise ValueError(
                    f"macs_per_cycle is {self.macs_per_cycle}, "
                    f"but array.rows x array.columns is {array.rows * array.columns}"
                )
            return self
        for box in array.micro_blocks:
            if self.macs_per_cycle % (outputs := array.cores * math.prod(box)):
                raise ValueError(
                    f"macs_per_cycle ({self.macs_per_cycle}) must be a multiple of the {outputs} outputs "
                    "that array.cores and array.micro_blocks give"
                )
        return self


class Store(Section):
    """A memory, as the NPU sees it through its bus."""

    size_bytes: Size
    bytes_per_cycle: Rate
    beat_bytes: Count = 16
    burst_bytes: Count = 64
    read_latency_cycles: Duration = 0
    write_latency_cycles: Duration = 0
    pending_reads: Count | None = None
    pending_writes: Count | None = None


class External(Store):
    writable: bool = True
    direct_access: bool = False


class Memories(Section):
    sram: Store
    external: External | None = None


class Host(Section):
    clock_mhz: Rate
    cycles_per_mac: Rate
    cycles_per_element: Rate
    call_cycles: Rate
    driver_overhead_us: Duration = 0


class Target(Section):
    version: Literal[1] = 1
    name: str
    description: str = ""
    datapath: Datapath = Datapath()
    support: Support
    npu: Npu
    memory: Memories
    host: Host
