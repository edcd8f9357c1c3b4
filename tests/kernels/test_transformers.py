"""The kernels that transformers need: products of activations, gathers, transposes, rows and long chains."""

import numpy as np
import pytest

import npu_sim
from npu_sim.fixedpoint.accumulator import Overflow
from npu_sim.fixedpoint.datapath import Datapath
from npu_sim.fixedpoint.rounding import Rounding
from npu_sim.ir import Context, DType, GraphBuilder, ops
from npu_sim.kernels.batch.runner import BatchRunner
from npu_sim.kernels.calls import ChainCall, TransposeCall
from npu_sim.kernels.chain_fusion import fuse_chains
from npu_sim.kernels.instructions import Store
from npu_sim.kernels.routine import Routine
from tests.kernels.cases import FASTEST, Case, agree, check_layers, completes, every_instruction_set
from tests.kernels.test_kernels import CHANNELS, ROUNDINGS, output_stage

INTEGERS = (DType.INT8, DType.INT16, DType.INT32)


def product(case):
    dtype, batches = case.pick(DType.INT8, DType.INT16), case.pick(1, 1, 3)
    rows, depth, columns = case.number(1, 20), case.pick(*CHANNELS, 257, 700), case.pick(*CHANNELS)
    left = case.pick(case.input, case.input, case.input, case.constant)((batches, rows, depth), dtype)
    right = (case.input if left.is_constant else case.pick(case.input, case.input, case.constant))(
        (batches, depth, columns), dtype
    )
    sums = case.add(ops.MatMul(a_zp=case.zero_point(dtype), b_zp=case.zero_point(dtype)), left, right)
    return output_stage(case, sums, dtype, depth * (1 if dtype is DType.INT8 else 1 << 16))


def beside_arithmetic(case, moved):
    """Alone, NumPy would move it."""
    return [moved, case.add(ops.BitwiseNot(), case.input((1,), DType.INT8))]


def gather(case):
    dtype, batches, rows = (
        case.pick(*INTEGERS, DType.INT64, DType.FP32),
        case.pick(1, 1, 3),
        case.pick(1, 7, 256),
    )
    values = case.pick(case.input, case.constant)((batches, rows, case.pick(*CHANNELS)), dtype)
    indices = case.input((batches, case.number(1, 9)), DType.INT16)
    low, high = case.pick(*[(0, rows - 1)] * 12, (-1, rows - 1), (0, rows))
    indices = case.add(ops.Cast(DType.INT32), case.add(ops.Clamp(low, high), indices))
    return case.add(ops.Gather(), values, indices)


def transpose(case):
    shape = [case.pick(1, 2, 8, 9, 21) for _ in range(case.number(2, 4))]
    order = tuple(case.random.permutation(len(shape)).tolist())
    data = case.input(shape, case.pick(*INTEGERS, DType.FP32, DType.INT64))
    return beside_arithmetic(case, case.add(ops.Transpose(order), data))


def rows(case):
    kind, dtype = case.pick(
        *((kind, dtype) for kind in (ops.ArgMax, ops.ReduceMax, ops.ReduceMin) for dtype in INTEGERS),
        (ops.ReduceSum, DType.INT32),
        (ops.ReduceAll, DType.BOOL),
        (ops.ReduceAny, DType.BOOL),
    )
    shape = case.pick(1, 3), case.pick(1, 9, 20), case.pick(*CHANNELS)
    return case.add(kind(case.pick(0, 1, 2, 2, 2)), case.input(shape, dtype))


