"""Builds small ONNX models, and compares ours with onnxruntime on them."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from npu_sim.check.oracles.onnx_runtime import OnnxRuntime
from npu_sim.emulator import Emulator
from npu_sim.formats.values import bind_inputs
from npu_sim.ir import Context, ops
from npu_sim.ir.ops.interpreter import run_graph
from npu_sim.machine.program import HostCall
from npu_sim.model import evaluate

_MICROSOFT = (
    "QGemm",
    "QuickGelu",
    "QLinearA",
    "QLinearMul",
    "QLinearS",
    "QLinearG",
    "QLinearL",
    "QLinearConc",
    "QLinearW",
)


class Net:
    """`net.Conv(x, weights, strides=[2, 2])` adds a node. Arrays and lists become initialisers."""

    def __init__(self, opset=13, seed=0):
        self.opset, self.rng = opset, np.random.default_rng(seed)
        self.nodes, self.stored, self.declared, self.feeds = [], [], [], {}

    def input(self, value, shape=None):
        name = f"x{len(self.feeds)}"
        self.feeds[name] = value
        element_type = helper.np_dtype_to_tensor_dtype(value.dtype)
        self.declared.append(helper.make_tensor_value_info(name, element_type, shape or value.shape))
        return name

    def normal(self, *shape, deviation=1.0):
        return np.asarray(self.rng.normal(0, deviation, shape), np.float32)

    def codes(self, dtype, *shape):
        limits = np.iinfo(dtype)
        return np.asarray(self.rng.integers(limits.min, limits.max, shape, endpoint=True), dtype)

    def x(self, *shape):
        return self.input(self.normal(*shape))

    def __getattr__(self, kind):
        def add(*inputs, outputs=1, **attributes):
            names = [f"{kind.lower()}{len(self.nodes)}" + "_" * index for index in range(outputs)]
            domain = "com.microsoft" if kind.startswith(_MICROSOFT) else None
            self.nodes.append(
                helper.make_node(kind, list(map(self._name, inputs)), names, domain=domain, **attributes)
            )
            return names[0] if outputs == 1 else names

        return add

    def _name(self, value):
        if value is None or isinstance(value, str):
            return value or ""
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        self.stored.append(numpy_helper.from_array(array, f"c{len(self.stored)}"))
        return self.stored[-1].name

    def save(self, folder, outputs, **options):
        names = [outputs] if isinstance(outputs, str) else outputs
        results = [helper.make_empty_tensor_value_info(name) for name in names]
        graph = helper.make_graph(self.nodes, "net", self.declared, results, self.stored)
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid("com.microsoft", 1)]
        onnx.save(
            helper.make_model(graph, opset_imports=opsets, ir_version=10), folder / "net.onnx", **options
        )
        return folder / "net.onnx"


def layer_errors(model, inputs, oracle=None):
    """For each inner tensor, ours less onnxruntime's when our layer is given onnxruntime's input."""
    theirs, errors = (oracle or OnnxRuntime(model)).run(inputs), {}

    def substitute(node, tensor, value):
        if tensor.origin is None:
            return value
        given = tensor.origin.from_file(theirs[tensor.name], tensor.type)
        errors[tensor] = value.astype(np.float64) - given
        return given

    run_graph(model.graph, bind_inputs(model.graph, inputs), Context(), observer=substitute)
    return errors


def assert_layers_within_one_step(model, inputs, oracle=None):
    errors = layer_errors(model, inputs, oracle)
    assert errors
    for tensor, error in errors.items():
        assert np.abs(error).max() <= (1e-4 if tensor.dtype.is_float else 1), tensor.name


def float_layers(model):
    """The kinds of the layers that compute in floats, leaving aside the conversions at the interface."""
    free = (ops.Quantize, ops.Dequantize, ops.Movement)
    return [
        node.layer.kind
        for node in model.graph.nodes
        if node.output.dtype.is_float and not isinstance(node.operator, free)
    ]


def assert_npu_agrees(model, inputs):
    emulator = Emulator(model, "reference")
    on_host = {command.layer.kind for command in emulator.program.commands if isinstance(command, HostCall)}
    if model.options.arithmetic is None:
        assert on_host <= {"QuantizeLinear", "DequantizeLinear", *float_layers(model)}
    emulated = emulator.run(inputs)
    for name, value in evaluate(model, inputs).items():
        np.testing.assert_array_equal(emulated[name], value, strict=True)


def assert_tosa_between_conversions(model):
    for node in model.graph.nodes:
        if not isinstance(node.operator, ops.Quantize | ops.Dequantize):
            node.operator.check_tosa(node.input_types)
