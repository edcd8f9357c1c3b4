"""Estimates in Chrome's trace format, for Perfetto."""

import itertools
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from npu_sim import files
from npu_sim.machine.timing.estimate import Estimate
from npu_sim.model import PathLike
from npu_sim.report.text import memory_name

FORMAT_VERSION = 1
_USUAL_ENGINES = ("compute", "dma", "host")


def write_trace(estimates: Sequence[Estimate], path: PathLike) -> None:
    """Each target is a process, with a thread for each engine and a counter for each on-chip memory."""
    events = [event for process, each in enumerate(estimates, 1) for event in _events(each, process)]
    document = {"traceEvents": events, "displayTimeUnit": "ns", "otherData": {"version": FORMAT_VERSION}}
    files.write_file(Path(path), json.dumps(document))


def _events(estimate: Estimate, process: int) -> Iterator[dict[str, Any]]:
    def nanoseconds(cycle: int) -> int:
        # Perfetto rounds a start and a duration to nanoseconds separately, and rejects slices that then
        # overlap. So both edges are rounded here, and the duration is their difference.
        return round(cycle * 1000 / estimate.clock_mhz)

    yield {"ph": "M", "pid": process, "name": "process_name", "args": {"name": estimate.target}}
    engines = list(dict.fromkeys([*_USUAL_ENGINES, *(each.engine for each in estimate.timeline)]))
    for thread, engine in enumerate(engines, 1):
        yield {"ph": "M", "pid": process, "tid": thread, "name": "thread_name", "args": {"name": engine}}
    for each in estimate.timeline:
        yield {
            "ph": "X",
            "pid": process,
            "tid": 1 + engines.index(each.engine),
            "name": each.layer.name,
            "cat": each.layer.kind,
            "ts": nanoseconds(each.start) / 1000,
            "dur": (nanoseconds(each.end) - nanoseconds(each.start)) / 1000,
            "args": {"layer": each.layer.index, "cycles": each.end - each.start, "bound": each.bound},
        }
    for memory in estimate.bytes_moved:
        for cycle, in_use in _occupancy(estimate, memory) if memory != "external" else ():
            yield {
                "ph": "C",
                "pid": process,
                "name": memory_name(memory),
                "ts": nanoseconds(cycle) / 1000,
                "args": {"bytes": in_use},
            }


def _occupancy(estimate: Estimate, memory: str) -> Iterator[tuple[int, int]]:
    """Each cycle at which the bytes in use change, with their new number."""
    changes: Counter[int] = Counter()
    for held in estimate.allocations:
        if held.memory == memory:
            changes[held.start] += held.size
            changes[held.end] -= held.size
    cycles = sorted(changes)
    return zip(cycles, itertools.accumulate(changes[cycle] for cycle in cycles), strict=True)
