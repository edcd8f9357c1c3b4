"""Reads an ONNX model: binds its input shapes, lowers its nodes in turn, and tidies the graph.

Inside the graph, data is channels-last and uint8 is held as int8. The transposes around convolutions
cancel, so a CNN keeps at most one at each end, plus any that really move data, such as a channel shuffle.
"""

import dataclasses
import itertools
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import onnx
import onnx.inliner

from npu_sim import limits
from npu_sim.errors import ModelError, UnsupportedError
from npu_sim.fixedpoint.arithmetic import arithmetic_named
from npu_sim.formats.kit.expression import Expr
from npu_sim.formats.kit.qdq.context import SourceOperator, propagate_targets
from npu_sim.formats.kit.qdq.views import QuantizedViews, TensorEncoding
from npu_sim.formats.kit.registry import Refusal, Refusals, Trait, import_lowerings, refuse
from npu_sim.formats.kit.rescaling import unsigned_offset
from npu_sim.formats.onnx import constant_nodes, interface, narrow_types
from npu_sim.formats.onnx.context import LOWERINGS, NodeContext
from npu_sim.formats.onnx.file import load_proto
from npu_sim.formats.onnx.nodes import Body, SourceNode, text
from npu_sim.formats.onnx.operators import products, quantization
from npu_sim.formats.open_shapes import lowering_placeholders
from npu_sim.formats.options import LoadOptions
from npu_sim.ir import Graph, GraphBuilder, Layer, Origin, Tensor, TensorType, ops, require
from npu_sim.ir.ops.custom import Custom, why_not_runnable
from npu_sim.ir.passes.simplify import simplify

import_lowerings("npu_sim.formats.onnx.operators")

DEFAULT_ARITHMETIC = "single-rounding"
"""The NPU's integer rules: a 32-bit multiplier and one rounding, with ties up."""
OLDEST_OPSET = 7
_FIX_ADVICE = "Make the input that decides it constant, with --fix NAME=VALUE or fixed="


def read(path: Path, options: LoadOptions) -> Graph:
    model = _inlined(load_proto(path), path)
    opset = max(
        (entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), default=13
    )
    if opset < OLDEST_OPSET:
        raise UnsupportedError(
            f"{path.name} has opset {opset}; the oldest that is supported is {OLDEST_OPSET}"
        )
    interface.fix_inputs(model.graph, options.fixed)
    builder = GraphBuilder(text(model.graph.name) or path.stem)
    arithmetic = arithmetic_named(options.arithmetic or DEFAULT_ARITHMETIC)
    inputs, signatures = interface.declare_inputs(builder, model.graph, options.shapes)
    reader = _GraphReader(
        NodeContext(builder=builder, arithmetic=arithmetic, opset=opset),
        inputs,
        interface.stated_types(model.graph),
    )
    body = Body.of(model.graph)
    with lowering_placeholders(signatures):
        results = reader.lower(body, {tensor.name: Expr(builder, tensor) for tensor in inputs})
    reader.refusals.raise_if_any(f"{path.name} cannot be loaded")
    graph = simplify(builder.finish(reader.outputs(body, results)))
    return dataclasses.replace(graph, signatures=signatures, cannot_run=why_not_runnable(graph))


def _inlined(model: onnx.ModelProto, path: Path) -> onnx.ModelProto:
    _check_expansion(model)
    try:
        return onnx.inliner.inline_local_functions(model) if model.functions else model
    except (RuntimeError, ValueError, onnx.checker.ValidationError) as cause:
        raise ModelError(f"cannot expand the functions of {path}: {cause}") from cause


def _check_expansion(model: onnx.ModelProto) -> None:
    """Functions that each call the next one twice would fill any memory when they are inlined."""
    functions = {(each.domain, each.name, each.overload): each for each in model.functions}
    expanded = itertools.count()

    def visit(nodes: Iterable[onnx.NodeProto], depth: int) -> None:
        limits.check_limit("the nesting of functions and subgraphs", depth, limits.NESTING_DEPTH)
        for node in nodes:
            limits.check_limit("the number of operators", next(expanded), limits.OPERATORS)
            if called := functions.get((node.domain, node.op_type, node.overload)):
                visit(called.node, depth + 1)
            for attribute in node.attribute:
                if attribute.HasField("g"):
                    visit(attribute.g.node, depth + 1)

    visit(model.graph.node, 0)


