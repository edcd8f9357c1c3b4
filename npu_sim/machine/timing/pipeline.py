"""The cost of one command as a pipeline: fill, a steady state at its slowest stage's pace, and drain.

The stages fetch a slice of input, run the MAC array over it, and finish and write a block.
"""

import functools
import math
import sys
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple, TypeGuard

from npu_sim.ir.ops.staged import StageOperator, StageShift
from npu_sim.ir.sizes import round_up
from npu_sim.machine.caching import IdentityCache
from npu_sim.machine.encodings import Encoded
from npu_sim.machine.memory import Memory, OpenName
from npu_sim.machine.program import Compute
from npu_sim.machine.timing import block_geometry, traffic
from npu_sim.machine.timing.bus import INTERNAL, BusResource, MemoryDemand, latency, memory_spec
from npu_sim.machine.timing.engines import Share, engine_times
from npu_sim.machine.timing.mac_array import array_time, output_cycles
from npu_sim.machine.timing.traffic import Layout, Traffic
from npu_sim.machine.work import Work, WorkKind
from npu_sim.target.array import Npu
from npu_sim.target.engine import MAIN_ENGINE
from npu_sim.target.fields import Box
from npu_sim.target.memory import MemorySpec
from npu_sim.target.schema import Target


class Cause(OpenName):
    """What a cycle was spent on. docs/timing.md explains each. Further memories and engines add their own."""

    MAC = "mac"
    WEIGHT_FEED = "weight feed"
    SLICE_CHANGES = "slice changes"
    INPUT_BUFFER = "input buffer"
    OUTPUT_STAGE = "output stage"
    SRAM = "sram"
    EXTERNAL = "external memory"
    DMA = "dma"
    CONTENTION = "contention"
    COMMANDS = "commands"
    FILL = "fill"
    DRAIN = "drain"

    @classmethod
    @functools.cache
    def of_memory(cls, memory: Memory) -> "Cause":
        return cls.SRAM if memory is Memory.SRAM else cls(f"{memory} memory")

    @classmethod
    def of_engine(cls, name: str) -> "Cause":
        return cls(f"{name} engine")


class Cost(NamedTuple):
    """The cost of one command without contention. Every figure is in cycles unless it says otherwise."""

    issue: int
    """The time to fetch the command and the register writes before it."""
    fill: int
    """The pipeline's fill, before the steady state."""
    refill: int
    """The part of `fill` that needs the previous operation's results."""
    steady: int
    """The steady state, at the pace of the slowest stage."""
    causes: dict[Cause, int]
    """The causes of the `steady` cycles, which add up to it."""
    drain: int
    """The pipeline's drain, until everything is written."""
    busy: tuple[tuple[BusResource, int], ...]
    """How long it holds each resource of the memories."""
    read: dict[Memory, int]
    written: dict[Memory, int]
    """In bytes, as is `read`."""
    slices: int = 1
    """A count of the input's slices, not of cycles."""
    array: int = 0
    """The MAC array's cycles, stalls included."""
    output: int = 0
    """The output stage's cycles, which no other operation can share."""
    records: int = 0
    """The time to read the scale records that it needs."""
    record_padding: int = 0
    """The further time for those that only fill a micro-block, which holds up none but the next records."""


class OperationShape(NamedTuple):
    """A `Compute` without its values and addresses."""

    work: Work
    inputs: tuple[Layout, ...]
    weights: tuple[Memory, int] | None
    records: tuple[Memory, int] | None
    output: Layout
    keeps: bool

    @classmethod
    def of(cls, command: Compute) -> "OperationShape":
        inputs, output = tuple(map(Layout.of, command.feature_maps)), Layout.of(command.output)
        weights, records = _location(command.weights), _location(command.records)
        # How far a job may overlap the one before it is no part of its own cost.
        work = command.work.but(block_dependency=0) if command.work.block_dependency else command.work
        operators = [command.operator, *[step.operator for step in command.steps]]
        if stages := tuple([each.stage.name for each in operators if _uses_its_stage(each)]):
            work = work.but(stages=stages)
        if work.kind is WorkKind.POOL and work.engine != MAIN_ENGINE and inputs and len(inputs[0].shape) == 4:
            work = work.but(input_size=(inputs[0].shape[1], inputs[0].shape[2]))
        return cls(work, inputs, weights, records, output, command.keeps)


