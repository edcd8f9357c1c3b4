"""Lower bounds on a whole stage's cycles, with which the planner prunes candidates without emitting them.

Each follows from a rule of `machine/timing/queues.py`. A bound that is too low only costs planning time. One
that is too high could hide the best plan at some sizes of SRAM, so none may be a mere estimate.
"""

from collections import Counter
from functools import cache
from typing import NamedTuple

from npu_sim.compiler.scheduling.tile_bounds import TileBounds, TransferBound
from npu_sim.compiler.tasks import OUTPUT, WEIGHTS, NpuTask, Streams
from npu_sim.compiler.tiling.buffering import BufferingScheme
from npu_sim.compiler.tiling.cascades import ROW_AXIS, STRIPE_ROWS, Cascade, CascadeMember, stripe
from npu_sim.compiler.tiling.tiles import TaskTile, Tiling
from npu_sim.ir.sizes import ceil_div
from npu_sim.machine.memory import Memory
from npu_sim.machine.timing.bus import MemoryDemand, latency, memory_spec
from npu_sim.machine.timing.pipeline import issue_cycles
from npu_sim.machine.timing.traffic import Traffic
from npu_sim.target.schema import Target

_NO_TRANSFERS = TransferBound(0, 0)


class _ComputeBound(NamedTuple):
    """Lower bounds on the steady-state cycles of all of a tiling's operations, and of the last one."""

    total: float
    last: float


class _MemberBound(NamedTuple):
    """Lower bounds on one member of a cascade."""

    total: float
    longest: float
    """The cycles of the longest stripe, from its issue to its end."""
    loading: float
    """The cycles to load the weights into their slot."""