def chain(case):
    """Operators that read any earlier results, which broadcast in every way. Most sums stay in range."""
    shape = case.pick(1, 2, 3), case.pick(1, 5, 16), case.pick(*CHANNELS, 600)

    def source():
        own, dtype = tuple(case.pick(extent, extent, 1) for extent in shape), case.pick(*INTEGERS[:2])
        value = case.pick(case.input, case.input, case.constant)(own, dtype)
        return case.add(ops.Cast(DType.INT32), value)

    def narrowed(value, dtype):
        return case.rescale(
            value, dtype, 2.0 ** -case.number(2, 10), ROUNDINGS, case.pick(True, False, False)
        )

    def counts(value):
        return case.add(ops.BitwiseAnd(), value, case.builder.constant([[[7]]], DType.INT32))

    table = ops.Table(tuple(case.random.integers(-16000, 16000, 513).tolist()))
    binary = (ops.Add(), ops.Sub(), ops.Maximum(), ops.Minimum(), ops.BitwiseXor(), ops.Mul(14))
    shifts = (ops.LogicalLeftShift(), ops.ArithmeticRightShift(), ops.ArithmeticRightShift(True))
    made = [case.add(ops.Cast(DType.INT32), case.input(shape, DType.INT16)), source()]
    for _ in range(case.number(3, 14)):
        a, b = case.pick(*made[-2:]), case.pick(*made, source())
        step = case.pick(
            *[lambda a, b: case.add(case.pick(*binary), a, b)] * 3,
            lambda a, b: case.add(case.pick(*shifts), a, counts(b)),
            lambda a, b: case.add(ops.Select(), case.add(ops.Greater(), a, b), b, a),
            lambda a, b: case.add(ops.Cast(DType.INT32), narrowed(a, case.pick(*INTEGERS[:2]))),
            lambda a, b: case.add(ops.Cast(DType.INT32), case.add(ops.Cast(case.pick(*INTEGERS[:2])), a)),
            lambda a, b: narrowed(case.add(table, narrowed(a, DType.INT16)), DType.INT32),
            lambda a, b: case.add(ops.Sub(), b, case.add(ops.ReduceMax(case.number(0, 2)), a)),
            lambda a, b: case.add(ops.Add(), b, case.add(ops.Reverse(2), a)),
            lambda a, b: case.add(ops.Clz(), a),
        )
        made.append(step(a, b))
    return [made[-1], case.pick(*made), case.pick(*made)]


LAYERS = {each.__name__: each for each in (product, gather, transpose, rows, chain)}


@every_instruction_set
@pytest.mark.parametrize("name", LAYERS)
def test_random_layers(name, instruction_set):
    check_layers(LAYERS[name], instruction_set, range(40))


@pytest.mark.long
@every_instruction_set
@pytest.mark.parametrize("name", LAYERS)
def test_many_random_layers(name, instruction_set):
    check_layers(LAYERS[name], instruction_set, range(100, 700))


@every_instruction_set
def test_products_in_narrow_accumulators(instruction_set):
    for seed in range(20):
        case = Case(seed)
        datapath = Datapath(accumulator_bits=case.pick(16, 32, 40), overflow=case.pick(*Overflow))
        case.check(product(case), instruction_set, datapath)


@every_instruction_set
@pytest.mark.parametrize("right", [-32768, 32767, -1, 255])
@pytest.mark.parametrize("is_constant", [False, True])
def test_long_sums_of_the_largest_int16_products(is_constant, right, instruction_set):
    builder, depth = GraphBuilder(), 1537
    data = builder.input("x", (1, 1, 1, depth) if is_constant else (1, 1, depth), DType.INT16)
    inputs = [np.full((1, *data.shape), -32768, np.int16)]
    if is_constant:
        weights = builder.constant(np.full((3, 1, 1, depth), np.clip(right, -128, 127)), DType.INT8)
        sums = builder.add(ops.Conv2d(), data, weights, builder.constant([1 << 40], DType.INT48))
    else:
        sums = builder.add(ops.MatMul(), data, builder.input("y", (1, depth, 3), DType.INT16))
        inputs.append(np.full((1, 1, depth, 3), right, np.int16))
    runner = BatchRunner(builder.finish([sums]), instruction_set=instruction_set)
    assert agree(runner, inputs) == []
    assert completes(runner, inputs)


@every_instruction_set
def test_an_interpolated_table_on_every_input(instruction_set):
    builder = GraphBuilder()
    entries = np.random.default_rng(0).integers(-16000, 16000, 513)
    entries[:4] = 0, -32768, -1, 32766
    entries[4] = 0
    looked_up = builder.add(ops.Table(tuple(entries.tolist())), builder.input("x", (1 << 16,), DType.INT16))
    runner = BatchRunner(builder.finish([looked_up]), instruction_set=instruction_set)
    assert agree(runner, [np.arange(-32768, 32768, dtype=np.int16)[None]]) == []
    assert any(isinstance(call, ChainCall) for call in runner.partitions[0].builder.calls)


@every_instruction_set
@pytest.mark.parametrize("length", [1, 17, 512, 515])
def test_a_chain_gives_up_for_its_last_element_but_not_for_what_lies_beyond(length, instruction_set):
    builder = GraphBuilder()
    data = builder.input("x", (length,), DType.INT32)
    runner = BatchRunner(builder.finish([builder.add(ops.Add(), data, data)]), None, 1, instruction_set)
    values = np.ones((2, length), np.int32)
    values[1] = 1 << 30
    assert len(agree(runner, [values])) == 1
    routine = Routine(runner.partitions[0].builder)
    assert routine.run([values], 2, Context()) is None
    assert routine.run([values[:1]], 1, Context()) is not None
    values[0, -1] = 1 << 30
    assert routine.run([values[:1]], 1, Context()) is None