def _uses_its_stage(operator: object) -> TypeGuard[StageOperator]:
    """A shift by nothing stands for a stage that is bypassed."""
    if not isinstance(operator, StageOperator):
        return False
    return not isinstance(operator, StageShift) or bool(operator.shift)


def _location(encoded: Encoded | None) -> tuple[Memory, int] | None:
    return (encoded.ranges[0].region.memory, encoded.nbytes) if encoded and encoded.ranges else None


def command_memory(target: Target) -> Memory:
    """The command stream lies with the model's constants."""
    return Memory.EXTERNAL if target.memory.external else Memory.SRAM


def issue_cycles(target: Target, nbytes: float) -> float:
    """The cycles to fetch a command of that many bytes."""
    buffer_bytes = target.npu.bus.command_buffer_bytes
    refills = nbytes / buffer_bytes if buffer_bytes else 0
    return nbytes / target.npu.control.command_bytes_per_cycle + refills * latency(
        command_memory(target), target
    )


@IdentityCache
def _command_fetches(target: Target) -> Callable[[float], tuple[Memory, Traffic, int]]:
    """For a command of some bytes: the memory that it comes from, its traffic there, and its cycles."""
    memory = command_memory(target)
    burst = memory_spec(memory, target).burst_bytes
    return functools.cache(lambda n: (memory, Traffic(n, n / burst), math.ceil(issue_cycles(target, n))))


def copy_cost(target: Target, source: Layout, destination: Layout, engine: str) -> Cost:
    control, own = target.npu.control, target.engine.get(engine)
    transfers = _Transfers(target, own.count if own else 1)
    start, buffer_bytes = control.dma_cycles, target.npu.bus.dma_buffer_bytes
    if own:
        start += own.start_cycles
        if own.reads_in_flight:
            buffer_bytes = own.reads_in_flight * memory_spec(source.memory, target).burst_bytes
    wanted, given = (traffic.copied(end, memory_spec(end.memory, target)) for end in (source, destination))
    transfers.read(source.memory, wanted, buffer_bytes)
    transfers.write(destination.memory, given)
    fill = start + latency(source.memory, target)
    return transfers.cost([{Cause.DMA: 1}], control.dma_bytes, fill, fill, transfers.write_latency)


class _Blocks:
    """What follows from a work and its block, whichever memories it uses. Many commands share each."""

    def __init__(self, target: Target, work: Work) -> None:
        npu = target.npu
        self.counts = block_geometry.block_counts(work)
        self.total = max(math.prod(self.counts) * work.repeats, 1)
        self.slices = self.total * block_geometry.slices_per_block(work, npu.buffers)
        self.loading = traffic.input_buffer_cycles(work, npu.buffers)
        self.is_streamed = (
            work.kind in block_geometry.BYPASSES_ARRAY and npu.bus.stream_buffer_bytes is not None
        )
        """The inputs go straight to the output stage, not through the input buffer."""
        self.output = output_cycles(work, npu) if work.engine == MAIN_ENGINE else 0
        self._work, self._npu = work, npu
        self._array_times: dict[int, tuple[float, float, float]] = {}
        self._in_blocks: dict[tuple[Layout, int], Traffic] = {}
        self._windowed: dict[Layout, Traffic] = {}

    def array_time(self, weight_bytes: int) -> tuple[float, float, float]:
        """The cycles in which the array is active, waits for weights, and changes slices."""
        if weight_bytes not in self._array_times:
            active, stalled = array_time(self._work, self._npu, weight_bytes)
            changes = self.slices * self._npu.control.slice_cycles if active else 0
            self._array_times[weight_bytes] = active, stalled, changes
        return self._array_times[weight_bytes]

    def first_slices(self, fetching: float, consuming: float) -> float:
        """The time to fetch the slices by which the reader is ahead of the later stages."""
        lead = 0 if self.is_streamed else min(self._npu.buffers.lead_slices, self.slices)
        return min(fetching, consuming) * lead / self.slices

    def last_block(self, working: float, finishing: float) -> float:
        """The time to finish the last block, when the earlier stages are done."""
        return min(working, finishing) / self.total

    def in_blocks(self, layout: Layout, spec: MemorySpec, channels: int) -> Traffic:
        if (key := (layout, channels)) not in self._in_blocks:
            self._in_blocks[key] = traffic.in_blocks(layout, spec, self.counts[1], channels)
        return self._in_blocks[key]

    def windowed(self, layout: Layout, spec: MemorySpec) -> Traffic:
        if layout not in self._windowed:
            self._windowed[layout] = traffic.windowed(layout, spec, self._work, self._npu.buffers)
        return self._windowed[layout]


