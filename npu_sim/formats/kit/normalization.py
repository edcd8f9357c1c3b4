"""Float normalisations. Statistics are taken in fp32, since squares soon overflow fp16."""

from collections.abc import Sequence

from npu_sim.formats.kit.expression import Expr
from npu_sim.ir import DType, ops


def per_channel(values: Expr, x: Expr) -> Expr:
    """One value for each channel, shaped to broadcast against [N, C, ...]."""
    return values.reshape(-1, *[1] * (x.rank - 2))


def scaled(x: Expr, gain: Expr | None, bias: Expr | None) -> Expr:
    x = x * gain.cast(x.dtype) if gain else x
    return x + bias.cast(x.dtype) if bias else x


def standardize(x: Expr, axes: Sequence[int], epsilon: float) -> Expr:
    """Zero mean and unit variance over `axes`: the core of layer, instance and group normalisation."""
    wide = x.cast(DType.FP32)
    return rms_normalize(wide - wide.mean(axes), axes, epsilon).cast(x.dtype)


def rms_normalize(x: Expr, axes: Sequence[int], epsilon: float) -> Expr:
    wide = x.cast(DType.FP32)
    return (wide * ((wide * wide).mean(axes) + epsilon).map(ops.Rsqrt())).cast(x.dtype)


def batch_norm_terms(
    x: Expr, gain: Expr, bias: Expr, mean: Expr, variance: Expr, epsilon: float
) -> tuple[Expr, Expr]:
    """Batch normalisation over axis 1, as the gain and the bias for `scaled`."""
    gain, bias, mean, variance = (values.cast(DType.FP32) for values in (gain, bias, mean, variance))
    factor = gain * (variance + epsilon).map(ops.Rsqrt())
    return per_channel(factor, x), per_channel(bias - mean * factor, x)


def local_response_norm(x: Expr, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> Expr:
    """x / (k + alpha * the mean square of `size` neighbouring channels) ** beta."""
    wide = x.cast(DType.FP32)
    squares = (
        (wide * wide).pad(1, (size - 1) // 2, size // 2).reshape(x.shape[0], x.shape[1] + size - 1, 1, -1)
    )
    means = squares.emit(ops.AvgPool2d(kernel=(size, 1))).reshape(*x.shape)
    return (wide * (means * alpha + k).map(ops.Pow(), -beta)).cast(x.dtype)
