"""The quick evaluator against the reference operators, and the statistics that are gathered through it."""

import math
import tracemalloc

import numpy as np
import pytest

import npu_sim
from npu_sim.formats.datasets import array_dataset
from npu_sim.formats.kit import activations, floats
from npu_sim.ir import Context, DType, GraphBuilder, ops
from npu_sim.ir.ops.interpreter import all_values, run_node
from npu_sim.quantizer.calibration import calibrate
from npu_sim.quantizer.evaluation import Evaluator, compute
from npu_sim.quantizer.output_errors import output_errors
from npu_sim.quantizer.preparation import prepare
from tests.graphs import inputs_for, random_convolution, random_network
from tests.quantizer.support import SCHEMES, gaussian, model_of, output_sqnr
from tests.quantizer.test_random_graphs import random_model

WINDOW = {"pad": (2, 1, 0, 3), "stride": (2, 3), "dilation": (2, 1)}
CASES = [
    (ops.Conv2d(**WINDOW), (2, 10, 8, 5), (7, 3, 2, 5), (7,)),
    (ops.Conv2d(pad=(1, 1, 1, 1)), (1, 70, 60, 40), (3, 3, 3, 40), (1,)),
    (ops.Conv2d(pad=(3000,) * 4, stride=(3000, 3000)), (1, 1, 1, 2), (3, 1, 1, 2), (3,)),
    (ops.Conv3d(pad=(1, 0, 0, 1, 1, 1), stride=(1, 2, 1)), (1, 4, 5, 3, 2), (3, 2, 2, 3, 2), (3,)),
    (ops.DepthwiseConv2d(**WINDOW), (2, 10, 8, 5), (3, 2, 5, 2), (10,)),
    (ops.TransposeConv2d(out_pad=(-1, 1, 0, -1), stride=(2, 3)), (2, 4, 5, 6), (3, 3, 4, 6), (3,)),
    (ops.MatMul(), (3, 700, 9), (3, 9, 600)),
    (ops.MatMul(), (1, 2, 1300), (1, 1300, 3)),
]


def node_of(operator, values):
    builder = GraphBuilder()
    dtypes = {"float32": DType.FP32, "int8": DType.INT8, "int16": DType.INT16, "int32": DType.INT32}
    tensors = [builder.input("x", each.shape, dtypes.get(each.dtype.name, DType.INT48)) for each in values]
    return builder.finish([builder.add(operator, *tensors)]).nodes[0]


def both(operator, values):
    node = node_of(operator, values)
    (ours,), (reference,) = compute(node, values), run_node(node, values, Context())
    assert (ours.dtype, ours.shape) == (reference.dtype, reference.shape)
    return ours, reference


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0].name)
def test_a_float_sum_is_the_reference_to_within_rounding(case):
    rng = np.random.default_rng(0)
    ours, reference = both(case[0], [rng.standard_normal(shape, np.float32) for shape in case[1:]])
    np.testing.assert_allclose(ours, reference, atol=2e-6 * np.abs(reference).max(), rtol=0)


@pytest.mark.parametrize("dtype", [np.int8, np.int16])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0].name)
def test_an_integer_sum_is_exact_even_where_every_product_is_large(case, dtype):
    rng, is_matmul = np.random.default_rng(0), len(case) == 3
    types = (dtype, dtype) if is_matmul else (dtype, np.int8, np.int32 if dtype is np.int8 else np.int64)
    tops = (np.iinfo(dtype).max, np.iinfo(types[1]).max, 1000)
    values = [
        (top - rng.integers(3, size=s)).astype(t) for s, t, top in zip(case[1:], types, tops, strict=False)
    ]
    zero_points = dict.fromkeys(("a_zp", "b_zp") if is_matmul else ("input_zp", "weight_zp"), -128)
    operator = type(case[0])(**vars(case[0]) | (zero_points if dtype is np.int8 else {}))
    np.testing.assert_array_equal(*both(operator, values))


