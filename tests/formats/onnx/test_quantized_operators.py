"""Quantised operators in both forms, with seeded shapes, scales, zero points and types."""

import numpy as np
import pytest

from npu_sim.check.oracles.onnx_runtime import OnnxRuntime
from npu_sim.model import evaluate, load
from tests.formats.onnx.models import (
    Net,
    assert_layers_within_one_step,
    assert_npu_agrees,
    assert_tosa_between_conversions,
    float_layers,
)
from tests.formats.onnx.test_float_operators import random_window

IMAGE = (2, 4, 9, 8)


class QuantizedNet(Net):
    """Every third seed has scales that are powers of two, which makes ties common."""

    def __init__(self, seed, dtype=None):
        super().__init__(21, seed)
        self.dtype, self.ties = dtype or (np.uint8, np.int8)[seed % 2], seed % 3 == 0
        self.fineness = 256 if np.dtype(self.dtype).itemsize == 2 else 1

    def scale(self, about, *shape):
        scale = about * self.rng.uniform(0.5, 2, shape)
        return np.asarray(2 ** np.rint(np.log2(scale)) if self.ties else scale, np.float32)

    def encoding(self, about=0.05):
        limits = np.iinfo(self.dtype)
        zero_point = (int(self.codes(self.dtype)) + limits.min + limits.max) // 3 + limits.max // 6 * (
            limits.min == 0
        )
        return self.scale(about / self.fineness), self.dtype(zero_point)

    def operand(self, *shape):
        return self.input(self.codes(self.dtype, *shape)), *self.encoding()

    def weights(self, *shape, channels):
        """Per tensor or per channel; with a zero point if they are unsigned."""
        per = (channels,) if self.rng.random() < 0.5 else ()
        if self.dtype is np.uint8 and self.rng.random() < 0.5:
            return self.codes(np.uint8, *shape), self.scale(0.01, *per), np.full(per, 120, np.uint8)
        return self.codes(np.int8, *shape), self.scale(0.01, *per), np.zeros(per, np.int8)

    def bias(self, count):
        return self.rng.integers(-3000, 3000, count).astype(np.int32)

    def real(self, *shape):
        return self.DequantizeLinear(*self.operand(*shape))

    def real_weights(self, *shape, axis=0):
        return self.DequantizeLinear(*self.weights(*shape, channels=shape[axis]), axis=axis)

    def quantized(self, real, about=0.05):
        return self.QuantizeLinear(real, *self.encoding(about))


def qlinear_conv(n):
    axes, (group, taken, made) = int(n.rng.integers(1, 4)), n.rng.integers(1, 4, 3).tolist()
    window = random_window(n.rng, axes)
    weights = n.weights(group * made, taken, *window["kernel_shape"], channels=group * made)
    x = n.operand(2, group * taken, *n.rng.integers(5, 9, axes))
    return n.QLinearConv(*x, *weights, *n.encoding(0.1), n.bias(group * made), group=group, **window)


def qgemm(n):
    transposed = int(n.rng.integers(2))
    weights = n.weights(*(9, 20)[:: 2 * transposed - 1], channels=9)
    return n.QGemm(*n.operand(30, 20), *weights, n.bias(9), *n.encoding(0.2), transB=transposed, alpha=0.7)


def qlinear_binary(kind, about):
    def build(n):
        shapes = [(IMAGE, IMAGE), (IMAGE, (4, 1, 1)), ((2, 4, 9, 1), (8,)), ((), IMAGE), (IMAGE, (8,))]
        every = np.arange(256).astype(n.dtype)
        grid = [n.input(np.ascontiguousarray(axis)) for axis in np.meshgrid(every, every)]
        operands = [(*n.operand(*a), *n.operand(*b)) for a, b in shapes]
        operands.append((grid[0], *n.encoding(), grid[1], *n.encoding()))
        return [getattr(n, kind)(*inputs, *n.encoding(about)) for inputs in operands]

    return build


def qlinear_average(n):
    axes = int(n.rng.integers(1, 3))
    x = n.operand(2, 4, *n.rng.integers(5, 9, axes))
    window = random_window(n.rng, axes, dilated=False)
    return [
        n.QLinearAveragePool(*x, *output, count_include_pad=counted, **window)
        for output in (x[1:], n.encoding(0.03))
        for counted in (0, 1)
    ]


def probabilities(n):
    return np.float32(1 / 256), n.dtype(np.iinfo(n.dtype).min)


def every_code(n):
    return n.input(np.arange(256).astype(n.dtype)), *n.encoding()


