"""Maps an element of a vector file to its layer, tile, coordinate and address."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from npu_sim import files
from npu_sim.emulator import Emulator
from npu_sim.ir import DType, Layer, Shape, Tensor, ops
from npu_sim.machine.memory import Memory, Region, View, Wrap
from npu_sim.machine.segment import Segment
from npu_sim.vectors.groups import Group, image_names
from npu_sim.vectors.manifest import GroupEntry
from npu_sim.vectors.recording import Recording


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


def locate_in_run(emulator: Emulator, group: Group, name: str, index: int) -> Location:
    """An element of one of the model's inputs or outputs, or a byte of a memory image."""
    if group.run and group.kind == "memory":
        return _in_memory(group.run, name, index)
    graph, program = emulator.graph, emulator.program
    tensors, views = (graph.outputs, program.outputs) if group.run else (graph.inputs, program.inputs)
    stems = files.file_stems(tensor.name for tensor in tensors)
    tensor, view = next(pair for pair in zip(tensors, views, strict=True) if stems[pair[0].name] == name)
    layer, tile = _producing_tile(emulator, group.run, tensor, index) if group.run else (None, None)
    coordinate, inside = (_coordinate(index, each.shape) for each in (group.tensors[name].values, view))
    return Location(coordinate, layer, tile, view.region.name, view.address_of(inside))


def locate(group: GroupEntry, name: str, index: int) -> Location:
    """From the manifest alone, which has addresses only for the tensors of an operation."""
    coordinate = _coordinate(index, tuple(group.tensors[name].shape))
    if not (operation := group.operation):
        return Location(coordinate)
    layer, tiles = Layer(**operation["layer"]), operation["tiles"]
    only, start = (tiles[0]["number"], tiles[0]["start"]) if len(tiles) == 1 else (None, 0)
    if view := operation["inputs"].get(name):
        return Location(coordinate, layer, only, view["region"], _address_in(view, coordinate))
    if name in ("accumulator", "output", "carried") or name.removeprefix("step").isdigit():
        coordinate = np.add(coordinate, start).tolist()
        # Where a sum is split, only the last of its tiles writes to memory.
        for tile in () if operation["keeps_sums"] else reversed(tiles):
            view, inside = tile["output"], np.subtract(coordinate, tile["start"]).tolist()
            if all(0 <= at < extent for at, extent in zip(inside, view["shape"], strict=True)):
                return Location(coordinate, layer, tile["number"], view["region"], _address_in(view, inside))
    return Location(coordinate, layer, only)


def _address_in(view: dict[str, Any], coordinate: list[int]) -> int:
    """`view` is as the manifest describes it. Strides are in bytes, so the element type does not matter."""
    region = Region(view["region"], Memory.SRAM, 0)
    layout = view["strides"], view["brick_stride"], tuple(Wrap(**box) for box in view["wraps"])
    return View(region, view["address"], view["shape"], DType.UINT8, *layout).address_of(coordinate)


def _in_memory(run: Recording, name: str, address: int) -> Location:
    stem, _, moment = name.rpartition("_")
    region = run.images[image_names(run).index(stem)].region
    for case in reversed(run.cases if moment == "end" else []):
        (tile,) = case.tiles
        for view in tile.command.writes:
            if view.region is region and (inside := _element_at(view, address)) is not None:
                whole, start = np.add(inside, tile.start).tolist(), tile.command.output.address_of(inside)
                return Location(whole, case.layer, tile.number, region.name, start)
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
