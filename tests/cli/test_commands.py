import json
import subprocess
import sys

import numpy as np
import pytest

import npu_sim
from npu_sim.ir import DType, GraphBuilder, ops
from tests.cli.running import cli
from tests.graphs import inputs_for
from tests.support import MODELS

NETWORK = MODELS / "ds_cnn.tosa"
TFLITE = MODELS / "tiny_cnn_int8.tflite"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_run_writes_the_outputs_and_prints_cycles_and_memory():
    model = npu_sim.load(NETWORK)
    np.save("x.npy", inputs_for(model)["x"])
    done = cli("run", NETWORK, "--input", "x=x.npy", "--output-dir", "out", "--target", "ethos-u55-128")
    estimate = npu_sim.Emulator(model, "ethos-u55-128").estimate()
    assert (done.code, done.err) == (0, "")
    assert f"{estimate.npu_cycles:,} NPU cycles" in done.out
    assert f"{estimate.sram_bytes:,} bytes" in done.out
    np.testing.assert_array_equal(
        np.load("out/logits.npy"), npu_sim.evaluate(model, inputs_for(model))["logits"]
    )


def test_run_without_input_says_that_it_is_seeded():
    first, again, other = (cli("run", NETWORK, "--json", "--seed", seed) for seed in (1, 1, 2))
    assert "seeded random input (seed 1)" in first.err
    assert first.json["outputs"] == again.json["outputs"] != other.json["outputs"]


def test_run_streams_a_data_set_and_reports_accuracy_for_each_arithmetic():
    model = npu_sim.load(TFLITE)
    (given,), (output,) = model.inputs, model.outputs
    samples = np.stack([inputs_for(model, seed)[given.name] for seed in range(8)])
    expected = np.stack([npu_sim.evaluate(model, {given.name: sample})[output.name] for sample in samples])
    labels = expected.reshape(8, -1).argmax(1)
    labels[:2] = (labels[:2] + 1) % expected[0].size
    np.savez("set.npz", images=samples, labels=labels)
    done = cli("run", TFLITE, "--input", "set.npz", "--labels", "set.npz", "--json").json
    np.testing.assert_array_equal(np.load(done["outputs"][0]["file"]), expected, strict=True)
    assert done["accuracy"]["tflm"] == done["accuracy"]["model"] == 0.75
    assert set(done["accuracy"]) == {"model", *model.arithmetics}


def test_a_label_beyond_the_last_class_is_refused():
    np.savez("set.npz", x=np.zeros((2, 1, 64), np.int8), labels=[3, 16])
    done = cli("run", MODELS / "fully_connected.tosa", "--input", "set.npz", "--labels", "set.npz")
    assert (done.code, "a label is 16, but the model's classes run from 0 to 15" in done.err) == (2, True)


def test_overflows_are_counted_over_every_batch_of_a_data_set():
    counts = []
    for samples in (1, 1500):
        np.save("set.npy", np.full((samples, 1, 64), 100, np.int8))
        narrow = ("--set", "datapath.accumulator_bits=12", "--json")
        counts += [
            cli("run", MODELS / "fully_connected.tosa", "--input", "set.npy", *narrow).json["hazards"][0][
                "count"
            ]
        ]
    assert counts[1] == 1500 * counts[0]


def test_a_data_set_that_goes_wrong_half_way_leaves_no_file(tmp_path):
    samples = np.zeros((3000, 1, 64), np.int16)
    samples[-1] = 999
    np.save("set.npy", samples)
    done = cli("run", MODELS / "fully_connected.tosa", "--input", "set.npy", "--output-dir", "out")
    assert (done.code, list((tmp_path / "out").iterdir())) == (2, [])
    assert "holds 999" in done.err


def test_estimate_gives_each_layer_and_holds_a_budget():
    text, document = cli("estimate", NETWORK).out, cli("estimate", NETWORK, "--json").json
    assert all(
        heading in text for heading in ("Cycles", "MAC use", "Bytes moved", "SRAM", "Bound by", "pointwise3")
    )
    assert sum(layer["cycles"] for layer in document["layers"]) == document["npu_cycles"]
    assert [layer["index"] for layer in document["layers"]] == sorted(
        layer["index"] for layer in document["layers"]
    )
    assert cli("estimate", NETWORK, "--max-latency-ms", document["latency_ms"] * 1.01).code == 0
    late = cli("estimate", NETWORK, "--max-latency-ms", document["latency_ms"] * 0.99)
    assert (late.code, "Over budget" in late.err) == (1, True)


