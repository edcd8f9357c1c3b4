"""A model's inputs, with every free dimension bound."""

import re
from collections.abc import Mapping
from contextlib import suppress

import numpy as np
import onnx
from onnx import numpy_helper

from npu_sim.errors import InputError, ModelError, UnsupportedError
from npu_sim.formats.fixed_inputs import fixed_value, require_inputs
from npu_sim.formats.onnx.file import numpy_type
from npu_sim.formats.onnx.nodes import text
from npu_sim.formats.open_shapes import OPEN, OpenShapeError, open_only
from npu_sim.ir import DType, GraphBuilder, Shape, Tensor, TensorType

_Declared = list[int | str]
"""For each axis, its extent or, if that is free, its name, which may be empty."""

# A first axis with one of these names is a time or spatial axis, not a batch.
_NOT_A_BATCH = re.compile(r"^(?!.*batch).*(seq|time|len|frame|token|step|height|width)|^t$", re.IGNORECASE)


def fix_inputs(graph: onnx.GraphProto, fixed: Mapping[str, np.ndarray]) -> None:
    """Turn these inputs into initialisers. That replaces an initialiser which an input had as its default."""
    inputs = {text(value.name): value for value in graph.input}
    require_inputs(fixed, inputs)
    for name, value in fixed.items():
        axes = _declared(name, inputs[name])
        shape = None if axes is None else tuple(OPEN if isinstance(axis, str) else axis for axis in axes)
        stored = numpy_helper.from_array(
            fixed_value(name, value, _element_type(name, inputs[name]), shape), name
        )
        for default in [each for each in graph.initializer if each.name == name]:
            graph.initializer.remove(default)
        graph.initializer.append(stored)
        graph.input.remove(inputs[name])


def declare_inputs(
    builder: GraphBuilder, graph: onnx.GraphProto, given: Mapping[str, Shape]
) -> tuple[list[Tensor], dict[str, Shape]]:
    """The inputs and, if one of them has a placeholder, their signatures.

    The shape given for one input binds its named dimensions for all. A free first axis defaults to 1, which
    is only a placeholder unless that axis is a batch.
    """
    stored = {tensor.name for tensor in graph.initializer}
    inputs = {text(value.name): value for value in graph.input if value.name not in stored}
    for name in given.keys() - inputs.keys():
        raise InputError(f"the model has no input '{name}'; its inputs are {list(inputs)}")
    declared = {name: _declared(name, value) for name, value in inputs.items()}
    bound: dict[str, int] = {}
    for name, chosen in given.items():
        _bind(name, declared[name], chosen, bound)
    firsts = {axes[0] for axes in declared.values() if axes and isinstance(axes[0], str)}
    bound = dict.fromkeys(_batches(declared), 1) | bound
    signatures = {name: given.get(name) or _signature(axes, bound) for name, axes in declared.items()}
    tensors = []
    for name, axes in declared.items():
        shape = given.get(name) or _signature(axes, dict.fromkeys(firsts, 1) | bound)
        if shape is None or OPEN in shape:
            stated = "states no shape" if axes is None else f"has the free shape {_listed(axes)}"
            advice = f"give one with shapes={{'{name}': (...)}} or --shape {name}=..."
            raise OpenShapeError(f"input '{name}' {stated}; {advice}", signatures)
        tensors.append(builder.input(name, shape, _element_type(name, inputs[name])))
    return tensors, {name: shape or () for name, shape in signatures.items()} if open_only(signatures) else {}


def stated_types(graph: onnx.GraphProto) -> dict[str, TensorType]:
    """The results for which the file states a supported element type and every extent."""
    types = {}
    for value in (*graph.value_info, *graph.output):
        with suppress(ModelError):
            axes = _declared(name := text(value.name), value)
            if axes is not None and all(isinstance(axis, int) for axis in axes):
                types[name] = TensorType(tuple(map(int, axes)), _element_type(name, value))
    return types


def _batches(declared: Mapping[str, _Declared | None]) -> set[str]:
    """The names of the dynamic first axes that are batch axes. A vector, such as a waveform, has no batch."""
    return {
        axes[0]
        for axes in declared.values()
        if axes and isinstance(axes[0], str) and not _NOT_A_BATCH.search(axes[0])
        if len(axes) > 1 or "batch" in axes[0].lower()
    }


def _declared(name: str, value: onnx.ValueInfoProto) -> _Declared | None:
    if not value.type.HasField("tensor_type"):
        raise UnsupportedError(f"input '{name}' is not a tensor")
    if not value.type.tensor_type.HasField("shape"):
        return None
    return [
        axis.dim_value if axis.dim_value > 0 else text(axis.dim_param)
        for axis in value.type.tensor_type.shape.dim
    ]


def _bind(name: str, declared: _Declared | None, shape: Shape, bound: dict[str, int]) -> None:
    if min(shape, default=1) < 1:
        raise InputError(f"the shape of input '{name}' must be positive, not {list(shape)}")
    if declared is None:
        return
    pairs = list(zip(declared, shape, strict=False))
    if len(declared) != len(shape) or any(isinstance(axis, int) and axis != extent for axis, extent in pairs):
        raise ModelError(f"input '{name}' has the shape {_listed(declared)}, which cannot be {list(shape)}")
    for axis, extent in pairs:
        # Some exporters call every free dimension "?".
        if isinstance(axis, str) and axis not in ("", "?") and bound.setdefault(axis, extent) != extent:
            raise InputError(
                f"input '{name}' makes dimension '{axis}' {extent}, but it is already {bound[axis]}"
            )


def _signature(declared: _Declared | None, bound: Mapping[str, int]) -> Shape | None:
    def extent(position: int, axis: int | str) -> int:
        if isinstance(axis, int):
            return axis
        return bound.get(axis, OPEN) if position == 0 or axis not in ("", "?") else OPEN

    return None if declared is None else tuple(extent(*pair) for pair in enumerate(declared))


def _element_type(name: str, value: onnx.ValueInfoProto) -> DType:
    dtype = numpy_type(value.type.tensor_type.elem_type, f"input '{name}'")
    try:
        return DType.from_numpy(dtype)
    except KeyError:
        raise UnsupportedError(
            f"input '{name}' has the element type {dtype}, which is not supported"
        ) from None


def _listed(declared: _Declared) -> str:
    return f"[{', '.join(str(axis or '?') for axis in declared)}]"
