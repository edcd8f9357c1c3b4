"""What the timing model needs to know of an NPU operation: its geometry, but no values."""

import math
from dataclasses import dataclass
from enum import StrEnum


class WorkKind(StrEnum):
    CONVOLUTION = "convolution"
    DEPTHWISE = "depthwise"
    POOL = "pool"
    REDUCE = "reduce"
    ELEMENTWISE = "elementwise"
    RESIZE = "resize"


class OutputClass(StrEnum):
    """The paths through the output stage. A target gives the cycles per element of each."""

    UNARY32 = "unary32"
    BINARY32 = "binary32"
    MUL_TO_32 = "mul_to_32"
    MUL = "mul"
    """Also any result from a wide accumulator."""
    SIMPLE_ADD = "simple_add"
    ADD = "add"
    MAX = "max"
    DIVIDE = "divide"
    TRANSCENDENTAL = "transcendental"
    OTHER = "other"


class Activation(StrEnum):
    NONE = "none"
    CLAMP = "clamp"
    TABLE = "table"


@dataclass(frozen=True)
class Work:
    kind: WorkKind
    output: tuple[int, int, int]
    """Height, width and channels."""
    input_depth: int
    block: tuple[int, int, int]
    """The part of the output that is accumulated at a time."""
    kernel: tuple[int, int] = (1, 1)
    """Taps, before dilation."""
    stride: tuple[int, int] = (1, 1)
    dilation: tuple[int, int] = (1, 1)
    upscale: int = 1
    input_bits: int = 8
    accumulator_bits: int = 32
    part_kernel: bool = False
    """Several kernel positions share a step of the MAC array, in place of many input channels."""
    output_class: OutputClass = OutputClass.OTHER
    activation: Activation = Activation.NONE
    repeats: int = 1
    """How often all of this is done: once for each batch item and, in 3-D, each plane and plane of taps."""
    block_dependency: int = 0
    """How many of its first slices of input may be worked on before the previous operation ends."""
    output_bits: int = 8
    micro_block: tuple[int, int, int] | None = None
    """The outputs that one step of the MAC array makes, where the command chooses among several shapes."""
    fast_weights: bool = False
    """The weights pass through the fast decoder, in place of the standard ones."""
    sparse: bool = False
    """Two of every four weights are zero, and the MAC array skips them."""
    chained: bool = False
    """Each block of the result goes to the next operation through a buffer in the NPU.

    A chain is one job: its first operation's blocks and block dependency hold for all of it.
    """
    reorders: bool = False
    """The output stage transposes or reverses the result as it writes it."""

    @property
    def macs(self) -> int:
        if self.kind not in (WorkKind.CONVOLUTION, WorkKind.DEPTHWISE):
            return 0
        depth = self.input_depth if self.kind is WorkKind.CONVOLUTION else 1
        return self.repeats * math.prod(self.output) * math.prod(self.kernel) * depth
