"""Real chips: their sizes, the choice of memories, and their own or an SDK's settings for Vela."""

import json

import pytest

import npu_sim
from npu_sim.compiler.vela import run_vela
from npu_sim.compiler.vela.settings import settings_for
from npu_sim.ethosu.segment import segments_of
from npu_sim.machine.memory import Memory
from npu_sim.machine.timing.bus import memory_spec
from npu_sim.target.validation import describe_validation
from npu_sim.target.writer import save_target
from tests.cli.running import cli
from tests.support import MODELS, shared

TINY_CNN = MODELS / "tiny_cnn_int8.tflite"
SDK = """\
; Réglages de la carte
[System_Config.Base]
core_clock=200e6
axi0_port=Sram
axi1_port=OffChipFlash
Sram_clock_scale=1.0
Sram_burst_length=32
Sram_read_latency=32
Sram_write_latency=32
OffChipFlash_clock_scale=0.125
OffChipFlash_burst_length=128
OffChipFlash_read_latency=64
OffChipFlash_write_latency=64

[System_Config.Slow]
inherit=System_Config.Base
OffChipFlash_clock_scale=0.01

[Memory_Mode.Shared_Sram]
const_mem_area=Axi1
arena_mem_area=Axi0
cache_mem_area=Axi0

[Memory_Mode.Sram_Only]
const_mem_area=Axi0
arena_mem_area=Axi0
cache_mem_area=Axi0
"""


def estimate(path, name, **overrides):
    return npu_sim.Emulator(npu_sim.load(path), npu_sim.load_target(name, overrides)).estimate()


def with_sdk(tmp_path, name="ethos-u55-128", system="Slow", mode="Shared_Sram", content=None, **overrides):
    (tmp_path / "sdk.ini").write_bytes(content or SDK.encode())
    vela = {"config": tmp_path / "sdk.ini", "system_config": system, "memory_mode": mode}
    return npu_sim.load_target(name, {"vela": vela, **overrides})


def commands(graph):
    return [(each.compiled.stream.instructions, each.compiled.constants) for each in segments_of(graph)]


def test_weights_must_fit_the_mram_and_the_refusal_names_a_memory_that_would_do():
    small = {"memory.external.size_bytes": 1024}
    with pytest.raises(npu_sim.DoesNotFitError, match=r"of mram.*--weights-in ospi or sdram"):
        estimate(TINY_CNN, "renesas-ra8p1", **small)
    assert npu_sim.load_target("renesas-ra8p1").memory.external.size_bytes == 1 << 20


def test_weights_overflow_into_hyperram_unless_the_user_chose():
    path = shared("cycles/programs/m55m1/mobilefacenet_vela.tflite")
    spilled, chosen = estimate(path, "nuvoton-m55m1"), estimate(path, "nuvoton-m55m1", weights_in="hyperram")
    assert spilled.latency_ms == chosen.latency_ms
    assert "timed in hyperram" in spilled.notes[0] and not chosen.notes
    assert spilled.validation.startswith("validated against silicon")
    with pytest.raises(npu_sim.DoesNotFitError, match="of flash"):
        estimate(path, "nuvoton-m55m1", weights_in="flash")


def test_slower_memories_cost_time_and_claim_no_validation():
    usual, far = estimate(TINY_CNN, "renesas-ra8p1"), estimate(TINY_CNN, "renesas-ra8p1", weights_in="OSPI")
    farthest = estimate(TINY_CNN, "renesas-ra8p1", weights_in="ospi", arena_in="sdram")
    assert usual.latency_ms < far.latency_ms < farthest.latency_ms
    assert usual.latency_range_ms and not far.latency_range_ms
    assert "The arena is in sdram" in farthest.notes[0]


@pytest.mark.parametrize("name", ["renesas-ra8p1", "nxp-imx93", "ethos-u55-64", "ethos-u85-256", "reference"])
def test_weights_in_sram_is_a_target_without_external_memory(name):
    chosen = estimate(TINY_CNN, name, weights_in="sram")
    assert chosen.external_bytes == 0
    if name != "reference":
        assert chosen == estimate(TINY_CNN, name, **{"memory.external": "none"})


def test_a_u65_keeps_its_arena_in_sram_on_request():
    usual, chosen = estimate(TINY_CNN, "nxp-imx93"), estimate(TINY_CNN, "nxp-imx93", arena_in="sram")
    assert chosen.sram_bytes == chosen.arena_bytes and chosen.external_bytes < usual.external_bytes


