"""The backward slice of a program's loop conditions: the commands that can change a loop's trip count.

It is a liveness analysis over bytes. A command is in the slice if it writes a byte that a later command
of the slice reads, and every loop is in it.
"""

from collections import defaultdict

import numpy as np

from npu_sim.machine.marks import Marks
from npu_sim.machine.memory import Region, View
from npu_sim.machine.program import Branch, Command, IndexedDma, Loop, Program, SynchronousCall, Wait

_Saved = dict[Region, np.ndarray]


class BackwardSlice:
    def __init__(self, program: Program) -> None:
        self.commands: set[Command] = set()
        self.inputs: dict[Program, set[int]] = defaultdict(set)
        """The positions of the inputs that the slice reads in each sub-program."""
        self.outputs: dict[Program, set[int]] = defaultdict(set)
        """The positions of the outputs that it needs from each."""
        self._visited: set[Program] = set()
        self._loops: dict[Loop, tuple[_Saved, _Saved]] = {}
        self._needed_inputs(program, set())

    def _needed_inputs(self, program: Program, outputs: set[int]) -> set[int]:
        """Returns the inputs that a program with regions of its own needs for these outputs."""
        if program not in self._visited or not outputs <= self.outputs[program]:
            self._visited.add(program)
            self.outputs[program] |= outputs
            live = Marks(program.regions, lambda _: False)
            live.fill(_chosen(program.outputs, self.outputs[program]), True)
            self._walk(program, live)
            self.inputs[program] |= _overwrite(program.inputs, live)
        return self.inputs[program]

    def _walk(self, program: Program, live: Marks) -> None:
        for command in reversed(program.commands):
            if isinstance(command, Loop) and command.inline:
                self._inline_loop(command, live)
            elif isinstance(command, Branch) and command.inline:
                self._inline_branch(command, live)
            elif isinstance(command, SynchronousCall) and command.programs:
                self._call(command, live)
            elif not isinstance(command, Wait) and any(map(live.any, command.writes)):
                self.commands.add(command)
                if not (isinstance(command, IndexedDma) and command.scatters):
                    live.fill(command.writes, False)
                live.fill(command.reads, True)

    def _call(self, command: SynchronousCall, live: Marks) -> None:
        results = _overwrite(command.writes, live)
        if not (results or isinstance(command, Loop) or any(map(has_loops, command.programs))):
            return
        if isinstance(command, Loop):
            needed = results | self._needed_inputs(command.condition, {0})
            while more := self._needed_inputs(command.body, needed) - needed:
                needed |= more
        else:
            needed = {
                position for callee in command.programs for position in self._needed_inputs(callee, results)
            }
        if isinstance(command, Branch):
            needed = {0, *(position + 1 for position in needed)}
        self.commands.add(command)
        live.fill(_chosen(command.reads, needed), True)

    def _inline_loop(self, loop: Loop, live: Marks) -> None:
        """What is live where the loop tests its flag grows until an iteration adds nothing: a fixed point."""
        self.commands.add(loop)
        live.fill(loop.condition.outputs, True)
        at_test, at_entry = self._loops.get(loop, ({}, {}))
        _add(live, at_test)
        while not (at_test and all(np.array_equal(live.arrays[each], at_test[each]) for each in at_test)):
            at_test = _copy(live)
            self._walk(loop.condition, live)
            at_entry = _copy(live)
            self._walk(loop.body, live)
            _add(live, at_test)
        self._loops[loop] = at_test, at_entry
        _restore(live, at_entry)

    def _inline_branch(self, command: SynchronousCall, live: Marks) -> None:
        after = _copy(live)
        self._walk(command.programs[0], live)
        first = _copy(live)
        _restore(live, after)
        self._walk(command.programs[1], live)
        _add(live, first)
        if any(each in self.commands for side in command.programs for each in side.commands):
            self.commands.add(command)
            live.fill(command.reads, True)


def has_loops(program: Program) -> bool:
    return any(isinstance(command, Loop) for command in program.all_commands())


def _chosen(views: tuple[View, ...], positions: set[int]) -> list[View]:
    return [view for position, view in enumerate(views) if position in positions]


def _overwrite(views: tuple[View, ...], live: Marks) -> set[int]:
    """Steps back over writes to these views, in their order. Returns those that supply live bytes."""
    positions = set()
    for position, view in reversed(list(enumerate(views))):
        if live.any(view):
            positions.add(position)
            live.fill([view], False)
    return positions


def _copy(live: Marks) -> _Saved:
    return {region: marks.copy() for region, marks in live.arrays.items()}


def _restore(live: Marks, saved: _Saved) -> None:
    for region, marks in saved.items():
        live.arrays[region][...] = marks


def _add(live: Marks, saved: _Saved) -> None:
    for region, marks in saved.items():
        live.arrays[region] |= marks
