import sys

import pytest

import npu_sim
from npu_sim.check.oracles.base import Oracle, OracleInfo
from npu_sim.ir import ops
from tests.cli.running import cli
from tests.support import MODELS, package, shared, shared_names

RESNET = "corpus/tflite/pretrainedResnet_quant.tflite"


class OtherDatapath(Oracle):
    """Stands for hardware that rounds in its own way."""

    info = OracleInfo("other", "1")

    def __init__(self, model, **datapath):
        self._model, self._datapath = model, npu_sim.Datapath(**datapath)

    def run(self, inputs):
        return npu_sim.evaluate_layers(self._model, inputs, self._datapath)


def test_default_litert_is_explained_from_the_first_layer_that_differs():
    done = cli("check", shared(RESNET), "--against", "litert", "--samples", 3)
    assert done.code == 1
    assert "First difference: layer 0 " in done.out
    assert "'double' rounding" in done.out
    assert "'f32-even' rounding" in done.out
    assert "With --arithmetic xnnpack, every layer matches" in done.out
    assert (
        cli("check", shared(RESNET), "--against", "litert", "--samples", 3, "--arithmetic", "xnnpack").code
        == 0
    )


def test_own_error_is_told_from_inherited_error_and_the_tolerance_sets_what_passes():
    model = npu_sim.load(shared(RESNET))
    result = npu_sim.check_model(model, "litert", samples=3, tolerance=npu_sim.Tolerance(1, layers_only=True))
    add = next(row for row in result.layers if row.layer.kind == "ADD")
    assert (add.own.differing, add.total.differing > 0) == (0, True)
    assert (
        max(row.own.largest_error for row in result.layers)
        == 1
        < max(row.total.largest_error for row in result.layers)
    )
    assert result.passed
    assert not result.is_exact
    assert (result.oracle.version, result.oracle.settings["kernels"]) == ("2.4.1", "xnnpack")


def test_a_wrong_kernel_is_pinned_to_its_layer(monkeypatch):
    right = ops.DepthwiseConv2d.accumulate
    monkeypatch.setattr(ops.DepthwiseConv2d, "accumulate", lambda *arguments: right(*arguments) + 40)
    model = npu_sim.load(MODELS / "tiny_cnn_int8.tflite", arithmetic="litert-reference")
    result = npu_sim.check_model(model, "litert-reference", samples=3)
    assert {row.layer.kind for row in result.layers if not row.passed} == {"DEPTHWISE_CONV_2D"}
    assert result.first_difference.layer.kind == "DEPTHWISE_CONV_2D"
    assert not result.first_difference.explanations


def test_a_tosa_model_is_explained_by_a_datapath():
    model = npu_sim.load(MODELS / "ds_cnn.tosa")
    result = npu_sim.check_model(model, OtherDatapath(model, rounding="truncate"), samples=2)
    assert result.first_difference.layer.name == "conv_out"
    assert [each.name for each in result.first_difference.explanations if each.explains_all] == [
        "datapath.rounding=truncate"
    ]
    assert result.to_dict()["status"] == "mismatch"


@pytest.mark.filterwarnings("ignore::npu_sim.HazardWarning")
def test_a_narrow_accumulator_is_named_with_the_options_that_select_it():
    model = npu_sim.load(MODELS / "ds_cnn.tosa")
    result = npu_sim.check_model(model, OtherDatapath(model, accumulator_bits=16), samples=2)
    assert [each.option for each in result.first_difference.explanations if each.explains_all] == [
        "--set datapath.accumulator_bits=16 --set datapath.overflow=wrap"
    ]


def test_an_oracle_that_cannot_run_the_model_is_unavailable(tmp_path):
    for arguments in (("--against", "litert"), ("--against", "tflite-runtime", "--python", sys.executable)):
        model = MODELS / ("ds_cnn.tosa" if "litert" in arguments else "tiny_cnn_int8.tflite")
        done = cli("check", model, *arguments, "--json")
        assert (done.code, done.json["status"]) == (2, "unavailable")
        assert "unavailable" in done.err


def test_a_stateful_model_is_checked_over_consecutive_steps():
    package("tflite_micro")
    result = npu_sim.check_model(npu_sim.load(shared("corpus/tflite/trained_lstm_int8.tflite")), samples=3)
    assert (result.is_exact, result.oracle.name) == (True, "tflite-micro")


@pytest.mark.parametrize("name", shared_names("corpus/onnx/mlperf_kws_qdq.onnx"))
def test_the_tolerance_of_a_dequantised_output_is_in_its_own_steps(name):
    result = npu_sim.check_model(
        npu_sim.load(shared(name)), samples=2, tolerance=npu_sim.Tolerance(1, layers_only=True)
    )
    assert result.passed
