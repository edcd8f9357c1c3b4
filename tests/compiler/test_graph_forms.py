"""State, control flow, and graphs whose results are not made by an operator of their own."""

import numpy as np
import pytest

import npu_sim
from npu_sim.compiler.allocation.allocator import LiveRange, allocate, peak_usage
from npu_sim.ir import DType, GraphBuilder, ops
from tests.graphs import assert_same, target_with

TARGETS = ["reference", "ethos-u55-32"]


def values(*numbers):
    return np.array(numbers, np.int32)


def two_step_delay():
    """Gives the input of two runs ago, and keeps a running total. One state feeds another."""
    builder = GraphBuilder()
    x = builder.input("x", (2,), DType.INT32)
    newer, older, total = (
        builder.state(name, values(7, 7), DType.INT32) for name in ("newer", "older", "total")
    )
    builder.update_state(newer, x)
    builder.update_state(older, newer)
    summed = builder.add(ops.Add(), total, x, name="sum")
    builder.update_state(total, summed)
    return npu_sim.Model(builder.finish([builder.add(ops.Identity(), older, name="delayed"), summed]))


@pytest.mark.parametrize("target", TARGETS)
def test_state_carries_over_until_reset(target):
    model, state = two_step_delay(), {}
    emulator, steps = (
        npu_sim.Emulator(model, target, compiler="npu-sim"),
        np.arange(8, dtype=np.int32).reshape(4, 2),
    )
    expected = {
        "delayed": values([7, 7], [7, 7], [0, 1], [2, 3]),
        "sum": (7 + steps.cumsum(0)).astype(np.int32),
    }
    for at, x in enumerate(steps):
        wanted = {name: value[at] for name, value in expected.items()}
        assert_same(emulator.run({"x": x}), wanted)
        assert_same(npu_sim.evaluate(model, {"x": x}, state=state), wanted)
    emulator.reset()
    assert_same(emulator.run_batch({"x": steps}), expected)


def body(make):
    builder = GraphBuilder("body")
    count, data = builder.input("count", (1,), DType.INT32), builder.input("data", (600,), DType.INT32)
    return builder.finish(make(builder, count, data, builder.constant([1], DType.INT32)))


@pytest.mark.parametrize("target", [target_with(2048), target_with(1 << 16, "ethos-u55-32")])
@pytest.mark.parametrize("times", [0, 3])
def test_a_loop_and_a_branch_run_as_sub_programs(target, times):
    more = body(lambda b, count, data, one: [b.add(ops.GreaterEqual(), count, one)])
    double = body(lambda b, count, data, one: [b.add(ops.Sub(), count, one), b.add(ops.Add(), data, data)])
    negate = body(lambda b, count, data, one: [b.add(ops.Negate(), data)])
    keep = body(lambda b, count, data, one: [data])

    def main(builder, count, data, one):
        looped = builder.add_node(ops.WhileLoop(more, double), [count, data])
        ran = builder.add(ops.GreaterEqual(), count, one)
        return builder.add_node(ops.CondIf(negate, keep), [ran, *looped], ["y"])

    emulator, data = (
        npu_sim.Emulator(npu_sim.Model(body(main)), target, compiler="npu-sim"),
        np.arange(600, dtype=np.int32),
    )
    assert_same(emulator.run({"count": [times], "data": data}), {"y": -8 * data if times else data})
    assert 0 < emulator.estimate().sram_bytes <= target.memory.sram.size_bytes


@pytest.mark.parametrize("target", TARGETS)
def test_an_output_may_be_an_input_a_constant_or_part_of_either(target):
    builder = GraphBuilder()
    x, unused = builder.input("x", (2, 3), DType.INT32), builder.input("unused", (), DType.INT8)
    column = builder.add(ops.Slice((0, 1), (2, 1)), x, name="column")
    flat = builder.add(ops.Reshape((2,)), column, name="flat")
    model = npu_sim.Model(
        builder.finish([x, column, flat, builder.constant([4, 5], DType.INT32, "constant")])
    )
    given = values([1, 2, 3], [4, 5, 6])
    expected = {"x": given, "column": values([2], [5]), "flat": values(2, 5), "constant": values(4, 5)}
    assert_same(
        npu_sim.Emulator(model, target, compiler="npu-sim").run({"x": given, unused.name: 9}), expected
    )


def test_a_target_with_only_sram_counts_its_constants():
    builder = GraphBuilder()
    x = builder.input("x", (1000,), DType.INT32)
    model = npu_sim.Model(
        builder.finish([builder.add(ops.Add(), x, builder.constant(range(1000), DType.INT32))])
    )
    emulator = npu_sim.Emulator(model, target_with(1 << 16, **{"memory.external": "none"}))
    assert emulator.estimate().sram_bytes == 2 * 4000
    with pytest.raises(npu_sim.DoesNotFitError, match="needs 8,000 bytes"):
        npu_sim.Emulator(model, target_with(7999, **{"memory.external": "none"}))


@pytest.mark.parametrize("seed", range(10))
def test_blocks_alive_together_never_share_an_address(seed):
    rng = np.random.default_rng(seed)
    blocks = [
        LiveRange(int(rng.integers(1, 99)), range(at, at + int(rng.integers(1, 5))))
        for at in rng.integers(0, 20, 40)
    ]
    addresses = allocate(blocks, search=True)
    for moment in range(25):
        used = [
            a + n
            for a, block in zip(addresses, blocks, strict=True)
            if moment in block.lifetime
            for n in range(block.size)
        ]
        assert len(used) == len(set(used))
    assert (
        max(a + block.size for a, block in zip(addresses, blocks, strict=True)) <= 1.1 * peak_usage(blocks)[0]
    )
