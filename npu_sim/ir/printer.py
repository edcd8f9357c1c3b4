"""A graph as text, one node a line."""

import dataclasses
import textwrap
from collections.abc import Iterable

from npu_sim.ir.graph import Graph
from npu_sim.ir.operator import Operator
from npu_sim.ir.tensor import Tensor

_LONGEST_LIST = 8


def format_graph(graph: Graph) -> str:
    lines = [f"state {_declared([state.tensor])} <- {_used([state.update])}" for state in graph.states]
    layer = None
    for node in graph.nodes:
        if node.layer != layer:
            layer = node.layer
            lines.append(f"# {layer}")
        lines.append(f"{_declared(node.outputs)} = {format_operator(node.operator)}({_used(node.inputs)})")
        lines += [textwrap.indent(format_graph(body), "  ") for body in node.bodies]
    lines.append(f"return {_used(graph.outputs)}")
    body = textwrap.indent("\n".join(lines), "  ")
    return f"graph {graph.name}({_declared(graph.inputs)}) {{\n{body}\n}}"


def format_operator(operator: Operator) -> str:
    """Its name, and the attributes that differ from their defaults."""
    attributes = [
        f"{field.name}={_attribute(getattr(operator, field.name))}"
        for field in dataclasses.fields(operator)
        if field.repr and getattr(operator, field.name) != field.default
    ]
    return operator.name + (f"<{', '.join(attributes)}>" if attributes else "")


def _attribute(value: object) -> str:
    if isinstance(value, Graph):
        return value.name
    if not isinstance(value, tuple):
        return str(value)
    if len(value) > _LONGEST_LIST:
        return f"[{value[0]}, {value[1]}, ... {len(value)} values]"
    return f"[{', '.join(map(_attribute, value))}]"


def _declared(tensors: Iterable[Tensor]) -> str:
    def meaning(tensor: Tensor) -> str:
        known = tensor.quantization
        return f" {{scale={known.scale:.6g}, zero_point={known.zero_point}}}" if known else ""

    return ", ".join(f"{tensor!r}{meaning(tensor)}" for tensor in tensors)


def _used(tensors: Iterable[Tensor]) -> str:
    return ", ".join(
        f"const {tensor.type}" if tensor.is_constant else f"%{tensor.name}" for tensor in tensors
    )