QOPERATORS = {
    "QLinearConv": qlinear_conv,
    "QGemm": qgemm,
    "QLinearMatMul": lambda n: [
        n.QLinearMatMul(*n.operand(2, 7, 20), *n.weights(20, 9, channels=9), *n.encoding(0.2)),
        n.QLinearMatMul(*n.operand(2, 3, 7, 20), *n.operand(3, 20, 5), *n.encoding(1)),
    ],
    "QLinearAdd": qlinear_binary("QLinearAdd", 0.08),
    "QLinearMul": qlinear_binary("QLinearMul", 0.2),
    "QLinearAveragePool": qlinear_average,
    "QLinearGlobalAveragePool": lambda n: [
        n.QLinearGlobalAveragePool(*n.operand(2, 40, 3, 4), *n.encoding(0.02), channels_last=last)
        for last in (0, 1)
    ],
    "QLinearSigmoid": lambda n: n.QLinearSigmoid(*every_code(n), *probabilities(n)),
    "QLinearLeakyRelu": lambda n: n.QLinearLeakyRelu(*every_code(n), *n.encoding(), alpha=0.1),
    "QLinearSoftmax": lambda n: [
        n.QLinearSoftmax(*n.operand(*shape), *probabilities(n), axis=axis, opset=opset)
        for shape, axis, opset in (((200, 3), -1, 13), ((2, 1000), 1, 13), (IMAGE, 1, 13), (IMAGE, 2, 12))
    ],
    "QLinearConcat": lambda n: n.QLinearConcat(*n.encoding(), *n.operand(*IMAGE), *n.operand(*IMAGE), axis=1),
    "QLinearWhere": lambda n: n.QLinearWhere(
        n.normal(8) > 0, *n.operand(*IMAGE), *n.operand(*IMAGE), *n.encoding()
    ),
    "ConvInteger": lambda n: n.ConvInteger(
        n.operand(*IMAGE)[0],
        n.codes(n.dtype, 3, 4, 3, 3),
        n.input(n.codes(n.dtype)),
        n.codes(n.dtype),
        pads=[1] * 4,
    ),
    "MatMulInteger": lambda n: n.MatMulInteger(
        n.operand(5, 20)[0], n.codes(n.dtype, 20, 6), n.codes(n.dtype), n.codes(n.dtype, 6)
    ),
    "MaxPool": lambda n: n.MaxPool(n.operand(*IMAGE)[0], **random_window(n.rng, 2)),
    "Pad": lambda n: [n.Pad(n.operand(3, 4)[0], [1, 0, 0, 2], value) for value in (None, n.dtype(9))],
}


@pytest.mark.parametrize("seeds", [range(6), pytest.param(range(6, 150), marks=pytest.mark.long)], ids=len)
@pytest.mark.parametrize("kind", QOPERATORS)
def test_qoperator(kind, seeds, tmp_path):
    for seed in seeds:
        check_qoperator(kind, seed, tmp_path)


def check_qoperator(kind, seed, tmp_path):
    net = QuantizedNet(seed)
    path = net.save(tmp_path, QOPERATORS[kind](net))
    model = load(path)
    oracle = OnnxRuntime(model)
    assert not float_layers(model)
    assert_layers_within_one_step(model, net.feeds, oracle)
    theirs = oracle.run(net.feeds)
    for name, ours in evaluate(load(path, arithmetic="onnxruntime"), net.feeds).items():
        np.testing.assert_array_equal(ours, theirs[name], strict=True, err_msg=f"{name}, seed {seed}")


def conv(n, **attributes):
    return n.Conv(n.real(*IMAGE), n.real_weights(6, 4, 3, 3), n.normal(6), **attributes)


def shuffle(n):
    joined = n.Reshape(n.Concat(n.real(*IMAGE), conv(n, pads=[1, 1, 1, 1]), axis=1), [2, 2, 5, 9, 8])
    return n.Reshape(n.Transpose(joined, perm=[0, 2, 1, 3, 4]), [2, -1, 9, 8])


