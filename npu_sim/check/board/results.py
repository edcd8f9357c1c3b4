"""The outcome of a comparison with a board, live or from its log."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic import SerializerFunctionWrapHandler, computed_field, model_serializer

from npu_sim.check.board.expectation import BoardAnswer, Expectation
from npu_sim.check.board.readings import TensorComparison
from npu_sim.check.board.serve import PROFILE
from npu_sim.check.diagnosis import USUAL_WIDTH_STEP
from npu_sim.check.mismatch.reading import read_mismatch
from npu_sim.check.results import ComparisonResult
from npu_sim.errors import Error, InputError, LinkError

PLATFORMS = ("fvp", "fpga", "silicon")


@dataclass(frozen=True)
class SampleResult:
    index: int
    matches: bool
    outputs: list[TensorComparison]
    first_wrong_tensor: TensorComparison | None = None
    """The earliest inner tensor that differs, where the board shows any."""


@dataclass
class BoardReport(ComparisonResult):
    """Measured figures are for one inference, and None where the board gives none."""

    source: str
    """One of "mlperf-tiny", "npu-sim-agent", "evaluation-kit" and "executorch"."""
    platform: str | None
    estimated_npu_cycles: int | None
    estimated_latency_ms: float | None
    npu_cycles: int | None = None
    latency_ms: float | None = None
    counters: dict[str, int | float] = field(default_factory=dict)
    board: dict[str, object] = field(default_factory=dict)
    """What the board says of itself."""
    samples: list[SampleResult] = field(default_factory=list)
    matching_arithmetics: list[str] | None = None
    """After a mismatch: those that give the board's outputs for every sample."""
    matching_datapaths: list[dict[str, object]] | None = None
    """Likewise the changes to the datapath, which are tried if no arithmetic matches."""
    faults: list[str] = field(default_factory=list)
    """What went wrong on the link. None of it counts as a mismatch."""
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

    @computed_field  # type: ignore[prop-decorator]
    @property
    def mismatches(self) -> int:
        return sum(not sample.matches for sample in self.samples)

    @property
    def status(self) -> str:
        if self.message:
            return "unfinished"
        return "mismatch" if self.mismatches else "match" if self.samples else "not compared"

    @property
    def is_linux(self) -> bool:
        """Whether `board serve` is what answers."""
        return str(self.board.get("firmware")).startswith(PROFILE)

    @property
    def first_difference(self) -> TensorComparison | None:
        """In the first wrong sample, the earliest inner tensor that differs, or else the first output."""
        tensors = (each for sample in self.samples for each in (sample.first_wrong_tensor, *sample.outputs))
        return next((each for each in tensors if each and each.differing), None)

    def add_sample(
        self, index: int, outputs: Sequence[TensorComparison], inner: TensorComparison | None = None
    ) -> None:
        for name in (each.tensor for each in outputs if not each.elements):
            self.note(f"Not compared, since the board shows no telling digit of it: output '{name}'.")
        if not any(each.elements for each in outputs):
            return
        matches = not (inner or any(each.differing for each in outputs))
        self.samples.append(SampleResult(index, matches, list(outputs), inner))

    def explain(self, expectation: Expectation, answers: Sequence[BoardAnswer]) -> None:
        """After a mismatch, look for an arithmetic or a datapath that gives it, or else suspect layers."""
        if not self.mismatches:
            return
        found = expectation.diagnose(answers)
        # A few outputs may not tell neighbouring widths apart. Whole nibbles are then the likelier.
        usual = [
            each
            for each in found
            if all(n % USUAL_WIDTH_STEP == 0 for n in each.settings.values() if isinstance(n, int))
        ]
        self.matching_datapaths = [dict(each.settings) for each in usual or found if each.settings]
        if usual and (others := [each.option for each in found if each not in usual]):
            self.note(f"These less usual widths give the same outputs: {' or '.join(others)}.")
        if expectation.arithmetics:
            self.matching_arithmetics = [each.name for each in found if each.model]
        if not found:
            self.diagnosis = read_mismatch(expectation.evidence(answers))
            # A board states its arithmetic only if it runs every layer on its CPU.
            for departure in expectation.known_departures(self.is_linux, "arithmetic" not in self.board):
                self.note(departure)
        if self.compiler == "vela" and expectation.arithmetics and not found:
            self.note(
                "The model was compiled here, and Vela's program depends on its version and settings: "
                "give the file that was flashed."
            )

    @model_serializer(mode="wrap")
    def _without_untried_datapaths(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        fields = serialize(self)
        if self.matching_datapaths is None:
            del fields["matching_datapaths"]
        return fields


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
