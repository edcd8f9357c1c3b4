"""Reading and writing users' files: bounded reads, whole-or-nothing writes, no output over an input."""

import os
import re
import stat
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from npu_sim import limits
from npu_sim.errors import Error, InputError, OutputError

CACHE_VARIABLE = "NPU_SIM_CACHE"
_LONGEST_STEM = 180

_FileId = tuple[int, int]


@dataclass
class FileAccesses:
    """The files that a piece of work has read, and the existing files that its outputs will replace."""

    sources: dict[Path, None] = field(default_factory=dict)
    replaced: dict[_FileId, Path] = field(default_factory=dict)


_JOBS: ContextVar[tuple[FileAccesses, ...]] = ContextVar("jobs", default=())


@contextmanager
def job() -> Iterator[FileAccesses]:
    """Record every file that the block reads. Jobs nest, and each command is one."""
    token = _JOBS.set((*_JOBS.get(), opened := FileAccesses()))
    try:
        yield opened
    finally:
        _JOBS.reset(token)


def note_source(path: Path) -> None:
    """Record a file that is read without `read_bytes`. A folder stands for every file in it."""
    for each in _JOBS.get():
        each.sources[path.absolute()] = None
        _refuse_overlap(each.replaced, [path])


def reserve_outputs(outputs: Iterable[str | os.PathLike[str] | None], sources: Iterable[Path] = ()) -> None:
    """Call before the work. Raises OutputError if an output cannot be written, is the same file as another,
    or is one of `sources` or of the current job's. The job is then refused if it reads one later.
    """
    claimed: dict[_FileId | Path, Path] = {}
    replaced: dict[_FileId, Path] = {}
    for path in (Path(output) for output in outputs if output is not None):
        _require_writable(path)
        if _is_stream(path):
            continue
        real = Path(os.path.realpath(path))
        if (key := _file_id(real) or real) in claimed:
            raise OutputError(f"two outputs would go to one file, as {claimed[key]} and as {path}")
        claimed[key] = path
        if real.exists():
            replaced |= {found: path for place in (real, *real.parents) if (found := _file_id(place))}
    _refuse_overlap(replaced, [*sources, *(source for each in _JOBS.get() for source in each.sources)])
    for each in _JOBS.get():
        each.replaced |= replaced


def _refuse_overlap(replaced: dict[_FileId, Path], sources: Iterable[Path]) -> None:
    for source in sources if replaced else ():
        if (found := _file_id(source)) and found in replaced:
            raise OutputError(
                f"writing {replaced[found]} would overwrite the input {source}; choose another name or folder"
            )


def _file_id(path: Path) -> _FileId | None:
    """The device and inode, which all links to a file and all spellings of its path share."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino


def _is_stream(path: Path) -> bool:
    """A pipe or a device, such as /dev/stdout, is written in place, since a rename would remove it."""
    return path.is_fifo() or path.is_char_device()


def _require_writable(path: Path) -> None:
    try:
        with suppress(FileNotFoundError):
            if stat.S_ISDIR(path.stat().st_mode):
                raise OutputError(f"cannot write {path}: it is a folder")
            if not os.access(path, os.W_OK):
                raise OutputError(f"cannot write {path}: it is read-only")
        if not _is_stream(path):
            folder = next(parent for parent in Path(os.path.realpath(path)).parents if parent.exists())
            tempfile.TemporaryFile(dir=folder).close()
    except OSError as cause:
        raise OutputError(f"cannot write {path}: {cause.strerror}") from cause


def read_bytes(path: Path, error: type[Error] = InputError) -> bytes:
    note_source(path)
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
    try:
        if _is_stream(path):
            with path.open("wb") as stream:
                yield stream
            return
        real = Path(os.path.realpath(path))
        partial = real.parent / f".{uuid.uuid4().hex}.partial"
        real.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as stream:
                yield stream
            partial.replace(real)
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
    """The folder for data that can be regenerated: compiled kernels and sweep checkpoints."""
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
