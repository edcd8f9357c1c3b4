"""A model's interface and layers, and the values of its outputs."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np
from rich.console import RenderableType

from npu_sim.formats.open_shapes import open_only, shown
from npu_sim.formats.outline import Outline
from npu_sim.ir import Graph
from npu_sim.machine.segment import Segment
from npu_sim.model import Model
from npu_sim.report.folding import folded
from npu_sim.report.tables import short_name, table
from npu_sim.report.text import counted, format_bytes

FORMAT_VERSION = 1
_VALUES_SHOWN = 16
_OPERATORS_NAMED = 5


def describe(model: Model) -> dict[str, Any]:
    graph = model.graph
    layers: dict[object, dict[str, Any]] = {}
    for node in graph.nodes:
        row = layers.setdefault(node.layer, vars(node.layer) | {"operators": []})
        row["operators"].append(node.operator.name)
        row["results"] = [str(tensor.type) for tensor in node.outputs]
    return {
        "version": FORMAT_VERSION,
        "model": model.name,
        "format": model.format,
        "arithmetic": model.arithmetic,
        "inputs": [each.to_dict() for each in model.inputs],
        "outputs": [each.to_dict() for each in model.outputs],
        "states": [state.tensor.name for state in graph.states],
        "constant_bytes": _constant_bytes(graph),
        "cannot_run": graph.cannot_run,
        "open_shapes": {name: list(shape or ()) for name, shape in open_only(graph.signatures).items()},
        "layers": list(layers.values()),
    }


def on_terminal(model: Model) -> list[RenderableType]:
    facts = describe(model)
    shapes = {name: shown(shape) for name, shape in model.graph.signatures.items()}
    interface = [
        (
            role,
            each.name,
            each.dtype.name,
            shapes.get(each.name, list(each.shape)),
            "" if each.scale is None else f"{each.scale:.7g}",
            "" if each.scale is None else each.zero_point,
        )
        for role, side in (("input", model.inputs), ("output", model.outputs))
        for each in side
    ]
    layers, notes = folded(
        facts["layers"], _layer_row, lambda row: _layer_row(row)[2:], lambda block: _layer_row(block[-1])[3:4]
    )
    contents = [
        counted(len(facts["layers"]), "layer"),
        f"{format_bytes(facts['constant_bytes'])} of constants",
    ]
    contents += [counted(len(facts["states"]), "state tensor")] if facts["states"] else []
    return [
        f"{model.name}: {model.format}, {', '.join(contents)}",
        *([f"It cannot be run: {facts['cannot_run']}"] if facts["cannot_run"] else []),
        *(["Each ? is left open by the file. It is 1 below; choose it with --shape."] if shapes else []),
        "",
        table(("", "Name", "Type", "Shape", "Scale", "Zero point"), interface, ("", "Name", "Type", "Shape")),
        "",
        table(
            ("#", "Layer", "Kind", "Result", "Operators"), layers, ("Layer", "Kind", "Result", "Operators")
        ),
        *notes,
    ]


def _layer_row(row: Mapping[str, Any]) -> tuple[object, ...]:
    results, operators = " ".join(row["results"]), _operator_names(row["operators"])
    return row["index"], short_name(row["name"]), row["kind"], results, operators


def describe_outline(name: str, outline: Outline, refusal: str) -> dict[str, Any]:
    """What `describe` can still say of a model that was refused."""
    return {"version": FORMAT_VERSION, "model": name, **asdict(outline), "cannot_run": refusal}


def outline_on_terminal(facts: Mapping[str, Any]) -> list[RenderableType]:
    interface = [
        (role, each["name"], each["dtype"], shown(each["shape"]))
        for role in ("input", "output")
        for each in facts[f"{role}s"]
    ]
    layers = [(row["index"], short_name(row["name"]), row["kind"]) for row in facts["layers"]]
    parts: list[RenderableType] = [f"{facts['model']}: {facts['format']}"]
    if layers:
        columns = ("", "Name", "Type", "Shape")
        parts += ["", table(columns, interface, columns), ""]
        parts += [table(("#", "Layer", "Kind"), layers, ("Layer", "Kind")), ""]
    return [*parts, f"It cannot be run: {facts['cannot_run']}"]


def preview(outputs: Mapping[str, np.ndarray]) -> list[str]:
    def listed(value: np.ndarray) -> str:
        flat = value.ravel()
        return np.array2string(
            flat, threshold=_VALUES_SHOWN, edgeitems=_VALUES_SHOWN // 2, max_line_width=1000
        )

    return [f"Output   {name}: {v.dtype}{list(v.shape)} = {listed(v)}" for name, v in outputs.items()]


def _constant_bytes(graph: Graph) -> int:
    segments = [node.operator for node in graph.nodes if isinstance(node.operator, Segment)]
    compiled = {region.contents or b"" for segment in segments for region in segment.program.regions}
    plain = sum(tensor.type.nbytes for tensor in graph.tensors() if tensor.is_constant)
    return sum(map(len, compiled)) + plain


def _operator_names(names: list[str]) -> str:
    return " ".join(names) if len(names) <= _OPERATORS_NAMED else f"{len(names)} operators"
