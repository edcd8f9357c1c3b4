"""Seeded one-operator models, drawn over shapes, strides, dilations, padding, zero points and ties."""

import math
from functools import partial

import numpy as np

from tools.examples.tflite_writer import Writer

SAME, VALID = 0, 1
ALL = ("int8", "int16", "uint8", "float32")
INT8_AND_FLOAT = ("int8", "float32")
SIGNED = ("int8", "int16", "float32")
FLOAT = ("float32",)


class Draw(Writer):
    """Picks what it is not told. One model in three has power-of-two scales, which tie often."""

    def __init__(self, seed, dtype):
        super().__init__()
        self.rng, self.dtype = np.random.default_rng(seed), np.dtype(dtype)
        self.ties, self.is_float = seed % 3 == 0, self.dtype.kind == "f"
        self.unit = 2.0 ** (3 - 8 * self.dtype.itemsize)  # A scale at which the codes span about -4 to 4.

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def between(self, low, high, count=None):
        return self.rng.integers(low, high, count, endpoint=True).tolist()

    def shape(self, rank=None, largest=7):
        return self.between(1, largest, rank or self.between(1, 4))

    def scale(self, typical, count=None):
        exponents = math.log2(typical) + self.rng.uniform(-1.5, 1.5, count)
        return np.float32(2.0 ** (np.round(exponents) if self.ties else exponents))

    def meaning(self, gain=1.0):
        if self.dtype.name not in ALL[:3]:
            return ()
        middle = 128 if self.dtype.kind == "u" else 0
        offset = self.pick(0, -128, 127, *self.between(-60, 60, 5)) if self.dtype.itemsize == 1 else 0
        return self.scale(self.unit * gain), middle + offset

    def values(self, shape, dtype=None):
        dtype = np.dtype(dtype or self.dtype)
        if dtype.kind in "fb":
            normal = self.rng.standard_normal(shape)
            return np.asarray(normal > 0 if dtype.kind == "b" else normal, dtype)
        low, high = (-999, 999) if dtype.itemsize > 2 else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        return np.asarray(self.rng.integers(low, high, shape, endpoint=True), dtype)

    def source(self, shape, meaning=None):
        return self.input(shape, self.dtype, *(meaning or self.meaning()))

    def result(self, shape, meaning=None):
        return self.output(shape, self.dtype, *(meaning or self.meaning()))

    def activation(self):
        return {"fusedActivationFunction": self.pick(0, 0, 0, 1, 2, 3)}

    def weights(self, shape, axis, input_meaning, per_channel=None, bias_type=None):
        """Weights, a bias, and an output meaning at which few results saturate."""
        channels = shape[axis]
        if self.is_float:
            return (
                self.constant(self.values(shape), "float32"),
                self.constant(self.values(channels), "float32"),
                (),
            )
        is_unsigned = self.dtype.kind == "u"
        per_channel = not is_unsigned and (self.pick(True, False) if per_channel is None else per_channel)
        largest = 3 if self.ties else 127
        scales = self.scale(1 / largest, channels if per_channel else None)
        codes, middle = self.rng.integers(-largest, largest, shape, endpoint=True), 128 * is_unsigned
        zero_point = middle + self.between(-3, 3) * is_unsigned
        weights = self.constant(
            codes + middle, "uint8" if is_unsigned else "int8", scales, zero_point, axis=axis
        )
        bias_type = bias_type or ("int64" if self.dtype.itemsize == 2 else "int32")
        bias = self.constant(
            self.between(-50 * largest, 50 * largest, channels), bias_type, scales * input_meaning[0]
        )
        return weights, bias, self.meaning(math.sqrt(math.prod(shape) / channels))

    def window(self, kernel, dilation=(1, 1)):
        """Options, and the input's and output's height and width."""
        stride, padding = self.between(1, 3, 2), self.pick(SAME, VALID)
        reach = [(taps - 1) * gap + 1 for taps, gap in zip(kernel, dilation, strict=True)]
        lost = [span - 1 if padding == VALID else 0 for span in reach]
        covered = self.between(1, 9, 2)
        options = {"padding": padding, "strideH": stride[0], "strideW": stride[1], **self.activation()}
        return options, np.add(covered, lost).tolist(), (-(-np.array(covered) // stride)).tolist()


def convolution(d, depthwise=False, groups=1, bias_type=None):
    kernel, dilation, meaning = d.between(1, 4, 2), d.pick((1, 1), d.between(1, 3, 2)), d.meaning()
    options, before, after = d.window(kernel, dilation)
    options |= {"dilationHFactor": dilation[0], "dilationWFactor": dilation[1]}
    batch, taken, made = d.between(1, 2), d.between(1, 19), d.between(1, 9) * groups
    if depthwise:
        options["depthMultiplier"] = d.pick(1, 1, 2, 3)
        made = taken * options["depthMultiplier"]
    shape, axis = ((1, *kernel, made), 3) if depthwise else ((made, *kernel, taken), 0)
    weights, bias, output = d.weights(shape, axis, meaning, bias_type=bias_type)
    kind, table = ("DEPTHWISE_CONV_2D", "DepthwiseConv2D") if depthwise else ("CONV_2D", "Conv2D")
    inputs = [d.source((batch, *before, taken * groups), meaning), weights, bias]
    d.operator(kind, inputs, [d.result((batch, *after, made), output)], table, **options)


def transposed_convolution(d):
    kernel, meaning = d.between(1, 4, 2), d.meaning()
    options, large, small = d.window(kernel)
    batch, taken, made = d.between(1, 2), d.between(1, 6), d.between(1, 6)
    weights, bias, output = d.weights((made, *kernel, taken), 0, meaning)
    shape = (batch, *large, made)
    inputs = [d.constant(shape), weights, d.source((batch, *small, taken), meaning), bias]
    d.operator(
        "TRANSPOSE_CONV", inputs[: d.pick(3, 4)], [d.result(shape, output)], "TransposeConv", **options
    )


def fully_connected(d, bias_type=None):
    leading, taken, made, meaning = d.shape(d.between(1, 3)), d.between(1, 40), d.between(1, 30), d.meaning()
    weights, bias, output = d.weights((made, taken), 0, meaning, bias_type=bias_type)
    keep = d.pick(True, False)
    shape = (*leading, made) if keep else (math.prod(leading), made)
    inputs = [d.source((*leading, taken), meaning), weights, d.pick(bias, bias, -1)]
    options = {"keepNumDims": keep, **d.activation()}
    d.operator("FULLY_CONNECTED", inputs, [d.result(shape, output)], "FullyConnected", **options)


def batch_matmul(d):
    (rows, depth, columns), batch = d.shape(3, 9), d.shape(2, 3)
    adj_x, adj_y = d.pick(True, False), d.pick(True, False)
    batches = [[d.pick(1, extent, extent) for extent in batch][d.between(0, 2) :] for _ in range(2)]
    left = d.source((*batches[0], *[rows, depth][:: -1 if adj_x else 1]))
    shape = (*batches[1], *[depth, columns][:: -1 if adj_y else 1])
    right = d.source(shape) if d.pick(True, False) else d.constant(d.values(shape), d.dtype, *d.meaning())
    output = d.result((*np.broadcast_shapes(*batches), rows, columns), d.meaning(16))
    d.operator("BATCH_MATMUL", [left, right], [output], "BatchMatMul", adjX=adj_x, adjY=adj_y)


def pool(d, kind):
    kernel, meaning, (batch, depth) = d.between(1, 5, 2), d.meaning(), d.shape(2, 3)
    options, before, after = d.window(kernel)
    ends = [d.source((batch, *before, depth), meaning)], [d.result((batch, *after, depth), meaning)]
    d.operator(kind, *ends, "Pool2D", filterHeight=kernel[0], filterWidth=kernel[1], **options)


def binary(d, kind, table=None, gain=1, shared=False, result_type=None, nonzero=False):
    shape, meaning = d.shape(), d.meaning() if shared else None
    other = d.pick(shape, [d.pick(1, extent) for extent in shape][d.between(0, len(shape) - 1) :])
    left = d.source(shape, meaning)
    if nonzero or d.pick(False, False, True):
        values, known = d.values(other), meaning or d.meaning()
        right = d.constant(np.where(values == (known or (0, 0))[1], values // 2 + 1, values), d.dtype, *known)
    else:
        right = d.source(other, meaning)
    output = d.output(shape, result_type) if result_type else d.result(shape, meaning or d.meaning(gain))
    inputs = [left, right][:: 1 if nonzero or kind == "PRELU" else d.pick(1, -1)]
    d.operator(kind, inputs, [output], table, **(d.activation() if table and d.dtype != np.int32 else {}))


def divide(d):
    """With a coarser output the int8 kernel shifts by more than 31 bits, which C leaves undefined."""
    binary(d, "DIV", "Div", nonzero=True)
    left, right, output = (d.subgraph.tensors[at].quantization for at in (0, 1, 2))
    if output:
        output.scale = left.scale / right.scale / np.float32(d.rng.uniform(70, 140))


def add_n(d):
    shape, meaning = d.shape(), d.meaning()
    d.operator(
        "ADD_N", [d.source(shape, meaning) for _ in range(d.between(2, 4))], [d.result(shape, d.meaning(3))]
    )


def unary(d, kind, table=None, output=None, gain=1, **options):
    """`output` maps a type to the meaning that the kernel demands."""
    shape, meaning = (d.between(1, 3), d.between(200, 400)), d.meaning(gain)
    wanted = (output or {}).get(d.dtype.name) or d.pick(meaning, d.meaning(gain), d.meaning(gain))
    d.operator(kind, [d.source(shape, meaning)], [d.result(shape, wanted)], table, **options)


def of_positive(d, kind):
    """An ABS comes first, since the kernels refuse negative values."""
    shape = (d.between(200, 400),)
    size = d.tensor(shape, d.dtype, *d.meaning())
    d.operator("ABS", [d.source(shape)], [size])
    d.operator(kind, [size], [d.result(shape)])


def softmax(d, kind="SOFTMAX", result_type=None):
    shape = (*d.shape(d.between(1, 3), 6), d.pick(1, 2, 10, 37, 200))
    dtype = np.dtype(result_type or d.dtype)
    meanings = SHARES | {"int16": (2.0**-16, -32768)} if result_type else SHARES
    meaning = ((1 / 16, 127) if kind == "LOG_SOFTMAX" else meanings[dtype.name]) if not d.is_float else ()
    table, options = ("Softmax", {"beta": d.pick(1.0, 1.0, 0.5, 2.3)}) if kind == "SOFTMAX" else (None, {})
    source = d.source(shape, d.meaning(d.pick(0.1, 1, 4, 16)))
    d.operator(kind, [source], [d.output(shape, dtype, *meaning)], table, **options)


def reduction(d, kind, gain=None):
    shape, meaning, keep = d.shape(), d.meaning(), d.pick(True, False)
    axes = d.rng.permutation(len(shape))[: d.between(1, len(shape))].tolist()
    if d.pick(False, False, True):
        shape, axes = [d.between(1, 2), *d.shape(2), d.between(1, 40)], [1, 2]
    reduced = np.zeros(shape).sum(tuple(axes), keepdims=keep).shape
    inputs = [d.source(shape, meaning), d.constant([axis - d.pick(0, len(shape)) for axis in axes])]
    output = d.result(reduced, d.pick(meaning, d.meaning(gain)) if gain else meaning)
    d.operator(kind, inputs, [output], "Reducer", keepDims=keep)


def arg_extreme(d, kind, table):
    shape = d.shape(largest=12)
    axis = d.between(0, len(shape) - 1)
    output = d.output(shape[:axis] + shape[axis + 1 :], "int32")
    d.operator(kind, [d.source(shape), d.constant([axis])], [output], table, outputType=2)


def convert(d, kind, result_type):
    shape, other = (d.between(200, 400),), Draw(d.between(0, 999), result_type)
    meaning = other.meaning() if result_type != "int32" else (d.scale(1e-4), 0)
    source = d.source(shape) if kind != "CAST" else d.input(shape, d.dtype)
    d.operator(kind, [source], [d.output(shape, result_type, *(meaning if kind != "CAST" else ()))])


def resize(d, kind, table):
    shape, size, meaning = d.shape(4), d.between(1, 15, 2), d.meaning()
    size = d.pick(size, [2 * shape[1], 2 * shape[2]])
    align_corners, half_pixel = d.pick((False, False), (True, False), (False, True))
    ends = [d.source(shape, meaning), d.constant(size)], [d.result((shape[0], *size, shape[3]), meaning)]
    d.operator(kind, *ends, table, alignCorners=align_corners, halfPixelCenters=half_pixel)


def move(d, kind, shape, constants, result, table=None, **options):
    """An operator of one tensor and some int32 constants, which keeps the tensor's meaning."""
    meaning = d.meaning()
    inputs = [d.source(shape, meaning), *map(d.constant, constants)]
    d.operator(kind, inputs, [d.result(result, meaning)], table, **options)


def reshape(d):
    shape = d.shape()
    move(d, "RESHAPE", shape, [[-1, shape[0]]], (math.prod(shape[1:]), shape[0]))


def squeeze(d):
    shape = [1, *d.shape(2), 1]
    axes = d.pick([], [0], [-1], [0, 3])
    move(
        d,
        "SQUEEZE",
        shape,
        [],
        np.zeros(shape).squeeze(tuple(axes) or None).shape,
        "Squeeze",
        squeezeDims=axes,
    )


def expand_dims(d):
    shape, axis = d.shape(3), d.between(-4, 3)
    move(d, "EXPAND_DIMS", shape, [[axis]], np.expand_dims(np.zeros(shape), axis).shape)


def transpose(d):
    shape = d.shape(d.between(1, 5), 4)
    order = d.rng.permutation(len(shape))
    move(d, "TRANSPOSE", shape, [order], np.array(shape)[order])


def reverse(d):
    shape = d.shape()
    move(d, "REVERSE_V2", shape, [[d.between(0, len(shape) - 1)]], shape)


def plain_slice(d):
    shape = d.shape()
    start = [d.between(0, extent - 1) for extent in shape]
    rest = np.subtract(shape, start).tolist()
    size = [d.pick(-1, d.between(1, most)) for most in rest]
    move(d, "SLICE", shape, [start, size], np.where(np.array(size) < 0, rest, size))


def strided_slice(d):
    shape, index, masks = d.shape(largest=9), [], {"beginMask": 0, "endMask": 0, "shrinkAxisMask": 0}
    bounds = [[], [], []]
    for axis, extent in enumerate(shape):
        shrink, item = d.between(0, 4) == 0, slice(0, 0)
        while not range(extent)[item]:
            begin, end, step = *d.between(-extent - 1, extent + 1, 2), d.pick(1, 1, 2, 3, -1, -2)
            item = slice(d.pick(begin, begin, None), d.pick(end, end, None), step)
        if shrink:
            item = begin = d.between(-extent, extent - 1)
            end, step = begin + 1, 1
        for name, is_set in zip(
            masks, (0, 0, 1) if shrink else (item.start is None, item.stop is None, 0), strict=True
        ):
            masks[name] |= is_set << axis
        index.append(item)
        bounds = [[*known, new] for known, new in zip(bounds, (begin, end, step), strict=True)]
    move(d, "STRIDED_SLICE", shape, bounds, np.zeros(shape)[tuple(index)].shape, "StridedSlice", **masks)


def pad(d, kind):
    shape, meaning = d.shape(), d.meaning()
    edges = np.array(d.between(0, 3, (len(shape), 2)))
    inputs = [d.source(shape, meaning), d.constant(edges)]
    inputs += [d.constant(d.values(1), d.dtype, *meaning)] * (kind == "PADV2")
    d.operator(kind, inputs, [d.result(shape + edges.sum(1), meaning)])


def mirror_pad(d):
    shape, symmetric = d.shape(), d.pick(0, 1)
    edges = np.array([d.between(0, extent - 1 + symmetric, 2) for extent in shape])
    move(d, "MIRROR_PAD", shape, [edges], shape + edges.sum(1), "MirrorPad", mode=symmetric)


def gather(d):
    shape = d.shape()
    axis = d.between(0, len(shape) - 1)
    shared, own = d.pick(0, d.between(0, axis)), d.shape(d.between(1, 2), 3)
    indices = d.between(0, shape[axis] - 1, shape[:shared] + own)
    move(
        d,
        "GATHER",
        shape,
        [indices],
        shape[:axis] + own + shape[axis + 1 :],
        "Gather",
        axis=axis,
        batchDims=shared,
    )


def gather_nd(d):
    shape, count = d.shape(), d.between(1, 5)
    depth = d.between(1, len(shape))
    indices = np.transpose([d.between(0, extent - 1, count) for extent in shape[:depth]])
    move(d, "GATHER_ND", shape, [indices], [count, *shape[depth:]])


def depth_and_space(d, kind, table):
    (batch, height, width, depth), block = d.shape(4, 3), d.between(1, 3)
    shapes = [(batch, height, width, depth * block**2), (batch, height * block, width * block, depth)]
    before, after = shapes[:: 1 if kind == "DEPTH_TO_SPACE" else -1]
    move(d, kind, before, [], after, table, blockSize=block)


def batch_and_space(d, kind):
    (batch, depth), blocks, counts = d.shape(2, 3), d.between(1, 3, 2), d.between(3, 5, 2)
    edges = np.array(d.between(0, 1, (2, 2)))
    shapes = [
        (batch, *(np.multiply(blocks, counts) - edges.sum(1)), depth),
        (batch * math.prod(blocks), *counts, depth),
    ]
    before, after = shapes[:: 1 if kind == "SPACE_TO_BATCH_ND" else -1]
    move(d, kind, before, [blocks, edges], after)


def broadcast_to(d):
    shape = d.shape()
    move(d, "BROADCAST_TO", [d.pick(1, extent) for extent in shape[len(shape) // 3 :]], [shape], shape)


def tile(d):
    shape = d.shape(largest=3)
    multiples = d.shape(len(shape), 3)
    move(d, "TILE", shape, [multiples], np.multiply(shape, multiples))


def parts(d, kind, table):
    """The operators that join or divide tensors along an axis."""
    shape, meaning, count = d.shape(d.between(1, 3)), d.meaning(), d.between(2, 4)
    axis, stacks = d.between(0, len(shape) - 1), "PACK" in kind
    sizes = [1] * count if stacks else [shape[axis]] * count if kind == "SPLIT" else d.between(1, 4, count)
    pieces = [shape[:axis] + ([] if stacks else [size]) + shape[axis + 1 :] for size in sizes]
    whole = [*shape[:axis], sum(sizes), *shape[axis + 1 :]]
    axis -= d.pick(0, len(shape))
    if kind in ("CONCATENATION", "PACK"):
        own_scales = kind == "CONCATENATION" and d.dtype.kind == "u"
        inputs = [d.source(piece, None if own_scales else meaning) for piece in pieces]
        counted = {"valuesCount": count} if stacks else {}
        return d.operator(kind, inputs, [d.result(whole, meaning)], table, axis=axis, **counted)
    source, outputs = d.source(whole, meaning), [d.result(piece, meaning) for piece in pieces]
    if stacks:
        return d.operator(kind, [source], outputs, table, axis=axis, num=count)
    where = d.constant(axis)
    inputs = (
        [where, source]
        if kind == "SPLIT"
        else [source, d.constant([d.pick(-1, sizes[0]), *sizes[1:]]), where]
    )
    return d.operator(kind, inputs, outputs, table, numSplits=count)


def select(d):
    shape, meaning = d.shape(), d.meaning()
    inputs = [
        d.input([d.pick(1, extent) for extent in shape], bool),
        *(d.source(shape, meaning) for _ in range(2)),
    ]
    d.operator("SELECT_V2", inputs, [d.result(shape, meaning)])


def lstm(d):
    steps, batch, taken, units = d.between(1, 4), d.between(1, 3), d.between(1, 9), d.between(1, 9)
    time_major, meaning, hidden = d.pick(True, False), d.meaning(), d.meaning(0.25)
    leading = (steps, batch) if time_major else (batch, steps)
    driving, biases, _ = zip(*(d.weights((units, taken), 0, meaning, False) for _ in range(4)), strict=True)
    recurrent = [d.weights((units, units), 0, hidden, False)[0] for _ in range(4)]
    cell = ("float32",) if d.is_float else ("int16", 2.0 ** d.between(-15, -9))
    states = [d.tensor((batch, units), *kind, variable=True) for kind in ((d.dtype, *hidden), cell)]
    inputs = [
        d.source((*leading, taken), meaning),
        *driving,
        *recurrent,
        -1,
        -1,
        -1,
        *biases,
        -1,
        -1,
        *states,
    ]
    options = {"fusedActivationFunction": 4, "timeMajor": time_major, "cellClip": d.pick(0.0, 10.0, 0.7)}
    outputs = [d.result((*leading, units), hidden)]
    d.operator(
        "UNIDIRECTIONAL_SEQUENCE_LSTM", inputs + [-1] * 4, outputs, "UnidirectionalSequenceLSTM", **options
    )


def svdf(d):
    (batch, rank, units, memory), taken, meaning = d.shape(4, 4), d.between(1, 9), d.meaning()
    features = d.weights((units * rank, taken), 0, meaning, False)[0]
    inner = Draw(d.between(0, 999), d.dtype if d.is_float else d.pick("int8", "int16"))
    taps, kept = inner.meaning(0.25)[:1], inner.meaning(4)
    weights = d.constant(inner.values((units * rank, memory)) // (1 if d.is_float else 8), inner.dtype, *taps)
    bias = (
        (d.values(units), "float32")
        if d.is_float
        else (d.between(-999, 999, units), "int32", taps[0] * kept[0])
    )
    state = d.tensor((batch, units * rank * memory), inner.dtype, *kept, variable=True)
    inputs = [d.source((batch, taken), meaning), features, weights, d.constant(*bias), state]
    d.operator("SVDF", inputs, [d.result((batch, units))], "SVDF", rank=rank, fusedActivationFunction=1)


SHARES = {"int8": (1 / 256, -128), "uint8": (1 / 256, 0), "int16": (2.0**-15, 0)}
SIGNED_SHARES = {"int8": (1 / 128, 0), "uint8": (1 / 128, 128), "int16": (2.0**-15, 0)}
_COMPARISONS = ("EQUAL", "NOT_EQUAL", "GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL")

# For each case: how to draw it, and for which types of its input.
CASES = {
    "CONV_2D": (convolution, ALL),
    "CONV_2D grouped": (partial(convolution, groups=2), SIGNED),
    "CONV_2D int32 bias": (partial(convolution, bias_type="int32"), ["int16"]),
    "DEPTHWISE_CONV_2D": (partial(convolution, depthwise=True), ALL),
    "TRANSPOSE_CONV": (transposed_convolution, ALL),
    "FULLY_CONNECTED": (fully_connected, ALL),
    "FULLY_CONNECTED int32 bias": (partial(fully_connected, bias_type="int32"), ["int16"]),
    "BATCH_MATMUL": (batch_matmul, SIGNED),
    "AVERAGE_POOL_2D": (partial(pool, kind="AVERAGE_POOL_2D"), ALL),
    "MAX_POOL_2D": (partial(pool, kind="MAX_POOL_2D"), ALL),
    "L2_POOL_2D": (partial(pool, kind="L2_POOL_2D"), FLOAT),
    "ADD": (partial(binary, kind="ADD", table="Add", gain=2), (*ALL, "int32")),
    "SUB": (partial(binary, kind="SUB", table="Sub", gain=2), (*ALL, "int32")),
    "MUL": (partial(binary, kind="MUL", table="Mul", gain=4), (*ALL, "int32")),
    "DIV": (divide, (*INT8_AND_FLOAT, "int32")),
    "FLOOR_DIV": (partial(binary, kind="FLOOR_DIV", nonzero=True), ("float32", "int32")),
    "FLOOR_MOD": (partial(binary, kind="FLOOR_MOD", nonzero=True), ("float32", "int32")),
    "SQUARED_DIFFERENCE": (partial(binary, kind="SQUARED_DIFFERENCE", gain=16), SIGNED),
    "PRELU": (partial(binary, kind="PRELU", gain=2), ("int8", "uint8", "float32")),
    "ADD_N": (add_n, INT8_AND_FLOAT),
    **{kind: (partial(binary, kind=kind, shared=True), (*ALL, "int32")) for kind in ("MAXIMUM", "MINIMUM")},
    **{
        kind: (partial(binary, kind=kind, result_type=bool), (*INT8_AND_FLOAT, "int32"))
        for kind in _COMPARISONS
    },
    **{kind: (partial(binary, kind=kind), ["bool"]) for kind in ("LOGICAL_AND", "LOGICAL_OR")},
    "LOGICAL_NOT": (partial(unary, kind="LOGICAL_NOT"), ["bool"]),
    "SELECT_V2": (select, SIGNED),
    **{kind: (partial(unary, kind=kind, gain=2), ALL) for kind in ("RELU", "RELU6")},
    **{kind: (partial(unary, kind=kind), INT8_AND_FLOAT) for kind in ("RELU_N1_TO_1", "RELU_0_TO_1", "ELU")},
    "LEAKY_RELU": (
        lambda d: unary(d, "LEAKY_RELU", "LeakyRelu", alpha=d.pick(0.1, 0.25, 0.99, 1.7, -0.3)),
        ALL,
    ),
    "HARD_SWISH": (lambda d: unary(d, "HARD_SWISH", gain=d.pick(0.1, 1, 8)), ("int8", "uint8", "float32")),
    "LOGISTIC": (lambda d: unary(d, "LOGISTIC", output=SHARES, gain=d.pick(0.3, 2, 8)), ALL),
    "TANH": (lambda d: unary(d, "TANH", output=SIGNED_SHARES, gain=d.pick(0.3, 2, 8)), ALL),
    "GELU": (lambda d: unary(d, "GELU", "Gelu", approximate=d.pick(True, False)), INT8_AND_FLOAT),
    "L2_NORMALIZATION": (
        partial(unary, kind="L2_NORMALIZATION", table="L2Norm", output=SIGNED_SHARES),
        INT8_AND_FLOAT,
    ),
    "ABS": (partial(unary, kind="ABS"), SIGNED),
    "EXP": (partial(unary, kind="EXP"), SIGNED),
    "RSQRT": (partial(of_positive, kind="RSQRT"), SIGNED),
    **{kind: (partial(of_positive, kind=kind), INT8_AND_FLOAT) for kind in ("SQRT", "LOG")},
    **{
        kind: (partial(unary, kind=kind), FLOAT)
        for kind in ("NEG", "SQUARE", "SIN", "COS", "FLOOR", "CEIL", "ROUND")
    },
    "SOFTMAX": (softmax, ALL),
    "SOFTMAX to int16": (partial(softmax, result_type="int16"), ["int8"]),
    "LOG_SOFTMAX": (partial(softmax, kind="LOG_SOFTMAX"), INT8_AND_FLOAT),
    "MEAN": (partial(reduction, kind="MEAN", gain=0.5), ALL),
    "SUM": (partial(reduction, kind="SUM", gain=4), SIGNED),
    **{kind: (partial(reduction, kind=kind), SIGNED) for kind in ("REDUCE_MAX", "REDUCE_MIN")},
    **{kind: (partial(reduction, kind=kind), ["bool"]) for kind in ("REDUCE_ALL", "REDUCE_ANY")},
    "REDUCE_PROD": (partial(reduction, kind="REDUCE_PROD"), FLOAT),
    "ARG_MAX": (partial(arg_extreme, kind="ARG_MAX", table="ArgMax"), ("int8", "uint8", "float32")),
    "ARG_MIN": (partial(arg_extreme, kind="ARG_MIN", table="ArgMin"), ("int8", "uint8", "float32")),
    "QUANTIZE to int8": (partial(convert, kind="QUANTIZE", result_type="int8"), ALL),
    "QUANTIZE to uint8": (
        partial(convert, kind="QUANTIZE", result_type="uint8"),
        ("int8", "uint8", "float32"),
    ),
    "QUANTIZE to int16": (partial(convert, kind="QUANTIZE", result_type="int16"), SIGNED),
    "QUANTIZE to int32": (partial(convert, kind="QUANTIZE", result_type="int32"), SIGNED[:2]),
    "DEQUANTIZE": (partial(convert, kind="DEQUANTIZE", result_type="float32"), ALL[:3]),
    "CAST to float32": (partial(convert, kind="CAST", result_type="float32"), (*ALL[:3], "int32", "bool")),
    "CAST to int32": (partial(convert, kind="CAST", result_type="int32"), ALL),
    "RESIZE_BILINEAR": (partial(resize, kind="RESIZE_BILINEAR", table="ResizeBilinear"), ALL),
    "RESIZE_NEAREST_NEIGHBOR": (
        partial(resize, kind="RESIZE_NEAREST_NEIGHBOR", table="ResizeNearestNeighbor"),
        ALL,
    ),
    "RESHAPE": (reshape, ALL),
    "SQUEEZE": (squeeze, ALL),
    "EXPAND_DIMS": (expand_dims, SIGNED),
    "TRANSPOSE": (transpose, ALL),
    "REVERSE_V2": (reverse, SIGNED),
    "SLICE": (plain_slice, ALL),
    "STRIDED_SLICE": (strided_slice, ALL),
    **{kind: (partial(pad, kind=kind), ALL) for kind in ("PAD", "PADV2")},
    "MIRROR_PAD": (mirror_pad, ALL),
    "GATHER": (gather, ALL),
    "GATHER_ND": (gather_nd, SIGNED),
    "DEPTH_TO_SPACE": (partial(depth_and_space, kind="DEPTH_TO_SPACE", table="DepthToSpace"), INT8_AND_FLOAT),
    "SPACE_TO_DEPTH": (partial(depth_and_space, kind="SPACE_TO_DEPTH", table="SpaceToDepth"), INT8_AND_FLOAT),
    **{
        kind: (partial(batch_and_space, kind=kind), INT8_AND_FLOAT)
        for kind in ("SPACE_TO_BATCH_ND", "BATCH_TO_SPACE_ND")
    },
    "BROADCAST_TO": (broadcast_to, INT8_AND_FLOAT),
    "TILE": (tile, INT8_AND_FLOAT),
    "CONCATENATION": (partial(parts, kind="CONCATENATION", table="Concatenation"), ALL),
    "PACK": (partial(parts, kind="PACK", table="Pack"), ALL),
    "UNPACK": (partial(parts, kind="UNPACK", table="Unpack"), ALL),
    "SPLIT": (partial(parts, kind="SPLIT", table="Split"), ALL),
    "SPLIT_V": (partial(parts, kind="SPLIT_V", table="SplitV"), SIGNED),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": (lstm, SIGNED),
    "SVDF": (svdf, INT8_AND_FLOAT),
}


def drawn(case, dtype, seed):
    draw = Draw(seed, dtype)
    CASES[case][0](draw)
    return draw
