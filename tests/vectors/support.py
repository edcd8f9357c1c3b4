"""Small models, and edits to a folder of vectors."""

import json
import shutil

import numpy as np

import npu_sim
from npu_sim.ir import DType, GraphBuilder, ops
from tests.support import MODELS
from tools.examples.tosa_examples import rescale

CNN = MODELS / "tiny_cnn_int8.tflite"
DENSE = MODELS / "fully_connected.tosa"

PRODUCTS = {
    "conv": (ops.Conv2d(input_zp=3, pad=(1, 1, 2, 2), dilation=(1, 2)), (1, 7, 8, 5), (6, 3, 3, 5)),
    "strided": (ops.Conv2d(stride=(2, 2), weight_zp=-2), (2, 9, 9, 4), (6, 3, 3, 4)),
    "depthwise": (ops.DepthwiseConv2d(input_zp=-128, pad=(1, 1, 1, 1)), (1, 8, 8, 3), (3, 3, 3, 2)),
    "conv3d": (ops.Conv3d(), (1, 4, 5, 5, 3), (6, 2, 2, 2, 3)),
    "transposed": (ops.TransposeConv2d(stride=(2, 2), out_pad=(-1, 0, 0, 1)), (1, 5, 5, 8), (6, 3, 3, 8)),
}


def product(kind, name="product"):
    operator, shape, weights = PRODUCTS[kind]
    builder, rng = GraphBuilder(), np.random.default_rng(1)
    x = builder.input("x", shape, DType.INT8)
    constants = [
        builder.constant(rng.integers(-127, 128, weights), DType.INT8),
        builder.constant(rng.integers(-900, 900, 6), DType.INT32),
    ]
    with builder.layer(name, operator.name):
        sums = builder.add(operator, x, *constants)
        y = builder.add(rescale(DType.INT8, *rng.uniform(1, 2, 6) / 1024), sums, name=name)
    return npu_sim.Model(builder.finish([y]))


def cases(folder):
    groups = json.loads((folder / "manifest.json").read_text())["groups"]
    return [group for group in groups if group["operation"]]


def tensor(folder, case, name):
    return np.load(folder / case["folder"] / f"{name}.npy")


def dump_all(folder):
    """As a right testbench would: a labelled copy of each result, in one of its formats."""
    for group in json.loads((folder / "manifest.json").read_text())["groups"]:
        for entry in group["tensors"].values():
            if entry["is_result"]:
                path = folder / group["folder"] / next(iter(entry["files"]))
                shutil.copy(path, path.with_suffix(f".dut{path.suffix}"))


def flip(path, index):
    """Change the lowest bit of one value, in any of the three formats."""
    if path.suffix == ".npy":
        values = np.load(path)
        values.reshape(-1)[index] ^= 1
        np.save(path, values)
    elif path.suffix == ".hex":
        title, *words = path.read_text().splitlines()
        words[index] = f"{int(words[index], 16) ^ 1:0{len(words[index])}x}"
        path.write_text("\n".join([title, *words]))
    else:
        head, body = path.read_text().split("{")
        numbers = [int(word) for word in body.rstrip("};\n").split(",")]
        numbers[index] ^= 1
        path.write_text(f"{head}{{{', '.join(map(str, numbers))}}};")
