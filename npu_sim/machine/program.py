"""Commands over addressed memory. Our compiler and the Ethos-U decoder both produce them.

Each engine has a queue. A queue finishes its commands in order, and the queues run side by side until
a `Wait`. A synchronous call starts once all are empty. A `Compute` whose work is `chained` streams its
result to the next `Compute` through a region of `Memory.STREAM`, and needs no wait between the two.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache

import numpy as np

from npu_sim.ir import DType, Layer, Node, Primitive, Shape
from npu_sim.ir.fused import Step
from npu_sim.ir.ops import Rescale
from npu_sim.machine.caching import cached_property
from npu_sim.machine.encodings import Encoded, Records
from npu_sim.machine.memory import Memory, OpenName, Region, View
from npu_sim.machine.work import Work
from npu_sim.target.engine import DEFAULT_DMA, MAIN_ENGINE


class Queue(OpenName):
    """An engine's queue. It has the engine's name, except that the main array's is `COMPUTE`."""

    DMA = DEFAULT_DMA
    COMPUTE = "compute"

    @classmethod
    @cache
    def of(cls, engine: str) -> "Queue":
        return cls.COMPUTE if engine == MAIN_ENGINE else cls(engine)


@dataclass(frozen=True)
class ScaleByRecords:
    """A rescale whose multipliers and shifts are those in the operation's scale records."""

    template: Rescale


CommandStep = Step[Primitive | ScaleByRecords | Encoded[Primitive]]
"""A step on an operand or a result, as a command holds it. An encoded operator is a table in table RAM."""


@dataclass(frozen=True, eq=False)
class Operand:
    source: View | np.ndarray
    """Memory, or a scalar held in the command."""
    steps: tuple[CommandStep, ...] = ()


@dataclass(frozen=True)
class TileOf:
    """Where an operation's output lies in a graph tensor, seen in the shape in which it is computed."""

    tensor: str
    shape: Shape
    start: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Dma:
    layer: Layer
    source: View
    destination: View
    engine: str = field(default=DEFAULT_DMA, kw_only=True)

    @property
    def queue(self) -> Queue:
        return Queue.of(self.engine)

    @property
    def reads(self) -> list[View]:
        return [self.source]

    @property
    def writes(self) -> list[View]:
        return [self.destination]


@dataclass(frozen=True, eq=False)
class IndexedDma(Dma):
    """A gather or a scatter. Both ends are [planes, rows, bytes], and `indices` is [planes, rows].

    The indexed end, which is the destination if it `scatters`, spans every row that an index may name.
    It has one plane if all planes use the same rows.
    """

    indices: View
    scatters: bool

    @property
    def reads(self) -> list[View]:
        return [self.source, self.indices]


@dataclass(frozen=True, eq=False)
class Compute:
    """One NPU operation. The operator takes the operands, then the weights, then the records' bias."""

    layer: Layer
    operator: Primitive
    operands: tuple[Operand, ...]
    dtype: DType
    """The type of the operator's result, before `steps`."""
    steps: tuple[CommandStep, ...]
    output: View
    work: Work
    weights: Encoded[np.ndarray] | None = None
    records: Encoded[Records] | None = None
    resumes: bool = False
    """Add to the partial sums that the previous operation kept."""
    keeps: bool = False
    """Keep the partial sums in the accumulators, and write nothing."""
    tile_of: TileOf | None = None
    flag: View | None = None
    """A bool that takes bit 0 of the last result, for the NPU to branch on."""

    @property
    def engine(self) -> str:
        return self.work.engine

    @property
    def queue(self) -> Queue:
        return Queue.of(self.engine)

    @cached_property
    def feature_maps(self) -> list[View]:
        return [operand.source for operand in self.operands if isinstance(operand.source, View)]

    @cached_property
    def reads(self) -> list[View]:
        steps = [*self.steps, *(step for operand in self.operands for step in operand.steps)]
        encoded = (self.weights, self.records, *(step.operator for step in steps))
        return self.feature_maps + [
            view for each in encoded if isinstance(each, Encoded) for view in each.ranges
        ]

    @property
    def writes(self) -> list[View]:
        return [] if self.keeps else [self.output, self.flag] if self.flag else [self.output]


@dataclass(frozen=True, eq=False)
class Wait:
    """Hold the next command until at most `outstanding` commands of a queue are unfinished."""

    layer: Layer
    queue: Queue
    outstanding: int = 0


@dataclass(frozen=True, eq=False)
class SynchronousCall:
    """A synchronous call: it passes whole tensors to the host or a sub-program, and waits for the results."""

    layer: Layer
    reads: tuple[View, ...]
    writes: tuple[View, ...]
    inline: bool = field(default=False, kw_only=True)
    """The NPU jumps by itself: the sub-programs have no regions of their own, and work in their caller's."""

    @property
    def programs(self) -> tuple["Program", ...]:
        return ()


@dataclass(frozen=True, eq=False)
class HostCall(SynchronousCall):
    """Nodes that run on the host CPU, as one kernel would."""

    nodes: tuple[Node, ...]
    reason: str
    """The limit of the NPU that they break."""


@dataclass(frozen=True, eq=False)
class Call(SynchronousCall):
    program: "Program"

    @property
    def programs(self) -> tuple["Program", ...]:
        return (self.program,)


@dataclass(frozen=True, eq=False)
class Branch(SynchronousCall):
    """The first view read is the condition."""

    then: "Program"
    otherwise: "Program"

    @property
    def programs(self) -> tuple["Program", ...]:
        return self.then, self.otherwise


@dataclass(frozen=True, eq=False)
class Loop(SynchronousCall):
    condition: "Program"
    body: "Program"

    @property
    def programs(self) -> tuple["Program", ...]:
        return self.condition, self.body


Command = Dma | Compute | Wait | SynchronousCall


@dataclass(frozen=True)
class Allocation:
    """A named part of a region, in use from command `first` to command `last`."""

    name: str
    region: Region
    base: int
    size: int
    first: int
    last: int


ARENA_REGION, RUNTIME_REGION = "arena", "runtime"
"""In a program that a runtime drives: the tensors and state, and the rest of what that runtime needs."""
_NOT_THE_FIRMWARES = (Memory.HOST, Memory.TABLE, Memory.STREAM)


@dataclass(frozen=True, eq=False)
class Program:
    """A sub-program has regions of its own, for which its caller's regions leave room."""

    regions: tuple[Region, ...]
    commands: tuple[Command, ...]
    inputs: tuple[View, ...]
    outputs: tuple[View, ...]
    allocations: tuple[Allocation, ...] = ()

    @property
    def sram_bytes(self) -> int:
        return self.bytes_in(Memory.SRAM)

    @property
    def arena_parts(self) -> dict[str, int]:
        """What the firmware reserves for the program to write, apart from the NPU's cache."""
        sizes = {region.name: region.size for region in self.regions if region.memory is not Memory.HOST}
        if RUNTIME_REGION in sizes:
            return {"tensors": sizes.get(ARENA_REGION, 0), "runtime": sizes[RUNTIME_REGION]}
        written = (region for region in self.regions if region.writable)
        return {"tensors": sum(each.size for each in written if each.memory not in _NOT_THE_FIRMWARES)}

    def bytes_in(self, memory: Memory) -> int:
        return sum(region.size for region in self.regions if region.memory is memory)

    def all_commands(self) -> Iterator[Command]:
        """Every command, with those of sub-programs after the command that runs them."""
        for command in self.commands:
            yield command
            if isinstance(command, SynchronousCall):
                for program in command.programs:
                    yield from program.all_commands()
