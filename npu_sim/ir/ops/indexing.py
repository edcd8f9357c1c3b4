"""GATHER and SCATTER, which select rows by an index tensor."""

from collections.abc import Sequence

import numpy as np

from npu_sim.ir import Context, DType, Shape, TensorType, WorkClass, access, require
from npu_sim.ir.access import AccessPattern
from npu_sim.ir.ops import rules
from npu_sim.ir.ops.layout import Movement


class Indexed(Movement):
    """Takes values [N, K, C] and int32 indices [N, W] into K."""

    tosa_types = (*rules.INTEGERS, *rules.FLOATS)
    work = WorkClass.COPY

    def access_pattern(self, inputs: Sequence[Shape]) -> AccessPattern:
        """The indices may select any row. A scatter's result does not follow their order."""
        (batches, count), scatters = inputs[1], len(inputs) > 2
        values, *updates = (access.aligned(s, {1: access.whole(s[1])}) for s in (inputs[0], *inputs[2:]))
        indices = access.whole(count) if scatters else access.identical(count, 1)
        return [values, (access.identical(batches, 0), indices), *updates]

    @staticmethod
    def selected_type(values: TensorType, indices: TensorType) -> TensorType:
        rules.require_rank(values, 3, "values")
        rules.require_rank(indices, 2, "indices")
        rules.require_type(indices, (DType.INT32,), "index")
        require(
            indices.shape[0] == values.shape[0],
            f"indices {list(indices.shape)} and values {list(values.shape)} must have one batch size",
        )
        return TensorType((*indices.shape, values.shape[2]), values.dtype)

    @staticmethod
    def selection(context: Context, values: np.ndarray, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows = values.shape[1]
        context.require((indices >= 0) & (indices < rows), indices, f"an index must be from 0 to {rows - 1}")
        return np.arange(len(values))[:, None], indices


class Gather(Indexed):
    name = "GATHER"
    arity = 2

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        return self.selected_type(inputs[0], inputs[1])

    def compute(self, context: Context, inputs: Sequence[np.ndarray], result: TensorType) -> np.ndarray:
        return inputs[0][self.selection(context, inputs[0], inputs[1])]


class Scatter(Indexed):
    """The third input [N, W, C] replaces the selected rows."""

    name = "SCATTER"
    arity = 3

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        selected = self.selected_type(inputs[0], inputs[1])
        require(inputs[2] == selected, f"the input must be {selected}, not {inputs[2]}")
        return inputs[0]

    def compute(self, context: Context, inputs: Sequence[np.ndarray], result: TensorType) -> np.ndarray:
        values, indices, updates = inputs
        ordered = np.sort(indices, axis=1)
        repeats = np.count_nonzero(ordered[:, 1:] == ordered[:, :-1])
        context.report("an index occurred twice, and its last row was kept", repeats)
        scattered = values.copy()
        scattered[self.selection(context, values, indices)] = updates
        return scattered
