"""What a comparison with a testbench's dumps found."""

from dataclasses import dataclass, field
from typing import Any

from pydantic import SerializerFunctionWrapHandler, computed_field, model_serializer

from npu_sim.check.results import ComparisonResult
from npu_sim.vectors.places import Location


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

    @model_serializer(mode="wrap")
    def _with_place_inline(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        fields = serialize(self)
        place = fields.pop("place")
        return fields | place


@dataclass
class DumpCause:
    """A change to the datapath under which we make exactly the first wrong file."""

    settings: dict[str, object]
    explained_files: int = 0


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

    def _status(self) -> str:
        return "mismatch" if self.wrong else "match"

    @computed_field  # type: ignore[prop-decorator]
    @property
    def first_difference(self) -> WrongFile | None:
        return self.wrong[0] if self.wrong else None
