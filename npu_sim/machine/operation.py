"""Binds a compute command to memory: reads its operands, and decodes it into a fused operation."""

import dataclasses
from collections.abc import Hashable
from typing import Any, TypeVar

import numpy as np

from npu_sim.errors import ProgramError
from npu_sim.fixedpoint.datapath import Datapath
from npu_sim.ir import Context, Primitive
from npu_sim.ir.fused import FusedOperation, Step
from npu_sim.kernels.routine import Routine
from npu_sim.kernels.tuned import TunedOperations
from npu_sim.machine.encodings import Encoded, Records
from npu_sim.machine.memory import View
from npu_sim.machine.program import CommandStep, Compute, ScaleByRecords
from npu_sim.machine.storage import Storage

Content = TypeVar("Content")


class BoundCompute:
    operation: FusedOperation
    """What the command computes with the scale records and tables that `decode` last found in memory."""

    def __init__(self, command: Compute, storage: Storage, by_content: dict[Hashable, Any]) -> None:
        """`by_content` lets the tiles of a layer share what they decode."""
        self.command, self._storage, self._by_content = command, storage, by_content
        self.output = storage.access(command.output)
        self._maps = [storage.access(view) for view in command.feature_maps]
        self._ranges = [storage.access(view) for view in command.reads[len(self._maps) :]]
        self._sources = [each.source for each in command.operands]
        self._decoded_bytes: list[bytes] | None = None
        self.constants: list[np.ndarray] = []
        """The weights and the bias that `decode` last found, as far as the command has them."""
        self._routine: tuple[Datapath, Routine | None] | None = None

    def operands(self) -> list[np.ndarray]:
        """The feature maps and scalars, then the weights and the bias."""
        maps = (access.read() for access in self._maps)
        return [next(maps) if isinstance(each, View) else each for each in self._sources] + self.constants

    def decode(self) -> None:
        """Buffers are reused, so the encoded bytes are read every time, and decoded again if they changed."""
        found = [access.read().tobytes() for access in self._ranges]
        if found == self._decoded_bytes:
            return
        command = self.command
        records = self._decode(command.records) if command.records else None
        constants = [self._decode(command.weights)] if command.weights else []
        constants += [records.bias] if records else []
        before = [tuple(self._step(step, None) for step in each.steps) for each in command.operands]
        after = () if command.keeps else tuple(self._step(step, records) for step in command.steps)
        core = Step(command.layer, command.operator, command.dtype)
        self.operation = FusedOperation((*before, *[()] * len(constants)), core, after, command.keeps)
        self.constants, self._routine = constants, None
        self._decoded_bytes = [self._by_content.setdefault(chunk, chunk) for chunk in found]

    def run_tuned(self, tuned: TunedOperations, context: Context) -> bool:
        """Compute the output on the tuned kernels. False if it is left to the plain operators."""
        if self.command.resumes:
            return False
        datapath, result = context.datapath, self.command.output
        if not self._routine or self._routine[0] != datapath:
            sources = [each.type if isinstance(each, View) else each for each in self._sources]
            built = tuned.build(self.operation, sources, self.constants, result.type, datapath)
            self._routine = datapath, built
        routine = self._routine[1]
        results = routine.run([access.read() for access in self._maps], 1, context) if routine else None
        if results:
            self.output.write(results[0][0, ...])
        return results is not None

    def _step(self, step: CommandStep, records: Records | None) -> Step[Primitive]:
        operator = step.operator
        if isinstance(operator, Encoded):
            operator = self._decode(operator)
        elif isinstance(operator, ScaleByRecords):
            if records is None:
                raise ProgramError(f"{step.layer}: scales by records, but has none")
            made = dataclasses.replace(operator.template, multiplier=records.multiplier, shift=records.shift)
            return Step(step.layer, self._by_content.setdefault(made, made), step.dtype)
        return Step(step.layer, operator, step.dtype)

    def _decode(self, encoded: Encoded[Content]) -> Content:
        chunks = tuple(self._storage.read(view).tobytes() for view in encoded.ranges)
        key = (encoded.encoding, chunks)
        if key not in self._by_content:
            self._by_content[key] = encoded.encoding.decode(chunks)
        return self._by_content[key]
