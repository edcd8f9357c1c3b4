"""Runs a sweep in local processes or on a Dask cluster."""

import os
import signal
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import CancelledError, ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing
from typing import Any

from npu_sim.emulator import TargetLike
from npu_sim.errors import InputError, UnavailableError
from npu_sim.extras import import_extra
from npu_sim.model import PathLike
from npu_sim.sweep.journal import Journal
from npu_sim.sweep.points import Batch, ModelSource, batches_of, estimate_batch
from npu_sim.sweep.results import SweepResult, SweepRow, with_pareto_marks
from npu_sim.target.loader import load_target

Finished = Generator[tuple[Batch, list[SweepRow]], None, None]

_CONNECT_SECONDS = 10
_RESUMES = "The finished points are kept: run the same sweep again to go on."


def run_sweep(
    models: Sequence[PathLike],
    targets: Sequence[TargetLike] = ("reference",),
    grid: Mapping[str, Sequence[Any]] | None = None,
    *,
    shapes: Mapping[str, Sequence[int]] | None = None,
    arithmetic: str | None = None,
    compiler: str | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: Callable[[int], object] | None = None,
) -> SweepResult:
    """Estimate every model on every target, with every combination of the values in `grid`.

    It uses `workers` local processes, by default one a core, or the Dask cluster at `scheduler`, whose
    workers must see the models at the same paths. The same call resumes a sweep that was interrupted.
    """
    if not models or not targets or isinstance(models, str) or isinstance(targets, str):
        raise InputError("a sweep needs a list of at least one model, and a list of at least one target")
    sources = [ModelSource.of(os.fspath(model), shapes or {}, arithmetic) for model in models]
    batches = batches_of(sources, [load_target(target) for target in targets], grid or {}, compiler)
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
    with closing(_on_cluster(waiting, scheduler) if scheduler else _locally(waiting, workers)) as results:
        for batch, finished in results:
            journal.keep(batch, finished)
            record(batch, finished)
    journal.discard()
    return SweepResult(list(grid or {}), with_pareto_marks([rows[position] for position in sorted(rows)]))


def _locally(batches: Sequence[Batch], workers: int | None) -> Finished:
    workers = min(workers or os.cpu_count() or 1, len(batches))
    if workers <= 1:
        yield from ((batch, estimate_batch(batch)) for batch in batches)
        return
    # Only the parent acts on Ctrl-C, so that no worker prints a traceback.
    pool = ProcessPoolExecutor(workers, initializer=signal.signal, initargs=(signal.SIGINT, signal.SIG_IGN))
    try:
        futures = {pool.submit(estimate_batch, batch): batch for batch in batches}
        yield from ((futures[future], future.result()) for future in as_completed(futures))
    except BrokenProcessPool as cause:
        raise UnavailableError(f"a worker process died, perhaps for want of memory. {_RESUMES}") from cause
    finally:
        pool.shutdown(cancel_futures=True)


def _on_cluster(batches: Sequence[Batch], scheduler: str) -> Finished:
    distributed = import_extra("distributed", "cluster")
    try:
        with distributed.Client(scheduler, timeout=_CONNECT_SECONDS) as client:
            client.wait_for_workers(1, timeout=6 * _CONNECT_SECONDS)
            futures = {client.submit(estimate_batch, batch, pure=False): batch for batch in batches}
            yield from ((futures[future], future.result()) for future in distributed.as_completed(futures))
    except (OSError, ValueError, CancelledError, distributed.KilledWorker) as cause:
        raise UnavailableError(f"the Dask cluster at {scheduler} failed: {cause}. {_RESUMES}") from cause
