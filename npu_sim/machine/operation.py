"""One NPU operation, bound to the memories that it reads and writes."""

import dataclasses
from collections.abc import Hashable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from npu_sim.errors import ProgramError
from npu_sim.ir import Primitive
from npu_sim.kernels.assembly import Chain, Link
from npu_sim.machine.encodings import Encoded, Records
from npu_sim.machine.memory import View
from npu_sim.machine.program import Compute, ScaleByRecords, Step
from npu_sim.machine.storage import Storage

Content = TypeVar("Content")


class Decoded(NamedTuple):
    """What an operation does, given the weights, records and tables that are in memory."""

    before: tuple[Chain, ...]
    """The steps of each operand."""
    constants: tuple[np.ndarray, ...]
    """The weights and the bias, where it has them."""
    chain: Chain
    """The operator, then its output steps. Kept sums have none."""


class Operation:
    def __init__(self, command: Compute, storage: Storage, by_content: dict[Hashable, Any]) -> None:
        """`by_content` lets the tiles of a layer share what they decode."""
        self.command, self._storage, self._by_content = command, storage, by_content
        self.output = storage.access(command.output)
        self._maps = [storage.access(view) for view in command.feature_maps]
        self._ranges = [storage.access(view) for view in command.reads[len(self._maps) :]]
        self._last: tuple[list[bytes], Decoded] | None = None

    def feature_maps(self) -> list[np.ndarray]:
        return [access.read() for access in self._maps]

    def operands(self) -> list[np.ndarray]:
        maps = iter(self.feature_maps())
        return [
            next(maps) if isinstance(each.source, View) else each.source for each in self.command.operands
        ]

    def decoded(self) -> Decoded:
        """Buffers are reused, so the bytes are read every time. The same bytes give the same object."""
        found = [access.read().tobytes() for access in self._ranges]
        if self._last is None or self._last[0] != found:
            self._last = [self._by_content.setdefault(chunk, chunk) for chunk in found], self._decode_all()
        return self._last[1]

    def _decode_all(self) -> Decoded:
        command = self.command
        records = self._decode(command.records) if command.records else None
        constants = [self._decode(command.weights)] if command.weights else []
        constants += [records.bias] if records else []
        before = tuple(tuple(self._link(step, None) for step in each.steps) for each in command.operands)
        after = () if command.keeps else tuple(self._link(step, records) for step in command.steps)
        core = Link(command.operator, command.dtype, command.layer)
        return Decoded(before, tuple(constants), (core, *after))

    def _link(self, step: Step, records: Records | None) -> Link:
        operator: Primitive
        if isinstance(step.action, Encoded):
            operator = self._decode(step.action)
        elif isinstance(step.action, ScaleByRecords):
            if records is None:
                raise ProgramError(f"{step.layer}: scales by records, but has none")
            made = dataclasses.replace(
                step.action.template, multiplier=records.multiplier, shift=records.shift
            )
            operator = self._by_content.setdefault(made, made)
        else:
            operator = step.action
        return Link(operator, step.dtype, step.layer)

    def _decode(self, encoded: Encoded[Content]) -> Content:
        chunks = tuple(self._storage.read(view).tobytes() for view in encoded.ranges)
        key = (encoded.encoding, chunks)
        if key not in self._by_content:
            self._by_content[key] = encoded.encoding.decode(chunks)
        return self._by_content[key]
