"""The QOperator form. Each operator is lowered as the QDQ group that it abbreviates, in one layer."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from npu_sim.formats.kit.expression import Expr
from npu_sim.formats.kit.qdq import linear
from npu_sim.formats.kit.qdq.linear import LinearLayer
from npu_sim.formats.kit.qdq.views import QuantizedWeights, with_zero_point
from npu_sim.formats.kit.registry import refuse
from npu_sim.formats.kit.rescaling import unsigned_offset
from npu_sim.formats.onnx.context import NodeContext, lowers
from npu_sim.formats.onnx.operators.products import convolution_of
from npu_sim.formats.onnx.operators.quantization import constant_encoding, dequantize, quantize
from npu_sim.ir import DType

_Inputs = Sequence[Any]
"""A node's inputs. Those that it leaves out are None."""


def _padded(inputs: _Inputs, count: int) -> tuple[Any, ...]:
    return (*inputs, *[None] * (count - len(inputs)))


def _as_group(
    context: NodeContext, kind: str, reals: _Inputs, output: _Inputs, like: Expr, attributes: dict[str, Any]
) -> Expr:
    """`output` is the scale and zero point of the result, which without the latter has the type of `like`."""
    scale, zero_point = output
    zero_point = zero_point or like.constant(0)
    group = dataclasses.replace(context, kind=kind, target=scale and constant_encoding(scale, zero_point))
    (real,) = group.lower(reals, attributes)
    return quantize(context, real, scale, zero_point) if scale else real


@lowers("QLinearAdd", "QLinearMul", "QLinearMatMul")
def _binary(context: NodeContext, *inputs: Any) -> Expr:
    inputs = _padded(inputs, 8)
    reals = [dequantize(context, *inputs[:3]), dequantize(context, *inputs[3:6], axis=-1)]
    return _as_group(context, context.kind.removeprefix("QLinear"), reals, inputs[6:], inputs[0], {})


@lowers(
    "QLinearSigmoid", "QLinearLeakyRelu", "QLinearSoftmax", "QLinearAveragePool", "QLinearGlobalAveragePool"
)
def _unary(
    context: NodeContext, *inputs: Any, opset: int = 13, channels_last: int = 0, **attributes: Any
) -> Expr:
    x, *parameters = _padded(inputs, 5)
    if channels_last:
        x = context.views.moved(x, lambda codes: codes.move_axis(-1, 1))
    real, kind = dequantize(context, x, *parameters[:2]), context.kind.removeprefix("QLinear")
    result = _as_group(dataclasses.replace(context, opset=opset), kind, [real], parameters[2:], x, attributes)
    return context.views.moved(result, lambda codes: codes.move_axis(1, -1)) if channels_last else result


@lowers("QLinearConv")
def _conv(context: NodeContext, *inputs: Any, channels_last: int = 0, **attributes: Any) -> Expr:
    if channels_last:
        refuse("the attribute 'channels_last' is not supported")
    inputs = _padded(inputs, 9)
    reals = [dequantize(context, *inputs[:3]), dequantize(context, *inputs[3:6], axis=0), inputs[8]]
    return _as_group(context, "Conv", reals, inputs[6:8], inputs[0], attributes)


@lowers("QGemm")
def _gemm(context: NodeContext, *inputs: Any, **attributes: Any) -> Expr:
    inputs = _padded(inputs, 9)
    weights = dequantize(context, *inputs[3:6], axis=0 if attributes.get("transB") else 1)
    reals = [dequantize(context, *inputs[:3]), weights, inputs[6]]
    return _as_group(context, "Gemm", reals, inputs[7:], inputs[0], attributes)


@lowers("QLinearConcat")
def _concat(context: NodeContext, *inputs: Any, axis: int) -> Expr:
    reals = [dequantize(context, *inputs[first : first + 3]) for first in range(2, len(inputs), 3)]
    return _as_group(context, "Concat", reals, inputs[:2], inputs[2], {"axis": axis})


@lowers("QLinearWhere")
def _where(context: NodeContext, condition: Expr, *inputs: Any) -> Expr:
    reals = [condition, dequantize(context, *inputs[:3]), dequantize(context, *inputs[3:6])]
    return _as_group(context, "Where", reals, inputs[6:], inputs[0], {})


@lowers("ConvInteger")
def _conv_integer(
    context: NodeContext,
    x: Expr,
    w: Expr,
    x_zp: Expr | None = None,
    w_zp: Expr | None = None,
    **attributes: Any,
) -> Expr:
    return _integer_sums(context, convolution_of(x, w, **attributes), x, w, x_zp, w_zp)


@lowers("MatMulInteger")
def _matmul_integer(
    context: NodeContext, a: Expr, b: Expr, a_zp: Expr | None = None, b_zp: Expr | None = None
) -> Expr:
    return _integer_sums(context, linear.MATMUL, a, b, a_zp, b_zp)


def _integer_sums(
    context: NodeContext, product: LinearLayer, x: Expr, w: Expr, x_zp: Expr | None, w_zp: Expr | None
) -> Expr:
    """A zero point z that is only known at run time needs a correction term: (x - z) w = x w - z (1 w)."""
    x_zp = context.views.signed(x_zp or x.constant(0))
    if x_zp.size > 1:
        refuse("the input must have one zero point")
    zero_points = w_zp.known("the weights' zero point").astype(np.int64) if w_zp else np.array(0)
    if zero_points.ndim == 1:
        zero_points = zero_points.reshape(-1, *[1] * (w.rank - 1 - w.axis(product.weight_axis)))
    weights = QuantizedWeights(context.views.signed(w), np.array(1.0), zero_points - unsigned_offset(w.dtype))
    data = context.views.signed(x)
    if x_zp.data is not None:
        return product.sums(with_zero_point(data, x_zp.data.item()), weights, None)
    ones = product.sums(data.constant(np.ones(data.shape)), weights, None)
    return product.sums(with_zero_point(data, 0), weights, None) - ones * x_zp.cast(DType.INT32).reshape()
