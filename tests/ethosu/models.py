"""Small TFLite models that between them make Vela use every kind of NPU operation."""

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

SAME, VALID = schema.Padding.SAME, schema.Padding.VALID
RELU, RELU6 = schema.ActivationFunctionType.RELU, schema.ActivationFunctionType.RELU6


class Net:
    """Tensors are indices. Scales are given for int8; an int16 tensor spans the same real range."""

    def __init__(self, dtype, seed=0):
        self.dtype, self.rng = np.dtype(dtype), np.random.default_rng(seed)
        self.graph = schema.SubGraphT(tensors=[], inputs=[], operators=[])
        self.model = schema.ModelT(
            version=3, subgraphs=[self.graph], buffers=[schema.BufferT()], operatorCodes=[]
        )

    def tensor(self, shape, dtype=None, scale=0.05, zero_point=None, values=None, axis=0):
        quantization = None
        if scale is not None:
            if dtype is None and self.dtype == np.int16:
                scale, zero_point = scale / 256, 0
            zero_point = self.rng.integers(-20, 20) if zero_point is None else zero_point
            scales = np.ravel(scale).tolist()
            quantization = schema.QuantizationParametersT(
                scale=scales, zeroPoint=[int(zero_point)] * len(scales), quantizedDimension=axis
            )
        dtype, buffer = np.dtype(dtype or self.dtype), 0
        if values is not None:
            buffer = len(self.model.buffers)
            self.model.buffers.append(
                schema.BufferT(data=np.frombuffer(np.asarray(values, dtype).tobytes(), "u1"))
            )
        index, type_ = len(self.graph.tensors), getattr(schema.TensorType, dtype.name.upper())
        self.graph.tensors.append(
            schema.TensorT(
                shape=list(shape), type=type_, buffer=buffer, name=f"t{index}", quantization=quantization
            )
        )
        return index

    def input(self, *shape, **details):
        self.graph.inputs.append(self.tensor(shape, **details))
        return self.graph.inputs[-1]

    def like(self, tensor, shape=None):
        """A tensor with the same type and quantisation."""
        made = self.tensor(self.shape(tensor) if shape is None else shape)
        old, new = self.graph.tensors[tensor], self.graph.tensors[made]
        new.type, new.quantization = old.type, old.quantization
        return made

    def constant(self, *shape, **details):
        limits = np.iinfo(self.dtype)
        return self.tensor(shape, values=self.rng.integers(limits.min, limits.max, shape), **details)

    def integers(self, values):
        return self.tensor(np.shape(values), np.int32, None, values=values)

    def shape(self, tensor):
        return self.graph.tensors[tensor].shape

    def add(self, kind, inputs, output, table=None, **options):
        code = getattr(schema.BuiltinOperator, kind)
        self.model.operatorCodes.append(schema.OperatorCodeT(min(code, 127), builtinCode=code))
        outputs = output if isinstance(output, list) else [output]
        operator = schema.OperatorT(len(self.model.operatorCodes) - 1, inputs, outputs)
        if table:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{table}Options")
            operator.builtinOptions = getattr(schema, f"{table}OptionsT")(**options)
        self.graph.operators.append(operator)
        return output

    def parameters(self, data, shape, axis=0, per_channel=True, draw=None):
        """Weights, a bias, and an output scale at which few results saturate."""
        channels, data_scale = shape[axis], self.graph.tensors[data].quantization.scale[0]
        values = draw(self.rng, shape) if draw else self.rng.integers(-127, 128, shape)
        scales = self.rng.uniform(0.005, 0.01, channels if per_channel else 1).astype(np.float32)
        weights = self.tensor(shape, np.int8, scales, 0, values, axis)
        bias_type = np.int32 if self.dtype == np.int8 else np.int64
        bias = self.tensor(
            [channels], bias_type, scales * data_scale, 0, self.rng.integers(-3000, 3000, channels)
        )
        spread = np.sqrt(np.square(values).sum() / channels)
        return weights, bias, 0.01 * spread * data_scale * 256 ** (self.dtype.itemsize - 1)

    def serialized(self, outputs):
        self.graph.outputs = outputs if isinstance(outputs, list) else [outputs]
        return packed(self.model)


