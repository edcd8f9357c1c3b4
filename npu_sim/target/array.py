"""A target's `[npu]` table: the main MAC array, with its buffers, output stage, bus and control."""

import math
from enum import StrEnum
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from npu_sim.target.fields import NUMBER, Box, Count, Duration, Rate, Section, Size

EthosU = Literal[
    "ethos-u55-32",
    "ethos-u55-64",
    "ethos-u55-128",
    "ethos-u55-256",
    "ethos-u65-256",
    "ethos-u65-512",
    "ethos-u85-128",
    "ethos-u85-256",
    "ethos-u85-512",
    "ethos-u85-1024",
    "ethos-u85-2048",
]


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
    depthwise_micro_blocks: tuple[Box, ...] = ()
    row_micro_block: Box | None = None
    step_cycles: Count = 1
    pads_taps: bool = False
    weight_load_cycles: Duration = 0
    weights_per_cycle: Rate | None = None
    fast_weights_per_cycle: Rate | None = None


class Buffers(Section):
    input_bytes: Size
    accumulator_bytes: Size
    max_block: Box
    input_slice_bytes: Count = 32
    input_slices_kept: Annotated[int, Field(ge=0), NUMBER] | None = None
    max_sub_kernel: Count | None = None


class OutputCycles(Section):
    """Cycles per element: for each path through the output stage, each activation and each wide result."""

    unary32: Duration
    binary32: Duration
    mul_to_32: Duration
    mul: Duration
    simple_add: Duration
    add: Duration
    max: Duration
    divide: Duration
    transcendental: Duration | None = None
    """EXP, LOG, TANH and their like on floats. Left out, they cost as much as `divide`: both iterate."""
    other: Duration
    clamp: Duration
    table: Duration
    result16: Duration = 0
    result32: Duration = 0
    result64: Duration = 0
    channel_multiple: Count = 1


class Bus(Section):
    """The NPU's side of its memory ports. A buffer limits the bytes that its reader has in flight."""

    latency_cycles: Duration = 0
    turnaround_cycles: Duration = 0
    slice_fetch_cycles: Duration = 0
    output_run_channels: Count | None = None
    command_buffer_bytes: Size | None = None
    dma_buffer_bytes: Size | None = None
    input_buffer_bytes: Size | None = None
    stream_buffer_bytes: Size | None = None
    weight_buffer_bytes: Size | None = None
    fast_weight_buffer_bytes: Size | None = None
    record_buffer_bytes: Size | None = None


class Control(Section):
    operation_cycles: Duration
    slice_cycles: Duration = 0
    dma_cycles: Duration
    operation_bytes: Duration = 0
    dma_bytes: Duration = 0
    operations_in_flight: Count = 2
    dmas_in_flight: Count = 1


class Npu(Section):
    configuration: EthosU | None = None
    clock_mhz: Rate
    macs_per_cycle: Count
    array: Array
    buffers: Buffers
    output_cycles: OutputCycles
    bus: Bus = Bus()
    control: Control

    @model_validator(mode="before")
    @classmethod
    def _count_systolic_macs(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and fields.get("macs_per_cycle") is None:
            match fields.get("array"):
                case {"rows": int(rows), "columns": int(columns)}:
                    return {**fields, "macs_per_cycle": rows * columns}
        return fields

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
        for box in filter(None, (*array.micro_blocks, *array.depthwise_micro_blocks, array.row_micro_block)):
            if self.macs_per_cycle % (outputs := array.cores * math.prod(box)):
                raise ValueError(
                    f"macs_per_cycle ({self.macs_per_cycle}) must be a multiple of the {outputs} outputs "
                    "that array.cores and array.micro_blocks give"
                )
        return self
