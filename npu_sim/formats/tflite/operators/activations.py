"""Functions of one input. On int8 each becomes a table, filled with what the runtime's kernel gives."""

import math
from collections.abc import Callable

import numpy as np

from npu_sim.fixedpoint import activations
from npu_sim.fixedpoint.arithmetic import Method
from npu_sim.fixedpoint.rounding import scale
from npu_sim.formats.kit import floats, quantized, sigmoid
from npu_sim.formats.kit.emit import clamp, same_rank
from npu_sim.formats.kit.movement import gather
from npu_sim.formats.kit.rescaling import RAW, Codes, centred, multiply, rescale, scale_of, shifted
from npu_sim.formats.kit.softmax import log_softmax, softmax
from npu_sim.formats.kit.weighted import zero_point
from npu_sim.formats.tflite.call import ACTIVATION_LIMITS, Call, Lowering, is_quantized, with_limits
from npu_sim.ir import DType, Primitive, Tensor, ops, require

_GELU_CUBIC = 0.044715
RealFunction = Callable[[np.ndarray], np.ndarray]


def _all_values(data: Tensor) -> np.ndarray:
    """Every code of the input's type, less its zero point."""
    low, high = data.dtype.range
    return np.arange(low, high + 1) - zero_point(data)


def _by_table(call: Call, values: np.ndarray) -> Tensor:
    """`values` are the results for `_all_values`, less the output's zero point."""
    data, output = call.input(), call.output
    if data.dtype is DType.INT8:
        return quantized.lookup(call.builder, data, values + output.zero_point, output)
    table = call.builder.constant(np.clip(values + output.zero_point, *output.dtype.range), output.dtype)
    positions = call.step(ops.Add(), shifted(call.builder, data), -data.dtype.range[0])
    return gather(call.builder, table, positions, 0)


def _by_function(call: Call, function: RealFunction) -> Tensor:
    return quantized.tabulated(
        call.builder, call.input(), function, call.output, quantized.ties_of(call.rule())
    )


def _rectifier(call: Call) -> Tensor:
    data, output = call.input(), call.limited(call.operator.kind)
    if not is_quantized(data):
        return clamp(call.builder, data, output.low, output.high)
    if call.rule().method is Method.CLAMPED or data.quantization == output.quantization:
        own = with_limits(Codes(data.dtype, data.quantization), *ACTIVATION_LIMITS[call.operator.kind])
        return clamp(call.builder, data, own.low, own.high)
    return rescale(call.builder, data, _gain(call), call.rule(), output, input_zp=zero_point(data))


def _gain(call: Call, factor: float = 1.0) -> float:
    return float(call.rule().real_scale(scale_of(call.input()), factor, call.output.scale))


def _leaky_relu(call: Call) -> Tensor:
    data, alpha, rule = call.input(), call.option("alpha", 0.0), call.rule()
    if not is_quantized(data):
        return floats.leaky_relu(call.builder, data, alpha)
    gains, values = (_gain(call), _gain(call, abs(alpha))), _all_values(data)
    require(all(gain < 2**30 for gain in gains), f"alpha and the scales give factors of {gains}")
    above, below = (scale(values, *rule.factors(gain), rule.rounding) for gain in gains)
    # TFLite negates the rounded product; XNNPACK rounds the negated one.
    negated = scale(-values, *rule.factors(gains[1]), rule.rounding) if rule.fraction_bits else -below
    results = np.where(values >= 0, above, below if alpha >= 0 else negated)
    if data.dtype is DType.INT8:
        return _by_table(call, results)
    takes_larger = np.array_equal(results, np.maximum(above, below))  # The usual case, and one NPU operation.
    combine = ops.Maximum() if takes_larger else ops.Add() if alpha >= 0 else ops.Sub()
    sides = (data, data) if takes_larger else _halves(call, data)
    terms = (
        rescale(call.builder, side, gain, rule, RAW, input_zp=zero_point(data))
        for side, gain in zip(sides, gains, strict=True)
    )
    return _as_output(call, call.builder.add(combine, *terms))


def _prelu(call: Call) -> Tensor:
    data, alpha = same_rank(call.builder, call.input(0), call.input(1))
    if not is_quantized(data):
        return floats.leaky_relu(call.builder, data, alpha)
    above, below = _halves(call, data)
    product = call.builder.add(ops.Mul(), centred(call.builder, below), centred(call.builder, alpha))
    kept = rescale(call.builder, above, _gain(call), call.rule(), RAW, input_zp=zero_point(data))
    leaked = rescale(call.builder, product, _gain(call, scale_of(alpha)), call.rule(), RAW)
    return _as_output(call, call.builder.add(ops.Add(), kept, leaked))


def _halves(call: Call, data: Tensor) -> tuple[Tensor, Tensor]:
    """The part above the zero point, and the part below."""
    middle = zero_point(data)
    return clamp(call.builder, data, middle, math.inf), clamp(call.builder, data, -math.inf, middle)


def _as_output(call: Call, values: Tensor) -> Tensor:
    return multiply(call.builder, values, 1 << 14, 14, output=call.output, scale32=False)


def _abs(call: Call) -> Tensor:
    data = call.input()
    if data.dtype.is_float or data.dtype.bits > 16:
        return call.step(ops.Abs(), data)
    size = call.step(ops.Abs(), centred(call.builder, data))
    return rescale(call.builder, size, _gain(call) if is_quantized(data) else 1.0, call.rule(), call.output)