class _GraphReader:
    """A value is None if it depends on a refused node, so that every other refusal is still found."""

    def __init__(self, context: NodeContext, inputs: list[Tensor], stated: Mapping[str, TensorType]) -> None:
        self.refusals = Refusals()
        self._context, self._inputs, self._stated = context, inputs, stated
        self._layers: dict[str, Layer] = {}
        self._narrow: dict[str, int] = {}
        self._depth = 0

    def lower(
        self, body: Body, outer: Mapping[str, Expr | None], layer: Layer | None = None
    ) -> list[Expr | None]:
        """The values of a body's outputs. A subgraph's nodes all belong to `layer`."""
        values = {**outer, **{name: self._constant(name, data) for name, data in body.constants.items()}}
        self._narrow |= body.narrow
        varying = []
        for node in body.nodes:
            if all((value := values.get(name)) and value.data is not None for name in node.reads()):
                self._lower_node(node, values, layer or node.layer, None)
            else:
                varying.append(node)
        varying = products.fuse_biases(varying, values, body.outputs)
        operators = [
            SourceOperator([*node.reads()], node.outputs, self._target(node, values), _commuting_inputs(node))
            for node in varying
            if node.kind not in ("Shape", "Size")  # These do not read their input's values.
        ]
        targets = propagate_targets(operators, body.outputs)
        for node in varying:
            target = targets.get(node.outputs[0])
            self._lower_node(node, values, layer or self._group_of(node, targets), target)
        for name in body.outputs:
            if name not in values:
                raise ModelError(f"nothing writes the output '{name}'")
        return [values[name] for name in body.outputs]

    def outputs(self, body: Body, results: list[Expr | None]) -> list[Tensor]:
        """Each output is a tensor of its own, with the file's name. `simplify` removes the copies."""
        builder, outputs = self._context.builder, {}
        for name, value in zip(body.outputs, results, strict=True):
            assert value
            outputs[name] = value.tensor
            if value.tensor.name != name or value.tensor not in self._inputs:
                layer = self._layers.get(name, Layer(0, name, "Constant"))
                with builder.layer(layer.name, layer.kind, layer.index):
                    copy = builder.add(ops.Identity(), value.tensor, quantization=value.tensor.quantization)
                copy.name, copy.origin = name, Origin(name, value.shape, value.dtype)
                outputs[name] = copy
        return list(outputs.values())

    def _constant(self, name: str, data: np.ndarray) -> Expr:
        value = self._context.constant(data)
        self._context.builder.rename(value.tensor, name)
        return value

    def _target(self, node: SourceNode, values: Mapping[str, Expr | None]) -> TensorEncoding | None:
        if node.kind != "QuantizeLinear" or not all(values.get(name) for name in node.inputs[1:] if name):
            return None
        with self.refusals.collecting(node.layer):
            scale, zero_point, *_ = (*map(values.get, node.inputs[1:]), None)
            return quantization.constant_encoding(scale, zero_point, node.attributes.get("output_dtype", 0))
        return None

    def _group_of(self, node: SourceNode, targets: Mapping[str, TensorEncoding]) -> Layer:
        """An activation between an operator and its QuantizeLinear is part of that operator's layer."""
        if node.kind not in ("Relu", "Clip") or targets.keys().isdisjoint(node.inputs[:1]):
            return node.layer
        before = self._layers.get(node.inputs[0], node.layer)
        return node.layer if before.kind == "DequantizeLinear" else before

    def _lower_node(
        self, node: SourceNode, values: dict[str, Expr | None], layer: Layer, target: TensorEncoding | None
    ) -> None:
        for name in filter(None, node.inputs):
            if name not in values:
                raise ModelError(f"{node.layer}: reads '{name}', which nothing before it writes")
        inputs = [values[name] if name else None for name in node.inputs]
        computable = all(values[name] for name in node.inputs if name)
        values.update(dict.fromkeys(filter(None, node.outputs)))
        if not computable and LOWERINGS.supports(node.kind):
            return
        context = dataclasses.replace(self._context, kind=node.kind, results=len(node.outputs), target=target)
        with context.builder.layer(layer.name, layer.kind, layer.index), self.refusals.collecting(node.layer):
            if narrow := narrow_types.result_type(node, self._narrow):
                self._narrow |= dict.fromkeys(node.outputs, narrow)
            if node.kind == "If":
                results = self._branch(node, inputs, values, layer)
            elif computable and self._is_custom(node):
                custom = Custom(tuple(self._stated[name] for name in node.outputs))
                made = context.builder.add_node(custom, [value.tensor for value in inputs if value])
                results = [Expr(context.builder, tensor) for tensor in made]
            else:
                results = [*_lowered_or_folded(node, context, inputs, narrow)]
            if any(node.outputs[len(results) :]):
                refuse(f"only its first {len(results)} outputs are supported")
            for name, value in zip(node.outputs, results, strict=False):
                if name and value:
                    values[name], self._layers[name] = value, layer
                    self._record(name, value, rounded=bool(target and context.views.codes_of(value)))

    def _is_custom(self, node: SourceNode) -> bool:
        """Whether the node is of another domain, and the file states enough for it to keep its place."""
        is_foreign = (
            node.proto and node.proto.domain not in ("", "ai.onnx") and not LOWERINGS.supports(node.kind)
        )
        return bool(is_foreign) and all(name in self._stated for name in node.outputs)

    def _branch(
        self, node: SourceNode, inputs: list[Expr | None], values: Mapping[str, Expr | None], layer: Layer
    ) -> list[Expr | None]:
        require(len(inputs) == 1 and inputs[0], "needs one input")
        assert inputs[0]
        bodies = [node.attributes[name] for name in ("then_branch", "else_branch")]
        require(all(isinstance(body, Body) for body in bodies), "its branches must be graphs")
        self._depth += 1
        limits.check_limit("the nesting of If", self._depth, limits.NESTING_DEPTH)
        try:
            if inputs[0].data is None:
                results = self._branch_on_data(node, inputs[0], bodies, values, layer)
            else:
                bodies = [bodies[0 if inputs[0].data.item() else 1]]
                results = self.lower(bodies[0], values, layer)
        finally:
            self._depth -= 1
        pairs = zip(node.outputs, bodies[0].outputs, strict=False)
        self._narrow |= {outer: self._narrow[inner] for outer, inner in pairs if inner in self._narrow}
        return results

    def _branch_on_data(
        self,
        node: SourceNode,
        condition: Expr,
        bodies: list[Body],
        values: Mapping[str, Expr | None],
        layer: Layer,
    ) -> list[Expr | None]:
        """The outer values that either branch reads become operands, since a body sees only its inputs."""
        read = {name: values[name] for body in bodies for name in body.reads() if name in values}
        operands = [value.tensor for value in read.values() if value and value.data is None]
        try:
            first, second = (self._body_graph(body, read, layer) for body in bodies)
        except ModelError as cause:
            refuse(f"one of its branches cannot be loaded ({cause}). {_FIX_ADVICE}")
        if not (first and second):
            refuse(f"one of its branches is not supported. {_FIX_ADVICE}")
        types = [", ".join(str(tensor.type) for tensor in graph.outputs) for graph in (first, second)]
        if types[0] != types[1]:
            refuse(
                f"its branches give ({types[0]}) and ({types[1]}), but shapes must be fixed. {_FIX_ADVICE}"
            )
        builder = self._context.builder
        results = builder.add_node(ops.CondIf(first, second), [condition.tensor, *operands])
        return [Expr(builder, tensor) for tensor in results]

    def _body_graph(self, body: Body, outer: Mapping[str, Expr | None], layer: Layer) -> Graph | None:
        caller, builder = self._context, GraphBuilder(layer.name)
        self._context = dataclasses.replace(caller, builder=builder, views=QuantizedViews())

        def inside(name: str, value: Expr) -> Expr:
            if value.data is None:
                return Expr(builder, builder.input(name, value.shape, value.dtype))
            return Expr(builder, builder.constant(value.data, value.dtype, name))

        try:
            results = self.lower(
                body, {name: each and inside(name, each) for name, each in outer.items()}, layer
            )
        finally:
            self._context = caller
        with builder.layer(layer.name, layer.kind, layer.index):
            outputs = [builder.add(ops.Identity(), each.tensor) for each in results if each]
        return simplify(builder.finish(outputs)) if all(results) else None

    def _record(self, name: str, value: Expr, *, rounded: bool) -> None:
        """Record a result's origin. A `rounded` one was quantised earlier than in the file, and has none."""
        held = self._context.views.signed(value).tensor if unsigned_offset(value.dtype) else value.tensor
        if self._depth or rounded or held.is_constant or held.origin or held in self._inputs:
            return
        if name in self._narrow:  # NumPy has no such type, so a runtime could not show the tensor.
            return
        held.origin = Origin(name, value.shape, value.dtype, offset=unsigned_offset(value.dtype))
        self._context.builder.rename(held, name)


def _lowered_or_folded(
    node: SourceNode, context: NodeContext, inputs: list[Expr | None], narrow: int | None
) -> list[Expr]:
    try:
        return context.lower(inputs, narrow_types.attributes_for(node, narrow))
    except Refusal:
        given = {name: value for name, value in zip(node.inputs, inputs, strict=True) if name}
        known = {name: value.data for name, value in given.items() if value and value.data is not None}
        results = None if len(known) < len(given) else constant_nodes.evaluate(node, known, context.opset)
        if results is None:
            raise
        return list(map(context.constant, results))


def _commuting_inputs(node: SourceNode) -> tuple[str, ...]:
    """The inputs that may be quantised before the node instead of after it."""
    interpolates = node.kind in ("Resize", "Upsample") and node.attributes.get("mode", "nearest") != "nearest"
    if interpolates or not LOWERINGS.has_trait(node.kind, Trait.ORDER_PRESERVING):
        return ()
    return node.inputs if node.kind == "Concat" else node.inputs[:1]
