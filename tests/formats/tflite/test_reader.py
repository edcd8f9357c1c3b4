"""The interface, shapes, state and subgraphs; and files that are wrong."""

import numpy as np
import pytest

import npu_sim
from tests.formats.tflite.cases import Draw, drawn
from tests.formats.tflite.support import assert_matches_runtime, saved
from tests.support import MODELS
from tools.examples import tflite_example

EXAMPLE = MODELS / tflite_example.NAME


def test_the_example_is_what_its_script_writes(tmp_path):
    tflite_example.write(tmp_path)
    assert (tmp_path / EXAMPLE.name).read_bytes() == EXAMPLE.read_bytes()


def test_each_operator_is_a_layer_and_each_result_has_an_origin():
    graph = npu_sim.load(EXAMPLE).graph
    assert [(layer.index, layer.name, layer.kind) for layer in graph.layers][2:4] == [
        (2, "pointwise", "CONV_2D"),
        (3, "residual", "ADD"),
    ]
    shown = [tensor for node in graph.nodes for tensor in node.outputs if tensor.origin]
    assert [tensor.name for tensor in shown] == [layer.name for layer in graph.layers]
    assert all(tensor.quantization and tensor.origin.index is not None for tensor in shown)


def test_uint8_stays_at_the_interface(tmp_path):
    draw = Draw(0, "uint8")
    draw.operator("RELU", [draw.source((4,), (0.5, 200))], [draw.result((4,), (0.25, 7))])
    model = npu_sim.load(saved(draw, tmp_path))
    ends = [(info.dtype, info.scale, info.zero_point) for info in model.inputs + model.outputs]
    assert ends == [(np.uint8, 0.5, 200), (np.uint8, 0.25, 7)]
    assert npu_sim.evaluate(model, {"t0": [0, 200, 201, 255]})["t1"].tolist() == [7, 7, 9, 117]


def test_interface_names_are_kept_and_made_unique(tmp_path):
    draw = Draw(0, "float32")
    first, second, third = (draw.input((2,), "float32", name=name) for name in ("x", "x", ""))
    inner, late = draw.tensor((2,), "float32", name="y"), draw.output((2,), "float32", name="y")
    early = draw.output((2,), "float32", name="y/add")
    draw.operator("ADD", [first, second], [inner], "Add", fusedActivationFunction=1)
    draw.operator("ADD", [inner, third], [late], "Add", fusedActivationFunction=1)
    draw.operator("NEG", [late], [early])
    draw.subgraph.outputs += [late, first, draw.constant([1, 2], "float32", name="fixed")]
    model = npu_sim.load(saved(draw, tmp_path))
    assert [info.name for info in model.inputs] == ["x", "x_1", "tensor_2"]
    results = npu_sim.evaluate(model, {"x": [1, 2], "x_1": [3, 4], "tensor_2": [5, 6]})
    assert list(results)[:2] == ["y", "y/add"]
    assert [value.tolist() for value in results.values()] == [[9, 12], [-9, -12], [9, 12], [1, 2], [1, 2]]


def _flattening():
    """As Keras flattens a batch of unknown size: the new shape is computed in the model."""
    draw = Draw(1, "int8")
    meaning = draw.meaning()
    image, flat = draw.source((-1, 3, 2), meaning), draw.tensor((-1, 6), "int8", *meaning)
    shape, batch, wanted = (draw.tensor(extents, "int32") for extents in ((3,), (), (2,)))
    draw.operator("SHAPE", [image], [shape], "Shape", outType=2)
    draw.operator(
        "STRIDED_SLICE",
        [shape, *map(draw.constant, ([0], [1], [1]))],
        [batch],
        "StridedSlice",
        shrinkAxisMask=1,
    )
    draw.operator("PACK", [batch, draw.constant(6)], [wanted], "Pack", valuesCount=2)
    draw.operator("RESHAPE", [image, wanted], [flat])
    weights, bias, output = draw.weights((4, 6), 0, meaning)
    draw.operator("FULLY_CONNECTED", [flat, weights, bias], [draw.result((-1, 4), output)], "FullyConnected")
    return draw


def test_shapes_bind_dynamic_dimensions(tmp_path):
    assert assert_matches_runtime(_flattening(), tmp_path).outputs[0].shape == (1, 4)
    model = assert_matches_runtime(_flattening(), tmp_path, "litert-reference", shapes={"t0": (5, 3, 2)})
    assert model.outputs[0].shape == (5, 4)
    with pytest.raises(npu_sim.ModelError, match=r"'t0' has the shape \[-1, 3, 2\].*\[5, 4, 2\]"):
        npu_sim.load(model.path, {"t0": (5, 4, 2)})


