"""What release 0.1.0 documented still exists, and what it wrote still opens whole.

npu-sim at commit 3cbd6f0 wrote every file in release_0_1_0/:

- extends.toml, full.toml and full-u85.toml, by `calibrate` on invented measurements;
- targets-as-read.json, with the fields that it read from each of those and the cycles that it then estimated
  for models/fully_connected.tosa;
- quantized.tosa and its side file, by `quantize` on a seeded convolution and tanh, and quantized-run.npz,
  with an input and the output that it computed;
- board-report.json, by `board check --json` on a mock, and log-report.json, by `board import --json`.

Its vector folders are in vectors/stored.tar.xz.
"""

import inspect
import json
import pkgutil
import shutil
from pathlib import Path

import numpy as np
import pytest

import npu_sim
from tests.check.board.mocks import StockFirmware, computing_as, serving
from tests.cli.running import cli
from tests.support import MODELS, ROOT
from tests.vectors.support import cases, dump_all

STORED = Path(__file__).with_name("release_0_1_0")

# Each path under npu_sim, with the keywords that the manual passes to it.
DOCUMENTED = {
    "load": "shapes arithmetic function tosa_version",
    "load_target": "",
    "evaluate": "state datapath",
    "evaluate_layers": "",
    "Model.save": "",
    "Emulator": "compiler threads",
    "Emulator.run": "",
    "Emulator.run_batch": "",
    "Emulator.estimate": "",
    "Emulator.reset": "",
    "Emulator.sram_curve": "",
    "Estimate.to_dict": "",
    "check_model": "samples tolerance",
    "Tolerance": "lsb layers_only",
    "open_dataset": "many quantize",
    "run_dataset": "",
    "measure_accuracy": "",
    "quantize": "samples scheme calibration percentile",
    "quantization_report": "",
    "QuantizationReport.to_dict": "",
    "as_float32": "",
    "advise": "",
    "study": "",
    "run_sweep": "workers",
    "write_estimate_page": "",
    "write_check_page": "",
    "write_sweep_page": "",
    "write_trace": "",
    "write_vectors": "stimulus formats",
    "check_dumps": "",
    "measure_headroom": "",
    "check_board": "samples",
    "import_log": "",
    "list_ports": "",
    "calibrate": "",
    "Measurement": "",
    "fixedpoint.arithmetic.ARITHMETICS": "",
    "formats.labels.read_labels": "",
    "check.oracles.tflite.TfliteMicro": "",
    "check.oracles.tflite.LiteRT": "",
    "check.oracles.tflite.TfliteRuntime": "python",
    "check.oracles.onnx_runtime.OnnxRuntime": "optimization unsigned_weights",
    "check.compiled.like_source": "compiled source",
    "check.compiled.vela_departures": "compiled source samples expected",
    "ethosu.disassembly.disassemble": "",
    "compiler.vela.run_vela": "python",
    "limits.FILE_BYTES": "",
    "limits.TEXT_TENSOR_BYTES": "",
    "limits.TENSOR_ELEMENTS": "",
    "limits.TENSOR_RANK": "",
    "limits.CONSTANT_BYTES": "",
    "limits.OPERATORS": "",
    "limits.NESTING_DEPTH": "",
    "limits.SUBGRAPH_USES": "",
    "limits.KERNEL_POSITIONS": "",
    "limits.KERNEL_EXTENT": "",
    "limits.RUN_ELEMENTS": "",
    "limits.RUN_PRODUCTS": "",
    "limits.LOOP_ITERATIONS": "",
    "limits.SWEEP_POINTS": "",
}
ERRORS = (
    "DoesNotFitError",
    "InputError",
    "LimitError",
    "LinkError",
    "ModelError",
    "UnavailableError",
    "UnpredictableError",
)


def stored_json(name):
    return json.loads((STORED / name).read_text())


def leaves(document, path=""):
    """Each value of a nested document that is neither an object nor a list, under its dotted path."""
    if not isinstance(document, dict | list):
        return {path[1:]: document}
    members = document.items() if isinstance(document, dict) else enumerate(document)
    return {name: leaf for key, value in members for name, leaf in leaves(value, f"{path}.{key}").items()}


def lost(before, now):
    """The values of `before` that `now` lacks or has changed. `now` may hold more."""
    kept = leaves(now)
    return {name: value for name, value in leaves(before).items() if kept.get(name, "absent") != value}


@pytest.mark.parametrize("path", DOCUMENTED)
def test_a_documented_name_is_where_it_was_and_takes_its_keywords(path):
    found = pkgutil.resolve_name(f"npu_sim.{path}")
    if keywords := DOCUMENTED[path].split():
        assert callable(found)
        inspect.signature(found).bind_partial(**dict.fromkeys(keywords))


