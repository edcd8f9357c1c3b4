"""Groups a sweep's design points into batches that share a compilation, and estimates one batch."""

import functools
import hashlib
import importlib.metadata
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from npu_sim import files
from npu_sim.compiler.vela.installation import VelaInstallation, chosen_vela
from npu_sim.emulator import Emulator, compiler_for, default_target
from npu_sim.errors import DoesNotFitError, Error, OutputError, UnavailableError
from npu_sim.explore.advice import on_chip_bytes
from npu_sim.explore.sweep.accuracy import AccuracyData, AccuracyMeter
from npu_sim.explore.sweep.results import SweepRow
from npu_sim.explore.sweep.space import DesignSpace
from npu_sim.machine.timing.estimate import Estimate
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
    """Changes when the model's file, weights, side file, samples or labels do."""
    shapes: tuple[tuple[str, tuple[int, ...]], ...]
    arithmetic: str | None
    fixed: str
    """The values of the inputs that are made constant, as JSON."""
    data: AccuracyData | None
    """None if accuracy is not measured."""
    default_target: str | Target = "reference"

    @classmethod
    def of(
        cls,
        label: str,
        shapes: Mapping[str, Sequence[int]],
        arithmetic: str | None,
        fixed: Mapping[str, ArrayLike] | None = None,
        data: AccuracyData | None = None,
    ) -> "ModelSource":
        """Loads the model, to learn which files it reads and which NPU it was compiled for."""
        extents = tuple((name, tuple(shape)) for name, shape in shapes.items())
        values = json.dumps({name: np.asarray(value).tolist() for name, value in (fixed or {}).items()})
        source = cls(label, Path(label).resolve(), "", extents, arithmetic, values, data)
        with files.job() as job:
            try:
                model = load(label, shapes, arithmetic, fixed=fixed)
                source = replace(source, default_target=default_target(model))
            except OutputError:
                raise
            except Error:
                pass  # Each of its points becomes a row with the reason.
            else:
                if data:
                    data.open(model)  # Bad samples or labels stop the sweep before it starts.
        parts = [part.stat() for part in job.sources if part.is_file()]
        return replace(source, stamp=str([(part.st_size, part.st_mtime_ns) for part in parts]))


@dataclass(frozen=True)
class Batch:
    """Points that differ in nothing but the size of SRAM, by the numbers of their designs."""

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
    space: DesignSpace,
    numbers: Sequence[int],
    compiler: str | None,
    loop_count: int | None = None,
) -> list[Batch]:
    """The batches that estimate each model on the designs with these numbers."""
    groups: dict[tuple[Target, str], list[tuple[int, dict[str, Any]]]] = {}
    for number in numbers:
        target, settings = space.design(number)
        groups.setdefault((target, repr(settings | {SRAM_SIZE: None})), []).append((number, settings))
    vela = _installed_vela()
    return [
        Batch(source, target, compiler, loop_count, vela, dict(points[at : at + _LARGEST_BATCH]))
        for source in sources
        for (target, _), points in groups.items()
        for at in range(0, len(points), _LARGEST_BATCH)
    ]


def _installed_vela() -> str | None:
    with suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version("ethos-u-vela")
    return None


def estimate_batch(batch: Batch) -> list[SweepRow]:
    """A row for each point, in order. A point that fails gives its reason."""
    rows, emulator = [], None
    for number, settings in batch.points.items():
        row = functools.partial(SweepRow, batch.source.label, batch.target.name, settings, design=number)
        try:
            target = load_target(batch.target, settings)
            model = _loaded(batch.source)
            row = functools.partial(row, compiler=compiler_for(model, target, batch.compiler))
            # Only our own compiler can share its work between sizes of SRAM.
            if emulator is None or emulator.compiler != "npu-sim":
                emulator = Emulator(model, target, batch.compiler, vela=batch.vela)
            found = emulator.estimate_with_sram(target.memory.sram.size_bytes, batch.loop_count)
            accuracy, loss = _meter(batch.source).measure(emulator) if batch.source.data else (None, None)
        except DoesNotFitError as error:
            rows.append(row("does not fit", str(error), sram_bytes=error.needed_bytes))
        except Error as error:
            rows.append(row("failed", str(error)))
        else:
            rows.append(
                row(
                    reason=_why_unbounded(found),
                    is_unbounded=found.is_lower_bound,
                    latency_ms=found.latency_ms,
                    npu_cycles=found.npu_cycles,
                    macs_per_cycle=target.macs_per_cycle,
                    sram_bytes=on_chip_bytes(found),
                    mac_use=found.mac_use,
                    bound="host" if 2 * found.host_ms > found.latency_ms else next(iter(found.causes), ""),
                    vela_version=emulator.vela_version,
                    energy_uj=found.energy_uj,
                    energy_is_partial=found.energy_is_partial,
                    energy_causes=found.energy_causes,
                    energy_note=found.energy_note,
                    area_mm2=found.area_mm2,
                    accuracy=accuracy,
                    accuracy_loss=loss,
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
    return load_for_inputs(
        source.path, (), dict(source.shapes), source.arithmetic, fixed=json.loads(source.fixed)
    )


@functools.lru_cache(maxsize=2)
def _meter(source: ModelSource) -> AccuracyMeter:
    assert source.data
    return AccuracyMeter(_loaded(source), source.data)


def _why_unbounded(estimate: Estimate) -> str:
    if estimate.untimed_layers:
        return f"a lower bound: the kernel of {estimate.untimed_layers[0]} is not timed"
    loops = estimate.unbounded_loops
    return f"a lower bound: {loops[0]} needs --loop-count" if loops else ""
