"""What onnxruntime's x86-64 kernels compute for the QLinear operators, float32 rounding by rounding.

Operands are taken to have the result's type, as those kernels require. An integer NPU has no such
roundings, so it leaves these layers to its host.
"""

import math

import numpy as np
from numpy.typing import ArrayLike

from npu_sim.fixedpoint.floats import Ties
from npu_sim.fixedpoint.rounding import Rounding
from npu_sim.formats.kit import channels_first, movement, rescaling
from npu_sim.formats.kit.expression import Expr
from npu_sim.formats.kit.qdq.views import TensorEncoding, with_quantization
from npu_sim.formats.kit.quantized_type import QuantizedType
from npu_sim.formats.kit.rescaling import unsigned_offset
from npu_sim.ir import DType, Quantization, ops
from npu_sim.ir.ops.float32_sum import Float32Sum
from npu_sim.ir.ops.windows import Window

_F32 = np.float32
_SUM_BITS = 52
# The logistic function's rational approximation on [-18, 18], in powers of x * x from the highest.
_NUMERATOR = (
    4.37031012579801e-11,
    1.15627324459942e-07,
    6.08574864600143e-05,
    8.51377133304701e-03,
    2.48287947061529e-01,
)
_DENOMINATOR = (
    6.10247389755681e-13,
    5.76102136993427e-09,
    6.29106785017040e-06,
    1.70198817374094e-03,
    1.16817656904453e-01,
    9.93151921023180e-01,
)


def add(left: Expr, right: Expr, output: TensorEncoding) -> Expr:
    """The kernel swaps its operands when the first is the one that is repeated along the innermost run."""
    extents = zip(*(((1,) * 8 + side.shape)[:-9:-1] for side in (left, right)), strict=True)
    if next((own for own, other in extents if max(own, other) > 1), 1) == 1:
        left, right = right, left
    (a_ratio, a_zp), (b_ratio, b_zp) = (
        (_F32(side.scale) / _F32(output.scale), _zero_point(side, output)) for side in (left, right)
    )
    fixed = _F32(output.zero_point) - _fma(a_ratio, a_zp, b_ratio * b_zp)
    # The last step is a fused multiply-add: an exact sum, kept here in fixed point, rounded once to float32.
    codes = np.arange(256.0) + output.dtype.range[0]
    terms = codes * float(a_ratio), _fma(codes, b_ratio, fixed).astype(np.float64)
    fraction_bits = _SUM_BITS - int(np.abs(terms).max()).bit_length()
    first, second = (
        movement.gather(
            side.constant(np.rint(np.ldexp(table, fraction_bits)), DType.INT64),
            rescaling.shifted(side, input_zp=-128),
            0,
        )
        for side, table in zip((left, right), terms, strict=True)
    )
    held = QuantizedType(DType.INT8, Quantization(1.0, -unsigned_offset(output.dtype)))
    total = rescaling.multiply(first + second, 1, fraction_bits, Rounding.FLOAT32_EVEN, held)
    return with_quantization(total, output.signed.quantization)


def mul(left: Expr, right: Expr, output: TensorEncoding) -> Expr:
    """The zero point is added before the rounding."""
    a_scale, b_scale = (_F32(side.scale) for side in (left, right))
    products = (rescaling.centred(left) * rescaling.centred(right)).cast(DType.FP32)
    steps = products * float(a_scale * b_scale / _F32(output.scale)) + output.zero_point
    return _rounded(steps, output, -unsigned_offset(output.dtype))


def logistic(values: np.ndarray) -> np.ndarray:
    x = np.clip(values.astype(_F32), -18, 18)
    numerator, denominator = (_horner(coefficients, x * x) for coefficients in (_NUMERATOR, _DENOMINATOR))
    return np.clip(numerator * x / denominator + _F32(0.5), 0, 1)


def softmax(codes: Expr, output: TensorEncoding) -> Expr:
    """Along the last axis. The exponentials are lifted as high as their float32 sum allows."""
    scale = codes.scale
    lift = max(float(np.log(np.finfo(_F32).max / _F32(codes.shape[-1]))) - 5, 0) / scale
    table = codes.constant(np.exp((np.arange(-255, 1) + lift) * scale), DType.FP32)
    positions = codes.cast(DType.INT32) - codes.reduce(ops.ReduceMax, [-1]).cast(DType.INT32) + 255
    powers = movement.gather(table, positions, 0)
    steps = powers * math.floor(_F32(1) / _F32(output.scale)) / powers.reduce(Float32Sum, [-1])
    return _rounded(steps, output, output.signed.zero_point)


def average_pool(real: Expr, window: Window, *, count_padding: bool, output: TensorEncoding) -> Expr:
    """Dequantised values are added in order, and the zero point is added before the rounding."""

    def summed(values: Expr) -> Expr:
        seen = channels_first.taps(values, window, 0)
        return seen.reduce(Float32Sum, [0]).reshape(*seen.shape[1:])

    counts = (
        math.prod(window.kernel) if count_padding else summed(real.constant(np.ones((1, 1, *real.shape[2:]))))
    )
    return _rounded(
        summed(real) / counts / output.scale + output.zero_point, output, -unsigned_offset(output.dtype)
    )


def _rounded(steps: Expr, output: TensorEncoding, addend: int) -> Expr:
    codes = rescaling.quantize(steps, QuantizedType(DType.INT8, Quantization(1.0, addend)), Ties.EVEN)
    return with_quantization(codes, output.signed.quantization)


def _zero_point(codes: Expr, output: TensorEncoding) -> np.float32:
    return _F32(codes.zero_point + unsigned_offset(output.dtype))


def _fma(a: ArrayLike, b: ArrayLike, c: ArrayLike) -> np.ndarray:
    """a * b + c with one rounding. The product of two float32 is exact in float64."""
    return (np.asarray(a, np.float64) * np.asarray(b, np.float64) + np.asarray(c, np.float64)).astype(_F32)


def _horner(coefficients: tuple[float, ...], x: np.ndarray) -> np.ndarray:
    total = np.zeros_like(x)
    for coefficient in coefficients:
        total = _fma(total, x, _F32(coefficient))
    return total
