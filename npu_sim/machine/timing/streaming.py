"""The cost of a job that reads its own operands from memory once, and streams its results back.

Engines that stream into one another run at the pace of the slowest, and their latencies add up. A job that
begins on a vector, pooling or table engine is costed here, and `buffered_array` adds the MAC array.

A reader with N reads in flight takes a round trip for every N.

tests/machine/timing/test_engines_by_hand.py has worked examples.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from npu_sim.ir.sizes import round_up
from npu_sim.machine.memory import Memory
from npu_sim.machine.timing import traffic
from npu_sim.machine.timing.bus import INTERNAL, MemoryDemand, latency, memory_spec
from npu_sim.machine.timing.engines import Share, atom_channels, engine_times
from npu_sim.machine.timing.mac_array import output_cycles
from npu_sim.machine.timing.pipeline import Cause, Cost, OperationShape, issue_cycles
from npu_sim.machine.timing.traffic import Layout, Traffic
from npu_sim.target.engine import MAIN_ENGINE
from npu_sim.target.schema import Target


class Stream(NamedTuple):
    """One operand on its way from a memory."""

    memory: Memory
    traffic: Traffic
    cycles: float
    """The time that it would take with the memory to itself."""
    in_flight: int | None = None
    """How many requests its reader may have made and not yet consumed."""

    @property
    def first_window(self) -> float:
        """The cycles of the data that is read before any is consumed."""
        requests = self.traffic.requests
        return self.cycles * min(self.in_flight / requests, 1) if self.in_flight and requests else self.cycles


class Tally(dict[Cause, float]):
    """A steady state's cycles by cause. Each limit is charged only what it adds to those before it."""

    def add(self, cause: Cause, cycles: float) -> None:
        self[cause] = self.get(cause, 0) + max(cycles, 0)

    def extend_to(self, total: float, cause: Cause) -> None:
        self.add(cause, total - sum(self.values()))

    def in_whole_cycles(self) -> dict[Cause, int]:
        """The running total is rounded up, so that how it divides among causes cannot change it."""
        totals = [0, *(math.ceil(round(total, 6)) for total in itertools.accumulate(self.values()))]
        spans = zip(self, itertools.pairwise(totals), strict=True)
        return {cause: end - start for cause, (start, end) in spans if end > start}


