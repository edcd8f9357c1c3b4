"""The portable and quantised kernels, against NumPy."""

import math

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from npu_sim.errors import ModelError, UnsupportedError
from npu_sim.formats.executorch.context import LOWERINGS
from tests.formats.executorch.kernels import Stored, run_kernel

RANDOM = np.random.default_rng(0)


def real(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def whole(low, high, shape, dtype=np.int64):
    return RANDOM.integers(low, high, shape).astype(dtype)


X, Y, ROW, IMAGE = real(2, 3, 4), real(2, 3, 4), real(4), real(2, 4, 7, 6)
SIZE, TINY = np.abs(X) + np.float32(0.1), X * np.float32(1e-6)
A, B, MATRIX = whole(-9, 9, (3, 4)), np.array([3, -2, 5, -4]), real(4, 5)
WIDE, CODES = whole(-(2**62), 2**62, (2, 4)), whole(-128, 128, (3, 4), np.int8)
MASK, INDEX, GAIN, BIAS = X > 0, np.array([2, 0]), real(4), real(4)
SPECIAL = np.array([0, np.inf, -np.inf, np.nan, 1], np.float32)
HALVES, EMPTY = np.arange(-7, 8, dtype=np.float32) / 2, np.zeros(0, np.float32)
SCALES, ZEROS = np.array([0.02, 0.013, 0.1], np.float32), np.array([3, -7, 0])
erf = np.vectorize(math.erf)


def windows(x, kernel, stride, pad, fill, dilation=1):
    """[N, C, rows, columns, height, width]. `pad` is before and after, for both axes."""
    padded = np.pad(x, [(0, 0), (0, 0), pad, pad], constant_values=fill)
    view = sliding_window_view(padded, [(kernel - 1) * dilation + 1] * 2, (2, 3))
    return view[:, :, ::stride, ::stride, ::dilation, ::dilation]


def convolution(groups, stride, pad, dilation):
    weights, bias = real(8, 4 // groups, 3, 3), real(8)
    parts = zip(
        np.split(windows(IMAGE, 3, stride, (pad, pad), 0, dilation), groups, 1),
        np.split(weights, groups),
        strict=True,
    )
    sums = np.concatenate([np.einsum("nchwij,ocij->nohw", *part) for part in parts], 1)
    shape = [[stride] * 2, [pad] * 2, [dilation] * 2, False, [0, 0], groups]
    return "convolution.out", [IMAGE, Stored(weights), Stored(bias), *shape], sums + bias[:, None, None]


def transposed_convolution():
    weights, sums = real(4, 3, 3, 3), np.zeros((2, 3, 15, 13))
    for i, j in np.ndindex(3, 3):
        sums[..., i : i + 13 : 2, j : j + 11 : 2] += np.einsum("nchw,co->nohw", IMAGE, weights[..., i, j])
    shape = [[2, 2], [1, 1], [1, 1], True, [1, 0], 1]
    return "convolution.out", [IMAGE, Stored(weights), None, *shape], sums[..., 1:, 1:-1]


def max_pool(stride, pad, dilation, ceil_mode):
    places = np.broadcast_to(np.arange(42).reshape(7, 6), IMAGE.shape)
    seen, where = (
        (view := windows(x, 3, stride, (pad, pad + ceil_mode), -99, dilation)).reshape(*view.shape[:4], 9)
        for x in (IMAGE, places)
    )
    indices = np.take_along_axis(where, seen.argmax(-1)[..., None], -1)[..., 0]
    arguments = [IMAGE, [3, 3], [stride] * 2, [pad] * 2, [dilation] * 2, ceil_mode]
    return "max_pool2d_with_indices.out", arguments, [seen.max(-1), indices]


def bilinear(size, align_corners):
    result = IMAGE
    for axis, count in enumerate(size, 2):
        extent = IMAGE.shape[axis]
        centres = (np.arange(count) + 0.5) * extent / count - 0.5
        at = np.linspace(0, extent - 1, count) if align_corners else centres
        mix = np.stack([np.interp(at, np.arange(extent), row) for row in np.eye(extent)])
        result = np.moveaxis(np.moveaxis(result, axis, -1) @ mix, -1, axis)
    return "upsample_bilinear2d.vec_out", [IMAGE, size, align_corners, None], result


def standardized(x):
    mean, spread = x.mean(-1, keepdims=True), (x.var(-1, keepdims=True) + 1e-5) ** -0.5
    return (x - mean) * spread, mean, spread


def written(x, where, values):
    result = x.copy()
    result[where] = values
    return result


def quantized(x, scale, zero_point, low, high, dtype):
    return np.clip(np.rint(x * (1 / np.float32(scale))) + zero_point, low, high).astype(dtype)


LAYER, GROUP = standardized(X), standardized(IMAGE.reshape(2, 2, -1))
CHANNEL_GAIN, CHANNEL_BIAS = GAIN[:, None, None], BIAS[:, None, None]
UNARY = ["abs", "ceil", "cos", "cosh", "exp", "expm1", "floor", "sign", "sin", "sinh", "tan", "tanh", "trunc"]
COMPARISONS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "ge": np.greater_equal,
    "gt": np.greater,
    "le": np.less_equal,
    "lt": np.less,
}
CASES = [
    *((f"{name}.out", [X], getattr(np, name)(X)) for name in UNARY),
    *(
        (f"{name}.out", [SIZE], getattr(np, name)(SIZE))
        for name in ("log", "log10", "log1p", "log2", "sqrt", "reciprocal")
    ),
    *((f"{name}.out", [TINY], getattr(np, name)(TINY)) for name in ("expm1", "log1p", "sinh")),
    *((f"{name}.Tensor_out", [A, B], compare(A, B)) for name, compare in COMPARISONS.items()),
    *((f"{name}.Scalar_out", [A, 2.5], compare(A, 2.5)) for name, compare in COMPARISONS.items()),
    *(
        case
        for name in ("and", "or", "xor")
        for case in [
            (f"logical_{name}.out", [A > 0, A > B], getattr(np, f"logical_{name}")(A > 0, A > B)),
            (f"bitwise_{name}.Tensor_out", [WIDE, B], getattr(np, f"bitwise_{name}")(WIDE, B)),
            (f"bitwise_{name}.Scalar_out", [CODES, 21], getattr(np, f"bitwise_{name}")(CODES, 21)),
        ]
    ),
    ("logical_not.out", [A], A == 0),
    ("bitwise_not.out", [MASK], ~MASK),
    ("bitwise_not.out", [WIDE], ~WIDE),
    ("add.out", [X, ROW, 2], X + 2 * ROW),
    ("add.out", [CODES, CODES, 1], CODES + CODES),
    ("add.out", [X, A, 1], X + A),
    ("add.Scalar_out", [A, 3, 1], A + 3),
    ("sub.out", [X, Y, 0.5], X - Y / 2),
    ("sub.Scalar_out", [X, 1.5, 1], X - 1.5),
    ("rsub.Scalar_out", [X, 1.0, 2], 1 - 2 * X),
    ("mul.out", [X, ROW], X * ROW),
    ("mul.Scalar_out", [A, 0.5], A * 0.5),
    ("div.out", [A, B], A / B),
    ("div.Scalar_out", [X, 3], X / 3),
    ("div.out_mode", [A, B, "trunc"], np.trunc(A / B).astype(int)),
    ("div.Scalar_mode_out", [X, 0.25, "floor"], X // 0.25),
    ("floor_divide.out", [A, B], A // B),
    # The runtime departs from PyTorch here, and keeps the dividend's sign.
    ("remainder.Tensor_out", [A, B], np.fmod(A, B)),
    ("remainder.Scalar_out", [A, 4], np.fmod(A, 4)),
    ("fmod.Tensor_out", [A, B], np.fmod(A, B)),
    ("fmod.Scalar_out", [A, 4], np.fmod(A, 4)),
    ("neg.out", [A], -A),
    ("round.out", [HALVES], np.rint(HALVES)),
    ("rsqrt.out", [SIZE], SIZE**-0.5),
    ("erf.out", [X], erf(X)),
    ("sigmoid.out", [X], 1 / (1 + np.exp(-X))),
    ("maximum.out", [X, ROW], np.maximum(X, ROW)),
    ("minimum.out", [A, B], np.minimum(A, B)),
    ("pow.Tensor_Scalar_out", [X, 3], X**3),
    ("pow.Tensor_Scalar_out", [X, -5.0], X**-5),
    ("pow.Tensor_Tensor_out", [SIZE, Y], SIZE**Y),
    ("pow.Scalar_out", [2.0, X], 2**X),
    ("relu.out", [X], X.clip(0)),
    ("hardtanh.out", [X, -0.5, 1.0], X.clip(-0.5, 1)),
    ("clamp.out", [A, None, 3], A.clip(None, 3)),
    ("clamp.Tensor_out", [X, ROW, None], X.clip(ROW)),
    ("leaky_relu.out", [X, 0.1], np.where(X > 0, X, X * 0.1)),
    ("elu.out", [X, 1.5, 2, 0.5], 2 * np.where(X > 0, X, 1.5 * np.expm1(X / 2))),
    ("gelu.out", [X, "none"], X / 2 * (1 + erf(X / 2**0.5))),
    ("gelu.out", [X, "tanh"], X / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (X + 0.044715 * X**3)))),
    ("glu.out", [X, -1], X[..., :2] / (1 + np.exp(-X[..., 2:]))),
    ("isnan.out", [SPECIAL], np.isnan(SPECIAL)),
    ("isinf.out", [SPECIAL], np.isinf(SPECIAL)),
    ("where.self_out", [MASK, Y, ROW], np.where(MASK, Y, ROW)),
    ("masked_fill.Scalar_out", [Y, MASK, -np.inf], np.where(MASK, -np.inf, Y)),
    ("_to_copy.out", [HALVES, False, None], HALVES.astype(np.int32)),
    ("dim_order_ops::_to_dim_order_copy.out", [HALVES, False, [0]], HALVES != 0),
    ("dim_order_ops::_clone_dim_order.out", [X, False, [0, 1, 2]], X),
    *((f"{name}_copy.out", [X], X) for name in ("alias", "detach", "lift_fresh")),
    ("clone.out", [X, None], X),
    ("copy.out", [X, ROW, False], np.broadcast_to(ROW, X.shape)),
    ("full.out", [[2, 3], 1.5], np.full((2, 3), 1.5)),
    ("full_like.out", [A, 7, None], np.full_like(A, 7)),
    ("fill.Scalar_out", [X, 2], np.full_like(X, 2)),
    ("scalar_tensor.out", [2.5], np.array(2.5)),
    ("ones.out", [[3]], np.ones(3)),
    ("zeros.out", [[3]], np.zeros(3)),
    ("arange.out", [5], np.arange(5)),
    ("arange.start_out", [1.0, 3.0, 0.5], np.arange(1, 3, 0.5)),
    ("view_copy.out", [X, [4, -1]], X.reshape(4, 6)),
    ("unsqueeze_copy.out", [X, 1], X[:, None]),
    ("squeeze_copy.dim_out", [X[:1], 0], X[0]),
    ("squeeze_copy.dims_out", [X[:1], [0]], X[0]),
    ("permute_copy.out", [X, [2, 0, -2]], X.transpose(2, 0, 1)),
    ("transpose_copy.int_out", [X, -1, 0], X.T),
    ("t_copy.out", [A], A.T),
    ("expand_copy.out", [ROW, [3, -1], False], np.tile(ROW, (3, 1))),
    ("repeat.out", [A, [2, 1, 3]], np.tile(A, (2, 1, 3))),
    ("cat.out", [[X, EMPTY, Y], -2], np.concatenate([X, Y], -2)),
    ("stack.out", [[X, Y], -1], np.stack([X, Y], -1)),
    ("split_copy.Tensor_out", [X, 2, 1], np.split(X, [2], 1)),
    ("split_with_sizes_copy.out", [X, [1, 3], -1], np.split(X, [1], -1)),
    ("unbind_copy.int_out", [X, 0], list(X)),
    ("slice_copy.Tensor_out", [X, 2, -3, 2**63 - 1, 2], X[..., -3::2]),
    ("select_copy.int_out", [X, 1, -1], X[:, -1]),
    ("narrow_copy.out", [X, 2, 1, 2], X[..., 1:3]),
    ("slice_scatter.out", [X, Y[..., :2], 2, 1, None, 2], written(X, np.s_[..., 1::2], Y[..., :2])),
    ("slice_scatter.out", [X, Y[..., :2], -1, None, 2, 1], written(X, np.s_[..., :2], Y[..., :2])),
    ("select_scatter.out", [X, Y[:, 0], 1, -1], written(X, np.s_[:, -1], Y[:, 0])),
    ("flip.out", [X, [0, -1]], X[::-1, :, ::-1]),
    ("roll.out", [X, [1, -5, 2], [1, 2, 0]], np.roll(X, (1, -5, 2), (1, 2, 0))),
    (
        "constant_pad_nd.out",
        [X, [1, -1, -1, 2], 0.5],
        np.pad(X[:, 1:, :-1], [(0, 0), (0, 2), (1, 0)], constant_values=0.5),
    ),
    *(
        (
            f"{name}_pad{axes}d.out",
            [IMAGE, [1, 2] * axes],
            np.pad(IMAGE, [(0, 0)] * (4 - axes) + [(1, 2)] * axes, mode),
        )
        for name, mode in (("reflection", "reflect"), ("replication", "edge"))
        for axes in (2, 3)
    ),
    ("reflection_pad1d.out", [X, [2, 1]], np.pad(X, [(0, 0), (0, 0), (2, 1)], "reflect")),
    ("replication_pad1d.out", [X, [2, 1]], np.pad(X, [(0, 0), (0, 0), (2, 1)], "edge")),
    (
        "pixel_shuffle.out",
        [IMAGE, 2],
        IMAGE.reshape(2, 2, 2, 7, 6).transpose(0, 3, 1, 4, 2).reshape(2, 1, 14, 12),
    ),
    (
        "pixel_unshuffle.out",
        [IMAGE[:, :1, :6], 2],
        np.stack([IMAGE[:, 0, i:6:2, j::2] for i, j in np.ndindex(2, 2)], 1),
    ),
    ("unfold_copy.out", [IMAGE, 2, 3, 2], sliding_window_view(IMAGE, 3, 2)[:, :, ::2]),
    ("tril.out", [X, 1], np.tril(X, 1)),
    ("embedding.out", [Stored(MATRIX), A % 4, -1, False, False], MATRIX[A % 4]),
    ("index_select.out", [X, 1, INDEX], X[:, INDEX]),
    ("gather.out", [MATRIX[:3], 1, A % 5, False], np.take_along_axis(MATRIX[:3], A % 5, 1)),
    ("index.Tensor_out", [IMAGE, [None, INDEX, INDEX[:, None] - 3]], IMAGE[:, INDEX, INDEX[:, None] - 3]),
    ("index.Tensor_out", [IMAGE, [None, INDEX, None, INDEX]], IMAGE[:, INDEX, :, INDEX]),
    ("index_put.out", [X, [None, INDEX], Y[:, :2], False], written(X, np.s_[:, INDEX], Y[:, :2])),
    ("sum.IntList_out", [MASK, [0, -1], False, None], MASK.sum((0, -1))),
    ("sum.IntList_out", [X, [], True, None], X.sum(keepdims=True)),
    ("mean.out", [IMAGE, [-1, -2], True, None], IMAGE.mean((2, 3), keepdims=True)),
    ("mean.dtype_out", [X, None], X.mean()),
    ("var.correction_out", [X, [1], None, False], X.var(1, ddof=1)),
    ("cumsum.out", [A, 1, None], A.cumsum(1)),
    ("any.out", [MASK, 0, False], MASK.any(0)),
    ("any.dims_out", [MASK, [0, 1], False], MASK.any((0, 1))),
    ("any.all_out", [A], A.any()),
    ("amax.out", [X, [0, 2], False], X.max((0, 2))),
    ("amin.out", [CODES, [1], True], CODES.min(1, keepdims=True)),
    ("max.unary_out", [X], X.max()),
    ("min.unary_out", [X], X.min()),
    ("argmax.out", [X, None, False], X.argmax()),
    ("argmin.out", [CODES, 0, False], CODES.argmin(0)),
    ("max.dim_max", [X, 1, False], [X.max(1), X.argmax(1)]),
    ("min.dim_min", [X, -1, False], [X.min(-1), X.argmin(-1)]),
    ("topk.values", [X, 2, 1, True, True], [-np.sort(-X, 1)[:, :2], np.argsort(-X, 1)[:, :2]]),
    ("topk.values", [(LONG := IMAGE.ravel()), 30, 0, False, True], [np.sort(LONG)[:30], LONG.argsort()[:30]]),
    ("topk.values", [X, 4, -1, False, True], [np.sort(X), np.argsort(X)]),
    ("_softmax.out", [X, 1, False], np.exp(X) / np.exp(X).sum(1, keepdims=True)),
    ("_log_softmax.out", [X, -1, False], X - np.log(np.exp(X).sum(-1, keepdims=True))),
    ("native_layer_norm.out", [X, [4], GAIN, BIAS, 1e-5], [LAYER[0] * GAIN + BIAS, *LAYER[1:]]),
    (
        "native_group_norm.out",
        [IMAGE, GAIN, BIAS, 2, 4, 42, 2, 1e-5],
        [GROUP[0].reshape(IMAGE.shape) * CHANNEL_GAIN + CHANNEL_BIAS, GROUP[1][..., 0], GROUP[2][..., 0]],
    ),
    (
        "_native_batch_norm_legit_no_training.out",
        [IMAGE, GAIN, BIAS, ROW, SIZE[0, 0], 0.1, 1e-3],
        [
            (IMAGE - ROW[:, None, None]) / (SIZE[0, 0, :, None, None] + 1e-3) ** 0.5 * CHANNEL_GAIN
            + CHANNEL_BIAS,
            EMPTY,
            EMPTY,
        ],
    ),
    ("mm.out", [X[0], MATRIX], X[0] @ MATRIX),
    ("bmm.out", [X, Y.transpose(0, 2, 1)], X @ Y.transpose(0, 2, 1)),
    ("addmm.out", [Stored(MATRIX[0]), X[0], Stored(MATRIX), 1, 1], X[0] @ MATRIX + MATRIX[0]),
    ("addmm.out", [MATRIX[:3], X[0], MATRIX, 0.5, 2], 2 * X[0] @ MATRIX + MATRIX[:3] / 2),
    ("linear.out", [X, Stored(MATRIX.T), None], X @ MATRIX),
    convolution(1, 2, 1, 1),
    convolution(2, 1, 2, 2),
    convolution(4, 2, 0, 1),
    transposed_convolution(),
    max_pool(2, 1, 1, False),
    max_pool(2, 0, 1, True),
    max_pool(1, 1, 2, False),
    *(
        (
            "avg_pool2d.out",
            [IMAGE, [3, 3], [2, 2], [1, 1], False, counted, None],
            np.nanmean(windows(IMAGE, 3, 2, (1, 1), 0 if counted else np.nan), (4, 5)),
        )
        for counted in (False, True)
    ),
    (
        "avg_pool2d.out",
        [IMAGE, [2], [], [0], True, True, None],
        np.nanmean(windows(IMAGE, 2, 2, (0, 1), np.nan), (4, 5)),
    ),
    (
        "avg_pool2d.out",
        [IMAGE, [2, 2], [2, 2], [0, 0], False, True, 3],
        windows(IMAGE, 2, 2, (0, 0), 0).sum((4, 5)) / 3,
    ),
    ("_adaptive_avg_pool2d.out", [IMAGE, [1, 2]], IMAGE.reshape(2, 4, 1, 7, 2, 3).mean((3, 5))),
    ("upsample_nearest2d.vec_out", [IMAGE, None, [2.0, 3.0]], IMAGE.repeat(2, 2).repeat(3, 3)),
    ("upsample_nearest2d.vec_out", [IMAGE, [3, 4], None], IMAGE[:, :, [0, 2, 4]][..., [0, 1, 3, 4]]),
    bilinear([14, 9], False),
    bilinear([3, 4], False),
    bilinear([10, 11], True),
    bilinear([1, 4], True),
    *(
        (
            "quantized_decomposed::quantize_per_tensor.out",
            [X, 0.01, zero_point, low, high, code],
            quantized(X, 0.01, zero_point, low, high, dtype),
        )
        for zero_point, low, high, code, dtype in [
            (-3, -127, 100, 1, np.int8),
            (128, 0, 255, 0, np.uint8),
            (60, 0, 127, 0, np.uint8),
            (0, -32767, 32767, 2, np.int16),
        ]
    ),
    (
        "quantized_decomposed::quantize_per_channel.out",
        [X, Stored(SCALES), Stored(ZEROS), 1, -128, 127, 1],
        quantized(X, SCALES[:, None], ZEROS[:, None], -128, 127, np.int8),
    ),
    (
        "quantized_decomposed::dequantize_per_tensor.out",
        [CODES, 0.013, 5, -128, 127, 1, None],
        (CODES.astype(int) - 5) * 0.013,
    ),
    (
        "quantized_decomposed::dequantize_per_channel.out",
        [CODES, Stored(SCALES), Stored(ZEROS), 0, -128, 127, 1, None],
        (CODES - ZEROS[:, None]) * SCALES[:, None],
    ),
    (
        "quantized_decomposed::embedding_byte.out",
        [Stored(CODES), Stored(SCALES), None, -128, 127, INDEX],
        (CODES * SCALES[:, None])[INDEX],
    ),
]


def described(name, arguments, results):
    """The kind, the arguments, and the results as a list of arrays whose floats are float32."""
    arrays = map(np.asarray, results if isinstance(results, list) else [results])
    expected = [each.astype(np.float32) if each.dtype.kind == "f" else each for each in arrays]
    return name if "::" in name else f"aten::{name}", arguments, expected


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0])
def test_a_kernel_gives_what_numpy_gives(case):
    kind, arguments, expected = described(*case)
    for found, wanted in zip(run_kernel(kind, arguments, expected), expected, strict=True):
        if wanted.dtype.kind == "f":
            largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
            np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-6 * largest, strict=True)
        else:
            np.testing.assert_array_equal(found, wanted, strict=True)


