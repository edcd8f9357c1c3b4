"""Builds tiny_cnn_qdq.onnx: a small residual classifier in the QDQ form, with seeded, untrained weights."""

from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper

NAME = "tiny_cnn_qdq.onnx"
# Uniform int8 weights have this standard deviation.
_WEIGHT_DEVIATION = 73.6


class _Network:
    """Every activation is quantised to int8 and dequantised again; the weights are int8 per channel."""

    def __init__(self) -> None:
        self.nodes, self.stored, self.scales = [], [], {}
        self._bits = np.random.PCG64(0)

    def constant(self, name: str, value: np.ndarray | np.generic) -> str:
        self.stored.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def node(self, kind: str, name: str, *inputs: str, **attributes: object) -> str:
        self.nodes.append(helper.make_node(kind, inputs, [name], name, **attributes))
        return name

    def quantized(self, real: str, scale: float, zero_point: int, name: str | None = None) -> str:
        encoding = (
            self.constant(f"{real}_scale", np.float32(scale)),
            self.constant(f"{real}_zero_point", np.int8(zero_point)),
        )
        codes = self.node("QuantizeLinear", f"{real}_codes", real, *encoding)
        result = self.node("DequantizeLinear", name or f"{real}_real", codes, *encoding)
        self.scales[result] = np.float32(scale)
        return result

    def weighted(self, kind: str, name: str, x: str, shape: tuple[int, ...], **attributes: object) -> str:
        """The weights' scales keep the signal's size about the same."""
        gains = 1.4 + self._integers(shape[:1], 40) / 100
        scales = (gains / _WEIGHT_DEVIATION / np.sqrt(np.prod(shape[1:]))).astype(np.float32)
        weights = self._dequantized(f"{name}_weights", self._integers(shape, 127).astype(np.int8), scales)
        bias = self._integers(shape[:1], 1000).astype(np.int32)
        return self.node(
            kind,
            name,
            x,
            weights,
            self._dequantized(f"{name}_bias", bias, scales * self.scales[x]),
            **attributes,
        )

    def _dequantized(self, name: str, codes: np.ndarray, scales: np.ndarray) -> str:
        inputs = self.constant(f"{name}_codes", codes), self.constant(f"{name}_scale", scales)
        zero_points = self.constant(f"{name}_zero_point", np.zeros(len(codes), codes.dtype))
        return self.node("DequantizeLinear", name, *inputs, zero_points, axis=0)

    def _integers(self, shape: tuple[int, ...], limit: int) -> np.ndarray:
        """From the raw bit stream, which NumPy keeps the same from one release to the next."""
        return (self._bits.random_raw(shape) % (2 * limit + 1)).astype(np.int64) - limit


def write(folder: Path) -> None:
    net = _Network()
    x = net.quantized("image", 0.031, 0)
    x = net.weighted("Conv", "stem", x, (16, 3, 3, 3), pads=[0, 0, 1, 1], strides=[2, 2])
    x = net.quantized(net.node("Relu", "stem_relu", x), 0.027, -128)
    y = net.weighted("Conv", "depthwise", x, (16, 1, 3, 3), pads=[1] * 4, group=16)
    y = net.quantized(net.node("Relu", "depthwise_relu", y), 0.033, -128)
    y = net.quantized(net.weighted("Conv", "pointwise", y, (16, 16, 1, 1)), 0.059, 3)
    x = net.quantized(net.node("Add", "residual", x, y), 0.071, -9)
    x = net.quantized(net.node("GlobalAveragePool", "pool", x), 0.029, -17)
    x = net.quantized(net.node("Flatten", "features", x), 0.029, -17)
    x = net.quantized(net.weighted("Gemm", "logits", x, (10, 16), transB=1), 0.053, 5)
    scores = net.quantized(net.node("Softmax", "softmax", x), 1 / 256, -128, "scores")
    graph = helper.make_graph(
        net.nodes,
        "tiny_cnn",
        [helper.make_tensor_value_info("image", TensorProto.FLOAT, ["batch", 3, 32, 32])],
        [helper.make_tensor_value_info(scores, TensorProto.FLOAT, ["batch", 10])],
        net.stored,
        "The weights are seeded and untrained.",
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=7)
    (folder / NAME).write_bytes(model.SerializeToString(deterministic=True))