class StageBounds:
    """In every method, `external` names the streams in external memory, whether or not they are buffered."""

    def __init__(self, target: Target) -> None:
        self._target, self._tiles = target, TileBounds(target)
        self._external, control = memory_spec(Memory.EXTERNAL, target), target.npu.control
        self._load_fill = control.dma_cycles + latency(Memory.EXTERNAL, target)
        self._load_drain = latency(Memory.SRAM, target, writes=True)
        self._save_fill = control.dma_cycles + latency(Memory.SRAM, target)
        self._save_drain = latency(Memory.EXTERNAL, target, writes=True)
        self._load_delay = self._load_fill + self._load_drain
        self._save_delay = self._save_fill + self._save_drain
        self._operation_issue = issue_cycles(target, control.operation_bytes)
        self._dma_issue = issue_cycles(target, control.dma_bytes)
        self._dma_cycles = cache(self._steady_dma_cycles)
        self._computing = cache(self._compute_bound)
        self.of_group = cache(self._of_group)
        self._scheme = cache(self._of_scheme)
        self._kinds = cache(self._kinds_of_stripes)
        self._chain = cache(self._least_of_chain)
        self.of_cascade = cache(self._of_cascade)
        self._operation_delay = cache(self._least_operation_delay)
        self._stripes: dict[tuple[NpuTask, tuple[int, ...]], TaskTile] = {}
        self._member = cache(self._cycles_of_member)
        self._costed = cache(lambda cascade: self._member(cascade.member, cascade.stripes))

    def of_traffic(self, task: NpuTask, external: Streams, prefetched: int, next_bytes: int) -> float:
        """A bandwidth bound for all candidates of a task that prefetches `next_bytes` for the next one."""
        read, written = self._needed_bytes(task, external, prefetched)
        return self._bus_cycles(max(read + next_bytes, written))

    def _of_group(
        self, task: NpuTask, external: Streams, buffered: Streams, prefetched: int, double: bool
    ) -> float:
        """A bound for every tiling that buffers these streams."""
        loads_first = (WEIGHTS in buffered and not prefetched) or any(
            self._tiles.is_read_first(task, stream) for stream in buffered - {OUTPUT, WEIGHTS}
        )
        before = self._load_delay if loads_first else 0
        after = self._save_delay if OUTPUT in buffered else 0
        computing = self._tiles.least_for_task(task)
        loaded, _ = self._needed_bytes(task, buffered, prefetched)
        cycles = max(before + computing, self._bus_cycles(loaded)) + after
        if not double:
            # Single buffering overlaps no transfer with compute, except weights after prefetched ones.
            in_turn = self._needed_bytes(task, buffered - {WEIGHTS} if prefetched else buffered, prefetched)
            cycles = max(cycles, computing + self._bus_cycles(max(in_turn)))
        return cycles + self._operation_delay(task, external - buffered)

    def _needed_bytes(self, task: NpuTask, streams: Streams, prefetched: int) -> tuple[int, int]:
        """The bytes of these streams that the stage must read, and write."""
        nbytes = {stream: self._tiles.needed_bytes(task, stream) for stream in streams}
        if prefetched and task.weights and WEIGHTS in nbytes:
            nbytes[WEIGHTS] = max(nbytes[WEIGHTS] - task.weights.prefetch_buffer.size, 0)
        written = nbytes.pop(OUTPUT, 0)
        return sum(nbytes.values()), written

    def of_scheme(self, scheme: BufferingScheme, external: Streams, next_bytes: int, costed: bool) -> float:
        """One scheme's bound. If `costed`, sample tiles go through the timing model: tighter, but slower."""
        cycles, fetched = self._scheme(scheme, external - scheme.streams if costed else None)
        return max(cycles, self._bus_cycles(fetched + next_bytes))

    def _of_scheme(self, scheme: BufferingScheme, direct: Streams | None) -> tuple[float, float]:
        """A scheme's bound without the prefetch, and the bytes that it reads from external memory."""
        tiling, control = scheme.tiling, self._target.npu.control
        computing = self._computing(tiling, direct, None if direct is None else scheme.streams - {WEIGHTS})
        loads = {stream: self._tiles.transfers_of(tiling, stream) for stream in scheme.streams}
        saves = loads.pop(OUTPUT, _NO_TRANSFERS)
        operation = self._operation_delay(tiling.task, finishes=not tiling.terms)

        # A command is read while the one before it runs, unless the queues drained in between.
        transfers = sum(each.transfers for each in loads.values()) + saves.transfers
        gap = min(operation, self._load_delay, self._save_delay)
        issuing = (tiling.count - 1) * min(self._operation_issue, gap)
        issuing += max(transfers - 1, 0) * min(self._dma_issue, gap)

        cycles = max(
            self._as_pipeline(list(loads.values()), saves, computing) + operation,
            self._through_slots(scheme, dict(loads), saves, operation)
            + computing.total / (1 + scheme.double),
            issuing,
        )
        return cycles, sum(each.nbytes for each in loads.values()) + tiling.count * control.operation_bytes

    def _as_pipeline(
        self, loads: list[TransferBound], saves: TransferBound, computing: _ComputeBound
    ) -> float:
        """However well transfers overlap operations, the first loads and the last save are exposed."""
        before = after = arriving = 0.0
        if first_bytes := sum(each.first_bytes for each in loads):
            before = max(self._load_fill, self._bus_cycles(first_bytes)) + self._load_drain
        if saves.transfers:
            after = self._save_delay + self._dma_cycles(TransferBound(1, saves.last_bytes), True)
        if count := sum(each.transfers for each in loads):
            # The last tile is computed after all loads, and at most `in_flight` loads overlap.
            in_flight = self._target.npu.control.dmas_in_flight
            steady = sum(self._dma_cycles(each, False) for each in loads)
            arriving = max(
                steady + self._load_delay,
                steady / in_flight + ceil_div(count, in_flight) * self._load_delay,
                self._bus_cycles(sum(each.nbytes for each in loads)) + self._load_drain,
            )
        return max(
            max(before + computing.total, arriving + computing.last) + after, self._dma_cycles(saves, True)
        )

    def _through_slots(
        self, scheme: BufferingScheme, loads: dict[int, TransferBound], saves: TransferBound, operation: float
    ) -> float:
        """The cycles besides compute that slot reuse serialises: a slot is loaded, used and stored in turn.

        Double buffering alternates between two slots, which at best halves this.
        """
        if scheme.tiling.prefetched and (weights := loads.get(WEIGHTS, _NO_TRANSFERS)).transfers:
            # The slot is free while the prefetched weights are in use, so its first load may be hidden.
            hidden = scheme.tiling.usage(WEIGHTS).slot_bytes
            loads[WEIGHTS] = TransferBound(weights.transfers - 1, max(weights.nbytes - hidden, 0))
        loading = sum(self._dma_cycles(each, False) for each in loads.values())
        saving = self._dma_cycles(saves, True)
        streams = [(each, False, loading, self._load_fill, self._load_drain) for each in loads.values()]
        streams.append((saves, True, saving, self._save_fill, self._save_drain))
        bounds = []
        for each, writes, one_way, fill, drain in streams:
            filling, draining = each.transfers * fill, each.transfers * (drain + operation)
            if scheme.double:
                bounds.append((filling + self._dma_cycles(each, writes) + draining) / 2)
            else:
                bounds.append(max(filling + one_way, self._bus_cycles(each.nbytes)) + draining)
                bounds.append(loading + saving + each.transfers * operation)
        return max(bounds)

    def _compute_bound(
        self, tiling: Tiling, direct: Streams | None, buffered: Streams | None
    ) -> _ComputeBound:
        total = steady = 0.0
        for tile, count in self._tiles.samples(tiling):
            if direct is None or buffered is None:
                steady = self._tiles.least_steady(tile)
            else:
                in_sram = {WEIGHTS} if tiling.prefetched and tile.box[-1].start < tiling.prefetched else set()
                steady = self._tiles.cost(tile, direct - in_sram, buffered).steady
            total += count * steady
        return _ComputeBound(total, steady)

    def _steady_dma_cycles(self, stream: TransferBound, writes: bool) -> float:
        """The steady-state cycles of a stream's DMAs. The cost is convex in size, so equal sizes bound it."""
        if not (stream.transfers and stream.nbytes):
            return 0
        spec, buffer_bytes = self._external, self._target.npu.bus.dma_buffer_bytes
        nbytes = max(stream.nbytes, stream.runs * spec.beat_bytes) / stream.transfers
        requests = max(stream.runs / stream.transfers, nbytes / spec.burst_bytes, 1)
        cycles = MemoryDemand(self._target).add(Memory.EXTERNAL, Traffic(nbytes, requests), writes)
        if buffer_bytes and not writes:
            cycles = max(cycles, (nbytes / buffer_bytes - 1) * latency(Memory.EXTERNAL, self._target))
        return stream.transfers * cycles

    def _least_operation_delay(
        self, task: NpuTask, direct: Streams = frozenset(), finishes: bool = True
    ) -> float:
        """The least fill and drain of an operation whose `direct` maps lie in external memory."""

        def least(is_external: bool, writes: bool) -> float:
            memories = [Memory.EXTERNAL] if is_external else [Memory.SRAM, Memory.EXTERNAL]
            return min(latency(memory, self._target, writes) for memory in memories)

        reading = max((least(stream in direct, writes=False) for stream in task.maps), default=0)
        writing = least(OUTPUT in direct, writes=True) if finishes else 0
        return self._target.npu.control.operation_cycles + reading + writing

    def _bus_cycles(self, nbytes: float) -> float:
        return nbytes / self._external.bytes_per_cycle

    def of_chain(self, finest: Cascade) -> float:
        """A bound for every cascade of these tasks. `finest` has one-row stripes, so it skips most rows."""
        computing, fetched, written = self._chain(finest)
        return max(computing, self._bus_cycles(max(fetched, written)))

    def _least_of_chain(self, finest: Cascade) -> tuple[float, int, int]:
        """The cycles of the operations, and the bytes read from and written to external memory."""
        computing, fetched, written = self._chain(finest.tail) if finest.tail else (0, 0, 0)
        member, rows = finest.member, len(finest.stripes)
        task, external = member.task, member.external
        computing += self._tiles.least_for_task(task) * rows / task.output.shape[ROW_AXIS]
        computing += ceil_div(rows, max(STRIPE_ROWS)) * self._operation_delay(task, member.direct)
        fetched += self._tiles.needed_bytes(task, WEIGHTS) if WEIGHTS in external and rows else 0
        return computing, fetched, written + (task.output.type.nbytes if OUTPUT in external else 0)

    def _of_cascade(self, cascade: Cascade) -> float:
        """Each stripe waits for the results of the one before, so their times add up."""
        member, task = cascade.member, cascade.member.task
        own = sum(
            count * self._tiles.least_steady(tile) for tile, count in self._kinds(task, cascade.stripes)
        )
        own += len(cascade.stripes) * self._operation_delay(task, member.direct)
        return own + (self.of_cascade(cascade.tail) if cascade.tail else 0)

    def of_costed_cascade(self, cascade: Cascade) -> float:
        """A tighter but slower bound than `of_cascade`, from the timing model's cost of each stripe."""
        total = longest = fetched = 0.0
        in_flight = self._target.npu.control.operations_in_flight
        for each in cascade:
            own = self._costed(each)
            # Weights are fetched just before their first use, hidden only by the stripes then in flight.
            total += own.total + max(own.loading - in_flight * longest, 0)
            longest = max(longest, own.longest)
            fetched += each.member.slot_sizes.get(WEIGHTS, 0) if each.stripes else 0
        return max(total, self._bus_cycles(fetched))

    def _cycles_of_member(self, member: CascadeMember, stripes: tuple[range, ...]) -> _MemberBound:
        total = longest = loading = 0.0
        for tile, count in self._kinds(member.task, stripes):
            cost = self._tiles.cost(tile, member.direct, member.buffered - {WEIGHTS})
            total += count * (cost.refill + cost.steady + cost.drain)
            longest = max(longest, cost.issue + cost.fill + cost.steady + cost.drain)
        if stripes and (nbytes := member.slot_sizes.get(WEIGHTS, 0)):
            loading = self._load_delay + self._dma_cycles(TransferBound(1, nbytes), False)
        return _MemberBound(total, longest, loading)

    def _kinds_of_stripes(self, task: NpuTask, stripes: tuple[range, ...]) -> list[tuple[TaskTile, int]]:
        """Group stripes by their numbers of output and input rows. Returns a sample and a count for each."""
        deps = task.dependences_along(ROW_AXIS)
        kinds = [(len(rows), *[len(dep.under(rows)) for dep in deps]) for rows in stripes]
        for kind, rows in zip(kinds, stripes, strict=True):
            if (task, kind) not in self._stripes:
                self._stripes[task, kind] = stripe(task, rows)
        return [(self._stripes[task, kind], count) for kind, count in Counter(kinds).items()]
