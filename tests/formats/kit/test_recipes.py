"""What the shared recipes offer beyond the forms that the TFLite tests reach."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from npu_sim.formats.kit import geometry, movement, resizing
from npu_sim.formats.kit.expression import Expr
from npu_sim.ir import Context, DType, GraphBuilder, ops
from npu_sim.ir.ops.interpreter import run_graph

IMAGE = np.arange(2 * 5 * 6 * 4, dtype=np.int32).reshape(2, 5, 6, 4).astype(np.int16)


def lowered(recipe, *arguments, **options):
    """The result on IMAGE, and the operators."""
    builder = GraphBuilder()
    x = Expr(builder, builder.input("x", IMAGE.shape, DType.INT16))
    graph = builder.finish([recipe(x, *arguments, **options).tensor])
    return run_graph(graph, [IMAGE], Context())[0], [type(node.operator) for node in graph.nodes]


_BOUND = st.none() | st.integers(-7, 7)


@given(st.tuples(*[st.builds(slice, _BOUND, _BOUND, st.sampled_from([1, 1, 2, 3, -1, -4]))] * 4))
def test_a_strided_slice_is_numpys(slices):
    np.testing.assert_array_equal(lowered(movement.strided_slice, slices)[0], IMAGE[slices])


@pytest.mark.parametrize("indices", [[-1, 0], [[1, 2], [3, 4]], 3])
def test_a_gather_is_numpys_take(indices):
    result, _ = lowered(lambda x: movement.gather(x, x.constant(indices, DType.INT64), 2))
    np.testing.assert_array_equal(result, IMAGE.take(indices, 2))


def test_channel_major_depth_to_space():
    expected = IMAGE.reshape(2, 5, 6, 1, 2, 2).transpose(0, 1, 4, 2, 5, 3).reshape(2, 10, 12, 1)
    np.testing.assert_array_equal(lowered(movement.depth_to_space, 2, channel_major=True)[0], expected)


@pytest.mark.parametrize(
    ("rows", "operator"), [([0, 0, 1, 1, 2, 2, 3, 3, 4, 4], ops.Resize), ([0, 4, 4], ops.Gather)]
)
def test_nearest_resizing_gathers_only_where_it_must(rows, operator):
    result, operators = lowered(resizing.resize_nearest, [np.array(rows), np.arange(6)])
    np.testing.assert_array_equal(result, IMAGE[:, rows])
    assert operator in operators


def test_same_padding_puts_an_odd_element_where_asked():
    assert geometry.same_padding((6, 5), (3, 2), (2, 1), (1, 2)) == (0, 1, 1, 1)
    assert geometry.same_padding((6,), (3,), (2,), (1,), extra_first=True) == (1, 0)


def test_constants_fold():
    builder = GraphBuilder()
    result = movement.mirror_pad(
        Expr(builder, builder.constant([1, 2, 3], DType.INT8)), (2, 1), repeat_edge=False
    )
    assert result.data.tolist() == [3, 2, 1, 2, 3, 2]
    assert not builder.finish([]).nodes
