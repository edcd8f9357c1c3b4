"""The memory hierarchy as the compiler sees it: where tensors may lie, and their routes to the engines."""

import dataclasses
import itertools
from bisect import bisect_left
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from operator import add, le, sub

from npu_sim.compiler.tasks import OUTPUT, WEIGHTS, NpuTask, Streams
from npu_sim.errors import TargetError
from npu_sim.ir import EngineKind
from npu_sim.ir.sizes import ceil_div, round_up
from npu_sim.machine.memory import Memory, Region
from npu_sim.machine.program import Dma
from npu_sim.machine.timing.bus import latency, memory_spec
from npu_sim.target.engine import MAIN_ENGINE
from npu_sim.target.memory import Role
from npu_sim.target.schema import Target

Route = tuple[Memory, ...]
"""From the memory in which a stream lies to the one in which its engine uses it, with those between."""
SlotMemories = frozenset[tuple[int, Route]]
"""Each buffered stream, with the memories after its home. It needs a slot in each."""
Usage = tuple[int, ...]
"""Bytes in each on-chip memory, in the order of `Hierarchy.on_chip`. The first is `sram`."""
_ROLES = {OUTPUT: Role.RESULTS, WEIGHTS: Role.WEIGHTS}


def fits(usage: Usage, room: Usage) -> bool:
    return all(map(le, usage, room))


def plus(one: Usage, other: Usage) -> Usage:
    return tuple(map(add, one, other))


def minus(one: Usage, other: Usage) -> Usage:
    return tuple(map(sub, one, other))


@dataclass(frozen=True, eq=False)
class Routing:
    """A route for each of a task's streams. A result travels its route backwards."""

    routes: Mapping[int, Route]
    is_optional: bool = False
    """It buffers feature maps, though the engines could use each of those in place."""

    @cached_property
    def external(self) -> Streams:
        """The streams that lie in external memory."""
        return frozenset(stream for stream, route in self.routes.items() if route[0] is Memory.EXTERNAL)

    @cached_property
    def buffered(self) -> Streams:
        """The streams that DMA copies through slots. The engines use the others where they lie."""
        return frozenset(stream for stream, route in self.routes.items() if len(route) > 1)

    @cached_property
    def direct(self) -> Streams:
        return self.external - self.buffered

    @cached_property
    def slots(self) -> SlotMemories:
        return frozenset((stream, self.routes[stream][1:]) for stream in self.buffered)

    @cached_property
    def ends(self) -> frozenset[tuple[int, Memory]]:
        """The memory in which the engines use each stream."""
        return frozenset((stream, route[-1]) for stream, route in self.routes.items())


