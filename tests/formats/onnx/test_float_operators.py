"""Each operator on seeded inputs, against onnxruntime."""

import re

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from npu_sim.check.oracles.onnx_runtime import OnnxRuntime
from npu_sim.formats.onnx.reader import LOWERINGS
from npu_sim.model import evaluate_layers, load
from tests.formats.onnx.models import Net
from tests.support import ROOT

IMAGE = (2, 4, 7, 6)
END = 2**63 - 1


def positive(n, *shape):
    return n.input(np.abs(n.normal(*shape)) + 0.1)


def whole(n, dtype=np.int64, low=-9):
    return n.input(n.rng.integers(low, 10, (3, 5)).astype(dtype))


def flags(n):
    return n.input(n.normal(3, 5) > 0)


def branch(kind):
    nodes = [helper.make_node(kind, ["x0"], [kind])]
    return helper.make_graph(nodes, kind, [], [helper.make_tensor_value_info(kind, TensorProto.FLOAT, None)])


def recurrent(n, kind, gates, directions=1, extra=0, **attributes):
    weights = [n.normal(directions, gates * 3, size, deviation=0.5) for size in (4, 3)]
    states = [n.x(directions, 2, 3) for _ in range(1 + (kind == "LSTM"))]
    inputs = [n.x(5, 2, 4), *weights, n.normal(directions, gates * 6), None, *states]
    inputs += [n.normal(directions, 9)] * extra
    return getattr(n, kind)(*inputs, outputs=1 + len(states), hidden_size=3, **attributes)


def unary(kind, source=Net.x, **attributes):
    return lambda n: getattr(n, kind)(source(n, *IMAGE), **attributes)


def binary(kind, **attributes):
    return lambda n: getattr(n, kind)(n.x(3, 1, 5), n.x(4, 1), **attributes)


def pair(kind, source, **attributes):
    return lambda n: getattr(n, kind)(source(n), source(n), **attributes)


def reduction(kind):
    return lambda n: [
        getattr(n, kind)(positive(n, *IMAGE), [1, -1], keepdims=0),
        getattr(n, kind)(positive(n, 2, 3)),
    ]


