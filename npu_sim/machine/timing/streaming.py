"""The cost of a job that reads its own operands from memory once, and streams its results back.

The job begins on an array that waits for its whole input, or on a vector, pooling or table engine. Engines
that stream into one another run at the pace of the slowest, and their latencies add up.
"""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from npu_sim.ir.sizes import ceil_div, round_up
from npu_sim.machine.memory import Memory
from npu_sim.machine.timing import stripes, traffic
from npu_sim.machine.timing.block_geometry import BYPASSES_ARRAY, parts
from npu_sim.machine.timing.bus import INTERNAL, MemoryDemand, latency, memory_spec
from npu_sim.machine.timing.engines import Share, atom_channels, engine_times
from npu_sim.machine.timing.mac_array import array_time, output_cycles
from npu_sim.machine.timing.pipeline import Cause, Cost, OperationShape, issue_cycles
from npu_sim.machine.timing.stripes import Stripe
from npu_sim.machine.timing.traffic import Layout, Traffic
from npu_sim.machine.work import WorkKind
from npu_sim.target.array import Dataflow
from npu_sim.target.engine import MAIN_ENGINE
from npu_sim.target.schema import Target


class _Stream(NamedTuple):
    """One operand on its way from a memory, or the results on their way to one."""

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


def job_cost(target: Target, chain: Sequence[OperationShape], share: Share) -> Cost:
    job = _Job(target, chain, share)
    on_array = chain[0].work.engine == MAIN_ENGINE and chain[0].work.kind not in BYPASSES_ARRAY
    return _ArrayRun(job).cost() if on_array else job.cost_without_array()


