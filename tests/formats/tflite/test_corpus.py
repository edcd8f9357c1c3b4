"""Public models against the runtimes, on every tensor."""

import numpy as np
import pytest

import npu_sim
from npu_sim.check.oracles.tflite import LiteRT, TfliteMicro
from npu_sim.formats.values import random_inputs
from npu_sim.model import evaluate_layers
from tests.formats.tflite.support import KERNELS, assert_same
from tests.support import package, shared, shared_names

pytestmark = pytest.mark.filterwarnings("error::npu_sim.HazardWarning")

MLPERF_TINY = ("ad01_int8", "kws_ref_model", "pretrainedResnet_quant", "vww_96_int8")
NOT_FOR_MICRO = ("_uint8", "movenet", "_vela")
QUICK = ("kws_ref", "_int16", "dtln", "keyword_scrambled", "rnnoise", "/conv0", "/transpose_conv0", "/sub0")


def _parameters(names, quick):
    return [
        pytest.param(name, marks=() if any(map(name.count, quick)) else pytest.mark.long) for name in names
    ]


def _steps(model):
    """Small values about the zero point, the whole range, then the extremes: ten steps if there is state."""
    rng = np.random.default_rng(0)
    for spread in (0.05, 1.0) * (3 if model.graph.states else 1):
        yield random_inputs(model.graph, rng, spread)
    for choose in (min, max, None, None)[: 4 if model.graph.states else 3]:
        ends = {t: (-1e3, 1e3) if t.dtype.is_float else t.dtype.range for t in model.graph.inputs}
        yield {
            t.name: np.full(t.shape, choose(pair) if choose else rng.choice(pair, t.shape), t.dtype.numpy)
            for t, pair in ends.items()
        }


def _assert_equal_throughout(model, oracle):
    state, emulator = {}, npu_sim.Emulator(model, "reference")
    with oracle:
        for inputs in _steps(model):
            expected, ours = oracle.run(inputs), evaluate_layers(model, inputs, state=state)
            for name in ours:
                assert_same(ours[name], expected[name])
            for name, value in emulator.run(inputs).items():
                assert_same(value, expected[name])


@pytest.mark.parametrize(
    "name",
    _parameters(
        [
            name
            for name in shared_names("corpus/tflite/**/*.tflite")
            if not any(map(name.count, (*NOT_FOR_MICRO, "_float")))
        ],
        QUICK,
    ),
)
def test_a_model_equals_tflite_micro(name):
    package("tflite_micro")
    model = npu_sim.load(shared(name))
    _assert_equal_throughout(model, TfliteMicro(model))


@pytest.mark.parametrize("arithmetic", KERNELS)
@pytest.mark.parametrize("name", _parameters(MLPERF_TINY, ["Resnet"]))
def test_mlperf_tiny_equals_litert_with_the_matching_arithmetic(name, arithmetic):
    model = npu_sim.load(shared(f"corpus/tflite/{name}.tflite"), arithmetic=arithmetic)
    _assert_equal_throughout(model, LiteRT(model, KERNELS[arithmetic]))


@pytest.mark.long
@pytest.mark.parametrize("name", ["mobilenet_v2_1.0_224_uint8", "movenet_single_pose_lightning_ptq"])
def test_what_tflite_micro_cannot_run_equals_litert_reference(name):
    model = npu_sim.load(shared(f"corpus/tflite/{name}.tflite"))
    _assert_equal_throughout(model, LiteRT(model, "reference"))


def test_a_float_model_is_close_to_litert():
    model = npu_sim.load(shared("corpus/tflite/pretrainedResnet_float.tflite"))
    inputs = random_inputs(model.graph, np.random.default_rng(0))
    with LiteRT(model, "reference") as oracle:
        expected = oracle.run(inputs)
    for name, value in evaluate_layers(model, inputs).items():
        assert_same(value, expected[name])


@pytest.mark.parametrize("name", [*MLPERF_TINY, "ds_cnn_s_quantized_int16", "dtln_noise_suppression"])
def test_an_integer_model_is_legal_tosa(name):
    for node in npu_sim.load(shared(f"corpus/tflite/{name}.tflite")).graph.nodes:
        node.operator.check_tosa(node.input_types)