def packed(model):
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def windowed(extents, kernel, stride, padding, dilation=(1, 1)):
    reaches = [
        1 if padding == SAME else (taps - 1) * gap + 1 for taps, gap in zip(kernel, dilation, strict=True)
    ]
    return [
        (extent - reach) // step + 1 for extent, reach, step in zip(extents, reaches, stride, strict=True)
    ]


def conv(
    n,
    x,
    channels,
    kernel=(3, 3),
    stride=(1, 1),
    padding=SAME,
    dilation=(1, 1),
    depthwise=False,
    activation=0,
    draw=None,
):
    batch, *extents, depth = n.shape(x)
    shape = (1, *kernel, channels) if depthwise else (channels, *kernel, depth)
    weights, bias, scale = n.parameters(x, shape, 3 * depthwise, draw=draw)
    output = n.tensor([batch, *windowed(extents, kernel, stride, padding, dilation), channels], scale=scale)
    options = {
        "padding": padding,
        "strideH": stride[0],
        "strideW": stride[1],
        "fusedActivationFunction": activation,
    }
    options |= {"dilationHFactor": dilation[0], "dilationWFactor": dilation[1]}
    if depthwise:
        options["depthMultiplier"] = channels // depth
        return n.add("DEPTHWISE_CONV_2D", [x, weights, bias], output, "DepthwiseConv2D", **options)
    return n.add("CONV_2D", [x, weights, bias], output, "Conv2D", **options)


def transpose_conv(n, x, channels, kernel, stride, padding):
    _, *extents, depth = n.shape(x)
    weights, bias, scale = n.parameters(x, (channels, *kernel, depth))
    grown = [
        extent * step + (padding == VALID) * max(taps - step, 0)
        for extent, step, taps in zip(extents, stride, kernel, strict=True)
    ]
    shape = [1, *grown, channels]
    options = {"padding": padding, "strideH": stride[0], "strideW": stride[1]}
    inputs = [n.integers(shape), weights, x, bias]
    return n.add("TRANSPOSE_CONV", inputs, n.tensor(shape, scale=scale), "TransposeConv", **options)


def dense(n, x, channels, draw=None):
    weights, bias, scale = n.parameters(x, (channels, n.shape(x)[-1]), per_channel=False, draw=draw)
    output = n.tensor([n.shape(x)[0], channels], scale=scale)
    return n.add("FULLY_CONNECTED", [x, weights, bias], output, "FullyConnected")


def pool(n, kind, x, kernel, stride, padding):
    output = n.like(x, [1, *windowed(n.shape(x)[1:3], kernel, stride, padding), n.shape(x)[3]])
    options = {
        "filterHeight": kernel[0],
        "filterWidth": kernel[1],
        "strideH": stride[0],
        "strideW": stride[1],
    }
    return n.add(f"{kind}_POOL_2D", [x], output, "Pool2D", padding=padding, **options)


def binary(n, kind, first, second, scale=0.09, **details):
    output = n.tensor(np.broadcast_shapes(n.shape(first), n.shape(second)), scale=scale, **details)
    return n.add(kind, [first, second], output, kind.title() if kind in ("ADD", "SUB", "MUL") else None)


def extreme(n, kind):
    x = n.input(1, 5, 6, 7)
    n.graph.inputs.append(n.like(x, [1, 1, 6, 1]))
    return n.add(kind, [x, n.graph.inputs[-1]], n.like(x))


def unary(n, kind, scale=0.04, zero_point=None, table=None, input_scale=0.05, **options):
    output = n.tensor([1, 9, 11, 19], scale=scale, zero_point=zero_point)
    return n.add(kind, [n.input(1, 9, 11, 19, scale=input_scale)], output, table, **options)


def softmax(n, *shape):
    output = n.tensor(shape, scale=1 / 256 if n.dtype == np.int8 else 1 / 128, zero_point=-128)
    return n.add("SOFTMAX", [n.input(*shape)], output, "Softmax", beta=1.0)


def reduce(n, kind, shape, axes, scale=None):
    x, kept = n.input(*shape), [1 if axis in axes else extent for axis, extent in enumerate(shape)]
    output = n.tensor(kept, scale=scale) if scale else n.like(x, kept)
    return n.add(kind, [x, n.integers(axes)], output, "Reducer", keepDims=True)


def resize(n, kind, extents, to, **options):
    x, table = n.input(1, *extents, 20), f"RESIZE_{kind}".title().replace("_", "")
    return n.add(f"RESIZE_{kind}", [x, n.integers(to)], n.like(x, [1, *to, 20]), table, **options)


