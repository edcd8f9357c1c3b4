"""Checkpoints a sweep's finished batches, so that it can resume after an interruption."""

import hashlib
import importlib.metadata
import json
import shutil
from contextlib import suppress
from dataclasses import asdict

from npu_sim import files
from npu_sim.errors import Error
from npu_sim.explore.sweep.points import Batch
from npu_sim.explore.sweep.results import FORMAT_VERSION, SweepRow


class Journal:
    """A folder in the cache, with a file for each batch. It only saves time, so I/O errors are ignored."""

    def __init__(self, sweep: object) -> None:
        """`sweep` is whatever tells this sweep from others that may be under way."""
        described = f"{importlib.metadata.version('npu-sim')} {sweep!r}"
        self._folder = files.cache_folder() / "sweeps" / hashlib.sha256(described.encode()).hexdigest()

    def rows_of(self, batch: Batch) -> list[SweepRow] | None:
        with suppress(Error, ValueError, TypeError, KeyError):
            stored = json.loads(files.read_text(self._folder / f"{batch.key}.json"))
            if stored["version"] == FORMAT_VERSION and len(stored["rows"]) == len(batch.points):
                return [SweepRow(**row) for row in stored["rows"]]
        return None

    def keep(self, batch: Batch, rows: list[SweepRow]) -> None:
        with suppress(Error):
            document = {"version": FORMAT_VERSION, "rows": list(map(asdict, rows))}
            files.write_file(self._folder / f"{batch.key}.json", json.dumps(document, default=str))

    def discard(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
