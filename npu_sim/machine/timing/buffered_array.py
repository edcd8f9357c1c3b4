"""The cost of an operation on an array that loads its own buffer, and waits for its whole input.

The input and the first group's weights arrive before any arithmetic. Later groups' weights load behind the
arithmetic, through the banks that are free. The results of each stripe stream on to the next engine.
"""

import math
from collections import deque

from npu_sim.ir.sizes import ceil_div, round_up
from npu_sim.machine.memory import Memory
from npu_sim.machine.timing import stripes, traffic
from npu_sim.machine.timing.block_geometry import parts
from npu_sim.machine.timing.bus import INTERNAL, latency, memory_spec
from npu_sim.machine.timing.mac_array import array_time
from npu_sim.machine.timing.pipeline import Cause, Cost
from npu_sim.machine.timing.streaming import Job, Stream, Tally
from npu_sim.machine.timing.stripes import Stripe
from npu_sim.machine.timing.traffic import Traffic
from npu_sim.machine.work import WorkKind
from npu_sim.target.array import Dataflow


class ArrayRun:
    """One operation, followed group by group. Times count from the arrival of the first data."""

    def __init__(self, job: Job) -> None:
        self._job, self._npu, self._work = job, job.target.npu, job.share.work
        first, target = job.chain[0], job.target
        self._buffer = target.memory.sram
        copies = job.share.channel_cores if self._work.kind is WorkKind.CONVOLUTION else 1
        self._input = self._load(first.inputs[0].memory, job.traffic_of(first.inputs[0]).times(copies))
        self._weights = self._load(*self._weight_traffic())
        self._operands = job.read_operands(skipped=1 if first.weights else 2)
        self._groups = self._list_groups()
        self._array_free = self._results_free = self._first_result = self._weights_loaded = 0.0
        self._causes = Tally()

        # The results of one pixel and group leave at the pace of the slowest part of the stream.
        results = max(self._work.repeats * math.prod(self._work.output[:2]) * len(self._groups), 1)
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

    def _load(self, memory: Memory, wanted: Traffic) -> Stream:
        """A stream into the buffer. What already lies there is not loaded."""
        job = self._job
        if memory is Memory.SRAM or memory in INTERNAL or not wanted.nbytes:
            return Stream(memory, Traffic(0, 0), 0)
        cycles = max(job.demand.add(memory, wanted), job.demand.add(Memory.SRAM, wanted, writes=True))
        if in_flight := self._npu.reads_in_flight:
            windows = wanted.requests / (in_flight * job.share.cores)
            cycles = max(cycles, (windows - 1) * latency(memory, job.target))
        return Stream(memory, wanted, cycles)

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
        causes.extend_to(end, max(self._paces, key=self._paces.__getitem__))
        for stream in self._operands:
            fed = self._first_result + job.consuming(stream, max(self._paces.values()))
            fed = max(fed, self._behind_weights(stream, max(active + stalled, *self._paces.values())))
            causes.extend_to(fed, Cause.of_memory(stream.memory))
        first_read = max(latency(each.memory, job.target) for each in (self._input, self._weights))
        return job.cost(causes, self._npu.control.operation_cycles + first_read, array.latency_cycles)

    def _behind_weights(self, stream: Stream, cycles: float) -> float:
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
            loads = sum(stripe.repeats for stripe in self._groups[0][1]) * job.share.pixel_cores
            for nbytes in (active * entry * job.share.cores, loads * (first.weights or (0, 0))[1]):
                wanted = Traffic(nbytes, nbytes / self._buffer.burst_bytes)
                cycles = job.demand.add(Memory.SRAM, wanted)
                self._causes.extend_to(cycles, Cause.SRAM)

    def _run_groups(self) -> None:
        """A group starts when its weights have arrived, which may take the room of finished groups."""
        weights, depth = self._weights, max(self._work.output[2], 1)
        # From here on, amounts of weights are in cycles of their stream.
        room, room_bytes = weights.cycles, self._work.weight_buffer_bytes
        if weights.cycles and room_bytes is not None:
            room *= room_bytes / weights.traffic.nbytes
        rivals = self._input.cycles if self._input.memory is weights.memory else 0
        # The engines after the array ask for their first operands at once, and take their turns too.
        ahead = sum(each.first_window for each in self._operands if each.memory is weights.memory)
        self._wait(
            self._input.memory, self._input_arrival(min(weights.cycles, room) + ahead if rivals else 0)
        )
        round_trip = latency(weights.memory, self._job.target)
        held: deque[tuple[float, float]] = deque()
        wanted = released = arrival = 0.0
        for kernels, own_stripes in self._groups:
            own = weights.cycles * kernels / depth
            wanted += own
            arrival = max(arrival + own, wanted + min(wanted, rivals) + min(wanted, ahead))
            while held and (waiting := round(wanted - released - room, 6)) > 0:
                freed, when = held.popleft()
                arrival, released = max(arrival, when + round_trip + min(waiting, own)), released + freed
            self._wait(weights.memory, arrival)
            for stripe in own_stripes:
                self._run_stripes(stripe)
            held.append((own, self._array_free))
        # The bus is busy with weights without a pause only until the buffer is full.
        self._weights_loaded = min(wanted, room) + rivals + ahead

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
            self._causes.add(Cause.of_memory(memory), until - max(self._array_free, self._results_free))
            self._array_free = until

    def _run_stripes(self, stripe: Stripe) -> None:
        """Between the first and last of equal stripes, the array and the delivery keep their own paces."""
        self._run_stripe(stripe)
        if stripe.repeats > 1:
            array, delivering = self._npu.array, stripe.pixels * self._pixel_cycles
            bubble = max(array.latency_cycles - self._slack(stripe), 0)
            self._array_free += (stripe.repeats - 2) * stripe.passes * stripe.pass_cycles
            self._results_free += (stripe.repeats - 2) * (delivering + bubble)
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
        """The time to deliver the results that may still be buffered when a stripe's last pass starts."""
        pixels = self._npu.array.result_buffer_pixels
        return math.inf if pixels is None else max(pixels - stripe.pixels, 0) * self._pixel_cycles
