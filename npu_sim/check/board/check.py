"""Runs a model on a board and in the emulator, and compares them."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from numpy.typing import ArrayLike

from npu_sim import files, limits
from npu_sim.check.board.agent import AgentClient, has_agent
from npu_sim.check.board.client import Client
from npu_sim.check.board.encodings import InputEncoding
from npu_sim.check.board.expectation import BoardAnswer, Expectation
from npu_sim.check.board.link import SerialLink
from npu_sim.check.board.mlperf_tiny import MlperfTinyClient, identify
from npu_sim.check.board.readings import BoardReading, TensorComparison, Tensors, same
from npu_sim.check.board.results import BoardLostError, BoardReport
from npu_sim.check.board.stimulus import sensitive_inputs
from npu_sim.emulator import TargetLike
from npu_sim.errors import InputError, LinkError
from npu_sim.formats.datasets import Dataset, Progress, dataset_for
from npu_sim.formats.tensors.numpy_files import save_npy
from npu_sim.ir.ops.interpreter import require_runnable
from npu_sim.model import Model, PathLike

DEFAULT_SAMPLES = 5
_REPEATS = 3


def check_board(
    model: Model,
    port: str,
    *,
    samples: int | None = None,
    inputs: Dataset | Mapping[str, ArrayLike] | None = None,
    seed: int = 0,
    target: TargetLike | None = None,
    compiler: str | None = None,
    baud: int | None = None,
    timeout: float = 5,
    infer_timeout: float = 30,
    encoding: str | None = None,
    float_tolerance: float | None = None,
    platform: str | None = None,
    output_dir: PathLike | None = None,
    progress: Progress | None = None,
) -> BoardReport:
    """Compare the board on `port`, a device's name or one of pyserial's URLs, with the emulator.

    Without `inputs`, `samples` sensitive ones are picked. A mismatch is reported, not raised. A failed
    link raises LinkError; once samples are under way it is a BoardLostError, whose `report` keeps those that
    were finished. docs/boards.md explains the other arguments.
    """
    require_runnable(model.graph)
    given = _given_inputs(model, inputs, samples)
    if encoding not in (None, *InputEncoding):
        raise InputError(f"the encoding must be one of {', '.join(InputEncoding)}, not '{encoding}'")
    if output_dir:
        count = len(given) if given else samples or DEFAULT_SAMPLES
        paths = _saved_paths(Path(output_dir), model, count)
        files.reserve_outputs(paths, [*model.sources, *(given.sources if given else ())])
    expectation = Expectation(model, target, compiler, float_tolerance)
    report = BoardReport.start(expectation, MlperfTinyClient.source, platform)
    with SerialLink(port, baud, timeout, infer_timeout) as link:
        link.synchronise()
        report.board, report.faults = identify(link), link.faults
        if stated := expectation.with_stated_arithmetic(report.board.get("arithmetic")):
            expectation = Expectation(stated, target, compiler, float_tolerance)
            report.note(
                f"The emulator rounds as the board says it does: --arithmetic {stated.options.arithmetic}."
            )
        client = (
            AgentClient(link, model, report)
            if has_agent(link)
            else MlperfTinyClient(link, model, report, InputEncoding(encoding) if encoding else None)
        )
        chosen = (
            sensitive_inputs(expectation, client, samples or DEFAULT_SAMPLES, seed)
            if given is None
            else given
        )
        check = _BoardComparison(client, expectation, Path(output_dir) if output_dir else None)
        try:
            check.run(chosen, progress)
        except LinkError as error:
            check.explain()
            raise BoardLostError(str(error), report) from error
    check.explain()
    return report


def _given_inputs(
    model: Model, inputs: Dataset | Mapping[str, ArrayLike] | None, samples: int | None
) -> Dataset | None:
    if samples is not None and samples < 1:
        raise InputError(f"the number of samples must be at least 1, not {samples}")
    if inputs is None:
        size = sum(tensor.type.nbytes for tensor in model.graph.inputs)
        limits.check_limit("the size of all samples in bytes", (samples or 1) * size, limits.FILE_BYTES)
        return None
    dataset = dataset_for(model.graph, inputs, 0, 0)
    return dataset.first(samples or len(dataset))


class _BoardComparison:
    def __init__(self, client: Client, expectation: Expectation, output_dir: Path | None) -> None:
        self._client, self._expectation, self._output_dir = client, expectation, output_dir
        self._report = client.report
        self.answers: list[BoardAnswer] = []

    def run(self, samples: Iterable[Tensors], progress: Progress | None) -> None:
        for index, inputs in enumerate(samples):
            self._sample(index, inputs)
            if progress:
                progress(1)
        if not self._client.other_model:
            self._client.measure(self.answers[0][0])
        elif not self._report.mismatches:
            raise LinkError(f"{self._client.other_model}, though these samples show no difference")

    def explain(self) -> None:
        if not self._client.other_model:
            self._report.explain(self._expectation, self.answers)
        elif self._report.mismatches:
            self._report.note(f"No time or cause was looked for, because {self._client.other_model}.")

    def _sample(self, index: int, inputs: Tensors) -> None:
        what, expectation = f"sample {index}", self._expectation
        expected = expectation.tensors(inputs)
        readings = self._repeatable_answer(inputs, expected, what)
        if not expectation.agrees(readings, expected) and self._converts_otherwise(inputs, readings):
            self._client.adopt_other_input()
            readings = self._repeatable_answer(inputs, expected, what)
        located = None
        is_wrong = not expectation.agrees(readings, expected)
        if (is_wrong or self._client.other_model) and not self._report.mismatches:
            located = self._first_wrong_tensor(inputs, what, is_wrong)
        self._report.add_sample(index, expectation.compare(readings, expected), located)
        self.answers.append((inputs, readings))
        if self._output_dir:
            _save(self._output_dir / f"input-{index}", inputs)
            _save(self._output_dir / f"board-{index}", {each.tensor.name: each.values for each in readings})

    def _repeatable_answer(self, inputs: Tensors, expected: Tensors, what: str) -> Sequence[BoardReading]:
        """The board is blamed only for an answer that it repeats, on an input known to have arrived."""
        answers: list[Sequence[BoardReading]] = []
        for _ in range(1 + _REPEATS):
            readings = self._client.run(inputs, what, verify=bool(answers))
            if self._expectation.agrees(readings, expected):
                if answers:
                    self._report.faults.append(f"{what}: a wrong answer did not recur when it was sent again")
                return readings
            if any(same(readings, earlier) for earlier in answers):
                return readings
            answers.append(readings)
        raise LinkError(
            f"{what}: the board gave {len(answers)} different answers to one input; look for memory that is "
            "uninitialised or overwritten, a cache that is not flushed, or state that is kept between runs"
        )

    def _converts_otherwise(self, inputs: Tensors, readings: Sequence[BoardReading]) -> bool:
        """Whether the firmware must have converted the input: only the converted one gives its answer."""
        other = self._client.other_input(inputs)
        if other is None or self._report.mismatches:
            return False
        expectation = self._expectation
        if expectation.diagnose([(inputs, readings)], datapaths=False):
            return False
        return expectation.agrees(readings, expectation.tensors(other)) or bool(
            expectation.diagnose([(other, readings)], datapaths=False)
        )

    def _first_wrong_tensor(self, inputs: Tensors, what: str, is_wrong: bool) -> TensorComparison | None:
        readings = self._client.inner_tensors(inputs, what)
        if not readings:
            return None
        compared = self._expectation.compare(readings, self._expectation.tensors(inputs, inner=True))
        wrong = next((each for each in compared if each.differing), None)
        if wrong is None and is_wrong:
            self._report.note(
                f"All {len(compared)} inner tensors that the board shows agree: the error is later."
            )
        return wrong


def _saved_paths(folder: Path, model: Model, count: int) -> list[Path]:
    return [
        folder / f"{kind}-{index}" / f"{stem}.npy"
        for kind, tensors in (("input", model.inputs), ("board", model.outputs))
        for stem in files.file_stems(tensor.name for tensor in tensors).values()
        for index in range(count)
    ]


def _save(folder: Path, tensors: Tensors) -> None:
    for name, stem in files.file_stems(tensors).items():
        save_npy(folder / f"{stem}.npy", tensors[name])
