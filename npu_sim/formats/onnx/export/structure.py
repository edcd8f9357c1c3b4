"""Data movement, reductions and control flow."""

from typing import Any

import numpy as np
from onnx import helper

from npu_sim.formats.onnx.export.elementwise import without_nan
from npu_sim.formats.onnx.export.emitter import OnnxEmitter, element_type, exports, operator_of, value_info
from npu_sim.ir import DType, Node, Operator, ops

_REDUCTIONS: dict[type[Operator], tuple[str, float]] = {
    ops.ReduceAll: ("ReduceMin", 1),
    ops.ReduceAny: ("ReduceMax", 0),
    ops.ReduceMax: ("ReduceMax", -np.inf),
    ops.ReduceMin: ("ReduceMin", np.inf),
    ops.ReduceProduct: ("ReduceProd", 1),
    ops.ReduceSum: ("ReduceSum", 0),
}


@exports(ops.Identity)
def _identity(out: OnnxEmitter, node: Node, x: str) -> str:
    return out.op("Identity", x)


@exports(ops.Reshape)
def _reshape(out: OnnxEmitter, node: Node, x: str) -> str:
    return out.reshape(x, node.output.shape)


@exports(ops.Transpose)
def _transpose(out: OnnxEmitter, node: Node, x: str) -> str:
    return out.transpose(x, operator_of(node, ops.Transpose).perms)


@exports(ops.Concat)
def _concat(out: OnnxEmitter, node: Node, *inputs: str) -> str:
    return out.op("Concat", *inputs, axis=operator_of(node, ops.Concat).axis)


@exports(ops.Slice)
def _slice(out: OnnxEmitter, node: Node, x: str) -> str:
    start = operator_of(node, ops.Slice).start
    return out.op("Slice", x, out.constant(start), out.constant(np.add(start, node.output.shape)))


@exports(ops.Reverse)
def _reverse(out: OnnxEmitter, node: Node, x: str) -> str:
    axis = operator_of(node, ops.Reverse).axis
    start, end, step = -1, -node.output.shape[axis] - 1, -1
    return out.op("Slice", x, *(out.constant([value]) for value in (start, end, axis, step)))


@exports(ops.Tile)
def _tile(out: OnnxEmitter, node: Node, x: str) -> str:
    return out.op("Tile", out.widen(x), out.constant(operator_of(node, ops.Tile).multiples))


@exports(ops.Pad)
def _pad(out: OnnxEmitter, node: Node, x: str) -> str:
    pad, x = operator_of(node, ops.Pad), out.widen(x)
    return out.op("Pad", x, out.constant([*pad.padding[::2], *pad.padding[1::2]]), out.like(x, pad.value))


def _row_indices(out: OnnxEmitter, node: Node, indices: str) -> str:
    """[N, W] indices, repeated for each channel."""
    shape = (*node.inputs[1].shape, node.output.shape[2])
    return out.op("Expand", out.reshape(indices, (*shape[:2], 1)), out.constant(shape))


@exports(ops.Gather)
def _gather(out: OnnxEmitter, node: Node, values: str, indices: str) -> str:
    return out.op("GatherElements", values, _row_indices(out, node, indices), axis=1)


@exports(ops.Scatter)
def _scatter(out: OnnxEmitter, node: Node, values: str, indices: str, updates: str) -> str:
    return out.op("ScatterElements", values, _row_indices(out, node, indices), updates, axis=1)


@exports(*_REDUCTIONS)
def _reduction(out: OnnxEmitter, node: Node, x: str) -> str:
    assert isinstance(node.operator, ops.Reduction)
    kind, neutral = _REDUCTIONS[type(node.operator)]
    x = out.cast(x, DType.INT32) if node.output.dtype is DType.BOOL else without_nan(out, node, x, neutral)
    return out.op(kind, x, out.constant([node.operator.axis]))


@exports(ops.ArgMax)
def _argmax(out: OnnxEmitter, node: Node, x: str) -> str:
    x = without_nan(out, node, x, -np.inf) if node.inputs[0].dtype.is_float else out.cast(x, DType.INT32)
    return out.op("ArgMax", x, dtype=DType.INT64, axis=operator_of(node, ops.ArgMax).axis, keepdims=0)


def _with_results(out: OnnxEmitter, node: Node, kind: str, inputs: list[str], **bodies: Any) -> list[str]:
    results = [out.fresh(tensor.dtype, kind) for tensor in node.outputs]
    out.nodes.append(helper.make_node(kind, inputs, results, **bodies))
    return results


@exports(ops.CondIf)
def _if(out: OnnxEmitter, node: Node, condition: str, *inputs: str) -> list[str]:
    branches = operator_of(node, ops.CondIf)
    then_branch = out.subgraph([], lambda: out.graph(branches.then_graph, inputs))
    else_branch = out.subgraph([], lambda: out.graph(branches.else_graph, inputs))
    return _with_results(out, node, "If", [condition], then_branch=then_branch, else_branch=else_branch)


@exports(ops.WhileLoop)
def _loop(out: OnnxEmitter, node: Node, *inputs: str) -> list[str]:
    """ONNX's loop takes the first condition as an input, and each later one from the end of its body."""
    loop = operator_of(node, ops.WhileLoop)
    carried = [out.fresh(tensor.dtype, "carried") for tensor in node.inputs]
    counters = [
        helper.make_tensor_value_info(out.fresh(dtype, "loop"), element_type(dtype), [])
        for dtype in (DType.INT64, DType.BOOL)
    ]

    def goes_on(values: list[str]) -> str:
        return out.reshape(out.graph(loop.cond_graph, values)[0], ())

    def iteration() -> list[str]:
        results = out.graph(loop.body_graph, carried)
        return [goes_on(results), *results]

    body = out.subgraph([*counters, *map(value_info, carried, node.inputs)], iteration)
    return _with_results(out, node, "Loop", ["", goes_on(list(inputs)), *inputs], body=body)
