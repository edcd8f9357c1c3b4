"""Builds tiny_cnn_int8.tflite: a small residual classifier with seeded, untrained weights."""

import math
from pathlib import Path

import numpy as np

from tools.examples.tflite_writer import Writer

NAME = "tiny_cnn_int8.tflite"
_SAME, _VALID, _RELU = 0, 1, 1
_SCALE = 0.03
"""Of every activation, to within a few tens of percent."""


class _Network(Writer):
    def __init__(self) -> None:
        super().__init__()
        self._bits = np.random.PCG64(0)

    def activation(self, name: str, shape: tuple[int, ...], zero_point: int) -> int:
        scale = _SCALE * (1 + int(self._integers((), 30)) / 100)
        return self.tensor(shape, np.int8, scale, zero_point, name=name)

    def weighted(self, name: str, source: int, shape: tuple[int, ...], axis: int = 0) -> list[int]:
        """A layer's inputs. Uniform int8 weights deviate by 74, so these scales keep the signal's size."""
        gains = 1.4 + self._integers((shape[axis],), 40) / 100
        scales = gains / (74 * math.sqrt(math.prod(shape) / shape[axis]))
        weights = self.constant(
            self._integers(shape, 127), np.int8, scales, name=f"{name}/weights", axis=axis
        )
        bias_scales = scales * self.subgraph.tensors[source].quantization.scale
        bias = self.constant(self._integers(scales.shape, 999), np.int32, bias_scales, name=f"{name}/bias")
        return [source, weights, bias]

    def _integers(self, shape: tuple[int, ...], largest: int) -> np.ndarray:
        """From the generator's raw bits, which no release of NumPy changes."""
        raw = self._bits.random_raw(math.prod(shape)) % np.uint64(2 * largest + 1)
        return raw.astype(np.int64).reshape(shape) - largest


def write(folder: Path) -> None:
    net, features = _Network(), (1, 16, 16, 16)
    unit, relu = {"padding": _SAME, "strideH": 1, "strideW": 1}, {"fusedActivationFunction": _RELU}
    image = net.input((1, 32, 32, 3), np.int8, 1 / 64, 0, name="image")
    stem, spatial, mixed, joined = (
        net.activation(name, features, zero_point)
        for name, zero_point in (("stem", -128), ("depthwise", -128), ("pointwise", 3), ("residual", -128))
    )
    halving = unit | relu | {"strideH": 2, "strideW": 2}
    net.operator("CONV_2D", net.weighted("stem", image, (16, 3, 3, 3)), [stem], "Conv2D", **halving)
    inputs = net.weighted("depthwise", stem, (1, 3, 3, 16), axis=3)
    net.operator("DEPTHWISE_CONV_2D", inputs, [spatial], "DepthwiseConv2D", depthMultiplier=1, **unit, **relu)
    net.operator("CONV_2D", net.weighted("pointwise", spatial, (16, 1, 1, 16)), [mixed], "Conv2D", **unit)
    net.operator("ADD", [stem, mixed], [joined], "Add", **relu)
    pooled = net.tensor(
        (1, 4, 4, 16), np.int8, net.subgraph.tensors[joined].quantization.scale, -128, name="pool"
    )
    window = dict.fromkeys(("filterHeight", "filterWidth", "strideH", "strideW"), 4)
    net.operator("AVERAGE_POOL_2D", [joined], [pooled], "Pool2D", padding=_VALID, **window)
    logits = net.tensor((1, 10), np.int8, 0.07, 0, name="logits")
    net.operator("FULLY_CONNECTED", net.weighted("logits", pooled, (10, 256)), [logits], "FullyConnected")
    scores = net.output((1, 10), np.int8, 1 / 256, -128, name="scores")
    net.operator("SOFTMAX", [logits], [scores], "Softmax", beta=1.0)
    (folder / NAME).write_bytes(net.to_bytes())
