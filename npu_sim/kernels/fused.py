"""Chooses the kernels for an operator and the chains of steps before and after it."""

from collections.abc import Sequence

from npu_sim import ops
from npu_sim.ir import Primitive, Shape, TensorType
from npu_sim.kernels import convolution, movement, pointwise, pooling
from npu_sim.kernels.assembly import Assembly, Chain, Link, NotCoveredError, Value
from npu_sim.kernels.tabulation import tabulate

_FIXED_MOVEMENTS = (
    ops.Concat,
    ops.Identity,
    ops.Pad,
    ops.Reshape,
    ops.Reverse,
    ops.Slice,
    ops.Tile,
    ops.Transpose,
)


def knows(operator: Primitive) -> bool:
    """Whether there may be a kernel for an operator."""
    return type(operator) in (
        *convolution.OPERATORS,
        *pointwise.EMITTERS,
        *pooling.EMITTERS,
        *_FIXED_MOVEMENTS,
    )


def emit(
    assembly: Assembly, operands: Sequence[Value], before: Sequence[Chain], chain: Chain, shape: Shape
) -> Value:
    """Add the steps for `chain`, whose first link takes the operands after their own chains in `before`.

    Every link of `chain` gives `shape`. Raises NotCoveredError if there is no kernel for one.
    """
    try:
        with assembly.attempt():
            return tabulate(assembly, operands, before, chain, shape)
    except NotCoveredError:
        pass
    operands = [_through(assembly, operand, links) for operand, links in zip(operands, before, strict=True)]
    if type(chain[0].operator) in convolution.OPERATORS:
        value, done = convolution.convolve(assembly, chain, operands, shape)
    else:
        value, done = _emit_one(assembly, chain[0], operands, shape), 1
    return _through(assembly, value, chain[done:])


def _through(assembly: Assembly, value: Value, chain: Chain) -> Value:
    return emit(assembly, [value], [()], chain, value.shape) if chain else value


def _emit_one(assembly: Assembly, link: Link, operands: Sequence[Value], shape: Shape) -> Value:
    operator, result = link.operator, TensorType(shape, link.dtype)
    if type(operator) in pointwise.EMITTERS:
        return pointwise.EMITTERS[type(operator)](assembly, operator, operands, result)
    if type(operator) in _FIXED_MOVEMENTS:
        return movement.move(assembly, operator, operands, result)
    if type(operator) in pooling.EMITTERS:
        return pooling.EMITTERS[type(operator)](assembly, link, operands[0], result)
    raise NotCoveredError
