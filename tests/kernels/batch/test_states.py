"""Graphs with states take their samples in order, and carry the states from one call to the next."""

import numpy as np
import pytest

import npu_sim
from npu_sim.formats.values import random_inputs
from npu_sim.ir import Context, DType, GraphBuilder, ops
from npu_sim.ir.ops.interpreter import run_graph
from npu_sim.kernels.batch import runner as runner_module
from npu_sim.kernels.batch.runner import BatchRunner
from npu_sim.kernels.routine import Routine
from tests.kernels.cases import FASTEST, Case, every_instruction_set
from tests.support import shared


def agree_in_order(runner, inputs, cuts=()):
    """Runs the samples in several calls. Gives the hazards."""
    plain, fast, wanted_state, state = Context(), Context(), {}, {}
    wanted = [run_graph(runner.graph, sample, plain, wanted_state) for sample in zip(*inputs, strict=True)]
    calls = zip(*(np.split(values, cuts) for values in inputs), strict=True)
    found = zip(*[runner.run(call, fast, state) for call in calls], strict=True)
    np.testing.assert_equal(list(map(np.concatenate, found)), list(map(np.stack, zip(*wanted, strict=True))))
    np.testing.assert_equal(state, wanted_state)
    assert set(fast.hazards) == set(plain.hazards)
    return fast.hazards


def recurrence(case, plain_operator=False):
    """An update or an output may be any tensor: a result, the input, a constant or another state."""
    shape, dtype = (case.pick(1, 3), case.pick(1, 20, 70)), case.pick(DType.INT8, DType.INT16, DType.INT32)
    states = [case.builder.state("state", case.values(shape, dtype), dtype) for _ in range(case.number(1, 4))]
    made = [case.input(shape, dtype), case.constant(shape, dtype), *states]
    for _ in range(case.number(0, 4)):
        mixed = case.add(case.pick(ops.BitwiseXor(), ops.BitwiseOr()), case.pick(*made), case.pick(*made))
        made.append(case.add(ops.Reverse(1), mixed))
        if plain_operator:
            made.append(case.add(ops.Cast(dtype), case.add(ops.ArgSort(1), made[-1])))
    for state in states:
        case.builder.update_state(state, case.pick(*made))
    return case.builder.finish([case.pick(*made), made[-1]])


@pytest.mark.parametrize("instruction_set", [FASTEST, None])
@pytest.mark.parametrize("plain_operator", [False, True])
def test_random_recurrences(plain_operator, instruction_set, monkeypatch):
    monkeypatch.setattr(runner_module, "_CHUNK_ELEMENTS", 200)
    for seed in range(30):
        case = Case(seed)
        graph = recurrence(case, plain_operator)
        runner, (data,) = BatchRunner(graph, None, 2, instruction_set), graph.inputs
        if not instruction_set:
            runner._plan_for = lambda count, runner=runner: runner._plain
        agree_in_order(runner, [np.stack([case.values(data.shape, data.dtype) for _ in range(9)])], [1, 1, 5])
        if instruction_set and not plain_operator:
            assert [bool(partition.builder) for partition in runner.partitions] == [True]


def running_total(dtype=DType.INT32):
    builder = GraphBuilder()
    total = builder.state("total", np.zeros(4), dtype)
    following = builder.add(ops.Add(), total, builder.input("x", (4,), dtype))
    builder.update_state(total, following)
    return builder.finish([following])


def test_a_state_that_overflows_midway_is_reported_once():
    values = np.ones((10, 4), np.int32)
    values[[3, 6], 1] = 1 << 30
    hazards = agree_in_order(BatchRunner(running_total(), None, 1, FASTEST), [values])
    assert [hazard.count for hazard in hazards] == [1]


def test_many_steps_are_one_native_call(monkeypatch):
    counts, run = [], Routine.run
    monkeypatch.setattr(Routine, "run", lambda self, *rest: counts.append(rest[1]) or run(self, *rest))
    agree_in_order(BatchRunner(running_total(), None, 1, FASTEST), [np.ones((50, 4), np.int32)])
    assert counts == [50]


@every_instruction_set
@pytest.mark.parametrize(
    "name", ["dtln_noise_suppression", pytest.param("trained_lstm_int8", marks=pytest.mark.long)]
)
def test_public_models_run_wholly_on_the_kernels(name, instruction_set):
    graph, random = npu_sim.load(shared(f"corpus/tflite/{name}.tflite")).graph, np.random.default_rng(0)
    samples = [random_inputs(graph, random, spread).values() for spread in (1, 0.3, 0.05, 1)]
    runner = BatchRunner(graph, None, 1, instruction_set)
    assert agree_in_order(runner, list(map(np.stack, zip(*samples, strict=True))), [3]) == []
    assert [bool(partition.builder) for partition in runner.partitions] == [True]


@pytest.mark.parametrize("compiler", ["npu-sim", "cpu"])
def test_run_and_run_batch_share_the_states(compiler):
    for seed in range(12):
        case = Case(seed)
        graph = recurrence(case)
        (data,), state = graph.inputs, {}
        emulator = npu_sim.Emulator(npu_sim.Model(graph), "reference", compiler)
        for count in (3, None, 0, 2, "reset", 2, None):
            if count == "reset":
                emulator.reset()
                state.clear()
                continue
            values = case.values((1 if count is None else count, *data.shape), data.dtype)
            wanted = [run_graph(graph, [sample], Context(), state)[-1] for sample in values]
            found = (
                emulator.run({data.name: values[0]})
                if count is None
                else emulator.run_batch({data.name: values})
            )
            np.testing.assert_array_equal([*found.values()][-1].ravel(), np.ravel(wanted), f"seed {seed}")
