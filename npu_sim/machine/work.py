"""What the timing model needs to know of an NPU operation: its geometry, but no values."""

import math
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from npu_sim.ir import EngineKind, WorkClass


class WorkKind(StrEnum):
    """The kinds of command that an NPU runs. Several classes of operator share each."""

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


_OWN_PATHS = {
    WorkClass.DIVIDE: OutputClass.DIVIDE,
    WorkClass.TRANSCENDENTAL: OutputClass.TRANSCENDENTAL,
    WorkClass.POWER: OutputClass.TRANSCENDENTAL,
    WorkClass.MAX_POOL: OutputClass.MAX,
}


def output_class(
    work: WorkClass, *, wide_input: bool, wide_output: bool, wide_sum: bool, unary: bool, scaled: bool
) -> OutputClass:
    """The path that a class of work takes through the output stage.

    A wide input or output has 32-bit elements, and a wide sum has more than 32 bits. `scaled` says
    whether the operands are rescaled on their way in.
    """
    if work in _OWN_PATHS:
        return _OWN_PATHS[work]
    is_pointwise = work.engine in (EngineKind.VECTOR, EngineKind.TABLE) or work is WorkClass.VIEW
    if is_pointwise and wide_input:
        return OutputClass.UNARY32 if unary else OutputClass.BINARY32
    if work is WorkClass.MULTIPLY:
        return OutputClass.MUL_TO_32 if wide_output else OutputClass.MUL
    if work is WorkClass.ADD:
        return OutputClass.ADD if scaled else OutputClass.SIMPLE_ADD
    return OutputClass.MUL if wide_sum else OutputClass.OTHER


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
    """The number of passes: one for each batch item and, in 3-D, for each output plane and kernel plane."""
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
    engine: str = "npu"
    """The engine that runs the operator. Its steps run there too, or on the engines that it streams into."""
    stages: tuple[str, ...] = ()
    """The names of the datapath's stages that it uses."""
    input_size: tuple[int, int] | None = None
    """The height and width of a pool's input, without padding. None is all that its windows cover."""
    weight_bits: int = 8
    weight_buffer_bytes: int | None = None
    """The room for weights in the buffer of an array that waits for its input. None is no limit."""
    reuses_weights: bool = False
    """The weights are still in that buffer from the operation before, and are not read again."""

    def but(self, **changes: Any) -> "Work":
        """As `dataclasses.replace`, which is ten times slower with this many fields."""
        assert changes.keys() <= vars(self).keys()
        changed = object.__new__(Work)
        vars(changed).update(vars(self), **changes)
        return changed

    @property
    def macs(self) -> int:
        if self.kind not in (WorkKind.CONVOLUTION, WorkKind.DEPTHWISE):
            return 0
        depth = self.input_depth if self.kind is WorkKind.CONVOLUTION else 1
        return self.repeats * math.prod(self.output) * math.prod(self.kernel) * depth
