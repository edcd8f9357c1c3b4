"""Restates an NPU operation in the graph's operators, with the same bits wherever they report no hazard."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from npu_sim.errors import UnpredictableError
from npu_sim.ethosu.arithmetic import PAD_VALUE, Combine, PassSums, PoolStage, Preloaded
from npu_sim.ethosu.lifting.steps import look_up, lower_step
from npu_sim.ethosu.lifting.terms import Term, TermBuilder, fits, require_liftable
from npu_sim.ethosu.tables import Lookup
from npu_sim.ir import Context, DType, EngineKind, Primitive, Shape, TensorType, ops
from npu_sim.ir.fused import FusedOperation, Pipeline
from npu_sim.ir.ops.conversion import is_per_channel


def lower(
    builder: TermBuilder,
    operation: FusedOperation,
    operands: Sequence[Term],
    result: TensorType,
    partial_sums: Term | None = None,
) -> Term:
    """The result may still have to be broadcast. It is the operand itself if the operation only copies."""
    operator, dtype = operation.core.operator, operation.core.dtype
    if isinstance(operator, ops.Gather | ops.Scatter):
        return builder.apply(operator, operands, result)
    if not partial_sums and (tabulated := _tabulated(builder, operation, operands, result.dtype)):
        return tabulated
    inputs = [_through(steps, each) for steps, each in zip(operation.before, operands, strict=True)]
    if isinstance(operator, ops.Accumulating):
        value = _accumulate(builder, operation, inputs, result.shape, partial_sums)
    elif isinstance(operator, ops.Resize):
        value = _resize(operator, inputs[0], result.shape)
    else:
        value = lower_step(operator, dtype, *inputs)
    if any(is_per_channel(step.operator) for step in operation.after):
        value = value.broadcast(result.shape)
    return _through(operation.after, value).wrapped(result.dtype)


def is_pointwise(operator: Primitive) -> bool:
    """Whether each result depends only on the operands' elements at its own position."""
    if isinstance(operator, PoolStage):
        is_single = (operator.kernel, operator.stride) == ((1, 1), (1, 1)) and not any(operator.pad)
        return is_single and operator.mode != "REDUCE_SUM"
    return operator.work.engine is EngineKind.VECTOR


def _through(steps: Pipeline, value: Term) -> Term:
    for step in steps:
        value = lower_step(step.operator, step.dtype, value)
    return value


def _tabulated(
    builder: TermBuilder, operation: FusedOperation, operands: Sequence[Term], dtype: DType
) -> Term | None:
    """A function of one tensor of bytes, as a table that the hardware's own stages have filled."""
    varying = [each for each in operands if not (each.tensor.is_constant and each.tensor.type.size == 1)]
    if not (is_pointwise(operation.core.operator) and len(varying) == 1 and varying[0].dtype.bits == 8):
        return None
    if (
        operation.keeps_sums
        or dtype.bits > 32
        or any(is_per_channel(step.operator) for step in operation.after)
    ):
        return None
    (index,), context = varying, Context(builder.datapath)
    lowest = index.dtype.range[0]
    codes = np.arange(lowest, lowest + 256, dtype=index.dtype.numpy).reshape(1, 1, 1, -1)
    arrays = [codes if each is index else np.asarray(each.tensor.data) for each in operands]
    try:
        entries = operation.execute(context, arrays, codes.shape).astype(dtype.numpy)
    except UnpredictableError:
        return None
    if context.hazards:
        return None
    if dtype is index.dtype and np.array_equal(entries, codes):
        return index
    return look_up(Lookup(dtype, lowest, dtype.pack(entries)), index)


def _resize(resize: ops.Resize, value: Term, shape: Shape) -> Term:
    if not resize.bilinear:
        return value.chosen_by(resize, shape)
    bounds = [bound * resize.scale[0] * resize.scale[2] for bound in value.bounds]
    return value.builder.apply(resize, [value.widened()], TensorType(shape, DType.INT64), bounds)


