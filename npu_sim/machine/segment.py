"""A graph node that holds a finished program: the NPU part of a model that was compiled elsewhere."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from npu_sim.ir import Context, MemoryPlan, Operator, RuleError, TensorType, require
from npu_sim.machine.executor import Machine
from npu_sim.machine.memory import Memory
from npu_sim.machine.program import Program


@dataclass(frozen=True)
class Segment(Operator):
    """It keeps nothing between runs: state goes in and out as graph tensors."""

    name = "NPU_SEGMENT"

    program: Program = field(repr=False)
    configuration: str
    """The NPU that the program was made for, as a target's `npu.configuration` names it."""
    plan: MemoryPlan = field(repr=False)
    """The memory plan of the file that the segment comes from."""
    arena_memory: Memory = field(repr=False)
    arena_bytes: int = field(repr=False)
    """How much of the arena its own commands can reach."""
    cache_bytes: int = field(repr=False)
    """The SRAM that it needs besides the arena."""

    def output_types(self, inputs: Sequence[TensorType]) -> tuple[TensorType, ...]:
        expected = [view.type for view in self.program.inputs]
        require(list(inputs) == expected, f"the program takes {expected}, not {list(inputs)}")
        return tuple(view.type for view in self.program.outputs)

    def check_tosa(self, inputs: Sequence[TensorType]) -> None:
        raise RuleError("a compiled NPU program cannot be turned back into operators; use the source model")

    def execute(
        self, context: Context, inputs: Sequence[np.ndarray], results: Sequence[TensorType]
    ) -> tuple[np.ndarray, ...]:
        return tuple(self._machine.run(inputs, context))

    @cached_property
    def _machine(self) -> Machine:
        return Machine(self.program)