class Hierarchy:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.specs = {Memory(name): spec for name, spec in target.memory.on_chip.items()}
        self.on_chip = tuple(self.specs)
        self.sizes: Usage = tuple(spec.size_bytes for spec in self.specs.values())
        self.bank_bytes = {memory: max(spec.bank_bytes, 1) for memory, spec in self.specs.items()}
        self.nothing: Usage = (0,) * len(self.on_chip)
        self.array_buffer = Memory.SRAM if target.npu.waits_for_input else None
        """The memory that the main array loads by itself. Nothing else lies there."""
        self._outwards = {
            Memory(name): tuple(map(Memory, target.memory.outwards_from(name))) for name in target.memories
        }
        self._reach = {name: frozenset(map(Memory, target.reach(name))) for name in target.engines}
        self.dma_engines = [name for name, each in target.engines.items() if each.kind is EngineKind.DMA]
        usable = (memory for memory in self.on_chip if memory is not self.array_buffer)
        self._nearest_first = sorted(
            usable, key=lambda memory: (-len(self._outwards[memory]), len(self.specs[memory].holds))
        )
        self.homes = [m for m in self._nearest_first if self._holds(m, Role.INPUTS, Role.RESULTS)]
        """The on-chip memories in which a tensor may stay between layers, nearest to the engines first."""
        self.options = cache(self._options)
        self.located = cache(_located)
        self._carriers = cache(self._list_carriers)
        self._routing = cache(lambda routes, is_optional: Routing(dict(routes), is_optional))

    @property
    def constant_memory(self) -> Memory:
        return self._outwards[Memory.SRAM][-1]

    @property
    def state_memory(self) -> Memory:
        """Where inputs and state lie if there is no external memory to write."""
        if not self.homes:
            raise TargetError(
                f"{self.target.name} has nowhere to keep a tensor: "
                "no writable external memory, and none on chip that holds both inputs and results"
            )
        return self.homes[-1]

    @property
    def keepers(self) -> list[Memory]:
        """The memories that keep weights between inferences, nearest to the engines first."""
        memories = [*filter(None, [self.array_buffer]), *self._nearest_first]
        return [m for m in memories if self.specs[m].keeps_weights and m is not self.constant_memory]

    @property
    def keeping_is_faster(self) -> bool:
        """Whether each memory that keeps weights delivers them at least as fast as the one they come from."""
        target, source = self.target, self.constant_memory
        return all(
            memory_spec(memory, target).bytes_per_cycle >= memory_spec(source, target).bytes_per_cycle
            and latency(memory, target) <= latency(source, target)
            for memory in self.keepers
        )

    def loads_itself(self, task: NpuTask) -> bool:
        """Whether the task's input and weights must share `array_buffer`."""
        is_products = task.operator.work.engine is EngineKind.MAC_ARRAY
        return self.array_buffer is not None and task.engine == MAIN_ENGINE and is_products

    def passes_weights(self, memory: Memory) -> bool:
        """Whether weights may lie in a memory, or pass through it to one further in."""
        return any(memory in self._outwards[each] for each in self.on_chip if self._holds(each, Role.WEIGHTS))

    def usage(self, buffers: Iterable[tuple[Memory, int]]) -> Usage:
        """What buffers of these sizes take, each in whole banks."""
        totals = dict.fromkeys(self.on_chip, 0)
        for memory, size in buffers:
            if memory in totals:
                totals[memory] += round_up(size, self.bank_bytes[memory])
        return tuple(totals.values())

    def usage_of(self, regions: Iterable[Region]) -> Usage:
        return self.usage((region.memory, region.size) for region in regions)

    def size_for(self, memory: Memory, sizes: Sequence[int]) -> int:
        """The least size of a memory, with as many banks as it has now, that holds these buffers at once."""
        banks = max(self.specs[memory].banks or 0, len(sizes))
        if not self.specs[memory].banks or not any(sizes):
            return sum(sizes)
        bank_sizes = range(1, max(sizes) + 1)
        least = bisect_left(bank_sizes, True, key=lambda bank: sum(ceil_div(n, bank) for n in sizes) <= banks)
        return banks * bank_sizes[least]

    def routing(self, task: NpuTask, homes: Mapping[int, Memory], buffered: Container[int]) -> Routing | None:
        """The streams in `buffered` pass through slots if they can, and the others only if they must.

        None if some stream cannot get from its home to its engine.
        """
        options = {s: self.options(home, task.engine_of(s), _role_of(s)) for s, home in homes.items()}
        if not all(options.values()):
            return None
        routes = tuple([(s, each[0 if s in buffered else -1]) for s, each in options.items()])
        copied = [options[s][-1] for s, route in routes if s != WEIGHTS and len(route) > 1]
        return self._routing(routes, bool(copied) and max(map(len, copied)) == 1)

    def is_usable_in_place(self, task: NpuTask, stream: int, home: Memory) -> bool:
        return (home,) in self.options(home, task.engine_of(stream), _role_of(stream))

    def require_routes(self, task: NpuTask, homes: Mapping[int, Memory]) -> None:
        for stream, home in homes.items():
            if not self.options(home, engine := task.engine_of(stream), role := _role_of(stream)):
                raise TargetError(
                    f"{task.layer}: on {self.target.name}, its {role} lie in memory.{home}. "
                    f"Engine '{engine}' cannot use them there, and no DMA leads to a memory where it can"
                )

    def between(self, producer: NpuTask, consumer: NpuTask, stream: int) -> Memory | None:
        """The nearest memory through which one task can hand rows to the next."""
        shared = self._reach[producer.engine_of(OUTPUT)] & self._reach[consumer.engine_of(stream)]
        return next((memory for memory in self.homes if memory in shared), None)

    def carried(self, transfer: Dma) -> Dma:
        """The transfer, given to the first DMA engine that reaches all that it reads and writes."""
        engines = self._carriers(*(view.region.memory for view in (*transfer.reads, *transfer.writes)))
        if not engines:
            raise TargetError(
                f"{transfer.layer}: no DMA engine of {self.target.name} reaches "
                f"memory.{transfer.source.region.memory}, from which it must copy"
            )
        return transfer if engines[0] == transfer.engine else dataclasses.replace(transfer, engine=engines[0])

    @property
    def has_dma_for_all_homes(self) -> bool:
        """Whether one DMA engine can copy from the constants to a tensor's home, wherever its indices lie."""
        can_spill = self.target.memory.external and self.target.memory.external.writable
        has_room = can_spill or any(self.can_copy(self.constant_memory, home) for home in self.homes)
        return bool(has_room and self._carriers(self.constant_memory, *self.homes))

    def can_copy(self, one: Memory, other: Memory) -> bool:
        """Whether a single transfer can: within a memory, or between it and the one it is filled from."""
        return other in self._outwards[one][:2] or one in self._outwards[other][:2]

    def _list_carriers(self, *ends: Memory) -> list[str]:
        declared = self._outwards.keys() & ends
        return [engine for engine in self.dma_engines if declared <= self._reach[engine]]

    def _options(self, home: Memory, engine: str, role: Role) -> tuple[Route, ...]:
        """The route through a buffer, then the one in place, as far as each exists.

        Where the engine can use a stream in place, only a buffer further in is worth a copy.
        """
        reach = self._reach[engine]
        in_place = home in reach and self._holds(home, role)
        for memory in self._nearest_first:
            if memory is home or memory not in reach or not self._holds(memory, role):
                continue
            route = self._route(home, memory)
            if not all(itertools.starmap(self._carriers, itertools.pairwise(route))):
                continue
            if not in_place:
                return (route,)
            if home in self._outwards[memory]:
                return route, (home,)
        return ((home,),) if in_place else ()

    def _route(self, source: Memory, destination: Memory) -> Route:
        """Outwards to the first memory that both are filled from, and inwards from there."""
        up, down = self._outwards[source], self._outwards[destination]
        common = next(memory for memory in up if memory in down)
        return (*up[: up.index(common)], *down[down.index(common) :: -1])

    def _holds(self, memory: Memory, *roles: Role) -> bool:
        return memory not in self.specs or all(role in self.specs[memory].holds for role in roles)


def _role_of(stream: int) -> Role:
    return _ROLES.get(stream) or Role.INPUTS


def _located(constants: Region, memory: Memory) -> Region:
    """The same constants, stored in `memory`."""
    return constants if constants.memory is memory else dataclasses.replace(constants, memory=memory)
