"""Vela's raw output for a model."""

import subprocess
import sys


def compiled_raw(model, folder, *arguments):
    command = [sys.executable, "-m", "ethosu.vela", model, "--output-format", "raw", "--output-dir", folder]
    subprocess.run([*command, *arguments], check=True, capture_output=True)
    (path,) = folder.glob("*.npz")
    return path
