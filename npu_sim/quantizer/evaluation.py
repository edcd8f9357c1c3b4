"""Runs a graph quickly for statistics: floats in plain float32 through BLAS, integers exactly.

The reference operators add floats in float64 in index order, so that tiling cannot change a bit. Ranges and
error figures need no such guarantee, and a float result here may differ from theirs by float32's rounding.
Hazards are not recorded.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import cast

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from npu_sim.ir import Context, DType, Graph, Node, Shape, Tensor, TensorType, ops
from npu_sim.ir.ops.interpreter import Observer, require_runnable, run_node
from npu_sim.ir.ops.sums import Accumulating
from npu_sim.ir.ops.windows import strided_overlaps

BLOCK_ELEMENTS = 1 << 15
"""Elementwise work is done in blocks of about this size, so that its temporaries stay in the cache."""
_PATCH_ELEMENTS = 1 << 18
"""A product takes this many values of its left operand at a time, or as many as its right one has."""
_EXACT_FLOAT32, _EXACT_FLOAT64 = 1 << 24, 1 << 53
_FEWEST_TERMS = 128
"""Below this many terms at a time, one float64 product is quicker than several in float32."""

Arrays = Sequence[np.ndarray]


class Evaluator:
    """Runs samples one after another, carrying the graph's state from each to the next."""

    def __init__(self, graph: Graph) -> None:
        require_runnable(graph)
        self.graph = graph
        self._state = {state.tensor: state.initial for state in graph.states}
        self._results = set(graph.results)
        self._last_node = {t: node for node in graph.nodes for t in (*node.inputs, *node.outputs)}

    def stream(
        self, sample: Mapping[str, np.ndarray], observer: Observer | None = None
    ) -> Iterator[tuple[Tensor, np.ndarray]]:
        """Each input, state and result as it becomes known. A value is dropped after its last reader.

        The state advances when the stream is exhausted. Values must not be changed in place; an `observer`
        returns the value that later nodes will read.
        """
        values = {t: np.asarray(sample[t.name], t.dtype.numpy) for t in self.graph.inputs} | self._state
        yield from values.items()
        for node in self.graph.nodes:
            made = compute(node, [values[t] if t.data is None else t.data for t in node.inputs])
            for tensor, value in zip(node.outputs, made, strict=True):
                values[tensor] = observer(node, tensor, value) if observer else value
                yield tensor, values[tensor]
            for tensor in (*node.inputs, *node.outputs):
                if self._last_node[tensor] is node and tensor not in self._results:
                    values.pop(tensor, None)
        self._state = {
            s.tensor: values[s.update] if s.update.data is None else s.update.data for s in self.graph.states
        }

    def run(self, sample: Mapping[str, np.ndarray], observer: Observer | None = None) -> list[np.ndarray]:
        """The outputs, in order."""
        found = {t: value for t, value in self.stream(sample, observer) if t in self._results}
        return [found[t] if t.data is None else t.data for t in self.graph.outputs]


def compute(node: Node, inputs: Arrays) -> tuple[np.ndarray, ...]:
    """One node's results. An operator with no quicker form here gets its reference arithmetic."""
    kind, dtypes = type(node.operator), {tensor.dtype for tensor in (*node.inputs, *node.outputs)}
    is_float, is_integer = dtypes == {DType.FP32}, all(dtype.is_integer for dtype in dtypes)
    result = None
    with np.errstate(all="ignore"):
        if not all(tensor.type.size for tensor in (*node.inputs, *node.outputs)):
            pass
        elif is_float and kind in _FLOAT_FUNCTIONS:
            result = np.asarray(_FLOAT_FUNCTIONS[kind](*inputs))
        elif kind in _SUMS and (is_float or is_integer):
            result = _sum(cast(Accumulating, node.operator), inputs, node.output.type)
        elif isinstance(node.operator, ops.Elementwise) and node.output.type.size > 2 * BLOCK_ELEMENTS:
            result = _by_blocks(node, inputs)
    return run_node(node, inputs, Context()) if result is None else (result,)


