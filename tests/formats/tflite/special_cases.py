"""Seeded models with custom options, sparse constants or the schema's second table of options."""

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers

from tests.formats.tflite.cases import Draw


def custom(draw, kind, inputs, outputs, options):
    draw.operator(kind, inputs, outputs)
    if options:
        draw.subgraph.operators[-1].customOptions = list(flexbuffers.Dumps(options))
    return draw


def detection(seed, dtype="int8", **changes):
    """Quantised scores tie often. uint8 goes to the operator as it is, as in the first SSD models."""
    draw = Draw(seed, dtype)
    count, classes, most = draw.between(8, 90), draw.between(1, 5), draw.between(1, 12)
    middle, inputs = 128 * (dtype == "uint8"), []
    for depth, scale in (
        (draw.pick(4, 6), 1 / 64),
        (classes + draw.between(0, 1), draw.pick(1 / 128, 0.007)),
    ):
        # As after a LOGISTIC, uint8 scores have no zero point; with one, LiteRT's SIMD code rounds twice.
        meaning = (scale / 2, 0) if middle and inputs else (scale, middle)
        inputs.append(draw.source((1, count, depth), meaning))
        if dtype == "int8":
            draw.operator("DEQUANTIZE", inputs[-1:], [real := draw.tensor((1, count, depth), "float32")])
            inputs[-1] = real
    anchors = draw.rng.integers(40, 200, (count, 4))
    inputs.append(
        draw.constant(anchors, dtype, 1 / 255) if middle else draw.constant(anchors / 255, "float32")
    )
    shapes = [(1, most, 4), (1, most), (1, most), (1,)]
    options = {
        "max_detections": most,
        "max_classes_per_detection": 1,
        "detections_per_class": draw.between(1, most),
        "use_regular_nms": bool(seed % 2),
        "nms_score_threshold": draw.pick(-1.0, 0.25, 0.8, 0.95),
        "nms_iou_threshold": draw.pick(0.1, 0.3, 0.6),
        "num_classes": classes,
        **{"y_scale": 10.0, "x_scale": 9.0, "h_scale": 5.0, "w_scale": 4.1},
    }
    outputs = [draw.output(() if middle else shape, "float32") for shape in shapes]
    return custom(draw, "TFLite_Detection_PostProcess", inputs, outputs, options | changes)


def circular_buffer(seed, period=1):
    draw = Draw(seed, "int8")
    meaning, row, slots = draw.meaning(), draw.shape(2), draw.between(1, 4) if seed % 2 else 5
    source = draw.source((1, 1, *row), meaning)
    kept = draw.tensor((1, slots, *row), "int8", *meaning, variable=True)
    custom(draw, "CIRCULAR_BUFFER", [source], [kept], {"cycles_max": period} if seed % 2 else None)
    draw.operator("RELU", [kept], [draw.result((1, slots, *row))])
    return draw


def cumulative_sum(seed, dtype="int8"):
    draw = Draw(seed, dtype)
    shape = draw.shape()
    inputs = [draw.source(shape), draw.constant(draw.between(-len(shape), len(shape) - 1))]
    form = {"exclusive": bool(seed & 1), "reverse": bool(seed & 2)}
    draw.operator("CUMSUM", inputs, [draw.result(shape, draw.meaning(3))], "Cumsum", **form)
    return draw


def update_slice(seed, dtype="int8"):
    """The start is an input, and often out of range."""
    draw = Draw(seed, dtype)
    shape, meaning = draw.shape(), draw.meaning()
    part = [draw.pick(extent, draw.between(1, extent)) for extent in shape]
    inputs = [draw.source(shape, meaning), draw.source(part, meaning), draw.input([len(shape)], "int32")]
    draw.operator("DYNAMIC_UPDATE_SLICE", inputs, [draw.result(shape, meaning)])
    plain = draw.values
    draw.values = lambda shape, kind: plain(shape, kind) // 200 + 2 if kind == "int32" else plain(shape, kind)
    return draw


def densify(seed, dtype="float32"):
    """Any order of levels, each dense or compressed, and on odd seeds blocks along the last axis."""
    draw = Draw(seed, dtype)
    outer, block = draw.shape(draw.between(2, 4), 4), [draw.pick(2, 4)] * (seed % 2)
    rank, shape = len(outer), [*outer[:-1], outer[-1] * max(block, default=1)]
    sparsity, nodes = schema.SparsityParametersT(), 1
    sparsity.traversalOrder = [*range(rank + 1)] if block else draw.rng.permutation(rank).tolist()
    sparsity.blockMap, sparsity.dimMetadata = [rank - 1] * len(block), []
    for axis in sparsity.traversalOrder:
        level, extent = schema.DimensionMetadataT(), [*outer, *block][axis]
        if axis == rank or draw.pick(True, False):
            level.denseSize, nodes = extent, nodes * extent
        else:
            present = draw.rng.random((nodes, extent)) < 0.5
            present[0, -1] = True
            level.format, level.arraySegmentsType, level.arrayIndicesType = 1, 1, 3
            level.arraySegments = schema.Int32VectorT([0, *np.cumsum(present.sum(axis=1)).tolist()])
            level.arrayIndices = schema.Uint8VectorT(np.nonzero(present)[1].tolist())
            nodes = int(present.sum())
        sparsity.dimMetadata.append(level)
    meaning = draw.meaning()
    stored = draw.constant(draw.values([nodes]), dtype, *meaning)
    draw.subgraph.tensors[stored].shape, draw.subgraph.tensors[stored].sparsity = shape, sparsity
    draw.operator("DENSIFY", [stored], [dense := draw.tensor(shape, dtype, *meaning)])
    draw.operator("ADD", [draw.source(shape), dense], [draw.result(shape)], "Add")
    return draw


BUILDERS = (detection, circular_buffer, cumulative_sum, update_slice, densify)
