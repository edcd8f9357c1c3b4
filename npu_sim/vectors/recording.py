"""Runs a model on its target, and records each NPU operation as a test case."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from npu_sim import limits
from npu_sim.check.computation import Computation
from npu_sim.emulator import Emulator
from npu_sim.formats.datasets import Sample
from npu_sim.formats.values import bind_inputs
from npu_sim.ir import Context, Layer, ops
from npu_sim.ir.ops.interpreter import all_values, require_runnable
from npu_sim.ir.passes.fusion import FusionGroup, fuse
from npu_sim.machine.executor import Executed
from npu_sim.machine.memory import Region, View
from npu_sim.machine.program import Compute
from npu_sim.machine.storage import Storage

MOST_OPERATIONS = 50_000


class RecordedTile(NamedTuple):
    number: int
    """It counts the operations of one layer, from 0, in the order in which they run."""
    command: Compute

    @property
    def start(self) -> tuple[int, ...]:
        known = self.command.tile_of
        return known.start if known else (0,) * len(self.command.output.shape)

    def inside(self, coordinate: Sequence[int]) -> list[int] | None:
        """A coordinate of the layer's result as one of this tile, if the tile writes it."""
        within = [at - first for at, first in zip(coordinate, self.start, strict=True)]
        covers = all(0 <= at < extent for at, extent in zip(within, self.command.output.shape, strict=True))
        return within if covers and not self.command.keeps else None


@dataclass(frozen=True)
class Case:
    """One tile, or all the tiles of one result as a single computation."""

    computation: Computation
    tiles: tuple[RecordedTile, ...]

    @property
    def layer(self) -> Layer:
        return self.tiles[0].command.layer

    @property
    def views(self) -> dict[str, View]:
        """Where its inputs lie in memory. Empty for a whole layer, whose inputs are never there at once."""
        operands = self.tiles[0].command.operands if len(self.tiles) == 1 else ()
        pairs = zip(self.computation.inputs, operands, strict=False)
        return {each.name: operand.source for each, operand in pairs if isinstance(operand.source, View)}


class Image(NamedTuple):
    region: Region
    start: np.ndarray
    """The bytes as the first NPU operation begins."""
    end: np.ndarray


class Recording(NamedTuple):
    cases: list[Case]
    outputs: dict[str, np.ndarray]
    images: list[Image]


def record(emulator: Emulator, sample: Sample) -> Recording:
    cases, numbers = list[Case](), Counter[Layer]()
    starts: dict[Storage, list[np.ndarray]] = {}

    def observe(executed: Executed) -> None:
        limits.check_limit("the number of NPU operations in one run", len(cases) + 1, MOST_OPERATIONS)
        if executed.storage not in starts:
            starts[executed.storage] = [memory.copy() for memory in executed.storage.arrays.values()]
        command, computation = executed.command, Computation.of_executed(executed)
        if cases and (job := _joined(cases[-1], command, computation)):
            cases[-1] = job
        else:
            cases.append(Case(computation, (RecordedTile(numbers[command.layer], command),)))
            numbers[command.layer] += 1

    require_runnable(emulator.graph)
    inputs, context = bind_inputs(emulator.graph, sample), Context(emulator.target.datapath)
    results = emulator.machine.run(inputs, context, observe)
    emulator.hold_against_source(inputs, results)
    outputs = emulator.model.named_outputs(results)
    images = [
        Image(region, start, end)
        for storage, first in starts.items()
        for (region, end), start in zip(storage.arrays.items(), first, strict=True)
        if region.size
    ]
    return Recording(cases, outputs, images)


def _joined(case: Case, command: Compute, computation: Computation) -> Case | None:
    """A value that streams from stage to stage is one case, from the first read to the write."""
    ((number, head),) = case.tiles
    reads_it = any(view.region is head.output.region for view in command.feature_maps[:1])
    if not (head.work.chained and reads_it and (whole := case.computation.then(computation))):
        return None
    job = replace(head, output=command.output, tile_of=command.tile_of, work=command.work)
    return Case(whole, (RecordedTile(number, job),))


def whole_layers(
    emulator: Emulator, sample: Sample, state: dict[str, np.ndarray], cases: Sequence[Case]
) -> list[Case]:
    """Joins the tiles of each result. Vela's operations, and those in loops and branches, stay apart."""
    graph = emulator.graph
    values = all_values(graph, bind_inputs(graph, sample), Context(emulator.target.datapath), state)
    units = {unit.outputs[0].name: unit for unit in fuse(graph) if unit.outputs}
    own = {each.output for each in emulator.program.commands if isinstance(each, Compute)}
    groups: dict[object, list[Case]] = {}
    for case in cases:
        command = case.tiles[0].command
        unit = units.get(command.tile_of.tensor) if command.tile_of and command.output in own else None
        is_whole = unit and (case.computation.has_stages or unit.core.layer == command.layer)
        groups.setdefault(unit if is_whole else case.computation, []).append(case)

    def whole(unit: FusionGroup, tile: Computation) -> Computation:
        """Each stage is a unit of its own, so a job has as many as its tiles have steps."""
        made = Computation.of_unit(unit, values)
        while tile.has_stages and (
            len(made.operation.after) < len(tile.operation.after) or made.operator.name != tile.operator.name
        ):
            unit = units[unit.inputs[0].name]
            if not isinstance(unit.core.operator, ops.Reshape):
                joined = Computation.of_unit(unit, values).then(made)
                assert joined
                made = joined
        return made

    return [
        Case(whole(unit, group[-1].computation), tuple(itertools.chain(*(case.tiles for case in group))))
        if isinstance(unit, FusionGroup) and len(group) > 1
        else group[0]
        for unit, group in groups.items()
    ]
