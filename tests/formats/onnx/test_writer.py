"""Each operator's export, run by onnxruntime, against the operator's own definition."""

import numpy as np
import onnx
import pytest

from npu_sim.check.oracles.onnx_runtime import OnnxRuntime
from npu_sim.errors import UnsupportedError
from npu_sim.fixedpoint.floats import Ties
from npu_sim.fixedpoint.rounding import Rounding
from npu_sim.formats.onnx.export.emitter import EXPORTS
from npu_sim.formats.onnx.writer import export
from npu_sim.ir import DType, GraphBuilder, Operator, ops
from npu_sim.model import Model, evaluate

BOOL, I8, U8, I16, I32, I48 = DType.BOOL, DType.INT8, DType.UINT8, DType.INT16, DType.INT32, DType.INT48
FLOATS, INTEGERS = (DType.FP16, DType.FP32), (I8, I16, I32)
IMAGE = (2, 7, 9, 3)
WINDOW = {"pad": (1, 0, 2, 1), "stride": (1, 2)}
SUMS = {I8: I32, I16: I48}
RAMP = tuple(np.random.default_rng(0).integers(-9000, 9000, 513).tolist())


def draw(rng, shape, dtype, limits=None):
    if dtype.is_float:
        return rng.uniform(*(limits or (-4, 4)), shape).astype(dtype.numpy)
    low, high = limits or ((-(2**29), 2**29) if dtype.bits >= 32 else dtype.range)
    return rng.integers(low, high, shape, endpoint=True).astype(dtype.numpy)


def each(operators, dtypes, count=1, limits=None):
    shapes = [IMAGE, (2, 1, 9, 1)][:count]
    return [(op, [(shape, dtype, limits) for shape in shapes]) for op in operators for dtype in dtypes]


def weighted(operator, weights, channels, dtypes, data=IMAGE):
    return [
        (operator, [(data, d), (weights, d if d.is_float else I8), ((channels,), SUMS.get(d, d))])
        for d in dtypes
    ]


def rescale(dtype, rounding=Rounding.SINGLE, **fields):
    factors = {"multiplier": (1 << 30, 1583594044, 1 << 30), "shift": (32, 40, 33)}
    return ops.Rescale(dtype=dtype, rounding=rounding, **factors | fields)


