"""The schema of a target file. docs/targets.md explains each field."""

import math
from enum import StrEnum
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from npu_sim.fixedpoint.datapath import Datapath
from npu_sim.target.support import Support


def _refuse_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("input should be a number")
    return value


# The upper limits keep every product of these finite and exact.
_NUMBER = BeforeValidator(_refuse_bool)
Count = Annotated[int, Field(ge=1, le=1 << 24), _NUMBER]
Size = Annotated[int, Field(ge=1, le=1 << 40), _NUMBER]
Rate = Annotated[float, Field(ge=0.001, le=1_000_000), _NUMBER]
Duration = Annotated[float, Field(ge=0, le=1_000_000_000), _NUMBER]
Box = tuple[Count, Count, Count]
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
    input_slices_kept: Annotated[int, Field(ge=0), _NUMBER] | None = None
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


class MemorySpec(Section):
    """A memory, as the NPU sees it through its bus."""

    size_bytes: Size
    bytes_per_cycle: Rate
    duplex: bool = False
    rate_window_cycles: Duration = 0
    open_share: Annotated[float, Field(ge=0.01, le=1), _NUMBER] = 1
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


class Host(Section):
    clock_mhz: Rate
    cycles_per_mac: Rate
    cycles_per_element: Rate
    call_cycles: Rate
    driver_overhead_us: Duration = 0
    runtime: Literal["tflite-micro", "litert"] = "tflite-micro"
    """What runs a TFLite model on the host of an Ethos-U."""


class Validation(Section):
    """A comparison with measurements. It holds only while the timing fields have this `fingerprint`."""

    fingerprint: str
    against: str
    networks: Count
    held_out: bool = True
    median_error_percent: Duration
    worst_error_percent: Duration
    own_compiler_error_percent: Duration | None = None
    """Stored files may hold this. No result quotes it, since no board runs our compiler's programs."""


class Target(Section):
    version: Literal[1] = 1
    name: str
    description: str = ""
    compiler: Literal["npu-sim", "vela"] | None = None
    """What this hardware is deployed with. Left out, it is Vela for an Ethos-U and ours for any other."""
    datapath: Datapath = Datapath()
    support: Support
    npu: Npu
    memory: Memories
    host: Host
    validation: Validation | None = None

    @model_validator(mode="after")
    def _vela_has_an_ethos_u(self) -> Self:
        if self.compiler == "vela" and self.npu.configuration is None:
            raise ValueError("compiler is 'vela', which needs an Ethos-U in npu.configuration")
        return self
