"""Padding for sliding windows, and pooling with it."""

from collections.abc import Sequence
from dataclasses import replace

from npu_sim.formats.kit.expression import Expr
from npu_sim.ir import ops, require
from npu_sim.ir.ops import rules
from npu_sim.ir.ops.windows import Window


def same_padding(
    extents: Sequence[int],
    kernel: Sequence[int],
    stride: Sequence[int],
    dilation: Sequence[int],
    *,
    extra_first: bool = False,
) -> tuple[int, ...]:
    """Before and after for each axis, to give ceil(extent / stride) outputs.

    Of an odd total, the extra element goes after the data, or before it with `extra_first`.
    """
    rules.require_values("stride", stride, len(extents), least=1)
    padding: list[int] = []
    for extent, taps, step, gap in zip(extents, kernel, stride, dilation, strict=True):
        total = max((extent - 1) // step * step + (taps - 1) * gap + 1 - extent, 0)
        before = (total + extra_first) // 2
        padding += [before, total - before]
    return tuple(padding)


def fit_windows(
    data: Expr,
    kernel: Sequence[int],
    stride: Sequence[int],
    dilation: Sequence[int],
    pad: Sequence[int],
) -> tuple[Expr, tuple[int, ...]]:
    """Drop what lies beyond the last window, padding first: TOSA wants the stride to divide exactly."""
    rules.require_rank(data.type, len(kernel) + 2)
    rules.require_values("stride", stride, len(kernel), least=1)
    rules.require_values("dilation", dilation, len(kernel), least=1)
    rules.require_values("pad", pad, 2 * len(kernel), least=0)
    padding, shape = [int(amount) for amount in pad], list(data.shape)
    for axis, reach in enumerate(Window(tuple(kernel), tuple(stride), tuple(dilation), ()).reach):
        padded = shape[1 + axis] + padding[2 * axis] + padding[2 * axis + 1]
        require(padded >= reach, f"the kernel spans {reach}, more than the padded input's {padded}")
        after = padding[2 * axis + 1] - (padded - reach) % stride[axis]
        padding[2 * axis + 1] = max(after, 0)
        shape[1 + axis] += min(after, 0)
    return data.crop([0] * len(shape), shape), tuple(padding)


def pool(operator: ops.Pool, data: Expr) -> Expr:
    """Pool with any padding and stride. The result keeps the input's quantization."""
    data, pad = fit_windows(data, operator.kernel, operator.stride, (1, 1), operator.pad)
    return data.emit(replace(operator, pad=pad), quantization=data.quantization)
