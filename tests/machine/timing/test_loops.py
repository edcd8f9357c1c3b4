"""A loop is timed for all its turns. The MACs of an estimate count the runs of its convolution."""

from collections import Counter

import numpy as np
import pytest

import npu_sim
from npu_sim import limits
from npu_sim.ir import DType, GraphBuilder, ops
from npu_sim.machine.timing.estimate import estimate_program
from tests.ethosu import control_flow as flow
from tests.formats.mil.programs import save_text
from tests.support import shared

# The runs of the 1x1 convolution; a 3x3 one counts as nine.
CONSTANT = {
    "constant": 7,
    "strided": 4,
    "never": 1,
    "nested": 4 * 3,
    "triangular": 5 + 4 + 3 + 2,
    "continued": 8,
    "first_turn_differs": 1 + 3 * 2,
    "branch": 9,
    "loop_in_branch": 40,
}


def estimate(make, compiler="npu-sim", loop_count=None, target="reference"):
    emulator = npu_sim.Emulator(flow.model(make), target, compiler=compiler)
    return estimate_program(emulator.program, emulator.target, loop_count=loop_count)


@pytest.mark.parametrize("compiler", ["npu-sim", "cpu"])
@pytest.mark.parametrize("name", CONSTANT)
def test_a_count_that_follows_from_constants_ignores_the_given_one(name, compiler):
    found = estimate(flow.MODELS[name], compiler)
    assert not found.unbounded_loops
    assert found.macs == (CONSTANT[name] * flow.macs() if compiler == "npu-sim" else 0)
    assert estimate(flow.MODELS[name], compiler, loop_count=2).latency_ms == found.latency_ms
    assert max(each.end for each in found.timeline) == round(found.latency_ms * found.cycles_per_ms)


@pytest.mark.parametrize(("compiler", "target"), [("npu-sim", "alif-ensemble-he"), ("cpu", "reference")])
def test_each_turn_adds_the_same_time(compiler, target):
    one, two, many = (
        estimate(lambda b, i, x, turns=turns: flow.counted(b, 0, x, turns), compiler, target=target)
        for turns in (1, 2, 101)
    )
    for field in ("latency_ms", "npu_cycles", "host_ms", "driver_ms"):
        first, second, last = (getattr(each, field) for each in (one, two, many))
        assert last - first == pytest.approx(100 * (second - first))
    assert many.latency_ms > 40 * one.latency_ms
    assert "101 turns are counted" in many.notes[0]


@pytest.mark.parametrize(("name", "each_turn"), [("on_data", 1), ("constant_in_data", 3)])
def test_a_count_that_depends_on_data_is_unbounded_unless_it_is_given(name, each_turn):
    found = estimate(flow.MODELS[name])
    assert len(found.unbounded_loops) == len(found.to_dict()["unbounded_loops"]) == 1
    assert "unbounded" in found.notes[0]
    for turns in (0, 6, 10**9):
        given = estimate(flow.MODELS[name], loop_count=turns)
        assert (given.unbounded_loops, given.macs) == ((), turns * each_turn * flow.macs())
    with pytest.raises(npu_sim.InputError, match="0 or more"):
        estimate(flow.MODELS[name], loop_count=-1)


