import subprocess
import sys

import pytest

from tests.support import ROOT, program


@pytest.mark.long
def test_cortex_m55_firmware_matches_and_a_changed_weight_is_traced(tmp_path):
    program("qemu-system-arm")
    program("arm-none-eabi-gcc")
    command = [
        program("make"),
        "-C",
        ROOT / "tools/firmware",
        f"PYTHON={sys.executable}",
        f"BUILD={tmp_path}",
    ]
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    assert "equals the board bit for bit; compared 3 samples" in printed
    assert "is 'latent'" in printed
