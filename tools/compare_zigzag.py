"""Compares the access counts and energy of a model's convolutions on `reference` with ZigZag's.

    python -m venv build/zigzag && build/zigzag/bin/pip install zigzag-dse==3.10.0
    python tools/compare_zigzag.py build/zigzag/bin/python pretrainedResnet_quant.tflite

ZigZag is given each tile that our compiler made, with its loop order and the memory that holds each loop.
We are given the coefficients of ZigZag's example `meta_prototype`. Each figure is ours against ZigZag's.

On ResNet-8, over all layers and for the worst one:

- Input-buffer writes, +10.3% and +288%: we fetch whole beats, and the pixels that a strided 1x1 kernel
  skips; ZigZag fetches some padding.
- SRAM reads, +10.9% and +215%: likewise, and scale records for each block.
- SRAM writes, +2.2% and +11%, and DRAM reads, +4.5% and +69%: scale records.
- Accumulator reads, -1.3% and -11%: ZigZag reads each result once more.
"""

import argparse
import json
import math
import subprocess
import sys
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import npu_sim
from npu_sim.ir.ops import Conv2d
from npu_sim.machine.energy.activity import activity_of, fastest_micro_block
from npu_sim.machine.memory import Memory
from npu_sim.machine.program import Compute
from npu_sim.machine.timing.accounting import Ledger
from npu_sim.machine.timing.block_geometry import slice_channels
from npu_sim.machine.timing.estimate import estimate_program
from npu_sim.machine.timing.traffic import input_passes
from npu_sim.target.schema import Target

WORKER = Path(__file__).with_name("compare_zigzag_worker.py")
MEMORIES = ("input_buffer", "accumulators", "sram", "external")
ACCESSES = [f"{name} {way}" for name in MEMORIES[:-1] for way in ("read", "written")]
COLUMNS = ["macs", *ACCESSES, "external read", "picojoules"]


def mapping_of(command: Compute, target: Target, loads_weights: bool, loads_input: bool) -> dict[str, Any]:
    """One operation as ZigZag's loops, innermost first."""
    work, npu = command.work, target.npu
    assert isinstance(command.operator, Conv2d)
    assert command.weights
    micro = fastest_micro_block(work, npu, command.weights.nbytes)
    sizes = dict(
        zip(("OY", "OX", "K", "C", "FY", "FX"), (*work.output, work.input_depth, *work.kernel), strict=True)
    )
    block = dict(zip(sizes, (*work.block, slice_channels(work, npu.buffers)), strict=False))
    lanes = npu.macs_per_cycle // math.prod(micro)
    spatial = {axis: min(size, block[axis]) for axis, size in zip(block, (*micro, lanes), strict=True)}
    if any(sizes[axis] % block[axis] or block[axis] % spatial[axis] for axis in block):
        sys.exit(f"{command.layer}: ZigZag's loops cannot express blocks that do not divide the tile")
    inner = {axis: (axis, block[axis] // spatial[axis]) for axis in block}
    outer = {axis: (axis, sizes[axis] // block[axis]) for axis in block}
    loops = [inner["OX"], inner["OY"], ("FX", sizes["FX"]), ("FY", sizes["FY"]), inner["C"], inner["K"]]
    loops += [outer[axis] for axis in ("C", "K", "OX", "OY")]

    def levels(innermost: str, held: int, from_outside: bool = False) -> dict[str, Any]:
        return {innermost: loops[:held], "sram": loops[held:]} | ({"external": []} if from_outside else {})

    return {
        "sizes": sizes,
        "spatial": spatial,
        "stride": work.stride,
        "pad": command.operator.pad,
        "input": command.feature_maps[0].shape[1:3],
        "levels": {
            "W": levels("weight_register", 2, loads_weights),
            "I": levels("input_buffer", 8 if input_passes(work, npu.buffers) == 1 else 6, loads_input),
            "O": levels("accumulators", 7),
        },
    }


def with_coefficients(target: Target, found: dict[str, Any]) -> Target:
    """ZigZag has one figure for a whole MAC, and no leakage."""
    assert target.energy
    energy: dict[str, Any] = {name: 0 for name, value in target.energy if isinstance(value, float)}
    energy["memory"] = {
        name: dict(zip(("read_pj_per_byte", "write_pj_per_byte"), found["memories"][name], strict=True))
        for name in MEMORIES
    }
    return npu_sim.load_target(target, {"energy": energy | {"multiply_pj": found["mac"]}})


def compare(python: str, model: Path) -> dict[int, tuple[Counter[str], Counter[str]]]:
    """Our counts and ZigZag's, for each convolution layer."""
    target = npu_sim.load_target("reference")
    program = npu_sim.Emulator(npu_sim.load(model), target).program
    layers = {
        layer: totals for layer, totals in Ledger(program, target).by_layer.items() if layer.kind == "CONV_2D"
    }
    owners, tiles = [], []
    for position, (layer, totals) in enumerate(layers.items()):
        loaded = set()
        for command, _ in totals.operations:
            channels = command.tile_of.start[-1] if command.tile_of else 0
            owners.append(layer.index)
            tiles.append(mapping_of(command, target, channels not in loaded, loads_input=not position))
            loaded.add(channels)
    done = subprocess.run(
        [python, WORKER], input=json.dumps(tiles), stdout=subprocess.PIPE, text=True, check=True
    )
    found = json.loads(done.stdout)
    counts: dict[int, tuple[Any, Any]] = defaultdict(lambda: (Counter(), Counter()))
    for index, tile in zip(owners, found["tiles"], strict=True):
        counts[index][1].update(tile)
    energy = {
        row.index: row.energy_uj for row in estimate_program(program, with_coefficients(target, found)).layers
    }
    for layer, totals in layers.items():
        ours = counts[layer.index][0]
        ours.update(macs=totals.macs, picojoules=1e6 * (energy[layer.index] or 0))
        for memory in (Memory.SRAM, Memory.EXTERNAL):
            ours.update({f"{memory} read": totals.read[memory], f"{memory} written": totals.written[memory]})
        for command, _ in totals.operations:
            activity = activity_of(command, target)
            ours["input_buffer read"] += activity.input_bytes_read
            ours["input_buffer written"] += activity.input_bytes_written
            ours.update(
                dict.fromkeys(("accumulators read", "accumulators written"), activity.accumulator_bytes)
            )
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("python", help="the interpreter of an environment that has zigzag-dse")
    parser.add_argument("model", type=Path, help="an int8 TFLite model whose first layer is a convolution")
    arguments = parser.parse_args()
    counts = compare(arguments.python, arguments.model)
    print(
        f"{'layer':<22}",
        *(f"{index:>7}" for index in counts),
        f"{'all':>7}",
        f"{'ours':>11}",
        f"{'ZigZag':>11}",
    )
    for column in COLUMNS:
        pairs = [(ours[column], theirs[column]) for ours, theirs in counts.values()]
        ours, theirs = map(sum, zip(*pairs, strict=True))
        errors = (f"{a / b - 1:>+7.1%}" for a, b in (*pairs, (ours, theirs)))
        print(f"{column:<22}", *errors, f"{ours:>11,.0f}", f"{theirs:>11,.0f}")


if __name__ == "__main__":
    main()
