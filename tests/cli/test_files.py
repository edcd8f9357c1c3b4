"""No command or function writes over a file that it reads, and each refuses a bad output before the work."""

import os
import shutil
import threading
from pathlib import Path

import numpy as np
import onnx
import pytest

import npu_sim
from npu_sim import files
from tests.cli.running import cli
from tests.support import MODELS


@pytest.fixture(autouse=True)
def a_folder_of_inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(MODELS / "tanh_int8.tosa", "m.tosa")
    shutil.copy(MODELS / "tiny_cnn_int8.tflite", "m.tflite")
    npu_sim.load("m.tflite").save("side.tosa")
    split = {"save_as_external_data": True, "location": "weights.json", "size_threshold": 0}
    onnx.save(onnx.load(MODELS / "tiny_cnn_qdq.onnx"), "m.onnx", **split)
    (x,) = npu_sim.load("m.tosa").inputs
    for folder in ("set", "other"):
        Path(folder).mkdir(exist_ok=True)
    np.save("tanh.npy", np.ones(x.shape, x.dtype))
    np.save("set/tanh.npy", np.ones(x.shape, x.dtype))
    np.save("other/tanh.npy", [0])
    Path("base.toml").write_text('extends = "reference"')
    Path("mine.toml").write_text('extends = "base.toml"')
    Path("measured.csv").write_text("model,npu_cycles\nm.tosa,1000")
    Path("soft.html").symlink_to("m.tosa")
    Path("hard.html").hardlink_to("m.tosa")
    Path("here").symlink_to(".")


def contents():
    return {
        Path(root, name): Path(root, name).read_bytes() for root, _, names in os.walk(".") for name in names
    }


def refusal(command, monkeypatch):
    before = contents()
    for work in ("npu_sim.emulator.Emulator.__init__", "npu_sim.quantization.quantize_model"):
        monkeypatch.setattr(work, lambda *given, **named: pytest.fail("the work was begun"))
    done = cli(*command.split())
    assert (done.code, contents()) == (2, before)
    return done.err


@pytest.mark.parametrize(
    "command",
    [
        "estimate m.tosa --html m.tosa",
        "estimate m.tosa --html soft.html",
        "estimate m.tosa --html hard.html",
        "estimate m.tosa --trace here/missing/../m.tosa",
        "estimate side.tosa --trace side.tosa.interface",
        "estimate m.onnx --trace weights.json",
        "estimate m.tosa --target mine.toml --html base.toml",
        "run m.tosa --input tanh.npy",
        "run m.tosa --input x=here/tanh.npy",
        "run m.tosa --input set --output-dir set",
        "run m.tosa --input tanh.npy --labels other/tanh.npy --output-dir other",
        "check m.tosa --input tanh.npy --html tanh.npy",
        "check m.tflite --source m.tosa --html m.tosa",
        "sweep m.tosa m.onnx --csv weights.json",
        "sweep m.tosa measured.csv --csv measured.csv",
        "sweep m.tosa --target mine.toml --html mine.toml",
        "convert m.tosa here/m.tosa",
        "convert m.onnx weights.json",
        "quantize m.onnx weights.json",
        "calibrate measured.csv -o measured.csv",
        "calibrate measured.csv -o m.tosa",
        "calibrate measured.csv --target mine.toml -o mine.toml",
    ],
)
def test_an_output_that_is_an_input_is_refused(command, monkeypatch):
    assert "would overwrite the input" in refusal(command, monkeypatch)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("estimate m.tosa --html out --trace here/out", "two outputs would go to one file"),
        ("sweep m.tosa --csv out --html ./out", "two outputs would go to one file"),
        ("sweep m.tosa --csv set", "it is a folder"),
        ("sweep m.tosa --csv measured.csv/table.csv", "Not a directory"),
        (f"sweep m.tosa --html {'x' * 300}", "too long"),
        ("run m.tosa --output-dir measured.csv", "Not a directory"),
        ("check m.tflite --html set", "it is a folder"),
        ("quantize m.onnx measured.csv/small.tosa", "Not a directory"),
        ("calibrate measured.csv -o set", "it is a folder"),
    ],
)
def test_an_output_that_cannot_be_written_is_refused(command, message, monkeypatch):
    assert message in refusal(command, monkeypatch)


def test_vectors_do_not_replace_the_folder_that_holds_their_input():
    assert cli("vectors", "m.tosa", "--output-dir", "v").code == 0
    before = contents()
    done = cli("vectors", "m.tosa", "--output-dir", "v", "--input", next(Path("v").rglob("x.npy")))
    assert (done.code, "would overwrite the input" in done.err, contents()) == (2, True, before)


def test_functions_refuse_too():
    model, before = npu_sim.load("m.tosa"), contents()
    dataset = npu_sim.open_dataset(model.graph, ["set"]).first(1)
    for call in (
        lambda: npu_sim.run_dataset(npu_sim.Emulator(model), dataset, "here/set"),
        lambda: npu_sim.load("m.onnx").save("weights.json"),
        lambda: npu_sim.calibrate("measured.csv").save("measured.csv"),
    ):
        with pytest.raises(npu_sim.OutputError, match="would overwrite the input"):
            call()
    assert contents() == before


def test_a_folder_that_is_read_protects_the_files_in_it():
    with pytest.raises(npu_sim.OutputError, match="would overwrite the input set"):
        files.reserve_outputs(["set/tanh.npy"], [Path("set")])


def test_an_earlier_output_is_replaced_through_its_link_and_a_pipe_stays_a_pipe():
    Path("link.json").symlink_to("measured.csv")
    assert cli("estimate", "m.tosa", "--trace", "link.json").code == 0
    assert Path("link.json").is_symlink()
    os.mkfifo("pipe")
    received = []
    reader = threading.Thread(target=lambda: received.append(Path("pipe").read_text()), daemon=True)
    reader.start()
    assert cli("estimate", "m.tosa", "--trace", "pipe").code == 0
    reader.join(30)
    assert Path("pipe").is_fifo() and received == [Path("measured.csv").read_text()]
