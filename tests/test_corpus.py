"""The graphs that the project exists to run, from file to bits, cycles and memory."""

import itertools

import numpy as np
import pytest

import npu_sim
from npu_sim.formats.datasets import seeded_dataset
from npu_sim.target.loader import builtin_names
from tests.cli.running import cli
from tests.graphs import assert_same, inputs_for, target_with
from tests.support import package, shared, shared_names

NETWORKS = shared_names("corpus/tosa/networks/*/test.tosa")
MISSION = shared_names("corpus/mission/*/test.json")
CASES = MISSION + NETWORKS
KIB = 1024


def wrapped(values, bits):
    return (values.astype(np.int64) << (64 - bits)) >> (64 - bits)


def stored_runs(model_path):
    for folder in sorted(model_path.parent.glob("input-*")):
        sides = folder, folder.with_name(folder.name.replace("input", "expected"))
        yield [{file.stem: np.load(file) for file in side.glob("*.npy")} for side in sides]


@pytest.mark.parametrize("case", CASES)
def test_each_case_gives_the_expected_arrays(case):
    model = npu_sim.load(shared(case))
    builds = [("reference", None), ("ethos-u55-128", None), ("ethos-u55-128", "npu-sim")]
    emulators = [npu_sim.Emulator(model, *build) for build in builds]
    runs = list(stored_runs(shared(case)))
    assert runs
    for inputs, expected in runs:
        assert_same(npu_sim.evaluate(model, inputs), expected)
        for emulator in emulators:
            assert_same(emulator.run(inputs), expected)
    assert {layer.runs_on for layer in emulators[0].estimate().layers} == {"npu"}


@pytest.mark.long
@pytest.mark.parametrize("target", builtin_names())
def test_the_mission_graphs_give_the_expected_arrays_on_every_target(target):
    if target == "renesas-ra8p1":
        # One graph's constants exceed this chip's 1 MiB of MRAM.
        target = npu_sim.load_target(target, {"weights_in": "ospi"})
    for case in MISSION:
        emulator = npu_sim.Emulator(npu_sim.load(shared(case)), target)
        for inputs, expected in stored_runs(shared(case)):
            if target == "multicore-example" and any(np.any(wrapped(y, 40) != y) for y in expected.values()):
                # This design has 40-bit accumulators, so it keeps the low bits of a wider sum.
                with pytest.warns(npu_sim.HazardWarning, match="40-bit accumulator overflowed"):
                    outputs = emulator.run(inputs)
                assert_same(outputs, {name: wrapped(y, 40) for name, y in expected.items()})
            else:
                assert_same(emulator.run(inputs), expected)
    projection = npu_sim.load(shared("corpus/mission/projection.mlmodelc"))
    sample = next(iter(seeded_dataset(projection.graph, 1, 0)))
    assert_same(npu_sim.Emulator(projection, target).run(sample), npu_sim.evaluate(projection, sample))


@pytest.mark.parametrize("case", CASES)
def test_each_case_equals_the_reference_model_on_seeded_inputs(case):
    package("tosa_tools")
    done = cli("check", shared(case), "--against", "tosa-ref", "--samples", 20, "--json")
    assert (done.code, done.json["is_exact"], done.json["samples"]) == (0, True, 20)
    assert done.json["layers"]


@pytest.mark.parametrize("case", NETWORKS)
def test_less_sram_or_bandwidth_keeps_the_bits_and_never_saves_cycles(case):
    model, cycles = npu_sim.load(shared(case)), {}
    inputs, expected = next(stored_runs(shared(case)))
    sizes, rates = (1024 * KIB, 64 * KIB, 16 * KIB), (8, 2)
    for size, rate in itertools.product(sizes, rates):
        emulator = npu_sim.Emulator(model, target_with(size, **{"memory.external.bytes_per_cycle": rate}))
        assert_same(emulator.run(inputs), expected)
        estimate = emulator.estimate()
        assert estimate.sram_bytes <= size
        assert estimate.npu_cycles >= max(estimate.macs / 256, estimate.bytes_moved["external"] / rate)
        cycles[size, rate] = estimate.npu_cycles
    for richer, poorer in itertools.permutations(cycles, 2):
        if richer[0] >= poorer[0] and richer[1] >= poorer[1]:
            assert cycles[richer] <= cycles[poorer], (richer, poorer)


@pytest.mark.parametrize(
    ("name", "vela_kib"),
    [
        ("kws_ref_model", 15.6),
        ("pretrainedResnet_quant", 35),
        ("vww_96_int8", 48),
        ("kws_micronet_m", 39.1),
        ("mobilenet_v2_1.0_224_INT8", 353.5),
    ],
)
def test_plans_fit_within_a_tenth_more_than_the_least_sram_of_vela(name, vela_kib):
    model, size = npu_sim.load(shared(f"corpus/tflite/{name}.tflite")), int(1.1 * vela_kib * KIB)
    emulator = npu_sim.Emulator(model, target_with(size, "ethos-u55-128"), "npu-sim")
    estimate = emulator.estimate()
    assert estimate.sram_bytes <= size
    assert not estimate.host_ms
    assert_same(emulator.run(inputs_for(model)), npu_sim.evaluate(model, inputs_for(model)))
