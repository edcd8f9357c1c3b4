"""A compiled model's commands with their fields named, in the words of Vela's own listing.

Vela's own listing, `--verbose-register-command-stream`, has the same offsets. It misprints a negative
OP_SCALAR.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

from npu_sim.errors import InputError
from npu_sim.ethosu.decoder import layers_of
from npu_sim.ethosu.isa import HAS_PAYLOAD
from npu_sim.ethosu.segment import EthosUSegment, segments_of
from npu_sim.ethosu.stream import Instruction
from npu_sim.ir import Graph, Layer
from npu_sim.machine.memory import Memory
from npu_sim.serialization import Serializable


@dataclass(frozen=True)
class Line(Serializable):
    offset: int
    """Bytes from the first command."""
    code: int
    parameter: int
    payload: int | None
    name: str
    fields: dict[str, str]
    layer: Layer

    @classmethod
    def of(cls, instruction: Instruction, layer: Layer) -> "Line":
        offset, code, value, opcode, _ = instruction
        fields = {each.name: each.show(value) for each in opcode.fields}
        payload = value >> 16 if code & HAS_PAYLOAD else None
        return cls(offset, code, value & 0xFFFF, payload, opcode.name, fields, layer)

    def __str__(self) -> str:
        payload = "" if self.payload is None else f"{self.payload:08x}"
        words = f"{self.offset:#08x}: {payload:8} {self.parameter:04x} {self.code:04x}"
        fields = "".join(f", {name} = {value}" for name, value in self.fields.items())
        return f"{words} - {self.name:30} {self.parameter:5}{fields}"


@dataclass(frozen=True)
class Listing(Serializable):
    """One `ethos-u` operator."""

    layer: Layer
    configuration: str
    region_bytes: dict[str, int]
    commands: tuple[Line, ...]

    def __str__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        yield _comment(f"{self.layer}: {len(self.commands):,} commands for {self.configuration}")
        yield from (_comment(f"{name}: {size:,} bytes") for name, size in self.region_bytes.items())
        layer = None
        for line in self.commands:
            if line.layer != layer:
                yield _comment(str(layer := line.layer))
            yield str(line)


@dataclass(frozen=True)
class Disassembly(Serializable):
    version: int = field(default=1, kw_only=True)
    segments: tuple[Listing, ...]

    def __str__(self) -> str:
        return "\n\n".join(map(str, self.segments))


def disassemble(graph: Graph) -> Disassembly:
    segments = segments_of(graph)
    if not segments:
        raise InputError("the model has no Ethos-U command stream; compile it with Vela first")
    return Disassembly(tuple(map(_listing, segments)))


def _listing(segment: EthosUSegment) -> Listing:
    compiled = segment.compiled
    layers = layers_of(compiled.stream, compiled.layer, compiled.layers)
    lines = tuple(map(Line.of, compiled.stream.instructions, layers))
    sizes = {
        region.name: region.size for region in segment.program.regions if region.memory is not Memory.TABLE
    }
    return Listing(compiled.layer, segment.configuration, sizes, lines)


def _comment(text: str) -> str:
    """Names come from the file, so what a terminal would obey is escaped."""
    return "// " + "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
