import importlib.metadata
import importlib.util
import os
import sys

import numpy as np
import pytest

import npu_sim
from npu_sim.check.oracles.tflite import LiteRT, TfliteMicro, TfliteRuntime
from npu_sim.formats.values import random_inputs
from npu_sim.model import evaluate_layers
from tests.formats.tflite.cases import drawn
from tests.formats.tflite.support import saved
from tests.support import MODELS, package

EXAMPLE = MODELS / "tiny_cnn_int8.tflite"


def _assert_shows_every_layer(model, oracle):
    inputs = random_inputs(model.graph, np.random.default_rng(0))
    with oracle:
        shown = oracle.run(inputs)
    assert list(shown) == [layer.name for layer in model.graph.layers]
    np.testing.assert_equal(shown, evaluate_layers(model, inputs))


def test_tflite_micro_shows_every_layer():
    package("tflite_micro")
    model = npu_sim.load(EXAMPLE)
    _assert_shows_every_layer(model, TfliteMicro(model))


def test_xnnpack_shows_every_layer_and_its_settings():
    model = npu_sim.load(EXAMPLE, arithmetic="xnnpack")
    oracle = LiteRT(model)
    _assert_shows_every_layer(model, oracle)
    assert oracle.info.version == importlib.metadata.version("ai-edge-litert")
    assert oracle.info.settings["kernels"] == "xnnpack"
    with pytest.raises(npu_sim.UnavailableError, match="closed"):
        oracle.run(random_inputs(model.graph, np.random.default_rng(0)))


@pytest.mark.long
def test_tflite_runtime_in_an_environment_of_its_own():
    python = os.environ.get("NPU_SIM_TFLITE_RUNTIME_PYTHON")
    if not python:
        pytest.skip("needs NPU_SIM_TFLITE_RUNTIME_PYTHON, a Python with tflite-runtime 2.14 and NumPy 1")
    model = npu_sim.load(EXAMPLE)
    _assert_shows_every_layer(model, TfliteRuntime(model, python))


def test_a_missing_runtime_is_unavailable(tmp_path):
    model = npu_sim.load(EXAMPLE)
    with pytest.raises(npu_sim.UnavailableError, match="cannot start"):
        TfliteRuntime(model, tmp_path / "python")
    if not importlib.util.find_spec("tflite_runtime"):
        with pytest.raises(npu_sim.UnavailableError, match=r"cannot import tflite-runtime.*NumPy 1"):
            TfliteRuntime(model)


def test_a_runtime_that_dies_is_unavailable(tmp_path):
    python = tmp_path / "python"
    python.write_text(f"#!{sys.executable}\nimport os\nos.write(2, b'out of luck')\nos._exit(3)\n")
    python.chmod(0o755)
    with pytest.raises(npu_sim.UnavailableError, match=r"its process ended. out of luck"):
        TfliteRuntime(npu_sim.load(EXAMPLE), python)


def test_a_refused_model_is_unavailable(tmp_path):
    package("tflite_micro")
    with pytest.raises(npu_sim.UnavailableError, match=r"tflite-micro cannot run this model.*CONV_2D"):
        TfliteMicro(npu_sim.load(saved(drawn("CONV_2D", "uint8", 0), tmp_path)))


def test_another_format_is_unavailable():
    with pytest.raises(npu_sim.UnavailableError, match=r"runs .tflite files only"):
        LiteRT(npu_sim.load(MODELS / "tiny_cnn_qdq.onnx"))
