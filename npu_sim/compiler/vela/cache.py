"""Keeps Vela's output on disk, under a digest of everything that decides it."""

import hashlib
import os
import time
import zipfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from npu_sim import files
from npu_sim.errors import OutputError

Entry = dict[str, bytes]

FORMAT_VERSION = 1
_CAPACITY_BYTES = 1 << 30


def cached(key: Iterable[bytes], make: Callable[[], Entry]) -> Entry:
    """The entry stored under `key`, or a new one. A damaged or read-only cache only costs time."""
    digest = hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in key)).hexdigest()
    path = files.cache_folder() / f"vela-v{FORMAT_VERSION}" / f"{digest}.zip"
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        if entry := {name: archive.read(name) for name in archive.namelist()}:
            _mark_used(path)
            return entry
    entry = make()
    with suppress(OSError, OutputError):
        # An entry holds a model's weights, so other users of the machine may not read the folder.
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with files.writing(path) as stream, zipfile.ZipFile(stream, "w") as archive:
            for name, content in entry.items():
                archive.writestr(name, content)
        _mark_used(path)
        _evict_least_recently_used(path.parent)
    return entry


def _mark_used(path: Path) -> None:
    """A file system's own clock is too coarse to order entries that are used in quick succession."""
    os.utime(path, ns=(time.time_ns(),) * 2)


def _evict_least_recently_used(folder: Path) -> None:
    entries = [(path.stat(), path) for path in folder.glob("*.zip")]
    excess = sum(status.st_size for status, _ in entries) - _CAPACITY_BYTES
    for status, path in sorted(entries, key=lambda entry: entry[0].st_mtime):
        if excess <= 0:
            return
        path.unlink(missing_ok=True)
        excess -= status.st_size
