"""Maps an element of a vector file to its layer, tile, coordinate and address."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from npu_sim import files
from npu_sim.emulator import Emulator
from npu_sim.ir import DType, Layer, Shape, Tensor, ops
from npu_sim.machine.memory import Memory, Region, View, Wrap
from npu_sim.machine.segment import Segment
from npu_sim.vectors.groups import Group, image_names
from npu_sim.vectors.manifest import GroupEntry
from npu_sim.vectors.recording import Case, Recording, Tile


@dataclass(frozen=True)
class Location:
    """What does not apply is None: weights have no address once decoded, and an input has no layer."""

    coordinate: list[int]
    """In the layer's whole result where that is known; otherwise in the file's tensor."""
    layer: Layer | None = None
    tile: int | None = None
    region: str | None = None
    address: int | None = None
    """For an accumulator, that of the output which it becomes."""


def locate(emulator: Emulator, group: Group, name: str, index: int) -> Location:
    coordinate = _coordinate(index, group.tensors[name].values.shape)
    if group.case:
        return _in_case(group.case, name, coordinate)
    if group.run and group.kind == "memory":
        return _in_memory(group.run, name, index)
    graph, program = emulator.graph, emulator.program
    tensors, views = (graph.outputs, program.outputs) if group.run else (graph.inputs, program.inputs)
    stems = files.file_stems(tensor.name for tensor in tensors)
    tensor, view = next(pair for pair in zip(tensors, views, strict=True) if stems[pair[0].name] == name)
    layer, tile = _producing_tile(emulator, group.run, tensor, index) if group.run else (None, None)
    return Location(
        coordinate, layer, tile, view.region.name, view.address_of(_coordinate(index, view.shape))
    )


def locate_stored(group: GroupEntry, name: str, index: int) -> Location:
    """As `locate`, but from the manifest alone, for an operation that the compiler no longer makes."""
    coordinate = _coordinate(index, tuple(group.tensors[name].shape))
    if not group.operation:
        return Location(coordinate)
    layer, tiles = Layer(**group.operation["layer"]), group.operation["tiles"]
    if not _has_output_layout(name):
        return Location(coordinate, layer, tiles[0]["number"] if len(tiles) == 1 else None)
    whole = np.add(coordinate, tiles[0]["start"] if len(tiles) == 1 else 0)
    for tile in reversed(tiles):  # Where a sum is split, the last of its tiles writes it.
        stored, inside = tile["output"], whole - tile["start"]
        if ((inside >= 0) & (inside < stored["shape"])).all():
            region = Region(stored["region"], Memory.SRAM, 0)
            layout = stored["strides"], stored["brick_stride"], tuple(Wrap(**box) for box in stored["wraps"])
            view = View(region, stored["address"], stored["shape"], DType.UINT8, *layout)
            return Location(
                whole.tolist(), layer, tile["number"], region.name, view.address_of(inside.tolist())
            )
    return Location(whole.tolist(), layer)


def _has_output_layout(name: str) -> bool:
    return name in ("accumulator", "output", "carried") or name.removeprefix("step").isdigit()


def _in_case(case: Case, name: str, coordinate: list[int]) -> Location:
    only = case.tiles[0].number if len(case.tiles) == 1 else None
    if _has_output_layout(name):
        whole = [at + first for at, first in zip(coordinate, case.start, strict=True)]
        for tile in case.tiles:
            if (inside := tile.inside(whole)) is not None:
                return _written_by(tile, inside)
        return Location(whole, case.layer, only)
    if view := case.views.get(name):
        return Location(coordinate, case.layer, only, view.region.name, view.address_of(coordinate))
    return Location(coordinate, case.layer, only)


def _in_memory(run: Recording, name: str, address: int) -> Location:
    stem, _, moment = name.rpartition("_")
    region = run.images[image_names(run).index(stem)].region
    for case in reversed(run.cases if moment == "end" else []):
        (tile,) = case.tiles
        for view in tile.command.writes:
            if view.region is region and (inside := _element_at(view, address)) is not None:
                return _written_by(tile, inside)
    return Location([address], region=region.name, address=address)


def _producing_tile(
    emulator: Emulator, run: Recording, tensor: Tensor, index: int
) -> tuple[Layer | None, int | None]:
    """The layer and tile that computed an element of an output, looking through reshapes."""
    producers, tiles = emulator.graph.producers(), [case.tiles[0] for case in run.cases]
    while (node := producers.get(tensor)) is not None:
        for tile in reversed(tiles):
            known, view = tile.command.tile_of, tile.command.output
            if known and known.tensor == tensor.name and math.prod(known.shape) == tensor.type.size:
                if tile.inside(_coordinate(index, known.shape)) is not None:
                    return tile.command.layer, tile.number
            elif isinstance(node.operator, Segment):
                whole = node.operator.program.outputs[node.outputs.index(tensor)]
                address = whole.address_of(_coordinate(index, whole.shape))
                if view.region is whole.region and _element_at(view, address) is not None:
                    return tile.command.layer, tile.number
        if not isinstance(node.operator, ops.Reshape | ops.Identity):
            return node.layer, None
        tensor = node.inputs[0]
    return None, None


def _written_by(tile: Tile, inside: Sequence[int]) -> Location:
    view = tile.command.output
    whole = [at + first for at, first in zip(inside, tile.start, strict=True)]
    return Location(whole, tile.command.layer, tile.number, view.region.name, view.address_of(inside))


def _element_at(view: View, address: int) -> list[int] | None:
    for piece in view.pieces:
        if address in range(*piece.bounds(view.dtype.itemsize)):
            grids = np.indices(piece.shape, sparse=True)
            offsets = (
                address
                - piece.base
                - sum(grid * step for grid, step in zip(grids, piece.strides, strict=True))
            )
            for index in np.flatnonzero((offsets >= 0) & (offsets < view.dtype.itemsize))[:1]:
                inside = _coordinate(index, tuple(span.stop - span.start for span in piece.where))
                return [span.start + at for span, at in zip(piece.where, inside, strict=True)]
    return None


def _coordinate(index: int, shape: Shape) -> list[int]:
    return list(map(int, np.unravel_index(index, shape)))
