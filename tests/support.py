"""What tests need from outside the repository. Without it they skip, which fails in CI."""

import importlib.util
import shutil
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
MODELS = ROOT / "models"
SHARED = ROOT.parent / "shared"
NPU_SIM = [sys.executable, "-m", "npu_sim"]


def shared(relative):
    """A path under ../shared. Call it inside the test, so that the test is collected everywhere."""
    path = SHARED / relative
    if not path.exists():
        pytest.skip(f"needs ../shared/{relative}")
    return path


def shared_names(pattern):
    """Test parameters: the paths under ../shared that match, or the pattern itself, which then skips."""
    return sorted(path.relative_to(SHARED).as_posix() for path in SHARED.glob(pattern)) or [pattern]


def program(name):
    found = shutil.which(name)
    if not found:
        pytest.skip(f"needs the program {name}")
    return found


def package(name):
    if importlib.util.find_spec(name) is None:
        pytest.skip(f"needs the package {name}")
