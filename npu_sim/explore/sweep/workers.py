"""Runs a sweep's batches in local processes, or on a Dask cluster."""

import multiprocessing
import os
import queue
import signal
import sys
import threading
import time
import warnings
from collections.abc import Generator, Sequence
from concurrent.futures import CancelledError, ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any

from npu_sim.errors import UnavailableError
from npu_sim.explore.sweep.points import Batch, estimate_batch
from npu_sim.explore.sweep.results import SweepRow
from npu_sim.extras import import_extra

Finished = Generator[tuple[Batch, list[SweepRow]], None, None]

RESUMES = "The finished points are kept: run the same sweep again to go on."
_CONNECT_SECONDS = 10
_NO_WORKER_SECONDS = 30
_POLL_SECONDS = 1
_CLEAN_UP_SECONDS = 2


def locally(batches: Sequence[Batch], workers: int | None) -> Finished:
    workers = min(workers or os.cpu_count() or 1, len(batches))
    if workers <= 1:
        yield from ((batch, estimate_batch(batch)) for batch in batches)
        return
    stop, stopper = multiprocessing.Pipe(duplex=False)
    pool = ProcessPoolExecutor(workers, initializer=_start_worker, initargs=(stop,))
    try:
        futures = {pool.submit(_estimate_in_worker, batch): batch for batch in batches}
        yield from ((futures[future], future.result()) for future in as_completed(futures))
    except BrokenProcessPool as cause:
        raise UnavailableError(f"a worker process died, perhaps for want of memory. {RESUMES}") from cause
    except BaseException:
        stopper.send(None)  # Otherwise the shutdown would wait for the batches that are under way.
        raise
    finally:
        pool.shutdown(cancel_futures=True)
        stop.close()
        stopper.close()


def _start_worker(stop: Connection) -> None:
    # Only the parent acts on Ctrl-C, so that no worker prints a traceback.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda received, frame: sys.exit(1))
    threading.Thread(target=_end_with_parent, args=(stop,), daemon=True).start()


def _end_with_parent(stop: Connection) -> None:
    """The parent's sentinel becomes ready however it dies, even by SIGKILL."""
    parent = multiprocessing.parent_process()
    assert parent
    wait([stop, parent.sentinel])
    # The signal unwinds the main thread, which ends a running Vela and removes its temporary files.
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(_CLEAN_UP_SECONDS)
    os._exit(1)


def _estimate_in_worker(batch: Batch) -> list[SweepRow]:
    try:
        return estimate_batch(batch)
    except SystemExit:
        os._exit(1)  # The pool would catch the exception, and hand this worker the next batch.


def on_cluster(batches: Sequence[Batch], scheduler: str) -> Finished:
    distributed = import_extra("distributed", "cluster")
    try:
        with distributed.Client(scheduler, timeout=_CONNECT_SECONDS) as client:
            futures = {client.submit(estimate_batch, batch, pure=False): batch for batch in batches}
            done: queue.SimpleQueue[Any] = queue.SimpleQueue()
            for future in futures:
                future.add_done_callback(done.put)
            for _ in batches:
                future = _next_done(client, done)
                # A result lives on its worker. If that dies first, the batch is queued again.
                rows = None
                while rows is None:
                    _await_worker(client)
                    with suppress(TimeoutError):
                        rows = future.result(timeout=_CONNECT_SECONDS)
                yield futures[future], rows
    except (OSError, ValueError, CancelledError, distributed.KilledWorker) as cause:
        raise UnavailableError(f"the Dask cluster at {scheduler} failed: {cause}. {RESUMES}") from cause


def _next_done(client: Any, done: "queue.SimpleQueue[Any]") -> Any:
    while True:
        try:
            return done.get(timeout=_POLL_SECONDS)
        except queue.Empty:
            _await_worker(client)


def _await_worker(client: Any) -> None:
    """Dask itself would wait without end for a worker to join."""
    if client.nthreads():
        return
    warnings.warn(f"the Dask cluster has no worker; waiting {_NO_WORKER_SECONDS} s for one", stacklevel=1)
    deadline = time.monotonic() + _NO_WORKER_SECONDS
    while not client.nthreads():
        if time.monotonic() > deadline:
            raise ConnectionError(f"it has had no worker for {_NO_WORKER_SECONDS} s")
        time.sleep(_POLL_SECONDS)
