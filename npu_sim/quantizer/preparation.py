"""Float rewrites before quantisation: widens fp16, decomposes operators and folds batch normalisation."""

import dataclasses
from collections import Counter
from collections.abc import Callable

import numpy as np

from npu_sim.ir import DType, Graph, Node, Operator, Primitive, Tensor, TensorType, ops
from npu_sim.ir.passes.copying import copy_graph
from npu_sim.ir.passes.dead_code import remove_dead_code
from npu_sim.ir.passes.rewriter import Rewriter
from npu_sim.ir.passes.simplify import simplify
from npu_sim.quantizer.source_layers import with_source_layers


def prepare(graph: Graph) -> Graph:
    """The result is deterministic, names included, so the error report can match tensors by name."""
    return with_source_layers(_folded(_rewritten(simplify(widened(graph)))))


def widened(graph: Graph) -> Graph:
    """With every fp16 tensor in fp32. Constants keep their values."""
    return copy_graph(graph, _widened_tensor, _widened_operator)


def _widened_tensor(tensor: Tensor) -> Tensor:
    if not tensor.dtype.is_float:
        return dataclasses.replace(tensor)
    data = None if tensor.data is None else tensor.data.astype(np.float32)
    origin = tensor.origin and dataclasses.replace(tensor.origin, dtype=DType.FP32)
    return Tensor(tensor.name, TensorType(tensor.shape, DType.FP32), data, origin=origin)


def _widened_operator(node: Node) -> Operator:
    match node.operator:
        case ops.Cast() if node.inputs[0].dtype.is_float and node.output.dtype.is_float:
            return ops.Identity()
        case ops.Cast() | ops.Dequantize() if node.output.dtype.is_float:
            return dataclasses.replace(node.operator, dtype=DType.FP32)
        case ops.MatMul():
            return dataclasses.replace(node.operator, widen_result=False)
        case (
            ops.CondIf(then_graph=first, else_graph=second)
            | ops.WhileLoop(cond_graph=first, body_graph=second)
        ):
            return type(node.operator)(widened(first), widened(second))
    return node.operator


def is_uniform(tensor: Tensor) -> bool:
    """Whether it is a constant whose elements are all equal."""
    return (
        tensor.data is not None and tensor.data.size > 0 and bool((tensor.data == tensor.data.flat[0]).all())
    )


class _Replacement:
    """Adds the nodes that replace one node, under that node's layer."""

    def __init__(self, rewriter: Rewriter, node: Node) -> None:
        self._rewriter, self._node = rewriter, node
        self._part = Tensor(f"{node.output.name}/part", node.output.type)

    def add(self, operator: Primitive, *inputs: Tensor) -> Tensor:
        return self._rewriter.add(operator, inputs, self._node.layer, self._part)

    def constant(self, data: np.ndarray) -> Tensor:
        return self._rewriter.constant(np.ascontiguousarray(data, np.float32), self._part)

    def producer_inputs(self, tensor: Tensor, kind: type[Operator]) -> tuple[Tensor, ...]:
        """The inputs of the node that makes `tensor`, if that is of this kind."""
        node = self._rewriter.producers.get(tensor)
        return node.inputs if node and isinstance(node.operator, kind) else ()


def _division(site: _Replacement, dividend: Tensor, divisor: Tensor) -> Tensor | None:
    if is_uniform(divisor):
        return None
    with np.errstate(divide="ignore"):
        inverse = (
            site.add(ops.Reciprocal(), divisor) if divisor.data is None else site.constant(1 / divisor.data)
        )
    return site.add(ops.Mul(), dividend, inverse)


def _power(site: _Replacement, base: Tensor, exponent: Tensor) -> Tensor | None:
    if exponent.data is not None and exponent.data.size == 1 and exponent.data.item() == 2:
        return site.add(ops.Mul(), base, base)
    if is_uniform(exponent) or is_uniform(base):
        return None
    with np.errstate(all="ignore"):
        logarithm = site.add(ops.Log(), base) if base.data is None else site.constant(np.log(base.data))
    return site.add(ops.Exp(), site.add(ops.Mul(), logarithm, exponent))


def _constant_matmul(site: _Replacement, left: Tensor, right: Tensor) -> Tensor | None:
    """A product with a constant matrix becomes a 1x1 convolution, whose weights get per-channel scales."""
    if right.data is None or right.shape[0] != 1:
        return None
    (_, rows, depth), columns = left.shape, right.shape[2]
    weights = site.constant(right.data[0].T.reshape(columns, 1, 1, depth))
    bias = site.constant(np.zeros(columns))
    sums = site.add(ops.Conv2d(), site.add(ops.Reshape((1, rows, 1, depth)), left), weights, bias)
    return site.add(ops.Reshape((1, rows, columns)), sums)


