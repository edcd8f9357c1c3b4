"""The interface, layers, external data, refusals and damaged files."""

import numpy as np
import onnx
import pytest
from onnx import helper

from npu_sim.check.oracles.onnx_runtime import OnnxRuntime
from npu_sim.errors import InputError, LimitError, ModelError, UnsupportedError
from npu_sim.formats.values import random_inputs
from npu_sim.model import evaluate, load
from tests.formats.onnx.models import Net, assert_layers_within_one_step, assert_npu_agrees, float_layers
from tests.formats.onnx.test_quantized_operators import QuantizedNet, conv, qlinear_conv
from tests.support import MODELS
from tools.examples import onnx_example

EXAMPLE = MODELS / onnx_example.NAME


def test_the_example_is_what_its_script_builds(tmp_path):
    onnx_example.write(tmp_path)
    assert (tmp_path / onnx_example.NAME).read_bytes() == EXAMPLE.read_bytes()


def test_the_example_runs_on_the_npu_with_a_layer_for_each_group():
    model = load(EXAMPLE, shapes={"image": (3, 3, 32, 32)})
    inputs = random_inputs(model.graph, np.random.default_rng(0))
    assert not float_layers(model)
    assert_layers_within_one_step(model, inputs)
    assert_npu_agrees(model, inputs)
    computing = [node.layer.name for node in model.graph.nodes if node.operator.name in ("CLAMP", "ADD")]
    assert computing == ["residual"]  # These activations' codes start at zero, so ReLU needs no clamp.
    made_by = {node.output.origin.name: node.layer.name for node in model.graph.nodes if node.output.origin}
    assert made_by["stem_relu_codes"] == "stem"
    assert made_by["logits_codes"] == "logits"


def test_uint8_stays_at_the_interface_and_is_int8_inside(tmp_path):
    net = QuantizedNet(0)
    x, scale, zero_point = net.operand(1, 4, 9, 8)
    real = net.Conv(net.DequantizeLinear(x, scale, zero_point), net.real_weights(6, 4, 3, 3))
    model = load(net.save(tmp_path, net.QuantizeLinear(real, 0.25, np.uint8(200))))
    (first,), (last,) = model.inputs, model.outputs
    assert (first.dtype, first.scale, first.zero_point) == (np.uint8, scale, zero_point)
    assert (last.dtype, last.shape, last.scale, last.zero_point) == (np.uint8, (1, 6, 7, 6), 0.25, 200)
    (inner,) = [tensor for tensor in model.graph.tensors() if tensor.origin and tensor.origin.offset]
    assert (inner.shape, inner.quantization.zero_point, inner.origin.axes) == ((1, 7, 6, 6), 72, (0, 3, 1, 2))


@pytest.mark.parametrize(
    "build",
    [
        qlinear_conv,
        lambda net: net.quantized(net.Softmax(net.DequantizeLinear(net.quantized(conv(net)), 0.05))),
    ],
)
def test_a_model_with_integer_inputs_and_outputs_saves_as_tosa(build, tmp_path):
    net = QuantizedNet(1)
    model = load(net.save(tmp_path, build(net)))
    for name in ("copy.tosa", "copy.onnx"):
        model.save(tmp_path / name)
    (expected,) = evaluate(model, net.feeds).values()
    for name in ("copy.tosa", "copy.onnx"):
        np.testing.assert_array_equal(
            *evaluate(load(tmp_path / name), net.feeds).values(), expected, strict=True
        )


def flexible(tmp_path):
    net = Net()
    a, b = (net.input(net.normal(1, 1, 3), ["batch", "time", 3]) for _ in range(2))
    return net.save(tmp_path, net.Add(a, b))


def test_a_named_dimension_is_bound_for_every_input(tmp_path):
    model = load(flexible(tmp_path), shapes={"x1": (2, 5, 3)})
    assert [info.shape for info in model.inputs + model.outputs] == [(2, 5, 3)] * 3
    assert load(EXAMPLE).inputs[0].shape == (1, 3, 32, 32)


@pytest.mark.parametrize(
    ("shapes", "error", "message"),
    [
        ({}, ModelError, r"input 'x0' has the free shape \[batch, time, 3\]; give one with shapes"),
        ({"x0": (2, 5, 4)}, ModelError, r"\[batch, time, 3\], which cannot be \[2, 5, 4\]"),
        ({"x0": (2, 5, 3), "x1": (2, 6, 3)}, InputError, "makes dimension 'time' 6, but it is already 5"),
        ({"y": (1,)}, InputError, "no input 'y'"),
        ({"x0": (0, 5, 3)}, InputError, "must be positive"),
        ({"x0": (10**6, 10**6, 3)}, LimitError, "element count"),
    ],
)
def test_wrong_shapes(shapes, error, message, tmp_path):
    with pytest.raises(error, match=message):
        load(flexible(tmp_path), shapes=shapes)


