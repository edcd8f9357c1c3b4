"""The rounding rules against Python's unbounded integers and exact fractions."""

import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from npu_sim.fixedpoint.floats import Ties, round_to_type, round_to_whole
from npu_sim.fixedpoint.rounding import Rounding, round_half_away, scale

HALF = Fraction(1, 2)


def up(exact):
    return math.floor(exact + HALF)


def away(exact):
    return up(exact) if exact >= 0 else -up(-exact)


def twice(second):
    return lambda product, shift: (
        second(Fraction(up(Fraction(product, 2**31)), 2 ** (shift - 31)))
        if shift > 31
        else up(Fraction(product, 2**shift))
    )


def once(rule):
    return lambda product, shift: rule(Fraction(product, 2**shift))


EXACT = {
    Rounding.SINGLE: once(up),
    Rounding.TRUNCATE: once(math.floor),
    Rounding.HALF_AWAY: once(away),
    Rounding.HALF_EVEN: once(round),
    Rounding.DOUBLE: twice(away),
    Rounding.DOUBLE_UP: twice(up),
}


def assert_exact(values, multiplier, shift, rounding):
    for value, result in zip(
        values, scale(np.array(values), multiplier, shift, rounding).tolist(), strict=True
    ):
        expected = EXACT[rounding](value * multiplier, shift)
        if abs(expected) < 2**61:
            assert result == expected, (value, multiplier, shift)
        else:
            assert abs(result) >= 2**60
            assert (result < 0) == (expected < 0)


@pytest.mark.parametrize("rounding", EXACT)
@pytest.mark.parametrize("bits", [8, 32, 48])
@given(data=st.data(), multiplier=st.integers(0, 2**31 - 1), shift=st.integers(0, 63))
def test_a_rule_is_exact(rounding, bits, data, multiplier, shift):
    low, high = -(2 ** (bits - 1)), 2 ** (bits - 1) - 1
    values = data.draw(st.lists(st.integers(low, high), max_size=6))
    assert_exact([*values, low, high, -1, 0], multiplier, shift, rounding)


@pytest.mark.parametrize("rounding", EXACT)
def test_a_rule_is_exact_around_ties(rounding):
    for shift in range(31, 64):
        tie = 2 ** (shift - 31)
        values = [odd * tie + step for odd in (-4097, -3, -1, 1, 3, 4097) for step in (-1, 0, 1)]
        assert_exact(values, 2**30, shift, rounding)


def test_double_rounding_can_overshoot():
    results = [
        int(scale(np.array(7984), 1583594044, 31 + 9, rule)) for rule in (Rounding.DOUBLE, Rounding.SINGLE)
    ]
    assert results == [12, 11]


def test_factors_broadcast_along_the_last_axis():
    assert scale(np.array([[8, 8], [-8, 2]]), [1, 3], [2, 1], Rounding.SINGLE).tolist() == [[2, 12], [-2, 3]]


def test_the_float_rules_differ_on_ties_and_in_precision():
    values = np.array([-5, -3, 3, 5, 2**25 + 2])
    assert scale(values, 1, 1, Rounding.FLOAT32_EVEN).tolist() == [-2, -2, 2, 2, 2**24]
    assert scale(values, 1, 1, Rounding.FLOAT64_AWAY).tolist() == [-3, -2, 2, 3, 2**24 + 1]


def test_floats_round_to_whole_numbers():
    values = np.array([-2.5, -0.5, np.nextafter(0.5, 0), 1.5, 2.5, np.inf])
    assert round_half_away(values).tolist() == [-3, -1, 0, 2, 3, np.inf]
    assert round_to_whole(values, Ties.EVEN).tolist() == [-2, 0, 0, 2, 2, np.inf]


def test_floats_round_to_their_type():
    values, half = np.array([2049.0, -2049.0, 2051.0, 2048.9, 1e6]), np.dtype(np.float16)
    assert round_to_type(values, half, Ties.EVEN).tolist() == [2048, -2048, 2052, 2048, np.inf]
    assert round_to_type(values, half, Ties.AWAY).tolist() == [2050, -2050, 2052, 2048, np.inf]
