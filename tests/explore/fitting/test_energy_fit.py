"""Fitting energy coefficients to measurements, which a target with known coefficients stands in for."""

import random
import subprocess

import pytest

import npu_sim
from npu_sim.explore.fitting.energy import energies_of, fit_energy
from npu_sim.explore.fitting.measurements import Measurement, read_measurements
from tests.machine.timing.programs import program, random_commands
from tests.support import MODELS, NPU_SIM

REFERENCE = npu_sim.load_target("reference")
CNN = MODELS / "tiny_cnn_int8.tflite"
PROGRAMS = [program(random_commands(random.Random(seed), REFERENCE, count=4)) for seed in range(16)]


def test_fitted_groups_predict_programs_that_were_left_out():
    board = npu_sim.load_target(REFERENCE, {"energy.external_pj_per_byte": 200})
    measured = energies_of(PROGRAMS, board)
    fitted, constants = fit_energy(REFERENCE, PROGRAMS[:10], measured[:10])
    assert constants["energy.external_pj_per_byte"] == pytest.approx(200, rel=0.02)
    assert energies_of(PROGRAMS[10:], fitted) == pytest.approx(measured[10:], rel=0.02)


def test_a_target_without_coefficients_gets_them_from_measurements_alone():
    truth = {
        "energy.multiply_pj": 0.4,
        "energy.sram_read_pj_per_byte": 0.7,
        "energy.sram_write_pj_per_byte": 0.7,
        "energy.external_pj_per_byte": 30,
        "energy.static_mw": 4,
    }
    zeros = {f"energy.{name}": 0 for name, _ in REFERENCE.energy if "_pj" in name or "leakage" in name}
    measured = energies_of(PROGRAMS, npu_sim.load_target(REFERENCE, zeros | truth))
    fitted, constants = fit_energy(npu_sim.load_target(REFERENCE, {"energy": "none"}), PROGRAMS, measured)
    assert constants == pytest.approx(truth, rel=0.01)
    assert fitted.energy.host_mw is None


def test_one_measurement_scales_every_coefficient_alike_and_leaves_the_timing_alone():
    before = npu_sim.Emulator(npu_sim.load(CNN), REFERENCE).estimate().energy_uj
    fit = npu_sim.calibrate(Measurement(CNN, energy_uj=3 * before), "reference")
    assert fit.constants == pytest.approx({name: 3 * value for name, value in fit.before.items()}, rel=1e-3)
    assert [(each.figure, each.before) for each in fit.comparisons] == [("energy_uj", before)]
    assert fit.target.validation is None


def test_too_few_measurements_invent_nothing():
    with pytest.raises(npu_sim.Error, match=r"no energy coefficient for: logic.*at least \d models"):
        npu_sim.calibrate([Measurement(CNN, energy_uj=5)] * 9, "nvdla-small")


@pytest.mark.parametrize(
    ("header", "cell"),
    [("energy_uj", "1500"), ("Energy (µJ)", "1500"), ("Energy (mJ)", "1.5"), ("energy_j", "0.0015")],
)
def test_energy_is_read_in_any_unit(tmp_path, header, cell):
    (tmp_path / "m.csv").write_text(f"model,{header}\na.tflite,{cell}\n", encoding="utf-8")
    assert read_measurements(tmp_path / "m.csv")[0].energy_uj == pytest.approx(1500)


def test_the_command_fits_time_and_energy_together(tmp_path):
    (tmp_path / "m.csv").write_text(f"model,npu_cycles,energy_uj\n{CNN},9000,7.5\n")
    command = [*NPU_SIM, "calibrate", tmp_path / "m.csv", "--target", "reference", "-o", tmp_path / "my.toml"]
    assert (
        "energy.multiply_pj = " in subprocess.run(command, capture_output=True, text=True, check=True).stdout
    )
    estimate = npu_sim.Emulator(npu_sim.load(CNN), tmp_path / "my.toml").estimate()
    assert (estimate.npu_cycles, estimate.energy_uj) == pytest.approx((9000, 7.5), rel=0.02)
    assert "the user's measurements" in estimate.energy_note
