"""Gives a compiled graph the inputs and outputs of the model that it was made from."""

import dataclasses
from collections.abc import Sequence

from npu_sim.errors import InputError
from npu_sim.ethosu.segment import EthosUSegment
from npu_sim.ir import Graph, Layer, Node, Tensor, TensorType, ops
from npu_sim.ir.passes.copying import copy_graph


def with_interface(graph: Graph, source: Graph) -> Graph:
    """A compiled graph with its source's inputs and outputs, which Vela may reorder, rename and reshape."""
    graph = dataclasses.replace(copy_graph(graph), signatures={})
    inputs = paired(graph.inputs, source.inputs, "input")
    outputs = paired(graph.outputs, source.outputs, "output")
    wanted = {tensor.name for tensor in (*source.inputs, *source.outputs)}
    for tensor in graph.tensors():
        if tensor.name in wanted:
            tensor.name += "/compiled"
    nodes = list(graph.nodes)

    def adapted(tensor: Tensor, model: Tensor, is_input: bool) -> Tensor:
        if tensor.dtype is not model.dtype:
            _reinterpret(nodes, tensor, TensorType(tensor.shape, model.dtype))
        if tensor.type == model.type and (is_input or tensor.name not in wanted):
            tensor.name, tensor.quantization, tensor.origin = model.name, model.quantization, model.origin
            return tensor
        outer = dataclasses.replace(model, data=None)
        first, last = (outer, tensor) if is_input else (tensor, outer)
        position = 0 if is_input else len(nodes)
        nodes[position:position] = _conversion(first, last, Layer(0, model.name, "RESHAPE"))
        return outer

    inputs = [adapted(ours, theirs, True) for ours, theirs in zip(inputs, source.inputs, strict=True)]
    outputs = [adapted(ours, theirs, False) for ours, theirs in zip(outputs, source.outputs, strict=True)]
    return dataclasses.replace(graph, name=source.name, inputs=inputs, outputs=outputs, nodes=nodes)


def _reinterpret(nodes: list[Node], tensor: Tensor, type_: TensorType) -> None:
    """Give another element type to a tensor that only segments touch.

    Vela's file holds TOSA's unsigned types as signed ones, and int48 as int64. The low bytes are the
    same, so a board converts nothing.
    """
    users = {at: node for at, node in enumerate(nodes) if tensor in node.inputs + node.outputs}
    segments = {at: node.operator for at, node in users.items() if isinstance(node.operator, EthosUSegment)}
    if len(segments) < len(users):
        return
    tensor.type = type_
    for at, segment in segments.items():
        node, compiled = users[at], segment.compiled
        inputs, outputs = (
            tuple(
                port._replace(read_as=each.dtype) if each is tensor else port
                for port, each in zip(ports, tensors, strict=True)
            )
            for ports, tensors in ((compiled.inputs, node.inputs), (compiled.outputs, node.outputs))
        )
        retyped = segment.of(dataclasses.replace(compiled, inputs=inputs, outputs=outputs))
        nodes[at] = dataclasses.replace(node, operator=retyped)


def _conversion(first: Tensor, last: Tensor, layer: Layer) -> list[Node]:
    if first.dtype is last.dtype:
        return [Node(ops.Reshape(last.shape), (first,), (last,), layer)]
    between = Tensor(f"{last.name}/reshaped", TensorType(last.shape, first.dtype))
    return [*_conversion(first, between, layer), Node(ops.Cast(last.dtype), (between,), (last,), layer)]


def paired(compiled: Sequence[Tensor], source: Sequence[Tensor], role: str) -> list[Tensor]:
    """For each of the source's inputs or outputs, the compiled model's: by name, or else by position."""
    by_name = {tensor.name: tensor for tensor in compiled}
    if len(compiled) != len(source):
        raise InputError(f"the compiled model has {len(compiled)} {role}s, but its source has {len(source)}")
    named = all(tensor.name in by_name for tensor in source)
    found = [by_name[tensor.name] for tensor in source] if named else list(compiled)
    for ours, theirs in zip(found, source, strict=True):
        if (ours.type.size, ours.dtype.numpy.itemsize) != (theirs.type.size, theirs.dtype.numpy.itemsize):
            raise InputError(
                f"{role} '{ours.name}' of the compiled model is {ours.type}, "
                f"but '{theirs.name}' of its source is {theirs.type}"
            )
    return found