def test_everything_unsupported_is_listed_at_once(tmp_path):
    net = Net()
    x = net.x(1, 2, 4, 4)
    net.Det(x)  # No output needs it.
    outputs = [
        net.Atan(net.Relu(net.NonZero(x))),
        net.Resize(x, None, [1, 1, 2, 2.0], mode="sinc"),
        net.Reshape(x, net.input(np.array([2, 16]))),
        net.Softmax(x, colour="red"),
    ]
    with pytest.raises(UnsupportedError) as refusal:
        load(net.save(tmp_path, outputs))
    assert str(refusal.value).splitlines() == [
        "net.onnx cannot be loaded:",
        "  layer 1 'nonzero1' (NonZero): this operator is not supported",
        "  layer 3 'atan3' (Atan): this operator is not supported",
        "  layer 4 'resize4' (Resize): mode must be one of nearest, linear, bilinear, not 'sinc'",
        "  layer 5 'reshape5' (Reshape): the shape must be known when the model is loaded, "
        "but depends on its inputs",
        "  layer 6 'softmax6' (Softmax): the attribute 'colour' is not supported",
    ]


def test_a_broken_rule_names_its_layer(tmp_path):
    net = Net()
    with pytest.raises(
        ModelError, match=r"layer 0 'conv0' \(Conv\): the input has 2 channels, the weights take 3"
    ):
        load(net.save(tmp_path, net.Conv(net.x(1, 2, 4, 4), net.normal(1, 3, 1, 1))))


def test_nodes_out_of_order_and_local_functions(tmp_path):
    net = Net()
    path = net.save(tmp_path, net.Neg(net.Twice(net.Abs(net.x(3)))))
    proto = onnx.load(path)
    body = [helper.make_node("Add", ["a", "a"], ["b"])]
    proto.functions.append(helper.make_function("own", "Twice", ["a"], ["b"], body, proto.opset_import))
    proto.opset_import.append(helper.make_opsetid("own", 1))
    proto.graph.node[1].domain = "own"
    proto.graph.node.reverse()
    onnx.save(proto, path)
    np.testing.assert_array_equal(evaluate(load(path), net.feeds)["neg2"], -2 * np.abs(net.feeds["x0"]))


def with_external_data(folder, **entries):
    folder.mkdir()
    net = Net()
    y = net.MatMul(net.x(1, 40), net.normal(40, 30))
    path = net.save(folder, y, save_as_external_data=True, location="weights.bin")
    proto = onnx.load(path, load_external_data=False)
    for entry in proto.graph.initializer[0].external_data:
        entry.value = entries.get(entry.key, entry.value)
    path.write_bytes(proto.SerializeToString())
    return net, path


def test_external_data(tmp_path):
    net, path = with_external_data(tmp_path / "model")
    model = load(path)
    assert_layers_within_one_step(model, net.feeds, OnnxRuntime(model))


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"location": "../outside.bin"}, "must be inside the model's folder"),
        ({"location": "link.bin"}, "must be inside the model's folder"),
        ({"location": "missing.bin"}, "'missing.bin': no such file"),
        ({"offset": "8"}, "is 4800 bytes at offset 8, but the file has 4800"),
        ({"length": "many"}, "cannot read the data of constant 'c0'"),
        ({"length": "40"}, r"does not hold the data of shape \[40, 30\]"),
    ],
)
def test_bad_external_data(entries, message, tmp_path):
    _, path = with_external_data(tmp_path / "model", **entries)
    (tmp_path / "outside.bin").write_bytes(bytes(4800))
    (tmp_path / "model" / "link.bin").symlink_to(tmp_path / "outside.bin")
    with pytest.raises(ModelError, match=message):
        load(path)


@pytest.mark.parametrize("length", [0, 1, 100, 3000, -3])
def test_a_truncated_file(length, tmp_path):
    (tmp_path / "cut.onnx").write_bytes(EXAMPLE.read_bytes()[:length])
    with pytest.raises(ModelError, match="cut short"):
        load(tmp_path / "cut.onnx")
