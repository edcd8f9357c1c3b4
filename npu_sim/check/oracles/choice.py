"""Chooses the oracle when the user names none: the format's own or, without it, one of the base install."""

import importlib.util
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from npu_sim.check.oracles.base import Oracle
from npu_sim.check.oracles.registry import open_oracle
from npu_sim.errors import UnavailableError
from npu_sim.formats.values import random_inputs
from npu_sim.model import Model

_LITERT_ARITHMETICS = ("litert-reference", "litert-optimised", "xnnpack")
"""Each is also the name of the oracle that it follows."""
_EXPORT = "onnxruntime ran npu-sim's export of the graph, which checks the arithmetic but not the reading"


class OracleChoice(NamedTuple):
    open: Callable[[], Oracle]
    model: Model
    """The model to compare. It was read again if the oracle needs another arithmetic."""
    notes: tuple[str, ...] = ()
    """Why this is not the format's own oracle, and what the check then shows."""


def choose_oracle(model: Model, *, is_compiled: bool = False) -> OracleChoice:
    """`is_compiled` says that the program under test is Vela's, whose rounding cannot be changed."""
    if model.format == "tflite":
        lack = _without_tflite_micro(model)
        return _in_place_of_tflite_micro(model, lack, is_compiled) if lack else _named("tflm", model)
    if model.format == "onnx":
        return _named("onnxruntime", model)
    if model.format != "tosa":
        return _exported(model, "The format's own runtime is not among the oracles")
    from npu_sim.check.oracles.tosa_ref import tosa_tool

    try:
        tosa_tool("tosa_reference_model")
    except UnavailableError:
        return _exported(model, "Arm's reference model (the 'tosa' extra) is not installed")
    return _named("tosa-ref", model)


def _without_tflite_micro(model: Model) -> str | None:
    from npu_sim.check.oracles.tflite import is_resized, litert_only_operator

    if importlib.util.find_spec("tflite_micro") is None:
        return "tflite-micro (the 'tflm' extra) is not installed"
    if kind := litert_only_operator(model):
        return f"tflite-micro has no kernel for this model's {kind}"
    return "tflite-micro runs only the shapes that the file states" if is_resized(model) else None


def _in_place_of_tflite_micro(model: Model, lack: str, is_compiled: bool) -> OracleChoice:
    from npu_sim.check.gaps import departs_from_litert_reference
    from npu_sim.check.oracles.bridge import BridgedLiteRT

    if model.arithmetic in _LITERT_ARITHMETICS:
        note = f"{lack}, so the oracle is LiteRT with the kernels that {model.arithmetic} follows."
        return _named(model.arithmetic, model, note)
    if departs_from_litert_reference(model):
        return _exported(model, f"{lack} and LiteRT computes one of these layers otherwise")
    if not _litert_runs(model):
        return _exported(model, f"{lack} and LiteRT cannot run this model")
    if is_compiled or model.options.arithmetic:
        note = (
            f"{lack}, so the oracle is LiteRT's reference kernels. Where they confirm npu-sim's values for "
            f"their own rounding, npu-sim's values for {model.arithmetic} rounding stand in for them."
        )
        return OracleChoice(lambda: BridgedLiteRT(model), model, (note,))
    note = (
        f"{lack}, so the oracle is LiteRT's reference kernels, and the model was run with their rounding "
        "(--arithmetic litert-reference)."
    )
    return _named("litert-reference", model.with_arithmetic("litert-reference"), note)


def _litert_runs(model: Model) -> bool:
    """It validates files more strictly than tflite-micro does, and some of its kernels abort when run."""
    try:
        with open_oracle("litert-reference", model) as oracle:
            oracle.run(random_inputs(model.graph, np.random.default_rng(0), spread=0))
    except UnavailableError:
        return False
    return True


def _exported(model: Model, lack: str) -> OracleChoice:
    def open_export() -> Oracle:
        try:
            return open_oracle("onnxruntime", model)
        except UnavailableError as cause:
            raise UnavailableError(f"{lack}, and {cause}") from cause

    return OracleChoice(open_export, model, (f"{lack}, so {_EXPORT} of the file.",))


def _named(name: str, model: Model, *notes: str) -> OracleChoice:
    return OracleChoice(lambda: open_oracle(name, model), model, notes)
