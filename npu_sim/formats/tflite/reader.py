"""Lowers a .tflite file to a graph: each of its operators becomes one layer."""

from collections.abc import Sequence
from pathlib import Path

from ai_edge_litert import schema_py_generated as schema

from npu_sim.errors import InputError, ModelError
from npu_sim.fixedpoint.arithmetic import arithmetic_named
from npu_sim.formats.kit.registry import Refusals, import_lowerings
from npu_sim.formats.model_file import read_model_bytes
from npu_sim.formats.open_shapes import lowering_placeholders, with_placeholders
from npu_sim.formats.options import LoadOptions
from npu_sim.formats.tflite.container import FileOperator, FileTensor, ModelFile, Subgraph, parse
from npu_sim.formats.tflite.context import LOWERINGS, OperatorContext
from npu_sim.formats.tflite.micro_arena import least_arena_bytes
from npu_sim.formats.tflite.scope import Scope
from npu_sim.ir import Graph, Layer, Shape, Tensor, TensorType, require
from npu_sim.ir.ops.custom import Custom, why_not_runnable

import_lowerings("npu_sim.formats.tflite.operators")

DEFAULT_ARITHMETIC = "tflm"


def read(path: Path, options: LoadOptions) -> Graph:
    arithmetic = arithmetic_named(options.arithmetic or DEFAULT_ARITHMETIC)
    file = parse(read_model_bytes(path), str(path))
    # A custom operator alone does not stop a model from loading, but is listed with any other refusal.
    kinds = {operator.kind for subgraph in file.subgraphs for operator in subgraph.operators}
    if any(hasattr(schema.BuiltinOperator, kind) for kind in kinds - LOWERINGS.supported()):
        _require_supported(file, path)
    scope = Scope(file, entry_point(file, options.function), arithmetic, _lower)
    inputs = {scope.name_of(tensor): tensor for tensor in scope.subgraph.inputs}
    shapes = {name: _shape(tensor, name, options) for name, tensor in inputs.items()}
    dynamic = {name: [extent == -1 for extent in tensor.signature] for name, tensor in inputs.items()}
    signatures = with_placeholders(shapes, dynamic, chosen=options.shapes)
    with lowering_placeholders(signatures):
        try:
            graph = scope.lower([shapes[scope.name_of(tensor)] for tensor in scope.subgraph.inputs])
        except ModelError:
            _require_supported(file, path)  # A file need not state the shapes of a custom operator's results.
            raise
    graph.signatures, graph.cannot_run = signatures, why_not_runnable(graph)
    origins = (tensor.origin for tensor in graph.tensors() if scope.resized)
    resized = {origin.index: origin.shape for origin in origins if origin and origin.index is not None}
    graph.arena_bytes = least_arena_bytes(file, scope.subgraph, scope.arena, resized)
    return graph


def entry_point(file: ModelFile, function: str | None) -> Subgraph:
    if function is not None and function not in file.signatures:
        raise InputError(f"the model has no signature '{function}'; it has {list(file.signatures)}")
    return file.subgraphs[0 if function is None else file.signatures[function]]


def _shape(tensor: FileTensor, name: str, options: LoadOptions) -> Shape:
    wanted = options.shapes.get(name, tensor.shape)
    fits = len(wanted) == len(tensor.signature) and all(
        allowed in (-1, extent) for allowed, extent in zip(tensor.signature, wanted, strict=True)
    )
    if not fits and wanted != tensor.shape:
        raise ModelError(
            f"input '{name}' has the shape {list(tensor.signature)}, where only a -1 is free to choose; "
            f"{list(wanted)} does not fit it"
        )
    return wanted


def _require_supported(file: ModelFile, path: Path) -> None:
    refusals = Refusals()
    for index, subgraph in enumerate(file.subgraphs):
        for operator in subgraph.operators:
            with refusals.collecting(f"{layer_of(operator)}" + (f" in subgraph {index}" if index else "")):
                LOWERINGS.require_supported(operator.kind)
    refusals.raise_if_any(f"{path.name} cannot be loaded")


def layer_of(operator: FileOperator) -> Layer:
    return Layer(operator.index, operator.outputs[0].name if operator.outputs else "", operator.kind)


def _lower(scope: Scope, shapes: Sequence[Shape]) -> Graph:
    inputs = scope.subgraph.inputs
    require(len(shapes) == len(inputs), f"subgraph '{scope.subgraph.name}' takes {len(inputs)} inputs")
    for tensor, shape in zip(inputs, shapes, strict=True):
        scope.add_input(tensor, shape)
    # CALL_ONCE declares variables, and Vela may move it behind their first use.
    for operator in sorted(scope.subgraph.operators, key=lambda operator: operator.kind != "CALL_ONCE"):
        name = scope.name_of(operator.outputs[0]) if operator.outputs else operator.kind.lower()
        with scope.builder.layer(name, operator.kind, operator.index):
            _lower_operator(scope, operator)
    return scope.finish()


def _lower_operator(scope: Scope, operator: FileOperator) -> None:
    if LOWERINGS.supports(operator.kind):
        results = [value.tensor for value in OperatorContext(scope, operator).lower()]
    else:
        results = _custom(scope, operator)
    outputs = [tensor for tensor in operator.outputs if tensor not in scope.handles]
    require(len(results) == len(outputs), f"gives {len(results)} results, but has {len(outputs)} outputs")
    for tensor, value in zip(outputs, results, strict=True):
        scope.assign(tensor, value)


def _custom(scope: Scope, operator: FileOperator) -> list[Tensor]:
    """Its results have the file's shapes, which hold only while the inputs have theirs."""
    require(operator.outputs and not scope.resized, "the shapes of its results are unknown")
    operands = [scope.file_typed(tensor) for tensor in operator.inputs if tensor]
    types = tuple(TensorType(tensor.shape, tensor.dtype) for tensor in operator.outputs)
    return list(scope.builder.add_node(Custom(types), operands))
