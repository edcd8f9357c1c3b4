import numpy as np
import pytest

import npu_sim
from tests.cli.running import cli
from tests.quantizer.transformers import samples_for, transformer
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


def loud_transformer(folder):
    model = transformer("vit", blocks=1)
    model.save(folder / "vit.tosa")
    np.savez(folder / "samples.npz", **samples_for(model, 4, 0))
    return "quantize", folder / "vit.tosa", folder / "q.tosa", "--input", folder / "samples.npz"


def test_below_the_floor_it_exits_1_and_names_the_layers(tmp_path):
    command = loud_transformer(tmp_path)
    done = cli(*command, "--scheme", "int8", "--json")
    assert (done.code, done.json["passed"], done.json["min_sqnr_db"]) == (1, False, 20)
    assert "below the floor of 20 dB" in done.err and "--scheme auto" in done.err
    assert done.json["losing_layers"] and all(f"'{name}'" in done.err for name in done.json["losing_layers"])
    assert npu_sim.load(tmp_path / "q.tosa").inputs[0].dtype == np.int8
    assert cli(*command, "--scheme", "int8", "--min-sqnr-db", 0).code == 0


def test_the_default_keeps_the_signal(tmp_path):
    done = cli(*loud_transformer(tmp_path), "--target", "reference", "--json")
    assert (done.code, done.err) == (0, "")
    assert (done.json["scheme"], done.json["target"], done.json["losing_layers"]) == ("auto", "reference", [])


def test_what_the_target_cannot_run_is_not_written(tmp_path):
    done = cli(*loud_transformer(tmp_path), "--target", "nvdla-small", "--weights", "int4")
    assert done.code == 2 and "cannot run all of" in done.err and not (tmp_path / "q.tosa").exists()
