"""Where 0.30 to 0.80 differ from 1.0. Expected values follow the older specifications' formulas."""

import struct

import flatbuffers
import numpy as np
import pytest

import npu_sim
from npu_sim.formats.tosa import legacy_schema
from tests.formats.tosa.support import assert_matches_reference, block, document, load_json, op, tensor

OLD, NEW = (0, 30), (0, 80)


def run(model, x, **more):
    inputs = {"x": np.asarray(x, model.inputs[0].dtype), **more}
    assert_matches_reference(model, inputs)
    return npu_sim.evaluate(model, inputs)["y"]


def unversioned(folder, graph, **options):
    """A binary as 0.60 and older wrote it."""
    builder = flatbuffers.Builder()
    root = document(graph, version=OLD) | {"version": {}}
    builder.Finish(legacy_schema.GRAPH_OF_BLOCKS.encode(builder, root))
    (folder / "old.tosa").write_bytes(builder.Output())
    return npu_sim.load(folder / "old.tosa", **options)


def transposed(out_pad, width):
    constants = [tensor("w", [1, 1, 2, 1], "INT8", [1, 10]), tensor("b", [1], values=[0])]
    for constant in constants:
        constant["data"] = bytes(constant["data"])
    shape = [1, 1, width, 1]
    operator = op("TRANSPOSE_CONV2D", "x w b", "y", out_pad=out_pad, stride=[1, 2], output_shape=shape)
    return block([operator], [tensor("x", [1, 1, 2, 1], "INT8"), tensor("y", shape), *constants])


@pytest.mark.parametrize(
    ("pad", "expected"), [(1, [10, 2, 20]), (1, [0, 1, 10, 2, 20]), (-1, [10, 2, 20]), (3, [20])]
)
def test_the_declared_shape_tells_whether_out_pad_crops(tmp_path, pad, expected):
    model = unversioned(tmp_path, transposed([0, 0, pad, 0], len(expected)))
    assert run(model, [[[[1], [2]]]]).ravel().tolist() == expected


def test_a_stated_version_decides_the_sign_of_out_pad(tmp_path):
    assert unversioned(tmp_path, transposed([0, 0, 1, 0], 3), tosa_version="0.30").outputs
    with pytest.raises(npu_sim.ModelError, match="is declared"):
        unversioned(tmp_path, transposed([0, 0, 1, 0], 3), tosa_version="0.40")


def test_fixed_point_resize(tmp_path):
    geometry = {"output_size": [1, 4], "stride": [4, 2], "offset": [0, -1], "shift": 2}
    operator = op("RESIZE", "x", "y", mode="BILINEAR", **geometry)
    graph = block([operator], [tensor("x", [1, 1, 2, 1], "INT8"), tensor("y", [1, 1, 4, 1])])
    found = run(load_json(tmp_path, graph, version=OLD), [[[[0], [8]]]])
    assert found.ravel().tolist() == [16 * value for value in (0, 2, 6, 8)]


def test_floating_point_resize(tmp_path):
    operator = op(
        "RESIZE", "x", "y", mode="NEAREST", output_size=[1, 4], stride_fp=[1, 0.333333], offset_fp=[0, 0]
    )
    graph = block([operator], [tensor("x", [1, 1, 2, 1], "FLOAT"), tensor("y", [1, 1, 4, 1], "FLOAT")])
    assert run(load_json(tmp_path, graph, version=OLD), [[[[3], [8]]]]).ravel().tolist() == [3, 3, 8, 8]


@pytest.mark.parametrize("spell", [float, lambda value: list(struct.pack("<f4x", value))])
def test_float_limits_as_numbers_or_bytes(tmp_path, spell):
    operator = op("CLAMP", "x", "y", min_fp=spell(-1.5), max_fp=spell(6))
    graph = block([operator], [tensor(name, [3], "FP16") for name in "xy"])
    assert run(load_json(tmp_path, graph, version=NEW), [-9, 2, 9]).tolist() == [-1.5, 2, 6]


def test_unsigned_interface_keeps_its_type(tmp_path):
    operator = op("RESCALE", "x", "y", input_zp=128, multiplier=[1 << 30], shift=[30], scale32=True)
    graph = block([operator], [tensor("x", [3], "UINT8"), tensor("y", [3], "INT8")])
    model = load_json(tmp_path, graph, version=OLD)
    assert model.inputs[0].dtype == np.uint8
    assert run(model, [0, 128, 255]).tolist() == [-128, 0, 127]


@pytest.mark.parametrize(("kind", "expected"), [("LEFT", [-4, 0]), ("RIGHT", [127, 0])])
def test_a_narrow_logical_shift_may_count_to_31(tmp_path, kind, expected):
    graph = block(
        [op(f"LOGICAL_{kind}_SHIFT", "x n", "y")], [tensor(name, [2], "INT8") for name in "xny"], "x n"
    )
    assert run(load_json(tmp_path, graph, version=NEW), [-2, -2], n=np.int8([1, 31])).tolist() == expected


def test_int16_fully_connected_then_rescale(tmp_path):
    operators = [
        op("FULLY_CONNECTED", "x w b", "sum"),
        op("RESCALE", "sum", "y", multiplier=[1 << 14], shift=[15], scale32=False),
    ]
    tensors = [tensor("x", [1, 2], "INT16"), tensor("sum", [1, 2], "INT48"), tensor("y", [1, 2], "INT16")]
    tensors += [tensor("w", [2, 2], "INT8", [1, 2, 3, 4]), tensor("b", [2], "INT48", [0, -100])]
    assert run(load_json(tmp_path, block(operators, tensors), version=NEW), [[100, 10]]).tolist() == [
        [60, 120]
    ]


def test_reshape_works_out_one_extent(tmp_path):
    graph = block([op("RESHAPE", "x", "y", new_shape=[-1, 2])], [tensor("x", [4]), tensor("y", [2, 2])])
    assert run(load_json(tmp_path, graph, version=NEW), [1, 2, 3, 4]).tolist() == [[1, 2], [3, 4]]


def test_an_int32_table_of_0_23_is_not_misread(tmp_path):
    halves = np.arange(-128, 0, dtype="<i4").view("<i2").tolist()
    graph = block([op("TABLE", "x", "y", table=halves)], [tensor(name, [1], "INT8") for name in "xy"])
    with pytest.raises(npu_sim.UnsupportedError, match=r"TOSA 0\.23"):
        unversioned(tmp_path, graph)
