"""Data sets: the state between samples, accuracy by runtime, and the memory that a batch takes."""

import tracemalloc

import numpy as np
import pytest

import npu_sim
from npu_sim.formats.datasets import array_dataset, seeded_dataset
from npu_sim.ir import DType, GraphBuilder, ops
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


@pytest.fixture(
    params=[
        "faults/streaming.tflite",
        pytest.param("corpus/tflite/trained_lstm_int8.tflite", marks=pytest.mark.long),
    ]
)
def stateful(request, tmp_path, monkeypatch):
    """A model's path, its answers from a reset state and as a sequence, and the accuracy of the latter.

    set.npz holds the samples, labelled with the former.
    """
    monkeypatch.chdir(tmp_path)
    model = npu_sim.load(path := shared(request.param))
    samples = list(seeded_dataset(model.graph, 8))
    fresh, carried = (
        np.stack([npu_sim.evaluate(model, sample, state=state)[model.outputs[0].name] for sample in samples])
        for state in (None, {})
    )
    labels, classes = (answers.reshape(8, -1).argmax(axis=1) for answers in (fresh, carried))
    np.savez("set.npz", images=np.stack([sample[model.inputs[0].name] for sample in samples]), labels=labels)
    assert (labels != classes).any()
    return path, fresh, carried, np.mean(labels == classes)


def test_run_resets_for_each_labelled_sample(stateful):
    path, fresh, carried, share = stateful
    for options, answers, accuracy in (
        ("--labels set.npz", fresh, 1),
        ("--labels set.npz --sequence", carried, share),
        ("", carried, None),
        ("--no-sequence", fresh, None),
    ):
        done = cli("run", path, "--input", "set.npz", *options.split(), "--json").json
        assert done["accuracy"].get("model") == done["accuracy"].get("tflm") == accuracy
        np.testing.assert_array_equal(np.load(done["outputs"][0]["file"]), answers)


def test_check_resets_the_oracle_too(stateful):
    package("tflite_micro")
    path, *_, share = stateful
    command = ("check", path, "--against", "tflm", "--input", "set.npz", "--labels", "set.npz", "--json")
    for options, expected in (((), 1), (("--sequence",), share)):
        done = cli(*command, *options)
        assert (done.code, done.json["accuracy"]["model"], done.json["accuracy"]["tflm"]) == (
            0,
            expected,
            expected,
        )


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


def test_run_lists_the_layer_that_vela_miscompiled(tmp_path):
    model = shared("faults/mirror_pad.tflite")
    done = cli("run", model, "--target", "ethos-u55-128", "--output-dir", tmp_path, "--json")
    assert (len(done.json["departures"]), "miscompiled" in done.err) == (1, True)


@pytest.mark.parametrize("command", ["run", "check"])
def test_labels_for_seeded_samples_are_refused(command):
    done = cli(command, MODELS / "fully_connected.tosa", "--labels", "labels.csv")
    assert (done.code, "--labels needs --input" in done.err) == (2, True)
