"""Follows int4, uint4 and bfloat16 tensors, which are held in a wider type, through a model.

Widening keeps their values, so they may be moved, dequantised and cast to another type. A node that would
have to round or saturate to such a type is refused, except for QuantizeLinear, which is told its range.
"""

from collections.abc import Mapping
from typing import Any

from onnx import TensorProto

from npu_sim.formats.kit.registry import refuse
from npu_sim.formats.onnx.file import type_name
from npu_sim.formats.onnx.nodes import SourceNode

CODE_RANGES: dict[int, tuple[int, int]] = {TensorProto.INT4: (-8, 7), TensorProto.UINT4: (0, 15)}

_MOVES = (
    *("Concat", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity", "Reshape"),
    *("Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze", "Where"),
)
_HARMLESS_INPUTS = {"Cast": (0,), "CastLike": (0,), "DequantizeLinear": (0, 2), "Shape": (0,), "Size": (0,)}


def result_type(node: SourceNode, narrow: Mapping[str, int]) -> int | None:
    """The narrow type of a node's results, if they have one. `narrow` gives those of earlier tensors."""
    types = {position: narrow[name] for position, name in enumerate(node.inputs) if name in narrow}
    if node.kind in _MOVES:
        return next(iter(types.values()), None)
    made = None
    if node.kind == "QuantizeLinear":
        made = types.pop(2, node.attributes.get("output_dtype"))
        if made == TensorProto.BFLOAT16:
            refuse("cannot quantise to bfloat16")
    for position in types.keys() - set(_HARMLESS_INPUTS.get(node.kind, ())):
        refuse(f"input {position} has the element type {type_name(types[position])}, which is not supported")
    return made if made in CODE_RANGES else None


def attributes_for(node: SourceNode, made: int | None) -> dict[str, Any]:
    """A zero point's own type is lost by widening, so QuantizeLinear gets it as `output_dtype`."""
    return (
        node.attributes | {"output_dtype": made}
        if made and node.kind == "QuantizeLinear"
        else node.attributes
    )
