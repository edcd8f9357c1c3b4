"""Data sets: the state between samples, accuracy by runtime, and the memory that a batch takes."""

import tracemalloc

import numpy as np
import pytest

import npu_sim
from npu_sim import ops
from npu_sim.formats.datasets import array_dataset, seeded_dataset
from npu_sim.ir import DType, GraphBuilder
from tests.cli.running import cli
from tests.support import MODELS, package, shared


def test_labelled_samples_start_from_a_reset_state_unless_they_are_a_sequence():
    builder = GraphBuilder()
    x, total = builder.input("x", (2,), DType.INT32), builder.state("total", np.zeros(2, int), DType.INT32)
    builder.update_state(total, summed := builder.add(ops.Add(), total, x))
    model = npu_sim.Model(builder.finish([summed]))
    emulator, dataset = (
        npu_sim.Emulator(model),
        array_dataset(model.graph, {"x": [[9, 0], [0, 1], [0, 1], [1, 0]]}),
    )
    assert npu_sim.measure_accuracy(emulator, dataset, [0, 1, 1, 0]) == {"model": 1}
    assert npu_sim.measure_accuracy(emulator, dataset, [0, 1, 1, 0], sequence=True) == {"model": 0.5}
    assert npu_sim.run_dataset(emulator, dataset).tolist() == [0, 0, 0, 0]
    assert npu_sim.run_dataset(emulator, dataset, sequence=False).tolist() == [0, 1, 1, 0]


@pytest.fixture
def lstm(tmp_path, monkeypatch):
    """The model's path, with set.npz labelled by its own answers from a reset state."""
    monkeypatch.chdir(tmp_path)
    model = npu_sim.load(path := shared("corpus/tflite/trained_lstm_int8.tflite"))
    samples = list(seeded_dataset(model.graph, 6))
    answers = np.stack([npu_sim.evaluate(model, sample)[model.outputs[0].name] for sample in samples])
    stacked = np.stack([sample[model.inputs[0].name] for sample in samples])
    np.savez("set.npz", images=stacked, labels=answers.reshape(6, -1).argmax(axis=1))
    return path, answers


def test_run_resets_for_each_labelled_sample(lstm):
    path, answers = lstm
    done = cli("run", path, "--input", "set.npz", "--labels", "set.npz", "--json").json
    assert done["accuracy"]["model"] == done["accuracy"]["tflm"] == 1
    np.testing.assert_array_equal(np.load(done["outputs"][0]["file"]), answers)
    unlabelled = cli("run", path, "--input", "set.npz", "--json")
    carried = np.load(unlabelled.json["outputs"][0]["file"])
    assert "--no-sequence" in unlabelled.err and (carried != answers).any()
    done = cli("run", path, "--input", "set.npz", "--labels", "set.npz", "--sequence", "--json").json
    assert done["accuracy"]["model"] == done["accuracy"]["tflm"] < 1
    np.testing.assert_array_equal(np.load(done["outputs"][0]["file"]), carried)


def test_check_resets_the_oracle_too(lstm):
    package("tflite_micro")
    command = ("check", lstm[0], "--against", "tflm", "--input", "set.npz", "--labels", "set.npz", "--json")
    for options, is_perfect in (((), True), (("--sequence",), False)):
        done = cli(*command, *options)
        accuracy = done.json["accuracy"]
        assert (done.code, accuracy["model"] == 1, accuracy["tflm"]) == (0, is_perfect, accuracy["model"])


def test_a_runtimes_accuracy_does_not_depend_on_the_target():
    model = npu_sim.load(MODELS / "tiny_cnn_int8.tflite")
    dataset = seeded_dataset(model.graph, 12)
    labels = [npu_sim.evaluate(model, sample)[model.outputs[0].name].argmax() for sample in dataset]
    narrow = npu_sim.load_target("reference", {"datapath.accumulator_bits": 12})
    with pytest.warns(npu_sim.HazardWarning):
        damaged = npu_sim.measure_accuracy(npu_sim.Emulator(model, narrow), dataset, labels)
    with_vela = npu_sim.measure_accuracy(npu_sim.Emulator(model, "ethos-u55-128", "vela"), dataset, labels)
    assert damaged.pop("model") < with_vela.pop("model")
    assert damaged == with_vela and damaged["tflm"] == 1


def test_memory_does_not_grow_with_the_samples_of_a_model_with_large_outputs():
    builder = GraphBuilder()
    x = builder.input("x", (1, 16), DType.INT8)
    model = npu_sim.Model(builder.finish([builder.add(ops.Tile((1 << 14, 1)), x)]))
    emulator = npu_sim.Emulator(model)

    def peak(count):
        tracemalloc.start()
        try:
            npu_sim.run_dataset(emulator, seeded_dataset(model.graph, count))
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    few = peak(64)
    assert peak(640) < 1.5 * few
