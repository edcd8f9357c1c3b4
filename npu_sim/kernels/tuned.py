"""Builds the routine that computes one fused operation, such as a tile, on the tuned kernels."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol, runtime_checkable

import numpy as np

from npu_sim.fixedpoint.datapath import Datapath
from npu_sim.ir import DType, Primitive, RuleError, TensorType, ops
from npu_sim.ir.fused import FusedOperation, Pipeline
from npu_sim.ir.ops.conversion import is_per_channel
from npu_sim.ir.ops.rules import broadcast_shape
from npu_sim.kernels import selection
from npu_sim.kernels.builder import NoKernelError, RoutineBuilder, Value, require_supported
from npu_sim.kernels.isa import InstructionSet
from npu_sim.kernels.routine import Routine, ScratchMemory


@runtime_checkable
class HasEquivalent(Protocol):
    """An operator that exists only inside programs."""

    def equivalent(self) -> Primitive:
        """A graph's operator that gives the same bits wherever it reports no hazard, or else this one."""


class TunedOperations:
    """The routines that it builds share their scratch memory, so they must run on one thread."""

    def __init__(self, isa: InstructionSet) -> None:
        self._isa, self._scratch = isa, ScratchMemory()

    def build(
        self,
        operation: FusedOperation,
        sources: Sequence[TensorType | np.ndarray],
        constants: Sequence[np.ndarray],
        result: TensorType,
        datapath: Datapath,
    ) -> Routine | None:
        """None if no kernel supports the operation.

        Each source is the type of an input of the routine, or a scalar. `constants` are the weights and bias.
        """
        builder = RoutineBuilder(self._isa, datapath)
        try:
            require_supported(not operation.keeps_sums)
            if datapath.rounding == "model":
                core, *after = _equivalents(operation.pipeline)
                operation = FusedOperation(tuple(map(_equivalents, operation.before)), core, tuple(after))
            operands = [
                builder.take(each) if isinstance(each, TensorType) else Value.of_array(each)
                for each in sources
            ]
            if constants:
                require_supported(isinstance(operation.core.operator, ops.Weighted) and len(constants) == 2)
                dtype = operation.core.dtype
                operands += map(Value.of_array, constants, (dtype if dtype.is_float else DType.INT8, dtype))
            types = [
                _checked(steps, [each.type]) for steps, each in zip(operation.before, operands, strict=True)
            ]
            require_supported(_checked(operation.pipeline, types) == result)
            builder.give(selection.emit(builder, operation, operands, result.shape))
        except (NoKernelError, RuleError):
            return None
        return Routine(builder, self._scratch)


def _equivalents(steps: Pipeline) -> Pipeline:
    return tuple(
        replace(step, operator=step.operator.equivalent())
        if isinstance(step.operator, HasEquivalent)
        else step
        for step in steps
    )


def _checked(steps: Pipeline, types: Sequence[TensorType]) -> TensorType:
    """The result's type. A decoded stream has not been through the verifier, and kernels trust shapes."""
    for step in steps:
        operator, dtype = step.operator, step.dtype
        if isinstance(operator, ops.Elementwise):  # An NPU is freer with their types than TOSA is.
            types = [TensorType(broadcast_shape(types), dtype)]
            if is_per_channel(operator):
                require_supported(types[0].shape[-1:] == (len(operator.multiplier),))
        else:
            require_supported(selection.has_kernel(operator))
            types = operator.output_types(types)
            require_supported(types[0].dtype is dtype)
    return types[0]
