"""Evaluates mappings with ZigZag's cost model. `compare_zigzag.py` runs this in ZigZag's own environment.

It reads tiles as JSON from standard input, and prints ZigZag's coefficients and each tile's counts.
"""

import json
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
import zigzag
from zigzag.datatypes import LayerDim, LayerOperand
from zigzag.hardware.architecture.memory_port import DataDirection
from zigzag.mapping.temporal_mapping import TemporalMapping, TemporalMappingType
from zigzag.stages.evaluation.cost_model_evaluation import CostModelStage
from zigzag.stages.main import MainStage
from zigzag.stages.mapping.spatial_mapping_conversion import SpatialMappingConversionStage
from zigzag.stages.mapping.temporal_mapping_generator_stage import TemporalMappingGeneratorStage
from zigzag.stages.parser.accelerator_parser import AcceleratorParserStage
from zigzag.stages.parser.workload_parser import WorkloadParserStage
from zigzag.stages.workload_iterator import WorkloadStage

Table = dict[str, Any]

EXAMPLE = yaml.safe_load((Path(zigzag.__file__).parent / "inputs/hardware/meta_prototype.yaml").read_text())
# The example's memory that lends its coefficients to each of ours.
LENDERS = {
    "weight_register": "rf_1B",
    "input_buffer": "sram_32KB",
    "accumulators": "sram_32KB",
    "sram": "sram_1MB_A",
    "external": "dram",
}
LINKS = {"I": "I1", "W": "I2", "O": "O"}
AXES = ["D1", "D2", "D3", "D4"]
READS = (DataDirection.RD_OUT_TO_LOW, DataDirection.RD_OUT_TO_HIGH)


def picojoules_per_byte(name: str) -> tuple[float, float]:
    memory = EXAMPLE["memories"][LENDERS[name]]
    word_bytes = memory["ports"][0]["bandwidth_max"] / 8
    return memory["r_cost"] / word_bytes, memory["w_cost"] / word_bytes


def accelerator(tile: Table) -> Table:
    """Words are single bytes, so an access count is a count of bytes. The mapping alone decides what fits."""
    memories = {}
    for name in LENDERS:
        operands = [LINKS[operand] for operand, levels in tile["levels"].items() if name in levels]
        uses = [
            f"{each}, {use}"
            for each in operands
            for use in ("fh", "tl", "fl", "th")[: 4 if each == "O" else 2]
        ]
        port = {"name": "rw_port_1", "type": "read_write", "bandwidth_min": 8, "bandwidth_max": 8}
        read, write = picojoules_per_byte(name)
        if operands:
            memories[name] = {
                **{"size": 1 << 33, "r_cost": read, "w_cost": write, "area": 0, "latency": 1},
                "operands": operands,
                "ports": [{**port, "allocation": uses}],
                "served_dimensions": AXES[:2] if name == "weight_register" else AXES,
            }
    array = {"unit_energy": EXAMPLE["operational_array"]["unit_energy"], "unit_area": 1, "dimensions": AXES}
    array["sizes"] = list(tile["spatial"].values())
    return {"name": "npu", "memories": memories, "operational_array": array}


def layer(tile: Table) -> Table:
    down, across = tile["stride"]
    top, bottom, left, right = tile["pad"]
    return {
        "id": 0,
        "operator_type": "Conv",
        "equation": "O[b][k][oy][ox]+=W[k][c][fy][fx]*I[b][c][iy][ix]",
        "dimension_relations": [f"ix={across}*ox+1*fx", f"iy={down}*oy+1*fy"],
        "loop_dims": ["B", *tile["sizes"]],
        "loop_sizes": [1, *tile["sizes"].values()],
        "operand_precision": {"I": 8, "W": 8, "O": 32, "O_final": 8},
        "operand_source": {"I": 0, "W": 0},
        "pr_loop_dims": ["IY", "IX"],
        "pr_loop_sizes": tile["input"],
        "padding": [[top, bottom], [left, right]],
    }


class GivenUnrolling(SpatialMappingConversionStage):
    """Takes the spatial mapping as it is, where ZigZag's search would cut it to the ports' widths."""

    def __init__(self, stages: list[Any], *, accelerator: Any, layer: Any, **details: Any) -> None:
        layer.spatial_mapping.initialize_oa_dims(accelerator.operational_array.dimension_sizes)
        super().__init__(stages, accelerator=accelerator, layer=layer, **details)


def evaluate(tile: Table, folder: Path) -> dict[str, float]:
    class GivenMapping(TemporalMappingGeneratorStage):
        def generate_temporal_mappings(self) -> Iterator[TemporalMapping]:
            loops = {
                LayerOperand(operand): [
                    [(LayerDim(axis), size) for axis, size in level if size > 1] for level in levels.values()
                ]
                for operand, levels in tile["levels"].items()
            }
            yield TemporalMapping(loops, self.layer, TemporalMappingType.UNEVEN)

    spatial = {
        axis: [f"{name}, {size}"] for axis, (name, size) in zip(AXES, tile["spatial"].items(), strict=True)
    }
    mapping = [
        {"name": name, "spatial_mapping": spatial, "memory_operand_links": LINKS}
        for name in ("default", "Conv")
    ]
    paths = {}
    for name, content in {
        "accelerator": accelerator(tile),
        "mapping": mapping,
        "workload": [layer(tile)],
    }.items():
        paths[name] = str(folder / f"{name}.yaml")
        Path(paths[name]).write_text(yaml.safe_dump(content, sort_keys=False))
    stages = [WorkloadParserStage, AcceleratorParserStage, WorkloadStage, GivenUnrolling]
    ((cost, _),) = MainStage(
        [*stages, GivenMapping, CostModelStage],
        **paths,
        temporal_mapping_type=TemporalMappingType.UNEVEN,
        access_same_data_considered_as_no_access=False,
    ).run()
    counts = Counter(macs=cost.layer.total_mac_count, picojoules=cost.energy_total)
    for operand, levels in tile["levels"].items():
        for name, accesses in zip(levels, cost.memory_word_access[LayerOperand(operand)], strict=True):
            for direction in DataDirection:
                counts[f"{name} {'read' if direction in READS else 'written'}"] += accesses.get(direction)
    return {name: float(count) for name, count in counts.items()}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        results = [evaluate(tile, Path(folder)) for tile in json.load(sys.stdin)]
    memories = {name: picojoules_per_byte(name) for name in LENDERS}
    print(
        json.dumps(
            {"mac": EXAMPLE["operational_array"]["unit_energy"], "memories": memories, "tiles": results}
        )
    )
