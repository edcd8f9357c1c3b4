"""Tiling never changes a bit, stays within the SRAM, and more SRAM or bandwidth is never slower."""

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import npu_sim
from npu_sim.ir import DType, ops
from npu_sim.machine.program import Compute, Dma, HostCall, Queue, Wait
from tests.graphs import (
    RandomNetwork,
    assert_same,
    inputs_for,
    random_convolution,
    random_network,
    target_with,
)

# A smaller seed is no simpler a model, so shrinking would only take time.
SEEDED = settings(phases=[Phase.generate])
SEEDS = st.integers(0, 1 << 20)
SIZES = st.lists(
    st.integers(11, 15).flatmap(lambda bits: st.integers(1 << bits, 2 << bits)), min_size=3, max_size=3
)


def cycles_at(model, targets):
    """The cycles on each target that the model fits, having checked its bits and memory there."""
    inputs = inputs_for(model)
    expected, cycles = npu_sim.evaluate(model, inputs), []
    for target in targets:
        try:
            emulator = npu_sim.Emulator(model, target, compiler="npu-sim")
        except npu_sim.DoesNotFitError:
            assert not cycles, "it fitted a smaller SRAM"
            continue
        assert_same(emulator.run(inputs), expected)
        estimate = emulator.estimate()
        assert estimate.sram_bytes <= target.memory.sram.size_bytes
        assert estimate.npu_cycles * target.npu.macs_per_cycle >= sum(
            layer.macs for layer in estimate.layers if layer.runs_on == "npu"
        )
        cycles.append(estimate.npu_cycles)
    return cycles


@settings(SEEDED, max_examples=40)
@given(SEEDS, SIZES)
def test_random_convolutions_keep_their_bits_and_never_gain_from_less_sram(seed, sizes):
    cycles = cycles_at(random_convolution(seed), [target_with(size) for size in [*sorted(sizes), 1 << 20]])
    assert cycles
    assert cycles == sorted(cycles, reverse=True)


@settings(SEEDED, max_examples=20)
@given(SEEDS, SIZES)
def test_random_convolutions_never_gain_from_less_bandwidth(seed, sizes):
    targets = [
        target_with(4 * sizes[0], **{"memory.external.bytes_per_cycle": rate}) for rate in (0.5, 3, 4, 32)
    ]
    cycles = cycles_at(random_convolution(seed), targets)
    assert cycles == sorted(cycles, reverse=True)


@pytest.mark.parametrize("name", ["reference", "ethos-u55-64", "ethos-u65-256"])
@settings(SEEDED, max_examples=15)
@given(SEEDS, SIZES)
def test_random_networks_keep_their_bits_in_any_sram(name, seed, sizes):
    targets = [target_with(size, name) for size in [*sorted(2 * size for size in sizes), 1 << 20]]
    cycles = cycles_at(random_network(seed), targets)
    assert cycles
    assert cycles == sorted(cycles, reverse=True)


def cycles_in_the_least_sram(model, name):
    with pytest.raises(npu_sim.DoesNotFitError) as refusal:
        npu_sim.Emulator(model, target_with(1, name), compiler="npu-sim")
    return cycles_at(model, [target_with(refusal.value.needed_bytes, name)])


@settings(SEEDED, max_examples=15)
@given(SEEDS)
def test_the_size_that_a_refusal_names_is_enough(seed):
    assert cycles_in_the_least_sram(random_network(seed), "ethos-u55-64")


@pytest.mark.parametrize("seed", range(4))
def test_the_size_that_a_refusal_names_is_enough_for_the_smallest_tiles(seed):
    network = RandomNetwork(seed)
    x = network.pool(network.convolution(network.input((1, 4, 3, 20)), channels=5))
    assert cycles_in_the_least_sram(network.model(network.add(x, network.table(x))), "reference")


def commands_of(emulator, kind):
    return [command for command in emulator.program.commands if isinstance(command, kind)]