@IdentityCache
def _blocks_on(target: Target) -> Callable[[Work], _Blocks]:
    return functools.lru_cache(1 << 12)(functools.partial(_Blocks, target))


class IdealCycles(NamedTuple):
    """An operation on one core, if every memory were instant. Its fixed time to start is left out."""

    fill: float
    steady: float
    drain: float


def ideal_cycles(target: Target, work: Work, weight_bytes: int, keeps: bool) -> IdealCycles:
    blocks = _blocks_on(target)(work)
    active, stalled, changes = blocks.array_time(weight_bytes)
    fetching, computing, finishing = blocks.loading, active + stalled + changes, 0 if keeps else blocks.output
    return IdealCycles(
        blocks.first_slices(fetching, max(computing, finishing)),
        max(fetching, computing, finishing),
        blocks.last_block(max(fetching, computing), finishing) if active else 0,
    )


def operation_cost(target: Target, chain: tuple[OperationShape, ...], share: Share) -> Cost:
    """An operation on an array that fetches its input slice by slice, with any that it streams into."""
    npu, work, weights = target.npu, share.work, chain[0].weights
    blocks_of, transfers = _blocks_on(target), _Transfers(target, share.cores)
    blocks = blocks_of(work)
    slices, output = blocks.slices, 0.0
    for position, operation in enumerate(chain):
        own_share = Share(operation.work) if position else share
        whole = blocks if operation.work is work else blocks_of(operation.work)
        part = whole if position else blocks
        transfers.read_inputs(operation, slices, own_share, whole, part)
        transfers.read_constants(operation, own_share, part.counts)
        transfers.write_output(operation, whole)
        output += 0 if operation.keeps else whole.output
    output /= share.cores
    active, stalled, changes = blocks.array_time(weights[1] if weights else 0)
    stages = [
        {Cause.MAC: active, Cause.WEIGHT_FEED: stalled, Cause.SLICE_CHANGES: changes},
        {Cause.OUTPUT_STAGE: max(output, 1)},
        {Cause.INPUT_BUFFER: blocks.loading},
    ]
    finishing, latencies = max(output, transfers.writing), 0.0
    if target.engine and (finished := [each.work for each in chain if not each.keeps]):
        for name, time in engine_times(finished, target).items():
            stages.append({Cause.of_engine(name): time.cycles})
            finishing, latencies = max(finishing, time.cycles), latencies + time.latency

    # The slowest stage runs throughout. A faster one adds only its first slices, or its last block.
    fetching = max(transfers.fetching, blocks.loading)
    computing = active + stalled + changes
    first_slices = blocks.first_slices(fetching, max(computing, finishing))
    last_block = blocks.last_block(max(fetching, computing), finishing) if active else 0
    refill = npu.control.operation_cycles + transfers.input_latency + first_slices
    fill = max(refill, npu.control.operation_cycles + transfers.constant_latency)
    command_bytes = npu.control.operation_bytes * len(chain)
    drain = last_block + transfers.write_latency + latencies
    return transfers.cost(stages, command_bytes, fill, refill, drain, slices, computing, output)


