"""Every operation against coremltools' value inference or, where it has none, against onnxruntime."""

import numpy as np
import pytest

import npu_sim
from npu_sim.formats.mil.translation import LOWERINGS
from tests.formats.mil.cases import case, ints, normal, onnx_node, positive, twin
from tests.formats.mil.programs import save_package

f32, i64 = np.float32, np.int64
X, IMAGE, ROW, BOX = normal(3, 4, 5) * 2, normal(2, 4, 7, 6), normal(2, 4, 9), normal(1, 4, 5, 4, 6)
HALVES = np.arange(-7, 8, dtype=f32) / 2
WHOLE, DIVISORS = ints(-7, -6, 0, 5, 7, 9), ints(2, -3, 4, -2, 7, 4)
FLAGS = {"x": X > 0, "y": normal(4, 1) > 0}
GAIN, SHIFT, MEAN, VARIANCE = normal(4), normal(4), normal(4), positive(4)

UNARY = (
    "abs ceil cos cosh erf exp exp2 floor identity relu relu6 "
    "sigmoid sign sin sinh softplus softsign square tan tanh"
)
BINARY = "add sub mul real_div maximum minimum floor_div mod"
COMPARISONS = "equal not_equal greater greater_equal less less_equal"
REDUCTIONS = "l1_norm l2_norm log_sum log_sum_exp max mean min prod sum sum_square"

ELEMENTWISE = [
    *(case(kind, X) for kind in UNARY.split()),
    *(case(kind, positive(3, 4)) for kind in ("log", "rsqrt", "inverse", "sqrt")),
    *(case(kind, positive(3, 4), epsilon=0.25) for kind in ("log", "rsqrt", "inverse")),
    *(case(kind, inputs={"x": X, "y": normal(4, 1)}) for kind in BINARY.split()),
    *(case(kind, inputs={"x": WHOLE, "y": DIVISORS}) for kind in BINARY.split() if kind != "real_div"),
    *(case(kind, inputs={"x": np.rint(X), "y": np.rint(normal(5))}) for kind in COMPARISONS.split()),
    *(case(f"logical_{kind}", inputs=FLAGS) for kind in ("and", "or", "xor")),
    *(case("pow", X, y=f32(exponent)) for exponent in (0, 1, 2, 3, -2)),
    case("pow", inputs={"x": positive(3, 4), "y": normal(4)}),
    case("pow", DIVISORS, y=3),
    case("logical_not", X > 0),
    case("round", HALVES),
    case("atanh", np.tanh(X / 4) * f32([1, 1e-3, 0.1, 1e-5, 1])),
    case("cast", HALVES * f32(1.3), dtype="int32"),
    case("cast", WHOLE, dtype="fp32"),
    case("cast", X, dtype="fp16"),
    case("cast", HALVES, dtype="bool"),
    case("select", inputs={"cond": FLAGS["y"], "a": X, "b": normal(5)}),
    case("clip", X, alpha=-0.5, beta=1.5),
    case("threshold", X, alpha=0.5),
    case("thresholded_relu", HALVES, alpha=0.5),
    *(case(kind, X, alpha=0.3) for kind in ("leaky_relu", "elu")),
    *(
        case(kind, X, alpha=0.3, beta=0.6)
        for kind in ("clamped_relu", "sigmoid_hard", "linear_activation", "scaled_tanh")
    ),
    *(case("gelu", X, mode=mode) for mode in ("EXACT", "TANH_APPROXIMATION", "SIGMOID_APPROXIMATION")),
    case("silu", X, lambda x: onnx_node("Mul", x, *onnx_node("Sigmoid", x))),
    case("prelu", IMAGE, alpha=GAIN),
    case("softplus_parametric", IMAGE, alpha=GAIN, beta=SHIFT),
    case("softmax", X, axis=1),
    case(
        "quantize",
        inputs={"input": HALVES * 40},
        scale=f32(0.5),
        zero_point=np.uint8(100),
        output_dtype="uint8",
    ),
    case("quantize", inputs={"input": HALVES}, scale=f32(1), output_dtype="int8"),
    case(
        "quantize",
        inputs={"input": X},
        scale=VARIANCE / 20,
        zero_point=np.int8([1, -2, 3, 0]),
        axis=1,
        output_dtype="int8",
    ),
    case(
        "dequantize",
        inputs={"input": (X * 9).astype(np.int8)},
        scale=VARIANCE,
        zero_point=np.int8([1, -2, 3, 0]),
        axis=1,
    ),
    case("dequantize", inputs={"input": np.uint8([0, 7, 255])}, scale=f32(0.1), zero_point=np.uint8(9)),
]

