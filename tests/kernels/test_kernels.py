"""Every instruction set gives the plain operators' bits and hazards, on random layers and extreme values."""

import math

import numpy as np
import pytest

from npu_sim.fixedpoint.accumulator import Overflow
from npu_sim.fixedpoint.datapath import Datapath
from npu_sim.fixedpoint.floats import Ties
from npu_sim.fixedpoint.rounding import Rounding
from npu_sim.ir import Context, DType, GraphBuilder, ops
from npu_sim.kernels import pointwise
from npu_sim.kernels.batch.runner import BatchRunner
from npu_sim.kernels.builder import require_supported
from npu_sim.kernels.calls import BilinearCall
from npu_sim.kernels.routine import Routine
from tests.kernels.cases import Case, agree, check_layers, every_instruction_set

ROUNDINGS = tuple(rule for rule in Rounding if rule is not Rounding.HALF_EVEN)
CHANNELS = (1, 2, 3, 4, 7, 8, 15, 16, 17, 24, 32, 48, 63, 64, 65, 96, 130)


def window(case, axes, dilates=True):
    """Kernel, input extents and attributes that satisfy TOSA's rule."""
    kernel, extents, attributes = [], [], {"pad": (), "stride": (), "dilation": ()}
    for _ in range(axes):
        taps, stride, gap = case.pick(1, 1, 2, 3, 3, 5), case.pick(1, 1, 2, 3), case.pick(1, 1, 1 + dilates)
        padded = (case.number(1, 8 if axes == 2 else 3) - 1) * stride + (taps - 1) * gap + 1
        before = case.number(0, min(taps, padded) - 1)
        after = case.number(0, min(taps, padded - before) - 1)
        kernel.append(taps)
        extents.append(padded - before - after)
        for name, more in (("pad", (before, after)), ("stride", (stride,)), ("dilation", (gap,))):
            attributes[name] += more
    return kernel, extents, attributes


