"""Options that change a result, or that decide whether a runtime has a kernel at all."""

import numpy as np
import pytest

import npu_sim
from npu_sim.check.oracles.tflite import TfliteMicro
from npu_sim.formats.tflite.hybrid import hybrid_layers
from tests.formats.tflite.cases import Draw, drawn
from tests.formats.tflite.support import KERNELS, assert_matches_runtime, saved
from tests.support import package, shared

WEIGHTED = (
    *("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED", "BATCH_MATMUL"),
    *("SVDF", "UNIDIRECTIONAL_SEQUENCE_LSTM"),
)


@pytest.mark.parametrize("arithmetic", ["tflm", *KERNELS])
@pytest.mark.parametrize("kind", ["ADD", "SUB"])
def test_int16_sums_with_power_of_two_scales(kind, arithmetic, tmp_path):
    for seed in range(24):
        draw = Draw(seed, "int16")
        shapes = draw.pick([[3, 50]] * 2, [[3, 50], [1, 50]], [[1], [3, 50]])
        shapes = shapes if kind == "SUB" else [[3, 50]] * 2  # LiteRT aborts if this ADD broadcasts.
        gains = [1, draw.pick(1, 0.5, 0.25, 2**-7, 0.3)][:: draw.pick(1, -1)]
        sides = [draw.source(shape, (gain / 4096, 0)) for shape, gain in zip(shapes, gains, strict=True)]
        options = {"potScaleInt16": seed % 4 > 0, **draw.activation()}
        is_general = 0.3 in gains or not options["potScaleInt16"]
        if is_general and kind == "ADD" and arithmetic in ("litert-optimised", "xnnpack"):
            continue  # A known gap: the general vector kernel rounds a rare value otherwise.
        draw.operator(kind, sides, [draw.result([3, 50], (1 / 4096, 0))], kind.title(), **options)
        assert_matches_runtime(draw, tmp_path, arithmetic, emulated=seed % 8 == 1)


def test_the_power_of_two_example():
    model = npu_sim.load(shared("faults/add_pot_int16.tflite"), arithmetic="litert-reference")
    assert npu_sim.check_model(model, "litert-reference").is_exact


@pytest.mark.parametrize(
    ("case", "option", "value", "message"),
    [
        ("UNIDIRECTIONAL_SEQUENCE_LSTM", "diagonalRecurrentTensors", True, "diagonal"),
        ("FULLY_CONNECTED", "quantSpec", [1, 2], "quant_spec"),
        ("L2_NORMALIZATION", "fusedActivationFunction", 1, "fused activation RELU"),
    ],
)
def test_an_option_that_is_not_honoured_is_refused(case, option, value, message, tmp_path):
    draw = drawn(case, "int8", 1)
    setattr(draw.subgraph.operators[0].builtinOptions, option, value)
    with pytest.raises(npu_sim.ModelError, match=message):
        npu_sim.load(saved(draw, tmp_path))


def with_int8_weights(draw):
    """A float layer as the converter's dynamic range quantisation leaves it."""
    for index, tensor in enumerate(list(draw.subgraph.tensors)):
        if tensor.buffer and len(tensor.shape) > 1:
            codes = draw.rng.integers(-127, 127, tensor.shape)
            draw.subgraph.tensors[index] = draw.subgraph.tensors[draw.constant(codes, np.int8, 0.01)]
    return draw


@pytest.mark.parametrize("case", WEIGHTED)
def test_the_hybrid_layers_are_those_that_tflite_micro_cannot_run(case, tmp_path):
    package("tflite_micro")
    assert not hybrid_layers(saved(drawn(case, "int8", 1), tmp_path))
    floats = (drawn(case, "float32", seed) for seed in range(1, 99))
    draw = next(d for d in floats if d.subgraph.tensors[d.subgraph.operators[0].inputs[1]].buffer)
    assert not hybrid_layers(saved(draw, tmp_path))
    model = npu_sim.load(saved(with_int8_weights(draw), tmp_path))
    assert [layer.kind for layer in hybrid_layers(model.path)] == [case]
    try:
        with TfliteMicro(model) as oracle:
            runs = npu_sim.check_model(model, oracle, samples=1).passed
    except npu_sim.UnavailableError:
        runs = False
    assert not runs  # Some kernels do not refuse, but read the bytes as floats.