@pytest.mark.parametrize(
    ("name", "choice", "message"),
    [
        ("renesas-ra8p1", {"weights_in": "tape"}, "only mram, ospi, sdram, sram"),
        ("renesas-ra8p1", {"arena_in": "mram"}, "needs RAM"),
        ("nxp-imx93", {"arena_in": "dram", "weights_in": "sram"}, "must be there too"),
        ("renesas-ra8p1", {"weights_in": 3}, "must be a name"),
        ("ethos-u55-64", {"vela.memory_mode": "Sram_Only"}, "needs its file"),
        ("reference", {"vela.config": "Arm/vela.ini"}, "only to an Ethos-U"),
        ("ethos-u55-64", {"vela.config": "absent.ini"}, "cannot read"),
        ("ethos-u55-64", {"vela.config": "Arm/vela.ini"}, "--system-config.*Ethos_U55_High_End_Embedded"),
    ],
)
def test_an_impossible_choice_is_refused(name, choice, message):
    with pytest.raises(npu_sim.TargetError, match=message):
        npu_sim.load_target(name, choice)


@pytest.mark.parametrize("base", ["", "renesas-ra8p1"])
def test_choices_survive_saving(tmp_path, base):
    placed = npu_sim.load_target("renesas-ra8p1", {"weights_in": "sdram", "arena_in": "sdram"})
    faster = npu_sim.load_target("renesas-ra8p1", {"memory.sram.bytes_per_cycle": 16})
    for target in (placed, faster, with_sdk(tmp_path, "renesas-ra8p1", weights_in="ospi")):
        save_target(target, tmp_path / "renesas-ra8p1.toml", base)
        assert npu_sim.load_target(tmp_path / "renesas-ra8p1.toml") == target


def test_a_file_chooses_too_and_finds_the_settings_beside_it(tmp_path):
    wanted = with_sdk(tmp_path, "alif-ensemble-hp", weights_in="ospi")
    (tmp_path / "alif-ensemble-hp.toml").write_text(
        'extends = "alif-ensemble-hp"\nweights_in = "ospi"\n'
        '[vela]\nconfig = "sdk.ini"\nsystem_config = "Slow"\nmemory_mode = "Shared_Sram"\n'
    )
    assert npu_sim.load_target(tmp_path / "alif-ensemble-hp.toml") == wanted


def test_a_memory_keeps_its_speed_when_the_npu_slows():
    halved = npu_sim.load_target("renesas-ra8p1", {"npu.clock_mhz": 250})
    assert memory_spec(Memory.SRAM, npu_sim.load_target("renesas-ra8p1")).bytes_per_cycle == 4
    assert memory_spec(Memory.SRAM, halved).bytes_per_cycle == 8


def test_a_stored_file_still_counts_the_npus_cycles(tmp_path):
    text = 'version = 1\nextends = "renesas-ra8p1"\n[memory.sram]\nbytes_per_cycle = 3.5  # fitted\n'
    (tmp_path / "old.toml").write_text(text)
    sram = memory_spec(Memory.SRAM, npu_sim.load_target(tmp_path / "old.toml"))
    assert (sram.bytes_per_cycle, sram.read_latency_cycles) == (3.5, 8)


@pytest.mark.parametrize("name", ["himax-wiseeye2", "infineon-psoc-edge", "alif-ensemble-hp"])
def test_a_chip_without_measurements_says_so(name):
    result = estimate(TINY_CNN, name)
    assert result.validation == "not validated against measurements" and result.latency_range_ms is None


@pytest.mark.parametrize(
    ("name", "file", "system", "mode"),
    [
        ("alif-ensemble-he", "alif.ini", "HE", "Shared_Sram"),
        pytest.param("alif-ensemble-hp", "alif.ini", "HP", "Shared_Sram", marks=pytest.mark.long),
        pytest.param("renesas-ra8p1", "ra8p1.ini", "RA8P1", "Sram_Only", marks=pytest.mark.long),
        pytest.param("nuvoton-m55m1", "m55m1.ini", "M55M1", "Shared_Sram", marks=pytest.mark.long),
        pytest.param("nxp-imx93", "imx93.ini", "IMX93", "Dedicated_Sram", marks=pytest.mark.long),
    ],
)
def test_the_program_is_the_one_that_the_vendors_settings_give(tmp_path, name, file, system, mode):
    source, target = shared("corpus/tflite/kws_ref_model.tflite"), npu_sim.load_target(name)
    arguments = [f"--accelerator-config={target.npu.configuration}", f"--config={shared(f'cycles/{file}')}"]
    theirs = run_vela(source, tmp_path, [*arguments, f"--system-config={system}", f"--memory-mode={mode}"])
    ours = npu_sim.Emulator(npu_sim.load(source), target)
    assert commands(ours.graph) == commands(npu_sim.load(theirs.path).graph) != []


