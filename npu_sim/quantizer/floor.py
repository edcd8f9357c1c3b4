"""Holds a quantised model's outputs to an SQNR floor, and finds the layers that lose the signal."""

from npu_sim.quantizer.error_report import LayerError, QuantizationReport, TensorError

_HARMLESS_DB = 15.0
"""A fall that ends further than this above the floor is not what misses it."""
_LAYERS_NAMED = 5


def outputs_below(report: QuantizationReport, floor_db: float) -> list[TensorError]:
    """An output of indices or flags has no scale, and no SQNR that means anything."""
    return [each for each in report.outputs if each.scale is not None and each.sqnr_db < floor_db]


def losing_layers(report: QuantizationReport, floor_db: float) -> list[LayerError]:
    """Those that take the SQNR furthest below its lowest value so far, in the model's order."""
    lowest, falls = floor_db + _HARMLESS_DB, {}
    for layer in report.layers:
        if layer.sqnr_db < lowest:
            falls[layer], lowest = lowest - layer.sqnr_db, layer.sqnr_db
    largest = sorted(falls, key=falls.__getitem__, reverse=True)[:_LAYERS_NAMED]
    return [layer for layer in falls if layer in largest]
