"""Published models, and ones quantised here by onnxruntime's own tool."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

from npu_sim.check.oracles.onnx_runtime import OnnxRuntime
from npu_sim.model import evaluate, evaluate_layers, load
from tests.formats.onnx.models import (
    Net,
    assert_layers_within_one_step,
    assert_npu_agrees,
    assert_tosa_between_conversions,
    float_layers,
)
from tests.support import shared, shared_names

CORPUS = shared_names("corpus/onnx/*.onnx")

# ShuffleNet has biases at the very end of int32. onnxruntime's accumulator wraps there too.
pytestmark = pytest.mark.filterwarnings(
    "ignore:.*_quant.*accumulator overflowed:npu_sim.errors.HazardWarning"
)


def samples(model, count, seed=0):
    """Inputs over the whole range of the first quantiser, at its extremes, and close to its zero."""
    rng = np.random.default_rng(seed)
    first = next(node.operator for node in model.graph.nodes if node.operator.name == "QUANTIZE")
    (info,) = model.inputs
    for index in range(count):
        codes = [
            rng.uniform(-128, 127, info.shape),
            rng.normal(first.zero_point, 20, info.shape),
            rng.choice([-200, 200], info.shape),
        ][index % 3]
        yield {info.name: ((codes - first.zero_point) * first.scale).astype(np.float32)}


def assert_equals_onnxruntime(model, inputs, oracle):
    """Every tensor, except the result of a softmax that the file itself leaves in floats."""
    ours, theirs = evaluate_layers(model, inputs), oracle.run(inputs)
    for tensor, node in model.graph.producers().items():
        if tensor.origin and not (tensor.dtype.is_float and node.layer.kind == "Softmax"):
            np.testing.assert_array_equal(
                ours[tensor.origin.name], theirs[tensor.name], tensor.name, strict=True
            )


@pytest.mark.parametrize("count", [1, pytest.param(30, marks=pytest.mark.long)])
@pytest.mark.parametrize("name", CORPUS)
def test_every_layer_is_within_one_step_of_onnxruntime(name, count):
    model = load(shared(name))
    assert set(float_layers(model)) <= ({"Softmax"} if "mlperf" in name else set())
    assert_tosa_between_conversions(model)
    oracle = OnnxRuntime(model)
    for inputs in samples(model, count):
        assert_layers_within_one_step(model, inputs, oracle)


@pytest.mark.parametrize("count", [2, pytest.param(100, marks=pytest.mark.long)])
@pytest.mark.parametrize("name", CORPUS)
def test_integer_layers_equal_onnxruntime_in_its_arithmetic(name, count):
    model = load(shared(name), arithmetic="onnxruntime")
    oracle = OnnxRuntime(model)
    for inputs in samples(model, count):
        assert_equals_onnxruntime(model, inputs, oracle)


@pytest.mark.parametrize("arithmetic", [None, "onnxruntime"])
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.long] * ("shufflenet" in name)) for name in CORPUS]
)
def test_the_npu_gives_the_same_bits(name, arithmetic):
    model = load(shared(name), arithmetic=arithmetic)
    (inputs,) = samples(model, 1)
    assert_npu_agrees(model, inputs)


@pytest.mark.parametrize("name", CORPUS)
def test_inner_transposes_cancel(name):
    graph = load(shared(name)).graph
    transposes = [node for node in graph.nodes if node.operator.name == "TRANSPOSE"]
    shuffles = [node for node in transposes if node.operator.perms == (0, 1, 2, 4, 3)]
    assert len(shuffles) == (16 if "shufflenet" in name else 0)
    assert len(transposes) - len(shuffles) <= 1


def convolutional(n):
    def conv(x, made, taken, size, **attributes):
        weights = n.normal(made, taken, size, size, deviation=(taken * size * size) ** -0.5)
        return n.Conv(x, weights, n.normal(made, deviation=0.2), pads=[size // 2] * 4, **attributes)

    x = n.Relu(conv(n.x(1, 3, 20, 20), 8, 3, 3, strides=[2, 2]))
    y = n.Clip(conv(x, 8, 1, 3, group=8), 0.0, 6.0)
    y = n.Mul(y, n.Sigmoid(conv(n.GlobalAveragePool(y), 8, 8, 1)))
    y = n.Concat(n.Add(x, conv(y, 8, 4, 1, group=2)), n.LeakyRelu(conv(x, 4, 8, 3), alpha=0.1), axis=1)
    y = n.AveragePool(n.MaxPool(y, kernel_shape=[2, 2], strides=[2, 2]), kernel_shape=[2, 2])
    y = n.Pad(n.Resize(y, None, [1, 1, 2, 2.0]), [0, 0, 1, 0, 0, 0, 0, 1])
    return n.Softmax(n.Gemm(n.Flatten(y), n.normal(10, 12 * 81, deviation=0.05), n.normal(10), transB=1))


def attention(n):
    def dense(x):
        return n.Add(n.MatMul(x, n.normal(16, 16, deviation=0.25)), n.normal(16, deviation=0.2))

    def heads(x, perm):
        return n.Transpose(n.Reshape(dense(x), [1, 6, 2, 8]), perm=perm)

    x = n.x(1, 6, 16)
    scores = n.Mul(n.MatMul(heads(x, [0, 2, 1, 3]), heads(x, [0, 2, 3, 1])), 8**-0.5)
    mixed = n.Transpose(n.MatMul(n.Softmax(scores), heads(x, [0, 2, 1, 3])), perm=[0, 2, 1, 3])
    y = n.LayerNormalization(n.Add(x, dense(n.Reshape(mixed, [1, 6, 16]))), *n.normal(2, 16))
    return n.Tanh(dense(y))


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, net):
        self.samples = iter([{"x0": net.normal(*net.feeds["x0"].shape)} for _ in range(4)])

    def get_next(self):
        return next(self.samples, None)


def saved(build, folder):
    net = Net(21)
    path = net.save(folder, build(net))
    onnx.save(onnx.shape_inference.infer_shapes(onnx.load(path)), path)
    return net, path


def quantized(build, folder, form, activations, weights, **options):
    net, path = saved(build, folder)
    quantization.quantize_static(
        path,
        folder / "q.onnx",
        Calibration(net),
        form,
        activation_type=activations,
        weight_type=weights,
        **options,
    )
    return net, folder / "q.onnx"


U8, S8 = QuantType.QUInt8, QuantType.QInt8
TYPES = [(U8, S8, False), (U8, S8, True), (S8, S8, True), (U8, U8, False)]


@pytest.mark.parametrize("build", [convolutional, attention])
def test_float_networks(build, tmp_path):
    net, path = saved(build, tmp_path)
    assert_layers_within_one_step(load(path), net.feeds)


@pytest.mark.parametrize(("activations", "weights", "per_channel"), TYPES)
@pytest.mark.parametrize("build", [convolutional, attention])
def test_the_qoperator_form(build, activations, weights, per_channel, tmp_path):
    net, path = quantized(
        build, tmp_path, QuantFormat.QOperator, activations, weights, per_channel=per_channel
    )
    model = load(path)
    assert set(float_layers(model)) <= {"LayerNormalization", "Tanh"}
    assert_layers_within_one_step(model, net.feeds)
    assert_npu_agrees(model, net.feeds)
    if build is convolutional:
        exact = load(path, arithmetic="onnxruntime")
        for inputs in samples(exact, 3):
            assert_equals_onnxruntime(exact, inputs, OnnxRuntime(exact))


@pytest.mark.parametrize(("activations", "weights", "per_channel"), [*TYPES, (U8, U8, True)])
@pytest.mark.parametrize("build", [convolutional, attention])
def test_the_qdq_form(build, activations, weights, per_channel, tmp_path):
    net, path = quantized(build, tmp_path, QuantFormat.QDQ, activations, weights, per_channel=per_channel)
    model = load(path)
    assert set(float_layers(model)) <= {"LayerNormalization", "Tanh"}
    assert_layers_within_one_step(model, net.feeds)
    assert_npu_agrees(model, net.feeds)


@pytest.mark.parametrize(
    ("activations", "weights", "options"),
    [
        (QuantType.QInt16, S8, {"ActivationSymmetric": True}),
        (QuantType.QUInt16, S8, {}),
        (QuantType.QUInt16, QuantType.QInt16, {}),
        (U8, QuantType.QInt4, {}),
        (S8, S8, {"AddQDQPairToWeight": True, "QuantizeBias": False, "DedicatedQDQPair": True}),
        (S8, S8, {"ActivationSymmetric": True, "QDQKeepRemovableActivations": True}),
    ],
)
def test_other_qdq_settings(activations, weights, options, tmp_path):
    net, path = quantized(
        convolutional, tmp_path, QuantFormat.QDQ, activations, weights, extra_options=options
    )
    model = load(path)
    assert weights is QuantType.QInt16 or not {"Conv", "Gemm"} & set(float_layers(model))
    assert_layers_within_one_step(model, net.feeds)


@pytest.mark.parametrize("build", [convolutional, attention])
def test_dynamic_quantisation(build, tmp_path):
    net, path = saved(build, tmp_path)
    quantization.quantize_dynamic(path, tmp_path / "q.onnx", weight_type=U8)
    model = load(tmp_path / "q.onnx")
    assert {str(node.output.dtype) for node in model.graph.nodes if "CONV" in node.operator.name} == {"int32"}
    assert_layers_within_one_step(model, net.feeds)


def test_unsigned_weights_change_no_result(tmp_path):
    net, path = quantized(convolutional, tmp_path, QuantFormat.QOperator, U8, S8, per_channel=True)
    model = load(path, arithmetic="onnxruntime")
    theirs = OnnxRuntime(model, unsigned_weights=True).run(net.feeds)
    for name, ours in evaluate(model, net.feeds).items():
        np.testing.assert_array_equal(ours, theirs[name])
