"""What a comparison with a testbench's dumps found."""

from dataclasses import dataclass, field
from typing import Any

from npu_sim.vectors.places import Place

FORMAT_VERSION = 1


@dataclass(frozen=True)
class WrongFile:
    file: str
    """From the folder of vectors."""
    sample: int
    tensor: str
    elements: int
    differing: int
    unknown: int
    """How many of the differing words had an x or z digit."""
    largest_error: float
    index: int
    """This and the rest are of the first wrong element. The index counts the file's values from 0."""
    place: Place
    expected: float
    found: float | None

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "place"} | self.place.to_dict()


@dataclass
class Cause:
    """A change to the datapath under which we make exactly the first wrong file."""

    settings: dict[str, object]
    explained_files: int = 0

    def __str__(self) -> str:
        return " ".join(f"--set datapath.{name}={value}" for name, value in self.settings.items())


@dataclass
class VectorCheck:
    model: str
    target: str
    folder: str
    compiler: str
    vela_version: str | None
    """These two made the vectors."""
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
    causes: list[Cause] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)
    """Files that look like dumps, but are named after no tensor."""
    notes: list[str] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return not self.wrong

    @property
    def first_difference(self) -> WrongFile | None:
        return self.wrong[0] if self.wrong else None

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {
            "version": FORMAT_VERSION,
            "status": "match" if self.passed else "mismatch",
            "passed": self.passed,
            "first_difference": self.wrong[0].to_dict() if self.wrong else None,
            "wrong": [each.to_dict() for each in self.wrong],
            "causes": [vars(each) for each in self.causes],
        }
