import numpy as np
import pytest

import npu_sim
from npu_sim.compiler.vela import run_vela
from npu_sim.compiler.vela.driver import placed_for
from npu_sim.ethosu.disassembly import disassemble
from npu_sim.ethosu.segment import segments_of
from npu_sim.machine.memory import Memory
from npu_sim.machine.program import Compute
from tests.ethosu.models import write_model
from tests.ethosu.support import random_inputs, vela
from tests.support import shared


def with_vela(model, target):
    return npu_sim.Emulator(model, target, compiler="vela")


def assert_runs_as(model, emulator):
    assert [(t.name, t.type) for t in emulator.graph.inputs] == [(t.name, t.type) for t in model.graph.inputs]
    (sample,) = random_inputs(model, 1)
    actual, expected = emulator.run(sample), npu_sim.evaluate(model, sample)
    assert list(actual) == list(expected)
    for name, value in expected.items():
        np.testing.assert_array_equal(actual[name], value, strict=True)


def npu_layers(emulator):
    return list(dict.fromkeys(c.layer for c in emulator.program.all_commands() if isinstance(c, Compute)))


def test_commands_belong_to_the_sources_layers_on_both_sides_of_the_cpu(tmp_path):
    model = npu_sim.load(write_model(tmp_path, "around_the_cpu"))
    emulator = with_vela(model, "ethos-u55-128")
    assert_runs_as(model, emulator)
    assert npu_layers(emulator) == [layer for layer in model.graph.layers if layer.kind in ("CONV_2D", "ADD")]
    on_cpu = [layer for layer in emulator.graph.layers if layer.kind != "ethos-u"]
    assert on_cpu == model.graph.layers[1:4]


def test_a_tosa_model_keeps_its_interface_and_layers():
    model = npu_sim.load(shared("corpus/tosa/networks/ad01_int8/test.tosa"))
    emulator = with_vela(model, "ethos-u85-256")
    assert_runs_as(model, emulator)
    assert npu_layers(emulator) == [layer for layer in model.graph.layers if layer.kind == "CONV2D"]


def test_a_shape_chosen_at_load_is_what_vela_compiles():
    model = npu_sim.load(shared("corpus/tflite/ad01_int8.tflite"), shapes={"input_1": (3, 640)})
    assert_runs_as(model, with_vela(model, "ethos-u55-128"))


def test_vela_plans_for_the_targets_sram(tmp_path):
    model = npu_sim.load(write_model(tmp_path, "cascade"))
    small = with_vela(model, npu_sim.load_target("ethos-u55-128", {"memory.sram.size_bytes": 40_000}))
    assert small.program.sram_bytes <= 40_000 < with_vela(model, "ethos-u55-128").program.sram_bytes
    assert_runs_as(model, small)


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "system", "mode"),
    [
        ("u55-256", "Ethos_U55_High_End_Embedded", "Shared_Sram"),
        ("u65-512", "Ethos_U65_High_End", "Dedicated_Sram"),
        ("u85-1024", "Ethos_U85_SYS_DRAM_Mid_1024", "Dedicated_Sram"),
    ],
)
def test_a_built_in_target_gives_the_program_of_arms_evaluation_kit(tmp_path, name, system, mode):
    source = shared("corpus/tflite/vww4_128_128_INT8.tflite")
    settings = [
        "--config",
        shared("cycles/evaluation-kit.ini"),
        "--system-config",
        system,
        "--memory-mode",
        mode,
    ]
    theirs = npu_sim.load(vela(source, tmp_path, name, *settings).path).graph
    # The kit tells Vela the flash's nominal rate, which whole bursts overshoot.
    overrides = {"memory.external.bytes_per_cycle": 1} if "u55" in name else {}
    ours = with_vela(npu_sim.load(source), npu_sim.load_target(f"ethos-{name}", overrides)).graph
    listings = [[str(line) for line in disassemble(graph).segments[0].commands] for graph in (ours, theirs)]
    assert listings[0] == listings[1]


def test_the_file_places_the_arena_unless_the_target_cannot(tmp_path):
    graph = npu_sim.load(vela(write_model(tmp_path, "cascade"), tmp_path, "u65-256").path).graph

    def memories(overrides):
        (segment,) = segments_of(placed_for(graph, npu_sim.load_target("ethos-u65-256", overrides)))
        return [region.memory for region in segment.program.regions[:3]]

    assert memories({}) == [Memory.EXTERNAL, Memory.EXTERNAL, Memory.SRAM]
    assert memories({"memory.external.writable": False}) == [Memory.EXTERNAL, Memory.SRAM, Memory.SRAM]
    assert memories({"memory.external": "none"}) == [Memory.SRAM] * 3


def test_the_header_chooses_the_target_and_another_is_an_error():
    model = npu_sim.load(shared("corpus/tflite/person_detect_vela.tflite"))
    assert npu_sim.Emulator(model).target.name == segments_of(model.graph)[0].configuration
    with pytest.raises(npu_sim.TargetError, match="compiled for ethos-u55"):
        npu_sim.Emulator(model, "ethos-u65-512")


def test_only_ethos_u_targets_have_vela(tmp_path):
    with pytest.raises(npu_sim.TargetError, match="only for Ethos-U"):
        with_vela(npu_sim.load(write_model(tmp_path, "add")), "reference")


def test_velas_own_complaint_is_passed_on(tmp_path):
    with pytest.raises(npu_sim.UnsupportedError, match="invalid choice"):
        vela(write_model(tmp_path, "add"), tmp_path, "u99")


def test_a_missing_interpreter(tmp_path):
    with pytest.raises(npu_sim.UnavailableError, match="cannot run Vela"):
        run_vela(write_model(tmp_path, "add"), tmp_path, python=tmp_path / "python")
