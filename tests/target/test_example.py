"""Each feature of the example target moves the estimate as an architect expects, and changes no bit."""

import json

import numpy as np
import pytest

import npu_sim
from npu_sim.ir import DType, ops
from tests.cli.running import cli
from tests.graphs import RandomNetwork, assert_same, inputs_for
from tests.support import MODELS, shared

EXAMPLE = "multicore-example"
COLD = {"memory.l2.keeps_weights": False}
"""Every inference then reads its weights from DRAM."""


def stack(size, layers, dtype=DType.INT8, is_sparse=False):
    """A chain of convolutions, each given as (kernel, stride, channels)."""
    network = RandomNetwork(0)
    x = network.input((1, size, size, 64))
    for kernel, stride, channels in layers:
        weights = network.rng.integers(
            1, 8 if dtype is DType.INT4 else 128, (channels, kernel, kernel, x.shape[-1])
        )
        weights *= network.rng.choice([-1, 1], weights.shape)
        if is_sparse:
            weights[..., 1::2] = 0
        operator = ops.Conv2d(pad=(kernel // 2,) * 4 if stride == 1 else (0,) * 4, stride=(stride, stride))
        constants = network.builder.constant(weights, dtype), network.constant(channels, DType.INT32)
        x = network.rescale(network.builder.add(operator, x, *constants), 37 if dtype is DType.INT4 else 41)
    return network.model(x)


def deep(**weights):
    return stack(24, [(3, 1, 64)] * 2, **weights)


def estimate(model, overrides=None):
    emulator = npu_sim.Emulator(model, npu_sim.load_target(EXAMPLE, overrides))
    inputs = inputs_for(model)
    assert_same(emulator.run(inputs), npu_sim.evaluate(model, inputs))
    return emulator.estimate()


def test_four_cores_are_between_two_and_four_times_as_fast_as_one():
    one, four = estimate(deep(), {"npu.count": 1}), estimate(deep())
    assert 2 < one.npu_cycles / four.npu_cycles <= 4
    assert four.mac_use <= one.mac_use <= 1


@pytest.mark.parametrize(
    ("weights", "without"),
    [
        ({"is_sparse": True}, {"npu.array.sparsity": None}),
        ({"dtype": DType.INT4}, {"npu.array.int4_speedup": 1}),
    ],
)
def test_sparse_or_int4_weights_nearly_halve_the_time_and_the_weights_bytes(weights, without):
    dense, packed = estimate(deep(), COLD), estimate(deep(**weights), COLD)
    assert 1.5 < dense.npu_cycles / packed.npu_cycles <= 2
    assert packed.bytes_written["weights"] < 0.7 * dense.bytes_written["weights"]
    assert estimate(deep(**weights), COLD | without).npu_cycles > 0.9 * dense.npu_cycles


def test_weights_and_feature_maps_each_pass_through_the_l2_to_their_own_sram():
    usual, weight_bytes = estimate(deep(), COLD), 2 * 64 * 9 * 64
    assert min(usual.bytes_written["weights"], usual.bytes_read["weights"]) >= weight_bytes
    assert usual.bytes_written["l2"] >= usual.bytes_read["external"] >= weight_bytes + 24 * 24 * 64


@pytest.mark.long
@pytest.mark.parametrize("memory", ["sram", "weights", "l2"])
def test_any_memory_can_become_the_bound(memory):
    slow = estimate(deep(), COLD | {f"memory.{memory}.bytes_per_cycle": 0.5})
    assert slow.npu_cycles > 1.2 * estimate(deep(), COLD).npu_cycles


@pytest.mark.long
def test_the_l2_keeps_what_the_sram_cannot_from_going_to_dram():
    model, small = stack(40, [(1, 1, 64), (3, 1, 64), (1, 1, 64)]), COLD | {"memory.sram.size_bytes": "6KiB"}
    ample, scarce = (estimate(model, small | {"memory.l2.size_bytes": size}) for size in ("1MiB", "48KiB"))
    assert ample.bytes_written["external"] == 40 * 40 * 64 < scarce.bytes_written["external"]


def test_dram_keeps_its_own_time_when_the_npu_is_clocked_faster():
    model = stack(1, [(1, 1, 512), (1, 1, 256)])
    usual, faster_npu = estimate(model, COLD), estimate(model, COLD | {"npu.clock_mhz": 2000})
    assert 0.85 * usual.latency_ms < faster_npu.latency_ms <= usual.latency_ms
    assert estimate(model, COLD | {"memory.external.clock_mhz": 400}).latency_ms > 1.7 * usual.latency_ms


def test_resident_weights_are_not_read_from_dram():
    model = stack(1, [(1, 1, 512), (1, 1, 256)])
    cold, warm = estimate(model, COLD), estimate(model)
    assert warm.bytes_read["external"] < 0.01 * cold.bytes_read["external"]
    assert warm.npu_cycles < 0.5 * cold.npu_cycles


def test_a_longer_prefetch_hides_the_weights_of_later_layers_behind_a_long_one():
    model = stack(16, [(3, 1, 32), (4, 4, 32), (4, 4, 96), (1, 1, 192)])
    near, far = (
        estimate(model, COLD | {"npu.count": 1, "memory.weights.prefetch_layers": n}) for n in (1, 4)
    )
    assert far.npu_cycles < 0.9 * near.npu_cycles


def test_the_vector_engine_holds_a_sum_that_the_array_cannot():
    network = RandomNetwork(0)
    model = network.model(network.builder.add(ops.ReduceSum(1), network.input((1, 64), DType.INT64)))
    inputs = {"x": np.full((1, 64), 1 << 36, np.int64)}
    assert [each.item() for each in npu_sim.Emulator(model, EXAMPLE).run(inputs).values()] == [1 << 42]
    on_array = npu_sim.load_target(EXAMPLE, {"engine.vector": None, "npu.streams_into": None})
    with pytest.warns(npu_sim.HazardWarning, match="40-bit accumulator"):
        assert [each.item() for each in npu_sim.Emulator(model, on_array).run(inputs).values()] == [0]


def test_reports_name_every_engine_and_memory(tmp_path):
    trace, page = tmp_path / "trace.json", tmp_path / "page.html"
    slow = "--set", "engine.vector.elements_per_cycle=0.25"
    done = cli(
        "estimate",
        MODELS / "tiny_cnn_int8.tflite",
        "--target",
        EXAMPLE,
        *slow,
        "--trace",
        trace,
        "--html",
        page,
    )
    assert " of weights, " in done.out
    assert "Engine vector at 0.5 elements a cycle" in done.out
    events = json.loads(trace.read_text())["traceEvents"]
    assert {each["name"] for each in events if each["ph"] == "C"} == {"SRAM", "weights", "l2"}
    assert "vector" in [each["args"]["name"] for each in events if each["name"] == "thread_name"]
    assert "l2 traffic" in page.read_text()


@pytest.mark.long
@pytest.mark.parametrize("name", ["pretrainedResnet_quant", "kws_ref_model", "vww_96_int8", "ad01_int8"])
def test_the_mlperf_tiny_networks_run_on_the_npu_with_the_models_bits(name):
    assert estimate(npu_sim.load(shared(f"corpus/tflite/{name}.tflite"))).host_ms == 0