def test_several_targets_stand_side_by_side():
    arguments = ("estimate", NETWORK, "--target", "ethos-u55-32", "--target", "ethos-u55-256")
    small, large = cli(*arguments, "--json").json["estimates"]
    assert small["npu_cycles"] > large["npu_cycles"]
    assert any(
        f"{small['npu_cycles']:,}" in line and f"{large['npu_cycles']:,}" in line
        for line in cli(*arguments).out.splitlines()
    )


def test_a_model_that_does_not_fit_exits_1_with_its_need_and_the_tensors_at_the_peak():
    arguments = ("estimate", NETWORK, "--target", "ethos-u55-128", "--json", "--set")
    done = cli(*arguments, "memory.sram.size_bytes=4096")
    needed = done.json["needed_bytes"]
    assert done.code == 1
    assert f"needs {needed:,} bytes of SRAM" in done.err
    assert all(f"'{name}' ({size:,})" in done.err for name, size in done.json["tensors"].items())
    assert 4096 < sum(done.json["tensors"].values()) <= needed
    assert cli(*arguments, f"memory.sram.size_bytes={needed}").code == 0


def test_bad_input_exits_2_and_names_the_cause(tmp_path):
    (tmp_path / "cut.tosa").write_bytes(NETWORK.read_bytes()[:900])
    npu_sim.load(MODELS / "tanh_int8.tosa").save("tanh.json")
    (tmp_path / "odd.json").write_text(
        (tmp_path / "tanh.json").read_text().replace('"TABLE"', '"FROBNICATE"')
    )
    np.save("wrong.npy", np.zeros((1, 47, 48, 3), np.int8))
    (tmp_path / "mine.toml").write_text('extends = "reference"\n[memory.sram]\nsize_byte = 4096\n')
    causes = {
        ("run", "cut.tosa"): "truncated",
        ("run", "odd.json"): "FROBNICATE",
        ("run", "absent.tflite"): "no such file",
        (
            "run",
            NETWORK,
            "--input",
            "wrong.npy",
        ): "must have shape [1, 48, 48, 3], but wrong.npy has [1, 47, 48, 3]",
        (
            "run",
            NETWORK,
            "--target",
            "mine.toml",
        ): "'memory.sram.size_byte'; did you mean 'memory.sram.size_bytes'",
        ("run", NETWORK, "--set", "memory.sram"): "--set needs NAME=VALUE",
        ("run", NETWORK, "--shape", "x=1,2"): "fixed shape [1, 48, 48, 3]",
        ("estimate", NETWORK, "--target", "ethos-u55"): "no target named",
        ("check", NETWORK, "--against", "guess"): "the oracles are",
        ("convert", NETWORK, "out.pb"): "must end in",
    }
    for arguments, cause in causes.items():
        done = cli(*arguments)
        assert (done.code, cause in done.err) == (2, True), done.err


def test_an_overflow_is_reported_with_its_layer():
    done = cli("run", MODELS / "conv3d_int48.tosa", "--set", "datapath.accumulator_bits=32", "--json")
    assert done.code == 0
    assert "'conv3d' (CONV3D): the 32-bit accumulator overflowed and wrapped" in done.err
    assert done.json["hazards"][0]["layer"]["name"] == "conv3d"


def test_a_name_can_steer_neither_the_terminal_nor_a_path(tmp_path):
    builder, name = GraphBuilder(), "../[bold]\x1b[2J"
    y = builder.add(ops.Clamp(0, 1), builder.input("x", (2,), DType.INT8), name=name)
    npu_sim.Model(builder.finish([y])).save("odd.tosa")
    for command in (("run", "--output-dir", "out"), ("estimate",), ("inspect", "--graph", "--program")):
        done = cli(*command, "odd.tosa")
        assert "../[bold]\\x1b[2J" in done.out
        assert "\x1b" not in done.out
    assert [path.parent for path in tmp_path.rglob("*.npy")] == [tmp_path / "out"]


def test_inspect_convert_and_targets():
    assert cli("convert", TFLITE, "copy.tosa").code == 0
    original, copy = (cli("inspect", path, "--json").json for path in (TFLITE, "copy.tosa"))
    assert (copy["inputs"], copy["outputs"]) == (original["inputs"], original["outputs"])
    assert {"reference", "ethos-u55-32"} <= {
        target["name"] for target in cli("targets", "--json").json["targets"]
    }
    assert (
        "memory.sram.size_bytes = 4096"
        in cli("targets", "reference", "--set", "memory.sram.size_bytes=4KiB").out
    )


def test_help_imports_nothing_slow():
    script = "import json, sys, npu_sim.cli.app; print(json.dumps(list(sys.modules)))"
    loaded = json.loads(
        subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout
    )
    assert not {"numpy", "numba", "pydantic", "onnx"} & set(loaded)
