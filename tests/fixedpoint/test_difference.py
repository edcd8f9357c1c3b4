import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from npu_sim.fixedpoint.difference import Difference

INT64 = st.integers(-(2**63), 2**63 - 1)


def test_figures():
    difference = Difference()
    assert difference.add(np.int8([-128, 4, 5]), np.int8([127, 4, 5]), zero_point=4) == 1
    assert (difference.elements, difference.largest_error) == (3, 255)
    assert difference.sqnr_db == pytest.approx(10 * np.log10((123**2 + 1) / 255**2))


def test_nan_equals_only_nan():
    floats = Difference.between(np.float16([np.nan, np.inf, 1]), np.float16([np.nan, np.inf, np.nan]))
    assert (floats.differing, floats.to_dict()["largest_error"]) == (1, None)


def test_an_unknown_element_differs_and_adds_no_error():
    found = Difference.between(np.int8([9, 1, 2]), np.int64([0, 1, 2]), unknown=[True, False, True])
    assert (found.differing, found.largest_error, found.first.coordinate) == (2, 0, (0,))


@given(st.lists(st.tuples(INT64, INT64), min_size=1, max_size=8), st.integers(0, 3))
def test_integers_of_any_size_agree_with_python(pairs, allowed):
    ours, theirs = np.array(pairs, np.int64).T
    errors = [abs(a - b) for a, b in pairs if abs(a - b) > allowed]
    found = Difference.between(ours, theirs, allowed)
    assert (found.differing, found.largest_error) == (len(errors), max(errors, default=0))
