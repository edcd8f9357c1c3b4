"""Tables, and the fixed-point functions that fill them. The TFLite tests check their last bits."""

import numpy as np
import pytest

from npu_sim.fixedpoint import functions, tables


def test_an_int8_table_starts_at_the_lowest_code():
    table = np.array(tables.tabulate(lambda codes: -codes, 8))
    assert tables.lookup_int8(np.array([-128, -1, 127], np.int8), table).tolist() == [127, 1, -127]


@pytest.mark.parametrize("entries", [3, 33, 513])
def test_interpolation_is_exact(entries):
    rng = np.random.default_rng(entries)
    table = tables.thin_out(rng.integers(-32768, 32768, 513).astype(np.int16), entries)
    values, width = [-32768, 32767, *rng.integers(-32768, 32768, 500).tolist()], 65536 // (entries - 1)
    expected = []
    for value in values:
        index, part = divmod(value + 32768, width)
        expected.append((int(table[index]) * (width - part) + int(table[index + 1]) * part) * 128 // width)
    assert tables.interpolate_int16(np.array(values, np.int16), table).tolist() == expected


@pytest.mark.parametrize(
    ("fixed", "real", "largest"),
    [
        (functions.exp_of_negative, np.exp, 0),
        (functions.logistic, lambda x: 1 / (1 + np.exp(-x)), 15),
        (functions.tanh, np.tanh, 15),
    ],
)
def test_a_fixed_point_function_is_near_the_real_one(fixed, real, largest):
    raw = (np.linspace(-15, largest, 4001) * 2**27).astype(np.int64)
    np.testing.assert_allclose(fixed(raw, 4) / 2**31, real(raw / 2**27), rtol=0, atol=3e-7)


def test_the_inverse_square_root_is_near_the_real_one():
    values = np.unique(np.geomspace(1, 2**28, 500).astype(np.int64))
    multipliers, shifts = functions.inverse_sqrt(values)
    np.testing.assert_allclose(np.ldexp(multipliers.astype(float), -shifts), values**-0.5, rtol=1e-5)
