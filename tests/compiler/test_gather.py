"""A GATHER costs what its rows cost, whatever the size of its table."""

import numpy as np
import pytest

import npu_sim
from npu_sim.ir import DType, GraphBuilder, ops
from npu_sim.machine.target_audit import audit_on_target
from tests.graphs import assert_same, inputs_for
from tests.random_targets import random_target


def lookup(rows, dtype=DType.INT8, planes=1, depth=48, is_computed=False):
    builder = GraphBuilder()
    indices = builder.input("tokens", (planes, 8), DType.INT32)
    if is_computed:
        wider = builder.add(
            ops.Clamp(0, dtype.range[1]), builder.input("x", (planes, rows + 1, depth + 3), dtype)
        )
        table = builder.add(ops.Slice((0, 1, 2), (planes, rows, depth)), wider)
    else:
        table = builder.constant(np.random.default_rng(0).integers(-99, 99, (planes, rows, depth)), dtype)
    found = builder.add(ops.Gather(), table, indices, name="rows")
    return npu_sim.Model(builder.finish([builder.add(ops.Clamp(0, dtype.range[1]), found)]))


@pytest.mark.parametrize("target", ["reference", "ethos-u85-256"])
def test_the_size_of_the_table_changes_only_the_constants(target):
    small, large = (npu_sim.Emulator(lookup(rows), target, "npu-sim").estimate() for rows in (100, 30_000))
    assert (large.npu_cycles, large.sram_bytes) == (small.npu_cycles, small.sram_bytes)
    assert large.external_bytes - small.external_bytes == pytest.approx(29_900 * 48, abs=256)
    (gather,) = (layer for layer in large.layers if layer.kind == "GATHER")
    assert gather.runs_on == "npu"
    assert 2 * 8 * 48 <= sum(gather.bytes_moved.values()) < 4 * 8 * 48


@pytest.mark.parametrize("seed", range(12))
def test_the_rows_are_right_on_any_target(seed):
    dtype, planes = (DType.INT8, DType.INT16)[seed % 2], 1 + seed % 3
    model = lookup(5 if seed == 11 else 40, dtype, planes, depth=1 + 2 * seed, is_computed=seed % 4 > 1)
    target = random_target(seed) if seed > 1 else npu_sim.load_target("reference")
    emulator, inputs = npu_sim.Emulator(model, target, "npu-sim"), inputs_for(model, seed)
    audit_on_target(emulator.program, target)
    assert_same(emulator.run(inputs), npu_sim.evaluate(model, inputs))


def test_an_index_beyond_the_table_is_refused():
    with pytest.raises(npu_sim.UnpredictableError, match="from 0 to 99, but found 100"):
        npu_sim.Emulator(lookup(100), "reference").run({"tokens": np.full((1, 8), 100)})
