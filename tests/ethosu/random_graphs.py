"""Seeded TFLite graphs of several layers, with branches, and with operators that Vela leaves to the CPU."""

import numpy as np

from tests.ethosu import models
from tests.ethosu.models import RELU, RELU6, SAME, Net


def write_random_graph(folder, seed):
    n = Net("int16" if seed % 7 == 6 else "int8", seed)

    def pick(low, high):
        return int(n.rng.integers(low, high + 1))

    def choose(*options):
        return options[pick(0, len(options) - 1)]

    def convolution(x):
        kernel, stride = (pick(1, 4), pick(1, 3)), choose((1, 1), (1, 1), (2, 2), (1, 2), (4, 4))
        return models.conv(n, x, pick(1, 40), kernel, stride, activation=choose(0, RELU, RELU6))

    def depthwise(x):
        return models.conv(n, x, n.shape(x)[3] * choose(1, 1, 1, 2), depthwise=True)

    def pool(x):
        return models.pool(
            n, choose("MAX", "AVERAGE"), x, choose((2, 2), (3, 3), (9, 9)), (pick(1, 2),) * 2, SAME
        )

    def residual(x):
        return models.binary(n, choose("ADD", "SUB", "MUL"), x, models.conv(n, x, n.shape(x)[3]), scale=0.9)

    def activation(x):
        return n.add("LEAKY_RELU", [x], n.like(x), "LeakyRelu", alpha=0.25)

    def transpose(x):
        return models.transpose(n, x, choose([0, 2, 1, 3], [0, 3, 1, 2], [0, 1, 3, 2]))

    def pad(x):
        edges = [[0, 0], [pick(0, 2), 1], [1, pick(0, 2)], [0, 0]]
        return n.add("PAD", [x, n.integers(edges)], n.like(x, (np.sum(edges, 1) + n.shape(x)).tolist()))

    def concatenation(x):
        axis = pick(1, 3)
        shape = [extent * (1 + (position == axis)) for position, extent in enumerate(n.shape(x))]
        other = models.pool(n, "MAX", x, (3, 3), (1, 1), SAME)
        return n.add("CONCATENATION", [x, other], n.like(x, shape), "Concatenation", axis=axis)

    def resize(x):
        _, height, width, depth = n.shape(x)
        size = [extent * factor for factor in [pick(2, 3)] for extent in (height, width)]
        result = n.like(x, [1, *size, depth])
        return n.add("RESIZE_NEAREST_NEIGHBOR", [x, n.integers(size)], result, "ResizeNearestNeighbor")

    def through_floats(x):
        real = n.add("DEQUANTIZE", [x], n.tensor(n.shape(x), np.float32, None))
        return n.add("QUANTIZE", [n.add("FLOOR", [real], n.like(real))], n.like(x))

    layers = [convolution] * 3 + [depthwise, pool, residual, activation, transpose, pad, concatenation]
    x = convolution(n.input(1, pick(6, 32), pick(6, 32), pick(1, 20)))
    for _ in range(pick(2, 7)):
        is_small = np.prod(n.shape(x)) < 10_000
        x = choose(*layers, resize, through_floats)(x) if is_small else convolution(x)
    (path := folder / f"graph{seed}.tflite").write_bytes(n.serialized(x))
    return path
