"""The smallest steps of a recipe: one node each, or none where the result is known already."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from npu_sim.ir import Context, DType, GraphBuilder, Layer, Primitive, Quantization, Tensor, ops, require
from npu_sim.ir.passes.folding import is_worth_folding


def apply(
    builder: GraphBuilder, operator: Primitive, *inputs: Tensor, quantization: Quantization | None = None
) -> Tensor:
    """As `builder.add`, but constants alone give a constant."""
    values = [tensor.data for tensor in inputs if tensor.data is not None]
    if len(values) < len(inputs):
        return builder.add(operator, *inputs, quantization=quantization)
    types = [tensor.type for tensor in inputs]
    (result,) = operator.output_types(types)
    if not is_worth_folding(operator, types, result):
        return builder.add(operator, *inputs, quantization=quantization)
    context = Context()
    context.layer = Layer(0, inputs[0].name, operator.name)
    with np.errstate(all="ignore"):
        (folded,) = operator.execute(context, values, [result])
    return builder.constant(folded, result.dtype, quantization=quantization)


def reshape(builder: GraphBuilder, tensor: Tensor, shape: ArrayLike) -> Tensor:
    """One extent may be -1."""
    extents = [int(extent) for extent in np.ravel(shape)]
    if extents.count(-1) == 1 and min(extents) == -1 and 0 not in extents:
        extents[extents.index(-1)] = tensor.type.size // -int(np.prod(extents, dtype=object))
    if tuple(extents) == tensor.shape:
        return tensor
    return apply(builder, ops.Reshape(tuple(extents)), tensor, quantization=tensor.quantization)


def to_rank(builder: GraphBuilder, tensor: Tensor, rank: int) -> Tensor:
    """Add leading axes of extent 1."""
    return reshape(builder, tensor, (1,) * (rank - tensor.type.rank) + tensor.shape)


def same_rank(builder: GraphBuilder, *tensors: Tensor) -> list[Tensor]:
    rank = max(tensor.type.rank for tensor in tensors)
    return [to_rank(builder, tensor, rank) for tensor in tensors]


def elementwise(builder: GraphBuilder, operator: Primitive, *operands: Tensor | float) -> Tensor:
    """Operands broadcast as in NumPy. A plain number takes the type of the last tensor among them."""
    dtype = [operand.dtype for operand in operands if isinstance(operand, Tensor)][-1]
    tensors = [item if isinstance(item, Tensor) else builder.constant(item, dtype) for item in operands]
    return apply(builder, operator, *same_rank(builder, *tensors))


def cast(builder: GraphBuilder, tensor: Tensor, dtype: DType) -> Tensor:
    return tensor if tensor.dtype is dtype else apply(builder, ops.Cast(dtype), tensor)


def clamp(builder: GraphBuilder, tensor: Tensor, low: float, high: float) -> Tensor:
    """For any type. Limits may be infinite, or beyond the type's range."""
    dtype = tensor.dtype
    least, greatest = (-np.inf, np.inf) if dtype.is_float else dtype.range
    low, high = min(max(low, least), greatest), max(min(high, greatest), least)
    if (low, high) == (least, greatest):
        return tensor
    if dtype in ops.Clamp.tosa_types:
        limited = ops.Clamp(low, high) if dtype.is_float else ops.Clamp(int(low), int(high))
        return apply(builder, limited, tensor, quantization=tensor.quantization)
    raised = tensor if low == least else elementwise(builder, ops.Maximum(), tensor, low)
    return raised if high == greatest else elementwise(builder, ops.Minimum(), raised, high)


def reduce(builder: GraphBuilder, reduction: ops.Reduction, tensor: Tensor, axes: ArrayLike) -> Tensor:
    """Apply `reduction`, whose own axis is ignored, along each of `axes`. They stay, with extent 1."""
    for axis in sorted({axis_of(tensor, axis) for axis in np.ravel(axes)}):
        if tensor.shape[axis] > 1:
            tensor = apply(builder, replace(reduction, axis=axis), tensor, quantization=tensor.quantization)
    return tensor


def axis_of(tensor: Tensor, axis: int, added: int = 0) -> int:
    """An axis that may count from the end, in `tensor` with `added` more axes."""
    rank = tensor.type.rank + added
    require(-rank <= axis < rank, f"axis {axis} is outside shape {list(tensor.shape)}")
    return int(axis) % rank
