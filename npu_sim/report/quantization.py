"""A quantised model's errors on the terminal."""

import re

from rich.console import RenderableType

from npu_sim.quantizer.error_report import QuantizationReport, TensorError
from npu_sim.report.folding import folded
from npu_sim.report.tables import short_name, table
from npu_sim.report.text import format_sqnr

_HEADERS = ("Type", "Scale", "Zero point", "SQNR", "Largest error", "Clipped")


def errors(report: QuantizationReport) -> list[RenderableType]:
    layers, notes = folded(
        report.layers,
        lambda layer: (layer.index, short_name(layer.name), layer.kind, *_cells(layer)),
        lambda layer: (layer.kind, re.sub(r"_?\d+", "", layer.name)),
        lambda block: _cells(min(block, key=lambda layer: layer.sqnr_db)),
    )
    ends = [
        (role, short_name(each.name), *_cells(each))
        for role, side in (("input", report.inputs), ("output", report.outputs))
        for each in side
    ]
    roundings = [
        f"Layer {layer.index} '{layer.name}' rounds to {layer.codes} codes; "
        f"{layer.codes_changed:.2%} of its results changed code."
        for layer in report.layers
        if layer.codes_changed is not None
    ]
    return [
        table(("#", "Layer", "Kind", *_HEADERS), layers, ("Layer", "Kind", "Type")),
        *(f"{note} A folded row has the figures of its worst layer." for note in notes),
        "",
        table(("Role", "Tensor", *_HEADERS), ends, ("Role", "Tensor", "Type")),
        "",
        *roundings,
        *(f"Warning: {collapse}" for collapse in report.collapses),
    ]


def _cells(error: TensorError) -> tuple[object, ...]:
    return (
        error.dtype or "fused",
        "" if error.scale is None else f"{error.scale:.6g}",
        "" if error.zero_point is None else error.zero_point,
        format_sqnr(error.sqnr_db),
        f"{error.max_error:.3g}",
        f"{error.clipped:.3%}" if error.clipped else "",
    )