def transpose(n, x, order):
    return n.add("TRANSPOSE", [x, n.integers(order)], n.like(x, [n.shape(x)[axis] for axis in order]))


def pad(n, kind, edges, table=None, **options):
    x = n.input(1, 5, 6, 7)
    output = n.like(x, (np.sum(edges, 1) + n.shape(x)).tolist())
    return n.add(kind, [x, n.integers(edges)], output, table, **options)


def concatenation(n, axis):
    x = conv(n, n.input(1, 5, 6, 7), 9)
    n.graph.inputs.append(n.like(x))
    shape = [extent * (1 + (position == axis)) for position, extent in enumerate(n.shape(x))]
    return n.add("CONCATENATION", [x, n.graph.inputs[-1]], n.like(x, shape), "Concatenation", axis=axis)


def split(n):
    x = n.input(1, 4, 6, 30)
    parts = [n.like(x, [1, 4, 6, 10]) for _ in range(3)]
    return n.add("SPLIT", [n.integers(3), x], parts, "Split", numSplits=3)


def strided_slice(n):
    x = n.input(1, 9, 10, 11)
    bounds = [n.integers(values) for values in ([0, 1, 2, 3], [1, 9, 9, 10], [1, 2, 3, 1])]
    return n.add("STRIDED_SLICE", [x, *bounds], n.like(x, [1, 4, 3, 7]), "StridedSlice")


def reverse(n, axis):
    x = conv(n, n.input(1, 5, 6, 7), 37)
    return conv(n, n.add("REVERSE_V2", [x, n.integers([axis])], n.like(x)), 5)


def matmul(n, **options):
    second = n.input(2, 9, 70) if options else n.input(2, 70, 9)
    return n.add(
        "BATCH_MATMUL", [n.input(2, 5, 70), second], n.tensor([2, 5, 9], scale=3), "BatchMatMul", **options
    )


def arg_max(n, axis):
    shape = [1, 5, 6, 21]
    inputs = [n.input(*shape), n.integers(axis)]
    output = n.tensor(np.delete(shape, axis).tolist(), np.int32, None)
    return n.add("ARG_MAX", inputs, output, "ArgMax", outputType=schema.TensorType.INT32)


def select(n):
    x, y = n.input(1, 5, 6, 7), n.input(1, 5, 6, 7)
    n.graph.tensors[y].quantization = n.graph.tensors[x].quantization
    mask = n.add("GREATER", [x, y], n.tensor(n.shape(x), bool, None))
    return n.add("SELECT_V2", [mask, x, y], n.like(x))


def gather(n):
    x = n.input(9, 20)
    return n.add("GATHER", [x, n.integers([3, 0, 8, 3])], n.like(x, [4, 20]), "Gather")


def embedding(n, index_type, tokens):
    indices = n.input(1, tokens, dtype=index_type, scale=None)
    table = n.constant(50, 24)
    return n.add("GATHER", [table, indices], n.like(table, [1, tokens, 24]), "Gather")


def gather_of_result(n, index_type):
    """In batches, from a table that the NPU has just made, and whose memory is then used again."""
    x = binary(n, "ADD", n.input(3, 7, 16), n.input(3, 7, 16))
    indices = n.tensor([3, 4], index_type, None, values=n.rng.integers(0, 7, (3, 4)))
    rows = n.add("GATHER", [x, indices], n.like(x, [3, 4, 16]), "Gather", axis=1, batchDims=1)
    return binary(n, "SUB", rows, n.constant(1, 1, 16))


def scatter(n):
    updates = n.input(3, 20, zero_point=0)
    return n.add(
        "SCATTER_ND", [n.integers([[4], [0], [7]]), updates, n.integers([9, 20])], n.like(updates, [9, 20])
    )


def int32_binary(n, kind):
    first, second = (
        n.add("CAST", [n.input(1, 4, 5, 6)], n.tensor([1, 4, 5, 6], np.int32, None)) for _ in "ab"
    )
    return binary(n, kind, first, second, None, dtype=np.int32)


def around_the_cpu(n):
    x = conv(n, n.input(1, 6, 6, 8), 8)
    real = n.add("DEQUANTIZE", [x], n.tensor(n.shape(x), np.float32, None))
    floored = n.add("FLOOR", [real], n.like(real))
    return binary(n, "ADD", conv(n, n.add("QUANTIZE", [floored], n.like(x)), 8), x, scale=20)


