"""Writes a folder of vectors through a staging folder, and deletes only an earlier manifest's files."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path

from npu_sim import files
from npu_sim.errors import OutputError
from npu_sim.vectors import manifest


@contextlib.contextmanager
def staging(folder: Path, sources: Sequence[Path]) -> Iterator[Path]:
    """Gives a hidden folder to fill. Its files move to `folder` once the block ends without an error.

    It refuses to replace earlier vectors among which is one of `sources`.
    """
    try:
        if folder.exists() and not folder.is_dir():
            raise OutputError(f"cannot write vectors to {folder}: it is not a folder")
        earlier = manifest.read_manifest(folder)
        replaced = [*earlier.paths, *filter(None, [earlier.recipe.program])] if earlier else []
        files.reserve_outputs([folder / path for path in replaced], sources)
        stage = (folder if folder.exists() else folder.parent) / f".{uuid.uuid4().hex}.partial"
        stage.mkdir(parents=True)
        try:
            yield stage
            if stage.parent == folder:
                _merge(stage, folder, [manifest.NAME, *replaced] if earlier else [])
            else:
                stage.rename(folder)
        finally:
            shutil.rmtree(stage, ignore_errors=True)
    except OSError as cause:
        raise OutputError(f"cannot write vectors to {folder}: {cause.strerror}") from cause


def _merge(stage: Path, folder: Path, earlier: list[str]) -> None:
    """The old manifest is deleted first and the new one moved last, so a folder with one is complete."""
    new = [path.relative_to(stage) for path in stage.rglob("*") if path.is_file()]
    new.sort(key=lambda path: path == Path(manifest.NAME))
    old = list(map(Path, earlier))
    subfolders = {folder / parent for path in (*new, *old) for parent in path.parents[:-1]}
    blocked = [folder / path for path in set(new) - set(old) if os.path.lexists(folder / path)]
    blocked += [path for path in subfolders if path.is_symlink() or path.is_file()]
    if blocked:
        raise OutputError(
            f"cannot write vectors to {folder}: {min(blocked)} is in the way; move it or use another folder"
        )
    for path in old:
        (folder / path).unlink(missing_ok=True)
    for emptied in sorted({folder / parent for path in old for parent in path.parents[:-1]}, reverse=True):
        with contextlib.suppress(OSError):  # It stays if a testbench has left files in it.
            emptied.rmdir()
    for path in new:
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (stage / path).rename(folder / path)
