"""Models that cannot be run are still inspected, and estimated if only a custom operator is in the way."""

import numpy as np
import onnx
import onnx.parser
import pytest

import npu_sim
from tests.cli.running import cli
from tests.formats.tflite.cases import Draw
from tests.formats.tflite.support import saved


def two_layers(folder, between="MyKernel", stated=(1, 16)):
    draw = Draw(1, "int8")
    x = draw.source((1, 32), meaning := draw.meaning())
    weights, bias, meaning = draw.weights((16, 32), 0, meaning)
    hidden = draw.tensor((1, 16), "int8", *meaning)
    draw.operator("FULLY_CONNECTED", [x, weights, bias], [hidden], "FullyConnected")
    if between:
        made = [draw.tensor(stated, "int8", *meaning), draw.output((3,), "float32")]
        draw.operator(between, [hidden], made)
        hidden = made[0]
    weights, bias, meaning = draw.weights((4, 16), 0, meaning)
    draw.operator(
        "FULLY_CONNECTED", [hidden, weights, bias], [draw.result((1, 4), meaning)], "FullyConnected"
    )
    return saved(draw, folder)


@pytest.mark.parametrize("target", ["reference", "ethos-u55-128", "nvdla-small"])
def test_the_rest_is_timed_and_no_budget_passes(tmp_path, target):
    plain = cli("estimate", two_layers(tmp_path, None), "--target", target, "--max-latency-ms", 1e6, "--json")
    done = cli("estimate", path := two_layers(tmp_path), "--target", target, "--json")
    assert (plain.code, done.code) == (0, 0), done.err
    assert done.json["macs"] == plain.json["macs"] > 0 and done.json["npu_cycles"] > 0
    assert done.json["untimed_layers"] == ["layer 1 't4' (MyKernel)"]
    late = cli("estimate", path, "--target", target, "--max-latency-ms", 1e6)
    assert late.code == 1 and "MyKernel" in late.err and "lower bound" in late.out
    swept = cli("sweep", path, "--target", target, "--max-latency-ms", 1e6, "--workers", 1)
    assert swept.code == 1


def test_nothing_computes_a_result_of_such_a_model(tmp_path):
    path = two_layers(tmp_path)
    for command, *more in (
        ("run",),
        ("check",),
        ("convert", tmp_path / "m.tosa"),
        ("compile", "--target", "ethos-u55-128", "-o", tmp_path / "m.cc"),
    ):
        done = cli(command, path, *more)
        assert done.code == 2 and "MyKernel" in done.err, command
    with pytest.raises(npu_sim.UnsupportedError, match="MyKernel"):
        npu_sim.evaluate(npu_sim.load(path), {"t0": np.zeros((1, 32), np.int8)})


@pytest.mark.parametrize(
    ("kind", "stated"), [("MyKernel", (1, 16)), ("MyKernel", ()), ("SKIP_GRAM", (1, 16))]
)
def test_inspect_lists_every_layer(tmp_path, kind, stated):
    path = two_layers(tmp_path, kind, stated)
    facts = cli("inspect", path, "--json").json
    assert [row["kind"] for row in facts["layers"]] == ["FULLY_CONNECTED", kind, "FULLY_CONNECTED"]
    assert facts["inputs"][0]["shape"] == [1, 32] and kind in facts["cannot_run"]
    assert "It cannot be run" in cli("inspect", path).out


@pytest.mark.parametrize(
    ("shape", "node", "code"), [("1,8", "my.Kernel", 1), ("1,8", "Atan", 2), ("1,w", "Abs", 2)]
)
def test_onnx_is_inspected_and_its_custom_operators_are_estimated(tmp_path, shape, node, code):
    text = f"""<ir_version: 8, opset_import: ["" : 17, "my" : 1]>
        g (float[{shape}] x) => (float[{shape}] y) <float[{shape}] h> {{ h = {node}(x)  y = Relu(h) }}"""
    onnx.save(onnx.parser.parse_model(text), path := tmp_path / "m.onnx")
    facts = cli("inspect", path, "--json").json
    assert [row["kind"] for row in facts["layers"]] == [node, "Relu"] and facts["cannot_run"]
    assert cli("estimate", path, "--max-latency-ms", 1e6).code == code
