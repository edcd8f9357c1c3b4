"""Small TOSA models with seeded weights: one for each part of the datapath, and a network."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from npu_sim import Model
from npu_sim.fixedpoint.multiplier import to_multiplier
from npu_sim.fixedpoint.rounding import Rounding
from npu_sim.fixedpoint.tables import tabulate
from npu_sim.ir import DType, Graph, GraphBuilder, Quantization, Tensor, ops
from npu_sim.model import evaluate

_RELU_ZERO_POINT = -128


def rescale(dtype: DType, *scales: float, output_zp: int = 0) -> ops.Rescale:
    multipliers, shifts = zip(*map(to_multiplier, scales), strict=True)
    return ops.Rescale(
        dtype=dtype, multiplier=multipliers, shift=shifts, output_zp=output_zp, rounding=Rounding.DOUBLE
    )


def add_int16() -> Graph:
    """Two int16 tensors of different scales, aligned in int32, added, and scaled back."""
    builder, fine, total = GraphBuilder(), 2.0**-26, Quantization(3.5e-4)
    inputs = [
        builder.input(name, (1, 8, 8, 4), DType.INT16, Quantization(scale))
        for name, scale in (("a", 2e-4), ("b", 1.3e-4))
    ]
    aligned = [
        builder.add(rescale(DType.INT32, x.quantization.scale / fine), x, name=f"{x.name}_aligned")
        for x in inputs
    ]
    wide = builder.add(ops.Add(), *aligned, name="add")
    return builder.finish(
        [builder.add(rescale(DType.INT16, fine / total.scale), wide, name="sum", quantization=total)]
    )


def tanh_int8() -> Graph:
    builder, given, result = GraphBuilder(), Quantization(1 / 32), Quantization(1 / 128)
    table = ops.Table(tabulate(lambda codes: np.tanh(codes * given.scale) / result.scale, 8))
    x = builder.input("x", (1, 8, 8, 16), DType.INT8, given)
    return builder.finish([builder.add(table, x, name="tanh", quantization=result)])


def conv3d_int48() -> Graph:
    """int16 activations and int8 weights, whose sums do not fit 32 bits once the bias is in."""
    builder, rng = GraphBuilder(), np.random.default_rng(3)
    x = builder.input("x", (1, 4, 8, 8, 8), DType.INT16)
    weights = builder.constant(rng.integers(-127, 128, (4, 3, 3, 3, 8)), DType.INT8, "weights")
    bias = builder.constant(rng.integers(-(2**36), 2**36, 4), DType.INT48, "bias")
    return builder.finish([builder.add(ops.Conv3d(pad=(1,) * 6), x, weights, bias, name="conv3d")])


class Network:
    """Builds int8 layers with random weights, scaled so that random input fills each layer's range."""

    def __init__(self, shape: tuple[int, ...], seed: int) -> None:
        self.builder, self._rng = GraphBuilder(), np.random.default_rng(seed)
        self.input = self.builder.input("x", shape, DType.INT8, Quantization(1 / 128))
        self._probe = self._rng.integers(-128, 128, shape)

    def layer(
        self,
        name: str,
        kind: Callable[..., ops.Convolution],
        x: Tensor,
        weights: tuple[int, ...],
        **window: tuple,
    ) -> Tensor:
        """A convolution and its rescale, with a ReLU unless it gives the logits."""
        builder, zero_point = self.builder, x.quantization.zero_point
        convolution = kind(input_zp=zero_point, **window)
        values = np.clip(np.rint(self._rng.normal(0, 40, weights)), -127, 127)
        bias = self._rng.integers(-500, 500, convolution.channels(weights)[1])
        constants = (
            builder.constant(values, DType.INT8, f"{name}_weights"),
            builder.constant(bias, DType.INT32, f"{name}_bias"),
        )
        sums = builder.add(convolution, x, *constants, name=name)
        peak = int(np.abs(evaluate(Model(builder.finish([sums])), {"x": self._probe})[name]).max())
        is_last = name == "fc"
        result = Quantization(1 / 16) if is_last else Quantization(6 / 255, _RELU_ZERO_POINT)
        scales = self._rng.uniform(0.8, 1.0, len(bias)) * (127 if is_last else 255) / peak
        step = rescale(DType.INT8, *scales, output_zp=result.zero_point)
        return builder.add(step, sums, name=f"{name}_out", quantization=result)

    def classify(self, x: Tensor, classes: int) -> Graph:
        features = self.builder.add(
            ops.Reshape((1, 1, 1, x.type.size)), x, name="features", quantization=x.quantization
        )
        scores = self.layer("fc", ops.Conv2d, features, (classes, 1, 1, x.type.size))
        logits = self.builder.add(
            ops.Reshape((1, classes)), scores, name="logits", quantization=scores.quantization
        )
        return self.builder.finish([logits])


def fully_connected() -> Graph:
    network = Network((1, 64), seed=4)
    return network.classify(network.input, 16)


def ds_cnn() -> Graph:
    """A convolution, three depthwise-separable blocks, a pool and a classifier."""
    network, same, halving = Network((1, 48, 48, 3), seed=5), (1, 1, 1, 1), (0, 1, 0, 1)
    x = network.layer("conv", ops.Conv2d, network.input, (16, 3, 3, 3), pad=halving, stride=(2, 2))
    for block, (channels, stride) in enumerate([(32, 1), (64, 2), (64, 1)], start=1):
        window = {"pad": halving if stride == 2 else same, "stride": (stride, stride)}
        x = network.layer(f"depthwise{block}", ops.DepthwiseConv2d, x, (3, 3, x.shape[-1], 1), **window)
        x = network.layer(f"pointwise{block}", ops.Conv2d, x, (channels, 1, 1, x.shape[-1]))
    pool = ops.AvgPool2d(kernel=(4, 4), stride=(4, 4), input_zp=_RELU_ZERO_POINT, output_zp=_RELU_ZERO_POINT)
    return network.classify(network.builder.add(pool, x, name="pool", quantization=x.quantization), 10)


def write(folder: Path) -> None:
    for build in (add_int16, tanh_int8, conv3d_int48, fully_connected, ds_cnn):
        Model(build()).save(folder / f"{build.__name__}.tosa")
