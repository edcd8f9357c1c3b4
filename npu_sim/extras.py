"""Imports of optional packages, with a message that says what to install."""

import importlib
from types import ModuleType

from npu_sim.errors import UnavailableError


def missing_extra(what: str, extra: str) -> UnavailableError:
    return UnavailableError(
        f"{what} is not installed. It comes with npu-sim's '{extra}' extra: "
        f'in the npu-sim folder, run: pip install ".[{extra}]"'
    )


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise missing_extra(module, extra) from error
