"""The fields of a program file. docs/programs.md describes them."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PlainSerializer, PlainValidator

from npu_sim.ir import DType, Layer, Quantization
from npu_sim.machine.memory import Wrap
from npu_sim.machine.program import TileOf
from npu_sim.target.engine import DEFAULT_DMA
from npu_sim.target.schema import Target

FORMAT = "npu-sim program"
VERSION = 1
MAIN = "main"

_TYPES = {str(each): each for each in DType}


def _dtype(name: Any) -> DType:
    if str(name) not in _TYPES:
        raise ValueError(f"a type must be one of {', '.join(_TYPES)}, not {name!r}")
    return _TYPES[str(name)]


TypeName = Annotated[DType, PlainValidator(_dtype), PlainSerializer(str)]
Extents = tuple[NonNegativeInt, ...]
LayerNumber = NonNegativeInt
"""A position in the file's `layers`."""
Attributes = dict[str, Any]
"""The fields of an operator, an encoding or an operation's work. The first two have a `name` as well."""


class Entry(BaseModel):
    model_config = ConfigDict(extra="forbid", ser_json_bytes="base64", val_json_bytes="base64")


class RegionEntry(Entry):
    memory: str
    size: NonNegativeInt
    contents: str | None = None
    """A key of the file's `data`."""
    persistent: bool = False
    may_read_unwritten: bool = False


class AllocationEntry(Entry):
    name: str
    region: str
    address: NonNegativeInt
    size: NonNegativeInt
    first: int
    last: int


class ViewEntry(Entry):
    region: str
    address: int
    shape: Extents
    dtype: TypeName = DType.UINT8
    strides: tuple[int, ...] | None = None
    """Left out, the view is dense and row-major."""
    brick_stride: int | None = None
    wraps: tuple[Wrap, ...] = ()
    holds: str = ""


class EncodedEntry(Entry):
    ranges: list[ViewEntry] = Field(min_length=1)
    encoding: Attributes


class StepEntry(Entry):
    """It has one of `operator`, `scale_by_records` and `table`."""

    layer: LayerNumber | None = None
    """Left out, the command's."""
    dtype: TypeName
    operator: Attributes | None = None
    scale_by_records: Attributes | None = None
    table: EncodedEntry | None = None


class ScalarEntry(Entry):
    dtype: TypeName
    shape: Extents = ()
    values: list[bool | int | float | Literal["inf", "-inf", "nan"]]


class OperandEntry(Entry):
    """It has one of `view` and `scalar`."""

    view: ViewEntry | None = None
    scalar: ScalarEntry | None = None
    steps: list[StepEntry] = []


class TensorEntry(Entry):
    name: str
    shape: Extents
    dtype: TypeName
    contents: str | None = None
    quantization: Quantization | None = None


class NodeEntry(Entry):
    layer: LayerNumber
    operator: Attributes
    inputs: list[NonNegativeInt]
    outputs: list[NonNegativeInt]
    host_reason: str | None = None


class GraphEntry(Entry):
    """Nodes for the host. They name a tensor by its position in `tensors`."""

    tensors: list[TensorEntry]
    nodes: list[NodeEntry]
    inputs: list[NonNegativeInt]
    outputs: list[NonNegativeInt]


class DmaEntry(Entry):
    command: Literal["dma"]
    layer: LayerNumber
    source: ViewEntry
    destination: ViewEntry
    engine: str = DEFAULT_DMA
    indices: ViewEntry | None = None
    scatters: bool = False


class ComputeEntry(Entry):
    command: Literal["compute"]
    layer: LayerNumber
    operator: Attributes
    operands: list[OperandEntry]
    weights: EncodedEntry | None = None
    records: EncodedEntry | None = None
    dtype: TypeName
    steps: list[StepEntry] = []
    output: ViewEntry
    work: Attributes
    resumes: bool = False
    keeps: bool = False
    tile_of: TileOf | None = None
    flag: ViewEntry | None = None


class WaitEntry(Entry):
    command: Literal["wait"]
    layer: LayerNumber
    queue: str
    outstanding: NonNegativeInt = 0


class HostEntry(Entry):
    command: Literal["host"]
    layer: LayerNumber
    reads: list[ViewEntry]
    writes: list[ViewEntry]
    reason: str = "the program leaves it to the host"
    graph: GraphEntry


class CallEntry(Entry):
    command: Literal["call", "branch", "loop"]
    layer: LayerNumber
    reads: list[ViewEntry]
    writes: list[ViewEntry]
    programs: list[str]
    """The program called; the branches for true and for false; or the loop's condition and its body."""
    inline: bool = False


CommandEntry = Annotated[
    DmaEntry | ComputeEntry | WaitEntry | HostEntry | CallEntry, Field(discriminator="command")
]


class ProgramEntry(Entry):
    regions: dict[str, RegionEntry] = {}
    inputs: list[ViewEntry] = []
    outputs: list[ViewEntry] = []
    commands: list[CommandEntry]
    allocations: list[AllocationEntry] = []


class Document(Entry):
    format: str
    version: int
    model: str = ""
    compiler: Literal["vela", "npu-sim", "cpu"] = "npu-sim"
    """Whose rules the program follows. Ours is held to the target's engines and memories."""
    vela_version: str | None = None
    layers: list[Layer]
    programs: dict[str, ProgramEntry]
    target: Target | None = None
    data: dict[str, bytes] = {}