REDUCING = [
    *(case(f"reduce_{kind}", positive(3, 4, 5), axes=[0, -1], keep_dims=True) for kind in REDUCTIONS.split()),
    *(case(f"reduce_{kind}", positive(3, 4), axes=[1]) for kind in REDUCTIONS.split()),
    case("reduce_sum", X),
    case("reduce_mean", IMAGE.astype(np.float16), axes=[2, 3]),
    *(
        case(f"reduce_{kind}", X, axis=1, keep_dims=keep)
        for kind in ("argmax", "argmin")
        for keep in (True, False)
    ),
    case("cumsum", X, axis=2),
    *(
        case(
            "cumsum",
            X,
            twin("CumSum", i64(2), exclusive=e, reverse=r),
            axis=2,
            exclusive=bool(e),
            reverse=bool(r),
        )
        for e, r in ((1, 0), (0, 1), (1, 1))
    ),
    case("topk", X, k=3, axis=1),
    case("topk", X, k=2, ascending=True),
    case("argsort", X, axis=1),
    case("layer_norm", X, axes=[-1], gamma=normal(5), beta=normal(5)),
    case("layer_norm", X, axes=[1], gamma=GAIN, epsilon=0.1),
    case("l2_norm", IMAGE),
    case(
        "batch_norm",
        IMAGE,
        twin("BatchNormalization", GAIN, SHIFT, MEAN, VARIANCE),
        mean=MEAN,
        variance=VARIANCE,
        gamma=GAIN,
        beta=SHIFT,
    ),
    case("instance_norm", IMAGE, twin("InstanceNormalization", GAIN, SHIFT), gamma=GAIN, beta=SHIFT),
    case("local_response_norm", IMAGE, twin("LRN", size=3, alpha=0.5), size=3, alpha=0.5),
    case("linear", X, weight=normal(6, 5), bias=normal(6)),
    case("matmul", inputs={"x": X, "y": normal(2, 1, 6, 5)}, transpose_y=True),
    case("matmul", X, y=normal(4, 2), transpose_x=True),
    case("matmul", inputs={"x": normal(4), "y": X[0]}),
    case("einsum", inputs={"a": IMAGE, "b": normal(2, 6, 7, 3)}, equation="nchw,nwhu->nchu"),
    case("einsum", inputs={"a": X, "b": normal(5, 4, 2)}, equation="chw,whr->chr"),
    *(
        case(
            "scaled_dot_product_attention",
            inputs={"query": X, "key": normal(3, 6, 5), "value": normal(3, 6, 2)},
            **mask,
        )
        for mask in ({}, {"attn_mask": normal(4, 6)}, {"attn_mask": np.tri(4, 6, dtype=bool)})
    ),
]


def conv(x, shape, attributes, kind="conv", **fixed):
    weight = normal(*shape)
    bias = normal(shape[0] if kind == "conv" else shape[1] * fixed.get("groups", 1))
    other = twin("Conv" if kind == "conv" else "ConvTranspose", weight, bias, **attributes)
    return case(kind, x, other, weight=weight, bias=bias, **fixed)


def resize(kind, mode, transform, sizes=(11, 9), **fixed):
    attributes = {"mode": mode, "coordinate_transformation_mode": transform, "nearest_mode": "floor"}
    return case(kind, IMAGE, twin("Resize", None, None, i64([2, 4, *sizes]), **attributes), **fixed)


def pool(kind, x, attributes, kernel, **fixed):
    other = twin(
        {"max_pool": "MaxPool", "avg_pool": "AveragePool", "l2_pool": "LpPool"}[kind],
        kernel_shape=kernel,
        **attributes,
    )
    return case(
        kind, x, other, kernel_sizes=kernel, **{"strides": [1] * len(kernel), "pad_type": "valid"} | fixed
    )


