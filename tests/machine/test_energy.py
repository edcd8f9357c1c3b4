"""Energy and area on `reference`, worked out from its file, and which targets have coefficients."""

import dataclasses
import json
import random

import pytest

import npu_sim
from npu_sim.ir import DType
from npu_sim.ir.fused import Step
from npu_sim.ir.ops import Rescale
from npu_sim.machine.energy.area import area_mm2
from npu_sim.machine.timing.estimate import estimate_program
from npu_sim.target.loader import builtin_names
from npu_sim.target.writer import save_target
from tests.machine.timing.programs import DRAIN, LAYER, convolution, dma, program, random_commands
from tests.support import MODELS

REFERENCE = npu_sim.load_target("reference")
COEFFICIENTS = {"energy": REFERENCE.energy.model_dump(), "area": REFERENCE.area.model_dump()}


def estimate(target="reference", compiler=None, **overrides):
    model = npu_sim.load(MODELS / "tiny_cnn_int8.tflite")
    return npu_sim.Emulator(model, npu_sim.load_target(target, overrides), compiler=compiler).estimate()


def small_layer(target=REFERENCE, **details):
    """The weights come from DRAM. A 3x3 convolution then makes 8x8x16 outputs from 16 channels."""
    rescale = Step(LAYER, Rescale(dtype=DType.INT8, multiplier=(1 << 30,), shift=(38,)), DType.INT8)
    layer = convolution((8, 8, 16), 16, (3, 3), **details)
    layer = dataclasses.replace(layer, dtype=DType.INT32, steps=(rescale,))
    return estimate_program(program([dma(2304), *DRAIN, layer]), target)


def test_a_small_layers_energy():
    inputs = outputs = 8 * 8 * 16
    weights, macs = 9 * 16 * 16, outputs * 9 * 16
    # The array takes 8 input channels for 8 output channels at once, and its sums have 4 bytes.
    input_reads, sum_bytes = macs // 8, macs // 8 * 4
    # Against 64 KiB, an access to a 16 KiB buffer costs half, and one to the 1 MiB SRAM four times as much.
    picojoules = {
        "mac": macs * (0.597 + 0.0858),
        "output stage": outputs * (0.597 * 16 + 0.0858),  # A multiply of 32 x 32 bits, and an addition.
        "buffers": 0.5 * ((input_reads + sum_bytes) * 1.80 + (inputs + sum_bytes) * 1.69),
        "sram": 4 * ((inputs + weights) * 1.80 + (weights + outputs) * 1.69),
        "external memory": weights * 64,
    }
    # There are 256 MACs with 48-bit adders, and 8 output lanes with multipliers of 48 x 32 bits.
    multipliers, adders, register_bits, kib = 256 + 8 * 24, (256 + 8) * 1.5, 256 * 8 + 8 * 48, 1024 + 32
    microwatts = multipliers * 3.125 + adders * 2.4 + register_bits * 0.07 + kib * 0.0207
    cycles = (16 + 100 + weights // 8 + 4) + (68 + macs // 256 + 132)
    picojoules["leakage"] = microwatts * cycles / 500

    found = small_layer()
    assert found.energy_causes == pytest.approx({cause: pj / 1e6 for cause, pj in picojoules.items()})
    assert [found.energy_uj, found.layers[0].energy_uj] == pytest.approx([sum(picojoules.values()) / 1e6] * 2)


def test_the_area():
    square_microns = {
        "mac": 256 * (321 + 1.5 * 179 + 8 * 5.98),
        "output stage": 8 * (24 * 321 + 1.5 * 179 + 48 * 5.98),
        "buffers": (16 + 16) * 2500,
        "sram": 1024 * 2500 + 32 * 570,
    }
    found = small_layer()
    assert found.area_parts == pytest.approx({part: um2 / 1e6 for part, um2 in square_microns.items()})
    assert found.area_mm2 == area_mm2(REFERENCE) == pytest.approx(sum(square_microns.values()) / 1e6)


@pytest.mark.parametrize(
    ("details", "picojoules"),
    [
        ({"input_bits": 16, "accumulator_bits": 48}, 2 * 0.597 + 1.5 * 0.0858),
        ({"weight_bits": 4}, 0.597 / 2 + 0.0858),
        ({"sparse": True}, (0.597 + 0.0858) / 2),
    ],
)
def test_a_mac_costs_by_its_operands(details, picojoules):
    assert small_layer(**details).energy_causes["mac"] == pytest.approx(147456 * picojoules / 1e6)


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        ("memory.sram.size_bytes", "256KiB", "sram"),
        ("npu.buffers.input_bytes", 8192, "buffers"),
        ("datapath.accumulator_bits", 24, "mac"),
        ("datapath.multiplier_bits", 16, "output stage"),
    ],
)
def test_smaller_hardware_takes_less_energy_and_area(field, value, cause):
    smaller, usual = small_layer(npu_sim.load_target("reference", {field: value})), small_layer()
    assert smaller.energy_causes[cause] < usual.energy_causes[cause]
    assert smaller.area_parts[cause] < usual.area_parts[cause]