class _Job:
    """A job's traffic, and the pace of all that follows the MAC array."""

    def __init__(self, target: Target, chain: Sequence[OperationShape], share: Share) -> None:
        self.target, self.chain, self.share = target, chain, share
        self.demand = MemoryDemand(target, share.cores)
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

    def read(self, memory: Memory, wanted: Traffic, in_flight: int | None) -> _Stream:
        return _Stream(memory, wanted, self.demand.add(memory, wanted), in_flight)

    def read_operands(self, skipped: int) -> list[_Stream]:
        """Every operand but the first `skipped` of the first operation, whose weights are skipped too.

        Per-channel operands are packed together in memory, so only their sum is rounded up to whole beats.
        """
        streams, per_channel = [], list[tuple[Memory, float, int | None]]()
        multiple = atom_channels(self.chain[0].work, self.target)
        for position, each in enumerate(self.chain):
            reader = each.work.engine if each.work.engine in self.engines else next(iter(self.engines), None)
            engine = self.target.engine[reader] if reader else None
            in_flight = (
                engine and engine.operand_reads_in_flight and engine.operand_reads_in_flight * engine.count
            )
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

    def consuming(self, stream: _Stream, cycles: float, queueing: float = 0) -> float:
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
        paces, own_pace = dict(self.paces), max(self.paces.values())
        head_start = 0.0
        for stream in (*main, *operands):
            queueing = 0.0
            if stream in main:
                others = [each for each in operands if each.memory is stream.memory]
                head_start, queueing = _competition(stream, others)
            cause = Cause.of_memory(stream.memory)
            paces[cause] = max(paces.get(cause, 0), stream.cycles, self.consuming(stream, own_pace, queueing))
        slowest = max(paces, key=paces.__getitem__)
        fill = (
            start
            + head_start
            + max((latency(each.memory, self.target) for each in (*main, *operands)), default=0)
        )
        return self.cost(Counter({slowest: max(paces[slowest], 1)}), fill, 0)

    def cost(self, cycles: Counter[Cause], fill: float, array_drain: float) -> Cost:
        """However the streams interleave, the steady state lasts until every memory has served them."""
        demand = self.demand
        for resource, busy in demand.busy.items():
            cycles[Cause.of_memory(resource.memory)] += max(busy - resource.burst_credit - cycles.total(), 0)
        causes = {
            cause: whole for cause, count in cycles.items() if (whole := math.ceil(round(count, 6))) > 0
        }
        return Cost(
            issue=math.ceil(
                issue_cycles(self.target, self.target.npu.control.operation_bytes * len(self.chain))
            ),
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


def _competition(main: _Stream, operands: list[_Stream]) -> tuple[float, float]:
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


class _ArrayRun:
    """Follows a convolution group by group: its load, its stripes, and the delivery of their results.

    Times count from the arrival of the first data.
    """

    def __init__(self, job: _Job) -> None:
        self._job, self._npu, self._work = job, job.target.npu, job.share.work
        first, target = job.chain[0], job.target
        self._buffer = target.memory.sram
        copies = job.share.channel_cores if self._work.kind is WorkKind.CONVOLUTION else 1
        self._input = self._load(first.inputs[0].memory, job.traffic_of(first.inputs[0]).times(copies))
        self._weights = self._load(*self._weight_traffic())
        self._operands = job.read_operands(skipped=1 if first.weights else 2)
        self._groups = self._list_groups()
        self._array_free = self._results_free = self._first_result = self._weights_loaded = 0.0
        self._causes: Counter[Cause] = Counter()

        # The results of one pixel and group leave at the pace of the slowest part of the stream.
        self._pixels = max(self._work.repeats * self._work.output[0] * self._work.output[1], 1)
        results = self._pixels * max(len(self._groups), 1)
        self._paces = dict(job.paces)
        delivering = results * self._npu.array.result_cycles
        self._paces[Cause.OUTPUT_STAGE] = max(self._paces[Cause.OUTPUT_STAGE], delivering)
        self._pixel_cycles = max(self._paces.values()) / results

    def _weight_traffic(self) -> tuple[Memory, Traffic]:
        """Weights fill whole entries of the buffer. Those computed at run time are the second input."""
        job, first = self._job, self._job.chain[0]
        if first.weights:
            memory, nbytes = first.weights
            entries = round_up(nbytes, self._buffer.beat_bytes)
            wanted = traffic.runs(1, entries, memory_spec(memory, job.target))
        elif len(first.inputs) > 1:
            memory, wanted = first.inputs[1].memory, job.traffic_of(first.inputs[1])
        else:
            memory, wanted = Memory.SRAM, Traffic(0, 0)
        return memory, wanted.times(0 if self._work.reuses_weights else job.share.pixel_cores)

    def _load(self, memory: Memory, wanted: Traffic) -> _Stream:
        """A stream into the buffer. What already lies there is not loaded."""
        job = self._job
        if memory is Memory.SRAM or memory in INTERNAL or not wanted.nbytes:
            return _Stream(memory, Traffic(0, 0), 0)
        cycles = max(job.demand.add(memory, wanted), job.demand.add(Memory.SRAM, wanted, writes=True))
        if in_flight := self._npu.reads_in_flight:
            windows = wanted.requests / (in_flight * job.share.cores)
            cycles = max(cycles, (windows - 1) * latency(memory, job.target))
        return _Stream(memory, wanted, cycles)

    def _list_groups(self) -> list[tuple[int, list[Stripe]]]:
        """Each group's kernels and stripes. On any other array, a group is a block's channels in one pass."""
        work, array = self._work, self._npu.array
        if array.dataflow is Dataflow.STRIPES:
            sizes = parts(work.output[2], stripes.group_kernels(work, array))
            kinds = {kernels: stripes.stripes_of(work, kernels, array) for kernels, _ in sizes}
        else:
            sizes = parts(work.output[2], work.block[2])
            pixels = max(work.repeats * work.output[0] * work.output[1], 1)
            cycles = sum(array_time(work, self._npu)) / pixels / max(work.output[2], 1)
            kinds = {kernels: [Stripe(1, pixels, 1, cycles * kernels)] for kernels, _ in sizes}
        return [(kernels, kinds[kernels]) for kernels, count in sizes for _ in range(count)]

    def cost(self) -> Cost:
        job, causes, array = self._job, self._causes, self._npu.array
        self._run_groups()
        active, stalled = array_time(self._work, self._npu)
        causes.update({Cause.MAC: active, Cause.WEIGHT_FEED: stalled})
        self._read_buffer(active)
        end = max(self._array_free, self._results_free - array.latency_cycles)
        causes[max(self._paces, key=self._paces.__getitem__)] += max(end - causes.total(), 0)
        for stream in self._operands:
            fed = self._first_result + job.consuming(stream, max(self._paces.values()))
            fed = max(fed, self._behind_weights(stream, max(active + stalled, *self._paces.values())))
            causes[Cause.of_memory(stream.memory)] += max(fed - causes.total(), 0)
        first_read = max(latency(each.memory, job.target) for each in (self._input, self._weights))
        return job.cost(causes, self._npu.control.operation_cycles + first_read, array.latency_cycles)

    def _behind_weights(self, stream: _Stream, cycles: float) -> float:
        """When an operand is consumed, if each of its windows queues behind the array's reads of weights.

        What remains once the weights have arrived goes at the job's own pace, `cycles` for the whole.
        """
        weights, queued = self._weights, self._npu.reads_in_flight
        if not (queued and stream.in_flight and weights.cycles and stream.memory is weights.memory):
            return 0
        round_trip = weights.cycles * queued / weights.traffic.requests
        loading = self._weights_loaded - self._first_result
        consumed = stream.in_flight * (1 + loading / round_trip) / stream.traffic.requests
        return self._weights_loaded + (1 - consumed) * cycles if loading > 0 and consumed < 1 else 0

    def _read_buffer(self, active: float) -> None:
        """The array reads an entry of input in each active cycle, and a group's weights for each stripe."""
        job, first = self._job, self._job.chain[0]
        if self._npu.array.dataflow is Dataflow.STRIPES and self._groups:
            entry = self._npu.array.rows * ceil_div(self._work.input_bits, 8)
            loads = sum(stripe.count for stripe in self._groups[0][1]) * job.share.pixel_cores
            for nbytes in (active * entry * job.share.cores, loads * (first.weights or (0, 0))[1]):
                wanted = Traffic(nbytes, nbytes / self._buffer.burst_bytes)
                cycles = job.demand.add(Memory.SRAM, wanted)
                self._causes[Cause.SRAM] += max(cycles - self._causes.total(), 0)

    def _run_groups(self) -> None:
        """A group starts when its weights have arrived. They arrive once earlier groups have left room."""
        weights, depth = self._weights, max(self._work.output[2], 1)
        # From here on, amounts of weights are in cycles of their stream.
        room = self._weight_room() * weights.cycles / weights.traffic.nbytes if weights.cycles else 0
        rivals = self._input.cycles if self._input.memory is weights.memory else 0
        # The engines after the array ask for their first operands at once, and take their turns too.
        ahead = sum(each.first_window for each in self._operands if each.memory is weights.memory)
        self._wait(
            self._input.memory, self._input_arrival(min(weights.cycles, room) + ahead if rivals else 0)
        )
        round_trip = latency(weights.memory, self._job.target)
        finished: list[tuple[float, float]] = []
        wanted = arrival = 0.0
        oldest = 0
        for kernels, own_stripes in self._groups:
            own = weights.cycles * kernels / depth
            wanted += own
            arrival = max(arrival + own, wanted + min(wanted, rivals) + min(wanted, ahead))
            while (
                oldest < len(finished) and wanted - room > (finished[oldest - 1][0] if oldest else 0) + 1e-6
            ):
                oldest += 1
                freed_before = finished[oldest - 2][0] if oldest > 1 else 0
                arrival = max(
                    arrival, finished[oldest - 1][1] + round_trip + min(wanted - room - freed_before, own)
                )
            self._wait(weights.memory, arrival)
            for stripe in own_stripes:
                self._run_stripes(stripe)
            finished.append((wanted, self._array_free))
        # The bus is busy with weights without a pause only until the buffer is full.
        self._weights_loaded = min(wanted, room) + rivals + ahead

    def _weight_room(self) -> float:
        """The bytes of weights that the buffer holds at once, over all cores."""
        if (room := self._work.weight_buffer_bytes) is None:
            taken = round_up(math.ceil(self._input.traffic.nbytes), self._buffer.bank_bytes)
            room = max(self._buffer.size_bytes - taken, self._buffer.bank_bytes)
        return room

    def _input_arrival(self, weight_cycles: float) -> float:
        """Input and weights take turns on the bus. The rest of the input comes at its reader's own pace."""
        stream, bus = self._input, self._npu.bus
        if not stream.cycles:
            return 0
        alone, layout = stream.cycles, self._job.chain[0].inputs[0]
        if bus.atom_bytes and ceil_div(layout.shape[-1] * layout.itemsize, bus.atom_bytes) > bus.direct_atoms:
            atoms = stream.traffic.nbytes / bus.atom_bytes / self._job.share.cores
            alone = max(alone, atoms * bus.gather_cycles)
        shared = min(weight_cycles, stream.cycles)
        arrival = 2 * shared + (1 - shared / stream.cycles) * alone
        return arrival + bus.input_latency_cycles

    def _wait(self, memory: Memory, until: float) -> None:
        if until > self._array_free:
            # While earlier results still leave, the wait costs nothing yet.
            self._causes[Cause.of_memory(memory)] += max(until - max(self._array_free, self._results_free), 0)
            self._array_free = until

    def _run_stripes(self, stripe: Stripe) -> None:
        """Between the first and the last of equal stripes, the array and the delivery each keep their pace."""
        self._run_stripe(stripe)
        if stripe.count > 1:
            array, delivering = self._npu.array, stripe.pixels * self._pixel_cycles
            bubble = max(array.latency_cycles - self._slack(stripe), 0)
            self._array_free += (stripe.count - 2) * stripe.passes * stripe.pass_cycles
            self._results_free += (stripe.count - 2) * (delivering + bubble)
            self._run_stripe(stripe)

    def _run_stripe(self, stripe: Stripe) -> None:
        """The last pass makes the results, so it waits until the result buffer has room for all of them."""
        ready = self._array_free + (stripe.passes - 1) * stripe.pass_cycles
        last_pass = max(ready, self._results_free - self._slack(stripe))
        if not self._results_free:
            self._first_result = last_pass
        self._array_free = last_pass + stripe.pass_cycles
        leaving = max(self._results_free, last_pass + self._npu.array.latency_cycles)
        self._results_free = leaving + stripe.pixels * self._pixel_cycles

    def _slack(self, stripe: Stripe) -> float:
        """The time to deliver the results that may still be in the buffer when a stripe's last pass starts."""
        pixels = self._npu.array.result_buffer_pixels
        return math.inf if pixels is None else max(pixels - stripe.pixels, 0) * self._pixel_cycles
