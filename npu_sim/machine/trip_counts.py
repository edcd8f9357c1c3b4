"""Finds the trip counts of loops, and so how often each sub-program runs, by constant propagation.

The slice of the loop conditions is executed without any input. Each byte is marked as known or unknown,
and a command with an unknown operand makes its results unknown.
"""

import functools
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from npu_sim import limits
from npu_sim.errors import Error
from npu_sim.fixedpoint.datapath import Datapath
from npu_sim.ir import Context
from npu_sim.ir.ops.convolution import macs_of
from npu_sim.machine.executor import Machine
from npu_sim.machine.marks import Marks
from npu_sim.machine.memory import View
from npu_sim.machine.program import (
    Branch,
    Command,
    Compute,
    Dma,
    HostCall,
    IndexedDma,
    Loop,
    Program,
    SynchronousCall,
)
from npu_sim.machine.slicing import BackwardSlice, has_loops
from npu_sim.machine.storage import Storage, byte_window

# The search ends after so many steps. A step is one command, or so many of its bytes and products.
_STEPS = 16 * limits.LOOP_ITERATIONS
_WORK_PER_STEP = 1 << 14

Runs = Counter["Program | UnknownBranch | UnknownTrips"]
FrozenRuns = frozenset[tuple["Program | UnknownBranch | UnknownTrips", int]]


@dataclass(frozen=True)
class UnknownBranch:
    """A branch that may take either side."""

    branch: Branch
    sides: tuple[FrozenRuns, ...]


@dataclass(frozen=True)
class UnknownTrips:
    """An unknown number of further turns of a loop, after `turns` that are known."""

    loop: Loop
    turn: FrozenRuns
    turns: int
    gave_up: bool = False
    """The count may follow from constants, but the search reached its limit."""


_found: WeakKeyDictionary[Program, dict[Datapath, Runs]] = WeakKeyDictionary()


def sub_program_runs(program: Program, datapath: Datapath) -> Runs:
    found = _found.setdefault(program, {})
    if datapath not in found:
        runs = _TripCounter(program, datapath).runs() if has_loops(program) else _without_values(program)
        found[datapath] = runs - Runs([program])
    return found[datapath]


def _without_values(program: Program, besides: Iterable[Command] = ()) -> Runs:
    runs, left_out = Runs([program]), set(besides)
    for command in program.commands:
        if isinstance(command, Loop) and command not in left_out:
            runs.update(_given_up(command, 0))
        elif isinstance(command, Branch) and command not in left_out:
            runs[
                UnknownBranch(command, tuple(_frozen(_without_values(side)) for side in command.programs))
            ] += 1
        elif isinstance(command, SynchronousCall) and command not in left_out:
            for callee in command.programs:
                runs.update(_without_values(callee))
    return runs


def _given_up(loop: Loop, turns: int) -> Runs:
    test = _without_values(loop.condition)
    return test + Runs([UnknownTrips(loop, _frozen(test + _without_values(loop.body)), turns, gave_up=True)])


def _frozen(runs: Runs) -> FrozenRuns:
    return frozenset(runs.items())


_Saved = list[tuple[np.ndarray, np.ndarray]]


class _Frame:
    """The memories of a program. At first only its constants are known: state depends on past inputs."""

    def __init__(self, program: Program) -> None:
        self.storage = Storage(program.regions)
        self.known = Marks(program.regions, lambda region: not region.writable)
        self.everything = [View.of_bytes(each, 0, each.size) for each in program.regions if each.writable]

    def truth(self, view: View) -> bool | None:
        return bool(self.storage.read(view).item()) if self.known.all(view) else None

    def save(self, views: Sequence[View]) -> _Saved:
        return [(values * known, known.copy()) for values, known in self._windows(views)]

    def restore(self, views: Sequence[View], saved: _Saved) -> None:
        for (values, known), old in zip(self._windows(views), saved, strict=True):
            if values.flags.writeable:
                values[...], known[...] = old

    def keep_common(self, views: Sequence[View], saved: _Saved) -> None:
        """Merge two paths: a byte stays known only if `saved` has the same known value."""
        for (values, known), (other, other_known) in zip(self._windows(views), saved, strict=True):
            known &= other_known & (values == other)

    def _windows(self, views: Sequence[View]) -> Iterable[tuple[np.ndarray, np.ndarray]]:
        for view in views:
            values, known = self.storage.arrays[view.region], self.known.arrays[view.region]
            for piece in view.pieces:
                yield (
                    byte_window(values, piece, view.dtype.itemsize),
                    byte_window(known, piece, view.dtype.itemsize),
                )