def cascade(n):
    x = conv(n, n.input(1, 48, 40, 3), 32, activation=RELU6)
    x = conv(n, conv(n, x, 32, depthwise=True), 24, (1, 1))
    return pool(n, "MAX", conv(n, x, 8, stride=(2, 2)), (2, 2), (2, 2), VALID)


def chain(n):
    x = conv(n, n.input(1, 12, 12, 16), 24)
    x = binary(n, "ADD", x, n.input(1, 12, 12, 24, scale=0.3), scale=0.5)
    return binary(n, "SUB", n.constant(1, 1, 1, 24, scale=0.25), x, scale=0.7)


def begin_subgraph(n, name):
    n.graph = schema.SubGraphT(tensors=[], inputs=[], operators=[], name=name)
    n.model.subgraphs.append(n.graph)


def loop(n, turns=5):
    def variables():
        return n.input(1, dtype=np.int32, scale=None), n.input(1, 6, 6, 8, zero_point=3)

    main, x = n.graph, n.input(1, 6, 6, 8, zero_point=3)
    results = [n.tensor([1], np.int32, None), n.like(x)]
    n.add("WHILE", [n.integers([0]), x], results, "While", condSubgraphIndex=1, bodySubgraphIndex=2)
    begin_subgraph(n, "condition")
    n.graph.outputs = [n.add("LESS", [variables()[0], n.integers([turns])], n.tensor([1], bool, None))]
    begin_subgraph(n, "body")
    count, x = variables()
    counted = n.add("ADD", [count, n.integers([1])], n.like(count), "Add")
    n.graph.outputs = [counted, n.add("QUANTIZE", [conv(n, x, 8)], n.like(x))]
    n.graph = main
    return conv(n, results[1], 4)


def branches(n):
    main, x = n.graph, conv(n, n.input(1, 6, 6, 8), 8)
    flag, result = n.input(1, dtype=bool, scale=None), n.like(x)
    n.add("IF", [flag, x], result, "If", thenSubgraphIndex=1, elseSubgraphIndex=2)
    for kernel in ((3, 3), (1, 1)):
        begin_subgraph(n, f"kernel {kernel}")
        n.graph.outputs = [conv(n, n.input(1, 6, 6, 8), 8, kernel)]
    n.graph = main
    return conv(n, result, 4)


def few_values(count):
    return lambda rng, shape: rng.choice(rng.integers(-127, 128, count), shape)


