"""Each piece of advice is held to the estimate of the changed model or target."""

import dataclasses
import itertools

import pytest

import npu_sim
from npu_sim.explore import advice as advice_module
from npu_sim.ir import DType, ops
from tests.graphs import RandomNetwork, target_with
from tests.support import MODELS


def convolution(shape, channels, **window):
    network = RandomNetwork(0)
    weights, bias = network.constant((channels, 1, 1, shape[-1])), network.constant(channels, DType.INT32)
    sums = network.builder.add(ops.Conv2d(**window), network.input(shape), weights, bias, name="conv")
    return network.model(network.rescale(sums, 40))


def advice_on(model, target, kind, compiler=None):
    return [each for each in npu_sim.advise(npu_sim.Emulator(model, target, compiler)) if each.kind == kind]


def latency(model, target, compiler=None):
    return npu_sim.Emulator(model, target, compiler).estimate().latency_ms


def test_seventeen_channels_where_sixteen_would_do():
    odd, even = (convolution((1, 24, 24, 64), channels) for channels in (17, 16))
    (advice,) = advice_on(odd, "ethos-u55-128", "channels")
    assert "17 output channels" in advice.message
    assert "With 16" in advice.message
    assert advice.saving_ms == pytest.approx(
        latency(odd, "ethos-u55-128") - latency(even, "ethos-u55-128"), rel=0.2
    )
    assert not advice_on(even, "ethos-u55-128", "channels")


def test_a_host_layer_names_its_limit_and_what_it_costs():
    model, lifted = convolution((1, 33, 33, 32), 32, stride=(4, 4)), {"support.max_stride": 4}
    (advice,) = advice_on(model, "ethos-u55-128", "host", "npu-sim")
    assert "stride 4 exceeds this target's limit of 3" in advice.message
    now, then = (
        latency(model, npu_sim.load_target("ethos-u55-128", each), "npu-sim") for each in ({}, lifted)
    )
    assert advice.saving_ms == pytest.approx(now - then, rel=0.05)


def test_a_layer_bound_by_flash():
    model = convolution((1, 1, 1, 512), 256)
    (advice,) = advice_on(model, "ethos-u55-128", "external memory")
    assert "bound by flash" in advice.message
    assert advice.saving_ms == pytest.approx(latency(model, "ethos-u55-128") / 2, rel=0.1)


def test_a_change_that_helps_one_layer_but_slows_the_model_is_not_offered(monkeypatch):
    estimate_program = advice_module.estimate_program

    def slower_elsewhere(*arguments, **options):
        estimate = estimate_program(*arguments, **options)
        return dataclasses.replace(estimate, latency_ms=3 * estimate.latency_ms)

    monkeypatch.setattr(advice_module, "estimate_program", slower_elsewhere)
    assert not advice_on(convolution((1, 1, 1, 512), 256), "ethos-u55-128", "external memory")


def test_a_layer_that_the_host_runs_faster_is_not_offered_to_the_npu():
    slow_npu = npu_sim.load_target("ethos-u55-128", {"memory.external.bytes_per_cycle": 0.001})
    (advice,) = advice_on(convolution((1, 5, 5, 32), 32, stride=(4, 4)), slow_npu, "host", "npu-sim")
    assert advice.message.endswith("the NPU would be no faster.")
    assert advice.saving_ms == 0


def test_what_more_sram_buys_and_the_curve():
    model, tight = npu_sim.load(MODELS / "ds_cnn.tosa"), target_with(21504, "ethos-u55-128")
    (advice,) = advice_on(model, tight, "sram")
    assert advice.saving_ms == pytest.approx(latency(model, tight) - latency(model, "ethos-u55-128"))
    assert not advice_on(model, "ethos-u55-128", "sram")
    curve = npu_sim.Emulator(model, tight).sram_curve()
    assert curve[0].sram_bytes <= 21504
    assert curve[-1].latency_ms <= latency(model, "ethos-u55-128")
    assert all(
        a.sram_bytes < b.sram_bytes and a.npu_cycles > b.npu_cycles for a, b in itertools.pairwise(curve)
    )
