"""The outcome of a comparison with a board, live or from its log."""

import dataclasses
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from npu_sim.check.board.expectation import Evidence, Expectation
from npu_sim.check.board.readings import Comparison
from npu_sim.errors import Error, InputError, LinkError

FORMAT_VERSION = 1
PLATFORMS = ("fvp", "fpga", "silicon")


@dataclass(frozen=True)
class SampleResult:
    index: int
    matches: bool
    outputs: list[Comparison]
    first_wrong_tensor: Comparison | None = None
    """The earliest inner tensor that differs, where the board shows any."""


@dataclass
class BoardReport:
    """Measured figures are for one inference, and None where the board gives none."""

    model: str
    source: str
    """One of "mlperf-tiny", "npu-sim-agent", "evaluation-kit" and "executorch"."""
    target: str
    compiler: str
    vela_version: str | None
    platform: str | None
    estimated_npu_cycles: int | None
    estimated_latency_ms: float | None
    npu_cycles: int | None = None
    latency_ms: float | None = None
    counters: dict[str, float] = field(default_factory=dict)
    board: dict[str, object] = field(default_factory=dict)
    """What the board says of itself."""
    samples: list[SampleResult] = field(default_factory=list)
    matching_arithmetics: list[str] | None = None
    """After a mismatch: those that give the board's outputs for every sample."""
    faults: list[str] = field(default_factory=list)
    """What went wrong on the link. None of it counts as a mismatch."""
    notes: list[str] = field(default_factory=list)
    message: str | None = None
    """Why the comparison is unfinished."""

    @classmethod
    def start(cls, expectation: Expectation, source: str, platform: str | None) -> "BoardReport":
        if platform not in (None, *PLATFORMS):
            raise InputError(f"the platform must be one of {', '.join(PLATFORMS)}, not '{platform}'")
        model, estimate = expectation.model, expectation.estimate
        return cls(
            model=str(model.path or model.name),
            source=source,
            target=expectation.target.name,
            compiler=expectation.compiler,
            vela_version=expectation.vela_version,
            platform=platform,
            estimated_npu_cycles=estimate.npu_cycles if estimate else None,
            estimated_latency_ms=estimate.latency_ms if estimate else None,
            notes=list(expectation.notes),
        )

    @property
    def mismatches(self) -> int:
        return sum(not sample.matches for sample in self.samples)

    @property
    def status(self) -> str:
        if self.message:
            return "unfinished"
        return "mismatch" if self.mismatches else "match" if self.samples else "not compared"

    @property
    def passed(self) -> bool:
        """Whether outputs were compared, and all agree."""
        return self.status == "match"

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def add_sample(self, index: int, outputs: Sequence[Comparison], inner: Comparison | None = None) -> None:
        for name in (each.tensor for each in outputs if not each.elements):
            self.note(f"Not compared, since the board shows no telling digit of it: output '{name}'.")
        if not any(each.elements for each in outputs):
            return
        matches = not any(each.differing for each in outputs)
        self.samples.append(SampleResult(index, matches, list(outputs), inner))

    def explain(self, expectation: Expectation, evidence: Sequence[Evidence]) -> None:
        """After a mismatch, look for an arithmetic that gives the board's outputs."""
        self.matching_arithmetics = expectation.matching_arithmetics(evidence)
        if self.compiler == "vela" and not self.matching_arithmetics:
            self.note(
                "The model was compiled here, and Vela's program depends on its version and settings: "
                "give the file that was flashed."
            )

    def to_dict(self) -> dict[str, Any]:
        verdict = {"status": self.status, "passed": self.passed, "mismatches": self.mismatches}
        return {"version": FORMAT_VERSION, **verdict, **dataclasses.asdict(self)}


class UnfinishedError(Error):
    """A comparison stopped part of the way. `report` holds what was finished."""

    def __init__(self, message: str, report: BoardReport) -> None:
        super().__init__(message)
        report.message = message
        self.report = report


class BoardLostError(UnfinishedError, LinkError):
    """A board that had answered could not be brought to finish."""


class DamagedCaptureError(UnfinishedError, InputError):
    """A log lacks part of what the board printed."""


def medians(runs: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """Each counter's median, over the runs that have it."""
    series: dict[str, list[float]] = {}
    for run in runs:
        for name, value in run.items():
            series.setdefault(name, []).append(value)
    middles = {name: statistics.median(values) for name, values in series.items()}
    return {name: int(value) if value == int(value) else value for name, value in middles.items()}
