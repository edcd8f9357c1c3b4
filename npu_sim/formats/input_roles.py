"""What a graph does with an input, so that seeded values can suit it: indices and attention masks."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from npu_sim.ir import Context, DType, Graph, Node, Tensor, TensorType, ops
from npu_sim.machine.program import IndexedDma, Program, Wait
from npu_sim.machine.segment import Segment

BLOCKING = -1e4
"""A score with this much added, or more, gets no attention."""
_CARRYING = (ops.Movement, ops.Cast, ops.Select)


class MaskValues(NamedTuple):
    kept: float
    blocked: float


def rows_indexed(graph: Graph) -> dict[Tensor, int]:
    """For each tensor that reaches a gather's indices, how many values from 0 are in every such table."""
    rows: dict[Tensor, int] = {}
    for node in reversed(graph.nodes):
        bounds = []
        if isinstance(node.operator, ops.Gather | ops.Scatter):
            bounds = [(node.inputs[1], node.inputs[0].shape[1])]
            bounds += [(node.inputs[0], rows.get(node.output, 0))]
        elif isinstance(node.operator, Segment):
            bounds = list(_indexed_by_dma(node.operator.program, node.inputs))
        elif isinstance(node.operator, _CARRYING) and node.output in rows:
            sources = node.inputs[1:] if isinstance(node.operator, ops.Select) else node.inputs
            bounds = [(tensor, rows[node.output]) for tensor in sources]
        elif isinstance(node.operator, ops.Add) and node.output in rows:
            # Adding the table's length serves negative indices alone. It leaves no room, and sets no bound.
            offsets = [int(t.data.max(initial=0)) for t in node.inputs if t.data is not None]
            bounds = [(tensor, rows[node.output] - offset) for offset in offsets for tensor in node.inputs]
        for tensor, count in bounds:
            if count > 0 and tensor.dtype.is_integer:
                rows[tensor] = min(count, rows.get(tensor, tensor.dtype.range[1] + 1))
    return rows


def _indexed_by_dma(program: Program, inputs: Sequence[Tensor]) -> Iterator[tuple[Tensor, int]]:
    """The inputs of a compiled segment that a DMA takes as its indices, each with its table's rows."""
    given = {(view.region, view.base): tensor for view, tensor in zip(program.inputs, inputs, strict=True)}
    for command in program.commands:
        if isinstance(command, IndexedDma):
            table = command.destination if command.scatters else command.source
            if tensor := given.get((command.indices.region, command.indices.base)):
                yield tensor, table.shape[1]
        for view in () if isinstance(command, Wait) else command.writes:
            given.pop((view.region, view.base), None)


def mask_values(graph: Graph, tensor: Tensor) -> MaskValues | None:
    """The two values of an attention mask, as the input holds them. None if it is not one.

    It is one if 0 or 1, but not both, turns into a blocking score. Quantising may have hidden that constant,
    so in a graph with a softmax the word "mask" in its name is enough.
    """
    known = tensor.quantization
    zero, one = (
        (known.zero_point, known.zero_point + round(1 / known.scale)) if known and known.scale else (0, 1)
    )
    fits = tensor.dtype.is_float or tensor.dtype.range[0] <= one <= tensor.dtype.range[1]
    blocks, is_added = _probe(graph, tensor, np.array([zero, one if fits else zero]))
    if blocks is not None:
        return MaskValues(one, zero) if blocks[0] else MaskValues(zero, one)
    has_softmax = any(isinstance(node.operator, ops.ReduceMax | ops.Exp) for node in graph.nodes)
    if "mask" not in tensor.name.lower() or not has_softmax:
        return None
    if tensor.dtype.is_float and is_added:
        return MaskValues(0, BLOCKING)
    return MaskValues(one, zero) if fits and one != zero else MaskValues(zero, tensor.dtype.range[0])


def _probe(graph: Graph, source: Tensor, pair: np.ndarray) -> tuple[np.ndarray | None, bool]:
    """Follow two values through what depends on `source` alone.

    Gives which of the two blocks, if just one does, and whether they are added unchanged to another tensor.
    """
    values, is_added = {source: pair.astype(source.dtype.numpy)}, False
    for node in graph.nodes:
        if not (given := [values[tensor] for tensor in node.inputs if tensor in values]):
            continue
        blocks: np.ndarray | None = None
        if isinstance(node.operator, ops.Select) and node.inputs[0] in values:
            blocks = np.where(given[0], _is_blocking(node.inputs[1]), _is_blocking(node.inputs[2]))
        if all(tensor.is_constant or tensor in values for tensor in node.inputs):
            if (result := _pointwise(node, values)) is not None:
                values[node.output] = result
        elif isinstance(node.operator, ops.Add) and node.output.dtype.is_float:
            blocks, is_added = given[0] <= BLOCKING, is_added or np.array_equal(given[0], pair)
        if blocks is not None and blocks.sum() == 1:
            return blocks, is_added
    return None, is_added


def _is_blocking(tensor: Tensor) -> bool:
    if tensor.data is None or not tensor.data.size or tensor.dtype is DType.BOOL:
        return False
    return bool(tensor.data.max() <= (BLOCKING if tensor.dtype.is_float else tensor.dtype.range[0]))


def _pointwise(node: Node, values: dict[Tensor, np.ndarray]) -> np.ndarray | None:
    """A constant operand counts as its first element. Operators that may refuse a value are not followed."""
    operator = node.operator
    if isinstance(operator, ops.Reshape | ops.Identity | ops.Transpose | ops.Slice | ops.Tile):
        return values.get(node.inputs[0])
    kinds = (ops.Cast, ops.Add, ops.Sub, ops.Mul, ops.Negate, ops.Log, ops.Select, ops.LogicalNot)
    if not isinstance(operator, (*kinds, ops.Equal, ops.Greater, ops.GreaterEqual)):
        return None
    if not all(tensor.type.size for tensor in node.inputs):
        return None
    inputs = [values[t] if t.data is None else np.asarray(t.data.flat[0]) for t in node.inputs]
    with np.errstate(all="ignore"):
        return operator.compute(Context(), inputs, TensorType((2,), node.output.dtype))
