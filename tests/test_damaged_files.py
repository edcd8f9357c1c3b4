"""Seeded damage to every kind of input, by tools/fuzz, under its cap on memory and time."""

import random
import re
import subprocess
import sys

import numpy as np
import pytest

import npu_sim
from tests.support import ROOT, package, shared
from tools.fuzz import trial
from tools.fuzz.damage import damaged
from tools.fuzz.subjects import SUBJECTS

QUICK = {
    "tosa": 60,
    "tosa-json": 40,
    "tosa-interface": 15,
    "tflite": 25,
    "tflite-operators": 60,
    "c-arrays": 30,
    "onnx": 20,
    "mil-text": 40,
    "executorch": 40,
    "tensor-files": 120,
    "targets": 25,
    "logs": 40,
    "serial-replies": 6,
}
NEEDS = {"command-streams": "ethosu", "weight-streams": "ethosu", "mil-package": "coremltools"}


def fuzz(subject, folder, *arguments):
    shared("corpus")
    package(NEEDS.get(subject, "npu_sim"))
    command = [sys.executable, "-m", "tools.fuzz", subject, "--output-dir", folder, *map(str, arguments)]
    finished = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    traces = "".join(path.read_text() for path in folder.rglob("traceback.txt"))
    assert finished.returncode == 0, finished.stdout + finished.stderr + traces
    return tuple(map(int, re.search(r"(\d+) accepted, (\d+) refused", finished.stdout).groups()))


@pytest.mark.parametrize("subject", QUICK)
def test_a_sample_of_damage(subject, tmp_path):
    accepted, refused = fuzz(subject, tmp_path, "--trials", QUICK[subject], "--largest", 10_000)
    assert accepted + refused == QUICK[subject] and refused


@pytest.mark.long
@pytest.mark.parametrize("subject", SUBJECTS)
def test_much_damage(subject, tmp_path):
    accepted, refused = fuzz(subject, tmp_path, "--trials", 300)
    assert accepted + refused == 300 and accepted


def test_damage_is_seeded():
    content = bytes(range(200))
    first, second = ([damaged(content, random.Random(seed)) for seed in range(50)] for _ in range(2))
    assert first == second and len(set(first)) > 40


def spin():
    while True:
        pass


@pytest.mark.parametrize(
    ("use", "fault"),
    [
        (lambda: [][0], "IndexError"),
        (lambda: np.ones(trial.MEMORY_BYTES, np.uint8), "MemoryError"),
        (lambda: np.ones(1) / 0, "RuntimeWarning"),
        (lambda: sys.exit(3), "the code 3"),
        (spin, "TooSlow"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_trial_notices(use, fault, monkeypatch):
    monkeypatch.setattr(trial, "SECONDS", 1)
    assert fault in trial.attempt(use).fault


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_refusal_is_no_fault():
    outcome = trial.attempt(lambda: npu_sim.load("missing.tosa"))
    assert outcome.refusal.startswith("ModelError") and not outcome.fault