EXACT_RULES = [rule for rule in Rounding if rule not in (Rounding.HALF_EVEN, Rounding.FLOAT64_AWAY)]
MOVES = [
    ops.Identity(),
    ops.Reshape((6, 63)),
    ops.Transpose((2, 0, 3, 1)),
    ops.Reverse(2),
    ops.Slice((1, 2, 3, 0), (1, 4, 5, 2)),
    ops.Pad((0, 0, 1, 2, 0, 3, 1, 0), 1),
    ops.Tile((1, 2, 1, 3)),
    ops.Concat(1),
]
RESIZES = [
    ops.Resize(scale=(4, 2, 3, 2), offset=(-1, 0), border=(1, 0), bilinear=bilinear)
    for bilinear in (False, True)
]
CASES = [
    *each([ops.Abs(), ops.Negate(), ops.ReduceMax(1), ops.ReduceMin(3), ops.ArgMax(2)], (*FLOATS, I32)),
    *each([ops.Ceil(), ops.Floor(), ops.Round(), ops.Exp(), ops.Sin(), ops.Cos(), ops.Erf()], FLOATS),
    *each([ops.Tanh(), ops.Sigmoid(), ops.ReduceProduct(3), ops.Clamp(-0.3, 1.1, True)], FLOATS),
    *each([ops.Log(), ops.Sqrt(), ops.Rsqrt(), ops.Reciprocal()], FLOATS, limits=(0.1, 9)),
    *each([ops.Pow(), ops.Divide()], FLOATS, 2, limits=(0.1, 3)),
    *each([ops.Add(), ops.Sub(), ops.Mul(), ops.Maximum(), ops.Minimum(True)], (*FLOATS, I32), 2),
    *each([ops.Equal(), ops.Greater(), ops.GreaterEqual()], (*FLOATS, I32), 2, limits=(-2, 2)),
    *each([ops.ReduceSum(0), ops.Cast(I8), ops.Cast(I16), ops.Cast(DType.FP32)], (*FLOATS, I32)),
    *each([ops.Cast(I32), ops.Cast(I8)], [DType.FP32], limits=(-9e9, 9e9)),
    *each([ops.Maximum(), ops.Minimum(), ops.Greater()], [DType.INT64], 2, limits=(-(2**33), 2**33)),
    *each([rescale(I32, multiplier=(20000,), shift=(11,), scale32=False)], [I32]),
    *each([ops.Mul(31), ops.IntDiv()], [I32], 2),
    *each([ops.BitwiseAnd(), ops.BitwiseOr(), ops.BitwiseXor(), ops.Mul()], INTEGERS, 2),
    *each([ops.BitwiseNot(), ops.Cast(BOOL)], INTEGERS),
    *each([ops.Clz()], [I32]),
    *each([ops.LogicalAnd(), ops.LogicalOr(), ops.LogicalXor()], [BOOL], 2),
    *each([ops.LogicalNot(), ops.ReduceAll(3), ops.ReduceAny(0)], [BOOL]),
    *each(MOVES, (*FLOATS, *INTEGERS, BOOL)),
    *each([ops.Clamp(-5, 100), *RESIZES, ops.MaxPool2d(kernel=(2, 4), **WINDOW)], (*FLOATS, I8, I16)),
    *each([ops.AvgPool2d(kernel=(2, 4), **WINDOW)], (*FLOATS, I16)),
    *each([ops.AvgPool2d(kernel=(2, 4), input_zp=-7, output_zp=30, **WINDOW), ops.Negate(3, -9)], [I8]),
    *each([ops.Table(tuple(value % 256 - 128 for value in RAMP[:256]))], [I8]),
    *each([ops.Table(RAMP)], [I16]),
    *each([rescale(I16, rule) for rule in EXACT_RULES], [I16, I32], limits=(-30000, 30000)),
    *each([rescale(I32, Rounding.DOUBLE), rescale(I8, output_zp=5)], [I32]),
    *each([rescale(I16, multiplier=(20000,), shift=(30,), scale32=False)], [I48]),
    *each([rescale(I8, input_unsigned=True, input_zp=200), rescale(I8, output_unsigned=True)], [I8]),
    *each([ops.Quantize(dtype=d, scale=2**-7, ties=ties) for d in (U8, I16) for ties in Ties], FLOATS),
    *each([ops.Dequantize(scale=0.37, zero_point=3)], (U8, *INTEGERS)),
    *weighted(ops.Conv2d(dilation=(2, 1), **WINDOW), (4, 3, 2, 3), 4, (*FLOATS, I8, I16)),
    *weighted(ops.Conv2d(input_zp=-9, weight_zp=4, **WINDOW), (4, 3, 2, 3), 1, [I8]),
    *weighted(ops.DepthwiseConv2d(**WINDOW), (3, 2, 3, 2), 6, (*FLOATS, I8, I16)),
    *weighted(ops.Conv3d(pad=(1, 0, 0, 1, 2, 0)), (4, 2, 1, 3, 3), 4, (*FLOATS, I8), (1, *IMAGE)),
    *weighted(ops.TransposeConv2d(out_pad=(-1, 2, 0, -1), stride=(2, 3)), (4, 3, 2, 3), 4, (*FLOATS, I16)),
    *weighted(ops.TransposeConv2d(out_pad=(1, -1, -1, 0), stride=(4, 1), input_zp=-9), (4, 3, 2, 3), 4, [I8]),
    *[(ops.MatMul(), [((2, 3, 9), d), ((2, 9, 4), d)]) for d in (*FLOATS, I16)],
    (ops.MatMul(a_zp=-3, b_zp=100), [((2, 3, 9), I8), ((2, 9, 4), I8)]),
    *[(ops.Select(), [((1, 5), BOOL), ((3, 5), d), ((3, 1), d)]) for d in (*FLOATS, I8, BOOL)],
    *[(ops.Gather(), [((2, 5, 3), d), ((2, 7), I32, (0, 4))]) for d in (*FLOATS, I8)],
    *[(ops.Scatter(), [((2, 5, 3), d), ((2, 1), I32, (0, 4)), ((2, 1, 3), d)]) for d in (*FLOATS, I8)],
    *[
        (shift, [(IMAGE, dtype), (IMAGE, dtype, (0, dtype.bits - 1))])
        for shift in (
            ops.ArithmeticRightShift(),
            ops.ArithmeticRightShift(True),
            ops.LogicalLeftShift(),
            ops.LogicalRightShift(),
        )
        for dtype in INTEGERS
    ],
]


