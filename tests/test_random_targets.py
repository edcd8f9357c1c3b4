"""On any target, the tiled program gives `evaluate`'s bits, and no estimate beats the hardware's peaks."""

import math
from collections import Counter

import numpy as np
import pytest

import npu_sim
from npu_sim.machine.program import Compute, Dma
from npu_sim.machine.target_audit import audit_on_target
from npu_sim.target.writer import save_target
from tests.graphs import RandomNetwork, assert_same, inputs_for, random_network
from tests.random_targets import random_target
from tests.support import MODELS

pytestmark = pytest.mark.filterwarnings("ignore::npu_sim.HazardWarning")

QUICK, ALL = 10, 120


def residual_block(seed):
    """A convolution, a residual add and a pool: what engines that stream can fuse into one job."""
    network = RandomNetwork(seed)
    x = network.input((1, network.pick(4, 30), network.pick(4, 16), network.pick(1, 20)))
    return network.model(network.pool(network.residual(network.convolution(x))))


def model_for(seed):
    if seed % 5 == 4:
        return npu_sim.load(MODELS / "tiny_cnn_int8.tflite")
    return (random_network if seed % 2 else residual_block)(seed)


def least_cycles_of_engines(program, target):
    """From the commands' shapes and the target's rates alone."""
    cycles, array, before = Counter(), target.npu.array, None
    for command in program.commands:
        if not isinstance(command, Compute):
            continue
        work, engine = command.work, target.engines[command.engine]
        # Consecutive operations of a chain on one engine are one pass through its pipeline.
        is_same_pass = before and before.work.chained and before.engine == command.engine
        if work.macs:
            speedup = (1 + work.sparse) * (array.int4_speedup if work.weight_bits == 4 else 1)
            cycles[command.engine] += work.macs / (speedup * target.npu.macs_per_cycle * engine.count)
        elif engine.elements_per_cycle and not is_same_pass:
            elements = min(math.prod(view.shape) for view in (command.output, *command.feature_maps[:1]))
            cycles[command.engine] += elements / (engine.elements_per_cycle * engine.count)
        before = command
    return cycles


def least_cycles_of_memories(estimate, target):
    cycles = {}
    for name, memory in target.memories.items():
        peak = memory.ports * memory.bytes_per_cycle * (memory.clock_mhz or estimate.clock_mhz)
        moved = estimate.bytes_read[name], estimate.bytes_written[name]
        cycles[name] = (max(moved) if memory.duplex else sum(moved)) * estimate.clock_mhz / peak
    return cycles


def transferred_bytes(program):
    moved = Counter()
    for command in program.commands:
        if type(command) is Dma:
            moved[command.destination.region.memory] += command.destination.nbytes
    return moved


@pytest.mark.parametrize(
    "seed", [*range(QUICK), *(pytest.param(seed, marks=pytest.mark.long) for seed in range(QUICK, ALL))]
)
def test_a_random_target_gives_the_bits_of_its_datapath_and_keeps_to_its_peaks(seed):
    model, target = model_for(seed), random_target(seed)
    emulator, inputs = npu_sim.Emulator(model, target), inputs_for(model, seed)
    audit_on_target(emulator.program, target)
    expected = npu_sim.evaluate(model, inputs, target.datapath)
    assert_same(emulator.run(inputs), expected)
    batch = emulator.run_batch({name: value[np.newaxis] for name, value in inputs.items()})
    assert_same({name: value[0] for name, value in batch.items()}, expected)

    estimate = emulator.estimate()
    for least in (
        least_cycles_of_engines(emulator.program, target),
        least_cycles_of_memories(estimate, target),
    ):
        assert {name: cycles for name, cycles in least.items() if cycles > estimate.npu_cycles} == {}
    moved = transferred_bytes(emulator.program)
    assert [name for name in target.memories if estimate.bytes_written[name] < moved[name]] == []
    assert 0 <= estimate.mac_use <= 1


@pytest.mark.parametrize("seed", range(6))
def test_a_random_target_loads_as_it_was_saved(seed, tmp_path):
    target = random_target(seed)
    save_target(target, tmp_path / f"{target.name}.toml", "multicore-example")
    assert npu_sim.load_target(tmp_path / f"{target.name}.toml") == target
