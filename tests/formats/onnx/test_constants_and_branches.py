"""`If` on data, fixed inputs, and folding of operators that have no lowering."""

import numpy as np
import onnx
import onnx.parser
import pytest

import npu_sim
from npu_sim.check.oracles.onnx_runtime import open_session
from tests.cli.running import cli
from tests.formats.onnx.models import Net
from tests.support import MODELS

NESTED = """
g (float[1,2,4,4] x, int64 sr) => (float[1,2,4,4] y, float[1,2,4,4] z)
<int64 k = {16000}, float[2,2,1,1] w = {1, -2, 3, 4}, float zero = {0}> {
    h = Abs(x)
    c = Equal(sr, k)
    y, z = If(c) <
        then_branch = a () => (float[1,2,4,4] p, float[1,2,4,4] q) { p = Conv(x, w)  q = Identity(h) },
        else_branch = b () => (float[1,2,4,4] r, float[1,2,4,4] s) {
            total = ReduceSum<keepdims = 0>(x)
            positive = Greater(total, zero)
            r = If(positive) <
                then_branch = c () => (float[1,2,4,4] t) { t = Add(x, h) },
                else_branch = d () => (float[1,2,4,4] u) { u = Neg(x) }>
            s = Conv(r, w)
        }>
}"""
UNEQUAL = """
g (float[4] x, int64[1] n) => (float[?] y) <int64[1] k = {2}, int64[1] zero = {0}> {
    c = Equal(n, k)
    y = If(c) <
        then_branch = a () => (float[?] p) { p = Slice(x, zero, n) },
        else_branch = b () => (float[?] q) { q = Neg(x) }>
}"""


def saved(folder, text):
    onnx.save(onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]>{text}'), folder / "m.onnx")
    return folder / "m.onnx"


def test_each_side_of_nested_branches_on_data_equals_onnxruntime(tmp_path):
    model = npu_sim.load(path := saved(tmp_path, NESTED))
    session, emulator = open_session(onnx.load(path)), npu_sim.Emulator(model, "reference-fp16")
    x = np.random.default_rng(0).integers(-5, 9, (1, 2, 4, 4)).astype(np.float32)
    for feeds in ({"x": v, "sr": np.array(sr)} for v in (x, -x) for sr in (16000, 8000)):
        for found in (npu_sim.evaluate(model, feeds), emulator.run(feeds)):
            np.testing.assert_array_equal(list(found.values()), session.run(None, feeds))
    assert emulator.estimate().latency_ms > 0


def test_a_fixed_input_decides_branches_and_shapes(tmp_path):
    path, x = saved(tmp_path, UNEQUAL), np.float32([1, 2, 3, 4])
    with pytest.raises(npu_sim.UnsupportedError, match="--fix NAME=VALUE"):
        npu_sim.load(path)
    for value, expected in ((2, [1, 2]), ([3], -x)):
        model = npu_sim.load(path, fixed={"n": value}).with_arithmetic("onnxruntime")
        assert [each.name for each in model.inputs] == ["x"]
        np.testing.assert_array_equal(npu_sim.evaluate(model, {"x": x})["y"], expected)
    np.save(tmp_path / "n.npy", np.array([2]))
    for value in ("2", "[2]", tmp_path / "n.npy"):
        assert cli("check", path, "--fix", f"n={value}", "--samples", 1).code == 0


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("m=2", "no input 'm'"),
        ("n=2.5", "whole"),
        ("n=1,2", "shape"),
        ("n=two", "needs a number"),
        ("n=", "needs"),
    ],
)
def test_a_wrong_fixed_value_is_refused(tmp_path, text, words):
    done = cli("inspect", saved(tmp_path, UNEQUAL), "--fix", text)
    assert done.code == 2 and words in done.err


def test_an_input_of_another_format_can_be_fixed():
    whole = npu_sim.load(MODELS / "add_int16.tosa")
    first, second = whole.inputs
    values = np.random.default_rng(0).integers(-999, 999, first.shape)
    model = npu_sim.load(whole.path, fixed={second.name: 7})
    expected = npu_sim.evaluate(whole, {first.name: values, second.name: np.full(second.shape, 7)})
    for target in ("reference", "ethos-u55-128"):
        np.testing.assert_equal(npu_sim.Emulator(model, target).run({first.name: values}), expected)


CONSTANTS = {
    "cubic": lambda net: net.Resize(net.normal(1, 3, 7, 9), None, None, [1, 3, 4, 12], mode="cubic"),
    "top_k": lambda net: net.TopK(net.normal(3, 9), [4], outputs=2)[0],
    "non_zero": lambda net: net.Cast(net.NonZero(net.normal(4, 5) > 0), to=onnx.TensorProto.FLOAT),
    "chain": lambda net: net.Abs(net.Atan(net.Det(net.normal(4, 3, 3)))),
    "window": lambda net: net.HannWindow(np.int64(16)),
}


@pytest.mark.parametrize("case", CONSTANTS)
def test_an_operator_of_constants_is_folded(tmp_path, case):
    net = Net(opset=17)
    y = net.Add(net.x(1), CONSTANTS[case](net))
    model = npu_sim.load(path := net.save(tmp_path, y))
    assert {layer.kind for layer in model.graph.layers} == {"Add"}
    (expected,) = open_session(onnx.load(path)).run(None, net.feeds)
    np.testing.assert_allclose(npu_sim.evaluate(model, net.feeds)[y], expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("seed", range(24))
def test_filtered_resizing_equals_onnxruntime(tmp_path, seed):
    net = Net(opset=18, seed=seed)
    mode, antialias = [("cubic", 0), ("cubic", 1), ("linear", 1)][seed % 3]
    shape, sizes = ([1, 2, *map(int, net.rng.integers(3, 20, 2))] for _ in range(2))
    ways = ["half_pixel", "pytorch_half_pixel", *["asymmetric", "align_corners"] * (not antialias)]
    y = net.Resize(
        net.x(*shape) if seed % 2 else net.normal(*shape),
        *(None, None, sizes),
        mode=mode,
        antialias=antialias,
        exclude_outside=int(mode == "cubic" and net.rng.integers(2)),
        cubic_coeff_a=float(net.rng.choice([-0.5, -0.75])),
        coordinate_transformation_mode=str(net.rng.choice(ways)),
    )
    (expected,) = open_session(onnx.load(path := net.save(tmp_path, y))).run(None, net.feeds)
    np.testing.assert_allclose(
        npu_sim.evaluate(npu_sim.load(path), net.feeds)[y], expected, rtol=0, atol=2e-5
    )


def test_a_position_embedding_of_real_size_is_folded(tmp_path):
    net = Net(opset=17)
    y = net.Add(net.x(1), net.Resize(net.normal(1, 384, 37, 37), None, None, [1, 384, 16, 16], mode="cubic"))
    assert [layer.kind for layer in npu_sim.load(net.save(tmp_path, y)).graph.layers] == ["Add"]


@pytest.mark.parametrize(
    ("make", "error"),
    [
        (lambda net: net.RandomNormal(shape=[2]), npu_sim.UnsupportedError),
        (lambda net: net.Atan(net.x(2)), npu_sim.UnsupportedError),
        (lambda net: net.Det(net.normal(2, 3)), npu_sim.UnsupportedError),
        (lambda net: net.HannWindow(np.int64(1 << 31)), npu_sim.LimitError),
    ],
)
def test_what_is_random_variable_wrong_or_huge_is_not_folded(tmp_path, make, error):
    net = Net(opset=17)
    with pytest.raises(error):
        npu_sim.load(net.save(tmp_path, make(net)))
