"""Reads coverage from files and from folders of vectors."""

from functools import reduce
from pathlib import Path

from npu_sim.errors import InputError
from npu_sim.model import PathLike
from npu_sim.vectors.coverage.record import Coverage, read_coverage_file
from npu_sim.vectors.manifest import NAME, read_manifest


def read_coverage(source: PathLike, *others: PathLike) -> Coverage:
    """The sum of coverage files and folders of vectors, which must all be for one target."""
    return reduce(Coverage.merged, (_read(Path(each)) for each in (source, *others)))


def _read(path: Path) -> Coverage:
    if not path.is_dir():
        return read_coverage_file(path)
    if not (manifest := read_manifest(path)):
        raise InputError(f"{path} holds no vectors: it has no {NAME} of theirs")
    if not manifest.coverage:
        raise InputError(f"the vectors in {path} were written without coverage; write them anew")
    return manifest.coverage
