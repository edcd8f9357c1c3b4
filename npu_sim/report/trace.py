"""Estimates in Chrome's trace format, for Perfetto."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from npu_sim import files
from npu_sim.machine.timing.estimate import Estimate
from npu_sim.model import PathLike

FORMAT_VERSION = 1
_ENGINES = ("compute", "dma", "host")


def write_trace(estimates: Sequence[Estimate], path: PathLike) -> None:
    """Each target is a process, with a thread for each engine and a counter of the SRAM in use."""
    events = [event for process, each in enumerate(estimates, 1) for event in _events(each, process)]
    document = {"traceEvents": events, "displayTimeUnit": "ns", "otherData": {"version": FORMAT_VERSION}}
    files.write_file(Path(path), json.dumps(document))


def _events(estimate: Estimate, process: int) -> Iterator[dict[str, Any]]:
    def nanoseconds(cycle: int) -> int:
        # Perfetto rounds a start and a duration to nanoseconds separately, and rejects slices that then
        # overlap. So both edges are rounded here, and the duration is their difference.
        return round(cycle * 1000 / estimate.clock_mhz)

    yield {"ph": "M", "pid": process, "name": "process_name", "args": {"name": estimate.target}}
    for thread, engine in enumerate(_ENGINES, 1):
        yield {"ph": "M", "pid": process, "tid": thread, "name": "thread_name", "args": {"name": engine}}
    for each in estimate.timeline:
        yield {
            "ph": "X",
            "pid": process,
            "tid": 1 + _ENGINES.index(each.engine),
            "name": each.layer.name,
            "cat": each.layer.kind,
            "ts": nanoseconds(each.start) / 1000,
            "dur": (nanoseconds(each.end) - nanoseconds(each.start)) / 1000,
            "args": {"layer": each.layer.index, "cycles": each.end - each.start, "bound": each.bound},
        }
    changes: Counter[int] = Counter()
    for held in estimate.allocations:
        if held.memory == "sram":
            changes[held.start] += held.size
            changes[held.end] -= held.size
    in_use = 0
    for cycle in sorted(changes):
        in_use += changes[cycle]
        yield {
            "ph": "C",
            "pid": process,
            "name": "SRAM",
            "ts": nanoseconds(cycle) / 1000,
            "args": {"bytes": in_use},
        }
