"""Turns the jumps of a U85 stream back into the branches and loops that Vela made them from.

Both start with a jump on the result flag and a plain jump after it:

    if flag: THEN; goto ELSE            COND: ...; if flag: BODY; goto EXIT
    THEN: ...; goto EXIT                BODY: ...; goto COND
    ELSE: ...; goto EXIT                EXIT:
    EXIT:
"""

import bisect
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

from npu_sim import limits
from npu_sim.ethosu.stream import stream_error
from npu_sim.ir import Layer
from npu_sim.machine.memory import View
from npu_sim.machine.program import Branch, Command, Loop, Program


class Jump(NamedTuple):
    layer: Layer
    target: int
    """An offset in the stream."""
    conditional: bool


Placed = tuple[int, Command | Jump]
"""A command with its offset in the stream."""


def structured(placed: Sequence[Placed], flag: View, owner: Layer) -> tuple[Command, ...]:
    return _Parser(placed, flag, owner).block(0, len(placed), depth=0)


class _Parser:
    """Positions are indices into `placed`."""

    def __init__(self, placed: Sequence[Placed], flag: View, owner: Layer) -> None:
        self._offsets = [offset for offset, _ in placed]
        self._items = [item for _, item in placed]
        self._flag, self._owner = flag, owner
        # Two loops start at the same position if one is the first thing in the other's condition.
        self._loop_ends: dict[int, list[int]] = {}
        for position, (offset, item) in enumerate(placed):
            if isinstance(item, Jump) and item.target <= offset:
                self._loop_ends.setdefault(self._target(position), []).append(position)

    def block(self, position: int, end: int, depth: int) -> tuple[Command, ...]:
        commands: list[Command] = []
        while position < end:
            item = self._items[position]
            if depth > limits.NESTING_DEPTH:
                self._refuse(position, f"branches are nested more than {limits.NESTING_DEPTH} deep")
            if ends := [last for last in self._loop_ends.get(position, ()) if last < end]:
                item, position = self._loop(position, ends[-1], depth + 1), ends[-1] + 1
            elif isinstance(item, Jump):
                item, position = self._branch(position, end, depth + 1)
            else:
                position += 1
            commands.append(item)
        return tuple(commands)

    def _loop(self, first: int, last: int, depth: int) -> Loop:
        tests = (
            at for at in range(first, last - 1) if self._is_test(at) and self._target(at + 1) == last + 1
        )
        test = next(tests, None)
        if test is None or not self._is_goto(last):
            self._refuse(last)
        condition = Program((), self.block(first, test, depth), (), (self._flag,))
        body = Program((), self.block(test + 2, last, depth), (), ())
        return Loop(self._items[test].layer, (), (), condition, body, inline=True)

    def _branch(self, test: int, end: int, depth: int) -> tuple[Branch, int]:
        """Also the position after it."""
        if not self._is_test(test):
            self._refuse(test)
        second = self._target(test + 1)
        if not (test + 2 < second < end and self._is_goto(second - 1)):
            self._refuse(test + 1)
        after = self._target(second - 1)
        if not (second < after <= end and self._is_goto(after - 1) and self._target(after - 1) == after):
            self._refuse(second - 1)
        then = Program((), self.block(test + 2, second - 1, depth), (), ())
        otherwise = Program((), self.block(second, after - 1, depth), (), ())
        return Branch(self._items[test].layer, (self._flag,), (), then, otherwise, inline=True), after

    def _is_test(self, position: int) -> bool:
        item = self._items[position]
        is_conditional = isinstance(item, Jump) and item.conditional
        return is_conditional and self._is_goto(position + 1) and self._target(position) == position + 2

    def _is_goto(self, position: int) -> bool:
        item = self._items[position] if position < len(self._items) else None
        return isinstance(item, Jump) and not item.conditional

    def _target(self, position: int) -> int:
        jump = self._items[position]
        assert isinstance(jump, Jump)
        return bisect.bisect_left(self._offsets, jump.target)

    def _refuse(self, position: int, problem: str = "it is part of neither an IF nor a WHILE") -> NoReturn:
        raise stream_error(self._owner, self._offsets[position], f"NPU_OP_BRANCH: {problem}")
