"""What a comparison with a testbench's dumps found."""

from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import Field, computed_field

from npu_sim.check.results import ComparisonResult, inline
from npu_sim.vectors.places import Location
from npu_sim.vectors.random_layers.spec import LayerSpec


@dataclass(frozen=True)
class WrongFile:
    file: str
    """Relative to the folder of vectors."""
    sample: int
    tensor: str
    elements: int
    differing: int
    unknown: int
    """How many of the differing words had an x or z digit."""
    largest_error: int | float
    index: int
    """This and the rest are of the first wrong element. The index counts the file's values from 0."""
    place: Location
    expected: bool | int | float
    found: int | float | None

    _serializer = inline("place")


@dataclass
class DumpCause:
    """A change to the datapath under which we make wrong files exactly. `diagnosis` has all causes."""

    settings: dict[str, object]
    explained_files: int = 0


@dataclass(frozen=True)
class ShrunkCase:
    """A small layer in place of a failing case, which `folder` holds as vectors."""

    folder: str
    source: str
    """The wrong file that it was made from."""
    is_simulated: bool
    """If so, it is the smallest layer found that still fails. If not, a slice that holds a wrong value."""
    rounds: int
    terms_before: int
    terms: int
    """The products, or other terms, of all its results."""
    layer: LayerSpec


@dataclass
class VectorCheck(ComparisonResult):
    """`compiler` and `vela_version` are those that made the vectors."""

    folder: str
    cases: int = 0
    dumped_cases: int = 0
    """Those for which some result is in a file that `vectors` did not write, or not with these bytes."""
    undumped: list[str] = field(default_factory=list)
    """The folders of the other cases."""
    files: int = 0
    untouched_files: int = 0
    dumped_files: int = 0
    """The results that were compared."""
    stored_files: int = 0
    """Dumps that were compared with the folder's own files, because the program is another now."""
    wrong: list[WrongFile] = field(default_factory=list)
    """In the order in which the values are made."""
    causes: list[DumpCause] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)
    """Files that look like dumps, but are named after no tensor."""
    shrunk: ShrunkCase | None = None
    failure: Annotated[Any, Field(exclude=True)] = field(default=None, repr=False, compare=False)
    """The `Observation` of the first wrong result of an operation, from which shrinking starts."""

    @property
    def status(self) -> str:
        return "mismatch" if self.wrong else "match"

    @computed_field  # type: ignore[prop-decorator]
    @property
    def first_difference(self) -> WrongFile | None:
        return self.wrong[0] if self.wrong else None
