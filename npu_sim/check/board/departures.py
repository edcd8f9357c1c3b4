"""Names the layers of a model that Vela, CMSIS-NN or LiteRT is known to compute wrongly.

A board shows neither its command stream nor its kernels, so these are suspects, recognised from the model
alone. `npu_sim.ethosu.departures` confirms Vela's in a stream. CMSIS-NN's were seen in its plain C
kernels, built for a PC with tflite-micro 90b983c2b; only the LSTM's cause was traced.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from npu_sim.ethosu.configuration import Family
from npu_sim.ethosu.departures.causes import kernel_of
from npu_sim.ethosu.segment import EthosUSegment
from npu_sim.ir import DType, Graph, Layer, Node, Operator, Tensor, ops
from npu_sim.ir.graph import outside_inputs

Kind = TypeVar("Kind", bound=Operator)

_MOST_LAYERS = 3


@dataclass(frozen=True)
class _LoweredLayer:
    layer: Layer
    nodes: Sequence[Node]
    input: Tensor
    producers: Mapping[Tensor, Node]

    @property
    def result(self) -> Tensor:
        return self.nodes[-1].outputs[0]

    def is_a(self, kind: str, *dtypes: DType) -> bool:
        return self.layer.kind == kind and self.input.dtype in (dtypes or (DType.INT8, DType.INT16))

    def operators(self, kind: type[Kind]) -> list[Kind]:
        return [node.operator for node in self.nodes if isinstance(node.operator, kind)]

    def maker(self, tensor: Tensor, *skipped: type[Operator]) -> Node | None:
        """The node that computes `tensor`, looking through reshapes and the `skipped` operators."""
        node = self.producers.get(tensor)
        while node and isinstance(node.operator, (ops.Reshape, ops.Identity, *skipped)):
            node = self.producers.get(node.inputs[0])
        return node


def _is_grouped(layer: _LoweredLayer) -> bool:
    """A group is lowered to a convolution of its own, or if it has one input channel, to a depthwise one."""
    is_split = len(layer.operators(ops.Conv2d)) > 1 or bool(layer.operators(ops.DepthwiseConv2d))
    return layer.is_a("CONV_2D") and is_split


def _is_int16_with_int32_bias(layer: _LoweredLayer) -> bool:
    """Only then are an int16 layer's multipliers 31 bits long; with an int64 bias they have 15."""
    is_weighted = layer.layer.kind in ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED")
    is_long = any(rescale.scale32 for rescale in layer.operators(ops.Rescale))
    return layer.input.dtype is DType.INT16 and is_weighted and is_long


def _transposed_convolution_of_a_slice(layer: _LoweredLayer) -> bool:
    maker = layer.maker(layer.input)
    return bool(layer.operators(ops.TransposeConv2d) and maker and isinstance(maker.operator, ops.Slice))


def _table_of_a_pointwise_convolution(layer: _LoweredLayer) -> bool:
    tables = (node for node in layer.nodes if isinstance(node.operator, ops.Table))
    makers = (layer.maker(node.inputs[0], ops.Rescale, ops.Clamp) for node in tables)
    return any(
        node and isinstance(node.operator, ops.Conv2d) and kernel_of(node) == (1, 1) for node in makers
    )


def _lacks_half_pixel_centres(layer: _LoweredLayer) -> bool:
    """Whether a nearest-neighbour resize picks other rows or columns than it would with them."""
    for resize in layer.operators(ops.Resize) if layer.is_a("RESIZE_NEAREST_NEIGHBOR") else ():
        for axis in (0, 1):
            old, new = layer.input.shape[axis + 1], layer.result.shape[axis + 1]
            unit, step = resize.scale[2 * axis : 2 * axis + 2]
            for at in range(new):
                nearest = (2 * (at * step + resize.offset[axis]) + unit) // (2 * unit)
                if min(max(nearest, 0), old - 1) != (2 * at + 1) * old // (2 * new):
                    return True
    return False


