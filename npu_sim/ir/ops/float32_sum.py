"""An extension: a sequential float32 sum, which matches a runtime's scalar loop bit for bit."""

from collections.abc import Sequence

import numpy as np

from npu_sim.ir import Context, DType, TensorType
from npu_sim.ir.ops.reduction import Reduction


class Float32Sum(Reduction):
    """Adds in order and rounds after each term, where REDUCE_SUM rounds once. It cannot be split."""

    name = "FLOAT32_SUM"
    tosa_types = ()
    extra_types = (DType.FP32,)

    def compute(self, context: Context, inputs: Sequence[np.ndarray], result: TensorType) -> np.ndarray:
        return np.add.accumulate(inputs[0], self.axis, np.float32).take([-1], self.axis)
