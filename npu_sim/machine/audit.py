"""Statically checks a program's memory accesses, which do not depend on the data.

Each byte remembers the buffer that last wrote it, so a stray address, a reused buffer and a read
of unwritten memory are all found. So is a missing wait between two queues.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from npu_sim.errors import ProgramError
from npu_sim.machine.memory import Memory, View
from npu_sim.machine.program import Command, Compute, Dma, Program, Queue, SynchronousCall, Wait
from npu_sim.machine.storage import byte_window

_UNWRITTEN = 0
_UNNAMED = 1


def audit(program: Program, is_strict: bool = False) -> None:
    """If `is_strict`, a DMA must wait for another whose bytes it reads, and the program for every queue.

    An Ethos-U does both by itself, and Vela relies on that.
    """
    owners = _Owners(program)
    owners.write("the input", program.inputs)
    _audit_commands(program, owners, is_strict)


def _audit_commands(program: Program, owners: "_Owners", is_strict: bool) -> None:
    unfinished: dict[Queue, list[Dma | Compute]] = defaultdict(list)
    chain: list[Compute] = []
    for position, command in enumerate(program.commands):
        if isinstance(command, Wait):
            queued = unfinished[command.queue]
            del queued[: max(len(queued) - command.outstanding, 0)]
            continue
        place = _place(position, command)
        owners.read(place, command.reads)
        owners.write(place, command.writes)
        if isinstance(command, SynchronousCall):
            for inner in command.programs if command.inline else ():
                _audit_commands(inner, owners, is_strict)
            unfinished.clear()
            continue
        for queue, queued in unfinished.items():
            is_own = queue is command.queue
            for earlier in queued if not is_own or (is_strict and isinstance(command, Dma)) else ():
                if earlier not in chain and (view := owners.clash(earlier, command, only_reads=is_own)):
                    raise ProgramError(f"{place} uses {view} without waiting for the {queue} queue")
        unfinished[command.queue].append(command)
        # A chain is one job, so like a single operation it may work in place.
        chain = [*chain, command] if isinstance(command, Compute) and command.work.chained else []
    owners.read("the output", program.outputs)
    if is_strict and (last := next((queued[-1] for queued in unfinished.values() if queued), None)):
        place = _place(program.commands.index(last), last)
        raise ProgramError(f"{place} is unfinished at the end: a wait for the {last.queue} queue is missing")


def _place(position: int, command: Command) -> str:
    return f"{command.layer}: command {position}"


class _Owners:
    """For each byte, the number of the buffer that last wrote it."""

    def __init__(self, program: Program) -> None:
        self._owners = {
            region: np.full(region.size, _UNWRITTEN if region.contents is None else _UNNAMED, np.int32)
            for region in program.regions
        }
        self._numbers = {"": _UNNAMED}

    def write(self, place: str, views: Sequence[View]) -> None:
        for view in views:
            if not view.region.writable:
                raise ProgramError(f"{place} writes {view}, which is read-only")
            for owners in self._windows(place, view):
                owners[...] = self._number(view)

    def read(self, place: str, views: Sequence[View]) -> None:
        for view in views:
            for owners in self._windows(place, view):
                if view.region.contents is not None or view.region.may_read_unwritten:
                    continue
                if not owners.all():
                    raise ProgramError(f"{place} reads {view}, part of which nothing has written")
                if view.holds and (strangers := owners[owners != self._number(view)]).size:
                    found = list(self._numbers)[strangers[0] - _UNNAMED]
                    raise ProgramError(f"{place} reads '{view.holds}' from {view}, which holds '{found}'")

    def clash(self, earlier: Dma | Compute, later: Dma | Compute, only_reads: bool) -> View | None:
        """A view of `later` that shares bytes with `earlier`, where at least one of them writes."""
        pairs = [(theirs, ours) for theirs in earlier.writes for ours in later.reads]
        if not only_reads:
            pairs += [(theirs, ours) for theirs in earlier.writes + earlier.reads for ours in later.writes]
        for theirs, ours in pairs:
            if ours.region.memory is Memory.STREAM:
                continue  # Engines pace one another through a stream.
            if theirs.region is ours.region and any(
                np.shares_memory(one, other)
                for one in self._windows("", theirs)
                for other in self._windows("", ours)
            ):
                return ours
        return None

    def _number(self, view: View) -> int:
        return self._numbers.setdefault(view.holds, len(self._numbers) + _UNNAMED)

    def _windows(self, place: str, view: View) -> Iterator[np.ndarray]:
        for piece in view.pieces:
            low, high = piece.bounds(view.dtype.itemsize)
            if low < 0 or high > view.region.size:
                raise ProgramError(
                    f"{place} addresses bytes {low:#x} to {high:#x} of {view.region.name}, "
                    f"which has {view.region.size:#x}"
                )
            yield byte_window(self._owners[view.region], piece, view.dtype.itemsize)
