"""Logs of ExecuTorch's Arm executor runner.

Counters are divided by `NPU Inferences`. Older builds, which print no `NPU delegations`, count command
streams there, so it is first divided by the model's NPU segments. The `Ethos-U PMU Events` line names each
`ethosu_pmu_cntrN`. Among the outputs, a gap, a wrong count or a lost decimal is damage. Memory sizes are
kept under the report's `board`, and text from `#[RUN THIS]` to `#[END]` is skipped.
"""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from npu_sim.check.board.logs.capture import Capture, Damage, Run
from npu_sim.check.board.readings import (
    NUMBER,
    BoardReading,
    Printed,
    Tensors,
    from_memory_order,
    printing_step,
)
from npu_sim.errors import InputError
from npu_sim.formats.values import convert, quantize_values
from npu_sim.ir import Tensor
from npu_sim.machine.segment import Segment
from npu_sim.model import Model, TensorInfo

MARK = re.compile(r"\[executorch:|ethosu_pmu_cycle_cntr|NPU Inferences|(?:In|Out)put\[\d+\]\[\d+\]")

_END = "Program complete, exiting."
_ELEMENT = re.compile(
    r"(?P<side>Input|Output)\[(?P<tensor>\d{1,9})\]\[(?P<index>\d{1,9})\] ?: ?(?:\((?P<tag>\w+)\) ?)?"
    rf"(?P<value>{NUMBER}|true|false)(?: ?\(0x\w+\))?$"
)
_UNPRINTED_TYPES = ("int16", "uint8", "uint16", "int64", "float16")
_INFERENCES, _DELEGATIONS, _CYCLES = "NPU Inferences", "NPU delegations", "ethosu_pmu_cycle_cntr"
_COUNTER = re.compile(
    rf"\b({_INFERENCES}|{_DELEGATIONS}|{_CYCLES}|ethosu_pmu_cntr\d+|cycle_cnt|Operator\(s\) total"
    r"|Inference runtime|cpu_wait_for_npu_cntr) ?: ?(\d{1,20})(?= |$)"
)
_MEMORY = re.compile(r"\b(model_pte_\w+_size|method_allocator_\w+) ?: ?(\d{1,20})\b")


@dataclass
class _Printout:
    """One run's elements: for "Input" and "Output", each tensor's lines as they were matched."""

    line: int
    sides: dict[str, dict[int, list[re.Match[str]]]] = field(default_factory=dict)
    announced: int | None = None
    not_tensors: set[int] = field(default_factory=set)
    ended: bool = False


def read(lines: Sequence[str], model: Model) -> Capture:
    texts = dict(_texts(lines))
    capture = Capture(cycles_counter=_CYCLES, may_be_channels_first=model.format != "executorch")
    for block in _counter_blocks(list(texts.values())):
        _add_counters(block, model, capture)
    _add_remarks(list(texts.values()), capture)
    printouts = _printouts(texts)
    has_inputs = any("Input" in each.sides for each in printouts)
    runs = [_run(each, model, has_inputs, capture) for each in printouts]
    capture.runs = [run for run in runs if run.damage or run.inputs or run.outputs]
    if capture.runs and _ELEMENT.search(texts.get(len(lines), "")):
        capture.runs[-1].doubt = "the file ends in an element's line, so its last digits may be missing"
    if not any("input tensor" in text and "from file" in text for text in texts.values()):
        is_real = any(_is_real(each) for p in printouts for each in p.sides.get("Output", {}).values())
        capture.default_inputs = _ones(model)[:: -1 if is_real else 1]
    return capture


def _texts(lines: Sequence[str]) -> Iterator[tuple[int, str]]:
    """With single spaces, and without the shell commands that hold profiling data."""
    skipping = False
    for number, line in enumerate(lines, 1):
        skipping = "#[RUN THIS]" in line or (skipping and "#[END]" not in line and "[executorch:" not in line)
        if not skipping:
            yield number, " ".join(line.split())