def weighted(case, kind):
    dtype, depth, made = case.pick(*[DType.INT8] * 4, DType.INT16), case.pick(*CHANNELS), case.pick(*CHANNELS)
    kernel, extents, attributes = window(case, kind.rank - 2)
    shape = (made, *kernel, depth)
    if kind is ops.DepthwiseConv2d:
        shape = (*kernel, depth, case.pick(1, 1, 1, 3))
        made = depth * shape[-1]
    elif kind is ops.TransposeConv2d:
        crop = [case.number(-((taps - 1) // 2), 2) for taps in kernel for _ in "ba"]
        attributes, extents = {"stride": attributes["stride"], "out_pad": tuple(crop)}, np.minimum(extents, 5)
    weight_type = case.pick(DType.INT8, DType.INT8, DType.INT4) if dtype is DType.INT8 else DType.INT8
    zero_points = {
        "input_zp": case.zero_point(dtype),
        "weight_zp": case.pick(0, 0, case.zero_point(weight_type)),
    }
    sum_type, bias_shape = DType.INT32 if dtype is DType.INT8 else DType.INT48, (case.pick(made, made, 1),)
    bias = case.values(bias_shape, case.pick(*[DType.INT16] * 5, sum_type))
    operands = case.input((case.pick(1, 1, 2), *extents, depth), dtype), case.constant(shape, weight_type)
    sums = case.add(kind(**attributes, **zero_points), *operands, case.builder.constant(bias, sum_type))
    return output_stage(case, sums, dtype, math.prod(shape) // made)


def output_stage(case, sums, dtype, terms):
    if case.pick(True, *[False] * 7):
        return sums
    scale = case.pick(1 / (128 * math.sqrt(terms)), 1 / (128 * terms), 0.2, 1)
    result = case.rescale(
        sums, case.pick(dtype, dtype, DType.INT16), scale, ROUNDINGS, case.pick(True, False)
    )
    return case.activation(result)


def matmul(case):
    rows, depth, columns = case.number(1, 20), case.pick(*CHANNELS, 700), case.pick(*CHANNELS)
    operator = ops.MatMul(a_zp=case.zero_point(DType.INT8), b_zp=case.zero_point(DType.INT8))
    sums = case.add(
        operator, case.input((1, rows, depth), DType.INT8), case.constant((1, depth, columns), DType.INT8)
    )
    return output_stage(case, sums, DType.INT8, depth)


def pool(case):
    dtype, (kernel, extents, attributes) = case.pick(DType.INT8, DType.INT16), window(case, 2, dilates=False)
    shape = {"kernel": tuple(kernel), "stride": attributes["stride"], "pad": attributes["pad"]}
    average = ops.AvgPool2d(**shape, input_zp=case.zero_point(dtype), output_zp=case.zero_point(dtype))
    data = case.input((case.pick(1, 2), *extents, case.pick(*CHANNELS)), dtype)
    return case.activation(case.add(case.pick(average, ops.MaxPool2d(**shape)), data))


def operands(case, *dtypes):
    """The first varies at full size; the others may broadcast or be constant."""
    shape = tuple(case.pick(1, 2, 5, 17, 40) for _ in range(case.number(0, 3)))
    others = [tuple(case.pick(extent, extent, 1) for extent in shape) for _ in dtypes[1:]]
    made = [case.pick(case.input, case.constant)(*each) for each in zip(others, dtypes[1:], strict=True)]
    return [case.input(shape, dtypes[0]), *made]


def quantised_sum(case, operands=operands):
    dtype = case.pick(DType.INT8, DType.INT8, DType.INT16)
    shift = 19 if dtype is DType.INT8 else 11
    wide = [
        case.rescale(each, DType.INT32, 2.0**shift, ROUNDINGS, input_zp=case.zero_point(dtype))
        for each in operands(case, dtype, dtype)
    ]
    total = case.add(case.pick(ops.Add(), ops.Sub()), *wide)
    return case.activation(case.rescale(total, dtype, 2.0**-shift, ROUNDINGS))


def elementwise(case):
    narrow, wide = (
        case.pick(DType.INT8, DType.INT16, DType.INT32),
        case.pick(DType.INT32, DType.INT32, DType.INT64),
    )
    zero_points = case.zero_point(narrow), case.zero_point(narrow)
    slope = case.pick(100, 32767)
    operator, *dtypes = case.pick(
        *((kind(), wide, wide) for kind in (ops.Add, ops.Sub, ops.Maximum, ops.Minimum, ops.Mul)),
        *((kind(), wide, wide) for kind in (ops.Equal, ops.Greater, ops.GreaterEqual)),
        *((kind(), narrow, narrow) for kind in (ops.BitwiseAnd, ops.BitwiseOr, ops.BitwiseXor, ops.Mul)),
        *((kind(), DType.BOOL, DType.BOOL) for kind in (ops.LogicalAnd, ops.LogicalOr, ops.LogicalXor)),
        (ops.Mul(case.pick(1, 15, 31, 62)), DType.INT32, DType.INT32),
        (ops.Select(), DType.BOOL, narrow, narrow),
        (ops.IntDiv(), DType.INT32, DType.INT32),
        (ops.Abs(), wide),
        (ops.Clz(), DType.INT32),
        (ops.BitwiseNot(), narrow),
        (ops.Negate(*zero_points), narrow),
        (ops.Cast(narrow), case.pick(DType.BOOL, DType.UINT8, DType.INT16, DType.UINT16, DType.INT48, wide)),
        (ops.Cast(DType.INT48), wide),
        (ops.Table(tuple(case.random.integers(-slope, slope, 513).tolist())), DType.INT16),
        (ops.Dequantize(scale=0.37, zero_point=case.zero_point(DType.INT8)), DType.INT8),
        (ops.Quantize(dtype=DType.INT8, scale=0.37, zero_point=case.zero_point(DType.INT8)), DType.FP32),
    )
    return case.add(operator, *operands(case, *dtypes))


def shift(case):
    dtype = case.pick(DType.INT8, DType.INT16, DType.INT32, DType.INT64)
    (data,) = operands(case, dtype)
    counts = case.random.integers(0, dtype.bits + case.pick(0, 0, 0, 0, 0, 1), data.shape)
    right = ops.ArithmeticRightShift
    operator = case.pick(ops.LogicalLeftShift(), ops.LogicalRightShift(), right(), right(True))
    return case.add(operator, data, case.builder.constant(counts, dtype))


def rescale(case):
    source = case.pick(DType.INT8, DType.INT16, DType.INT32, DType.INT48)
    result = case.pick(DType.INT8, DType.UINT8, DType.INT16, DType.INT32)
    scale = case.pick(2.0 ** (result.bits - source.bits - 1), 0.5, 100)
    data = case.input((3, case.pick(*CHANNELS, 600)), source)
    return case.rescale(
        data, result, min(scale, 2**12), ROUNDINGS, case.pick(True, False), case.zero_point(source)
    )


def reduction(case):
    kind, dtype = case.pick(
        (ops.ReduceSum, DType.INT32), *((ops.ReduceMax, DType[f"INT{n}"]) for n in (8, 16, 32))
    )
    return case.add(kind(case.number(0, 2)), case.input([case.pick(1, 3, 20) for _ in range(3)], dtype))


def movement(case):
    dtype = case.pick(DType.BOOL, DType.INT8, DType.UINT8, DType.INT16, DType.INT32, DType.INT48, DType.FP16)
    shape, axis = (case.number(1, 4), case.number(1, 5), case.pick(*CHANNELS)), case.number(0, 2)
    data, start = case.input(shape, dtype), tuple(case.number(0, extent - 1) for extent in shape)
    moved = case.pick(
        lambda: case.add(ops.Transpose(tuple(case.random.permutation(3).tolist())), data),
        lambda: case.add(ops.Reverse(axis), data),
        lambda: case.add(ops.Slice(start, tuple(np.subtract(shape, start).tolist())), data),
        lambda: case.add(ops.Pad(tuple(case.number(0, 2) for _ in range(6)), 1), data),
        lambda: case.add(ops.Tile(tuple(case.number(1, 3) for _ in shape)), data),
        lambda: case.add(ops.Concat(axis), data, case.constant(shape, dtype), case.input(shape, dtype), data),
    )()
    return [moved, case.add(ops.BitwiseNot(), case.input((1,), DType.INT8))]  # Alone, NumPy would move it.


def resize(case):
    dtype, extents = case.pick(DType.INT8, DType.INT16), (case.number(1, 6), case.number(1, 6))
    scale = (case.pick(1, 2, 3, 2048), 1, case.pick(2, 4), case.pick(1, 2))
    scale = scale if scale[0] < 2048 else (2048, 512, *scale[2:])
    offset = (-scale[1] * case.number(0, 1), -scale[3] * case.number(0, 1))
    operator = ops.Resize(scale=scale, offset=offset, bilinear=case.pick(True, False))
    return case.add(operator, case.input((case.pick(1, 2), *extents, case.pick(1, 5, 16)), dtype))


def float_product(case):
    dtype, depth, made = (
        case.pick(DType.FP16, DType.FP32),
        case.pick(*CHANNELS[:10]),
        case.pick(*CHANNELS[:10]),
    )
    kind = case.pick(ops.Conv2d, ops.Conv2d, ops.Conv3d, ops.MatMul)
    if kind is ops.MatMul:
        operator = ops.MatMul(widen_result=dtype is DType.FP16 and case.pick(True, False))
        return case.add(operator, case.input((1, 7, depth), dtype), case.constant((1, depth, made), dtype))
    kernel, extents, attributes = window(case, kind.rank - 2)
    constants = case.constant((made, *kernel, depth), dtype), case.constant((case.pick(1, made),), dtype)
    return case.add(kind(**attributes), case.input((case.pick(1, 2), *extents, depth), dtype), *constants)


def quantised_product(case, operands=operands):
    first, second = (
        case.rescale(each, DType.INT32, 4, [Rounding.SINGLE], input_zp=case.zero_point(DType.INT8))
        for each in operands(case, DType.INT8, DType.INT8)
    )
    return case.activation(case.rescale(case.add(ops.Mul(), first, second), DType.INT8, 2.0**-11, ROUNDINGS))


def gather(case):
    indices = case.add(ops.Cast(DType.INT32), case.input((1, 9), DType.UINT8))
    return case.add(
        ops.Gather(), case.constant((1, case.pick(256, 256, 256, 256, 255), 1), DType.INT16), indices
    )


LAYERS = {
    **{
        kind.name.lower(): lambda case, kind=kind: weighted(case, kind)
        for kind in (ops.Conv2d, ops.DepthwiseConv2d, ops.Conv3d, ops.TransposeConv2d)
    },
    **{each.__name__: each for each in (matmul, pool, quantised_sum, elementwise, shift, rescale)},
    **{
        each.__name__: each
        for each in (reduction, movement, resize, gather, float_product, quantised_product)
    },
}


@every_instruction_set
@pytest.mark.parametrize("name", LAYERS)
def test_random_layers(name, instruction_set):
    check_layers(
        LAYERS[name],
        instruction_set,
        range(100 if name in ("elementwise", "conv2d", "depthwise_conv2d") else 30),
    )


@pytest.mark.long
@every_instruction_set
@pytest.mark.parametrize("name", LAYERS)
def test_many_random_layers(name, instruction_set):
    check_layers(LAYERS[name], instruction_set, range(100, 700))


@every_instruction_set
@pytest.mark.parametrize("name", ["elementwise", "shift", "rescale", "quantised_sum"])
def test_the_int64_kernel_on_what_chains_would_take(name, instruction_set, monkeypatch):
    """Lifted command streams use its operations on types that the verifier refuses in a graph."""
    monkeypatch.setattr(pointwise, "Link", lambda builder, result: require_supported(False))
    check_layers(LAYERS[name], instruction_set, range(100 if name == "elementwise" else 20))


@every_instruction_set
def test_narrow_datapaths(instruction_set):
    on_kernels = 0
    for seed in range(100):
        case = Case(seed)
        datapath = Datapath(
            accumulator_bits=case.pick(12, 16, 24, 32, 40),
            overflow=case.pick(*Overflow),
            multiplier_bits=case.pick(2, 8, 16, 32),
            rounding=case.pick("model", "model", *Rounding),
            table_entries=case.pick(33, 513),
        )
        on_kernels += case.check(case.pick(*LAYERS.values())(case), instruction_set, datapath)
    assert on_kernels > 50


@every_instruction_set
@pytest.mark.parametrize("rounding", Rounding)
@pytest.mark.parametrize("kind", [ops.Conv2d, ops.DepthwiseConv2d])
def test_every_tie_at_every_shift(kind, rounding, instruction_set):
    """Each channel's 256 sums straddle a tie: positive or negative, for each shift in turn."""
    shifts = np.arange(26, 63).repeat(2)
    ties = np.resize([3, -3], len(shifts)) << np.clip(shifts - 31, 0, 29)
    builder, count = GraphBuilder(), len(shifts)
    weights = np.eye(count).reshape(count, 1, 1, count) if kind is ops.Conv2d else np.ones((1, 1, count, 1))
    data = builder.input("x", (1, 16, 16, count), DType.INT8)
    sums = builder.add(
        kind(), data, builder.constant(weights, DType.INT8), builder.constant(ties, DType.INT32)
    )
    scale = {"multiplier": (1 << 30,) * count, "shift": tuple(shifts.tolist()), "rounding": rounding}
    graph = builder.finish([builder.add(ops.Rescale(dtype=DType.INT8, **scale), sums)])
    codes = np.arange(-128, 128, dtype=np.int8).repeat(count).reshape(1, *data.shape)
    assert agree(BatchRunner(graph, instruction_set=instruction_set), [codes]) == []


@every_instruction_set
@pytest.mark.parametrize("weight", [-128, 127])
def test_the_largest_products_do_not_saturate(weight, instruction_set):
    """Two products of 255 and -128 exceed int16, where `vpmaddubsw` would clip them."""
    builder = GraphBuilder()
    data, weights = builder.input("x", (1, 1, 4096), DType.INT8), np.full((1, 4096, 3), weight)
    graph = builder.finish([builder.add(ops.MatMul(a_zp=-128), data, builder.constant(weights, DType.INT8))])
    runner = BatchRunner(graph, instruction_set=instruction_set)
    agree(runner, [np.full((1, *data.shape), 127, np.int8)])
    assert runner.partitions[0].builder


@every_instruction_set
@pytest.mark.parametrize("ties", Ties)
def test_quantising_ties_infinities_and_nan(ties, instruction_set):
    builder = GraphBuilder()
    quantize = ops.Quantize(dtype=DType.INT8, scale=0.25, zero_point=3, ties=ties)
    graph = builder.finish([builder.add(quantize, builder.input("x", (2400,), DType.FP32))])
    runner, values = (
        BatchRunner(graph, instruction_set=instruction_set),
        np.arange(-1200, 1200, dtype="f4") / 8,
    )
    values[:4] = np.inf, -np.inf, 3e38, -0.0
    assert agree(runner, [values[None]]) == []
    values[5] = np.nan
    assert "NaN" in agree(runner, [values[None]])[0].rule


@every_instruction_set
def test_every_float16_and_every_tie_between_two(instruction_set):
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    halves = halves[np.abs(halves) < 40_000].reshape(1, 1, -1, 1)
    builder = GraphBuilder()
    weights = builder.constant([[[1, 0.5, 1.5, 1 + 2.0**-10, 2.0**-14]]], DType.FP16)
    graph = builder.finish(
        [builder.add(ops.MatMul(), builder.input("x", halves.shape[1:], DType.FP16), weights)]
    )
    runner = BatchRunner(graph, instruction_set=instruction_set)
    assert agree(runner, [halves]) == []
    assert Routine(runner.partitions[0].builder).run([halves], 1, Context()) is not None


@every_instruction_set
@pytest.mark.parametrize("layer", [quantised_sum, quantised_product])
def test_formulas_on_every_pair_of_bytes(layer, instruction_set):
    with_formula = 0
    for seed in range(40):
        case = Case(seed)
        result = layer(case, lambda case, *dtypes: [case.input((256, 256), dtype) for dtype in dtypes])
        runner = BatchRunner(case.builder.finish([result]), instruction_set=instruction_set)
        pairs = np.indices((256, 256))[:, None].astype(runner.graph.inputs[0].dtype.numpy)
        agree(runner, list(pairs))
        with_formula += any(isinstance(call, BilinearCall) for call in runner.partitions[0].builder.calls)
    assert with_formula >= 8


@pytest.mark.parametrize("is_pool", [True, False])
def test_a_window_that_is_nearly_all_padding_is_left_to_the_plain_operators(is_pool):
    case, pad = Case(0), (31,) * 4
    data = case.input((1, 1, 1, 1), DType.INT8)
    if is_pool:
        result = case.add(ops.MaxPool2d(kernel=(32, 32), pad=pad), data)
    else:
        weights, bias = case.constant((1, 32, 32, 1), DType.INT8), case.builder.constant([0], DType.INT32)
        result = case.add(ops.Conv2d(pad=pad), data, weights, bias)
    assert not case.check(result)
