"""Models in other formats than TFLite: Vela gets what it accepts, and the host the rest."""

import warnings

import pytest

import npu_sim
from npu_sim.ethosu.segment import segments_of
from npu_sim.formats.datasets import seeded_dataset
from npu_sim.ir import DType, ops
from tests.graphs import RandomNetwork, assert_same, random_network, target_with
from tests.support import MODELS, shared, shared_names

U55, U85 = "ethos-u55-128", "ethos-u85-256"


def places(model, target):
    """Where each kind of layer runs, once the program has given the model's bits."""
    emulator, (sample,) = npu_sim.Emulator(model, target), seeded_dataset(model.graph, 1, 0)
    assert_same(emulator.run(sample), npu_sim.evaluate(model, sample))
    rows = emulator.estimate().layers
    assert {row.layer for row in rows} <= set(model.graph.layers)
    return {row.kind: row.runs_on for row in rows}


def around_a_division(branches):
    """Each branch is a convolution, an INTDIV, which a U55 lacks, and another convolution."""
    network = RandomNetwork(3)
    x, add, ends = network.input((1, 24, 24, 8)), network.builder.add, []
    for _ in range(branches):
        wide = add(ops.Cast(DType.INT32), network.residual(x))
        divided = add(ops.IntDiv(), wide, network.builder.constant([[[[3]]]], DType.INT32))
        ends.append(network.residual(add(ops.Cast(DType.INT8), divided)))
    return network.model(*ends)


def test_the_host_gets_only_what_vela_refuses():
    found = places(around_a_division(1), U55)
    assert (found["CONV2D"], found["INTDIV"]) == ("npu", "host")
    assert set(places(around_a_division(1), U85).values()) == {"npu"}


def test_branches_share_their_segments():
    assert len(segments_of(npu_sim.Emulator(around_a_division(3), U55).graph)) == 2


def test_parts_are_planned_again_to_leave_room_for_what_passes_them():
    model = around_a_division(2)
    with pytest.raises(npu_sim.DoesNotFitError) as refusal:
        npu_sim.Emulator(model, target_with(1024, U55))
    least = refusal.value.needed_bytes
    assert npu_sim.Emulator(model, target_with(least, U55)).estimate().sram_bytes <= least


def test_an_operator_that_vela_would_miscompile_stays_on_the_host():
    network = RandomNetwork(0)
    x, count = network.input((1, 4, 4, 8), DType.INT32), network.builder.constant([[[[3]]]], DType.INT32)
    model = network.model(network.builder.add(ops.ArithmeticRightShift(round=False), x, count))
    assert places(model, U55) == {"ARITHMETIC_RIGHT_SHIFT": "host"}


def test_float_ends_stay_on_the_host():
    found = places(npu_sim.load(MODELS / "tiny_cnn_qdq.onnx"), U85)
    assert (found["QuantizeLinear"], found["Conv"], found["DequantizeLinear"]) == ("host", "npu", "host")


@pytest.mark.parametrize(("target", "place"), [(U55, "host"), (U85, "npu")])
def test_a_three_dimensional_convolution_with_an_int48_result(target, place):
    assert places(npu_sim.load(MODELS / "conv3d_int48.tosa"), target) == {"CONV3D": place}


def test_a_float_model_runs_on_the_host_and_claims_no_validation():
    estimate = npu_sim.Emulator(npu_sim.load(MODELS / "projection.mlmodelc"), U55).estimate()
    assert (estimate.npu_cycles, estimate.validation[:13]) == (0, "not validated")


@pytest.mark.parametrize("target", [U55, U85])
@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(n, marks=pytest.mark.long) for n in range(2, 30))])
def test_a_random_graph_is_exact_or_its_wrong_layer_is_named(seed, target):
    model = random_network(seed)
    emulator, (sample,) = npu_sim.Emulator(model, target), seeded_dataset(model.graph, 1, 0)
    with warnings.catch_warnings(action="ignore", category=npu_sim.MiscompilationWarning):
        outputs = emulator.run(sample)
    expected = npu_sim.evaluate(model, sample)
    assert bool(emulator.departures) == any((outputs[name] != expected[name]).any() for name in expected)


@pytest.mark.long
@pytest.mark.parametrize("target", [U55, U85])
@pytest.mark.parametrize("name", shared_names("corpus/onnx/*resnet*.onnx"))
def test_a_published_onnx_model(name, target):
    found = places(npu_sim.load(shared(name)), target)
    assert found.get("Conv", found.get("QLinearConv")) == "npu"