def _rsqrt(call: Call) -> Tensor:
    data = call.input()
    if not is_quantized(data):
        return call.step(ops.Rsqrt(), data)
    if call.rule().method is Method.TABLE:
        return _by_function(
            call, lambda x: np.where(x > 0, 1 / np.sqrt(x).astype(np.float32), 32767 * call.output.scale)
        )
    return _by_table(call, activations.rsqrt(_all_values(data), scale_of(data), call.output.scale))


def _hard_swish(call: Call) -> Tensor:
    data = call.input()
    if not is_quantized(data):
        return floats.hard_swish(call.builder, data)
    if call.rule().method is Method.FLOAT or data.dtype is not DType.INT8:
        return _by_function(call, lambda x: x * np.clip(x + 3, 0, 6) / 6)
    return _by_table(
        call, activations.hard_swish(_all_values(data), scale_of(data), call.output.scale, call.rule())
    )


def _logistic(call: Call) -> Tensor:
    data = call.input()
    if not is_quantized(data):
        return call.step(ops.Sigmoid(), data)
    if data.dtype is DType.INT16:
        return sigmoid.logistic(call.builder, data, *sigmoid.input_factors(scale_of(data), (-12,)))
    if call.rule().method is Method.FLOAT:
        return _by_function(call, lambda x: 1 / (1 + np.exp(-x)))
    codes = activations.logistic(_all_values(data), scale_of(data))
    return quantized.lookup(call.builder, data, codes, call.output)


def _tanh(call: Call) -> Tensor:
    data = call.input()
    if not is_quantized(data):
        return call.step(ops.Tanh(), data)
    if data.dtype is DType.INT16:
        return sigmoid.tanh(call.builder, data, *sigmoid.input_factors(scale_of(data), (-12, -11)))
    if call.rule().method is Method.FLOAT:
        return _by_function(call, np.tanh)
    return quantized.lookup(
        call.builder, data, activations.tanh(_all_values(data), scale_of(data)), call.output
    )


def _elu(call: Call) -> Tensor:
    data = call.input()
    if is_quantized(data):
        return _by_function(call, lambda x: np.where(x < 0, np.exp(x).astype(np.float32) - 1, x))
    below = call.step(ops.Sub(), call.step(ops.Exp(), call.step(ops.Minimum(), data, 0)), 1)
    return call.step(ops.Select(), call.step(ops.GreaterEqual(), data, 0), data, below)


def _gelu(call: Call) -> Tensor:
    data, approximate, gain = call.input(), call.option("approximate"), math.sqrt(2 / math.pi)

    def function(x: np.ndarray) -> np.ndarray:
        odd = (
            np.tanh(gain * (x + _GELU_CUBIC * x**3)) if approximate else ops.Erf.function(x * math.sqrt(0.5))
        )
        return x * (1 + odd).astype(np.float32) / 2

    if is_quantized(data):
        return _by_function(call, function)
    if approximate:
        cubic = call.step(ops.Mul(), call.step(ops.Mul(), data, data), _GELU_CUBIC * gain)
        odd = call.step(ops.Tanh(), call.step(ops.Mul(), data, call.step(ops.Add(), cubic, gain)))
    else:
        odd = call.step(ops.Erf(), call.step(ops.Mul(), data, math.sqrt(0.5)))
    return call.step(ops.Mul(), call.step(ops.Mul(), data, 0.5), call.step(ops.Add(), odd, 1))


def _sqrt(call: Call) -> Tensor:
    data = call.input()
    if not is_quantized(data):
        return call.step(ops.Sqrt(), data)
    reals = np.float32(scale_of(data)) * np.maximum(_all_values(data), 0).astype(np.float32)
    steps = np.sqrt(reals) / np.float32(call.output.scale)
    return _by_table(call, np.floor(steps))  # LiteRT truncates.


def _function(operator: Primitive, function: RealFunction) -> Lowering:
    def lower(call: Call) -> Tensor:
        if is_quantized(call.input()):
            return _by_function(call, function)
        return call.step(operator, *[call.input()] * (operator.arity or 1))

    return lower


def _softmax(call: Call) -> Tensor:
    data, beta = call.input(), call.option("beta", 0.0)
    if not is_quantized(data):
        return floats.softmax(call.builder, data, beta=beta)
    return softmax(call.builder, data, call.rule(), call.output, beta)


def _log_softmax(call: Call) -> Tensor:
    data = call.input()
    return (
        log_softmax(call.builder, data, call.output)
        if is_quantized(data)
        else floats.log_softmax(call.builder, data)
    )


LOWERINGS: dict[str, Lowering] = {
    **dict.fromkeys(("RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1"), _rectifier),
    "LEAKY_RELU": _leaky_relu,
    "PRELU": _prelu,
    "ABS": _abs,
    "RSQRT": _rsqrt,
    "HARD_SWISH": _hard_swish,
    "LOGISTIC": _logistic,
    "TANH": _tanh,
    "ELU": _elu,
    "GELU": _gelu,
    "EXP": _function(ops.Exp(), np.exp),
    "LOG": _function(ops.Log(), np.log),
    "SQRT": _sqrt,
    "SIN": _function(ops.Sin(), np.sin),
    "COS": _function(ops.Cos(), np.cos),
    "NEG": _function(ops.Negate(), np.negative),
    "SQUARE": _function(ops.Mul(), np.square),
    "SOFTMAX": _softmax,
    "LOG_SOFTMAX": _log_softmax,
}
