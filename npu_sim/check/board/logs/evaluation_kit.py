"""Logs of Arm's ML Embedded Evaluation Kit.

`Profile for NAME:` has a current, an older and a full-statistics form. The dumps `input tensors populated`
and `output tensors post inference` are replayed and compared; a missing dump or a wrong total is damage.
Versions, the arena's size, operators and top results are kept under the report's `board`.
"""

import re
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from npu_sim.check.board.logs.capture import Capture, Damage, Run
from npu_sim.check.board.readings import BoardReading, Tensors, byte_count, from_bytes
from npu_sim.errors import InputError
from npu_sim.model import Model, TensorInfo

MARK = re.compile(
    r"Profile for .*:|input tensors populated|output tensors post inference|Model INPUT tensors"
)

_LEVEL = re.compile(r"(?:TRACE|DEBUG|INFO|WARN|ERROR)\s+-\s")
_HEADINGS = (
    "Initial input tensors values",
    "Initial output tensors values",
    "input tensors populated",
    "output tensors post inference",
)
_INPUT, _OUTPUT = _HEADINGS[2:]
_BYTE = re.compile(r"\b0x([0-9a-f]{2})(?=\s*,|\s*$)", re.IGNORECASE)
_NAME, _VALUE = r"(?P<name>[A-Za-z]\w*(?: \w+){0,5}?)", r"(?P<value>\d{1,20}(?:\.\d+)?)"
_UNIT = r"(?P<unit>cycles|beats|(?:milli|micro)?seconds|[mu]?s)"
_COUNTERS = (
    re.compile(rf"{_NAME} {_UNIT} ?: ?\d+ ?/ ?{_VALUE} ?/ ?\d+ ?/ ?\d+"),
    re.compile(rf"{_NAME} {_UNIT} ?: ?{_VALUE}"),
    re.compile(rf"{_NAME} ?: ?{_VALUE} (?P<unit>[a-z]+)"),
)
_MILLISECONDS = {"s": 1e3, "seconds": 1e3, "ms": 1, "milliseconds": 1, "us": 1e-3, "microseconds": 1e-3}
_ACTIVE = "NPU ACTIVE"
_NUMBERS = {
    "macs_per_cycle": "MACs/cc",
    "arena_bytes": "Activation buffer (a.k.a tensor arena) size used",
    "inferences": "Total number of inferences",
}
_VERSIONS = {"architecture": "Arch", "driver": "Driver", "command_stream": "Cmd stream"}


@dataclass(frozen=True)
class _Message:
    line: int
    text: str
    has_level: bool


@dataclass
class _Profile:
    values: dict[str, float] = field(default_factory=dict)
    milliseconds: dict[str, float] = field(default_factory=dict)
    overflows: list[str] = field(default_factory=list)


def read(lines: Sequence[str], model: Model) -> Capture:
    messages = list(_messages(lines))
    texts = [message.text for message in messages if message.has_level]
    capture = Capture(cycles_counter=_ACTIVE, details=_details(texts))
    _check_interface(texts, model, capture)
    _add_counters(_profiles(texts), capture)
    capture.runs = [_run(line, dumps, model) for line, dumps in _dumps(messages)]
    return capture


def _messages(lines: Sequence[str]) -> Iterator[_Message]:
    """Some messages lack a newline, so a line may hold several. Before them is a time stamp or a dump."""
    for number, line in enumerate(lines, 1):
        for position, part in enumerate(_LEVEL.split(line)):
            if text := " ".join(part.split()):
                yield _Message(number, text, position > 0)


def _details(texts: Sequence[str]) -> dict[str, object]:
    labelled = {label.strip(): value.strip() for label, _, value in (text.partition(":") for text in texts)}
    details: dict[str, object] = {
        key: labelled[label] for key, label in _VERSIONS.items() if label in labelled
    }
    for key, label in _NUMBERS.items():
        if re.fullmatch(r"\d{1,20}", labelled.get(label, "")):
            details[key] = int(labelled[label])
    operators = [name for label, name in labelled.items() if re.fullmatch(r"Operator \d+", label)]
    if operators:
        details["cpu_operators"] = [name for name in operators if name != "ethos-u"]
    if results := [text for text in texts if re.match(r"\d+\) \d+ \(\S+\) ->", text)]:
        details["top_results"] = results
    return details