class Job:
    """A job's traffic, and the pace of all that follows the MAC array."""

    def __init__(self, target: Target, chain: Sequence[OperationShape], share: Share) -> None:
        self.target, self.chain, self.share = target, chain, share
        first_engine = target.engine.get(chain[0].work.engine)
        self.demand = MemoryDemand(target, first_engine.count if first_engine else share.cores)
        self.engines = engine_times([each.work for each in chain], target)
        self.paces = {Cause.of_engine(name): time.cycles for name, time in self.engines.items()}
        """The cycles for which each part of the stream is busy."""
        on_array = [each.work for each in chain if each.work.engine == MAIN_ENGINE and not each.keeps]
        self.paces[Cause.OUTPUT_STAGE] = (
            sum(output_cycles(work, target.npu) for work in on_array) / share.cores
        )
        self.drain = sum(time.latency for time in self.engines.values())
        for each in chain:
            if not each.keeps and (memory := each.output.memory) not in INTERNAL:
                cycles = self.demand.add(memory, self.traffic_of(each.output), writes=True)
                self.paces[Cause.of_memory(memory)] = cycles
                self.drain += latency(memory, target, writes=True)

    def traffic_of(self, layout: Layout) -> Traffic:
        spec, atom_bytes = memory_spec(layout.memory, self.target), self.target.npu.bus.atom_bytes
        return traffic.in_atoms(layout, spec, atom_bytes) if atom_bytes else traffic.copied(layout, spec)

    def read(self, memory: Memory, wanted: Traffic, in_flight: int | None) -> Stream:
        return Stream(memory, wanted, self.demand.add(memory, wanted), in_flight)

    def read_operands(self, skipped: int) -> list[Stream]:
        """Every operand but the first `skipped` of the first operation, whose weights are skipped too.

        Per-channel operands are packed together in memory, so only their sum is rounded up to whole beats.
        """
        streams, per_channel = [], list[tuple[Memory, float, int | None]]()
        multiple = atom_channels(self.chain[0].work, self.target)
        for position, each in enumerate(self.chain):
            in_flight = self._operand_reads_in_flight(each.work.engine)
            for layout in each.inputs[0 if position else skipped :]:
                if layout.memory in INTERNAL:
                    continue
                *pixels, channels = (1, *layout.stored_shape)
                if math.prod(pixels) == 1:
                    per_channel.append(
                        (layout.memory, round_up(channels, multiple) * layout.itemsize, in_flight)
                    )
                else:
                    streams.append(self.read(layout.memory, self.traffic_of(layout), in_flight))
            for stored in (each.records, each.weights if position else None):
                per_channel += [(*stored, in_flight)] if stored and stored[0] not in INTERNAL else []
        for memory in dict.fromkeys(memory for memory, _, _ in per_channel):
            own = [(nbytes, in_flight) for where, nbytes, in_flight in per_channel if where is memory]
            total = sum(nbytes for nbytes, _ in own)
            packed = traffic.runs(self.share.pixel_cores, total, memory_spec(memory, self.target))
            streams += [
                self.read(memory, packed.times(nbytes / total), limit) for nbytes, limit in own if nbytes
            ]
        return streams

    def _operand_reads_in_flight(self, name: str) -> int | None:
        """The array's scale records are read by the first engine that its results pass through."""
        engine = self.target.engine.get(name if name in self.engines else next(iter(self.engines), name))
        return (
            engine.operand_reads_in_flight * engine.count
            if engine and engine.operand_reads_in_flight
            else None
        )

    def consuming(self, stream: Stream, cycles: float, queueing: float = 0) -> float:
        """The time to consume a stream that could be consumed in `cycles`, from its first arrival.

        A place in the reader's window is asked for again once its data is consumed. Each full window
        therefore takes at least one round trip to the memory.
        """
        requests = stream.traffic.requests
        if not stream.in_flight or requests <= stream.in_flight:
            return cycles
        windows = math.ceil(requests / stream.in_flight) - 1
        last = 1 - windows * stream.in_flight / requests
        return max(cycles, windows * (latency(stream.memory, self.target) + queueing) + last * cycles)

    def cost_without_array(self) -> Cost:
        first, control = self.chain[0], self.target.npu.control
        engine = self.target.engines[first.work.engine]
        start = control.operation_cycles if first.work.engine == MAIN_ENGINE else engine.start_cycles
        inputs = [layout for layout in first.inputs[:1] if layout.memory not in INTERNAL]
        in_flight = engine.reads_in_flight and engine.reads_in_flight * engine.count
        main = [self.read(layout.memory, self.traffic_of(layout), in_flight) for layout in inputs]
        operands = self.read_operands(skipped=1)
        if first.weights and first.weights[0] not in INTERNAL:
            memory, nbytes = first.weights
            operands.append(
                self.read(memory, traffic.runs(1, nbytes, memory_spec(memory, self.target)), None)
            )
        slowest = max(self.paces, key=self.paces.__getitem__)
        causes, head_start, first_read = Tally({slowest: max(self.paces[slowest], 1)}), 0.0, 0.0
        for stream in (*main, *operands):
            queueing = 0.0
            if stream in main:
                others = [each for each in operands if each.memory is stream.memory]
                head_start, queueing = _competition(stream, others)
            fed = max(stream.cycles, self.consuming(stream, self.paces[slowest], queueing))
            causes.extend_to(fed, Cause.of_memory(stream.memory))
            first_read = max(first_read, latency(stream.memory, self.target))
        return self.cost(causes, start + first_read + head_start, 0)

    def cost(self, cycles: Tally, fill: float, array_drain: float) -> Cost:
        """However the streams interleave, the steady state lasts until every memory has served them."""
        demand = self.demand
        for resource, busy in demand.busy.items():
            cycles.extend_to(busy - resource.burst_credit, Cause.of_memory(resource.memory))
        causes, command_bytes = cycles.in_whole_cycles(), self.target.npu.control.operation_bytes
        return Cost(
            issue=math.ceil(issue_cycles(self.target, command_bytes * len(self.chain))),
            fill=math.ceil(fill),
            refill=math.ceil(fill),
            steady=sum(causes.values()),
            causes=causes,
            drain=math.ceil(array_drain + self.drain),
            busy=tuple((resource, math.ceil(round(busy, 6))) for resource, busy in demand.busy.items()),
            read={memory: round(nbytes) for memory, nbytes in demand.read.items()},
            written={memory: round(nbytes) for memory, nbytes in demand.written.items()},
            array=sum(causes.values()),
        )


def _competition(main: Stream, operands: list[Stream]) -> tuple[float, float]:
    """How far other operands delay an input's first data, and then each of its round trips.

    Their first requests take turns with the input's first window. Later, a request waits behind half of
    the operands' requests of one window, for as long as those take beyond the cycle in which they are made.
    """
    requests = max(main.traffic.requests, 1)
    window = min(main.in_flight or 1, requests)
    head_start = queueing = 0.0
    for each in operands:
        if each.traffic.requests:
            head_start += each.cycles * min(window / each.traffic.requests, 1)
            queueing += max(each.cycles - each.traffic.requests, 0) * window / requests / 2
    return head_start, queueing
