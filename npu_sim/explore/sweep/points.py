"""Groups a sweep's design points into batches that share a compilation, and estimates one batch."""

import functools
import hashlib
import importlib.metadata
import itertools
import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from npu_sim import files, limits
from npu_sim.compiler.vela.installation import VelaInstallation, chosen_vela
from npu_sim.emulator import Emulator, compiler_for, default_target
from npu_sim.errors import DoesNotFitError, Error, InputError, OutputError, UnavailableError
from npu_sim.explore.advice import on_chip_bytes
from npu_sim.explore.sweep.results import SweepRow
from npu_sim.model import Model, load, load_for_inputs
from npu_sim.target.loader import load_target
from npu_sim.target.schema import Target

SRAM_SIZE = "memory.sram.size_bytes"
_LARGEST_BATCH = 10


@dataclass(frozen=True)
class ModelSource:
    label: str
    path: Path
    stamp: str
    """Changes when the model's file, weights or side file do."""
    shapes: tuple[tuple[str, tuple[int, ...]], ...]
    arithmetic: str | None
    default_target: str | Target = "reference"

    @classmethod
    def of(cls, label: str, shapes: Mapping[str, Sequence[int]], arithmetic: str | None) -> "ModelSource":
        """Loads the model, to learn which files it reads and which NPU it was compiled for."""
        fixed = tuple((name, tuple(shape)) for name, shape in shapes.items())
        source = cls(label, Path(label).resolve(), "", fixed, arithmetic)
        with files.job() as job:
            try:
                source = replace(source, default_target=default_target(load(label, shapes, arithmetic)))
            except OutputError:
                raise
            except Error:
                pass  # Each of its points becomes a row with the reason.
        parts = [part.stat() for part in job.sources if part.is_file()]
        return replace(source, stamp=str([(part.st_size, part.st_mtime_ns) for part in parts]))


@dataclass(frozen=True)
class Batch:
    """Points that differ in nothing but the size of SRAM, by their positions in the table."""

    source: ModelSource
    target: Target
    compiler: str | None
    loop_count: int | None
    vela_version: str | None
    """The version in the process that started the sweep. Every worker must have the same."""
    points: dict[int, dict[str, Any]]
    vela: VelaInstallation | None = field(default_factory=chosen_vela)
    """The user's own Vela, which a worker must have at the same path."""

    @functools.cached_property
    def key(self) -> str:
        """A digest of every field, which names the batch's checkpoint."""
        described = vars(self) | {"target": self.target.model_dump(mode="json")}
        return hashlib.sha256(json.dumps(described, default=str).encode()).hexdigest()


def batches_of(
    sources: Sequence[ModelSource],
    targets: Sequence[Target],
    grid: Mapping[str, Sequence[Any]],
    compiler: str | None,
    loop_count: int | None = None,
) -> list[Batch]:
    for name, values in grid.items():
        if isinstance(values, str) or not len(values):
            raise InputError(f"the sweep needs a list of values for {name}, not {values!r}")
    count = len(sources) * max(len(targets), 1) * math.prod(map(len, grid.values()))
    limits.check_limit("the number of points in the sweep", count, limits.SWEEP_POINTS)
    batches, positions = [], itertools.count()
    pairs = [
        (source, target) for source in sources for target in targets or [load_target(source.default_target)]
    ]
    vela = _installed_vela()
    for source, target in pairs:
        groups: dict[str, dict[int, dict[str, Any]]] = {}
        for values in itertools.product(*grid.values()):
            settings = dict(zip(grid, map(_plain, values), strict=True))
            groups.setdefault(repr(settings | {SRAM_SIZE: None}), {})[next(positions)] = settings
        for points in (list(group.items()) for group in groups.values()):
            for at in range(0, len(points), _LARGEST_BATCH):
                batches.append(
                    Batch(source, target, compiler, loop_count, vela, dict(points[at : at + _LARGEST_BATCH]))
                )
    return batches


def _installed_vela() -> str | None:
    with suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version("ethos-u-vela")
    return None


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
            model = _loaded(batch.source)
            row = functools.partial(row, compiler=compiler_for(model, target, batch.compiler))
            # Only our own compiler can share its work between sizes of SRAM.
            if emulator is None or emulator.compiler != "npu-sim":
                emulator = Emulator(model, target, batch.compiler, vela=batch.vela)
            found = emulator.estimate_with_sram(target.memory.sram.size_bytes, batch.loop_count)
        except DoesNotFitError as error:
            rows.append(row("does not fit", str(error), sram_bytes=error.needed_bytes))
        except Error as error:
            rows.append(row("failed", str(error)))
        else:
            loops = found.unbounded_loops
            rows.append(
                row(
                    reason=f"a lower bound: {loops[0]} needs --loop-count" if loops else "",
                    latency_ms=found.latency_ms,
                    npu_cycles=found.npu_cycles,
                    macs_per_cycle=target.macs_per_cycle,
                    sram_bytes=on_chip_bytes(found),
                    mac_use=found.mac_use,
                    bound="host" if 2 * found.host_ms > found.latency_ms else next(iter(found.causes), ""),
                    vela_version=emulator.vela_version,
                )
            )
    uses_installed = not batch.vela and any(row.compiler == "vela" for row in rows)
    if uses_installed and (here := _installed_vela()) != batch.vela_version:
        raise UnavailableError(
            f"a worker has Vela {here}, but the sweep was started with {batch.vela_version}; "
            "install the same one"
        )
    return rows


@functools.lru_cache(maxsize=2)
def _loaded(source: ModelSource) -> Model:
    return load_for_inputs(source.path, (), dict(source.shapes), source.arithmetic)