def _prelu(site: _Replacement, condition: Tensor, chosen: Tensor, otherwise: Tensor) -> Tensor | None:
    """Rewrite a PReLU's SELECT as two clamps, a product and a sum, since few NPUs have booleans."""
    compared = site.producer_inputs(condition, ops.GreaterEqual)
    factors = site.producer_inputs(otherwise, ops.Mul)
    if not (compared[:1] == factors[:1] == (chosen,)) or is_uniform(factors[1]):
        return None
    if compared[1].data is None or compared[1].data.any():
        return None
    below = site.add(ops.Mul(), site.add(ops.Clamp(-np.inf, 0), chosen), factors[1])
    return site.add(ops.Add(), site.add(ops.Clamp(0, np.inf), chosen), below)


_REWRITES: dict[type, Callable[..., Tensor | None]] = {
    ops.Divide: _division,
    ops.Pow: _power,
    ops.MatMul: _constant_matmul,
    ops.Select: _prelu,
}


def _rewritten(graph: Graph) -> Graph:
    rewriter = Rewriter(graph)
    for node in graph.nodes:
        rewrite = _REWRITES.get(type(node.operator))
        inputs = [rewriter[tensor] for tensor in node.inputs]
        if (
            rewrite
            and node.output.dtype.is_float
            and (result := rewrite(_Replacement(rewriter, node), *inputs))
        ):
            result.name, result.origin = node.output.name, node.output.origin
            rewriter.replace(node.output, result)
        else:
            rewriter.copy(node)
    return remove_dead_code(rewriter.finish())


def _folded(graph: Graph) -> Graph:
    """Fold per-channel gains and offsets, as of a batch normalisation, into the preceding convolution."""
    uses = Counter([*graph.results, *(tensor for node in graph.nodes for tensor in node.inputs)])
    nodes = {node.outputs: node for node in graph.nodes}
    for node in graph.nodes:
        varying = [tensor for tensor in node.inputs if not tensor.is_constant]
        if not isinstance(node.operator, ops.Mul | ops.Add | ops.Sub) or len(varying) != 1:
            continue
        path, source = [], varying[0]
        while uses[source] == 1 and (producer := nodes.get((source,))):
            path.append(producer)
            if not isinstance(producer.operator, ops.Reshape):
                break
            source = producer.inputs[0]
        if path and (absorbing := _absorbing(path[-1], node, varying[0])):
            nodes[absorbing.outputs] = absorbing
            # The tensors in between now hold other values than the file's tensors of those names.
            for between in path:
                between.output.origin = None
            nodes[node.outputs] = Node(
                ops.Reshape(node.output.shape), (varying[0],), node.outputs, node.layer
            )
    return dataclasses.replace(graph, nodes=list(nodes.values()))


def _absorbing(weighted: Node, node: Node, varying: Tensor) -> Node | None:
    """`weighted` with the MUL, ADD or SUB of `node` folded into its weights and bias, if possible."""
    if not isinstance(weighted.operator, ops.Weighted) or not varying.dtype.is_float:
        return None
    (data, weights, bias), channels = weighted.inputs, weighted.output.shape[-1]
    terms = next(tensor.data for tensor in node.inputs if tensor.data is not None)
    by_channel = terms.size == 1 or terms.size == terms.shape[-1] == varying.shape[-1] == channels
    if weights.data is None or bias.data is None or not by_channel or varying.shape != node.output.shape:
        return None
    gain, offset = np.ones(channels, np.float32), np.zeros(channels, np.float32)
    if isinstance(node.operator, ops.Mul):
        gain *= terms.ravel()
    elif isinstance(node.operator, ops.Sub) and node.inputs[0] is varying:
        offset -= terms.ravel()
    else:
        gain *= -1 if isinstance(node.operator, ops.Sub) else 1
        offset += terms.ravel()
    if not np.isfinite(terms).all():
        return None
    new_weights = weights.data * along_channels(weighted.operator, gain, weights)
    constants = (
        Tensor(f"{node.output.name}/{role}", TensorType(values.shape, DType.FP32), values)
        for role, values in (("folded weights", new_weights), ("folded bias", bias.data * gain + offset))
    )
    return dataclasses.replace(weighted, inputs=(data, *constants))


def along_channels(operator: ops.Weighted, values: np.ndarray, weights: Tensor) -> np.ndarray:
    """One value for each output channel, shaped to broadcast against the weights."""
    if isinstance(operator, ops.DepthwiseConv2d):
        return values.reshape(weights.shape[2:])
    return values.reshape(-1, *[1] * (weights.type.rank - 1))