GROUPS = {
    "Conv": lambda n: conv(n, strides=[2, 2]),
    "Conv-Relu": lambda n: n.Relu(conv(n)),
    "Conv-Clip-MaxPool": lambda n: n.MaxPool(n.Clip(conv(n), 0.0, 6.0), kernel_shape=[2, 2]),
    "ConvTranspose": lambda n: n.ConvTranspose(
        n.real(*IMAGE),
        n.real_weights(4, 3, 3, 2, axis=1),
        n.normal(6),
        strides=[2, 1],
        dilations=[1, 2],
        group=2,
    ),
    "Gemm": lambda n: n.Gemm(n.Flatten(n.real(9, 4, 5)), n.real_weights(7, 20), n.normal(7), transB=1),
    "MatMul-Add": lambda n: n.Add(
        n.MatMul(n.real(2, 9, 20), n.Transpose(n.real_weights(7, 20))), n.normal(7)
    ),
    "MatMul": lambda n: n.MatMul(n.real(2, 9, 3), n.Transpose(n.real(2, 7, 3), perm=[0, 2, 1])),
    "Add": lambda n: n.Relu(n.Add(n.real(*IMAGE), n.real(4, 1, 1))),
    "Sub": lambda n: n.Sub(n.real(*IMAGE), n.real(*IMAGE)),
    "AveragePool": lambda n: n.AveragePool(n.real(*IMAGE), kernel_shape=[3, 2], strides=[2, 2]),
    "GlobalAveragePool": lambda n: n.GlobalAveragePool(n.real(*IMAGE)),
    "ReduceMean": lambda n: n.ReduceMean(n.real(*IMAGE), [1, 3], keepdims=0),
    "ReduceSum": lambda n: n.ReduceSum(n.real(9, 3), [1]),
    "ReduceMax": lambda n: n.ReduceMax(n.real(*IMAGE), [2]),
    "Relu": lambda n: n.Relu(n.real(*IMAGE)),
    "Concat": shuffle,
    "Pad": lambda n: n.Pad(n.real(*IMAGE), [0, 0, 1, 1, 0, 0, 1, 1], 0.7),
    "Resize-nearest": lambda n: n.Resize(n.real(*IMAGE), None, [1, 1, 2, 2.0]),
    "requantize": lambda n: n.real(*IMAGE),
}
NARROW_GROUPS = {
    "Mul": lambda n: n.Mul(n.real(*IMAGE), n.real(8)),
    "Softmax": lambda n: n.Softmax(n.real(*IMAGE), axis=1),
    "Tanh": lambda n: n.Tanh(n.real(*IMAGE)),
    "SiLU": lambda n: n.Mul(x := n.real(*IMAGE), n.Sigmoid(x)),
    "GELU": lambda n: n.Mul(n.Mul(x := n.real(*IMAGE), n.Add(n.Erf(n.Div(x, 2**0.5)), 1.0)), 0.5),
    "PRelu": lambda n: n.PRelu(n.real(*IMAGE), n.normal(4, 1, 1)),
    "BatchNormalization": lambda n: n.BatchNormalization(
        n.real(*IMAGE), *n.normal(3, 4), 1 + n.normal(4) ** 2
    ),
    "Add-float-constant": lambda n: n.Add(n.normal(4, 1, 1), n.real(*IMAGE)),
    "Mul-float-constant": lambda n: n.Mul(n.real(*IMAGE), n.normal(8)),
    "AveragePool-padded": lambda n: n.AveragePool(
        n.real(*IMAGE), kernel_shape=[3, 3], pads=[1] * 4, ceil_mode=1, strides=[2, 2]
    ),
    "Resize-linear": lambda n: n.Resize(n.real(*IMAGE), None, [1, 1, 2, 1.5], mode="linear"),
    "Conv-channel-zero-points": lambda n: n.Conv(
        n.real(*IMAGE),
        n.DequantizeLinear(n.codes(np.uint8, 3, 4, 2, 2), n.scale(0.01, 3), n.codes(np.uint8, 3), axis=0),
    ),
}


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kind", GROUPS | NARROW_GROUPS)
def test_a_qdq_group_becomes_tosa_integer_operators(kind, seed, tmp_path):
    net = QuantizedNet(seed)
    model = load(net.save(tmp_path, net.quantized((GROUPS | NARROW_GROUPS)[kind](net))))
    assert not [node for node in model.graph.nodes if node.output.dtype.is_float]
    assert_tosa_between_conversions(model)
    if seed == 0:
        assert_npu_agrees(model, net.feeds)
    assert_layers_within_one_step(model, net.feeds)


@pytest.mark.parametrize("dtype", [np.int16, np.uint16])
@pytest.mark.parametrize("kind", GROUPS | NARROW_GROUPS)
def test_a_16_bit_group(kind, dtype, tmp_path):
    net = QuantizedNet(1, dtype)
    model = load(net.save(tmp_path, net.quantized((GROUPS | NARROW_GROUPS)[kind](net))))
    assert kind not in GROUPS or not float_layers(model)
    assert_layers_within_one_step(model, net.feeds)


def test_a_product_whose_result_stays_float_is_still_summed_in_integers(tmp_path):
    net = QuantizedNet(1)
    bias = net.DequantizeLinear(net.bias(6), 0.001)
    model = load(net.save(tmp_path, net.Conv(net.real(*IMAGE), net.real_weights(6, 4, 3, 3), bias)))
    assert [str(node.output.dtype) for node in model.graph.nodes if node.operator.name == "CONV2D"] == [
        "int32"
    ]
    (ours,), theirs = evaluate(model, net.feeds).values(), OnnxRuntime(model).run(net.feeds)
    np.testing.assert_allclose(ours, theirs[model.outputs[0].name], atol=1e-3)