def _padding_share(work: Work, npu: Npu) -> float:
    """A command that names its micro-block has records for whole ones. This share of them is never used."""
    if not (work.micro_block and (channels := work.output[2])):
        return 0
    used, stored = (
        round_up(channels, npu.output_cycles.channel_multiple),
        round_up(channels, work.micro_block[2]),
    )
    return max(1 - used / stored, 0)


_FIRST_MEMORIES = {Memory.SRAM: 0.0, Memory.EXTERNAL: 0.0}
"""Of memories that are equally slow, these are named as the cause."""


class _Transfers:
    """One command's reads and writes. Each has a channel of its own, so the slowest counts."""

    def __init__(self, target: Target, cores: int = 1) -> None:
        self.fetching = self.writing = self.input_latency = self.constant_latency = self.write_latency = 0.0
        self._records = self._record_padding = 0.0
        self._target, self._bus = target, target.npu.bus
        self._demand = MemoryDemand(target, cores)
        self._ports = self._demand.ports
        self._slowest: dict[Memory, float] = defaultdict(float, _FIRST_MEMORIES)

    def read_inputs(
        self, operation: OperationShape, slices: int, share: Share, whole: _Blocks, part: _Blocks
    ) -> None:
        """`whole` has the blocks of the operation, and `part` those of one core's share."""
        bus = self._bus
        own = bus.stream_buffer_bytes if whole.is_streamed else bus.input_buffer_bytes
        for position, layout in enumerate(operation.inputs):
            if layout.memory is Memory.STREAM:
                continue
            wanted = self._input_traffic(operation.work, position, layout, share, whole, part)
            own = self._window_bytes(operation.work, position, layout.memory) or own
            delay = self._ports[layout.memory].latency[False]
            # Without a buffer of its own, a reader asks for a slice only when the one before has arrived.
            pauses = 0 if own else (slices - 1) * (delay + bus.slice_fetch_cycles)
            self.fetching = max(self.fetching, self.read(layout.memory, wanted, own, pauses))
            self.input_latency = max(self.input_latency, delay)

    def _window_bytes(self, work: Work, position: int, memory: Memory) -> int | None:
        """The bytes that the engine's own limit on reads lets it have in flight."""
        reads = self._target.npu.reads_in_flight
        if engine := self._target.engine.get(work.engine):
            reads = engine.operand_reads_in_flight if position else engine.reads_in_flight
            reads = reads or sys.maxsize
        return reads and reads * self._ports[memory].spec.burst_bytes

    def read_constants(self, operation: OperationShape, share: Share, counts: Box) -> None:
        """Weights and scale records are read again for each block of pixels."""
        bus, work = self._bus, share.work
        passes = math.prod(counts[:2]) * math.prod(operation.output.shape[:-3])
        passes *= share.pixel_cores
        of_weights = 0.0
        if operation.weights:
            per_core = bus.fast_weight_buffer_bytes if work.fast_weights else bus.weight_buffer_bytes
            of_weights = self.read(*self._constant_stream(*operation.weights, passes, per_core))
        if operation.records:
            memory, wanted, buffer = self._constant_stream(
                *operation.records, passes, bus.record_buffer_bytes
            )
            whole = needed = self._demand.add(memory, wanted, buffer_bytes=buffer)
            if spare := _padding_share(work, self._target.npu) / max(passes, 1):
                # The last block is finished before the padding at the end of its records has arrived.
                needed = MemoryDemand(self._target).add(memory, wanted.times(1 - spare), buffer_bytes=buffer)
            lag = bus.record_lag * min(of_weights, needed) / math.prod(counts)
            self._slowest[memory] = max(
                self._slowest[memory], max(of_weights, needed) + lag if lag else needed
            )
            self._records = max(self._records, needed)
            self._record_padding = max(self._record_padding, whole - needed)

    def _constant_stream(
        self, memory: Memory, nbytes: int, passes: int, per_core: int | None
    ) -> tuple[Memory, Traffic, int | None]:
        """Notes the stream's latency, and returns its memory, its traffic and its buffer's size."""
        port = self._ports[memory]
        self.constant_latency = max(self.constant_latency, port.latency[False])
        wanted = traffic.runs(passes, nbytes, port.spec)
        return memory, wanted, per_core and per_core * self._target.npu.array.cores

    def write_output(self, operation: OperationShape, whole: _Blocks) -> None:
        if operation.keeps:
            return
        work, run = operation.work, self._bus.output_run_channels
        layout = operation.output.in_memory_order() if work.reorders else operation.output
        channels = min(work.block[2], run * self._target.npu.array.cores) if run else work.block[2]
        spec = self._ports[layout.memory].spec
        self.write(layout.memory, whole.in_blocks(layout, spec, channels))

    def read(self, memory: Memory, wanted: Traffic, buffer_bytes: int | None, pauses: float = 0) -> float:
        cycles = self._demand.add(memory, wanted, buffer_bytes=buffer_bytes) + pauses
        self._slowest[memory] = max(self._slowest[memory], cycles)
        return cycles

    def write(self, memory: Memory, given: Traffic) -> None:
        cycles = self._demand.add(memory, given, writes=True)
        self._slowest[memory] = max(self._slowest[memory], cycles)
        self.writing = max(self.writing, cycles)
        self.write_latency = max(self.write_latency, self._ports[memory].latency[True])

    def cost(
        self,
        stages: list[dict[Cause, float]],
        command_bytes: float,
        fill: float,
        refill: float,
        drain: float,
        slices: int = 1,
        array: float = 0,
        output: float = 0,
    ) -> Cost:
        """`stages` are those besides the memories, each with its cycles by cause."""
        demand, slowest = self._demand, self._slowest
        commands_in, commands, issue = _command_fetches(self._target)(command_bytes)
        demand.add(commands_in, commands)
        busy = []
        for resource, cycles in demand.busy.items():
            busy.append((resource, math.ceil(cycles)))
            if cycles - resource.burst_credit > slowest[resource.memory]:
                slowest[resource.memory] = cycles - resource.burst_credit
        steady, limiting = -1, stages[0]
        for stage in stages:
            if (total := sum(map(math.ceil, stage.values()))) > steady:
                steady, limiting = total, stage
        for memory, cycles in slowest.items():
            if cycles > steady and memory not in INTERNAL:
                steady, limiting = math.ceil(cycles), {Cause.of_memory(memory): cycles}
        return Cost(
            issue=issue,
            fill=math.ceil(fill),
            refill=math.ceil(refill),
            steady=steady,
            causes={cause: math.ceil(cycles) for cause, cycles in limiting.items() if cycles},
            drain=math.ceil(drain),
            busy=tuple(busy),
            read={memory: round(nbytes) for memory, nbytes in demand.read.items()},
            written={memory: round(nbytes) for memory, nbytes in demand.written.items()},
            slices=slices,
            array=math.ceil(array),
            output=math.ceil(output),
            records=math.ceil(self._records),
            record_padding=math.ceil(self._records + self._record_padding) - math.ceil(self._records),
        )

    def _input_traffic(
        self, work: Work, position: int, layout: Layout, share: Share, whole: _Blocks, part: _Blocks
    ) -> Traffic:
        spec, (down, across, _) = self._ports[layout.memory].spec, whole.counts
        if work.kind in block_geometry.BYPASSES_ARRAY:
            run = self._bus.output_run_channels if whole.is_streamed else None
            return whole.in_blocks(layout, spec, run or work.block[2])
        if position == 0:
            if work.kind is WorkKind.CONVOLUTION and share.channel_cores > 1:
                return part.windowed(layout, spec).times(share.cores)
            return whole.windowed(layout, spec)
        # Weights that are computed at run time are read as often as any others.
        return traffic.copied(layout, spec).times(down * across if work.kind is WorkKind.CONVOLUTION else 1)
