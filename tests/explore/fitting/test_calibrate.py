import json
import subprocess

import pytest

import npu_sim
from npu_sim.explore.fitting.calibrate import calibrate
from npu_sim.explore.fitting.measurements import Measurement, read_measurements
from tests.support import MODELS, NPU_SIM

PATHS = [MODELS / name for name in ("tanh_int8.tosa", "fully_connected.tosa", "tiny_cnn_int8.tflite")]
RATE, SRAM_RATE, DRIVER = (
    "memory.external.bytes_per_cycle",
    "memory.sram.bytes_per_cycle",
    "host.driver_overhead_us",
)


def measure(target, overrides, figures=("npu_cycles", "latency_ms")):
    board = npu_sim.load_target(target, overrides)
    estimates = [npu_sim.Emulator(npu_sim.load(path), board).estimate() for path in PATHS]
    return [
        Measurement(path, **{name: getattr(estimate, name) for name in figures})
        for path, estimate in zip(PATHS, estimates, strict=True)
    ]


@pytest.mark.parametrize(
    ("target", "truth", "figures"),
    [
        ("ethos-u55-128", {RATE: 0.4, DRIVER: 30}, ("npu_cycles", "latency_ms")),
        ("ethos-u55-128", {RATE: 0.5, DRIVER: 120}, ("latency_ms",)),
        ("reference", {RATE: 2}, ("npu_cycles",)),
        ("ethos-u55-256", {SRAM_RATE: 2}, ("npu_cycles",)),
        ("reference", {RATE: 3, "npu.control.operation_cycles": 400}, ("npu_cycles",)),
    ],
)
def test_known_constants_are_recovered(target, truth, figures):
    calibration = calibrate(measure(target, truth, figures), target)
    assert calibration.constants == pytest.approx(truth, rel=0.05)
    assert all(abs(each.error_percent) < 1 for each in calibration.comparisons)


def test_noise_does_not_move_other_constants():
    exact = measure("ethos-u55-128", {RATE: 0.4})
    noisy = [
        Measurement(each.model, each.npu_cycles * factor, each.latency_ms * (2 - factor))
        for each, factor in zip(exact, (1.01, 0.99, 1.005), strict=True)
    ]
    assert calibrate(noisy, "ethos-u55-128").constants == pytest.approx({RATE: 0.4}, rel=0.05)


def test_a_measurement_without_a_compiler_is_of_the_targets_own(tmp_path):
    model = npu_sim.load(PATHS[2])
    vela, own = (npu_sim.Emulator(model, "ethos-u55-128", name) for name in ("vela", "npu-sim"))
    (tmp_path / "a.csv").write_text(f"model,npu_cycles\n{PATHS[2]},{vela.estimate().npu_cycles}")
    named = Measurement(model, own.estimate().npu_cycles, compiler="npu-sim")
    found = calibrate([tmp_path / "a.csv", named], "ethos-u55-128")
    assert (found.constants, found.to_dict()["vela_version"]) == ({}, vela.vela_version)
    assert [(each.compiler, each.error_percent) for each in found.comparisons] == [
        ("vela", 0),
        ("npu-sim", 0),
    ]
    with pytest.raises(npu_sim.OutputError, match="would overwrite"):
        found.save(tmp_path / "a.csv")


def test_a_target_that_is_right_is_left_alone():
    assert calibrate(measure("reference", {}), "reference").constants == {}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (["memory.external.bytes_per_cyle"], f"did you mean '{RATE}'"),
        ([DRIVER], "needs a measurement of latency_ms"),
        ([RATE, SRAM_RATE], "2 constants cannot be fitted to 1"),
    ],
)
def test_what_cannot_be_fitted_is_refused(fields, message):
    with pytest.raises(npu_sim.InputError, match=message):
        calibrate([Measurement(PATHS[1], 1000)], "reference", fields)


def test_the_command_writes_a_target_that_predicts_the_board(tmp_path):
    measured = measure("ethos-u55-128", {RATE: 0.4, DRIVER: 30})
    lines = [f"{each.model},{each.npu_cycles},{each.latency_ms}" for each in measured[:2]]
    (tmp_path / "a.csv").write_text("\n".join(["model,npu_cycles,latency_ms", *lines]))
    (tmp_path / "b.json").write_text(
        json.dumps({"model": str(PATHS[2]), "status": "match", **measured[2].figures})
    )
    command = [*NPU_SIM, "calibrate", tmp_path / "a.csv", tmp_path / "b.json", "--target", "ethos-u55-128"]
    done = subprocess.run([*command, "-o", tmp_path / "mine.toml", "--json"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["constants"] == pytest.approx({RATE: 0.4, DRIVER: 30}, rel=0.05)
    estimate = npu_sim.Emulator(npu_sim.load(PATHS[0]), tmp_path / "mine.toml").estimate()
    assert estimate.latency_ms == pytest.approx(measured[0].latency_ms, rel=0.01)
    assert (estimate.target, estimate.validation[:10]) == ("mine", "calibrated")
    assert (tmp_path / "mine.toml").read_text().count("# fitted") == 2


def test_a_csv_is_read_as_spreadsheets_save_it(tmp_path):
    (tmp_path / "a b.tflite").touch()
    (tmp_path / "m.csv").write_bytes(
        b'\xef\xbb\xbfModel, Cycles ,latency_ms,note\r\n\r\n"a b.tflite", 1200 ,,x,\r\n,,,\r\n'
    )
    assert read_measurements(tmp_path / "m.csv") == [Measurement(tmp_path / "a b.tflite", 1200)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no measurements"),
        ("model,npu_cycles\na,1,200", "line 2 has 3 cells"),
        ("model,npu_cycles\na,many", "line 2: npu_cycles must be a positive number, not 'many'"),
        ("model,latency_ms\na,nan", "positive number"),
        ("model,npu_cycles\na,0", "positive number"),
        ("model,npu_cycles\na,", "needs npu_cycles or latency_ms"),
        ("model,npu_cycles\n,5", "'model' must be"),
        ('{"model": "a", "npu_cycles": [1]}', "record 1: npu_cycles must be"),
        ('{"model": "a", "npu_cycles": 1' + "0" * 400 + "}", "npu_cycles must be"),
        ("[3]", "'model' must be"),
        ('{"model": ', "cannot read measurements"),
    ],
    ids=range(11),
)
def test_a_wrong_file_is_named(tmp_path, text, message):
    (tmp_path / "m.csv").write_text(text)
    with pytest.raises(npu_sim.InputError, match=message):
        read_measurements(tmp_path / "m.csv")