def test_operators_that_make_constants_or_are_rare(tmp_path):
    draw = Draw(1, "float32")
    x, square = draw.source((3, 3)), (3, 3)
    draw.operator("RANK", [x], [draw.output((), "int32")])
    draw.operator("RANGE", list(map(draw.constant, (2, 9, 3))), [draw.output((3,), "int32")])
    draw.operator("FILL", [draw.constant(square), draw.source(())], [draw.result(square)])
    draw.operator("ZEROS_LIKE", [x], [draw.result(square)])
    draw.operator("BROADCAST_ARGS", [draw.constant([4, 1]), draw.constant([3])], [draw.output((2,), "int32")])
    draw.operator("EMBEDDING_LOOKUP", [draw.constant([2, 0]), x], [draw.result((2, 3))])
    draw.operator("POW", [draw.constant(3, "float32"), x], [draw.result(square)])
    draw.operator("SELECT", [draw.input((3,), bool), x, draw.source(square)], [draw.result(square)])
    assert_matches_runtime(draw, tmp_path, "litert-reference")


def test_float16_and_quantised_weights_of_a_float_model(tmp_path):
    draw = Draw(1, "float32")
    x, wide = draw.source((1, 2)), draw.tensor((2, 2), "float32")
    draw.operator("DEQUANTIZE", [draw.constant([[1, 2], [3, 4]], "float16")], [wide])
    for weights in (wide, draw.constant([[2, 4], [12, 16]], "int8", [0.5, 0.25])):
        draw.operator("FULLY_CONNECTED", [x, weights, -1], [draw.result((1, 2))], "FullyConnected")
    results = npu_sim.evaluate(npu_sim.load(saved(draw, tmp_path)), {"t0": [[1, 10]]})
    assert [value.tolist() for value in results.values()] == [[[21, 43]]] * 2


def test_int4_weights(tmp_path):
    draw = drawn("CONV_2D", "int8", 0)
    weights = draw.subgraph.tensors[0]
    buffer, weights.type = draw.model.buffers[weights.buffer], 17
    buffer.data = np.frombuffer(npu_sim.ir.DType.INT4.pack(buffer.data.view(np.int8)), np.uint8)
    assert_matches_runtime(draw, tmp_path, emulated=True)


def test_int8_convolutions_ignore_the_zero_point_of_their_weights(tmp_path):
    draw = drawn("CONV_2D", "int8", 1)
    draw.subgraph.tensors[0].quantization.zeroPoint += 3
    assert_matches_runtime(draw, tmp_path)


def test_a_flat_softmax_of_many_classes_rounds_to_zero(tmp_path):
    """The runtimes abort here, on a shift of more than 31 bits."""
    draw = Draw(1, "int8")
    draw.operator(
        "SOFTMAX", [draw.source((1001,))], [draw.result((1001,), (1 / 256, -128))], "Softmax", beta=1.0
    )
    assert (npu_sim.evaluate(npu_sim.load(saved(draw, tmp_path)), {"t0": [5] * 1001})["t1"] == -128).all()


def test_a_transposed_convolution_takes_its_declared_shape(tmp_path):
    draw = drawn("TRANSPOSE_CONV", "int8", 1)
    draw.subgraph.operators[0].inputs[0] = draw.constant([0, 0, 0, 0])
    assert_matches_runtime(draw, tmp_path)


@pytest.mark.parametrize("emulated", [False, True])
def test_resource_variables_are_state(emulated, tmp_path):
    draw, meaning = Draw(1, "int8"), (0.5, 3)

    def handle():
        tensor = draw.tensor((), "int32")
        draw.subgraph.tensors[tensor].type = 13
        draw.operator("VAR_HANDLE", [], [tensor], "VarHandle", container="", sharedName="history")
        return tensor

    draw.operator("CALL_ONCE", [], [], "CallOnce", initSubgraphIndex=1)
    history, window = handle(), draw.result((4,), meaning)
    old, new = (draw.tensor((3,), "int8", *meaning) for _ in range(2))
    draw.operator("READ_VARIABLE", [history], [old])
    draw.operator("CONCATENATION", [old, draw.source((1,), meaning)], [window], "Concatenation")
    draw.operator("SLICE", [window, draw.constant([1]), draw.constant([3])], [new])
    draw.operator("ASSIGN_VARIABLE", [history, new], [])
    draw.begin_subgraph()
    draw.operator("ASSIGN_VARIABLE", [handle(), draw.constant([7, 8, 9], "int8", *meaning)], [])
    assert_matches_runtime(draw, tmp_path, emulated=emulated)
    operators = draw.model.subgraphs[0].operators
    operators.append(operators.pop(0))
    (state,) = npu_sim.load(saved(draw, tmp_path)).graph.states
    assert state.initial.tolist() == [7, 8, 9]


