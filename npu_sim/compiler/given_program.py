"""Takes a Program from a file in a compiler's place, once the audits have proved it sound."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from npu_sim.errors import MiscompilationWarning, ProgramError, TargetError
from npu_sim.formats.program.reader import ProgramFile
from npu_sim.ir import Context, Graph, Tensor
from npu_sim.machine.audit import audit
from npu_sim.machine.executor import Machine
from npu_sim.machine.memory import Memory, View
from npu_sim.machine.operand_audit import audit_operands
from npu_sim.machine.program import Command, Program, SynchronousCall
from npu_sim.machine.target_audit import audit_on_target, audit_sizes
from npu_sim.target.schema import Target


def require_sound(given: ProgramFile, graph: Graph, target: Target) -> None:
    """Raises ProgramError, which names the command at fault."""
    program, is_ours = given.program, given.compiler == "npu-sim"
    made_for = given.target.npu.configuration if given.target else target.npu.configuration
    if given.compiler == "vela" and not (made_for and made_for == target.npu.configuration):
        raise TargetError(
            f"Vela made {given.path} for {made_for or 'an Ethos-U'}, which {target.name} is not"
        )
    try:
        _require_interface("takes", program.inputs, graph.inputs)
        _require_interface("gives", program.outputs, graph.outputs)
        _require_memories(program, target)
        audit_operands(program, target, has_graph_operators=is_ours)
        (audit_on_target if is_ours else audit_sizes)(program, target)
        for each in _with_own_regions(program):
            audit(each, is_strict=is_ours)
    except ProgramError as fault:
        raise ProgramError(f"{given.path}: {fault}") from None


def _require_interface(verb: str, views: Sequence[View], tensors: Sequence[Tensor]) -> None:
    ours, models = (", ".join(str(each.type) for each in side) or "nothing" for side in (views, tensors))
    if ours != models:
        raise ProgramError(f"the program {verb} {ours}, but the model {verb} {models}")


def _with_own_regions(program: Program) -> list[Program]:
    calls = [each for each in program.all_commands() if isinstance(each, SynchronousCall) and not each.inline]
    return list(dict.fromkeys([program, *(inner for call in calls for inner in call.programs)]))


def _require_memories(program: Program, target: Target) -> None:
    known = [*target.memories, Memory.TABLE, Memory.STREAM, Memory.HOST]
    for each in _with_own_regions(program):
        for region in each.regions:
            if region.size and region.memory not in known:
                raise ProgramError(
                    f"region '{region.name}' lies in '{region.memory}', not in one of {', '.join(known)}"
                )


class GuardedMachine(Machine):
    """For a program from a file. What only the bytes in memory can show to be wrong names its command too."""

    def execute(self, command: Command, context: Context, *others: Any) -> None:
        try:
            super().execute(command, context, *others)
        except (ValueError, TypeError, LookupError, ArithmeticError) as cause:
            position = self.program.commands.index(command)
            raise ProgramError(f"{command.layer}: command {position} cannot be executed: {cause}") from cause


def warn_of_wrong_outputs(
    given: ProgramFile, graph: Graph, ours: Sequence[np.ndarray], wanted: Sequence[np.ndarray]
) -> None:
    """Sound commands can still compute something else than the model."""
    for tensor, found, expected in zip(graph.outputs, ours, wanted, strict=True):
        if count := np.count_nonzero((found != expected) & ((found == found) | (expected == expected))):
            wrong = f"{count:,} of the {found.size:,} values of '{tensor.name}' differ"
            warnings.warn(f"{given.path} does not compute the model: {wrong}", MiscompilationWarning, 5)
