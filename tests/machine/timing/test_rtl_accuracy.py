"""Cycles and bus beats against those recorded from NVDLA's RTL, through tools/nvdla.py."""

import fnmatch

import numpy as np
import pytest

import npu_sim
from tests.support import shared
from tools import nvdla

# The median and the ninth decile of the error in cycles.
LIMITS = {"nv_small": (0.02, 0.08), "nv_small_256": (0.02, 0.08), "nv_full": (0.05, 0.20)}
SAMPLE = {
    "nvdla": [
        *("band_1", "banks_049", "conv_09[59]", "depth_025", "fc_043", "fused_201", "pixels_01[15]"),
        *("pool_165", "elementwise_1[78]8", "elementwise_173", "lut_194"),
    ],
    "nvdla-full": ["conv_0[367]", "fc_17", "int8_4[69]", "rate_5[56]", "ew_33", "lut_42", "ties_21"],
}


def folder_of(configuration):
    return shared("rtl/nvdla-full" if configuration == "nv_full" else "rtl/nvdla")


def timed_rows(configuration, patterns):
    folder, timed = folder_of(configuration), []
    for name, rows in nvdla.read_rows(folder).items():
        if any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns):
            case = nvdla.Case.read(folder / "cases" / f"{name}.npz")
            own = [row for row in rows if row["configuration"] == configuration and row["cycles"]]
            timed += [(row, nvdla.estimate(row, case)) for row in own]
    return timed


def assert_within_limits(configuration, timed):
    errors = nvdla.errors(timed, "cycles")
    assert np.all(np.percentile(errors[configuration], [50, 90]) <= LIMITS[configuration])
    assert {part: np.median(sizes) for part, sizes in errors.items() if np.median(sizes) > 0.10} == {}
    for column in ("read_beats", "write_beats"):
        assert max(nvdla.errors(timed, column)[configuration]) <= 0.01
    return 100 * np.array(errors[configuration])


@pytest.mark.parametrize("configuration", nvdla.TARGETS)
def test_a_sample_takes_the_cycles_and_beats_of_the_rtl(configuration):
    timed = timed_rows(configuration, SAMPLE[folder_of(configuration).name])
    assert len(timed) >= 30
    assert_within_limits(configuration, timed)


@pytest.mark.long
@pytest.mark.parametrize("configuration", nvdla.TARGETS)
def test_every_case_does_and_the_target_states_its_errors(configuration):
    timed = timed_rows(configuration, ["*"])
    percent = assert_within_limits(configuration, timed)
    stated = npu_sim.load_target(nvdla.TARGETS[configuration]).validation
    assert stated.layers == len({row["case"] for row, _ in timed})
    assert stated.median_error_percent == pytest.approx(np.median(percent), abs=0.05)
    assert stated.worst_error_percent == pytest.approx(percent.max(), abs=0.05)


@pytest.mark.parametrize("configuration", ["nv_small", "nv_small_256"])
def test_resnet8_takes_as_long_as_the_recorded_chain(configuration):
    chain = [
        int(row["cycles"])
        for rows in nvdla.read_rows(folder_of(configuration)).values()
        for row in rows
        if (row["configuration"], row["group"], row["latency"], row["beat_period"])
        == (configuration, "resnet8", "50", "1")
    ]
    model = npu_sim.load(shared("corpus/tflite/pretrainedResnet_quant.tflite"))
    estimate = npu_sim.Emulator(model, nvdla.TARGETS[configuration]).estimate()
    assert len(chain) == 11
    assert estimate.npu_cycles == pytest.approx(sum(chain), rel=0.05)
    assert [layer.kind for layer in estimate.layers if layer.runs_on != "npu"] == ["SOFTMAX"]
    assert estimate.validation.startswith("calibrated against")
    assert estimate.validation.endswith("of the latency on the host")


def test_depthwise_layers_are_named_as_not_validated():
    model = npu_sim.load(shared("corpus/tflite/kws_ref_model.tflite"))
    sentence = npu_sim.Emulator(model, "nvdla-small").estimate().validation
    assert "not validated for the" in sentence
    assert "of the latency in depthwise layers" in sentence
