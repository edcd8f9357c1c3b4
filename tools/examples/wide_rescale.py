"""An INT48 accumulator rescaled by a 32-bit multiplier: our datapath allows it, and TOSA files do not.

So the model is built in memory. `python -m tools.examples.wide_rescale FOLDER` writes its vectors, and
with `--check` compares the dumps that a testbench has left among them.
"""

import argparse
import sys
from pathlib import Path

import numpy as np

import npu_sim
from npu_sim.cli.output import show
from npu_sim.ir import DType, GraphBuilder, ops
from npu_sim.report import comparison, headroom, vectors
from tools.examples.tosa_examples import rescale

_CHANNELS = 8


def build() -> npu_sim.Model:
    """int16 activations and int8 weights. The bias takes the sums past 32 bits, and the products past 64."""
    builder, rng = GraphBuilder("wide_rescale"), np.random.default_rng(48)
    x = builder.input("x", (1, 6, 6, 16), DType.INT16)
    weights = builder.constant(rng.integers(-127, 128, (_CHANNELS, 3, 3, 16)), DType.INT8, "weights")
    signs = np.resize([1, -1], _CHANNELS)
    bias = builder.constant(signs * rng.integers(2**33, 2**34, _CHANNELS), DType.INT48, "bias")
    with builder.layer("wide", "CONV2D"):
        sums = builder.add(ops.Conv2d(pad=(1, 1, 1, 1)), x, weights, bias)
        y = builder.add(rescale(DType.INT16, *rng.uniform(1, 1.9, _CHANNELS) / 2**20), sums, name="y")
    return npu_sim.Model(builder.finish([y]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--check", action="store_true")
    arguments, model = parser.parse_args(), build()
    if arguments.check:
        result = npu_sim.check_dumps(model, arguments.folder)
        show(*comparison.on_terminal(result))
        sys.exit(0 if result.passed else 1)
    show(*headroom.on_terminal(npu_sim.measure_headroom(model)), "")
    show(*vectors.written(npu_sim.write_vectors(model, arguments.folder, stimulus="ties")))


if __name__ == "__main__":
    main()
