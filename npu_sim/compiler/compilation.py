"""Compiles one graph for any size of SRAM: builds the tasks, finds the fastest plan that fits, and links it.

A graph that the host drives, such as Vela's output, has one fixed program, which is only checked for size.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property, partial

from npu_sim.compiler.allocation.footprint import segments_of
from npu_sim.compiler.codegen.host_program import HostReason, hosted_program, left_by_compiler
from npu_sim.compiler.collection import without_collection
from npu_sim.compiler.hierarchy import Hierarchy, Usage
from npu_sim.compiler.scheduling.candidates import CandidateGenerator
from npu_sim.compiler.scheduling.plan_search import UNLIMITED, Need, PlanSearch
from npu_sim.compiler.task_builder import build_tasks
from npu_sim.errors import DoesNotFitError, TargetError
from npu_sim.ir import Graph
from npu_sim.machine.memory import Memory
from npu_sim.machine.program import Program
from npu_sim.machine.timing.estimate import estimate_program
from npu_sim.target.loader import load_target
from npu_sim.target.placement import holding
from npu_sim.target.schema import Target

_TENSORS_NAMED = 8
_MIN_BODY_BYTES = 256


def compiled_for(graph: Graph) -> list[str]:
    """The NPU configurations for which parts of the graph are already compiled."""
    return sorted({segment.configuration for segment in segments_of(graph)})


class Compilation:
    """One graph on one target. It can be planned for many sizes of SRAM, and much of the work is shared."""

    def __init__(
        self, graph: Graph, target: Target, on_host: HostReason | None = None, is_body: bool = False
    ) -> None:
        """With `on_host`, every layer outside a segment runs on the host, for the reason that it gives."""
        for configuration in compiled_for(graph):
            if configuration != target.npu.configuration:
                raise TargetError(
                    f"this model was compiled for {configuration}, which target {target.name} is not"
                )
        self._graph, self._target, self._hierarchy, self._is_body = graph, target, Hierarchy(target), is_body
        on_host = on_host or (left_by_compiler if compiled_for(graph) else None)
        self._fixed = hosted_program(graph, target, on_host) if on_host else None
        bodies = [] if on_host else [body for node in graph.nodes for body in node.bodies]
        self._bodies = {body: Compilation(body, target, is_body=True) for body in bodies}
        self._searches: dict[int, list[PlanSearch]] = {}

    @without_collection()
    def program(self, sram_bytes: int) -> Program:
        """The fastest program that fits. If none does, DoesNotFitError gives a size that would do."""
        target, sram = self._target, self._target.memory.sram
        if (sram.banks or target.npu.waits_for_input) and sram_bytes != sram.size_bytes and not self._fixed:
            # The banks change with the size, so nothing that was planned still holds.
            resized = load_target(target, {"memory.sram.size_bytes": sram_bytes})
            return Compilation(self._graph, resized).program(sram_bytes)
        program = self._required(sram_bytes)
        needed = program.bytes_in(Memory.EXTERNAL)
        external = holding(target, needed).memory.external
        if external and needed > external.size_bytes:
            roomy = [name for name, each in target.storage.items() if each.size_bytes >= needed]
            raise DoesNotFitError(
                f"the model needs {needed:,} bytes of {external.name or 'external memory'}, "
                f"and {target.name} has {external.size_bytes:,}"
                + (f". If your board has it, give --weights-in {' or '.join(roomy)}" if roomy else ""),
                needed,
                {region.name: region.size for region in program.regions if region.memory is Memory.EXTERNAL},
            )
        return program

    def _required(self, sram_bytes: int) -> Program:
        if program := self._within(sram_bytes):
            return program
        room, memories = self._room(sram_bytes), self._hierarchy.on_chip
        needs = {memory: self._need(index, room) for index, memory in enumerate(memories)}
        for memory, need in needs.items():
            if (
                (banks := self._hierarchy.specs[memory].banks)
                and len(need.buffers) > banks
                and not self._fixed
            ):
                wanted = f"{len(need.buffers)} banks of {_label(memory)}, one for each buffer"
                raise _does_not_fit(need, wanted, f"{self._target.name} has {banks}")
        memory, size = max(
            zip(memories, room, strict=True), key=lambda each: needs[each[0]].nbytes / max(each[1], 1)
        )
        banks = self._hierarchy.specs[memory].banks
        label = (memory is Memory.SRAM and self._target.memory.sram.name) or _label(memory)
        available = f"{self._target.name} has {size:,}" + (f" in {banks} banks" if banks else "")
        raise _does_not_fit(needs[memory], f"{needs[memory].nbytes:,} bytes of {label}", available)

    def _room(self, sram_bytes: int) -> Usage:
        return sram_bytes, *self._hierarchy.sizes[1:]

    def _need(self, index: int, room: Usage) -> Need:
        """A size of one memory that is sure to do. Its banks grow with it."""
        memory = self._hierarchy.on_chip[index]
        if self._fixed:
            return Need.of(self._fixed, memory)
        needs = (
            each.need(index, room, partial(self._hierarchy.size_for, memory)) for each in self._search(0)
        )
        return min(needs, key=lambda need: need.nbytes)

    def _within(self, sram_bytes: int) -> Program | None:
        """Branch and loop bodies compete with their caller for SRAM, so several shares for them are tried.

        The shares are powers of two, so a larger SRAM tries every share that a smaller one does.
        """
        if self._fixed:
            return self._fixed if self._fixed.sram_bytes <= sram_bytes else None
        if not self._bodies:
            return self._fastest(0, sram_bytes)

        def latency(program: Program) -> float:
            return estimate_program(program, self._target).latency_ms

        best = None
        for share in self._shares_up_to(sram_bytes):
            unlimited = self._fastest(share, UNLIMITED)
            lower_bound = latency(unlimited) if unlimited else math.inf
            if not best or latency(best) > lower_bound:
                best = min(filter(None, [best, self._fastest(share, sram_bytes)]), key=latency, default=None)
            # Smaller shares only slow the bodies down, so they cannot beat this lower bound.
            if best and latency(best) <= lower_bound:
                break
        return best

    def _fastest(self, share: int, sram_bytes: int) -> Program | None:
        best = None
        for search in self._search(share):
            best = search.within(self._room(sram_bytes), best.cycles if best else math.inf) or best
        return best.program if best else None

    def _shares_up_to(self, sram_bytes: int) -> Iterator[int]:
        """Largest first, skipping shares that give the same body programs."""
        share = 1 << (sram_bytes - 1).bit_length()
        while share >= _MIN_BODY_BYTES and share > min(body._min_bytes for body in self._bodies.values()):
            yield share
            used = [body._as_body(share).sram_bytes for body in self._bodies.values()]
            share = min(share >> 1, 1 << (max(used) - 1).bit_length() >> 1)
        yield 0

    def _as_body(self, share: int) -> Program:
        """A body gets `share` bytes of SRAM, or the least that it needs if that is more."""
        return self._required(max(share, self._min_bytes))

    @cached_property
    def _min_bytes(self) -> int:
        """In banks of the present size. An array that loads its own buffer has all of it to itself."""
        hierarchy = self._hierarchy

        def in_banks(sizes: Sequence[int]) -> int:
            return hierarchy.usage((Memory.SRAM, size) for size in sizes)[0]

        if hierarchy.array_buffer:
            return hierarchy.sizes[0]
        return min(search.need(0, hierarchy.sizes, in_banks).nbytes for search in self._search(0))

    def _search(self, share: int) -> list[PlanSearch]:
        """A pool that is fused needs a larger tile and recomputes its halo, so it is also tried apart."""
        if share not in self._searches:
            build = partial(
                build_tasks, self._graph, self._target, lambda body: self._bodies[body]._as_body(share)
            )
            workloads = [build()]
            workloads += [build(fuses_pools=False)] if workloads[0].has_fused_pool else []
            generator = CandidateGenerator(self._target)
            self._searches[share] = [PlanSearch(each, generator, self._is_body) for each in workloads]
        return self._searches[share]


def _label(memory: Memory) -> str:
    return "SRAM" if memory is Memory.SRAM else f"memory.{memory}"


def _does_not_fit(need: Need, wanted: str, available: str) -> DoesNotFitError:
    listed = [f"'{name}' ({nbytes:,})" for name, nbytes in need.buffers.items()]
    if len(listed) > _TENSORS_NAMED:
        listed[_TENSORS_NAMED:] = [f"and {len(listed) - _TENSORS_NAMED} smaller ones"]
    return DoesNotFitError(
        f"the model does not fit: it needs {wanted}, and {available}. "
        f"At the peak it holds {', '.join(listed)}",
        need.nbytes,
        need.buffers,
    )
