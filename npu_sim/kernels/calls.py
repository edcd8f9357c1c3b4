"""The arguments of each kernel. Python fills in a call once; native code reads it as a row of int64.

Activations of 8 and 16 bits are held unsigned, a signed type with half its range added, because
the processors' dot products multiply unsigned bytes by signed ones. A call covers a group of samples,
which lie end to end in each buffer. Counts are for one sample.
"""

from enum import IntEnum
from typing import Any, NamedTuple

from npu_sim.kernels.instructions import Address as Address

WORD_VECTORS = 2
"""The vectors of channels in a panel of the word GEMM."""
TRANSPOSE_EDGE = 8
GATHER_BYTES = 32
"""The gather kernel copies this much at once, and so reads past the end of a row."""


class ScaleMode(IntEnum):
    """What the output stage does with a finished int32 sum."""

    NONE = 0
    """Store it as it is."""
    UNIFORM = 1
    """(sum * multiplier + addend) >> 32 >> shift"""
    SIGNED = 2
    """The same after a left shift, with another addend for negative sums."""
    FLOAT = 3
    """rint(float32(sum) * multiplier)"""


class ScaleVector(IntEnum):
    """The vectors that scale one vector of sums. Even and odd lanes are apart, as products take 64 bits."""

    EVEN_MULTIPLIER = 0
    ODD_MULTIPLIER = 1
    EVEN_ADDEND = 2
    ODD_ADDEND = 3
    SHIFT = 4
    LEFT_SHIFT = 5
    EVEN_NEGATIVE_ADDEND = 6
    ODD_NEGATIVE_ADDEND = 7


class Requantize(NamedTuple):
    scaling: int
    zero_point: int = 0
    low: int = 0
    high: int = 255


class DotProduct(NamedTuple):
    """What the GEMM and depthwise kernels share. A row is the sum of source[row + tap] * weight.

    A panel holds all that a few vectors of channels need: their biases, then for each four taps a
    vector of weights with four bytes a lane, then their `ScaleVector`s. Where an instruction set's
    `lane_taps` is 2, such a *quad* is two taps of int16.
    """

    source: Address
    rows: Address
    """int32 offsets, for a whole group of samples and on to the end of the last tile."""
    row_count: int
    taps: Address
    quad_count: int
    panels: Address
    panel_bytes: int
    output: Address
    row_length: int
    stage: Requantize


class GemmCall(NamedTuple):
    """A row is an output position. Each int32 offset in `taps` stands for four neighbouring bytes."""

    product: DotProduct
    panel_count: int
    vectors: int
    tile_rows: int
    band_rows: int
    """The cache block: this many rows are multiplied by every panel before the next are read."""


class DepthwiseCall(NamedTuple):
    """A row is a line of the image, made a register of bytes at a time. Each tap has its own offset."""

    product: DotProduct
    spans: Address
    """int32 pairs: where a register's bytes start in the line, and the panel for their channels."""
    span_count: int


class WordGemmCall(NamedTuple):
    """As `GemmCall`, for signed int16 on both sides. Each offset in `taps` stands for two neighbours.

    A panel is its int64 biases, then for each tap `WORD_VECTORS` vectors with two weights a lane.
    """

    source: Address
    rows: Address
    row_count: int
    """Of one batch."""
    batches: int
    """Each batch has its own panels. 0 means that all samples are one batch."""
    taps: Address
    passes: Address
    """int32 pairs: how many taps to sum in int32, and how far to shift the total left before adding them."""
    pass_count: int
    panels: Address
    panel_bytes: int
    panel_count: int
    band_rows: int
    output: Address
    itemsize: int
    row_length: int


class PackCall(NamedTuple):
    """Makes the panels of a `WordGemmCall` from matrices [depth, width] of activations.

    int16 is split, so that its sums fit int32 for longer: first all the high bytes, then the low ones.
    """

    source: Address
    itemsize: int
    zero: int
    """The zero point as it is held."""
    batches: int
    depth: int
    width: int
    panels: Address
    panel_bytes: int
    panel_count: int


class FloatGemmCall(NamedTuple):
    """As `GemmCall`, in float64. A tap is `depth` neighbouring values.

    A panel is a vector of biases, then one of weights for each of those values.
    """

    source: Address
    rows: Address
    row_count: int
    taps: Address
    tap_count: int
    depth: int
    panels: Address
    panel_bytes: int
    panel_count: int
    output: Address
    row_length: int


class FloatDepthwiseCall(NamedTuple):
    """Sums source[row + tap + channel] * weights[tap, channel] from float32 to float64, then the bias."""

    source: Address
    rows: Address
    row_count: int
    taps: Address
    tap_count: int
    weights: Address
    """For each vector of channels: its biases, then its weights for each tap."""
    output: Address
    channels: int


class ConvertCall(NamedTuple):
    """Bytes to int16, float32 to float64, or float64 to float32 or float16."""

    source: Address
    source_itemsize: int
    output: Address
    output_itemsize: int
    length: int