def test_a_counter_that_data_may_change_in_a_later_turn_is_unbounded():
    def body(b, i, x):
        late = b.add(ops.Greater(), i, flow.number(b, 2))
        skip = flow.graph(lambda b, i, x: [b.add(ops.Add(), i, flow.number(b, 1))])
        stay = flow.graph(lambda b, i, x: [i])
        on_data = flow.graph(
            lambda b, i, x: b.add_node(
                ops.CondIf(skip, stay), [b.add(ops.Cast(DType.BOOL), corner_of(b, x)), i, x]
            )
        )
        return [b.add_node(ops.CondIf(on_data, skip), [late, i, x])[0], flow.work(b, x)]

    def corner_of(b, x):
        return b.add(ops.Reshape((1,)), b.add(ops.Slice((0,) * 4, (1,) * 4), x))

    def main(b, i, x):
        condition = flow.graph(lambda b, i, x: [b.add(ops.Greater(), flow.number(b, 9), i)])
        return b.add_node(ops.WhileLoop(condition, flow.graph(body)), [flow.number(b, 0), x])[1]

    assert estimate(main).unbounded_loops
    assert [estimate(main, loop_count=turns).macs // flow.macs() for turns in (1, 20)] == [4, 20]


def test_an_unbounded_loop_on_the_cheaper_side_of_a_branch_is_not_hidden():
    def main(b, i, x):
        return flow.on_sign(b, i, x, flow.MODELS["loop_in_branch"], flow.MODELS["on_data"])

    assert estimate(main).unbounded_loops
    assert estimate(main, loop_count=500).macs == 500 * flow.macs()


def test_state_is_not_a_constant():
    b = GraphBuilder()
    start = b.state("start", np.zeros(1), DType.INT32)
    end, y = flow.loop(b, start, b.input("x", flow.SHAPE, DType.INT8), 5)
    b.update_state(start, b.add(ops.Negate(), end))
    assert npu_sim.Emulator(npu_sim.Model(b.finish([y])), compiler="npu-sim").estimate().unbounded_loops


def test_the_search_for_a_count_ends(monkeypatch):
    monkeypatch.setattr(limits, "LOOP_ITERATIONS", 50)

    def endless(b, i, x):
        return flow.counted(b, 0, x, 1, stride=0)

    for loop_count in (None, 10):
        found = estimate(endless, loop_count=loop_count)
        assert found.unbounded_loops
        assert found.macs > 50 * flow.macs()
    assert estimate(endless, loop_count=70).macs == 70 * flow.macs()


def test_an_inner_loop_that_always_starts_alike_is_followed_once(monkeypatch):
    monkeypatch.setattr(limits, "LOOP_ITERATIONS", 50)
    found = estimate(
        lambda b, i, x: flow.counted(b, 0, x, 20, step=lambda b, i, x: flow.counted(b, 0, x, 20))
    )
    assert (found.unbounded_loops, found.macs) == ((), 400 * flow.macs())


def macs_executed(emulator, sample):
    executed = Counter()
    emulator.run(sample, observer=lambda done: executed.update(macs=done.command.work.macs))
    return executed["macs"]


@pytest.mark.parametrize("seed", range(10))
def test_an_estimate_counts_the_operations_that_a_run_executes(seed):
    emulator = npu_sim.Emulator(flow.random_model(seed), "reference", compiler="npu-sim")
    assert not emulator.estimate().unbounded_loops
    assert emulator.estimate().macs == macs_executed(emulator, flow.samples(0)[0])


def test_a_tflite_loop_of_a_thousand_turns():
    model = npu_sim.load(shared("faults/loop1000.tflite"))
    found = npu_sim.Emulator(model, "ethos-u55-128", compiler="npu-sim").estimate()
    assert "1,000 turns" in found.notes[0]
    assert found.latency_ms > 10


def test_a_mil_loop(tmp_path):
    def estimated(limit):
        half = "tensor<fp16, [4]>"
        statements = f"""int32 count, {half} y = while_loop(loop_vars = (int32(0), x))
            (int32 i, {half} a) {{ bool more = less(x = i, y = {limit}); }} -> (more)
            (int32 j, {half} b) {{ int32 k = add(x = j, y = int32(1));
                {half} c = add(x = b, y = x); }} -> (k, c);"""
        model = npu_sim.load(save_text(tmp_path, f"{half} x, int32 n", statements))
        return npu_sim.Emulator(model, "reference-fp16", compiler="npu-sim").estimate()

    few, more, most = (estimated(f"int32({turns})").latency_ms for turns in (200, 201, 700))
    assert more > few
    assert most - few == pytest.approx(500 * (more - few))
    assert estimated("n").unbounded_loops
