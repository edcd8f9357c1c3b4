"""The points of a grid, in batches that share a compilation, and what a worker does with a batch."""

import functools
import hashlib
import itertools
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from npu_sim import limits
from npu_sim.emulator import Emulator
from npu_sim.errors import DoesNotFitError, Error, InputError
from npu_sim.model import Model, load
from npu_sim.sweep.results import SweepRow
from npu_sim.target.loader import load_target
from npu_sim.target.schema import Target

SRAM_SIZE = "memory.sram.size_bytes"
_LARGEST_BATCH = 10


@dataclass(frozen=True)
class ModelSource:
    label: str
    path: Path
    stamp: str
    """Changes when the file does."""
    shapes: tuple[tuple[str, tuple[int, ...]], ...]
    arithmetic: str | None

    @classmethod
    def of(cls, label: str, shapes: Mapping[str, Sequence[int]], arithmetic: str | None) -> "ModelSource":
        path = Path(label).resolve()
        parts = [part.stat() for part in [path, *sorted(path.rglob("*"))] if part.is_file()]
        stamp = str([(part.st_size, part.st_mtime_ns) for part in parts])
        return cls(
            label, path, stamp, tuple((name, tuple(shape)) for name, shape in shapes.items()), arithmetic
        )


@dataclass(frozen=True)
class Batch:
    """Points that differ in nothing but the size of SRAM, by their positions in the table."""

    source: ModelSource
    target: Target
    compiler: str | None
    points: dict[int, dict[str, Any]]

    @functools.cached_property
    def key(self) -> str:
        described = [repr(self.source), self.target.model_dump(mode="json"), self.compiler, self.points]
        return hashlib.sha256(json.dumps(described, default=str).encode()).hexdigest()


def batches_of(
    sources: Sequence[ModelSource],
    targets: Sequence[Target],
    grid: Mapping[str, Sequence[Any]],
    compiler: str | None,
) -> list[Batch]:
    for field, values in grid.items():
        if isinstance(values, str) or not len(values):
            raise InputError(f"the sweep needs a list of values for {field}, not {values!r}")
    count = len(sources) * len(targets) * math.prod(map(len, grid.values()))
    limits.check_limit("the number of points in the sweep", count, limits.SWEEP_POINTS)
    batches, positions = [], itertools.count()
    for source, target in itertools.product(sources, targets):
        groups: dict[str, dict[int, dict[str, Any]]] = {}
        for values in itertools.product(*grid.values()):
            settings = dict(zip(grid, map(_plain, values), strict=True))
            groups.setdefault(repr(settings | {SRAM_SIZE: None}), {})[next(positions)] = settings
        for points in (list(group.items()) for group in groups.values()):
            for at in range(0, len(points), _LARGEST_BATCH):
                batches.append(Batch(source, target, compiler, dict(points[at : at + _LARGEST_BATCH])))
    return batches


def _plain(value: Any) -> Any:
    """JSON has no NumPy numbers."""
    return value.item() if isinstance(value, np.generic) else value


def estimate_batch(batch: Batch) -> list[SweepRow]:
    """A row for each point, in order. A point that fails gives its reason."""
    rows, emulator = [], None
    for settings in batch.points.values():
        row = functools.partial(SweepRow, batch.source.label, batch.target.name, settings)
        try:
            target = load_target(batch.target, settings)
            emulator = emulator or Emulator(_loaded(batch.source), target, batch.compiler)
            found = emulator.estimate_with_sram(target.memory.sram.size_bytes)
        except DoesNotFitError as error:
            rows.append(row("does not fit", str(error), sram_bytes=error.needed_bytes))
        except Error as error:
            rows.append(row("failed", str(error)))
        else:
            rows.append(
                row(
                    latency_ms=found.latency_ms,
                    npu_cycles=found.npu_cycles,
                    macs_per_cycle=target.npu.macs_per_cycle,
                    sram_bytes=found.sram_bytes,
                    mac_use=found.mac_use,
                    bound="host" if 2 * found.host_ms > found.latency_ms else next(iter(found.causes), ""),
                )
            )
    return rows


@functools.lru_cache(maxsize=2)
def _loaded(source: ModelSource) -> Model:
    return load(source.path, dict(source.shapes), source.arithmetic)