def _counter_blocks(texts: Sequence[str]) -> list[dict[str, int]]:
    """The events' names come after their values."""
    blocks: list[dict[str, int]] = []
    for text in texts:
        if found := _COUNTER.search(text):
            if not blocks or found[1] in blocks[-1]:
                blocks.append({})
            blocks[-1][found[1]] = int(found[2])
        elif blocks and (found := re.search(r"Ethos-U PMU Events ?: ?\[(.*)\]", text)):
            names = {f"ethosu_pmu_cntr{at}": name.strip() for at, name in enumerate(found[1].split(","))}
            blocks[-1] = {names.get(name, name): value for name, value in blocks[-1].items()}
    return blocks


def _add_counters(block: dict[str, int], model: Model, capture: Capture) -> None:
    """The log gives totals over all runs. Builds that print no delegations count command streams instead."""
    runs = block.pop(_INFERENCES, 1) or 1
    if _DELEGATIONS not in block and runs > 1:
        streams = max(sum(isinstance(node.operator, Segment) for node in model.graph.nodes), 1)
        capture.notes.append(
            f"This build counts command streams, not inferences: its {runs} were taken as {streams} for each."
        )
        runs = max(runs // streams, 1)
    capture.details["inferences"] = runs
    capture.counters.append({name: total / runs for name, total in block.items()})


def _add_remarks(texts: Sequence[str], capture: Capture) -> None:
    for text in texts:
        if found := _MEMORY.search(text):
            capture.details[found[1]] = int(found[2])
        elif found := re.search(r"Test_result ?: ?(PASS|FAIL)", text):
            capture.notes.append(f"The runner's own test, which allows a tolerance, says {found[1]}.")
        elif found := re.search(r"\bF \[executorch:[^\]]*\] ?(.*)", text):
            capture.notes.append(f"The runner stopped with '{found[1]}'.")
    if not any(_END in text for text in texts):
        capture.notes.append(f"The log lacks the last line of a complete run, '{_END}'")


def _printouts(texts: dict[int, str]) -> list[_Printout]:
    printouts: list[_Printout] = []

    def current(line: int, is_new: bool) -> _Printout:
        if not printouts or printouts[-1].ended or is_new:
            printouts.append(_Printout(line))
        return printouts[-1]

    for line, text in texts.items():
        sides = printouts[-1].sides if printouts else {}
        if found := _ELEMENT.search(text):
            side, tensor = found["side"], int(found["tensor"])
            begins_again = tensor == int(found["index"]) == 0 and side in sides
            printout = current(line, begins_again or (side == "Input" and "Output" in sides))
            printout.sides.setdefault(side, {}).setdefault(tensor, []).append(found)
        elif found := re.search(r"\b(\d{1,9}) outputs ?:", text):
            current(line, "Output" in sides).announced = int(found[1])
        elif found := re.search(r"Output\[(\d{1,9})\] ?: ?Not Tensor", text):
            current(line, False).not_tensors.add(int(found[1]))
        elif _END in text and printouts:
            printouts[-1].ended = True
    return printouts


def _run(printout: _Printout, model: Model, has_inputs: bool, capture: Capture) -> Run:
    if printout.announced is not None:
        count = printout.announced - len(printout.not_tensors)
        if len(model.outputs) not in (count, printout.announced):
            raise InputError(
                f"the log is of another model: it has {count} outputs, {model.name} {len(model.outputs)}"
            )
    try:
        inputs = _inputs(printout.sides.get("Input", {}), model, capture) if has_inputs else None
        return Run(printout.line, inputs, _outputs(printout, model, capture))
    except Damage as damage:
        return Run(printout.line, damage=str(damage))


def _inputs(printed: dict[int, list[re.Match[str]]], model: Model, capture: Capture) -> Tensors:
    inputs = {}
    for index, tensor in enumerate(model.graph.inputs):
        elements = printed.get(index, [])
        texts = _values(elements, f"Input[{index}]", TensorInfo.of(tensor))
        if not _is_real(elements):
            inputs[tensor.name] = _integers(texts, tensor, f"Input[{index}]")
            continue
        real, step = np.array(texts, np.float64).reshape(tensor.shape), printing_step(texts)
        below, inputs[tensor.name], above = (
            quantize_values(real + offset, tensor, f"Input[{index}]") for offset in (-step / 2, 0, step / 2)
        )
        if (below != above).any():
            capture.notes.append(
                f"Input[{index}] is printed with too few digits to be replayed exactly, which can explain a "
                "small difference. Prefer the raw file."
            )
    return inputs


def _outputs(printout: _Printout, model: Model, capture: Capture) -> list[BoardReading]:
    printed = printout.sides.get("Output", {})
    if not printed and printout.ended:
        return []
    every = range(len(model.outputs) + len(printout.not_tensors))
    has_own = printout.announced == len(model.outputs)
    indices = [index for index in every if has_own or index not in printout.not_tensors]
    if extra := set(printed) - set(indices[: len(model.outputs)]):
        raise Damage(f"it holds Output[{min(extra)}], and the model has {len(model.outputs)} outputs")
    readings = []
    for index, tensor, info in zip(indices, model.graph.outputs, model.outputs, strict=False):
        place, elements = f"Output[{index}]", printed.get(index, [])
        if not elements and (index in printout.not_tensors or info.dtype.name in _UNPRINTED_TYPES):
            capture.notes.append(
                f"The runner does not print '{info.name}' ({info.dtype}), so it is not compared."
            )
        elif _is_real(elements):
            readings.append(Printed.of(info, _values(elements, place, info)).recovered())
        else:
            readings.append(BoardReading(info, _integers(_values(elements, place, info), tensor, place)))
    return readings


def _is_real(elements: Sequence[re.Match[str]]) -> bool:
    """Older logs have no type tag."""
    return any(each["tag"] == "float" or "." in each["value"] for each in elements)


def _values(elements: Sequence[re.Match[str]], place: str, tensor: TensorInfo) -> list[str]:
    for position, element in enumerate(elements):
        if int(element["index"]) != position:
            raise Damage(f"{place}[{element['index']}] comes where {place}[{position}] should")
    if len(elements) != math.prod(tensor.shape):
        raise Damage(
            f"{place} has {len(elements):,} elements, and '{tensor.name}' {math.prod(tensor.shape):,}"
        )
    texts = [{"true": "1", "false": "0"}.get(each["value"], each["value"]) for each in elements]
    decimals = {len(text.partition(".")[2]) for text in texts if text[-1].isdigit()}
    if len(decimals) > 1:
        raise Damage(f"the elements of {place} have different numbers of decimals, so digits were lost")
    return from_memory_order(tensor, np.array(texts)).ravel().tolist()


def _integers(texts: Sequence[str], tensor: Tensor, place: str) -> np.ndarray:
    if tensor.dtype.is_float:
        raise InputError(f"the log's {place} holds integers, but '{tensor.name}' is {tensor.dtype}")
    try:
        return convert(np.array(texts).astype(np.int64).reshape(tensor.shape), tensor.dtype, place)
    except (ValueError, OverflowError, InputError):
        raise Damage(f"{place} holds a value that is no {tensor.dtype}") from None


def _ones(model: Model) -> list[Tensors]:
    """The runner's own input: the integer 1, or the real 1.0 if the program quantises it first."""
    raw = {tensor.name: np.ones(tensor.shape, tensor.dtype.numpy) for tensor in model.graph.inputs}
    scaled = [tensor for tensor in model.graph.inputs if tensor.quantization]
    reals = {each.name: quantize_values(np.ones(each.shape), each, each.name) for each in scaled}
    return [raw, raw | reals] if reals else [raw]