def test_compile_keeps_the_program_of_the_sdks_settings(tmp_path):
    (ini := tmp_path / "a=b.ini").write_text(SDK, encoding="utf-8")
    choice = ["--system-config", "Slow", "--memory-mode", "Shared_Sram"]
    theirs = run_vela(TINY_CNN, tmp_path, ["--accelerator-config=ethos-u55-256", f"--config={ini}", *choice])
    common = [TINY_CNN, "--target", "renesas-ra8p1", "--vela-config", ini, *choice]
    assert cli("compile", *common, "-o", tmp_path / "m.tflite", "--samples", 1).code == 0
    assert commands(npu_sim.load(tmp_path / "m.tflite").graph) == commands(npu_sim.load(theirs.path).graph)
    assert "--system-config=Slow" in (tmp_path / "m.tflite.ini").read_text()
    assert "assume 200 MHz" in json.loads(cli("estimate", *common, "--json").out)["notes"][0]
    assert cli("run", *common, "--output-dir", tmp_path).code == 0
    assert cli("sweep", *common, "--weights-in", "mram,ospi", "--workers", 1).code == 0


@pytest.mark.parametrize(
    "content",
    [
        SDK.replace("\n", "\r\n").encode("utf-8-sig"),
        SDK.replace("\n", "\r\n").encode("utf-16"),
        SDK.encode("cp1252"),
        SDK.replace("\n", " \n    ").replace("=", " = ").replace("200e6", "200e6  ; Hz").encode(),
    ],
)
def test_settings_as_users_save_them(tmp_path, content):
    assert with_sdk(tmp_path, content=content) == with_sdk(tmp_path)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("0.01", "0,01", "clock_scale is '0,01'"),
        ("inherit=System_Config.Base", "inherit=System_Config.Slow", "leads back"),
        ("axi1_port=OffChipFlash", "axi1_port=Mram", "not one of Sram"),
        ("Config.Slow]", "Config.Fast]", "one of: Base, Fast"),
        ("Axi1\narena_mem_area=Axi0", "Axi1\narena_mem_area=Axi1", "arena in OffChipFlash"),
        ("[System_Config.Base]", "", "not a valid .ini"),
        ("[System_Config.", "[tool.", "not a file of Vela's settings"),
    ],
)
def test_faulty_settings_are_named(tmp_path, old, new, message):
    with pytest.raises(npu_sim.TargetError, match=message):
        with_sdk(tmp_path, content=SDK.replace(old, new).encode())


def test_settings_that_vela_refuses_do_not_send_the_model_to_the_cpu(tmp_path):
    (tmp_path / "flash.ini").write_text(SDK.partition("[System_Config.Slow]")[0], encoding="utf-8")
    with pytest.raises(npu_sim.TargetError, match="Vela refuses"):
        estimate(TINY_CNN, "nxp-imx93", **{"vela.config": tmp_path / "flash.ini"})


@pytest.mark.parametrize(
    ("name", "system", "mode"),
    [
        ("ethos-u55-128", "Ethos_U55_High_End_Embedded", "Shared_Sram"),
        ("ethos-u65-256", "Ethos_U65_High_End", "Dedicated_Sram"),
        ("ethos-u85-256", "Ethos_U85_SYS_DRAM_Low", "Dedicated_Sram"),
        ("ethos-u85-2048", "Ethos_U85_SYS_DRAM_High_2048", "Dedicated_Sram"),
    ],
)
def test_arms_own_settings_leave_arms_targets_as_they_were_measured(tmp_path, name, system, mode):
    target = with_sdk(tmp_path, name, system, mode, shared("cycles/evaluation-kit.ini").read_bytes())
    assert describe_validation(target).startswith("validated")


def test_a_stock_npu_takes_its_clock_and_memories_from_the_settings_and_a_chip_keeps_its_own(tmp_path):
    stock, chip = with_sdk(tmp_path), with_sdk(tmp_path, "alif-ensemble-hp")
    assert (stock.npu.clock_mhz, stock.memory.external.bytes_per_cycle) == (200, 0.08)
    assert chip.memory == npu_sim.load_target("alif-ensemble-hp").memory
    assert with_sdk(tmp_path, system="Base").memory == npu_sim.load_target("ethos-u55-128").memory


def test_the_memory_mode_moves_the_weights(tmp_path):
    assert with_sdk(tmp_path, mode="Sram_Only").memory.external is None
    assert with_sdk(tmp_path, "renesas-ra8p1", mode="Sram_Only").memory.external.name == "mram"
    assert with_sdk(tmp_path, "infineon-psoc-edge").memory.external.name == "flash"
    assert (
        "--memory-mode=Target"
        in settings_for(npu_sim.load_target("renesas-ra8p1", {"weights_in": "ospi"})).arguments
    )


def test_settings_that_overfill_the_sram_are_tightened_and_the_estimate_says_so(tmp_path):
    model = npu_sim.load(shared("corpus/tflite/vww_96_int8.tflite"))
    ample = npu_sim.Emulator(model, with_sdk(tmp_path))
    tight = ample.estimate_with_sram(size := ample.estimate().sram_bytes - 4096)
    assert tight.sram_bytes <= size and "--arena-cache-size" in tight.notes[0]
