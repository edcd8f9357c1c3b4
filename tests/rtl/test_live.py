"""Both live examples pass, and fail with a planted bug."""

import os
import subprocess
import sys

import pytest

from tests.support import ROOT, package, program


@pytest.mark.parametrize("is_planted", [False, True])
@pytest.mark.parametrize(("example", "simulator"), [("cocotb", "iverilog"), ("dpi", "verilator")])
def test_a_live_example(example, simulator, is_planted, tmp_path):
    package("cocotb")
    program(simulator)
    settings = [f"PYTHON={sys.executable}", f"BUILD={tmp_path}", *["PLANT_BUG=1"] * is_planted]
    # cocotb's runner behaves otherwise if it finds itself inside pytest.
    environment = {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"}
    command = [program("make"), "-C", ROOT / "tools/rtl/live", example, *settings]
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    said = done.stdout + done.stderr
    assert bool(done.returncode) == is_planted, said
    assert ("'rescale' is" if is_planted else "transactions matched") in said
