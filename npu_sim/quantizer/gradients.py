"""Reverse-mode differentiation of a float graph, which tells how much noise in each tensor matters.

With a gradient of random signs at the outputs, noise e in a tensor whose gradient is g causes about
sum(g**2 * e**2) of noise at the outputs. So one backward pass prices every tensor at once.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from npu_sim.ir import Context, Graph, Node, Primitive, Tensor, ops
from npu_sim.ir.ops.arithmetic import Extremum
from npu_sim.quantizer.evaluation import compute

_SEGMENT_BYTES = 1 << 28
"""The forward pass is repeated in segments of about this size, so that not every tensor is held at once."""

Values = dict[Tensor, np.ndarray]


class Backward(NamedTuple):
    """One node of the backward pass."""

    node: Node
    inputs: Sequence[np.ndarray]
    result: np.ndarray
    gradient: np.ndarray
    """That of the result, through all of its consumers."""
    input_gradients: Sequence[np.ndarray | None]
    """Through this node alone. None for a constant or an integer."""


def backward(graph: Graph, start: Values, gradients: Values, rng: np.random.Generator) -> Iterator[Backward]:
    """The nodes that the gradient reaches, last first. `start` holds the inputs and states.

    `gradients` starts with those of the outputs, and is left with those of the inputs and states.
    """
    segments, checkpoints = _segments(graph), [start]
    for at, segment in enumerate(segments[:-1], start=1):
        needed = {tensor for later in segments[at:] for node in later for tensor in node.inputs}
        checkpoints.append({t: v for t, v in _forward(segment, checkpoints[-1]).items() if t in needed})
    for segment in reversed(segments):
        values = _forward(segment, checkpoints.pop())
        for node in reversed(segment):
            if node.outputs and node.output in gradients:
                gradient, result = gradients.pop(node.output), values.pop(node.output)
                inputs = [values[t] if t.data is None else t.data for t in node.inputs]
                found = [_through(node, at, inputs, result, gradient, rng) for at in range(len(inputs))]
                for tensor, part in zip(node.inputs, found, strict=True):
                    if part is not None:
                        gradients[tensor] = gradients[tensor] + part if tensor in gradients else part
                yield Backward(node, inputs, result, gradient, found)


def random_signs(shape: Sequence[int], size: float, rng: np.random.Generator) -> np.ndarray:
    return np.where(rng.integers(0, 2, shape, np.bool_), np.float32(size), np.float32(-size))


def _segments(graph: Graph) -> list[list[Node]]:
    segments: list[list[Node]] = [[]]
    held = 0
    for node in graph.nodes:
        if held > _SEGMENT_BYTES:
            segments.append([])
            held = 0
        segments[-1].append(node)
        held += 0 if isinstance(node.operator, ops.Reshape) else sum(t.type.nbytes for t in node.outputs)
    return segments


def _forward(nodes: Sequence[Node], known: Mapping[Tensor, np.ndarray]) -> Values:
    values = dict(known)
    for node in nodes:
        made = compute(node, [values[t] if t.data is None else t.data for t in node.inputs])
        values.update(zip(node.outputs, made, strict=True))
    return values


_SLOPES: dict[type, Callable[[np.ndarray, np.ndarray], np.ndarray | float]] = {
    ops.Abs: lambda x, y: np.sign(x),
    ops.Negate: lambda x, y: -1.0,
    ops.Clamp: lambda x, y: x == y,
    ops.Exp: lambda x, y: y,
    ops.Log: lambda x, y: 1 / x,
    ops.Sin: lambda x, y: np.cos(x),
    ops.Cos: lambda x, y: -np.sin(x),
    ops.Tanh: lambda x, y: 1 - y * y,
    ops.Sigmoid: lambda x, y: y * (1 - y),
    ops.Erf: lambda x, y: np.exp(-x * x) * (2 / math.sqrt(math.pi)),
    ops.Reciprocal: lambda x, y: -y * y,
    ops.Sqrt: lambda x, y: 0.5 / y,
    ops.Rsqrt: lambda x, y: -0.5 * y / x,
}
"""The derivative of each function, from its argument and its result."""


def _through(
    node: Node,
    at: int,
    inputs: Sequence[np.ndarray],
    result: np.ndarray,
    gradient: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray | None:
    """The gradient of one input. Rounding passes it straight through."""
    operator, tensor = node.operator, node.inputs[at]
    is_coded = isinstance(operator, ops.Dequantize) or (at == 0 and isinstance(operator, ops.Movement))
    if tensor.is_constant or not (tensor.dtype.is_float or is_coded) or not tensor.type.size:
        return None
    with np.errstate(all="ignore"):
        found = _exactly(node, at, inputs, result, gradient)
        if found is None:
            # Any other operator, such as a pool, is taken to keep the ratio of signal to noise.
            power = (
                np.square(gradient, dtype=np.float64).sum() * _mean_square(result) / _mean_square(inputs[at])
            )
            found = random_signs(tensor.shape, math.sqrt(power / tensor.type.size), rng)
        spread = tuple(axis for axis, extent in enumerate(tensor.shape) if extent < found.shape[axis])
        found = np.asarray(found.sum(spread, keepdims=True) if spread else found, np.float32)
        # A mask's infinity times a gradient of 0 is no gradient.
        if not np.isfinite(found.sum()):
            found = np.nan_to_num(found, posinf=0, neginf=0)
    return np.broadcast_to(found, tensor.shape)


def _mean_square(values: np.ndarray) -> float:
    return float(np.square(np.nan_to_num(values, posinf=0, neginf=0), dtype=np.float64).mean()) or 1.0


def _exactly(
    node: Node, at: int, inputs: Sequence[np.ndarray], result: np.ndarray, gradient: np.ndarray
) -> np.ndarray | None:
    operator, x = node.operator, inputs[at]
    if slope := _SLOPES.get(type(operator)):
        return gradient * slope(x, result)
    match operator:
        case ops.Sub() if at == 1:
            return -gradient
        case ops.Mul():
            return gradient * inputs[1 - at]
        case ops.Divide():
            return gradient * (-result / x) if at else gradient / inputs[1]
        case ops.Pow():
            return gradient * result * (np.log(inputs[0]) if at else inputs[1] / x)
        case Extremum():
            return gradient * (x == result)
        case ops.ReduceMax(axis=axis) | ops.ReduceMin(axis=axis):
            found, pick = np.zeros_like(x), x.argmax if isinstance(operator, ops.ReduceMax) else x.argmin
            np.put_along_axis(found, pick(axis, keepdims=True), gradient, axis)
            return found
        case ops.Select():
            return gradient * (inputs[0] == (at == 1))
        case ops.Quantize(scale=scale):
            return gradient / scale
        case ops.Dequantize(scale=scale):
            return gradient * scale
        case ops.Elementwise() | ops.ReduceSum():
            return gradient
        case ops.Reshape() | ops.Identity():
            return gradient.reshape(x.shape)
        case ops.Transpose(perms=perms):
            return gradient.transpose(np.argsort(perms))
        case ops.Movement() | ops.Resize(bilinear=False):
            return _moved_back(operator, node, at, inputs, gradient)
        case ops.MatMul():
            return inputs[0].swapaxes(1, 2) @ gradient if at else gradient @ inputs[1].swapaxes(1, 2)
        case ops.Convolution() if at == 0:
            return _convolved_back(operator, x, inputs[1], gradient)
    return None


def _moved_back(
    operator: Primitive, node: Node, at: int, inputs: Sequence[np.ndarray], gradient: np.ndarray
) -> np.ndarray:
    """Moves the elements' numbers in the place of their values, to see where each one goes."""
    numbers = [
        each
        if isinstance(operator, ops.Gather | ops.Scatter) and position == 1
        else np.zeros(each.shape, int)
        for position, each in enumerate(inputs)
    ]
    size = inputs[at].size
    numbers[at] = np.arange(1, size + 1).reshape(inputs[at].shape)
    operator = ops.Pad(operator.padding) if isinstance(operator, ops.Pad) else operator
    sources = operator.compute(Context(), numbers, node.output.type)
    return np.bincount(sources.ravel(), gradient.ravel(), size + 1)[1:].reshape(inputs[at].shape)


def _convolved_back(
    operator: ops.Convolution, data: np.ndarray, weights: np.ndarray, gradient: np.ndarray
) -> np.ndarray:
    found = np.zeros(data.shape, np.float32)
    for tap in operator.window(weights.shape).taps(data.shape[1:-1]):
        part = gradient[tap.result]
        if isinstance(operator, ops.DepthwiseConv2d):
            found[tap.source] += (
                part.reshape(*part.shape[:-1], *weights.shape[2:]) * weights[tap.position]
            ).sum(-1)
        else:
            rows = part.reshape(-1, part.shape[-1]) @ weights[:, *tap.position]
            found[tap.source] += rows.reshape(*part.shape[:-1], -1)
    return found
