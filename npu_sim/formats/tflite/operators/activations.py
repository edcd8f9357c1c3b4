"""Functions of one input. On int8 each becomes a table, filled with what the runtime's kernel gives."""

import math
from collections.abc import Callable

import numpy as np

from npu_sim.fixedpoint import activations
from npu_sim.fixedpoint.arithmetic import Method
from npu_sim.fixedpoint.rounding import scale
from npu_sim.formats.kit import floats, quantized, sigmoid
from npu_sim.formats.kit.expression import Expr, elementwise, same_rank, select
from npu_sim.formats.kit.movement import gather
from npu_sim.formats.kit.quantized_type import PLAIN_INT32, QuantizedType
from npu_sim.formats.kit.rescaling import centred, multiply, rescale, shifted
from npu_sim.formats.kit.softmax import log_softmax, softmax
from npu_sim.formats.tflite.context import (
    ACTIVATION_LIMITS,
    Lowering,
    OperatorContext,
    is_quantized,
    lowers,
    with_limits,
)
from npu_sim.ir import DType, Primitive, ops, require

_GELU_CUBIC = 0.044715
RealFunction = Callable[[np.ndarray], np.ndarray]


def _all_inputs(data: Expr) -> np.ndarray:
    """Every code of the input's type, less its zero point."""
    low, high = data.dtype.range
    return np.arange(low, high + 1) - data.zero_point


def _by_table(context: OperatorContext, values: np.ndarray) -> Expr:
    """`values` are the results for `_all_inputs`, less the output's zero point."""
    data, output = context.input(), context.output
    if data.dtype is DType.INT8:
        return quantized.lookup(data, values + output.zero_point, output)
    table = context.new_constant(np.clip(values + output.zero_point, *output.dtype.range), output.dtype)
    return gather(table, shifted(data) + abs(data.dtype.range[0]), 0)


def _by_function(context: OperatorContext, function: RealFunction) -> Expr:
    return quantized.tabulated(context.input(), function, context.output, quantized.ties_of(context.rule()))


@lowers("RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1")
def _rectifier(context: OperatorContext, data: Expr) -> Expr:
    kind = context.operator.kind
    output = context.limited(kind)
    if not is_quantized(data):
        return data.clamp(output.low, output.high)
    if context.rule().method is Method.CLAMPED or data.quantization == output.quantization:
        own = with_limits(QuantizedType(data.dtype, data.quantization), *ACTIVATION_LIMITS[kind])
        return data.clamp(own.low, own.high)
    return rescale(data, _gain(context), context.rule(), output, input_zp=data.zero_point)


def _gain(context: OperatorContext, factor: float = 1.0) -> float:
    return float(context.rule().real_scale(context.input().scale, factor, context.output.scale))


@lowers("LEAKY_RELU")
def _leaky_relu(context: OperatorContext, data: Expr) -> Expr:
    alpha, rule = context.option("alpha", 0.0), context.rule()
    if not is_quantized(data):
        return floats.leaky_relu(data, alpha)
    gains, values = (_gain(context), _gain(context, abs(alpha))), _all_inputs(data)
    require(all(gain < 2**30 for gain in gains), f"alpha and the scales give factors of {gains}")
    above, below = (scale(values, *rule.factors(gain), rule.rounding) for gain in gains)
    # TFLite negates the rounded product; XNNPACK rounds the negated one.
    negated = scale(-values, *rule.factors(gains[1]), rule.rounding) if rule.fraction_bits else -below
    results = np.where(values >= 0, above, below if alpha >= 0 else negated)
    if data.dtype is DType.INT8:
        return _by_table(context, results)
    takes_larger = np.array_equal(results, np.maximum(above, below))  # The usual case, and one NPU operation.
    combine = ops.Maximum() if takes_larger else ops.Add() if alpha >= 0 else ops.Sub()
    sides = (data, data) if takes_larger else _halves(data)
    terms = (
        rescale(side, gain, rule, PLAIN_INT32, input_zp=data.zero_point)
        for side, gain in zip(sides, gains, strict=True)
    )
    return _as_output(context, elementwise(combine, *terms))


@lowers("PRELU")
def _prelu(context: OperatorContext) -> Expr:
    data, alpha = same_rank(context.input(0), context.input(1))
    if not is_quantized(data):
        return floats.leaky_relu(data, alpha)
    above, below = _halves(data)
    product = centred(below).emit(ops.Mul(), centred(alpha))
    kept = rescale(above, _gain(context), context.rule(), PLAIN_INT32, input_zp=data.zero_point)
    leaked = rescale(product, _gain(context, alpha.scale), context.rule(), PLAIN_INT32)
    return _as_output(context, kept.emit(ops.Add(), leaked))


def _halves(data: Expr) -> tuple[Expr, Expr]:
    """The part above the zero point, and the part below."""
    middle = data.zero_point
    return data.clamp(middle, math.inf), data.clamp(-math.inf, middle)


def _as_output(context: OperatorContext, values: Expr) -> Expr:
    return multiply(values, 1 << 14, 14, output=context.output, scale32=False)


