"""Runs NPU operations on the tuned kernels. Each still reads its tile from memory, and writes one back."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from npu_sim.fixedpoint.datapath import Datapath
from npu_sim.ir import Context, DType, Primitive, RuleError, TensorType, ops
from npu_sim.ir.ops.conversion import is_per_channel
from npu_sim.ir.ops.rules import broadcast_shape
from npu_sim.kernels import fused
from npu_sim.kernels.assembly import Assembly, Chain, NotCoveredError, Value, cover
from npu_sim.kernels.isa import InstructionSet
from npu_sim.kernels.routine import Arena, Routine
from npu_sim.machine.memory import View
from npu_sim.machine.operation import Decoded, Operation
from npu_sim.machine.program import Compute


@runtime_checkable
class HasEquivalent(Protocol):
    """An operator that exists only inside programs."""

    def equivalent(self) -> Primitive:
        """A graph's operator that gives the same bits wherever it reports no hazard, or else this one."""


class _Built(NamedTuple):
    """A routine, or None where no kernel will do, and what it was built for."""

    decoded: Decoded
    datapath: Datapath
    routine: Routine | None


class TunedOperations:
    def __init__(self, isa: InstructionSet) -> None:
        self._isa, self._arena = isa, Arena()
        self._built: dict[Operation, _Built] = {}

    def run(self, operation: Operation, decoded: Decoded, context: Context) -> bool:
        """False if it is left to the plain operators."""
        built = self._built.get(operation)
        if not built or built.decoded is not decoded or built.datapath != context.datapath:
            routine = self._routine(operation.command, decoded, context.datapath)
            built = self._built[operation] = _Built(decoded, context.datapath, routine)
        results = built.routine.run(operation.feature_maps(), 1, context) if built.routine else None
        if results:
            operation.output.write(results[0][0, ...])
        return results is not None

    def _routine(self, command: Compute, decoded: Decoded, datapath: Datapath) -> Routine | None:
        assembly = Assembly(self._isa, datapath)
        try:
            cover(not (command.keeps or command.resumes))
            operands = _operands(assembly, command, decoded.constants)
            *before, chain = (_equivalents(links, datapath) for links in (*decoded.before, decoded.chain))
            before += [()] * len(decoded.constants)
            types = [_checked(links, [each.type]) for links, each in zip(before, operands, strict=True)]
            cover(_checked(chain, types) == command.output.type)
            assembly.give(fused.emit(assembly, operands, before, chain, command.output.shape))
        except (NotCoveredError, RuleError):
            return None
        return Routine(assembly, self._arena)


def _operands(assembly: Assembly, command: Compute, constants: Sequence[np.ndarray]) -> list[Value]:
    def constant(values: np.ndarray, dtype: DType | None = None) -> Value:
        return Value(TensorType(values.shape, dtype or DType.from_numpy(values.dtype)), values)

    operands = [
        assembly.take(each.source.type) if isinstance(each.source, View) else constant(each.source)
        for each in command.operands
    ]
    if constants:
        cover(isinstance(command.operator, ops.Weighted) and len(constants) == 2)
        operands += [
            constant(constants[0], command.dtype if command.dtype.is_float else DType.INT8),
            constant(constants[1], command.dtype),
        ]
    return operands


def _equivalents(chain: Chain, datapath: Datapath) -> Chain:
    if datapath.rounding != "model":
        return chain
    return tuple(
        link._replace(operator=link.operator.equivalent())
        if isinstance(link.operator, HasEquivalent)
        else link
        for link in chain
    )


def _checked(chain: Chain, types: Sequence[TensorType]) -> TensorType:
    """The result's type. A decoded stream has not been through the verifier, and kernels trust shapes."""
    for operator, dtype, _ in chain:
        if isinstance(operator, ops.Elementwise):  # An NPU is freer with their types than TOSA is.
            types = [TensorType(broadcast_shape(types), dtype)]
            if is_per_channel(operator):
                cover(types[0].shape[-1:] == (len(operator.multiplier),))
        else:
            cover(fused.knows(operator))
            types = operator.output_types(types)
            cover(types[0].dtype is dtype)
    return types[0]
