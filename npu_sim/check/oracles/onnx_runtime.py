"""onnxruntime: on the user's own file for an ONNX model, and on our export for any other."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from npu_sim.check.oracles.base import Oracle, OracleInfo
from npu_sim.check.stepping import as_in_file
from npu_sim.errors import InputError, ModelError, UnavailableError
from npu_sim.formats.onnx.file import load_proto, to_array
from npu_sim.formats.onnx.interface import fix_inputs
from npu_sim.formats.onnx.writer import OPSET, export
from npu_sim.formats.values import bind_inputs
from npu_sim.ir import Tensor
from npu_sim.model import Model

LEVELS = {
    "none": "ORT_DISABLE_ALL",
    "basic": "ORT_ENABLE_BASIC",
    "extended": "ORT_ENABLE_EXTENDED",
    "all": "ORT_ENABLE_ALL",
}
_FATAL_ONLY = 4
# Without it, x86 fuses some int8 QDQ groups and leaves others in floats; Arm fuses them all.
_FUSE_INT8 = "session.qdqisint8allowed"
_PROVIDER = "CPUExecutionProvider"
_PRODUCTS = ("QLinearConv", "QLinearMatMul", "QGemm")
_INPUT_ZP, _WEIGHTS, _WEIGHT_ZP = 2, 3, 5


class OnnxRuntime(Oracle):
    """`optimization` is a key of LEVELS. From "extended" on, QDQ groups are fused into integer kernels.
    Those kernels are what the "onnxruntime" arithmetic reproduces, so with it that level is the default.
    Otherwise the default is "none", which runs each operator as the standard defines it.

    `unsigned_weights` hands uint8 activations the same weights as uint8, which changes no exact result.
    By default that is done only on a processor whose uint8 x int8 kernels saturate.
    """

    def __init__(
        self, model: Model, optimization: str | None = None, unsigned_weights: bool | None = None
    ) -> None:
        path = model.path if model.format == "onnx" else None
        if optimization is None:
            optimization = "extended" if path and model.options.arithmetic == "onnxruntime" else "none"
        if optimization not in LEVELS:
            raise InputError(
                f"onnxruntime's optimization must be one of {list(LEVELS)}, not {optimization!r}"
            )
        self._model, self._exported = model, path is None
        self._state: dict[str, np.ndarray] = {}
        with self._driving():
            import onnxruntime

            proto = load_proto(path) if path else export(model.graph)
            if path:
                fix_inputs(proto.graph, model.options.fixed)
            self._shown = self._show_inner_tensors(proto)
            if unsigned_weights is None:
                unsigned_weights = _mixed_products_saturate()
            if unsigned_weights:
                _make_weights_unsigned(proto.graph)
            self._outputs = [output.name for output in proto.graph.output]
            self._session = open_session(proto, optimization)
        settings = {
            "runs": f"our export to opset {OPSET}" if self._exported else "the file",
            "provider": _PROVIDER,
            "optimization": optimization,
            _FUSE_INT8: 1,
            "threads": 1,
            "unsigned_weights": unsigned_weights,
        }
        self.info = OracleInfo("onnxruntime", onnxruntime.__version__, settings)

    def run(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        graph = self._model.graph
        feeds = {t.name: value for t, value in zip(graph.inputs, bind_inputs(graph, inputs), strict=True)}
        with self._driving():
            results = self._session.run(self._outputs, feeds | self._state)
        updates = results[len(set(graph.outputs)) :]
        self._state = {state.tensor.name: value for state, value in zip(graph.states, updates, strict=False)}
        values = dict(zip(self._outputs, results, strict=True))
        inner = {
            tensor.name: as_in_file(tensor, values[name]) if self._exported else values[name]
            for tensor, name in self._shown.items()
        }
        return inner | {tensor.name: values[tensor.name] for tensor in graph.outputs}

    def reset(self) -> None:
        self._state = {}

    def _show_inner_tensors(self, proto: onnx.ModelProto) -> dict[Tensor, str]:
        """Make an output of each tensor with an origin, and return the names that they have in `proto`."""
        written = {name for node in proto.graph.node for name in node.output}
        names = {
            tensor: tensor.name if self._exported else tensor.origin.name
            for tensor in self._model.graph.producers()
            if tensor.origin
        }
        shown = {tensor: name for tensor, name in names.items() if name in written}
        outputs = {output.name for output in proto.graph.output}
        proto.graph.output.extend(
            helper.make_empty_tensor_value_info(n) for n in dict.fromkeys(shown.values()) if n not in outputs
        )
        return shown

    @contextmanager
    def _driving(self) -> Iterator[None]:
        """onnxruntime's exceptions share no base class of their own."""
        try:
            yield
        except Exception as cause:
            if not isinstance(cause, ImportError | ModelError | RuntimeError) and not _is_onnxruntime(cause):
                raise
            raise UnavailableError(f"onnxruntime cannot run {self._model.name}: {cause}") from cause


def open_session(proto: onnx.ModelProto, optimization: str = "none") -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, LEVELS[optimization])
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = _FATAL_ONLY
    options.add_session_config_entry(_FUSE_INT8, "1")
    return onnxruntime.InferenceSession(
        proto.SerializeToString(), options, [_PROVIDER], enable_fallback=False
    )


def _is_onnxruntime(error: Exception) -> bool:
    return type(error).__module__.startswith("onnxruntime")


def _mixed_products_saturate() -> bool:
    """x86 without VNNI adds pairs of uint8 x int8 products in a saturating int16."""
    left, right = np.full((4, 16), 255, np.uint8), np.full((16, 16), 127, np.int8)
    graph = helper.make_graph(
        [helper.make_node("MatMulInteger", ["left", "right"], ["sums"])],
        "probe",
        [helper.make_tensor_value_info("left", onnx.TensorProto.UINT8, left.shape)],
        [helper.make_empty_tensor_value_info("sums")],
        [numpy_helper.from_array(right, "right")],
    )
    probe = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=7)
    return bool((open_session(probe).run(None, {"left": left})[0] != 16 * 255 * 127).any())


def _make_weights_unsigned(graph: onnx.GraphProto) -> None:
    """Add 128 to int8 weights and their zero points, where the activations are uint8."""
    stored = {tensor.name: tensor for tensor in graph.initializer}
    wanted = [onnx.TensorProto.UINT8, onnx.TensorProto.INT8, onnx.TensorProto.INT8]
    positions = (_INPUT_ZP, _WEIGHTS, _WEIGHT_ZP)
    for node in (node for node in graph.node if node.op_type in _PRODUCTS):
        operands = [stored[node.input[at]] for at in positions if node.input[at] in stored]
        if [tensor.data_type for tensor in operands] == wanted:
            for position, tensor in zip(positions[1:], operands[1:], strict=True):
                node.input[position] = f"{node.output[0]}:unsigned_{position}"
                shifted = to_array(tensor).view(np.uint8) ^ np.uint8(128)
                graph.initializer.append(numpy_helper.from_array(np.asarray(shifted), node.input[position]))
