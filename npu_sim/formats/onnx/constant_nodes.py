"""Folds a node of constants that has no lowering, by the operator's definition in the onnx package.

That is the standard's own NumPy code. It is no oracle of `check`, and it never sees a model's inputs.
"""

import math
import warnings
from collections.abc import Mapping

import numpy as np
import onnx
from onnx import helper, numpy_helper

from npu_sim import limits
from npu_sim.errors import LimitError
from npu_sim.formats.kit.registry import refuse
from npu_sim.formats.onnx.nodes import Body, SourceNode

_RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")
_MOST_ELEMENTS = 1 << 22
_LOOPED = ("Conv", "Pool", "Resize", "GridSample", "Roi", "Col2Im", "Unpool", "NonMax", "LRN", "Upsample")
"""Parts of the names of the operators whose definitions loop over elements in Python."""
_MOST_LOOPED_ELEMENTS = 1 << 12
_SMALL_ELEMENTS = 64
_TYPES = {"bool", "float16", "float32", "float64"} | {
    f"{u}int{n}" for u in ("", "u") for n in (8, 16, 32, 64)
}


def evaluate(node: SourceNode, inputs: Mapping[str, np.ndarray], opset: int) -> list[np.ndarray] | None:
    """The node's results. None if it is not a deterministic operator of the standard, without subgraphs."""
    has_body = any(isinstance(value, Body) for value in node.attributes.values())
    if node.proto is None or has_body or node.kind.startswith(_RANDOM) or not onnx.defs.has(node.kind):
        return None
    from onnx.reference import ReferenceEvaluator

    try:
        model = _model_of(node.proto, inputs, opset)
        _require_small(node, model, sum(value.size for value in inputs.values()))
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            results = ReferenceEvaluator(model).run(None, dict(inputs))
    except (MemoryError, LimitError):
        raise
    except Exception as cause:  # The definitions raise whatever NumPy or their own checks do.
        refuse(
            f"its inputs are constants, but it cannot be folded: {str(cause).strip().partition(chr(10))[0]}"
        )
    if not all(isinstance(each, np.ndarray | np.generic) and each.dtype.name in _TYPES for each in results):
        return None
    named = iter(results)
    return [np.asarray(next(named) if name else 0) for name in node.outputs]


def _model_of(node: onnx.NodeProto, inputs: Mapping[str, np.ndarray], opset: int) -> onnx.ModelProto:
    """Small inputs are also initialisers, since they may be the sizes that shape inference needs."""
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)
        for name, value in inputs.items()
    ]
    small = [numpy_helper.from_array(v, name) for name, v in inputs.items() if v.size <= _SMALL_ELEMENTS]
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    graph = helper.make_graph([node], "constant", declared, outputs, small)
    graph.node[0].domain = ""
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)])


def _require_small(node: SourceNode, model: onnx.ModelProto, elements: int) -> None:
    for output in onnx.shape_inference.infer_shapes(model, strict_mode=True).graph.output:
        elements += math.prod(max(axis.dim_value, 1) for axis in output.type.tensor_type.shape.dim)
    most = _MOST_LOOPED_ELEMENTS if any(part in node.kind for part in _LOOPED) else _MOST_ELEMENTS
    limits.check_limit(f"{node.layer}: the number of constant values to fold", elements, most)
