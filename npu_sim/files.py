"""Reading and writing users' files: bounded reads, whole-or-nothing writes, harmless names."""

import os
import re
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from npu_sim import limits
from npu_sim.errors import Error, InputError, OutputError

CACHE_VARIABLE = "NPU_SIM_CACHE"
_LONGEST_STEM = 180


def read_bytes(path: Path, error: type[Error] = InputError) -> bytes:
    try:
        limits.check_limit(f"the size of {path} in bytes", path.stat().st_size, limits.FILE_BYTES)
        return path.read_bytes()
    except OSError as cause:
        raise error(f"cannot read {path}: {cause.strerror}") from cause


def read_text(path: Path, error: type[Error] = InputError) -> str:
    try:
        return read_bytes(path, error).decode("utf-8-sig")
    except UnicodeDecodeError as cause:
        raise error(f"{path} is not UTF-8 text (byte {cause.start}); save it as UTF-8") from cause


@contextmanager
def writing(path: Path) -> Iterator[BinaryIO]:
    """Open `path` so that it appears only once it is complete, creating its folder."""
    partial = path.parent / f".{uuid.uuid4().hex}.partial"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as stream:
                yield stream
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as cause:
        raise OutputError(f"cannot write {path}: {cause.strerror}") from cause


def write_file(path: Path, content: bytes | str) -> None:
    with writing(path) as stream:
        stream.write(content.encode() if isinstance(content, str) else content)


def spreadsheet_cell(value: object) -> object:
    """A CSV cell that a spreadsheet will not take for a formula."""
    is_risky = isinstance(value, str) and (value[:1] in ("\t", "\r") or value.lstrip()[:1] in tuple("=+-@"))
    return f"'{value}" if is_risky else value


def cache_folder() -> Path:
    """For what can be made again: compiled kernels, and the progress of sweeps."""
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111 (never raises)
    return Path(os.environ.get(CACHE_VARIABLE) or Path(caches, "npu-sim"))


def natural_order(name: str) -> str:
    """A sort key under which numbers in names count as numbers: 2 comes before 10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), name)


def file_stems(names: Iterable[str]) -> dict[str, str]:
    """A distinct file name for each tensor name, none of which can leave its folder."""
    stems: dict[str, str] = {}
    taken: set[str] = set()
    for name in dict.fromkeys(names):
        plain = re.sub(r"[^\w.\-]|^\.", "_", name, flags=re.ASCII)[:_LONGEST_STEM] or "_"
        stem, copies = plain, 1
        while stem.casefold() in taken:
            copies += 1
            stem = f"{plain}_{copies}"
        taken.add(stem.casefold())
        stems[name] = stem
    return stems