def _check_interface(texts: Sequence[str], model: Model, capture: Capture) -> None:
    """The log's description of its model tells another model from a damaged dump."""
    pattern = r"Model INPUT tensors(.*?)Model OUTPUT tensors(.*?)(?:Activation buffer|Number of operators|\Z)"
    found = re.search(pattern, "\n".join(texts), re.DOTALL)
    if not found:
        return
    for role, tensors, text in (("input", model.inputs, found[1]), ("output", model.outputs, found[2])):
        sizes = [int(size) for size in re.findall(r"tensor occupies (\d{1,20}) bytes", text)]
        ours = list(map(byte_count, tensors))
        # A description that lost lines is not yet another model.
        if any(size not in ours for size in sizes):
            raise InputError(
                f"the log is of another model: its {role}s have {sizes} bytes, "
                f"and those of {model.name} {ours}"
            )
        for tensor, description in zip(tensors, text.split("tensor type is")[1:], strict=False):
            if sizes == ours and not _describes(description, tensor):
                capture.notes.append(
                    f"The log gives {role} '{tensor.name}' another type, scale or zero point "
                    f"than {model.name} does. Is it of another model?"
                )


def _describes(description: str, tensor: TensorInfo) -> bool:
    scale = re.search(r"Scale\[0\] = (\d+\.\d{6})$", description, re.MULTILINE)
    zero_point = re.search(r"ZeroPoint\[0\] = (-?\d{1,20})$", description, re.MULTILINE)
    if description.lower().split()[:1] != [tensor.dtype.name]:
        return False
    if tensor.scale is None or not (scale and zero_point):
        return True
    return abs(float(scale[1]) - tensor.scale) <= 1e-6 and int(zero_point[1]) == tensor.zero_point


def _profiles(texts: Sequence[str]) -> list[_Profile]:
    """A counter's overflow is announced when it is read, which is before its block is printed."""
    profiles: list[_Profile] = []
    waiting: list[str] = []
    for text in texts:
        if re.match(r"Profile for .*:", text):
            profiles.append(_Profile(overflows=waiting))
            waiting = []
        elif "overflow detected" in text.lower():
            waiting.append(text)
        elif profiles and (found := next(filter(None, (each.fullmatch(text) for each in _COUNTERS)), None)):
            profile, name = profiles[-1], found["name"]
            profile.values[name] = float(found["value"])
            if name.upper() == "DURATION" and found["unit"] in _MILLISECONDS:
                profile.milliseconds[name] = profile.values[name] * _MILLISECONDS[found["unit"]]
            profile.overflows += waiting
            waiting = []
    if profiles:
        profiles[-1].overflows += waiting
    return profiles


def _add_counters(profiles: Sequence[_Profile], capture: Capture) -> None:
    # Pre- and post-processing have blocks of their own, in which the NPU does nothing.
    inferences = [each for each in profiles if each.values.get(_ACTIVE) or each.overflows] or profiles
    durations = []
    for profile in inferences:
        for warning in profile.overflows:
            named = [name for name in profile.values if _names(warning, name)]
            invalid = named or [name for name, value in profile.values.items() if not value]
            capture.notes.append(f"The log warns '{warning}'; left out: {', '.join(invalid) or 'nothing'}.")
            profile.values = {name: value for name, value in profile.values.items() if name not in invalid}
        capture.counters.append(profile.values)
        durations += [value for name, value in profile.milliseconds.items() if name in profile.values]
    capture.latency_ms = statistics.median(durations) if durations else None


def _names(warning: str, counter: str) -> bool:
    short = counter.removeprefix("NPU ").removeprefix("ETHOSU_PMU_")
    return bool(re.search(rf"(?<!CPU )(?<![A-Z]){re.escape(short)}\b", warning.upper()))


def _dumps(messages: Sequence[_Message]) -> list[tuple[int, dict[str, bytearray]]]:
    """Each run's first line, and the bytes under each of its headings."""
    runs: list[tuple[int, dict[str, bytearray]]] = []
    current, rank = bytearray(), len(_HEADINGS)
    for message in messages:
        heading = next((each for each in _HEADINGS if each in message.text), None)
        if heading:
            if _HEADINGS.index(heading) <= rank:
                runs.append((message.line, {}))
            current, rank = runs[-1][1].setdefault(heading, bytearray()), _HEADINGS.index(heading)
        elif not message.has_level:
            current += bytes.fromhex("".join(_BYTE.findall(message.text)))
    return runs


def _run(line: int, dumps: dict[str, bytearray], model: Model) -> Run:
    try:
        inputs = _tensors(dumps, _INPUT, model.inputs) if _INPUT in dumps or len(dumps) > 1 else None
        outputs = _tensors(dumps, _OUTPUT, model.outputs)
    except Damage as damage:
        return Run(line, damage=str(damage))
    return Run(line, inputs, [BoardReading(tensor, outputs[tensor.name]) for tensor in model.outputs])


def _tensors(dumps: dict[str, bytearray], heading: str, tensors: Sequence[TensorInfo]) -> Tensors:
    if heading not in dumps:
        raise Damage(f"the dump '{heading}' is missing")
    data, wanted = dumps[heading], sum(map(byte_count, tensors))
    if len(data) != wanted:
        raise Damage(f"the dump '{heading}' holds {len(data):,} bytes, and the model's tensors {wanted:,}")
    return from_bytes(tensors, bytes(data))
