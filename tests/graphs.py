"""Seeded graphs for tests of everything that runs a graph."""

import numpy as np

import npu_sim
from npu_sim.fixedpoint.rounding import Rounding
from npu_sim.formats.values import random_inputs
from npu_sim.ir import DType, GraphBuilder, ops


def target_with(sram_bytes, name="reference", **overrides):
    return npu_sim.load_target(name, {"memory.sram.size_bytes": sram_bytes, **overrides})


def inputs_for(model, seed=0):
    return random_inputs(model.graph, np.random.default_rng(seed))


def assert_same(ours, expected):
    assert list(ours) == list(expected)
    for name, value in expected.items():
        np.testing.assert_array_equal(ours[name], value, err_msg=name, strict=True)


class RandomNetwork:
    """Layers with random geometry and values, from one seed."""

    def __init__(self, seed):
        self.rng, self.builder = np.random.default_rng(seed), GraphBuilder()

    def pick(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def input(self, shape, dtype=DType.INT8, name="x"):
        return self.builder.input(name, shape, dtype)

    def model(self, *outputs):
        return npu_sim.Model(self.builder.finish(outputs))

    def constant(self, shape, dtype=DType.INT8):
        limit = {DType.INT4: 7, DType.INT8: 127}.get(dtype, 5000)
        return self.builder.constant(self.rng.integers(-limit, limit + 1, shape), dtype)

    def rescale(self, x, shift, dtype=DType.INT8, per_channel=True):
        count = x.shape[-1] if per_channel else 1
        operator = ops.Rescale(
            dtype=dtype,
            multiplier=tuple(self.rng.integers(1 << 30, 1 << 31, count).tolist()),
            shift=(shift,) * count,
            output_zp=self.pick(-20, 20) if dtype is DType.INT8 else 0,
            rounding=Rounding.DOUBLE,
        )
        return self.builder.add(operator, x)

    def window(self, extents, dilate=True):
        """A kernel, stride, dilation and padding that TOSA accepts for these extents."""
        axes = []
        for extent in extents:
            kernel, stride, dilation = self.pick(1, 3), self.pick(1, 2), self.pick(1, 1 + dilate)
            reach = (kernel - 1) * dilation + 1
            before = self.pick(0, reach - 1)
            after = max(reach - extent - before, 0)
            after += -(extent + before + after - reach) % stride
            if not dilate and after >= kernel:
                kernel, stride, before, after = 1, 1, 0, 0
            axes.append((kernel, stride, dilation, (before, after)))
        kernel, stride, dilation, pads = zip(*axes, strict=True)
        return kernel, {"stride": stride, "dilation": dilation, "pad": sum(pads, ())}

    def convolution(self, x, channels=None, depthwise=False):
        kernel, window = self.window(x.shape[1:-1])
        wide = x.dtype is DType.INT16
        if depthwise:
            kind, shape = ops.DepthwiseConv2d, (*kernel, x.shape[-1], self.pick(1, 2))
        else:
            kind = ops.Conv3d if len(kernel) == 3 else ops.Conv2d
            shape = (channels or self.pick(1, 40), *kernel, x.shape[-1])
        operator = kind(input_zp=0 if wide else self.pick(-128, 127), **window)
        weights = self.constant(shape, DType.INT8 if wide or self.pick(0, 3) else DType.INT4)
        bias = self.constant(operator.channels(shape)[1], DType.INT48 if wide else DType.INT32)
        return self.rescale(self.builder.add(operator, x, weights, bias), 40, x.dtype)

    def pool(self, x):
        kernel, window = self.window(x.shape[1:3], dilate=False)
        kind = ops.MaxPool2d if self.pick(0, 1) else ops.AvgPool2d
        return self.builder.add(kind(kernel=kernel, stride=window["stride"], pad=window["pad"]), x)

    def table(self, x):
        return self.builder.add(ops.Table(tuple(self.rng.integers(-128, 128, 256).tolist())), x)

    def add(self, one, other):
        widened = [self.rescale(x, 21, DType.INT32, per_channel=False) for x in (one, other)]
        return self.rescale(self.builder.add(ops.Add(), *widened), 42, per_channel=False)

    def residual(self, x):
        wide = self.builder.add(
            ops.Conv2d(), x, self.constant((24, 1, 1, x.shape[-1])), self.constant(24, DType.INT32)
        )
        weights, bias = self.constant((x.shape[-1], 3, 3, 24)), self.constant(x.shape[-1], DType.INT32)
        sums = self.builder.add(ops.Conv2d(pad=(1, 1, 1, 1)), self.rescale(wide, 39), weights, bias)
        return self.add(x, self.rescale(sums, 41))

    def upsample(self, x):
        if self.pick(0, 1):
            return self.builder.add(
                ops.Resize(scale=(3, 2, 2, 1), offset=(-1, 0), border=(x.shape[1] % 2, 1)), x
            )
        operator = ops.TransposeConv2d(stride=(2, self.pick(1, 3)), out_pad=(-1, 0, 0, 1), input_zp=3)
        sums = self.builder.add(
            operator, x, self.constant((5, 3, 2, x.shape[-1])), self.constant(1, DType.INT32)
        )
        return self.rescale(sums, 40)

    def movement(self, x):
        _, height, width, depth = x.shape
        operators = [
            ops.Pad((0, 0, 1, 2, 0, 1, 0, 0), self.pick(-5, 5)),
            ops.Slice((0, height // 3, 0, depth // 2), (1, height - height // 3, width, depth - depth // 2)),
            ops.Transpose((0, 2, 1, 3)),
            ops.Reverse(self.pick(1, 3)),
            ops.Reshape((1, width, height, depth)),
            ops.Tile((1, 1, 2, 1)),
            ops.Concat(self.pick(1, 3)),
        ]
        operator = operators[self.pick(0, len(operators) - 1)]
        return self.builder.add(operator, *([x, self.table(x)] if isinstance(operator, ops.Concat) else [x]))

    def any_layer(self, x):
        layers = [
            self.convolution,
            self.convolution,
            lambda x: self.convolution(x, depthwise=True),
            self.pool,
            self.table,
            self.residual,
            self.upsample,
            self.movement,
            self.movement,
        ]
        return layers[self.pick(0, len(layers) - 1)](x)


def random_convolution(seed):
    """One convolution: 2-D, depthwise or 3-D, on int8 or int16."""
    network = RandomNetwork(seed)
    extents = (
        [network.pick(1, 6) for _ in range(3)] if seed % 5 == 0 else [network.pick(1, 14) for _ in range(2)]
    )
    shape = (network.pick(1, 2), *extents, network.pick(1, 40))
    x = network.input(shape, DType.INT16 if seed % 3 == 0 else DType.INT8)
    return network.model(network.convolution(x, depthwise=seed % 5 == 1))


def random_network(seed):
    """A few layers of every kind, sometimes with an inner tensor as a second output."""
    network = RandomNetwork(seed)
    made = [network.input((1, network.pick(4, 24), network.pick(3, 12), network.pick(1, 12)))]
    for _ in range(network.pick(2, 6)):
        if made[-1].type.size < 20_000:
            made.append(network.any_layer(made[-1]))
    return network.model(*dict.fromkeys([made[-1], made[1 if seed % 4 == 0 else -1]]))


def deep_network(seed, depth=12):
    """The same mix, `depth` layers deep. A convolution narrows any tensor that has grown large."""
    network = RandomNetwork(seed)
    x = network.input((1, network.pick(4, 24), network.pick(3, 12), network.pick(1, 12)))
    for _ in range(depth):
        x = network.any_layer(x) if x.type.size < 20_000 else network.convolution(x, channels=4)
    return network.model(x)


def wide_network(seed, branches=8):
    """Many tensors are live at once: all of a chain's results are kept, and added in a random order."""
    network = RandomNetwork(seed)
    made = [network.input((1, network.pick(8, 16), network.pick(8, 16), network.pick(16, 24)))]
    for _ in range(branches):
        made.append(network.table(made[-1]))
    total, *rest = (made[position] for position in network.rng.permutation(len(made)))
    for x in rest:
        total = network.add(total, x)
    return network.model(total)