def two_in_four(rng, shape):
    kept = rng.permuted(np.tile([0, 0, 1, 1], (np.prod(shape) // 4, 1)), axis=1)
    return rng.integers(-127, 128, shape) * kept.reshape(shape)


MODELS = {
    "conv": lambda n: conv(n, n.input(1, 9, 10, 70), 37, activation=RELU),
    "conv_shallow": lambda n: conv(n, n.input(1, 15, 14, 3), 21, (5, 3), (2, 3)),
    "conv_one_output": lambda n: conv(n, n.input(1, 6, 7, 20), 1),
    "conv_wide": lambda n: conv(n, n.input(1, 4, 4, 200), 300, (1, 1)),
    "conv_large_kernel": lambda n: conv(n, n.input(1, 14, 15, 5), 9, (11, 10)),
    "conv_dilated": lambda n: conv(n, n.input(1, 16, 15, 19), 10, (5, 6), dilation=(2, 2)),
    "conv_dilated_far": lambda n: conv(n, n.input(1, 16, 15, 8), 10, dilation=(3, 4)),
    "conv_long_stride": lambda n: conv(n, n.input(1, 20, 20, 4), 12, (4, 4), (4, 4), VALID),
    "conv_batch": lambda n: conv(n, n.input(3, 5, 5, 4), 6),
    "conv_sparse": lambda n: conv(n, n.input(1, 8, 8, 256), 48, draw=two_in_four),
    "conv_sparse_shallow": lambda n: conv(n, n.input(1, 8, 8, 16), 48, draw=two_in_four),
    "conv_4_values": lambda n: conv(n, n.input(1, 2, 2, 128), 128, draw=few_values(3)),
    "conv_16_values": lambda n: conv(n, n.input(1, 2, 2, 16), 128, draw=few_values(12)),
    "depthwise": lambda n: conv(n, n.input(1, 9, 10, 45), 45, stride=(2, 2), depthwise=True),
    "depthwise_large": lambda n: conv(n, n.input(1, 14, 13, 17), 17, (9, 10), depthwise=True),
    "depthwise_dilated": lambda n: conv(n, n.input(1, 14, 13, 8), 8, (5, 2), dilation=(2, 2), depthwise=True),
    "depthwise_multiplier": lambda n: conv(n, n.input(1, 7, 7, 3), 12, depthwise=True),
    "transpose_conv": lambda n: transpose_conv(n, n.input(1, 5, 6, 7), 9, (3, 3), (2, 2), SAME),
    "transpose_conv_valid": lambda n: transpose_conv(n, n.input(1, 5, 6, 20), 9, (4, 3), (2, 2), VALID),
    "transpose_conv_stride_3": lambda n: transpose_conv(n, n.input(1, 4, 3, 5), 6, (4, 4), (3, 3), SAME),
    "dense": lambda n: dense(n, n.input(1, 150), 70),
    "dense_batch": lambda n: dense(n, n.input(6, 33), 17),
    "dense_16_values": lambda n: dense(n, n.input(1, 256), 256, few_values(12)),
    "matmul": matmul,
    "matmul_transposed": lambda n: matmul(n, adjY=True),
    "max_pool": lambda n: pool(n, "MAX", n.input(1, 9, 10, 21), (3, 3), (2, 2), SAME),
    "max_pool_large": lambda n: pool(n, "MAX", n.input(1, 20, 20, 5), (12, 11), (4, 5), VALID),
    "max_pool_long_stride": lambda n: pool(n, "MAX", n.input(1, 29, 36, 3), (2, 2), (3, 5), SAME),
    "average_pool": lambda n: pool(n, "AVERAGE", n.input(1, 9, 10, 21), (2, 3), (2, 1), VALID),
    "average_pool_padded": lambda n: pool(n, "AVERAGE", n.input(1, 9, 10, 21), (4, 3), (1, 2), SAME),
    "average_pool_large": lambda n: pool(n, "AVERAGE", n.input(1, 13, 12, 21), (12, 10), (1, 1), VALID),
    "add": lambda n: binary(n, "ADD", n.input(1, 9, 9, 19), n.input(1, 9, 9, 19, scale=0.03)),
    "add_same_scale": lambda n: binary(n, "ADD", n.input(1, 9, 9, 19), n.input(1, 9, 9, 19), 0.1),
    "add_ties": lambda n: binary(n, "ADD", n.input(1, 9, 9, 9, scale=0.25), n.input(9, scale=0.375), 1),
    "sub_broadcast": lambda n: binary(n, "SUB", n.input(1, 9, 1, 1), n.input(1, 9, 8, 19, scale=0.0625)),
    "sub_scalar": lambda n: binary(n, "SUB", n.constant(1, scale=0.0625), n.input(1, 9, 8, 19)),
    "mul": lambda n: binary(n, "MUL", n.input(1, 9, 9, 19, scale=0.25), n.input(19, scale=0.375), 8),
    "mul_scalar": lambda n: binary(n, "MUL", n.input(1, 9, 9, 19, scale=0.25), n.constant(1, scale=0.5), 16),
    "squared_difference": lambda n: binary(n, "SQUARED_DIFFERENCE", n.input(4, 50), n.input(4, 50), 1),
    "minimum": lambda n: extreme(n, "MINIMUM"),
    "maximum": lambda n: extreme(n, "MAXIMUM"),
    "add_int32": lambda n: int32_binary(n, "ADD"),
    "mul_int32": lambda n: int32_binary(n, "MUL"),
    "abs": lambda n: unary(n, "ABS", 0.0625, input_scale=0.046875),
    "relu": lambda n: unary(n, "RELU", 0.0625, input_scale=0.09375),
    "relu6": lambda n: n.add("RELU6", [x := n.input(4, 50, scale=0.1)], n.like(x)),
    "leaky_relu": lambda n: unary(n, "LEAKY_RELU", 0.0625, None, "LeakyRelu", 0.046875, alpha=0.375),
    "prelu": lambda n: binary(n, "PRELU", n.input(1, 6, 6, 9, scale=0.25), n.constant(9, scale=2**-7), 0.25),
    "requantize": lambda n: unary(n, "QUANTIZE", 0.25, input_scale=0.375),
    "logistic": lambda n: unary(
        n, "LOGISTIC", 1 / 256 if n.dtype == np.int8 else 1 / 128, -128, input_scale=0.1
    ),
    "tanh": lambda n: unary(n, "TANH", 1 / 128, 0),
    "hard_swish": lambda n: unary(n, "HARD_SWISH"),
    "softmax": lambda n: softmax(n, 7, 33),
    "mean": lambda n: reduce(n, "MEAN", (1, 7, 9, 21), [1, 2], 0.01),
    "mean_large": lambda n: reduce(n, "MEAN", (1, 70, 70, 4), [1, 2], 0.002),
    "mean_channels": lambda n: reduce(n, "MEAN", (1, 7, 9, 21), [3], 0.02),
    "sum": lambda n: reduce(n, "SUM", (1, 7, 9, 21), [3], 0.0625),
    "reduce_max": lambda n: reduce(n, "REDUCE_MAX", (1, 7, 9, 21), [1]),
    "reduce_min": lambda n: reduce(n, "REDUCE_MIN", (1, 7, 9, 21), [3]),
    "arg_max": lambda n: arg_max(n, 3),
    "arg_max_rows": lambda n: arg_max(n, 1),
    "select": select,
    "greater": lambda n: binary(n, "GREATER", n.input(4, 50, scale=0.0625), n.input(50), None, dtype=bool),
    "gather": gather,
    "gather_of_result": lambda n: gather_of_result(n, np.int32),
    "loop": loop,
    "nearest": lambda n: resize(n, "NEAREST_NEIGHBOR", (3, 5), (12, 20)),
    "nearest_half_pixel": lambda n: resize(n, "NEAREST_NEIGHBOR", (3, 5), (6, 10), halfPixelCenters=True),
    "nearest_corners": lambda n: resize(n, "NEAREST_NEIGHBOR", (3, 5), (5, 9), alignCorners=True),
    "bilinear": lambda n: resize(n, "BILINEAR", (3, 5), (6, 10)),
    "bilinear_half_pixel": lambda n: resize(n, "BILINEAR", (3, 5), (6, 10), halfPixelCenters=True),
    "bilinear_corners": lambda n: resize(n, "BILINEAR", (3, 5), (9, 17), alignCorners=True),
    "transpose_hw": lambda n: transpose(n, n.input(1, 5, 6, 7), [0, 2, 1, 3]),
    "transpose_to_nchw": lambda n: transpose(n, n.input(1, 5, 6, 7), [0, 3, 1, 2]),
    "transpose_in_bricks": lambda n: conv(n, transpose(n, conv(n, n.input(1, 19, 6, 7), 9), [0, 2, 3, 1]), 4),
    "reverse_rows": lambda n: reverse(n, 1),
    "reverse_columns": lambda n: reverse(n, 2),
    "reverse_channels": lambda n: reverse(n, 3),
    "pad": lambda n: pad(n, "PAD", [[0, 0], [1, 2], [3, 0], [2, 1]]),
    "mirror_pad": lambda n: pad(n, "MIRROR_PAD", [[0, 0], [1, 2], [3, 2], [0, 0]], "MirrorPad"),
    "concatenate_rows": lambda n: concatenation(n, 1),
    "concatenate_channels": lambda n: concatenation(n, 3),
    "split": split,
    "strided_slice": strided_slice,
    "around_the_cpu": around_the_cpu,
    "cascade": cascade,
    "chain": chain,
    "branches": branches,
}


def write_model(folder, name, dtype="int8"):
    net, path = Net(dtype), folder / f"{name}_{dtype}.tflite"
    path.write_bytes(net.serialized(MODELS[name](net)))
    return path


def without_softmax(source, folder):
    """A softmax hides most errors, so a classifier is cut off at its logits."""
    model = schema.ModelT.InitFromPackedBuf(source.read_bytes(), 0)
    graph = model.subgraphs[0]
    for position, operator in enumerate(graph.operators):
        code = model.operatorCodes[operator.opcodeIndex]
        if max(code.builtinCode, code.deprecatedBuiltinCode) == schema.BuiltinOperator.SOFTMAX:
            graph.operators, graph.outputs, model.signatureDefs = (
                graph.operators[:position],
                operator.inputs,
                None,
            )
    (path := folder / source.name).write_bytes(packed(model))
    return path