def test_a_large_layer_is_cut_with_halos_and_double_buffered():
    network = RandomNetwork(0)
    x = network.input((1, 64, 32, 16))
    sums = network.builder.add(
        ops.Conv2d(pad=(1, 1, 1, 1)), x, network.constant((16, 3, 3, 16)), network.constant(16, DType.INT32)
    )
    model = network.model(network.rescale(sums, 41))
    emulator = npu_sim.Emulator(model, target_with(16384))
    middle = commands_of(emulator, Compute)[1]
    assert middle.feature_maps[0].shape[1] == middle.output.shape[1] + 2
    assert len({tile.feature_maps[0].base for tile in commands_of(emulator, Compute)}) == 2
    assert any(wait.queue is Queue.COMPUTE and wait.outstanding == 1 for wait in commands_of(emulator, Wait))
    assert all(view.dtype is not DType.INT32 for dma in commands_of(emulator, Dma) for view in dma.writes)
    assert_same(emulator.run(inputs_for(model)), npu_sim.evaluate(model, inputs_for(model)))


@pytest.mark.parametrize("overflow", ["wrap", "saturate"])
def test_a_sum_made_in_parts_overflows_once(overflow):
    network = RandomNetwork(1)
    x = network.input((1, 1, 1, 4096))
    model = network.model(
        network.builder.add(
            ops.Conv2d(), x, network.constant((8, 1, 1, 4096)), network.constant(8, DType.INT32), name="fc"
        )
    )
    target = target_with(2048, **{"datapath.accumulator_bits": 16, "datapath.overflow": overflow})
    emulator = npu_sim.Emulator(model, target, compiler="npu-sim")
    assert any(command.resumes for command in commands_of(emulator, Compute))
    exact = npu_sim.evaluate(model, inputs_for(model))["fc"]
    with pytest.warns(npu_sim.HazardWarning, match="'fc'.*16-bit accumulator overflowed"):
        result = emulator.run(inputs_for(model))["fc"]
    expected = exact.astype(np.int16) if overflow == "wrap" else np.clip(exact, -32768, 32767)
    np.testing.assert_array_equal(result, expected)
    assert [hazard.count for hazard in emulator.hazards] == [np.count_nonzero(expected != exact)]


def test_a_cascade_fits_where_the_inner_tensor_would_not():
    network = RandomNetwork(2)
    x = network.input((1, 64, 16, 4))
    model = network.model(network.residual(x))
    inner_bytes = 64 * 16 * 24
    emulator = npu_sim.Emulator(model, target_with(inner_bytes // 2, "ethos-u55-128"), compiler="npu-sim")
    assert any(view.wraps for command in commands_of(emulator, Compute) for view in command.feature_maps)
    assert_same(emulator.run(inputs_for(model)), npu_sim.evaluate(model, inputs_for(model)))


def test_a_broken_limit_sends_a_layer_to_the_host_with_the_model_s_own_arithmetic():
    network = RandomNetwork(3)
    x = network.input((1, 9, 9, 64))
    weights, bias = network.constant((4, 1, 1, 64)), network.constant(4, DType.INT32)
    model = network.model(network.builder.add(ops.Conv2d(stride=(4, 4)), x, weights, bias))
    emulator = npu_sim.Emulator(
        model, target_with(1 << 16, "ethos-u55-128", **{"datapath.accumulator_bits": 12}), compiler="npu-sim"
    )
    assert [call.reason for call in commands_of(emulator, HostCall)] == [
        "stride 4 exceeds this target's limit of 3"
    ]
    (layer,) = emulator.estimate().layers
    assert layer.rough
    assert layer.latency_ms > 0
    inputs = inputs_for(model)
    assert_same(emulator.run(inputs), npu_sim.evaluate(model, inputs))
    batch = emulator.run_batch({"x": inputs["x"][None]})
    assert_same({name: value[0] for name, value in batch.items()}, npu_sim.evaluate(model, inputs))
