"""Random uses of each integer operator family, compared bit for bit with Arm's reference model."""

import numpy as np
import pytest

from npu_sim.fixedpoint.rounding import Rounding
from npu_sim.ir import DType, ops
from tests.formats.tosa.support import assert_matches_reference, random_values, single

NARROW = [DType.INT8, DType.INT16]
INTEGERS = [*NARROW, DType.INT32]


def ints(rng, low, high, count):
    return tuple(rng.integers(low, high, count, endpoint=True).tolist())


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def operand(rng, shape, dtype):
    return random_values(rng, shape, dtype), dtype


def zero_point(rng, dtype):
    return int(random_values(rng, (), dtype)) if dtype is DType.INT8 else 0


def sliding(rng, reach, stride, largest_pad):
    """Input extents, and padding with which the last window ends exactly at the edge."""
    while True:
        extents = ints(rng, 1, 7, len(reach))
        pad = tuple(int(rng.integers(limit + 1)) for limit in largest_pad for _ in "ab")
        spare = np.add(extents, np.add(pad[::2], pad[1::2])) - reach
        if (spare >= 0).all() and not (spare % stride).any():
            return extents, pad


def weighted(rng, data_shape, weight_shape, channels):
    data, weights = pick(rng, [(DType.INT8, DType.INT8), (DType.INT8, DType.INT4), (DType.INT16, DType.INT8)])
    bias = (
        rng.integers(-9999, 9999, pick(rng, [1, channels])),
        DType.INT48 if data is DType.INT16 else DType.INT32,
    )
    zero_points = {"input_zp": zero_point(rng, data), "weight_zp": zero_point(rng, weights)}
    return zero_points, [operand(rng, data_shape, data), operand(rng, weight_shape, weights), bias]


def convolution(rng):
    kind = pick(rng, [ops.Conv2d, ops.Conv3d, ops.DepthwiseConv2d])
    kernel, stride, dilation = (ints(rng, 1, 3, kind.rank - 2) for _ in range(3))
    extents, pad = sliding(rng, np.subtract(kernel, 1) * dilation + 1, stride, [9] * len(kernel))
    shape, channels = ((*kernel, 3, 2), 6) if kind is ops.DepthwiseConv2d else ((4, *kernel, 3), 4)
    zero_points, operands = weighted(rng, (2, *extents, 3), shape, channels)
    return kind(pad=pad, stride=stride, dilation=dilation, **zero_points), *operands


def transpose_convolution(rng):
    zero_points, operands = weighted(rng, (2, 4, 5, 3), (2, 3, 3, 3), 2)
    return ops.TransposeConv2d(
        out_pad=ints(rng, -2, 3, 4), stride=ints(rng, 1, 4, 2), **zero_points
    ), *operands


def matmul(rng):
    dtype, (n, h, c, w) = pick(rng, NARROW), ints(rng, 1, 9, 4)
    operator = ops.MatMul(a_zp=zero_point(rng, dtype), b_zp=zero_point(rng, dtype))
    return operator, operand(rng, (n, h, c), dtype), operand(rng, (n, c, w), dtype)


def pool(rng):
    dtype, kernel, stride = pick(rng, NARROW), ints(rng, 1, 5, 2), ints(rng, 1, 3, 2)
    extents, pad = sliding(rng, kernel, stride, np.subtract(kernel, 1))
    window = {"kernel": kernel, "stride": stride, "pad": pad}
    average = ops.AvgPool2d(input_zp=zero_point(rng, dtype), output_zp=zero_point(rng, dtype), **window)
    return pick(rng, [average, ops.MaxPool2d(**window)]), operand(rng, (2, *extents, 8), dtype)


def resize(rng):
    scale, offset = ints(rng, 3, 8, 4), ints(rng, -3, 2, 2)
    border = tuple(-((4 * scale[2 * axis] - offset[axis]) % scale[2 * axis + 1]) for axis in range(2))
    operator = ops.Resize(scale=scale, offset=offset, border=border, bilinear=pick(rng, [False, True]))
    return operator, operand(rng, (1, 5, 5, 2), pick(rng, NARROW))


def rescale(rng):
    source, result = pick(rng, INTEGERS), pick(rng, INTEGERS)
    operator = ops.Rescale(
        dtype=result,
        multiplier=(1 << 30, *ints(rng, 0, (1 << 31) - 1, 3)),
        shift=ints(rng, max(source.bits + 1, 29), 40, 4),
        input_zp=zero_point(rng, source),
        output_zp=zero_point(rng, result),
        rounding=pick(rng, [Rounding.SINGLE, Rounding.DOUBLE]),
    )
    return operator, operand(rng, (99, 4), source)


def table(rng):
    dtype = pick(rng, NARROW)
    entries = ints(rng, -128, 127, 256) if dtype is DType.INT8 else ints(rng, -16384, 16383, 513)
    return ops.Table(entries), operand(rng, (999,), dtype)


def shift(rng):
    dtype = pick(rng, INTEGERS)
    logical = [ops.LogicalLeftShift(), ops.LogicalRightShift()]
    operator = pick(rng, [*logical, ops.ArithmeticRightShift(False), ops.ArithmeticRightShift(True)])
    return operator, operand(rng, (40, 1), dtype), (np.arange(dtype.bits)[None], dtype)


def product(rng):
    dtype = pick(rng, INTEGERS)
    operator = ops.Mul(pick(rng, [0, 32, 45, 62]) if dtype is DType.INT32 else 0)
    return operator, operand(rng, (9, 1, 4), dtype), operand(rng, (1, 9, 4), dtype)


def reduction(rng):
    kind = pick(rng, [ops.ArgMax, ops.ReduceMax, ops.ReduceMin])
    return kind(int(rng.integers(3))), operand(rng, ints(rng, 1, 9, 3), pick(rng, NARROW))


FAMILIES = [
    convolution,
    transpose_convolution,
    matmul,
    pool,
    resize,
    rescale,
    table,
    shift,
    product,
    reduction,
]


@pytest.mark.parametrize("make", FAMILIES)
@pytest.mark.parametrize("seeds", [range(12), pytest.param(range(12, 200), marks=pytest.mark.long)])
def test_same_bits(make, seeds):
    for seed in seeds:
        assert_matches_reference(*single(*make(np.random.default_rng(seed))))