def _same(first: _Saved, second: _Saved) -> bool:
    return all(
        np.array_equal(a, b) for pair in zip(first, second, strict=True) for a, b in zip(*pair, strict=True)
    )


def _move(
    source: _Frame, views: Sequence[View], to: _Frame, places: Sequence[View], positions: set[int]
) -> None:
    held = [
        (places[at], source.storage.read(views[at]).copy(), source.known.read(views[at]))
        for at in sorted(positions)
    ]
    for place, values, known in held:
        to.storage.write(place, values)
        to.known.write(place, known)


class _TripCounter:
    def __init__(self, program: Program, datapath: Datapath) -> None:
        self._program, self._slice, self._context = program, BackwardSlice(program), Context(datapath)
        self._steps = self._turns = 0
        self._frame_of = functools.cache(_Frame)
        self._machine_of = functools.cache(self._new_machine)
        self._rest_of = functools.cache(lambda each: _without_values(each, self._slice.commands))
        self._variables_of = functools.cache(self._variables)
        self._last_entry: dict[Loop, tuple[_Saved, _Saved, Runs]] = {}

    def runs(self) -> Runs:
        with np.errstate(all="ignore"):
            return self._run(self._program, self._frame_of(self._program))

    @property
    def _exhausted(self) -> bool:
        return self._steps > _STEPS or self._turns > limits.LOOP_ITERATIONS

    def _run(self, program: Program, frame: _Frame) -> Runs:
        runs = self._rest_of(program).copy()
        for command in filter(self._slice.commands.__contains__, program.commands):
            self._steps += 1
            if isinstance(command, Loop):
                runs.update(self._loop(command, frame))
            elif isinstance(command, Branch):
                runs.update(self._branch(command, frame))
            elif isinstance(command, SynchronousCall) and command.programs:
                runs.update(self._call(command, command.programs[0], frame, command.reads, command.writes))
            elif isinstance(command, Compute | Dma | HostCall):
                self._execute(command, self._machine_of(program, frame), frame.known)
        return runs

    def _new_machine(self, program: Program, frame: _Frame) -> Machine:
        plain = (
            each for each in program.commands if not (isinstance(each, SynchronousCall) and each.programs)
        )
        commands = tuple(filter(self._slice.commands.__contains__, plain))
        return Machine(Program((), commands, (), ()), storage=frame.storage)

    def _execute(self, command: Compute | Dma | HostCall, machine: Machine, known: Marks) -> None:
        self._steps += sum(view.nbytes for view in command.writes) // _WORK_PER_STEP
        if isinstance(command, Dma) and not isinstance(command, IndexedDma):
            # Byte by byte, since Vela's copies carry unwritten padding along with a counter.
            machine.execute(command, self._context)
            known.write(command.destination, known.read(command.source))
            return
        # A scatter leaves some of its destination as it was, and resumed sums come from the accumulators.
        reads = [
            *command.reads,
            *(command.writes if isinstance(command, IndexedDma) and command.scatters else ()),
        ]
        is_known = all(map(known.all, reads)) and not (isinstance(command, Compute) and command.resumes)
        if is_known:
            self._steps += (_products(command) + sum(view.nbytes for view in reads)) // _WORK_PER_STEP
            is_known = not self._exhausted and self._succeeds(command, machine)
        known.fill(command.writes, is_known)

    def _succeeds(self, command: Command, machine: Machine) -> bool:
        """A command that fails, as on a side of a branch that no input takes, has no known result."""
        try:
            machine.execute(command, self._context)
        except Error:
            return False
        return True

    def _call(
        self,
        command: SynchronousCall,
        callee: Program,
        frame: _Frame,
        reads: Sequence[View],
        writes: Sequence[View],
    ) -> Runs:
        if command.inline:
            return self._run(callee, frame)
        inner = self._frame_of(callee)
        _move(frame, reads, inner, callee.inputs, self._slice.inputs[callee])
        runs = self._run(callee, inner)
        if writes:
            _move(inner, callee.outputs, frame, writes, self._slice.outputs[callee])
        return runs

    def _branch(self, branch: Branch, frame: _Frame) -> Runs:
        def take(side: Program) -> Runs:
            return self._call(branch, side, frame, branch.reads[1:], branch.writes)

        if (truth := frame.truth(branch.reads[0])) is not None:
            return take(branch.then if truth else branch.otherwise)
        before = self._save(frame, frame.everything)
        then = take(branch.then)
        after_then = self._save(frame, frame.everything)
        frame.restore(frame.everything, before)
        otherwise = take(branch.otherwise)
        frame.keep_common(frame.everything, after_then)
        return Runs([UnknownBranch(branch, (_frozen(then), _frozen(otherwise)))])

    def _loop(self, loop: Loop, frame: _Frame) -> Runs:
        """The result is reused if the loop is entered in the same state as last time, as inner loops are."""
        _move(frame, loop.reads, frame, loop.writes, self._slice.outputs[loop.body])
        variables = self._variables_of(loop)
        before, last = self._save(frame, variables), self._last_entry.get(loop)
        if last and _same(last[0], before):
            frame.restore(variables, last[1])
            return last[2]
        runs = self._follow(loop, frame, variables)
        self._last_entry[loop] = before, self._save(frame, variables), runs
        return runs

    def _follow(self, loop: Loop, frame: _Frame, variables: Sequence[View]) -> Runs:
        runs, turns = Runs(), 0
        while True:
            tested, truth = self._test(loop, frame) if not self._exhausted else (Runs(), None)
            if self._exhausted:
                frame.known.fill(frame.everything, False)
                return runs + _given_up(loop, turns)
            runs.update(tested)
            if truth is None:
                return runs + Runs(
                    [UnknownTrips(loop, _frozen(self._any_turn(loop, frame, variables)), turns)]
                )
            if not truth:
                return runs
            runs.update(self._call(loop, loop.body, frame, loop.writes, loop.writes))
            turns, self._turns = turns + 1, self._turns + 1

    def _any_turn(self, loop: Loop, frame: _Frame, variables: Sequence[View]) -> Runs:
        """Mark as unknown the bytes that an iteration changes, until a fixed point is reached."""
        while True:
            before = self._save(frame, variables)
            runs = self._call(loop, loop.body, frame, loop.writes, loop.writes) + self._test(loop, frame)[0]
            frame.keep_common(variables, before)
            if _same(before, self._save(frame, variables)):
                return runs

    def _test(self, loop: Loop, frame: _Frame) -> tuple[Runs, bool | None]:
        runs = self._call(loop, loop.condition, frame, loop.writes, ())
        holder = frame if loop.inline else self._frame_of(loop.condition)
        return runs, holder.truth(loop.condition.outputs[0])

    def _variables(self, loop: Loop) -> list[View]:
        """All that the slice of a loop reads or writes in its caller's memory."""
        if not loop.inline:
            return [loop.writes[position] for position in self._slice.outputs[loop.body]]
        inner = (
            each for part in loop.programs for each in part.all_commands() if each in self._slice.commands
        )
        views = [
            view for each in inner if isinstance(each, Compute | Dma) for view in (*each.reads, *each.writes)
        ]
        return [view for view in dict.fromkeys([*loop.condition.outputs, *views]) if view.region.writable]

    def _save(self, frame: _Frame, views: Sequence[View]) -> _Saved:
        self._steps += sum(view.nbytes for view in views) // _WORK_PER_STEP
        return frame.save(views)


def _products(command: Command) -> int:
    if isinstance(command, Compute):
        return command.work.macs or math.prod(command.work.output) * math.prod(command.work.kernel)
    return sum(map(macs_of, command.nodes)) if isinstance(command, HostCall) else 0