@lowers("ABS")
def _abs(context: OperatorContext, data: Expr) -> Expr:
    if data.dtype.is_float or data.dtype.bits > 16:
        return data.map(ops.Abs())
    size = centred(data).map(ops.Abs())
    return rescale(size, _gain(context) if is_quantized(data) else 1.0, context.rule(), context.output)


@lowers("RSQRT")
def _rsqrt(context: OperatorContext, data: Expr) -> Expr:
    if not is_quantized(data):
        return data.map(ops.Rsqrt())
    if context.rule().method is Method.TABLE:
        largest = 32767 * context.output.scale
        return _by_function(context, lambda x: np.where(x > 0, 1 / np.sqrt(x).astype(np.float32), largest))
    return _by_table(context, activations.rsqrt(_all_inputs(data), data.scale, context.output.scale))


@lowers("HARD_SWISH")
def _hard_swish(context: OperatorContext, data: Expr) -> Expr:
    if not is_quantized(data):
        return floats.hard_swish(data)
    if context.rule().method is Method.FLOAT or data.dtype is not DType.INT8:
        return _by_function(context, lambda x: x * np.clip(x + 3, 0, 6) / 6)
    return _by_table(
        context, activations.hard_swish(_all_inputs(data), data.scale, context.output.scale, context.rule())
    )


@lowers("LOGISTIC")
def _logistic(context: OperatorContext, data: Expr) -> Expr:
    if not is_quantized(data):
        return data.map(ops.Sigmoid())
    if data.dtype is DType.INT16:
        return sigmoid.logistic(data, *sigmoid.input_factors(data.scale, (-12,)))
    if context.rule().method is Method.FLOAT:
        return _by_function(context, lambda x: 1 / (1 + np.exp(-x)))
    codes = activations.logistic(_all_inputs(data), data.scale)
    return quantized.lookup(data, codes, context.output)


@lowers("TANH")
def _tanh(context: OperatorContext, data: Expr) -> Expr:
    if not is_quantized(data):
        return data.map(ops.Tanh())
    if data.dtype is DType.INT16:
        return sigmoid.tanh(data, *sigmoid.input_factors(data.scale, (-12, -11)))
    if context.rule().method is Method.FLOAT:
        return _by_function(context, np.tanh)
    return quantized.lookup(data, activations.tanh(_all_inputs(data), data.scale), context.output)


@lowers("ELU")
def _elu(context: OperatorContext, data: Expr) -> Expr:
    if is_quantized(data):
        return _by_function(context, lambda x: np.where(x < 0, np.exp(x).astype(np.float32) - 1, x))
    below = data.minimum(0).map(ops.Exp()) - 1
    return select(data >= 0, data, below)


@lowers("GELU")
def _gelu(context: OperatorContext, data: Expr) -> Expr:
    approximate, gain = context.option("approximate"), math.sqrt(2 / math.pi)

    def function(x: np.ndarray) -> np.ndarray:
        odd = (
            np.tanh(gain * (x + _GELU_CUBIC * x**3)) if approximate else ops.Erf.function(x * math.sqrt(0.5))
        )
        return x * (1 + odd).astype(np.float32) / 2

    if is_quantized(data):
        return _by_function(context, function)
    if approximate:
        cubic = data * data * (_GELU_CUBIC * gain)
        odd = (data * (cubic + gain)).map(ops.Tanh())
    else:
        odd = (data * math.sqrt(0.5)).map(ops.Erf())
    return data * 0.5 * (odd + 1)


@lowers("SQRT")
def _sqrt(context: OperatorContext, data: Expr) -> Expr:
    if not is_quantized(data):
        return data.map(ops.Sqrt())
    reals = np.float32(data.scale) * np.maximum(_all_inputs(data), 0).astype(np.float32)
    steps = np.sqrt(reals) / np.float32(context.output.scale)
    return _by_table(context, np.floor(steps))  # LiteRT truncates.


def _function(operator: Primitive, function: RealFunction) -> Lowering:
    def lower(context: OperatorContext, data: Expr) -> Expr:
        if is_quantized(data):
            return _by_function(context, function)
        return elementwise(operator, *[data] * (operator.arity or 1))

    return lower


@lowers("SOFTMAX")
def _softmax(context: OperatorContext, data: Expr) -> Expr:
    beta = context.option("beta", 0.0)
    if not is_quantized(data):
        return floats.softmax(data, beta=beta)
    return softmax(data, context.rule(), context.output, beta)


@lowers("LOG_SOFTMAX")
def _log_softmax(context: OperatorContext, data: Expr) -> Expr:
    return log_softmax(data, context.output) if is_quantized(data) else floats.log_softmax(data)


lowers("EXP")(_function(ops.Exp(), np.exp))
lowers("LOG")(_function(ops.Log(), np.log))
lowers("SIN")(_function(ops.Sin(), np.sin))
lowers("COS")(_function(ops.Cos(), np.cos))
lowers("NEG")(_function(ops.Negate(), np.negative))
lowers("SQUARE")(_function(ops.Mul(), np.square))