TWOS, CUSTOM = {"strides": [2, 2]}, {"pad_type": "custom"}
TARGET = {"target_size_height": 11, "target_size_width": 9}
FACTORS = {"scale_factor_height": 2, "scale_factor_width": 3}
WINDOWS = [
    conv(IMAGE, (3, 4, 3, 2), {}),
    conv(IMAGE, (3, 4, 2, 3), TWOS | {"auto_pad": "SAME_UPPER"}, pad_type="same", **TWOS),
    conv(IMAGE, (3, 4, 2, 3), TWOS | {"auto_pad": "SAME_LOWER"}, pad_type="same_lower", **TWOS),
    conv(
        IMAGE,
        (6, 2, 2, 2),
        {"pads": [1, 2, 0, 3], "dilations": [2, 1], "group": 2},
        pad=[1, 0, 2, 3],
        dilations=[2, 1],
        groups=2,
        **CUSTOM,
    ),
    conv(IMAGE, (8, 1, 3, 3), {"group": 4}, groups=4),
    conv(ROW, (3, 4, 4), {"strides": [3]}, strides=[3]),
    conv(BOX, (3, 4, 2, 2, 3), {}),
    conv(IMAGE, (4, 3, 3, 2), TWOS, "conv_transpose", **TWOS),
    conv(IMAGE, (4, 3, 3, 4), TWOS | {"auto_pad": "SAME_UPPER"}, "conv_transpose", pad_type="same", **TWOS),
    conv(
        IMAGE,
        (4, 1, 3, 3),
        TWOS | {"pads": [1] * 4, "output_padding": [1, 1], "group": 2},
        "conv_transpose",
        pad=[1] * 4,
        output_shape=[2, 2, 14, 12],
        groups=2,
        **TWOS,
        **CUSTOM,
    ),
    conv(
        ROW,
        (4, 3, 3),
        {"dilations": [2], "pads": [1, 2]},
        "conv_transpose",
        dilations=[2],
        pad=[1, 2],
        **CUSTOM,
    ),
    pool("max_pool", IMAGE, TWOS | {"auto_pad": "SAME_UPPER"}, [3, 3], pad_type="same", **TWOS),
    pool("max_pool", IMAGE, TWOS | {"ceil_mode": 1}, [2, 3], ceil_mode=True, **TWOS),
    pool("max_pool", BOX, {}, [2, 2, 3]),
    pool("avg_pool", IMAGE, {"pads": [1] * 4, "count_include_pad": 1}, [3, 3], pad=[1] * 4, **CUSTOM),
    pool(
        "avg_pool", IMAGE, {"pads": [1] * 4}, [3, 3], pad=[1] * 4, exclude_padding_from_average=True, **CUSTOM
    ),
    pool("avg_pool", ROW, {"strides": [2]}, [3], strides=[2]),
    pool("l2_pool", IMAGE, TWOS, [2, 2], **TWOS),
    resize("resize_bilinear", "linear", "asymmetric", **TARGET),
    resize("resize_bilinear", "linear", "half_pixel", sampling_mode="UNALIGN_CORNERS", **TARGET),
    resize("resize_bilinear", "linear", "align_corners", sampling_mode="STRICT_ALIGN_CORNERS", **TARGET),
    resize("resize_nearest_neighbor", "nearest", "asymmetric", **TARGET),
    resize("upsample_bilinear", "linear", "align_corners", (14, 18), **FACTORS),
    resize("upsample_bilinear", "linear", "half_pixel", (14, 18), align_corners=False, **FACTORS),
    resize("upsample_nearest_neighbor", "nearest", "asymmetric", (14, 18), **FACTORS),
    resize("resize", "linear", "asymmetric", shape=ints(0, 11, 9), resized_dims=np.uint32(2)),
]

SEQUENCE, HIDDEN, CELL = normal(4, 2, 3), normal(2, 10), normal(2, 10)


def gates(values, order):
    """From MIL's order of gates to ONNX's."""
    parts = np.split(values, len(order))
    return np.concatenate([parts[at] for at in order])


def recurrent(kind, order, direction, whole=True, **attributes):
    ways = ["", "_back"] if direction == "bidirectional" else [""]
    shapes = {"weight_ih": (3,), "weight_hh": (5,), "bias": ()}
    fixed = {role + way: normal(5 * len(order), *shape) / 2 for role, shape in shapes.items() for way in ways}
    w, r, b = (np.stack([gates(fixed[role + way], order) for way in ways]) for role in shapes)
    inputs = {"x": SEQUENCE, "initial_h": HIDDEN[:, : 5 * len(ways)]}
    peepholes = []
    if kind == "lstm":
        inputs["initial_c"] = CELL[:, : 5 * len(ways)]
        fixed |= {"peephole" + way: normal(15) for way in ways}
        peepholes = [np.stack([gates(fixed["peephole" + way], (0, 2, 1)) for way in ways])]

    def other(x, *states):
        starts = [np.stack(np.split(state, len(ways), axis=1)) for state in states]
        operands = (x, w, r, np.hstack([b, 0 * b]), None, *starts, *peepholes)
        y, *last = onnx_node(
            kind.upper(), *operands, outputs=1 + len(states), hidden_size=5, direction=direction, **attributes
        )
        last = [np.hstack(list(state)) for state in last]
        return [y.swapaxes(1, 2).reshape(4, 2, -1) if whole else last[0][None], *last]

    return case(kind, twin=other, inputs=inputs, direction=direction, output_sequence=whole, **fixed)


