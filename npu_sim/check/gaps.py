"""The differences from a runtime whose cause is known, but that no arithmetic reproduces.

docs/arithmetic.md lists them. A cause is named only if the difference is no larger than it can make.
"""

import math
from typing import NamedTuple

from npu_sim.check.oracles.base import OracleInfo
from npu_sim.check.results import Explanation, LayerCheck
from npu_sim.formats.tflite.hybrid import hybrid_layers
from npu_sim.ir import DType, Layer
from npu_sim.model import Model

_LEAST_HYBRID_SQNR_DB = 20
"""Quantising an input to 8 bits leaves about 40 dB. Far less than that has another cause."""


class _Gap(NamedTuple):
    kernels: tuple[str, ...]
    kinds: tuple[str, ...]
    dtypes: tuple[DType, ...]
    """Of the layer's result."""
    rule: str
    largest_lsb: float = 1


_XNNPACK = ("xnnpack",)
_OPTIMISED = ("optimised", *_XNNPACK)
_ALL = ("reference", *_OPTIMISED)
_UINT8, _INT16 = (DType.UINT8,), (DType.INT16,)
_BYTES = (DType.INT8, DType.UINT8)
_QUANTIZED = (*_BYTES, *_INT16)
_SOME_SHAPES = "in some shapes, this kernel takes a path that rounds otherwise"

_LITERT_GAPS = (
    _Gap(
        _ALL,
        ("UNIDIRECTIONAL_SEQUENCE_LSTM",),
        _QUANTIZED,
        "its integer LSTM is another algorithm than tflite-micro's",
        math.inf,
    ),
    _Gap(_ALL, ("SVDF",), _BYTES, "its kernel takes an int8 state for int16", math.inf),
    _Gap(_ALL, ("RESIZE_BILINEAR",), _UINT8, "uint8 is interpolated in float32, which moves ties"),
    _Gap(_OPTIMISED, ("SUM", "MEAN"), _QUANTIZED, "its optimised reduction rounds otherwise"),
    _Gap(_OPTIMISED, ("DEPTHWISE_CONV_2D",), _UINT8, _SOME_SHAPES),
    _Gap(_OPTIMISED, ("CONV_2D", "TRANSPOSE_CONV"), _BYTES, _SOME_SHAPES),
    _Gap(_OPTIMISED, ("FULLY_CONNECTED",), _INT16, "its optimised int16 kernel rounds otherwise"),
    _Gap(_OPTIMISED, ("ADD",), _INT16, "its int16 vector kernel rounds a rare value otherwise"),
    _Gap(_OPTIMISED, ("QUANTIZE",), _INT16, "floats become int16 by a vector kernel with other ties"),
    _Gap(
        _OPTIMISED,
        ("LOGISTIC", "TANH"),
        _INT16,
        "at a power-of-two scale, the function is computed in fixed point and not from a table",
        11,
    ),
    _Gap(_XNNPACK, ("BATCH_MATMUL", "RESIZE_BILINEAR"), _BYTES, _SOME_SHAPES),
    _Gap(_XNNPACK, ("ELU",), _BYTES, "XNNPACK fills the function's table with other rounding"),
)

UNSET_PADDING = Explanation(
    "tflite-micro's SPACE_TO_BATCH_ND padding",
    "it pads with unset memory in place of the zero point. Ours is right, and a board that runs this layer "
    "on its CPU has the fault",
)
_DYNAMIC_RANGE = Explanation(
    "dynamic range quantisation",
    "the runtime quantises this layer's float input to 8 bits as it runs, where npu-sim keeps the floats",
)
_ONNXRUNTIME = Explanation(
    "onnxruntime's arithmetic",
    "it computes the layer in float32, which moves a rare value by 1 LSB. --arithmetic onnxruntime compares "
    "its integer kernels, and --tolerance 1 --layers-only allows for the difference",
)


def known_gap(model: Model, oracle: OracleInfo, row: LayerCheck) -> Explanation | None:
    """The cause of a layer's own difference from this oracle, if it is a known one."""
    if row.layer is None or model.path is None:
        return None
    if oracle.name == "onnxruntime":
        is_rounding = model.format == "onnx" and row.dtype.is_integer and row.dtype.bits <= 16
        return _ONNXRUNTIME if is_rounding and row.own.largest_error <= 1 else None
    if not oracle.name.startswith(("LiteRT", "tflite-runtime")):
        return None
    if row.dtype.is_float:
        hybrid = {(layer.index, layer.kind) for layer in hybrid_layers(model.path)}
        is_hybrid = (row.layer.index, row.layer.kind) in hybrid
        return _DYNAMIC_RANGE if is_hybrid and row.own.sqnr_db >= _LEAST_HYBRID_SQNR_DB else None
    gap = _litert_gap(model, str(oracle.settings.get("kernels")), row.layer, row.dtype)
    if gap is None or row.own.largest_error > gap.largest_lsb:
        return None
    return Explanation(f"LiteRT's {row.layer.kind}", gap.rule)


def departs_from_litert_reference(model: Model) -> bool:
    """Whether a TFLite model has a layer on which no arithmetic equals LiteRT's reference kernels."""
    results = ((node.layer, t.origin) for node in model.graph.all_nodes() for t in node.outputs)
    has_gap = any(_litert_gap(model, "reference", layer, o.dtype) for layer, o in results if o)
    return has_gap or bool(model.path and hybrid_layers(model.path))


def _litert_gap(model: Model, kernels: str, layer: Layer, dtype: DType) -> _Gap | None:
    if layer.kind == "SVDF":
        read = {tensor for node in model.graph.nodes if node.layer == layer for tensor in node.inputs}
        if not any(each.tensor in read and each.tensor.dtype is DType.INT8 for each in model.graph.states):
            return None
    found = (g for g in _LITERT_GAPS if kernels in g.kernels and layer.kind in g.kinds and dtype in g.dtypes)
    return next(found, None)