def blocks(shape: Shape, elements: int = BLOCK_ELEMENTS, whole: int = 1) -> Iterator[tuple[slice, ...]]:
    """Indices that cover an array in parts of about `elements`. The last `whole` axes are not split."""
    steps = [max(elements // math.prod(shape[axis + 1 :]), 1) for axis in range(len(shape) - whole)]
    return itertools.product(
        *([slice(at, at + step) for at in range(0, n, step)] for n, step in zip(shape, steps, strict=False))
    )


def _by_blocks(node: Node, inputs: Arrays) -> np.ndarray:
    result, context = np.empty(node.output.shape, node.output.dtype.numpy), Context()
    for block in blocks(result.shape):
        parts = [
            each[tuple(part if n > 1 else slice(None) for part, n in zip(block, each.shape, strict=False))]
            for each in inputs
        ]
        (result[block],) = run_node(node, parts, context)
    return result


def _erf(values: np.ndarray) -> np.ndarray:
    """Linear interpolation in a table of math.erf, whose error is below float32's resolution at 1."""
    flat = values.ravel()
    result = np.empty_like(flat)
    for block in blocks(flat.shape, whole=0):
        position = np.minimum(np.abs(flat[block]), _ERF_LIMIT) * _ERF_STEPS
        below = np.floor(position)
        index = below.astype(np.intp)
        rise = _ERF_SLOPES.take(index, mode="clip") * (position - below)
        np.copysign(_ERF.take(index, mode="clip") + rise, flat[block], out=result[block])
    return result.reshape(values.shape)


_ERF_LIMIT, _ERF_STEPS = 4, 2048
_ERF_EXACT = ops.Erf.function(np.arange(_ERF_LIMIT * _ERF_STEPS + 2) / _ERF_STEPS)
_ERF, _ERF_SLOPES = _ERF_EXACT.astype(np.float32), np.diff(_ERF_EXACT).astype(np.float32)

_FLOAT_FUNCTIONS: dict[type, Callable[..., np.ndarray]] = {
    kind: kind.function
    for kind in (ops.Add, ops.Sub, ops.Abs, ops.Exp, ops.Log, ops.Tanh, ops.Sigmoid, ops.Divide, ops.Pow)
} | {ops.Mul: np.multiply, ops.Erf: _erf}


def accumulate(operator: Accumulating, inputs: Arrays, result: TensorType) -> np.ndarray:
    """As `operator.accumulate`, but a float sum may be taken in float32, and in any order."""
    quick = _SUMS.get(type(operator))
    total = quick(operator, inputs, result.shape) if quick else None
    return operator.accumulate(inputs, result) if total is None else total


def _sum(operator: Accumulating, inputs: Arrays, result: TensorType) -> np.ndarray:
    total = accumulate(operator, inputs, result)
    if isinstance(operator, ops.Weighted):
        total += inputs[2]
    if result.dtype.is_float:
        return total.astype(np.float32, copy=False)
    return Context().accumulated(total, result.dtype)


def _centred(values: np.ndarray, zero_point: int) -> np.ndarray:
    """As float32, which holds every 16-bit operand exactly."""
    return np.subtract(values, zero_point, dtype=np.float32) if zero_point else np.asarray(values, np.float32)


class _Product:
    """The matrix product of centred operands: in float32 for floats, and exactly, as int64, for integers."""

    def __init__(self, inputs: Arrays, zero_points: tuple[int, int]) -> None:
        self.dtype: type = np.float32 if inputs[0].dtype.kind == "f" else np.int64
        if self.dtype is np.int64:
            limits = zip(map(np.iinfo, (each.dtype for each in inputs)), zero_points, strict=False)
            self._largest = math.prod(max(zp - of.min, of.max - zp) for of, zp in limits)

    def __call__(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        if self.dtype is np.float32:
            return left @ right
        # A sum of integers is exact for as long as it cannot pass 2**24 in float32, or 2**53 in float64.
        exact: type = np.float32
        terms = _EXACT_FLOAT32 // self._largest
        if terms < _FEWEST_TERMS:
            exact, terms = np.float64, _EXACT_FLOAT64 // self._largest
        parts = (slice(at, at + terms) for at in range(0, left.shape[-1], terms))
        sums = (np.matmul(left[..., part], right[..., part, :], dtype=exact) for part in parts)
        return functools.reduce(np.add, (each.astype(np.int64) for each in sums))


def _convolve(operator: ops.Convolution, inputs: Arrays, shape: Shape) -> np.ndarray | None:
    """im2col, a band of output rows at a time."""
    window, product = operator.window(inputs[1].shape), _Product(inputs, _zero_points(operator))
    edges = [(0, 0), *zip(operator.pad[::2], operator.pad[1::2], strict=True), (0, 0)]
    padded = math.prod(n + sum(edge) for n, edge in zip(inputs[0].shape, edges, strict=True))
    if padded > 4 * inputs[0].size + _PATCH_ELEMENTS:  # The reference operator never builds the padding.
        return None
    data, weights = map(_centred, inputs, _zero_points(operator))
    data = np.pad(data, edges) if any(operator.pad) else data
    # The windows are [N, *positions, 1, 1, *taps, C], and the two single axes are dropped.
    windows = sliding_window_view(data, (1, *window.reach, data.shape[-1]))
    strided, dilated = ([slice(None, None, n) for n in each] for each in (operator.stride, operator.dilation))
    patches = windows[:, *strided, 0, 0, *dilated]
    matrix = weights.reshape(len(weights), -1).T
    total: np.ndarray = np.empty(shape, product.dtype)
    for block in blocks((*shape[:-1], len(matrix)), max(_PATCH_ELEMENTS, matrix.size)):
        total[block] = product(patches[block].reshape(-1, len(matrix)), matrix).reshape(total[block].shape)
    return total


def _convolve_depthwise(operator: ops.DepthwiseConv2d, inputs: Arrays, shape: Shape) -> np.ndarray | None:
    if inputs[0].dtype.kind != "f":
        return None
    data, weights = map(_centred, inputs, _zero_points(operator))
    data = data.repeat(weights.shape[3], axis=-1) if weights.shape[3] > 1 else data
    total = np.zeros(shape, np.float32)
    for tap in operator.window(weights.shape).taps(data.shape[1:-1]):
        total[tap.result] += data[tap.source] * weights[tap.position].ravel()
    return total


def _convolve_transposed(operator: ops.TransposeConv2d, inputs: Arrays, shape: Shape) -> np.ndarray:
    product = _Product(inputs, _zero_points(operator))
    data, weights = map(_centred, inputs, _zero_points(operator))
    total: np.ndarray = np.zeros(shape, product.dtype)
    rows, columns = (
        strided_overlaps(data.shape[axis], stride, np.arange(weights.shape[axis]) + before, shape[axis])
        for axis, stride, before in zip((1, 2), operator.stride, operator.out_pad[::2], strict=True)
    )
    for (row, from_rows, to_rows), (column, from_columns, to_columns) in itertools.product(rows, columns):
        part = data[:, from_rows, from_columns]
        sums = product(part.reshape(-1, part.shape[-1]), weights[:, row, column].T)
        total[:, to_rows, to_columns] += sums.reshape(*part.shape[:-1], -1)
    return total


def _zero_points(operator: ops.Weighted) -> tuple[int, int]:
    return operator.input_zp, operator.weight_zp


def _multiply_matrices(operator: ops.MatMul, inputs: Arrays, shape: Shape) -> np.ndarray:
    zero_points = operator.a_zp, operator.b_zp
    product = _Product(inputs, zero_points)
    total: np.ndarray = np.empty(shape, product.dtype)
    for block in blocks(
        (*shape[:2], max(shape[2], inputs[0].shape[2])), max(_PATCH_ELEMENTS, inputs[1][0].size)
    ):
        total[block] = product(*map(_centred, (inputs[0][block], inputs[1][block[0]]), zero_points))
    return total


def _reduce(operator: ops.ReduceSum, inputs: Arrays, shape: Shape) -> np.ndarray:
    (values,) = inputs
    return values.sum(operator.axis, np.float32 if values.dtype.kind == "f" else np.int64, keepdims=True)


_SUMS: dict[type, Callable[..., np.ndarray | None]] = {
    ops.Conv2d: _convolve,
    ops.Conv3d: _convolve,
    ops.DepthwiseConv2d: _convolve_depthwise,
    ops.TransposeConv2d: _convolve_transposed,
    ops.MatMul: _multiply_matrices,
    ops.ReduceSum: _reduce,
}