RECURRENT = [
    *(recurrent("lstm", (0, 2, 1, 3), direction) for direction in ("forward", "reverse", "bidirectional")),
    recurrent("lstm", (0, 2, 1, 3), "forward", whole=False),
    recurrent("gru", (2, 0, 1), "forward", linear_before_reset=1),
    recurrent("rnn", (0,), "reverse"),
]

SQUARE, PAIRS = normal(2, 8, 4, 6), ints([0, 1], [2, 3], [1, 0])
SLICE = {
    "begin": [1, -1, 4],
    "end": [0, 0, 0],
    "stride": [1, 1, -2],
    "end_mask": [True, False, True],
    "squeeze_mask": [False, True, False],
}
ALONG = np.argsort(normal(3, 4, 5), axis=1)[:, :2].astype(np.int32)


def scatter(mode, reduction, indices):
    inputs = {"data": X, "indices": ints(*indices), "updates": normal(3, len(indices), 5)}

    def other(data, chosen, updates):
        return onnx_node(
            "ScatterElements",
            data,
            np.broadcast_to(chosen[:, None], updates.shape),
            updates,
            axis=1,
            reduction=reduction,
        )

    return case("scatter", twin=other, inputs=inputs, axis=1, mode=mode)


def to_batch(x):
    """SpaceToDepth orders its channels as [row, column, channel]."""
    padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (0, 2)])
    return [np.concatenate(np.split(onnx_node("SpaceToDepth", padded, blocksize=2)[0], 4, axis=1))]


def from_batch(x):
    return [onnx_node("DepthToSpace", np.concatenate(np.split(x, 4), axis=1), blocksize=2)[0][:, :, 1:, :-2]]


def interleaved(a, b):
    """Value inference overlooks `interleave`."""
    return [onnx_node("Concat", a, b, axis=2)[0].reshape(3, 8, 5)]


def unshuffled(x):
    return [onnx_node("SpaceToDepth", x.reshape(-1, 1, 4, 6), blocksize=2)[0].reshape(2, 32, 2, 3)]


