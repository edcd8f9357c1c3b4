"""Lower bounds on a stage's cycles, which spare the planner from writing out and pricing most options.

Each follows from a rule of `timing/schedule.py`. One that is too low only costs time. One that is too
high could hide the best plan at one size of SRAM and not at another, so none is a mere estimate.
"""

from collections import Counter
from functools import cache
from typing import NamedTuple

from npu_sim.compiler.buffers import whole
from npu_sim.compiler.scheduling.tile_bounds import Moved, TileBounds
from npu_sim.compiler.tasks import OUTPUT, WEIGHTS, NpuTask
from npu_sim.compiler.tiling.buffering import Staging
from npu_sim.compiler.tiling.cascades import STRIPE_ROWS, Cascade, Member, stripe
from npu_sim.compiler.tiling.tiles import Tile
from npu_sim.compiler.tiling.tilings import Tiling
from npu_sim.ir.sizes import ceil_div
from npu_sim.machine.memory import Memory
from npu_sim.machine.timing.bus import Demand, latency, store_of
from npu_sim.machine.timing.pipeline import issue_cycles
from npu_sim.machine.timing.traffic import Traffic
from npu_sim.target.schema import Target

Streams = frozenset[int]

_NOTHING = Moved(0, 0, 0, 0, 0)


class _Computing(NamedTuple):
    """Lower bounds on the steady runs of a tiling's operations."""

    total: float
    last: float


class _Stripes(NamedTuple):
    """Lower bounds on one member of a cascade."""

    total: float
    longest: float
    """Of one stripe, from its issue to its end."""
    loading: float
    """Of the weights into their slot."""