PLAIN = "Abs Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu"
PLAIN += " Mish Neg QuickGelu Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Tan Tanh Size"
PLAIN += " ThresholdedRelu Softmax LogSoftmax Flatten Transpose GlobalAveragePool GlobalMaxPool Dropout Shape"
BINARY = "Add Sub Mul Div Max Min Sum Mean Equal Greater GreaterOrEqual Less LessOrEqual"
CASES = {
    21: [
        *map(unary, PLAIN.split()),
        *map(binary, BINARY.split()),
        *(unary(kind, positive) for kind in ("Log", "Sqrt", "Reciprocal")),
        *(reduction(kind) for kind in LOWERINGS if kind.startswith("Reduce")),
        *(pair(kind, flags) for kind in ("And", "Or", "Xor", "Equal")),
        *(pair(kind, whole) for kind in ("Add", "Mul", "Max", "Less")),
        *(unary(kind, axis=2, keepdims=0, select_last_index=1) for kind in ("ArgMax", "ArgMin")),
        *(unary("DepthToSpace", blocksize=2, mode=mode) for mode in ("DCR", "CRD")),
        *(unary("LpNormalization", axis=1, p=p) for p in (1, 2)),
        *(unary("Cast", to=to) for to in (TensorProto.INT32, TensorProto.BOOL, TensorProto.FLOAT16)),
        *(pair(f"Bitwise{kind}", lambda n: whole(n, np.uint8)) for kind in ("And", "Or", "Xor")),
        lambda n: n.BitwiseNot(whole(n, np.int32)),
        lambda n: n.IsInf(n.input(np.float32([-np.inf, 1, np.nan, np.inf])), detect_negative=0),
        lambda n: n.Concat(*n.Split(n.x(2, 3), [3, 0], axis=1, outputs=2)[::-1], axis=1),
        unary("Gelu", approximate="tanh"),
        unary("Celu", alpha=0.3),
        unary("Softmax", axis=1),
        unary("LRN", size=3, alpha=0.2),
        unary("Split", axis=2, num_outputs=3, outputs=3),
        unary("DynamicQuantizeLinear", outputs=3),
        binary("Mod", fmod=1),
        lambda n: n.Not(flags(n)),
        lambda n: n.ArgMin(whole(n, np.int32), axis=1),
        lambda n: n.Mod(whole(n), [4, -4, 3, -3, 1]),
        lambda n: n.Div(whole(n), [4, -4, 3, -3, 1]),
        lambda n: n.Clip(whole(n, np.uint8, 0), np.uint8(2), np.uint8(7)),
        lambda n: n.Cast(n.Transpose(n.input(n.codes(np.uint8, 3, 4))), to=TensorProto.FLOAT),
        lambda n: n.CastLike(whole(n), n.x(1)),
        lambda n: [n.Pow(n.x(3, 4), 2.0), n.Pow(positive(n, 3, 4), n.x(4))],
        lambda n: [n.Clip(n.x(3, 4), None, 0.5), n.Clip(n.x(3, 4), n.x(), 0.9)],
        lambda n: n.PRelu(n.x(*IMAGE), n.normal(4, 1, 1)),
        lambda n: n.Where(flags(n), n.x(5), 0.5),
        lambda n: [n.Reshape(n.x(*IMAGE), [0, -1, 3]), n.Squeeze(n.x(1, 3, 1)), n.Unsqueeze(n.x(3), [0, -1])],
        lambda n: [n.Expand(n.x(3, 1), [2, 1, 4]), n.Tile(n.x(2, 3), [2, 3])],
        lambda n: n.SpaceToDepth(n.x(2, 3, 4, 6), blocksize=2),
        lambda n: n.Concat(n.x(2, 3), n.normal(2, 0), n.normal(2, 1), axis=-1),
        lambda n: n.Split(n.x(*IMAGE), [1, 3], axis=1, outputs=2),
        lambda n: n.Slice(n.x(*IMAGE), [1, -1, -99], [END, -END, 5], [1, 2, 3], [1, -2, 3]),
        lambda n: n.Pad(n.x(*IMAGE), [0, 1, -2, 0, 1, 0, 3, -1], 1.5),
        *(
            lambda n, mode=mode: n.Pad(n.x(*IMAGE), [2, 0, 1, 3], None, [2, -1], mode=mode)
            for mode in ("reflect", "edge", "wrap")
        ),
        lambda n: [n.Gather(n.x(*IMAGE), [[3, -1], [0, 2]], axis=2), n.Gather(n.x(*IMAGE), -1, axis=1)],
        lambda n: n.Gather(n.normal(10, 4), whole(n)),
        lambda n: n.GatherElements(n.x(10, 6), whole(n)),
        lambda n: n.GatherND(n.x(*IMAGE), [[0, -1], [1, 2]]),
        lambda n: n.ScatterND(n.x(3, 4, 5), [[0, -1], [2, 1]], n.x(2, 5)),
        lambda n: [n.Trilu(n.x(2, 4, 5)), n.Trilu(n.x(4, 5), -1, upper=0)],
        lambda n: n.OneHot(whole(n), 10, [-1.0, 2.0], axis=1),
        lambda n: [n.CumSum(n.x(3, 7), 1), n.CumSum(n.x(5, 2), 0, exclusive=1, reverse=1)],
        lambda n: n.Add(n.x(4), n.Range(1.0, 8.0, 2.0)),
        lambda n: n.Add(n.x(2), n.Constant(value_floats=[1.0, 2.0])),
        lambda n: n.ConstantOfShape(n.Shape(n.x(2, 3)), value=numpy_helper.from_array(np.array([7]))),
        lambda n: n.Reshape(
            x := n.x(*IMAGE),
            n.Concat(n.ReduceProd(n.Shape(x, end=2)), n.Neg(n.Unsqueeze(n.Size(0.0), [0])), axis=0),
        ),
        lambda n: n.If(n.Greater(n.Size(n.x(3)), 2), then_branch=branch("Abs"), else_branch=branch("Neg")),
        lambda n: n.BatchNormalization(n.x(*IMAGE), *n.normal(3, 4), np.abs(n.normal(4)), epsilon=0.01),
        lambda n: n.InstanceNormalization(n.x(*IMAGE), *n.normal(2, 4)),
        lambda n: n.GroupNormalization(n.x(*IMAGE), *n.normal(2, 4), num_groups=2),
        lambda n: n.LayerNormalization(n.x(*IMAGE), *n.normal(2, 7, 6), axis=2),
        lambda n: n.Gemm(n.x(3, 4), n.normal(5, 4), n.normal(5), transB=1, alpha=0.5, beta=2.0),
        lambda n: [n.Gemm(n.x(4, 3), n.x(4, 5), n.x(3, 1), transA=1), n.Gemm(n.x(3, 4), n.normal(4, 5), 2.0)],
        lambda n: [n.MatMul(n.x(2, 1, 3, 4), n.x(5, 4, 2)), n.MatMul(n.x(4), n.x(2, 4, 3))],
        lambda n: [
            n.MatMul(n.x(2, 3, 4), n.normal(4)),
            n.Add(n.normal(5), n.MatMul(n.x(2, 3, 4), n.normal(4, 5))),
        ],
        lambda n: n.Einsum(n.x(2, 3, 4, 5), n.x(2, 6, 4, 5), equation="bqhd,bkhd->bhqk"),
        lambda n: n.Einsum(n.x(2, 3), n.x(3, 4), n.x(4, 5), equation="ij,jk,kl->l"),
        lambda n: recurrent(n, "RNN", 1, direction="reverse", activations=["Relu"]),
        lambda n: recurrent(n, "GRU", 3),
        lambda n: recurrent(n, "GRU", 3, 2, direction="bidirectional", linear_before_reset=1),
        lambda n: recurrent(n, "LSTM", 4, 2, direction="bidirectional"),
        lambda n: recurrent(n, "LSTM", 4, extra=1),
        lambda n: n.Resize(n.x(1, 6, 5, 3), None, None, [9, 2], axes=[1, 2], mode="linear"),
        lambda n: n.Resize(n.x(1, 2, 3, 4, 3), None, [1, 1, 2, 2, 3.0]),
        lambda n: n.Resize(n.x(2, 3, 5), None, [1, 1, 3.0], mode="linear"),
        lambda n: n.DequantizeLinear(
            n.input(n.codes(np.uint8, 3, 4)), [0.5, 2, 3], n.codes(np.uint8, 3), axis=0
        ),
        lambda n: n.QuantizeLinear(n.x(3, 4), [0.01, 0.02, 0.03], n.codes(np.int8, 3), axis=0),
        lambda n: n.Add(n.x(2, 5), n.DequantizeLinear(n.codes(np.int8, 2, 5), n.normal(2, 2), block_size=3)),
    ],
    24: [
        unary("Swish"),
        lambda n: n.RMSNormalization(n.x(*IMAGE), n.normal(6)),
        lambda n: n.SimplifiedLayerNormalization(n.x(*IMAGE), n.normal(6)),
    ],
    11: [
        unary("Softmax", axis=2),
        unary("Split", axis=1, split=[3, 1], outputs=2),
        unary("ReduceSum", axes=[0, 2]),
        unary("Unsqueeze", axes=[1]),
        lambda n: n.Resize(n.x(*IMAGE), np.zeros(0), np.zeros(0), [2, 4, 3, 13]),
    ],
    10: [lambda n: n.Resize(n.x(*IMAGE), [1, 1, 2, 2.0], mode="linear")],
    9: [
        unary("Clip", min=-0.5),
        unary("Pad", pads=[0, 0, 1, 1, 0, 0, 2, 0], value=2.0),
        unary("Slice", starts=[1], ends=[3], axes=[2]),
        lambda n: n.Upsample(n.x(*IMAGE), [1, 1, 2, 3.0]),
    ],
    7: [unary("Upsample", scales=[1.0, 1.0, 2.0, 2.0]), unary("Dropout", ratio=0.3)],
}
FLAT = [(opset, build) for opset, builds in CASES.items() for build in builds]


