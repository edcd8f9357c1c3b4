"""The layers recorded from NVDLA's RTL, run through tools/nvdla.py on the shipped targets."""

import csv

import numpy as np
import pytest

import npu_sim
from tests.support import shared
from tools import nvdla

SAMPLE = {
    "nvdla": ["corner_20[45]", "elementwise_1[78][38]", "lut_199", "ties_*", "fused_*", "resnet8_09_gap"],
    "nvdla-full": ["accumulate_5*", "sat48_5[03]", "stages_*", "ew_3[35]", "lut_4[235]", "int8_49"],
}
RESULT_COLUMNS = ("cycles", "read_beats", "write_beats", "output_sha256")


def assert_recorded_bits(folder, out):
    outputs = sorted(out.glob("*.npy"))
    for path in outputs:
        recorded = nvdla.Case.read(folder / "cases" / f"{path.stem}.npz").arrays["y"]
        np.testing.assert_array_equal(np.load(path), recorded, err_msg=path.stem, strict=True)
    return len(outputs)


@pytest.mark.parametrize("name", SAMPLE)
def test_a_sample_has_the_bits_of_the_rtl(name, tmp_path):
    folder = shared(f"rtl/{name}")
    assert nvdla.main([str(folder), str(tmp_path), "--only", "bits", "--cases", *SAMPLE[name]]) == 0
    assert assert_recorded_bits(folder, tmp_path) >= 12


@pytest.mark.long
@pytest.mark.parametrize("configuration", nvdla.TARGETS)
def test_every_case_has_the_bits_of_the_rtl(configuration, tmp_path):
    folder = shared("rtl/nvdla-full" if configuration == "nv_full" else "rtl/nvdla")
    assert nvdla.main([str(folder), str(tmp_path), "--only", "bits", "--configuration", configuration]) == 0
    assert assert_recorded_bits(folder, tmp_path) == len(list(folder.glob("cases/*.npz")))


@pytest.mark.parametrize("keeps_columns", [False, True])
def test_a_folder_without_results_gives_the_same_files(keeps_columns, tmp_path, capsys):
    source, bare, name = shared("rtl/nvdla"), tmp_path / "bare", "elementwise_173"
    (bare / "cases").mkdir(parents=True)
    arrays = nvdla.Case.read(source / "cases" / f"{name}.npz").arrays
    np.savez(bare / "cases" / name, **{key: each for key, each in arrays.items() if key != "y"})
    rows = [row | dict.fromkeys(RESULT_COLUMNS, "") for row in nvdla.read_rows(source)[name]]
    with (bare / "layers.csv").open("w", newline="") as file:
        columns = [each for each in rows[0] if keeps_columns or each not in RESULT_COLUMNS]
        writer = csv.DictWriter(file, columns, extrasaction="ignore")
        writer.writeheader()
        writer.writerows(rows)

    assert nvdla.main([str(bare), str(tmp_path / "blind")]) == 0
    assert "RTL" not in capsys.readouterr().out
    assert nvdla.main([str(source), str(tmp_path / "seen"), "--cases", name]) == 0
    printed = capsys.readouterr().out
    assert "1 of 1 cases have the RTL's bits" in printed
    assert "nv_small_256 kind sdp" in printed
    for file in (f"{name}.npy", "cycles.csv"):
        assert (tmp_path / "blind" / file).read_bytes() == (tmp_path / "seen" / file).read_bytes()
    header, *lines = (tmp_path / "blind" / "cycles.csv").read_text().splitlines()
    assert header == "configuration,case,latency,beat_period,cycles"
    assert len(lines) == 8
    assert lines[0].startswith(f"nv_small,{name},10,1,")


@pytest.mark.filterwarnings("ignore::npu_sim.HazardWarning")
@pytest.mark.parametrize("name", ["sat48_52", "stages_28", "ew_33", "int8_49", "accumulate_58"])
def test_a_batch_has_the_bits_of_the_rtl(name):
    case, target = (
        nvdla.Case.read(shared(f"rtl/nvdla-full/cases/{name}.npz")),
        npu_sim.load_target("nvdla-full"),
    )
    model, inputs = case.state(target)
    batch = {key: np.stack([np.zeros_like(values), values]) for key, values in inputs.items()}
    np.testing.assert_array_equal(
        npu_sim.Emulator(model, target).run_batch(batch)["y"][1].ravel(), case.arrays["y"].ravel()
    )
