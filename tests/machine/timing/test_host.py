"""The host's kernels, by hand and against measurements, and the range that an estimate gives."""

import statistics

import numpy as np
import pytest

import npu_sim
from npu_sim.ir import DType, GraphBuilder, ops
from npu_sim.report.estimates import summary
from npu_sim.target.loader import LIBRARY_FOLDER
from npu_sim.target.measured import Validation
from npu_sim.target.validation import fingerprint, host_fingerprint
from npu_sim.target.writer import save_target
from tests.formats.tflite import cases
from tests.formats.tflite.support import saved
from tests.support import MODELS, shared
from tools import fit_host

CNN = MODELS / "tiny_cnn_int8.tflite"


def estimate_of(path, target, compiler=None, overrides=None):
    return npu_sim.Emulator(npu_sim.load(path), npu_sim.load_target(target, overrides), compiler).estimate()


def test_a_convolution_by_hand():
    rates = {"per_element": 10, "per_mac": 0.5, "per_tap": 20}
    overrides = {"host.kernels.convolution": rates, "memory.external.bytes_per_cycle": 2}
    stem = estimate_of(CNN, "ethos-u55-128", "cpu", overrides).layers[0]
    # 16 x 16 x 16 results of 27 MACs, 9 taps for each pixel, and 432 weights. Both clocks are 500 MHz.
    assert stem.host_ms * 500_000 == pytest.approx(500 + 4096 * 10 + 4096 * 27 / 2 + 256 * 9 * 20 + 432 / 2)


@pytest.mark.parametrize(("case", "kernel"), [("SOFTMAX", "softmax"), ("TANH", "tanh"), ("SUB", "subtract")])
def test_a_layer_is_one_kernel_however_it_is_lowered(case, kernel, tmp_path):
    path = saved(cases.drawn(case, "int8", 1), tmp_path)
    estimate = estimate_of(path, "ethos-u55-128", "cpu", {f"host.kernels.{kernel}.per_element": 7})
    assert estimate.host_ms * 500_000 == pytest.approx(500 + 7 * np.prod(npu_sim.load(path).outputs[0].shape))


def test_a_gather_does_not_pay_for_its_whole_table():
    builder = GraphBuilder("lookup")
    table = builder.constant(np.zeros((1, 10_000, 8)), DType.INT8)
    model = npu_sim.Model(
        builder.finish([builder.add(ops.Gather(), table, builder.input("i", (1, 4), DType.INT32))])
    )
    assert npu_sim.Emulator(model, "reference", "cpu").estimate().host_ms * 500_000 == pytest.approx(
        500 + 8 * 32
    )


def test_a_field_of_the_one_formula_selects_it(tmp_path):
    (tmp_path / "old.toml").write_text('extends = "ethos-u55-128"\n[host]\ncycles_per_mac = 2\n')
    for estimate in (
        estimate_of(CNN, tmp_path / "old.toml", "cpu"),
        estimate_of(CNN, "ethos-u55-128", "cpu", {"host.cycles_per_mac": 2}),
    ):
        assert estimate.layers[0].host_ms * 500_000 == pytest.approx(500 + 4096 * 8 + 4096 * 27 * 2)
        assert estimate.latency_range_ms is None


@pytest.mark.parametrize("base", ["", "ethos-u55-128"])
@pytest.mark.parametrize("change", [{"host.kernels": "reference"}, {"host.cycles_per_mac": 3}])
def test_a_saved_target_keeps_its_host(base, change, tmp_path):
    target = npu_sim.load_target("ethos-u55-128", change)
    save_target(target, tmp_path / "saved.toml", base)
    assert npu_sim.load_target(tmp_path / "saved.toml").host == target.host


def test_bad_hosts_are_refused(tmp_path):
    with pytest.raises(npu_sim.TargetError, match=r"no library named 'neon'.*litert-a55"):
        npu_sim.load_target("reference", {"host.kernels": "neon"})
    with pytest.raises(npu_sim.TargetError, match="or else give call_cycles"):
        npu_sim.load_target("reference", {"host.call_cycles": "none"})
    (tmp_path / "both.toml").write_text(
        'extends = "reference"\n[host]\nkernels = "reference"\ncall_cycles = 9\n'
    )
    with pytest.raises(npu_sim.TargetError, match=r"host\.kernels prices every operator"):
        npu_sim.load_target(tmp_path / "both.toml")


@pytest.mark.parametrize("library", sorted(path.stem for path in LIBRARY_FOLDER.glob("*.toml")))
def test_a_librarys_errors_are_those_of_its_rates(library):
    kernels = npu_sim.load_target("reference", {"host.kernels": library}).host.kernels
    assert library == "reference" or kernels.validation.fingerprint == host_fingerprint(kernels)