def kinds_of(opset, build):
    net = Net(opset)
    build(net)
    return [node.op_type for node in net.nodes]


def assert_matches(net, outputs, folder, tolerance=2e-5):
    model = load(net.save(folder, outputs))
    theirs = OnnxRuntime(model).run(net.feeds)
    ours = evaluate_layers(model, net.feeds)
    for tensor in model.graph.tensors():
        if tensor.origin:
            value, expected = ours[tensor.origin.name], theirs[tensor.name]
            if value.dtype.kind == "f":
                np.testing.assert_allclose(value, expected, rtol=tolerance, atol=tolerance, strict=True)
            else:
                np.testing.assert_array_equal(value, expected, strict=True)
    assert all(tensor.origin for tensor in model.graph.outputs)
    return model


@pytest.mark.parametrize(("opset", "build"), FLAT, ids=[f"{kinds_of(*case)[-1]}-{case[0]}" for case in FLAT])
def test_operator(opset, build, tmp_path):
    net = Net(opset)
    assert_matches(net, build(net), tmp_path)


def random_window(rng, axes, *, dilated=True):
    kernel = rng.integers(1, 4, axes)
    attributes = {"kernel_shape": kernel.tolist(), "strides": rng.integers(1, 4, axes).tolist()}
    if rng.random() < 0.3:
        # Runtimes disagree on SAME when a stride exceeds the kernel.
        attributes["strides"] = np.minimum(attributes["strides"], kernel).tolist()
        return attributes | {"auto_pad": str(rng.choice(["SAME_UPPER", "SAME_LOWER", "VALID"]))}
    attributes["pads"] = rng.integers(0, np.tile(kernel, 2)).tolist()
    return attributes | ({"dilations": rng.integers(1, 3, axes).tolist()} if dilated else {})


