"""LiteRT as the oracle for a program that has to keep another runtime's rounding, as Vela's does."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from npu_sim.check.oracles.base import Oracle
from npu_sim.check.oracles.tflite import LiteRT
from npu_sim.check.stepping import Stepper, key_of
from npu_sim.fixedpoint.datapath import Datapath
from npu_sim.model import Model


class BridgedLiteRT(Oracle):
    """LiteRT's reference kernels, corrected for the difference between their rounding and the model's.

    The source graph is evaluated twice, in LiteRT's arithmetic and in the model's own. A value moves from
    the first to the second only where LiteRT confirms the first, so every disagreement with LiteRT stays.
    """

    def __init__(self, model: Model) -> None:
        graphs = (model.with_arithmetic("litert-reference").graph, model.graph)
        self._steppers = [Stepper(graph, Datapath()) for graph in graphs]
        self._states: list[dict[str, np.ndarray]] = [{}, {}]
        self._keys = {tensor.name: key_of(tensor) for tensor in model.graph.tensors()}
        self._runtime = LiteRT(model, "reference")
        info = self._runtime.info
        self.info = dataclasses.replace(
            info,
            name=f"{info.name} with {model.arithmetic} rounding",
            settings={**info.settings, "rounding": f"{model.arithmetic}, applied by npu-sim"},
        )

    def run(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        shown = self._runtime.run(inputs)
        as_litert, as_model = (
            stepper.step(inputs, state) for stepper, state in zip(self._steppers, self._states, strict=True)
        )
        for name, theirs in shown.items():
            key = self._keys[name]
            if key in as_litert and key in as_model and as_model[key].size == theirs.size:
                start, end = (seen[key].reshape(theirs.shape) for seen in (as_litert, as_model))
                # Floats agree only within a tolerance, so they keep their distance from our value.
                with np.errstate(invalid="ignore"):
                    unconfirmed = theirs + (end - start) if theirs.dtype.kind == "f" else theirs
                shown[name] = np.where(theirs == start, end, unconfirmed)
        return shown

    def reset(self) -> None:
        self._states = [{}, {}]
        self._runtime.reset()

    def close(self) -> None:
        self._runtime.close()
