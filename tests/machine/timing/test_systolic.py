import csv

import npu_sim
from npu_sim.machine.timing.block_config import with_best_block
from npu_sim.machine.timing.estimate import estimate_program
from npu_sim.machine.timing.mac_array import array_time
from tests.machine.timing.programs import convolution, program
from tests.support import shared

DATAFLOWS = {"ws": "weight-stationary", "os": "output-stationary", "is": "input-stationary"}


def scalesim_rows():
    """SCALE-Sim gives the last cycle's index, and does not drain outputs. Both are undone here."""
    for row in csv.DictReader(shared("cycles/scalesim-gemm.csv").read_text().splitlines()):
        rows, columns, m, n, k, last = (int(row[name]) for name in ("R", "C", "M", "N", "K", "cycles"))
        draining = -(-m // rows) * -(-n // columns) * rows if row["dataflow"] == "os" else 0
        array = {"dataflow": DATAFLOWS[row["dataflow"]], "rows": rows, "columns": columns}
        yield npu_sim.load_target("systolic-32x32", {"npu.array": array}), (m, n, k), last + 1 + draining


def test_the_array_reproduces_scalesim():
    cases = list(scalesim_rows())
    assert len(cases) == 120
    for target, (m, n, k), cycles in cases:
        work = with_best_block(convolution((1, m, n), k).work, target)
        assert array_time(work, target.npu).active == cycles, (target.npu.array, work)


def test_a_fold_loads_streams_and_drains():
    estimate = estimate_program(
        program([convolution((1, 100, 64), 32)]), npu_sim.load_target("systolic-32x32")
    )
    assert estimate.causes["mac"] == 2 * (32 + 100 + 32 + 32 - 2)
