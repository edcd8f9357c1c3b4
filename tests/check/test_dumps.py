"""Folders of tensors saved on a board."""

import numpy as np
import pytest

import npu_sim
from npu_sim.check.oracles.registry import open_oracle
from npu_sim.formats.datasets import seeded_dataset
from tests.cli.running import cli
from tests.support import package, shared
from tests.vectors.support import CNN, flip


def save(folder, runtime, samples=1):
    """As a script on the board would: every tensor that the runtime shows, and the inputs."""
    model = npu_sim.load(CNN)
    with open_oracle(runtime, model) as oracle:
        for number, sample in enumerate(seeded_dataset(model.graph, samples)):
            place = folder / f"run{number}" if samples > 1 else folder
            place.mkdir(exist_ok=True)
            for name, values in (sample | oracle.run(sample)).items():
                np.save(place / f"{name.replace('/', '_')}.npy", values)


def test_a_runtimes_tensors_match_until_one_is_changed(tmp_path):
    package("tflite_micro")
    save(tmp_path, "tflm", samples=2)
    assert cli("check", CNN, "--against", tmp_path).code == 0
    flip(tmp_path / "run1/depthwise.npy", 17)
    done = cli("check", CNN, "--against", tmp_path)
    assert done.code == 1
    assert "First difference: layer 1 'depthwise'" in done.out
    assert "[0, 0, 1, 1]" in done.out


def test_another_arithmetic_is_named(tmp_path):
    model = npu_sim.load(CNN)
    sample = next(iter(seeded_dataset(model.graph, 1)))
    np.savez(tmp_path / "all.npz", **npu_sim.evaluate_layers(model.with_arithmetic("xnnpack"), sample))
    result = npu_sim.check_dumps(model, tmp_path, sample)
    assert not result.passed
    assert "xnnpack" in [each.name for each in result.first_difference.explanations]


def test_raw_outputs_of_many_samples_with_inputs_from_elsewhere(tmp_path):
    model, board = npu_sim.load(CNN), tmp_path / "board"
    (batch,) = seeded_dataset(model.graph, 3).batches()
    np.savez(tmp_path / "inputs.npz", **batch)
    board.mkdir()
    np.stack([npu_sim.evaluate(model, s)["scores"] for s in seeded_dataset(model.graph, 3)]).tofile(
        board / "output_0.bin"
    )
    (board / "log.txt").write_text("done")
    done = cli("check", CNN, "--against", board, "--input", tmp_path / "inputs.npz")
    assert done.code == 0
    assert "3 samples" in done.out
    assert "log.txt" in done.out
    without = cli("check", CNN, "--against", board)
    assert without.code == 2
    assert "--input" in without.err


def test_a_compiled_model_needs_no_source(tmp_path):
    model = npu_sim.load(shared("corpus/tflite/person_detect_vela.tflite"))
    sample = next(iter(seeded_dataset(model.graph, 1)))
    (output,) = npu_sim.evaluate(model, sample).values()
    np.save(tmp_path / "output.npy", output ^ 1)
    assert not npu_sim.check_dumps(model, tmp_path, sample).passed


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        ({}, "nothing to compare"),
        ({"input": np.zeros((1, 32, 32, 3), np.int8), "other": np.zeros(3)}, "nothing to compare"),
        ({"scores": np.zeros(9, np.int8)}, "must hold int8[1, 10]"),
        ({"pool": np.zeros((1, 16, 4, 4), np.int8)}, "has shape [1, 16, 4, 4]"),
    ],
)
def test_what_cannot_be_compared_is_never_a_verdict(tmp_path, saved, message):
    for name, values in saved.items():
        np.save(tmp_path / f"{name}.npy", values)
    done = cli("check", CNN, "--against", tmp_path)
    assert done.code == 2
    assert message in done.err


def test_saved_tensors_that_were_not_compared_are_named(tmp_path):
    model = npu_sim.load(CNN)
    sample = next(iter(seeded_dataset(model.graph, 1)))
    values = npu_sim.evaluate_layers(model, sample)
    for run in ("run0", "run1"):
        (tmp_path / run).mkdir()
        np.savez(tmp_path / run / "inputs.npz", **sample)
    np.save(tmp_path / "run0/result.npy", values["scores"])
    with pytest.raises(npu_sim.InputError, match=r"such as scores\.npy\. Named after no tensor: result\.npy"):
        npu_sim.check_dumps(model, tmp_path)
    np.save(tmp_path / "run0/scores.npy", values["scores"])
    result = npu_sim.check_dumps(model, tmp_path, compiler="npu-sim")
    assert (result.passed, result.samples) == (True, 1)
    assert any("the subfolders run1" in note for note in result.notes)
    np.save(tmp_path / "run0/stem.npy", values["stem"])
    result = npu_sim.check_dumps(model, tmp_path, target="ethos-u55-128", compiler="vela")
    is_compared = any(row.tensor == "stem" for row in result.layers)
    assert is_compared != any("inner tensors: stem" in note for note in result.notes)
