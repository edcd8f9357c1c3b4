"""A fused operation against sums worked by hand."""

import dataclasses

import numpy as np
import pytest

from npu_sim.errors import ProgramError
from npu_sim.ir import Context, DType, Layer, ops
from npu_sim.ir.fused import FusedOperation, Step

LAYERS = [Layer(index, f"layer{index}", "TEST") for index in range(3)]
WIDEN = Step(LAYERS[0], ops.Cast(DType.INT32), DType.INT32)
CLAMP = Step(LAYERS[2], ops.Clamp(0, 150), DType.INT32)
MATMUL = FusedOperation(((), ()), Step(LAYERS[1], ops.MatMul(), DType.INT32), (CLAMP,))
ROW, COLUMN = np.array([[[1, 2]]], np.int8), np.array([[[30], [40]]], np.int8)


def test_the_hook_sees_every_step_in_order():
    operation = FusedOperation(((), (WIDEN,)), Step(LAYERS[1], ops.Add(), DType.INT32), (CLAMP,))
    operands, seen = [np.array([100, -100], np.int32), np.array([100, 1], np.int8)], []
    assert operation.execute(Context(), operands, (2,), hook=seen.append).tolist() == [150, 0]
    assert [(each.step.layer, each.operand, each.values.tolist()) for each in seen] == [
        (LAYERS[0], 1, [100, 1]),
        (LAYERS[1], None, [200, -99]),
        (LAYERS[2], None, [150, 0]),
    ]


def test_partial_sums_are_added_before_the_output_steps():
    first = dataclasses.replace(MATMUL, after=(), keeps_sums=True)
    kept = first.execute(Context(), [ROW, COLUMN], (1, 1, 1))
    assert kept.item() == 110
    assert MATMUL.execute(Context(), [ROW, COLUMN], (1, 1, 1), kept).item() == 150


def test_partial_sums_of_another_shape_are_refused():
    with pytest.raises(ProgramError, match="resumes sums that were not kept"):
        MATMUL.execute(Context(), [ROW, COLUMN], (1, 1, 1), np.zeros((1, 2, 1), np.int64))
