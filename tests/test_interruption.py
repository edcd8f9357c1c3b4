"""Ctrl-C and other signals, and packages that are not installed."""

import contextlib
import os
import signal
import subprocess
import time

import pytest

from tests.support import MODELS, NPU_SIM, shared

MODEL = MODELS / "ds_cnn.tosa"
TFLITE = MODELS / "tiny_cnn_int8.tflite"
WITHOUT_EXTRAS = """
import sys
sys.modules.update(dict.fromkeys(["tflite_micro", "tosa_tools", "coremltools", "distributed"]))
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_the_old_output_and_nothing_else(tmp_path, number):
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
            process.send_signal(number)
            _, errors = process.communicate(timeout=60)
        finally:
            process.kill()
    assert process.returncode == 128 + number and "Traceback" not in errors
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_the_workers_of_a_sweep_end_with_it(tmp_path, number):
    clocks = ",".join(map(str, range(100, 1100)))
    with subprocess.Popen(
        [*NPU_SIM, "sweep", MODEL, "--set", f"npu.clock_mhz={clocks}", "--workers", "2"],
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | {"NPU_SIM_CACHE": str(tmp_path)},
        start_new_session=True,
    ) as process:
        try:
            while not any(tmp_path.rglob("*.json")):
                assert process.poll() is None, process.stderr.read()
                time.sleep(0.02)
            process.send_signal(number)
            # The workers share this pipe, so it closes only when all of them have ended.
            _, errors = process.communicate(timeout=60)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    assert process.returncode in (128 + number, -signal.SIGKILL) and "Traceback" not in errors
    assert any(tmp_path.rglob("*.json"))


@pytest.mark.parametrize(
    ("extra", "arguments"),
    [
        ("tflm", lambda: ["check", TFLITE, "--against", "tflm"]),
        ("coreml", lambda: ["inspect", shared("corpus/mil/silero_vad_int8.mlpackage")]),
    ],
)
def test_a_missing_extra_says_what_to_install(extra, arguments, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(WITHOUT_EXTRAS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    finished = subprocess.run([*NPU_SIM, *arguments()], capture_output=True, text=True, check=False)
    assert finished.returncode == 2 and "Traceback" not in finished.stderr
    assert f'pip install ".[{extra}]"' in finished.stderr