class CopyCall(NamedTuple):
    """Copies runs of equal length."""

    source: Address
    source_stride: int
    output: Address
    output_stride: int
    runs: Address
    """int32 pairs: the offset in the source and in the output."""
    run_count: int
    run_bytes: int


class TransposeCall(NamedTuple):
    """Transposes squares of `TRANSPOSE_EDGE` elements a side. Pitches are the bytes from row to row."""

    source: Address
    output: Address
    sample_bytes: int
    itemsize: int
    corners: Address
    """int32 pairs: the offset in the source and in the output."""
    corner_count: int
    source_pitch: int
    output_pitch: int


class GatherCall(NamedTuple):
    """Copies the rows that int32 indices name. It gives up at an index that is out of range."""

    source: Address
    sample_stride: int
    batches: int
    row_count: int
    row_bytes: int
    indices: Address
    index_count: int
    """Of one batch."""
    output: Address


class TransferCall(NamedTuple):
    """Copies samples between a buffer and the caller's array, whose address is in `port`."""

    port: Address
    buffer: Address
    sample_bytes: int
    flip: int
    """Sign bits to invert, as a pattern of two bytes."""
    inward: int
    sample_stride: int
    """0 for a state, whose one value each sample reads and then replaces."""


class QuantizeCall(NamedTuple):
    """float32 to bytes."""

    source: Address
    output: Address
    length: int
    scale: Address
    zero_point: int
    ties_away: int


class LookupCall(NamedTuple):
    """table[first], or table[256 * first + second]. Indices are bytes."""

    first: Address
    second: Address
    table: Address
    output: Address
    length: int
    itemsize: int


class BilinearCall(NamedTuple):
    """The same as a `LookupCall` of two bytes, mostly by a formula; see `npu_sim.kernels.formulas`."""

    first: Address
    second: Address
    table: Address
    output: Address
    length: int
    formula: Address
    """float32: the terms for 1, a, b and a * b; the least and greatest result; the trusted distance."""


class ReduceCall(NamedTuple):
    """For each row, the greatest or the int64 sum of source[row + tap + channel] over the taps."""

    source: Address
    itemsize: int
    source_stride: int
    rows: Address
    row_count: int
    taps: Address
    tap_count: int
    channels: int
    output: Address
    sums: int


class RowReduction(IntEnum):
    SUM = 0
    """As int64, of the values as they are held."""
    MAXIMUM = 1
    MINIMUM = 2
    ARGMAX = 3


class RowsCall(NamedTuple):
    """Reduces each run of `length` neighbouring values."""

    reduction: int
    source: Address
    itemsize: int
    row_count: int
    length: int
    output: Address


class ChainCall(NamedTuple):
    """Integer operations in int32, a block at a time; see `npu_sim.kernels.instructions`."""

    length: int
    instruction_count: int
    instructions: Any
    """A tuple of them. They follow the count, end to end."""


class Opcode(IntEnum):
    COPY = 0
    ADD = 1
    SUBTRACT = 2
    MULTIPLY = 3
    MAXIMUM = 4
    MINIMUM = 5
    AND = 6
    OR = 7
    XOR = 8
    EQUAL = 9
    GREATER = 10
    GREATER_EQUAL = 11
    SELECT = 12
    COUNT_LEADING_ZEROS = 13
    JOIN_HALVES = 14
    SHIFT_LEFT = 15
    SHIFT_RIGHT = 16
    SHIFT_RIGHT_UNSIGNED = 17
    SHIFT_RIGHT_ROUNDING = 18
    SCALE = 19
    SCALE_FLOAT32 = 20
    SCALE_FLOAT64 = 21
    INTERPOLATE = 22
    DIVIDE = 23
    ACCUMULATE = 24
    """Count the values outside [low, high], and wrap to `parameter` bits."""


class Narrowing(IntEnum):
    """What becomes of a result outside [low, high]."""

    TRUNCATE = 0
    SATURATE = 1
    GIVE_UP = 2


class IntegerArray(NamedTuple):
    """Integers in memory: a value is what is stored, less `bias`."""

    address: Address = 0
    itemsize: int = 0
    bias: int = 0
    repeats: int = 0
    """1 for a constant, which starts again after each period."""


class ElementwiseCall(NamedTuple):
    """One integer operation, in int64."""

    operation: int
    first: IntegerArray
    second: IntegerArray
    third: IntegerArray
    output: IntegerArray
    length: int
    period: int
    narrowing: int
    low: int
    high: int
    parameter: int
    table: Address


KernelCall = (
    GemmCall
    | DepthwiseCall
    | WordGemmCall
    | PackCall
    | FloatGemmCall
    | FloatDepthwiseCall
    | ConvertCall
    | CopyCall
    | TransposeCall
    | GatherCall
    | TransferCall
    | QuantizeCall
    | LookupCall
    | BilinearCall
    | ReduceCall
    | RowsCall
    | ChainCall
    | ElementwiseCall
)


def kernel_name(call: type) -> str:
    """The module of `npu_sim.kernels.native` that takes these arguments."""
    return call.__name__.removesuffix("Call").lower()