@pytest.mark.parametrize("seed", range(30))
def test_convolutions_and_pools(seed, tmp_path):
    net = Net(19, seed)
    rng, axes = net.rng, 1 + seed % 3
    group, taken, made = rng.integers(1, 4, 3).tolist()
    x = net.x(2, group * taken, *rng.integers(5, 9, axes))
    window, ceil_mode = random_window(rng, axes), int(rng.integers(2))
    weights = net.normal(group * made, taken, *window["kernel_shape"])
    outputs = [
        net.Conv(x, weights, net.normal(group * made), group=group, **window),
        net.MaxPool(x, ceil_mode=ceil_mode, **random_window(rng, axes)),
        net.AveragePool(
            x, ceil_mode=ceil_mode, count_include_pad=seed % 2, **random_window(rng, axes, dilated=False)
        ),
    ]
    if axes < 3:
        extra = rng.integers(0, window["strides"]).tolist() if "pads" in window else [0] * axes
        weights = net.normal(group * taken, made, *window["kernel_shape"])
        outputs.append(
            net.ConvTranspose(
                x, weights, net.normal(group * made), group=group, output_padding=extra, **window
            )
        )
    assert_matches(net, outputs, tmp_path)


@pytest.mark.parametrize(
    "transformation", ["half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"]
)
def test_resize(transformation, tmp_path):
    net = Net()
    x, outputs = net.x(*IMAGE), []
    modes = [{"nearest_mode": mode} for mode in ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")]
    for attributes in [*modes, {"mode": "linear"}]:
        for size in ([[1, 1, 2, 2.0]], [[1, 1, 0.5, 1.5]], [None, [2, 4, 1, 17]], [None, [2, 4, 7, 4]]):
            outputs.append(
                net.Resize(x, None, *size, coordinate_transformation_mode=transformation, **attributes)
            )
    assert_matches(net, outputs, tmp_path)


def test_a_transposed_convolution_takes_a_stated_output_shape(tmp_path):
    net = Net()
    x, weights = net.x(1, 2, 3, 3), net.normal(2, 2, 3, 3)
    shapes = ([6, 6], [5, 7], [8, 8])
    assert_matches(
        net, [net.ConvTranspose(x, weights, strides=[2, 2], output_shape=s) for s in shapes], tmp_path
    )


def test_an_fp16_model_keeps_its_type(tmp_path):
    net = Net(17)
    x = net.input(net.normal(1, 3, 8, 8).astype(np.float16))
    y = net.Relu(net.Conv(x, net.normal(4, 3, 3, 3).astype(np.float16)))
    y = net.LayerNormalization(net.Mul(y, np.float16(200)), np.ones(6, np.float16))
    model = assert_matches(net, net.Softmax(y), tmp_path, tolerance=5e-3)
    assert model.outputs[0].dtype == np.float16


def test_every_rule_is_tested():
    tested = {kind for case in FLAT for kind in kinds_of(*case)}
    tested |= {"Conv", "ConvTranspose", "MaxPool", "AveragePool"}
    assert [
        kind for kind in LOWERINGS.keys() - tested if not (kind[0] == "Q" or kind.endswith("Integer"))
    ] == []


def test_the_manual_lists_every_operator():
    assert LOWERINGS.keys() <= set(re.findall(r"\w+", (ROOT / "docs" / "operators.md").read_text()))