def test_large_elementwise_operands_broadcast_across_blocks():
    rng = np.random.default_rng(0)
    left, right = (rng.integers(-9999, 9999, shape, np.int32) for shape in ((3, 1, 400), (1, 200, 400)))
    np.testing.assert_array_equal(*both(ops.Mul(shift=3), [left, right]))
    by_channel = ops.Rescale(dtype=DType.INT8, multiplier=tuple(range(1000, 1400)), shift=(17,) * 400)
    np.testing.assert_array_equal(*both(by_channel, [right]))


def test_erf_is_as_near_as_float32_allows():
    values = np.float32([*np.linspace(-6, 6, 50_001), 1e-12, np.inf, -np.inf, np.nan])
    np.testing.assert_allclose(*both(ops.Erf(), [values]), rtol=4e-7)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("build", [random_convolution, random_network])
def test_an_integer_graph_has_the_reference_bits(build, seed):
    model = build(seed)
    sample = inputs_for(model, seed)
    np.testing.assert_equal(
        Evaluator(model.graph).run(sample), list(npu_sim.evaluate(model, sample).values())
    )


@pytest.mark.parametrize("percentile", [100, 99.9, 90])
def test_ranges_and_channel_statistics_are_numpy_s(percentile):
    builder, rng = GraphBuilder(), np.random.default_rng(1)
    x = builder.input("x", (1, 150, 100, 6), DType.FP32)
    constants = (builder.constant(rng.standard_normal(shape), DType.FP32) for shape in ((4, 1, 1, 6), (4,)))
    graph = builder.finish([builder.add(ops.Conv2d(), x, *constants)])
    samples = (rng.standard_normal((3, *x.shape)) * np.arange(1, 7) + np.arange(6)).astype(np.float32)
    found = calibrate(graph, array_dataset(graph, {"x": samples}), percentile, lambda done: None)
    ordered, left_out = np.sort(samples, None), math.floor(samples.size * (100 - percentile) / 100)
    assert found.ranges[x][:2] == (ordered[left_out], ordered[-1 - left_out])
    rows = samples.reshape(-1, 6).astype(np.float64)
    np.testing.assert_allclose(found.channels[x], [rows.min(0), rows.max(0), rows.mean(0), rows.var(0)])


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("seed", range(3))
def test_both_measures_of_the_outputs_agree_with_the_reference_operators(seed, scheme):
    model = random_model(seed)
    samples, graph = gaussian(model, 3, seed), prepare(model.graph)
    small = npu_sim.quantize(model, samples, scheme)
    wanted = pytest.approx(output_sqnr(model, small, samples), abs=0.05)
    assert min(each.sqnr_db for each in npu_sim.quantization_report(model, small, samples).outputs) == wanted
    assert (
        min(each.sqnr_db for each in output_errors(graph, small.graph, array_dataset(graph, samples)))
        == wanted
    )


def test_memory_does_not_grow_with_the_depth():
    def peak(depth):
        def network(x):
            for _ in range(depth):
                x = activations.tanh(x) + x.transpose(1, 0)
            return x

        model = model_of(network, (256, 256))
        samples = gaussian(model, 1, 0)
        tracemalloc.start()
        try:
            npu_sim.quantization_report(model, npu_sim.quantize(model, samples, "int8"), samples)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1)
    assert peak(24) < 1.5 * peak(3)


def test_the_stream_names_every_variable_tensor_once():
    model = random_network(3)
    sample = inputs_for(model)
    wanted = all_values(model.graph, list(sample.values()), Context(), {})
    assert [tensor for tensor, _ in Evaluator(model.graph).stream(sample)] == list(wanted)


def test_masked_scores_count_neither_as_signal_nor_as_error():
    model = model_of(lambda x, mask: floats.softmax(x + (1 - mask) * -1e4), (4, 16), (1, 16))
    samples = gaussian(model, 8, 0)
    samples["x1"] = np.float32(np.arange(16) < np.arange(8, 16).reshape(8, 1, 1))
    report = npu_sim.quantization_report(model, npu_sim.quantize(model, samples, "int8"), samples)
    masked = next(row for row in report.layers if row.kind == "ADD" and row.max_error)
    assert masked.sqnr_db == pytest.approx(report.inputs[0].sqnr_db, abs=1)
