"""Accumulators, multipliers, packing and the datapath's limits."""

from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from npu_sim.errors import TargetError
from npu_sim.fixedpoint import packing
from npu_sim.fixedpoint.accumulator import Overflow, bits_needed, narrow
from npu_sim.fixedpoint.datapath import Datapath
from npu_sim.fixedpoint.multiplier import shorten, to_multiplier


@pytest.mark.parametrize("bits", [2, 24, 32, 48, 64])
@given(st.lists(st.integers(-(2**62), 2**62), max_size=6))
def test_an_accumulator_wraps_or_saturates_and_counts(bits, drawn):
    limit = 2 ** (bits - 1)
    sums = [*drawn, -limit, limit - 1, *([limit, -limit - 1] if bits < 64 else [])]
    expected = {
        Overflow.WRAP: [(value + limit) % (2 * limit) - limit for value in sums],
        Overflow.SATURATE: [min(max(value, -limit), limit - 1) for value in sums],
    }
    for overflow, values in expected.items():
        held, count = narrow(np.array(sums), bits, overflow)
        assert (held.tolist(), count) == (values, sum(not -limit <= value < limit for value in sums))


def test_bits_needed():
    assert [bits_needed(*ends) for ends in ((0, 0), (-128, 127), (-129, 0), (0, 128))] == [1, 8, 9, 9]


@pytest.mark.parametrize("bits", [16, 32])
@given(st.floats(1e-9, 1e3))
def test_a_multiplier_is_normalised_and_nearest(bits, real):
    multiplier, shift = to_multiplier(real, bits)
    assert 2 ** (bits - 2) <= multiplier < 2 ** (bits - 1)
    assert abs(Fraction(real) * 2**shift - multiplier) <= Fraction(1, 2)


def test_multipliers_at_the_edges():
    assert to_multiplier(1 - 2**-40) == (2**30, 30)
    assert to_multiplier(2**-40) == (2**22, 62)
    assert to_multiplier(0)[0] == 0


def test_a_short_multiplier_keeps_the_leading_bits():
    multipliers, shifts = shorten(np.array([0x40008000, 2**31 - 1, 5]), np.array([40, 40, 3]), 16)
    assert (multipliers.tolist(), shifts.tolist()) == ([0x4001, 0x4000, 5], [24, 23, 3])


def test_a_scale_too_large_for_a_short_multiplier_shifts_left():
    multipliers, shifts = shorten(np.array([2**30]), np.array([11]), 16)
    assert (multipliers.tolist(), shifts.tolist()) == ([2**14], [-5])


@given(
    st.integers(0, 53).flatmap(lambda n: st.integers(2**n // 2, 2**n)),
    st.integers(0, 130),
    st.integers(2, 32),
)
def test_a_short_multiplier_is_the_nearest(multiplier, shift, bits):
    short, shorter = (int(each) for each in shorten(np.array(multiplier), np.array(shift), bits))
    unit = Fraction(2) ** max(max(multiplier.bit_length() - bits + 1, 0) - shift, -63)
    assert 0 <= short < 2 ** (bits - 1)
    assert shorter <= 63
    assert abs(short / Fraction(2) ** shorter - Fraction(multiplier, 2**shift)) <= unit / 2


@given(st.lists(st.integers(-8, 7)))
def test_int4_puts_the_first_value_in_the_low_nibble(values):
    packed = packing.pack_int4(np.array(values, np.int8))
    number = sum((value & 15) << 4 * at for at, value in enumerate(values))
    assert packed == number.to_bytes((len(values) + 1) // 2, "little")
    assert packing.unpack_int4(packed, len(values)).tolist() == values


@given(st.lists(st.integers(-(2**47), 2**47 - 1)))
def test_int48_is_six_little_endian_bytes(values):
    packed = packing.pack_int48(np.array(values, np.int64))
    assert packed == b"".join(value.to_bytes(6, "little", signed=True) for value in values)
    assert packing.unpack_int48(packed, len(values)).tolist() == values


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("accumulator_bits", 65),
        ("multiplier_bits", 1),
        ("table_entries", 100),
        ("rounding", "up"),
        ("overflow", "trap"),
    ],
)
def test_a_datapath_names_a_wrong_field(field, value):
    with pytest.raises(TargetError, match=f"datapath.{field} must be .*{value}"):
        Datapath(**{field: value})