def _accumulate(
    builder: TermBuilder,
    operation: FusedOperation,
    inputs: Sequence[Term],
    shape: Shape,
    partial_sums: Term | None,
) -> Term:
    operator, dtype, start, merge = operation.core.operator, operation.core.dtype, None, "ADD"
    if isinstance(operator, Preloaded):
        start, merge, operator, inputs = _preloaded(inputs[0]), operator.merge, operator.operator, inputs[1:]
    addends, is_sum = list(inputs), True
    if isinstance(operator, ops.Convolution):
        data, weights, *addends = inputs
        if not (start or partial_sums or operation.keeps_sums):
            return _convolve(operator, data, weights, shape, dtype, *addends)
        total = _convolve(operator, data, weights, shape)
    elif isinstance(operator, PoolStage):
        data, *addends = inputs
        total, is_sum = _pool(operator, data, shape), operator.mode.endswith("SUM")
    else:
        require_liftable(isinstance(operator, PassSums), f"{operator.name} has no lowering")
        total = builder.constant(np.zeros((1, 1, 1, 1)), DType.INT32)
    if start:
        total = lower_step(Combine(merge), DType.INT64, total, start)
    if partial_sums:
        total += partial_sums
    if operation.keeps_sums:
        return total
    for addend in addends:
        total += addend.reshaped((1, 1, 1, addend.tensor.type.size))
    return _in_accumulator(total, dtype) if is_sum else total


def _preloaded(value: Term) -> Term:
    """The accumulators take the low 48 bits."""
    sign = 1 << 47
    if fits(DType.INT48, *value.bounds):
        return value
    return (value & (2 * sign - 1)).bitwise(ops.BitwiseXor(), value.like(sign)).clamped(
        0, 2 * sign - 1
    ) - sign


def _in_accumulator(total: Term, dtype: DType) -> Term:
    """A sum that overflows gives a hazard: with the accumulator's top bit at bit 47, a cast to int48 does."""
    bits = min(dtype.bits, total.builder.datapath.accumulator_bits)
    if -(1 << (bits - 1)) <= total.low and total.high < 1 << (bits - 1):
        return total
    spare = max(DType.INT48.bits - bits, 0)
    return (total << spare).wrapped(DType.INT48) >> spare


def _convolve(
    conv: ops.Convolution,
    data: Term,
    weights: Term,
    shape: Shape,
    dtype: DType | None = None,
    bias: Term | None = None,
) -> Term:
    """Without `dtype` the sums have a type that holds them."""
    builder, bias = data.builder, bias or data.like(0)
    channels = conv.channels(weights.shape)[1]
    products = weights.tensor.type.size // channels
    reach = products * (data - conv.input_zp).magnitude * (weights - conv.weight_zp).magnitude
    bounds = min(bias.low, 0) - reach, max(bias.high, 0) + reach
    exact = DType.INT32 if data.dtype.bits == 8 and fits(DType.INT32, *bounds) else DType.INT48
    if weights.tensor.is_constant:
        if fits(DType.INT8, *weights.bounds):
            weights = weights.wrapped(DType.INT8)
        is_narrow = (dtype or exact) is DType.INT32 and fits(DType.INT32, *bias.bounds)
        bias = bias.reshaped((bias.tensor.type.size,)).wrapped(DType.INT32 if is_narrow else DType.INT64)
        return builder.apply(conv, [data, weights, bias], TensorType(shape, dtype or exact), bounds)
    require_liftable(not any(conv.pad), "a product of two feature maps is padded")
    if conv.stride != (1, 1):
        data = data.at(data.numbers[:, :: conv.stride[0], :: conv.stride[1]])
    rows = data.reshaped((1, math.prod(shape[:-1]), products))
    columns = weights.reshaped((1, channels, products)).chosen_by(
        ops.Transpose((0, 2, 1)), (1, products, channels)
    )
    matmul, result = ops.MatMul(a_zp=conv.input_zp, b_zp=conv.weight_zp), (*rows.shape[:2], channels)
    total = builder.apply(matmul, [rows, columns], TensorType(result, exact), (-reach, reach)).reshaped(shape)
    total += bias.reshaped((1, 1, 1, bias.tensor.type.size))
    return _in_accumulator(total, dtype) if dtype else total


def _pool(pool: PoolStage, data: Term, shape: Shape) -> Term:
    value, mode = data - pool.input_zp, pool.mode
    if mode.startswith("ARGMAX"):
        return _position_of_maximum(pool, value, shape) << 16
    if is_pointwise(pool):
        return value
    if mode.endswith("SUM"):
        return _sum(pool, data, shape)
    if mode == "AVERAGE":
        return _average(pool, data, shape)
    if mode == "MAX":
        return _maximum(pool, value, shape, -PAD_VALUE)
    return ~_maximum(pool, ~value, shape, ~PAD_VALUE)


