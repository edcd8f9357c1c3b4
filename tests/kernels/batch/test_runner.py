"""Whole graphs on many samples: mixed stages, threads, hazards and memory."""

import tracemalloc

import numpy as np
import pytest

from npu_sim.fixedpoint.datapath import Datapath
from npu_sim.ir import Context, DType, GraphBuilder, ops
from npu_sim.kernels.batch import runner as runner_module
from npu_sim.kernels.batch.runner import BatchRunner
from tests.kernels.cases import FASTEST, Case, agree
from tests.kernels.test_kernels import LAYERS


def network(case):
    """A residual block, an operator without a kernel, and more kernels; values outlive a partition."""

    def convolve(data, channels):
        weights = case.add(
            ops.Reshape((channels, 3, 3, data.shape[-1])),
            case.constant((channels * 9 * data.shape[-1],), DType.INT8),
        )
        sums = case.add(
            ops.Conv2d(pad=(1, 1, 1, 1), input_zp=5), data, weights, case.constant((channels,), DType.INT32)
        )
        return case.add(ops.Rescale(dtype=DType.INT8, multiplier=(1 << 30,), shift=(39,)), sums)

    data = case.input((1, 6, 6, 5), DType.INT8)
    first = convolve(data, 20)
    joined = case.add(ops.BitwiseXor(), first, convolve(first, 20))
    peaks = case.add(ops.ArgSort(3), joined)
    last = convolve(case.add(ops.Concat(3), first, case.add(ops.Cast(DType.INT8), peaks)), 3)
    return [last, joined, data, case.constant((2,), DType.INT8), last]


def samples_for(graph, count):
    return [np.random.default_rng(0).integers(-128, 128, (count, *t.shape), np.int8) for t in graph.inputs]


@pytest.fixture
def graph():
    case = Case(0)
    case.values = lambda shape, dtype: case.random.integers(-100, 100, shape)
    return case.builder.finish(network(case))


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("count", [1, 2, 49, 101])
def test_stages_chunks_and_threads(graph, count, threads, monkeypatch):
    monkeypatch.setattr(runner_module, "_PLAIN_CHUNK_ELEMENTS", 60 * 720)
    runner = BatchRunner(graph, None, threads, FASTEST)
    assert agree(runner, samples_for(graph, count)) == []
    assert [bool(partition.builder) for partition in runner.partitions] == [True, False, True]


@pytest.mark.parametrize("threads", [1, 2])
def test_kernels_count_a_narrow_accumulator_s_overflows(graph, threads):
    runner = BatchRunner(graph, Datapath(accumulator_bits=16), threads, FASTEST)
    assert len(agree(runner, samples_for(graph, 7))) == 3


def test_a_stage_that_gives_up_is_run_plainly_in_parts(monkeypatch):
    monkeypatch.setattr(runner_module, "_PLAIN_CHUNK_ELEMENTS", 12)
    builder = GraphBuilder()
    data = builder.input("x", (4,), DType.INT32)
    runner = BatchRunner(builder.finish([builder.add(ops.Add(), data, data)]), None, 1, FASTEST)
    values = np.arange(40, dtype=np.int32).reshape(10, 4)
    values[7, 1] = 1 << 30
    assert [hazard.count for hazard in agree(runner, [values])] == [1]


def test_no_samples_and_strided_samples(graph):
    runner, (values,) = BatchRunner(graph, None, 2, FASTEST), samples_for(graph, 6)
    assert [each.shape for each in runner.run([values[:0]], Context())] == [
        (0, *t.shape) for t in graph.outputs
    ]
    agree(runner, [np.asfortranarray(values)[::-2]])


def test_a_context_that_meters_sees_every_sum(graph):
    class Meter(Context):
        sums = 0

        def accumulated(self, exact, dtype):
            self.sums += exact.size
            return super().accumulated(exact, dtype)

    meter = Meter()
    BatchRunner(graph, None, 2, FASTEST).run(samples_for(graph, 3), meter)
    assert meter.sums == 3 * 36 * (20 + 20 + 3)


def test_control_flow_goes_sample_by_sample():
    def body(operator):
        inner = GraphBuilder()
        return inner.finish([inner.add(operator, inner.input("x", (), DType.INT32))])

    builder = GraphBuilder()
    data = builder.input("x", (), DType.INT32)
    positive = builder.add(ops.Greater(), data, builder.constant(0, DType.INT32))
    (result,) = builder.add_node(ops.CondIf(body(ops.Clz()), body(ops.Abs())), [positive, data])
    runner = BatchRunner(builder.finish([builder.add(ops.Add(), result, data)]), None, 2, FASTEST)
    agree(runner, [np.arange(-4, 5, dtype=np.int32)])


def test_ten_times_the_samples_take_no_more_working_memory(graph):
    runner = BatchRunner(graph, None, 1, FASTEST)

    def working_bytes(count):
        inputs = samples_for(graph, count)
        tracemalloc.start()
        outputs = runner.run(inputs, Context())
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak - sum(each.nbytes for each in outputs)

    working_bytes(1)
    assert working_bytes(7000) < 1.2 * working_bytes(700)


@pytest.mark.parametrize("name", LAYERS)
def test_plain_operators_on_many_samples_at_once(name):
    for seed in range(12):
        case = Case(seed)
        made = LAYERS[name](case)
        graph = case.builder.finish(made if isinstance(made, list) else [made])
        runner = BatchRunner(graph)
        runner._plan_for = lambda count, runner=runner: runner._plain
        agree(runner, [np.stack([case.values(t.shape, t.dtype) for _ in range(3)]) for t in graph.inputs])