@pytest.mark.parametrize("emulated", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_if_and_while(seed, emulated, tmp_path):
    draw = Draw(seed, "float32")
    x, chosen = draw.source((3,)), draw.tensor((3,), "float32")
    draw.operator("IF", [draw.input((1,), bool), x], [chosen], "If", thenSubgraphIndex=1, elseSubgraphIndex=2)
    ends = [draw.input((1,), "int32"), chosen], [draw.output((1,), "int32"), draw.result((3,))]
    draw.operator("WHILE", *ends, "While", condSubgraphIndex=3, bodySubgraphIndex=4)
    for kind in ("NEG", "SQUARE"):
        draw.begin_subgraph()
        draw.operator(kind, [draw.source((3,))], [draw.result((3,))])
    draw.begin_subgraph()
    draw.operator("LESS", [draw.input((1,), "int32"), draw.constant([1500])], [draw.output((1,), bool)])
    draw.source((3,))
    draw.begin_subgraph()
    draw.operator(
        "ADD", [draw.input((1,), "int32"), draw.constant([400])], [draw.output((1,), "int32")], "Add"
    )
    draw.operator("SIN", [draw.source((3,))], [draw.result((3,))])
    assert_matches_runtime(draw, tmp_path, "litert-reference", emulated=emulated)


def test_unsupported_operators_are_all_listed(tmp_path):
    draw = Draw(0, "float32")
    x = draw.source((4,))
    for kind in ("UNIQUE", "RELU", "MyKernel"):
        draw.operator(kind, [x], [draw.output((4,), "float32", name=kind.lower())])
    with pytest.raises(npu_sim.UnsupportedError) as caught:
        npu_sim.load(saved(draw, tmp_path))
    assert str(caught.value).splitlines()[1:] == [
        "  layer 0 'unique' (UNIQUE): this operator is not supported",
        "  layer 2 'mykernel' (MyKernel): this operator is not supported",
    ]


def test_an_unknown_arithmetic_lists_the_known():
    with pytest.raises(npu_sim.Error, match=r"no arithmetic 'tflite'.*tflm, litert-reference"):
        npu_sim.load(EXAMPLE, arithmetic="tflite")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda d: setattr(d.subgraph.operators[0].builtinOptions, "strideH", 0),
            r"layer 0 .*stride must be at least 1",
        ),
        (
            lambda d: setattr(d.subgraph.tensors[3], "shape", [1, 99, 1, 1]),
            r"layer 0 .*is declared \[1, 99, 1, 1\]",
        ),
        (lambda d: setattr(d.subgraph.tensors[3], "quantization", None), r"layer 0 .*output needs a scale"),
        (
            lambda d: setattr(d.subgraph.tensors[2].quantization, "scale", [-1.0]),
            r"'t2' must have a positive",
        ),
        (lambda d: setattr(d.subgraph.tensors[2], "type", 5), r"'t2' has the type STRING"),
        (lambda d: setattr(d.model.buffers[1], "data", [1]), r"'t0' is int8.*its buffer has 1"),
        (
            lambda d: setattr(d.subgraph.operators[0], "inputs", [2, 77]),
            r"refers to tensor 77, but has only 4",
        ),
        (lambda d: setattr(d.subgraph, "inputs", []), r"'t2' is read, but"),
    ],
)
def test_a_broken_rule_is_named(damage, message, tmp_path):
    draw = drawn("CONV_2D", "int8", 1)
    damage(draw)
    with pytest.raises(npu_sim.ModelError, match=message):
        npu_sim.load(saved(draw, tmp_path))


def test_a_truncated_file_is_refused(tmp_path):
    content, path = EXAMPLE.read_bytes(), tmp_path / "cut.tflite"
    for length in (0, 7, 8, *range(40, len(content) - 8, 211)):
        path.write_bytes(content[:length])
        with pytest.raises(npu_sim.ModelError, match=r"cut.tflite is (not a TFLite file|damaged)"):
            npu_sim.load(path)
