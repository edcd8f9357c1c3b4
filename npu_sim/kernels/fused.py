"""Chooses the kernels for an operator and the chains of steps before and after it."""

import contextlib
import math
from collections.abc import Sequence

from npu_sim.ir import Primitive, Shape, TensorType, ops
from npu_sim.kernels import convolution, floats, movement, pointwise, pooling, resizing
from npu_sim.kernels.assembly import Assembly, Chain, NotCoveredError, Value, cover
from npu_sim.kernels.tabulation import tabulate
from npu_sim.kernels.windows import cover_padded_work

# These take the whole link, to blame its layer for an overflow.
_SUMMING = pooling.EMITTERS | {ops.Resize: resizing.resize}
_EMITTERS = pointwise.EMITTERS | dict.fromkeys(movement.OPERATORS, movement.move)


def knows(operator: Primitive) -> bool:
    """Whether there may be a kernel for an operator."""
    return type(operator) in (*convolution.OPERATORS, *_SUMMING, *_EMITTERS)


def emit(
    assembly: Assembly, operands: Sequence[Value], before: Sequence[Chain], chain: Chain, shape: Shape
) -> Value:
    """Add the steps for `chain`, whose first link takes the operands after their own chains in `before`.

    Every link of `chain` gives `shape`. Raises NotCoveredError if there is no kernel for one.
    """
    with contextlib.suppress(NotCoveredError), assembly.attempt():
        return tabulate(assembly, operands, before, chain, shape)
    cover(knows(chain[0].operator))
    operands = [_through(assembly, operand, links) for operand, links in zip(operands, before, strict=True)]
    value, done = _emit_first(assembly, chain, operands, TensorType(shape, chain[0].dtype))
    return _through(assembly, value, chain[done:])


def _through(assembly: Assembly, value: Value, chain: Chain) -> Value:
    return emit(assembly, [value], [()], chain, value.shape) if chain else value


def _emit_first(
    assembly: Assembly, chain: Chain, operands: Sequence[Value], result: TensorType
) -> tuple[Value, int]:
    """The result of the first links of a chain, and how many they are."""
    operator, following = chain[0].operator, chain[1].operator if chain[1:] else None
    if type(operator) in _SUMMING:
        return _SUMMING[type(operator)](assembly, chain[0], operands[0], result), 1
    if isinstance(operator, ops.Rescale) and isinstance(following, ops.Clamp):
        return pointwise.rescale(assembly, operator, operands, result, following), 2
    if type(operator) in _EMITTERS:
        return _EMITTERS[type(operator)](assembly, operator, operands, result), 1
    cover_padded_work(math.prod(result.shape[:-1]), math.prod(operands[0].shape[:-1]))
    if result.dtype.is_float:
        return floats.convolve(assembly, operator, operands, result), 1
    return convolution.convolve(assembly, chain, operands, result.shape)