_Signs = Mapping[str, Callable[[_LoweredLayer], bool]]
_VELA: _Signs = {
    "copies the input of a MIRROR_PAD of the last axis unshifted": lambda layer: (
        layer.is_a("MIRROR_PAD") and layer.input.shape[-1] != layer.result.shape[-1]
    ),
    "misplaces the padding of a grouped convolution with a batch above 1": lambda layer: (
        _is_grouped(layer) and layer.result.shape[0] > 1
    ),
    "misplaces the padding of a TRANSPOSE_CONV that reads a slice": _transposed_convolution_of_a_slice,
    "is far off for small inputs of an int16 RSQRT": lambda layer: layer.is_a("RSQRT", DType.INT16),
    "5.1.0 miscompiles some 1x1 convolutions that a table follows": _table_of_a_pointwise_convolution,
}
_VELA_ON_U85: _Signs = {
    "truncates the multipliers of int16 with an int32 bias, on a U85": _is_int16_with_int32_bias,
    "ignores the zero points and scales of an int8 DIV, on a U85": lambda layer: layer.is_a(
        "DIV", DType.INT8
    ),
    "forces half-pixel centres on a nearest-neighbour resize, on a U85": _lacks_half_pixel_centres,
}
_CMSIS_NN: _Signs = {
    "clears an LSTM's state at every inference": lambda layer: layer.is_a("UNIDIRECTIONAL_SEQUENCE_LSTM"),
    "is far off for many shapes of TRANSPOSE_CONV": lambda layer: layer.is_a("TRANSPOSE_CONV"),
    "is far off for a grouped int16 CONV_2D": lambda layer: (
        _is_grouped(layer) and layer.input.dtype is DType.INT16
    ),
    "is far off for an int16 FULLY_CONNECTED with an int32 bias": lambda layer: (
        layer.is_a("FULLY_CONNECTED") and _is_int16_with_int32_bias(layer)
    ),
    "is far off for an int8 TRANSPOSE of rank 5": lambda layer: (
        layer.is_a("TRANSPOSE", DType.INT8) and len(layer.input.shape) == 5
    ),
    "is far off for an int16 SOFTMAX of depth 1": lambda layer: (
        layer.is_a("SOFTMAX", DType.INT16) and layer.input.shape[-1:] == (1,)
    ),
    "is far off for some shapes of SVDF": lambda layer: layer.is_a("SVDF"),
}
_LITERT: _Signs = {
    "has another integer LSTM than tflite-micro": lambda layer: layer.is_a("UNIDIRECTIONAL_SEQUENCE_LSTM"),
    "takes an SVDF's int8 state for int16": lambda layer: layer.is_a("SVDF"),
}


def vela_suspects(graph: Graph, configuration: str | None) -> list[str]:
    """A sentence for each departure that the graph invites. `configuration` is the NPU's, if it is known."""
    may_be_u85 = not configuration or Family.U85 in configuration
    return _suspects("Vela", {**_VELA, **(_VELA_ON_U85 if may_be_u85 else {})}, graph)


def cmsis_nn_suspects(graph: Graph) -> list[str]:
    """Likewise for the layers outside command streams, which Cortex-M firmware gives to CMSIS-NN."""
    return _suspects("CMSIS-NN", _CMSIS_NN, graph)


def litert_suspects(graph: Graph) -> list[str]:
    """Likewise for a Linux board. Only the forms that are off by more than rounding are named."""
    return _suspects("LiteRT", _LITERT, graph)


def _suspects(tool: str, signs: _Signs, graph: Graph) -> list[str]:
    layers = list(_lowered_layers(graph))
    sentences = []
    for departure, is_invited in signs.items():
        if found := [str(each.layer) for each in layers if is_invited(each)]:
            more = f" and {len(found) - _MOST_LAYERS} more" * (len(found) > _MOST_LAYERS)
            named = ", ".join(found[:_MOST_LAYERS])
            sentences.append(
                f"Known departure: {tool} {departure}. If the board uses it, suspect {named}{more}."
            )
    return sentences


def _lowered_layers(graph: Graph) -> Iterator[_LoweredLayer]:
    """Those of branches and loops too, but none that a command stream stands for."""
    grouped: dict[Layer, list[Node]] = {}
    for node in graph.nodes:
        if not isinstance(node.operator, EthosUSegment):
            grouped.setdefault(node.layer, []).append(node)
        for body in node.bodies:
            yield from _lowered_layers(body)
    producers = graph.producers()
    for layer, nodes in grouped.items():
        if variables := [each for each in outside_inputs(nodes) if not each.is_constant]:
            yield _LoweredLayer(layer, nodes, variables[0], producers)
