"""The Verilog unit in tools/rtl, under Icarus."""

import subprocess
import sys

import numpy as np
import pytest

import npu_sim
from npu_sim.fixedpoint.tables import tabulate
from npu_sim.ir import DType, GraphBuilder, ops
from tests.cli.running import cli
from tests.support import MODELS, ROOT, program
from tests.vectors.support import CNN, DENSE, cases, product, tensor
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


@pytest.mark.parametrize(
    ("name", "datapath"),
    [
        ("conv", {"multiplier_bits": 16}),
        ("wide", {"multiplier_bits": 9, "rounding": "truncate"}),
        ("add", {"multiplier_bits": 4}),
        ("conv", {"multiplier_bits": 3, "rounding": "half-even"}),
        ("conv", {"multiplier_bits": 3, "rounding": "half-away"}),
        ("conv", {"rounding": "double-up"}),
        ("conv", {"accumulator_bits": 16}),
        ("conv", {"accumulator_bits": 16, "overflow": "saturate"}),
        *(("int16 table", {"table_entries": entries}) for entries in (3, 65, 257)),
        ("int8 table", {"table_entries": 65}),
    ],
    ids=str,
)
def test_the_unit_passes_with_the_parameters_of_a_narrow_datapath(tmp_path, name, datapath):
    model, target = MODELS_THAT_FIT[name](), npu_sim.load_target("reference", {"datapath": datapath})
    npu_sim.write_vectors(model, tmp_path, stimulus="ties", target=target)
    ran, left = simulate(tmp_path)
    result = npu_sim.check_dumps(model, tmp_path)
    assert (result.passed, result.dumped_cases, left) == (True, ran, 0)
    for case in cases(tmp_path):
        for each, entry in case["tensors"].items():
            if each.endswith("multiplier"):
                assert tensor(tmp_path, case, each).max() < 2 ** (target.datapath.multiplier_bits - 1)
            elif each.endswith("table"):
                assert entry["shape"] == [256 if name == "int8 table" else target.datapath.table_entries]


@pytest.mark.parametrize("compiler", ["npu-sim", "vela"])
def test_the_unit_passes_a_network_on_a_narrow_multiplier(tmp_path, compiler):
    model, target = npu_sim.load(CNN), npu_sim.load_target("ethos-u55-128", {"datapath.multiplier_bits": 8})
    npu_sim.write_vectors(model, tmp_path, formats=["hex"], target=target, compiler=compiler)
    ran, _ = simulate(tmp_path)
    result = npu_sim.check_dumps(model, tmp_path)
    assert (result.passed, result.dumped_cases) == (True, ran)
    assert ran >= 4  # The three convolutions and the dense layer.


def test_the_unit_shifts_left(tmp_path):
    builder = GraphBuilder()
    y = builder.add(rescale(DType.INT16, 211.7), builder.input("x", (4, 64), DType.INT8))
    model = npu_sim.Model(builder.finish([y]))
    npu_sim.write_vectors(
        model, tmp_path, target=npu_sim.load_target("reference", {"datapath.multiplier_bits": 6})
    )
    (case,) = cases(tmp_path)
    assert [tensor(tmp_path, case, f"step0_{name}").item() for name in ("multiplier", "shift")] == [26, -3]
    assert simulate(tmp_path) == (1, 0)
    assert npu_sim.check_dumps(model, tmp_path).passed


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