def assert_exports(graph, inputs):
    onnx.checker.check_model(export(graph), full_check=True)
    model = Model(graph)
    theirs = OnnxRuntime(model).run(inputs)
    for name, ours in evaluate(model, inputs).items():
        if ours.dtype.kind == "f":
            # One step of the result's type, or what a float32 sum loses to cancellation.
            step = max(np.finfo(ours.dtype).eps, 2e-6)
            np.testing.assert_allclose(theirs[name], ours, rtol=step, atol=2e-5, strict=True)
        else:
            np.testing.assert_array_equal(theirs[name], ours, strict=True)


@pytest.mark.parametrize(("operator", "operands"), CASES, ids=[f"{c[0].name}-{c[1][0][1]}" for c in CASES])
@pytest.mark.filterwarnings("ignore::npu_sim.errors.HazardWarning")
def test_operator(operator, operands):
    rng, builder = np.random.default_rng(1), GraphBuilder()
    tensors = [builder.input("x", *operand[:2]) for operand in operands]
    inputs = {tensor.name: draw(rng, *operand) for tensor, operand in zip(tensors, operands, strict=True)}
    assert_exports(builder.finish([builder.add(operator, *tensors)]), inputs)


def test_every_rule_has_a_case():
    assert set(EXPORTS) - {type(operator) for operator, _ in CASES} == {ops.CondIf, ops.WhileLoop}


def test_fp16_is_rounded_after_each_operator():
    builder = GraphBuilder()
    x = builder.input("x", (3,), DType.FP16)
    large = builder.constant([2048], DType.FP16)
    model = Model(builder.finish([builder.add(ops.Sub(), builder.add(ops.Add(), x, large), large, name="y")]))
    assert OnnxRuntime(model).run({"x": np.array([0.5, 1, 3])})["y"].tolist() == [0, 0, 4]


def scalar_graph(operator, number):
    builder = GraphBuilder()
    x = builder.input("x", (1,), I32)
    return builder.finish([builder.add(operator, x, builder.constant([number], I32))])


@pytest.mark.parametrize("value", [3, 500])
def test_control_flow(value):
    builder = GraphBuilder()
    x = builder.input("x", (1,), I32)
    loop = ops.WhileLoop(scalar_graph(ops.Greater(), 20), scalar_graph(ops.IntDiv(), 3))
    branch = ops.CondIf(scalar_graph(ops.Add(), 1), scalar_graph(ops.Mul(), 7))
    (small,) = builder.add_node(loop, [x])
    results = builder.add_node(branch, [builder.add(ops.Equal(), x, small), small])
    assert_exports(builder.finish([small, *results]), {"x": np.array([value])})


def test_outputs_may_be_inputs_or_constants():
    builder = GraphBuilder()
    x = builder.input("x", (2,), I8)
    assert_exports(builder.finish([x, builder.constant([4], I32, "four")]), {"x": np.array([1, 2])})


def test_refusals_are_listed_by_layer_and_leave_no_file(tmp_path):
    class Opaque(Operator):
        name = "OPAQUE"

        def output_types(self, inputs):
            return tuple(inputs)

        def execute(self, context, inputs, results):
            return tuple(inputs)

    builder = GraphBuilder()
    y = builder.add(rescale(I8, Rounding.FLOAT64_AWAY), builder.input("x", IMAGE, I32), name="scaled")
    model = Model(builder.finish(builder.add_node(Opaque(), [y], ["blob"])))
    with pytest.raises(UnsupportedError, match=r"'scaled'.*'f64-away' rounding.*\n.*'blob'.*no equivalent"):
        model.save(tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())
