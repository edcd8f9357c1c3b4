"""Networks with a layer that Vela gets wrong in their middle, and streams that are damaged on purpose."""

import dataclasses

import numpy as np

from npu_sim.ethosu.arithmetic import Scale
from npu_sim.ethosu.segment import with_segments
from npu_sim.machine.program import Compute, ScaleByRecords
from tests.ethosu.models import RELU, SAME, VALID, binary, conv, pool, transpose, transpose_conv


def mirror_pad(n, x):
    edges = [[0, 0], [0, 0], [0, 0], [2, 2]]
    padded = n.like(x, (np.sum(edges, 1) + n.shape(x)).tolist())
    return n.add("MIRROR_PAD", [x, n.integers(edges)], padded, "MirrorPad")


def grouped(n, x):
    weights, bias, scale = n.parameters(x, (8, 3, 3, n.shape(x)[3] // 2))
    result = n.tensor([*n.shape(x)[:3], 8], scale=scale)
    return n.add("CONV_2D", [x, weights, bias], result, "Conv2D", padding=SAME, strideH=1, strideW=1)


def halves(n, x, axis):
    shape = [extent // (1 + (position == axis)) for position, extent in enumerate(n.shape(x))]
    return n.add("SPLIT", [n.integers(axis), x], [n.like(x, shape), n.like(x, shape)], "Split", numSplits=2)


def split_transpose_conv(n, x):
    return transpose_conv(n, halves(n, x, 1)[1], 8, (2, 4), (2, 2), SAME)


def split_batch_conv(n, x):
    return conv(n, halves(n, x, 3)[1], 8)


def narrow_bias_depthwise(n, x):
    return narrow_bias(n, x, depthwise=True)


def rsqrt(n, x):
    positive = n.add("ABS", [x], n.like(x))
    return n.add("RSQRT", [positive], n.tensor(n.shape(x), scale=0.05))


def narrow_bias(n, x, depthwise=False):
    result = conv(n, x, 8, depthwise=depthwise)
    bias = n.graph.tensors[n.graph.operators[-1].inputs[2]]
    values = n.rng.integers(-3000, 3000, 8)
    n.graph.operators[-1].inputs[2] = n.tensor([8], np.int32, bias.quantization.scale, 0, values)
    return result


def divide(n, x):
    divisor = n.tensor(n.shape(x), zero_point=-5, values=n.rng.integers(20, 120, n.shape(x)))
    return n.add("DIV", [x, divisor], n.tensor(n.shape(x), scale=scale_of(n, x) / 2), "Div")


def nearest(n, x):
    resized = n.like(x, [1, 13, 13, n.shape(x)[3]])
    return n.add("RESIZE_NEAREST_NEIGHBOR", [x, n.integers([13, 13])], resized, "ResizeNearestNeighbor")


def channel_sum(n, x):
    result = n.tensor([*n.shape(x)[:3], 1], scale=4 * scale_of(n, x))
    return n.add("SUM", [x, n.integers([3])], result, "Reducer", keepDims=True)


def scale_of(n, x):
    """As `Net.tensor` takes it."""
    return float(np.float32(n.graph.tensors[x].quantization.scale[0])) * 256 ** (n.dtype.itemsize - 1)


def amplifier(n, x):
    """A convolution whose result moves by several LSB for each LSB of its input."""
    result = conv(n, x, 8)
    n.graph.tensors[result].quantization.scale[0] /= 4
    return result


def embedded(n, layer, batch=1):
    """The layer's result, and the output of a network that has two layers before it and three after it."""
    x = conv(n, conv(n, n.input(batch, 8, 7, 5), 8, activation=RELU), 8, depthwise=True)
    wrong = layer(n, x)
    x = conv(n, wrong, 6)
    return wrong, conv(n, binary(n, "ADD", x, conv(n, x, 6, (1, 1)), 2 * scale_of(n, x)), 4)


def joined(n, x):
    other = conv(n, x, 8, (1, 1))
    n.graph.tensors[other].quantization = n.graph.tensors[x].quantization
    shape = [*n.shape(x)[:3], n.shape(x)[3] + 8]
    return n.add("CONCATENATION", [x, other], n.like(x, shape), "Concatenation", axis=3)


def _padded(n, x):
    edges = [[0, 0], [1, 1], [1, 1], [0, 0]]
    padded = n.add("PAD", [x, n.integers(edges)], n.like(x, (np.sum(edges, 1) + n.shape(x)).tolist()))
    return conv(n, padded, 16, padding=VALID)


def _on_the_cpu(n, x):
    real = n.add("DEQUANTIZE", [x], n.tensor(n.shape(x), np.float32, None))
    return n.add("QUANTIZE", [n.add("FLOOR", [real], n.like(real))], n.like(x))


def _reshaped(n, x):
    _, height, width, depth = n.shape(x)
    shape = [1, width, height, depth]
    return n.add("RESHAPE", [x, n.integers(shape)], n.like(x, shape))


_LAYERS = (
    lambda n, x: conv(n, x, int(n.rng.choice([8, 24, 40])), activation=RELU),
    lambda n, x: conv(n, x, 48, (1, 1)),
    lambda n, x: conv(n, x, n.shape(x)[3], depthwise=True),
    lambda n, x: conv(n, x, 16, stride=(2, 2), padding=VALID if min(n.shape(x)[1:3]) > 8 else SAME),
    lambda n, x: pool(n, "MAX", x, (2, 2), (1, 1), SAME),
    lambda n, x: binary(n, "ADD", x, conv(n, x, n.shape(x)[3], (1, 1)), 2 * scale_of(n, x)),
    lambda n, x: n.add(
        "LEAKY_RELU", [conv(n, x, 16)], n.like(len(n.graph.tensors) - 1), "LeakyRelu", alpha=0.25
    ),
    lambda n, x: conv(n, halves(n, x, 3)[1], 16, (1, 1)),
    lambda n, x: transpose(n, x, [0, 2, 1, 3]),
    joined,
    _padded,
    _on_the_cpu,
    _reshaped,
)


def random_network(n, depth=8):
    x = conv(n, n.input(1, 32, 24, 3), 16)
    for choice in n.rng.integers(len(_LAYERS), size=depth):
        x = _LAYERS[choice](n, x)
    return conv(n, x, 4)


def damaged(graph, layer, only=None):
    """The compiled graph with a wrong output zero point in a layer's operations, or in `only` that one."""
    seen = []

    def changed(command):
        if not isinstance(command, Compute) or command.layer != layer or not command.steps:
            return command
        seen.append(command)
        step, *later = command.steps
        scale = getattr(step.operator, "template", step.operator)
        if only not in (None, len(seen) - 1) or not isinstance(scale, Scale):
            return command
        scale = dataclasses.replace(scale, output_zp=scale.output_zp + 23)
        operator = ScaleByRecords(scale) if isinstance(step.operator, ScaleByRecords) else scale
        return dataclasses.replace(command, steps=(dataclasses.replace(step, operator=operator), *later))

    def in_segment(segment):
        commands = tuple(map(changed, segment.program.commands))
        return dataclasses.replace(segment, program=dataclasses.replace(segment.program, commands=commands))

    return with_segments(graph, in_segment)
