"""What onnxruntime's x86-64 kernels compute for the QLinear operators, float32 rounding by rounding.

A sum or product of two 8-bit codes has only 65,536 results, so it is worked out here and looked up when
the model runs. The operands are taken to have the result's type, as those kernels require.
"""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from npu_sim import ops
from npu_sim.fixedpoint.floats import Ties
from npu_sim.formats.onnx.codes import Encoding, described, offset_of
from npu_sim.ir import DType, Quantization
from npu_sim.lowering import channels_first, movement, rescaling
from npu_sim.lowering.expression import Expr
from npu_sim.lowering.weighted import zero_point
from npu_sim.ops.float32_sum import Float32Sum
from npu_sim.ops.windows import Window

_F32 = np.float32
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


def add(left: Expr, right: Expr, output: Encoding) -> Expr:
    """The kernel swaps its operands when the first is the one that is repeated along the innermost run."""
    extents = zip(*(((1,) * 8 + side.shape)[:-9:-1] for side in (left, right)), strict=True)
    if next((own for own, other in extents if max(own, other) > 1), 1) == 1:
        left, right = right, left
    (a_ratio, a_zp), (b_ratio, b_zp) = (
        (_F32(rescaling.scale_of(side.tensor)) / _F32(output.scale), _zero_point(side, output))
        for side in (left, right)
    )
    fixed = _F32(output.zero_point) - _fma(a_ratio, a_zp, b_ratio * b_zp)
    return _looked_up(left, right, output, lambda a, b: _fma(a, a_ratio, _fma(b, b_ratio, fixed)))


def mul(left: Expr, right: Expr, output: Encoding) -> Expr:
    ratio = (
        _F32(rescaling.scale_of(left.tensor)) * _F32(rescaling.scale_of(right.tensor)) / _F32(output.scale)
    )
    a_zp, b_zp = _zero_point(left, output), _zero_point(right, output)
    return _looked_up(
        left, right, output, lambda a, b: (a - a_zp) * (b - b_zp) * ratio + _F32(output.zero_point)
    )


def logistic(values: np.ndarray) -> np.ndarray:
    x = np.clip(values.astype(_F32), -18, 18)
    numerator, denominator = (_horner(coefficients, x * x) for coefficients in (_NUMERATOR, _DENOMINATOR))
    return np.clip(numerator * x / denominator + _F32(0.5), 0, 1)


def softmax(codes: Expr, output: Encoding) -> Expr:
    """Along the last axis. The exponentials are lifted as high as their float32 sum allows."""
    scale = rescaling.scale_of(codes.tensor)
    lift = max(float(np.log(np.finfo(_F32).max / _F32(codes.shape[-1]))) - 5, 0) / scale
    table = codes.constant(np.exp((np.arange(-255, 1) + lift) * scale), DType.FP32)
    positions = codes.cast(DType.INT32) - codes.reduce(ops.ReduceMax, [-1]).cast(DType.INT32) + 255
    powers = table.then(movement.gather, positions, 0)
    steps = powers * math.floor(_F32(1) / _F32(output.scale)) / powers.reduce(Float32Sum, [-1])
    return _rounded(steps, output, output.held.zero_point)


def average_pool(real: Expr, window: Window, *, count_padding: bool, output: Encoding) -> Expr:
    """Dequantised values are added in order, and the zero point is added before the rounding."""

    def summed(values: Expr) -> Expr:
        seen = channels_first.taps(values, window, 0)
        return seen.reduce(Float32Sum, [0]).reshape(*seen.shape[1:])

    counts = (
        math.prod(window.kernel) if count_padding else summed(real.constant(np.ones((1, 1, *real.shape[2:]))))
    )
    return _rounded(
        summed(real) / counts / output.scale + output.zero_point, output, -offset_of(output.dtype)
    )


def _rounded(steps: Expr, output: Encoding, addend: int) -> Expr:
    codes = steps.then(rescaling.quantize, rescaling.Codes(DType.INT8, Quantization(1.0, addend)), Ties.EVEN)
    return described(codes, output.held.quantization)


def _zero_point(codes: Expr, output: Encoding) -> np.float32:
    return _F32(zero_point(codes.tensor) + offset_of(output.dtype))


def _fma(a: ArrayLike, b: ArrayLike, c: ArrayLike) -> np.ndarray:
    """a * b + c with one rounding. The product of two float32 is exact in float64."""
    return (np.asarray(a, np.float64) * np.asarray(b, np.float64) + np.asarray(c, np.float64)).astype(_F32)


def _horner(coefficients: tuple[float, ...], x: np.ndarray) -> np.ndarray:
    total = np.zeros_like(x)
    for coefficient in coefficients:
        total = _fma(total, x, _F32(coefficient))
    return total


def _looked_up(
    left: Expr, right: Expr, output: Encoding, function: Callable[[np.ndarray, np.ndarray], np.ndarray]
) -> Expr:
    """`function` takes the file's codes as float32, and gives the result's before rounding."""
    low, high = output.dtype.range
    codes = np.arange(low, high + 1, dtype=_F32)
    entries = np.clip(np.rint(function(codes[:, None], codes)), low, high) - offset_of(output.dtype)
    rows, columns = (
        side.then(rescaling.multiply, 1 << 30, shift, input_zp=-128)
        for side, shift in ((left, 22), (right, 30))
    )
    found = left.constant(entries.ravel()).then(movement.gather, rows + columns, 0)
    return described(found, output.held.quantization)
