"""A call of the TOSA delegate, whose data is a TOSA file. Its operators become layers of the method."""

import itertools
from collections.abc import Sequence
from pathlib import Path

from npu_sim.formats.executorch.ethos_u import CHANNELS_LAST
from npu_sim.formats.executorch.program import Delegate, TensorValue
from npu_sim.formats.kit.expression import Expr
from npu_sim.formats.options import LoadOptions
from npu_sim.formats.tosa.document import open_document
from npu_sim.formats.tosa.reader import read_document
from npu_sim.ir import GraphBuilder, Origin, Tensor, require

BACKEND = "TOSABackend"


class TosaDelegateCall:
    """`tensors` are the call's arguments: its inputs, then its outputs."""

    def __init__(self, delegate: Delegate, name: str, tensors: Sequence[TensorValue]) -> None:
        document = open_document(Path(name), content=delegate.content)
        self._name, self._graph = name, read_document(document, LoadOptions())
        self.input_count, interface = len(self._graph.inputs), [*self._graph.inputs, *self._graph.outputs]
        require(
            len(tensors) == len(interface),
            f"the call has {len(tensors)} tensors, but the delegate has {self.input_count} inputs "
            f"and {len(self._graph.outputs)} outputs",
        )
        pairs = zip(tensors, interface, strict=True)
        self._stored = [_as_stored(*pair, document.is_legacy) for pair in pairs]

    def lower(self, builder: GraphBuilder, inputs: Sequence[Expr]) -> list[Expr]:
        graph, copies = self._graph, dict[Tensor, Tensor]()
        with builder.layer(f"{self._name}/inputs", BACKEND):
            for own, given, tensor in zip(graph.inputs, inputs, self._stored, strict=False):
                copies[own] = given.transpose(*tensor.dim_order).reshape(*own.shape).cast(own.dtype).tensor
        for own in graph.tensors():
            if own.data is not None:
                copies[own] = builder.constant(own.data, own.dtype, own.name)
        for state in graph.states:
            copies[state.tensor] = builder.state(state.tensor.name, state.initial, state.tensor.dtype)
        for layer, nodes in itertools.groupby(graph.nodes, lambda node: node.layer):
            with builder.layer(layer.name, layer.kind):
                for node in nodes:
                    operands, names = [copies[each] for each in node.inputs], [t.name for t in node.outputs]
                    made = builder.add_node(node.operator, operands, names)
                    for own, copy in zip(node.outputs, made, strict=True):
                        copy.origin = own.origin and Origin(copy.name, copy.shape, copy.dtype)
                        copies[own] = copy
        for state in graph.states:
            builder.update_state(copies[state.tensor], copies[state.update])
        with builder.layer(f"{self._name}/outputs", BACKEND):
            return [
                Expr(builder, copies[own])
                .cast(tensor.type.dtype)
                .reshape(*tensor.stored_shape)
                .transpose(*tensor.logical_order)
                for own, tensor in zip(graph.outputs, self._stored[self.input_count :], strict=True)
            ]


def _as_stored(tensor: TensorValue, own: Tensor, is_legacy: bool) -> TensorValue:
    """The tensor in the delegate's order of axes. Up to ExecuTorch 0.7 that was NHWC for every image."""
    require(
        (tensor.type.size, tensor.type.dtype.is_float) == (own.type.size, own.dtype.is_float),
        f"the program has {tensor.type}, but the delegate {own.type}",
    )
    if tensor.type.rank != len(CHANNELS_LAST) or (own.shape == tensor.stored_shape and not is_legacy):
        return tensor
    transposed = TensorValue(tensor.type, CHANNELS_LAST)
    return transposed if own.shape == transposed.stored_shape else tensor
