"""Rules and results at the edges, where the reference model is silent or not an oracle."""

import numpy as np
import pytest

import npu_sim
from npu_sim import limits
from npu_sim.fixedpoint.datapath import Datapath
from npu_sim.formats.datasets import seeded_dataset
from npu_sim.formats.tosa import operators, schema
from npu_sim.ir import DType, GraphBuilder, RuleError, TensorType, ops
from tests.formats.tosa.support import result, single
from tests.support import MODELS

I8, I16, I32, F32 = DType.INT8, DType.INT16, DType.INT32, DType.FP32
ONE = np.ones((1, 1, 1, 1))


def test_every_operator_of_1_0_is_implemented_read_apart_or_refused():
    others = "CONST CONST_SHAPE VARIABLE VARIABLE_READ VARIABLE_WRITE FFT2D RFFT2D CUSTOM"
    assert schema.ATTRIBUTES.keys() - operators.CLASSES.keys() == set(others.split())


@pytest.mark.parametrize(("overflow", "expected"), [("wrap", -(2**31)), ("saturate", 2**31 - 1)])
def test_a_bias_that_overflows_the_accumulator_is_reported(overflow, expected):
    model, inputs = single(ops.Conv2d(), (ONE, I8), (ONE, I8), ([2**31 - 1], I32))
    with pytest.warns(npu_sim.HazardWarning, match="'y'.*32-bit accumulator overflowed"):
        assert npu_sim.evaluate(model, inputs, Datapath(overflow=overflow))["y"].item() == expected


@pytest.mark.parametrize(
    ("operator", "operands", "message"),
    [
        (ops.Add(), [([2**31 - 1], I32), ([1], I32)], "overflowed int32"),
        (ops.Negate(), [([-(2**31)], I32)], "overflowed int32"),
        (ops.Mul(1), [([2**20], I32), ([2**20], I32)], "overflowed int32"),
        (ops.Pow(), [([-1], F32), ([2], F32)], "negative"),
        (ops.Cast(I8), [([np.nan], F32)], "NaN"),
        (ops.Rescale(dtype=I8, multiplier=(1,), shift=(4,)), [([8], I16)], "too large"),
        (ops.Table((-32768, 32767, *[0] * 511)), [([-32768], I16)], "differ by more than int16"),
        (ops.Scatter(), [([[[0]]], I8), ([[0, 0]], I32), ([[[1], [2]]], I8)], "occurred twice"),
    ],
)
def test_a_broken_require_with_a_result_is_a_warning(operator, operands, message):
    with pytest.warns(npu_sim.HazardWarning, match=f"{message}.*unpredictable"):
        result(operator, *operands)


@pytest.mark.parametrize(
    ("operator", "operands", "message"),
    [
        (ops.IntDiv(), [([1], I32), ([0], I32)], "must not be zero"),
        (ops.ArithmeticRightShift(), [([1], I8), ([8], I8)], "from 0 to 7, but found 8"),
        (ops.Gather(), [([[[0]]], I8), ([[-1]], I32)], "from 0 to 0, but found -1"),
    ],
)
def test_a_broken_require_without_a_result_is_an_error(operator, operands, message):
    with pytest.raises(npu_sim.UnpredictableError, match=f"'y'.*{message}"):
        result(operator, *operands)


@pytest.mark.parametrize(
    ("operator", "shape", "dtype", "message"),
    [
        (ops.Negate(input_zp=1), (1,), I16, "must be 0 for int16"),
        (ops.Transpose(()), (), I8, "rank 1 or more"),
        (ops.Reshape((1,)), (1,), DType.INT48, "not int48"),
        (ops.Cast(F32), (1,), DType.BOOL, "cannot cast bool to fp32"),
        (ops.Rescale(dtype=I8, multiplier=(1,), shift=(9,)), (1,), DType.INT48, "16-bit multiplier"),
        (ops.Resize(scale=(1, 16, 1, 1)), (1, 17, 1, 1), I8, "above 1/16"),
    ],
)
def test_what_has_a_meaning_may_still_be_illegal_tosa(operator, shape, dtype, message):
    assert operator.output_types([TensorType(shape, dtype)])
    with pytest.raises(RuleError, match=message):
        operator.check_tosa([TensorType(shape, dtype)])


def test_padding_far_larger_than_memory_is_not_built():
    operator = ops.Conv2d(pad=(10**6,) * 4, stride=(10**6, 10**6))
    found = result(operator, (3 * ONE, I8), (2 * ONE, I8), ([1], I32))
    assert found.ravel().tolist() == [1, 1, 1, 1, 7, 1, 1, 1, 1]


def test_a_rounding_shift_is_exact_for_int64():
    values, counts = [2**63 - 1, -(2**63), 2**62 + 1, -3], [1, 63, 0, 1]
    found = result(ops.ArithmeticRightShift(True), (values, DType.INT64), (counts, DType.INT64))
    assert found.tolist() == [2**62, -1, 2**62 + 1, -1]


def test_nan_modes():
    values = ([np.nan, 1, 3, np.nan], F32)
    assert np.isnan(result(ops.ReduceMax(0), values))
    assert result(ops.ReduceMax(0, ignore_nan=True), values) == 3
    assert [result(ops.ArgMax(0, ignore), values) for ignore in (False, True)] == [0, 2]


def test_a_loop_that_never_ends_is_stopped(monkeypatch):
    def body():
        inner = GraphBuilder()
        return inner.finish([inner.input("go", (), DType.BOOL)])

    builder = GraphBuilder()
    outputs = builder.add_node(ops.WhileLoop(body(), body()), [builder.constant(True, DType.BOOL)])
    monkeypatch.setattr(limits, "LOOP_ITERATIONS", 10)
    with pytest.raises(npu_sim.LimitError, match="within 10 iterations"):
        npu_sim.evaluate(npu_sim.Model(builder.finish(outputs)), {})


@pytest.mark.filterwarnings("ignore::npu_sim.errors.HazardWarning")
def test_a_shift_that_an_overflow_made_negative_still_gives_a_result():
    model = npu_sim.load(MODELS / "tiny_cnn_int8.tflite")
    emulator = npu_sim.Emulator(model, npu_sim.load_target("reference", {"datapath.accumulator_bits": 16}))
    dataset = seeded_dataset(model.graph, 10)
    (batched,) = emulator.run_batch(next(dataset.batches())).values()
    assert any("was clipped" in hazard.rule for hazard in emulator.hazards)
    for sample, expected in zip(dataset, batched, strict=True):
        for outputs in (emulator.run(sample), npu_sim.evaluate(model, sample, emulator.target.datapath)):
            np.testing.assert_array_equal(*outputs.values(), expected)
