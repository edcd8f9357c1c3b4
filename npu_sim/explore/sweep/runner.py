"""Runs a sweep, and resumes one that was interrupted."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from typing import Any

from npu_sim.emulator import TargetLike
from npu_sim.errors import InputError, OutputError
from npu_sim.explore.sweep.journal import Journal
from npu_sim.explore.sweep.points import Batch, ModelSource, batches_of
from npu_sim.explore.sweep.results import SweepResult, SweepRow, with_pareto_marks
from npu_sim.explore.sweep.workers import RESUMES, locally, on_cluster
from npu_sim.model import PathLike
from npu_sim.target.loader import load_target


def run_sweep(
    models: Sequence[PathLike],
    targets: Sequence[TargetLike] | None = None,
    grid: Mapping[str, Sequence[Any]] | None = None,
    *,
    shapes: Mapping[str, Sequence[int]] | None = None,
    arithmetic: str | None = None,
    compiler: str | None = None,
    loop_count: int | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: Callable[[int], object] | None = None,
    save: Callable[[SweepResult], object] | None = None,
) -> SweepResult:
    """Estimate every model on every target, with every combination of the values in `grid`.

    Without `targets`, a compiled model is estimated on the NPU that it was made for, and any other on
    `reference`. `save` is called with the result while the finished points are still on disk.

    It uses `workers` local processes, by default one a core, or the Dask cluster at `scheduler`, whose
    workers must see the models at the same paths. The same call resumes a sweep that was interrupted.
    """
    if any(
        not given or isinstance(given, str) for given in ([models] if targets is None else [models, targets])
    ):
        raise InputError("a sweep needs a list of at least one model, and a list of at least one target")
    sources = [ModelSource.of(os.fspath(model), shapes or {}, arithmetic) for model in models]
    batches = batches_of(
        sources, [load_target(target) for target in targets or ()], grid or {}, compiler, loop_count
    )
    journal = Journal(batches)
    rows: dict[int, SweepRow] = {}

    def record(batch: Batch, finished: list[SweepRow]) -> None:
        rows.update(zip(batch.points, finished, strict=True))
        if progress:
            progress(len(finished))

    waiting = []
    for batch in batches:
        if kept := journal.rows_of(batch):
            record(batch, kept)
        else:
            waiting.append(batch)
    with closing(on_cluster(waiting, scheduler) if scheduler else locally(waiting, workers)) as results:
        for batch, finished in results:
            journal.keep(batch, finished)
            record(batch, finished)
    result = SweepResult(list(grid or {}), with_pareto_marks([rows[position] for position in sorted(rows)]))
    if save:
        try:
            save(result)
        except OutputError as cause:
            raise OutputError(f"{cause}. {RESUMES}") from cause
    journal.discard()
    return result
