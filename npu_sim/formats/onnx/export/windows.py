"""Convolutions, pooling and resizing. ONNX wants channels first, so each stands between transposes."""

import math
from typing import Any

import numpy as np

from npu_sim.formats.onnx.export.elementwise import less_zero_point, saturate, shift_right, without_nan
from npu_sim.formats.onnx.export.emitter import OnnxEmitter, exports, operator_of
from npu_sim.ir import DType, Node, ops, require
from npu_sim.ir.ops.windows import Window

# ConvInteger adds products of two bytes in an int32.
_EXACT_TERMS = (2**31 - 1) // 255**2


def _channels_first(out: OnnxEmitter, value: str, rank: int = 4) -> str:
    return out.transpose(value, (0, rank - 1, *range(1, rank - 1)))


def _channels_last(out: OnnxEmitter, value: str, rank: int = 4) -> str:
    return out.transpose(value, (0, *range(2, rank), 1))


def _geometry(window: Window) -> dict[str, Any]:
    pads = [*window.pad[::2], *window.pad[1::2]]
    return {"kernel_shape": window.kernel, "strides": window.stride, "pads": pads}


def _integer_convolution(
    out: OnnxEmitter, x: str, dtype: DType, input_zp: int, weights: str, weight_zp: int, **attributes: Any
) -> str:
    """Exact int64 sums, a byte of the input at a time. Unsigned bytes are exact on every processor."""
    weights = out.cast(less_zero_point(out, weights, -128), DType.UINT8)
    x, zero_point = less_zero_point(out, x, dtype.range[0]), input_zp - dtype.range[0]

    def of_bytes(byte: str, byte_zp: int) -> str:
        zero_points = (out.constant(value, DType.UINT8) for value in (byte_zp, weight_zp + 128))
        inputs = (out.cast(byte, DType.UINT8), weights, *zero_points)
        return out.widen(out.op("ConvInteger", *inputs, dtype=DType.INT32, **attributes))

    if dtype is DType.INT8:
        return of_bytes(x, zero_point)
    high = of_bytes(out.apply("Div", x, 256), zero_point // 256)
    return out.op("Add", out.apply("Mul", high, 256), of_bytes(out.apply("Mod", x, 256), zero_point % 256))


@exports(ops.Conv2d, ops.Conv3d, ops.DepthwiseConv2d)
def _convolution(out: OnnxEmitter, node: Node, x: str, weights: str, bias: str) -> str:
    conv, dtype, shape = operator_of(node, ops.Convolution), node.inputs[0].dtype, node.inputs[1].shape
    attributes: dict[str, Any] = _geometry(conv.window(shape)) | {"dilations": conv.dilation}
    if isinstance(conv, ops.DepthwiseConv2d):
        weights, attributes["group"] = out.transpose(weights, (2, 3, 0, 1)), shape[2]
        weights = out.reshape(weights, (-1, 1, *shape[:2]))
    else:
        weights = _channels_first(out, weights, conv.rank)
    x = _channels_first(out, x, conv.rank)
    if dtype.is_float:
        total = out.op("Conv", out.widen(x), out.widen(weights), **attributes)
    else:
        _require_exact_sum(dtype, math.prod(shape) // node.output.shape[-1])
        total = _integer_convolution(out, x, dtype, conv.input_zp, weights, conv.weight_zp, **attributes)
    return out.op("Add", _channels_last(out, total, conv.rank), out.widen(bias))


@exports(ops.TransposeConv2d)
def _transposed_convolution(out: OnnxEmitter, node: Node, x: str, weights: str, bias: str) -> str:
    conv = operator_of(node, ops.TransposeConv2d)
    if not node.output.dtype.is_float:
        return out.op("Add", _integer_transposed_convolution(out, node, x, weights), out.widen(bias))
    weights = out.transpose(out.widen(weights), (3, 0, 1, 2))
    total = out.op("ConvTranspose", _channels_first(out, out.widen(x)), weights, strides=conv.stride)
    # As in TOSA, negative padding crops.
    total = out.op("Pad", total, out.constant([0, 0, *conv.out_pad[::2], 0, 0, *conv.out_pad[1::2]]))
    return out.op("Add", _channels_last(out, total), out.widen(bias))


def _integer_transposed_convolution(out: OnnxEmitter, node: Node, x: str, weights: str) -> str:
    """ONNX has no integer form: dilate the input with its zero point and convolve with the flipped kernel."""
    conv, data, kernel = operator_of(node, ops.TransposeConv2d), node.inputs[0], node.inputs[1].shape
    _require_exact_sum(data.dtype, math.prod(kernel[1:]))
    (batch, height, width, depth), (down, across) = data.shape, conv.stride
    top, bottom, left, right = conv.out_pad
    fill = out.constant(conv.input_zp)
    x = out.reshape(out.widen(x), (batch, height, 1, width, 1, depth))
    x = out.op("Pad", x, out.constant([0] * 8 + [down - 1, 0, across - 1, 0]), fill)
    x = out.reshape(x, (batch, height * down, width * across, depth))
    before = [0, kernel[1] - 1 + top, kernel[2] - 1 + left, 0]
    after = [0, kernel[1] - down + bottom, kernel[2] - across + right, 0]
    x = _channels_first(out, out.op("Pad", x, out.constant(before + after), fill))
    for axis in (1, 2):
        weights = out.op("Gather", weights, out.constant(np.arange(kernel[axis])[::-1]), axis=axis)
    weights = _channels_first(out, weights)
    total = _integer_convolution(out, x, data.dtype, conv.input_zp, weights, conv.weight_zp)
    return _channels_last(out, total)


def _require_exact_sum(dtype: DType, terms: int) -> None:
    require(dtype is DType.INT8 or terms <= _EXACT_TERMS, f"a sum of {terms} terms overflows ONNX's int32")


@exports(ops.MatMul)
def _matmul(out: OnnxEmitter, node: Node, a: str, b: str) -> str:
    matmul = operator_of(node, ops.MatMul)
    return out.op("MatMul", less_zero_point(out, a, matmul.a_zp), less_zero_point(out, b, matmul.b_zp))


@exports(ops.MaxPool2d)
def _max_pool(out: OnnxEmitter, node: Node, x: str) -> str:
    x = _channels_first(out, out.cast(without_nan(out, node, x, -np.inf), DType.FP32))
    return _channels_last(out, out.op("MaxPool", x, **_geometry(operator_of(node, ops.MaxPool2d).window)))


@exports(ops.AvgPool2d)
def _average_pool(out: OnnxEmitter, node: Node, x: str) -> str:
    pool, data = operator_of(node, ops.AvgPool2d), node.inputs[0]
    x, geometry = _channels_first(out, x), _geometry(pool.window)
    if data.dtype.is_float:
        return _channels_last(out, out.op("AveragePool", out.widen(x), **geometry))
    ones = out.constant(np.ones((data.shape[3], 1, *pool.kernel)), DType.INT8)
    total = _integer_convolution(out, x, data.dtype, pool.input_zp, ones, 0, group=data.shape[3], **geometry)
    multipliers, shifts = pool.reciprocals(data.shape, node.output.shape)
    mean = shift_right(out, out.apply("Mul", _channels_last(out, total), multipliers), shifts, rounded=True)
    return saturate(out, mean, pool.output_zp, data.dtype.range)


@exports(ops.Resize)
def _resize(out: OnnxEmitter, node: Node, x: str) -> str:
    """ONNX's Resize cannot express every scale, offset and border, so the samples are gathered."""
    resize = operator_of(node, ops.Resize)
    x = out.widen(x)
    for axis in (1, 2):
        numerator, denominator = resize.ratio(axis - 1)
        positions = np.arange(node.output.shape[axis]) * denominator + resize.offset[axis - 1]
        whole, part = np.divmod(positions, numerator)
        indices = (whole, whole + 1) if resize.bilinear else (whole + (2 * part >= numerator),)
        last = node.inputs[0].shape[axis] - 1
        x, *after = (out.op("Gather", x, out.constant(index.clip(0, last)), axis=axis) for index in indices)
        if resize.bilinear:
            weight = part.reshape(-1, *[1] * (3 - axis))
            x = out.op("Add", out.apply("Mul", x, numerator - weight), out.apply("Mul", after[0], weight))
    normalised = resize.bilinear and node.output.dtype.is_float
    return out.apply("Div", x, resize.scale[0] * resize.scale[2]) if normalised else x
