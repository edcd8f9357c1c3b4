"""The form in which MLPerf Tiny firmware expects its input."""

import math
from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from npu_sim.check.board.readings import Tensors, real_values, to_bytes
from npu_sim.errors import LinkError
from npu_sim.model import Model


class InputEncoding(StrEnum):
    RAW = "raw"
    """The tensor's own bytes."""
    UNSIGNED = "unsigned"
    """Each int8 plus 128, which the firmware subtracts."""
    FLOAT32 = "float32"
    """Real values, which the firmware quantises."""


@dataclass(frozen=True)
class _Benchmark:
    encoding: InputEncoding
    input_bytes: int
    output_values: int


_BENCHMARKS = {
    "kws01": _Benchmark(InputEncoding.RAW, 490, 12),
    "ic01": _Benchmark(InputEncoding.UNSIGNED, 3072, 10),
    "vww01": _Benchmark(InputEncoding.UNSIGNED, 27648, 2),
    "ad01": _Benchmark(InputEncoding.FLOAT32, 2560, 640),
}


def encoding_for(model: Model, model_id: str) -> InputEncoding | None:
    """That of the benchmark which the board names, if it names one. Refuses a model that cannot be it."""
    benchmark = _BENCHMARKS.get(model_id)
    if benchmark is None:
        return None
    blank = {each.name: np.zeros(each.shape, each.dtype) for each in model.inputs}
    sizes = (
        len(encode(model, blank, benchmark.encoding)),
        sum(math.prod(each.shape) for each in model.outputs),
    )
    if sizes != (benchmark.input_bytes, benchmark.output_values):
        raise LinkError(
            f"the board holds another model: {model_id}, with {benchmark.input_bytes:,} bytes of input and "
            f"{benchmark.output_values} output values, where {model.name} has {sizes[0]:,} and {sizes[1]:,}. "
            "If its firmware only kept that id, state the input's form with --encoding"
        )
    return benchmark.encoding


def encode(model: Model, inputs: Tensors, encoding: InputEncoding) -> bytes:
    """The inputs, one after another."""
    parts = []
    for tensor in model.inputs:
        value = inputs[tensor.name]
        if encoding is InputEncoding.FLOAT32:
            # These are exact multiples of the scale, so any rounding rule gives the same integers back.
            value = real_values(tensor, value).astype(np.float32)
        elif encoding is InputEncoding.UNSIGNED and tensor.dtype == np.int8:
            value = flipped(value)
        parts.append(to_bytes(value, tensor.dim_order))
    return b"".join(parts)


def flipped(value: np.ndarray) -> np.ndarray:
    """With the top bit of each int8 inverted, which both adds and subtracts 128."""
    return value ^ np.int8(-128)
