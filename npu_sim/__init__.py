"""npu-sim: a bit-exact, cycle-approximate NPU emulator."""

import importlib
from typing import TYPE_CHECKING, Any

from npu_sim.errors import *  # noqa: F403

if TYPE_CHECKING:
    from npu_sim.model import Model, TensorInfo, evaluate, evaluate_layers, load

__version__ = "0.1.0"

# Imported on first use, so that the command line starts at once.
_HOMES = {
    "Model": "model",
    "TensorInfo": "model",
    "evaluate": "model",
    "evaluate_layers": "model",
    "load": "model",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'npu_sim' has no attribute '{name}'")
    return getattr(importlib.import_module(f"npu_sim.{_HOMES[name]}"), name)