def test_networks_left_out_of_the_fit_are_within_a_quarter():
    shared("cycles/host.csv")
    base = fit_host.fit_operators()
    errors = [
        abs(error)
        for library in fit_host.LIBRARIES.values()
        for error in fit_host.held_out_errors(library, base).values()
    ]
    assert len(errors) == 11
    assert statistics.median(errors) < 0.25


@pytest.mark.parametrize("name", ["ad01_int8", "kws_ref_model"])
def test_the_built_in_targets_give_the_fitted_times(name):
    path = shared(f"corpus/tflite/{name}.tflite")
    for row in fit_host.network_rows():
        if row["model"] == path.name and row["grade"] == "B":
            estimate = estimate_of(path, row["target"], "cpu")
            cycles = estimate.latency_ms * 1000 * npu_sim.load_target(row["target"]).host.clock_mhz
            assert cycles == pytest.approx(int(row["cycles"]), rel=0.25)
            assert estimate.validation.startswith("validated against a Cortex")


def measured(**errors):
    stock = npu_sim.load_target("ethos-u55-128")
    fields = {
        "fingerprint": fingerprint(stock),
        "against": "a board",
        "networks": 2,
        "median_error_percent": 1,
    }
    return npu_sim.load_target(stock, {"validation": "none"}).model_copy(
        update={"validation": Validation(**fields, **errors)}
    )


@pytest.mark.parametrize(
    ("errors", "factors"),
    [
        ({"worst_error_percent": 25}, (1 / 1.25, 1 / 0.75)),
        ({"worst_error_percent": 25, "error_span_percent": (-10, 25)}, (1 / 1.25, 1 / 0.9)),
        ({"worst_error_percent": 25, "error_span_percent": (5, 25)}, (1 / 1.25, 1)),
        ({"worst_error_percent": 25, "error_span_percent": (-1, 1)}, (1 / 1.25, 1 / 0.75)),
        ({"worst_error_percent": 200}, (1 / 3, 3)),
    ],
)
def test_the_range_follows_the_targets_errors(errors, factors):
    estimate = npu_sim.Emulator(npu_sim.load(CNN), measured(**errors)).estimate()
    assert estimate.latency_range_ms == pytest.approx([estimate.latency_ms * each for each in factors])


def test_the_hosts_share_has_the_hosts_errors():
    target = measured(worst_error_percent=0)
    estimate = npu_sim.Emulator(
        npu_sim.load(shared("corpus/executorch/fallback_u55/model.pte")), target
    ).estimate()
    rest, factors = estimate.latency_ms - estimate.host_ms, target.host.kernels.validation.factors
    assert estimate.latency_range_ms == pytest.approx([rest + estimate.host_ms * each for each in factors])
    assert 0 < estimate.unmeasured["host dequantize"] < estimate.host_ms / estimate.latency_ms


@pytest.mark.parametrize(
    ("target", "compiler", "overrides"),
    [
        ("reference", None, {}),
        ("ethos-u55-128", "npu-sim", {}),
        ("ethos-u55-128", "vela", {"memory.sram.bytes_per_cycle": 1}),
        ("renesas-ra8p1", "cpu", {"host.kernels.depthwise.per_mac": 9}),
        ("renesas-ra8p1", "cpu", {"host.kernels": "reference"}),
    ],
)
def test_without_measurements_there_is_no_range(target, compiler, overrides):
    estimate = estimate_of(CNN, target, compiler, overrides)
    assert estimate.latency_range_ms is None
    assert estimate.validation.startswith("not validated")
    assert "Range    none" in summary(estimate)


@pytest.mark.parametrize("target", ["ethos-u55-128", "ethos-u85-256"])
@pytest.mark.parametrize(
    ("name", "operator", "shapes", "dtype"),
    [
        ("int16", ops.Clamp(0, 9), [(1, 8, 8, 16)], DType.INT16),
        ("transpose", ops.Transpose((0, 2, 1, 3)), [(1, 8, 4, 16)], DType.INT8),
        ("matmul", ops.MatMul(), [(1, 8, 16), (1, 16, 8)], DType.INT8),
    ],
)
def test_work_without_measurements_is_named_with_its_share(target, name, operator, shapes, dtype):
    builder = GraphBuilder(name)
    inputs = [builder.input(f"x{number}", shape, dtype) for number, shape in enumerate(shapes)]
    estimate = npu_sim.Emulator(
        npu_sim.Model(builder.finish([builder.add(operator, *inputs)])), target
    ).estimate()
    assert estimate.to_dict()["unmeasured"] == {name: pytest.approx(1)}
    assert estimate.latency_range_ms is None
    assert f"no measurement covers {name} 100%" in summary(estimate)