def test_a_memory_may_have_figures_of_its_own():
    own = {"energy.memory.external": {"read_pj_per_byte": 5, "write_pj_per_byte": 900}}
    assert small_layer(npu_sim.load_target("reference", own)).energy_causes["external memory"] == (
        pytest.approx(2304 * 5e-6)
    )
    with pytest.raises(npu_sim.Error, match=r"energy\.memory\.l2 names no memory"):
        npu_sim.load_target("reference", {"energy.memory.l2": own["energy.memory.external"]})


@pytest.mark.parametrize("name", ["reference", "systolic-32x32", "multicore-example", "nvdla-small"])
def test_layers_and_causes_add_up(name):
    found = estimate(name, **COEFFICIENTS, **{"energy.host_mw": 10})
    assert sum(layer.energy_uj for layer in found.layers) == pytest.approx(found.energy_uj)
    assert sum(found.energy_causes.values()) == pytest.approx(found.energy_uj)
    assert json.loads(json.dumps(found.to_dict()))["energy_causes"] == found.energy_causes
    if name == "multicore-example":
        assert {"vector engine", "l2 memory", "weights memory"} <= found.energy_causes.keys()


@pytest.mark.parametrize("seed", range(5))
def test_work_done_twice_takes_twice_the_dynamic_energy(seed):
    commands = [*random_commands(random.Random(seed), REFERENCE), *DRAIN]
    once, twice = (estimate_program(program(commands * n), REFERENCE).energy_causes for n in (1, 2))
    del once["leakage"], twice["leakage"]
    assert twice == pytest.approx({cause: 2 * each for cause, each in once.items()})


def test_only_two_built_in_targets_have_coefficients():
    targets = list(map(npu_sim.load_target, builtin_names()))
    assert [each.name for each in targets if each.energy or each.area] == ["reference", "systolic-32x32"]
    found = estimate("nvdla-small")
    assert (found.energy_uj, found.energy_causes, found.area_mm2, found.energy_note) == (None, None, None, "")
    assert {layer.energy_uj for layer in found.layers} == {None}


def test_a_file_takes_a_built_in_targets_coefficients_only_by_asking(tmp_path):
    def load(text, name="mine.toml"):
        (tmp_path / name).write_text(text)
        return npu_sim.load_target(tmp_path / name)

    silent = load('extends = "systolic-32x32"')
    assert (silent.energy, silent.area) == (None, None)
    changed = load('extends = "reference"\n[energy]\nhost_mw = 5')
    assert (changed.energy.host_mw, changed.energy.add_pj, changed.area) == (5, 0.0858, None)
    asked = load('extends = "reference"\nenergy = "inherit"\narea = "inherit"')
    for target in (asked, load('extends = "mine.toml"', "child.toml")):
        assert (target.energy, target.area) == (REFERENCE.energy, REFERENCE.area)
    with pytest.raises(npu_sim.Error, match=r"nvdla-small has no \[energy\] table"):
        load('extends = "nvdla-small"\nenergy = "inherit"')


@pytest.mark.parametrize("base", ["", "reference"])
@pytest.mark.parametrize("overrides", [{}, {"energy": "none"}, {"energy.host_mw": 3, "area": "none"}])
def test_a_saved_target_keeps_its_coefficients(tmp_path, base, overrides):
    target = npu_sim.load_target("reference", overrides)
    save_target(target, tmp_path / "reference.toml", base)
    assert npu_sim.load_target(tmp_path / "reference.toml") == target


def test_the_host_is_never_free_unsaid():
    unknown = estimate("nvdla-small", **COEFFICIENTS)
    assert unknown.energy_is_partial
    assert "leaves out the host's layers" in unknown.energy_note
    assert {layer.energy_uj for layer in unknown.layers if layer.runs_on == "host"} == {None}
    known = estimate("nvdla-small", **COEFFICIENTS, **{"energy.host_mw": 20})
    assert not known.energy_is_partial
    assert known.energy_uj == pytest.approx(unknown.energy_uj + 20 * known.host_ms)
    assert estimate(compiler="cpu").energy_uj is None
    assert "leaves out the host's driver" in estimate(**{"host.driver_overhead_us": 50}).energy_note