def test_the_documented_errors_and_runnable_modules_exist():
    assert all(issubclass(getattr(npu_sim, name), npu_sim.Error) for name in ERRORS)
    assert issubclass(npu_sim.HazardWarning, Warning)
    for module in ("kernels/__main__.py", "check/tosa_sut.py"):
        assert (Path(npu_sim.__file__).parent / module).exists()


@pytest.mark.parametrize("name", ["full.toml", "full-u85.toml"])
def test_a_stored_target_keeps_its_fields_its_cycles_and_its_validation(name):
    before, target = stored_json("targets-as-read.json")[name], npu_sim.load_target(STORED / name)
    # Loading migrates the fingerprint. The last assertion shows that it still matches the timing fields.
    assert set(lost(before["fields"], target.model_dump(mode="json"))) == {"validation.fingerprint"}
    model = npu_sim.load(MODELS / "fully_connected.tosa")
    assert npu_sim.Emulator(model, target, "npu-sim").estimate().npu_cycles == before["npu_cycles"]
    validation = npu_sim.Emulator(model, target).estimate().validation
    assert validation.startswith("calibrated against the user's measurements on 2 networks")


def test_a_stored_target_that_extends_a_refitted_one_keeps_its_own_fields_and_asks_for_a_new_comparison():
    target, own = (
        npu_sim.load_target(STORED / "extends.toml"),
        {
            "npu.control.operation_cycles": 7152,
            "memory.external.bytes_per_cycle": 2.339,
            "host.driver_overhead_us": 28.84,
        },
    )
    expected = npu_sim.load_target("ethos-u55-128", own)
    assert (target.npu, target.memory, target.host) == (expected.npu, expected.memory, expected.host)
    validation = npu_sim.Emulator(npu_sim.load(MODELS / "fully_connected.tosa"), target).estimate().validation
    assert validation.startswith(
        "not validated: timing fields were changed after the comparison with the user's"
    )


def estimated_today(report):
    """A stored report's estimates, which follow the built-in target's constants."""
    model = npu_sim.load(ROOT / report["model"])
    estimate = npu_sim.Emulator(model, report["target"], report["compiler"]).estimate()
    return {"estimated_latency_ms": estimate.latency_ms, "estimated_npu_cycles": estimate.npu_cycles}


def test_a_stored_quantised_model_keeps_its_scales_and_its_output():
    model, run = npu_sim.load(STORED / "quantized.tosa"), np.load(STORED / "quantized-run.npz")
    interface = {
        tensor.name: {"scale": tensor.scale, "zero_point": tensor.zero_point}
        for tensor in (*model.inputs, *model.outputs)
    }
    assert interface == stored_json("quantized.tosa.interface")["tensors"]
    np.testing.assert_array_equal(npu_sim.Emulator(model).run({"x": run["x"]})["y"], run["y"])


def test_a_stored_vectors_folder_checks_in_every_case(tmp_path):
    shutil.unpack_archive(ROOT / "tests/vectors/stored.tar.xz", tmp_path, filter="data")
    dump_all(tmp_path / "own")
    result = npu_sim.check_dumps(npu_sim.load(MODELS / "tiny_cnn_int8.tflite"), tmp_path / "own")
    assert (result.passed, result.dumped_cases) == (True, len(cases(tmp_path / "own")))


@pytest.mark.parametrize(
    ("name", "figure"), [("board-report.json", "latency_ms"), ("log-report.json", "npu_cycles")]
)
def test_calibrate_reads_a_stored_board_report(name, figure, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    report = stored_json(name)
    done = cli(
        "calibrate", STORED / name, "--target", report["target"], "--output", tmp_path / "t.toml", "--json"
    )
    (row,) = done.json["comparisons"]
    assert (row["model"], row["compiler"]) == (report["model"], report["compiler"])
    assert (row["figure"], row["measured"]) == (figure, report[figure])
    assert row["before"] == pytest.approx(estimated_today(report)[f"estimated_{figure}"])


def test_a_board_report_still_has_every_stored_field(monkeypatch):
    monkeypatch.chdir(ROOT)
    options = ("--target", "ethos-u55-128", "--compiler", "npu-sim", "--json")
    log = ("docs/examples/evaluation-kit.log", "--model", "models/fully_connected.tosa", "--platform", "fpga")
    of_log, of_board = (
        each | estimated_today(each) for each in map(stored_json, ("log-report.json", "board-report.json"))
    )
    assert lost(of_log, cli("board", "import", *log, *options).json) == {}
    model = npu_sim.load("models/tiny_cnn_int8.tflite")
    with serving(StockFirmware(model, computing_as(model))) as port:
        now = cli("board", "check", model.path, "--port", port, "--samples", 2, *options).json
    assert lost(of_board, now) == {}
