"""npu-sim's extension to the MLPerf Tiny protocol. docs/board-protocol.md specifies it."""

import hashlib
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from npu_sim import files
from npu_sim.check.board.client import Client
from npu_sim.check.board.link import Fault, SerialLink, abbreviated
from npu_sim.check.board.readings import BoardReading, Tensors, byte_count, from_bytes, to_bytes
from npu_sim.check.board.results import BoardReport, medians
from npu_sim.errors import InputError, LinkError, ModelError
from npu_sim.formats.model_file import read_model_bytes
from npu_sim.limits import OPERATORS
from npu_sim.model import Model, TensorInfo

VERSION = 1

_LONGEST_COMMAND = 512
_SHORTEST_COMMAND = 80
_PUT_OVERHEAD = len("npu put 65535 4294967295  *ffffffff")
_GET_BYTES = 256
_MICROSECONDS = "microseconds"
_NPU_ACTIVE = "npu_active"


@dataclass(frozen=True)
class _Slot:
    """A tensor as the board lists it."""

    index: int
    role: str
    dtype: str
    size: int
    name: str


def model_hash(model: Model) -> str:
    """The SHA-256 of the model's file or C array; of a bundle, that of its files in their paths' order."""
    if model.path is None:
        raise InputError("a board names its model by the hash of a file: save this model, and load it again")
    inside = sorted((path for path in model.path.rglob("*") if path.is_file()), key=lambda path: path.parts)
    digest = hashlib.sha256()
    for path in inside or [model.path]:
        digest.update(files.read_bytes(path, ModelError) if inside else read_model_bytes(path))
    return digest.hexdigest()


def has_agent(link: SerialLink) -> bool:
    """Stock firmware answers with an error. So does an agent to a damaged word, but not twice alike."""

    def probe() -> bool:
        replies = []
        for _ in range(2):
            replies.append(link.ask(_sealed("npu info")))
            if any(message.startswith("m-npu-") for message in replies[-1]):
                return True
        if replies[0] != replies[1]:
            raise Fault("two replies to 'npu info' differ")
        return False

    return link.retrying("probing for the agent", probe)


