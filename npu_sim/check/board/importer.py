"""Compares a board's log with the emulator."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from npu_sim import files
from npu_sim.check.board.expectation import BoardAnswer, Expectation
from npu_sim.check.board.logs import evaluation_kit, executorch
from npu_sim.check.board.logs.capture import Capture, Run, read_lines
from npu_sim.check.board.readings import BoardReading, TensorComparison, Tensors, byte_count, from_bytes
from npu_sim.check.board.results import BoardReport, DamagedCaptureError, medians
from npu_sim.emulator import TargetLike
from npu_sim.errors import InputError
from npu_sim.formats.datasets import Dataset, array_dataset
from npu_sim.model import Model, PathLike, TensorInfo

_READERS = {"evaluation-kit": evaluation_kit, "executorch": executorch}


def import_log(
    log: PathLike,
    model: Model,
    *,
    inputs: Dataset | Mapping[str, ArrayLike] | None = None,
    raw_inputs: Sequence[PathLike] = (),
    raw_outputs: Sequence[PathLike] = (),
    target: TargetLike | None = None,
    compiler: str | None = None,
    float_tolerance: float | None = None,
    platform: str | None = None,
) -> BoardReport:
    """Compare the outputs and counters in a log of Arm's ML evaluation kit or ExecuTorch's Arm runner.

    `inputs` are for runs whose input the log does not show. `raw_inputs` and `raw_outputs` are files of one
    run's tensors, one after another, which replace the log's. Wrong outputs are reported, not raised. A
    damaged log raises DamagedCaptureError, whose `report` keeps the runs that are whole.
    """
    path = Path(log)
    source, capture = _read(path, model)
    expectation = Expectation(model, target, compiler, float_tolerance)
    report = BoardReport.start(expectation, source, platform)
    _add_measurements(report, capture, expectation)
    runs = _with_given_tensors(capture.runs, model, inputs, raw_inputs, raw_outputs)
    if model.graph.cannot_run:
        report.note(f"Outputs were not compared: {model.graph.cannot_run}.")
    elif not any(run.outputs or run.damage for run in runs):
        report.note("The log holds no output tensors, so only its counters were compared.")
    else:
        _compare(runs, capture, expectation, report)
    damaged = [f"the run from line {run.line}: {run.damage}" for run in runs if run.damage]
    if damaged:
        others = f" (and {len(damaged) - 1} more)" if damaged[1:] else ""
        raise DamagedCaptureError(f"{path} is a damaged capture. In {damaged[0]}{others}", report)
    if not (report.samples or report.counters):
        raise InputError(f"{path} holds neither counters nor outputs that can be compared; was it cut short?")
    return report


def _read(path: Path, model: Model) -> tuple[str, Capture]:
    lines = read_lines(path)
    for source, reader in _READERS.items():
        if any(map(reader.MARK.search, lines)):
            return source, reader.read(lines, model)
    raise InputError(f"{path} is not a log of Arm's ML evaluation kit or of ExecuTorch's Arm runner")


def _add_measurements(report: BoardReport, capture: Capture, expectation: Expectation) -> None:
    report.board, report.counters = capture.details, medians(capture.counters)
    report.npu_cycles = round(report.counters.get(capture.cycles_counter, 0)) or None
    report.latency_ms = None if report.platform == "fvp" else capture.latency_ms
    for note in capture.notes:
        report.note(note)
    theirs, ours = capture.details.get("macs_per_cycle"), expectation.target.npu.macs_per_cycle
    if theirs not in (None, ours):
        report.note(
            f"The log's NPU has {theirs} MACs per cycle, but target {report.target} has {ours}: "
            "the estimate is for another NPU. Name the board's with --target."
        )
    if report.platform == "fvp":
        report.note("On an FVP, NPU cycles are approximate, and CPU cycles and durations mean nothing.")
    elif report.platform is None and report.counters:
        report.note(
            "State with --platform whether this is an FVP, on which CPU cycles and durations mean nothing."
        )


def _with_given_tensors(
    runs: list[Run],
    model: Model,
    inputs: Dataset | Mapping[str, ArrayLike] | None,
    raw_inputs: Sequence[PathLike],
    raw_outputs: Sequence[PathLike],
) -> list[Run]:
    if (raw_inputs or raw_outputs) and len(runs) > 1:
        raise InputError(f"raw files hold one run's tensors, but the log has {len(runs)} runs")
    if raw_outputs:
        values = _raw(raw_outputs, model.outputs, "outputs")
        readings = [BoardReading(tensor, values[tensor.name]) for tensor in model.outputs]
        runs = [Run(1, runs[0].inputs if runs else None, readings)]
    if raw_inputs and runs:
        runs[0].inputs = _raw(raw_inputs, model.inputs, "inputs")
    if inputs is not None and runs:
        dataset = inputs if isinstance(inputs, Dataset) else array_dataset(model.graph, inputs)
        if len(dataset) not in (1, len(runs)):
            raise InputError(f"the inputs hold {len(dataset):,} samples, but the log has {len(runs):,} runs")
        for run, sample in zip(runs, list(dataset) * (len(runs) // len(dataset)), strict=True):
            run.inputs = sample
    return runs


def _raw(paths: Sequence[PathLike], tensors: Sequence[TensorInfo], role: str) -> Tensors:
    data, wanted = b"".join(files.read_bytes(Path(path)) for path in paths), sum(map(byte_count, tensors))
    if len(data) != wanted:
        names = ", ".join(map(str, paths))
        raise InputError(f"there are {len(data):,} bytes in {names}, but the model's {role} take {wanted:,}")
    return from_bytes(tensors, data)


def _compare(runs: Sequence[Run], capture: Capture, expectation: Expectation, report: BoardReport) -> None:
    answers: list[BoardAnswer] = []
    for index, run in enumerate(runs):
        if run.damage or not run.outputs:
            continue
        tried = [
            (expectation.compare(readings, expectation.tensors(inputs)), inputs, readings, notes)
            for inputs, readings, notes in _interpretations(run, capture)
        ]
        compared, inputs, readings, notes = min(tried, key=lambda each: _differing(each[0]))
        if _differing(compared) and run.doubt:
            run.damage = run.doubt
            continue
        report.add_sample(index, compared)
        answers.append((inputs, readings))
        for note in notes:
            report.note(note)
    _note_gaps(runs, expectation.model, report)
    if report.mismatches:
        report.note(
            "A log has no checksum, so a digit that the link changed looks the same: capture it twice."
        )
        report.explain(expectation, answers)


def _note_gaps(runs: Sequence[Run], model: Model, report: BoardReport) -> None:
    if silent := sum(not (run.outputs or run.damage) for run in runs):
        report.note(f"Not compared: {silent:,} of {len(runs):,} runs, for which the log holds no output.")
    for output in model.outputs:
        if any(output.name not in (each.tensor for each in sample.outputs) for sample in report.samples):
            report.note(f"Not compared in every run, since the log lacks it: output '{output.name}'.")


def _differing(compared: Sequence[TensorComparison]) -> int:
    return sum(each.differing for each in compared)


def _interpretations(
    run: Run, capture: Capture
) -> Iterator[tuple[Tensors, Sequence[BoardReading], list[str]]]:
    """What the log leaves open, the likeliest first: the input where it shows none, and the layout."""
    if run.inputs is None and not capture.default_inputs:
        raise InputError(f"the run from line {run.line} does not show its input; give it with --input")
    assumed = [
        "The log shows no input, so the runner's own was assumed: all ones. Give another with --input."
    ]
    for inputs in capture.default_inputs if run.inputs is None else [run.inputs]:
        notes = assumed if run.inputs is None else []
        yield inputs, run.outputs, notes
        tensors = [*inputs.values(), *(each.values for each in run.outputs)]
        if capture.may_be_channels_first and any(each.ndim == 4 for each in tensors):
            readings = [dataclasses.replace(each, values=_channels_last(each.values)) for each in run.outputs]
            notes = [*notes, "The log's tensors are NCHW and the model's NHWC, so they were transposed."]
            yield {name: _channels_last(value) for name, value in inputs.items()}, readings, notes
            yield inputs, readings, notes


def _channels_last(values: np.ndarray) -> np.ndarray:
    """The NHWC tensor of this shape, if `values` holds its elements in NCHW order."""
    if values.ndim != 4:
        return values
    return values.reshape(values.transpose(0, 3, 1, 2).shape).transpose(0, 2, 3, 1)
