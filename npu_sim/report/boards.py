"""Comparisons with boards on the terminal."""

from collections.abc import Sequence

from rich.console import RenderableType

from npu_sim.check.board.link import SerialPort
from npu_sim.check.board.readings import TensorComparison
from npu_sim.check.board.results import BoardReport
from npu_sim.check.diagnosis import set_options
from npu_sim.report import mismatch
from npu_sim.report.differences import Sections, explained_by, verdict
from npu_sim.report.tables import short_name, table
from npu_sim.report.text import counted, format_ms, program_of

_SOURCES = {
    "mlperf-tiny": "the MLPerf Tiny protocol",
    "npu-sim-agent": "npu-sim's agent",
    "evaluation-kit": "a log of Arm's ML evaluation kit",
    "executorch": "a log of ExecuTorch's Arm runner",
}
_MOST_ROWS = 10


def sections(report: BoardReport) -> Sections:
    identity = " ".join(
        str(report.board[key]) for key in ("vendor", "name", "model_id") if key in report.board
    )
    heading = (
        f"Model    {report.model}\n"
        f"Program  {program_of(report.compiler, report.vela_version)}\n"
        f"Board    {identity + ', through' if identity else 'from'} {_SOURCES[report.source]}"
    )
    tables = [heading, *_wrong_outputs(report), _times(report), *_counters(report)]
    return Sections(tables, [*_findings(report), *_remarks(report)], _verdict(report))


def ports(found: Sequence[SerialPort]) -> RenderableType:
    if not found:
        return "No serial port was found. --port also takes a pseudo-terminal, or a URL such as socket://HOST:PORT."
    headers = ("Port", "Description", "Hardware")
    return table(headers, [(port.device, port.description, port.hardware) for port in found], headers)


def _verdict(report: BoardReport) -> str:
    samples = counted(len(report.samples), "finished sample" if report.message else "sample")
    scope = f"{samples}, with {report.mismatches} wrong" if report.mismatches else samples
    is_exact = all(each.compared_as == "exact" for sample in report.samples for each in sample.outputs)
    return verdict(report, "the board", scope, is_exact)


def _wrong_outputs(report: BoardReport) -> list[RenderableType]:
    rows = [
        (sample.index, short_name(each.tensor), f"{each.differing:,} of {each.elements:,}", *_first(each))
        for sample in report.samples
        for each in sample.outputs
        if each.differing
    ]
    headers = ("Sample", "Output", "Differing", "Largest error", "First at", "Board", "Emulator")
    return [table(headers, rows[:_MOST_ROWS], ("Output", "First at"))] if rows else []


def _findings(report: BoardReport) -> list[str]:
    lines = []
    for sample in report.samples:
        if inner := sample.first_wrong_tensor:
            _, position, board, ours = _first(inner)
            lines.append(
                f"The first inner tensor that differs in sample {sample.index} is '{inner.tensor}': "
                f"{inner.differing:,} of {inner.elements:,} elements, "
                f"and at {position} it holds {board} instead of {ours}."
            )
    if report.matching_arithmetics:
        names = report.matching_arithmetics
        # Vela's program has one arithmetic, so a board with another ran the model on its CPU.
        advice = "--compiler cpu " * (report.compiler == "vela") + f"--arithmetic {names[0]}"
        lines.append(f"Arithmetics that match the board: {', '.join(names)}. Try {advice}.")
    elif report.matching_datapaths is not None:
        options = list(map(set_options, report.matching_datapaths))
        suspects = "" if options else " Suspect the weights, the kernels or memory."
        lines.append(explained_by(options, "the board's outputs for every sample") + suspects)
    return lines + mismatch.findings(report.diagnosis, "output")


def _first(compared: TensorComparison) -> tuple[str, str, str, str]:
    position = str(list(compared.first_position or ()))
    return (
        f"{compared.largest_error:g}",
        position,
        f"{compared.first_board:.8g}",
        f"{compared.first_emulator:.8g}",
    )


def _times(report: BoardReport) -> RenderableType:
    figures = {
        "Latency": (report.latency_ms, report.estimated_latency_ms, format_ms),
        "NPU cycles": (report.npu_cycles, report.estimated_npu_cycles, "{:,}".format),
    }
    rows = [
        (
            name,
            "unavailable" if measured is None else words(measured),
            "unavailable" if estimated is None else words(estimated),
            f"{estimated / measured:.3g}" if measured and estimated else "",
        )
        for name, (measured, estimated, words) in figures.items()
    ]
    return table(("", "Measured", f"Estimated for {report.target}", "Estimated / measured"), rows, ("",))


def _counters(report: BoardReport) -> list[RenderableType]:
    rows = [(name, f"{value:,.12g}") for name, value in report.counters.items()]
    return [table(("Counter", "Per inference"), rows, ("Counter",))] if rows else []


def _remarks(report: BoardReport) -> list[str]:
    faults = [f"Link fault in {fault}" for fault in dict.fromkeys(report.faults)]
    if len(faults) > _MOST_ROWS:
        faults[_MOST_ROWS:] = [f"There were {len(report.faults)} link faults in all."]
    return [*faults, *report.notes]
