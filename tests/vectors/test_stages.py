"""Vectors, dumps, headroom and layer checks on a target with stages."""

import numpy as np
import pytest

import npu_sim
from npu_sim.check.diagnosis import set_options
from npu_sim.target.loader import load_target
from tests.ir.passes.test_mapping import model_of, sample_for

TARGET = "nvdla-small"
TRUNCATING = {"engine.sdp.datapath.stages.cvt.rounding": "truncate"}


def write(model, folder, target=TARGET, **options):
    written = npu_sim.write_vectors(
        model, folder, sample_for(model), target=target, formats=["npy"], **options
    )
    return written, [group for group in written.manifest.groups if group.operation]


def replayed(folder, operation):
    """A testbench of its own, which knows only the files and the manifest."""

    def read(name):
        return np.load(folder / f"{name}.npy").astype(np.int64)

    def shifted(values, shift):
        return np.sign(values) * ((np.abs(values) + (1 << shift >> 1)) >> shift)

    x = np.pad(
        read("input0")[0], ((1, 1), (1, 1), (0, 0)), constant_values=operation["operator"]["pad_value"]
    )
    windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), (0, 1))
    value = np.einsum("hwcij,kijc->hwk", windows, read("weights"))[None]
    for name, step in operation["steps"].items():
        shift = int(read(f"{name}_shift")[0])
        match step["name"]:
            case "STAGE_ALU":
                value = value + (read(f"{name}_operand") << shift)
            case "STAGE_MULTIPLY":
                value = shifted(value * read(f"{name}_operand"), shift)
            case "STAGE_SHIFT":
                value = shifted(value, shift)
            case "STAGE_CONVERT":
                scaled = (value - read(f"{name}_offset")) * read(f"{name}_scale")
                value = np.clip(shifted(scaled, shift), -128, 127)
    return value


@pytest.mark.parametrize("stimulus", ["random", "ties", "saturation", "accumulator"])
@pytest.mark.parametrize("layer", ["convolution", "residual"])
def test_the_files_hold_every_parameter_that_the_stages_used(layer, stimulus, tmp_path):
    _, (case,) = write(model_of(layer), tmp_path / "v", stimulus=stimulus)
    folder = tmp_path / "v" / case.folder
    np.testing.assert_array_equal(replayed(folder, case.operation), np.load(folder / "output.npy"))


@pytest.mark.parametrize(
    ("stimulus", "hit"), [("ties", "ties"), ("saturation", "saturated"), ("accumulator", "extreme_sums")]
)
def test_a_stimulus_reaches_its_corner(stimulus, hit, tmp_path):
    model = npu_sim.load("models/tiny_cnn_int8.tflite")
    plain, aimed = (write(model, tmp_path / each, stimulus=each)[0].hits for each in ("random", stimulus))
    assert getattr(aimed, hit) > getattr(plain, hit)


def test_the_tiles_of_a_job_join_into_one_case(tmp_path):
    model = npu_sim.load("models/tiny_cnn_int8.tflite")
    small = load_target(TARGET, {"memory.sram.size_bytes": 4096})
    (_, tiles), (_, joined) = (write(model, tmp_path / per, small, per=per) for per in ("tile", "layer"))
    _, whole = write(model, tmp_path / "whole", per="layer")
    assert len(tiles) > len(joined) == len(whole)
    for ours, theirs in zip(joined, whole, strict=True):
        assert {name: each.crc32 for name, each in ours.tensors.items()} == {
            name: each.crc32 for name, each in theirs.tensors.items()
        }


def test_a_wrong_dump_is_traced_to_the_stage_that_rounds_otherwise(tmp_path):
    model = model_of("convolution")
    _, (case,) = write(model, tmp_path / "v")
    folder = tmp_path / "v" / case.folder
    *_, before, last = case.operation["steps"]
    offset, scale, shift = (
        int(np.load(folder / f"{last}_{name}.npy")[0]) for name in ("offset", "scale", "shift")
    )
    floored = (np.load(folder / f"{before}.npy").astype(np.int64) - offset) * scale >> shift
    np.save(folder / "output.dut.npy", np.clip(floored, -128, 127).astype(np.int8))
    result = npu_sim.check_dumps(model, tmp_path / "v")
    assert not result.passed
    assert [set_options(cause.settings) for cause in result.causes] == [set_options(TRUNCATING)]
    assert npu_sim.check_dumps(model, tmp_path / "v", target=load_target(TARGET, TRUNCATING)).passed


def test_headroom_meters_the_arrays_sums_against_the_models_own_result():
    model = model_of("residual")
    result = npu_sim.measure_headroom(model, samples=2, target=TARGET)
    assert 16 <= result.used_bits <= result.worst_case_bits <= 22
    assert result.outputs[0].difference.largest_error == 1
    assert sum(row.narrowed for row in result.layers) == 2 * 6 * 6 * 8


def test_check_names_the_stages_that_lose_bits():
    result = npu_sim.check_model(npu_sim.load("models/tiny_cnn_int8.tflite"), samples=2, target=TARGET)
    differing = [row for row in result.layers if row.own.differing]
    assert differing
    assert all(row.stage_losses for row in differing)
    assert "multiplier" in result.first_difference.stage_losses["bs_mul"]
