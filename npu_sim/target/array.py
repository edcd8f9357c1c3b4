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
    """Dot-product units that fill a block of accumulators."""
    STRIPES = "stripes"
    """Dot-product units that hold one tap's weights while a stripe of consecutive pixels passes."""
    WEIGHT_STATIONARY = "weight-stationary"
    OUTPUT_STATIONARY = "output-stationary"
    INPUT_STATIONARY = "input-stationary"

    @property
    def is_systolic(self) -> bool:
        return self not in (Dataflow.BLOCKS, Dataflow.STRIPES)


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
    dense_weight_bits: Rate = 4.5
    """A standard decoder keeps its rate down to this many bits a weight. Below, it skips runs of zeros."""
    zero_run_speedup: Annotated[float, Field(ge=1, le=1_000_000), NUMBER] = 4
    """The most that it gains by that."""
    stripe_pixels: Count = 16
    """The pixels that share one load of weights. The last two stripes' worth go in halves."""
    min_stripe_cycles: Count = 1
    """The least time for one tap of a stripe, however few pixels it has."""
    result_cycles: Duration = 0
    """The time to deliver one pixel's results for one group of kernels."""
    result_buffer_pixels: Count | None = None
    """How many pixels' results can wait for delivery. A stripe's last pass needs room for all of its own."""
    latency_cycles: Duration = 0
    """From the start of a stripe's last pass to its first result."""
    sparsity: Literal["2:4"] | None = None
    """The pattern of zero weights that the array skips, at twice its dense rate."""
    int4_speedup: Count = 1
    """How many int4 weights a multiplier takes in place of one int8 weight."""


class Buffers(Section):
    input_bytes: Size
    accumulator_bytes: Size
    max_block: Box
    input_slice_bytes: Count = 32
    input_slices_kept: Annotated[int, Field(ge=0), NUMBER] | None = None
    max_sub_kernel: Count | None = None
    part_kernel_channels: Count = 16
    """The channels of a slice when several taps share a step."""
    input_word_bytes: Count = 8
    """A pixel takes whole words of the input buffer."""
    input_pixel_cycles: Duration = 0
    """The time to put a pixel into the input buffer, for each 16 bytes or fewer. Padding counts as pixels."""
    lead_slices: Duration = 1
    """How many slices the reader is ahead when the array starts. Below 1, it starts on part of a slice."""


class BlockSearch(Section):
    """How npu-sim's compiler chooses a block. No memory's speed enters, so a faster one never does harm."""

    depths: tuple[Count, ...] = Field(default=(16, 32, 48, 64, 128, 256), max_length=64)
    widths: tuple[Count, ...] = Field(default=(4, 8, 16, 32), max_length=64)
    """The candidates, beside the output's whole depth and width."""
    macs_per_byte: Duration = 24
    """A byte of traffic is taken to last as long as this many MACs."""
    traffic_share: Duration = 0.25
    """Traffic that the array hides still takes bandwidth from the DMA, so this part of it always counts."""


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
    reorder_factor: Rate = 2
    """How many times as long a transposed or reversed result takes."""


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
    record_lag: Annotated[float, Field(ge=0, le=1), NUMBER] = 0
    """A block's scale records are used only after its weights, so this share of the two does not overlap."""
    atom_bytes: Count | None = None
    """Feature maps lie in memory as planes with this many bytes of channels for each pixel."""
    direct_atoms: Count = 1
    """The array's reader puts pixels of up to this many atoms into its buffer as fast as they arrive."""
    gather_cycles: Duration = 0
    """Its time for each atom of a deeper pixel, which it gathers from several planes."""
    input_latency_cycles: Duration = 0
    """From the arrival of the last of an input until the array can read it from the buffer."""


class Control(Section):
    operation_cycles: Duration
    slice_cycles: Duration = 0
    dma_cycles: Duration
    operation_bytes: Duration = 0
    dma_bytes: Duration = 0
    command_bytes_per_cycle: Rate = 4
    blocking_issue: bool = False
    """The commands behind an operation wait until the array has finished the operation before it."""
    operations_in_flight: Count = 2
    dmas_in_flight: Count = 1


STRIPE_DEFAULTS: dict[str, Any] = {
    "buffers": {"input_bytes": 1, "accumulator_bytes": 1, "max_block": [1, 1, 1]},
    "output_cycles": {name: 0 for name, field in OutputCycles.model_fields.items() if field.is_required()},
}


class Npu(Section):
    configuration: EthosU | None = None
    clock_mhz: Rate
    macs_per_cycle: Count
    array: Array
    buffers: Buffers
    output_cycles: OutputCycles
    bus: Bus = Bus()
    control: Control
    block_search: BlockSearch = BlockSearch()
    count: Count = 1
    """Identical cores that share each operation. Every other field describes one of them."""
    memories: tuple[str, ...] | None = None
    """The memories that the array reads and writes by itself."""
    reads_in_flight: Count | None = None
    streams_into: str | None = None
    waits_for_input: bool = False
    """An operation loads its whole input and first weights into `memory.sram` before its arithmetic starts.

    Later weights load behind the arithmetic, as far ahead as the banks that the input leaves free allow.
    """

    @model_validator(mode="before")
    @classmethod
    def _stripes_need_no_blocks(cls, fields: Any) -> Any:
        """An array of stripes has no block buffers, and may leave its results to other engines."""
        match fields:
            case {"array": {"dataflow": Dataflow.STRIPES}}:
                return {**STRIPE_DEFAULTS, **fields}
        return fields

    @model_validator(mode="before")
    @classmethod
    def _count_macs(cls, fields: Any) -> Any:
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