MOVING = [
    case("reshape", X, shape=[-1, 2, 3]),
    case("reshape", X, twin("Reshape", i64([0, 2, -1])), shape=[0, 2, -1]),
    case(
        "reshape_like",
        X,
        twin("Reshape", i64([4, 3, 5])),
        ref_tensors=(normal(9, 4), normal(3, 5, 2)),
        begins=(1, 0),
        ends=(0, 2),
        end_masks=(True, False),
    ),
    case("flatten2d", IMAGE, axis=-1),
    case("expand_dims", X, axes=[-1, 1]),
    case("squeeze", X[:1, :, :1]),
    case("squeeze", X[:1, :, :1], axes=[-1]),
    case("transpose", X, perm=[-1, 0, 1]),
    case("reverse", X, axes=[0, 2]),
    case("tile", X, reps=[2, 1, 3]),
    case("shape", X, twin("Shape")),
    case("fill", shape=[2, 3], value=1.5),
    case("fill_like", inputs={"ref_tensor": X}, value=2.5),
    case("range_1d", start=1.0, end=7.0, step=1.5),
    case("concat", inputs={"a": X, "b": X + 1}, axis=-2),
    case("concat", twin=interleaved, inputs={"a": X, "b": X + 1}, axis=-2, interleave=True),
    case("stack", inputs={"a": X, "b": X + 1}, axis=-1),
    case("split", X, axis=1, num_splits=2),
    case("split", X, axis=-1, split_sizes=[1, 4]),
    *(
        case("pad", X, pad=[1, 2, 3, 0], mode=mode, constant_val=0.5)
        for mode in ("constant", "reflect", "replicate")
    ),
    case(
        "crop",
        IMAGE,
        twin("Slice", i64([1, 0]), i64([5, 5]), i64([2, 3])),
        crop_height=[1, 2],
        crop_width=[0, 1],
    ),
    case("depth_to_space", SQUARE, twin("DepthToSpace", blocksize=2), block_size=2),
    case("space_to_depth", SQUARE, twin("SpaceToDepth", blocksize=2), block_size=2),
    case("pixel_shuffle", SQUARE, twin("DepthToSpace", blocksize=2, mode="CRD"), upscale_factor=2),
    case("pixel_unshuffle", SQUARE, unshuffled, downscale_factor=np.uint32(2)),
    case("space_to_batch", SQUARE, to_batch, block_shape=[2, 2], paddings=[[1, 1], [0, 2]]),
    case("batch_to_space", normal(8, 3, 2, 4), from_batch, block_shape=[2, 2], crops=[[1, 0], [0, 2]]),
    case("slice_by_index", X, **SLICE),
    case("slice_by_index", X, begin=[9, 1, -4], end=[2, 99, -1], begin_mask=[True, False, False]),
    case("slice_by_size", X, begin=[1, 0, -3], size=[-1, 2, 2]),
    case("slice_by_size", inputs={"x": X, "begin": ints(1, 0, 2)}, size=[2, 4, 2]),
    case("slice_update", inputs={"x": X, "update": normal(2, 3)}, **SLICE),
    case("slice_update", inputs={"x": X, "update": normal(3, 2, 1)}, begin=[0, 1, 4], end=[3, 3, 5]),
    case("sliding_windows", X, twin("Gather", i64([[0, 1, 2], [2, 3, 4]]), axis=2), axis=2, size=3, stride=2),
    case("band_part", X, lower=1, upper=0),
    case(
        "one_hot",
        twin=lambda at: onnx_node("OneHot", i64(at), i64(4), f32([-1, 2]), axis=1),
        inputs={"indices": PAIRS},
        one_hot_vector_size=4,
        axis=1,
        on_value=2.0,
        off_value=-1.0,
    ),
    case("gather", inputs={"x": X, "indices": PAIRS}, axis=1),
    case("gather", inputs={"x": X, "indices": PAIRS}, axis=2, batch_dims=1),
    case("gather", inputs={"x": X, "indices": -PAIRS}, axis=1, opset="iOS16"),
    case("gather_along_axis", inputs={"x": X, "indices": ALONG}, axis=1),
    case(
        "gather_nd", twin=lambda x, at: onnx_node("GatherND", x, i64(at)), inputs={"x": X, "indices": PAIRS}
    ),
    case(
        "gather_nd",
        twin=lambda x, at: onnx_node("GatherND", x, i64(at), batch_dims=1),
        inputs={"x": X, "indices": PAIRS},
        batch_dims=1,
    ),
    scatter("update", "none", (3, 0)),
    *(scatter(mode, mode, (3, 0, 3)) for mode in ("add", "mul", "max", "min")),
    case(
        "scatter_along_axis",
        inputs={"data": X, "indices": ALONG, "updates": normal(3, 2, 5)},
        axis=1,
        mode="update",
    ),
    case(
        "scatter_nd",
        twin=lambda x, at, new: onnx_node("ScatterND", x, i64(at), new, reduction="add"),
        inputs={"data": X, "indices": PAIRS, "updates": normal(3, 5)},
        mode="add",
    ),
]

CASES = ELEMENTWISE + REDUCING + WINDOWS + RECURRENT + MOVING
_INTERFACE_TYPES = ("float32", "float16", "int32")


@pytest.mark.parametrize("given", CASES, ids=lambda given: given.kind)
def test_operator(given, tmp_path):
    """A package's interface has few types, so the others are cast to and from."""
    arrays = {f"in{at}": value for at, value in enumerate(given.inputs.values())}
    outer = {
        name: v if v.dtype.name in _INTERFACE_TYPES else v.astype(np.int32) for name, v in arrays.items()
    }
    outer = outer or {"unused": X}

    def body(mb, *inputs):
        own = [
            x if v.dtype.name in _INTERFACE_TYPES else mb.cast(x=x, dtype=v.dtype.name)
            for x, v in zip(inputs, arrays.values(), strict=False)
        ]
        results = given.build(mb, *own)
        return [
            mb.cast(x=y, dtype="fp32") for y in (results if isinstance(results, list | tuple) else [results])
        ]

    model = npu_sim.load(save_package(tmp_path / "m.mlpackage", outer, body, given.opset))
    found = list(npu_sim.evaluate(model, outer).values())
    for result, wanted in zip(found, given.expected(), strict=True):
        assert result.shape == (wanted.shape or result.shape) and result.size == wanted.size
        # Both sides round to the same type, and not at the same steps.
        close = 1e-3 if wanted.dtype == np.float16 else 2e-5
        np.testing.assert_allclose(
            result, wanted.astype(f32), rtol=close, atol=close * np.abs(wanted).max() / 10
        )


def test_every_operator_has_a_case():
    elsewhere = {"classify", *(kind for kind in LOWERINGS if kind.startswith("constexpr_"))}
    assert LOWERINGS.keys() - elsewhere == {given.kind for given in CASES}
