"""Quantises the projection model to int8, saves it, and writes its constants for main.c.

Beside the saved model go good/model.h and changed/model.h. The second has one wrong weight but the same hash,
as a board with a fault in its flash would.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

import npu_sim
from npu_sim import files
from npu_sim.check.board.agent import model_hash
from npu_sim.fixedpoint.rounding import Rounding
from npu_sim.ir import Node

SHAPE = (1, 1024, 1, 4)
OPERATORS = ["TRANSPOSE", "CONV2D", "RESCALE", "TABLE", "CONV2D", "RESCALE", "TRANSPOSE"]


def array(name: str, c_type: str, values: ArrayLike) -> str:
    return f"static const {c_type} {name}[] = {{{','.join(map(str, np.ravel(values).tolist()))}}};"


def layer(name: str, convolution: Node, rescale: Node, change_weight: bool = False) -> list[str]:
    weights, biases = (np.array(tensor.data) for tensor in convolution.inputs[1:])
    if change_weight:
        weights.view(np.uint8).flat[1234] ^= 0x80
    scaling = rescale.operator
    if scaling.rounding is not Rounding.SINGLE:
        raise SystemExit(f"kernels.c rounds once, but the model's rounding is {scaling.rounding}")
    fields = (weights.shape[-1], weights.shape[0], convolution.operator.input_zp, scaling.output_zp)
    arrays = {
        f"{name}_weights": ("int8_t", weights),
        f"{name}_biases": ("int32_t", biases),
        f"{name}_multipliers": ("int32_t", scaling.multiplier),
        f"{name}_shifts": ("int8_t", scaling.shift),
    }
    return [
        *(array(array_name, *content) for array_name, content in arrays.items()),
        f"static const pointwise_layer {name} = {{{', '.join(map(str, (*fields, *arrays)))}}};",
    ]


def header(model: npu_sim.Model, change_weight: bool) -> str:
    found = [node.operator.name for node in model.graph.nodes]
    if found != OPERATORS:
        raise SystemExit(f"main.c runs {OPERATORS}, but the model has {found}")
    _, down, down_rescale, table, up, up_rescale, _ = model.graph.nodes
    macros = {
        "MODEL_SHA256": model_hash(model),
        "CHANNELS": SHAPE[1],
        "WIDTH": SHAPE[3],
        "LATENT_CHANNELS": table.output.shape[-1],
        "LATENT_NAME": down_rescale.output.name,
        "LEVELS_NAME": table.output.name,
    }
    lines = [
        *(f"#define {name} {json.dumps(value)}" for name, value in macros.items()),
        *layer("down", down, down_rescale, change_weight),
        array("table", "int8_t", table.operator.entries),
        *layer("up", up, up_rescale),
    ]
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="projection.mlmodelc")
    parser.add_argument("saved", type=Path, help="the .tosa file to write")
    arguments = parser.parse_args()
    frames = np.random.default_rng(0).standard_normal((64, *SHAPE))
    npu_sim.quantize(npu_sim.load(arguments.source, {"x": SHAPE}), {"x": frames}).save(arguments.saved)
    model = npu_sim.load(arguments.saved)
    for folder, change_weight in {"good": False, "changed": True}.items():
        files.write_file(arguments.saved.parent / folder / "model.h", header(model, change_weight))


if __name__ == "__main__":
    main()
