import numpy as np
import pytest

import npu_sim
from tests.cli.running import cli
from tests.support import MODELS

PROJECTION, NARROW = MODELS / "projection.mlmodelc", ("--shape", "x=1,1024,1,4")


def frames(path, seed):
    np.save(path, np.random.default_rng(seed).standard_normal((3, 1, 1024, 1, 4)))
    return path


def test_it_writes_tosa_with_its_scales_and_reports_each_layer(tmp_path):
    files = ("--input", frames(tmp_path / "a.npy", 0), "--test-input", frames(tmp_path / "b.npy", 1))
    done = cli(
        "quantize", PROJECTION, "-o", tmp_path / "q.tosa", "--scheme", "int16x8", *NARROW, *files, "--json"
    )
    assert (done.code, done.err) == (0, "")
    report, (x,) = done.json, npu_sim.load(tmp_path / "q.tosa").inputs
    assert (x.dtype, x.scale) == (np.int16, report["inputs"][0]["scale"])
    assert (report["calibration_samples"], report["measured_on"]) == (3, "the test samples")
    assert [layer["codes"] for layer in report["layers"]] == [None, None, None, 19, None, None]


def test_without_samples_it_says_that_they_are_seeded(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    done = cli("quantize", PROJECTION, *NARROW, "--samples", 2, "--percentile", 99.9)
    assert done.code == 0 and "seeded random samples" in done.err and "rounds to 19 codes" in done.out
    assert npu_sim.load("projection_int8.tosa").outputs[0].dtype == np.int8


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((PROJECTION, "q.onnx"), "must end in .tosa or .json"),
        ((PROJECTION, "--shape", "x=1,1024,1,5"), "the allowed shapes are"),
        ((PROJECTION, "--input", "none.npy"), "none.npy"),
        ((MODELS / "tanh_int8.tosa",), "integer model already"),
    ],
)
def test_bad_input_exits_2_and_writes_nothing(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    done = cli("quantize", *arguments)
    assert done.code == 2 and message in done.err and not list(tmp_path.iterdir())
