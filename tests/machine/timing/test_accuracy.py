"""The built-in targets against the published measurements, on the programs that were measured."""

from statistics import median

import pytest

from tests.support import ROOT, shared

pytestmark = pytest.mark.long


@pytest.fixture
def data(monkeypatch):
    shared("cycles/networks.csv")
    monkeypatch.syspath_prepend(ROOT / "tools")
    import fit_timing_data

    return fit_timing_data


def test_the_shipped_constants_match_the_measurements(data):
    from fit_timing import predicted

    rows = data.read_rows()

    def errors(*sets, family="u"):
        chosen = [row for row in rows if row["set"] in sets and row.family.startswith(family)]
        return [abs(predicted(row, {}) / row.cycles - 1) for row in chosen]

    throttled = errors("fvp", "fpga")
    assert len(throttled) >= 60
    assert median(throttled) <= 0.05
    assert sum(error <= 0.15 for error in throttled) >= 0.9 * len(throttled)
    assert all(median(errors("fvp", "fpga", family=family)) <= 0.08 for family in ("u55", "u65", "u85"))
    assert all(median(errors(name)) <= 0.10 for name in ("fvp-ideal", "fvp-sweep", "fpga-op"))
    assert max(errors("mlperf")) <= 0.15
