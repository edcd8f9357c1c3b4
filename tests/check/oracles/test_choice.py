"""A plain check where only the base install is present."""

import sys

import numpy as np
import pytest

import npu_sim
from npu_sim.check.oracles import tosa_ref
from npu_sim.check.oracles.bridge import BridgedLiteRT
from npu_sim.check.oracles.tflite import LiteRT, TfliteMicro
from tests.formats.tflite.cases import drawn
from tests.formats.tflite.support import saved
from tests.support import MODELS, package, shared

TINY_CNN = MODELS / "tiny_cnn_int8.tflite"
ROUNDED_OTHERWISE = ("FULLY_CONNECTED int8", "LOGISTIC int8", "HARD_SWISH int8", "SOFTMAX int16")


@pytest.fixture
def no_extras(monkeypatch):
    monkeypatch.setitem(sys.modules, "tflite_micro", None)
    monkeypatch.setitem(sys.modules, "tosa_tools", None)
    monkeypatch.setattr(tosa_ref.shutil, "which", lambda name: None)


@pytest.mark.parametrize(
    ("target", "given", "oracle", "used"),
    [
        (None, None, "LiteRT", "litert-reference"),
        (None, "xnnpack", "LiteRT", "xnnpack"),
        (None, "single-rounding", "LiteRT with single-rounding rounding", "single-rounding"),
        ("ethos-u55-128", None, "LiteRT with tflm rounding", "tflm"),
    ],
)
def test_litert_stands_in_for_tflite_micro(no_extras, target, given, oracle, used):
    result = npu_sim.check_model(npu_sim.load(TINY_CNN, arithmetic=given), target=target, samples=3)
    assert (result.is_exact, result.oracle.name, result.arithmetic) == (True, oracle, used)
    assert any("tflite-micro (the 'tflm' extra) is not installed" in note for note in result.notes)


@pytest.mark.parametrize("target", ["reference", "ethos-u55-128"])
def test_the_stand_in_sees_a_wrong_datapath(no_extras, target):
    narrow = npu_sim.load_target(target, {"datapath.accumulator_bits": 12})
    assert not npu_sim.check_model(npu_sim.load(TINY_CNN), target=narrow, samples=2).passed


@pytest.mark.parametrize("form", ROUNDED_OTHERWISE)
def test_bridged_litert_gives_the_bits_of_tflite_micro(form, tmp_path):
    package("tflite_micro")
    draw = drawn(*form.split(), 3)
    model = npu_sim.load(saved(draw, tmp_path))
    with BridgedLiteRT(model) as bridged, TfliteMicro(model) as micro:
        for _ in range(20):
            inputs = {each.name: draw.values(each.shape) for each in model.inputs}
            np.testing.assert_equal(bridged.run(inputs), micro.run(inputs))


def test_the_bridge_keeps_a_disagreement_with_litert(monkeypatch):
    run = LiteRT.run
    monkeypatch.setattr(LiteRT, "run", lambda *call: {name: v ^ 4 for name, v in run(*call).items()})
    model = npu_sim.load(TINY_CNN)
    with BridgedLiteRT(model) as oracle:
        assert not npu_sim.check_model(model, oracle, samples=1).passed


@pytest.mark.parametrize(("case", "seed"), [("UNIDIRECTIONAL_SEQUENCE_LSTM", 1), ("SVDF", 3), ("CONV_2D", 1)])
def test_what_litert_computes_otherwise_or_refuses_goes_to_onnxruntime(no_extras, case, seed, tmp_path):
    draw = drawn(case, "int8", seed)
    if case == "CONV_2D":  # Old converters gave a bias the weights' axis, which tflite-micro ignores.
        bias = draw.subgraph.tensors[draw.subgraph.operators[0].inputs[2]].quantization
        bias.scale, bias.zeroPoint, bias.quantizedDimension = [0.1, 0.1], [0, 0], 3
    model = npu_sim.load(saved(draw, tmp_path))
    result = npu_sim.check_model(model, samples=3)
    assert (result.is_exact, result.oracle.name) == (True, "onnxruntime")


@pytest.mark.parametrize("name", ["ds_cnn.tosa", "fully_connected.tosa", "tanh_int8.tosa"])
def test_onnxruntime_stands_in_for_the_tosa_reference_model(no_extras, name):
    model = npu_sim.load(MODELS / name)
    result = npu_sim.check_model(model, samples=2)
    assert (result.is_exact, result.oracle.name) == (True, "onnxruntime")
    with pytest.raises(npu_sim.UnavailableError, match="'tosa' extra"):
        npu_sim.check_model(model, "tosa-ref")


def test_a_chosen_shape_is_checked_by_litert():
    model = npu_sim.load(shared("faults/dynamic_hw.tflite"), {"image": (1, 9, 7, 3)})
    result = npu_sim.check_model(model, samples=2)
    assert (result.is_exact, result.oracle.name) == (True, "LiteRT")
