"""Random single TOSA operators, of which many have no TFLite form. Each comes with its operands."""

import numpy as np

from npu_sim.fixedpoint.rounding import Rounding
from npu_sim.ir import DType, ops
from tests.ir.ops.test_against_reference import FAMILIES, INTEGERS, NARROW, ints, operand, pick, zero_point

MOVABLE = [*INTEGERS, DType.BOOL]


def shape_of(rng, least_rank=1):
    return ints(rng, 1, 6, int(rng.integers(least_rank, 6)))


def broadcast(rng, shape):
    return tuple(1 if rng.random() < 0.3 else extent for extent in shape)


def gather(rng):
    n, k, w, c = pick(rng, [1, 1, 3]), *ints(rng, 1, 6, 2), pick(rng, [1, 5, 32])
    return (
        ops.Gather(),
        operand(rng, (n, k, c), pick(rng, INTEGERS)),
        (rng.integers(0, k, (n, w)), DType.INT32),
    )


def scatter(rng):
    n, w, c, dtype = pick(rng, [1, 1, 3]), *ints(rng, 1, 4, 1), pick(rng, [1, 5, 32]), pick(rng, INTEGERS)
    indices = np.stack([rng.permutation(6)[:w] for _ in range(n)]), DType.INT32
    return ops.Scatter(), operand(rng, (n, 6, c), dtype), indices, operand(rng, (n, w, c), dtype)


def arithmetic(rng):
    kind = pick(rng, [ops.Add, ops.Sub, ops.Maximum, ops.Minimum, ops.IntDiv])
    shape = shape_of(rng)
    first, second = (rng.integers(-(1 << 30), 1 << 30, each) for each in (shape, broadcast(rng, shape)))
    return kind(), (first, DType.INT32), ((second >> rng.integers(0, 30, second.shape)) | 1, DType.INT32)


def comparison(rng):
    kind, shape = pick(rng, [ops.Equal, ops.Greater, ops.GreaterEqual]), shape_of(rng)
    return kind(), *(
        (rng.integers(-2, 2, each) << pick(rng, [0, 30]), DType.INT32)
        for each in (shape, broadcast(rng, shape))
    )


def bitwise(rng):
    kind, dtype, shape = (
        pick(rng, [ops.BitwiseAnd, ops.BitwiseOr, ops.BitwiseXor]),
        pick(rng, INTEGERS),
        shape_of(rng),
    )
    return kind(), operand(rng, broadcast(rng, shape), dtype), operand(rng, shape, dtype)


def logical(rng):
    kind, shape = pick(rng, [ops.LogicalAnd, ops.LogicalOr, ops.LogicalXor, ops.LogicalNot]), shape_of(rng)
    return kind(), *(operand(rng, shape, DType.BOOL) for _ in range(1 if kind is ops.LogicalNot else 2))


def select(rng):
    dtype, shape = pick(rng, MOVABLE), shape_of(rng)
    return (
        ops.Select(),
        operand(rng, broadcast(rng, shape), DType.BOOL),
        operand(rng, shape, dtype),
        operand(rng, broadcast(rng, shape), dtype),
    )


def unary(rng):
    dtype, narrow = pick(rng, INTEGERS), pick(rng, NARROW)
    operator, dtype = pick(
        rng,
        [
            (ops.Abs(), DType.INT32),
            (ops.Clz(), DType.INT32),
            (ops.BitwiseNot(), dtype),
            (ops.Negate(zero_point(rng, dtype), zero_point(rng, dtype)), dtype),
            (ops.Clamp(-50, 90), narrow),
        ],
    )
    values, _ = operand(rng, shape_of(rng), dtype)
    return operator, (
        np.maximum(values, -(1 << 31) + 1, dtype=np.int64) >> rng.integers(0, dtype.bits, values.shape),
        dtype,
    )


def cast(rng):
    source = pick(rng, MOVABLE)
    return ops.Cast(pick(rng, [each for each in MOVABLE if each is not source])), operand(
        rng, shape_of(rng), source
    )


def any_rescale(rng):
    source, result = pick(rng, [*INTEGERS, DType.INT48]), pick(rng, INTEGERS)
    count, scale32 = pick(rng, [1, 5]), source is not DType.INT48 and pick(rng, [False, True])
    bits = 31 if scale32 else 15
    least = max(source.bits + bits - 31 + pick(rng, [1, 1, 14]), bits - 3, source.bits + 1 if scale32 else 0)
    operator = ops.Rescale(
        dtype=result,
        multiplier=ints(rng, 1 << (bits - 1), (1 << bits) - 1, count),
        shift=ints(rng, least, least + 8, count),
        input_zp=zero_point(rng, source),
        output_zp=zero_point(rng, result),
        rounding=pick(rng, [Rounding.SINGLE, Rounding.DOUBLE]) if scale32 else Rounding.SINGLE,
        scale32=scale32,
    )
    values, _ = operand(rng, (2, 9, 5), source)
    return operator, (values >> rng.integers(0, source.bits, values.shape), source)


def any_reduction(rng):
    kind, dtype = pick(
        rng,
        [
            (ops.ReduceSum, DType.INT32),
            (ops.ReduceAll, DType.BOOL),
            (ops.ReduceAny, DType.BOOL),
            (ops.ReduceMax, DType.INT32),
            (ops.ReduceMin, DType.INT32),
        ],
    )
    values, _ = operand(rng, shape_of(rng), dtype)
    return kind(int(rng.integers(values.ndim))), (values >> 3 if kind is ops.ReduceSum else values, dtype)


def movement(rng):
    dtype, shape = pick(rng, MOVABLE), shape_of(rng)
    rank, start = len(shape), tuple(int(rng.integers(extent)) for extent in shape)
    operator = pick(
        rng,
        [
            ops.Pad(ints(rng, 0, 2, 2 * rank), 1),
            ops.Slice(start, tuple(extent - at for extent, at in zip(shape, start, strict=True))),
            ops.Tile(ints(rng, 1, 3, rank)),
            ops.Transpose(tuple(rng.permutation(rank).tolist())),
            ops.Reverse(int(rng.integers(rank))),
            ops.Concat(int(rng.integers(rank))),
        ],
    )
    return operator, *(operand(rng, shape, dtype) for _ in range(1 + isinstance(operator, ops.Concat)))


OPERATORS = [
    gather,
    scatter,
    arithmetic,
    comparison,
    bitwise,
    logical,
    select,
    unary,
    cast,
    any_rescale,
    any_reduction,
    movement,
    *FAMILIES,
]
