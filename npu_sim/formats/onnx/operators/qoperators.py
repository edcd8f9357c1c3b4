"""The QOperator form. Each operator is lowered as the QDQ group that it abbreviates, in one layer."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from npu_sim.formats.kit.expression import Expr
from npu_sim.formats.onnx.codes import Weights, about, offset_of
from npu_sim.formats.onnx.operators.products import MATMUL, Product, convolution_of
from npu_sim.formats.onnx.operators.quantization import (
    constant_encoding,
    dequantize,
    lower_with_tables,
    quantize,
)
from npu_sim.formats.onnx.site import Site, known, lowers
from npu_sim.formats.refusals import refuse
from npu_sim.ir import DType

_Inputs = Sequence[Any]
"""A node's inputs. Those that it leaves out are None."""


def _padded(inputs: _Inputs, count: int) -> tuple[Any, ...]:
    return (*inputs, *[None] * (count - len(inputs)))


def _as_group(
    at: Site, kind: str, reals: _Inputs, output: _Inputs, like: Expr, attributes: dict[str, Any]
) -> Expr:
    """`output` is the scale and zero point of the result, which without the latter has the type of `like`."""
    scale, zero_point = output
    zero_point = zero_point or like.constant(0)
    site = dataclasses.replace(at, kind=kind, target=scale and constant_encoding(scale, zero_point))
    (real,) = lower_with_tables(site, reals, attributes)
    return quantize(at, real, scale, zero_point) if scale else real


@lowers("QLinearAdd", "QLinearMul", "QLinearMatMul")
def _binary(at: Site, *inputs: Any) -> Expr:
    inputs = _padded(inputs, 8)
    reals = [dequantize(at, *inputs[:3]), dequantize(at, *inputs[3:6], axis=-1)]
    return _as_group(at, at.kind.removeprefix("QLinear"), reals, inputs[6:], inputs[0], {})


@lowers(
    "QLinearSigmoid", "QLinearLeakyRelu", "QLinearSoftmax", "QLinearAveragePool", "QLinearGlobalAveragePool"
)
def _unary(at: Site, *inputs: Any, opset: int = 13, channels_last: int = 0, **attributes: Any) -> Expr:
    x, *parameters = _padded(inputs, 5)
    if channels_last:
        (x,) = at.book.moved(x, lambda codes: [codes.move_axis(-1, 1)])
    real, kind = dequantize(at, x, *parameters[:2]), at.kind.removeprefix("QLinear")
    result = _as_group(dataclasses.replace(at, opset=opset), kind, [real], parameters[2:], x, attributes)
    return at.book.moved(result, lambda codes: [codes.move_axis(1, -1)])[0] if channels_last else result


@lowers("QLinearConv")
def _conv(at: Site, *inputs: Any, channels_last: int = 0, **attributes: Any) -> Expr:
    if channels_last:
        refuse("the attribute 'channels_last' is not supported")
    inputs = _padded(inputs, 9)
    reals = [dequantize(at, *inputs[:3]), dequantize(at, *inputs[3:6], axis=0), inputs[8]]
    return _as_group(at, "Conv", reals, inputs[6:8], inputs[0], attributes)


@lowers("QGemm")
def _gemm(at: Site, *inputs: Any, **attributes: Any) -> Expr:
    inputs = _padded(inputs, 9)
    weights = dequantize(at, *inputs[3:6], axis=0 if attributes.get("transB") else 1)
    return _as_group(
        at, "Gemm", [dequantize(at, *inputs[:3]), weights, inputs[6]], inputs[7:], inputs[0], attributes
    )


@lowers("QLinearConcat")
def _concat(at: Site, *inputs: Any, axis: int) -> Expr:
    reals = [dequantize(at, *inputs[first : first + 3]) for first in range(2, len(inputs), 3)]
    return _as_group(at, "Concat", reals, inputs[:2], inputs[2], {"axis": axis})


@lowers("QLinearWhere")
def _where(at: Site, condition: Expr, *inputs: Any) -> Expr:
    reals = [condition, dequantize(at, *inputs[:3]), dequantize(at, *inputs[3:6])]
    return _as_group(at, "Where", reals, inputs[6:], inputs[0], {})


@lowers("ConvInteger")
def _conv_integer(
    at: Site, x: Expr, w: Expr, x_zp: Expr | None = None, w_zp: Expr | None = None, **attributes: Any
) -> Expr:
    return _integer_sums(at, convolution_of(x, w, **attributes), x, w, x_zp, w_zp)


@lowers("MatMulInteger")
def _matmul_integer(at: Site, a: Expr, b: Expr, a_zp: Expr | None = None, b_zp: Expr | None = None) -> Expr:
    return _integer_sums(at, MATMUL, a, b, a_zp, b_zp)


def _integer_sums(at: Site, product: Product, x: Expr, w: Expr, x_zp: Expr | None, w_zp: Expr | None) -> Expr:
    """A zero point that varies from run to run takes a second sum, over ones: (x - z) w = x w - z (1 w)."""
    x_zp = at.book.signed(x_zp or x.constant(0))
    if x_zp.size > 1:
        refuse("the input must have one zero point")
    zero_points = known(w_zp, "the weights' zero point").astype(np.int64) if w_zp else np.array(0)
    if zero_points.ndim == 1:
        zero_points = zero_points.reshape(-1, *[1] * (w.rank - 1 - w.axis(product.weight_axis)))
    weights = Weights(at.book.signed(w), np.array(1.0), zero_points - offset_of(w.dtype))
    data = at.book.signed(x)
    if x_zp.data is not None:
        return product.sums(about(data, x_zp.data.item()), weights, None)
    ones = product.sums(data.constant(np.ones(data.shape)), weights, None)
    return product.sums(about(data, 0), weights, None) - ones * x_zp.cast(DType.INT32).reshape()
