import contextlib
import itertools
import re
from dataclasses import replace

import numpy as np
import pytest

import npu_sim
from npu_sim.fixedpoint.accumulator import bits_needed
from npu_sim.formats.datasets import seeded_dataset
from npu_sim.ir import Context, DType, GraphBuilder, Layer, ops
from npu_sim.ir.ops.interpreter import run_graph
from npu_sim.report.headroom import on_terminal
from npu_sim.report.tables import as_text
from tests.cli.running import cli
from tests.support import MODELS
from tests.vectors.support import CNN, DENSE
from tools.examples import wide_rescale
from tools.examples.tosa_examples import rescale


def overflowing_layers(model, sample, bits):
    """By the plain operators, which share nothing with the report's run but their definitions."""
    context = Context(npu_sim.Datapath(accumulator_bits=bits))
    with contextlib.suppress(npu_sim.UnpredictableError):
        run_graph(model.graph, list(sample.values()), context)
    return [hazard.layer for hazard in context.hazards if "accumulator overflowed" in hazard.rule]


@pytest.mark.parametrize(
    "name", ["wide", "conv3d_int48.tosa", "fully_connected.tosa", "ds_cnn.tosa", CNN.name]
)
def test_a_layer_overflows_at_one_bit_less_than_it_used(name):
    model = wide_rescale.build() if name == "wide" else npu_sim.load(MODELS / name)
    sample, widest = next(iter(seeded_dataset(model.graph, 1))), 0
    rows = [row for row in npu_sim.measure_headroom(model, sample).layers if row.used_bits]
    assert rows
    for row in rows:
        assert row.used_bits <= row.worst_case_bits
        # An overflow in an earlier layer would change this one's inputs.
        if row.used_bits > widest:
            assert overflowing_layers(model, sample, row.used_bits - 1)[0] == row.layer
            assert row.layer not in overflowing_layers(model, sample, row.used_bits)
        widest = max(widest, row.used_bits)


@pytest.mark.parametrize("seed", range(8))
def test_the_worst_case_is_that_of_trying_every_corner(seed):
    builder, rng = GraphBuilder(), np.random.default_rng(seed)
    x = builder.input("x", (1, 2, 2, 2), DType.INT8)
    weights = builder.constant(rng.integers(-127, 128, (2, 3, 3, 2)) >> seed % 4, DType.INT8)
    bias = builder.constant(rng.integers(-30000, 30000, 2), DType.INT32)
    convolution = ops.Conv2d(input_zp=int(rng.integers(-128, 128)), pad=(1, 1, 1, 1))
    model = npu_sim.Model(builder.finish([builder.add(convolution, x, weights, bias, name="y")]))
    corners = np.reshape(list(itertools.product([-128, 127], repeat=8)), (-1, *x.shape))
    sums = np.array([npu_sim.evaluate(model, {"x": corner})["y"] for corner in corners])
    assert npu_sim.measure_headroom(model, samples=1).worst_case_bits == bits_needed(
        int(sums.min()), int(sums.max())
    )


def test_tiling_does_not_change_the_report():
    model, small = npu_sim.load(CNN), npu_sim.load_target("reference", {"memory.sram.size_bytes": 256})
    whole, split = (npu_sim.measure_headroom(model, samples=1, target=target) for target in (None, small))
    assert [(row.used_bits, row.worst_case_bits) for row in split.layers] == [
        (row.used_bits, row.worst_case_bits) for row in whole.layers
    ]


def test_saturation_is_counted_on_each_side():
    builder = GraphBuilder()
    x = builder.input("x", (6,), DType.INT16)
    model = npu_sim.Model(builder.finish([builder.add(rescale(DType.INT8, 1.0), x)]))
    (row,) = npu_sim.measure_headroom(model, {"x": [-129, -128, 0, 127, 128, 999]}).layers
    assert (row.saturated_low, row.saturated_high, row.narrowed, row.used_bits) == (1, 2, 6, None)


def test_the_command_shows_what_a_datapath_costs():
    model = npu_sim.load(DENSE)
    found = cli("headroom", DENSE, "--set", "datapath.rounding=truncate", "--json").json
    truncating = npu_sim.Datapath(rounding="truncate")
    differing = sum(
        np.count_nonzero(
            npu_sim.evaluate(model, x)["logits"] != npu_sim.evaluate(model, x, truncating)["logits"]
        )
        for x in seeded_dataset(model.graph, 10)
    )
    assert found["outputs"][0]["differing"] == differing > 0
    assert "elements differ" in cli("headroom", DENSE, "--set", "datapath.accumulator_bits=12").out


def test_a_datapath_that_breaks_the_model_still_gets_a_report():
    target = npu_sim.load_target("reference", {"datapath.accumulator_bits": 17})
    result = npu_sim.measure_headroom(npu_sim.load(CNN), samples=3, target=target)
    assert result.layers[0].overflows
    assert result.outputs[0].difference.differing and not result.failures


def test_a_sample_that_an_overflow_leaves_without_a_result_is_counted():
    builder = GraphBuilder()
    weights = builder.constant(np.full((1, 4, 1), -128), DType.INT8)
    total = builder.add(ops.MatMul(), builder.input("x", (1, 1, 4), DType.INT8), weights)
    model = npu_sim.Model(builder.finish([builder.add(ops.IntDiv(), total, total)]))
    target = npu_sim.load_target("reference", {"datapath.accumulator_bits": 16})
    result = npu_sim.measure_headroom(model, inputs={"x": np.full((1, 1, 4), -128)}, target=target)
    assert len(result.failures) == 1 and "INTDIV" in result.failures[0]


@pytest.mark.parametrize("target", ["reference-fp16", "reference"])
def test_fp16_is_metered_on_the_npu_and_on_the_host(target, tmp_path):
    builder = GraphBuilder()
    x = builder.input("x", (1, 4), DType.FP16)
    square = builder.add(ops.Mul(), x, x, name="square")
    model = npu_sim.Model(builder.finish([builder.add(ops.Add(), square, square, name="twice")]))
    inputs = {"x": np.float16([[200, -3, 1e-5, 0]])}
    square, twice = npu_sim.measure_headroom(model, inputs, target=target).fp16_layers
    assert (square.layer.name, square.peak, square.overflows, square.underflows) == ("square", 40_000, 0, 1)
    assert (twice.values, twice.peak, twice.overflows, twice.range_used) == (4, 80_000, 1, 80_000 / 65_504)
    model.save(tmp_path / "m.tosa")
    np.save(tmp_path / "x.npy", inputs["x"])
    text = cli("headroom", tmp_path / "m.tosa", "--input", tmp_path / "x.npy", "--target", target).out
    assert "61.06%" in text and "'twice' (ADD), which reaches 80,000" in text and "Not metered" not in text


def test_a_folded_block_keeps_the_widest_sum_and_every_overflow():
    result = npu_sim.measure_headroom(npu_sim.load(DENSE), samples=1)
    rows = [
        replace(result.layers[0], layer=Layer(at, "x", "ABCDE"[at % 5]), used_bits=9, overflows=0)
        for at in range(100)
    ]
    rows[52] = replace(rows[52], used_bits=31, overflows=7)
    text = as_text(on_terminal(replace(result, layers=rows)))
    (block,) = re.findall(r"^ *50-54 +like 0-4 +5 layers +(\d+) +\d+ +(\d+)", text, re.MULTILINE)
    assert block == ("31", "7")
