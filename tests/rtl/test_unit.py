"""The Verilog unit in tools/rtl, under Icarus."""

import subprocess
import sys

import numpy as np
import pytest

import npu_sim
from npu_sim import ops
from npu_sim.fixedpoint.tables import tabulate
from npu_sim.ir import DType, GraphBuilder
from tests.check.vectors.support import CNN, DENSE, cases, product, tensor
from tests.cli.running import cli
from tests.support import MODELS, ROOT, program
from tools.examples import wide_rescale
from tools.examples.tosa_examples import rescale
from tools.rtl.simulate import simulate


@pytest.fixture(autouse=True)
def icarus():
    program("iverilog")


def rescale_clamp_table():
    builder = GraphBuilder()
    x = builder.input("x", (4, 64), DType.INT16)
    x = builder.add(ops.Clamp(-30000, 31000), builder.add(rescale(DType.INT16, 1.37), x))
    table = ops.Table(tabulate(lambda codes: 30000 * np.sin(codes / 5000), 16))
    return npu_sim.Model(builder.finish([builder.add(table, x)]))


MODELS_THAT_FIT = {
    "wide": wide_rescale.build,
    "int16 table": rescale_clamp_table,
    "int8 table": lambda: npu_sim.load(MODELS / "tanh_int8.tosa"),
    "add": lambda: npu_sim.load(MODELS / "add_int16.tosa"),
    **{kind: lambda kind=kind: product(kind) for kind in ("conv", "strided", "depthwise", "conv3d")},
}


@pytest.mark.parametrize("stimulus", ["ties", "saturation", "accumulator"])
@pytest.mark.parametrize("name", MODELS_THAT_FIT)
def test_the_unit_passes_the_vectors(tmp_path, name, stimulus):
    model = MODELS_THAT_FIT[name]()
    npu_sim.write_vectors(model, tmp_path, stimulus=stimulus, formats=["hex"])
    ran, left = simulate(tmp_path)
    result = npu_sim.check_dumps(model, tmp_path)
    assert result.passed
    assert (result.dumped_cases, left) == (ran, 0)
    assert ran


def test_the_unit_passes_a_networks_vectors(tmp_path):
    assert cli("vectors", CNN, "--output-dir", tmp_path, "--format", "hex").code == 0
    subprocess.run([sys.executable, ROOT / "tools/rtl/simulate.py", tmp_path], check=True)
    found = cli("check", CNN, "--against", tmp_path, "--json").json
    assert found["passed"]
    assert found["dumped_cases"] >= 5


def test_ties_find_the_planted_bug_that_random_data_misses(tmp_path):
    for stimulus in ("random", "ties"):
        cli("vectors", DENSE, "--output-dir", tmp_path / stimulus, "--stimulus", stimulus)
        assert simulate(tmp_path / stimulus, planted_bug=True) == (1, 0)
    assert cli("check", DENSE, "--against", tmp_path / "random").code == 0
    done = cli("check", DENSE, "--against", tmp_path / "ties")
    (case,) = cases(tmp_path / "ties")
    channel = int(np.argmax(tensor(tmp_path / "ties", case, "accumulator") < 0))
    address = case["operation"]["tiles"][0]["output"]["address"] + channel
    assert done.code == 1
    assert f"'fc' (CONV2D), tile 0, coordinate [0, 0, 0, {channel}], address {address:#x}" in done.out
    assert "datapath.rounding=double-up" in done.out


def test_the_wide_example_needs_its_width_and_no_more(tmp_path):
    model = wide_rescale.build()
    npu_sim.write_vectors(model, tmp_path)
    case, bits = cases(tmp_path)[0], npu_sim.measure_headroom(model, samples=1).used_bits
    assert case["tensors"]["accumulator"]["dtype"] == "int48"
    assert bits > 32
    assert tensor(tmp_path, case, "step0_multiplier").min() >= 2**30
    simulate(tmp_path, accumulator_bits=bits)
    assert npu_sim.check_dumps(model, tmp_path).passed
    simulate(tmp_path, accumulator_bits=bits - 1)
    assert npu_sim.check_dumps(model, tmp_path).first_difference.tensor == "accumulator"