@every_instruction_set
@pytest.mark.parametrize("rounding", [rule for rule in ROUNDINGS if not rule.uses_floats])
def test_a_chain_scales_every_tie_at_every_shift(rounding, instruction_set):
    builder, outputs = GraphBuilder(), []
    data = builder.input("x", (1 << 9,), DType.INT16)
    for shift in range(11, 63):
        left = builder.constant([np.clip(shift - 34, 0, 22)], DType.INT32)
        wide = builder.add(ops.LogicalLeftShift(), builder.add(ops.Cast(DType.INT32), data), left)
        for multiplier in (1 << min(shift - 3, 30), (1 << 31) - 1):
            scale = {"multiplier": (multiplier,), "shift": (shift,), "rounding": rounding}
            outputs.append(builder.add(ops.Rescale(dtype=DType.INT32, **scale), wide))
    runner, inputs = (
        BatchRunner(builder.finish(outputs), None, 1, instruction_set),
        [np.arange(-256, 256, dtype=np.int16)[None]],
    )
    assert agree(runner, inputs) == []
    assert completes(runner, inputs)


def test_a_chain_stores_only_what_is_read_later():
    builder = GraphBuilder()
    data, row = builder.input("x", (4, 40), DType.INT16), builder.input("y", (4, 1), DType.INT16)
    halve = ops.Rescale(dtype=DType.INT32, multiplier=(1 << 30,), shift=(31,), rounding=Rounding.SINGLE)
    difference = builder.add(ops.Sub(), builder.add(halve, data), builder.add(halve, row))
    square = builder.add(ops.Mul(), difference, difference)
    runner = BatchRunner(builder.finish([builder.add(ops.Clz(), square)]), None, 1, FASTEST)
    agree(runner, [np.ones((1, *each.shape), np.int16) for each in (data, row)])
    chains = [call for call in fuse_chains(runner.partitions[0].builder.calls) if isinstance(call, ChainCall)]
    assert [call.length for call in chains] == [4, 160]
    assert [sum(isinstance(each, Store) for each in call.instructions) for call in chains] == [1, 1]


def encoder(tokens=24, width=32, heads=2):
    """An embedding, attention, a GELU and a LayerNorm in float32, with seeded weights."""
    builder, random = GraphBuilder(), np.random.default_rng(0)
    add, depth = builder.add, width // heads

    def constant(values):
        return builder.constant(values, DType.FP32)

    def dense(value):
        return add(ops.MatMul(), value, constant(random.normal(size=(1, width, width)) / width**0.5))

    def by_head(value, order):
        return add(ops.Transpose(order), add(ops.Reshape((tokens, heads, depth)), value))

    def mean(value):
        return add(ops.Mul(), add(ops.ReduceSum(2), value), constant([[[1 / width]]]))

    ids = builder.input("ids", (1, tokens), DType.INT32)
    x = add(ops.Gather(), constant(random.normal(size=(1, 50, width))), ids)
    scores = add(ops.MatMul(), by_head(dense(x), (1, 0, 2)), by_head(dense(x), (1, 2, 0)))
    powers = add(ops.Exp(), add(ops.Sub(), scores, add(ops.ReduceMax(2), scores)))
    shares = add(ops.Mul(), powers, add(ops.Reciprocal(), add(ops.ReduceSum(2), powers)))
    mixed = add(ops.Transpose((1, 0, 2)), add(ops.MatMul(), shares, by_head(dense(x), (1, 0, 2))))
    x = add(ops.Add(), x, dense(add(ops.Reshape(x.shape), mixed)))
    x = add(ops.Mul(), x, add(ops.Add(), add(ops.Erf(), x), constant([[[1.0]]])))
    centred = add(ops.Sub(), x, mean(x))
    variance = add(ops.Add(), mean(add(ops.Mul(), centred, centred)), constant([[[1e-5]]]))
    x = add(ops.Mul(), centred, add(ops.Rsqrt(), variance))
    return npu_sim.Model(builder.finish([x, add(ops.ArgMax(2), x)]))


@pytest.mark.parametrize("scheme", ["int8", "int16x8"])
def test_a_quantised_encoder_is_one_native_call(scheme):
    ids = np.random.default_rng(1).integers(0, 50, (3, 1, 24), np.int32)
    graph = npu_sim.quantize(encoder(), {"ids": ids}, scheme).graph
    runner = BatchRunner(graph, None, 1, FASTEST)
    assert agree(runner, [ids]) == []
    assert completes(runner, [ids])
    assert any(isinstance(call, TransposeCall) for call in runner.partitions[0].builder.calls)
