"""Decides when the kernels are worth compiling.

A small job must not wait for the compiler, yet a run of small jobs should end up fast. So a process
adds up the work that it gives to the plain operators, and compiles once that is no longer small.
"""

import math
from collections.abc import Sequence

from npu_sim import ops
from npu_sim.ir import Operator, Shape
from npu_sim.kernels import library
from npu_sim.kernels.isa import InstructionSet

SMALL_JOB_SECONDS = 1.0
# What the plain operators roughly take. An estimate, unlike a clock, decides the same way on a busy machine.
_OPERATOR_SECONDS, _ELEMENT_SECONDS, _PRODUCT_SECONDS = 1e-4, 1e-8, 3e-10

_plain_seconds = 0.0


def plain_seconds(operator: Operator, elements: int, weights: Sequence[Shape] = ()) -> float:
    """For an operator that makes so many elements from its data and, if it has them, `weights`."""
    terms = 0
    if isinstance(operator, ops.Weighted):
        terms = math.prod(weights[0]) // max(operator.channels(weights[0])[1], 1)
    elif isinstance(operator, ops.MatMul):
        terms = weights[0][1]
    return _OPERATOR_SECONDS + elements * (_ELEMENT_SECONDS + terms * _PRODUCT_SECONDS)


def use_kernels(isa: InstructionSet, seconds: float) -> bool:
    """Whether to run on the kernels a job that would take the plain operators so long."""
    global _plain_seconds
    _plain_seconds += seconds
    return _plain_seconds > SMALL_JOB_SECONDS or library.is_compiled(isa)