def test_every_aten_kernel_with_defined_results_has_a_case():
    untested = LOWERINGS.keys() - {described(*case)[0] for case in CASES}
    assert {kind for kind in untested if kind.startswith("aten::")} == {"aten::empty.out"}


@pytest.mark.parametrize("largest", [False, True])
@pytest.mark.parametrize("k", [3, 40])
def test_top_k_keeps_equal_values_in_order(k, largest):
    x = np.random.default_rng(k).choice([-np.inf, -1, 0, 2, 5], (2, 40, 3)).astype(np.float32)
    order = np.argsort(-x if largest else x, 1, kind="stable")[:, :k]
    expected = [np.take_along_axis(x, order, 1), order]
    np.testing.assert_equal(run_kernel("aten::topk.values", [x, k, 1, largest, True], expected), expected)


@pytest.mark.parametrize("namespace", ["quantized_decomposed", "cortex_m"])
def test_quantising_multiplies_by_the_reciprocal(namespace):
    scale = np.float32(0.029747622)
    ties = (np.arange(-127, 127, dtype=np.float32) + np.float32(0.5)) * scale
    expected = quantized(ties, scale, 0, -128, 127, np.int8)
    assert (expected != np.rint(ties / scale)).any()
    arguments = [ties, float(scale), 0, -128, 127, 1]
    (found,) = run_kernel(f"{namespace}::quantize_per_tensor.out", arguments, [expected])
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(
    ("kind", "arguments", "error", "message"),
    [
        ("aten::sort.values", [X], UnsupportedError, "not supported"),
        ("aten::glu.out", [X], UnsupportedError, "form with 1 arguments"),
        ("aten::index.Tensor_out", [X, [MASK]], UnsupportedError, "a mask"),
        ("aten::permute_copy.out", [X, [2, 1, 0]], ModelError, "its output is declared"),
        (
            "cortex_m::quantize_per_tensor.out",
            [X, 0.0, 0, -128, 127, 1],
            ModelError,
            "scale must be positive",
        ),
    ],
)
def test_what_cannot_be_lowered_is_named(kind, arguments, error, message):
    with pytest.raises(error, match=message):
        run_kernel(kind, arguments, [X])
