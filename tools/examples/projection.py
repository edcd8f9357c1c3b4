"""The projection example: a scalar-quantisation bottleneck as a compiled Core ML bundle.

Its weights are SEEDED RANDOM NUMBERS, not trained ones. They have the size that gives the tanh an
input of unit variance when the model's input has unit variance.
"""

from pathlib import Path

import numpy as np

from npu_sim import files
from npu_sim.formats.mil.weights import ELEMENTS, HEADER, MARKER, RECORD, VERSION

NAME = "projection.mlmodelc"
SEED = 4
CHANNELS, LATENT = 1024, 256
WIDTHS, DEFAULT_WIDTH = (1, 4, 8, 16, 32, 64, 128), 32
STEPS = 9
"""The tanh's output is rounded to multiples of 1 / STEPS, which gives 19 codes."""

LABEL = "seeded random weights, not trained"
_SHAPE_INFORMATION = (
    "tuple<tuple<string, dict<string, tensor<int32, [?]>>>, "
    "tuple<string, dict<string, dict<string, tensor<int32, [?]>>>>>"
)


def write(folder: Path) -> None:
    weights = seeded_weights()
    content, offsets = _weight_file(weights)
    files.write_file(folder / NAME / "weights" / "weight.bin", content)
    files.write_file(folder / NAME / "model.mil", _program(weights, offsets))
    files.write_file(
        folder / NAME / "README.txt", f"An example with {LABEL}. tools/examples/projection.py writes it.\n"
    )


def seeded_weights() -> dict[str, np.ndarray]:
    rng = np.random.default_rng(SEED)
    drawn = {}
    for name, made, taken in (("down", LATENT, CHANNELS), ("up", CHANNELS, LATENT)):
        drawn[f"{name}_weight"] = rng.standard_normal((made, taken, 1, 1)) / np.sqrt(taken)
        drawn[f"{name}_bias"] = rng.standard_normal(made) / 50
    return {name: values.astype("<f2") for name, values in drawn.items()}


def _weight_file(weights: dict[str, np.ndarray]) -> tuple[bytes, dict[str, int]]:
    """Every tensor here fills whole records, so none needs padding."""
    content, offsets = HEADER.pack(len(weights), VERSION), {}
    for name, values in weights.items():
        offsets[name] = len(content)
        content += RECORD.pack(MARKER, ELEMENTS["fp16"].code, values.nbytes, len(content) + RECORD.size)
        content += values.tobytes()
    return content, offsets


def _program(weights: dict[str, np.ndarray], offsets: dict[str, int]) -> str:
    def frames(channels: int) -> str:
        return f"tensor<fp16, [1, {channels}, 1, ?]>"

    def constant(name: str) -> str:
        type_ = f"tensor<fp16, {list(weights[name].shape)}>"
        blob = f'BLOBFILE(path = string("@model_path/weights/weight.bin"), offset = uint64({offsets[name]}))'
        return f"{type_} {name} = const()[val = {type_}({blob})];"

    def shape(width: int) -> str:
        return f'{{{{"x", [1, {CHANNELS}, 1, {width}]}}}}'

    def fp16(value: float) -> str:
        return f"fp16({float(np.float16(value)).hex()})"

    listed = ",\n            ".join(f'{{"width_{width}", {shape(width)}}}' for width in WIDTHS)
    statements = "\n        ".join(
        [
            *map(constant, weights),
            f"{frames(LATENT)} latent = conv(bias = down_bias, weight = down_weight, x = x);",
            f"{frames(LATENT)} bounded = tanh(x = latent);",
            f"{frames(LATENT)} spread = mul(x = bounded, y = {fp16(STEPS)});",
            f"{frames(LATENT)} codes = round(x = spread);",
            f"{frames(LATENT)} levels = mul(x = codes, y = {fp16(1 / STEPS)});",
            f"{frames(CHANNELS)} output = conv(bias = up_bias, weight = up_weight, x = levels);",
        ]
    )
    return f"""program(1.3)
[buildInfo = dict<string, string>({{{{"npu-sim-example", "{LABEL}"}}}})]
{{
    func main<ios18>({frames(CHANNELS)} x)
    [FlexibleShapeInformation = {_SHAPE_INFORMATION}((
        ("DefaultShapes", {shape(DEFAULT_WIDTH)}),
        ("EnumeratedShapes", {{
            {listed}}})))] {{
        {statements}
    }} -> (output);
}}
"""