def _maximum(pool: PoolStage, value: Term, shape: Shape, of_nothing: int) -> Term:
    """`of_nothing` is the result of a window that sees only padding."""
    counts = _counts(pool, value, shape)
    if counts.low:
        return value.chosen_by(ops.MaxPool2d(kernel=pool.kernel, stride=pool.stride, pad=pool.pad), shape)
    unpadded = ops.MaxPool2d(kernel=pool.kernel, stride=pool.stride)
    return (counts - 1).by_sign(_padded(pool, value, value.low).chosen_by(unpadded, shape), of_nothing)


def _average(pool: PoolStage, data: Term, shape: Shape) -> Term:
    """TOSA's reciprocal is too large by at most 2**-30 of itself: in a small sum, that only decides ties."""
    counts, zero_point = _counts(pool, data, shape), pool.input_zp
    if counts.low and math.prod(pool.kernel) * (data - zero_point).magnitude < 1 << 28:
        average = ops.AvgPool2d(
            kernel=pool.kernel, stride=pool.stride, pad=pool.pad, input_zp=zero_point, output_zp=zero_point
        )
        return data.chosen_by(average, shape) - zero_point
    total = _sum(pool, data, shape)
    nudged = total + total.by_sign(counts >> 1, -(counts >> 1))
    return nudged.combined(ops.IntDiv(), [counts.clamped(1, counts.high + 1)], (0, *nudged.bounds))


def _position_of_maximum(pool: PoolStage, value: Term, shape: Shape) -> Term:
    across = 4 if pool.mode == "ARGMAX_X" else 5
    windows, extent = _windows(pool, _padded(pool, value, value.low - 1)), pool.kernel[5 - across]
    if windows.shape[across] > 1:
        reduced = (*windows.shape[:across], 1, *windows.shape[across + 1 :])
        windows = windows.chosen_by(ops.ReduceMax(across), reduced)
    lines, result = windows.reshaped((math.prod(shape), extent)), TensorType((math.prod(shape),), DType.INT32)
    return value.builder.apply(ops.ArgMax(1), [lines], result, (0, extent - 1)).reshaped(shape)


def _sum(pool: PoolStage, data: Term, shape: Shape) -> Term:
    """Narrow values are convolved with ones, which is the fastest way that the kernels have to add them."""
    depth, over_channels = data.shape[3], pool.mode == "REDUCE_SUM"
    if data.dtype.bits <= 16:
        kind = ops.Conv2d if over_channels else ops.DepthwiseConv2d
        ones = np.ones((1, *pool.kernel, depth) if over_channels else (*pool.kernel, depth, 1))
        conv = kind(pad=pool.pad, stride=pool.stride, input_zp=pool.input_zp)
        return _convolve(conv, data, data.builder.constant(ones, DType.INT8), shape)
    value = (data - pool.input_zp).widened()
    value = _padded(pool, _sum_of_last_axis(value) if over_channels else value, 0)
    if (pool.kernel, pool.stride) == ((1, 1), (1, 1)):
        return value
    return _sum_of_last_axis(_windows(pool, value).reshaped((*shape, math.prod(pool.kernel)))).reshaped(shape)


def _padded(pool: PoolStage, value: Term, fill: int) -> Term:
    if not any(pool.pad):
        return value
    held = value.widened(fill)
    edges = (0, 0), pool.pad[:2], pool.pad[2:], (0, 0)
    choice = np.pad(held.numbers, edges, constant_values=held.tensor.type.size)
    return value.builder.rearranged([held, held.like(fill).wrapped(held.dtype)], choice)


def _sum_of_last_axis(value: Term) -> Term:
    *outer, count = value.shape
    bounds = [count * bound for bound in value.bounds]
    result = TensorType((*outer, 1), DType.INT32 if fits(DType.INT32, *bounds) else DType.INT64)
    return value.builder.apply(ops.ReduceSum(len(outer)), [value], result, bounds)


def _windows(pool: PoolStage, value: Term) -> Term:
    """[1, height, width, channels, kernel height, kernel width], of a value that needs no more padding."""
    return value.at(dataclasses.replace(pool, pad=(0, 0, 0, 0)).windows(value.numbers, 0))


def _counts(pool: PoolStage, data: Term, shape: Shape) -> Term:
    """How many real elements each window covers."""
    counting = dataclasses.replace(pool, mode="SUM", input_zp=0)
    counts = counting.accumulate([np.ones((*data.shape[:3], 1), np.int64)], TensorType(shape, DType.INT64))
    return data.builder.constant(counts, DType.INT32)
