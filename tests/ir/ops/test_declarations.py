"""Every operator declares its work and its access pattern, and the pattern agrees with its arithmetic."""

import inspect
import itertools

import numpy as np
import pytest

from npu_sim.fixedpoint.accumulator import Accumulator, Overflow
from npu_sim.fixedpoint.interpolation import LookupTable
from npu_sim.fixedpoint.stages import PipelineStage
from npu_sim.ir import Context, DType, EngineKind, GraphBuilder, Primitive, TensorType, WorkClass, access, ops
from npu_sim.ir.access import AxisKind
from npu_sim.ir.ops.float32_sum import Float32Sum
from npu_sim.kernels.batch.batched import run_nodes

EXPORTED = [kind for kind in map(vars(ops).get, ops.__all__) if "name" in vars(kind)]
PRIMITIVES = [kind for kind in EXPORTED if kind not in (ops.CondIf, ops.WhileLoop)] + [Float32Sum]

MAP = (2, 7, 5, 4)
WINDOW = {"stride": (2, 1), "pad": (1, 1, 0, 2)}
ARRAY = {"engine": "npu", "accumulator": Accumulator(7, Overflow.SATURATE, saturates_each_addition=True)}


def stage(kind, **fields):
    return {"engine": "npu", "stage": PipelineStage("s", kind, **fields)}


# The attributes and input shapes of each operator that cannot be built bare, or does not take equal maps.
EXAMPLES = {
    ops.Conv2d: (WINDOW | {"dilation": (2, 1)}, [MAP, (3, 3, 3, 4), (3,)]),
    ops.Conv3d: ({"pad": (1, 0, 0, 1, 1, 1)}, [(2, 3, 4, 3, 2), (3, 2, 2, 3, 2), (1,)]),
    ops.DepthwiseConv2d: (WINDOW, [MAP, (3, 3, 4, 2), (8,)]),
    ops.TransposeConv2d: ({"stride": (2, 3), "out_pad": (-1, 1, 0, -1)}, [(2, 3, 2, 4), (3, 3, 4, 4), (3,)]),
    ops.MatMul: ({}, [(2, 3, 4), (2, 4, 5)]),
    ops.MaxPool2d: (WINDOW | {"kernel": (3, 3)}, [MAP]),
    ops.AvgPool2d: (WINDOW | {"kernel": (3, 3)}, [MAP]),
    ops.Resize: ({"scale": (4, 2, 3, 1), "offset": (-1, 0), "border": (1, 0), "bilinear": True}, [MAP]),
    ops.Gather: ({}, [(2, 5, 3), (2, 4)]),
    ops.Scatter: ({}, [(2, 5, 3), (2, 4), (2, 4, 3)]),
    ops.DetectionPostProcess: (
        {"count": 3, "scales": (9, 9, 5, 5), "score_threshold": 2, "iou_threshold": 0.5},
        [(2, 5, 4), (2, 5, 3), (2, 5, 4)],
    ),
    ops.Concat: ({"axis": 1}, [MAP, (2, 1, 5, 4), MAP]),
    ops.Reverse: ({"axis": 1}, [MAP]),
    ops.Transpose: ({"perms": (2, 0, 3, 1)}, [MAP]),
    ops.Pad: ({"padding": (0, 0, 3, 1, 0, 2, 1, 0)}, [MAP]),
    ops.Reshape: ({"shape": (14, 20)}, [MAP]),
    ops.Slice: ({"start": (0, 1, 2, 0), "size": (2, 3, 2, 4)}, [MAP]),
    ops.Tile: ({"multiples": (1, 2, 1, 2)}, [MAP]),
    ops.ArgMax: ({"axis": 1}, [MAP]),
    ops.ArgSort: ({"axis": 1, "descending": True}, [MAP]),
    ops.Clamp: ({"low": 2, "high": 5}, [MAP]),
    ops.Table: ({"entries": tuple(range(127, -129, -1))}, [MAP]),
    ops.Cast: ({"dtype": DType.FP32}, [MAP]),
    ops.Rescale: ({"dtype": DType.INT8, "multiplier": (3, 5, 7, 9), "shift": (2,) * 4}, [MAP]),
    ops.Quantize: ({"dtype": DType.INT8, "scale": 0.5}, [MAP]),
    ops.Dequantize: ({"scale": 0.5}, [MAP]),
    ops.ArrayConv2d: (ARRAY | WINDOW | {"pad_value": -9}, [MAP, (3, 2, 3, 4)]),
    ops.ArraySum: (ARRAY, [MAP]),
    ops.StageShift: (stage("shift") | {"shift": 1}, [MAP]),
    ops.StageAlu: (stage("alu"), [MAP, (1, 1, 1, 4)]),
    ops.StageMultiply: (stage("multiply"), [MAP, MAP]),
    ops.StageRelu: (stage("relu"), [MAP]),
    ops.StageConvert: (stage("convert") | {"dtype": DType.INT8, "scale": 3}, [MAP]),
    ops.StageTable: (stage("table", entries=(3,)) | {"tables": (LookupTable((9, 2, 7), 0, 1),)}, [MAP]),
    ops.StagePool: (
        stage("pool") | WINDOW | {"function": "average", "kernel": (2, 3), "pad_value": 9},
        [MAP],
    ),
}


