"""npu-sim: a bit-exact, cycle-approximate NPU emulator."""

import importlib
from typing import TYPE_CHECKING, Any

from npu_sim.errors import *  # noqa: F403

if TYPE_CHECKING:
    from npu_sim.check.board.check import check_board as check_board
    from npu_sim.check.board.importer import import_log as import_log
    from npu_sim.check.board.link import list_ports as list_ports
    from npu_sim.check.comparison import check_model as check_model
    from npu_sim.check.dumps import check_dumps as check_dumps
    from npu_sim.check.headroom import measure_headroom as measure_headroom
    from npu_sim.check.results import Tolerance as Tolerance
    from npu_sim.emulator import Emulator as Emulator
    from npu_sim.explore.advice import advise as advise
    from npu_sim.explore.advice import study as study
    from npu_sim.explore.fitting.calibrate import calibrate as calibrate
    from npu_sim.explore.fitting.measurements import Measurement as Measurement
    from npu_sim.explore.sweep.runner import run_sweep as run_sweep
    from npu_sim.fixedpoint.datapath import Datapath as Datapath
    from npu_sim.formats.datasets import open_dataset as open_dataset
    from npu_sim.machine.timing.estimate import Estimate as Estimate
    from npu_sim.model import Model as Model
    from npu_sim.model import TensorInfo as TensorInfo
    from npu_sim.model import evaluate as evaluate
    from npu_sim.model import evaluate_layers as evaluate_layers
    from npu_sim.model import load as load
    from npu_sim.quantizer.measurement import QuantizationReport as QuantizationReport
    from npu_sim.quantizer.measurement import quantization_report as quantization_report
    from npu_sim.quantizer.quantize import as_float32 as as_float32
    from npu_sim.quantizer.quantize import quantize as quantize
    from npu_sim.report.html.pages import write_check_page as write_check_page
    from npu_sim.report.html.pages import write_estimate_page as write_estimate_page
    from npu_sim.report.html.pages import write_refusal_page as write_refusal_page
    from npu_sim.report.html.pages import write_sweep_page as write_sweep_page
    from npu_sim.report.trace import write_trace as write_trace
    from npu_sim.runs import measure_accuracy as measure_accuracy
    from npu_sim.runs import run_dataset as run_dataset
    from npu_sim.target.loader import load_target as load_target
    from npu_sim.target.schema import Target as Target
    from npu_sim.vectors.writer import write_vectors as write_vectors

__version__ = "0.1.0"

# Imported on first use, so that the command line starts at once.
_HOMES = {
    "Emulator": "emulator",
    "Datapath": "fixedpoint.datapath",
    "Model": "model",
    "TensorInfo": "model",
    "evaluate": "model",
    "evaluate_layers": "model",
    "load": "model",
    "load_target": "target.loader",
    "quantize": "quantizer.quantize",
    "check_model": "check.comparison",
    "Tolerance": "check.results",
    "open_dataset": "formats.datasets",
    "run_dataset": "runs",
    "measure_accuracy": "runs",
    "calibrate": "explore.fitting.calibrate",
    "Measurement": "explore.fitting.measurements",
    "as_float32": "quantizer.quantize",
    "quantization_report": "quantizer.measurement",
    "QuantizationReport": "quantizer.measurement",
    "run_sweep": "explore.sweep.runner",
    "advise": "explore.advice",
    "study": "explore.advice",
    "write_trace": "report.trace",
    "write_estimate_page": "report.html.pages",
    "write_refusal_page": "report.html.pages",
    "write_check_page": "report.html.pages",
    "write_sweep_page": "report.html.pages",
    "check_board": "check.board.check",
    "import_log": "check.board.importer",
    "list_ports": "check.board.link",
    "write_vectors": "vectors.writer",
    "check_dumps": "check.dumps",
    "measure_headroom": "check.headroom",
    "Target": "target.schema",
    "Estimate": "machine.timing.estimate",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'npu_sim' has no attribute '{name}'")
    return getattr(importlib.import_module(f"npu_sim.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *_HOMES]