class Bounds:
    """`outside` always names the streams that lie in external memory, staged or not."""

    def __init__(self, target: Target) -> None:
        self._target, self._tiles = target, TileBounds(target)
        self._store, control = store_of(Memory.EXTERNAL, target), target.npu.control
        self._load_fill = control.dma_cycles + latency(Memory.EXTERNAL, target)
        self._load_drain = latency(Memory.SRAM, target, writes=True)
        self._save_fill = control.dma_cycles + latency(Memory.SRAM, target)
        self._save_drain = latency(Memory.EXTERNAL, target, writes=True)
        self._load_delay = self._load_fill + self._load_drain
        self._save_delay = self._save_fill + self._save_drain
        self._operation_issue = issue_cycles(target, control.operation_bytes)
        self._dma_issue = issue_cycles(target, control.dma_bytes)
        self._steady = cache(self._steady_transfers)
        self._computing = cache(self._cycles_computing)
        self.of_family = cache(self._of_family)
        self.of_traffic = cache(self._of_traffic)
        self._staging = cache(self._with_transfers)
        self._whole = cache(
            lambda task: self._tiles.least_for_any_tiling(Tile(task, whole(task.output.shape)))
        )
        self._kinds = cache(self._kinds_of_stripes)
        self._chain = cache(self._least_of_chain)
        self.of_cascade = cache(self._of_cascade)
        self._operation_delay = cache(self._least_operation_delay)
        self._stripes: dict[tuple[NpuTask, tuple[int, ...]], Tile] = {}
        self._member = cache(self._cycles_of_member)
        self._costed = cache(lambda cascade: self._member(cascade.member, cascade.stripes))

    def _of_traffic(self, task: NpuTask, outside: Streams, head: int, ahead: int) -> float:
        """For every option of a task, during which `ahead` bytes of the next task's weights are fetched."""
        read, written = self._needed_bytes(task, outside, head)
        return self._bus_cycles(max(read + ahead, written))

    def _of_family(self, task: NpuTask, outside: Streams, staged: Streams, head: int, double: bool) -> float:
        """For every tiling with these streams staged."""
        loads_first = (WEIGHTS in staged and not head) or any(
            self._tiles.is_read_first(task, stream) for stream in staged - {OUTPUT, WEIGHTS}
        )
        before = self._load_delay if loads_first else 0
        after = self._save_delay if OUTPUT in staged else 0
        computing, loaded = self._whole(task), self._needed_bytes(task, staged, head)[0]
        cycles = max(before + computing, self._bus_cycles(loaded)) + after
        if not double:
            # With one slot nothing overlaps the operations, but for the weights that follow prefetched ones.
            in_turn = self._needed_bytes(task, staged - {WEIGHTS} if head else staged, head)
            cycles = max(cycles, computing + self._bus_cycles(max(in_turn)))
        return cycles + self._operation_delay(task, outside - staged)

    def _needed_bytes(self, task: NpuTask, streams: Streams, head: int) -> tuple[int, int]:
        """The bytes of these streams that the stage must read, and write."""
        nbytes = {stream: self._tiles.needed_bytes(task, stream) for stream in streams}
        if head and task.weights and WEIGHTS in nbytes:
            nbytes[WEIGHTS] = max(nbytes[WEIGHTS] - task.weights.head_buffer.size, 0)
        written = nbytes.pop(OUTPUT, 0)
        return sum(nbytes.values()), written

    def of_staging(self, staging: Staging, outside: Streams, ahead: int, costed: bool) -> float:
        """If `costed`, sample tiles go through the timing model, which is tighter and takes longer."""
        cycles, fetched = self._staging(staging, outside - staging.streams if costed else None)
        return max(cycles, self._bus_cycles(fetched + ahead))

    def _with_transfers(self, staging: Staging, direct: Streams | None) -> tuple[float, float]:
        """The bound, and the bytes that the stage reads from external memory."""
        tiling, control = staging.tiling, self._target.npu.control
        computing = self._computing(tiling, direct, None if direct is None else staging.streams - {WEIGHTS})
        loads = {stream: self._tiles.moved(tiling, stream) for stream in staging.streams}
        saves = loads.pop(OUTPUT, _NOTHING)
        operation = self._operation_delay(tiling.task, finishes=not tiling.terms)

        # A command is read while the one before it runs, unless the queues drained in between.
        transfers = sum(each.transfers for each in loads.values()) + saves.transfers
        gap = min(operation, self._load_delay, self._save_delay)
        issuing = (tiling.count - 1) * min(self._operation_issue, gap)
        issuing += max(transfers - 1, 0) * min(self._dma_issue, gap)

        cycles = max(
            self._as_pipeline(list(loads.values()), saves, computing) + operation,
            self._through_slots(staging, dict(loads), saves, operation)
            + computing.total / (1 + staging.double),
            issuing,
        )
        return cycles, sum(each.nbytes for each in loads.values()) + tiling.count * control.operation_bytes

    def _as_pipeline(self, loads: list[Moved], saves: Moved, computing: _Computing) -> float:
        """However well transfers overlap operations, the first loads and the last save are exposed."""
        before = after = arriving = 0.0
        if first_bytes := sum(each.first_bytes for each in loads):
            before = max(self._load_fill, self._bus_cycles(first_bytes)) + self._load_drain
        if saves.transfers:
            after = self._save_delay + self._steady(Moved(1, saves.last_bytes, 0, 0, 0), True)
        if count := sum(each.transfers for each in loads):
            # The last tile is computed after all loads, of which only so many are under way at once.
            in_flight = self._target.npu.control.dmas_in_flight
            steady = sum(self._steady(each, False) for each in loads)
            arriving = max(
                steady + self._load_delay,
                steady / in_flight + ceil_div(count, in_flight) * self._load_delay,
                self._bus_cycles(sum(each.nbytes for each in loads)) + self._load_drain,
            )
        return max(
            max(before + computing.total, arriving + computing.last) + after, self._steady(saves, True)
        )

    def _through_slots(
        self, staging: Staging, loads: dict[int, Moved], saves: Moved, operation: float
    ) -> float:
        """A slot is filled, computed on and emptied in turn. This is the time besides the steady computing.

        Two slots take alternate tiles, which at best halves it.
        """
        if staging.tiling.head and (weights := loads.get(WEIGHTS, _NOTHING)).transfers:
            # The slot is free while the prefetched weights are in use, so its first load may be hidden.
            hidden = staging.tiling.flow(WEIGHTS).slot_bytes
            loads[WEIGHTS] = Moved(weights.transfers - 1, max(weights.nbytes - hidden, 0), 0, 0, 0)
        loading, saving = sum(self._steady(each, False) for each in loads.values()), self._steady(saves, True)
        streams = [(each, False, loading, self._load_fill, self._load_drain) for each in loads.values()]
        bounds = []
        for each, writes, one_way, fill, drain in [
            *streams,
            (saves, True, saving, self._save_fill, self._save_drain),
        ]:
            filling, draining = each.transfers * fill, each.transfers * (drain + operation)
            if staging.double:
                bounds.append((filling + self._steady(each, writes) + draining) / 2)
            else:
                bounds.append(max(filling + one_way, self._bus_cycles(each.nbytes)) + draining)
                bounds.append(loading + saving + each.transfers * operation)
        return max(bounds)

    def _cycles_computing(self, tiling: Tiling, direct: Streams | None, staged: Streams | None) -> _Computing:
        total = body = 0.0
        for tile, count in self._tiles.samples(tiling):
            if direct is None or staged is None:
                body = self._tiles.least_body(tile)
            else:
                in_head = tiling.head and tile.box[-1].start < tiling.head
                body = self._tiles.cost(tile, direct - {WEIGHTS} if in_head else direct, staged).body
            total += count * body
        return _Computing(total, body)

    def _steady_transfers(self, moved: Moved, writes: bool) -> float:
        """The steady runs of a stream's transfers. Each is convex in its size, so equal sizes take least."""
        if not (moved.transfers and moved.nbytes):
            return 0
        store, buffer_bytes = self._store, self._target.npu.bus.dma_buffer_bytes
        nbytes = max(moved.nbytes, moved.runs * store.beat_bytes) / moved.transfers
        requests = max(moved.runs / moved.transfers, nbytes / store.burst_bytes, 1)
        cycles = Demand(self._target).add(Memory.EXTERNAL, Traffic(nbytes, requests), writes)
        if buffer_bytes and not writes:
            cycles = max(cycles, (nbytes / buffer_bytes - 1) * latency(Memory.EXTERNAL, self._target))
        return moved.transfers * cycles

    def _least_operation_delay(
        self, task: NpuTask, direct: Streams = frozenset(), finishes: bool = True
    ) -> float:
        """The least fill and drain of an operation whose `direct` maps lie in external memory."""

        def least(is_external: bool, writes: bool) -> float:
            memories = [Memory.EXTERNAL] if is_external else [Memory.SRAM, Memory.EXTERNAL]
            return min(latency(memory, self._target, writes) for memory in memories)

        reading = max((least(stream in direct, writes=False) for stream in task.maps), default=0)
        return (
            self._target.npu.control.operation_cycles
            + reading
            + finishes * least(OUTPUT in direct, writes=True)
        )

    def _bus_cycles(self, nbytes: float) -> float:
        return nbytes / self._store.bytes_per_cycle

    def of_chain(self, finest: Cascade) -> float:
        """For every cascade of the same tasks as `finest`, whose stripes of one row leave out most rows."""
        computing, fetched, written = self._chain(finest)
        return max(computing, self._bus_cycles(max(fetched, written)))

    def _least_of_chain(self, finest: Cascade) -> tuple[float, int, int]:
        """The cycles of the operations, and the bytes read from and written to external memory."""
        computing, fetched, written = self._chain(finest.tail) if finest.tail else (0, 0, 0)
        member, rows = finest.member, len(finest.stripes)
        task, outside = member.task, member.outside
        computing += self._whole(task) * rows / task.output.shape[1]
        computing += ceil_div(rows, max(STRIPE_ROWS)) * self._operation_delay(task, outside - member.staged)
        fetched += self._tiles.needed_bytes(task, WEIGHTS) if WEIGHTS in outside and rows else 0
        return computing, fetched, written + (task.output.type.nbytes if OUTPUT in outside else 0)

    def _of_cascade(self, cascade: Cascade) -> float:
        """Each stripe waits for the results of the one before, so their times add up."""
        member, task = cascade.member, cascade.member.task
        own = sum(count * self._tiles.least_body(tile) for tile, count in self._kinds(task, cascade.stripes))
        own += len(cascade.stripes) * self._operation_delay(task, member.outside - member.staged)
        return own + (self.of_cascade(cascade.tail) if cascade.tail else 0)

    def of_costed_cascade(self, cascade: Cascade) -> float:
        """The same from the timing model's costs, which is tighter and takes longer."""
        total = longest = fetched = 0.0
        in_flight = self._target.npu.control.operations_in_flight
        for each in cascade:
            own = self._costed(each)
            # Weights are fetched just before their first use, hidden only by the stripes then in flight.
            total += own.total + max(own.loading - in_flight * longest, 0)
            longest = max(longest, own.longest)
            fetched += each.member.slot_sizes.get(WEIGHTS, 0) if each.stripes else 0
        return max(total, self._bus_cycles(fetched))

    def _cycles_of_member(self, member: Member, stripes: tuple[range, ...]) -> _Stripes:
        total = longest = loading = 0.0
        for tile, count in self._kinds(member.task, stripes):
            cost = self._tiles.cost(tile, member.outside - member.staged, member.staged - {WEIGHTS})
            total += count * (cost.refill + cost.body + cost.drain)
            longest = max(longest, cost.issue + cost.fill + cost.body + cost.drain)
        if stripes and (nbytes := member.slot_sizes.get(WEIGHTS, 0)):
            loading = self._load_delay + self._steady(Moved(1, nbytes, 0, 0, 0), False)
        return _Stripes(total, longest, loading)

    def _kinds_of_stripes(self, task: NpuTask, stripes: tuple[range, ...]) -> list[tuple[Tile, int]]:
        """A stripe for each number of rows made and read, and how many are like it."""
        links = [link for stream in task.maps for link in task.links[stream] if link.axis == 1]
        kinds = [(len(rows), *[len(link.under(rows)) for link in links]) for rows in stripes]
        for kind, rows in zip(kinds, stripes, strict=True):
            if (task, kind) not in self._stripes:
                self._stripes[task, kind] = stripe(task, rows)
        return [(self._stripes[task, kind], count) for kind, count in Counter(kinds).items()]