class AgentClient(Client):
    """Every command and reply has a checksum, and every piece an offset, so each is repeated by itself."""

    source = "npu-sim-agent"

    def __init__(self, link: SerialLink, model: Model, report: BoardReport) -> None:
        super().__init__(link, model, report)
        self._runs: list[dict[str, float]] = []
        self._hash = model_hash(model)
        report.board |= {"agent_version": VERSION, "model_sha256": self._hash}
        count, command_size = link.retrying("reading the board's model", self._info)
        self._put_bytes = (min(max(command_size, _SHORTEST_COMMAND), _LONGEST_COMMAND) - _PUT_OVERHEAD) // 2
        slots = [link.retrying("listing tensors", partial(self._slot, index)) for index in range(count)]
        self._inputs = self._interface(slots, "input", model.inputs)
        self._outputs = self._interface(slots, "output", model.outputs)
        self._inner = self._inner_slots(slots)

    def run(self, inputs: Tensors, what: str, verify: bool) -> Sequence[BoardReading]:
        return self._infer(inputs, what, self._outputs)

    def inner_tensors(self, inputs: Tensors, what: str) -> Sequence[BoardReading]:
        return self._infer(inputs, what, self._inner) if self._inner else ()

    def measure(self, inputs: Tensors) -> None:
        counters = medians(self._runs)
        if microseconds := counters.pop(_MICROSECONDS, None):
            self.report.latency_ms = microseconds / 1000
        if _NPU_ACTIVE in counters:
            self.report.npu_cycles = round(counters[_NPU_ACTIVE])
        self.report.counters = counters
        if self.report.is_linux and "reference kernels" in str(self.report.board["firmware"]):
            self.report.note("The board's CPU ran slow reference kernels; time it with --kernels xnnpack.")

    def _infer(
        self, inputs: Tensors, what: str, wanted: Sequence[tuple[_Slot, TensorInfo]]
    ) -> list[BoardReading]:
        """A restart makes the board refuse `run` or `get`, which starts the whole sample again."""
        data = [(slot, to_bytes(inputs[tensor.name], tensor.dim_order)) for slot, tensor in self._inputs]
        checksum = zlib.crc32(b"".join(content for _, content in data))

        def attempt() -> list[BoardReading]:
            self._info()
            for slot, content in data:
                for at in range(0, len(content), self._put_bytes):
                    command = f"put {slot.index} {at} {content[at : at + self._put_bytes].hex()}"
                    self.link.retrying(what, partial(self._ask, command, f"put {slot.index} {at}"))
            *counters, _ = self._ask(f"run {checksum:08x}", "ran", busy=True)
            readings = [self._get(slot, tensor, what) for slot, tensor in wanted]
            found = (re.fullmatch(r"counter (\S+) (\d{1,20})", line) for line in counters)
            self._runs.append({each[1]: int(each[2]) for each in found if each})
            return readings

        return self.link.retrying(what, attempt)

    def _get(self, slot: _Slot, tensor: TensorInfo, what: str) -> BoardReading:
        data = bytearray()
        for at in range(0, slot.size, _GET_BYTES):
            size = min(_GET_BYTES, slot.size - at)
            pattern = rf"data {slot.index} {at} [0-9a-f]{{{2 * size}}}|refused .*"
            line = self.link.retrying(what, partial(self._ask, f"get {slot.index} {at} {size}", pattern))[-1]
            if line.startswith("refused"):
                raise Fault(f"the board {abbreviated(line, 80)}")
            data += bytes.fromhex(line.split()[-1])
        return BoardReading(tensor, from_bytes([tensor], bytes(data))[tensor.name])

    def _info(self) -> tuple[int, int]:
        """The number of tensors, and the longest command."""
        _, version, *fields = self._ask("info", r"info (1 \S+ \d{1,9} \d{1,9}|(?!1 )\d+ .*)")[-1].split()
        if version != str(VERSION):
            raise LinkError(
                f"the board's agent speaks version {version} of the protocol, and npu-sim {VERSION}"
            )
        if fields[0].lower() != self._hash:
            self.other_model = (
                f"the board holds another model: its SHA-256 is {abbreviated(fields[0], 64)}, "
                f"and that of {self.model.name} is {self._hash}"
            )
            # A Linux board shows its inner tensors quickly, so it is worth finding where the files differ.
            if not self.report.is_linux:
                raise LinkError(self.other_model)
            self.report.board["model_sha256"] = fields[0].lower()
        if int(fields[1]) > OPERATORS:
            raise LinkError(f"the board lists {int(fields[1]):,} tensors, above the limit of {OPERATORS:,}")
        return int(fields[1]), int(fields[2])

    def _slot(self, index: int) -> _Slot:
        line = self._ask(f"tensor {index}", rf"tensor {index} \S+ \S+ \d{{1,10}} .*")[-1]
        _, _, role, dtype, size, name = line.split(" ", 5)
        return _Slot(index, role, dtype, int(size), name.encode("latin-1").decode(errors="replace"))

    def _interface(
        self, slots: Sequence[_Slot], role: str, tensors: Sequence[TensorInfo]
    ) -> list[tuple[_Slot, TensorInfo]]:
        listed = [slot for slot in slots if slot.role == role]
        theirs = [f"{slot.size} bytes of {slot.dtype}" for slot in listed]
        ours = [f"{byte_count(tensor)} bytes of {tensor.dtype.name}" for tensor in tensors]
        if theirs != ours:
            raise LinkError(
                self.other_model
                or f"the board's {role}s are {theirs}, but those of {self.model.name} are {ours}"
            )
        return list(zip(listed, tensors, strict=True))

    def _inner_slots(self, slots: Sequence[_Slot]) -> list[tuple[_Slot, TensorInfo]]:
        listed = {slot.name: slot for slot in slots if slot.role == "inner"}
        made = (tensor.origin for node in self.model.graph.nodes for tensor in node.outputs)
        known = {o.name: TensorInfo(o.name, o.shape, o.dtype.numpy, None, None) for o in made if o}
        pairs = [
            (slot, tensor)
            for name, tensor in known.items()
            if (slot := listed.get(name))
            and (slot.size, slot.dtype) == (byte_count(tensor), tensor.dtype.name)
        ]
        if unknown := len(listed) - len(pairs):
            self.report.note(f"{unknown} of the board's inner tensors have no counterpart in the model.")
        return pairs

    def _ask(self, command: str, last: str, busy: bool = False) -> list[str]:
        """The reply's lines without prefix and checksum. The final one must match the pattern `last`."""
        reply = self.link.ask(_sealed(f"npu {command}"), 4 * _GET_BYTES, "m-npu-ran" if busy else None)
        lines = [message.rpartition(" *")[0] for message in reply]
        if not reply or reply != list(map(_sealed, lines)):
            raise Fault(f"the reply to '{abbreviated(command)}' was damaged")
        lines = [line.removeprefix("m-npu-") for line in lines]
        if not re.fullmatch(last, lines[-1]):
            raise Fault(f"the board answered '{abbreviated(command)}' with '{abbreviated(lines[-1], 80)}'")
        return lines


def _sealed(text: str) -> str:
    return f"{text} *{zlib.crc32(text.encode('latin-1')):08x}"