def example(kind):
    """The operator and the types of its inputs."""
    bare = {"axis": 1} if issubclass(kind, ops.Reduction) else {}
    attributes, shapes = EXAMPLES.get(kind) or (bare, [MAP, (2, 1, 5, 1), MAP][: kind.arity])
    dtype = next(
        each
        for each in (*kind.tosa_types, *kind.extra_types)
        if each not in (DType.INT4, DType.BOOL) or len(kind.tosa_types) == 1
    )
    dtypes = [dtype] * len(shapes)
    if issubclass(kind, ops.Weighted) and kind.arity == 3:
        dtypes[2] = DType.INT32
    elif kind in (ops.Gather, ops.Scatter):
        dtypes[1] = DType.INT32
    elif kind is ops.Select:
        dtypes[0] = DType.BOOL
    return kind(**attributes), list(map(TensorType, shapes, dtypes))


def values_for(types, rng):
    """Small positive numbers, which are also valid as divisors, shifts and indices."""
    ends = {DType.BOOL: (0, 2)}
    return [rng.integers(*ends.get(t.dtype, (1, 5)), t.shape).astype(t.dtype.numpy) for t in types]


def lacks(kind):
    """What an operator has yet to declare."""
    if inspect.isabstract(kind):
        return sorted(kind.__abstractmethods__)
    try:
        operator, types = example(kind)
    except TypeError:
        return ["an entry in EXAMPLES"]
    pattern = operator.access_pattern([each.shape for each in types])
    kinds = {each.kind for axes in pattern for each in axes}
    slides = operator.work.has_weights or operator.work in (WorkClass.POOL, WorkClass.MAX_POOL)
    reduces = operator.work in (WorkClass.CONVOLUTION, WorkClass.MATMUL, WorkClass.REDUCTION)
    has = {
        "a dependence for each axis of each input": [tuple(each.extent for each in axes) for axes in pattern]
        == [each.shape for each in types],
        "for_tile": kinds.isdisjoint({AxisKind.WINDOWED, AxisKind.MAPPED})
        or kind.for_tile is not Primitive.for_tile,
        "work that agrees with its windowed axes": slides == (AxisKind.WINDOWED in kinds),
        "work that agrees with its reduced axes": reduces == (AxisKind.REDUCED in kinds),
    }
    return [what for what, holds in has.items() if not holds]


def test_no_operator_lacks_a_declaration():
    assert {kind.name: missing for kind in PRIMITIVES if (missing := lacks(kind))} == {}


def test_what_an_operator_lacks_is_listed():
    class Bare(Primitive):
        infer = compute = None

    class Mistimed(ops.Abs):
        work = WorkClass.POOL

    class Untiled(ops.Abs):
        def access_pattern(self, inputs):
            return [access.shifted(inputs[0], (0, 1, 0, 0))]

    assert lacks(Bare) == ["access_pattern", "work"]
    assert lacks(Mistimed) == ["work that agrees with its windowed axes"]
    assert lacks(Untiled) == ["for_tile"]
    with pytest.raises(NotImplementedError, match="no for_tile"):
        Untiled().for_tile((), (), Untiled().access_pattern([MAP])[0])


def test_every_kind_of_engine_has_operators():
    assert {example(kind)[0].work.engine for kind in PRIMITIVES} == set(EngineKind)


def sliced(values, box):
    return values[tuple(slice(span.start, span.stop) for span in box)]


@pytest.mark.parametrize("kind", PRIMITIVES)
def test_a_tile_needs_only_what_the_access_pattern_names(kind):
    (operator, types), rng = example(kind), np.random.default_rng(0)
    (result,), inputs = operator.output_types(types), values_for(types, rng)
    expected = operator.compute(Context(), inputs, result)
    pattern = operator.access_pattern([each.shape for each in types])
    granules = access.granules(pattern, result.shape)
    cuts = [
        [range(*ends) for ends in itertools.combinations(range(0, extent + 1, granule), 2)]
        for extent, granule in zip(result.shape, granules, strict=True)
    ]
    for _ in range(30):
        box = tuple(spans[rng.integers(len(spans))] for spans in cuts)
        sources = [tuple(each.span(box) for each in axes) for axes in pattern]
        tile = operator.for_tile(box, sources[0], pattern[0])
        made = tile.compute(
            Context(), list(map(sliced, inputs, sources)), TensorType(tuple(map(len, box)), result.dtype)
        )
        np.testing.assert_array_equal(made, sliced(expected, box), err_msg=str(box))


@pytest.mark.parametrize("kind", PRIMITIVES)
def test_a_batch_takes_one_call_and_gives_each_sample_its_own_result(kind, monkeypatch):
    (operator, types), rng, builder = example(kind), np.random.default_rng(0), GraphBuilder()
    varying = 1 if operator.work.has_weights else len(types)
    constants = values_for(types[varying:], rng)
    inputs = [builder.input(f"x{at}", each.shape, each.dtype) for at, each in enumerate(types[:varying])]
    held = [
        builder.constant(value, each.dtype) for value, each in zip(constants, types[varying:], strict=True)
    ]
    result = builder.add(operator, *inputs, *held)
    samples = [values_for(types[:varying], rng) for _ in range(3)]
    expected = [operator.compute(Context(), sample + constants, result.type) for sample in samples]
    values = dict(zip(inputs, map(np.stack, zip(*samples, strict=True)), strict=True))
    monkeypatch.delattr("npu_sim.kernels.batch.batched.run_node")  # It would run the samples one at a time.
    run_nodes(builder.finish([result]).nodes, values, len(samples), Context(), {result})
    np.testing.assert_array_equal(values[result], expected)
