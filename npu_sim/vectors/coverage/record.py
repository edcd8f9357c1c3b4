"""Coverage as it is stored: every bin of a target, with its count."""

import json
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, NonNegativeInt, ValidationError

from npu_sim import files
from npu_sim.errors import InputError
from npu_sim.model import PathLike

FORMAT = "npu-sim coverage"
VERSION = 1


class BinCount(BaseModel):
    group: str
    name: str
    hits: NonNegativeInt = 0
    """The number of cases that fell into it."""
    unreachable: str | None = None
    """What in the target rules it out."""

    @property
    def is_reachable(self) -> bool:
        """A hit outweighs a proof, which holds for our own compiler's programs."""
        return bool(self.hits) or self.unreachable is None


class Coverage(BaseModel):
    """It counts what vectors hold, whether or not they have been simulated."""

    format: Literal["npu-sim coverage"] = "npu-sim coverage"
    version: Literal[1] = 1
    target: str
    fingerprint: str
    """Of the fields of the target that give the bins their meaning."""
    runs: list[str]
    bins: list[BinCount]

    @property
    def reachable(self) -> int:
        return sum(each.is_reachable for each in self.bins)

    @property
    def closed(self) -> int:
        return sum(bool(each.hits) for each in self.bins)

    @property
    def percent(self) -> float:
        return 100 * self.closed / self.reachable if self.reachable else 0.0

    @property
    def empty(self) -> list[BinCount]:
        return [each for each in self.bins if each.is_reachable and not each.hits]

    @property
    def groups(self) -> dict[str, "Coverage"]:
        found: dict[str, list[BinCount]] = {}
        for each in self.bins:
            found.setdefault(each.group, []).append(each)
        return {name: self.model_copy(update={"bins": bins}) for name, bins in found.items()}

    @property
    def summary(self) -> dict[str, Any]:
        return {"closed": self.closed, "reachable": self.reachable, "percent": self.percent}

    def merged(self, other: "Coverage") -> "Coverage":
        """Bins are matched by name, so counts outlive a version of npu-sim that adds bins."""
        if other.fingerprint != self.fingerprint:
            raise InputError(
                f"coverage of {other.target} cannot be merged with that of {self.target}: "
                "their datapaths, limits or arrays differ"
            )
        bins = {each.name: each for each in self.bins}
        for each in other.bins:
            before = bins[each.name].hits if each.name in bins else 0
            bins[each.name] = each.model_copy(update={"hits": before + each.hits})
        return self.model_copy(update={"runs": self.runs + other.runs, "bins": list(bins.values())})

    def save(self, path: PathLike) -> None:
        files.write_file(Path(path), self.model_dump_json(indent=1) + "\n")


def read_coverage_file(path: Path) -> Coverage:
    try:
        document = json.loads(files.read_text(path))
    except (ValueError, RecursionError) as cause:
        raise InputError(f"{path} is not valid JSON: {cause}") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise InputError(f"{path} is not a coverage file")
    if (version := document.get("version")) != VERSION:
        raise InputError(f"{path} has version {version!r}; this npu-sim reads version {VERSION}")
    try:
        return Coverage.model_validate(document)
    except ValidationError as cause:
        first = cause.errors()[0]
        raise InputError(f"{path} is damaged at {'.'.join(map(str, first['loc']))}: {first['msg']}") from None
