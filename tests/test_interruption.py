"""Ctrl-C, and packages that are not installed."""

import signal
import subprocess
import time

import pytest

from tests.support import MODELS, NPU_SIM, shared

MODEL = MODELS / "ds_cnn.tosa"
TFLITE = MODELS / "tiny_cnn_int8.tflite"
WITHOUT_EXTRAS = """
import sys
sys.modules.update(dict.fromkeys(["tflite_micro", "tosa_tools", "ethosu", "coremltools", "distributed"]))
"""


def test_ctrl_c_leaves_the_old_output_and_nothing_else(tmp_path):
    folder = tmp_path / "out"
    subprocess.run([*NPU_SIM, "run", MODEL, "--output-dir", folder], check=True, capture_output=True)
    before = {path: path.read_bytes() for path in folder.iterdir()}
    with (tmp_path / "samples.bin").open("wb") as stream:
        stream.truncate(48 * 48 * 3 * 200_000)
    arguments = ["run", MODEL, "--input", tmp_path / "samples.bin", "--dataset", "--output-dir", folder]
    with subprocess.Popen(
        [*NPU_SIM, *arguments],
        stderr=subprocess.PIPE,
        text=True,
        # A job in the background inherits an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            while not any(path.stat().st_size for path in folder.glob(".*.partial")):
                assert process.poll() is None, process.stderr.read()
                time.sleep(0.02)
            process.send_signal(signal.SIGINT)
            _, errors = process.communicate(timeout=60)
        finally:
            process.kill()
    assert process.returncode == 130 and "Traceback" not in errors
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.parametrize(
    ("extra", "arguments"),
    [
        ("tflm", lambda: ["check", TFLITE, "--against", "tflm"]),
        ("vela", lambda: ["estimate", TFLITE, "--target", "ethos-u55-128", "--compiler", "vela"]),
        ("coreml", lambda: ["inspect", shared("corpus/mil/silero_vad_int8.mlpackage")]),
    ],
)
def test_a_missing_extra_says_what_to_install(extra, arguments, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(WITHOUT_EXTRAS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    finished = subprocess.run([*NPU_SIM, *arguments()], capture_output=True, text=True, check=False)
    assert finished.returncode == 2 and "Traceback" not in finished.stderr
    assert f'pip install ".[{extra}]"' in finished.stderr
