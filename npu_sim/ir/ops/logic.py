"""Comparisons, boolean operators and selection."""

from collections.abc import Sequence

import numpy as np

from npu_sim.ir import DType, TensorType
from npu_sim.ir.ops import rules
from npu_sim.ir.ops.elementwise import Exact


class Comparison(Exact):
    arity = 2
    tosa_types = (DType.INT32, *rules.FLOATS)
    extra_types = (DType.INT64,)

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        return TensorType(super().infer(inputs).shape, DType.BOOL)


class Equal(Comparison):
    name = "EQUAL"
    function = np.equal


class Greater(Comparison):
    name = "GREATER"
    function = np.greater


class GreaterEqual(Comparison):
    name = "GREATER_EQUAL"
    function = np.greater_equal


class LogicalAnd(Exact):
    name = "LOGICAL_AND"
    arity = 2
    tosa_types = (DType.BOOL,)
    function = np.logical_and


class LogicalOr(Exact):
    name = "LOGICAL_OR"
    arity = 2
    tosa_types = (DType.BOOL,)
    function = np.logical_or


class LogicalXor(Exact):
    name = "LOGICAL_XOR"
    arity = 2
    tosa_types = (DType.BOOL,)
    function = np.logical_xor


class LogicalNot(Exact):
    name = "LOGICAL_NOT"
    tosa_types = (DType.BOOL,)
    function = np.logical_not


class Select(Exact):
    """Takes a condition, the values where it holds, and the values where it does not."""

    name = "SELECT"
    arity = 3
    data_operand = 1
    tosa_types = (DType.BOOL, *rules.INTEGERS, *rules.FLOATS)
    extra_types = rules.ALL_TYPES

    @staticmethod
    def function(condition: np.ndarray, chosen: np.ndarray, otherwise: np.ndarray) -> np.ndarray:
        return np.where(condition, chosen, otherwise)

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        rules.require_type(inputs[0], (DType.BOOL,), "condition")
        rules.require_same_type(inputs[1:])
        return TensorType(rules.broadcast_shape(inputs), inputs[1].dtype)
